"""The gangs that wait, in the order in which they get their turn."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from enum import Enum
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, NamedTuple

from berth.model.gang import Gang, Group, SchedulingPolicy


class Phase(Enum):
    """Everyone gets a turn at their own cells before anyone borrows."""

    OWN = 0
    BORROW = 1


class QueueKey(NamedTuple):
    fresh: bool
    """A gang that has started holds devices and does no work until it is whole again, so it goes first."""
    urgency: int
    created: float
    arrival: int
    key: str


class EquivalenceClass:
    """Gangs that ask for the same thing. If the first does not fit, nobody behind it is tried."""

    def __init__(self, form: tuple[Group, SchedulingPolicy, str | None], serial: int) -> None:
        self.form, self.tenant, self.serial = form, form[1].tenant, serial
        self.turns: list[QueueKey] = []


class Queue:
    def __init__(self) -> None:
        self._lines: dict[tuple[Group, SchedulingPolicy, str | None], EquivalenceClass] = {}
        self._entries: dict[str, tuple[EquivalenceClass, QueueKey]] = {}
        self._by_tenant: dict[str | None, set[EquivalenceClass]] = {}
        self._worth_trying: dict[Phase, set[EquivalenceClass]] = {each: set() for each in Phase}
        self._watching: set[EquivalenceClass] = set()
        self._may_borrow: set[EquivalenceClass] = set()
        self._arrivals = count()

    def put(self, gang: Gang, alone: bool = False) -> None:
        """`alone` is for a gang whose prospects differ from those of its like, since room is held for it."""
        arrival = self.turn(gang.key).arrival if gang.key in self._entries else next(self._arrivals)
        turn = QueueKey(not gang.group.peers, -gang.policy.priority, gang.created, arrival, gang.key)
        form = gang.group, gang.policy, gang.key if alone or gang.group.peers else None
        line = self._lines.get(form)
        if self._entries.get(gang.key) == (line, turn):
            return
        self.drop(gang.key)
        if form not in self._lines:
            self._lines[form] = EquivalenceClass(form, next(self._arrivals))
            self._by_tenant.setdefault(gang.policy.tenant, set()).add(self._lines[form])
        line = self._lines[form]
        insort(line.turns, turn)
        self._entries[gang.key] = line, turn
        if line.turns[0] is turn:
            self.retry(gang.key)

    def drop(self, key: str) -> None:
        if key not in self._entries:
            return
        line, turn = self._entries.pop(key)
        position = bisect_left(line.turns, turn)
        del line.turns[position]
        if not line.turns:
            del self._lines[line.form]
            for lines in (self._by_tenant[line.tenant], self._watching, self._may_borrow, *self._worth_trying.values()):
                lines.discard(line)
        elif position == 0:
            self.retry(line.turns[0].key)

    def turn(self, key: str) -> QueueKey:
        return self._entries[key][1]

    def retry(self, key: str) -> None:
        if key in self._entries:
            line = self._entries[key][0]
            self._may_borrow.add(line)
            self._worth_trying[Phase.BORROW].add(line)
            if line.tenant:
                self._worth_trying[Phase.OWN].add(line)

    def tried(self, phase: Phase, key: str) -> None:
        """The turn that it is having counts for the line that it has just been put in."""
        self._worth_trying[phase].discard(self._entries[key][0])

    def watch_cluster(self, key: str) -> None:
        """Its next turn at its own cells need not wait for them to change: room elsewhere may help too."""
        self._watching.add(self._entries[key][0])

    def cannot_borrow(self, key: str) -> None:
        """No amount of room will let it borrow. That stands until it is retried by name, or everyone is."""
        self._may_borrow.discard(self._entries[key][0])

    def room_grew(self, tenant: str | None = None) -> None:
        """In the cluster, and in this tenant's cells."""
        self._worth_trying[Phase.BORROW].update(self._may_borrow)
        self._worth_trying[Phase.OWN].update(self._watching, self._by_tenant.get(tenant, ()) if tenant else ())
        self._watching.clear()

    def retry_all(self) -> None:
        for line in self._lines.values():
            self.retry(line.turns[0].key)

    def due(self, phase: Phase) -> bool:
        return bool(self._worth_trying[phase])

    def turns(self, phase: Phase, share: Callable[[str | None], Any]) -> Iterator[str]:
        """The key of each gang to try. A line is passed over from then on, until something may have helped it."""
        worth_trying = self._worth_trying[phase]
        contested = len(worth_trying) > 1 and len({line.tenant for line in worth_trying}) > 1

        def place(line: EquivalenceClass) -> tuple[Any, ...]:
            turn = line.turns[0]
            return turn.fresh, turn.urgency, share(line.tenant) if contested else 0, turn[2:], line.serial, line

        heads = [place(line) for line in worth_trying]
        heapify(heads)
        while heads:
            head = heappop(heads)
            line = head[-1]
            if line in worth_trying and place(line) == head:
                worth_trying.discard(line)
                yield line.turns[0].key
            if line in worth_trying:  # Its tenant's share has grown, or it has a new first.
                heappush(heads, place(line))
