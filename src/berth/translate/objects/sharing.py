"""Keeps one copy of what thousands of pods, Jobs or nodes have in common, which is most of their memory."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

from msgspec.structs import replace

from berth.translate.objects.core import Metadata, Node, Object, Owner, Part, Pod, PodSpec, PodStatus, Template
from berth.translate.objects.memo import cached_by

_O = TypeVar("_O", bound=Object)
_P = TypeVar("_P", bound=Part)

_NO_TEXTS: dict[str, str] = {}
_NO_OWNERS: list[Owner] = []

_name: Callable[[str], str] = lru_cache(maxsize=4096)(str)
"""For short texts. Python 3.12 never frees what `sys.intern` is given, and each Job brings new names."""


def with_shared_parts(item: _O) -> _O:
    """For an object that has just been decoded. Its parts may be replaced afterwards, but not changed in place."""
    _share_metadata(item.metadata)
    if isinstance(item, Node):
        item.status = _first_like("node status", item.status)
    elif isinstance(item, Pod):
        if item.metadata.labels:
            item.metadata.labels = _first_like("labels", item.metadata.labels)
        item.spec, item.status = _shared_spec(item.spec), _shared_status(item.status)
    elif isinstance(template := getattr(getattr(item, "spec", None), "template", None), Template):
        _share_metadata(meta := template.metadata)
        if meta.labels == item.metadata.labels:  # A Job that has no labels of its own is given its template's.
            meta.labels = item.metadata.labels
        meta.annotations, template.spec = _first_like("annotations", meta.annotations), _shared_spec(template.spec)
    return item


def _share_metadata(meta: Metadata) -> None:
    """A Job's name and UID are each in two labels as well, and in its pods' references to it."""
    meta.name, meta.namespace, meta.uid = _name(meta.name), _name(meta.namespace), _name(meta.uid)
    meta.creation_timestamp = meta.creation_timestamp and _name(meta.creation_timestamp)
    meta.labels = {_name(key): _name(text) for key, text in meta.labels.items()} if meta.labels else _NO_TEXTS
    meta.annotations, meta.owner_references = meta.annotations or _NO_TEXTS, meta.owner_references or _NO_OWNERS
    for owner in meta.owner_references:
        owner.api_version, owner.kind = _name(owner.api_version), _name(owner.kind)
        owner.name, owner.uid = _name(owner.name), _name(owner.uid)


def _shared_spec(spec: PodSpec) -> PodSpec:
    # One by one, since a StatefulSet's pods each have a claim of their own among them.
    spec.volumes = [_first_like("volume", volume) for volume in spec.volumes]
    spec.node_name = _name(spec.node_name)
    # A DaemonSet's pod has an affinity for its own node.
    return _shared_but_for(spec, "node_name", "hostname", "subdomain", "affinity", "volumes", "resource_claims")


def _shared_status(status: PodStatus) -> PodStatus:
    for each in status.conditions:
        each.type, each.status, each.reason = _name(each.type), _name(each.status), _name(each.reason)
    return _shared_but_for(status, "conditions", "start_time", "resource_claim_statuses")


def _shared_but_for(part: _P, *fields: str) -> _P:
    """`fields` are those in which the pods of one template differ. An empty one is shared like the rest."""
    own = {field: value for field in fields if (value := getattr(part, field))}
    for field, value in own.items():
        setattr(part, field, [] if isinstance(value, list) else None)
    common: _P = _first_like(type(part).__name__, part)
    return replace(common, **own) if own else common


@cached_by(lambda what, part: (what, part))
def _first_like(what: str, part: Any) -> Any:
    return part
