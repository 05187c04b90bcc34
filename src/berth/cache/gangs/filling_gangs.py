"""Spares a large gang from being assembled again for each pod that arrives, while it is sure to lack others."""

from typing import NamedTuple

from berth.model.gang import Gang
from berth.model.reasons import Incomplete

_LARGE = 64
_SECONDS_A_POD = 0.001
"""The pause grows with the cost of assembling the gang, so that takes a small and fixed share of the time."""


class _Pause(NamedTuple):
    until: float
    full_at: int
    """The number of members at which the gang may be complete."""


class FillingGangs:
    """Only the count in such a gang's reason falls behind. The pod that completes it ends its pause."""

    def __init__(self) -> None:
        self._pauses: dict[str, _Pause] = {}
        self._behind: dict[str, None] = {}

    def assembled(self, key: str, gang: Gang | None, members: int, now: float) -> None:
        self._pauses.pop(key, None)
        self._behind.pop(key, None)
        # One that has started has a deadline for its repair, which follows its pods.
        if gang and isinstance(lack := gang.blocked, Incomplete) and members >= _LARGE and not gang.group.peers:
            self._pauses[key] = _Pause(now + members * _SECONDS_A_POD, members + lack.size - lack.present)

    def put_off(self, key: str, members: int) -> bool:
        """Returns whether the gang, which now has this many members, can wait for the end of its pause."""
        if can_wait := key in self._pauses and members < self._pauses[key].full_at:
            self._behind[key] = None
        return can_wait

    def due(self, now: float) -> list[str]:
        return [key for key in self._behind if now >= self._pauses[key].until]
