"""What is stored of the seating, and how a restarted engine takes it up again."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

from berth.engine.devices.free_resources import Gpus
from berth.engine.guarantees.cells import Cell, Seat, SeatSize
from berth.engine.guarantees.promotion import Promoter
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.engine.state.assignment import Assignment
from berth.model.tenant import Guarantee


class SeatRecord(NamedTuple):
    size: SeatSize
    host: str | None
    gpus: Gpus


class CellRecord(NamedTuple):
    """What is stored of a cell, so that a restart keeps each running gang's standing."""

    title: str
    seats: tuple[SeatRecord, ...]
    gangs: tuple[str, ...]
    idle: int = 0
    """In a record without seats: how many such cells were seated and idle."""


def record_of(cell: Cell, seating: SeatMap) -> CellRecord:
    users = (booking for seat in cell.seats for booking in seating.users(seat))
    gangs = sorted({booking.gang for booking in users if booking.gang and not booking.held})
    return CellRecord(cell.guarantee.title, tuple(SeatRecord(s.size, s.host, s.gpus) for s in cell.seats), tuple(gangs))


class Restorer:
    def __init__(self, seating: SeatMap, adopter: Promoter) -> None:
        self._seating, self._adopter, self._ledger = seating, adopter, seating.ledger
        self.stand_ins: list[Cell] = []

    def restore(self, records: Iterable[tuple[str, CellRecord]]) -> list[str]:
        """Takes pairs of tenant and record. Returns the gangs that could not be put back as they were."""
        seating = self._seating
        seats: dict[str, list[Seat]] = {}
        for tenant, record in records:
            cells = (cell for cell in seating.cells.get(tenant, ()) if not cell.seats)
            cells = (cell for cell in cells if cell.guarantee.title == record.title and not cell.senior)
            for idle in islice(cells, max(0, record.idle)):
                idle.senior = True
            cell = next(cells, None) or self._stand_in_for(tenant, record)
            if cell and sum(seat.size.gpus for seat in record.seats) == cell.guarantee.gpus:
                self._restore_cell(cell, record)
                for gang in record.gangs:
                    seats.setdefault(gang, []).extend(cell.seats)
        unrestored = [gang for gang in seats if not self._restore_gang(gang, seats[gang])]
        self._ledger.check_devices()
        return unrestored

    def _stand_in_for(self, tenant: str, record: CellRecord) -> Cell | None:
        """A cell for a record whose guarantee has been edited away. Of its shape, only the seats are known."""
        cells, hosts = self._seating.cells.get(tenant), self._ledger.hosts
        if not cells or not record.gangs:
            return None
        models = {gpu.model for seat in record.seats if seat.host in hosts for gpu in hosts[seat.host].board.gpus}
        gpus = sum(seat.size.gpus for seat in record.seats)
        cells.append(Cell(tenant, Guarantee(record.title, gpus, tuple(sorted(models)), rules=cells[0].guarantee.rules)))
        self.stand_ins.append(cells[-1])
        return cells[-1]

    def _restore_cell(self, cell: Cell, record: CellRecord) -> None:
        seating, hosts = self._seating, self._ledger.hosts
        seating.divide(cell, [Seat(cell, seat.size) for seat in record.seats])
        for seat, (size, host, gpus) in zip(cell.seats, record.seats, strict=True):
            if host in hosts and len(set(gpus)) == len(gpus) == size.gpus:
                taken = {gpu for other in seating.on(host) for gpu in other.gpus}
                if set(gpus) <= set(range(len(hosts[host].board.gpus))) - taken:
                    seating.place(seat, host, gpus)

    def _restore_gang(self, gang: str, seats: list[Seat]) -> bool:
        on_host: dict[str | None, list[Seat]] = {}
        for seat in seats:
            on_host.setdefault(seat.host, []).append(seat)
        with self._ledger.journal.trial() as trial:
            pods = sorted(self._adopter.needing_seats(gang), key=lambda booking: -len(booking.gpus))
            self._seating.set_guaranteed(gang, True)
            restored = bool(pods) and all(self._restore_pod(each, on_host.get(each.host, [])) for each in pods)
            if restored:
                trial.keep()
        return restored

    def _restore_pod(self, booking: Assignment, seats: list[Seat]) -> bool:
        seating, ask = self._seating, booking.shape.gpus
        own = [seat for seat in seats if seat.cell.tenant == booking.terms.tenant]
        # Seats in which it fits come first, but a cordon or a failed card must not demote it.
        own.sort(key=lambda seat: not fit.room_slots(seating.room(seat, without=[booking.uid]), booking.shape))
        for seat in own:
            if not self._ledger.hosts[booking.host].board.exact:
                # Where the device plugin chooses, only the number of its GPUs is real. Let them be the seat's.
                taken = {gpu for user in seating.users(seat) for gpu in user.gpus}
                gpus = tuple(gpu for gpu in seat.gpus if gpu not in taken)[: ask.count]
                booking = booking._replace(gpus=gpus, recorded=None)
            if len(booking.gpus) == ask.count and set(booking.gpus) <= set(seat.gpus):
                self._ledger.observe(booking)
                seating.occupy(booking.uid, seat)
                return True
        return False
