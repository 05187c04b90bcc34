"""Volcano's Queues, as VirtualClusters."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, ClassVar

from msgspec import field

from berth.importers.dump import VOLCANO, Dump, at
from berth.importers.output import Imported, Notes
from berth.importers.teams import (
    Quota,
    Team,
    admit_namespaces,
    amount,
    as_virtual_clusters,
    device_type,
    subtract_children,
    tree_of,
    whole_devices,
)
from berth.model.errors import BadInput, located, quoted
from berth.translate.nodes.vendors import TPU
from berth.translate.objects import names
from berth.translate.objects.core import Object, Part
from berth.translate.workloads.compat.hived import dns_name

_ROOT = "root"
"""Volcano makes this queue for the whole cluster."""
_PREFIX = "volcano.sh/"
_HIERARCHY, _WEIGHTS = _PREFIX + "hierarchy", _PREFIX + "hierarchy-weights"


class _Guarantee(Part):
    resource: dict[str, str] = {}


class _Groups(Part):
    required: list[str] = field(default_factory=list, name="requiredDuringSchedulingIgnoredDuringExecution")
    preferred: list[str] = field(default_factory=list, name="preferredDuringSchedulingIgnoredDuringExecution")


class _Affinity(Part):
    node_group_affinity: _Groups = field(default_factory=_Groups)


class _Spec(Part):
    parent: str = ""
    weight: int = 1
    guarantee: _Guarantee = field(default_factory=_Guarantee)
    deserved: dict[str, str] = {}
    capability: dict[str, str] = {}
    reclaimable: bool = True
    priority: int = 0
    dequeue_strategy: str = "traverse"
    affinity: _Affinity | None = None


class _Status(Part):
    state: str = ""


class _Queue(Object):
    KIND: ClassVar = "Queue"

    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)


class _NamespaceQueue(_Queue):
    KIND: ClassVar = "NamespaceQueue"


def import_volcano(text: str, namespaces: Sequence[str] = ()) -> Imported:
    """Every queue that takes jobs lists `namespaces`, and those of the jobs in the text that name it."""
    notes = Notes()
    dump = Dump(text, VOLCANO, notes)
    dump.require(_Queue.KIND, f"kubectl get queues.{VOLCANO},podgroups.{VOLCANO} -A -o yaml")
    queues = {queue.metadata.name: queue for queue in dump.objects(_Queue)}
    teams = {name: _team(name, queue, notes) for name, queue in queues.items() if name != _ROOT}
    if _ROOT in queues:
        notes.not_carried(_ROOT, "this queue, which stands for the whole cluster")
    for name, queue in queues.items():
        if name != _ROOT and not teams[name].parent:
            with located(f"Queue {name!r}"):
                _follow_hierarchy(queue, teams)
    local = [_local_team(queue, notes) for queue in dump.objects(_NamespaceQueue, namespaced=True)]
    everyone = [*teams.values(), *local]
    if not everyone:
        raise BadInput(f"this has only the queue {_ROOT}, so there is nothing to import; check the file")
    tree = tree_of(everyone, notes)
    subtract_children(everyone, tree, notes)
    for team in everyone:
        nearest_first = (queues[name] for name in (*reversed(tree.path(team.name)), _ROOT) if name in queues)
        _confine(team, next(filter(None, (queue.spec.affinity for queue in nearest_first)), None), notes)
    admit_namespaces(teams.values(), tree, dump.users(_queues_of), namespaces, notes)
    dump.note_the_rest()
    return as_virtual_clusters(everyone, notes)


def _team(name: str, queue: _Queue, notes: Notes) -> Team:
    spec = queue.spec
    with located(f"{queue.KIND} {queue.metadata.name!r}"):
        quotas = list(_quotas(name, spec, notes))
    if not any(quota.guaranteed for quota in quotas):
        notes.add(name, "it has no accelerator under deserved or guarantee, so it only borrows, by its weight")
    if not spec.reclaimable:
        notes.not_carried(name, "reclaimable: false", "work beyond the guarantee can be evicted")
    if spec.priority:
        notes.not_carried(name, "spec.priority", "idle devices go by borrowing.weight")
    if spec.dequeue_strategy != "traverse":
        notes.not_carried(name, "spec.dequeueStrategy", "a job that does not fit lets others pass")
    if queue.status.state in ("Closed", "Closing"):
        notes.not_carried(name, "that it is closed", "its jobs will run")
    for key in queue.metadata.annotations:
        if key.startswith(_PREFIX) and key not in (_HIERARCHY, _WEIGHTS):
            notes.not_carried(name, f"the annotation {quoted(key)}")
    return Team(name, "" if spec.parent == _ROOT else spec.parent, quotas, spec.weight)


def _quotas(name: str, spec: _Spec, notes: Notes) -> Iterator[Quota]:
    for resource in spec.guarantee.resource | spec.deserved | spec.capability:
        counted = names.GPU if resource == _PREFIX + "gpu-number" else resource.removeprefix("deviceclass/")
        gpu_type = device_type(counted, {})
        if gpu_type is None:
            notes.not_carried(name, f"the quota of {quoted(resource)}", "a ResourceQuota can limit it")
            continue
        with located(resource):
            kept, deserved = (amount(each.get(resource, "0")) for each in (spec.guarantee.resource, spec.deserved))
            most = amount(spec.capability[resource]) if resource in spec.capability else inf
        guaranteed = whole_devices(min(max(kept, deserved), most), name, notes)
        if gpu_type == TPU.name and guaranteed:
            notes.not_carried(name, "the guarantee of TPU chips", "add one with a tpuType")
            guaranteed = 0
        yield Quota(gpu_type, guaranteed, most - guaranteed, min(int(kept), guaranteed))


def _follow_hierarchy(queue: _Queue, teams: dict[str, Team]) -> None:
    """The annotations give a path such as root/eng/prod, whose middle steps are no objects, and a weight for each."""
    annotations = queue.metadata.annotations
    if _HIERARCHY not in annotations:
        return
    path = annotations[_HIERARCHY].split("/")
    with located(_WEIGHTS):
        weights = list(map(amount, annotations[_WEIGHTS].split("/"))) if _WEIGHTS in annotations else [1] * len(path)
        if len(weights) != len(path):
            raise BadInput(f"it has {len(weights)} weights, and the hierarchy {len(path)} steps; give one for each")
    parent = ""
    for depth in range(1, len(path) - 1):
        name = dns_name("-".join(path[: depth + 1]))
        parent = teams.setdefault(name, Team(name, parent, weight=weights[depth])).name
    teams[queue.metadata.name].parent, teams[queue.metadata.name].weight = parent, weights[-1]


def _local_team(queue: _NamespaceQueue, notes: Notes) -> Team:
    meta, parent = queue.metadata, queue.spec.parent or "cluster/default"
    team = _team(f"{meta.namespace}-{meta.name}", queue, notes)
    team.parent = parent.removeprefix("cluster/") if parent.startswith("cluster/") else f"{meta.namespace}-{parent}"
    team.namespaces, team.queues = {meta.namespace}, {f"namespace/{meta.name}"}
    if queue.spec.affinity:
        notes.not_carried(team.name, "spec.affinity")
    return team


def _confine(team: Team, affinity: _Affinity | None, notes: Notes) -> None:
    if affinity and affinity.node_group_affinity.preferred:
        notes.not_carried(team.name, "the preference for node groups")
    match affinity.node_group_affinity.required if affinity else []:
        case [group]:
            cell = {"nodeSelector": {_PREFIX + "nodegroup-name": group}}
            team.quotas = [quota._replace(cell=cell) for quota in team.quotas]
            notes.add(team.name, "its node group holds its guarantee, but it may borrow on any node")
        case [_, *_]:
            notes.not_carried(team.name, "the affinity for several node groups", "give each guarantee a nodeSelector")


def _queues_of(job: dict[str, Any]) -> Iterator[object]:
    yield at(job, "spec", "queue")
    yield at(job, "spec", "runPolicy", "schedulingPolicy", "queue")
    yield at(job, "metadata", "labels", _PREFIX + "queue-name")
    yield from (at(job, "metadata", "annotations", key) for key in (names.VOLCANO_QUEUE, _PREFIX + "queue-name"))
