"""Nodes that are kept for a booking which cannot be seated yet, because an earlier guarantee still has its devices.

Left alone, those devices would drift apart as idle seats move, and other teams' work would fill the booking's domain.
So every cell that will still be there at its date is barred from the nodes on which it is to be seated.
"""

from collections.abc import Iterable, Iterator, Sequence

from berth.engine.guarantees.cells import Cell
from berth.engine.guarantees.seat_allocator import DisplacedCells, SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.model.tenant import Guarantee


class Earmarks:
    def __init__(self, seat_map: SeatMap, allocator: SeatAllocator) -> None:
        self._seat_map, self._cluster, self._allocator = seat_map, seat_map.cluster, allocator
        self.nodes: dict[Cell, frozenset[str]] = {}
        self._any_barred = False

    def renew(self) -> None:
        """Forget those that are no longer needed or possible, and bar the cells that have come since."""
        short, present = set(self._seat_map.short_bookings()), self._cluster.nodes.keys()
        self.nodes = {cell: nodes for cell, nodes in self.nodes.items() if cell in short and nodes <= present}
        for cell in self._cells() if self.nodes or self._any_barred else ():
            against = (nodes for other, nodes in self.nodes.items() if _compete(cell, other))
            cell.barred = frozenset().union(*against) - self.nodes.get(cell, frozenset())
        self._any_barred = bool(self.nodes)

    def add(self, cells: Iterable[Cell]) -> None:
        """For those of these bookings that have none, where the earlier guarantees' devices would do."""
        by_guarantee: dict[Guarantee, list[Cell]] = {}
        for cell in (cell for cell in cells if cell not in self.nodes):
            by_guarantee.setdefault(cell.guarantee, []).append(cell)
        for alike in by_guarantee.values():
            self.nodes |= self._future_nodes(alike)
            self.renew()
        barred = [seat for cell in self._cells() if cell.barred for seat in cell.seats if seat.node in cell.barred]
        for seat in (seat for seat in barred if seat.node in seat.cell.barred):
            with self._cluster.transaction() as transaction:
                displaced: DisplacedCells = {}
                if self._allocator.vacate(seat.node or "", seat.gpus, displaced) and self._allocator.repay(displaced):
                    transaction.commit()

    def _future_nodes(self, cells: Sequence[Cell]) -> dict[Cell, frozenset[str]]:
        seat_map = self._seat_map
        gone = [
            cell for cell in self._cells() if cell.seated_gpus and not _compete(cell, cells[0]) and cell not in cells
        ]
        with self._cluster.transaction():
            for seat in (seat for cell in gone for seat in cell.seats):
                for user in seat_map.users(seat):
                    seat_map.demote(user.gang or "")
                seat_map.place(seat, None)
            if gone and self._allocator.seat(cells):
                return {cell: frozenset(seat.node or "" for seat in cell.seats) for cell in cells}
        return {}

    def _cells(self) -> Iterator[Cell]:
        yield from self._seat_map.all_cells()
        yield from self._seat_map.booked_cells()


def _compete(one: Cell, other: Cell) -> bool:
    return one is not other and one.guarantee.start < other.guarantee.end and other.guarantee.start < one.guarantee.end
