"""A Volcano Job, as the pods and the PodGroup that its controller makes. Only `berth plan` has to do that itself."""

from collections.abc import Collection, Iterator
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from berth.model.errors import BadInput, quoted
from berth.translate.objects.core import LabelSelector, Metadata, Object, Owner, Part, Pod, Template
from berth.translate.workloads.compat import volcano
from berth.translate.workloads.operators.base import counted
from berth.translate.workloads.spec.annotations import stated

GROUP = "batch.volcano.sh"
JOB_NAME = "volcano.sh/job-name"

_PARTITION = "volcano.sh/partition-id"
_PASSED_ON = tuple(
    f"volcano.sh/{key}"
    for key in ("preemptable", "cooldown-time", "revocable-zone", "jdb-min-available", "jdb-max-unavailable")
)
_OVER = ("Aborting", "Aborted", "Completing", "Completed", "Terminating", "Terminated", "Failed")


class _Partitions(Part):
    partition_size: int
    total_partitions: int | None = None
    min_partitions: int = 0
    network_topology: volcano.Topology | None = None


class _Task(Part):
    name: str = ""
    replicas: int = 0
    min_available: int | None = None
    topology_policy: str = ""
    partition_policy: _Partitions | None = None
    template: Template = msgspec.field(default_factory=Template)

    @property
    def least(self) -> int:
        if self.min_available is not None:
            return self.min_available
        policy = self.partition_policy
        return policy.min_partitions * policy.partition_size if policy and policy.min_partitions else self.replicas


class _Volume(Part):
    volume_claim_name: str = ""


class _Spec(Part):
    min_available: int = 0
    queue: str = ""
    priority_class_name: str = ""
    network_topology: volcano.Topology | None = None
    tasks: list[_Task] = []
    volumes: list[_Volume] = []


class _State(Part):
    phase: str = ""


class _Status(Part):
    state: _State = msgspec.field(default_factory=_State)


class Job(Object):
    KIND: ClassVar = "Job"

    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)

    @property
    def size(self) -> int:
        return 0 if self.status.state.phase in _OVER else sum(task.replicas for task in self.spec.tasks)

    def check(self) -> None:
        for _, key in stated(self.metadata.annotations):
            raise BadInput(f"metadata.annotations[{key}]: Volcano does not pass this on; move it to the templates")
        if not self.spec.tasks:
            raise BadInput("spec.tasks: there are none; check the indentation, or add one")
        for position, task in enumerate(self.spec.tasks):
            _check_task(task, f"spec.tasks[{position}]")
        if len(self._tasks()) < len(self.spec.tasks):
            raise BadInput("spec.tasks: two have the same name; rename one")
        _check_minimum("spec.minAvailable", self.spec.min_available, sum(task.replicas for task in self.spec.tasks))

    def missing(self, present: Collection[Object]) -> Iterator[tuple[str, Object]]:
        """What its controller would add to the pods and PodGroup that it has, each with the field that it is from."""
        if not self.size:
            return
        pods = {each.metadata.name: each for each in present if isinstance(each, Pod)}
        group = next((each.metadata.name for each in present if isinstance(each, volcano.PodGroup)), "")
        if not group:
            named = (pod.metadata.annotations.get(volcano.GROUP_NAME) for pod in pods.values())
            group = next(filter(None, named), self.metadata.name)
            yield "spec", self._pod_group(group)
        for position, (name, task) in enumerate(self._tasks().items()):
            for index in range(task.replicas):
                if (pod := self._pod(name, task, index, group)).metadata.name not in pods:
                    yield f"spec.tasks[{position}].template", pod

    def _tasks(self) -> dict[str, _Task]:
        return {task.name or f"default{position}": task for position, task in enumerate(self.spec.tasks)}

    def _pod_group(self, name: str) -> volcano.PodGroup:
        spec, least = self.spec, {key: task.least for key, task in self._tasks().items()}
        subgroups = [
            volcano.SubGroup(
                key, LabelSelector({volcano.TASK: key}), [_PARTITION], policy.network_topology, policy.min_partitions
            )
            for key, task in self._tasks().items()
            if (policy := task.partition_policy)
        ]
        return volcano.PodGroup(
            Metadata(name, namespace=self.metadata.namespace),
            volcano.Spec(
                min_member=spec.min_available or sum(least.values()),
                min_task_member=least,
                queue=spec.queue or "default",
                priority_class_name=spec.priority_class_name,
                network_topology=spec.network_topology,
                sub_group_policy=subgroups,
            ),
        )

    def _pod(self, name: str, task: _Task, index: int, group: str) -> Pod:
        job, own, spec = self.metadata, task.template.metadata, task.template.spec
        marks = {JOB_NAME: job.name, volcano.TASK: name, volcano.TASK_INDEX: str(index)}
        policy = task.partition_policy
        partition = {_PARTITION: str(index // policy.partition_size)} if policy else {}
        passed_on = {key: text for key, text in job.annotations.items() if key in _PASSED_ON}
        numa = {"volcano.sh/numa-topology-policy": task.topology_policy} if task.topology_policy else {}
        claims = filter(None, (volume.volume_claim_name for volume in self.spec.volumes))
        return Pod(
            Metadata(
                name=f"{job.name}-{name}-{index}",
                namespace=job.namespace,
                labels=own.labels | marks | partition,
                annotations=own.annotations | passed_on | numa | marks | {volcano.GROUP_NAME: group},
                owner_references=[Owner(f"{GROUP}/v1alpha1", "Job", job.name, job.uid)],
            ),
            replace(
                spec,
                priority_class_name=spec.priority_class_name or self.spec.priority_class_name,
                volumes=[*spec.volumes, *({"name": c, "persistentVolumeClaim": {"claimName": c}} for c in claims)],
            ),
        )


def job_of(item: Object) -> str | None:
    """The name of the Volcano Job that made a pod or a PodGroup."""
    meta = item.metadata
    owners = (each.name for each in meta.owner_references if each.api_version.startswith(f"{GROUP}/"))
    return next(owners, None) or meta.labels.get(JOB_NAME)


def _check_task(task: _Task, where: str) -> None:
    counted(f"{where}.replicas", task.replicas)
    if "/" in task.name or not task.name.isprintable():
        raise BadInput(f"{where}.name: {quoted(task.name)} is not a name; use letters, digits and dashes")
    if policy := task.partition_policy:
        size, total = policy.partition_size, policy.total_partitions
        if size < 1 or task.replicas % size or total not in (None, task.replicas // size):
            raise BadInput(
                f"{where}.partitionPolicy: {task.replicas} pods do not divide into {total or 'whole'} partitions "
                f"of {size}; change one of the numbers"
            )
    _check_minimum(f"{where}.minAvailable", task.least, task.replicas)


def _check_minimum(field: str, least: int, pods: int) -> None:
    if not 0 <= least <= pods:
        raise BadInput(f"{field}: {least} will not do for {pods} pods; write a number from 0 to {pods}")
