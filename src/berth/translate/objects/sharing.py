"""Keeps one copy of the parts that thousands of pods or nodes have in common. That halves a large cluster's memory."""

from sys import intern
from typing import Any, TypeVar

from berth.translate.objects.core import Node, Object, Part, Pod
from berth.translate.objects.memo import cached_by

_O = TypeVar("_O", bound=Object)


def with_shared_parts(item: _O) -> _O:
    """For an object that has just been decoded. Its parts may be replaced afterwards, but not changed in place."""
    if isinstance(item, Node):
        item.metadata.labels = {intern(key): intern(value) for key, value in item.metadata.labels.items()}
        _share(item, "status")
    elif isinstance(item, Pod) and item.spec.node_name:
        _share(item.metadata, "labels")
        _share(item.spec, "containers", "init_containers", "tolerations")
        _share(item.status, "container_statuses", "init_container_statuses")
        # One by one, since the token's volume has another name in each pod.
        item.spec.volumes = [_first_like("volume", volume) for volume in item.spec.volumes]
        for condition in item.status.conditions:
            condition.type, condition.status = intern(condition.type), intern(condition.status)
    return item


def _share(owner: Part, *fields: str) -> None:
    for field in fields:
        if part := getattr(owner, field):
            setattr(owner, field, _first_like(field, part))


@cached_by(lambda field, part: (field, part))
def _first_like(field: str, part: Any) -> Any:
    return part
