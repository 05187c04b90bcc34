"""Which devices each cell has, and who is in them.

The seating is the proof that every promise can be kept. Borrowers do not figure in it: they can be evicted.
This module keeps it consistent and measures the room in and around it; `seat_allocator` decides what goes where.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from berth.engine.arrays import Mask
from berth.engine.devices.free_resources import FreeDevices, FreeResources, Gpus
from berth.engine.guarantees.cells import CPU_EACH, MEMORY_EACH, UNCONTENDED, Cell, PerGpuResources, Seat, whole_node
from berth.engine.state.assignment import Assignment, charged
from berth.engine.state.cluster_state import ClusterState
from berth.engine.state.view import View
from berth.model.node_info import NodeDevices, NodeInfo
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
        self.seat_of: dict[str, Seat] = {}
        self.guaranteed: set[str] = set()
        """Gangs. Their members on nodes without GPUs need no seat."""
        self.moved: set[str] = set()
        """Gains each tenant that has a seat moved, for `TenantViews` to drain."""
        self._on: dict[str, list[Seat]] = {}
        self._moves: list[SeatMove] | None = None

    def all_cells(self) -> Iterator[Cell]:
        return (cell for cells in self.cells.values() for cell in cells)

    def seats(self, tenant: str | None) -> Iterator[Seat]:
        """Those that have a node."""
        return (seat for cell in self.cells.get(tenant or "", ()) for seat in cell.seats if seat.node)

    def on(self, node: str) -> list[Seat]:
        return self._on.get(node, [])

    def users(self, seat: Seat) -> list[Assignment]:
        return [assignment for assignment in self.cluster.on(seat.node or "") if assignment.uid in seat.users]

    def borrows(self, assignment: Assignment) -> bool:
        if (
            assignment.gang in self.guaranteed
        ):  # It may be about to borrow, for a member that its cells have no room for.
            return assignment.reserved and bool(assignment.gpus) and assignment.uid not in self.seat_of
        return assignment.gang is not None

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

    def occupy(self, uid: str, seat: Seat | None) -> None:
        before = self.seat_of.get(uid)
        if seat is not before:
            self.cluster.undo.record(lambda: self._occupy(uid, before))
            self._occupy(uid, seat)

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
        if len(seat.gpus) == len(node.devices.gpus):
            return FreeResources(shared, self._sound(node, seat.gpus))
        part = {name: amount * len(seat.gpus) // len(node.devices.gpus) for name, amount in shared.items()}
        # Devices that are too few to go round, such as a single network card, go to whoever is first.
        part |= {name: amount for name, amount in shared.items() if "/" in name and amount < len(node.devices.gpus)}
        return FreeResources(part, self._sound(node, seat.gpus))

    def room(self, seat: Seat, without: Collection[str] = ()) -> FreeResources:
        """What is free in the seat once borrowers, and the pods in `without`, are gone."""
        node = self.cluster.nodes[seat.node or ""]
        staying = [a for a in self.cluster.on(node.name) if a.uid not in without and not self.borrows(a)]
        own = charged(self.carried(seat), (assignment for assignment in staying if assignment.uid in seat.users))
        others = [assignment for assignment in staying if assignment.uid not in seat.users]
        if not others:
            return own
        real = charged(
            FreeResources(node.allocatable, own.cards), (a for a in staying if a.uid in seat.users or not a.reserved)
        )
        free = {name: min(amount, real.free.get(name, 0)) for name, amount in own.free.items()}
        return FreeResources(free, own.cards._replace(used_devices_unknown=real.cards.used_devices_unknown), real.ports)

    @property
    def unreserved_view(self) -> View:
        return self.cluster.view_of("open", self.unreserved)

    @property
    def unreserved_or_idle_view(self) -> View:
        return self.cluster.view_of("movable", self.unreserved_or_idle)

    @property
    def free_outside_busy_seats_view(self) -> View:
        return self.cluster.view_of("spare", self.free_outside_busy_seats)

    def unreserved(self, node: NodeInfo) -> FreeResources:
        """Where a seat can go without disturbing another."""
        return self._room_for_seats(node, self.on(node.name))

    def unreserved_or_idle(self, node: NodeInfo) -> FreeResources:
        """Where a seat can go if idle seats make way."""
        return self._room_for_seats(node, [seat for seat in self.on(node.name) if seat.users])

    def free_outside_busy_seats(self, node: NodeInfo) -> FreeResources:
        """What is free and outside every seat that cannot move. A borrower is safest there."""
        room = self.cluster.free_room(node)
        if not (fixed := [seat for seat in self.on(node.name) if seat.users]):
            return room
        free, cards = dict(room.free), list(room.cards.free)
        for seat in fixed:
            for name, amount in self.room(seat).free.items():
                if "/" not in name:
                    free[name] = free.get(name, 0) - max(0, amount)
            for gpu in seat.gpus:
                cards[gpu] = 0
        return FreeResources(free, room.cards._replace(free=tuple(cards)), room.ports)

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
        """Whether other schedulers' pods have eaten into the CPU or memory that its seats carry."""
        foreign = any(assignment.gang is None for assignment in self.cluster.outsiders_on(node.name))
        return foreign and self.unreserved(node).free[UNCONTENDED] < 0

    def validate(self) -> None:
        seats = [seat for cell in self.all_cells() for seat in cell.seats]
        assert {(node, seat) for node, some in self._on.items() for seat in some} == {
            (s.node, s) for s in seats if s.node
        }
        devices = [(seat.node, gpu) for seat in seats for gpu in seat.gpus]
        assert len(devices) == len(set(devices)), "two cells share a device"
        assert {uid: seat for seat in seats for uid in seat.users} == self.seat_of
        assert all(cell.busy_seats == sum(bool(seat.users) for seat in cell.seats) for cell in self.all_cells())
        for uid, seat in self.seat_of.items():
            assignment = self.cluster.assignments[uid]
            assert (assignment.node, assignment.policy.tenant) == (seat.node, seat.cell.tenant)
            assert set(assignment.gpus) <= set(seat.gpus)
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
        """Those of the cards that are healthy and not in other schedulers' hands."""
        foreign = {gpu for a in self.cluster.outsiders_on(node.name) if a.gang is None for gpu in a.gpus}
        return _only(node.devices, frozenset(gpus) - foreign)

    def _room_for_seats(self, node: NodeInfo, seats: list[Seat]) -> FreeResources:
        outsiders, shared = self.cluster.outsiders_on(node.name), self._shared(node)
        size = uncontended = len(node.devices.gpus)
        taken = {gpu for seat in seats for gpu in seat.gpus}
        seated = len(taken)
        if foreign := [assignment for assignment in outsiders if assignment.gang is None]:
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
        self.moved.add(seat.cell.tenant)

    def _occupy(self, uid: str, seat: Seat | None) -> None:
        if before := self.seat_of.pop(uid, None):
            before.users.remove(uid)
            before.cell.busy_seats -= not before.users
            self.cluster.changes.touch(before.node or "")
        if seat:
            self.seat_of[uid] = seat
            seat.cell.busy_seats += not seat.users
            seat.users.add(uid)
            self.cluster.changes.touch(seat.node or "")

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
    return FreeResources({whole_node(size): int(all(cards.free)), UNCONTENDED: uncontended, **each}, cards)
