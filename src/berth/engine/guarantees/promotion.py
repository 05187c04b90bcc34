"""Seats a tenant's cells under pods that already have their devices: adoption, and promotion in place."""

from collections.abc import Hashable, Iterator, Sequence

from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.seat_allocator import DisplacedCells, SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.engine.state.assignment import Assignment

_ATTEMPTS = 3


class Promoter:
    def __init__(self, seating: SeatMap, seater: SeatAllocator) -> None:
        self._seating, self._seater, self._ledger = seating, seater, seating.ledger

    def adopt(self, gang: str) -> bool:
        """Make a gang guaranteed where it stands, if its tenant's free cells can be brought there."""
        seating, pods = self._seating, self.needing_seats(gang)
        if not pods or any(map(self._on_another_tenants_seat, pods)):
            return False
        pods.sort(key=lambda booking: -len(booking.gpus))
        avoid: set[Hashable] = set()
        if not any(self._seater.may_sit_on(seat, pods[0].host) for seat in self._choices(pods[0], 0, avoid)):
            return False  # As for most borrowers, most of the time.
        for _ in range(_ATTEMPTS):
            with self._ledger.journal.trial() as trial:
                debts: DisplacedCells = {}
                if self._seat_all(pods, avoid, debts) and self._seater.repay(debts):
                    seating.set_guaranteed(gang, True)
                    trial.keep()
                    return True
                if (first := seating.seat_of.get(pods[0].uid)) is None:
                    break
            avoid.add(_kind(first))
        return False

    def needing_seats(self, gang: str) -> list[Assignment]:
        hosts = self._ledger.hosts
        return [
            booking
            for booking in self._ledger.of_gang(gang)
            if booking.host in hosts and hosts[booking.host].board.gpus
            if not booking.leaving and booking.uid not in self._seating.seat_of
        ]

    def claim(self, seat: Seat, pods: Sequence[Assignment], debts: DisplacedCells) -> bool:
        """Put pods of one host in a seat, moving it to them if need be. Call inside a trial."""
        seating, host = self._seating, pods[0].host
        needed = {gpu for booking in (*pods, *seating.users(seat)) for gpu in booking.gpus}
        in_place = seat.host == host and needed <= set(seat.gpus)
        if not in_place and not self._seater.move(seat, host, needed, debts):
            return False
        room = seating.room(seat, without={booking.uid for booking in pods})
        for booking in pods:
            if not fit.takes(room, booking.shape, booking.gpus):
                return False
            room = room.less(booking.shape, [booking.gpus])
            seating.occupy(booking.uid, seat)
        return True

    def _seat_all(self, pods: list[Assignment], avoid: set[Hashable], debts: DisplacedCells) -> bool:
        gpus = len({(booking.host, gpu) for booking in pods for gpu in booking.gpus})
        # From here on its pods count in the seats that they are given.
        self._seating.set_guaranteed(pods[0].gang or "", True)
        return all(
            any(self._try(seat, booking, debts) for seat in self._choices(booking, gpus, avoid)) for booking in pods
        )

    def _try(self, seat: Seat, booking: Assignment, debts: DisplacedCells) -> bool:
        with self._ledger.journal.trial() as trial:
            if claimed := self.claim(seat, [booking], debts):
                trial.keep()
            return claimed

    def _choices(self, booking: Assignment, gang_gpus: int, avoid: set[Hashable]) -> Iterator[Seat]:
        """Seats that are here already, then one idle seat of each kind, from the smallest cell that will do."""
        seating, tenant = self._seating, booking.terms.tenant
        here = [seat for seat in seating.on(booking.host) if seat.cell.tenant == tenant]
        here.sort(key=lambda seat: (not set(booking.gpus) <= set(seat.gpus), not seat.users))
        yield from (seat for seat in here if seat.users or _kind(seat) not in avoid)
        kinds: dict[Hashable, tuple[tuple[bool, bool, int, int], Seat]] = {}
        for cell in seating.cells.get(tenant or "", ()):
            for seat in cell.seats if cell.busy_seats < len(cell.seats) else ():
                if not seat.users and seat.size.gpus >= len(booking.gpus) and _kind(seat) not in avoid:
                    occupied, size = cell.occupied, cell.guarantee.gpus
                    key = _kind(seat), occupied and cell
                    kinds.setdefault(key, ((size < gang_gpus, not occupied, size, seat.size.gpus), seat))
        yield from (seat for _, seat in sorted(kinds.values(), key=lambda entry: entry[0]))

    def _on_another_tenants_seat(self, booking: Assignment) -> bool:
        return any(
            seat.users and seat.cell.tenant != booking.terms.tenant and not set(booking.gpus).isdisjoint(seat.gpus)
            for seat in self._seating.on(booking.host)
        )


def _kind(seat: Seat) -> Hashable:
    return seat.cell.guarantee.title, seat.size
