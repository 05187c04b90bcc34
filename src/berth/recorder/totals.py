"""Adds runs up, by period and by whose they are."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from math import inf
from typing import NamedTuple, TypeAlias

from berth.translate.history.runs import GangRun

HOUR, DAY = 3600, 86400

Key: TypeAlias = tuple[str, str, str, str, str]
"""A value for each of `reports.DIMENSIONS`."""


class Amounts(NamedTuple):
    device_ms: int = 0
    evicted_device_ms: int = 0
    runs: int = 0
    wait_ms: int = 0


class Totals:
    """Periods are `step` seconds long, and counted from `origin`. The time outside `since` to `until` is left out."""

    def __init__(self, step: int, since: float = 0, until: float = inf, origin: int = 0) -> None:
        self._step, self._since, self._until, self._origin = step, since, until, origin
        self._amounts: dict[tuple[int, Key], list[int]] = defaultdict(lambda: [0, 0, 0, 0])
        self._rates: dict[Key, dict[int, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0]))
        """Changes in what each whole period gets, so that a long run costs no more than a short one."""

    def add(self, run: GangRun, now: float, sign: int = 1) -> None:
        owner, step = (run.namespace, run.note.team, run.note.user), self._step
        if self._since <= run.started < self._until and any(pod.note.devices for pod in run.pods):
            wait = round(1000 * max(0, run.started - run.queued))
            amounts = self._amounts[self._period_of(run.started), (*owner, run.type, run.note.standing)]
            amounts[2:] = amounts[2] + sign, amounts[3] + sign * wait
        for span in run.spans(now):
            start, end, key = (
                max(span.start, self._since),
                min(span.end, self._until),
                (*owner, span.type, span.standing),
            )
            if start >= end:
                continue
            first, last = self._period_of(start), self._period_of(end)
            parts = [(self._amounts[first, key], min(end, first + step) - start)]
            if last > first:
                rates = self._rates[key]
                parts += (self._amounts[last, key], end - last), (rates[first + step], step), (rates[last], -step)
            for amounts, seconds in parts:
                device_ms = sign * round(1000 * span.devices * seconds)
                amounts[0] += device_ms
                amounts[1] += device_ms * span.evicted

    def __iter__(self) -> Iterator[tuple[int, Key, Amounts]]:
        """A period and key can come twice."""
        for (start, key), amounts in self._amounts.items():
            if any(amounts):
                yield start, key, Amounts(*amounts)
        for key, changes in self._rates.items():
            starts, used, evicted = sorted(changes), 0, 0
            for start, following in pairwise(starts):
                used, evicted = used + changes[start][0], evicted + changes[start][1]
                for each in range(start, following, self._step) if used or evicted else ():
                    yield each, key, Amounts(used, evicted)

    def _period_of(self, moment: float) -> int:
        return self._origin + int((moment - self._origin) // self._step) * self._step
