"""Why a gang waits: for room, for its cells, behind a limit or behind a hold."""

from dataclasses import replace
from itertools import islice
from math import inf

import numpy as np

from berth.engine.actions.borrowing_limits import limit_in_the_way, passed_by_claims
from berth.engine.actions.context import Context
from berth.engine.actions.exposure import WAIT_FOR_CELLS
from berth.engine.actions.one_model import on_one_model
from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import proposal_of
from berth.engine.actions.rows import HOLDS, NodeRows
from berth.engine.cycle.gang_scheduler import GangScheduler
from berth.engine.cycle.holds import Holds, Nomination
from berth.engine.cycle.queue import Phase
from berth.engine.placement import fit
from berth.engine.placement.fit_errors import explain, rows_that_could_serve
from berth.engine.placement.search import Search
from berth.engine.state.assignment import Assignment
from berth.model.gang import Gang, Group, SchedulingPolicy, title_for
from berth.model.reasons import (
    CellsLent,
    HeldForOthers,
    Holding,
    MakingRoom,
    MixedModels,
    NoCell,
    NoRoom,
    NotLent,
    OverLimit,
    Reason,
    WaitingForCells,
)

_MOST_NODES = 16


class Explainer:
    def __init__(self, context: Context, scheduler: GangScheduler, holds: Holds) -> None:
        self._context, self._cluster, self._scheduler, self._holds = context, context.cluster, scheduler, holds
        self._touched = self._cluster.changes.watch()
        self._layout = self._cluster.layout
        self._known: dict[tuple[Group, SchedulingPolicy, str], Reason] = {}

    def why(self, key: str) -> Reason | None:
        gang, hold = self._scheduler.waiting.get(key), self._holds.get(key)
        if gang is None or gang.blocked:
            return gang.blocked if gang else None
        if isinstance(hold, Nomination):
            return MakingRoom(hold.plan.nodes, len(hold.plan.as_of(self._cluster.assignments).blockers))
        if former := self._scheduler.departures.in_kept_room(key):
            return MakingRoom(tuple(sorted({assignment.node for assignment in former})), len(former))
        if holding := hold or self._scheduler.seat_holds.get(key):
            plan = holding.plan.as_of(self._cluster.assignments)
            cause = CellsLent() if hold and plan.guaranteed else self._cause(gang)
            return Holding(cause, plan.nodes, plan.ready if 0 < plan.ready < inf else None)
        return self._behind_own_gang(gang) or self._cause(gang)

    def in_the_way(self, key: str) -> list[Assignment]:
        gang, cluster, seat_map = self._scheduler.waiting.get(key), self._cluster, self._context.seat_map
        if gang is None or gang.blocked:
            return []
        if hold := self._holds.get(key) or self._scheduler.seat_holds.get(key):
            return list(hold.plan.as_of(cluster.assignments).blockers)
        match self._cause(gang):
            case NoCell() | OverLimit():
                seats = islice((seat for seat in seat_map.seats(gang.policy.tenant) if seat.users), _MOST_NODES)
                return [pod for seat in seats for pod in seat_map.users(seat) if pod.has_pod]
            case NoRoom() if cluster.nodes:
                pods = (pod for node in self._nearest_to_fitting(gang) for pod in cluster.on(node))
                return [p for p in pods if p.has_pod and not p.system and (p.gpus or not gang.group.devices)]
        return []

    def _nearest_to_fitting(self, gang: Gang) -> list[str]:
        """As many full nodes as it lacks, of those that it could have."""
        view, pod_set = self._cluster.view, max(gang.group.pod_sets(), key=lambda each: each.requirements.gpus.count)
        requirements, slots = pod_set.requirements, fit.slots(view, pod_set.requirements)
        usable = rows_that_could_serve(self._cluster.empty_view, gang.group, pod_set)
        rows = np.flatnonzero(usable & view.node_filter.allowed(requirements.rules) & (slots == 0))
        free = fit.card_slots(view, requirements.gpus.one())[rows]
        lacking = min(max(1, pod_set.pods - int(slots.sum())), _MOST_NODES)
        return [view.nodes[row].name for row in rows[np.argsort(-free, kind="stable")[:lacking]]]

    def _cause(self, gang: Gang) -> Reason:
        changed = self._touched.take() or self._layout is not self._cluster.layout
        if changed or len(self._known) > len(self._scheduler.waiting):
            self._layout = self._cluster.layout
            self._known.clear()
        form = *gang.ask, gang.title.rpartition("/")[0]
        if form not in self._known:
            cause = self._find_cause(gang)
            if isinstance(cause, WaitingForCells):  # It depends on the gang's age.
                return cause
            self._known[form] = cause
        return self._known[form]

    def _find_cause(self, gang: Gang) -> Reason:
        context, cluster, scheduler = self._context, self._cluster, self._scheduler
        tenant, scorer = gang.policy.tenant, context.scorer(None)
        if scheduler.reservations.has_lapsed(gang.key) and self._fits_its_seats(gang):
            return CellsLent()
        if not scheduler.may(Phase.BORROW, gang):
            own = context.views.promised(tenant or "")
            return NoCell(tenant, explain(own.view, scorer, gang.group) if own.seats else None)
        if limit := limit_in_the_way(context, gang):
            return limit
        view = NodeRows(cluster).view(HOLDS) if self._holds else cluster.view

        def in_free_room(each: Gang) -> Plan | None:
            result = Search(view, scorer, each.group).run()
            return Plan(proposal_of(view, each.group, result)) if result else None

        if anywhere := in_free_room(gang):
            if not (plan := on_one_model(cluster, gang, in_free_room, context.cost)):
                gpus = (cluster.nodes[each.node].devices.gpus[gpu] for each in anywhere.proposal for gpu in each.gpus)
                return MixedModels(tuple(sorted({gpu.model for gpu in gpus} - {""})))
            proposal = plan.proposal
            if limit := passed_by_claims(context, gang, proposal):
                return limit
            if tenants := scheduler.borrow.lending_limits(gang, proposal):
                return NotLent(tuple(tenants))
            if scheduler.borrow.exposure.is_too_great(gang, proposal):
                return WaitingForCells(gang.created + WAIT_FOR_CELLS)
            others = [hold for key, hold in self._holds.items() if key != gang.key]
            nodes = {placement.node for placement in proposal}
            if hold := min(others, key=lambda hold: nodes.isdisjoint(hold.plan.nodes), default=None):
                return self._held_for(gang, hold.gang, hold.plan, scheduler.reservations.lapses(hold.gang.key))
        cause = explain(view, scorer, gang.group, cluster.empty_view)
        return replace(cause, priority=self._why_not_by_priority(gang)) if isinstance(cause, NoRoom) else cause

    def _why_not_by_priority(self, gang: Gang) -> str:
        context, policy, tenants = self._context, gang.policy, self._context.seat_map.tenants
        if context.outranks_anyone(policy) and self._cluster.gangs_with_budgets():
            view = NodeRows(self._cluster).view(context.outranked_by(policy))
            if Search(view, context.scorer(None), gang.group).run():
                return "Disruption budgets protect the lower priorities that it could evict."
        capped = policy.capped_priority(tenants)
        if capped < policy.priority and any(tenant != policy.tenant for tenant, _ in self._cluster.priorities):
            return f"Against other teams its priority counts as {capped}, its team's borrowing.maxPriority."
        return ""

    def _behind_own_gang(self, gang: Gang) -> Reason | None:
        holds = self._scheduler.seat_holds.against(gang) if self._scheduler.may(Phase.OWN, gang) else []
        if not holds or not self._fits_its_seats(gang):
            return None
        lapses = holds[0].budget.runs_out
        return self._held_for(gang, holds[0].gang, holds[0].plan, lapses if lapses < inf else None)

    def _fits_its_seats(self, gang: Gang) -> bool:
        own = self._context.views.promised(gang.policy.tenant or "")
        return self._scheduler.may(Phase.OWN, gang) and bool(
            Search(own.view, self._context.scorer(None), gang.group).run()
        )

    def _held_for(self, gang: Gang, holder: Gang, plan: Plan, lapses: float | None) -> HeldForOthers:
        blockers = plan.as_of(self._cluster.assignments).blockers
        nodes = tuple(sorted({assignment.node for assignment in blockers})) or plan.nodes
        title = title_for(gang.title, holder.title or holder.key, holder.policy.tenant)
        return HeldForOthers(title, len(blockers), nodes, lapses)
