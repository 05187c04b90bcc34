"""The gangs that wait, in the order in which they get their turn."""

from bisect import bisect_left, insort
from collections.abc import Hashable, Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import TypeAlias

from berth.model.gang import Gang

_Turn: TypeAlias = tuple[bool, int, float, int, str]


class Queue:
    """Gangs that ask for the same thing stand in one line. If its head does not fit, nobody behind is tried."""

    def __init__(self) -> None:
        self._lines: dict[Hashable, list[_Turn]] = {}
        self._entries: dict[str, tuple[Hashable, _Turn]] = {}
        self._worth_trying: set[Hashable] = set()
        self._arrivals = count()

    def put(self, gang: Gang) -> None:
        arrival = self._entries[gang.key][1][3] if gang.key in self._entries else next(self._arrivals)
        self.drop(gang.key)
        # A gang that has started holds devices and does no work until it is whole again.
        turn = (not gang.group.peers, -gang.priority, gang.created, arrival, gang.key)
        if gang.group not in self._lines:
            self._worth_trying.add(gang.group)
        insort(self._lines.setdefault(gang.group, []), turn)
        self._entries[gang.key] = gang.group, turn

    def drop(self, key: str) -> None:
        if key in self._entries:
            form, turn = self._entries.pop(key)
            line = self._lines[form]
            del line[bisect_left(line, turn)]
            if not line:
                del self._lines[form]
                self._worth_trying.discard(form)

    def room_grew(self) -> None:
        self._worth_trying.update(self._lines)

    def turns(self) -> Iterator[str]:
        """The key of each gang to try. One that is not dropped before the next is asked for did not fit."""
        heads = [self._lines[form][0] for form in self._worth_trying]
        heapify(heads)
        while heads:
            key = heappop(heads)[-1]
            form = self._entries[key][0]
            yield key
            if key in self._entries:
                self._worth_trying.discard(form)
            elif form in self._lines:
                heappush(heads, self._lines[form][0])
