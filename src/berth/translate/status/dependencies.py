"""The Jobs that a suspended Job waits for, as `berth submit --after` records them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from berth.model.reasons import Reason
from berth.translate.history.notes import plain
from berth.translate.objects import names
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job


class Dependency(NamedTuple):
    name: str
    uid: str = ""
    """Without one, any Job of that name will do."""


class Fate(StrEnum):
    UNFINISHED = "has not finished"
    SUCCEEDED = "has succeeded"
    FAILED = "has failed"
    DELETED = "was deleted before it was seen to succeed"
    UNKNOWN = "does not exist"


@dataclass(frozen=True)
class WaitingForJob(Reason):
    code = "WaitingForJob"
    jobs: tuple[str, ...]

    def __str__(self) -> str:
        return f"It joins the queue once {' and '.join(self.jobs)} {'have' if self.jobs[1:] else 'has'} succeeded."


@dataclass(frozen=True)
class DependencyFailed(Reason):
    code = "DependencyFailed"
    job: str
    fate: Fate

    def __str__(self) -> str:
        return f"It never ran: it was to follow {self.job}, which {self.fate}."


def write_dependencies(dependencies: Iterable[Dependency]) -> str:
    return ",".join("/".join(filter(None, each)) for each in dependencies)


def dependencies_of(workload: Workload) -> list[Dependency]:
    entries = filter(None, map(str.strip, workload.metadata.annotations.get(names.AFTER, "").split(",")))
    return [Dependency(*plain(each).split("/", 1)) for each in entries] if isinstance(workload, Job) else []


def fate_of(dependency: Dependency, job: Job | None) -> Fate:
    """`job` is the one that has its name now."""
    if not job or dependency.uid not in ("", job.metadata.uid):
        return Fate.DELETED if dependency.uid else Fate.UNKNOWN
    if job.has_condition("Complete"):
        return Fate.SUCCEEDED
    return Fate.FAILED if job.finished else Fate.UNFINISHED


def why_held(job: Job, fate: Callable[[Dependency], Fate]) -> WaitingForJob | DependencyFailed | None:
    fates = {each.name: fate(each) for each in dependencies_of(job)}
    for name, each in fates.items():
        if each not in (Fate.UNFINISHED, Fate.SUCCEEDED):
            return DependencyFailed(name, each)
    unfinished = tuple(name for name, each in fates.items() if each is Fate.UNFINISHED)
    return WaitingForJob(unfinished) if unfinished else None
