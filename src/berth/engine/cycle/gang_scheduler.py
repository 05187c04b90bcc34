"""One gang's turn: it starts, is nominated for a place, has room held for it, or waits."""

from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from functools import partial
from math import inf

from berth.engine.actions import repair
from berth.engine.actions.borrow import BorrowAction
from berth.engine.actions.borrowing_limits import beyond_limits
from berth.engine.actions.context import Context
from berth.engine.actions.exposure import WAIT_FOR_CELLS
from berth.engine.actions.guaranteed import GuaranteedAction
from berth.engine.actions.idle_gangs import idle_gangs_in_the_way
from berth.engine.actions.plan import Plan
from berth.engine.actions.rows import HOLDS, NodeRows
from berth.engine.cycle.avoided_nodes import AvoidedNodes
from berth.engine.cycle.commit import Committer
from berth.engine.cycle.decisions import Cause
from berth.engine.cycle.departures import Departures
from berth.engine.cycle.holds import Holds, Nomination, Reservation
from berth.engine.cycle.idle_budget import FIRM_AFTER
from berth.engine.cycle.maintenance import Maintenance
from berth.engine.cycle.nominations import Nominations, is_slow_to_leave
from berth.engine.cycle.queue import Phase, Queue
from berth.engine.cycle.reservations import Reservations
from berth.engine.cycle.seat_holds import SeatHolds
from berth.engine.cycle.timers import Timers
from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.placement import fit
from berth.engine.state.assignment import State
from berth.model.gang import Capacity, Gang

_SHORT_GRACE = 60
"""Seconds. A replacement waits this long for the pod that it replaces to go, rather than start farther away."""


class GangScheduler:
    """No round of turns goes on for ever. A gang gets another turn only when room has been freed, and a hold frees
    its room only when its gang starts, finds a strictly better place, or loses it to a gang that outranks it.
    """

    def __init__(
        self,
        context: Context,
        reconciler: Reconciler,
        queue: Queue,
        holds: Holds,
        committer: Committer,
        departures: Departures,
        maintenance: Maintenance,
    ) -> None:
        self._context, self._seat_map, self._cluster = context, context.seat_map, context.cluster
        self._queue, self._holds, self._committer, self._config = queue, holds, committer, context.config
        self.guaranteed, self.borrow = GuaranteedAction(context), BorrowAction(context)
        self.reservations = Reservations(context, self.borrow, queue, holds, committer)
        self._nominations = Nominations(context.seat_map, holds)
        self.seat_holds = SeatHolds(context, self.guaranteed, reconciler, queue)
        self.departures, self._maintenance = departures, maintenance
        self.avoided = AvoidedNodes(maintenance, reconciler.bookings)
        self.as_asked: dict[str, Gang] = {}
        self.waiting: dict[str, Gang] = {}
        """The same gangs, kept off the nodes whose maintenance they would overrun."""
        self._overruns = Timers()
        self.idle: Set[str] = frozenset()
        """Running gangs that are ended for any gang that has no other place."""
        self._as_a_whole: dict[str, Gang] = {}
        """For each gang that has lost members and may move: the same gang, with all its members waiting."""
        self._sent_to_borrow: set[str] = set()
        """Gangs that left held seats alone only because there was room to borrow."""
        self._timers = Timers()
        """When each gang will have waited long enough for a hold, or for its own cells."""

    def put(self, gang: Gang) -> None:
        before, self.as_asked[gang.key] = self.waiting.get(gang.key), gang
        gang, review = self._maintenance.restricted(gang)
        self._overruns.set(gang.key, review)
        if gang == before:
            return
        if not gang.blocked and (before is None or before.blocked):
            self._learn_from(gang)
        self._context.fair_share.has_users |= bool(gang.policy.user)
        self._holds.end(gang.key)
        self.seat_holds.end(gang.key)
        self.waiting[gang.key] = gang
        if gang.blocked:
            self._queue.drop(gang.key)
        else:
            self._queue.put(gang, alone=gang.key in self.departures.keeping)

    def allow_move(self, key: str, whole: Gang | None) -> None:
        if whole is None:
            self._as_a_whole.pop(key, None)
        elif whole != self._as_a_whole.get(key):
            self._as_a_whole[key] = whole
            self._queue.retry(key)

    def drop(self, key: str) -> None:
        self._holds.end(key)
        self._nominations.forget(key)
        self.borrow.forget(key)
        self.reservations.forget(key)
        self.seat_holds.forget(key)
        self.waiting.pop(key, None)
        self.as_asked.pop(key, None)
        self._overruns.cancel(key)
        self._queue.drop(key)
        self._timers.cancel(key)
        self._sent_to_borrow.discard(key)
        self._as_a_whole.pop(key, None)

    def expire(self) -> None:
        """Act on the time that has passed."""
        for key in self._nominations.begin_cycle():
            self._queue.retry(key)
        self.reservations.expire()
        self.seat_holds.expire()
        for key in list(self._overruns.pop_due(self._cluster.now)):
            self.put(self.as_asked[key])
        for key in self._timers.pop_due(self._cluster.now):
            self._queue.retry(key)

    def next_wake(self) -> float:
        return min(
            each.next() for each in (self._timers, self._overruns, self.reservations.timers, self.seat_holds.timers)
        )

    def may(self, phase: Phase, gang: Gang) -> bool:
        """A gang has one standing, so a replacement for a borrower's member borrows too."""
        started_borrowing = gang.key not in self._seat_map.guaranteed and self._is_running(gang.key)
        if phase is Phase.BORROW:
            return started_borrowing or gang.policy.capacity is not Capacity.GUARANTEED
        wants_cells = gang.policy.capacity is not Capacity.BORROWED and not self._seat_map.main_gang_borrows(gang.key)
        return wants_cells and not started_borrowing and gang.policy.tenant in self._seat_map.cells

    def turn(self, phase: Phase, key: str) -> None:
        gang, held = self.waiting[key], self._holds.get(key)
        if not self._has_turn(phase, gang):
            return
        # 1. Keep off nodes where work has failed or would be cut short, or else go back to the room that it has kept.
        if former := self.departures.in_kept_room(key):
            is_slow = any(self._cluster.now + _SHORT_GRACE < each.grace_ends < inf for each in former)
            if is_slow and (plan := self._free_place(phase, gang)):
                self._commit(gang, plan)
            return
        if self._can_only_wait(phase, gang):
            pass
        elif again := self._start_again(phase, gang):
            self._commit(*again)
        # 2. Start with its optional members, if that costs nobody anything. Its fewest members alone would take a
        #    snug domain, and leave the others outside.
        elif gang.whole and (plan := self._free_place(phase, gang.whole)):
            self._commit(gang.whole, plan)
        # 3. Start, or be nominated for a place whose pods are evicted. If they will be long in going, reserve it.
        elif plan := self._place(phase, gang):
            if not self._must_wait(gang, plan):
                self._commit(gang, plan)
            elif self.reservations.may_reserve(gang, plan):
                self._commit(gang, plan, waits=True)
            elif isinstance(self._holds.get(key), Nomination):
                self._holds.end(key)
        # 4. Start in room that is reserved for another, if it will be gone before that room is ready, or if its
        #    team or its user has had less than that gang's, or if it came first.
        elif plan := self._backfill(phase, gang):
            self.reservations.end_overtaken(gang, plan)
            self._commit(gang, plan)
        # 5. If the members that it has lost fit nowhere beside the others, start again as a whole.
        elif plan := self._place_to_move_to(phase, gang):
            self._committer.move(self._as_a_whole.pop(key), plan)
        # 6. End the gangs that leave their GPUs idle, if it would then fit.
        elif idle := self._idle_gangs_in_the_way(phase, gang):
            for other in idle:
                self._committer.evict(other, Cause.IDLE, key, in_the_way=False)
            self._queue.retry(key)
        # 7. Hold the place that frees soonest: once it has waited long, or at once if the hold would be firm.
        elif self._needs_a_hold(phase, gang):
            only_firm = self._cluster.now < gang.created + self._config.hold_after
            if phase is Phase.OWN:
                self.seat_holds.hold(gang, only_firm)
            elif plan := self.reservations.reserve(gang, only_firm):
                self._commit(gang, plan)
        if key in self.waiting:
            self._queue.tried(phase, key)
            waits = (gang.created + wait for wait in (self._first_hold_after, self._config.hold_after, WAIT_FOR_CELLS))
            self._timers.set(key, min((time for time in waits if time > self._cluster.now), default=inf))
            hold = self._holds.get(key)
            if phase is Phase.OWN and ((hold and hold.plan.guaranteed) or self.guaranteed.has_gpus_for(gang)):
                self._queue.watch_cluster(key)
            is_new = isinstance(hold, Nomination) and hold is not held
            if hold and is_new and not hold.plan.as_of(self._cluster.assignments).blockers:
                self._queue.retry(key)  # Only room that another gang kept was in its way.
            if phase is Phase.BORROW and key in self._sent_to_borrow:  # Another gang took that room first.
                self._sent_to_borrow.remove(key)
                self._queue.retry(key)

    def _held_against(self, gang: Gang) -> Set[Seat]:
        """The seats that it must leave to older gangs.

        A hold lapses so that nobody waits beside idle devices. It still binds a gang that can start by borrowing.
        """
        holds = self.seat_holds.against(gang)
        binding = [hold for hold in holds if not self.seat_holds.has_lapsed(hold)]
        if binding != holds and gang.key not in self._holds and self._can_borrow_now(gang):
            self._sent_to_borrow.add(gang.key)
            binding = holds
        return {seat for hold in binding for seat in hold.seats}

    def _has_turn(self, phase: Phase, gang: Gang) -> bool:
        if phase is Phase.BORROW and not gang.has_started and not self._could_ever_borrow(gang):
            self._queue.cannot_borrow(gang.key)
            return False
        joins = gang.key if gang.has_started else self._cluster.main_gang.get(gang.key)
        if joins and not any(each.state is State.ASSUMED for each in self._cluster.of_gang(joins)):
            return False  # Those that it would join are being evicted.
        if phase is Phase.BORROW and gang.key in self.departures.keeping and gang.key in self._seat_map.guaranteed:
            return False  # To borrow would cost it the guarantee that it keeps that room for.
        return self.may(phase, gang)

    def _can_only_wait(self, phase: Phase, gang: Gang) -> bool:
        """For its victims to go."""
        hold = self._holds.get(gang.key)
        if not isinstance(hold, Nomination) or gang.key in self.departures.keeping:
            return False
        return not self._nominations.needs_turn(hold) if _phase_of(hold.plan) is phase else hold.plan.guaranteed

    def _start_again(self, phase: Phase, gang: Gang) -> tuple[Gang, Plan] | None:
        """Gives up the room that the gang has kept. No other gang has a turn before it has tried to take it again."""
        kept = {assignment.node for assignment in self.departures.kept(gang.key)}
        choices = self.avoided.choices(gang, phase is Phase.BORROW, self._cluster.now)
        if not kept and not choices:
            return None
        self.departures.give_up(gang.key)
        for each in filter(None, (gang.whole, gang)):
            for rules in choices:
                if plan := repair.restricted_by(rules, each, partial(self._free_place, phase)):
                    return each, plan
            # Reservations were waiting for its members to finish, and they have not.
            reserved = {a.gang or "" for node in kept for a in self._cluster.on(node) if a.reserved}
            with self._without_reservations(phase, reserved):
                plan = repair.back_on(kept, each, partial(self._action(phase).place, evicts=False)) if kept else None
            if plan and not plan.blockers:
                return each, plan
        return None

    def _place_to_move_to(self, phase: Phase, gang: Gang) -> Plan | None:
        whole, hold = self._as_a_whole.get(gang.key), self._holds.get(gang.key)
        if not whole or isinstance(hold, Nomination) or (phase is Phase.OWN and self.may(Phase.BORROW, gang)):
            return None
        if not self._config.evicts or self._cluster.overspent_budgets([gang.key]):
            return None
        return repair.as_a_whole(whole, self._context, self.guaranteed, self.borrow)

    def _idle_gangs_in_the_way(self, phase: Phase, gang: Gang) -> list[str]:
        if not self.idle or not self._config.evicts or isinstance(self._holds.get(gang.key), Nomination):
            return []
        if phase is Phase.OWN and self.may(Phase.BORROW, gang) and self._could_ever_borrow(gang):
            return []  # It has yet to look for free devices to borrow.
        phases = [each for each in Phase if self.may(each, gang)]

        def place() -> Plan | None:
            self._holds.hide(gang.key)
            return next(filter(None, (self._action(each).place(gang, gang.policy.preempts) for each in phases)), None)

        return idle_gangs_in_the_way(
            self._seat_map, self.idle - {gang.key, self._cluster.main_gang.get(gang.key)}, place
        )

    def _plan(self, phase: Phase, gang: Gang, evicts: bool) -> Plan | None:
        if phase is Phase.OWN:
            return self.guaranteed.place(gang, evicts, self._held_against(gang))
        return self.borrow.place(gang, evicts)

    def _free_place(self, phase: Phase, gang: Gang) -> Plan | None:
        hold = self._holds.get(gang.key)
        if isinstance(hold, Nomination) and _phase_of(hold.plan) is not phase:
            return None
        with self._without_hold(gang.key):
            plan = self._plan(phase, gang, evicts=False)
        return plan if plan and not plan.blockers else None

    def _place(self, phase: Phase, gang: Gang) -> Plan | None:
        """A nominated gang gives its place up only for one that is clear, so that nobody is evicted for nothing."""
        hold = self._holds.get(gang.key)
        if hold is None:
            return self._plan(phase, gang, evicts=True)
        if isinstance(hold, Nomination) and hold.plan.guaranteed and phase is Phase.BORROW:
            return None
        borrows = phase is Phase.BORROW and not hold.plan.guaranteed
        if isinstance(hold, Reservation) and borrows and self.reservations.can_only_wait(hold):
            return None
        renews = isinstance(hold, Nomination) and _phase_of(hold.plan) is phase
        with self._without_hold(gang.key):
            renewed = self._action(phase).renew(gang, hold.plan.proposal) if renews else None
            plan = renewed if renewed and renewed.clear else self._plan(phase, gang, evicts=not renewed) or renewed
        if renews and not plan:
            self._holds.end(gang.key)
        if renews or (plan and plan.clear):
            return plan
        if plan is None or isinstance(hold, Nomination):
            return None
        # A hold only ever gives way to a stronger one, or two gangs could take each other's room for ever.
        stronger = plan.guaranteed if plan.guaranteed != hold.plan.guaranteed else not self._must_wait(gang, plan)
        return plan if stronger else None

    def _backfill(self, phase: Phase, gang: Gang) -> Plan | None:
        if not self._holds.reservations or not fit.may_hold(NodeRows(self._cluster).view(HOLDS), gang.group):
            return None
        may_fill = gang.policy.max_runtime and gang.key not in self._holds and self._config.evicts
        ends = self._cluster.now + gang.policy.max_runtime if may_fill else inf

        def may_take(hold: Reservation) -> bool:
            borrows = phase is Phase.BORROW and not hold.plan.guaranteed
            return (ends < inf and ends <= hold.plan.ready < inf) or (
                borrows and self._context.order.overtakes(gang, hold.gang, self.reservations.first_held(hold.gang.key))
            )

        later = [key for key, hold in self._holds.reservations.items() if may_take(hold)]
        if not later:
            return None
        with self._without_reservations(phase, later):
            return self._free_place(phase, gang)

    def _commit(self, gang: Gang, plan: Plan, waits: bool = False) -> None:
        self._committer.commit(gang, plan, waits)
        if plan.clear:
            self.drop(gang.key)
        elif plan.guaranteed:
            self.seat_holds.end(gang.key)

    @contextmanager
    def _without_hold(self, key: str) -> Iterator[None]:
        """A gang's own hold is not in its way."""
        with self._cluster.transaction():
            self._holds.hide(key)
            yield

    @contextmanager
    def _without_reservations(self, phase: Phase, gangs: Iterable[str]) -> Iterator[None]:
        with self._cluster.transaction():
            for key in (key for key in gangs if isinstance(self._holds[key], Reservation)):
                for assignment in self._holds.reserved(key):  # Their seats stay occupied, and so stay where they are.
                    if assignment.uid not in self._seat_map.seat_of or phase is Phase.BORROW:
                        self._cluster.release(assignment.uid)
            yield

    def _is_running(self, key: str) -> bool:
        return any(assignment.running for assignment in self._cluster.of_gang(key))

    def _must_wait(self, gang: Gang, plan: Plan) -> bool:
        """For victims that it may not evict, or for a long grace period, which only an owner may cut short."""
        if plan.victims:
            return not (gang.policy.preempts and self._config.evicts)
        return any(is_slow_to_leave(each, plan, self._cluster.now) for each in plan.blockers)

    @property
    def _first_hold_after(self) -> float:
        may_be_firm = self._cluster.with_runtime_limit and self._config.evicts
        return min(self._config.hold_after, FIRM_AFTER if may_be_firm else inf)

    def _needs_a_hold(self, phase: Phase, gang: Gang) -> bool:
        if self._cluster.now < gang.created + self._first_hold_after:
            return False
        # While no device is free, a gang that needs only one has nothing to save up.
        has_hold = gang.key in self._holds or self.seat_holds.get(gang.key)
        return bool(has_hold) or gang.group.devices != 1 or self._action(phase).has_free_device(gang)

    def _action(self, phase: Phase) -> GuaranteedAction | BorrowAction:
        return self.guaranteed if phase is Phase.OWN else self.borrow

    def _can_borrow_now(self, gang: Gang) -> bool:
        return self.may(Phase.BORROW, gang) and self.borrow.place(gang, evicts=False) is not None

    def _could_ever_borrow(self, gang: Gang) -> bool:
        return gang.policy.capacity is not Capacity.GUARANTEED and not beyond_limits(self._context, gang)

    def _learn_from(self, gang: Gang) -> None:
        """A tenant's cells are packed for its own mix, so that they fare as they would on their own."""
        for pod_set in gang.group.pod_sets():
            for tenant in {None, gang.policy.tenant}:
                self._context.scorer(tenant).observe(pod_set.requirements, pod_set.pods)


def _phase_of(plan: Plan) -> Phase:
    return Phase.OWN if plan.guaranteed else Phase.BORROW
