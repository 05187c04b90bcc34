"""Routes Kubernetes objects to their caches, which feed the engine. `berth plan` and the scheduler both use this."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace

from berth.cache.affinity import AffinityCache
from berth.cache.autoscaling.agent_nodes import AgentNodes
from berth.cache.calendar.estimates import Estimates
from berth.cache.calendar.windows import WindowCache
from berth.cache.claims.agent_claims import AgentClaims
from berth.cache.claims.claim_cache import ClaimCache
from berth.cache.claims.starts import Starts
from berth.cache.foreign_borrowers import ForeignBorrowers
from berth.cache.gangs.idle_gangs import IdleGangs
from berth.cache.gangs.kept_room import KeptRoom
from berth.cache.gangs.partial_gangs import PartialGangs
from berth.cache.gated_pods import GatedPods
from berth.cache.node_health.quarantine import Quarantine
from berth.cache.node_health.suspects import Suspects
from berth.cache.nodes import NodeCache
from berth.cache.owners import is_placeholder
from berth.cache.pods import PodCache
from berth.cache.run_notes import RunNotes
from berth.cache.source import source_of
from berth.cache.tenants import TenantCache
from berth.cache.volumes.volume_cache import VolumeCache
from berth.engine.cycle.decisions import Decision, Start
from berth.engine.engine import Engine
from berth.engine.forecast.shortfalls import find_shortfalls
from berth.engine.state.assignment import Assignment
from berth.translate.admission.facts import AdmissionFacts
from berth.translate.objects import names, storage
from berth.translate.objects.core import Namespace, Node, Object, Pod, PodDisruptionBudget, ResourceSlice
from berth.translate.objects.maintenance_window import MaintenanceWindow
from berth.translate.objects.resource_claims import DeviceClass, DeviceTaintRule, ResourceClaim, ResourceClaimTemplate
from berth.translate.objects.settings import Settings
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.translate.workloads.compat import POD_GROUPS
from berth.translate.workloads.compat.context import ClusterFacts
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.membership import Membership
from berth.translate.workloads.spec.gke_gate import is_gated, pinned_to


class Cluster:
    def __init__(self, settings: Settings) -> None:
        self.source = source = source_of(settings)
        self.settings = settings = source.settings
        self.engine = Engine(settings.engine_config)
        self.nodes = NodeCache(self.engine, source)
        self.agent_nodes = AgentNodes(self.engine, self.nodes, settings.agent_nodes)
        self.tenants = TenantCache(self.engine, settings)
        self.pods = PodCache(self.engine, self.nodes, self.tenants, source, self._admit)
        self.claims = self.pods.claims
        self._agent_claims = AgentClaims(self.engine, self.nodes, self.pods)
        self._starts = Starts(self.engine, self.nodes, self.pods)
        self.gated_pods = GatedPods(self.engine, self.pods, self.nodes, source)
        self._foreign_borrowers = ForeignBorrowers(self.engine, self.pods, self.tenants)
        self.quarantine, self._suspects = Quarantine(self.nodes), Suspects(self.engine, self.pods)
        self.node_marks = self.quarantine.marks, self._suspects.marks
        self.partial_gangs = PartialGangs(self.engine, self.pods, settings.repair_within)
        self.kept_room = KeptRoom(self.engine, self.pods, settings.repair_within)
        self.idle_gangs = IdleGangs(self.engine, self.pods, self.tenants)
        self.budgets = self.pods.budgets
        self.run_notes = RunNotes(self.engine, self.pods)
        self.windows = WindowCache(self.engine)
        self.estimates = Estimates(self.engine, self.pods.run_lengths.lengths)
        self._caches: dict[type[Object], AffinityCache | VolumeCache | ClaimCache | WindowCache] = {
            MaintenanceWindow: self.windows,
            **dict.fromkeys((ResourceClaim, ResourceClaimTemplate, DeviceClass, DeviceTaintRule), self.claims),
            Namespace: self.pods.affinity,
            **{kind.type: self.pods.storage for kind in storage.KINDS},
        }

    def put(self, item: Object) -> None:
        match item:
            case Pod():
                self._put_pod(self.source.to_schedule(item))
            case Workload():
                self.pods.put_workload(item)
            case Node():
                for marks in self.node_marks:
                    marks.put(item)
                self.nodes.put_node(item)
            case ResourceSlice() if item.driver == names.DRIVER:
                self._agent_claims.renumbered(item.node_name)
                self.nodes.put_slice(item)
                self.idle_gangs.put(item)
            case ResourceSlice():
                self.nodes.put_slice(item)
            case ResourceClaim():
                self._agent_claims.put(item)
                self.claims.put(item)
            case VirtualCluster() if namespaces := self.tenants.put(item):
                self.pods.read_again(namespaces)
            case PodDisruptionBudget() if self.budgets.put(item):
                self.pods.read_again({item.metadata.namespace})
            case _ if type(item) in POD_GROUPS:
                self.pods.put_pod_group(item)
            case _ if cache := self._caches.get(type(item)):
                cache.put(item)

    def _put_pod(self, pod: Pod) -> None:
        self.quarantine.put(pod)
        self._foreign_borrowers.put(pod)
        if self.settings.gke_gate and (is_gated(pod.spec) or pinned_to(pod.spec)):
            self.gated_pods.put(pod)
        else:
            self.pods.put_pod(pod)

    def drop(self, item: Object) -> None:
        match item:
            case Pod():
                self.quarantine.drop(item)
                self._foreign_borrowers.drop(item)
                self.gated_pods.forget(item)
                self.pods.drop_pod(item)
            case Workload():
                self.pods.drop_workload(item)
            case Node():
                for marks in self.node_marks:
                    marks.drop(item)
                self.nodes.drop_node(item)
            case ResourceSlice():
                self.nodes.drop_slice(item)
                if item.driver == names.DRIVER:
                    self.idle_gangs.drop(item)
            case ResourceClaim():
                self._agent_claims.drop(item)
                self.claims.drop(item)
            case VirtualCluster():
                self.pods.read_again(self.tenants.drop(item))
            case PodDisruptionBudget():
                self.budgets.drop(item)
                self.pods.read_again({item.metadata.namespace})
            case _ if type(item) in POD_GROUPS:
                self.pods.drop_pod_group(item)
            case _ if cache := self._caches.get(type(item)):
                cache.drop(item)

    def objects(self, kind: type[Object]) -> Iterable[Object]:
        pod_cache = self.pods
        if issubclass(kind, Workload):
            return [item for item in pod_cache.owners.workloads.values() if type(item) is kind]
        if kind in POD_GROUPS:
            return [item for item in pod_cache.pod_groups.items.values() if type(item) is kind]
        if kind in self._caches:
            return self._caches[kind].objects(kind)
        if kind is ResourceSlice:
            return self.nodes.slices()
        existing = (member.pod for uid, member in pod_cache.by_uid.items() if not is_placeholder(uid))
        stores: dict[type[Object], Sequence[Object]] = {
            Pod: [*existing, *pod_cache.owners.pods(), *self.gated_pods.unbound.values()],
            Node: list(self.nodes.items.values()),
            VirtualCluster: list(self.tenants.items.values()),
            PodDisruptionBudget: self.budgets.objects(),
        }
        return stores[kind]

    def sync(self, now: float | None = None) -> None:
        """Give the engine what depends on several objects together: gangs, topology levels, claims and budgets."""
        self.pods.sync_memberships()  # Before the nodes, since a pod can name a new topology level.
        self.nodes.keep_levels(level for each in self.pods.by_uid.values() for level in each.annotations.levels())
        self.nodes.sync()
        self._agent_claims.sync()
        self.claims.sync(now)
        self.tenants.sync()
        self._foreign_borrowers.sync()
        self.engine.set_budgets(self.budgets.allowed_disruptions())

    def settle(self, now: float | None = None) -> None:
        """Seat the guarantees and work out which running pods are guaranteed. Nothing is started or evicted."""
        self.sync()
        self.engine.settle(now)

    def forecast(self, notice: float = 0) -> Generator[None, None, None]:
        """Renew the estimates and the bookings' shortfalls. The caller may put, drop and decide at each pause."""
        yield from self.check_bookings()
        yield from self.estimates.refresh(notice)

    def check_bookings(self) -> Generator[None, None, None]:
        self.tenants.shortfalls = yield from find_shortfalls(self.engine)

    def decide(self, now: float = 0) -> list[Decision]:
        """Everything that is to be done now."""
        return [decision for turn in self.turns(now) for decision in turn]

    def turns(self, now: float = 0) -> Iterator[list[Decision]]:
        """The decisions, one gang at a time. The caller may stop between any two, and put or drop objects."""
        self.nodes.expire(now)
        self.quarantine.check(now)
        self._suspects.check(now)
        self.gated_pods.check(now)
        self.pods.owners.check(now)
        self.sync(now)
        self._starts.retry_clashes()
        self.pods.sync(now)
        touched = self.pods.gang_cache.take_touched()
        self.kept_room.check(now, touched)
        self.partial_gangs.check(now, touched)
        self.idle_gangs.check(now)
        if starts := self._starts.of_former_placeholders(now):
            yield [self._started(start) for start in starts]
        turns = self.engine.turns(now)
        while turn := next(turns, None):
            if decisions := list(filter(None, map(self._record, self._starts.without_vain_evictions(turn)))):
                yield decisions
            # Pods that have just been placed can change where others may go.
            if self.pods.sync(now):
                turns = self.engine.turns(now)

    def _record(self, decision: Decision) -> Decision | None:
        """Record a decision in the caches, and return it without its placeholder pods."""
        pod_cache = self.pods
        if isinstance(decision, Start):
            if not (settled := self._starts.settle(decision)):
                return None
            decision = settled
            pod_cache.gang_cache.started(decision.gang)
            self.partial_gangs.placed(decision.gang)
            for assignment in decision.assignments:
                pod_cache.placed(pod_cache.by_uid[assignment.uid].pod, assignment.node)
            assignments = tuple(assignment for assignment in decision.assignments if not is_placeholder(assignment.uid))
            return self._started(Start(decision.gang, assignments)) if assignments else None
        if decision.uids[0] not in pod_cache.by_uid:  # It is a claim, which cannot be hurried.
            return None
        self.claims.sharing.evict_along_with(decision)
        if self.engine.keeps_room(decision.gang):  # It is moving.
            self.kept_room.note(pod_cache.by_uid[decision.uids[0]], decision.at)
        uids = tuple(uid for uid in decision.uids if not is_placeholder(uid))
        return replace(decision, uids=uids) if uids else None

    def _started(self, start: Start) -> Start:
        for assignment in start.assignments:
            self.quarantine.placed(assignment.uid)
        return start

    def admission_facts(self, tenants: TenantCache | None = None) -> AdmissionFacts:
        """`tenants` takes the place of the cluster's own."""
        tenants = tenants or self.tenants
        cluster = ClusterFacts(self.settings, tenants.queues, self.pods.pod_groups.items)
        return AdmissionFacts(cluster, self.nodes, tenants.of, self.agent_nodes.could_run)

    def _admit(self, pod: Pod, membership: Membership) -> Pod:
        return self.source.admit(pod, None, self.admission_facts(), membership).pod

    def capacity_class(self, assignment: Assignment) -> str:
        return "borrowing" if self.engine.borrows(assignment) else "guaranteed"
