"""Each tenant's cells as a cluster of their own."""

from operator import itemgetter
from typing import NamedTuple

from berth.engine.devices.free_resources import FreeResources
from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.state.view import Layout, View
from berth.model.topology import Path, path_of


class TenantView(NamedTuple):
    view: View
    seats: list[Seat]
    """Its rows."""


class TenantViews:
    """The tree of a tenant's view is the shape that was promised, not where the seats happen to be.

    So a tenant's choices depend on its own history alone, and no neighbour can fragment its cells.
    """

    def __init__(self, seat_map: SeatMap) -> None:
        self._seat_map, self._cluster = seat_map, seat_map.cluster
        self._touched = self._cluster.changes.watch()
        self._layout: Layout | None = None
        self._views: dict[str, TenantView] = {}
        self._versions: dict[str, int] = {}
        self._paths: dict[str, dict[tuple[int, Seat, str], Path]] = {}
        """By tenant, then by the cell's number, the seat and its node."""
        self._rooms: dict[Seat, FreeResources] = {}
        self._stale: dict[str, set[Seat]] = {}

    def promised(self, tenant: str) -> TenantView:
        self.catch_up()
        if self._versions.get(tenant) != (version := self._seat_map.versions[tenant]) or tenant not in self._views:
            self._versions[tenant] = version
            self._follow_seats(tenant)
        own = self._views[tenant]
        for seat in self._stale.pop(tenant, ()):
            for row in own.view.rows_of.get(seat.node or "", ()):
                own.view.set(row, self._room(own.seats[row]))
        return own

    def actual(self, tenant: str) -> TenantView:
        """Its seats in the real tree, which may hold them closer together than was promised."""
        self.catch_up()
        levels, nodes = self._cluster.levels, self._cluster.nodes
        return self._build([(path_of(levels, nodes[s.node or ""].labels), s) for s in self._seat_map.seats(tenant)])

    def catch_up(self) -> None:
        if self._layout is not self._cluster.layout:
            self._layout = self._cluster.layout
            self._views.clear()
            self._paths.clear()
        for node in self._touched.take():
            for seat in self._seat_map.on(node):
                self._rooms.pop(seat, None)
                if seat.cell.tenant in self._views:
                    self._stale.setdefault(seat.cell.tenant, set()).add(seat)
        if len(self._rooms) > 64 * (1 + len(self._layout.nodes)):  # Seats that are gone would stay for ever.
            self._rooms.clear()

    def validate(self) -> None:
        for tenant in self._seat_map.cells:
            view, seats = self.promised(tenant)
            view.validate()
            assert set(seats) == set(self._seat_map.seats(tenant))
            assert [node.name for node in view.nodes] == [seat.node for seat in seats]
            assert view.rooms == [self._seat_map.room(seat) for seat in seats]

    def _follow_seats(self, tenant: str) -> None:
        known, cells = self._paths.get(tenant), enumerate(self._seat_map.cells.get(tenant, ()))
        places = [(number, seat, seat.node) for number, cell in cells for seat in cell.seats if seat.node]
        if known is None or places != list(known):  # Most moves were part of a transaction that has been undone.
            paths = {place: (known and known.get(place)) or self._promised_path(*place[:2]) for place in places}
            self._paths[tenant] = paths
            self._views[tenant] = self._build(
                [(path, seat) for (_, seat, _), path in paths.items()], self._views.get(tenant)
            )

    def _build(self, places: list[tuple[Path, Seat]], old: TenantView | None = None) -> TenantView:
        places.sort(key=itemgetter(0))
        seats = [seat for _, seat in places]
        nodes = [self._cluster.nodes[seat.node or ""] for seat in seats]
        layout = Layout(self._cluster.levels, [path for path, _ in places], nodes, self._cluster.affinity_index)
        rooms = list(map(self._room, seats))
        if old is None or len(old.seats) != len(seats):
            return TenantView(View(layout, rooms), seats)
        old.view.rearrange(layout, rooms)
        old.seats[:] = seats
        return old

    def _room(self, seat: Seat) -> FreeResources:
        if seat not in self._rooms:
            self._rooms[seat] = self._seat_map.room(seat)
        return self._rooms[seat]

    def _promised_path(self, number: int, seat: Seat) -> Path:
        """A cell is one domain at the level that was promised and above. Below it, nothing is known."""
        levels, level = self._cluster.levels, seat.cell.guarantee.level
        if len(seat.cell.seats) > 1:
            known = next((depth + 1 for depth, each in enumerate(levels) if level and each.answers_to(level)), 0)
        else:
            known = len(levels)
        labels = self._cluster.nodes[seat.node or ""].labels
        name = f"{number:06}"
        return tuple(name if depth < known and each.domain(labels) else "" for depth, each in enumerate(levels))
