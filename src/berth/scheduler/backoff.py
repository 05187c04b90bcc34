"""How long a gang that could not be bound waits before it is placed again."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

RETRY_SECONDS = 10
"""After a failure that cost no other gang anything."""

FIRST_SECONDS = 60
LONGEST_SECONDS = 3600
"""After a failure for which other gangs were evicted, the wait doubles from the first to the longest."""

_MEMORY_SECONDS = 2 * LONGEST_SECONDS


@dataclass
class Failures:
    changed: float = 0
    evicted: bool = False
    """Whether others were evicted for it since its last failure."""
    pause: float = 0
    until: float = 0
    """The end of that pause."""


class Backoff:
    """Records expire by age and not with a gang's pods, since a Job that is requeued has no pods for a moment."""

    def __init__(self) -> None:
        self._records: dict[str, Failures] = {}
        """By gang, the least recently changed first."""
        self._inherited: dict[str, float] = {}

    def costly(self) -> dict[str, Failures]:
        """The gangs for which others were evicted in vain. The next leader must not evict for them any sooner."""
        return {gang: replace(record) for gang, record in self._records.items() if record.pause}

    def inherit(self, records: Mapping[str, Failures]) -> None:
        self._records |= {
            gang: replace(records[gang]) for gang in sorted(records, key=lambda key: records[key].changed)
        }
        self._inherited = {gang: record.until for gang, record in records.items()}

    def inherited_wait(self, gang: str, now: float) -> float:
        """What is left of a pause that an earlier leader began."""
        return min(max(0, self._inherited.get(gang, 0) - now), LONGEST_SECONDS)

    def __contains__(self, gang: str) -> bool:
        return gang in self._records

    def evicted_for(self, gang: str, now: float) -> None:
        self._record(gang, now).evicted = True

    def failed(self, gang: str, now: float) -> float:
        """Returns the seconds to wait."""
        record = self._record(gang, now)
        if not record.evicted:
            return max(RETRY_SECONDS, self.inherited_wait(gang, now))
        record.evicted, record.pause = False, min(2 * record.pause or FIRST_SECONDS, LONGEST_SECONDS)
        record.until = now + record.pause
        return record.pause

    def _record(self, gang: str, now: float) -> Failures:
        records = self._records
        while records and records[oldest := next(iter(records))].changed < now - _MEMORY_SECONDS:
            del records[oldest]
        record = records[gang] = records.pop(gang, Failures())
        record.changed = now
        return record
