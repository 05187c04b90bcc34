"""How long a gang will run, learnt from how long its like have."""

from bisect import bisect_right
from collections import deque
from collections.abc import Hashable
from math import inf

from berth.model.gang import SchedulingPolicy

_REMEMBERED = 256
"""Runs, of each kind."""

_MOST_KINDS = 4096

_ENOUGH = 4
"""With fewer runs that were as long as a gang is old, a wider kind is asked."""


class Lengths:
    def __init__(self) -> None:
        self._runs: dict[Hashable, deque[float]] = {}
        self._sorted: dict[Hashable, list[float]] = {}

    def __bool__(self) -> bool:
        return bool(self._runs)

    def add(self, policy: SchedulingPolicy, devices: int, seconds: float) -> None:
        """A run that has ended by itself."""
        for kind in dict.fromkeys(_kinds(policy, devices)):
            self._runs[kind] = runs = self._runs.pop(kind, None) or deque(maxlen=_REMEMBERED)
            runs.append(seconds)
            self._sorted.pop(kind, None)
        while len(self._runs) > _MOST_KINDS:
            del self._runs[stalest := next(iter(self._runs))]
            self._sorted.pop(stalest, None)

    def guess(self, policy: SchedulingPolicy, devices: int, age: float, quantile: float) -> float:
        """The whole length of a run that has lasted `age` so far. Infinite if no run has been seen to end."""
        if not self._runs:
            return inf
        few: list[float] = []
        for kind in filter(self._runs.__contains__, _kinds(policy, devices)):
            if kind not in self._sorted:
                self._sorted[kind] = sorted(self._runs[kind])
            runs = self._sorted[kind]
            shorter = bisect_right(runs, age)
            if len(runs) - shorter >= _ENOUGH:
                return runs[shorter + int(quantile * (len(runs) - shorter))]
            few = few or runs[shorter:]
        # Lengths have a heavy tail: of the runs that outlast all that were seen, half go on for as long again.
        return few[int(quantile * len(few))] if few else max(age, 1) / (1 - quantile)


def _kinds(policy: SchedulingPolicy, devices: int) -> list[Hashable]:
    """Narrowest first."""
    tenant, user = policy.tenant, policy.user
    return [(tenant, user, devices), *[(tenant, user)] * bool(user), (tenant, "", devices), (tenant,), ()]
