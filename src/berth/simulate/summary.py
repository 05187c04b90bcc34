"""What a replay comes to, for each tenant and for all."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from math import ceil
from statistics import fmean
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType

from berth.model.calendar import StartEstimate
from berth.model.topology import path_of
from berth.simulate.estimates import Accuracy, accuracy_of
from berth.simulate.fleet import Fleet
from berth.simulate.idle import idle_while_waiting
from berth.simulate.job import TraceJob
from berth.simulate.policies import Policy
from berth.simulate.replay import Outcome, Run

HOUR = 3600


class Waits(Struct):
    """Seconds from submit to the start of the run that finished, less the work that checkpoints had saved."""

    mean: float
    p95: float
    worst: float


class Excess(Struct):
    """A job's wait less its wait in the private cluster, over the jobs that run under both."""

    jobs: int
    mean: float
    worst: float
    private_mean_wait: float


class Gangs(Struct):
    """Jobs of several pods."""

    jobs: int
    tight: int
    """Those in as few of the narrowest domains as an empty cluster would allow."""
    within: dict[str, int]
    """By the narrowest level at which one domain held the gang."""


class Figures(Struct):
    jobs: int
    never_ran: int
    timed_out: int
    """Those that their time limit ended."""
    gpus: float
    """Those guaranteed to a tenant; overall, the cluster's."""
    wait: Waits | None
    excess_wait: Excess | None
    gpu_hours: float
    """With those that were lost."""
    allocation: float
    """The part of the whole cluster's GPU time, from the first submit to the last end."""
    evictions: int
    lost_gpu_hours: float
    gangs: Gangs


class Summary(Struct):
    policy: str
    borrowing: bool
    seconds: float
    idle_while_waiting_gpu_hours: float
    overall: Figures
    tenants: dict[str, Figures]
    estimates: Accuracy | UnsetType | None = UNSET


class JobResult(Struct):
    id: str
    tenant: str
    submit: float
    start: float | None
    end: float | None
    evictions: int
    expected: float | UnsetType | None = UNSET
    """The start that it was given on arrival, as is `latest`."""
    latest: float | UnsetType | None = UNSET


class _Record(NamedTuple):
    job: TraceJob
    outcome: Outcome
    private: Outcome


def job_results(jobs: Sequence[TraceJob], outcomes: Sequence[Outcome], estimates: bool = False) -> list[JobResult]:
    def result(job: TraceJob, outcome: Outcome) -> JobResult:
        run, estimate = outcome.run, (outcome.estimate or StartEstimate()) if estimates else (UNSET, UNSET)
        return JobResult(
            job.id, job.tenant, job.submit, run and run.start, run and run.end, len(outcome.lost), *estimate
        )

    return list(map(result, jobs, outcomes))


def summarise(
    jobs: Sequence[TraceJob], fleet: Fleet, policy: Policy, outcomes: Sequence[Outcome], private: Sequence[Outcome]
) -> Summary:
    first = min(job.submit for job in jobs)
    seconds = max((outcome.run.end for outcome in outcomes if outcome.run), default=first) - first
    records = list(map(_Record, jobs, outcomes, private))
    by_tenant: dict[str, list[_Record]] = {}
    for record in records:
        by_tenant.setdefault(record.job.tenant, []).append(record)
    network, capacity = _Network(fleet), fleet.gpus * seconds / HOUR
    return Summary(
        policy.name,
        policy.borrows,
        seconds,
        idle_while_waiting(jobs, fleet, outcomes) / HOUR,
        _figures(records, fleet.gpus, capacity, network),
        {
            name: _figures(by_tenant[name], fleet.guaranteed_cards(name), capacity, network)
            for name in sorted(by_tenant)
        },
        accuracy_of(jobs, outcomes) if policy.estimates else UNSET,
    )


class _Network:
    def __init__(self, fleet: Fleet) -> None:
        self._levels = fleet.levels
        self._paths = {name: path_of(fleet.levels, host.labels) for name, host in fleet.nodes.items()}
        sizes: Counter[object] = Counter()
        for name, host in fleet.nodes.items():
            sizes[self._narrowest(name)] += len(host.devices.gpus)
        self._most_gpus = list(accumulate(sorted(sizes.values(), reverse=True)))
        """That one, two, three... domains hold."""

    def is_tight(self, run: Run) -> bool:
        devices = sum(map(len, run.cards))
        return len(set(map(self._narrowest, run.nodes))) <= bisect_left(self._most_gpus, devices) + 1

    def level_holding(self, run: Run) -> str:
        paths = {self._paths[host] for host in run.nodes}
        for depth in reversed(range(len(self._levels))):
            if len({path[: depth + 1] for path in paths}) == 1 and all(path[depth] for path in paths):
                return self._levels[depth].name
        return "cluster"

    def _narrowest(self, host: str) -> object:
        return self._paths[host] if any(self._paths[host]) else host


def _figures(records: Sequence[_Record], gpus: float, capacity: float, network: _Network) -> Figures:
    runs = [outcome.run for _, outcome, _ in records if outcome.run]
    lost = [run for _, outcome, _ in records for run in outcome.lost]
    waits = sorted(wait for job, outcome, _ in records if (wait := outcome.wait(job)) is not None)
    gangs = [run for run in runs if len(run.nodes) > 1]
    gpu_hours = _gpu_hours(runs) + _gpu_hours(lost)
    return Figures(
        jobs=len(records),
        never_ran=len(records) - len(runs),
        timed_out=sum(outcome.timed_out for _, outcome, _ in records),
        gpus=gpus,
        wait=Waits(fmean(waits), waits[ceil(0.95 * len(waits)) - 1], waits[-1]) if waits else None,
        excess_wait=_excess(records),
        gpu_hours=gpu_hours,
        allocation=gpu_hours / capacity if capacity else 0.0,
        evictions=len(lost),
        lost_gpu_hours=sum(run.gpus * (run.end - run.start - run.saved) for run in lost) / HOUR,
        gangs=Gangs(len(gangs), sum(map(network.is_tight, gangs)), dict(Counter(map(network.level_holding, gangs)))),
    )


def _excess(records: Sequence[_Record]) -> Excess | None:
    waits = ((here.wait(job), alone.wait(job)) for job, here, alone in records)
    both = [(wait, private) for wait, private in waits if wait is not None and private is not None]
    if not both:
        return None
    excess = [wait - private for wait, private in both]
    return Excess(len(both), fmean(excess), max(excess), fmean(private for _, private in both))


def _gpu_hours(runs: Sequence[Run]) -> float:
    return sum(run.gpus * (run.end - run.start) for run in runs) / HOUR
