"""What each cell's seats hold and lack. Statuses are made twice a second, and few cells change between two."""

from typing import NamedTuple

from berth.engine.guarantees.cells import Cell, Seat
from berth.engine.guarantees.checkpoint import record_of
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.guarantees.seat_map import SeatMap
from berth.model.gang import DeviceRequest, milli_gpus
from berth.model.tenant import CellRecord


class CellReport(NamedTuple):
    record: CellRecord
    used: int
    """In thousandths of a device."""
    unseated: int
    unusable: int
    """Devices that it has, but that new work cannot use."""
    faults: tuple[str, ...]


class CellReports:
    def __init__(self, seat_map: SeatMap, reconciler: Reconciler) -> None:
        self._seat_map, self._cluster, self._reconciler = seat_map, seat_map.cluster, reconciler
        self._touched = self._cluster.changes.watch()
        self._known: dict[str, dict[Cell, CellReport]] = {}

    def of(self, tenant: str) -> dict[Cell, CellReport]:
        """In the order of its cells."""
        for node in self._touched.take():
            for seat in self._seat_map.on(node):
                self._known.get(seat.cell.tenant, {}).pop(seat.cell, None)
        known, reports = self._known.get(tenant, {}), {}
        self._known[tenant] = kept = {}
        for cell in self._seat_map.cells[tenant]:
            # No change to the nodes that it is on tells of a seat that it has lost, or of a pod that overflows.
            if cell.seats and all(seat.node and not seat.overflow for seat in cell.seats):
                reports[cell] = kept[cell] = known.get(cell) or self._report(cell)
            else:
                reports[cell] = self._report(cell)
        return reports

    def forget(self, tenant: str) -> None:
        self._known.pop(tenant, None)

    def validate(self) -> None:
        for tenant, cells in self._seat_map.cells.items():
            assert self.of(tenant) == {cell: self._report(cell) for cell in cells}

    def _report(self, cell: Cell) -> CellReport:
        seat_map, used, unusable, faults = self._seat_map, 0, 0, []
        for seat in (seat for seat in cell.seats if seat.node):
            node = self._cluster.nodes[seat.node or ""]
            running = [assignment for assignment in seat_map.users(seat) if not assignment.reserved]
            used += sum(milli_gpus(a.requirements.gpus, node.devices.gpus[g]) for a in running for g in a.gpus)
            if not self._reconciler.sound(seat):
                lost, cause = _unusable(seat, seat_map)
                unusable += lost
                faults.append(cause)
            elif seat_map.crowded(node):
                faults.append(f"other schedulers' pods use some of its CPU or memory on {node.name}")
        unseated = cell.guarantee.gpus - cell.seated_gpus
        return CellReport(record_of(cell, seat_map), used, unseated, unusable, tuple(faults))


def unit_of(cell: Cell) -> str:
    return DeviceRequest.for_seat(cell.guarantee).unit


def _unusable(seat: Seat, seat_map: SeatMap) -> tuple[int, str]:
    """How many of the seat's devices new work cannot use, and why."""
    layout, failed = seat_map.cluster.layout, seat.size.gpus - len(seat_map.carried(seat).cards.idle())
    if failed and layout.node_filter.allowed(seat.cell.guarantee.rules)[layout.rows_of[seat.node or ""][0]]:
        return failed, f"{unit_of(seat.cell)}s on {seat.node} have failed or are in other schedulers' hands"
    return failed + len(seat_map.room(seat).cards.idle()), f"{seat.node} is cordoned, tainted or no longer matches"
