"""Makes room for cells by asking the exact solver to place every idle seat that could be in their way."""

from collections.abc import Hashable, Sequence

import numpy as np

from berth.engine.arrays import Mask
from berth.engine.guarantees.cells import UNCONTENDED, Cell, PerGpuResources, Seat, allowed_rows, rows_of_type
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

_LEAST_CHARGE = 100
"""Even the smallest program takes some work to set up."""


class Reseater:
    def __init__(self, seat_map: SeatMap) -> None:
        self._seat_map = seat_map
        self._budget = 0

    def begin_round(self, reshaped: bool) -> None:
        self._budget = _VARIABLES_AFTER_RESHAPING if reshaped else _VARIABLES_OTHERWISE

    def seat(self, wanted: Sequence[Cell]) -> bool:
        """Seat the wanted cells in full, or change nothing. Every other cell keeps as many GPUs as it has."""
        seat_map = self._seat_map
        if self._budget <= 0 or not all(_could_fit_alone(seat_map, cell) for cell in wanted):
            return False
        rows, others = _competitors(seat_map, wanted)
        unpromised = fit.card_slots(seat_map.unreserved_view, DeviceRequest(1))[rows].sum()
        if unpromised < sum(cell.guarantee.gpus - cell.seated_gpus for cell in wanted):
            return False
        movable = {cell: [seat for seat in cell.seats if not seat.users] for cell in wanted}
        movable |= {cell: [seat for seat in cell.seats if seat.node and not seat.users] for cell in others}
        seating = Seating(
            seat_map.unreserved_or_idle_view, _demands(seat_map, movable), min(self._budget, _MAX_VARIABLES)
        )
        solution = seating.solve()
        self._budget -= max(seating.variables, _LEAST_CHARGE)
        if solution is None:
            return False
        for seats in movable.values():
            for seat in seats:
                seat_map.place(seat, None)
        for cell, places in solution.items():
            _place(seat_map, cell, movable[cell], places)
        return True


def _could_fit_alone(seat_map: SeatMap, cell: Cell) -> bool:
    """Whether some domain would have enough GPUs for the cell if every idle seat left it."""
    view, guarantee = seat_map.unreserved_or_idle_view, cell.guarantee
    tier = 0 if guarantee.link else view.tree.bound(guarantee.level)
    free = fit.card_slots(view, DeviceRequest.for_seat(guarantee)) * allowed_rows(view.layout, cell)
    needed = guarantee.gpus - sum(len(seat.gpus) for seat in cell.seats if seat.users)
    return tier is not None and bool(free.any()) and view.tree.sums(tier, free).max() >= needed


def _competitors(seat_map: SeatMap, wanted: Sequence[Cell]) -> tuple[Mask, list[Cell]]:
    """The cells with idle seats where the wanted ones could go, those where these could go, and so on.

    Also returns all the nodes that any of them could use.
    """
    view = seat_map.unreserved_or_idle_view
    rows, cells = np.zeros(len(view), bool), dict.fromkeys(wanted)
    seen: set[Guarantee] = set()
    while fresh := {cell.guarantee for cell in cells} - seen:
        seen |= fresh
        added = np.logical_or.reduce([rows_of_type(view, guarantee) for guarantee in fresh]) & ~rows
        rows |= added
        for row in np.flatnonzero(added).tolist():
            cells.update((seat.cell, None) for seat in seat_map.on(view.nodes[row].name) if not seat.users)
    return rows, list(cells)[len(wanted) :]


def _demands(seat_map: SeatMap, movable: dict[Cell, list[Seat]]) -> list[Demand]:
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


def _place(seat_map: SeatMap, cell: Cell, seats: list[Seat], places: list[SeatRecord]) -> None:
    places = sorted(places, reverse=True)
    seats = sorted(seats, key=lambda seat: seat.size, reverse=True)
    if [seat.size for seat in seats] != [place.size for place in places]:
        seat_map.divide(cell, seats := [Seat(cell, place.size) for place in places])
    for seat, place in zip(seats, places, strict=True):
        seat_map.place(seat, place.node, place.gpus)
