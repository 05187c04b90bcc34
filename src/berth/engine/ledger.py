"""The facts: which hosts exist, and what stands on them."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field

import numpy as np

from berth.engine.booking import Booking, presume_devices, room_left
from berth.engine.census import Census
from berth.engine.journal import Journal
from berth.engine.room import Room
from berth.engine.view import Floats, Layout, View
from berth.model.host import Host
from berth.model.topology import Level, path_of

_MOST_DERIVED = 16


@dataclass
class _Derived:
    values: View | Floats
    of: Callable[[Host], Room] | Callable[[Host], float]
    stale: set[str] = field(default_factory=set)


class Ledger:
    """Bookings are kept apart from hosts, so the order in which the two arrive changes nothing.

    Views and columns are derived host by host, and brought up to date only when they are read.
    """

    def __init__(self) -> None:
        self.journal = Journal()
        self.census = Census()
        self.levels: tuple[Level, ...] = ()
        self.hosts: dict[str, Host] = {}
        self.bookings: dict[str, Booking] = {}
        self.priorities: Counter[int] = Counter()
        """Of the bookings that are Berth's."""
        self._on: dict[str, dict[str, Booking]] = {}
        self._gangs: dict[str, dict[str, Booking]] = {}
        self._layout: Layout | None = None
        self._derived: dict[Hashable, _Derived] = {}
        self._watchers: list[set[str]] = []
        self._unchecked: set[str] = set()

    def set_levels(self, levels: tuple[Level, ...]) -> None:
        self.levels, self._layout = levels, None

    def put_host(self, host: Host) -> None:
        self.hosts[host.name], self._layout = host, None
        self._unchecked.add(host.name)
        self.touch(host.name)

    def drop_host(self, name: str) -> None:
        del self.hosts[name]
        self._layout = None
        self.touch(name)

    def observe(self, booking: Booking) -> None:
        """Book what someone else reports. Its devices are not trusted until `check_devices` has run."""
        self.book(booking)
        self._unchecked.add(booking.host)

    def check_devices(self) -> None:
        for name in self._unchecked & self.hosts.keys():
            for booking in presume_devices(self.hosts[name], (b for b in self.on(name) if not b.held)):
                self.book(booking)
        self._unchecked.clear()

    def book(self, booking: Booking) -> None:
        self._set(booking.uid, booking)

    def release(self, uid: str) -> None:
        self._set(uid, None)

    def on(self, host: str) -> Collection[Booking]:
        return self._on[host].values() if host in self._on else ()

    def of_gang(self, gang: str | None) -> Collection[Booking]:
        return self._gangs[gang].values() if gang in self._gangs else ()

    def touch(self, host: str) -> None:
        """Say that something from which the host's rows are derived has changed."""
        for derived in self._derived.values():
            derived.stale.add(host)
        for watcher in self._watchers:
            watcher.add(host)

    def watch(self) -> set[str]:
        """A set that gains each host that is touched from now on, for the caller to drain."""
        self._watchers.append(set())
        return self._watchers[-1]

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            places = sorted((path_of(self.levels, host.labels), name) for name, host in self.hosts.items())
            hosts = [self.hosts[name] for _, name in places]
            self._layout = Layout(self.levels, [path for path, _ in places], hosts, self.census)
            self.census.set_own(hosts)
            self.forget_derived()
        return self._layout

    @property
    def view(self) -> View:
        """The whole cluster's free room."""
        return self.view_of("free", self.free_room)

    def free_room(self, host: Host) -> Room:
        return room_left(host, self.on(host.name))

    def view_of(self, key: Hashable, room_of: Callable[[Host], Room]) -> View:
        layout = self.layout
        derived = self._derived.get(key) or self._keep(key, View(layout, list(map(room_of, layout.hosts))), room_of)
        assert isinstance(derived.values, View)
        while derived.stale:
            for row in layout.rows_of.get(derived.stale.pop(), ()):
                derived.values.set(row, room_of(layout.hosts[row]))
        return derived.values

    def column_of(self, key: Hashable, value_of: Callable[[Host], float]) -> Floats:
        layout = self.layout
        derived = self._derived.get(key) or self._keep(key, np.array([*map(value_of, layout.hosts)], float), value_of)
        assert not isinstance(derived.values, View)
        while derived.stale:
            for row in layout.rows_of.get(derived.stale.pop(), ()):
                derived.values[row] = value_of(layout.hosts[row])
        return derived.values

    def forget_derived(self) -> None:
        self._derived.clear()

    def validate(self) -> None:
        layout = self.layout
        assert {host.name: host for host in layout.hosts} == self.hosts
        assert {b.uid: b for host in self._on for b in self.on(host) if b.host == host} == self.bookings
        ours = {uid: booking for uid, booking in self.bookings.items() if booking.gang}
        assert {b.uid: b for gang in self._gangs for b in self.of_gang(gang) if b.gang == gang} == ours
        assert self.priorities == Counter(booking.terms.priority for booking in ours.values())
        counted = {
            b.uid: b for ties, some in self.census.residents.items() for b in some.values() if b.shape.ties == ties
        }
        assert counted == {uid: booking for uid, booking in self.bookings.items() if booking.shape.ties}
        for key, derived in self._derived.items():
            if isinstance(derived.values, View):
                derived.values.validate()
                for host, room in zip(layout.hosts, derived.values.rooms, strict=True):
                    assert host.name in derived.stale or room == derived.of(host), (key, host.name)

    def _keep(
        self, key: Hashable, values: View | Floats, of: Callable[[Host], Room] | Callable[[Host], float]
    ) -> _Derived:
        if len(self._derived) >= _MOST_DERIVED:  # There is one for each priority that preempts.
            self.forget_derived()
        self._derived[key] = _Derived(values, of)
        return self._derived[key]

    def _set(self, uid: str, booking: Booking | None) -> None:
        before = self.bookings.get(uid)
        self.journal.record(lambda: self._write(uid, before))
        self._write(uid, booking)

    def _write(self, uid: str, booking: Booking | None) -> None:
        self.census.replace(self.bookings.get(uid), booking)
        if before := self.bookings.pop(uid, None):
            # A booking that is only updated keeps its place, which settles who was first on a device.
            if not booking or booking.host != before.host:
                _discard(self._on, before.host, uid)
                self.touch(before.host)
            if before.gang:
                _discard(self._gangs, before.gang, uid)
                self.priorities[before.terms.priority] -= 1
                if not self.priorities[before.terms.priority]:
                    del self.priorities[before.terms.priority]
        if booking:
            self.bookings[uid] = self._on.setdefault(booking.host, {})[uid] = booking
            self.touch(booking.host)
            if booking.gang:
                self._gangs.setdefault(booking.gang, {})[uid] = booking
                self.priorities[booking.terms.priority] += 1


def _discard(index: dict[str, dict[str, Booking]], key: str, uid: str) -> None:
    del index[key][uid]
    if not index[key]:
        del index[key]
