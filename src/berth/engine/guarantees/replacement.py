"""Replaces the cells that an edit has removed with those that it has added.

An old cell is *retiring*: it stays in force until the new cells can be seated, so that a tenant that was given more
does not end with less.
"""

from collections.abc import Callable, Iterable, Sequence

from berth.engine.guarantees.cells import Cell
from berth.engine.guarantees.seat_allocator import SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.model.tenant import Guarantee


class Replacer:
    def __init__(self, seat_map: SeatMap, allocator: SeatAllocator, promote: Callable[[Iterable[str]], None]) -> None:
        self._seat_map, self._allocator, self._promote = seat_map, allocator, promote

    def pending(self) -> list[str]:
        """The tenants that have retiring cells."""
        return [tenant for tenant in self._seat_map.cells if self._old(tenant)]

    def replace(self, may_demote: bool) -> list[str]:
        """Make the replacements that are possible now, and return their tenants.

        Unless `may_demote`, old cells also stay while they hold work that would not be guaranteed in the new ones.
        A tenant that was given less has nothing to wait for, and always loses its old cells.
        """
        for cell in self._seat_map.all_cells():
            cell.would_demote = False
        tenants = self.pending()
        if done := [tenant for tenant in tenants if not self._try([tenant], may_demote)]:
            return done
        # Each tenant's new cells may need the devices of another's old ones.
        while len(tenants) > 1:
            if not (failed := self._try(tenants, may_demote)):
                return tenants
            tenants = [tenant for tenant in tenants if tenant not in failed]
        return []

    def seat_additions(self) -> None:
        """Seat new cells beside the old ones, as long as the tenant then has no more than it is guaranteed."""
        for tenant in self.pending():
            new = self._new(tenant)
            spare = _wanted(new) - _seated(self._old(tenant))
            failed: set[Guarantee] = set()
            for cell in new:
                if cell.guarantee.gpus > spare or cell.guarantee in failed:
                    continue
                if self._allocator.seat([cell]):
                    spare -= cell.guarantee.gpus
                else:
                    failed.add(cell.guarantee)

    def _try(self, tenants: Sequence[str], may_demote: bool) -> list[str]:
        """Replace the old cells of all these tenants, or else change nothing and return those that must wait."""
        seat_map = self._seat_map
        had = {tenant: _seated(self._old(tenant)) for tenant in tenants}
        # With no devices to hand on, the new cells take their turn with every other tenant's.
        new = {tenant: self._new(tenant) if had[tenant] else [] for tenant in tenants}
        may_wait = [tenant for tenant in tenants if _wanted(new[tenant]) >= had[tenant]]
        with seat_map.cluster.transaction() as transaction:
            gangs = {tenant: self._unseat(self._old(tenant)) for tenant in tenants}
            self._allocator.seat_in_order([cell for cells in new.values() for cell in cells])
            if failed := [tenant for tenant in may_wait if _seated(new[tenant]) < had[tenant]]:
                return failed
            self._promote(gang for some in gangs.values() for gang in some)
            if not may_demote and (failed := [each for each in may_wait if gangs[each] - seat_map.guaranteed]):
                for cell in (cell for tenant in failed for cell in new[tenant]):
                    cell.would_demote = bool(cell.seats)
                return failed
            transaction.commit()
        for tenant in tenants:
            seat_map.cells[tenant] = [cell for cell in seat_map.cells[tenant] if not cell.retiring]
            seat_map.versions[tenant] += 1
        return []

    def _unseat(self, cells: Sequence[Cell]) -> set[str]:
        """Take away these cells' seats and demote their gangs. Returns the gangs, less those that are ending."""
        seat_map, gangs = self._seat_map, set()
        for cell in cells:
            for seat in cell.seats:
                users = seat_map.users(seat)
                gangs |= {assignment.gang or "" for assignment in users if not assignment.leaving}
                for assignment in users:
                    seat_map.demote(assignment.gang or "")
                seat_map.place(seat, None)
            seat_map.divide(cell, [])
        return gangs

    def _old(self, tenant: str) -> list[Cell]:
        return [cell for cell in self._seat_map.cells[tenant] if cell.retiring]

    def _new(self, tenant: str) -> list[Cell]:
        cells = (cell for cell in self._seat_map.cells[tenant] if not cell.seats and not cell.retiring)
        return sorted(cells, key=self._allocator.difficulty, reverse=True)


def _seated(cells: Iterable[Cell]) -> int:
    return sum(cell.seated_gpus for cell in cells)


def _wanted(cells: Iterable[Cell]) -> int:
    return sum(cell.guarantee.gpus for cell in cells)
