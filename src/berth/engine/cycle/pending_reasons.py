"""Why a gang waits: for room, for its cells, behind a limit or behind a hold."""

from berth.engine.actions.borrow import BorrowAction
from berth.engine.actions.guaranteed import GuaranteedAction
from berth.engine.cycle.gang_scheduler import GangScheduler
from berth.engine.cycle.queue import Phase
from berth.engine.placement.fit_errors import explain
from berth.engine.placement.search import Search
from berth.engine.state.assignment import room_left
from berth.engine.state.cluster_state import ClusterState
from berth.model.gang import Gang, Group, SchedulingPolicy
from berth.model.reasons import CellsLent, HeldForOthers, Holding, MakingRoom, NoCell, Reason


class Explainer:
    def __init__(
        self, ledger: ClusterState, dispatcher: GangScheduler, owning: GuaranteedAction, borrowing: BorrowAction
    ) -> None:
        self._ledger, self._dispatcher, self._owning, self._borrowing = ledger, dispatcher, owning, borrowing
        self._touched = ledger.journal.watch()
        self._layout = ledger.layout
        self._known: dict[tuple[Group, SchedulingPolicy], Reason] = {}

    def why(self, key: str) -> Reason | None:
        gang, hold = self._dispatcher.waiting.get(key), self._dispatcher.holds.get(key)
        if gang is None or gang.blocked:
            return gang.blocked if gang else None
        changed = self._touched.take() or self._layout is not self._ledger.layout
        if changed or len(self._known) > len(self._dispatcher.waiting):
            self._layout = self._ledger.layout
            self._known.clear()
        if hold is None:
            if (gang.group, gang.terms) not in self._known:
                self._known[gang.group, gang.terms] = self._cause(gang)
            return self._known[gang.group, gang.terms]
        hosts = tuple(sorted({piece.host for piece in hold.way.draft}))
        if not hold.patient:
            return MakingRoom(hosts, sum(b.uid in self._ledger.bookings and not b.held for b in hold.way.blockers))
        with self._ledger.journal.trial():
            self._dispatcher.lift(key)
            cause = self._cause(gang) if self._dispatcher.is_starving(gang, hold.stage) else CellsLent()
        return Holding(cause, hosts, hold.way.ready if 0 < hold.way.ready < float("inf") else None)

    def _cause(self, gang: Gang) -> Reason:
        ledger, tenant, packer = self._ledger, gang.terms.tenant, self._borrowing.packer(None)
        if not self._dispatcher.may(Phase.BORROW, gang):
            own = self._owning.views.promised(tenant or "")
            return NoCell(tenant, explain(own.view, packer, gang.group) if own.seats else None)
        if limit := self._borrowing.over_limit(gang):
            return limit
        if any(key != gang.key for key in self._dispatcher.holds):
            unheld = ledger.view_of(
                "unheld", lambda host: room_left(host, (b for b in ledger.on(host.name) if not b.held))
            )
            return HeldForOthers() if Search(unheld, packer, gang.group).run() else explain(unheld, packer, gang.group)
        return explain(ledger.view, packer, gang.group)
