"""Makes room for cells by asking the exact solver to place every idle seat that could be in their way.

Where those are too many for it, like domains are pooled.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from enum import Enum, auto
from math import inf
from typing import TypeAlias

import numpy as np

from berth.engine.arrays import Mask
from berth.engine.guarantees.cells import UNCONTENDED, Cell, PerGpuResources, Seat, allowed_rows, rows_of_type
from berth.engine.guarantees.pooled_seating import PooledSeating, lowest_tier, on_one_node_where_possible
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.seat_solver import Demand, Seating
from berth.engine.placement import fit
from berth.model.gang import DeviceRequest
from berth.model.tenant import Guarantee, SeatRecord

_MAX_VARIABLES = 6000
"""The largest program that is solved. The scheduler waits for it, for a few seconds at this size."""

_VARIABLES_AFTER_RESHAPING = 10_000
_VARIABLES_OTHERWISE = 2000
"""The budgets for all the programs of one round. Pods come and go far more often than nodes and tenants change."""

_POOLED_AFTER_RESHAPING = 4
_POOLED_OTHERWISE = 2
_POOLED_PERIOD = 60
"""Tries with pooled domains, in so many seconds. Each moves every idle seat of a large cluster, which is slow.
A large program counts as several."""

_LEAST_CHARGE = 100
"""Even the smallest program takes some work to set up."""

_Movable: TypeAlias = dict[Cell, list[Seat]]


class Outcome(Enum):
    SEATED = auto()
    NO_ROOM = auto()
    GAVE_UP = auto()
    """There may be room."""


class Reseater:
    def __init__(self, seat_map: SeatMap) -> None:
        self._seat_map = seat_map
        self._budget = self._pooled_tries = 0
        self._too_large: set[frozenset[Guarantee]] = set()
        """The guarantees of each such program since the tries were renewed. To find that out is slow."""
        self._renews_at = -inf
        self._may_retry = False
        """False while every pooled try of this round has failed. To ask for more tries then would repeat for ever."""
        self.retry_at = inf
        """When to try again for a cell that was refused because the tries were used up."""

    def begin_round(self, reshaped: bool) -> None:
        now = self._seat_map.cluster.now
        self._budget = _VARIABLES_AFTER_RESHAPING if reshaped else _VARIABLES_OTHERWISE
        if reshaped or now >= self._renews_at:
            self._pooled_tries = _POOLED_AFTER_RESHAPING if reshaped else _POOLED_OTHERWISE
            self._renews_at, self.retry_at = now + _POOLED_PERIOD, inf
            self._too_large.clear()
        self._may_retry = self._pooled_tries <= 0

    def seat(self, wanted: Sequence[Cell]) -> Outcome:
        """Seat the wanted cells in full, or change nothing. Every other cell keeps as many GPUs as it has."""
        seat_map = self._seat_map
        if not all(_could_fit_alone(seat_map, cell) for cell in wanted):
            return Outcome.NO_ROOM
        rows, guarantees = _competitors(seat_map, wanted)
        unpromised = fit.card_slots(seat_map.unreserved_view, DeviceRequest(1))[rows].sum()
        if unpromised < sum(cell.guarantee.gpus - cell.seated_gpus for cell in wanted):
            return Outcome.NO_ROOM
        outcome = Outcome.GAVE_UP
        if self._budget > 0 and guarantees not in self._too_large:
            outcome = self._seat_exactly(_movable(seat_map, wanted, rows), guarantees)
        if outcome is not Outcome.GAVE_UP:
            return outcome
        if self._pooled_tries <= 0:
            self.retry_at = self._renews_at if self._may_retry else self.retry_at
            return outcome
        choices = _fewer_first(seat_map, wanted, _movable(seat_map, wanted, rows))
        if not any(self._pooled_tries > 0 and self._seat_pooled(movable) for movable in choices):
            return outcome
        self._may_retry = True
        return Outcome.SEATED

    def _seat_exactly(self, movable: _Movable, guarantees: frozenset[Guarantee]) -> Outcome:
        seat_map, most = self._seat_map, min(self._budget, _MAX_VARIABLES)
        seating = Seating(seat_map.unreserved_or_idle_view, _demands(seat_map, movable), most)
        solution = seating.solve()
        self._budget -= max(seating.variables, _LEAST_CHARGE)
        if solution is None:
            if seating.too_large and most >= _VARIABLES_OTHERWISE:
                self._too_large.add(guarantees)
            return Outcome.GAVE_UP if seating.gave_up else Outcome.NO_ROOM
        _lift(seat_map, movable)
        for cell, places in solution.items():
            _place(seat_map, cell, movable[cell], places)
        return Outcome.SEATED

    def _seat_pooled(self, movable: _Movable) -> bool:
        """The cells of the lowest level first, then those of the next around them, and so on up."""
        seat_map = self._seat_map
        demands = list(on_one_node_where_possible(seat_map.unreserved_or_idle_view, _demands(seat_map, movable)))
        self._pooled_tries -= 1
        with seat_map.cluster.transaction() as transaction:
            _lift(seat_map, movable)
            while demands:
                kind = PooledSeating if lowest_tier(seat_map.cluster.layout.tree, demands) else Seating
                seating = kind(seat_map.unreserved_view, demands, _MAX_VARIABLES)
                solution = seating.solve()
                self._pooled_tries -= seating.variables // _VARIABLES_OTHERWISE
                if not solution:
                    return False
                for cell, places in solution.items():
                    _place(seat_map, cell, movable[cell], places)
                demands = [each for each in demands if each.cells[0] not in solution]
            transaction.commit()
        return True


def _could_fit_alone(seat_map: SeatMap, cell: Cell) -> bool:
    """Whether some domain would have enough GPUs for the cell if every idle seat left it."""
    view, guarantee = seat_map.unreserved_or_idle_view, cell.guarantee
    tier = 0 if guarantee.link else view.tree.bound(guarantee.level)
    free = fit.card_slots(view, DeviceRequest.for_seat(guarantee)) * allowed_rows(view.layout, cell)
    needed = guarantee.gpus - sum(len(seat.gpus) for seat in cell.seats if seat.users)
    return tier is not None and bool(free.any()) and view.tree.sums(tier, free).max() >= needed


def _competitors(seat_map: SeatMap, wanted: Sequence[Cell]) -> tuple[Mask, frozenset[Guarantee]]:
    """The nodes where the wanted cells could go, those where the cells with idle seats there could go, and so on.

    Also returns the guarantees of all those cells.
    """
    view = seat_map.unreserved_or_idle_view
    rows, seen = np.zeros(len(view), bool), set[Guarantee]()
    cells: Iterable[Cell] = wanted
    while fresh := {cell.guarantee for cell in cells} - seen:
        seen |= fresh
        added = np.logical_or.reduce([rows_of_type(view, guarantee) for guarantee in fresh]) & ~rows
        rows |= added
        cells = _with_idle_seats(seat_map, added)
    return rows, frozenset(seen)


def _with_idle_seats(seat_map: SeatMap, rows: Mask) -> Iterable[Cell]:
    nodes = seat_map.cluster.layout.nodes
    seats = (seat for row in np.flatnonzero(rows).tolist() for seat in seat_map.on(nodes[row].name))
    return dict.fromkeys(seat.cell for seat in seats if not seat.users)


def _movable(seat_map: SeatMap, wanted: Sequence[Cell], rows: Mask) -> _Movable:
    movable = {cell: [seat for seat in cell.seats if not seat.users] for cell in wanted}
    for cell in _with_idle_seats(seat_map, rows):
        movable.setdefault(cell, [seat for seat in cell.seats if seat.node and not seat.users])
    return movable


def _fewer_first(seat_map: SeatMap, wanted: Sequence[Cell], movable: _Movable) -> Iterator[_Movable]:
    """Without the cells of wider levels than the wanted ones', whose domains would divide the pools; then with them.

    Pinned cells always stay. Each would need variables of its own, and could only move inside its domain.
    """
    tree, asked = seat_map.cluster.layout.tree, set(wanted)
    tiers = {cell: tree.tier(cell.guarantee.level or "") or 0 for cell in movable if not cell.pinned or cell in asked}
    needed = max(1, *(tiers[cell] for cell in wanted))
    for widest in sorted({needed, max(needed, *tiers.values())}):
        yield {cell: movable[cell] for cell, tier in tiers.items() if tier <= widest}


def _demands(seat_map: SeatMap, movable: _Movable) -> list[Demand]:
    view = seat_map.unreserved_or_idle_view
    uncontended = view.free(UNCONTENDED) >= fit.card_slots(view, DeviceRequest(1))
    demands: dict[Hashable, Demand] = {}
    for cell, seats in movable.items():
        standards = [seat_map.standard(seat) for seat in seats if seat.node and cell.committed]
        standard = PerGpuResources.best_of(standards)
        allowed = allowed_rows(view.layout, cell)
        sizes, divisible = tuple(sorted(seat.size for seat in seats)), len(seats) == len(cell.seats)
        key = cell.guarantee, sizes, divisible, standard, cell.barred, cell.occupied and allowed.tobytes()
        if key not in demands:
            good = seat_map.meeting(view, standard) & (uncontended | (bool(standards) and not standard.uncontended))
            demands[key] = Demand([], allowed, good, sizes, divisible)
        demands[key].cells.append(cell)
    return list(demands.values())


def _lift(seat_map: SeatMap, movable: _Movable) -> None:
    for seats in movable.values():
        for seat in seats:
            seat_map.place(seat, None)


def _place(seat_map: SeatMap, cell: Cell, seats: list[Seat], places: list[SeatRecord]) -> None:
    places = sorted(places, reverse=True)
    seats = sorted(seats, key=lambda seat: seat.size, reverse=True)
    if [seat.size for seat in seats] != [place.size for place in places]:
        seat_map.divide(cell, seats := [Seat(cell, place.size) for place in places])
    for seat, place in zip(seats, places, strict=True):
        seat_map.place(seat, place.node, place.gpus)
