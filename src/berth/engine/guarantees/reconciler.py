"""Keeps the seating true to the facts as tenants, hosts and other schedulers' pods come and go."""

from collections.abc import Iterable, Sequence

from berth.engine.devices.selection import gpu_slots
from berth.engine.guarantees.cells import Cell, Seat, seat_requirements
from berth.engine.guarantees.checkpoint import Restorer
from berth.engine.guarantees.promotion import Promoter
from berth.engine.guarantees.seat_allocator import SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.usage import Usage
from berth.engine.state.assignment import Assignment
from berth.engine.state.view import Layout
from berth.model.gang import Capacity
from berth.model.tenant import CellRecord, Guarantee, Tenant


class Reconciler:
    def __init__(self, seat_map: SeatMap, allocator: SeatAllocator, promoter: Promoter, usage: Usage) -> None:
        self._seat_map, self._allocator, self._promoter, self._usage = seat_map, allocator, promoter, usage
        self._cluster = seat_map.cluster
        self._layout: Layout | None = None
        self._records: list[tuple[str, CellRecord]] = []
        self._retiring: dict[str, list[Cell]] = {}
        self._hosts: set[str] = set()
        self._tenants: set[str] = set()
        self._short = False
        self._may_seat_more = False

    def put_tenant(self, tenant: Tenant, records: Sequence[CellRecord]) -> None:
        """Cells that it keeps stay as they are. `records` count only when the tenant is first seen."""
        seat_map = self._seat_map
        if tenant.name not in seat_map.tenants:
            self._records += [(tenant.name, record) for record in records]
        old: dict[Guarantee, list[Cell]] = {}
        for cell in sorted(seat_map.cells.get(tenant.name, ()), key=lambda cell: (cell.occupied, cell.seated_gpus)):
            old.setdefault(cell.guarantee, []).append(cell)
        cells = [old[each].pop() if old.get(each) else Cell(tenant.name, each) for each in tenant.cells]
        # A cell that is edited away stands in until those that replace it can be seated.
        self._retiring[tenant.name] = [cell for dropped in old.values() for cell in dropped]
        seat_map.tenants[tenant.name], seat_map.cells[tenant.name] = tenant, cells + self._retiring[tenant.name]
        seat_map.moved.add(tenant.name)
        self._layout = None

    def drop_tenant(self, name: str) -> None:
        self._unseat(list(self._seat_map.seats(name)))
        del self._seat_map.tenants[name], self._seat_map.cells[name]
        self._retiring.pop(name, None)
        self._layout = None

    def changed(self, assignment: Assignment) -> None:
        """Note a booking that has come, changed or gone. Call while it still has its seat."""
        if self._seat_map.cells:
            self._hosts.add(assignment.node)
            seat = self._seat_map.seat_of.get(assignment.uid)
            if seat and len(seat.users) == 1:
                self._tenants.add(seat.cell.tenant)
            self._may_seat_more |= assignment.gang is None or bool(seat and len(seat.users) == 1)

    @property
    def due(self) -> bool:
        return bool(self._hosts or self._tenants)

    def settle(self) -> bool:
        """Returns whether everyone who waits should try again."""
        return self._settle_cells() | self._cluster.affinity_index.pop_wakeup()

    def _settle_cells(self) -> bool:
        """Seat, repair and adopt. Returns whether any cell may have gained devices."""
        seat_map = self._seat_map
        if not seat_map.cells:
            self._hosts.clear()
            self._tenants.clear()
            return False
        everything = self._layout is not self._cluster.layout
        if everything:
            self._layout = self._cluster.layout
            self._tenants.update(seat_map.cells)
            self._short = self._may_seat_more = True
        self._allocator.begin_round()
        if self._records:
            restorer = Restorer(seat_map, self._promoter)
            self._promote(restorer.restore(self._records))
            self._records.clear()
            for cell in restorer.retiring:
                self._retiring.setdefault(cell.tenant, []).append(cell)
        for node in sorted(
            {s.node or "" for t in seat_map.cells for s in seat_map.seats(t)} if everything else self._hosts
        ):
            for seat in list(seat_map.on(node)):
                self._inspect(seat, everything)
        for gang in sorted(seat_map.guaranteed) if everything else ():
            # A node that went missing can come back with its pods still on it.
            if pods := [assignment for assignment in self._promoter.needing_seats(gang) if not assignment.reserved]:
                self._demote(pods)
                self._promote([gang])
        seats_more = self._short and self._may_seat_more
        gained = seats_more and self._seat_the_rest()
        self._may_seat_more = False
        self._promote_changed()
        for cell in seat_map.all_cells() if seats_more else ():
            cell.committed = bool(cell.seats)
        return gained

    def retiring(self, tenant: str) -> list[Cell]:
        return self._retiring.get(tenant, [])

    def sound(self, seat: Seat) -> bool:
        """Whether the seat, if it were empty, would be chosen as it is."""
        layout, guarantee = self._cluster.layout, seat.cell.guarantee
        (row,) = layout.rows_of[seat.node or ""]
        requirements = seat_requirements(guarantee, seat.size)
        return bool(layout.node_filter.allowed(guarantee.rules)[row]) and bool(
            gpu_slots(self._seat_map.carried(seat).cards, requirements.gpus)
        )

    def _unseat(self, seats: Iterable[Seat]) -> None:
        for seat in seats:
            self._demote(self._seat_map.users(seat))
            self._seat_map.place(seat, None)

    def _demote(self, users: list[Assignment]) -> None:
        for assignment in users:
            self._seat_map.demote(assignment.gang or "")
            self._tenants.add(assignment.policy.tenant or "")

    def _inspect(self, seat: Seat, check_domain: bool) -> None:
        seat_map, node = self._seat_map, self._cluster.nodes.get(seat.node or "")
        if not seat.node:
            return
        users = seat_map.users(seat)
        if node is None or max(seat.gpus) >= len(node.devices.gpus):
            if node:
                self._demote(users)
            for assignment in users:  # With the node gone, its gang keeps its standing and waits for a replacement.
                seat_map.occupy(assignment.uid, None)
            self._lose(seat)
            return
        tenant = seat.cell.tenant
        self._demote([a for a in users if a.policy.tenant != tenant or not set(a.gpus) <= set(seat.gpus)])
        if self.sound(seat) and (not check_domain or self._in_its_domain(seat)):
            if not seat.users and seat_map.crowded(node):
                self._allocator.move_off_crowded_node(seat)
            return
        for assignment in seat_map.users(seat):
            # A pod can take for ever to leave a dead node, and the cell must not wait for it.
            if assignment.leaving:
                seat_map.occupy(assignment.uid, None)
        if not seat.users:
            self._lose(seat)

    def _in_its_domain(self, seat: Seat) -> bool:
        layout, level = self._cluster.layout, seat.cell.guarantee.level
        if level is None:
            return True
        present = [each for each in seat.cell.seats if each.node in layout.rows_of]
        anchor = next((each for each in present if each.users), present[0])
        (row,), (anchor_row,) = layout.rows_of[seat.node or ""], layout.rows_of[anchor.node or ""]
        tier, tree = layout.tree.tier(level), layout.tree
        return (
            tier is not None
            and tree.labelled[tier][row]
            and tree.domain_of[tier][row] == tree.domain_of[tier][anchor_row]
        )

    def _lose(self, seat: Seat) -> None:
        self._seat_map.place(seat, None)
        self._short = self._may_seat_more = True

    def _seat_the_rest(self) -> bool:
        """In order: cells seated before a restart, those that have lost devices, replacements, and new ones."""
        seat_map, allocator = self._seat_map, self._allocator
        short = {cell: gpus for cell in seat_map.all_cells() if (gpus := cell.seated_gpus) < cell.guarantee.gpus}
        hardest_first = sorted(short, key=allocator.difficulty, reverse=True)
        self._seat_each([cell for cell in hardest_first if cell.restored and not cell.seats])
        for cell in hardest_first:
            if cell.seats and cell.seated_gpus < cell.guarantee.gpus and cell not in self.retiring(cell.tenant):
                allocator.repair(cell)
        new = [cell for cell in hardest_first if not cell.seats and cell not in self.retiring(cell.tenant)]
        for tenant in list(self._retiring):
            self._retire(tenant, [cell for cell in new if cell.tenant == tenant])
        new = [cell for cell in new if not cell.seats and cell.tenant not in self._retiring]
        if not allocator.seat(new):
            age = {name: (tenant.created, position) for position, (name, tenant) in enumerate(seat_map.tenants.items())}
            self._seat_each(sorted(new, key=lambda cell: age[cell.tenant]))
        self._short = any(cell.seated_gpus < cell.guarantee.gpus for cell in short)
        gainers = {cell.tenant for cell, gpus in short.items() if cell.seated_gpus > gpus}
        self._tenants |= gainers
        return bool(gainers)

    def _seat_each(self, cells: list[Cell]) -> None:
        hopeless: set[Guarantee] = set()
        for cell in cells:
            if cell.guarantee not in hopeless and not self._allocator.seat([cell]):
                hopeless.add(cell.guarantee)

    def _retire(self, tenant: str, new: list[Cell]) -> None:
        """Exchange a tenant's old cells for its new ones, unless a tenant that was given more would end with less."""
        old = self._retiring[tenant]
        had = sum(cell.seated_gpus for cell in old)
        with self._cluster.transaction() as transaction:
            self._unseat([seat for cell in old for seat in cell.seats])
            self._seat_each(new if had else [])
            if sum(cell.seated_gpus for cell in new) < had <= sum(cell.guarantee.gpus for cell in new):
                return
            transaction.commit()
        self._seat_map.cells[tenant] = [cell for cell in self._seat_map.cells[tenant] if cell not in old]
        del self._retiring[tenant]
        if had:
            self._promote(self._usage.borrowers(tenant))

    def _promote_changed(self) -> None:
        """Borrowers on hosts that have changed, and all those of a tenant that may have an idle seat."""
        seat_map = self._seat_map
        gangs = {
            a.gang
            for node in self._hosts
            for a in self._cluster.on(node)
            if a.gang and a.policy.tenant in seat_map.cells
        }
        for tenant in self._tenants:
            gangs |= self._usage.borrowers(tenant)
        self._hosts.clear()
        self._tenants.clear()
        self._promote(gangs)

    def _promote(self, gangs: Iterable[str]) -> None:
        """By priority, then age."""
        candidates = []
        for gang in set(gangs) - self._seat_map.guaranteed:
            pods = [assignment for assignment in self._cluster.of_gang(gang) if not assignment.leaving]
            one_tenant = len({assignment.policy.tenant for assignment in pods}) == 1
            if one_tenant and not any(a.reserved or a.policy.capacity is Capacity.BORROWED for a in pods):
                candidates.append((-max(a.policy.priority for a in pods), min(a.started for a in pods), gang))
        for *_, gang in sorted(candidates):
            self._promoter.promote(gang)
