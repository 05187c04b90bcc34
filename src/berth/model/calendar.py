"""Things that happen at a date: maintenance windows, and the starts that are foreseen for waiting gangs."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, inf
from typing import NamedTuple

from berth.model.node_info import NodeInfo
from berth.model.node_rules import Requirement

_PERIODS_SEARCHED = 64


@dataclass(frozen=True, slots=True)
class Window:
    """A time during which some nodes run none of Berth's gangs."""

    name: str
    selector: tuple[tuple[str, str], ...]
    """The labels of its nodes. With none, it is for every node."""
    start: float
    duration: int
    every: int = 0
    """Seconds from one start to the next, or 0 if it happens once."""

    def opens(self, now: float) -> float:
        """The start of the occurrence that is open or is next. Infinite if the last is over."""
        if now < self.start + self.duration:
            return self.start
        return self.start + ((now - self.start - self.duration) // self.every + 1) * self.every if self.every else inf

    def selects(self, node: NodeInfo) -> bool:
        return all(node.labels.get(key) == value for key, value in self.selector)

    @property
    def other_nodes(self) -> tuple[tuple[Requirement, ...], ...]:
        """Alternatives, as in node affinity."""
        return tuple((Requirement(key, "NotIn", (value,)),) for key, value in self.selector)


def longest_gap(recurring: Sequence[Window]) -> float:
    """The longest time for which none of them is open, once all have begun."""
    now = max(window.start for window in recurring)
    last, longest = now + _PERIODS_SEARCHED * min(window.every for window in recurring), 0.0
    while now < last:
        first = min(recurring, key=lambda window: window.opens(now))
        longest, now = max(longest, first.opens(now) - now), ceil(first.opens(now) + first.duration)
    return longest


class StartEstimate(NamedTuple):
    expected: float | None = None
    latest: float | None = None
    """Known only where everything in the way has a max-runtime."""
