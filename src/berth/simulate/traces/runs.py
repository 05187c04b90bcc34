"""A scheduler's record of what ran, as the jobs that were submitted to it."""

from collections import Counter
from collections.abc import Hashable, Sequence
from math import isnan
from typing import NamedTuple

from berth.model.errors import BadInput
from berth.simulate.job import TraceJob, from_first_submit
from berth.simulate.table import Table


class RecordedRun(NamedTuple):
    job: TraceJob
    key: Hashable
    """The same for each attempt of one job."""
    interrupted: bool
    """Whether the scheduler or a node cut it short."""


def jobs_of(runs: Sequence[RecordedRun], notes: list[str]) -> list[TraceJob]:
    """An interrupted run is merged into the next attempt, since the replay decides for itself what is evicted."""
    jobs = [run.job for run in runs]
    unfinished: dict[Hashable, int] = {}
    merged = set()
    for index in sorted(range(len(runs)), key=lambda index: runs[index].job.submit):
        if (earlier := unfinished.pop(runs[index].key, None)) is not None:
            jobs[index] = jobs[index]._replace(submit=jobs[earlier].submit)
            merged.add(earlier)
        if runs[index].interrupted:
            unfinished[runs[index].key] = index
    if merged:
        notes.append(f"runs that were cut short and started again are replayed as their last attempt: {len(merged):,}")
    seen, kept = Counter[str](), []
    for job in (job for index, job in enumerate(jobs) if index not in merged):
        seen[job.id] += 1
        kept.append(job._replace(id=f"{job.id}#{seen[job.id]}") if seen[job.id] > 1 else job)
    return from_first_submit(kept)


def lengths(table: Table, starts: Sequence[float], ends: Sequence[float], notes: list[str]) -> list[float]:
    """An end that is NaN has not come yet."""
    latest = max(time for time in (*starts, *ends) if not isnan(time))
    if running := sum(map(isnan, ends)):
        notes.append(f"jobs that were still running are replayed up to the last time in the file: {running:,}")
    for row, start, end in zip(table.rows, starts, ends, strict=True):
        if end < start:
            raise BadInput(f"row {row.number}: it ends before it starts; correct it, or remove the row")
    return [(latest if isnan(end) else end) - start for start, end in zip(starts, ends, strict=True)]


def without(table: Table, dropped: Sequence[bool], what: str, notes: list[str]) -> Table:
    """`what` describes the rows that are dropped."""
    if all(dropped):
        raise BadInput(f"this has only {what}, so there is nothing to replay; export a longer period")
    if any(dropped):
        notes.append(f"{what} are left out: {sum(dropped):,}")
    return table._replace(rows=[row for row, drop in zip(table.rows, dropped, strict=True) if not drop])
