"""Seats a tenant's cells under pods that already have their devices: adoption, and promotion in place."""

from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import replace
from itertools import islice

from berth.engine.guarantees import lending
from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.seat_allocator import DisplacedCells, SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.engine.state.assignment import Assignment

_ATTEMPTS = 3


class Promoter:
    def __init__(self, seat_map: SeatMap, allocator: SeatAllocator) -> None:
        self._seat_map, self._allocator, self._cluster = seat_map, allocator, seat_map.cluster
        self.short_of_room: set[str] = set()
        """The tenants with a gang that was refused because the idle seats in its way had nowhere else to go."""

    def promote(self, gang: str, held: Set[Seat] = frozenset()) -> bool:
        """Make a gang guaranteed where it runs, if free seats that are not `held` can be brought there."""
        seat_map, pods = self._seat_map, self.needing_seats(gang)
        if not pods or any(map(self._on_another_tenants_seat, pods)):
            return False
        pods.sort(key=lambda assignment: -len(assignment.gpus))
        avoid: set[Hashable] = set(held)
        if not any(self._allocator.may_sit_on(seat, pods[0].node) for seat in self._choices(pods[0], 0, avoid)):
            return False  # As for most borrowers, most of the time.
        if not self._has_a_seat_for_each_node(pods):
            return False
        excess = lending.excess(seat_map)
        for _ in range(_ATTEMPTS):
            with self._cluster.transaction() as transaction:
                displaced: DisplacedCells = {}
                if self._seat_all(pods, avoid, displaced):
                    if self._allocator.repay(displaced) and lending.excess(seat_map) <= excess:
                        seat_map.set_guaranteed(gang, True)
                        transaction.commit()
                        return True
                    self.short_of_room.add(pods[0].policy.tenant or "")
                if (first := seat_map.seat_of.get(pods[0].uid)) is None:
                    break
            avoid.add(_kind(first))
        return False

    def end_overflow(self, gang: str) -> None:
        """Bring seats to a gang that runs outside its own, if it then keeps no more of them busy.

        That leaves the unpromised devices for the next owner that would otherwise evict.
        """
        seat_map, pods = self._seat_map, list(self._cluster.of_gang(gang))
        if not all(pod.running for pod in pods):
            return
        cells = seat_map.cells[pods[0].policy.tenant or ""]
        busy = sum(cell.busy_seats for cell in cells)
        with self._cluster.transaction() as transaction:
            seat_map.demote(gang)
            if self.promote(gang) and sum(cell.busy_seats for cell in cells) <= busy:
                transaction.commit()

    def needing_seats(self, gang: str) -> list[Assignment]:
        nodes = self._cluster.nodes
        return [
            assignment
            for assignment in self._cluster.of_gang(gang)
            if assignment.node in nodes and nodes[assignment.node].devices.gpus
            if not assignment.leaving and assignment.uid not in self._seat_map.seat_of
        ]

    def claim(self, seat: Seat, pods: Sequence[Assignment], displaced: DisplacedCells) -> bool:
        """Put pods of one node in a seat, moving it to them if need be. Call inside a transaction."""
        seat_map, node = self._seat_map, pods[0].node
        needed = {gpu for assignment in (*pods, *seat_map.users(seat)) for gpu in assignment.gpus}
        in_place = seat.node == node and needed <= set(seat.gpus)
        if not in_place and not self._allocator.move(seat, node, needed, displaced):
            return False
        if not self.holds(seat, pods):
            return False
        for assignment in pods:
            seat_map.occupy(assignment.uid, seat)
        return True

    def holds(self, seat: Seat, pods: Sequence[Assignment]) -> bool:
        """Whether the seat, where it is, has room for these pods on the devices that they name."""
        if seat.node != pods[0].node:
            return False
        room = self._seat_map.room(seat, without={assignment.uid for assignment in pods})
        for assignment in pods:
            requirements = assignment.requirements
            if requirements.claims and assignment.allocation is not None:  # It has those devices already.
                requirements = replace(requirements, claims=())
            if not fit.takes(room, requirements, assignment.gpus):
                return False
            room = room.less(requirements, [assignment.gpus])
        return True

    def _has_a_seat_for_each_node(self, pods: list[Assignment]) -> bool:
        nodes, cells = {pod.node for pod in pods}, self._seat_map.cells[pods[0].policy.tenant or ""]
        usable = (seat for cell in cells for seat in cell.seats if not seat.users or seat.node in nodes)
        return len(list(islice(usable, len(nodes)))) == len(nodes)

    def _seat_all(self, pods: list[Assignment], avoid: set[Hashable], displaced: DisplacedCells) -> bool:
        gpus = len({(assignment.node, gpu) for assignment in pods for gpu in assignment.gpus})
        # From here on its pods count in the seats that they are given.
        self._seat_map.set_guaranteed(pods[0].gang or "", True)
        return all(
            any(self._try(seat, assignment, displaced) for seat in self._choices(assignment, gpus, avoid))
            for assignment in pods
        )

    def _try(self, seat: Seat, assignment: Assignment, displaced: DisplacedCells) -> bool:
        with self._cluster.transaction() as transaction:
            if claimed := self.claim(seat, [assignment], displaced):
                transaction.commit()
            return claimed

    def _choices(self, assignment: Assignment, gang_gpus: int, avoid: set[Hashable]) -> Iterator[Seat]:
        """Seats that are here already, then one idle seat of each kind, from the smallest cell that will do.

        `avoid` has seats, and kinds of seat.
        """
        seat_map, tenant = self._seat_map, assignment.policy.tenant
        here = [seat for seat in seat_map.on(assignment.node) if seat.cell.tenant == tenant and seat not in avoid]
        here.sort(key=lambda seat: (not set(assignment.gpus) <= set(seat.gpus), not seat.users))
        yield from (seat for seat in here if seat.users or _kind(seat) not in avoid)
        kinds: dict[Hashable, tuple[tuple[bool, bool, int, int], Seat]] = {}
        needed = len(set(assignment.gpus))
        for cell in [cell for cell in seat_map.cells.get(tenant or "", ()) if cell.busy_seats < len(cell.seats)]:
            occupied, size = cell.occupied, cell.guarantee.gpus
            for seat in cell.seats:
                if seat.users or (key := (kind := _kind(seat), occupied and cell)) in kinds:
                    continue
                if seat.size.gpus >= needed and seat not in avoid and kind not in avoid:
                    kinds[key] = (size < gang_gpus, not occupied, size, seat.size.gpus), seat
        yield from (seat for _, seat in sorted(kinds.values(), key=lambda entry: entry[0]))

    def _on_another_tenants_seat(self, assignment: Assignment) -> bool:
        return any(
            seat.users
            and seat.cell.tenant != assignment.policy.tenant
            and not set(assignment.gpus).isdisjoint(seat.gpus)
            for seat in self._seat_map.on(assignment.node)
        )


def _kind(seat: Seat) -> Hashable:
    return seat.cell.guarantee.key, seat.size
