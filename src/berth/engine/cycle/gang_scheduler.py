"""One gang's turn: start it, make room for it, hold room for it, or pass."""

from collections import Counter, deque
from dataclasses import dataclass, field
from heapq import heappop, heappush

from berth.engine.actions.borrow import BorrowAction
from berth.engine.actions.guaranteed import GuaranteedAction
from berth.engine.actions.victims import Plan, WaitCost
from berth.engine.cycle.decisions import Cause, Decision, Evict, Start
from berth.engine.cycle.queue import Phase, Queue
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.state.assignment import Assignment, State
from berth.model.config import EngineConfig
from berth.model.gang import Capacity, Gang

_MOST_CANCELLATIONS = 16
"""A gang whose hold is made and cancelled this often sits out the round, so that no dispute can hang it."""


@dataclass
class Hold:
    stage: Phase
    plan: Plan
    patient: bool
    """Those in its way are left to finish. Otherwise they are on their way out."""
    hurried: set[str] = field(default_factory=set)


class GangScheduler:
    def __init__(
        self,
        seat_map: SeatMap,
        reconciler: Reconciler,
        owning: GuaranteedAction,
        borrowing: BorrowAction,
        config: EngineConfig,
    ) -> None:
        self._seat_map, self._cluster, self._reconciler, self._config = seat_map, seat_map.cluster, reconciler, config
        self._borrowing = borrowing
        self._placers: dict[Phase, GuaranteedAction | BorrowAction] = {Phase.OWN: owning, Phase.BORROW: borrowing}
        self._owning = owning
        self.queue = Queue()
        self.waiting: dict[str, Gang] = {}
        self.holds: dict[str, Hold] = {}
        self.decisions: deque[Decision] = deque()
        self._starving: dict[tuple[str | None, Phase], str] = {}
        """Each tenant's one gang for which room accumulates. More such holds would idle the cluster."""
        self._alarms: list[tuple[float, str]] = []
        self._alarmed: set[str] = set()
        self._cancelled: Counter[str] = Counter()

    def put(self, gang: Gang) -> None:
        if gang != self.waiting.get(gang.key):
            before = self.waiting.get(gang.key)
            if not gang.blocked and (before is None or before.blocked):
                self._learn_from(gang)
            self.cancel_hold(gang.key)
            self.waiting[gang.key] = gang
            if gang.blocked:
                self.queue.drop(gang.key)
            else:
                self.queue.put(gang)

    def drop(self, key: str) -> None:
        self.cancel_hold(key)
        self.waiting.pop(key, None)
        self.queue.drop(key)

    def may(self, stage: Phase, gang: Gang) -> bool:
        """A gang has one standing, so a replacement for a borrower's member borrows too."""
        started_borrowing = gang.key not in self._seat_map.guaranteed and self.is_running(gang.key)
        if stage is Phase.BORROW:
            return started_borrowing or gang.policy.capacity is not Capacity.GUARANTEED
        wants_cells = gang.policy.capacity is not Capacity.BORROWED
        return wants_cells and not started_borrowing and gang.policy.tenant in self._seat_map.cells

    def is_starving(self, gang: Gang, stage: Phase) -> bool:
        return self._starving.get((gang.policy.tenant, stage)) == gang.key

    def is_running(self, key: str) -> bool:
        return any(assignment.running for assignment in self._cluster.of_gang(key))

    def turn(self, stage: Phase, key: str, now: float) -> None:
        gang, hold = self.waiting[key], self.holds.get(key)
        if stage is Phase.BORROW and not gang.group.peers and not self._could_ever_borrow(gang):
            self.queue.cannot_borrow(key)
            return
        if not self.may(stage, gang) or self._cancelled[key] > _MOST_CANCELLATIONS:
            return
        if gang.group.peers and not self.is_running(key):
            return  # Those that it would join are being evicted.
        # Its fewest members alone would take a snug domain, and leave the others outside.
        may_move = not hold or hold.patient or hold.stage is stage
        if gang.whole and may_move and (plan := self._free_way(stage, gang.whole)):
            self._carry_out(stage, gang.whole, plan, now)
            return
        if hold and not hold.patient and hold.stage is stage and not self._renew(gang, hold, now):
            self.cancel_hold(key)
        if key in self.waiting and not self._place(stage, gang, now) and not self._backfill(stage, gang, now):
            self._reserve(stage, gang, now)
        if stage is Phase.OWN and key in self.waiting:
            making_room = key in self.holds and not self.is_starving(gang, stage)
            if making_room or self._owning.has_gpus_for(gang, gang.group):
                self.queue.watch_cluster(key)

    def cancel_hold(self, key: str) -> None:
        if key in self.holds:
            for assignment in self._cluster.of_gang(key):
                self._reconciler.changed(assignment)
            self.lift(key)
            self._forget_hold(key)
            self._cancelled[key] += 1
            self.queue.put(self.waiting[key])

    def lift(self, key: str) -> None:
        """Take a gang's hold out of the ledger. In a trial, this shows the room as that gang may see it."""
        for assignment in self._held(key):
            self._seat_map.occupy(assignment.uid, None)
            self._cluster.release(assignment.uid)
        if not self._cluster.of_gang(key):
            self._seat_map.set_guaranteed(key, False)

    def evict(self, gang: str, cause: Cause, for_gang: str | None = None) -> None:
        self.cancel_hold(gang)
        pods = [assignment for assignment in self._cluster.of_gang(gang) if not assignment.leaving]
        for assignment in pods:
            self._cluster.put(assignment._replace(state=State.EVICTING))
        if pods:
            self.decisions.append(Evict(gang, tuple(assignment.uid for assignment in pods), cause, for_gang))

    def next_alarm(self) -> float | None:
        while self._alarms and self._alarms[0][1] not in self.waiting:
            self._alarmed.discard(heappop(self._alarms)[1])
        return self._alarms[0][0] if self._alarms else None

    def begin(self, now: float) -> None:
        """Start a round of decisions."""
        for key, times in self._cancelled.items():
            if times > _MOST_CANCELLATIONS:
                self.queue.retry(key)
        self._cancelled.clear()
        while (due := self.next_alarm()) is not None and due <= now:
            key = heappop(self._alarms)[1]
            self._alarmed.discard(key)
            self.queue.retry(key)

    def _learn_from(self, gang: Gang) -> None:
        """A tenant's cells are packed for its own mix, so that they fare as they would on their own."""
        for pod_set in gang.group.pod_sets():
            self._borrowing.scorer(None).observe(pod_set.requirements, pod_set.pods)
            if gang.policy.tenant:
                self._owning.scorer(gang.policy.tenant).observe(pod_set.requirements, pod_set.pods)

    def _could_ever_borrow(self, gang: Gang) -> bool:
        return gang.policy.capacity is not Capacity.GUARANTEED and not self._borrowing.beyond_limits(gang)

    def _held(self, key: str) -> list[Assignment]:
        return [assignment for assignment in self._cluster.of_gang(key) if assignment.reserved]

    def _free_way(self, stage: Phase, gang: Gang) -> Plan | None:
        """A place that costs nobody anything, booked as a hold."""
        with self._cluster.transaction() as transaction:
            self.lift(gang.key)
            plan = self._placers[stage].place(gang)
            if not plan or plan.blockers or plan.demoted:
                return None
            transaction.commit()
        return plan

    def _renew(self, gang: Gang, hold: Hold, now: float) -> bool:
        with self._cluster.transaction() as transaction:
            self.lift(gang.key)
            plan = self._placers[hold.stage].renew(gang, hold.plan.proposal)
            if plan:
                transaction.commit()
        if plan:
            self._carry_out(hold.stage, gang, plan, now)
        return plan is not None

    def _place(self, stage: Phase, gang: Gang, now: float) -> bool:
        """Look for a place. One that is not clear is taken only if it beats what is held already."""
        hold = self.holds.get(gang.key)
        with self._cluster.transaction() as transaction:
            self.lift(gang.key)
            if stage is Phase.BORROW and hold and hold.stage is Phase.OWN and not hold.patient:
                return False  # Its own devices are being cleared for it.
            plan = self._placers[stage].place(gang)
            if plan is None:
                return False
            starving = self.is_starving(gang, stage)
            if hold and not plan.clear and not (hold.patient and (starving or self._can_clear(gang, plan))):
                return False
            transaction.commit()
        self._carry_out(stage, gang, plan, now)
        return gang.key not in self.waiting or not self.holds[gang.key].patient

    def _backfill(self, stage: Phase, gang: Gang, now: float) -> bool:
        """Start it in room that is held, if it will be gone before that room is ready."""
        ends = now + gang.policy.max_runtime
        if not gang.policy.max_runtime or gang.key in self.holds or not self._config.evicts:
            return False
        lenders = [key for key, hold in self.holds.items() if hold.patient and ends <= hold.plan.ready < float("inf")]
        held = [assignment for key in lenders for assignment in self._held(key)]
        if not held:
            return False
        with self._cluster.transaction() as transaction:
            for assignment in held:  # Their seats stay occupied, and so stay where they are.
                self._cluster.release(assignment.uid)
            if not (plan := self._free_way(stage, gang)):
                return False
            transaction.commit()
            for assignment in held:
                self._cluster.put(assignment)
        self._carry_out(stage, gang, plan, now)
        return True

    def _reserve(self, stage: Phase, gang: Gang, now: float) -> None:
        """Hold the place that frees soonest for a gang that has waited long, or move its hold to a better one."""
        key, slot = gang.key, (gang.policy.tenant, stage)
        if now < gang.created + self._config.hold_after:
            if key not in self._alarmed:
                self._alarmed.add(key)
                heappush(self._alarms, (gang.created + self._config.hold_after, key))
            return
        rival = self._starving.get(slot)
        if rival != key and (key in self.holds or (rival and self.queue.turn(rival) < self.queue.turn(key))):
            return
        price, placer = WaitCost(), self._placers[stage]
        if rival != key and _takes_one_gpu(gang) and not placer.has_free_gpu(gang):
            return  # There is nothing to hold yet, and it will have its turn at the first GPU that frees.
        with self._cluster.transaction() as transaction:
            self.lift(rival or key)
            plan = placer.reserve(gang)
            if plan is None or not plan.blockers:
                if rival == key:
                    transaction.commit()
                    self._forget_hold(key)
                return
            if rival == key:
                present = self.holds[key].plan
                present.blockers = [a for a in present.blockers if a.uid in self._cluster.assignments]
                if present.blockers and price.cost(present) <= price.cost(plan):
                    return
            placer.hold(gang, plan.proposal)
            transaction.commit()
        if rival:
            self._forget_hold(rival)
            self.queue.put(self.waiting[rival], alone=rival == key)
        self.holds[key], self._starving[slot] = Hold(stage, plan, patient=True), key
        self.queue.put(gang, alone=True)

    def _can_clear(self, gang: Gang, plan: Plan) -> bool:
        return not plan.victims or (gang.policy.preempts and self._config.evicts)

    def _carry_out(self, stage: Phase, gang: Gang, plan: Plan, now: float) -> None:
        """Act on a way that is booked as a hold."""
        before = self.holds.get(gang.key)
        if before and (before.patient or before.plan.proposal != plan.proposal):
            self._forget_hold(gang.key)
        for other in {*plan.demoted, *(assignment.gang or "" for assignment in plan.blockers if assignment.reserved)}:
            self.cancel_hold(other)
        for other in plan.demoted:
            if other not in plan.victims and self._borrowing.past_limits(gang.policy.tenant):
                self.evict(other, Cause.PRIORITY, gang.key)
            for assignment in self._cluster.of_gang(other):
                self._reconciler.changed(assignment)
            self.queue.room_grew(gang.policy.tenant)
        if plan.clear:
            self._start(stage, gang, now)
            return
        hold = self.holds[gang.key] = Hold(
            stage, plan, not self._can_clear(gang, plan), before.hurried if before else set()
        )
        self.queue.put(gang, alone=True)
        if not hold.patient:
            self._make_room(gang, hold)
            if not before and not plan.demoted:  # A second look would find what the first has just found.
                self.queue.tried(stage, gang.key)

    def _make_room(self, gang: Gang, hold: Hold) -> None:
        reclaims = hold.stage is Phase.OWN
        slow: dict[str, list[str]] = {}
        for assignment in hold.plan.blockers:
            if assignment.leaving and assignment.uid not in hold.hurried and self._seat_map.borrows(assignment):
                slow.setdefault(assignment.gang or "", []).append(assignment.uid)
        if reclaims and self._config.evicts:
            self.decisions += (Evict(key, tuple(uids), Cause.HURRY, gang.key) for key, uids in slow.items())
        for victim in hold.plan.victims:
            self.evict(
                victim, Cause.RECLAIM if reclaims and victim not in hold.plan.demoted else Cause.PRIORITY, gang.key
            )
        hold.hurried.update(assignment.uid for assignment in hold.plan.blockers)

    def _start(self, stage: Phase, gang: Gang, now: float) -> None:
        assignments = tuple(
            assignment._replace(state=State.ASSUMED, started=now) for assignment in self._held(gang.key)
        )
        for assignment in assignments:
            self._cluster.put(assignment)
        if stage is Phase.BORROW:
            if any(self._cluster.nodes[assignment.node].devices.gpus for assignment in assignments):
                self._seat_map.demote(gang.key)
            for assignment in assignments:
                self._reconciler.changed(assignment)
        self.holds.pop(gang.key, None)
        self.drop(gang.key)
        self.decisions.append(Start(gang.key, assignments))

    def _forget_hold(self, key: str) -> None:
        """The room that it kept, and its tenant's right to a hold, are free for others."""
        hold, tenant = self.holds.pop(key), self.waiting[key].policy.tenant
        if self._starving.get((tenant, hold.stage)) == key:
            del self._starving[tenant, hold.stage]
        self.queue.room_grew(tenant)


def _takes_one_gpu(gang: Gang) -> bool:
    return sum(pod_set.pods * pod_set.requirements.gpus.count for pod_set in gang.group.pod_sets()) == 1
