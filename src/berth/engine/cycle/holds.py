"""Nominations and reservations: room that is kept for a gang which still waits. Both end in `Holds.end`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TypeAlias

from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal, by_node
from berth.engine.cycle.queue import Queue
from berth.engine.devices.free_resources import FreeResources
from berth.engine.fairness.departments import Departments
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.engine.state.assignment import Assignment
from berth.model.gang import Gang, Group, SchedulingPolicy


@dataclass
class _Hold:
    gang: Gang
    plan: Plan
    _: KW_ONLY
    changed: set[str] = field(default_factory=set)
    """Those of its nodes for which what it has counted may be out of date."""
    slots_on: dict[str, dict[int, int]] = field(default_factory=dict)
    """By node and then by pod set, how many of its pods would fit without waiting."""
    slots: Counter[int] = field(default_factory=Counter)
    """The same, added up over its nodes."""

    def count_slots(self, node: str, room: FreeResources) -> dict[int, int]:
        slots = {each.order: fit.room_slots(room, each.requirements) for each in self.gang.group.pod_sets()}
        self.slots.subtract(self.slots_on.get(node, {}))
        self.slots.update(slots)
        self.slots_on[node] = slots
        return slots


@dataclass
class Nomination(_Hold):
    """Those in the gang's way are on their way out, so it starts within their grace period."""

    hurried: set[str] = field(default_factory=set)
    """The pods that have been told to leave for it."""
    blocked: set[str] = field(default_factory=set)
    """The nodes that have no room for it yet."""
    spoilt: set[str] = field(default_factory=set)
    """The nodes that will have none even when the pods that are leaving have left."""

    @cached_property
    def placements(self) -> dict[str, Proposal]:
        return by_node(self.plan.proposal)


@dataclass
class Reservation(_Hold):
    """Those in the gang's way are left to finish, and nobody else gets the room that they free."""

    counted_for: object = None
    """Whom the gang could evict when its slots were counted."""


Hold: TypeAlias = Nomination | Reservation


class Holds(Mapping[str, Hold]):
    """By gang. In the cluster's state, a hold is a RESERVED assignment for each pod."""

    def __init__(self, seat_map: SeatMap, reconciler: Reconciler, queue: Queue, departments: Departments) -> None:
        self._seat_map, self._cluster, self._reconciler, self._queue = seat_map, seat_map.cluster, reconciler, queue
        self._departments = departments
        self._holds: dict[str, Hold] = {}
        self.reservations: dict[str, Reservation] = {}
        self.asks: Counter[tuple[Group, SchedulingPolicy]] = Counter()
        """Of the gangs that have reserved room to borrow."""
        self._touched = self._cluster.changes.watch()
        self._with_unseated_pods: set[str] = set()

    def __getitem__(self, key: str) -> Hold:
        return self._holds[key]

    def __contains__(self, key: object) -> bool:
        return key in self._holds

    def get(self, key: str) -> Hold | None:  # type: ignore[override]
        """Mapping's own raises and catches an error for each gang that has none, which shows in a profile."""
        return self._holds.get(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._holds)

    def __len__(self) -> int:
        return len(self._holds)

    def add(self, hold: Hold) -> None:
        self._holds[hold.gang.key] = hold
        if isinstance(hold, Nomination):
            self._departments.nominated.add(hold.gang.key)
        else:
            self.reservations[hold.gang.key] = hold
            self.asks.update([] if hold.plan.guaranteed else [hold.gang.ask])
        self._queue.put(hold.gang, alone=True)

    def end(self, key: str, frees_room: bool = True) -> Hold | None:
        """`frees_room` is false where the gang is about to take the same room again."""
        hold = self._holds.pop(key, None)
        self._departments.nominated.discard(key)
        if (reservation := self.reservations.pop(key, None)) and not reservation.plan.guaranteed:
            self.asks -= Counter([reservation.gang.ask])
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
        self._catch_up()
        suspects, self._with_unseated_pods = self._with_unseated_pods, set()
        for key, hold in [each for each in self._holds.items() if each[0] in suspects] if suspects else ():
            seated = sum(assignment.uid in self._seat_map.seat_of for assignment in self.reserved(key))
            if seated < sum(bool(placement.seat) for placement in hold.plan.proposal):
                self.end(key)

    def take_changed_nodes(self, hold: Hold) -> set[str]:
        self._catch_up()
        nodes, hold.changed = hold.changed, set()
        return nodes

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
        assert self.asks == Counter(each.gang.ask for each in self.reservations.values() if not each.plan.guaranteed)

    def _catch_up(self) -> None:
        touched = self._touched.take()
        for node in touched if self._holds else ():
            for pod in (each for each in self._cluster.on(node) if each.reserved):
                hold = self._holds[pod.gang or ""]
                hold.changed.add(node)
                if hold.plan.guaranteed and pod.uid not in self._seat_map.seat_of:
                    self._with_unseated_pods.add(hold.gang.key)
