"""Keeps `activeDeadlineSeconds` running through Berth's suspensions, since a controller starts it afresh on resuming.

The time of its first start is noted on the workload, and its spec is left alone until the time is up.
"""

from collections.abc import Iterator

from berth.cache.lineage import is_stopping, parent_of
from berth.cache.owners import OwnerCache
from berth.translate.objects import names
from berth.translate.objects.core import seconds
from berth.translate.workloads.operators.base import Workload, number


def starts_to_note(owners: OwnerCache, suspended: Workload) -> Iterator[tuple[Workload, str]]:
    """The parts of a workload that have a deadline and no note yet, each with its note."""
    for item in owners.workloads.values():
        deadline, family = item.deadline, (each.identity for each in _with_ancestors(owners, item))
        if deadline and not _first_start(item) and suspended.identity in family:
            yield item, f"{deadline.since:.0f}/{deadline.attempt}"


def is_overdue(item: Workload, now: float) -> bool:
    deadline, since = item.deadline, _first_start(item)
    if not deadline or not since or is_stopping(item):
        return False
    # From its own deadline onwards, the controller needs no help.
    return since + deadline.seconds <= now < deadline.since + deadline.seconds


def is_paused_by_user(owners: OwnerCache, item: Workload) -> bool:
    """That does start the deadline afresh, as it would without Berth."""
    *_, outermost = _with_ancestors(owners, item)
    marks = outermost.metadata.annotations
    return outermost.suspended and names.REQUEUED_FOR not in marks and names.WAITS_FOR_QUOTA not in marks


def _first_start(item: Workload) -> float:
    """0 if there is no note, or if it is of an earlier attempt or came with a copy of another workload."""
    meta, deadline = item.metadata, item.deadline
    since, _, attempt = meta.annotations.get(names.STARTED, "").partition("/")
    if not deadline or number(attempt) != deadline.attempt or not (since.isdecimal() and len(since) < 12):
        return 0
    return int(since) if int(since) >= seconds(meta.creation_timestamp) else 0


def _with_ancestors(owners: OwnerCache, item: Workload) -> Iterator[Workload]:
    """At most a Job, its JobSet and their TrainJob. The limit also ends a cycle of owners."""
    each: Workload | None = item
    for _ in range(3):
        if each:
            yield each
            each = parent_of(owners, each)
