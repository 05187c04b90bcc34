"""Places a gang on whatever is idle. With no virtual clusters, every gang is placed here."""

from collections.abc import Callable, Collection, Iterator, Mapping, Set
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from berth.engine.actions.borrowing_limits import passed_by_claims, rows_within_limits
from berth.engine.actions.context import Context
from berth.engine.actions.exposure import Exposure
from berth.engine.actions.one_model import on_one_model
from berth.engine.actions.plan import Plan, Planner
from berth.engine.actions.proposal import Proposal, proposal_of, span_of
from berth.engine.actions.reprieve import candidates_for, fewest_blockers, with_anti_affinity
from berth.engine.actions.rows import Candidates, NodeRows
from berth.engine.actions.victims import VictimSearch
from berth.engine.actions.wait_cost import WaitCost
from berth.engine.arrays import Floats, Mask
from berth.engine.devices.free_resources import FreeResources
from berth.engine.guarantees import lending
from berth.engine.guarantees.domains import Risk
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.engine.state.view import View
from berth.model.gang import Gang, PodRequirements
from berth.model.node_info import NodeInfo

_MOST_SAFETY_LEVELS = 6


class _Refusal(NamedTuple):
    """The places that a gang found and left alone, since it does better to wait for its own cells."""

    gang: Gang
    room: int
    """A hash of how many of its pods each node could take."""
    places: list[Proposal]


class BorrowAction:
    def __init__(self, context: Context) -> None:
        self._context, self._seat_map, self._cluster = context, context.seat_map, context.cluster
        self._scorer = context.scorer(None)
        self._all_nodes = NodeRows(self._cluster)
        self._numbers: dict[str, int] = {}
        self.exposure = Exposure(context)
        self._refusals: dict[str, _Refusal] = {}
        """By gang, while it waits for its cells."""

    def place(self, gang: Gang, evicts: bool = True) -> Plan | None:
        """Without `evicts`, only a place that is free."""
        if self.is_hopeless(gang, evicts):
            return None
        return self._checked(gang, lambda each: self._place(each, evicts), self._context.cost)

    def waiting_for_cells(self, tenants: Set[str]) -> list[str]:
        return [key for key, refusal in self._refusals.items() if refusal.gang.policy.tenant in tenants]

    def forget(self, key: str) -> None:
        self._refusals.pop(key, None)

    def is_hopeless(self, gang: Gang, evicts: bool, besides: Mapping[int, int] = {}) -> bool:
        """Every gang that waits has a turn whenever a pod ends, so most turns must end here.

        `besides` are, by pod set, how many pods may fit in room that the cluster's state does not show as free.
        """
        context, policy = self._context, gang.policy
        needs = [(each.requirements, each.pods - besides.get(each.order, 0)) for each in gang.group.pod_sets()]
        if _has_slots(self._cluster.view, needs):
            return False
        if evicts and context.departments.entitlements(policy.tenant, gang.group):
            return False
        if not evicts or not context.outranks_anyone(policy):
            return True
        return not _has_slots(self._all_nodes.view(context.outranked_by(policy)), needs)

    def _checked(self, gang: Gang, planner: Planner, cost: Callable[[Plan], Any]) -> Plan | None:
        plan = on_one_model(self._cluster, gang, planner, cost)
        return None if plan and passed_by_claims(self._context, gang, plan.proposal) else plan

    def _place(self, gang: Gang, evicts: bool) -> Plan | None:
        allowed = rows_within_limits(self._context, gang)
        if not allowed.any():
            return None
        risk = Risk(self._seat_map, gang.group.devices)
        if not self._refusal_stands(gang, allowed, risk):
            self._refusals.pop(gang.key, None)
            places = self._free_places(gang, allowed, risk)
            if place := next((each for each in places if not self.exposure.is_too_great(gang, each, risk)), None):
                return Plan(place)
            if places:
                self._refusals[gang.key] = _Refusal(gang, self._room_for(gang, allowed), places)
        if gang.key in self._refusals:
            allowed &= risk.safety == np.inf
            if proposal := self._search(gang, self._cluster.view, allowed):
                return Plan(proposal)
        if not evicts:
            return None
        plan = self._for_its_department(gang, allowed)
        if plan is None and self._context.outranks_anyone(gang.policy):
            return self._evicting(gang, self._context.outranked_by(gang.policy), allowed)
        return plan

    def _free_places(self, gang: Gang, allowed: Mask, risk: Risk) -> list[Proposal]:
        """The best first."""
        if not (tightest := self._search(gang, self._cluster.view, allowed)):
            return []
        safest = self._safest(gang, tightest, allowed, risk) if self._seat_map.cells else tightest
        return [tightest] if safest is tightest else [safest, tightest]

    def _refusal_stands(self, gang: Gang, allowed: Mask, risk: Risk) -> bool:
        """Until other nodes have room for it, or a place that it refused has become safe enough.

        It has a turn whenever a pod ends, and few pods leave room for one of its own.
        """
        refusal = self._refusals.get(gang.key)
        if not refusal or (refusal.gang, refusal.room) != (gang, self._room_for(gang, allowed)):
            return False
        too_exposed = (self.exposure.is_too_great(gang, each, risk) for each in refusal.places)
        return not gang.group.affinity() and all(too_exposed)

    def _room_for(self, gang: Gang, allowed: Mask) -> int:
        slots = (fit.slots(self._cluster.view, each.requirements) * allowed for each in gang.group.pod_sets())
        return hash((self._cluster.reshapes, *(each.tobytes() for each in slots)))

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

    def _safest(self, gang: Gang, tightest: Proposal, allowed: Mask, risk: Risk) -> Proposal:
        """Of the places on as few nodes and narrowest domains, the one where it is least likely to be evicted."""
        layout, view = self._cluster.layout, self._seat_map.free_outside_busy_seats_view
        rows = [layout.rows_of[placement.node][0] for placement in tightest]
        in_busy_seat = any(seat.users for placement in tightest for seat in self._seat_map.on(placement.node))
        for mask in self._safest_first(gang, risk.safety):
            if mask[rows].all() and not in_busy_seat:
                break
            other = self._search(gang, view, mask & allowed)
            if other and span_of(layout, other)[-2:] <= span_of(layout, tightest)[-2:]:
                return other
        return tightest

    def _safest_first(self, gang: Gang, levels: Floats) -> Iterator[Mask]:
        """Another tenant's borrower is a risky neighbour too: once it is promoted, a seat is fixed around it."""
        seat_map, cluster, tenant = self._seat_map, self._cluster, gang.policy.tenant

        def neighbour(node: NodeInfo) -> float:
            """The number of the one tenant that borrows here; 0 for none, and -1 for several."""
            tenants = {a.policy.tenant for a in cluster.on(node.name) if a.policy.tenant and seat_map.borrows(a)}
            return -1 if len(tenants) > 1 else sum(map(self._number, tenants))

        neighbours = cluster.column_of("neighbour", neighbour)
        friendly = (neighbours == 0) | (neighbours == (self._number(tenant) if tenant else 0))
        friendly |= not gang.group.devices  # To keep such pods apart would spoil more nodes for gangs that need GPUs.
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
        exceptions = {node: partial(usable, node, gpus) for node, gpus in withheld.items()}
        return rows.except_on(exceptions) if exceptions else rows


def _has_slots(view: View, needs: list[tuple[PodRequirements, int]]) -> bool:
    return all(fit.has_slots(view, *each) for each in needs)


def _has_no_other_model(models: Set[str], node: NodeInfo) -> float:
    return all(gpu.model in models for gpu in node.devices.gpus if gpu.healthy)
