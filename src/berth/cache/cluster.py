"""A cluster's objects and the engine that they feed. `berth plan` and the live scheduler both drive this."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from berth.cache.affinity import AffinityCache
from berth.cache.gated_pods import GatedPods
from berth.cache.nodes import NodeCache
from berth.cache.owners import is_placeholder
from berth.cache.partial_gangs import PartialGangs
from berth.cache.pods import PodCache
from berth.cache.quarantine import Quarantine
from berth.cache.resource_claims import Allocations
from berth.cache.tenants import TenantCache
from berth.cache.volumes import Storage
from berth.engine.cycle.decisions import Decision, Start
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment
from berth.model.config import EngineConfig
from berth.translate.admission.facts import AdmissionFacts
from berth.translate.admission.rules import admit
from berth.translate.objects import storage
from berth.translate.objects.core import Job, Namespace, Node, Object, Pod, PodDisruptionBudget, ResourceSlice
from berth.translate.objects.resource_claims import ResourceClaim
from berth.translate.objects.settings import Settings
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.translate.workloads.compat import POD_GROUPS
from berth.translate.workloads.compat.context import ClusterFacts
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.membership import Membership


class Cluster:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.engine = Engine(EngineConfig(settings.evicts, settings.hold_after))
        self.inventory = NodeCache(self.engine, settings)
        self.teams = TenantCache(self.engine, settings)
        self.workloads = PodCache(self.engine, self.inventory, self.teams, settings, self._admit)
        self._allocations = Allocations(self.engine, self.inventory, self.workloads)
        self.pins = GatedPods(self.engine, self.workloads, self.inventory, settings)
        self.quarantine = Quarantine(self.inventory)
        self.repairs = PartialGangs(self.engine, self.workloads, settings.repair_within)
        self.budgets = self.workloads.budgets
        self._keepers: dict[type[Object], AffinityCache | Storage] = {
            Namespace: self.workloads.relations,
            **{kind.type: self.workloads.storage for kind in storage.KINDS},
        }

    def put(self, item: Object) -> None:
        match item:
            case Pod():
                self.quarantine.put(item)
                is_new = item.identity not in self.workloads.members
                self.workloads.put_pod(self.pins.track(item))
                if is_new:
                    self.pins.wait_for_gang(item)
            case Job():
                self.workloads.put_job(item)
            case Workload():
                self.workloads.staffing.put(item)
            case Node():
                self.inventory.put_node(item)
            case ResourceSlice():
                self._allocations.renumbered(item.spec.node_name)
                self.inventory.put_slice(item)
            case ResourceClaim():
                self._allocations.put(item)
            case VirtualCluster() if namespaces := self.teams.put(item):
                self.workloads.read_again(namespaces)
            case PodDisruptionBudget():
                self.budgets.put(item)
                self.workloads.read_again({item.metadata.namespace})
            case _ if type(item) in POD_GROUPS:
                self.workloads.put_pod_group(item)
            case _ if keeper := self._keepers.get(type(item)):
                keeper.put(item)

    def drop(self, item: Object) -> None:
        match item:
            case Pod():
                self.quarantine.drop(item)
                self.pins.forget(item)
                self.workloads.drop_pod(item)
            case Job():
                self.workloads.drop_job(item)
            case Workload():
                self.workloads.staffing.drop(item)
            case Node():
                self.inventory.drop_node(item)
            case ResourceSlice():
                self.inventory.drop_slice(item)
            case ResourceClaim():
                self._allocations.drop(item)
            case VirtualCluster():
                self.workloads.read_again(self.teams.drop(item))
            case PodDisruptionBudget():
                self.budgets.drop(item)
                self.workloads.read_again({item.metadata.namespace})
            case _ if type(item) in POD_GROUPS:
                self.workloads.drop_pod_group(item)
            case _ if keeper := self._keepers.get(type(item)):
                keeper.drop(item)

    def known(self, kind: type[Object]) -> Sequence[Object]:
        workloads = self.workloads
        if issubclass(kind, Workload):
            return [item for item in workloads.staffing.workloads.values() if type(item) is kind]
        if kind in POD_GROUPS:
            return [item for item in workloads.pod_groups.items.values() if type(item) is kind]
        born = (member.pod for uid, member in workloads.members.items() if not is_placeholder(uid))
        stores: dict[type[Object], Sequence[Object]] = {
            Pod: [*born, *workloads.staffing.pods(), *self.pins.unbound.values()],
            Job: list(self.workloads.jobs.values()),
            Node: list(self.inventory.nodes.values()),
            ResourceSlice: list(self.inventory.slices.values()),
            ResourceClaim: list(self._allocations.claims.values()),
            VirtualCluster: list(self.teams.items.values()),
            PodDisruptionBudget: self.budgets.known(),
        }
        return stores[kind] if kind in stores else self._keepers[kind].known(kind)

    def sync(self) -> None:
        """Tell the engine what follows from several objects together."""
        self.workloads.sync_posts()  # First, as pods can name levels.
        self.inventory.keep_levels(level for each in self.workloads.members.values() for level in each.wishes.levels())
        self.inventory.sync()
        self._allocations.sync()
        self.engine.set_budgets(self.budgets.allowed_disruptions())

    def decide(self, now: float = 0) -> list[Decision]:
        """Everything that is to be done now."""
        return [decision for turn in self.turns(now) for decision in turn]

    def turns(self, now: float = 0) -> Iterator[list[Decision]]:
        """The same, a gang's turn at a time. The caller may stop after any, and put or drop objects."""
        self.inventory.expire(now)
        self.quarantine.check(now)
        self.pins.check(now)
        self.sync()
        self.workloads.sync()
        self.repairs.check(now)
        if starts := self.workloads.handed_over:
            self.workloads.handed_over = []
            yield [self._started(start) for start in starts]
        turns = self.engine.turns(now)
        while turn := next(turns, None):
            if decisions := list(filter(None, map(self._note, turn))):
                yield decisions
            # Pods that have just been placed can change where others may go.
            if self.workloads.sync():
                turns = self.engine.turns(now)

    def _note(self, decision: Decision) -> Decision | None:
        """Returns the part of it that concerns pods which exist."""
        workloads = self.workloads
        if isinstance(decision, Start):
            workloads.started(decision.gang)
            self.repairs.placed(decision.gang)
            for assignment in decision.assignments:
                workloads.placed(workloads.members[assignment.uid].pod, assignment.node)
            assignments = tuple(assignment for assignment in decision.assignments if not is_placeholder(assignment.uid))
            return self._started(Start(decision.gang, assignments)) if assignments else None
        uids = tuple(uid for uid in decision.uids if not is_placeholder(uid))
        return replace(decision, uids=uids) if uids else None

    def _started(self, start: Start) -> Start:
        for assignment in start.assignments:
            self.quarantine.placed(assignment.uid)
        return start

    def admission_facts(self, tenants: TenantCache | None = None) -> AdmissionFacts:
        """`tenants` takes the place of the cluster's own."""
        tenants = tenants or self.teams
        cluster = ClusterFacts(self.settings, tenants.namespaces, self.workloads.pod_groups.items)
        return AdmissionFacts(cluster, self.inventory, tenants.of)

    def _admit(self, pod: Pod, post: Membership) -> Pod:
        return admit(pod, None, self.admission_facts(), post).pod

    def standing(self, assignment: Assignment) -> str:
        return "borrowing" if self.engine.borrows(assignment) else "guaranteed"
