"""Which devices each cell has, and who is in them.

The seating is the proof that every promise can be kept. Borrowers do not figure in it: they can be evicted.
This module keeps it consistent and measures the room in and around it; `seater` decides what goes where.
"""

from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache

from berth.engine.devices.free_resources import FreeDevices, FreeResources, Gpus
from berth.engine.guarantees.cells import CPU_EACH, MEMORY_EACH, UNCONTENDED, Cell, PerGpuResources, Seat, whole_node
from berth.engine.state.assignment import Assignment, charged
from berth.engine.state.cluster_state import ClusterState
from berth.engine.state.topology_tree import Mask
from berth.engine.state.view import View
from berth.model.node_info import NodeDevices, NodeInfo
from berth.model.tenant import Tenant


class SeatMap:
    def __init__(self, ledger: ClusterState) -> None:
        self.ledger = ledger
        self.tenants: dict[str, Tenant] = {}
        self.cells: dict[str, list[Cell]] = {}
        self.seat_of: dict[str, Seat] = {}
        self.guaranteed: set[str] = set()
        """Gangs. Their members on nodes without GPUs need no seat."""
        self.moved: set[str] = set()
        """Gains each tenant that has a seat moved, for `TenantViews` to drain."""
        self._on: dict[str, list[Seat]] = {}

    def all_cells(self) -> Iterator[Cell]:
        return (cell for cells in self.cells.values() for cell in cells)

    def seats(self, tenant: str | None) -> Iterator[Seat]:
        """Those that have a host."""
        return (seat for cell in self.cells.get(tenant or "", ()) for seat in cell.seats if seat.host)

    def on(self, host: str) -> list[Seat]:
        return self._on.get(host, [])

    def users(self, seat: Seat) -> list[Assignment]:
        return [booking for booking in self.ledger.on(seat.host or "") if booking.uid in seat.users]

    def borrows(self, booking: Assignment) -> bool:
        if booking.gang in self.guaranteed:  # It may be about to borrow, for a member that its cells have no room for.
            return booking.held and bool(booking.gpus) and booking.uid not in self.seat_of
        return booking.gang is not None

    # Changes. A trial undoes each of them.

    def place(self, seat: Seat, host: str | None, gpus: Gpus = ()) -> None:
        before = seat.host, seat.gpus
        self.ledger.journal.record(lambda: self._place(seat, *before))
        self._place(seat, host, gpus)

    def divide(self, cell: Cell, seats: list[Seat]) -> None:
        """Give a cell new seats. None of its old ones may have a host."""
        before, cell.seats = cell.seats, seats
        self.ledger.journal.record(lambda: setattr(cell, "seats", before))

    def occupy(self, uid: str, seat: Seat | None) -> None:
        before = self.seat_of.get(uid)
        if seat is not before:
            self.ledger.journal.record(lambda: self._occupy(uid, before))
            self._occupy(uid, seat)

    def set_guaranteed(self, gang: str, guaranteed: bool) -> None:
        if guaranteed != (gang in self.guaranteed):
            self.ledger.journal.record(lambda: self._set_guaranteed(gang, not guaranteed))
            self._set_guaranteed(gang, guaranteed)

    def demote(self, gang: str) -> None:
        """Make a gang a borrower where it stands."""
        for booking in self.ledger.of_gang(gang):
            self.occupy(booking.uid, None)
        self.set_guaranteed(gang, False)

    # Room.

    def carried(self, seat: Seat) -> FreeResources:
        """What the seat offers when it is empty: its sound devices, and their part of the host."""
        host = self.ledger.hosts[seat.host or ""]
        shared = self._shared(host)
        if len(seat.gpus) == len(host.board.gpus):
            return FreeResources(shared, self._sound(host, seat.gpus))
        part = {name: amount * len(seat.gpus) // len(host.board.gpus) for name, amount in shared.items()}
        # Devices that are too few to go round, such as a single network card, go to whoever is first.
        part |= {name: amount for name, amount in shared.items() if "/" in name and amount < len(host.board.gpus)}
        return FreeResources(part, self._sound(host, seat.gpus))

    def room(self, seat: Seat, without: Collection[str] = ()) -> FreeResources:
        """What is free in the seat once borrowers, and the pods in `without`, are gone."""
        host = self.ledger.hosts[seat.host or ""]
        staying = [b for b in self.ledger.on(host.name) if b.uid not in without and not self.borrows(b)]
        own = charged(self.carried(seat), (booking for booking in staying if booking.uid in seat.users))
        others = [booking for booking in staying if booking.uid not in seat.users]
        if not others:
            return own
        real = charged(
            FreeResources(host.allocatable, own.cards), (b for b in staying if b.uid in seat.users or not b.held)
        )
        free = {name: min(amount, real.free.get(name, 0)) for name, amount in own.free.items()}
        return FreeResources(free, own.cards._replace(blind=real.cards.blind), real.ports)

    @property
    def open_view(self) -> View:
        return self.ledger.view_of("open", self.open_room)

    @property
    def movable_view(self) -> View:
        return self.ledger.view_of("movable", self.movable_room)

    @property
    def spare_view(self) -> View:
        return self.ledger.view_of("spare", self.spare_room)

    def open_room(self, host: NodeInfo) -> FreeResources:
        """Where a seat can go without disturbing another."""
        return self._room_for_seats(host, self.on(host.name))

    def movable_room(self, host: NodeInfo) -> FreeResources:
        """Where a seat can go if idle seats make way."""
        return self._room_for_seats(host, [seat for seat in self.on(host.name) if seat.users])

    def spare_room(self, host: NodeInfo) -> FreeResources:
        """What is free and outside every seat that cannot move. A borrower is safest there."""
        room = self.ledger.free_room(host)
        if not (fixed := [seat for seat in self.on(host.name) if seat.users]):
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
        bookings = self.ledger.on(seat.host or "")
        return any(self.borrows(booking) and not set(seat.gpus).isdisjoint(booking.gpus) for booking in bookings)

    def standard(self, seat: Seat) -> PerGpuResources:
        free = self.open_room(self.ledger.hosts[seat.host or ""]).free
        return PerGpuResources(free[CPU_EACH], free[MEMORY_EACH], free[UNCONTENDED] >= 0)

    def meeting(self, view: View, standard: PerGpuResources) -> Mask:
        """The hosts of a view for seats that are as good. Nodes of one kind differ a little, hence the margin."""
        return (view.free(CPU_EACH) >= 0.97 * standard.cpu) & (view.free(MEMORY_EACH) >= 0.97 * standard.memory)

    def crowded(self, host: NodeInfo) -> bool:
        """Whether other schedulers' pods have eaten into the CPU or memory that its seats carry."""
        foreign = any(booking.gang is None for booking in self.ledger.outsiders_on(host.name))
        return foreign and self.open_room(host).free[UNCONTENDED] < 0

    def validate(self) -> None:
        seats = [seat for cell in self.all_cells() for seat in cell.seats]
        assert {(host, seat) for host, some in self._on.items() for seat in some} == {
            (s.host, s) for s in seats if s.host
        }
        devices = [(seat.host, gpu) for seat in seats for gpu in seat.gpus]
        assert len(devices) == len(set(devices)), "two cells share a device"
        assert {uid: seat for seat in seats for uid in seat.users} == self.seat_of
        assert all(cell.busy_seats == sum(bool(seat.users) for seat in cell.seats) for cell in self.all_cells())
        for uid, seat in self.seat_of.items():
            booking = self.ledger.bookings[uid]
            assert (booking.host, booking.terms.tenant) == (seat.host, seat.cell.tenant)
            assert set(booking.gpus) <= set(seat.gpus)
            assert booking.gang in self.guaranteed
        for gang in self.guaranteed:
            assert self.ledger.of_gang(gang)
            for booking in self.ledger.of_gang(gang):
                needs_seat = (
                    booking.gpus and booking.host in self.ledger.hosts and not (booking.leaving or booking.held)
                )
                assert booking.uid in self.seat_of or not needs_seat

    def _shared(self, host: NodeInfo) -> Mapping[str, int]:
        system = [booking for booking in self.ledger.outsiders_on(host.name) if booking.system]
        return (
            charged(FreeResources(host.allocatable, FreeDevices.unused(host.board)), system).free
            if system
            else host.allocatable
        )

    def _sound(self, host: NodeInfo, gpus: Collection[int]) -> FreeDevices:
        """Those of the cards that are healthy and not in other schedulers' hands."""
        foreign = {gpu for b in self.ledger.outsiders_on(host.name) if b.gang is None for gpu in b.gpus}
        return _only(host.board, frozenset(gpus) - foreign)

    def _room_for_seats(self, host: NodeInfo, seats: list[Seat]) -> FreeResources:
        outsiders, shared = self.ledger.outsiders_on(host.name), self._shared(host)
        size = roomy = len(host.board.gpus)
        taken = {gpu for seat in seats for gpu in seat.gpus}
        seated = len(taken)
        if foreign := [booking for booking in outsiders if booking.gang is None]:
            taken.update(gpu for booking in foreign for gpu in booking.gpus)
            for name in ("cpu", "memory"):
                if (amount := shared.get(name, 0)) > 0:
                    used = sum(booking.shape.amount(name) for booking in foreign if not booking.system)
                    roomy = min(roomy, size * max(0, amount - used) // amount)
        return _offer(host.board, frozenset(taken), roomy - seated, shared.get("cpu", 0), shared.get("memory", 0))

    def _place(self, seat: Seat, host: str | None, gpus: Gpus) -> None:
        if seat.host:
            self._on[seat.host].remove(seat)
            if not self._on[seat.host]:
                del self._on[seat.host]
            self.ledger.journal.touch(seat.host)
        seat.host, seat.gpus = host, gpus
        if host:
            self._on.setdefault(host, []).append(seat)
            self.ledger.journal.touch(host)
        self.moved.add(seat.cell.tenant)

    def _occupy(self, uid: str, seat: Seat | None) -> None:
        if before := self.seat_of.pop(uid, None):
            before.users.remove(uid)
            before.cell.busy_seats -= not before.users
            self.ledger.journal.touch(before.host or "")
        if seat:
            self.seat_of[uid] = seat
            seat.cell.busy_seats += not seat.users
            seat.users.add(uid)
            self.ledger.journal.touch(seat.host or "")

    def _set_guaranteed(self, gang: str, guaranteed: bool) -> None:
        (self.guaranteed.add if guaranteed else self.guaranteed.remove)(gang)
        for booking in self.ledger.of_gang(gang):
            self.ledger.journal.touch(booking.host)


@lru_cache(maxsize=4096)
def _only(board: NodeDevices, gpus: frozenset[int]) -> FreeDevices:
    cards = FreeDevices.unused(board)
    return cards._replace(free=tuple(free if gpu in gpus else 0 for gpu, free in enumerate(cards.free)))


@lru_cache(maxsize=4096)
def _offer(board: NodeDevices, taken: frozenset[int], roomy: int, cpu: int, memory: int) -> FreeResources:
    """A host's room for seats. Thousands of hosts make only a few different offers, and a view skips one it has."""
    size = len(board.gpus)
    cards = _only(board, frozenset(range(size)) - taken)
    each = {CPU_EACH: cpu // (size or 1), MEMORY_EACH: memory // (size or 1)}
    return FreeResources({whole_node(size): int(all(cards.free)), UNCONTENDED: roomy, **each}, cards)
