"""How long a hold may keep devices idle."""

from dataclasses import dataclass
from math import inf
from typing import NamedTuple

_FIRST_SECONDS = 3600
_PART_OF_WAIT = 0.1

_FIRM_WITHIN = 12 * 3600
"""A hold is *firm* if the max-runtimes of all in its way are up this soon. It does not lapse, so its gang's start can
be promised, and gangs that will have ended by then can fill it."""

FIRM_AFTER = 1
"""Seconds that a gang waits for a firm hold. Those that came with it have their turn first."""

_TO_TERMINATE = 600


def is_firm(ready: float, now: float) -> bool:
    return 0 < ready <= now + _FIRM_WITHIN


class SpentBudget(NamedTuple):
    """An `IdleBudget`, for the next leader. It is stored, so must not change."""

    size: int
    created: float
    first_held: float
    spent: float
    resumes: float

    def as_of(self, now: float) -> "IdleBudget":
        return IdleBudget(self.size, self.created, self.first_held, now, self.spent, resumes=self.resumes or -inf)


@dataclass
class IdleBudget:
    """A gang's size times an hour plus a tenth of its wait. Once that is spent the hold lapses, until it has doubled.

    Each hold can thus last twice as long as the one before, so a gang whose blockers ever end starts at last.
    """

    size: int
    created: float
    first_held: float
    counted: float = 0
    """The time up to which `spent` is counted."""
    spent: float = 0
    idle: int = 0
    """The devices that the hold has kept idle since then."""
    resumes: float = -inf
    firm_until: float = -inf

    def expect(self, ready: float, now: float) -> None:
        """`ready` is when the max-runtimes of the pods in the way are up, or 0 if they are all terminating."""
        if ready:
            self.firm_until = ready + _TO_TERMINATE if is_firm(ready, now) else -inf

    def count(self, now: float, idle: int) -> None:
        self.spent += self.idle * max(0, now - self.counted)
        self.counted, self.idle = max(now, self.counted), idle

    @property
    def runs_out(self) -> float:
        """If nothing changes."""
        rate = self.idle - self.size * _PART_OF_WAIT
        left = self.size * self._seconds(self.counted) - self.spent
        return max(self.counted + left / rate, self.firm_until) if rate > 0 else inf

    def stored(self, now: float) -> SpentBudget:
        spent = self.spent + self.idle * max(0, now - self.counted)
        return SpentBudget(self.size, self.created, self.first_held, spent, max(0, self.resumes))

    def lapse(self, now: float) -> None:
        self.count(now, 0)
        self.spent = min(self.spent, self.size * self._seconds(now))
        self.resumes = now + self._seconds(now) / _PART_OF_WAIT

    def _seconds(self, now: float) -> float:
        return _FIRST_SECONDS + max(0, now - self.created) * _PART_OF_WAIT
