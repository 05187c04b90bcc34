"""Places a gang in its tenant's cells."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from berth.engine.actions.base import Action, EngineConfig, any_gpu_room
from berth.engine.actions.proposal import Proposal, assign, proposal_of, span_of
from berth.engine.actions.relocate_seats import Relocation
from berth.engine.actions.victims import EvictionCost, Plan, WaitCost, clear_way, hosts_by_ties, keeping_ties, ways_in
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.promotion import Promoter
from berth.engine.guarantees.seat_allocator import DisplacedCells, SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.tenant_views import TenantView, TenantViews
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter
from berth.engine.placement.search import Search
from berth.engine.state.assignment import Assignment
from berth.model.gang import Capacity, DeviceRequest, Gang, Group

_MOST_MOVES = 4
"""Attempts to move seats for one gang, before it settles for where they are."""


class GuaranteedAction(Action):
    """Each way that is returned has been booked as a hold, and its seats are occupied."""

    def __init__(self, seating: SeatMap, seater: SeatAllocator, adopter: Promoter, policy: EngineConfig) -> None:
        super().__init__(seating.ledger, policy)
        self._seating, self._seater, self._adopter = seating, seater, adopter
        self.views = TenantViews(seating)

    def place(self, gang: Gang) -> Plan | None:
        roles = list(gang.group.roles())
        with_gpus = {role.order for role in roles if role.shape.gpus.count}
        # Members without GPUs need no cell if there is room for them on other nodes.
        if len(with_gpus) < len(roles) and (with_gpus or gang.terms.capacity is not Capacity.GUARANTEED):
            if not with_gpus and (draft := self._with_the_rest(gang, [])):
                self._book(gang, draft)
                return Plan(draft, [])
            if with_gpus and (way := self._place(gang, gang.group.only(with_gpus, {}))):
                return way
        return self._place(gang, gang.group)

    def renew(self, gang: Gang, draft: Proposal) -> Plan | None:
        """The way to a place that was held, as things now stand."""
        if any(piece.seat and piece.seat.host != piece.host for piece in draft):
            return None
        return self._commit_best(gang, [self._way(gang, draft)])

    def reserve(self, gang: Gang) -> Plan | None:
        """The place in its cells that the tenant's own work will leave soonest. It is not booked."""
        own = self.views.promised(gang.terms.tenant or "")
        running = {uid for seat in own.seats for uid in seat.users if not self._ledger.bookings[uid].held}
        return next(iter(self._ways(gang, gang.group, own, running, WaitCost())), None)

    def hold(self, gang: Gang, draft: Proposal) -> None:
        for booking, seat in self._book(gang, draft):
            self._seating.occupy(booking.uid, seat)
        self._seating.set_guaranteed(gang.key, True)

    def has_free_gpu(self, gang: Gang) -> bool:
        return any_gpu_room(self.views.promised(gang.terms.tenant or "").view)

    def has_gpus_for(self, gang: Gang, group: Group) -> bool:
        """Whether the free part of its cells is large enough, whatever its shape and place."""
        view = self.views.promised(gang.terms.tenant or "").view
        asks = [(role.shape.gpus, role.pods) for role in group.roles() if role.shape.gpus.count]
        return all(
            fit.card_slots(view, DeviceRequest(1, ask.memory, fraction=ask.fraction)).sum() >= ask.count * pods
            for ask, pods in asks
        )

    def _place(self, gang: Gang, group: Group) -> Plan | None:
        tenant = gang.terms.tenant or ""
        own = self.views.promised(tenant)
        draft = self._search(gang, group, own)
        if draft and (way := self._tighter_in_place(gang, group, draft)):
            return way
        if draft and (way := self._secure(gang, group, draft)):
            return way
        if not own.seats:
            return None
        if self.has_gpus_for(gang, group):
            if any(each.require for each in group.groups()):
                draft = self._search(gang, group, self.views.actual(tenant))
                if draft and (way := self._commit_best(gang, [self._way(gang, draft)])):
                    return way
            if not all(seat.users for seat in own.seats) and (way := self._where_there_is_room(gang)):
                return way
        return self._despite_borrowers(gang, group, own) or self._by_priority(gang, group, own)

    def _despite_borrowers(self, gang: Gang, group: Group, own: TenantView) -> Plan | None:
        """A borrower's anti-affinity must not keep an owner out of its cells."""
        if not group.ties():
            return None
        draft = self._search(gang, group, own, AffinityFilter(self._ledger.census, self._gives_way))
        return self._secure(gang, group, draft) if draft else None

    def _gives_way(self, booking: Assignment) -> bool:
        return booking.gang is not None and (booking.leaving or self._seating.borrows(booking))

    def _search(
        self, gang: Gang, group: Group, own: TenantView, company: AffinityFilter | None = None
    ) -> Proposal | None:
        placement = Search(own.view, self.packer(gang.terms.tenant), group, company).run()
        return proposal_of(own.view, group, placement, own.seats) if placement else None

    def _tighter_in_place(self, gang: Gang, group: Group, draft: Proposal) -> Plan | None:
        """Occupied seats cannot be moved together, but among those that would do, some may be together already."""
        seats = {piece.seat for piece in draft if piece.seat}
        if len(seats) == 1 or not any(seat.users for seat in seats):
            return None
        layout, other = self._ledger.layout, self._search(gang, group, self.views.actual(gang.terms.tenant or ""))
        if not other or span_of(layout, other) >= span_of(layout, draft) or _idle_seats(other) > _idle_seats(draft):
            return None
        way = self._way(gang, other)
        return self._commit_best(gang, [way]) if way and way.clear else None

    def _secure(self, gang: Gang, group: Group, draft: Proposal) -> Plan | None:
        """Take the seats that were chosen, wherever they can be had with the fewest victims."""
        here = self._way(gang, draft)
        seats = {piece.seat for piece in draft if piece.seat}
        idle = [seat for seat in seats if not seat.users]
        if (
            here
            and here.clear
            and (not idle or (len(seats) == 1 and not group.peers and not self._seating.lent(idle[0])))
        ):
            return self._commit_best(gang, [here])
        moves = Relocation(self._seating, self._seater, self.packer(gang.terms.tenant), group, draft)
        # A seat that is part of a node can also slide over to other GPUs of that node.
        slides = any(len(seat.gpus) < len(self._ledger.hosts[seat.host or ""].board.gpus) for seat in seats)
        drafts = chain([draft] * slides, moves.clear_drafts())
        ways = [here, *(self._way(gang, each, sliding=True) for each in drafts)]
        if way := self._commit_best(gang, (way for way in ways if way and way.clear)):
            return way
        ways += (self._way(gang, each, sliding=True) for each in moves.cheap_drafts(self._eviction))
        blocked = (way for way in ways if way and not way.clear)
        return self._commit_best(gang, blocked) or self._commit_best(gang, [here])

    def _way(self, gang: Gang, draft: Proposal, sliding: bool = False) -> Plan | None:
        seating = self._seating
        limits: dict[Seat | None, FreeDevices] = {}
        for seat, host in {piece.seat: piece.host for piece in draft}.items():
            if seat:
                cards = [seating.room(seat).cards] if seat.host == host else []
                cards += [seating.movable_room(self._ledger.hosts[host]).cards] if sliding else []
                limits[seat] = cards[0]._replace(free=tuple(map(max, cards[0].free, cards[-1].free)))

        def may_go(booking: Assignment) -> bool | None:
            if booking.held and not seating.borrows(booking):
                return None  # It is in other seats, which have their own part of the host.
            return self._gives_way(booking)

        way = clear_way(self._sites(draft, may_go, limits), self.packer(gang.terms.tenant), self._eviction)
        return keeping_ties(self._ledger, way, self._gives_way)

    def _commit_best(self, gang: Gang, ways: Iterable[Plan | None]) -> Plan | None:
        ranked = list(filter(None, ways))
        if len(ranked) > 1:
            ranked.sort(key=self._rank)
        return next((way for way in ranked[:_MOST_MOVES] if self._commit(gang, way)), None)

    def _rank(self, way: Plan) -> tuple[object, ...]:
        """Fewest victims, then tightest, then the fewest borrowers left where the tenant's next pods will go."""
        cost, gone = self._eviction.cost(way), {booking.uid for booking in way.blockers}
        beside = (booking for host in {piece.host for piece in way.draft} for booking in self._ledger.on(host))
        exposed = sum(self._seating.borrows(booking) and booking.uid not in gone for booking in beside)
        return cost[:4], span_of(self._ledger.layout, way.draft), exposed, cost

    def _commit(self, gang: Gang, way: Plan) -> bool:
        draft = self._with_the_rest(gang, way.draft)
        if draft is None:
            return False
        with self._ledger.journal.trial() as trial:
            by_seat: dict[Seat, list[Assignment]] = {}
            for booking, seat in self._book(gang, draft):
                if seat:
                    by_seat.setdefault(seat, []).append(booking)
            self._seating.set_guaranteed(gang.key, True)
            debts: DisplacedCells = {}
            if all(self._adopter.claim(*entry, debts) for entry in by_seat.items()) and self._seater.repay(debts):
                trial.keep()
                way.draft = draft
                return True
        return False

    def _book(self, gang: Gang, draft: Proposal) -> list[tuple[Assignment, Seat | None]]:
        booked = [(booking, piece.seat) for booking, piece in assign(self._ledger.layout, gang, draft)]
        for booking, _ in booked:
            self._ledger.book(booking)
        return booked

    def _with_the_rest(self, gang: Gang, draft: Proposal) -> Proposal | None:
        """Add the roles that the draft leaves out, on nodes that have no GPUs."""
        placed: dict[int, set[str]] = {}
        for piece in draft:
            placed.setdefault(piece.role.order, set()).add(piece.host)
        if len(placed) == len(gang.members):
            return draft
        view, rest = self._ledger.view, gang.group.only(set(range(len(gang.members))) - placed.keys(), placed)
        plain = fit.card_counts(view) == 0
        placement = Search(view, self.packer(gang.terms.tenant), rest, self._company_of(draft)).run(plain)
        return [*draft, *proposal_of(view, rest, placement)] if placement else None

    def _company_of(self, draft: Proposal) -> AffinityFilter | None:
        if not (hosts := hosts_by_ties(draft)):
            return None
        company = AffinityFilter(self._ledger.census)
        for ties, names in hosts.items():
            company.plan(ties, company.named(names))
        return company

    def _where_there_is_room(self, gang: Gang) -> Plan | None:
        """Its seats may be on hosts that it does not accept, or too far apart. Try to bring them to it."""
        view, tenant = self._seating.spare_view, gang.terms.tenant or ""
        suitable = fit.card_counts(view) == 0
        for guarantee in set(self._seating.tenants[tenant].cells):
            typed = fit.card_slots(self._seating.movable_view, DeviceRequest(1, types=guarantee.types)) > 0
            suitable |= typed & view.eligibility.allowed(guarantee.rules)
        placement = Search(view, self.packer(tenant), gang.group).run(suitable)
        if placement is None:
            return None
        with self._ledger.journal.trial() as trial:
            booked = assign(view.layout, gang, proposal_of(view, gang.group, placement))
            for booking, _ in booked:
                self._ledger.book(booking)
            if not self._adopter.adopt(gang.key):
                return None
            trial.keep()
        return Plan([piece._replace(seat=self._seating.seat_of.get(booking.uid)) for booking, piece in booked], [])

    def _by_priority(self, gang: Gang, group: Group, own: TenantView) -> Plan | None:
        """Take cells from the tenant's lower priorities. They run on as borrowers if the seats can move away."""
        if min(self._ledger.priorities, default=gang.terms.priority) >= gang.terms.priority:
            return None
        users = [booking for seat in own.seats for booking in self._seating.users(seat)]
        lower = {booking.uid for booking in users if self._outranks(gang.terms, booking)}
        for inside in self._ways(gang, group, own, lower, self._eviction)[:_MOST_MOVES] if lower else ():
            demoted = list(dict.fromkeys(booking.gang or "" for booking in inside.blockers))
            with self._ledger.journal.trial() as trial:
                for key in demoted:
                    self._seating.demote(key)
                way = self._secure(gang, group, inside.draft)
                if way and self.budgets_allow([key for key in way.victims if key in demoted]):
                    trial.keep()
                    way.demoted = demoted
                    return way
        return None

    def _ways(
        self, gang: Gang, group: Group, own: TenantView, gone: set[str], price: EvictionCost | WaitCost
    ) -> list[Plan]:
        occupants = [[booking for booking in self._seating.users(seat) if booking.uid in gone] for seat in own.seats]
        weights = np.array([price.weight(some) for some in occupants])
        view, packer = self.views.without(own, gone), self.packer(gang.terms.tenant)
        return ways_in(
            self._ledger, view, group, packer, price, weights, occupants.__getitem__, lambda b: b.uid in gone, own.seats
        )


def _idle_seats(draft: Proposal) -> int:
    return len({piece.seat for piece in draft if piece.seat and not piece.seat.users})
