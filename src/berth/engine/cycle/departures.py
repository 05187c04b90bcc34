"""What becomes of a pod's room when the pod leaves: it is freed, or kept for the member that will take its place."""

from collections.abc import Iterable
from math import inf

from berth.engine.cycle.queue import Queue
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.state.assignment import Assignment, State
from berth.model.gang import SchedulingPolicy


class Departures:
    """Kept room stays in its seat and in its tenant's usage, and is evicted with its gang, as if the pod still ran."""

    def __init__(self, seat_map: SeatMap, reconciler: Reconciler, queue: Queue) -> None:
        self._seat_map, self._cluster, self._reconciler, self._queue = seat_map, seat_map.cluster, reconciler, queue
        self.keeping: dict[str, None] = {}
        """The gangs that keep room."""
        self._unchecked: dict[str, None] = {}
        """By UID, the kept room that is not yet known to be usable."""

    def kept(self, gang: str) -> list[Assignment]:
        return list(self._cluster.kept_by(gang)) if gang in self.keeping else []

    def in_kept_room(self, gang: str) -> list[Assignment]:
        """The gang's former pods that have yet to leave it."""
        if not (nodes := {assignment.node for assignment in self.kept(gang)}):
            return []
        former = (each for each in self._cluster.of_gang(gang) if each.leaving or each.state is State.VACATING)
        return [assignment for assignment in former if assignment.node in nodes]

    def keep(self, assignment: Assignment) -> None:
        """Note a VACATING assignment, or a VACANT one that is new."""
        gang = assignment.gang or ""
        self._cluster.put(assignment)
        self.keeping[gang] = self._unchecked[assignment.uid] = None
        self._queue.retry(gang)

    def vacate(self, assignment: Assignment) -> None:
        """The pod has gone, and its gang keeps the room."""
        vacant = vacancy_for(assignment)
        self._seat_map.hand_over(assignment, vacant)
        self.keep(vacant)

    def pass_on(self, gang: str, successor: str) -> None:
        seat_map, kept = self._seat_map, self.kept(gang)
        for assignment in kept:
            self.keep(assignment._replace(gang=successor))
        self.keeping.pop(gang, None)
        if kept and gang in seat_map.guaranteed:
            seat_map.set_guaranteed(successor, True)
            seat_map.set_guaranteed(gang, bool(self._cluster.of_gang(gang)))

    def give_up(self, gang: str) -> None:
        """Free all the room that it keeps."""
        self._give_up(gang, self.kept(gang))

    def give_up_unusable(self, everywhere: bool) -> None:
        """Room on a node that has failed or is being drained is of no use, and would keep a seat from moving."""
        uids = [each.uid for gang in self.keeping for each in self.kept(gang)] if everywhere else self._unchecked
        self._unchecked = {}
        for assignment in filter(None, map(self._cluster.assignments.get, uids)):
            if assignment.kept and not self._is_usable(assignment):
                self._give_up(assignment.gang or "", [assignment])

    def free(self, assignment: Assignment) -> None:
        seat_map = self._seat_map
        own = assignment.uid in seat_map.seat_of
        outside_seats = assignment in seat_map.outside_seats(assignment.node)
        self._leave_gang(assignment)
        self._cluster.forget(assignment)
        self._queue.room_grew(assignment.policy.tenant if own else None)
        if outside_seats:
            for seat in seat_map.on(assignment.node):
                self._queue.room_grew(seat.cell.tenant)
        if assignment.gang in self.keeping:
            self._queue.retry(assignment.gang or "")

    def stop_waiting_for(self, assignment: Assignment) -> None:
        """From now on the pod is as immovable as another scheduler's, and gangs that counted on its room plan again."""
        if assignment.kept:
            self._give_up(assignment.gang or "", [assignment])
        self._leave_gang(assignment)
        stuck = assignment._replace(state=State.STUCK, gang=None, policy=SchedulingPolicy(), budgets=())
        self._cluster.put(stuck)
        self._reconciler.changed(stuck)
        self._queue.retry_all()

    def validate(self) -> None:
        assert {each.gang for each in self._cluster.assignments.values() if each.kept} == set(self.keeping)

    def _give_up(self, gang: str, assignments: Iterable[Assignment]) -> None:
        for assignment in assignments:
            if assignment.state is State.VACANT:
                self.free(assignment)
            else:
                self._cluster.put(assignment._replace(state=State.TERMINATING))
                self._reconciler.changed(assignment)
                self._queue.room_grew(assignment.policy.tenant)
        if not self._cluster.kept_by(gang):
            self.keeping.pop(gang, None)

    def _is_usable(self, assignment: Assignment) -> bool:
        layout = self._cluster.layout
        if not (rows := layout.rows_of.get(assignment.node)):
            return False
        devices = layout.nodes[rows[0]].devices.gpus
        healthy = all(gpu < len(devices) and devices[gpu].healthy for gpu in assignment.gpus)
        return healthy and bool(layout.node_filter.allowed(assignment.requirements.rules)[rows[0]])

    def _leave_gang(self, assignment: Assignment) -> None:
        self._reconciler.changed(assignment)
        self._seat_map.occupy(assignment.uid, None)
        if assignment.gang and len(self._cluster.of_gang(assignment.gang)) == 1:
            self._seat_map.set_guaranteed(assignment.gang, False)


def vacancy_for(assignment: Assignment) -> Assignment:
    """With a UID of its own, since the pod's may be in use again before the room is."""
    return assignment._replace(uid=f"{assignment.uid}/kept", state=State.VACANT, budgets=(), grace_ends=inf)
