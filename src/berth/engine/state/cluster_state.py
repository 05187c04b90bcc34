"""The facts: which hosts exist, and what stands on them."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple

import numpy as np

from berth.engine.devices.free_resources import FreeResources
from berth.engine.state.affinity_index import AffinityIndex
from berth.engine.state.assignment import Assignment, presume_devices, room_left
from berth.engine.state.transactions import Journal, Watcher
from berth.engine.state.view import Floats, Layout, View
from berth.model.node_info import NodeInfo
from berth.model.topology import Level, path_of

_MOST_DERIVED = 16


class _Derived(NamedTuple):
    layout: Layout
    values: View | Floats
    of: Callable[[NodeInfo], FreeResources] | Callable[[NodeInfo], float]
    stale: Watcher


class ClusterState:
    """Bookings are kept apart from hosts, so the order in which the two arrive changes nothing.

    Views and columns are derived host by host, and brought up to date only when they are read.
    """

    def __init__(self) -> None:
        self.journal = Journal()
        self.census = AffinityIndex()
        self.levels: tuple[Level, ...] = ()
        self.hosts: dict[str, NodeInfo] = {}
        self.bookings: dict[str, Assignment] = {}
        self.priorities: Counter[int] = Counter()
        """Of the bookings that are Berth's."""
        self._on: dict[str, dict[str, Assignment]] = {}
        self._outsiders: dict[str, dict[str, Assignment]] = {}
        self._gangs: dict[str, dict[str, Assignment]] = {}
        self._layout: Layout | None = None
        self._derived: dict[Hashable, _Derived] = {}
        self._unchecked: set[str] = set()

    def set_levels(self, levels: tuple[Level, ...]) -> None:
        self.levels, self._layout = levels, None

    def put_host(self, host: NodeInfo) -> None:
        self.hosts[host.name], self._layout = host, None
        self._unchecked.add(host.name)
        self.journal.touch(host.name)

    def drop_host(self, name: str) -> None:
        del self.hosts[name]
        self._layout = None
        self.journal.touch(name)

    def observe(self, booking: Assignment) -> None:
        """Book what someone else reports. Its devices are not trusted until `check_devices` has run."""
        self.book(booking)
        self._unchecked.add(booking.host)

    def forget(self, booking: Assignment) -> None:
        """Release a pod that has gone. One that was seen before there was room for it may need its devices."""
        self.release(booking.uid)
        if any(other.recorded is not None for other in self.on(booking.host)):
            self._unchecked.add(booking.host)

    def check_devices(self) -> None:
        for name in self._unchecked & self.hosts.keys():
            for booking in presume_devices(self.hosts[name], (b for b in self.on(name) if not b.held)):
                self.book(booking)
        self._unchecked.clear()

    def book(self, booking: Assignment) -> None:
        self._set(booking.uid, booking)

    def release(self, uid: str) -> None:
        self._set(uid, None)

    def on(self, host: str) -> Collection[Assignment]:
        return self._on[host].values() if host in self._on else ()

    def outsiders_on(self, host: str) -> Collection[Assignment]:
        return self._outsiders[host].values() if host in self._outsiders else ()

    def of_gang(self, gang: str | None) -> Collection[Assignment]:
        return self._gangs[gang].values() if gang in self._gangs else ()

    @property
    def layout(self) -> Layout:
        if self._layout is None:
            places = sorted((path_of(self.levels, host.labels), name) for name, host in self.hosts.items())
            hosts = [self.hosts[name] for _, name in places]
            self._layout = Layout(self.levels, [path for path, _ in places], hosts, self.census)
            self.census.set_own(hosts)
        return self._layout

    @property
    def view(self) -> View:
        """The whole cluster's free room."""
        return self.view_of("free", self.free_room)

    def free_room(self, host: NodeInfo) -> FreeResources:
        return room_left(host, self.on(host.name))

    def view_of(self, key: Hashable, room_of: Callable[[NodeInfo], FreeResources]) -> View:
        layout = self.layout
        derived = self._derived.get(key)
        if derived is None or derived.layout is not layout:
            known = _still_true(derived) if derived else {}
            rooms = [known.get(host.name) or room_of(host) for host in layout.hosts]
            derived = self._keep(key, View(layout, rooms), room_of)
        assert isinstance(derived.values, View)
        for name in derived.stale.take():
            for row in layout.rows_of.get(name, ()):
                derived.values.set(row, room_of(layout.hosts[row]))
        return derived.values

    def column_of(self, key: Hashable, value_of: Callable[[NodeInfo], float]) -> Floats:
        layout = self.layout
        derived = self._derived.get(key)
        if derived is None or derived.layout is not layout:
            derived = self._keep(key, np.array([*map(value_of, layout.hosts)], float), value_of)
        assert not isinstance(derived.values, View)
        for name in derived.stale.take():
            for row in layout.rows_of.get(name, ()):
                derived.values[row] = value_of(layout.hosts[row])
        return derived.values

    def forget_derived(self) -> None:
        while self._derived:
            self.journal.unwatch(self._derived.popitem()[1].stale)

    def validate(self) -> None:
        assert {host.name: host for host in self.layout.hosts} == self.hosts
        assert {b.uid: b for host in self._on for b in self.on(host) if b.host == host} == self.bookings
        outsiders = {uid: booking for uid, booking in self.bookings.items() if booking.outsider}
        assert {b.uid: b for host in self._outsiders for b in self.outsiders_on(host)} == outsiders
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
                stale = derived.stale.peek()
                for host, room in zip(derived.layout.hosts, derived.values.rooms, strict=True):
                    assert host.name in stale or room == derived.of(host), (key, host.name)

    def _keep(
        self,
        key: Hashable,
        values: View | Floats,
        of: Callable[[NodeInfo], FreeResources] | Callable[[NodeInfo], float],
    ) -> _Derived:
        if key in self._derived:
            self.journal.unwatch(self._derived[key].stale)
        elif len(self._derived) >= _MOST_DERIVED:  # There is one for each priority that preempts.
            self.forget_derived()
        self._derived[key] = _Derived(self.layout, values, of, self.journal.watch())
        return self._derived[key]

    def _set(self, uid: str, booking: Assignment | None) -> None:
        before = self.bookings.get(uid)
        self.journal.record(lambda: self._write(uid, before))
        self._write(uid, booking)

    def _write(self, uid: str, booking: Assignment | None) -> None:
        self.census.replace(self.bookings.get(uid), booking)
        if before := self.bookings.pop(uid, None):
            # A booking that is only updated keeps its place, which settles who was first on a device.
            if not booking or booking.host != before.host:
                _discard(self._on, before.host, uid)
                self.journal.touch(before.host)
            if before.outsider:
                _discard(self._outsiders, before.host, uid)
            if before.gang:
                _discard(self._gangs, before.gang, uid)
                self.priorities[before.terms.priority] -= 1
                if not self.priorities[before.terms.priority]:
                    del self.priorities[before.terms.priority]
        if booking:
            self.bookings[uid] = self._on.setdefault(booking.host, {})[uid] = booking
            self.journal.touch(booking.host)
            if booking.outsider:
                self._outsiders.setdefault(booking.host, {})[uid] = booking
            if booking.gang:
                self._gangs.setdefault(booking.gang, {})[uid] = booking
                self.priorities[booking.terms.priority] += 1


def _still_true(derived: _Derived) -> dict[str, FreeResources]:
    """One changed host makes a new layout, but leaves the others' rooms as they were."""
    assert isinstance(derived.values, View)
    stale, rows = derived.stale.peek(), zip(derived.layout.hosts, derived.values.rooms, strict=True)
    return {host.name: room for host, room in rows if host.name not in stale}


def _discard(index: dict[str, dict[str, Assignment]], key: str, uid: str) -> None:
    del index[key][uid]
    if not index[key]:
        del index[key]
