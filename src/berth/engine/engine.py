"""The engine's one door: facts go in, decisions come out. What can be asked of it is in `questions`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from math import inf

from berth.engine.actions.context import Context
from berth.engine.cycle.commit import Committer
from berth.engine.cycle.counts import Counts
from berth.engine.cycle.decisions import Cause, Decision, Start
from berth.engine.cycle.departures import Departures
from berth.engine.cycle.gang_scheduler import GangScheduler
from berth.engine.cycle.holds import Holds
from berth.engine.cycle.maintenance import Maintenance
from berth.engine.cycle.pending_reasons import Explainer
from berth.engine.cycle.queue import Phase, Queue
from berth.engine.cycle.timers import Timers
from berth.engine.guarantees.cell_reports import CellReports
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.questions import Questions
from berth.engine.state.assignment import Assignment, State, in_bytes
from berth.engine.state.cluster_state import ClusterState
from berth.model.affinity import PodAffinityRules
from berth.model.calendar import Window
from berth.model.config import EngineConfig
from berth.model.gang import Gang, PodRequirements
from berth.model.node_info import NodeInfo
from berth.model.tenant import CellRecord, PastUse, Tenant
from berth.model.topology import Level

_STUCK_AFTER = 30
"""Seconds beyond its grace period that a pod is given to go, since the kubelet and the API server take a moment."""

_ENDING = State.VACATING, State.TERMINATING


class Engine(Questions):
    def __init__(self, config: EngineConfig | None = None) -> None:
        self.config = config = config or EngineConfig()
        self._cluster = ClusterState()
        self._seat_map = seat_map = SeatMap(self._cluster)
        self._context = context = Context(seat_map, config)
        self._reconciler = Reconciler(seat_map, context.allocator, context.promoter, context.borrowed)
        self._queue = queue = Queue(context.order)
        self._holds = holds = Holds(seat_map, self._reconciler, queue, context.departments)
        self._departures = departures = Departures(seat_map, self._reconciler, queue)
        self._committer = Committer(context, self._reconciler, queue, holds, departures)
        self._maintenance, self._bookings = Maintenance(self._cluster), self._reconciler.bookings
        self._scheduler = GangScheduler(
            context, self._reconciler, queue, holds, self._committer, departures, self._maintenance
        )
        self._explainer = Explainer(context, self._scheduler, holds)
        self._cell_reports = CellReports(seat_map, self._reconciler)
        self._deadlines = Timers()
        """When each running pod's max-runtime is up, and when each terminating one counts as stuck."""
        self._reshaped = False

    # Facts.

    def set_levels(self, levels: tuple[Level, ...]) -> None:
        if levels != self._cluster.levels:
            self._cluster.set_levels(levels)
            self._reshaped = True

    def put_node(self, node: NodeInfo) -> None:
        node = self._maintenance.tainted_if_closed(node)
        if node != (before := self._cluster.nodes.get(node.name)):
            self._holds.end_among(self._cluster.on(node.name))
            if before:
                self._reconciler.edited(before)
            else:
                self._reconciler.came_or_went(node.name)
            self._cluster.put_node(node)
            self._reshaped = True

    def drop_node(self, name: str) -> None:
        if name in self._cluster.nodes:
            self._holds.end_among(self._cluster.on(name))
            self._reconciler.came_or_went(name)
            self._cluster.drop_node(name)
            self._reshaped = True

    def put_tenant(self, tenant: Tenant, records: Sequence[CellRecord] = (), past: PastUse | None = None) -> None:
        """`records` and `past` are what an earlier scheduler stored. They are read only for a new tenant."""
        if past and tenant.name not in self._seat_map.tenants:
            self._context.fair_share.restore(tenant.name, past)
        if tenant != self._bookings.tenants.get(tenant.name):
            with self._changing_tenant(tenant.name):
                self._reconciler.put_tenant(tenant, records)

    def raise_past_use(self, tenant: str, past: PastUse) -> None:
        self._context.fair_share.restore(tenant, past)

    def restore_counts(self, counts: Counts, now: float) -> None:
        """Before the first decision, and only for gangs that it has been told of."""
        for tenant, user, past in counts.users:
            self._context.fair_share.restore_user(tenant, user, past)
        self._scheduler.seat_holds.restore(counts.seat_holds, now)
        self._scheduler.reservations.restore(counts.reservations, counts.outlasted, now)

    def drop_tenant(self, name: str) -> None:
        if name in self._seat_map.tenants:
            with self._changing_tenant(name):
                self._reconciler.drop_tenant(name)
            self._context.fair_share.forget(name)
            self._cell_reports.forget(name)
            self._scheduler.borrow.exposure.forget(name)

    def put_window(self, name: str, window: Window | None) -> None:
        self._maintenance.put(name, window)

    def put_assignment(self, assignment: Assignment) -> None:
        """A pod is on a node, whoever put it there."""
        before = self._cluster.assignments.get(assignment.uid)
        if before and before.state is State.STUCK:
            assignment = before._replace(requirements=assignment.requirements)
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
        self._context.fair_share.has_users |= bool(assignment.policy.user)
        self._cluster.observe(assignment)
        if assignment.kept:
            self._departures.keep(assignment)
        self._reconciler.changed(assignment)
        self._watch_deadline(assignment)
        if before and _what_others_see(before) != _what_others_see(assignment):
            self._queue.room_grew(assignment.policy.tenant)
        elif not before and assignment.gang is None and any(a.reserved for a in self._cluster.on(assignment.node)):
            self._queue.retry_all()
        elif not before and assignment.outsider:  # It may leave too little in the cells that a gang waits for.
            owners = {seat.cell.tenant for seat in self._seat_map.on(assignment.node)}
            for key in self._scheduler.borrow.waiting_for_cells(owners):
                self._queue.retry(key)

    def release(self, uid: str, keep_room: bool = False) -> None:
        """A pod has finished or gone. Its gang can keep its room until `give_up_room`, or its own next turn."""
        if assignment := self.assignment(uid):
            self._deadlines.cancel(uid)
            if assignment.kept or (keep_room and assignment.running):
                self._departures.vacate(assignment)
            else:
                self._departures.free(assignment)

    def give_up_room(self, gang: str) -> None:
        self._departures.give_up(gang)

    def pass_room(self, gang: str, successor: str) -> None:
        """Give the room that a gang keeps to the waiting gang that is its next attempt."""
        self._holds.end(successor)
        self._departures.pass_on(gang, successor)
        if not (waiting := self._scheduler.waiting[successor]).blocked:
            self._queue.put(waiting, alone=True)

    def failed_on(self, gang: str, node: str) -> None:
        """For a while, the gang goes to this node only if it has no free place elsewhere."""
        self._scheduler.avoided.failures.add(gang, node, self._cluster.now)

    def avoid(self, nodes: Iterable[str]) -> None:
        """Any gang goes to these only if it has no free place elsewhere."""
        self._scheduler.avoided.suspects = frozenset(nodes)

    def allow_move(self, gang: str, whole: Gang | None) -> None:
        """A waiting gang has lost members. If they fit nowhere but `whole` does, those that run are evicted."""
        self._scheduler.allow_move(gang, whole)

    def set_main_gang(self, gang: str, main: str | None) -> None:
        """The gang is an optional member of `main`, and is evicted with it."""
        self._cluster.set_main_gang(gang, main)

    def replace_placeholder(self, uid: str, successor: str, requirements: PodRequirements) -> Assignment | None:
        """Pass an assignment, with its seat, to another pod of the gang, unless that pod does not fit in it."""
        assignment, layout = self._cluster.assignments[uid], self._cluster.layout
        rows = layout.rows_of.get(assignment.node)
        if not rows or assignment.leaving or not layout.node_filter.allowed(requirements.rules)[rows[0]]:
            return None
        requirements = in_bytes(requirements, layout.nodes[rows[0]], assignment.gpus)
        planned = assignment.requirements
        if (requirements.gpus, requirements.ports, requirements.claims) != (
            planned.gpus,
            planned.ports,
            planned.claims,
        ):
            return None
        if not requirements.volumes <= planned.volumes:
            return None
        if any(amount > planned.amount(resource) for resource, amount in requirements.requests):
            return None
        self._holds.end(assignment.gang or "")
        passed = assignment._replace(uid=successor, requirements=requirements)
        self._seat_map.hand_over(assignment, passed)
        self._deadlines.cancel(uid)
        self._watch_deadline(passed)
        return passed

    def give_up_on(self, gang: str) -> None:
        """End what is left of a gang that has lost members and cannot get them back."""
        if self._may_evict(gang):
            self._committer.evict(gang, Cause.BROKEN)

    def evict_for(self, winner: str, gang: str, cause: Cause) -> None:
        """The gang is in the winner's way, though the engine cannot see that."""
        if self._may_evict(gang):
            self._committer.evict(gang, cause, winner)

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
            self._queue.retry_all()

    def set_idle(self, gangs: Set[str]) -> None:
        """These running gangs may be ended for one that waits, whatever their standing."""
        if not gangs <= self._scheduler.idle:
            self._queue.retry_all()
        self._scheduler.idle = gangs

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
        return filter(None, self.every_turn(now))

    def every_turn(self, now: float) -> Iterator[list[Decision]]:
        """With the turns that lead to nothing."""
        queue = self._queue
        # 1. Act on the time that has passed.
        self._advance(now)
        for uid in self._deadlines.pop_due(now):
            assignment = self._cluster.assignments[uid]
            if assignment.state in _ENDING:
                self._departures.stop_waiting_for(assignment)
            else:
                self._committer.evict(assignment.gang or "", Cause.OVERTIME)
        for gang in filter(self._may_evict, self._maintenance.gangs_on_closed_nodes()):
            self._committer.evict(gang, Cause.MAINTENANCE)
        self._scheduler.expire()
        while True:
            # 2. Repair the cells, and promote borrowers for whom their tenant now has room.
            self.settle()
            if decisions := list(self._drain()):
                yield decisions
            # 3. Every gang has a turn at its own cells before any gang borrows.
            phase = next((phase for phase in Phase if queue.due(phase)), None)
            if phase is None:
                break
            for key in queue.turns(phase):
                self._scheduler.turn(phase, key)
                yield list(self._drain())
                if self._reconciler.due or (phase is Phase.BORROW and queue.due(Phase.OWN)):
                    break

    def settle(self, now: float | None = None) -> None:
        """Bring the seating, and the standing of what runs, up to date with the facts. Nothing is started."""
        if now is not None:
            self._advance(now)
        self._cluster.check_devices()
        self._departures.give_up_unusable(everywhere=self._reshaped)
        if self._reconciler.settle() or self._reshaped:
            self._context.fair_share.measure_again(everyone=self._reshaped)
            self._reshaped = False
            self._queue.retry_all()
        self._holds.end_unseated()
        self._context.fair_share.catch_up()
        self._scheduler.reservations.count_idle_devices()
        self._scheduler.seat_holds.count_idle_devices()

    def next_wake(self) -> float | None:
        """When `decide` will have something to do even if no fact changes."""
        wake = min(self._scheduler.next_wake(), self._reconciler.next_wake(), self._deadlines.next(), self.next_date)
        return wake if wake < inf else None

    def validate(self) -> None:
        """Recompute every index from the facts, and fail if one has drifted."""
        context = self._context
        for part in (self._cluster, self._seat_map, context.borrowed, context.views, self._holds, self._departures):
            part.validate()
        self._cell_reports.validate()

    def _advance(self, now: float) -> None:
        self._cluster.now = now
        for tenant in self._bookings.due():
            with self._changing_tenant(tenant.name):
                self._reconciler.put_tenant(tenant, ())
        if self._maintenance.advance():
            for node in list(self._cluster.nodes.values()):
                self.put_node(node)
            for gang in list(self.waiting_gangs()):
                self._scheduler.put(gang)

    @contextmanager
    def _changing_tenant(self, name: str) -> Iterator[None]:
        self._holds.end_for_tenant(name)
        self._scheduler.seat_holds.end_for_tenant(name)
        self._cluster.forget_derived()  # They depend on each tenant's cap on priority.
        self._reshaped = True
        yield
        self._context.departments.tenants_changed()

    def _drain(self) -> Iterator[Decision]:
        while self._committer.decisions:
            decision = self._committer.decisions.popleft()
            if isinstance(decision, Start):
                for assignment in decision.assignments:
                    self._watch_deadline(assignment)
            yield decision

    def _may_evict(self, gang: str) -> bool:
        return self.config.evicts and all(each.evictable for each in self._cluster.of_gang(gang))

    def _watch_deadline(self, assignment: Assignment) -> None:
        may_end = self.config.evicts and assignment.evictable
        if assignment.state in _ENDING:
            self._deadlines.set(assignment.uid, assignment.grace_ends + _STUCK_AFTER)
        elif assignment.policy.max_runtime and assignment.gang and assignment.running and may_end:
            self._deadlines.set(assignment.uid, assignment.ends)
        else:
            self._deadlines.cancel(assignment.uid)


def _what_others_see(each: Assignment) -> object:
    return each.requirements, each.allocation, each.leaving, each.policy, each.budgets, each.grace_ends, each.evictable
