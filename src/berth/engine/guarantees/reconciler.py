"""Keeps the seating true to the facts as tenants, hosts and other schedulers' pods come and go."""

from collections.abc import Iterable, Sequence

from berth.engine.devices.selection import gpu_slots
from berth.engine.guarantees.cells import Cell, Seat, seat_requirements
from berth.engine.guarantees.checkpoint import CellRecord, Restorer
from berth.engine.guarantees.promotion import Promoter
from berth.engine.guarantees.seat_allocator import SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.usage import Usage
from berth.engine.state.assignment import Assignment
from berth.engine.state.view import Layout
from berth.model.gang import Capacity
from berth.model.tenant import Guarantee, Tenant


class Reconciler:
    def __init__(self, seating: SeatMap, seater: SeatAllocator, adopter: Promoter, usage: Usage) -> None:
        self._seating, self._seater, self._adopter, self._usage = seating, seater, adopter, usage
        self._ledger = seating.ledger
        self._layout: Layout | None = None
        self._records: list[tuple[str, CellRecord]] = []
        self._retiring: dict[str, list[Cell]] = {}
        self._hosts: set[str] = set()
        self._tenants: set[str] = set()
        self._short = False
        self._may_seat_more = False

    def put_tenant(self, tenant: Tenant, records: Sequence[CellRecord]) -> None:
        """Cells that it keeps stay as they are. `records` count only when the tenant is first seen."""
        seating = self._seating
        if tenant.name not in seating.tenants:
            self._records += [(tenant.name, record) for record in records]
        old: dict[Guarantee, list[Cell]] = {}
        for cell in sorted(seating.cells.get(tenant.name, ()), key=lambda cell: (cell.occupied, cell.seated_gpus)):
            old.setdefault(cell.guarantee, []).append(cell)
        cells = [old[each].pop() if old.get(each) else Cell(tenant.name, each) for each in tenant.cells]
        # A cell that is edited away stands in until those that replace it can be seated.
        self._retiring[tenant.name] = [cell for dropped in old.values() for cell in dropped]
        seating.tenants[tenant.name], seating.cells[tenant.name] = tenant, cells + self._retiring[tenant.name]
        seating.moved.add(tenant.name)
        self._layout = None

    def drop_tenant(self, name: str) -> None:
        self._unseat(list(self._seating.seats(name)))
        del self._seating.tenants[name], self._seating.cells[name]
        self._retiring.pop(name, None)
        self._layout = None

    def changed(self, booking: Assignment) -> None:
        """Note a booking that has come, changed or gone. Call while it still has its seat."""
        if self._seating.cells:
            self._hosts.add(booking.host)
            seat = self._seating.seat_of.get(booking.uid)
            if seat and len(seat.users) == 1:
                self._tenants.add(seat.cell.tenant)
            self._may_seat_more |= booking.gang is None or bool(seat and len(seat.users) == 1)

    @property
    def due(self) -> bool:
        return bool(self._hosts or self._tenants)

    def settle(self) -> bool:
        """Returns whether everyone who waits should try again."""
        return self._settle_cells() | self._ledger.census.take_news()

    def _settle_cells(self) -> bool:
        """Seat, mend and adopt. Returns whether any cell may have gained devices."""
        seating = self._seating
        if not seating.cells:
            self._hosts.clear()
            self._tenants.clear()
            return False
        everything = self._layout is not self._ledger.layout
        if everything:
            self._layout = self._ledger.layout
            self._tenants.update(seating.cells)
            self._short = self._may_seat_more = True
        self._seater.begin_round()
        if self._records:
            restorer = Restorer(seating, self._adopter)
            self._adopt(restorer.restore(self._records))
            self._records.clear()
            for cell in restorer.stand_ins:
                self._retiring.setdefault(cell.tenant, []).append(cell)
        for host in sorted(
            {s.host or "" for t in seating.cells for s in seating.seats(t)} if everything else self._hosts
        ):
            for seat in list(seating.on(host)):
                self._inspect(seat, everything)
        for gang in sorted(seating.guaranteed) if everything else ():
            # A node that went missing can come back with its pods still on it.
            if pods := [booking for booking in self._adopter.needing_seats(gang) if not booking.held]:
                self._demote(pods)
                self._adopt([gang])
        seats_more = self._short and self._may_seat_more
        gained = seats_more and self._seat_the_rest()
        self._may_seat_more = False
        self._promote()
        for cell in seating.all_cells() if seats_more else ():
            cell.settled = bool(cell.seats)
        return gained

    def stand_ins(self, tenant: str) -> list[Cell]:
        return self._retiring.get(tenant, [])

    def sound(self, seat: Seat) -> bool:
        """Whether the seat, if it were empty, would be chosen as it is."""
        layout, guarantee = self._ledger.layout, seat.cell.guarantee
        (row,) = layout.rows_of[seat.host or ""]
        shape = seat_requirements(guarantee, seat.size)
        return bool(layout.eligibility.allowed(guarantee.rules)[row]) and bool(
            gpu_slots(self._seating.carried(seat).cards, shape.gpus)
        )

    def _unseat(self, seats: Iterable[Seat]) -> None:
        for seat in seats:
            self._demote(self._seating.users(seat))
            self._seating.place(seat, None)

    def _demote(self, users: list[Assignment]) -> None:
        for booking in users:
            self._seating.demote(booking.gang or "")
            self._tenants.add(booking.terms.tenant or "")

    def _inspect(self, seat: Seat, check_domain: bool) -> None:
        seating, host = self._seating, self._ledger.hosts.get(seat.host or "")
        if not seat.host:
            return
        users = seating.users(seat)
        if host is None or max(seat.gpus) >= len(host.board.gpus):
            if host:
                self._demote(users)
            for booking in users:  # With the node gone, its gang keeps its standing and waits for a replacement.
                seating.occupy(booking.uid, None)
            self._lose(seat)
            return
        tenant = seat.cell.tenant
        self._demote([b for b in users if b.terms.tenant != tenant or not set(b.gpus) <= set(seat.gpus)])
        if self.sound(seat) and (not check_domain or self._in_its_domain(seat)):
            if not seat.users and seating.crowded(host):
                self._seater.uncrowd(seat)
            return
        for booking in seating.users(seat):
            # A pod can take for ever to leave a dead node, and the cell must not wait for it.
            if booking.leaving:
                seating.occupy(booking.uid, None)
        if not seat.users:
            self._lose(seat)

    def _in_its_domain(self, seat: Seat) -> bool:
        layout, level = self._ledger.layout, seat.cell.guarantee.level
        if level is None:
            return True
        present = [each for each in seat.cell.seats if each.host in layout.rows_of]
        anchor = next((each for each in present if each.users), present[0])
        (row,), (anchor_row,) = layout.rows_of[seat.host or ""], layout.rows_of[anchor.host or ""]
        tier, tree = layout.tree.tier(level), layout.tree
        return (
            tier is not None
            and tree.labelled[tier][row]
            and tree.domain_of[tier][row] == tree.domain_of[tier][anchor_row]
        )

    def _lose(self, seat: Seat) -> None:
        self._seating.place(seat, None)
        self._short = self._may_seat_more = True

    def _seat_the_rest(self) -> bool:
        """In order: cells seated before a restart, those that have lost devices, replacements, and new ones."""
        seating, seater = self._seating, self._seater
        short = {cell: gpus for cell in seating.all_cells() if (gpus := cell.seated_gpus) < cell.guarantee.gpus}
        hardest_first = sorted(short, key=seater.hardness, reverse=True)
        self._seat_each([cell for cell in hardest_first if cell.senior and not cell.seats])
        for cell in hardest_first:
            if cell.seats and cell.seated_gpus < cell.guarantee.gpus and cell not in self.stand_ins(cell.tenant):
                seater.mend(cell)
        new = [cell for cell in hardest_first if not cell.seats and cell not in self.stand_ins(cell.tenant)]
        for tenant in list(self._retiring):
            self._retire(tenant, [cell for cell in new if cell.tenant == tenant])
        new = [cell for cell in new if not cell.seats and cell.tenant not in self._retiring]
        with self._ledger.journal.trial() as trial:
            if all_seated := all(map(seater.seat, new)):
                trial.keep()
        if not all_seated:
            age = {name: (tenant.created, position) for position, (name, tenant) in enumerate(seating.tenants.items())}
            self._seat_each(sorted(new, key=lambda cell: age[cell.tenant]))
        self._short = any(cell.seated_gpus < cell.guarantee.gpus for cell in short)
        gainers = {cell.tenant for cell, gpus in short.items() if cell.seated_gpus > gpus}
        self._tenants |= gainers
        return bool(gainers)

    def _seat_each(self, cells: list[Cell]) -> None:
        hopeless: set[Guarantee] = set()
        for cell in cells:
            if cell.guarantee not in hopeless and not self._seater.seat(cell):
                hopeless.add(cell.guarantee)

    def _retire(self, tenant: str, new: list[Cell]) -> None:
        """Exchange a tenant's old cells for its new ones, unless a tenant that was given more would end with less."""
        old = self._retiring[tenant]
        had = sum(cell.seated_gpus for cell in old)
        with self._ledger.journal.trial() as trial:
            self._unseat([seat for cell in old for seat in cell.seats])
            self._seat_each(new if had else [])
            if sum(cell.seated_gpus for cell in new) < had <= sum(cell.guarantee.gpus for cell in new):
                return
            trial.keep()
        self._seating.cells[tenant] = [cell for cell in self._seating.cells[tenant] if cell not in old]
        del self._retiring[tenant]
        if had:
            self._adopt(self._usage.borrowers(tenant))

    def _promote(self) -> None:
        """Borrowers on hosts that have changed, and all those of a tenant that may have an idle seat."""
        seating = self._seating
        gangs = {
            b.gang for host in self._hosts for b in self._ledger.on(host) if b.gang and b.terms.tenant in seating.cells
        }
        for tenant in self._tenants:
            gangs |= self._usage.borrowers(tenant)
        self._hosts.clear()
        self._tenants.clear()
        self._adopt(gangs)

    def _adopt(self, gangs: Iterable[str]) -> None:
        """By priority, then age."""
        candidates = []
        for gang in set(gangs) - self._seating.guaranteed:
            pods = [booking for booking in self._ledger.of_gang(gang) if not booking.leaving]
            one_tenant = len({booking.terms.tenant for booking in pods}) == 1
            if one_tenant and not any(b.held or b.terms.capacity is Capacity.BORROWED for b in pods):
                candidates.append((-max(b.terms.priority for b in pods), min(b.started for b in pods), gang))
        for *_, gang in sorted(candidates):
            self._adopter.adopt(gang)
