"""Whether a large gang does better to wait for its own cells than to borrow a place."""

from operator import is_
from typing import NamedTuple

from berth.engine.actions.context import Context
from berth.engine.actions.proposal import Proposal
from berth.engine.devices.free_resources import FreeResources
from berth.engine.guarantees.domains import Risk
from berth.engine.placement.search import Search
from berth.engine.state.view import Layout, View
from berth.model.gang import Capacity, Gang, Group

WAIT_FOR_CELLS = 24 * 3600
"""The longest that a gang waits for its own cells while it could borrow."""

_MOST_EXPOSURE = 64
"""A borrower's nodes, times the number of owners that may have to evict it."""

_MOST_ANSWERS = 256


class _EmptyCells(NamedTuple):
    layout: Layout
    rooms_in_use: list[FreeResources]
    """Of each seat, when it was last looked at. Any change on its node gives a seat a new one."""
    rooms: list[FreeResources]
    """The same, without the tenant's own work."""
    holds: dict[Group, bool]
    """Which gangs would fit. That stands while the layout and these rooms do."""


class Exposure:
    def __init__(self, context: Context) -> None:
        self._context, self._seat_map, self._cluster = context, context.seat_map, context.cluster
        self._empty_cells: dict[str, _EmptyCells] = {}

    def is_too_great(self, gang: Gang, proposal: Proposal, risk: Risk | None = None) -> bool:
        """A large gang loses all its work as soon as any one owner has nowhere else to go. That is likely where cells
        are pinned, since their owners have few nodes to choose from and leave few to the others.
        """
        seat_map, rows_of = self._seat_map, self._cluster.layout.rows_of
        rows = list({rows_of[placement.node][0] for placement in proposal})
        patient = self._cluster.now < gang.created + WAIT_FOR_CELLS and gang.policy.capacity is Capacity.ANY
        if not seat_map.pinned or not patient or gang.group.peers or len(rows) * len(seat_map.cells) < _MOST_EXPOSURE:
            return False
        owners = enumerate((risk or Risk(seat_map, gang.group.devices)).owners(rows), 1)
        return any(len(rows) * number >= _MOST_EXPOSURE for number, _ in owners) and self._fits_empty_cells(gang)

    def forget(self, tenant: str) -> None:
        self._empty_cells.pop(tenant, None)

    def _fits_empty_cells(self, gang: Gang) -> bool:
        """A gang that waits for its cells asks this whenever a pod ends."""
        if (tenant := gang.policy.tenant or "") not in self._seat_map.cells:
            return False
        cells, group = self._emptied(tenant), gang.group
        if len(cells.holds) > _MOST_ANSWERS:
            cells.holds.clear()
        if group not in cells.holds or group.affinity():  # Affinity depends on pods anywhere.
            cells.holds[group] = bool(Search(View(cells.layout, cells.rooms), self._context.scorer(None), group).run())
        return cells.holds[group]

    def _emptied(self, tenant: str) -> _EmptyCells:
        (view, seats), known = self._context.views.promised(tenant), self._empty_cells.get(tenant)
        if known and known.layout is view.layout and all(map(is_, known.rooms_in_use, view.rooms)):
            return known
        same = {id(room): empty for room, empty in zip(known.rooms_in_use, known.rooms, strict=True)} if known else {}
        rooms = [
            same.get(id(room)) or self._seat_map.room(seat, without=seat.users)
            for seat, room in zip(seats, view.rooms, strict=True)
        ]
        holds = known.holds if known and known.layout is view.layout and known.rooms == rooms else {}
        self._empty_cells[tenant] = _EmptyCells(view.layout, [*view.rooms], rooms, holds)
        return self._empty_cells[tenant]
