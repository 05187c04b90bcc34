"""The engine's one door: facts go in, decisions come out."""

from collections.abc import Iterator
from dataclasses import dataclass

from berth.engine.explain import explain
from berth.engine.ledger import Booking, Ledger
from berth.engine.packing import Packer
from berth.engine.queue import Queue
from berth.engine.search import Search
from berth.model.gang import Gang, Group
from berth.model.host import Host
from berth.model.reasons import Reason
from berth.model.topology import Level


@dataclass(frozen=True, slots=True)
class Start:
    """Bind these pods. They are in the ledger already, so no later decision waits for the binds."""

    gang: str
    bookings: tuple[Booking, ...]


class Engine:
    def __init__(self) -> None:
        self.ledger = Ledger()
        self._packer = Packer()
        self._queue = Queue()
        self._waiting: dict[str, Gang] = {}
        self._reasons: dict[Group, Reason] = {}

    def set_levels(self, levels: tuple[Level, ...]) -> None:
        if levels != self.ledger.levels:
            self.ledger.set_levels(levels)
            self._changed(grew=True)

    def put_host(self, host: Host) -> None:
        if host != self.ledger.hosts.get(host.name):
            self.ledger.put_host(host)
            self._changed(grew=True)

    def drop_host(self, name: str) -> None:
        if name in self.ledger.hosts:
            self.ledger.drop_host(name)
            self._changed(grew=True)  # A gang whose running members were there is no longer tied to it.

    def book(self, booking: Booking) -> None:
        before = self.ledger.bookings.get(booking.uid)
        if booking != before:
            self.ledger.book(booking)
            self._changed(grew=before is not None)

    def release(self, uid: str) -> None:
        if uid in self.ledger.bookings:
            self.ledger.release(uid)
            self._changed(grew=True)

    def put_gang(self, gang: Gang) -> None:
        self._waiting[gang.key] = gang
        if gang.blocked:
            self._queue.drop(gang.key)
        else:
            self._queue.put(gang)

    def drop_gang(self, key: str) -> None:
        self._waiting.pop(key, None)
        self._queue.drop(key)

    def decide(self) -> Iterator[Start]:
        """Start every gang that can start. The caller may stop early, and go on later with a new call."""
        for key in self._queue.turns():
            gang, view = self._waiting[key], self.ledger.view
            if placement := Search(view, self._packer, gang.group).run():
                bookings = tuple(
                    Booking(uid, view.hosts[spot.row].name, role.shape, spot.gpus)
                    for role in gang.group.roles()
                    for uid, spot in zip(gang.members[role.order], placement[role.order], strict=True)
                )
                for booking in bookings:
                    self.book(booking)
                self.drop_gang(key)
                yield Start(key, bookings)

    def why(self, key: str) -> Reason | None:
        """Why a gang waits. Ask once `decide` has nothing more to start."""
        gang = self._waiting.get(key)
        if gang is None or gang.blocked:
            return gang.blocked if gang else None
        if gang.group not in self._reasons:
            self._reasons[gang.group] = explain(self.ledger.view, self._packer, gang.group)
        return self._reasons[gang.group]

    def validate(self) -> None:
        """Recompute every index from the facts, and fail if one has drifted."""
        self.ledger.validate()

    def _changed(self, grew: bool) -> None:
        self._reasons.clear()
        if grew:
            self._queue.room_grew()
