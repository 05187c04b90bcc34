"""The clock of a replay: jobs arrive, run for their duration and leave, and a scheduler decides the rest."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple, Protocol

from berth.model.calendar import StartEstimate
from berth.simulate.job import TraceJob
from berth.simulate.sizing import Pods


class Started(NamedTuple):
    job: int
    nodes: tuple[str, ...]
    """One for each pod, in the order of `Pods.each`."""
    gpus: float
    """A share, a MIG instance or a time slice counts as its part of the card."""
    cards: tuple[tuple[int, ...], ...]
    """The indices of each pod's GPUs on its node."""


class Evicted(NamedTuple):
    """It has left, and is back in the queue with its first submit time."""

    job: int


class Estimated(NamedTuple):
    """What it was told on arrival."""

    job: int
    estimate: StartEstimate


class Scheduler(Protocol):
    """Jobs go by their position in the trace."""

    def submit(self, index: int, job: TraceJob, pods: Pods) -> None: ...

    def finish(self, index: int) -> None: ...

    def decide(self, now: float) -> Iterable[Started | Evicted | Estimated]: ...

    def next_wake(self) -> float | None: ...


class Run(NamedTuple):
    start: float
    end: float
    nodes: tuple[str, ...]
    gpus: float
    cards: tuple[tuple[int, ...], ...]
    saved: float = 0
    """Of a run that was cut short, the seconds up to its last checkpoint."""


@dataclass(slots=True)
class Outcome:
    run: Run | None = None
    """The one that finished. None if the job can never run."""
    lost: tuple[Run, ...] = ()
    """Those that an eviction cut short."""
    timed_out: bool = False
    """Whether its time limit ended the last run."""
    estimate: StartEstimate | None = None

    @property
    def first_start(self) -> float:
        return next((run.start for run in (*self.lost, self.run) if run), inf)

    @property
    def saved(self) -> float:
        """The seconds of work that the last run did not have to repeat."""
        return sum(run.saved for run in self.lost)

    def wait(self, job: TraceJob) -> float | None:
        """By how much the job ended later than if it had run at once and undisturbed."""
        return self.run.start - job.submit - self.saved if self.run else None


def replay(
    jobs: Sequence[TraceJob],
    pods: Sequence[Pods | None],
    scheduler: Scheduler,
    on_finish: Callable[[], object] = lambda: None,
    checkpoint_every: float | None = None,
    give_up: Callable[[float], float] = lambda _: inf,
) -> list[Outcome]:
    """A job without pods is never submitted. At one instant, jobs leave, then jobs arrive, then the scheduler acts.

    `give_up` says when to stop if no job arrives or finishes after a given time.
    """
    outcomes = [Outcome() for _ in jobs]
    arrivals = sorted(((job.submit, index) for index, job in enumerate(jobs)), reverse=True)
    ends: list[tuple[float, int, int]] = []
    progress = max((job.submit for job in jobs), default=0)
    while True:
        wake = scheduler.next_wake()
        now = min(arrivals[-1][0] if arrivals else inf, ends[0][0] if ends else inf, inf if wake is None else wake)
        if now >= give_up(progress):
            for _, index, attempt in ends:
                outcomes[index].run = None if attempt == len(outcomes[index].lost) else outcomes[index].run
            return outcomes
        while ends and ends[0][0] <= now:
            _, index, attempt = heappop(ends)
            if attempt == len(outcomes[index].lost):
                scheduler.finish(index)
                progress = max(progress, now)
                on_finish()
        while arrivals and arrivals[-1][0] <= now:
            _, index = arrivals.pop()
            if its_pods := pods[index]:
                scheduler.submit(index, jobs[index], its_pods)
            else:
                on_finish()
        for event in scheduler.decide(now):
            outcome = outcomes[event.job]
            if isinstance(event, Started):
                remaining = max(0, jobs[event.job].duration - outcome.saved)
                limit = jobs[event.job].max_runtime or inf
                outcome.timed_out = remaining > limit
                outcome.run = Run(now, now + min(remaining, limit), event.nodes, event.gpus, event.cards)
                heappush(ends, (outcome.run.end, event.job, len(outcome.lost)))
            elif isinstance(event, Estimated):
                outcome.estimate = event.estimate
            elif outcome.run:
                saved = (now - outcome.run.start) // checkpoint_every * checkpoint_every if checkpoint_every else 0
                outcome.lost += (outcome.run._replace(end=now, saved=saved),)
                outcome.run = None
