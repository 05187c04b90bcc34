"""KAI's Queues, as VirtualClusters."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, ClassVar

from msgspec import field

from berth.importers.dump import KAI, Dump, at
from berth.importers.output import Imported, Notes
from berth.importers.teams import (
    Quota,
    Team,
    admit_namespaces,
    as_virtual_clusters,
    subtract_children,
    tree_of,
    whole_devices,
)
from berth.model.errors import BadInput
from berth.translate.objects.core import Object, Part

_UNLIMITED = -1
_USUAL_PRIORITY = 100


class _Resource(Part):
    """KAI reads what is absent as 0, even a limit."""

    quota: float = 0
    limit: float = 0
    over_quota_weight: float = 0


class _Resources(Part):
    gpu: _Resource = field(default_factory=_Resource)
    cpu: _Resource = field(default_factory=_Resource)
    memory: _Resource = field(default_factory=_Resource)


class _Spec(Part):
    parent_queue: str = ""
    resources: _Resources = field(default_factory=_Resources)
    priority: int = _USUAL_PRIORITY


class _Queue(Object):
    KIND: ClassVar = "Queue"

    spec: _Spec = field(default_factory=_Spec)


def import_kai(text: str, namespaces: Sequence[str] = ()) -> Imported:
    """Every queue that takes jobs lists `namespaces`, and those of the jobs in the text that name it."""
    notes = Notes()
    dump = Dump(text, KAI, notes)
    dump.require(_Queue.KIND, f"kubectl get queues.{KAI},podgroups.{KAI} -A -o yaml")
    teams = [_team(queue, notes) for queue in dump.objects(_Queue)]
    tree = tree_of(teams, notes)
    subtract_children(teams, tree, notes)
    admit_namespaces(teams, tree, dump.users(_queues_of), namespaces, notes)
    dump.note_the_rest()
    return as_virtual_clusters(teams, notes)


def _team(queue: _Queue, notes: Notes) -> Team:
    name, spec, gpu = queue.metadata.name, queue.spec, queue.spec.resources.gpu
    quota, limit = (inf if each == _UNLIMITED else each for each in (gpu.quota, gpu.limit))
    if not (quota >= 0 and limit >= 0):
        raise BadInput(f"Queue {name!r}: spec.resources.gpu: write a quota and a limit of 0 or more, or -1 for any")
    if not limit:
        notes.add(name, "spec.resources.gpu.limit is 0 or absent, which in KAI allows no GPU; nor does this")
    for resource, each in {"cpu": spec.resources.cpu, "memory": spec.resources.memory}.items():
        if each.quota > 0 or each.limit > 0:
            notes.not_carried(name, f"the quota of {resource}", "a ResourceQuota can limit it")
    if spec.priority != _USUAL_PRIORITY:
        notes.not_carried(name, "spec.priority", "idle devices go by borrowing.weight")
    guaranteed = whole_devices(min(quota, limit), name, notes)
    return Team(name, spec.parent_queue, [Quota("", guaranteed, limit - guaranteed)], gpu.over_quota_weight)


def _queues_of(job: dict[str, Any]) -> Iterator[object]:
    yield at(job, "metadata", "labels", "kai.scheduler/queue")
    if job.get("kind") == "PodGroup":
        yield at(job, "spec", "queue")
