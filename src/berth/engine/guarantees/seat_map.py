"""Which devices each cell has, and who is in them.

The seating is the proof that every promise can be kept. Borrowers do not figure in it: they can be evicted.
This module keeps it consistent and measures the room in and around it; `seat_allocator` decides what goes where.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from berth.engine.arrays import Mask
from berth.engine.devices.free_resources import FreeClaimable, FreeDevices, FreeResources, Gpus
from berth.engine.guarantees.cells import (
    CPU_EACH,
    MEMORY_EACH,
    UNCONTENDED,
    Cell,
    PerGpuResources,
    Seat,
    seats_at,
    whole_node,
)
from berth.engine.state.assignment import Assignment, charged
from berth.engine.state.cluster_state import ClusterState
from berth.engine.state.view import View
from berth.model.gang import PodRequirements
from berth.model.node_info import ATTACHABLE, NodeDevices, NodeInfo
from berth.model.tenant import Tenant


class Placed(NamedTuple):
    seat: Seat
    node: str | None
    gpus: Gpus


class Divided(NamedTuple):
    cell: Cell
    seats: list[Seat]


SeatMove: TypeAlias = Placed | Divided


class SeatMap:
    def __init__(self, cluster: ClusterState) -> None:
        self.cluster = cluster
        self.tenants: dict[str, Tenant] = {}
        self.cells: dict[str, list[Cell]] = {}
        self.booked: dict[str, list[Cell]] = {}
        """By tenant, the cells of its guarantees that start later. They have seats, but no tenant until then."""
        self.seat_of: dict[str, Seat] = {}
        self.guaranteed: set[str] = set()
        """Gangs. Their members on nodes without GPUs need no seat."""
        self.versions: Counter[str] = Counter()
        """For each tenant, counts the changes to its cells and the moves of its seats."""
        self.pinned: set[Cell] = set()
        self.held: dict[str, set[tuple[Cell, int]]] = {}
        """By tenant, the seats that are kept for a gang of its own. An idle cell gets new seats as it moves, so each
        is named by its position."""
        self._overflowing: set[str] = set()
        self._on: dict[str, list[Seat]] = {}
        self._moves: list[SeatMove] | None = None

    def all_cells(self) -> Iterator[Cell]:
        return (cell for cells in self.cells.values() for cell in cells)

    def booked_cells(self) -> Iterator[Cell]:
        return (cell for cells in self.booked.values() for cell in cells)

    def short_bookings(self) -> list[Cell]:
        return [cell for cell in self.booked_cells() if cell.seated_gpus < cell.guarantee.gpus]

    def nodes_with_seats(self) -> set[str]:
        return set(self._on)

    def seats(self, tenant: str | None) -> Iterator[Seat]:
        """Those that have a node."""
        return (seat for cell in self.cells.get(tenant or "", ()) for seat in cell.seats if seat.node)

    def on(self, node: str) -> list[Seat]:
        return self._on.get(node, [])

    def users(self, seat: Seat) -> list[Assignment]:
        """As the seat is charged for them: one that overflows shows here on the seat's own node and devices."""
        users = [a for a in self.cluster.on(seat.node or "") if a.uid in seat.users and a.uid not in seat.overflow]
        for uid, gpus in sorted(seat.overflow.items()):
            assignment = self.cluster.assignments[uid]
            requirements = assignment.requirements if gpus else PodRequirements(())
            users.append(assignment._replace(node=seat.node or "", gpus=gpus, requirements=requirements, recorded=None))
        return users

    def unused(self, seat: Seat) -> Gpus:
        """The seat's devices that none of its users has any of. Borrowers may."""
        used = {gpu for assignment in self.users(seat) for gpu in assignment.gpus}
        return tuple(gpu for gpu in seat.gpus if gpu not in used)

    def overflows(self, uid: str) -> bool:
        return uid in self._overflowing

    def overflowing_gangs(self) -> set[str]:
        return {self.cluster.assignments[uid].gang or "" for uid in self._overflowing}

    def held_seats(self, tenant: str | None) -> set[Seat]:
        return seats_at(self.held.get(tenant or "", ()))

    def outside_seats(self, node: str) -> list[Assignment]:
        """The pods whose devices no seat can have: other schedulers', and guaranteed pods that overflow."""
        pods = self.cluster.on(node) if self._overflowing else self.cluster.outsiders_on(node)
        return [assignment for assignment in pods if assignment.gang is None or assignment.uid in self._overflowing]

    def borrows(self, assignment: Assignment) -> bool:
        if assignment.gang in self.guaranteed:
            # It may be about to borrow, for a member that its cells have no room for.
            return assignment.reserved and bool(assignment.gpus) and assignment.uid not in self.seat_of
        return assignment.gang is not None

    def main_gang_borrows(self, gang: str) -> bool:
        """If so, nothing can be guaranteed to this optional member, since it is evicted along with that gang."""
        main = self.cluster.main_gang.get(gang)
        return main not in self.guaranteed and any(pod.gpus for pod in self.cluster.of_gang(main))

    # Changes. A transaction undoes each of them.

    @contextmanager
    def dry_run(self) -> Iterator[list[SeatMove]]:
        """A transaction that is always undone. The list has the moves made so far, for a plan to copy."""
        outer, self._moves = self._moves, []
        try:
            with self.cluster.transaction():
                yield self._moves
        finally:
            self._moves = outer

    def apply(self, moves: Iterable[SeatMove]) -> None:
        for move in moves:
            if isinstance(move, Placed):
                self.place(*move)
            else:
                self.divide(*move)

    def place(self, seat: Seat, node: str | None, gpus: Gpus = ()) -> None:
        before = seat.node, seat.gpus
        self.cluster.undo.record(lambda: self._place(seat, *before))
        self._place(seat, node, gpus)
        self._log(Placed(seat, node, gpus))

    def divide(self, cell: Cell, seats: list[Seat]) -> None:
        """Give a cell new seats. None of its old ones may have a node."""
        before, cell.seats = cell.seats, seats
        self.cluster.undo.record(lambda: setattr(cell, "seats", before))
        self._log(Divided(cell, seats))

    def occupy(self, uid: str, seat: Seat | None, overflow: Gpus | None = None) -> None:
        """With `overflow` the pod runs elsewhere, and counts as using those of the seat's devices."""
        was = self.seat_of.get(uid)
        before = was, was.overflow.get(uid) if was else None
        if (seat, overflow) != before:
            self.cluster.undo.record(lambda: self._occupy(uid, *before))
            self._occupy(uid, seat, overflow)

    def hand_over(self, assignment: Assignment, successor: Assignment) -> None:
        """Replace an assignment by another of the same gang on the same devices, in the same seat."""
        seat = self.seat_of.get(assignment.uid)
        overflow = seat.overflow.get(assignment.uid) if seat else None
        self.occupy(assignment.uid, None)
        self.cluster.release(assignment.uid)
        self.cluster.put(successor)
        self.occupy(successor.uid, seat, overflow)

    def set_guaranteed(self, gang: str, guaranteed: bool) -> None:
        if guaranteed != (gang in self.guaranteed):
            self.cluster.undo.record(lambda: self._set_guaranteed(gang, not guaranteed))
            self._set_guaranteed(gang, guaranteed)

    def demote(self, gang: str) -> None:
        """Make a gang a borrower where it stands."""
        for assignment in self.cluster.of_gang(gang):
            self.occupy(assignment.uid, None)
        self.set_guaranteed(gang, False)

    # Room.

    def carried(self, seat: Seat) -> FreeResources:
        """What the seat offers when it is empty: its sound devices, and their part of the node."""
        node = self.cluster.nodes[seat.node or ""]
        shared = self._shared(node)
        empty = FreeResources(shared, self._sound(node, seat.gpus), claimable=FreeClaimable.unused(node))
        if len(seat.gpus) == len(node.devices.gpus):
            return empty
        weights = node.devices.weights
        own, total = sum(weights[gpu] for gpu in seat.gpus if gpu < len(weights)), sum(weights)
        part = {name: amount * own // total for name, amount in shared.items()}
        # Devices that are too few to go round, such as a single network card, go to whoever is first.
        part |= {name: amount for name, amount in shared.items() if "/" in name and amount < len(node.devices.gpus)}
        part |= {name: amount for name, amount in shared.items() if name.startswith(ATTACHABLE)}
        return empty._replace(free=part)

    def room(self, seat: Seat, without: Collection[str] = ()) -> FreeResources:
        """What is free in the seat once borrowers, and the pods in `without`, are gone."""
        node = self.cluster.nodes[seat.node or ""]
        staying = [a for a in self.cluster.on(node.name) if a.uid not in without and not self.borrows(a)]
        users = self.users(seat) if seat.overflow else staying
        own = charged(self.carried(seat), (a for a in users if a.uid in seat.users and a.uid not in without))
        others = [assignment for assignment in staying if assignment.uid not in seat.users]
        if not others:
            return own
        everything = FreeResources(node.allocatable, own.cards, claimable=FreeClaimable.unused(node))
        real = charged(everything, (a for a in staying if a.uid in seat.users or not a.reserved))
        free = {name: min(amount, real.free.get(name, 0)) for name, amount in own.free.items()}
        return real._replace(free=free, cards=own.cards._replace(used_devices_unknown=real.cards.used_devices_unknown))

    @property
    def unreserved_view(self) -> View:
        return self.cluster.view_of("unreserved", self.unreserved)

    @property
    def unreserved_or_idle_view(self) -> View:
        return self.cluster.view_of("unreserved or idle", self.unreserved_or_idle)

    @property
    def free_outside_busy_seats_view(self) -> View:
        return self.cluster.view_of("free outside busy seats", self.free_outside_busy_seats)

    def unreserved(self, node: NodeInfo) -> FreeResources:
        """Where a seat can go without disturbing another."""
        return self._room_for_seats(node, self.on(node.name))

    def unreserved_or_idle(self, node: NodeInfo) -> FreeResources:
        """Where a seat can go if idle seats make way."""
        return self._room_for_seats(node, [seat for seat in self.on(node.name) if seat.users])

    def free_outside_busy_seats(self, node: NodeInfo) -> FreeResources:
        """What is free and outside every seat that cannot move. A borrower is safest there."""
        return self.outside_busy_seats(node, self.cluster.free_room(node))

    def outside_busy_seats(self, node: NodeInfo, room: FreeResources) -> FreeResources:
        return self.outside(room, [seat for seat in self.on(node.name) if seat.users])

    def outside(self, room: FreeResources, seats: Sequence[Seat]) -> FreeResources:
        """The part of a node's room that these seats have no claim on."""
        if not seats:
            return room
        free = dict(room.free)
        for seat in seats:
            for name, amount in self.room(seat).free.items():
                if "/" not in name:
                    free[name] = free.get(name, 0) - max(0, amount)
        return room._replace(free=free).without(gpu for seat in seats for gpu in seat.gpus)

    def lent(self, seat: Seat) -> bool:
        """Whether borrowers are on any of its devices."""
        assignments = self.cluster.on(seat.node or "")
        return any(
            self.borrows(assignment) and not set(seat.gpus).isdisjoint(assignment.gpus) for assignment in assignments
        )

    def standard(self, seat: Seat) -> PerGpuResources:
        free = self.unreserved(self.cluster.nodes[seat.node or ""]).free
        return PerGpuResources(free[CPU_EACH], free[MEMORY_EACH], free[UNCONTENDED] >= 0)

    def meeting(self, view: View, standard: PerGpuResources) -> Mask:
        """The nodes of a view for seats that are as good. Nodes of one kind differ a little, hence the margin."""
        return (view.free(CPU_EACH) >= 0.97 * standard.cpu) & (view.free(MEMORY_EACH) >= 0.97 * standard.memory)

    def crowded(self, node: NodeInfo) -> bool:
        """Whether pods outside its seats have eaten into the CPU or memory that they carry."""
        return bool(self.outside_seats(node.name)) and self.unreserved(node).free[UNCONTENDED] < 0

    def validate(self) -> None:
        seats = [seat for cell in (*self.all_cells(), *self.booked_cells()) for seat in cell.seats]
        assert {(node, seat) for node, some in self._on.items() for seat in some} == {
            (s.node, s) for s in seats if s.node
        }
        devices = [(seat.node, gpu) for seat in seats for gpu in seat.gpus]
        assert len(devices) == len(set(devices)), "two cells share a device"
        assert {uid: seat for seat in seats for uid in seat.users} == self.seat_of
        assert all(cell.busy_seats == sum(bool(seat.users) for seat in cell.seats) for cell in self.all_cells())
        assert self.pinned == {cell for cell in self.all_cells() if cell.pinned}
        assert self._overflowing == {uid for seat in seats for uid in seat.overflow}
        for uid, seat in self.seat_of.items():
            assignment = self.cluster.assignments[uid]
            assert assignment.policy.tenant == seat.cell.tenant
            assert assignment.node == seat.node or uid in seat.overflow
            assert set(seat.overflow.get(uid, assignment.gpus)) <= set(seat.gpus)
            assert assignment.gang in self.guaranteed
        for gang in self.guaranteed:
            assert self.cluster.of_gang(gang)
            for assignment in self.cluster.of_gang(gang):
                needs_seat = (
                    assignment.gpus
                    and assignment.node in self.cluster.nodes
                    and not (assignment.leaving or assignment.reserved)
                )
                assert assignment.uid in self.seat_of or not needs_seat

    def _shared(self, node: NodeInfo) -> Mapping[str, int]:
        system = [assignment for assignment in self.cluster.outsiders_on(node.name) if assignment.system]
        return (
            charged(FreeResources(node.allocatable, FreeDevices.unused(node.devices)), system).free
            if system
            else node.allocatable
        )

    def _sound(self, node: NodeInfo, gpus: Collection[int]) -> FreeDevices:
        """Those of the cards that are healthy, and not in the hands of a pod that cannot be evicted."""
        foreign = {gpu for assignment in self.outside_seats(node.name) for gpu in assignment.gpus}
        return _only(node.devices, frozenset(gpus) - foreign)

    def _room_for_seats(self, node: NodeInfo, seats: list[Seat]) -> FreeResources:
        shared = self._shared(node)
        size = uncontended = len(node.devices.gpus)
        taken = {gpu for seat in seats for gpu in seat.gpus}
        seated = len(taken)
        if foreign := self.outside_seats(node.name):
            taken.update(gpu for assignment in foreign for gpu in assignment.gpus)
            for name in ("cpu", "memory"):
                if (amount := shared.get(name, 0)) > 0:
                    used = sum(assignment.requirements.amount(name) for assignment in foreign if not assignment.system)
                    uncontended = min(uncontended, size * max(0, amount - used) // amount)
        return _offer(
            node.devices, frozenset(taken), uncontended - seated, shared.get("cpu", 0), shared.get("memory", 0)
        )

    def _log(self, move: SeatMove) -> None:
        if self._moves is not None:
            self._moves.append(move)
            self.cluster.undo.record(self._moves.pop)

    def _place(self, seat: Seat, node: str | None, gpus: Gpus) -> None:
        if seat.node:
            self._on[seat.node].remove(seat)
            if not self._on[seat.node]:
                del self._on[seat.node]
            self.cluster.changes.touch(seat.node)
        seat.node, seat.gpus = node, gpus
        if node:
            self._on.setdefault(node, []).append(seat)
            self.cluster.changes.touch(node)
        self.versions[seat.cell.tenant] += 1

    def _occupy(self, uid: str, seat: Seat | None, overflow: Gpus | None) -> None:
        if (uid in self._overflowing or overflow is not None) and uid in self.cluster.assignments:
            self.cluster.changes.touch(self.cluster.assignments[uid].node)
        if before := self.seat_of.pop(uid, None):
            before.users.remove(uid)
            before.overflow.pop(uid, None)
            self._overflowing.discard(uid)
            before.cell.busy_seats -= not before.users
            self._users_changed(before)
        if seat:
            self.seat_of[uid] = seat
            seat.cell.busy_seats += not seat.users
            seat.users.add(uid)
            if overflow is not None:
                seat.overflow[uid] = overflow
                self._overflowing.add(uid)
            self._users_changed(seat)

    def _users_changed(self, seat: Seat) -> None:
        self.cluster.changes.touch(seat.node or "")
        if seat.cell.pinned != (seat.cell in self.pinned):
            self.pinned ^= {seat.cell}
            for other in seat.cell.seats:
                self.cluster.changes.touch(other.node or "")

    def _set_guaranteed(self, gang: str, guaranteed: bool) -> None:
        (self.guaranteed.add if guaranteed else self.guaranteed.remove)(gang)
        for assignment in self.cluster.of_gang(gang):
            self.cluster.changes.touch(assignment.node)


@lru_cache(maxsize=4096)
def _only(devices: NodeDevices, gpus: frozenset[int]) -> FreeDevices:
    cards = FreeDevices.unused(devices)
    return cards._replace(free=tuple(free if gpu in gpus else 0 for gpu, free in enumerate(cards.free)))


@lru_cache(maxsize=4096)
def _offer(devices: NodeDevices, taken: frozenset[int], uncontended: int, cpu: int, memory: int) -> FreeResources:
    """A node's room for seats. Thousands of nodes make only a few different offers, and a view skips one it has."""
    size = len(devices.gpus)
    cards = _only(devices, frozenset(range(size)) - taken)
    each = {CPU_EACH: cpu // (size or 1), MEMORY_EACH: memory // (size or 1)}
    # On a node with several classes, a seat that has all of one class counts as having a whole node.
    whole = Counter(whole_node(len(pool)) for pool in devices.pools.values() if all(cards.free[gpu] for gpu in pool))
    return FreeResources({**whole, whole_node(size): int(all(cards.free)), UNCONTENDED: uncontended, **each}, cards)
