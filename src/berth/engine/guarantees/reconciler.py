"""Keeps cells seated, and gangs in them, as tenants, nodes and other schedulers' pods come and go."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from math import inf

from berth.engine.devices.selection import gpu_slots
from berth.engine.guarantees import lending
from berth.engine.guarantees.bookings import Bookings
from berth.engine.guarantees.cells import Cell, Seat, seat_requirements
from berth.engine.guarantees.checkpoint import Restorer
from berth.engine.guarantees.promotion import Promoter
from berth.engine.guarantees.promotion_retries import PromotionRetries
from berth.engine.guarantees.replacement import Replacer
from berth.engine.guarantees.seat_allocator import SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.tally import Tally
from berth.engine.state.assignment import Assignment
from berth.engine.state.node_filter import NodeFilter
from berth.model.gang import Capacity
from berth.model.node_info import NodeInfo
from berth.model.tenant import CellRecord, Guarantee, Tenant


class Reconciler:
    def __init__(
        self, seat_map: SeatMap, allocator: SeatAllocator, promoter: Promoter, borrowed: Tally[str | None]
    ) -> None:
        self._seat_map, self._allocator, self._promoter, self._borrowed = seat_map, allocator, promoter, borrowed
        self._cluster = seat_map.cluster
        self._replacer = Replacer(seat_map, allocator, self._promote)
        self._retries = PromotionRetries(seat_map)
        self.bookings = Bookings(seat_map, allocator)
        self._reshapes: int | None = None
        """The cluster's count as last checked. None after a change to the tenants, so that all is checked again."""
        self._edited: dict[str, NodeInfo] = {}
        """The nodes that have been edited since, as they were then."""
        self._came_or_went: set[str] = set()
        self._crowded: set[str] = set()
        """Nodes on which other schedulers' pods were crowding an idle seat, when they were last checked."""
        self._records: list[tuple[str, CellRecord]] = []
        self._changed_nodes: set[str] = set()
        self._changed_tenants: set[str] = set()
        self._changed_gangs: set[str] = set()
        """Kept apart from the nodes, since a gang that has lost its last pod on one is no longer found there."""
        self._any_short = False
        """Whether some cell lacks devices."""
        self._may_seat_more = False
        """Whether devices may have been freed, or a seat become movable, since the last try to seat such cells."""

    def put_tenant(self, tenant: Tenant, records: Sequence[CellRecord]) -> None:
        """Add or edit a tenant. Unchanged cells keep their seats. Only a new tenant's `records` are read."""
        seat_map = self._seat_map
        if tenant.name not in seat_map.tenants:
            self._records += [(tenant.name, record) for record in records]
        tenant, begun = self.bookings.put(tenant)
        old: dict[Guarantee, list[Cell]] = {}
        for cell in sorted(
            (*seat_map.cells.get(tenant.name, ()), *begun), key=lambda cell: (cell.occupied, cell.seated_gpus)
        ):
            old.setdefault(cell.guarantee, []).append(cell)
        cells = [old[each].pop() if old.get(each) else Cell(tenant.name, each) for each in tenant.cells]
        dropped = [cell for some in old.values() for cell in some if cell.seats]
        retiring = [cell for cell in dropped if self._cluster.now < cell.guarantee.end]
        # One that has ended waits for no replacement, since its devices may be booked from this moment.
        self._unseat([seat for cell in dropped if cell not in retiring for seat in cell.seats])
        for cell in cells:
            cell.retiring = False
        for cell in retiring:
            cell.retiring = True
        self.bookings.ends_too(tenant.name, retiring)
        seat_map.tenants[tenant.name], seat_map.cells[tenant.name] = tenant, cells + retiring
        seat_map.versions[tenant.name] += 1
        self._reshapes = None

    def drop_tenant(self, name: str) -> None:
        self._unseat(list(self._seat_map.seats(name)))
        self.bookings.drop(name)
        del self._seat_map.tenants[name], self._seat_map.cells[name]
        self._reshapes = None

    def edited(self, before: NodeInfo) -> None:
        """Note a node that has changed."""
        self._edited.setdefault(before.name, before)

    def came_or_went(self, node: str) -> None:
        self._came_or_went.add(node)

    def changed(self, assignment: Assignment) -> None:
        """Note an assignment that has come, changed or gone. Call while it still has its seat."""
        if self._seat_map.cells:
            self._changed_nodes.add(assignment.node)
            if assignment.gang and assignment.policy.tenant in self._seat_map.cells:
                self._changed_gangs.add(assignment.gang)
            seat = self._seat_map.seat_of.get(assignment.uid)
            frees_seat = seat and (len(seat.users) == 1 or seat.overflow)
            if seat and frees_seat:
                self._changed_nodes.add(seat.node or "")
                self._changed_tenants.add(seat.cell.tenant)
            self._may_seat_more |= assignment.gang is None or bool(frees_seat)

    def retry_promotions(self, tenant: str) -> None:
        if tenant in self._seat_map.cells:
            self._changed_tenants.add(tenant)

    @property
    def due(self) -> bool:
        return bool(self._changed_nodes or self._changed_tenants)

    def next_wake(self) -> float:
        return min([self._allocator.retry_at, *self._retries.put_off.values()]) if self._seat_map.cells else inf

    def settle(self) -> bool:
        """Act on the changes noted so far. Returns whether every waiting gang should try again."""
        return self._settle_cells() | self._cluster.affinity_index.pop_wakeup()

    def _settle_cells(self) -> bool:
        """Seat, repair and adopt. Returns whether any cell may have gained devices."""
        seat_map = self._seat_map
        edited, self._edited = self._edited, {}
        came_or_went, self._came_or_went = self._came_or_went, set()
        if not seat_map.cells:
            self._changed_nodes.clear()
            self._changed_tenants.clear()
            self._crowded.clear()
            return False
        # A node that comes or goes counts as one reshape, and leaves the seats on all the others as sound as they were.
        everywhere = self._reshapes != self._cluster.reshapes - len(came_or_went)
        reshaped, self._reshapes = everywhere or bool(edited or came_or_went), self._cluster.reshapes
        restarted = bool(self._records)
        self._changed_tenants.update(seat_map.cells if everywhere else self._may_promote_more(edited, came_or_went))
        self._changed_nodes.update(edited, came_or_went)
        if self._crowded and (came_or_went or (edited and self._admits_more(edited.values()))):
            self._changed_nodes |= self._crowded
        self._crowded -= self._changed_nodes
        self._any_short |= everywhere
        self._may_seat_more |= reshaped or self._cluster.now >= self._allocator.retry_at
        self._allocator.begin_round(reshaped)
        if restarted:
            self._promote(Restorer(seat_map, self._promoter).restore(self._records))
            self._records.clear()
        self._check_seats(everywhere, came_or_went)
        for gang in sorted(seat_map.overflowing_gangs()) if self._changed_tenants else ():
            if self._tenant_of(gang) in self._changed_tenants:
                self._promoter.end_overflow(gang)
        seats_more = self._any_short and self._may_seat_more
        # Only a change to the nodes or the tenants may demote work. Pods that come and go, or a restart, may not.
        gained = seats_more and self._seat_the_rest(may_demote=reshaped and not restarted)
        self._may_seat_more = False
        changed = self.due
        self._promote_changed()
        for seat in lending.seats_past_limits(seat_map) if changed else ():
            self._allocator.move_off_borrowers(seat)
        for cell in seat_map.all_cells() if seats_more else ():
            cell.committed = bool(cell.seats)
        return gained

    def _may_promote_more(self, edited: Mapping[str, NodeInfo], came_or_went: Collection[str]) -> set[str]:
        """The tenants for which these changes to nodes may have freed a seat, or made room to move one."""
        seat_map, tenants = self._seat_map, set(self._promoter.short_of_room)
        if came_or_went:
            tenants.update(seat.cell.tenant for node in came_or_went for seat in seat_map.on(node))
            tenants.update(self._tenant_of(gang) or "" for gang in seat_map.overflowing_gangs())
        elif not (edited and tenants and self._admits_more(edited.values())):
            return set()
        return tenants & seat_map.cells.keys()

    def _tenant_of(self, gang: str) -> str | None:
        return next(iter(self._cluster.of_gang(gang))).policy.tenant

    def _admits_more(self, before: Collection[NodeInfo]) -> bool:
        """Whether an edit has opened one of these nodes to some cell's seats."""
        then, now = NodeFilter(list(before)), NodeFilter([self._cluster.nodes[node.name] for node in before])
        # Like cells are adjacent and share one guarantee, so this is far cheaper than to hash each cell's rules.
        alike = groupby(cell.guarantee for cell in (*self._seat_map.all_cells(), *self._seat_map.booked_cells()))
        return any((now.allowed(each) & ~then.allowed(each)).any() for each in {one.rules for one, _ in alike})

    def _check_seats(self, everywhere: bool, came_or_went: Collection[str]) -> None:
        seat_map = self._seat_map
        affected = {assignment.gang for node in came_or_went for assignment in self._cluster.on(node)}
        affected |= {user.gang for node in came_or_went for seat in seat_map.on(node) for user in seat_map.users(seat)}
        for node in sorted(seat_map.nodes_with_seats() if everywhere else self._changed_nodes):
            for seat in list(seat_map.on(node)):
                self._check_seat(seat, check_domain=everywhere)
        for gang in sorted(seat_map.guaranteed if everywhere else seat_map.guaranteed.intersection(affected)):
            # A node can come back with its pods still on it, or go with the seat of a pod that overflows.
            if pods := [assignment for assignment in self._promoter.needing_seats(gang) if not assignment.reserved]:
                self._demote(pods)
                self._promote([gang])

    def sound(self, seat: Seat) -> bool:
        """Whether the seat's node still meets the guarantee's rules, and its devices are all usable."""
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
            self._changed_tenants.add(assignment.policy.tenant or "")
            self._may_seat_more = True

    def _check_seat(self, seat: Seat, check_domain: bool) -> None:
        seat_map, node = self._seat_map, self._cluster.nodes.get(seat.node or "")
        if not seat.node:
            return
        users = seat_map.users(seat)
        if node is None or max(seat.gpus) >= len(node.devices.gpus):
            if node:
                self._demote(users)
            for assignment in users:  # With the node gone, its gang keeps its standing and waits for a replacement.
                seat_map.occupy(assignment.uid, None)
            self._unplace(seat)
            return
        tenant = seat.cell.tenant
        self._demote([a for a in users if a.policy.tenant != tenant or not set(a.gpus) <= set(seat.gpus)])
        if self.sound(seat) and (not check_domain or self._in_its_domain(seat)):
            if not seat.users and seat_map.crowded(node):
                self._crowded.add(node.name)
                self._allocator.move_off_crowded_node(seat)
            return
        # A pod can take for ever to leave a dead node, so a seat with only such pods moves without them.
        users = seat_map.users(seat)
        if all(assignment.leaving for assignment in users):
            for assignment in users:
                seat_map.occupy(assignment.uid, None)
            self._unplace(seat)

    def _in_its_domain(self, seat: Seat) -> bool:
        layout, level = self._cluster.layout, seat.cell.guarantee.level
        if level is None:
            return True
        present = [each for each in seat.cell.seats if each.node in layout.rows_of]
        fixed = next((each for each in present if each.users), present[0])
        (row,), (fixed_row,) = layout.rows_of[seat.node or ""], layout.rows_of[fixed.node or ""]
        tier, tree = layout.tree.tier(level), layout.tree
        return (
            tier is not None
            and tree.labelled[tier][row]
            and tree.domain_of[tier][row] == tree.domain_of[tier][fixed_row]
        )

    def _unplace(self, seat: Seat) -> None:
        self._seat_map.place(seat, None)
        self._any_short = self._may_seat_more = True

    def _seat_the_rest(self, may_demote: bool) -> bool:
        """In order: cells seated before a restart, those that have lost devices, replacements, and new ones.

        Bookings that had devices come before the new cells, and the other bookings last.
        """
        seat_map, allocator = self._seat_map, self._allocator
        had = {cell: gpus for cell in seat_map.all_cells() if (gpus := cell.seated_gpus) < cell.guarantee.gpus}
        short = sorted((cell for cell in had if not cell.retiring), key=allocator.difficulty, reverse=True)
        self.bookings.earmarks.renew()
        while True:
            allocator.seat_in_order([cell for cell in short if cell.restored and not cell.seats])
            for cell in short:
                if cell.seats and cell.seated_gpus < cell.guarantee.gpus:
                    allocator.repair(cell)
            # A replacement can free devices that an earlier step needs.
            if not (replaced := self._replacer.replace(may_demote)):
                break
            self._changed_tenants.update(replaced)
        self.bookings.seat(new_too=False)
        waiting = set(self._replacer.pending())
        age = {name: (tenant.created, position) for position, (name, tenant) in enumerate(seat_map.tenants.items())}
        new = (cell for cell in short if not cell.seats and cell.tenant not in waiting)
        allocator.seat_in_order(sorted(new, key=lambda cell: age[cell.tenant]))
        self._replacer.seat_additions()
        in_vain: set[Guarantee] = set()
        for cell in short if seat_map.booked else ():
            tries = cell.seated_gpus < cell.guarantee.gpus and cell.guarantee not in in_vain
            if tries and not self.bookings.give_way_to(cell):
                in_vain.add(cell.guarantee)
        self.bookings.seat(new_too=True)
        self._any_short = any(cell.seated_gpus < cell.guarantee.gpus for cell in (*short, *seat_map.booked_cells()))
        gainers = {cell.tenant for cell in short if cell.seated_gpus > had[cell]}
        self._changed_tenants |= gainers
        return bool(gainers)

    def _promote_changed(self) -> None:
        """Try to promote the borrowers on changed nodes, and those of tenants that may have an idle seat."""
        seat_map = self._seat_map
        changes = Counter(
            gang
            for node in self._changed_nodes
            for gang in {a.gang for a in self._cluster.on(node) if a.gang and a.policy.tenant in seat_map.cells}
        )
        gangs = self._retries.worth_trying(dict.fromkeys(self._changed_gangs, 1) | changes)
        self._changed_gangs.clear()
        for tenant in self._changed_tenants:
            gangs |= self._borrowed.gangs(tenant)
        self._promoter.short_of_room -= self._changed_tenants
        self._changed_nodes.clear()
        self._changed_tenants.clear()
        self._promote(gangs, heed_holds=True)
        for gang in gangs & self._cluster.optional_members.keys():
            if gang in seat_map.guaranteed:
                self._promote(self._cluster.optional_members[gang], heed_holds=True)
                continue
            for member in filter(seat_map.main_gang_borrows, self._cluster.optional_members[gang]):
                self._demote([pod for pod in self._cluster.of_gang(member) if pod.uid in seat_map.seat_of])

    def _promote(self, gangs: Iterable[str], heed_holds: bool = False) -> None:
        """Make guaranteed those of these gangs that fit free cells, by priority and then age.

        Gangs that were guaranteed until now need not heed the holds on their tenant's seats.
        """
        candidates = []
        for gang in set(gangs) - self._seat_map.guaranteed:
            pods = [assignment for assignment in self._cluster.of_gang(gang) if not assignment.leaving]
            one_tenant = len({assignment.policy.tenant for assignment in pods}) == 1
            if one_tenant and not any(a.reserved or a.policy.capacity is Capacity.BORROWED for a in pods):
                candidates.append((-max(a.policy.priority for a in pods), min(a.started for a in pods), gang))
        for *_, gang in sorted(candidates):
            if self._seat_map.main_gang_borrows(gang):
                continue
            self._promoter.promote(gang, self._seat_map.held_seats(self._tenant_of(gang)) if heed_holds else set())
