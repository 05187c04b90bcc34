"""One gang's turn: start it, make room for it, hold room for it, or pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from berth.engine.actions.borrow import BorrowAction
from berth.engine.actions.guaranteed import GuaranteedAction
from berth.engine.actions.plan import Plan
from berth.engine.actions.victims import WaitCost
from berth.engine.cycle.commit import Committer
from berth.engine.cycle.holds import Holds, Nomination, Reservation
from berth.engine.cycle.queue import Phase, Queue
from berth.engine.cycle.timers import Timers
from berth.engine.guarantees.seat_map import SeatMap
from berth.model.config import EngineConfig
from berth.model.gang import Capacity, Gang


class GangScheduler:
    """No round of turns goes on for ever. A gang gets another turn only when room has been freed, and a hold frees
    its room only when its gang starts, finds a strictly better place, or loses it to a gang that outranks it.
    """

    def __init__(
        self,
        seat_map: SeatMap,
        queue: Queue,
        holds: Holds,
        committer: Committer,
        actions: tuple[GuaranteedAction, BorrowAction],
        config: EngineConfig,
    ) -> None:
        self._seat_map, self._cluster, self._config = seat_map, seat_map.cluster, config
        self._queue, self._holds, self._committer = queue, holds, committer
        self._guaranteed, self._borrow = actions
        self.waiting: dict[str, Gang] = {}
        self.timers = Timers()
        """When each gang is to have another turn, whatever else happens."""

    def put(self, gang: Gang) -> None:
        before = self.waiting.get(gang.key)
        if gang == before:
            return
        if not gang.blocked and (before is None or before.blocked):
            self._learn_from(gang)
        self._holds.end(gang.key)
        self.waiting[gang.key] = gang
        if gang.blocked:
            self._queue.drop(gang.key)
        else:
            self._queue.put(gang)

    def drop(self, key: str) -> None:
        self._holds.end(key)
        self.waiting.pop(key, None)
        self._queue.drop(key)
        self.timers.cancel(key)

    def may(self, phase: Phase, gang: Gang) -> bool:
        """A gang has one standing, so a replacement for a borrower's member borrows too."""
        started_borrowing = gang.key not in self._seat_map.guaranteed and self._is_running(gang.key)
        if phase is Phase.BORROW:
            return started_borrowing or gang.policy.capacity is not Capacity.GUARANTEED
        wants_cells = gang.policy.capacity is not Capacity.BORROWED
        return wants_cells and not started_borrowing and gang.policy.tenant in self._seat_map.cells

    def turn(self, phase: Phase, key: str) -> None:
        gang = self.waiting[key]
        if not self._has_turn(phase, gang):
            return
        # 1. Start with its optional members, if that costs nobody anything. Its fewest members alone would take a
        #    snug domain, and leave the others outside.
        if gang.whole and (plan := self._free_place(phase, gang.whole)):
            self._commit(gang.whole, plan)
        # 2. Start, or be nominated for a place whose pods are evicted.
        elif plan := self._place(phase, gang):
            self._commit(gang, plan, waits=not self._can_evict(gang, plan))
        # 3. Start in room that is reserved for another, if it will be gone before that room is ready.
        elif plan := self._backfill(phase, gang):
            self._commit(gang, plan)
        # 4. Once it has waited long, reserve the place that frees soonest.
        else:
            self._reserve(phase, gang)
        if key in self.waiting:
            self._queue.tried(phase, key)
            hold = self._holds.get(key)
            making_room = hold and not self._is_starving(phase, key)
            if phase is Phase.OWN and (making_room or self._guaranteed.has_gpus_for(gang, gang.group)):
                self._queue.watch_cluster(key)

    def _has_turn(self, phase: Phase, gang: Gang) -> bool:
        if phase is Phase.BORROW and not gang.group.peers and not self._could_ever_borrow(gang):
            self._queue.cannot_borrow(gang.key)
            return False
        if gang.group.peers and not self._is_running(gang.key):
            return False  # Those that it would join are being evicted.
        return self.may(phase, gang)

    def _free_place(self, phase: Phase, gang: Gang) -> Plan | None:
        hold = self._holds.get(gang.key)
        if isinstance(hold, Nomination) and _phase_of(hold.plan) is not phase:
            return None
        with self._without_hold(gang.key):
            plan = self._action(phase).place(gang)
        return plan if plan and not plan.blockers and not plan.demoted else None

    def _place(self, phase: Phase, gang: Gang) -> Plan | None:
        """A nominated gang gives its place up only for one that is clear, so that nobody is evicted for nothing."""
        action, hold = self._action(phase), self._holds.get(gang.key)
        if isinstance(hold, Nomination) and hold.plan.guaranteed and phase is Phase.BORROW:
            return None
        renews = isinstance(hold, Nomination) and _phase_of(hold.plan) is phase
        with self._without_hold(gang.key):
            renewed = action.renew(gang, hold.plan.proposal) if hold and renews else None
            plan = renewed if renewed and renewed.clear else action.place(gang)
        if not hold or (plan and plan.clear):
            return plan
        if renews and not renewed and not plan:
            self._holds.end(gang.key)
        if renews:
            return renewed or plan
        if (
            plan
            and isinstance(hold, Reservation)
            and (self._is_starving(phase, gang.key) or self._can_evict(gang, plan))
        ):
            return plan
        return None

    def _backfill(self, phase: Phase, gang: Gang) -> Plan | None:
        if not gang.policy.max_runtime or gang.key in self._holds or not self._config.evicts:
            return None
        ends = self._cluster.now + gang.policy.max_runtime
        later = [
            k for k, hold in self._holds.items() if isinstance(hold, Reservation) and ends <= hold.plan.ready < inf
        ]
        if not later:
            return None
        with self._cluster.transaction():
            for key in later:
                for assignment in self._holds.reserved(key):  # Their seats stay occupied, and so stay where they are.
                    self._cluster.release(assignment.uid)
            return self._free_place(phase, gang)

    def _reserve(self, phase: Phase, gang: Gang) -> None:
        key, action, price = gang.key, self._action(phase), WaitCost()
        if self._cluster.now < gang.created + self._config.hold_after:
            self.timers.set(key, gang.created + self._config.hold_after)
            return
        like = (k for k, hold in self._holds.items() if hold.gang.policy.tenant == gang.policy.tenant)
        rival = next((k for k in like if self._is_starving(phase, k)), None)
        if rival != key and (key in self._holds or (rival and self._queue.turn(rival) < self._queue.turn(key))):
            return
        if rival != key and _takes_one_gpu(gang) and not action.has_free_gpu(gang):
            return  # There is nothing to hold yet, and it will have its turn at the first GPU that frees.
        with self._without_hold(rival or key):
            plan = action.reserve(gang)
        if plan is None or not plan.blockers:
            if rival == key:
                self._holds.end(key)
            return
        if rival == key:
            hold = self._holds[key]
            hold.plan = hold.plan._replace(
                blockers=[a for a in hold.plan.blockers if a.uid in self._cluster.assignments]
            )
            if hold.plan.blockers and price.cost(hold.plan) <= price.cost(plan):
                return
        elif rival:
            self._holds.end(rival)
        self._commit(gang, plan, waits=True)
        if isinstance(reservation := self._holds.get(key), Reservation):
            reservation.starving = True

    def _is_starving(self, phase: Phase, key: str) -> bool:
        hold = self._holds.get(key)
        return isinstance(hold, Reservation) and hold.starving and _phase_of(hold.plan) is phase

    def _commit(self, gang: Gang, plan: Plan, waits: bool = False) -> None:
        self._committer.commit(gang, plan, waits)
        if plan.clear:
            self.drop(gang.key)

    @contextmanager
    def _without_hold(self, key: str) -> Iterator[None]:
        """A gang's own hold is not in its way."""
        with self._cluster.transaction():
            self._holds.hide(key)
            yield

    def _action(self, phase: Phase) -> GuaranteedAction | BorrowAction:
        return self._guaranteed if phase is Phase.OWN else self._borrow

    def _is_running(self, key: str) -> bool:
        return any(assignment.running for assignment in self._cluster.of_gang(key))

    def _can_evict(self, gang: Gang, plan: Plan) -> bool:
        return not plan.victims or (gang.policy.preempts and self._config.evicts)

    def _could_ever_borrow(self, gang: Gang) -> bool:
        return gang.policy.capacity is not Capacity.GUARANTEED and not self._borrow.beyond_limits(gang)

    def _learn_from(self, gang: Gang) -> None:
        """A tenant's cells are packed for its own mix, so that they fare as they would on their own."""
        for pod_set in gang.group.pod_sets():
            self._borrow.scorer(None).observe(pod_set.requirements, pod_set.pods)
            if gang.policy.tenant:
                self._guaranteed.scorer(gang.policy.tenant).observe(pod_set.requirements, pod_set.pods)


def _phase_of(plan: Plan) -> Phase:
    return Phase.OWN if plan.guaranteed else Phase.BORROW


def _takes_one_gpu(gang: Gang) -> bool:
    return sum(pod_set.pods * pod_set.requirements.gpus.count for pod_set in gang.group.pod_sets()) == 1
