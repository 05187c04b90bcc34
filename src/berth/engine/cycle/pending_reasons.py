"""Why a gang waits: for room, for its cells, behind a limit or behind a hold."""

from berth.engine.actions.borrow import BorrowAction
from berth.engine.actions.guaranteed import GuaranteedAction
from berth.engine.cycle.gang_scheduler import GangScheduler
from berth.engine.cycle.holds import Holds, Nomination
from berth.engine.cycle.queue import Phase
from berth.engine.placement.fit_errors import explain
from berth.engine.placement.search import Search
from berth.engine.state.assignment import room_left
from berth.engine.state.cluster_state import ClusterState
from berth.model.gang import Gang, Group, SchedulingPolicy
from berth.model.reasons import CellsLent, HeldForOthers, Holding, MakingRoom, NoCell, Reason


class Explainer:
    def __init__(
        self,
        cluster: ClusterState,
        scheduler: GangScheduler,
        holds: Holds,
        actions: tuple[GuaranteedAction, BorrowAction],
    ) -> None:
        self._cluster, self._scheduler, self._holds = cluster, scheduler, holds
        self._guaranteed, self._borrow = actions
        self._touched = cluster.changes.watch()
        self._layout = cluster.layout
        self._known: dict[tuple[Group, SchedulingPolicy], Reason] = {}

    def why(self, key: str) -> Reason | None:
        gang, hold = self._scheduler.waiting.get(key), self._holds.get(key)
        if gang is None or gang.blocked:
            return gang.blocked if gang else None
        changed = self._touched.take() or self._layout is not self._cluster.layout
        if changed or len(self._known) > len(self._scheduler.waiting):
            self._layout = self._cluster.layout
            self._known.clear()
        if hold is None:
            if (gang.group, gang.policy) not in self._known:
                self._known[gang.group, gang.policy] = self._cause(gang)
            return self._known[gang.group, gang.policy]
        plan = hold.plan
        if isinstance(hold, Nomination):
            return MakingRoom(
                plan.nodes, sum(a.uid in self._cluster.assignments and not a.reserved for a in plan.blockers)
            )
        cause = self._cause(gang) if hold.starving else CellsLent()
        return Holding(cause, plan.nodes, plan.ready if 0 < plan.ready < float("inf") else None)

    def _cause(self, gang: Gang) -> Reason:
        cluster, tenant, scorer = self._cluster, gang.policy.tenant, self._borrow.scorer(None)
        if not self._scheduler.may(Phase.BORROW, gang):
            own = self._guaranteed.views.promised(tenant or "")
            view = self._guaranteed.views.without(own, {each.uid for each in self._holds.reserved(gang.key)})
            return NoCell(tenant, explain(view, scorer, gang.group) if own.seats else None)
        if limit := self._borrow.over_limit(gang):
            return limit
        if self._holds:
            unheld = cluster.view_of(
                "unheld", lambda node: room_left(node, (a for a in cluster.on(node.name) if not a.reserved))
            )
            return HeldForOthers() if Search(unheld, scorer, gang.group).run() else explain(unheld, scorer, gang.group)
        return explain(cluster.view, scorer, gang.group)
