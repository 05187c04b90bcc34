"""Guarantees that start at a later date.

Guaranteed work is never evicted for another team, so a booking's devices must be kept clear of it from the moment
that the booking is made. Its cells are therefore seated at once, with no tenant. Borrowers use them meanwhile.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from math import inf

from berth.engine.guarantees.cells import Cell
from berth.engine.guarantees.earmarks import Earmarks
from berth.engine.guarantees.seat_allocator import SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.model.tenant import Guarantee, Tenant


class Bookings:
    def __init__(self, seat_map: SeatMap, allocator: SeatAllocator) -> None:
        self._seat_map, self._cluster, self._allocator = seat_map, seat_map.cluster, allocator
        self.tenants: dict[str, Tenant] = {}
        """With their guarantees of every date. The seat map has only those in force."""
        self.earmarks = Earmarks(seat_map, allocator)
        self._next_dates: dict[str, float] = {}
        self._edited: set[Cell] = set()
        """Until the next seating: the cells that an edit has put in the place of booked ones that had devices."""

    def put(self, tenant: Tenant) -> tuple[Tenant, list[Cell]]:
        """Returns the tenant as it is now, and those of its booked cells whose date has come."""
        now, name, booked = self._cluster.now, tenant.name, self._seat_map.booked
        old: dict[Guarantee, list[Cell]] = {}
        for cell in booked.pop(name, ()):
            old.setdefault(cell.guarantee, []).append(cell)
        if later := [each for each in tenant.cells if now < each.start]:
            booked[name] = [old[each].pop() if old.get(each) else Cell("", each) for each in later]
        in_force = tuple(each for each in tenant.cells if each.start <= now < each.end)
        begun = [old[each].pop() for each in in_force if old.get(each)]
        for cell in begun:
            cell.tenant = name
            cell.restored |= cell in self.earmarks.nodes
        self._hand_on([cell for cells in old.values() for cell in cells], booked.get(name, ()))
        self.tenants[name] = tenant
        self._next_dates.pop(name, None)
        if dates := [date for each in tenant.cells for date in (each.start, each.end) if now < date < inf]:
            self._next_dates[name] = min(dates)
        return replace(tenant, cells=in_force), begun

    def ends_too(self, name: str, retiring: Iterable[Cell]) -> None:
        """A guarantee that waits for its replacement still ends at its date, from which its devices may be booked."""
        self._next_dates[name] = min([self._next_dates.get(name, inf), *(cell.guarantee.end for cell in retiring)])

    def drop(self, name: str) -> None:
        self._lift(self._seat_map.booked.pop(name, ()))
        self._next_dates.pop(name, None)
        del self.tenants[name]

    @property
    def next_date(self) -> float:
        return min(self._next_dates.values(), default=inf)

    def due(self) -> list[Tenant]:
        """Those of which a guarantee has begun or ended since they were put."""
        return [self.tenants[name] for name, date in self._next_dates.items() if date <= self._cluster.now]

    def seat(self, new_too: bool) -> None:
        """The hardest go first. One that shares their devices at another date is seated when its own date comes."""
        allocator = self._allocator
        short = sorted(self._seat_map.short_bookings(), key=allocator.difficulty, reverse=True)
        for cell in (cell for cell in short if cell.seats):
            allocator.repair(cell)
        edited, self._edited = self._edited, set()
        allocator.seat_in_order([c for c in short if not c.seats and (new_too or c.restored or c in edited)])
        # One that had an earmark before a restart gets it back before any new cell can take its nodes.
        if (short := [cell for cell in self._seat_map.short_bookings() if new_too or cell.restored]) or new_too:
            self.earmarks.renew()
            self.earmarks.add(short)

    def give_way_to(self, cell: Cell) -> bool:
        """To a cell that was seated already, or that ends before they start. Returns whether it has gained devices."""
        seat_map, had = self._seat_map, cell.seated_gpus
        is_older = bool(cell.seats) or cell.restored
        yielding = [each for each in seat_map.booked_cells() if is_older or cell.guarantee.end <= each.guarantee.start]
        places = [(seat, seat.node, seat.gpus) for each in yielding for seat in each.seats if seat.node]
        if not places and not (is_older and cell.barred):
            return False
        cell.barred = frozenset() if is_older else cell.barred
        with self._cluster.transaction() as transaction:
            self._lift(yielding)
            if cell.seats:
                self._allocator.repair(cell)
            else:
                self._allocator.seat([cell])
            if cell.seated_gpus == had:
                return False
            for seat, node, gpus in places:
                if all(set(gpus).isdisjoint(other.gpus) for other in seat_map.on(node)):
                    seat_map.place(seat, node, gpus)
            transaction.commit()
        return True

    def before(self, end: float, besides: str | None) -> Iterator[tuple[float, set[str]]]:
        """Other tenants' bookings that start before then, each with its start and its nodes."""
        nodes: dict[float, set[str]] = {}
        for cell in (cell for tenant, cells in self._seat_map.booked.items() if tenant != besides for cell in cells):
            own = self.earmarks.nodes.get(cell) or {seat.node for seat in cell.seats if seat.node}
            if cell.guarantee.start < end and own:
                nodes.setdefault(cell.guarantee.start, set()).update(own)
        return iter(nodes.items())

    def _hand_on(self, dropped: Sequence[Cell], cells: Iterable[Cell]) -> None:
        """Lift the dropped cells. As many of their GPUs as the others need are offered to those first."""
        freed = sum(cell.guarantee.gpus if cell in self._edited else cell.seated_gpus for cell in dropped)
        self._lift(dropped)
        for cell in cells:
            if not cell.seats and cell.guarantee.gpus <= freed:
                freed -= cell.guarantee.gpus
                self._edited.add(cell)

    def _lift(self, cells: Iterable[Cell]) -> None:
        for seat in [seat for cell in cells for seat in cell.seats if seat.node]:
            self._seat_map.place(seat, None)
