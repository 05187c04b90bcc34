"""Spares a large gang or workload from being read again in full for each of its pods that comes or goes.

After a reading there is a pause, and the changes that can wait are read together when it is over.
"""

from collections.abc import Hashable
from typing import Generic, NamedTuple, TypeVar

_LARGE = 64
_SECONDS_A_POD = 0.001
"""The pause grows with the cost of the reading, so that takes a small and fixed share of the time."""

_Key = TypeVar("_Key", bound=Hashable)


class _Pause(NamedTuple):
    since: float
    until: float
    full_at: int
    """The number of pods at which a gang may be complete. The pod that brings it there ends the pause."""
    all_placed: bool
    """Then it is endings that can wait, and otherwise arrivals."""


class Pauses(Generic[_Key]):
    def __init__(self) -> None:
        self._pauses: dict[_Key, _Pause] = {}
        self.behind: dict[_Key, None] = {}
        """Those with a change that has been put off."""

    def begin(self, key: _Key, now: float, pods: int, awaited: int = 0, all_placed: bool = False) -> None:
        """It has been read, and nothing more can start until `awaited` more pods have come."""
        self.end(key)
        if pods >= _LARGE:
            self._pauses[key] = _Pause(now, now + pods * _SECONDS_A_POD, pods + awaited, all_placed)

    def end(self, key: _Key) -> None:
        self._pauses.pop(key, None)
        self.behind.pop(key, None)

    def put_off(self, key: _Key) -> bool:
        """Returns whether the change can wait, as the two methods below do."""
        if can_wait := key in self._pauses:
            self.behind[key] = None
        return can_wait

    def put_off_arrival(self, key: _Key, pods: int) -> bool:
        """`pods` is how many it has now. The first replacement for a lost pod does not wait."""
        pause = self._pauses.get(key)
        return pause is not None and not pause.all_placed and pods < pause.full_at and self.put_off(key)

    def put_off_ending(self, key: _Key, pods: int) -> bool:
        """Not while any pod waits, since that could be started without the one that has ended."""
        pause = self._pauses.get(key)
        return pause is not None and pause.all_placed and pods > 0 and self.put_off(key)

    def due(self, now: float) -> list[_Key]:
        """Those whose pause is over, as it also is if the clock has been set back."""
        return [key for key in self.behind if not self._pauses[key].since <= now < self._pauses[key].until]
