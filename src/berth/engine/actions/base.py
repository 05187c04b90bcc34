"""What placing in cells and borrowing have in common."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from berth.engine.actions.proposal import Proposal
from berth.engine.actions.victims import EvictionCost, NodeCandidate
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.guarantees.cells import Seat
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.assignment import Assignment, room_left
from berth.engine.state.cluster_state import ClusterState
from berth.engine.state.view import View
from berth.model.gang import SchedulingPolicy

HOLD_AFTER = 600
"""Seconds that a gang waits before room is held for it."""


@dataclass
class EngineConfig:
    evicts: bool = True
    hold_after: float = HOLD_AFTER
    budgets_allow: Callable[[Collection[str]], bool] = field(default=lambda uids: True)
    """Whether disruption budgets let all these pods be evicted."""


class Action:
    def __init__(self, ledger: ClusterState, policy: EngineConfig) -> None:
        self._ledger, self._policy = ledger, policy
        self._eviction = EvictionCost(ledger)
        self._packers: dict[str | None, NodeScorer] = {}

    def packer(self, tenant: str | None) -> NodeScorer:
        if tenant not in self._packers:
            self._packers[tenant] = NodeScorer()
        return self._packers[tenant]

    def budgets_allow(self, gangs: Collection[str | None]) -> bool:
        pods = (booking for gang in gangs for booking in self._ledger.of_gang(gang))
        return self._policy.budgets_allow([b.uid for b in pods if not b.leaving and not b.held])

    def _outranks(self, terms: SchedulingPolicy, booking: Assignment) -> bool:
        """Whether priority lets a gang take this booking's room."""
        gang = self._ledger.of_gang(booking.gang)
        if not gang or any(member.terms.priority >= terms.priority for member in gang):
            return False
        return booking.held or (terms.preempts and self._policy.evicts and self.budgets_allow([booking.gang]))

    def _sites(
        self, draft: Proposal, may_go: Callable[[Assignment], bool | None], limits: dict[Seat | None, FreeDevices]
    ) -> list[NodeCandidate]:
        """The draft's hosts. `may_go` gives None for a booking that does not count at all."""
        by_host: dict[str, Proposal] = {}
        for piece in draft:
            by_host.setdefault(piece.host, []).append(piece)
        sites = []
        for host, pieces in by_host.items():
            verdicts = [(booking, may_go(booking)) for booking in self._ledger.on(host)]
            room = room_left(self._ledger.hosts[host], (booking for booking, goes in verdicts if goes is False))
            sites.append(NodeCandidate(room, [booking for booking, goes in verdicts if goes], pieces, limits))
        return sites


def any_gpu_room(view: View) -> bool:
    return bool(view.measure("any room", lambda cards: any(cards.free)).any())
