"""The policies that a trace can be replayed under."""

import multiprocessing
import pickle
import signal
from collections.abc import Callable, Sequence
from functools import partial
from math import inf
from typing import NamedTuple

from berth.engine.actions.exposure import WAIT_FOR_CELLS
from berth.simulate.driver import EngineDriver
from berth.simulate.fleet import Fleet
from berth.simulate.job import TraceJob
from berth.simulate.matching import time_limit
from berth.simulate.quota import QuotaScheduler
from berth.simulate.replay import Outcome, replay
from berth.simulate.sizing import Pods, Sizer

_WORTH_A_PROCESS = 1000
"""Fewer jobs replay in less time than a second Python takes to start."""


class Policy(NamedTuple):
    name: str
    borrows: bool = True
    estimates: bool = False

    def __str__(self) -> str:
        return self.name if self.borrows or self == PRIVATE else f"{self.name} --no-borrow"


PRIVATE = Policy("private", borrows=False)


def run(
    jobs: Sequence[TraceJob],
    fleet: Fleet,
    policy: Policy,
    on_finish: Callable[[], object] = lambda: None,
    checkpoint_every: float | None = None,
) -> list[Outcome]:
    """An outcome for each job, in order."""
    sizer = Sizer(fleet)
    limits = [time_limit(job, fleet) for job in jobs]
    pods = [None if limit is None else sizer.pods(job) for job, limit in zip(jobs, limits, strict=True)]
    enforced = fleet.config.evicts or policy.name == "quota"
    jobs = [
        job._replace(max_runtime=limit if limit and enforced else 0) for job, limit in zip(jobs, limits, strict=True)
    ]
    if not policy.borrows:
        fleet = fleet.without_borrowing()
        pods = [None if job.gpus and job.tenant not in fleet.tenants else p for job, p in zip(jobs, pods, strict=True)]
    if policy.name == "quota":
        return replay(jobs, pods, QuotaScheduler(fleet), on_finish, checkpoint_every)
    if not policy.borrows:
        pods = [each if each and (each.fit_cells or not each.gpus) else None for each in pods]
    if policy.name == "private":
        return _each_alone(jobs, pods, fleet, on_finish, checkpoint_every)
    driver = EngineDriver(fleet, policy.estimates)
    return replay(jobs, pods, driver, on_finish, checkpoint_every, _give_up(jobs, fleet))


def run_all(
    jobs: Sequence[TraceJob],
    fleet: Fleet,
    policies: Sequence[Policy],
    on_finish: Callable[[], object] = lambda: None,
    checkpoint_every: float | None = None,
) -> dict[Policy, list[Outcome]]:
    """The first policy runs here and reports its progress. The others run meanwhile, in a second process."""
    first, *others = dict.fromkeys(policies)
    under = partial(run, jobs, fleet, checkpoint_every=checkpoint_every)
    if not others or len(jobs) < _WORTH_A_PROCESS:
        return {first: under(first, on_finish)} | {other: under(other) for other in others}
    pickled = pickle.dumps(under)  # The pool would do it on a thread, while this one fills the nodes' caches.
    with multiprocessing.get_context("spawn").Pool(1, _leave_interrupts_to_the_parent) as pool:
        pending = {other: pool.apply_async(_run_pickled, (pickled, other)) for other in others}
        return {first: under(first, on_finish)} | {other: each.get() for other, each in pending.items()}


def _run_pickled(under: bytes, policy: Policy) -> list[Outcome]:
    outcomes: list[Outcome] = pickle.loads(under)(policy)
    return outcomes


def _give_up(jobs: Sequence[TraceJob], fleet: Fleet) -> Callable[[float], float]:
    """A window that recurs never lets the clock stop, and would requeue for ever a job that outlasts the gaps."""
    if not (period := max((window.every for window in fleet.windows), default=0)):
        return lambda _: inf
    patience = 2 * period + max((job.duration for job in jobs), default=0) + WAIT_FOR_CELLS
    return lambda progress: max(progress, fleet.dates[-1]) + patience


def _leave_interrupts_to_the_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _each_alone(
    jobs: Sequence[TraceJob],
    pods: Sequence[Pods | None],
    fleet: Fleet,
    on_finish: Callable[[], object],
    checkpoint_every: float | None,
) -> list[Outcome]:
    outcomes = [Outcome() for _ in jobs]
    by_tenant: dict[str, list[int]] = {}
    for index, job in enumerate(jobs):
        if job.tenant in fleet.tenants:
            by_tenant.setdefault(job.tenant, []).append(index)
        else:
            on_finish()
    give_up = _give_up(jobs, fleet)
    for tenant, own in by_tenant.items():
        driver = EngineDriver(fleet.private(tenant))
        alone = replay([jobs[i] for i in own], [pods[i] for i in own], driver, on_finish, checkpoint_every, give_up)
        for index, outcome in zip(own, alone, strict=True):
            outcomes[index] = outcome
    return outcomes
