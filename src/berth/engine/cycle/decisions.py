"""What the engine asks of its shell."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TypeAlias

from berth.engine.state.assignment import Assignment


@dataclass(frozen=True, slots=True)
class Start:
    """Bind these pods. The engine counts them as bound already, so no later decision waits for the binds.

    Unlike claims that share a node are fitted one after another, so one may still have no `allocation`. The shell must
    then take the gang back.
    """

    gang: str
    assignments: tuple[Assignment, ...]

    @property
    def at(self) -> float:
        return self.assignments[0].started


class Cause(StrEnum):
    """The values are public: they label the metric of evictions."""

    RECLAIM = "reclaim"
    """The owner needs the devices."""
    HURRY = "hurry"
    """As for a reclaim, but the pods are terminating already."""
    PRIORITY = "priority"
    DEPARTMENT = "department"
    """A department uses less than the sum of its guarantees, and one of its teams needs the devices."""
    OVERTIME = "overtime"
    BROKEN = "broken"
    """The gang has lost members, and cannot be made whole where it is."""
    IDLE = "idle"
    """It has left its GPUs unused for longer than its tenant allows, and another gang waits for them."""
    MAINTENANCE = "maintenance"

    @property
    def is_urgent(self) -> bool:
        """Whether a disruption budget or a grace period can delay it only by the notice."""
        return self not in (Cause.PRIORITY, Cause.DEPARTMENT)

    @property
    def is_final(self) -> bool:
        """Whether the workload ends. Otherwise it is requeued."""
        return self in (Cause.OVERTIME, Cause.IDLE)


@dataclass(frozen=True, slots=True)
class Evict:
    """End these pods. They keep their room until they are reported gone."""

    gang: str
    uids: tuple[str, ...]
    cause: Cause
    for_gang: str | None
    at: float
    in_the_way: bool = True
    """False if `for_gang` need not wait for it, having taken only its cells or the room that it kept for a member."""


Decision: TypeAlias = Start | Evict
