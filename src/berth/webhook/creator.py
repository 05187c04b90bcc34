"""Records who created a workload, for fair share and history. The creator of its pods is only a controller."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from berth.translate.objects import names
from berth.translate.objects.core import Object
from berth.webhook.patch import Operation

_CONTROLLERS = ("system:serviceaccount:", "system:kube-controller-manager")


def user_of(item: Object, requester: str, owners: Iterable[Object | None] = ()) -> str | None:
    """`owners` are outermost first. What a controller makes keeps the user that it was handed."""
    by_a_controller = item.metadata.owner_references and requester.startswith(_CONTROLLERS)
    stamps = [each.metadata.annotations.get(names.USER) for each in owners if each]
    own = item.metadata.annotations.get(names.USER) if by_a_controller else requester
    return next(filter(None, (*stamps, own)), None)


def names_a_scheduler(value: Any, schedulers: Collection[str]) -> bool:
    """At any depth, since each kind of workload keeps its pod templates somewhere else."""
    match value:
        case {"schedulerName": str(name)} if name in schedulers:
            return True
        case dict():
            return any(names_a_scheduler(each, schedulers) for each in value.values())
        case list():
            return any(names_a_scheduler(each, schedulers) for each in value)
    return False


def stamp(document: dict[str, Any], user: str) -> Iterator[Operation]:
    yield _annotated("", document, user)
    if document["kind"] == "CronJob":  # It hands its Jobs only the annotations of their template.
        yield _annotated("/spec/jobTemplate", document.get("spec", {}).get("jobTemplate", {}), user)


def _annotated(path: str, part: dict[str, Any], user: str) -> Operation:
    if not (metadata := part.get("metadata")):
        return {"op": "add", "path": f"{path}/metadata", "value": {"annotations": {names.USER: user}}}
    annotations = (metadata.get("annotations") or {}) | {names.USER: user}
    return {"op": "add", "path": f"{path}/metadata/annotations", "value": annotations}
