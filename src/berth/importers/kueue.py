"""Kueue's ClusterQueues and Cohorts, as VirtualClusters."""

from collections.abc import Iterator, Mapping, Sequence
from math import floor, inf
from typing import Any

from msgspec import structs

from berth.importers.dump import KUEUE, Dump
from berth.importers.kueue_objects import (
    ClusterQueue,
    Cohort,
    FlavorSpec,
    LocalQueue,
    QuotaSpec,
    ResourceFlavor,
    ResourceQuota,
)
from berth.importers.output import Imported, Notes
from berth.importers.teams import Quota, Team, amount, as_virtual_clusters, covers, device_type, tree_of, whole_devices
from berth.model.affinity import NAMESPACE_NAME
from berth.model.errors import located, quoted
from berth.translate.nodes import tpu_shapes
from berth.translate.nodes.vendors import TPU, division_in, vendor_of
from berth.translate.objects.core import Namespace, Toleration
from berth.translate.objects.selectors import read_selector, selects

_GET = "kubectl get clusterqueues,cohorts,resourceflavors,localqueues,namespaces -A -o yaml"
_NO_BORROWING = Quota("", 0, borrows=0)


def import_kueue(text: str, namespaces: Sequence[str] = ()) -> Imported:
    """A ClusterQueue lists the namespaces of its LocalQueues. With none, those of `namespaces` that it selects."""
    notes = Notes()
    dump = Dump(text, KUEUE, notes)
    dump.require(ClusterQueue.KIND, _GET)
    queues = {queue.metadata.name: queue for queue in dump.objects(ClusterQueue)}
    quotas = _QuotaReader({each.metadata.name: each.spec for each in dump.objects(ResourceFlavor)}, notes)
    teams = _teams(queues, dump.objects(Cohort), quotas, notes)
    tree_of(list(teams.values()), notes)
    _close_borders(teams, queues, quotas, notes)

    labels = {each.metadata.name: each.metadata.labels for each in dump.objects(Namespace, group="")}
    local: dict[str, list[LocalQueue]] = {name: [] for name in queues}
    for each in dump.objects(LocalQueue, namespaced=True):
        if each.spec.cluster_queue in local:
            local[each.spec.cluster_queue].append(each)
        else:
            notes.not_carried(_key(each), "this LocalQueue, whose ClusterQueue is not in this file")
    for name, queue in queues.items():
        with located(f"ClusterQueue {name!r}: spec.namespaceSelector"):
            _admit(teams[name], queue, local[name], labels, namespaces, notes)
        _note_policies(queue, notes)
    dump.note_the_rest()
    return as_virtual_clusters(list(teams.values()), notes)


class _QuotaReader:
    def __init__(self, flavors: Mapping[str, FlavorSpec], notes: Notes) -> None:
        self._flavors, self._notes = flavors, notes
        self.unread_accelerators: set[str] = set()
        """The teams with a quota that may be for accelerators, and is no guarantee now. They have to borrow."""
        self.divided: set[str] = set()
        """Those with a quota for parts of cards, which a limit on the card's own type would count."""

    def team(self, name: str, parent: str, spec: QuotaSpec) -> Team:
        team = Team(name, parent)
        with located("spec.fairSharing.weight"):
            team.weight = amount(spec.fair_sharing.weight)
        for flavor in (flavor for group in spec.resource_groups for flavor in group.flavors):
            for resource in flavor.resources:
                with located(f"flavor {quoted(flavor.name)}: {quoted(resource.name)}"):
                    team.quotas += self._quota(name, flavor.name, resource)
        return team

    def _quota(self, name: str, flavor_name: str, resource: ResourceQuota) -> Iterator[Quota]:
        flavor, notes = self._flavors.get(flavor_name, FlavorSpec()), self._notes
        gpu_type = device_type(resource.name, flavor.node_labels)
        if gpu_type is None:
            notes.not_carried(name, f"the quota of {quoted(resource.name)}", "a ResourceQuota can limit it")
            if vendor_of(resource.name) or "gpu" in resource.name.lower():
                self.unread_accelerators.add(name)
            return
        if division_in(resource.name):
            self.divided.add(name)
        if flavor_name not in self._flavors:
            notes.add(flavor_name, "this ResourceFlavor is not in this file, so its quota is for any node")
        nominal = amount(resource.nominal_quota)
        guaranteed, cell = whole_devices(nominal, name, notes), self._cell(flavor_name, flavor)
        if vendor_of(resource.name) is TPU:
            guaranteed, cell = _as_slices(guaranteed, cell)
            if guaranteed < nominal:
                notes.not_carried(name, "TPU chips that make no whole slice of one topology", "it borrows them")
        if guaranteed < floor(nominal):
            self.unread_accelerators.add(name)
        borrows = amount(resource.borrowing_limit) if resource.borrowing_limit else inf
        keeps = max(0, guaranteed - floor(amount(resource.lending_limit))) if resource.lending_limit else 0
        yield Quota(gpu_type, guaranteed, borrows + nominal - guaranteed, keeps, cell)

    def _cell(self, name: str, flavor: FlavorSpec) -> dict[str, Any]:
        """Berth tolerates an accelerator's own taint by itself."""
        added = [each for each in flavor.tolerations if not vendor_of(each.key)]
        needed = [Toleration(each.key, "Equal", each.value, each.effect) for each in flavor.node_taints]
        if added:
            self._notes.add(name, "Berth does not add a flavor's tolerations to pods; put them in the jobs")
        if flavor.node_labels:
            self._notes.add(name, "its nodeLabels place the guarantee, but a job without them may borrow other nodes")
        tolerations = [
            {key: value for key, value in structs.asdict(each).items() if value}
            for each in (*added, *(each for each in needed if each not in added and not vendor_of(each.key)))
        ]
        cell = {"nodeSelector": flavor.node_labels, "tolerations": tolerations}
        return {key: value for key, value in cell.items() if value}


def _as_slices(chips: int, cell: dict[str, Any]) -> tuple[int, dict[str, Any]]:
    labels = cell.get("nodeSelector", {})
    generation = next((g for g in tpu_shapes.GENERATIONS if g.accelerator == labels.get(tpu_shapes.ACCELERATOR)), None)
    if generation is None or tpu_shapes.TOPOLOGY not in labels:
        return 0, cell
    tpu_type = f"{generation.prefixes[-1]}-{labels[tpu_shapes.TOPOLOGY]}"
    size = tpu_shapes.parse_slice_type(tpu_type).chips
    return chips // size * size, {"tpuType": tpu_type, "count": chips // size, **cell}


def _teams(
    queues: Mapping[str, ClusterQueue], cohorts: Sequence[Cohort], quotas: _QuotaReader, notes: Notes
) -> dict[str, Team]:
    """Departments come first. A cohort that is only named exists too."""
    teams: dict[str, Team] = {}

    def department(cohort: str) -> str:
        name = f"{cohort}-cohort" if cohort in queues else cohort
        while name in queues:
            name += "-cohort"
        if name != cohort:
            notes.add(cohort, f"a ClusterQueue has this cohort's name, so its department is {name}")
        return name and teams.setdefault(name, Team(name)).name

    for cohort in cohorts:
        with located(f"Cohort {cohort.metadata.name!r}"):
            parent, name = department(cohort.spec.parent_name or cohort.spec.parent), department(cohort.metadata.name)
            teams[name] = quotas.team(name, parent, cohort.spec)
        if any(quota.keeps for quota in teams[name].quotas):
            notes.add(name, "its lendingLimit now bounds its own devices, and for its own teams too")
    parents = {name: department(queue.spec.cohort_name or queue.spec.cohort) for name, queue in queues.items()}
    for name, queue in queues.items():
        with located(f"ClusterQueue {name!r}"):
            teams[name] = quotas.team(name, parents[name], queue.spec)
    return teams


def _close_borders(
    teams: Mapping[str, Team], queues: Mapping[str, ClusterQueue], read: _QuotaReader, notes: Notes
) -> None:
    """In Kueue nothing is borrowed from outside a tree of cohorts, nor in a flavor that the queue does not list."""
    types = sorted({quota.type for team in teams.values() for quota in team.quotas})
    open_trees = {_root(teams, name) for name in read.unread_accelerators}
    for name, team in teams.items():
        if name in queues and not team.quotas and name not in read.unread_accelerators:
            notes.add(
                name, "it has no quota of accelerators, so it may use none; remove borrowing.limits to allow them"
            )
            team.quotas.append(_NO_BORROWING)
        elif not team.parent and name in open_trees:
            notes.add(name, "not all its accelerators are guaranteed, so it may borrow from anyone")
        elif not team.parent:
            if name in queues:
                notes.add(name, "it is in no cohort, so it neither borrows nor lends; remove the limits to share")
            else:
                notes.add(name, "its teams borrow only as much as they own together; remove its limit to allow more")
            keeps_all = name in queues
            team.quotas = [q._replace(borrows=0, keeps=q.guaranteed if keeps_all else q.keeps) for q in team.quotas]
            team.quotas.append(_NO_BORROWING)
        elif name in queues and name not in read.unread_accelerators and name not in read.divided:
            own = [quota.type for quota in team.quotas]
            unlisted = (each for each in types if not any(covers(each, t) or covers(t, each) for t in own))
            team.quotas += [_NO_BORROWING._replace(type=each) for each in unlisted]


def _root(teams: Mapping[str, Team], name: str) -> str:
    while teams[name].parent:
        name = teams[name].parent
    return name


def _admit(
    team: Team,
    queue: ClusterQueue,
    local: Sequence[LocalQueue],
    labels: Mapping[str, Mapping[str, str]],
    given: Sequence[str],
    notes: Notes,
) -> None:
    """Give the team its namespaces and queues. `labels` are those of the Namespaces in the file."""
    if queue.spec.namespace_selector is None:
        notes.add(team.name, "it has no namespaceSelector, so Kueue admits no job to it; it lists no namespace")
        return
    selector = read_selector(queue.spec.namespace_selector)

    def is_selected(namespace: str) -> bool:
        known = [each for each in selector if namespace in labels or each.key == NAMESPACE_NAME]
        if len(known) < len(selector):
            notes.add(namespace, "this Namespace is not in this file, so it is taken to match the namespaceSelector")
        return selects(known, {**labels.get(namespace, {}), NAMESPACE_NAME: namespace})

    for each in local:
        if not is_selected(each.metadata.namespace):
            notes.not_carried(_key(each), "this LocalQueue, whose ClusterQueue does not select its namespace")
            continue
        team.namespaces.add(each.metadata.namespace)
        team.queues.add(_key(each))
        if each.spec.stop_policy != "None":
            notes.not_carried(_key(each), "spec.stopPolicy", "its jobs will run")
    if not local:
        named = (value for each in selector if each.key == NAMESPACE_NAME for value in each.values)
        team.namespaces = set(filter(is_selected, [*given, *named, *(labels if selector else ())]))
        notes.add(team.name, "no LocalQueue in this file leads to it; check spec.namespaces, and fill in spec.queues")
    elif selector:
        notes.add(team.name, "the namespaceSelector is now a list, to which new namespaces must be added")


def _note_policies(queue: ClusterQueue, notes: Notes) -> None:
    name, spec, preemption = queue.metadata.name, queue.spec, queue.spec.preemption
    if (spec.cohort_name or spec.cohort) and preemption.reclaim_within_cohort != "Any":
        notes.not_carried(name, "preemption.reclaimWithinCohort", "an owner always takes its devices back")
    if preemption.within_cluster_queue != "LowerPriority":
        notes.not_carried(name, "preemption.withinClusterQueue", "a higher priority evicts its team's lower ones")
    if preemption.borrow_within_cohort.policy != "Never":
        notes.not_carried(name, "preemption.borrowWithinCohort", "set borrowing.maxPriority")
    if spec.queueing_strategy != "BestEffortFIFO":
        notes.not_carried(name, "spec.queueingStrategy", "a job that does not fit lets others pass, then gets a hold")
    if spec.stop_policy != "None":
        notes.not_carried(name, "spec.stopPolicy", "its jobs will run")
    if spec.flavor_fungibility and any(len(group.flavors) > 1 for group in spec.resource_groups):
        notes.not_carried(name, "spec.flavorFungibility", "a job tries all its team's guarantees, then borrows")


def _key(queue: LocalQueue) -> str:
    return f"{queue.metadata.namespace}/{queue.metadata.name}"
