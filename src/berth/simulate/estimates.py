"""How near the starts that were foreseen came to the real ones."""

from collections import defaultdict, deque
from collections.abc import Sequence
from math import ceil
from statistics import fmean, median

from msgspec import Struct

from berth.simulate.job import TraceJob
from berth.simulate.replay import Outcome

_RECENT = 50
"""The baseline expects a job to wait for the mean of this many of its tenant's latest starts."""


class Errors(Struct):
    """Seconds between the expected start and the first real one."""

    median: float
    p90: float


class Accuracy(Struct):
    """Over the jobs that waited. One that was given no estimate counts as expected to start at once."""

    jobs: int
    exact: int
    error: Errors
    baseline_error: Errors
    with_latest: int
    past_latest: int


def accuracy_of(jobs: Sequence[TraceJob], outcomes: Sequence[Outcome]) -> Accuracy | None:
    ran = [(job, each.first_start, each.estimate) for job, each in zip(jobs, outcomes, strict=True) if each.run]
    started = deque(sorted(ran, key=lambda each: each[1]))
    recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))
    errors, baseline, margins = [], [], []
    for job, start, estimate in sorted(ran, key=lambda each: each[0].submit):
        while started and started[0][1] < job.submit:
            earlier, its_start, _ = started.popleft()
            recent[earlier.tenant].append(its_start - earlier.submit)
        if estimate and start > job.submit:
            errors.append(abs(start - (job.submit if estimate.expected is None else estimate.expected)))
            baseline.append(abs(start - job.submit - fmean(recent[job.tenant] or [0])))
            margins += [] if estimate.latest is None else [estimate.latest - start]
    if not errors:
        return None
    exact, late = sum(error < 1 for error in errors), sum(margin <= -1 for margin in margins)
    return Accuracy(len(errors), exact, _errors(errors), _errors(baseline), len(margins), late)


def _errors(seconds: list[float]) -> Errors:
    return Errors(median(seconds), sorted(seconds)[ceil(0.9 * len(seconds)) - 1])
