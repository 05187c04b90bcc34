"""Where a gang displaces the least. Reclaim, priority and holds all search here.

They differ in who may be counted as gone, and in what is cheap: `eviction_cost` ranks victims.
"""

from collections.abc import Iterable, Iterator, Set

import numpy as np

from berth.engine.actions.eviction_cost import EvictionCost
from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal, proposal_of
from berth.engine.actions.reprieve import NodeCandidate, Price, fewest_blockers, with_anti_affinity
from berth.engine.actions.rows import Candidates, Rows
from berth.engine.actions.shortlist import shortlist
from berth.engine.arrays import Mask
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement.affinity_filter import AffinityFilter
from berth.engine.placement.search import Search, SearchResult
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.assignment import Assignment
from berth.engine.state.view import View
from berth.model.gang import Group, SchedulingPolicy

_BUDGET_SEARCHES = 32
"""Searches for victims that disruption budgets allow."""

_MOST_SPARED = 64
"""How many of a plan's victims, dearest first, are each tried for whether the gang fits elsewhere without them."""


class VictimSearch:
    def __init__(self, seat_map: SeatMap, rows: Rows, group: Group, scorer: NodeScorer, allowed: Mask) -> None:
        self._cluster, self._tenants = seat_map.cluster, seat_map.tenants
        self._rows, self._group, self._scorer, self._allowed = rows, group, scorer, allowed

    def soonest(self, candidates: Candidates, price: Price) -> Plan | None:
        """For a gang that evicts nobody, and waits for the candidates to end."""
        return min(self._plans(candidates, self._rows.view(candidates), price), key=price.cost, default=None)

    def cheapest(self, candidates: Candidates, price: EvictionCost) -> list[Plan]:
        """Best first. A plan that overspends a disruption budget comes after all that do not."""
        # 1. Cost a shortlist of places.
        plans = price.ranked(self._within_budgets(candidates, price))
        # 2. Search again among lower priorities, until that fails.
        tried: set[object] = set()
        while plans and (lower := self._lower(candidates, plans[0], price, tried)):
            tried.add(lower.key)
            plans = price.ranked([*plans, *self._within_budgets(lower, price)])
        # 3. Spare each victim without which the gang still fits, on these nodes or on others.
        if plans and (fewer := self._spare(candidates, plans[0], price)):
            plans.insert(0, fewer)
        return plans

    def _lower(self, candidates: Candidates, plan: Plan, price: EvictionCost, tried: Set[object]) -> Candidates | None:
        """Candidates below the plan's highest priority: in any tenant, and then in those that it evicts from."""
        tenants, capped = self._tenants, price.cost(plan).priority
        payers, own = price.tenants(plan), price.own_priority(plan)

        def below_capped(policy: SchedulingPolicy) -> bool:
            return policy.capped_priority(tenants) < capped

        def below_own(policy: SchedulingPolicy) -> bool:
            return policy.tenant in payers and policy.priority < own

        for key, below in [(capped, below_capped), ((payers, own), below_own)][: 2 if tenants else 1]:
            lower = candidates.with_policy(key, below)
            if lower.key not in tried and any(below(SchedulingPolicy(*each)) for each in self._cluster.priorities):
                return lower
        return None

    def _within_budgets(self, candidates: Candidates, price: EvictionCost) -> list[Plan]:
        """Where the cheapest victims are too many for a budget, search again with some that it covers protected."""
        cluster, view = self._cluster, self._rows.view(candidates)
        plans = price.ranked(self._plans(candidates, view, price))
        if not any(cluster.overspent_budgets(plan.victims) for plan in plans):
            return plans
        covered = cluster.gangs_with_budgets()
        too_large = frozenset(gang for gangs in covered.values() for gang in gangs if cluster.overspent_budgets([gang]))
        choices = [too_large]
        for protected in (choices[n] for n in range(_BUDGET_SEARCHES) if n < len(choices)):
            fewer = candidates.besides(protected)
            found = price.ranked(self._plans(fewer, self._changed(view, protected, fewer), price, candidates))
            plans += found
            if found and price.cost(found[0]).overspends_budget:
                victims = sorted(found[0].victims, key=price.work)
                more = (protected | each for each in self._to_protect(victims, covered))
                choices += [each for each in dict.fromkeys(more) if each not in choices]
            elif found:
                break
        return plans

    def _to_protect(self, victims: list[str], covered: dict[str, set[str]]) -> Iterator[set[str]]:
        """Ways to keep within one overspent budget: spend it on the cheapest victims, or leave one of them out."""
        gangs = covered[self._cluster.overspent_budgets(victims)[0]]
        going: list[str] = []
        victims = [gang for gang in victims if gang in gangs]
        for gang in victims:
            if not self._cluster.overspent_budgets([*going, gang]):
                going.append(gang)
        yield gangs - set(going)
        yield from ({gang} for gang in reversed(victims))

    def _spare(self, candidates: Candidates, plan: Plan, price: EvictionCost) -> Plan | None:
        if len(plan.victims) < 2:
            return None
        best, victims = plan, frozenset(plan.victims)
        nobody = self._rows.view(candidates.among(set()))
        without_victims = self._changed(nobody, victims, candidates.among(victims))
        for spared in price.dearest_first(plan.victims)[:_MOST_SPARED]:
            if spared in victims:
                others = candidates.among(victims).besides({spared})
                view = self._changed(without_victims, [spared], others)
                result = self._search(view, others, self._allowed)
                if result and (fewer := self._plan(view, others, result, price)):
                    best, before, victims = fewer, victims, frozenset(fewer.victims)
                    without_victims = self._changed(without_victims, before - victims, candidates.among(victims))
        return None if best is plan else best

    def _changed(self, view: View, gangs: Iterable[str], candidates: Candidates) -> View:
        """The view, with the rows of these gangs worked out again for other candidates."""
        rows = {row for gang in gangs for pod in self._cluster.of_gang(gang) for row in self._rows.rows_of(pod)}
        return view.with_rooms({row: self._rows.room(row, candidates.may_go) for row in sorted(rows)})

    def _plans(
        self, candidates: Candidates, view: View, price: Price, estimated: Candidates | None = None
    ) -> list[Plan]:
        """Tightest first. Rows are shortlisted by what the `estimated` candidates cost, if those are given."""
        results: list[SearchResult] = []
        for result in shortlist(
            view,
            self._group,
            lambda rows: self._search(view, candidates, rows),
            self._allowed,
            price,
            lambda: self._rows.summaries(estimated or candidates, price),
        ):
            if result not in results:
                results.append(result)
        results.sort(key=lambda result: view.tree.span([each.row for some in result.values() for each in some]))
        return [plan for result in results if (plan := self._plan(view, candidates, result, price))]

    def _plan(self, view: View, candidates: Candidates, result: SearchResult, price: Price) -> Plan | None:
        by_row: dict[int, Proposal] = {}
        rows = (each.row for pod_set in self._group.pod_sets() for each in result[pod_set.order])
        for row, placement in zip(rows, proposal_of(view, self._group, result, self._rows.seats), strict=True):
            by_row.setdefault(row, []).append(placement)
        nodes = [
            NodeCandidate(view.rooms[row], list(filter(candidates.may_go, self._rows.occupants(row))), placements)
            for row, placements in by_row.items()
        ]
        return with_anti_affinity(self._cluster, fewest_blockers(nodes, self._scorer, price), candidates.may_go)

    def _search(self, view: View, candidates: Candidates, rows: Mask) -> SearchResult | None:
        if not self._group.affinity():
            return Search(view, self._scorer, self._group).run(rows)

        def search(going: Set[str]) -> SearchResult | None:
            def goes(assignment: Assignment) -> bool:
                return assignment.gang in going

            affinity_filter = AffinityFilter(self._cluster.affinity_index, candidates.may_go, going=goes)
            return Search(view, self._scorer, self._group, affinity_filter).run(rows)

        # A gang that it shuns may have to go anyway, for its room. `with_anti_affinity` checks that it does.
        return search(set()) or search(
            {a.gang or "" for row in np.flatnonzero(rows).tolist() for a in self._rows.occupants(row)}
        )
