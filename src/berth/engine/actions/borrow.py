"""Places a gang on whatever is idle. With no virtual clusters, every gang is placed here."""

from collections.abc import Callable, Hashable

import numpy as np

from berth.engine.actions.base import Action, EngineConfig, any_gpu_room
from berth.engine.actions.proposal import Proposal, assign, proposal_of, span_of
from berth.engine.actions.victims import EvictionCost, Plan, WaitCost, clear_way, keeping_ties, ways_in
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.usage import MILLI_GPU, Usage, milli_gpus
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.engine.state.assignment import Assignment, room_left
from berth.engine.state.topology_tree import Mask
from berth.engine.state.view import Floats, View
from berth.model.gang import DeviceRequest, Gang, SchedulingPolicy
from berth.model.node_info import NodeInfo
from berth.model.reasons import OverLimit


class BorrowAction(Action):
    """Each way that is returned has been booked as a hold."""

    def __init__(self, seating: SeatMap, usage: Usage, policy: EngineConfig) -> None:
        super().__init__(seating.ledger, policy)
        self._seating, self._usage = seating, usage
        self._numbers: dict[str, int] = {}

    def place(self, gang: Gang) -> Plan | None:
        allowed = self._within_limits(gang)
        if allowed is not None and not allowed.any():
            return None
        draft = self._search(gang, self._ledger.view, allowed)
        if draft and self._seating.cells:
            draft = self._safer(gang, draft, allowed) or draft
        return self._booked(gang, Plan(draft, []) if draft else self._by_priority(gang, allowed))

    def renew(self, gang: Gang, draft: Proposal) -> Plan | None:
        """The way to a place that was held, as things now stand."""
        may_go = self._yields_to(gang.terms)
        way = clear_way(self._sites(draft, may_go, {}), self.packer(None), self._eviction)
        way = keeping_ties(self._ledger, way, may_go)
        return self._booked(gang, way if way and self.budgets_allow(way.victims) else None)

    def reserve(self, gang: Gang) -> Plan | None:
        """The place that frees soonest. It is not booked."""

        def will_end(booking: Assignment) -> bool:
            # A hold that waits for an owner to stop using its own cells could idle the cluster for ever.
            return not booking.held and (self._seating.borrows(booking) or booking.ends < float("inf"))

        return next(iter(self._ways(gang, "patience", will_end, WaitCost(), self._within_limits(gang))), None)

    def hold(self, gang: Gang, draft: Proposal) -> None:
        for booking, _ in assign(self._ledger.layout, gang, draft):
            self._ledger.book(booking)

    def over_limit(self, gang: Gang) -> OverLimit | None:
        """The limit that keeps it from room which is free."""
        placement = Search(self._ledger.view, self.packer(None), gang.group).run()
        rows = [spot.row for spots in (placement or {}).values() for spot in spots]
        for gpu_type, limit in self._limits(gang.terms.tenant):
            borrowed, needed = self._borrowed(gang.terms.tenant, gpu_type), self._needed(gang, gpu_type)[rows]
            if needed.any() and borrowed + needed.max() > limit * MILLI_GPU:
                return OverLimit(
                    gang.terms.tenant or "", gpu_type, limit, borrowed / MILLI_GPU, needed.max() / MILLI_GPU
                )
        return None

    def beyond_limits(self, gang: Gang) -> bool:
        """Whether a limit would stop it even if its tenant borrowed nothing else."""
        fits = [
            self._needed(gang, gpu_type) <= limit * MILLI_GPU for gpu_type, limit in self._limits(gang.terms.tenant)
        ]
        return bool(fits) and not np.logical_and.reduce(fits).any()

    def has_free_gpu(self, gang: Gang) -> bool:
        return any_gpu_room(self._ledger.view)

    def past_limits(self, tenant: str | None) -> bool:
        return any(self._borrowed(tenant, gpu_type) > limit * MILLI_GPU for gpu_type, limit in self._limits(tenant))

    def _safer(self, gang: Gang, draft: Proposal, allowed: Mask | None) -> Proposal | None:
        """As tight a place where it is less likely to be evicted.

        An occupied seat cannot move away, so its owner's next pod would evict whoever is in it. Another
        tenant's borrower is nearly as bad a neighbour: once it is promoted, a seat is fixed around it.
        """
        seating, ledger, tenant = self._seating, self._ledger, gang.terms.tenant

        def company(host: NodeInfo) -> float:
            """0 for none of a tenant's borrowers, the tenant's number if they are all one's, else -1."""
            tenants = {b.terms.tenant for b in ledger.on(host.name) if b.terms.tenant and seating.borrows(b)}
            return -1 if len(tenants) > 1 else sum(map(self._number, tenants))

        companies = ledger.column_of("company", company)
        friendly = (companies == 0) | (companies == (self._number(tenant) if tenant else 0))
        rows = [ledger.layout.rows_of[piece.host][0] for piece in draft]
        in_a_seat = any(seat.users for piece in draft for seat in seating.on(piece.host))
        if not in_a_seat and friendly[rows].all():
            return None
        for mask in [friendly if allowed is None else friendly & allowed] + [allowed] * in_a_seat:
            other = self._search(gang, seating.spare_view, mask)
            if other and span_of(ledger.layout, other) <= span_of(ledger.layout, draft):
                return other
        return None

    def _number(self, tenant: str) -> int:
        return self._numbers.setdefault(tenant, len(self._numbers) + 1)

    def _booked(self, gang: Gang, way: Plan | None) -> Plan | None:
        if way:
            self.hold(gang, way.draft)
        return way

    def _search(self, gang: Gang, view: View, allowed: Mask | None) -> Proposal | None:
        placement = Search(view, self.packer(None), gang.group).run(allowed)
        return proposal_of(view, gang.group, placement) if placement else None

    def _by_priority(self, gang: Gang, allowed: Mask | None) -> Plan | None:
        terms = gang.terms
        if min(self._ledger.priorities, default=terms.priority) >= terms.priority:
            return None
        ways = self._ways(gang, (terms.priority, terms.preempts), self._yields_to(terms), self._eviction, allowed)
        return next((way for way in ways if self.budgets_allow(way.victims)), None)

    def _yields_to(self, terms: SchedulingPolicy) -> Callable[[Assignment], bool]:
        return lambda booking: booking.leaving or (self._seating.borrows(booking) and self._outranks(terms, booking))

    def _ways(
        self,
        gang: Gang,
        key: Hashable,
        may_go: Callable[[Assignment], bool],
        price: EvictionCost | WaitCost,
        allowed: Mask | None,
    ) -> list[Plan]:
        ledger = self._ledger
        view = ledger.view_of(key, lambda host: room_left(host, (b for b in ledger.on(host.name) if not may_go(b))))
        weights = ledger.column_of(("weight", key), lambda host: price.weight(filter(may_go, ledger.on(host.name))))

        def occupants(row: int) -> list[Assignment]:
            return list(filter(may_go, ledger.on(view.hosts[row].name)))

        return ways_in(ledger, view, gang.group, self.packer(None), price, weights, occupants, may_go, allowed=allowed)

    def _limits(self, tenant: str | None) -> tuple[tuple[str, int], ...]:
        return self._seating.tenants[tenant].limits if tenant in self._seating.tenants else ()

    def _within_limits(self, gang: Gang) -> Mask | None:
        """The hosts whose type the tenant could borrow the whole gang's worth of."""
        allowed = None
        for gpu_type, limit in self._limits(gang.terms.tenant):
            left = max(0, limit * MILLI_GPU - self._borrowed(gang.terms.tenant, gpu_type))
            fits = self._needed(gang, gpu_type) <= left
            allowed = fits if allowed is None else allowed & fits
        return allowed

    def _borrowed(self, tenant: str | None, gpu_type: str) -> int:
        return sum(amount for gpu, amount in self._usage.borrowed(tenant).items() if gpu.is_type(gpu_type))

    def _needed(self, gang: Gang, gpu_type: str) -> Floats:
        """For each host, the thousandths of this type that the gang would take on hosts like it."""
        view = self._ledger.view
        needed = np.zeros(len(view))
        for role in gang.group.roles():
            ask = role.shape.gpus

            def each(cards: FreeDevices, ask: DeviceRequest = ask) -> int:
                return max((milli_gpus(ask, gpu) for gpu in cards.board.gpus if gpu.is_type(gpu_type)), default=0)

            needed += view.measure(("part", gpu_type, ask.memory, ask.fraction), each) * ask.count * role.pods
        # A gang has one standing, so a member that borrows a GPU host makes borrowers of those that run.
        seated = (b for b in self._ledger.of_gang(gang.key) if b.uid in self._seating.seat_of and not b.held)
        cards = [(b.shape.gpus, self._ledger.hosts[b.host].board.gpus[gpu]) for b in seated for gpu in b.gpus]
        if demoted := sum(milli_gpus(ask, gpu) for ask, gpu in cards if gpu.is_type(gpu_type)):
            needed += demoted * (fit.card_counts(view) > 0)
        return needed
