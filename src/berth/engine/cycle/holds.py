"""Nominations and reservations: room that is kept for a gang which still waits. Both end in `Holds.end`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from berth.engine.actions.plan import Plan
from berth.engine.cycle.queue import Queue
from berth.engine.fairness.departments import Departments
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.state.assignment import Assignment
from berth.model.gang import Gang


@dataclass
class Nomination:
    """Those in the gang's way are on their way out, so it starts within their grace period."""

    gang: Gang
    plan: Plan
    hurried: set[str] = field(default_factory=set)
    """The pods that have been told to leave for it."""


@dataclass
class Reservation:
    """Those in the gang's way are left to finish, and nobody else gets the room that they free."""

    gang: Gang
    plan: Plan


Hold: TypeAlias = Nomination | Reservation


class Holds(Mapping[str, Hold]):
    """By gang. In the cluster's state, a hold is a RESERVED assignment for each pod."""

    def __init__(self, seat_map: SeatMap, reconciler: Reconciler, queue: Queue, departments: Departments) -> None:
        self._seat_map, self._cluster, self._reconciler, self._queue = seat_map, seat_map.cluster, reconciler, queue
        self._departments = departments
        self._holds: dict[str, Hold] = {}

    def __getitem__(self, key: str) -> Hold:
        return self._holds[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._holds)

    def __len__(self) -> int:
        return len(self._holds)

    def add(self, hold: Hold) -> None:
        self._holds[hold.gang.key] = hold
        if isinstance(hold, Nomination):
            self._departments.nominated.add(hold.gang.key)
        self._queue.put(hold.gang, alone=True)

    def end(self, key: str, frees_room: bool = True) -> Hold | None:
        """`frees_room` is false where the gang is about to take the same room again."""
        hold = self._holds.pop(key, None)
        self._departments.nominated.discard(key)
        if hold:
            for assignment in self._cluster.of_gang(key) if frees_room else ():
                self._reconciler.changed(assignment)
            self.hide(key)
        if hold and frees_room:
            self._queue.room_grew(hold.gang.policy.tenant)
            self._queue.put(hold.gang)
        return hold

    def end_among(self, assignments: Iterable[Assignment]) -> None:
        for key in dict.fromkeys([assignment.gang or "" for assignment in assignments if assignment.reserved]):
            self.end(key)

    def end_for_tenant(self, tenant: str) -> None:
        for key in [key for key, hold in self._holds.items() if hold.gang.policy.tenant == tenant]:
            self.end(key)

    def end_unseated(self) -> None:
        """Those that have lost a seat, to a failure or to an edit."""
        for key, hold in list(self._holds.items()):
            seated = sum(assignment.uid in self._seat_map.seat_of for assignment in self.reserved(key))
            if seated < sum(bool(placement.seat) for placement in hold.plan.proposal):
                self.end(key)

    def hide(self, key: str) -> None:
        """Take a hold out of the cluster's state. Inside a transaction, this shows the room as its gang may see it."""
        for assignment in self.reserved(key):
            self._seat_map.occupy(assignment.uid, None)
            self._cluster.release(assignment.uid)
        if not self._cluster.of_gang(key):
            self._seat_map.set_guaranteed(key, False)

    def reserved(self, key: str) -> list[Assignment]:
        return [assignment for assignment in self._cluster.of_gang(key) if assignment.reserved]

    def validate(self) -> None:
        assert {a.gang for a in self._cluster.assignments.values() if a.reserved} == set(self._holds)
