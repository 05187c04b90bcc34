"""How long a gang that could not be bound waits before it is placed again."""

from dataclasses import dataclass

RETRY_SECONDS = 10
"""After a failure that cost no other gang anything."""

FIRST_SECONDS = 60
LONGEST_SECONDS = 3600
"""After a failure for which other gangs were evicted, the wait doubles from the first to the longest."""

_MEMORY_SECONDS = 2 * LONGEST_SECONDS


@dataclass
class _Record:
    changed: float = 0
    evicted: bool = False
    """Whether others were evicted for it since its last failure."""
    pause: float = 0


class Backoff:
    """Records expire by age and not with a gang's pods, since a Job that is requeued has no pods for a moment."""

    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}
        """By gang, the least recently changed first."""

    def __contains__(self, gang: str) -> bool:
        return gang in self._records

    def evicted_for(self, gang: str, now: float) -> None:
        self._record(gang, now).evicted = True

    def failed(self, gang: str, now: float) -> float:
        """Returns the seconds to wait."""
        record = self._record(gang, now)
        if not record.evicted:
            return RETRY_SECONDS
        record.evicted, record.pause = False, min(2 * record.pause or FIRST_SECONDS, LONGEST_SECONDS)
        return record.pause

    def _record(self, gang: str, now: float) -> _Record:
        records = self._records
        while records and records[oldest := next(iter(records))].changed < now - _MEMORY_SECONDS:
            del records[oldest]
        record = records[gang] = records.pop(gang, _Record())
        record.changed = now
        return record
