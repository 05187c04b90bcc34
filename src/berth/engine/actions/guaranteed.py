"""Places a gang in its tenant's cells."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from berth.engine.actions.base import Action, any_gpu_room
from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal, assign, proposal_of, span_of
from berth.engine.actions.relocate_seats import Relocation
from berth.engine.actions.victims import EvictionCost, WaitCost, clear_way, hosts_by_ties, keeping_ties, ways_in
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
from berth.model.config import EngineConfig
from berth.model.gang import Capacity, DeviceRequest, Gang, Group

_MOST_MOVES = 4
"""Attempts to move seats for one gang, before it settles for where they are."""


class GuaranteedAction(Action):
    def __init__(self, seat_map: SeatMap, allocator: SeatAllocator, promoter: Promoter, config: EngineConfig) -> None:
        super().__init__(seat_map.cluster, config)
        self._seat_map, self._allocator, self._promoter = seat_map, allocator, promoter
        self.views = TenantViews(seat_map)

    def place(self, gang: Gang) -> Plan | None:
        pod_sets = list(gang.group.pod_sets())
        with_gpus = {pod_set.order for pod_set in pod_sets if pod_set.requirements.gpus.count}
        # Members without GPUs need no cell if there is room for them on other nodes.
        if len(with_gpus) < len(pod_sets) and (with_gpus or gang.policy.capacity is not Capacity.GUARANTEED):
            if not with_gpus and (proposal := self._with_the_rest(gang, [])):
                return Plan(proposal)
            if with_gpus and (plan := self._place(gang, gang.group.only(with_gpus, {}))):
                return plan
        return self._place(gang, gang.group)

    def renew(self, gang: Gang, proposal: Proposal) -> Plan | None:
        """The way to a place that was held, as things now stand."""
        if any(placement.seat and placement.seat.node != placement.node for placement in proposal):
            return None
        return self._best(gang, [self._plan(gang, proposal)])

    def reserve(self, gang: Gang) -> Plan | None:
        """The place in its cells that the tenant's own work will leave soonest."""
        own = self.views.promised(gang.policy.tenant or "")
        running = {uid for seat in own.seats for uid in seat.users if not self._cluster.assignments[uid].reserved}
        plans = self._plans(gang, gang.group, own, running, WaitCost())
        return plans[0]._replace(guaranteed=True) if plans else None

    def has_free_gpu(self, gang: Gang) -> bool:
        return any_gpu_room(self.views.promised(gang.policy.tenant or "").view)

    def has_gpus_for(self, gang: Gang, group: Group) -> bool:
        """Whether the free part of its cells is large enough, whatever its shape and place."""
        view = self.views.promised(gang.policy.tenant or "").view
        requests = [
            (pod_set.requirements.gpus, pod_set.pods) for pod_set in group.pod_sets() if pod_set.requirements.gpus.count
        ]
        return all(
            fit.card_slots(view, DeviceRequest(1, request.memory, fraction=request.fraction)).sum()
            >= request.count * pods
            for request, pods in requests
        )

    def _place(self, gang: Gang, group: Group) -> Plan | None:
        tenant = gang.policy.tenant or ""
        own = self.views.promised(tenant)
        proposal = self._search(gang, group, own)
        if proposal and (plan := self._tighter_in_place(gang, group, proposal)):
            return plan
        if proposal and (plan := self._secure(gang, group, proposal)):
            return plan
        if not own.seats:
            return None
        if self.has_gpus_for(gang, group):
            if any(each.require for each in group.groups()):
                proposal = self._search(gang, group, self.views.actual(tenant))
                if proposal and (plan := self._best(gang, [self._plan(gang, proposal)])):
                    return plan
            if not all(seat.users for seat in own.seats) and (plan := self._where_there_is_room(gang)):
                return plan
        return self._despite_borrowers(gang, group, own) or self._by_priority(gang, group, own)

    def _despite_borrowers(self, gang: Gang, group: Group, own: TenantView) -> Plan | None:
        """A borrower's anti-affinity must not keep an owner out of its cells."""
        if not group.affinity():
            return None
        proposal = self._search(gang, group, own, AffinityFilter(self._cluster.affinity_index, self._gives_way))
        return self._secure(gang, group, proposal) if proposal else None

    def _gives_way(self, assignment: Assignment) -> bool:
        return assignment.gang is not None and (assignment.leaving or self._seat_map.borrows(assignment))

    def _search(
        self, gang: Gang, group: Group, own: TenantView, affinity_filter: AffinityFilter | None = None
    ) -> Proposal | None:
        result = Search(own.view, self.scorer(gang.policy.tenant), group, affinity_filter).run()
        return proposal_of(own.view, group, result, own.seats) if result else None

    def _tighter_in_place(self, gang: Gang, group: Group, proposal: Proposal) -> Plan | None:
        """Occupied seats cannot be moved together, but among those that would do, some may be together already."""
        seats = {placement.seat for placement in proposal if placement.seat}
        if len(seats) == 1 or not any(seat.users for seat in seats):
            return None
        layout, other = self._cluster.layout, self._search(gang, group, self.views.actual(gang.policy.tenant or ""))
        if (
            not other
            or span_of(layout, other) >= span_of(layout, proposal)
            or _idle_seats(other) > _idle_seats(proposal)
        ):
            return None
        plan = self._plan(gang, other)
        return self._best(gang, [plan]) if plan and plan.clear else None

    def _secure(self, gang: Gang, group: Group, proposal: Proposal) -> Plan | None:
        """Take the seats that were chosen, wherever they can be had with the fewest victims."""
        here = self._plan(gang, proposal)
        seats = {placement.seat for placement in proposal if placement.seat}
        idle = [seat for seat in seats if not seat.users]
        if (
            here
            and here.clear
            and (not idle or (len(seats) == 1 and not group.peers and not self._seat_map.lent(idle[0])))
        ):
            return self._best(gang, [here])
        moves = Relocation(self._seat_map, self._allocator, self.scorer(gang.policy.tenant), group, proposal)
        # A seat that is part of a node can also slide over to other GPUs of that node.
        slides = any(len(seat.gpus) < len(self._cluster.nodes[seat.node or ""].devices.gpus) for seat in seats)
        proposals = chain([proposal] * slides, moves.clear_drafts())
        plans = [here, *(self._plan(gang, each, sliding=True) for each in proposals)]
        if plan := self._best(gang, (plan for plan in plans if plan and plan.clear)):
            return plan
        plans += (self._plan(gang, each, sliding=True) for each in moves.cheap_drafts(self._eviction))
        blocked = (plan for plan in plans if plan and not plan.clear)
        return self._best(gang, blocked) or self._best(gang, [here])

    def _plan(self, gang: Gang, proposal: Proposal, sliding: bool = False) -> Plan | None:
        seat_map = self._seat_map
        limits: dict[Seat | None, FreeDevices] = {}
        for seat, node in {placement.seat: placement.node for placement in proposal}.items():
            if seat:
                cards = [seat_map.room(seat).cards] if seat.node == node else []
                cards += [seat_map.unreserved_or_idle(self._cluster.nodes[node]).cards] if sliding else []
                limits[seat] = cards[0]._replace(free=tuple(map(max, cards[0].free, cards[-1].free)))

        def may_go(assignment: Assignment) -> bool | None:
            if assignment.reserved and not seat_map.borrows(assignment):
                return None  # It is in other seats, which have their own part of the node.
            return self._gives_way(assignment)

        plan = clear_way(self._candidates(proposal, may_go, limits), self.scorer(gang.policy.tenant), self._eviction)
        return keeping_ties(self._cluster, plan, self._gives_way)

    def _best(self, gang: Gang, plans: Iterable[Plan | None]) -> Plan | None:
        ranked = list(filter(None, plans))
        if len(ranked) > 1:
            ranked.sort(key=self._rank)
        return next(filter(None, (self._seated(gang, plan) for plan in ranked[:_MOST_MOVES])), None)

    def _rank(self, plan: Plan) -> tuple[object, ...]:
        """Fewest victims, then tightest, then the fewest borrowers left where the tenant's next pods will go."""
        cost, gone = self._eviction.cost(plan), {assignment.uid for assignment in plan.blockers}
        beside = (
            assignment
            for node in {placement.node for placement in plan.proposal}
            for assignment in self._cluster.on(node)
        )
        exposed = sum(self._seat_map.borrows(assignment) and assignment.uid not in gone for assignment in beside)
        return cost[:4], span_of(self._cluster.layout, plan.proposal), exposed, cost

    def _seated(self, gang: Gang, plan: Plan) -> Plan | None:
        """The plan for the whole gang, with the moves that bring its seats to its pods."""
        proposal = self._with_the_rest(gang, plan.proposal)
        if proposal is None:
            return None
        plan = plan._replace(proposal=proposal, guaranteed=True)
        assigned = assign(self._cluster.layout, gang, proposal)
        by_seat: dict[Seat, list[Assignment]] = {}
        for assignment, placement in assigned:
            if placement.seat:
                by_seat.setdefault(placement.seat, []).append(assignment)
        if all(self._promoter.holds(seat, pods) for seat, pods in by_seat.items()):
            return plan
        with self._seat_map.dry_run() as moves:
            for assignment, _ in assigned:
                self._cluster.put(assignment)
            self._seat_map.set_guaranteed(gang.key, True)
            displaced: DisplacedCells = {}
            seated = all(self._promoter.claim(seat, pods, displaced) for seat, pods in by_seat.items())
            return plan._replace(seat_moves=tuple(moves)) if seated and self._allocator.repay(displaced) else None

    def _with_the_rest(self, gang: Gang, proposal: Proposal) -> Proposal | None:
        """Add the pod sets that the proposal leaves out, on nodes that have no GPUs."""
        placed: dict[int, set[str]] = {}
        for placement in proposal:
            placed.setdefault(placement.pod_set.order, set()).add(placement.node)
        if len(placed) == len(gang.members):
            return proposal
        view, rest = self._cluster.view, gang.group.only(set(range(len(gang.members))) - placed.keys(), placed)
        plain = fit.card_counts(view) == 0
        result = Search(view, self.scorer(gang.policy.tenant), rest, self._company_of(proposal)).run(plain)
        return [*proposal, *proposal_of(view, rest, result)] if result else None

    def _company_of(self, proposal: Proposal) -> AffinityFilter | None:
        if not (nodes := hosts_by_ties(proposal)):
            return None
        affinity_filter = AffinityFilter(self._cluster.affinity_index)
        for affinity, names in nodes.items():
            affinity_filter.plan(affinity, affinity_filter.named(names))
        return affinity_filter

    def _where_there_is_room(self, gang: Gang) -> Plan | None:
        """Its seats may be on nodes that it does not accept, or too far apart. Try to bring them to it."""
        view, tenant = self._seat_map.free_outside_busy_seats_view, gang.policy.tenant or ""
        suitable = fit.card_counts(view) == 0
        for guarantee in set(self._seat_map.tenants[tenant].cells):
            typed = fit.card_slots(self._seat_map.unreserved_or_idle_view, DeviceRequest(1, types=guarantee.types)) > 0
            suitable |= typed & view.node_filter.allowed(guarantee.rules)
        result = Search(view, self.scorer(tenant), gang.group).run(suitable)
        if result is None:
            return None
        return self._promoted(gang, Plan(proposal_of(view, gang.group, result)))

    def _promoted(self, gang: Gang, plan: Plan) -> Plan | None:
        """A plan that was made without regard to seats, with whichever of the tenant's can be brought to it."""
        with self._seat_map.dry_run() as moves:
            assigned = assign(self._cluster.layout, gang, plan.proposal)
            for assignment, _ in assigned:
                self._cluster.put(assignment)
            if not self._promoter.promote(gang.key):
                return None
            proposal = [placement._replace(seat=self._seat_map.seat_of.get(a.uid)) for a, placement in assigned]
            return plan._replace(proposal=proposal, guaranteed=True, seat_moves=tuple(moves))

    def _by_priority(self, gang: Gang, group: Group, own: TenantView) -> Plan | None:
        """Take cells from the tenant's lower priorities. They run on as borrowers if the seats can move away."""
        if min(self._cluster.priorities, default=gang.policy.priority) >= gang.policy.priority:
            return None
        users = [assignment for seat in own.seats for assignment in self._seat_map.users(seat)]
        lower = {assignment.uid for assignment in users if self._outranks(gang.policy, assignment)}
        for inside in self._plans(gang, group, own, lower, self._eviction)[:_MOST_MOVES] if lower else ():
            demoted = list(dict.fromkeys(assignment.gang or "" for assignment in inside.blockers))
            with self._cluster.transaction():
                for key in demoted:
                    self._seat_map.demote(key)
                plan = self._secure(gang, group, inside.proposal)
                if plan and self.budgets_allow([key for key in plan.victims if key in demoted]):
                    return plan._replace(demoted=demoted)
        return None

    def _plans(
        self, gang: Gang, group: Group, own: TenantView, gone: set[str], price: EvictionCost | WaitCost
    ) -> list[Plan]:
        occupants = [
            [assignment for assignment in self._seat_map.users(seat) if assignment.uid in gone] for seat in own.seats
        ]
        weights = np.array([price.weight(some) for some in occupants])
        view, scorer = self.views.without(own, gone), self.scorer(gang.policy.tenant)
        return ways_in(
            self._cluster,
            view,
            group,
            scorer,
            price,
            weights,
            occupants.__getitem__,
            lambda a: a.uid in gone,
            own.seats,
        )


def _idle_seats(proposal: Proposal) -> int:
    return len({placement.seat for placement in proposal if placement.seat and not placement.seat.users})
