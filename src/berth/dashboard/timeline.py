"""Places times on an axis, as percentages of its width."""

from collections.abc import Iterator
from datetime import UTC, datetime
from math import ceil
from typing import NamedTuple

_DAY = 86400
_STEPS = (5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, _DAY, 2 * _DAY, 7 * _DAY, 30 * _DAY, 90 * _DAY)
_MOST_TICKS = 7


class Span(NamedTuple):
    x: float
    width: float
    classes: str
    title: str


class Timeline(NamedTuple):
    start: float
    end: float

    def x(self, time: float) -> float:
        return round(100 * (min(max(time, self.start), self.end) - self.start) / (self.end - self.start), 2)

    def span(self, start: float, end: float, classes: str, title: str) -> Span:
        """However short, it is wide enough to see."""
        x = min(self.x(start), 99.6)
        return Span(x, max(round(self.x(end) - x, 2), 0.4), classes, title)

    def ticks(self) -> Iterator[tuple[float, str]]:
        step = next((each for each in _STEPS if (self.end - self.start) / each <= _MOST_TICKS), _STEPS[-1])
        for time in range(ceil(self.start / step) * step, ceil(self.end), step):
            moment = datetime.fromtimestamp(time, UTC)
            clock = f"{moment:%H:%M:%S}" if step < 60 else f"{moment:%H:%M}"
            yield self.x(time), clock if time % _DAY else f"{moment.day} {moment:%b}"
