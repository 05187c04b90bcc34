"""The engine's one door: facts go in, decisions come out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from berth.engine.actions.borrow import BorrowAction
from berth.engine.actions.guaranteed import GuaranteedAction
from berth.engine.cycle.commit import Committer
from berth.engine.cycle.decisions import Cause, Decision, Start
from berth.engine.cycle.gang_scheduler import GangScheduler
from berth.engine.cycle.holds import Holds
from berth.engine.cycle.pending_reasons import Explainer
from berth.engine.cycle.queue import Phase, Queue
from berth.engine.cycle.timers import Timers
from berth.engine.devices.free_resources import FreeResources
from berth.engine.guarantees.checkpoint import record_of
from berth.engine.guarantees.promotion import Promoter
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.guarantees.seat_allocator import SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.tenant_status import status_of
from berth.engine.guarantees.usage import Usage
from berth.engine.placement import fit
from berth.engine.state.assignment import Assignment, State, in_bytes, room_left
from berth.engine.state.cluster_state import ClusterState
from berth.engine.state.view import View
from berth.model.affinity import PodAffinityRules
from berth.model.config import EngineConfig
from berth.model.gang import Gang, PodRequirements
from berth.model.node_info import NodeInfo
from berth.model.reasons import Reason
from berth.model.tenant import CellRecord, Guarantee, Tenant, TenantStatus
from berth.model.topology import Level


class Engine:
    def __init__(self, config: EngineConfig | None = None) -> None:
        self._config = config = config or EngineConfig()
        self._cluster = ClusterState()
        self._seat_map = seat_map = SeatMap(self._cluster)
        self._usage = Usage(seat_map)
        allocator = SeatAllocator(seat_map)
        promoter = Promoter(seat_map, allocator)
        self._reconciler = Reconciler(seat_map, allocator, promoter, self._usage)
        self._guaranteed = GuaranteedAction(seat_map, allocator, promoter, config)
        actions = self._guaranteed, BorrowAction(seat_map, self._usage, config)
        self._queue = queue = Queue()
        self._holds = holds = Holds(seat_map, self._reconciler, queue)
        self._committer = Committer(seat_map, self._reconciler, self._usage, queue, holds, config)
        self._scheduler = GangScheduler(seat_map, queue, holds, self._committer, actions, config)
        self._explainer = Explainer(self._cluster, self._scheduler, holds, actions)
        self._deadlines = Timers()
        """When each pod's max-runtime is up."""
        self._reshaped = False

    # Facts.

    def set_levels(self, levels: tuple[Level, ...]) -> None:
        if levels != self._cluster.levels:
            self._cluster.set_levels(levels)
            self._reshaped = True

    def put_node(self, node: NodeInfo) -> None:
        if node != self._cluster.nodes.get(node.name):
            self._holds.end_among(self._cluster.on(node.name))
            self._cluster.put_node(node)
            self._reshaped = True

    def drop_node(self, name: str) -> None:
        if name in self._cluster.nodes:
            self._holds.end_among(self._cluster.on(name))
            self._cluster.drop_node(name)
            self._reshaped = True

    def put_tenant(self, tenant: Tenant, records: Sequence[CellRecord] = ()) -> None:
        if tenant != self._seat_map.tenants.get(tenant.name):
            self._holds.end_for_tenant(tenant.name)
            self._reconciler.put_tenant(tenant, records)
            self._reshaped = True

    def drop_tenant(self, name: str) -> None:
        if name in self._seat_map.tenants:
            self._holds.end_for_tenant(name)
            self._reconciler.drop_tenant(name)
            self._reshaped = True

    def put_assignment(self, assignment: Assignment) -> None:
        """A pod is on a node, whoever put it there."""
        before = self._cluster.assignments.get(assignment.uid)
        if assignment == before:
            return
        if before and (
            before.reserved
            or (before.node, before.gang, before.policy) != (assignment.node, assignment.gang, assignment.policy)
        ):
            self._holds.end_among([before])
            if before.gang and not before.reserved:
                self._committer.demote(before.gang)
        if before and before.reserved:  # Another scheduler, or an earlier leader, has bound it.
            before = None
        if assignment.gang in self._seat_map.guaranteed and (not before or before.gang != assignment.gang):
            self._committer.demote(assignment.gang)  # It has a member that no seat was found for. Adoption tries again.
        self._cluster.observe(assignment)
        self._reconciler.changed(assignment)
        self._watch_deadline(assignment)
        if before and (before.requirements, before.leaving, before.policy) != (
            assignment.requirements,
            assignment.leaving,
            assignment.policy,
        ):
            self._queue.room_grew(assignment.policy.tenant)
        elif not before and assignment.gang is None and any(a.reserved for a in self._cluster.on(assignment.node)):
            self._queue.retry_all()

    def release(self, uid: str) -> None:
        """A pod has finished or gone."""
        assignment = self._cluster.assignments.get(uid)
        if assignment is None or assignment.reserved:
            return
        self._reconciler.changed(assignment)
        own = uid in self._seat_map.seat_of
        self._seat_map.occupy(uid, None)
        self._cluster.forget(assignment)
        self._deadlines.cancel(uid)
        if assignment.gang and not self._cluster.of_gang(assignment.gang):
            self._seat_map.set_guaranteed(assignment.gang, False)
        self._queue.room_grew(assignment.policy.tenant if own else None)
        if assignment.gang is None:
            for seat in self._seat_map.on(assignment.node):
                self._queue.room_grew(seat.cell.tenant)

    def replace_placeholder(self, uid: str, successor: str, requirements: PodRequirements) -> Assignment | None:
        """Pass an assignment, with its seat, to another pod of the gang, unless that pod does not fit in it."""
        assignment, layout = self._cluster.assignments[uid], self._cluster.layout
        rows = layout.rows_of.get(assignment.node)
        if not rows or assignment.leaving or not layout.node_filter.allowed(requirements.rules)[rows[0]]:
            return None
        requirements = in_bytes(requirements, layout.nodes[rows[0]], assignment.gpus)
        if (requirements.gpus, requirements.ports) != (assignment.requirements.gpus, assignment.requirements.ports):
            return None
        if any(amount > assignment.requirements.amount(resource) for resource, amount in requirements.requests):
            return None
        self._holds.end(assignment.gang or "")
        seat, passed = self._seat_map.seat_of.get(uid), assignment._replace(uid=successor, requirements=requirements)
        self._seat_map.occupy(uid, None)
        self._cluster.release(uid)
        self._cluster.put(passed)
        self._deadlines.cancel(uid)
        self._watch_deadline(passed)
        self._seat_map.occupy(successor, seat)
        return passed

    def give_up_on(self, gang: str) -> None:
        """End what is left of a gang that has lost members and cannot get them back."""
        if self._config.evicts:
            self._committer.evict(gang, Cause.BROKEN)

    def cancel_evictions(self, uids: Iterable[str]) -> None:
        """These pods were to be evicted, and will not be."""
        for assignment in filter(None, map(self._cluster.assignments.get, uids)):
            if assignment.state is not State.EVICTING:
                continue
            if assignment.gang in self._seat_map.guaranteed:
                self._committer.demote(assignment.gang)
            self.put_assignment(assignment._replace(state=State.ASSUMED))

    def set_budgets(self, allowed_disruptions: Mapping[str, int]) -> None:
        """How many more pods each disruption budget lets go. Each assignment names its own budgets."""
        if allowed_disruptions != self._cluster.allowed_disruptions:
            self._cluster.allowed_disruptions = dict(allowed_disruptions)
            self._cluster.forget_derived()
            self._queue.retry_all()

    def set_other_nodes(self, nodes: Sequence[NodeInfo]) -> None:
        """Nodes that Berth does not use. The pods on them still count for affinity and spread."""
        self._cluster.affinity_index.set_others(nodes)

    def set_pod_affinity(self, uid: str, requirements: PodRequirements) -> None:
        """A placed pod's requirements, changed only in what other pods' affinity rules see of it."""
        self._cluster.put(self._cluster.assignments[uid]._replace(requirements=requirements))

    def pod_arrived(self, affinity: PodAffinityRules) -> None:
        """Retry the gangs whose affinity or spread waits for a pod like this."""
        self._cluster.affinity_index.arrived(affinity)

    def pods_changed(self) -> None:
        """A pod has left or been relabelled: retry the gangs that failed on affinity or spread."""
        self._cluster.affinity_index.departed()

    def put_gang(self, gang: Gang) -> None:
        self._scheduler.put(gang)

    def drop_gang(self, key: str) -> None:
        self._scheduler.drop(key)

    # Decisions.

    def decide(self, now: float = 0) -> list[Decision]:
        """Everything that is to be done now."""
        return [decision for turn in self.turns(now) for decision in turn]

    def turns(self, now: float = 0) -> Iterator[list[Decision]]:
        """The same, a gang's turn at a time. The caller may stop after any, and ask again once facts have changed."""
        queue = self._queue
        # 1. Act on the time that has passed.
        self._cluster.now = now
        for uid in self._deadlines.pop_due(now):
            self._committer.evict(self._cluster.assignments[uid].gang or "", Cause.OVERTIME)
        for key in self._scheduler.timers.pop_due(now):
            queue.retry(key)
        while True:
            # 2. Repair the cells, and promote borrowers for whom their tenant now has room.
            self.settle()
            if decisions := list(self._drain()):
                yield decisions
            # 3. Every gang has a turn at its own cells before any gang borrows.
            phase = next((phase for phase in Phase if queue.due(phase)), None)
            if phase is None:
                break
            for key in queue.turns(phase, self._usage.share if phase is Phase.BORROW else lambda _: 0):
                self._scheduler.turn(phase, key)
                if decisions := list(self._drain()):
                    yield decisions
                if self._reconciler.due or (phase is Phase.BORROW and queue.due(Phase.OWN)):
                    break

    def settle(self) -> None:
        """Bring the seating, and the standing of what runs, up to date with the facts. Nothing is started."""
        self._cluster.check_devices()
        if self._reconciler.settle() or self._reshaped:
            self._reshaped = False
            self._queue.retry_all()
        self._holds.end_unseated()

    def next_wake(self) -> float | None:
        """When `decide` will have something to do even if no fact changes."""
        times = self._scheduler.timers.next(), self._deadlines.next()
        return min((time for time in times if time is not None), default=None)

    # Questions. Ask them once `decide` has nothing more to do.

    def why(self, key: str) -> Reason | None:
        return self._explainer.why(key)

    def in_turn(self) -> list[Gang]:
        """The gangs that wait, as they would borrow. Last come those that no room would let start."""

        def place(gang: Gang) -> tuple[Any, ...]:
            if gang.blocked:
                return True, gang.created, gang.key
            turn = self._queue.turn(gang.key)
            return False, turn.fresh, turn.urgency, shares[gang.policy.tenant], turn

        gangs = self._scheduler.waiting.values()
        shares = {tenant: self._usage.share(tenant) for tenant in {gang.policy.tenant for gang in gangs}}
        return sorted(gangs, key=place)

    def is_waiting(self, key: str) -> bool:
        return key in self._scheduler.waiting

    def tenant_status(self, tenant: str) -> TenantStatus:
        return status_of(tenant, self._seat_map, self._reconciler, self._usage)

    @property
    def levels(self) -> tuple[Level, ...]:
        return self._cluster.levels

    @property
    def nodes(self) -> Mapping[str, NodeInfo]:
        return self._cluster.nodes

    @property
    def tenants(self) -> Mapping[str, Tenant]:
        return self._seat_map.tenants

    @property
    def free_view(self) -> View:
        """What is free on each node, in the order of the network. It is valid until the next fact or decision."""
        return self._cluster.view

    def assignment(self, uid: str) -> Assignment | None:
        """Of a pod that is bound, or is being bound. So are those of the next two methods."""
        assignment = self._cluster.assignments.get(uid)
        return assignment if assignment and not assignment.reserved else None

    def assignments_on(self, node: str) -> list[Assignment]:
        return [assignment for assignment in self._cluster.on(node) if not assignment.reserved]

    def assignments_of(self, gang: str) -> list[Assignment]:
        return [assignment for assignment in self._cluster.of_gang(gang) if not assignment.reserved]

    def borrows(self, assignment: Assignment) -> bool:
        return self._seat_map.borrows(assignment)

    def in_seat(self, uid: str) -> bool:
        """Whether the pod runs on devices that are guaranteed to its tenant."""
        return uid in self._seat_map.seat_of

    def cells(self, tenant: str) -> list[tuple[Guarantee, CellRecord]]:
        """Where each of the tenant's cells is now. Idle seats move as gangs need them."""
        return [(cell.guarantee, record_of(cell, self._seat_map)) for cell in self._seat_map.cells[tenant]]

    def seat_resources(self, tenant: str) -> list[tuple[NodeInfo, FreeResources]]:
        """Each of the tenant's seats: its node, and what it offers when it is empty."""
        return [(self.nodes[seat.node or ""], self._seat_map.carried(seat)) for seat in self._seat_map.seats(tenant)]

    def largest_node_memory(self, requirements: PodRequirements) -> int:
        """Among the nodes that could run such a pod if they were empty; 0 if there are none."""
        empty = self._cluster.view_of("empty", lambda node: room_left(node, ()))
        return int(empty.free("memory")[fit.slots(empty, requirements) > 0].max(initial=0))

    def validate(self) -> None:
        """Recompute every index from the facts, and fail if one has drifted."""
        for part in (self._cluster, self._seat_map, self._usage, self._guaranteed.views, self._holds):
            part.validate()

    def _drain(self) -> Iterator[Decision]:
        while self._committer.decisions:
            decision = self._committer.decisions.popleft()
            if isinstance(decision, Start):
                for assignment in decision.assignments:
                    self._watch_deadline(assignment)
            yield decision

    def _watch_deadline(self, assignment: Assignment) -> None:
        if assignment.policy.max_runtime and assignment.gang and assignment.running and self._config.evicts:
            self._deadlines.set(assignment.uid, assignment.ends)
        else:
            self._deadlines.cancel(assignment.uid)
