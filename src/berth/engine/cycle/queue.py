"""The gangs that wait, in the order in which they get their turn."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator
from enum import Enum
from heapq import heappop, heappush
from itertools import islice
from math import inf
from typing import Any, NamedTuple, TypeAlias

from berth.engine.fairness.order import Order
from berth.model.gang import Gang, Group, SchedulingPolicy


class Phase(Enum):
    """Everyone gets a turn at their own cells before anyone borrows."""

    OWN = 0
    BORROW = 1


class QueueKey(NamedTuple):
    fresh: bool
    """False for a gang that has lost members. It holds devices and does no work until it is whole, so it goes first."""
    negated_priority: int
    created: float
    arrival: int
    key: str
    max_runtime: float


class EquivalenceClass:
    """Gangs that ask for the same thing. If one does not fit, only those that would end sooner are tried after it.

    They may still fit in room that is held for another gang.
    """

    def __init__(self, form: tuple[Group, SchedulingPolicy, str | None], serial: int) -> None:
        self.form, self.tenant, self.serial = form, form[1].tenant, serial
        self.turns: list[QueueKey] = []
        self.with_limits = 0

    def next_shorter(self, turn: QueueKey, than: float) -> QueueKey | None:
        behind = islice(self.turns, bisect_right(self.turns, turn), None) if self.with_limits else ()
        return next((each for each in behind if each.max_runtime < than), None)


_Entry: TypeAlias = tuple[QueueKey, int, EquivalenceClass]
_Lines: TypeAlias = dict[str | None, dict[str, list[_Entry]]]
"""A heap for each user of each tenant."""


class Queue:
    def __init__(self, order: Order) -> None:
        self._order = order
        self._classes: dict[tuple[Group, SchedulingPolicy, str | None], EquivalenceClass] = {}
        self._entries: dict[str, tuple[EquivalenceClass, QueueKey]] = {}
        self._by_tenant: dict[str | None, set[EquivalenceClass]] = {}
        self._worth_trying: dict[Phase, set[EquivalenceClass]] = {each: set() for each in Phase}
        self._watching: set[EquivalenceClass] = set()
        self._may_borrow: set[EquivalenceClass] = set()
        self._arrivals = 0
        self._rounds = 0

    def put(self, gang: Gang, alone: bool = False) -> None:
        """`alone` is for a gang whose prospects differ from those of its like, since room is held for it."""
        self._arrivals += 1
        arrival = self.turn(gang.key).arrival if gang.key in self._entries else self._arrivals
        turn = QueueKey(
            not gang.has_started, -gang.policy.priority, gang.created, arrival, gang.key, gang.policy.max_runtime or inf
        )
        form = *gang.ask, gang.key if alone or gang.has_started else None
        like = self._classes.get(form)
        if self._entries.get(gang.key) == (like, turn):
            return
        self.drop(gang.key)
        if form not in self._classes:
            self._classes[form] = EquivalenceClass(form, self._arrivals)
            self._by_tenant.setdefault(gang.policy.tenant, set()).add(self._classes[form])
        like = self._classes[form]
        insort(like.turns, turn)
        like.with_limits += turn.max_runtime < inf
        self._entries[gang.key] = like, turn
        if like.turns[0] is turn or turn.max_runtime < like.turns[0].max_runtime:
            self.retry(gang.key)

    def drop(self, key: str) -> None:
        if key not in self._entries:
            return
        like, turn = self._entries.pop(key)
        position = bisect_left(like.turns, turn)
        del like.turns[position]
        like.with_limits -= turn.max_runtime < inf
        if not like.turns:
            del self._classes[like.form]
            for classes in (
                self._by_tenant[like.tenant],
                self._watching,
                self._may_borrow,
                *self._worth_trying.values(),
            ):
                classes.discard(like)
        elif position == 0:
            self.retry(like.turns[0].key)

    def turn(self, key: str) -> QueueKey:
        return self._entries[key][1]

    def retry(self, key: str) -> None:
        if key in self._entries:
            like = self._entries[key][0]
            self._may_borrow.add(like)
            self._worth_trying[Phase.BORROW].add(like)
            if like.tenant:
                self._worth_trying[Phase.OWN].add(like)

    def tried(self, phase: Phase, key: str) -> None:
        """The turn that it is having counts for the class that it has just been put in."""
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
        for like in self._classes.values():
            self.retry(like.turns[0].key)

    def start_over(self) -> None:
        """End the round of turns. A gang whose class has changed during it would otherwise come after its juniors."""
        self._rounds += 1

    def due(self, phase: Phase) -> bool:
        return bool(self._worth_trying[phase])

    def turns(self, phase: Phase) -> Iterator[str]:
        """The key of each gang to try. Its class is passed over from then on, until something may have helped it."""
        worth_trying, this_round = self._worth_trying[phase], self._rounds
        lines = self._lines((like.turns[0], like) for like in worth_trying)
        failed: dict[EquivalenceClass, float] = {}
        """The shortest max-runtime that has been tried in vain."""
        for turn, like in self._merged(lines, by_share=phase is Phase.BORROW):
            is_first = like in worth_trying and like.turns[0] == turn
            if is_first or (
                like in failed and like not in worth_trying and self._entries.get(turn.key) == (like, turn)
            ):
                worth_trying.discard(like)
                yield turn.key
                if is_first or turn.key in self._entries:
                    failed[like] = turn.max_runtime
            if self._rounds != this_round:
                return
            if like in worth_trying:  # It has a new first.
                following: QueueKey | None = like.turns[0]
            else:
                following = like.next_shorter(turn, failed[like]) if like in failed else None
            if following:
                heappush(lines[like.tenant][like.form[1].user], (following, like.serial, like))

    def in_turn(self) -> list[str]:
        """Every gang, as they would borrow."""
        lines = self._lines((turn, like) for like, turn in self._entries.values())
        return [turn.key for turn, _ in self._merged(lines, by_share=True)]

    def _lines(self, entries: Iterable[tuple[QueueKey, EquivalenceClass]]) -> _Lines:
        lines: _Lines = {}
        for turn, like in entries:
            heappush(lines.setdefault(like.tenant, {}).setdefault(like.form[1].user, []), (turn, like.serial, like))
        return lines

    def _merged(self, lines: _Lines, by_share: bool) -> Iterator[tuple[QueueKey, EquivalenceClass]]:
        """Empties the lines. Between two items, the caller may start a gang and add to the line that it came from."""

        def first_line(tenant: str | None) -> list[_Entry]:
            some = [line for line in lines[tenant].values() if line]
            return min(some, key=self._among_users) if some[1:] else next(iter(some), [])

        def place(tenant: str | None) -> tuple[Any, ...]:
            turn, serial, like = first_line(tenant)[0]
            rank = self._order.among_tenants(*like.form[:2]) if by_share and len(lines) > 1 else ()
            return turn.fresh, rank, turn[2:], serial, tenant

        tenants = sorted(map(place, lines))
        while tenants:
            tenant = (known := heappop(tenants))[-1]
            # What another of its department's teams has started since counts against it too.
            if not self._order.has_departments or place(tenant) == known:
                turn, _, like = heappop(first_line(tenant))
                yield turn, like
            if any(lines[tenant].values()):
                heappush(tenants, place(tenant))

    def _among_users(self, line: list[_Entry]) -> tuple[Any, ...]:
        turn, _, like = line[0]
        return turn[:2], self._order.among_users(like.form[1]), turn[2:]
