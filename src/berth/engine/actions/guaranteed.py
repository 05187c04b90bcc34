"""Places a gang in its tenant's cells, evicting borrowers only if nothing else will do."""

from collections.abc import Set
from functools import cached_property

import numpy as np

from berth.engine.actions.any_seat import AnySeat
from berth.engine.actions.context import Context
from berth.engine.actions.one_model import on_one_model
from berth.engine.actions.overflow import Overflow, overflows
from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal, proposal_of, span_of
from berth.engine.actions.relocate_seats import Relocation
from berth.engine.actions.rows import Candidates, SeatRows
from berth.engine.actions.seating import Seating
from berth.engine.actions.victims import VictimSearch
from berth.engine.actions.wait_cost import WaitCost
from berth.engine.arrays import Mask
from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.tenant_views import TenantView
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter
from berth.engine.placement.search import Search
from berth.model.gang import Capacity, DeviceRequest, Gang, Group

_MOST_DEMOTIONS = 4
"""How many choices of lower priorities are tried for one gang."""


class GuaranteedAction:
    def __init__(self, context: Context) -> None:
        self._context, self._seat_map, self._cluster = context, context.seat_map, context.cluster

    def place(self, gang: Gang, evicts: bool = True, held: Set[Seat] = frozenset()) -> Plan | None:
        """Without `evicts`, only a place that is free. `held` seats are kept for another of the tenant's gangs."""
        return on_one_model(self._cluster, gang, lambda each: self._place(each, evicts, held), self._context.cost)

    def _place(self, gang: Gang, evicts: bool, held: Set[Seat]) -> Plan | None:
        needs_no_cell = not gang.group.devices and gang.policy.capacity is not Capacity.GUARANTEED
        if needs_no_cell and (plan := self._outside_cells(gang, fit.card_counts(self._cluster.view) == 0)):
            return plan
        attempts = [_Attempt(seating) for seating in self._seatings(gang, held)]
        plans = []
        for attempt in attempts:
            if (plan := attempt.free_place()) and plan.clear:
                return plan
            plans.append(plan)
        if needs_no_cell and attempts[0].chosen and (plan := self._outside_cells(gang)):
            return plan
        if not evicts:
            return None
        ranked = self._context.eviction.ranked(filter(None, [*plans, *(each.reclaim() for each in attempts)]))
        return ranked[0] if ranked else next(filter(None, (self._by_priority(each.seating) for each in attempts)), None)

    def renew(self, gang: Gang, proposal: Proposal) -> Plan | None:
        """The plan for a place that was held, as things now stand."""
        if any(each.seat and each.overflow is None and each.seat.node != each.node for each in proposal):
            return None
        seating = Seating(self._context, gang, gang.group, frozenset())
        return seating.best([seating.plan(proposal)])

    def reserve(self, gang: Gang, held: Set[Seat]) -> Plan | None:
        """The place in its cells that the tenant's own work will leave soonest."""
        running, price = Candidates("running", lambda assignment: not assignment.reserved), WaitCost(self._cluster)

        def soonest(each: Gang) -> Plan | None:
            return self._among_own_work(self._seatings(each, held)[0]).soonest(running, price)

        return on_one_model(self._cluster, gang, soonest, price.cost)

    def has_gpus_for(self, gang: Gang) -> bool:
        """Whether its seats have enough free, wherever they are and whatever else it asks for."""
        return _has_gpus_for(self._context.views.promised(gang.policy.tenant or ""), gang.group, frozenset())

    def has_free_device(self, gang: Gang) -> bool:
        return fit.any_free_device(self._context.views.promised(gang.policy.tenant or "").view)

    def _outside_cells(self, gang: Gang, allowed: Mask | None = None) -> Plan | None:
        """For a gang without devices. It goes on nodes that have none if it can, and borrows before it evicts."""
        view = self._seat_map.free_outside_busy_seats_view
        result = Search(view, self._context.scorer(gang.policy.tenant), gang.group).run(allowed)
        return Plan(proposal_of(view, gang.group, result)) if result else None

    def _seatings(self, gang: Gang, held: Set[Seat]) -> list[Seating]:
        """Members without GPUs go on nodes without GPUs; or in seats; or wherever no seat is."""
        whole = Seating(self._context, gang, gang.group, held)
        with_gpus = {pod_set.order for pod_set in gang.group.pod_sets() if pod_set.requirements.gpus.count}
        if len(with_gpus) in (0, len(gang.members)):
            return [whole]
        part = gang.group.only(with_gpus, {})
        return [
            Seating(self._context, gang, part, held),
            whole,
            Seating(self._context, gang, part, held, anywhere=True),
        ]

    def _by_priority(self, seating: Seating) -> Plan | None:
        """Take cells from the tenant's lower priorities. They run on as borrowers if the gang can go elsewhere."""
        context, policy = self._context, seating.gang.policy
        if not any(tenant == policy.tenant and each < policy.priority for tenant, each in self._cluster.priorities):
            return None
        lower = Candidates("lower", lambda assignment: context.outranks(policy, assignment))
        for inside in self._among_own_work(seating).cheapest(lower, context.eviction)[:_MOST_DEMOTIONS]:
            demoted = list(dict.fromkeys(assignment.gang or "" for assignment in inside.blockers))
            with self._cluster.transaction():
                for key in demoted:
                    self._seat_map.demote(key)
                attempt = _Attempt(seating, inside.proposal)
                plan = attempt.free_place() or attempt.preempt()
                may_borrow = not context.limits.are_passed(policy.tenant)
                if plan and not self._cluster.overspent_budgets(
                    k for k in demoted if k in plan.victims or not may_borrow
                ):
                    return plan._replace(demoted=demoted)
        return None

    def _among_own_work(self, seating: Seating) -> VictimSearch:
        own = self._context.views.promised(seating.tenant)
        rows = SeatRows(self._seat_map, own)
        return VictimSearch(self._seat_map, rows, seating.group, seating.scorer, _unheld(own, seating.held))


class _Attempt:
    """To place a gang in the free part of its cells."""

    def __init__(self, seating: Seating, chosen: Proposal | None = None) -> None:
        self.seating, self._context = seating, seating.context
        own = self._context.views.promised(seating.tenant)
        self.chosen = chosen or self._search(own) or self._despite_neighbours_ports(own)
        """The seats that it would take on a private cluster."""
        self._possible = bool(self.chosen) or _has_gpus_for(own, seating.group, seating.held)

    def free_place(self) -> Plan | None:
        seating, chosen = self.seating, self.chosen
        if not self._possible:
            return None
        # 1. The chosen seats, where they are or on other nodes.
        if chosen and (plan := self._tighter_in_place(chosen) or self._relocation.free_place()):
            return plan
        # 2. Any other of its seats.
        if not chosen and (plan := self._in_place) and plan.clear and (plan := seating.complete(plan)):
            return plan
        if plan := self._any_seat.free_place():
            return plan
        # 3. Devices that no cell needs.
        return next(filter(None, (each.free_place() for each in self._overflows)), None)

    def reclaim(self) -> Plan | None:
        if not self._possible:
            return None
        seating = self.seating
        # The seats as they are need no move, so they are what keeps the promise.
        here = (self._relocation.here if self.chosen else self._in_place) or self._despite_anti_affinity()
        plans = [seating.best(self._any_seat.plans(seating.reclaimable)), seating.best([here])]
        plans += [seating.best(self._relocation.plans())] if self.chosen else []
        plans += [seating.best(each.plans()) for each in self._overflows]
        plans.sort(key=lambda plan: span_of(self._context.cluster.layout, plan.proposal) if plan else ())
        return next(iter(self._context.eviction.ranked(filter(None, plans))), None)

    def preempt(self) -> Plan | None:
        """Evict in the chosen seats, or whom it outranks. Any more, and a tenant could evict others at will, by
        outranking its own work."""
        seating, outranked = self.seating, self._context.outranked_by(self.seating.gang.policy)
        plans = [seating.best([self._relocation.here]), seating.best(self._any_seat.plans(outranked))]
        return next(iter(self._context.eviction.ranked(filter(None, plans))), None)

    @cached_property
    def _relocation(self) -> Relocation:
        assert self.chosen
        return Relocation(self.seating, self.chosen)

    @cached_property
    def _overflows(self) -> list[Overflow]:
        return list(overflows(self.seating, self.chosen)) if self.chosen else []

    @cached_property
    def _any_seat(self) -> AnySeat:
        return AnySeat(self.seating)

    @cached_property
    def _in_place(self) -> Plan | None:
        """Its seats may be closer together than was promised."""
        return self.seating.plan(self._search(self._context.views.actual(self.seating.tenant)))

    def _tighter_in_place(self, chosen: Proposal) -> Plan | None:
        """Busy seats cannot be moved together, but among those that would do, some may be together already."""
        seats, layout = {placement.seat for placement in chosen if placement.seat}, self._context.cluster.layout
        if len(seats) == 1 or not any(seat.users for seat in seats) or not (plan := self._in_place) or not plan.clear:
            return None
        tighter = span_of(layout, plan.proposal) < span_of(layout, chosen)
        return self.seating.complete(plan) if tighter and _idle_seats(plan.proposal) <= _idle_seats(chosen) else None

    def _despite_neighbours_ports(self, own: TenantView) -> Proposal | None:
        """Another team's pod may have the host port on a seat's node. The gang still counts as fitting that seat,
        so that it is guaranteed wherever else it can go."""
        if not any(pod_set.requirements.ports for pod_set in self.seating.group.pod_sets()):
            return None
        rooms = {}
        for row in own.view.rows_with_ports:
            pods = self._context.cluster.on(own.view.nodes[row].name)
            ports = (port for a in pods if a.policy.tenant == self.seating.tenant for port in a.requirements.ports)
            rooms[row] = own.view.rooms[row]._replace(ports=own.view.rooms[row].ports.intersection(ports))
        return self._search(TenantView(own.view.with_rooms(rooms), own.seats)) if rooms else None

    def _despite_anti_affinity(self) -> Plan | None:
        """A borrower's anti-affinity must not keep an owner out of its cells."""
        context = self._context
        if not self.seating.group.affinity():
            return None
        affinity_filter = AffinityFilter(context.cluster.affinity_index, self.seating.reclaimable.may_go)
        return self.seating.plan(self._search(context.views.promised(self.seating.tenant), affinity_filter))

    def _search(self, own: TenantView, affinity_filter: AffinityFilter | None = None) -> Proposal | None:
        seating = self.seating
        result = Search(own.view, seating.scorer, seating.group, affinity_filter).run(_unheld(own, seating.held))
        return proposal_of(own.view, seating.group, result, own.seats) if result else None


def _has_gpus_for(own: TenantView, group: Group, held: Set[Seat]) -> bool:
    def slots(request: DeviceRequest) -> int:
        return int(fit.card_slots(own.view, request._replace(types=(), model="", link=0))[_unheld(own, held)].sum())

    with_gpus = (pod_set for pod_set in group.pod_sets() if pod_set.requirements.gpus.count)
    return bool(own.seats) and all(slots(pod_set.requirements.gpus) >= pod_set.pods for pod_set in with_gpus)


def _unheld(own: TenantView, held: Set[Seat]) -> Mask:
    return np.array([seat not in held for seat in own.seats], bool) if held else np.ones(len(own.seats), bool)


def _idle_seats(proposal: Proposal) -> int:
    return len({placement.seat for placement in proposal if placement.seat and not placement.seat.users})
