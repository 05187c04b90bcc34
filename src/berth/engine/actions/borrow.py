"""Places a gang on whatever is idle. With no virtual clusters, every gang is placed here."""

from collections.abc import Callable, Collection, Iterator, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from berth.engine.actions.borrowing_limits import passed_by_claims, rows_within_limits
from berth.engine.actions.context import Context
from berth.engine.actions.one_model import on_one_model
from berth.engine.actions.plan import Plan, Planner
from berth.engine.actions.proposal import Proposal, proposal_of, span_of
from berth.engine.actions.reprieve import candidates_for, fewest_blockers, with_anti_affinity
from berth.engine.actions.rows import Candidates, NodeRows, SeatRows
from berth.engine.actions.victims import VictimSearch
from berth.engine.actions.wait_cost import WaitCost
from berth.engine.arrays import Mask
from berth.engine.devices.free_resources import FreeResources, Gpus
from berth.engine.guarantees import lending
from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.domains import owners_at_risk, safety
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.engine.state.view import View
from berth.model.gang import Capacity, Gang, Group
from berth.model.node_info import NodeInfo

WAIT_FOR_CELLS = 24 * 3600
"""The longest that a gang waits for its own cells while it could borrow."""

_MOST_EXPOSURE = 64
"""A borrower's nodes, times the number of owners that may have to evict it."""

_MOST_SAFETY_LEVELS = 6


class _EmptyCells(NamedTuple):
    seats: list[tuple[Seat, Gpus, NodeInfo]]
    holds: dict[Group, bool]
    """Which gangs would fit. That stands until a seat moves, or its node changes."""


class BorrowAction:
    def __init__(self, context: Context) -> None:
        self._context, self._seat_map, self._cluster = context, context.seat_map, context.cluster
        self._scorer = context.scorer(None)
        self._all_nodes = NodeRows(self._cluster)
        self._numbers: dict[str, int] = {}
        self._empty_cells: dict[str, _EmptyCells] = {}

    def place(self, gang: Gang, evicts: bool = True) -> Plan | None:
        """Without `evicts`, only a place that is free."""
        if self._is_hopeless(gang, evicts):
            return None
        return self._checked(gang, lambda each: self._place(each, evicts), self._context.cost)

    def _is_hopeless(self, gang: Gang, evicts: bool) -> bool:
        """Every gang that waits has a turn whenever a pod ends, so most turns must end here."""
        context, policy = self._context, gang.policy
        if fit.may_hold(self._cluster.view, gang.group):
            return False
        if evicts and context.departments.entitlements(policy.tenant, gang.group):
            return False
        if not evicts or not context.outranks_anyone(policy):
            return True
        return not fit.may_hold(self._all_nodes.view(context.outranked_by(policy)), gang.group)

    def _checked(self, gang: Gang, planner: Planner, cost: Callable[[Plan], Any]) -> Plan | None:
        plan = on_one_model(self._cluster, gang, planner, cost)
        return None if plan and passed_by_claims(self._context, gang, plan.proposal) else plan

    def _place(self, gang: Gang, evicts: bool) -> Plan | None:
        allowed = rows_within_limits(self._context, gang)
        if not allowed.any():
            return None
        if tightest := self._search(gang, self._cluster.view, allowed):
            safest = self._safest(gang, tightest, allowed) if self._seat_map.cells else tightest
            if not self.is_too_exposed(gang, safest):
                return Plan(safest)
            if safest is not tightest and not self.is_too_exposed(gang, tightest):
                return Plan(tightest)
            allowed &= safety(self._seat_map, gang.group.devices) == np.inf
            if proposal := self._search(gang, self._cluster.view, allowed):
                return Plan(proposal)
        if not evicts:
            return None
        plan = self._for_its_department(gang, allowed)
        if plan is None and self._context.outranks_anyone(gang.policy):
            return self._evicting(gang, self._context.outranked_by(gang.policy), allowed)
        return plan

    def _for_its_department(self, gang: Gang, allowed: Mask) -> Plan | None:
        context = self._context
        may_evict = gang.policy.preempts and context.config.evicts
        for department, models in context.departments.entitlements(gang.policy.tenant, gang.group) if may_evict else ():
            rows = self._cluster.column_of(("of models", models), partial(_has_no_other_model, models)) > 0
            if plan := self._evicting(gang, context.outside(department, gang.policy), allowed & rows):
                return plan
        return None

    def _evicting(self, gang: Gang, candidates: Candidates, allowed: Mask) -> Plan | None:
        rows = self._lendable(self._all_nodes, gang)
        search = VictimSearch(self._seat_map, rows, gang.group, self._scorer, allowed)
        plans = search.cheapest(candidates, self._context.eviction)
        would_take_back = partial(self._context.departments.would_take_back, tenant=gang.policy.tenant)
        plan = next((each for each in plans if not would_take_back(each.victims)), None)
        return plan if plan and not self._cluster.overspent_budgets(plan.victims) else None

    def renew(self, gang: Gang, proposal: Proposal) -> Plan | None:
        """The plan for a place that was held, as things now stand."""
        may_go = self._context.outranked_by(gang.policy).may_go
        plan = fewest_blockers(
            candidates_for(self._cluster, proposal, may_go, {}), self._scorer, self._context.eviction
        )
        plan = with_anti_affinity(self._cluster, plan, may_go)
        if plan is None or self._cluster.overspent_budgets(plan.victims) or self.lending_limits(gang, plan.proposal):
            return None
        return plan

    def reserve(self, gang: Gang, avoid: Collection[str]) -> Plan | None:
        """The place that frees soonest. Busy seats and pinned cells are left out: their owners can come at any time."""
        return self._checked(gang, lambda each: self._reserve(each, avoid), WaitCost(self._cluster).cost)

    def _reserve(self, gang: Gang, avoid: Collection[str]) -> Plan | None:
        seat_map = self._seat_map

        def unpinned(node: NodeInfo, room: FreeResources) -> FreeResources:
            return seat_map.outside(room, [seat for seat in seat_map.on(node.name) if seat.confined])

        ending = Candidates("ending", lambda a: a.leaving or (a.running and seat_map.borrows(a)))
        rows = self._lendable(NodeRows(self._cluster, "unpinned", unpinned), gang)
        if not fit.may_hold(rows.view(ending), gang.group):
            return None
        allowed = rows_within_limits(self._context, gang)
        allowed[[row for node in avoid for row in self._cluster.layout.rows_of.get(node, ())]] = False
        search = VictimSearch(seat_map, rows, gang.group, self._scorer, allowed)
        return search.soonest(ending, WaitCost(self._cluster))

    def has_free_device(self, gang: Gang) -> bool:
        return fit.any_free_device(self._cluster.view)

    def lending_limits(self, gang: Gang, proposal: Proposal) -> list[str]:
        """The tenants whose limit forbids this place."""
        if not any(tenant.lending_limits for tenant in self._seat_map.tenants.values()):
            return []
        devices = {(placement.node, gpu) for placement in proposal for gpu in placement.gpus}
        return lending.exceeded_limits(self._seat_map, gang.policy.tenant, devices)

    def is_too_exposed(self, gang: Gang, proposal: Proposal) -> bool:
        """Whether it does better to wait for its own cells than to borrow this place.

        A large gang loses all its work as soon as any one owner has nowhere else to go. That is likely where cells are
        pinned, since their owners have few nodes to choose from and leave few to the others.
        """
        seat_map, rows_of = self._seat_map, self._cluster.layout.rows_of
        rows = list({rows_of[placement.node][0] for placement in proposal})
        patient = self._cluster.now < gang.created + WAIT_FOR_CELLS and gang.policy.capacity is Capacity.ANY
        if not seat_map.pinned or not patient or gang.group.peers or len(rows) * len(seat_map.cells) < _MOST_EXPOSURE:
            return False
        owners = enumerate(owners_at_risk(seat_map, rows, gang.group.devices), 1)
        return any(len(rows) * number >= _MOST_EXPOSURE for number, _ in owners) and self._fits_empty_cells(gang)

    def _fits_empty_cells(self, gang: Gang) -> bool:
        """A gang that waits for its cells asks this whenever a pod ends."""
        tenant = gang.policy.tenant or ""
        seats = [(seat, seat.gpus, self._cluster.nodes[seat.node or ""]) for seat in self._seat_map.seats(tenant)]
        if tenant not in self._empty_cells or self._empty_cells[tenant].seats != seats:
            self._empty_cells[tenant] = _EmptyCells(seats, {})
        if gang.group not in (known := self._empty_cells[tenant].holds):
            empty = SeatRows(self._seat_map, self._context.views.promised(tenant))
            known[gang.group] = bool(
                Search(empty.view(Candidates("all", lambda _: True)), self._scorer, gang.group).run()
            )
        return known[gang.group]

    def _safest(self, gang: Gang, tightest: Proposal, allowed: Mask) -> Proposal:
        """Of the places on as few nodes and narrowest domains, the one where it is least likely to be evicted."""
        layout, view = self._cluster.layout, self._seat_map.free_outside_busy_seats_view
        rows = [layout.rows_of[placement.node][0] for placement in tightest]
        in_busy_seat = any(seat.users for placement in tightest for seat in self._seat_map.on(placement.node))
        for mask in self._safest_first(gang):
            if mask[rows].all() and not in_busy_seat:
                break
            other = self._search(gang, view, mask & allowed)
            if other and span_of(layout, other)[-2:] <= span_of(layout, tightest)[-2:]:
                return other
        return tightest

    def _safest_first(self, gang: Gang) -> Iterator[Mask]:
        """Another tenant's borrower is a risky neighbour too: once it is promoted, a seat is fixed around it."""
        seat_map, cluster, tenant = self._seat_map, self._cluster, gang.policy.tenant

        def neighbour(node: NodeInfo) -> float:
            """The number of the one tenant that borrows here; 0 for none, and -1 for several."""
            tenants = {a.policy.tenant for a in cluster.on(node.name) if a.policy.tenant and seat_map.borrows(a)}
            return -1 if len(tenants) > 1 else sum(map(self._number, tenants))

        neighbours = cluster.column_of("neighbour", neighbour)
        friendly = (neighbours == 0) | (neighbours == (self._number(tenant) if tenant else 0))
        friendly |= not gang.group.devices  # To keep such pods apart would spoil more nodes for gangs that need GPUs.
        levels = safety(seat_map, gang.group.devices)
        for level in [*np.unique(levels)[:0:-1][:_MOST_SAFETY_LEVELS], 0]:
            yield (levels >= level) & friendly
            yield levels >= level

    def _number(self, tenant: str) -> int:
        return self._numbers.setdefault(tenant, len(self._numbers) + 1)

    def _search(self, gang: Gang, view: View, allowed: Mask) -> Proposal | None:
        result = Search(view, self._scorer, gang.group).run(allowed)
        if result and self.lending_limits(gang, proposal_of(view, gang.group, result)):
            withheld = lending.withheld(self._seat_map, gang.policy.tenant)
            rows = {view.rows_of[node][0]: gpus for node, gpus in withheld.items()}
            view = view.with_rooms({row: view.rooms[row].without(gpus) for row, gpus in rows.items()})
            result = Search(view, self._scorer, gang.group).run(allowed)
        return proposal_of(view, gang.group, result) if result else None

    def _lendable(self, rows: NodeRows, gang: Gang) -> NodeRows:
        def usable(node: str, gpus: set[int], room: FreeResources) -> FreeResources:
            return rows.usable(self._cluster.nodes[node], room).without(gpus)

        withheld = lending.withheld(self._seat_map, gang.policy.tenant)
        return rows.except_on({node: partial(usable, node, gpus) for node, gpus in withheld.items()})


def _has_no_other_model(models: Set[str], node: NodeInfo) -> float:
    return all(gpu.model in models for gpu in node.devices.gpus if gpu.healthy)
