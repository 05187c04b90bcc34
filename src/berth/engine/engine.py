"""The engine's one door: facts go in, decisions come out."""

from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any

from berth.engine.actions.base import EngineConfig
from berth.engine.actions.borrow import BorrowAction
from berth.engine.actions.guaranteed import GuaranteedAction
from berth.engine.cycle.decisions import Cause, Decision, Start
from berth.engine.cycle.gang_scheduler import GangScheduler
from berth.engine.cycle.pending_reasons import Explainer
from berth.engine.cycle.queue import Phase
from berth.engine.guarantees.checkpoint import CellRecord
from berth.engine.guarantees.promotion import Promoter
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.guarantees.seat_allocator import SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.tenant_status import TenantStatus, status_of
from berth.engine.guarantees.usage import Usage
from berth.engine.state.assignment import Assignment, in_bytes
from berth.engine.state.cluster_state import ClusterState
from berth.model.gang import Gang, PodRequirements
from berth.model.node_info import NodeInfo
from berth.model.reasons import Reason
from berth.model.tenant import Tenant
from berth.model.topology import Level


class Engine:
    def __init__(self, policy: EngineConfig | None = None) -> None:
        self._policy = policy = policy or EngineConfig()
        self.ledger = ClusterState()
        self.seating = seating = SeatMap(self.ledger)
        self._usage = Usage(seating)
        seater = SeatAllocator(seating)
        adopter = Promoter(seating, seater)
        self._upkeep = Reconciler(seating, seater, adopter, self._usage)
        self._owning, borrowing = (
            GuaranteedAction(seating, seater, adopter, policy),
            BorrowAction(seating, self._usage, policy),
        )
        self._dispatcher = GangScheduler(seating, self._upkeep, self._owning, borrowing, policy)
        self._explainer = Explainer(self.ledger, self._dispatcher, self._owning, borrowing)
        self._queue = self._dispatcher.queue
        self._deadlines: list[tuple[float, str]] = []
        self._reshaped = False

    # Facts.

    def set_levels(self, levels: tuple[Level, ...]) -> None:
        if levels != self.ledger.levels:
            self.ledger.set_levels(levels)
            self._reshaped = True

    def put_host(self, host: NodeInfo) -> None:
        if host != self.ledger.hosts.get(host.name):
            self._cancel_holds(self.ledger.on(host.name))
            self.ledger.put_host(host)
            self._reshaped = True

    def drop_host(self, name: str) -> None:
        if name in self.ledger.hosts:
            self._cancel_holds(self.ledger.on(name))
            self.ledger.drop_host(name)
            self._reshaped = True

    def put_tenant(self, tenant: Tenant, records: Sequence[CellRecord] = ()) -> None:
        if tenant != self.seating.tenants.get(tenant.name):
            self._cancel_holds_of(tenant.name)
            self._upkeep.put_tenant(tenant, records)
            self._reshaped = True

    def drop_tenant(self, name: str) -> None:
        if name in self.seating.tenants:
            self._cancel_holds_of(name)
            self._upkeep.drop_tenant(name)
            self._reshaped = True

    def book(self, booking: Assignment) -> None:
        """A pod is on a host, whoever put it there."""
        before = self.ledger.bookings.get(booking.uid)
        if booking == before:
            return
        if before and (
            before.held or (before.host, before.gang, before.terms) != (booking.host, booking.gang, booking.terms)
        ):
            self._cancel_holds([before])
            if before.gang and not before.held:
                self._demote(before.gang)
        if booking.gang in self.seating.guaranteed and (not before or before.held or before.gang != booking.gang):
            self._demote(booking.gang)  # It has a member that no seat was found for. Adoption tries again.
        self.ledger.observe(booking)
        self._upkeep.changed(booking)
        self._watch_deadline(booking)
        if before and (before.shape, before.leaving, before.terms) != (booking.shape, booking.leaving, booking.terms):
            self._queue.room_grew(booking.terms.tenant)
        elif not before and booking.gang is None and any(b.held for b in self.ledger.on(booking.host)):
            self._queue.retry_all()

    def release(self, uid: str) -> None:
        """A pod has finished or gone."""
        booking = self.ledger.bookings.get(uid)
        if booking is None or booking.held:
            return
        self._upkeep.changed(booking)
        own = uid in self.seating.seat_of
        self.seating.occupy(uid, None)
        self.ledger.forget(booking)
        if booking.gang and not self.ledger.of_gang(booking.gang):
            self.seating.set_guaranteed(booking.gang, False)
        self._queue.room_grew(booking.terms.tenant if own else None)
        if booking.gang is None:
            for seat in self.seating.on(booking.host):
                self._queue.room_grew(seat.cell.tenant)

    def hand_over(self, uid: str, successor: str, shape: PodRequirements) -> Assignment | None:
        """Pass a booking, with its seat, to another pod of the gang, unless that pod does not fit in it."""
        booking, layout = self.ledger.bookings[uid], self.ledger.layout
        rows = layout.rows_of.get(booking.host)
        if not rows or booking.leaving or not layout.eligibility.allowed(shape.rules)[rows[0]]:
            return None
        shape = in_bytes(shape, layout.hosts[rows[0]], booking.gpus)
        if (shape.gpus, shape.ports) != (booking.shape.gpus, booking.shape.ports):
            return None
        if any(amount > booking.shape.amount(resource) for resource, amount in shape.requests):
            return None
        self._dispatcher.cancel_hold(booking.gang or "")
        seat, passed = self.seating.seat_of.get(uid), booking._replace(uid=successor, shape=shape)
        self.seating.occupy(uid, None)
        self.ledger.release(uid)
        self.ledger.book(passed)
        self.seating.occupy(successor, seat)
        return passed

    def give_up_on(self, gang: str) -> None:
        """End what is left of a gang that has lost members and cannot get them back."""
        if self._policy.evicts:
            self._dispatcher.evict(gang, Cause.BROKEN)

    def spare(self, uids: Iterable[str]) -> None:
        """These pods were to be evicted, and will not be."""
        for booking in filter(None, map(self.ledger.bookings.get, uids)):
            if booking.gang in self.seating.guaranteed:
                self._demote(booking.gang)
            self.book(booking._replace(leaving=False))

    def budgets_changed(self) -> None:
        self.ledger.forget_derived()
        self._queue.retry_all()

    def put_gang(self, gang: Gang) -> None:
        self._dispatcher.put(gang)

    def drop_gang(self, key: str) -> None:
        self._dispatcher.drop(key)

    # Decisions.

    def decide(self, now: float = 0) -> Iterator[Decision]:
        """Everything that is to be done now. The caller may stop early whenever `has_decisions` is false."""
        dispatcher, queue = self._dispatcher, self._queue
        self._end_overtime(now)
        dispatcher.begin(now)
        while True:
            self.settle()
            yield from self._drain()
            stage = next((stage for stage in Phase if queue.due(stage)), None)
            if stage is None:
                break
            for key in queue.turns(stage, self._usage.share if stage is Phase.BORROW else lambda _: 0):
                dispatcher.turn(stage, key, now)
                yield from self._drain()
                if self._upkeep.due or (stage is Phase.BORROW and queue.due(Phase.OWN)):
                    break

    @property
    def has_decisions(self) -> bool:
        """Whether `decide` is part-way through handing over the decisions of one turn."""
        return bool(self._dispatcher.decisions)

    def settle(self) -> None:
        """Bring the seating, and the standing of what runs, up to date with the facts. Nothing is started."""
        self.ledger.check_devices()
        if self._upkeep.settle() or self._reshaped:
            self._reshaped = False
            self._queue.retry_all()
        self._cancel_unseated_holds()

    def next_wake(self) -> float | None:
        """When `decide` will have something to do even if no fact changes."""
        while self._deadlines and not self._is_current(*self._deadlines[0]):
            heappop(self._deadlines)
        times = [self._dispatcher.next_alarm(), self._deadlines[0][0] if self._deadlines else None]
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
            return False, turn.fresh, turn.urgency, shares[gang.terms.tenant], turn

        gangs = self._dispatcher.waiting.values()
        shares = {tenant: self._usage.share(tenant) for tenant in {gang.terms.tenant for gang in gangs}}
        return sorted(gangs, key=place)

    def is_waiting(self, key: str) -> bool:
        return key in self._dispatcher.waiting

    def standing(self, tenant: str) -> TenantStatus:
        return status_of(tenant, self.seating, self._upkeep, self._usage)

    def validate(self) -> None:
        """Recompute every index from the facts, and fail if one has drifted."""
        for part in (self.ledger, self.seating, self._usage, self._owning.views):
            part.validate()
        assert {booking.gang for booking in self.ledger.bookings.values() if booking.held} == set(
            self._dispatcher.holds
        )

    def _drain(self) -> Iterator[Decision]:
        while self._dispatcher.decisions:
            decision = self._dispatcher.decisions.popleft()
            if isinstance(decision, Start):
                self._watch_deadline(decision.bookings[0])
            yield decision

    def _demote(self, gang: str) -> None:
        self._dispatcher.cancel_hold(gang)
        for booking in self.ledger.of_gang(gang):
            self._upkeep.changed(booking)
            self._queue.room_grew(booking.terms.tenant)
        self.seating.demote(gang)

    def _cancel_holds(self, bookings: Iterable[Assignment]) -> None:
        for gang in dict.fromkeys([booking.gang or "" for booking in bookings if booking.held]):
            self._dispatcher.cancel_hold(gang)

    def _cancel_holds_of(self, tenant: str) -> None:
        for key in list(self._dispatcher.holds):
            if self._dispatcher.waiting[key].terms.tenant == tenant:
                self._dispatcher.cancel_hold(key)

    def _cancel_unseated_holds(self) -> None:
        for key, hold in list(self._dispatcher.holds.items()):
            held = (booking for booking in self.ledger.of_gang(key) if booking.held)
            if sum(b.uid in self.seating.seat_of for b in held) < sum(bool(piece.seat) for piece in hold.way.draft):
                self._dispatcher.cancel_hold(key)

    def _watch_deadline(self, booking: Assignment) -> None:
        if booking.terms.max_runtime and booking.gang and self._policy.evicts:
            heappush(self._deadlines, (booking.ends, booking.gang))
            if (
                len(self._deadlines) > 2 * len(self.ledger.bookings) + 64
            ):  # Most gangs end long before their time is up.
                self._deadlines = sorted({each for each in self._deadlines if self._is_current(*each)})

    def _is_current(self, ends: float, gang: str) -> bool:
        return any(not b.held and not b.leaving and b.ends <= ends for b in self.ledger.of_gang(gang))

    def _end_overtime(self, now: float) -> None:
        while self._deadlines and self._deadlines[0][0] <= now:
            ends, gang = heappop(self._deadlines)
            if self._is_current(ends, gang):
                self._dispatcher.evict(gang, Cause.OVERTIME)
