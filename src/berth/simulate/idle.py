"""Measures the GPU time that stood idle while a job that would fit waited, from a finished replay's runs alone."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from berth.simulate.bins import Bins, Spot
from berth.simulate.fleet import Fleet
from berth.simulate.job import TraceJob
from berth.simulate.replay import Outcome, Run
from berth.simulate.sizing import Pods, Sizer


class _Change(NamedTuple):
    time: float
    sign: int
    """1 when a wait or a run begins, and -1 when it ends."""
    pods: Pods
    run: Run | None
    """None for a wait."""


def idle_while_waiting(jobs: Sequence[TraceJob], fleet: Fleet, outcomes: Sequence[Outcome]) -> float:
    """In GPU-seconds. Guarantees, limits and holds are ignored, since what they cost is what is being measured."""
    bins = Bins(fleet)
    rows = {node.name: row for row, node in enumerate(bins.nodes)}
    waiting: Counter[Pods] = Counter()
    total = 0.0
    for change, following in pairwise(sorted(_changes(jobs, fleet, outcomes), key=lambda change: change.time)):
        if change.run:
            for requirements, node, cards in zip(change.pods.each(), change.run.nodes, change.run.cards, strict=False):
                bins.charge(requirements, Spot(rows[node], list(cards)), change.sign)
        elif change.pods.gpus:
            waiting[change.pods] += change.sign
            if not waiting[change.pods]:
                del waiting[change.pods]
        if waiting and following.time > change.time:
            total += _usable_gpus(bins, waiting) * (following.time - change.time)
    return total


def _changes(jobs: Sequence[TraceJob], fleet: Fleet, outcomes: Sequence[Outcome]) -> Iterator[_Change]:
    sizer = Sizer(fleet)
    for job, outcome in zip(jobs, outcomes, strict=True):
        if outcome.run and (pods := sizer.pods(job)):
            queued = job.submit
            for run in (*outcome.lost, outcome.run):
                if run.start > queued:
                    yield from (_Change(queued, 1, pods, None), _Change(run.start, -1, pods, None))
                yield from (_Change(run.start, 1, pods, run), _Change(run.end, -1, pods, run))
                queued = run.end


def _usable_gpus(bins: Bins, waiting: Iterable[Pods]) -> float:
    """The free GPUs that any one of these jobs could be started on. Each counts once."""
    free = bins.free_parts()
    idle = int((free == 1).sum())
    usable = np.zeros(free.shape, bool)
    for pods in waiting:
        if (pods.sets[0].requirements.gpus.shares or pods.gpus <= idle) and bins.choose(pods, bins.free_gpus):
            smallest = pods.sets[-1].requirements
            usable |= bins.cards_with_room(smallest) & (bins.slots(smallest) > 0)[:, None]
    return float((free * bins.parts)[usable].sum())
