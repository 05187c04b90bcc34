"""What is stored of the seating, and how a restarted engine takes it up again."""

from collections.abc import Iterable
from itertools import islice

from berth.engine.devices.free_resources import FreeDevices, FreeResources, Gpus
from berth.engine.guarantees.cells import Cell, Seat
from berth.engine.guarantees.promotion import Promoter
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.engine.state.assignment import Assignment, charged
from berth.model.gang import DeviceRequest
from berth.model.gang_digest import gang_digest, nameless
from berth.model.node_info import NodeInfo
from berth.model.tenant import CellRecord, Guarantee, SeatRecord


def record_of(cell: Cell, seat_map: SeatMap) -> CellRecord:
    users = (assignment for seat in cell.seats for assignment in seat_map.users(seat))
    gangs = sorted({assignment.gang for assignment in users if assignment.gang and not assignment.reserved})
    return CellRecord(cell.guarantee.key, tuple(SeatRecord(s.size, s.node, s.gpus) for s in cell.seats), tuple(gangs))


class Restorer:
    def __init__(self, seat_map: SeatMap, promoter: Promoter) -> None:
        self._seat_map, self._promoter, self._cluster = seat_map, promoter, seat_map.cluster

    def restore(self, records: Iterable[tuple[str, CellRecord]]) -> list[str]:
        """Takes pairs of tenant and record. Returns the gangs that could not be put back as they were."""
        seat_map = self._seat_map
        seats: dict[str, list[Seat]] = {}
        running = {(each.policy.tenant, each.gang) for each in self._cluster.assignments.values()}
        by_digest = {(tenant, form(gang)): gang for tenant, gang in running if gang for form in (gang_digest, nameless)}
        for tenant, record in records:
            booked = seat_map.booked.get(tenant, ()) if record.idle else ()
            cells = (cell for cell in (*seat_map.cells.get(tenant, ()), *booked) if not cell.seats)
            cells = (cell for cell in cells if cell.guarantee.key == record.guarantee_key and not cell.restored)
            for idle in islice(cells, max(0, record.idle)):
                idle.restored = True
            cell = next(cells, None) or self._retiring_cell_for(tenant, record)
            if cell and sum(seat.size.gpus for seat in record.seats) == cell.guarantee.gpus:
                self._restore_cell(cell, record)
                for gang in record.gangs:
                    seats.setdefault(by_digest.get((tenant, gang), gang), []).extend(cell.seats)
        # Pods that overflow come last, since any seat with room will do for them and not for the others.
        outside = [pod for gang in seats for pod in self._restore_gang(gang, seats[gang])]
        outside.sort(key=lambda pod: (pod.requirements.gpus.shares, -len(pod.gpus), -pod.requirements.gpus.memory))
        failed = {pod.gang for pod in outside if not self._restore_overflow(pod, seats[pod.gang or ""])}
        unrestored = [gang for gang in seats if gang in failed or gang not in seat_map.guaranteed]
        for gang in unrestored:
            seat_map.demote(gang)
        self._cluster.check_devices()
        return unrestored

    def _retiring_cell_for(self, tenant: str, record: CellRecord) -> Cell | None:
        """A cell for a record whose guarantee has been edited away. Of its shape, only the seats are known."""
        cells, nodes = self._seat_map.cells.get(tenant), self._cluster.nodes
        if not cells or not record.seats:
            return None
        models = {gpu.model for seat in record.seats if seat.node in nodes for gpu in nodes[seat.node].devices.gpus}
        gpus = sum(seat.size.gpus for seat in record.seats)
        guarantee = Guarantee(record.guarantee_key, gpus, tuple(sorted(models)), rules=cells[0].guarantee.rules)
        cells.append(Cell(tenant, guarantee, retiring=True))
        return cells[-1]

    def _restore_cell(self, cell: Cell, record: CellRecord) -> None:
        seat_map, nodes = self._seat_map, self._cluster.nodes
        seat_map.divide(cell, [Seat(cell, seat.size) for seat in record.seats])
        for seat, (size, node, gpus) in zip(cell.seats, record.seats, strict=True):
            if node in nodes and len(set(gpus)) == len(gpus) == size.gpus:
                taken = {gpu for other in seat_map.on(node) for gpu in other.gpus}
                if set(gpus) <= set(range(len(nodes[node].devices.gpus))) - taken:
                    seat_map.place(seat, node, gpus)

    def _restore_gang(self, gang: str, seats: list[Seat]) -> list[Assignment]:
        """Returns the pods that are in none of these seats."""
        on_node: dict[str | None, list[Seat]] = {}
        for seat in seats:
            on_node.setdefault(seat.node, []).append(seat)
        pods = sorted(self._promoter.needing_seats(gang), key=lambda assignment: -len(assignment.gpus))
        self._seat_map.set_guaranteed(gang, bool(pods))
        return [pod for pod in pods if not self._restore_pod(pod, on_node.get(pod.node, []))]

    def _restore_overflow(self, assignment: Assignment, seats: list[Seat]) -> bool:
        """Charge a pod that runs outside every seat to the fullest of its tenant's that has room for it."""
        seat_map, request = self._seat_map, assignment.requirements.gpus
        node = self._cluster.nodes[assignment.node]
        unpromised = seat_map.unreserved(node).cards
        if _only_counted(node, assignment):
            assignment = assignment._replace(gpus=_first_free(unpromised, request), recorded=None)
        promised = {gpu for seat in seat_map.on(node.name) for gpu in seat.gpus}
        if len(assignment.gpus) < request.count or promised.intersection(assignment.gpus):
            return False
        choices = []
        for seat in (seat for seat in seats if seat.node and seat.cell.tenant == assignment.policy.tenant):
            cards = seat_map.room(seat).cards
            # A card that has failed since was the tenant's to use when the pod started.
            spare = [g for g in seat.gpus if cards.holds(request, (g,)) or g in seat_map.unused(seat)]
            spare = [g for g in spare if g < len(cards.free) and request.has_class(cards.devices.gpus[g])]
            if request.stacks:
                sizes = cards.devices.sizes
                spare = [g for g in spare for _ in range(max(1, cards.free[g] // request.bytes_on(sizes[g])))]
            if len(spare) >= request.count:
                gpus = tuple(sorted(sorted(spare, key=cards.free.__getitem__)[: request.count]))
                choices.append((sum(cards.free[gpu] for gpu in gpus), len(spare), gpus, seat))
        if choices:
            *_, gpus, seat = min(choices, key=lambda choice: choice[:2])
            self._cluster.observe(assignment)
            seat_map.occupy(assignment.uid, seat, gpus)
        return bool(choices)

    def _restore_pod(self, assignment: Assignment, seats: list[Seat]) -> bool:
        seat_map, request = self._seat_map, assignment.requirements.gpus
        own = [seat for seat in seats if seat.cell.tenant == assignment.policy.tenant]
        # Seats in which it fits come first, but a cordon or a failed card must not demote it.
        own.sort(
            key=lambda seat: not fit.room_slots(seat_map.room(seat, without=[assignment.uid]), assignment.requirements)
        )
        for seat in own:
            if _only_counted(node := self._cluster.nodes[assignment.node], assignment):
                # Where the device plugin chooses, only the number of its GPUs is real. Let them be the seat's.
                sizes = (size * (gpu in seat.gpus) for gpu, size in enumerate(node.devices.sizes))
                left = charged(FreeResources({}, FreeDevices(node.devices, tuple(sizes))), seat_map.users(seat))
                assignment = assignment._replace(gpus=_first_free(left.cards, request), recorded=None)
            if len(assignment.gpus) == request.count and set(assignment.gpus) <= set(seat.gpus):
                self._cluster.observe(assignment)
                seat_map.occupy(assignment.uid, seat)
                return True
        return False


def _only_counted(node: NodeInfo, assignment: Assignment) -> bool:
    devices = node.devices
    return not devices.scheduler_picks_devices or not all(map(devices.picks, assignment.gpus))


def _first_free(cards: FreeDevices, request: DeviceRequest) -> Gpus:
    """As many as there are, up to what it asks for."""
    chosen: list[int] = []
    for each in request.split():
        free = (gpu for gpu, device in enumerate(cards.devices.gpus) if each.has_class(device) and cards.free[gpu])
        chosen += [gpu for gpu in free for _ in range(cards.free[gpu] if each.cores else 1)][: each.count]
    return tuple(sorted(chosen))
