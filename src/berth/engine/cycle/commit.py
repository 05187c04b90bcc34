"""Carries out plans. Nothing else starts a gang, holds room for it or evicts for it."""

from collections import deque

from berth.engine.actions.context import Context
from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import PodPlacement, Proposal, assign
from berth.engine.cycle.decisions import Cause, Decision, Evict, Start
from berth.engine.cycle.departures import Departures
from berth.engine.cycle.holds import Holds, Nomination, Reservation
from berth.engine.cycle.queue import Queue
from berth.engine.devices.free_resources import FreeResources
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.state.assignment import Assignment, State, charged, room_left
from berth.model.gang import Gang


class Committer:
    def __init__(
        self, context: Context, reconciler: Reconciler, queue: Queue, holds: Holds, departures: Departures
    ) -> None:
        self._seat_map, self._cluster, self._limits = context.seat_map, context.cluster, context.limits
        self._reconciler, self._queue, self._holds, self._departures = reconciler, queue, holds, departures
        self._config = context.config
        self.decisions: deque[Decision] = deque()
        """Made, and not yet handed to the shell."""

    def commit(self, gang: Gang, plan: Plan, waits: bool = False) -> None:
        """Start the gang if nobody is in its way. If anyone is, evict them, or with `waits` let them finish."""
        # 1. Clear away what the plan was made without: the gang's own hold, and the holds and seats that it takes.
        held = self._holds.get(gang.key)
        before = self._holds.end(gang.key, frees_room=bool(held and held.plan.proposal != plan.proposal))
        self._holds.end_among(plan.blockers)
        self._departures.give_up(gang.key)
        for other in plan.demoted:
            self.demote(other)
        # 2. Take the seats and the devices.
        self._seat_map.apply(plan.seat_moves)
        assignments = self._assign(gang, plan)
        for other in plan.demoted:
            if other not in plan.victims and self._limits.are_passed(gang.policy.tenant):
                self.evict(other, Cause.PRIORITY, gang.key, in_the_way=False)
        # 3. Start, or hold.
        if plan.clear:
            self._start(gang, plan, assignments)
        elif waits:
            self._holds.add(Reservation(gang, plan._replace(blockers=[a for a in plan.blockers if not a.reserved])))
        else:
            nomination = Nomination(gang, plan, before.hurried if isinstance(before, Nomination) else set())
            self._holds.add(nomination)
            self._evict_for(nomination)

    def evict(self, gang: str, cause: Cause, for_gang: str | None = None, in_the_way: bool = True) -> None:
        pods: list[Assignment] = []
        for each in self._cluster.with_optional_members(gang):
            self._holds.end(each)
            self._departures.give_up(each)
            pods += (assignment for assignment in self._cluster.of_gang(each) if assignment.running)
        for assignment in pods:
            self._cluster.put(assignment._replace(state=State.EVICTING))
        if pods:
            self.decisions.append(
                Evict(gang, tuple(each.uid for each in pods), cause, for_gang, self._cluster.now, in_the_way)
            )

    def move(self, whole: Gang, plan: Plan) -> None:
        """Evict what is left of a gang, to start again as a whole. Idle devices that it will borrow are kept for it."""
        self.evict(whole.key, Cause.BROKEN)
        if not plan.guaranteed:
            self.demote(whole.key)
            for assignment, _ in assign(self._cluster.layout, whole, plan.proposal, State.VACANT, self._cluster.now):
                self._departures.keep(assignment._replace(uid=f"{assignment.uid}/next"))

    def demote(self, gang: str) -> None:
        """Make a gang a borrower where it runs."""
        self._holds.end(gang)
        for assignment in self._cluster.of_gang(gang):
            self._reconciler.changed(assignment)
            self._queue.room_grew(assignment.policy.tenant)
        self._seat_map.demote(gang)

    def _assign(self, gang: Gang, plan: Plan) -> tuple[Assignment, ...]:
        state, started = (State.ASSUMED, self._cluster.now) if plan.clear else (State.RESERVED, 0)
        assigned = assign(self._cluster.layout, gang, plan.proposal, state, started)
        if plan.clear and any(assignment.allocation is None for assignment, _ in assigned):
            assigned = self._allocate(assigned, plan.proposal)
        for assignment, placement in assigned:
            self._cluster.put(assignment)
            self._seat_map.occupy(assignment.uid, placement.seat, placement.overflow)
        if plan.guaranteed:
            self._seat_map.set_guaranteed(gang.key, True)
        return tuple(assignment for assignment, _ in assigned)

    def _allocate(
        self, assigned: list[tuple[Assignment, PodPlacement]], proposal: Proposal
    ) -> list[tuple[Assignment, PodPlacement]]:
        """Choose the devices of the pods' claims, in the order in which the plan found room for them."""
        cluster, order = self._cluster, {id(placement): position for position, placement in enumerate(proposal)}
        rooms: dict[str, FreeResources] = {}
        done = {}
        for assignment, _ in sorted(assigned, key=lambda pair: order[id(pair[1])]):
            node = assignment.node
            room = rooms.get(node) or room_left(cluster.nodes[node], (a for a in cluster.on(node) if not a.reserved))
            allocation = room.allocate(assignment.requirements.claims, assignment.gpus)
            done[assignment.uid] = assignment._replace(allocation=allocation)
            rooms[node] = charged(room, [done[assignment.uid]])
        return [(done[assignment.uid], placement) for assignment, placement in assigned]

    def _start(self, gang: Gang, plan: Plan, assignments: tuple[Assignment, ...]) -> None:
        if not plan.guaranteed:
            # A gang has one standing, so a member that borrows a GPU node makes borrowers of those that run.
            if any(self._cluster.nodes[assignment.node].devices.gpus for assignment in assignments):
                self._seat_map.demote(gang.key)
            for assignment in assignments:
                self._reconciler.changed(assignment)
        self.decisions.append(Start(gang.key, assignments))

    def _evict_for(self, nomination: Nomination) -> None:
        key, plan = nomination.gang.key, nomination.plan
        terminating: dict[str, list[str]] = {}
        for assignment in plan.blockers:
            going = assignment.leaving or assignment.state is State.VACATING
            if going and assignment.uid not in nomination.hurried and self._seat_map.borrows(assignment):
                terminating.setdefault(assignment.gang or "", []).append(assignment.uid)
        for other, uids in terminating.items() if plan.guaranteed and self._config.evicts else ():
            self.decisions.append(Evict(other, tuple(uids), Cause.HURRY, key, self._cluster.now))
        with_pods = {assignment.gang for assignment in plan.blockers if assignment.state is State.ASSUMED}
        # Main gangs first, since each takes its optional members along in one eviction.
        for victim in sorted(plan.victims, key=self._cluster.main_gang.__contains__):
            self.evict(victim, self._cause(nomination, victim), key, in_the_way=victim in with_pods)
        nomination.hurried.update(assignment.uid for assignment in plan.blockers)

    def _cause(self, nomination: Nomination, victim: str) -> Cause:
        if nomination.plan.guaranteed:
            return Cause.PRIORITY if victim in nomination.plan.demoted else Cause.RECLAIM
        outranks, tenants = nomination.gang.policy.outranks, self._seat_map.tenants
        by_priority = all(outranks(each.policy, tenants) for each in self._cluster.of_gang(victim))
        return Cause.PRIORITY if by_priority else Cause.DEPARTMENT
