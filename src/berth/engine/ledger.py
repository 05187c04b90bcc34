"""The facts: which hosts exist, and what stands on them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from berth.engine.room import Cards, Gpus, Room
from berth.engine.view import Place, View
from berth.model.gang import GpuAsk, Shape
from berth.model.host import Host
from berth.model.rules import Port
from berth.model.topology import Level, path_of


@dataclass(frozen=True, slots=True)
class Booking:
    """A pod's use of a host, from the decision to bind it until it has finished or gone."""

    uid: str
    host: str
    shape: Shape
    gpus: Gpus = ()
    presumed: bool = False
    """Its devices are not on record, so `gpus` only stand in for them."""


class Ledger:
    """Bookings are kept apart from hosts, so the order in which the two arrive changes nothing."""

    def __init__(self) -> None:
        self.levels: tuple[Level, ...] = ()
        self.hosts: dict[str, Host] = {}
        self.bookings: dict[str, Booking] = {}
        self._on: dict[str, dict[str, Booking]] = {}
        self._view: View | None = None
        self._stale: set[str] = set()

    def set_levels(self, levels: tuple[Level, ...]) -> None:
        self.levels, self._view = levels, None

    def put_host(self, host: Host) -> None:
        self.hosts[host.name], self._view = host, None

    def drop_host(self, name: str) -> None:
        del self.hosts[name]
        self._view = None

    def book(self, booking: Booking) -> None:
        self.release(booking.uid)
        self._record(booking)
        self._stale.add(booking.host)

    def release(self, uid: str) -> None:
        if booking := self.bookings.pop(uid, None):
            del self._on[booking.host][uid]
            if not self._on[booking.host]:
                del self._on[booking.host]
            self._stale.add(booking.host)

    def on(self, host: str) -> Collection[Booking]:
        return self._on.get(host, {}).values()

    @property
    def view(self) -> View:
        """The whole cluster's free room."""
        if self._view is None:
            places = [Place(path_of(self.levels, h.labels), h, self._room(h)) for h in self.hosts.values()]
            self._view = View(self.levels, sorted(places, key=lambda place: (place.path, place.host.name)))
        else:
            for name in self._stale:
                for row in self._view.rows_of.get(name, ()):
                    self._view.set(row, self._room(self.hosts[name]))
        self._stale.clear()
        return self._view

    def validate(self) -> None:
        view = self.view
        view.validate()
        assert {host.name: host for host in view.hosts} == self.hosts
        assert {b.uid: b for host in self._on for b in self.on(host) if b.host == host} == self.bookings
        assert view.rooms == [room_left(host, self.on(host.name)) for host in view.hosts]

    def _record(self, booking: Booking) -> None:
        self.bookings[booking.uid] = self._on.setdefault(booking.host, {})[booking.uid] = booking

    def _room(self, host: Host) -> Room:
        for booking in _presume_devices(host, self.on(host.name)):
            self._record(booking)
        return room_left(host, self.on(host.name))


def room_left(host: Host, bookings: Iterable[Booking]) -> Room:
    free = dict(host.allocatable)
    cards = Cards.unused(host.board)
    blind = cards.blind
    ports: list[Port] = []
    for booking in bookings:
        for resource, amount in booking.shape.requests:
            free[resource] = free.get(resource, 0) - amount
        if booking.gpus:
            cards = cards.less(booking.shape.gpus, booking.gpus)
        ports.extend(booking.shape.ports)
        blind |= booking.presumed
    return Room(free, Cards(host.board, cards.free, blind), frozenset(ports))


def _presume_devices(host: Host, bookings: Iterable[Booking]) -> list[Booking]:
    """Give stand-in devices to pods whose own are not on record, or cannot be what the record says."""
    sizes = host.board.sizes
    cards = Cards(host.board, sizes)  # A pod on a failed card is still on that card.
    unknown = []
    for booking in sorted(bookings, key=lambda booking: booking.presumed):
        ask = booking.shape.gpus
        if len(booking.gpus) != ask.count or not cards.holds(ask, booking.gpus):
            unknown.append(booking)
        elif ask.count:
            cards = cards.less(ask, booking.gpus)
    presumed = []
    for booking in sorted(unknown, key=lambda booking: (booking.shape.gpus.memory, booking.uid)):
        gpus = _stand_ins(cards, booking.shape.gpus)
        cards = cards.less(booking.shape.gpus, gpus)
        presumed.append(replace(booking, gpus=gpus, presumed=True))
    return presumed


def _stand_ins(cards: Cards, ask: GpuAsk) -> Gpus:
    """Assume the worst: healthy cards, and the roomiest."""
    gpus = cards.board.gpus
    order = sorted(range(len(gpus)), key=lambda g: (not cards.holds(ask, (g,)), not gpus[g].healthy, -cards.free[g]))
    return tuple(sorted(order[: ask.count]))
