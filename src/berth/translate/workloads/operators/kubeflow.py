"""PyTorchJob, TFJob, JAXJob, XGBoostJob, PaddleJob and MPIJob: one gang of all their replicas."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from msgspec import field

from berth.translate.objects import names
from berth.translate.objects.core import Condition, Part, Pod, Template, seconds
from berth.translate.workloads.operators.base import Deadline, PodSetSpec, Workload, counted, deadline_of, number
from berth.translate.workloads.operators.interchangeable import bound_pods_first

_PREFIX = "training.kubeflow.org/"
JOB_NAME, _OPERATOR, _TYPE, _ROLE = (_PREFIX + key for key in ("job-name", "operator-name", "replica-type", "job-role"))
_INDEX = names.REPLICA_INDEX
_RANK_ORDER = {"worker": 1, "ps": 2, "evaluator": 3}
"""A master, chief or launcher comes before them all."""


class _Replicas(Part):
    restart_policy: str = ""
    replicas: int = 1
    template: Template = field(default_factory=Template)


class _SchedulingPolicy(Part):
    """Its operator would put this in a PodGroup for Volcano."""

    queue: str = ""
    priority_class: str = ""
    min_available: int | None = None
    min_resources: dict[str, object] = {}
    schedule_timeout_seconds: int | None = None

    def ignored(self, template: Template, pods: int) -> Iterator[str]:
        where = "spec.runPolicy.schedulingPolicy"
        if self.priority_class not in ("", template.spec.priority_class_name):
            yield f"{where}.priorityClass: set priorityClassName in the templates"
        if self.min_available not in (None, pods):
            yield f"{where}.minAvailable: all replicas start together, or as many as elasticPolicy.minReplicas says"
        if self.min_resources:
            yield f"{where}.minResources: the pods' own requests count"
        if self.schedule_timeout_seconds:
            yield f"{where}.scheduleTimeoutSeconds: a gang is placed in one step"


class _RunPolicy(Part):
    suspend: bool = False
    active_deadline_seconds: int | None = None
    backoff_limit: int | None = None
    scheduling_policy: _SchedulingPolicy = field(default_factory=_SchedulingPolicy)


class _Elastic(Part):
    min_replicas: int | None = None


class _Spec(Part):
    pytorch_replica_specs: dict[str, _Replicas] = {}
    tf_replica_specs: dict[str, _Replicas] = {}
    jax_replica_specs: dict[str, _Replicas] = {}
    xgb_replica_specs: dict[str, _Replicas] = {}
    paddle_replica_specs: dict[str, _Replicas] = {}
    elastic_policy: _Elastic | None = None
    mpi_replica_specs: dict[str, _Replicas] = {}
    launcher_creation_policy: str = ""
    run_launcher_as_worker: bool = False
    run_policy: _RunPolicy = field(default_factory=_RunPolicy)


class _Status(Part):
    start_time: str | None = None
    conditions: list[Condition] = []


class TrainingJob(Workload):
    SUSPEND: ClassVar = ("runPolicy", "suspend")
    API_VERSION: ClassVar = "kubeflow.org/v1"
    OPERATOR: ClassVar[str]
    RUNS_TO_COMPLETION: ClassVar = True

    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @classmethod
    def owner_of(cls, pod: Pod) -> str | None:
        if JOB_NAME not in (labels := pod.metadata.labels):
            return None
        owned = any((o.api_version, o.kind) == (cls.API_VERSION, cls.KIND) for o in pod.metadata.owner_references)
        return labels[JOB_NAME] if owned or labels.get(_OPERATOR) == cls.OPERATOR else None

    gang_of = owner_of

    @property
    def suspended(self) -> bool:
        return self.spec.run_policy.suspend

    @property
    def finished(self) -> bool:
        return any(each.type in ("Succeeded", "Failed") and each.status == "True" for each in self.status.conditions)

    @property
    def failure(self) -> Condition | None:
        return next((each for each in self.status.conditions if (each.type, each.status) == ("Failed", "True")), None)

    @property
    def disrupted_at(self) -> float:
        times = (each.last_transition_time for each in self.status.conditions if each.type == names.LOST_POD)
        return seconds(next(times, None))

    @property
    def retries(self) -> int | None:
        return self.spec.run_policy.backoff_limit

    @property
    def deadline(self) -> Deadline | None:
        return deadline_of(self.spec.run_policy.active_deadline_seconds, self.status.start_time, "runPolicy")

    def survives_loss_of(self, pod: Pod) -> bool:
        """Its operator takes an evicted pod for a failed one."""
        return pod.spec.restart_policy != "Never" and self.retries != 0

    def sort(self, pods: Collection[Pod], pod_sets: Sequence[PodSetSpec]) -> Iterator[tuple[Pod, PodSetSpec | None]]:
        return bound_pods_first(pods, pod_sets, _INDEX, lambda pod, each: each.labels[_TYPE] == _role_of(pod))

    def _pod_sets(self, key: str, specs: dict[str, _Replicas]) -> list[PodSetSpec]:
        name, policy = self.metadata.name, self.spec.run_policy.scheduling_policy
        queue = {names.VOLCANO_QUEUE: policy.queue} if policy.queue else {}
        pods = sum(each.replicas for each in specs.values())
        pod_sets: list[PodSetSpec] = []
        for role in sorted(specs, key=lambda role: _RANK_ORDER.get(role.lower(), 0)):
            size = counted(f"spec.{key}.{role}.replicas", specs[role].replicas)
            labels = {JOB_NAME: name, _OPERATOR: self.OPERATOR, _TYPE: role.lower(), _ROLE: role.lower()}
            where, rank = f"spec.{key}.{role}.template", sum(pod_set.size for pod_set in pod_sets)
            pod_set = PodSetSpec(
                f"{name}-{role.lower()}", where, specs[role].template, size, name, rank, labels, _INDEX
            )
            pod_sets.append(replace(pod_set, annotations=queue, ignored=tuple(policy.ignored(pod_set.template, pods))))
        return pod_sets

    def _elastic(self, pod_sets: list[PodSetSpec]) -> list[PodSetSpec]:
        """The workers above `minReplicas` join as they can."""
        least = self.spec.elastic_policy.min_replicas if self.spec.elastic_policy else None
        if not pod_sets or least is None or not 0 < least < pod_sets[-1].size:
            return pod_sets
        *others, workers = pod_sets
        policies = {
            each.restart_policy for role, each in self.spec.pytorch_replica_specs.items() if role.lower() == "worker"
        }
        optional = replace(
            workers,
            size=workers.size - least,
            first_index=least,
            first_rank=workers.first_rank + least,
            gang=None,
            optional_in=workers.gang,
            inseparable=self.retries == 0 or not policies.isdisjoint(("Never", "ExitCode")),
        )
        return [*others, replace(workers, size=least), optional]


class PyTorchJob(TrainingJob):
    KIND: ClassVar = "PyTorchJob"
    OPERATOR: ClassVar = "pytorchjob-controller"

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        return self._elastic(self._pod_sets("pytorchReplicaSpecs", self.spec.pytorch_replica_specs))


class PaddleJob(TrainingJob):
    KIND: ClassVar = "PaddleJob"
    OPERATOR: ClassVar = "paddlejob-controller"

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        return self._elastic(self._pod_sets("paddleReplicaSpecs", self.spec.paddle_replica_specs))


class TFJob(TrainingJob):
    KIND: ClassVar = "TFJob"
    OPERATOR: ClassVar = "tfjob-controller"

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        return self._pod_sets("tfReplicaSpecs", self.spec.tf_replica_specs)


class JAXJob(TrainingJob):
    KIND: ClassVar = "JAXJob"
    OPERATOR: ClassVar = "jaxjob-controller"

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        return self._pod_sets("jaxReplicaSpecs", self.spec.jax_replica_specs)


class XGBoostJob(TrainingJob):
    KIND: ClassVar = "XGBoostJob"
    OPERATOR: ClassVar = "xgboostjob-controller"

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        return self._pod_sets("xgbReplicaSpecs", self.spec.xgb_replica_specs)


class _NumberedByName(PodSetSpec):
    def position(self, pod: Pod) -> int | None:
        return number(pod.metadata.name.rpartition("-")[2])


class MPIJobV1(TrainingJob):
    """The training operator's. Its launcher is a bare pod that is made with the workers, and no pod has an index."""

    KIND: ClassVar = "MPIJob"
    OPERATOR: ClassVar = "mpijob-controller"

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        return [
            _NumberedByName(**vars(each)) for each in self._pod_sets("mpiReplicaSpecs", self.spec.mpi_replica_specs)
        ]


class MPIJob(TrainingJob):
    KIND: ClassVar = "MPIJob"
    API_VERSION: ClassVar = "kubeflow.org/v2beta1"
    OPERATOR: ClassVar = "mpi-operator"

    @property
    def deadline(self) -> None:
        """Its operator copies the field to the launcher's Job, and leaves it to that."""

    def survives_loss_of(self, pod: Pod) -> bool:
        """mpirun ends when any of its hosts does, and that costs the launcher a retry."""
        return False

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        pod_sets = []
        for pod_set in self._pod_sets("mpiReplicaSpecs", self.spec.mpi_replica_specs):
            if pod_set.labels[_TYPE] == "worker":
                pod_sets.append(replace(pod_set, first_index=int(self.spec.run_launcher_as_worker)))
            else:
                late = self.spec.launcher_creation_policy == "WaitForWorkersReady"
                pod_sets.append(replace(pod_set, late_from=0) if late else pod_set)
        return pod_sets


def _role_of(pod: Pod) -> str:
    labels = pod.metadata.labels
    return (labels.get(_TYPE) or labels.get(_ROLE, "")).lower()
