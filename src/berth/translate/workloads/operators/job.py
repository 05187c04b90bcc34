"""Job: how many pods it runs at once, and which pods it would create.

A Job can be a part of a larger workload, so a pod can have both. Whether a Job alone is a gang depends on its pods'
annotations, and is settled as each pod is read.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import count, islice
from typing import Any, ClassVar

from msgspec import field

from berth.model.errors import BadInput, quoted
from berth.translate.objects import names
from berth.translate.objects.core import Condition, Metadata, Owner, Part, Pod, Template
from berth.translate.objects.scheduling import Scheduling
from berth.translate.workloads.operators.base import Deadline, PodSetSpec, Workload, deadline_of
from berth.translate.workloads.spec.annotations import MAX_PODS

_MODES = ("Indexed", "NonIndexed")


class _PodFailurePolicy(Part):
    rules: list[dict[str, Any]] = []


class _Spec(Part):
    template: Template = field(default_factory=Template)
    parallelism: int = 1
    completions: int | None = None
    completion_mode: str = "NonIndexed"
    suspend: bool = False
    active_deadline_seconds: int | None = None
    backoff_limit: int = 6
    backoff_limit_per_index: int | None = None
    pod_failure_policy: _PodFailurePolicy | None = None
    scheduling: Scheduling | None = None


class _Status(Part):
    start_time: str | None = None
    succeeded: int = 0
    completed_indexes: str = ""
    failed_indexes: str = ""
    conditions: list[Condition] = []


class Job(Workload):
    KIND: ClassVar = "Job"
    SUSPEND: ClassVar = ("suspend",)

    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @classmethod
    def owner_of(cls, pod: Pod) -> str | None:
        return owner.name if (owner := owning_job(pod)) else None

    @property
    def suspended(self) -> bool:
        return self.spec.suspend

    @property
    def suspending(self) -> bool:
        return self.spec.suspend and not self.has_condition("Suspended")

    @property
    def finished(self) -> bool:
        return self.has_condition("Complete") or self.has_condition("Failed")

    @property
    def inherited(self) -> object:
        meta, spec = self.metadata, self.spec
        # That one changes with each failure in a sweep, which may have thousands of pods.
        annotations = {key: text for key, text in meta.annotations.items() if key != names.LAST_LINES}
        return self.identity, annotations, meta.labels, spec.parallelism, spec.completions, spec.scheduling

    @property
    def retries(self) -> int | None:
        return self.spec.backoff_limit if self.spec.backoff_limit_per_index is None else None

    @property
    def deadline(self) -> Deadline | None:
        return deadline_of(self.spec.active_deadline_seconds, self.status.start_time)

    @property
    def failure_rules(self) -> list[dict[str, Any]]:
        return self.spec.pod_failure_policy.rules if self.spec.pod_failure_policy else []

    def has_condition(self, name: str) -> bool:
        return any(each.type == name and each.status == "True" for each in self.status.conditions)

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        size = pods_wanted(self)
        return [PodSetSpec(self.metadata.name, "spec.template", self.spec.template, size)] if size else []


def check_job(job: Job) -> None:
    spec = job.spec
    if not 0 <= spec.parallelism <= MAX_PODS:
        raise BadInput(
            f"spec.parallelism: {spec.parallelism} will not do; write a number from 0 to the limit of {MAX_PODS}"
        )
    if spec.completions is not None and spec.completions < 0:
        raise BadInput(f"spec.completions: {spec.completions} is negative; write 0 or more")
    if spec.completion_mode not in _MODES:
        raise BadInput(f"spec.completionMode: {quoted(spec.completion_mode)} is unknown; use {' or '.join(_MODES)}")


def is_indexed(job: Job) -> bool:
    return job.spec.completion_mode == "Indexed"


def is_sweep(job: Job) -> bool:
    """Whether its pods run in turns, and so cannot be counting on each other."""
    return (job.spec.completions or 0) > job.spec.parallelism


def owning_job(pod: Pod) -> Owner | None:
    for owner in pod.metadata.owner_references:
        if owner.kind == "Job" and owner.api_version in ("batch/v1", ""):
            return owner
    return None


def completion_index(pod: Pod) -> int | None:
    text = pod.metadata.annotations.get(names.COMPLETION_INDEX) or pod.metadata.labels.get(names.COMPLETION_INDEX, "")
    return int(text) if re.fullmatch(r"[0-9]{1,10}", text) else None


def failed_indexes(job: Job) -> int:
    """How many have used up their own retries."""
    return sum(map(len, _indexes(job.status.failed_indexes)))


def finished_pods(job: Job) -> int:
    """How many pods have ended and will not be replaced, whether or not their objects still exist."""
    return job.status.succeeded + failed_indexes(job)


def pods_at_once(job: Job) -> int:
    """How many pods the Job runs when it starts."""
    return min(job.spec.parallelism, job.spec.completions or job.spec.parallelism)


def pods_wanted(job: Job) -> int:
    """How many pods the Job controller keeps running now."""
    if job.finished:
        return 0
    if job.spec.completions is None:
        return max(0, job.spec.parallelism - finished_pods(job))
    return max(0, min(job.spec.parallelism, job.spec.completions - finished_pods(job)))


def lacks_pods(job: Job, pods: Collection[Pod]) -> bool:
    """Whether its controller is going to make another. Without `completions`, it makes none after a success."""
    is_draining = job.spec.completions is None and job.status.succeeded
    return not is_draining and pods_wanted(job) > sum(pod.active for pod in pods)


def pods_to_create(job: Job, active: Collection[Pod]) -> Iterator[Pod]:
    """What the Job controller would add to the pods that it has. Names may still need to be made unique."""
    present = set(map(completion_index, active))
    missing = (index for index in _open_indexes(job) if index not in present)
    return (_pod(job, index) for index in islice(missing, max(0, pods_wanted(job) - len(active))))


def first_pod(job: Job) -> Pod:
    return _pod(job, 0)


def _pod(job: Job, index: int) -> Pod:
    meta, template = job.metadata, job.spec.template
    annotations = template.metadata.annotations
    return Pod(
        Metadata(
            name=f"{meta.name}-{index}",
            namespace=meta.namespace,
            labels={**names.job_labels(meta.name), **template.metadata.labels},
            annotations={**annotations, names.COMPLETION_INDEX: str(index)} if is_indexed(job) else annotations,
            owner_references=[Owner("batch/v1", "Job", meta.name, meta.uid)],
        ),
        template.spec,
    )


def _open_indexes(job: Job) -> Iterator[int]:
    start = 0
    closed = _indexes(job.status.completed_indexes) + _indexes(job.status.failed_indexes)
    for run in sorted(closed, key=lambda run: run.start):
        yield from range(start, run.start)
        start = max(start, run.stop)
    yield from count(start)


def _indexes(text: str) -> list[range]:
    """Parse a list like `1,3-5`."""
    runs = re.findall(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", text)
    return [range(int(first), int(last or first) + 1) for first, last in runs]
