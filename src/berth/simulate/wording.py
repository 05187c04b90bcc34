"""A replay's figures as people read them, in the terminal and in the report alike."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from berth.model.config import EngineConfig
from berth.model.errors import quoted
from berth.simulate.estimates import Accuracy
from berth.simulate.fleet import Fleet
from berth.simulate.job import TraceJob
from berth.simulate.matching import time_limit
from berth.simulate.policies import Policy
from berth.simulate.summary import Figures, Summary

NOTHING = "-"

_MOST_NAMED = 5
_TEN_YEARS = 3650 * 86400
_UNITS = {"d": 86400, "h": 3600, "m": 60}


def duration(seconds: float) -> str:
    for unit, size in _UNITS.items():
        if abs(seconds) >= size:
            return f"{seconds / size:.1f}{unit}"
    return f"{round(seconds)}s"


def tenant_title(name: str) -> str:
    return name or "(none)"


COLUMNS: dict[str, Callable[[Figures], str]] = {
    "GPUs": lambda f: f"{f.gpus:,}",
    "jobs": lambda f: f"{f.jobs:,}",
    "mean wait": lambda f: duration(f.wait.mean) if f.wait else NOTHING,
    "p95": lambda f: duration(f.wait.p95) if f.wait else NOTHING,
    "worst": lambda f: duration(f.wait.worst) if f.wait else NOTHING,
    "mean excess": lambda f: duration(f.excess_wait.mean) if f.excess_wait else NOTHING,
    "worst excess": lambda f: duration(f.excess_wait.worst) if f.excess_wait else NOTHING,
    "allocated": lambda f: f"{f.allocation:.1%}",
    "evictions": lambda f: f"{f.evictions:,}",
    "lost GPU-h": lambda f: f"{f.lost_gpu_hours:,.1f}",
    "tight gangs": lambda f: f"{f.gangs.tight}/{f.gangs.jobs}" if f.gangs.jobs else NOTHING,
}


def row(title: str, figures: Figures) -> list[str]:
    return [title, *(column(figures) for column in COLUMNS.values())]


def tenant_table(summary: Summary) -> list[list[str]]:
    tenants = (row(tenant_title(name), figures) for name, figures in summary.tenants.items())
    return [["tenant", *COLUMNS], *tenants, row("all", summary.overall)]


def headline(policy: Policy, summary: Summary) -> str:
    overall = summary.overall
    ran = (
        f"{policy}: {overall.jobs - overall.never_ran:,} of {overall.jobs:,} jobs ran, in {duration(summary.seconds)}."
    )
    never = Counter({name: each.never_ran for name, each in summary.tenants.items() if each.never_ran})
    unable = f" Those that can never run: {_listed(never)}." if never else ""
    idle = f" {summary.idle_while_waiting_gpu_hours:,.1f} GPU-hours stood idle while a job that would fit waited."
    late = Counter({name: each.timed_out for name, each in summary.tenants.items() if each.timed_out})
    ended = f" Those that their time limit ended: {_listed(late)}." if late else ""
    return ran + unable + ended + idle + (_accuracy(summary.estimates) if summary.estimates else "")


def _accuracy(each: Accuracy) -> str:
    own, plain = (
        f"{duration(errors.median)} (p90 {duration(errors.p90)})" for errors in (each.error, each.baseline_error)
    )
    return (
        f" For the {each.jobs:,} jobs that waited, the expected start was out by a median of {own}, against {plain} "
        f"for the tenant's recent mean wait. "
        f"{each.with_latest:,} had a latest start, and {each.past_latest:,} passed it."
    )


def doubts(jobs: Sequence[TraceJob], fleet: Fleet, policy: Policy) -> Iterator[str]:
    """What may make the result other than was meant."""
    fate = "only borrow" if policy.borrows else "only borrow, which this policy forbids"
    if not fleet.tenants:
        yield f"the cluster has no VirtualCluster, so jobs can {fate}"
    elif strangers := Counter(job.tenant for job in jobs if job.tenant not in fleet.tenants):
        yield f"jobs whose tenant names no virtual cluster can {fate}: {_listed(strangers)}"
    if refused := Counter(job.tenant for job in jobs if time_limit(job, fleet) is None):
        yield f"jobs that ask for more than their tenant's jobs.maxRuntime never start: {_listed(refused)}"
    if policy.name == "quota" and fleet.config != EngineConfig():
        yield "--hold-after and --no-evict tune Berth's engine, and change nothing under quota"
    if policy.name == "quota" and fleet.dates:
        yield "under quota, guarantees stay as they are at the start, and there is no maintenance"
    elif fleet.dates and fleet.dates[0] > _TEN_YEARS + max(job.submit for job in jobs):
        yield "the cluster's dates are long after the trace, whose times count from 1970; give submit as dates"
    if not any(job.duration for job in jobs):
        yield "the trace gives no job a duration, so none waits for long"


def _listed(jobs: Counter[str]) -> str:
    named = (f"{count:,} of {quoted(name) if name else 'no tenant'}" for name, count in jobs.most_common(_MOST_NAMED))
    return ", ".join(named) + (", and more" if len(jobs) > _MOST_NAMED else "")
