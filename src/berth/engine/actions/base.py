"""What placing in cells and borrowing have in common."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from berth.engine.actions.proposal import Draft
from berth.engine.actions.victims import Eviction, Site
from berth.engine.devices.free_resources import Cards
from berth.engine.guarantees.cells import Seat
from berth.engine.scoring.node_scorer import Packer
from berth.engine.state.assignment import Booking, room_left
from berth.engine.state.cluster_state import Ledger
from berth.engine.state.view import View
from berth.model.gang import Terms

HOLD_AFTER = 600
"""Seconds that a gang waits before room is held for it."""


@dataclass
class Policy:
    evicts: bool = True
    hold_after: float = HOLD_AFTER
    budgets_allow: Callable[[Collection[str]], bool] = field(default=lambda uids: True)
    """Whether disruption budgets let all these pods be evicted."""


class Placer:
    def __init__(self, ledger: Ledger, policy: Policy) -> None:
        self._ledger, self._policy = ledger, policy
        self._eviction = Eviction(ledger)
        self._packers: dict[str | None, Packer] = {}

    def packer(self, tenant: str | None) -> Packer:
        if tenant not in self._packers:
            self._packers[tenant] = Packer()
        return self._packers[tenant]

    def budgets_allow(self, gangs: Collection[str | None]) -> bool:
        pods = (booking for gang in gangs for booking in self._ledger.of_gang(gang))
        return self._policy.budgets_allow([b.uid for b in pods if not b.leaving and not b.held])

    def _outranks(self, terms: Terms, booking: Booking) -> bool:
        """Whether priority lets a gang take this booking's room."""
        gang = self._ledger.of_gang(booking.gang)
        if not gang or any(member.terms.priority >= terms.priority for member in gang):
            return False
        return booking.held or (terms.preempts and self._policy.evicts and self.budgets_allow([booking.gang]))

    def _sites(
        self, draft: Draft, may_go: Callable[[Booking], bool | None], limits: dict[Seat | None, Cards]
    ) -> list[Site]:
        """The draft's hosts. `may_go` gives None for a booking that does not count at all."""
        by_host: dict[str, Draft] = {}
        for piece in draft:
            by_host.setdefault(piece.host, []).append(piece)
        sites = []
        for host, pieces in by_host.items():
            verdicts = [(booking, may_go(booking)) for booking in self._ledger.on(host)]
            room = room_left(self._ledger.hosts[host], (booking for booking, goes in verdicts if goes is False))
            sites.append(Site(room, [booking for booking, goes in verdicts if goes], pieces, limits))
        return sites


def any_gpu_room(view: View) -> bool:
    return bool(view.measure("any room", lambda cards: any(cards.free)).any())
