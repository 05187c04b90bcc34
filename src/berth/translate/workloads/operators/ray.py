"""RayCluster: a gang of the head and the workers that it must have. RayJob and RayService wrap one."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import ClassVar

from msgspec import field, structs

from berth.translate.objects.core import Part, Pod, Template, seconds
from berth.translate.workloads.operators.base import (
    Deadline,
    PodSetSpec,
    Suspension,
    Workload,
    counted,
    deadline_of,
    number,
)

CLUSTER, GROUP, NODE_TYPE = "ray.io/cluster", "ray.io/group", "ray.io/node-type"
REPLICA_INDEX, HOST_INDEX = "ray.io/worker-group-replica-index", "ray.io/replica-host-index"
REPLICA_NAME, OLD_REPLICA = "ray.io/worker-group-replica-name", "replicaIndex"
HEADLESS_SERVICE = "ray.io/headless-worker-svc"
_UNLIMITED = 2**31 - 1
_SHUTDOWN, _DELETION = "shutdownAfterJobFinishes", "deletionStrategy"
_SUSPENDED_FROM = ("Initializing", "Running")
"""In any other state, KubeRay ignores a RayJob's suspend field."""


def replica_of(pod: Pod) -> int | None:
    labels = pod.metadata.labels
    return number(labels.get(OLD_REPLICA, "").rpartition("-")[2] or labels.get(REPLICA_INDEX))


def host_of(pod: Pod) -> int | None:
    """Its place in its replica. Where KubeRay gives none, admission has put one at the end of its hostname."""
    labels = pod.metadata.labels
    replica, _, host = pod.spec.hostname.rpartition("-")
    return number(labels.get(HOST_INDEX) or (host if replica == labels.get(OLD_REPLICA) else None))


class _Replica(PodSetSpec):
    def position(self, pod: Pod) -> int | None:
        return host_of(pod) if self.index_label else None


class _Head(Part):
    template: Template = field(default_factory=Template)


class WorkerGroup(Part):
    group_name: str = ""
    replicas: int = 0
    min_replicas: int = 0
    max_replicas: int = _UNLIMITED
    num_of_hosts: int = 1
    suspend: bool = False
    template: Template = field(default_factory=Template)

    @property
    def wanted(self) -> int:
        return 0 if self.suspend else max(self.min_replicas, min(self.replicas, self.max_replicas))


class _Spec(Part):
    head_group_spec: _Head = field(default_factory=_Head)
    worker_group_specs: list[WorkerGroup] = []
    enable_in_tree_autoscaling: bool = False
    suspend: bool = False


class RayCluster(Workload):
    KIND: ClassVar = "RayCluster"
    SUSPEND: ClassVar = ("suspend",)

    spec: _Spec = field(default_factory=_Spec)

    @classmethod
    def owner_of(cls, pod: Pod) -> str | None:
        labels = pod.metadata.labels
        return labels.get(CLUSTER) if labels.get(NODE_TYPE) in ("head", "worker") else None

    @property
    def suspended(self) -> bool:
        return self.spec.suspend

    def most_replicas(self, group: WorkerGroup) -> int:
        """The most replicas that the group can scale to, where the spec gives a limit."""
        grows = self.spec.enable_in_tree_autoscaling and group.max_replicas < _UNLIMITED
        return max(group.wanted, group.max_replicas if grows else 0)

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        """The head, then a pod set for each replica of each group."""
        name = self.metadata.name
        labels = {CLUSTER: name, NODE_TYPE: "head", GROUP: "headgroup"}
        pod_sets = [
            PodSetSpec(
                f"{name}-head", "spec.headGroupSpec.template", self.spec.head_group_spec.template, 1, name, 0, labels
            )
        ]
        rank = 1
        for position, group in enumerate(self.spec.worker_group_specs):
            counted(f"spec.workerGroupSpecs[{position}].replicas", group.wanted, max(1, group.num_of_hosts))
            counted("spec.workerGroupSpecs", len(pod_sets) + group.wanted)
            # Without an autoscaler, a minimum that was left at 0 says nothing, and every replica is needed.
            needed = group.min_replicas if group.min_replicas or self.spec.enable_in_tree_autoscaling else group.wanted
            for replica in range(group.wanted):
                pod_sets.append(self._replica(position, replica))
                if replica < needed:
                    pod_sets[-1] = replace(pod_sets[-1], gang=name, first_rank=rank, optional_in=None)
                    rank += pod_sets[-1].size
        return pod_sets

    def sort(self, pods: Collection[Pod], pod_sets: Sequence[PodSetSpec]) -> Iterator[tuple[Pod, PodSetSpec | None]]:
        """Indices can be missing, or have gaps after scaling down, so replicas fill the pod sets in order."""
        yield from ((pod, pod_sets[0]) for pod in pods if pod.metadata.labels[NODE_TYPE] == "head")
        workers: dict[str, list[Pod]] = {}
        for pod in pods:
            if pod.metadata.labels[NODE_TYPE] == "worker":
                workers.setdefault(pod.metadata.labels.get(GROUP, ""), []).append(pod)
        for position, group in enumerate(self.spec.worker_group_specs):
            own = [pod_set for pod_set in pod_sets[1:] if pod_set.labels[GROUP] == group.group_name]
            for turn, replica in enumerate(_replicas(workers.pop(group.group_name, []), max(1, group.num_of_hosts))):
                pod_set = own[turn] if turn < len(own) else self._replica(position, turn)
                yield from ((pod, pod_set) for pod in replica)
        yield from ((pod, None) for some in workers.values() for pod in some)

    def renumber(self, new: list[Pod], present: list[Pod]) -> None:
        """Relabel new pods with the index of their replica's existing pods, or else the lowest free index."""
        replicas: dict[tuple[str, str], tuple[int, str | None]] = {}
        for pod, pod_set in self.sort(present, self.pod_sets()):
            if pod_set and REPLICA_INDEX in pod_set.labels and (index := replica_of(pod)) is not None:
                replicas[pod_set.labels[GROUP], pod_set.labels[REPLICA_INDEX]] = (
                    index,
                    pod.metadata.labels.get(REPLICA_NAME),
                )
        used = {(group, index) for (group, _), (index, _) in replicas.items()}
        free = {group: _unused(group, used) for group, _ in used}
        for labels in (pod.metadata.labels for pod in new):
            if labels[NODE_TYPE] == "head" or labels[GROUP] not in free:
                continue
            group, _ = turn = labels[GROUP], labels[REPLICA_INDEX]
            if turn not in replicas:
                replicas[turn] = next(free[group]), None
            index, name = replicas[turn]
            labels[REPLICA_INDEX] = str(index)
            if REPLICA_NAME in labels:
                labels[REPLICA_NAME] = name or f"{group}-{index}"

    def _replica(self, position: int, replica: int) -> PodSetSpec:
        group = self.spec.worker_group_specs[position]
        name, hosts = f"{self.metadata.name}-{group.group_name}-{replica}", max(1, group.num_of_hosts)
        labels = {
            CLUSTER: self.metadata.name,
            NODE_TYPE: "worker",
            GROUP: group.group_name,
            REPLICA_INDEX: str(replica),
        }
        where = f"spec.workerGroupSpecs[{position}].template"
        pod_set = _Replica(name, where, group.template, hosts, labels=labels, optional_in=self.metadata.name)
        if hosts == 1:
            return pod_set
        return replace(
            pod_set, gang=name, labels=labels | {REPLICA_NAME: f"{group.group_name}-{replica}"}, index_label=HOST_INDEX
        )


def _unused(group: str, used: set[tuple[str, int]]) -> Iterator[int]:
    return (index for index in count() if (group, index) not in used)


def _replicas(pods: list[Pod], hosts: int) -> list[list[Pod]]:
    """The pods of each replica, bound replicas first. Pods that name no replica are grouped by age."""
    named: dict[str, list[Pod]] = {}
    nameless = []
    for pod in sorted(pods, key=_bound_then_oldest):
        labels = pod.metadata.labels
        if hosts > 1 and (name := labels.get(REPLICA_NAME) or labels.get(OLD_REPLICA)):
            named.setdefault(name, []).append(pod)
        else:
            nameless.append(pod)
    replicas = [*named.values(), *(nameless[start : start + hosts] for start in range(0, len(nameless), hosts))]
    return sorted(replicas, key=lambda replica: _bound_then_oldest(replica[0]))


def _bound_then_oldest(pod: Pod) -> tuple[bool, int, float, str]:
    meta = pod.metadata
    return (
        not pod.spec.node_name,
        number(meta.labels.get(REPLICA_INDEX)) or 0,
        seconds(meta.creation_timestamp),
        meta.name,
    )


class _Progress(Part):
    ray_cluster_name: str = ""
    job_deployment_status: str = ""
    start_time: str | None = None
    failed: int = 0
    active_service_status: "_Progress | None" = None


class _WrapperSpec(Part):
    ray_cluster_spec: _Spec | None = None
    ray_cluster_config: _Spec | None = None
    suspend: bool = False
    active_deadline_seconds: int | None = None
    shutdown_after_job_finishes: bool = False
    deletion_strategy: dict[str, object] | None = None


class _Wrapper(Workload):
    spec: _WrapperSpec = field(default_factory=_WrapperSpec)
    status: _Progress = field(default_factory=_Progress)

    def unwrapped(self) -> RayCluster | None:
        spec = self.spec.ray_cluster_spec or self.spec.ray_cluster_config
        if spec is None or self.status.job_deployment_status in ("Complete", "Failed"):
            return None
        name = (self.status.active_service_status or self.status).ray_cluster_name or self.metadata.name
        return RayCluster(structs.replace(self.metadata, name=name), spec)


class RayJob(_Wrapper):
    KIND: ClassVar = "RayJob"
    SUSPEND: ClassVar = ("suspend",)

    @property
    def suspended(self) -> bool:
        return self.spec.suspend

    @property
    def suspending(self) -> bool:
        return self.spec.suspend and self.status.job_deployment_status in _SUSPENDED_FROM

    @property
    def finished(self) -> bool:
        return self.status.job_deployment_status in ("Complete", "Failed", "ValidationFailed")

    @property
    def deadline(self) -> Deadline | None:
        return deadline_of(self.spec.active_deadline_seconds, self.status.start_time, attempt=self.status.failed)

    def suspension(self) -> Suspension | None:
        """KubeRay fails a suspended RayJob for good unless it shuts down when it finishes, so that is set meanwhile."""
        if self.status.job_deployment_status not in _SUSPENDED_FROM:
            return None
        if self.spec.shutdown_after_job_finishes:
            return super().suspension()
        # The two settings exclude each other.
        saved = {_SHUTDOWN: False, _DELETION: self.spec.deletion_strategy}
        return Suspension({"suspend": True, _SHUTDOWN: True, _DELETION: None}, saved)

    def resumption(self, saved: Mapping[str, object]) -> Mapping[str, object]:
        return {"suspend": False, **{key: saved[key] for key in (_SHUTDOWN, _DELETION) if key in saved}}

    def survives_loss_of(self, pod: Pod) -> bool:
        """The job's driver runs on the head, and a new head knows nothing of it."""
        return pod.metadata.labels.get(NODE_TYPE) != "head"


class RayService(_Wrapper):
    KIND: ClassVar = "RayService"
