"""Times at which the engine has something to do, even if no fact changes."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from math import inf


class Timers:
    """At most one for each key."""

    def __init__(self) -> None:
        self._times: dict[str, float] = {}
        self._heap: list[tuple[float, str]] = []
        """Entries that were cancelled or set again stay until they reach the top."""

    def set(self, key: str, time: float) -> None:
        if time == inf:
            self.cancel(key)
        elif self._times.get(key) != time:
            self._times[key] = time
            heappush(self._heap, (time, key))
            if len(self._heap) > 2 * len(self._times) + 64:  # Most timers are cancelled long before they are due.
                self._heap = [(time, key) for key, time in self._times.items()]
                heapify(self._heap)

    def cancel(self, key: str) -> None:
        self._times.pop(key, None)

    def next(self) -> float:
        while self._heap and self._times.get(self._heap[0][1]) != self._heap[0][0]:
            heappop(self._heap)
        return self._heap[0][0] if self._heap else inf

    def pop_due(self, now: float) -> Iterator[str]:
        while self.next() <= now:
            key = heappop(self._heap)[1]
            del self._times[key]
            yield key
