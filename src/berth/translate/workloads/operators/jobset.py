"""JobSet: one gang of all its Jobs."""

from collections.abc import Collection, Sequence
from hashlib import sha1
from typing import ClassVar

from msgspec import field

from berth.translate.objects import names
from berth.translate.objects.core import Condition, Part, Pod
from berth.translate.workloads.operators.base import Exclusive, PodSetSpec, Workload, counted
from berth.translate.workloads.operators.job import Job, is_sweep, pods_wanted
from berth.translate.workloads.spec.annotations import MAX_PODS

_PREFIX = "jobset.sigs.k8s.io/"
NAME, ROLE, JOB_INDEX, JOB_KEY = (
    _PREFIX + key for key in ("jobset-name", "replicatedjob-name", "job-index", "job-key")
)
_EXCLUSIVE = "alpha.jobset.sigs.k8s.io/exclusive-topology"
_BY_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"
_MAKE_A_GANG = frozenset({names.GANG_SIZE, names.REQUIRE_TOPOLOGY, names.PREFER_TOPOLOGY, names.RESTART})


class _Dependency(Part):
    name: str = ""
    status: str = ""


class _ReplicatedJob(Part):
    name: str = ""
    replicas: int = 1
    template: Job = field(default_factory=Job)
    depends_on: list[_Dependency] = []


class _StartupPolicy(Part):
    startup_policy_order: str = ""


class _Network(Part):
    subdomain: str = ""


class _Spec(Part):
    replicated_jobs: list[_ReplicatedJob] = []
    startup_policy: _StartupPolicy | None = None
    network: _Network = field(default_factory=_Network)
    suspend: bool = False


class _Status(Part):
    conditions: list[Condition] = []


class JobSet(Workload):
    KIND: ClassVar = "JobSet"
    POD_SET_LABELS: ClassVar = (ROLE, JOB_INDEX)
    SUSPEND: ClassVar = ("suspend",)
    RUNS_TO_COMPLETION: ClassVar = True

    spec: _Spec = field(default_factory=_Spec)
    status: _Status = field(default_factory=_Status)

    @classmethod
    def owner_of(cls, pod: Pod) -> str | None:
        return pod.metadata.labels.get(NAME)

    gang_of = owner_of

    @property
    def suspended(self) -> bool:
        return self.spec.suspend

    @property
    def finished(self) -> bool:
        return any(each.type in ("Completed", "Failed") and each.status == "True" for each in self.status.conditions)

    def survives_loss_of(self, pod: Pod) -> bool:
        """A backoffLimit of 0 is how a JobSet asks for all its Jobs to start again when one pod is lost."""
        role = pod.metadata.labels.get(ROLE)
        return all(each.template.retries != 0 for each in self.spec.replicated_jobs if each.name == role)

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        meta, roles = self.metadata, self.spec.replicated_jobs
        in_order = bool(self.spec.startup_policy and self.spec.startup_policy.startup_policy_order == "InOrder")
        # A Job that depends on another's completion never runs beside it, so each stage is a gang of its own.
        stages: dict[str, int] = {}
        for role in roles:
            after = (stages.get(each.name, 0) + (each.status == "Complete") for each in role.depends_on)
            stages[role.name] = max(after, default=0)
        pod_sets: list[PodSetSpec] = []
        ranks: dict[str, int] = {}
        for position, role in enumerate(roles):
            where, size = f"spec.replicatedJobs[{position}]", pods_wanted(role.template)
            counted(where, role.replicas, max(1, role.template.spec.parallelism))
            counted("spec.replicatedJobs", len(pod_sets) + role.replicas)
            gang = f"{meta.name}-{stages[role.name]}" if any(stages.values()) else meta.name
            hints = meta.annotations | role.template.metadata.annotations
            key = "" if _BY_SELECTOR in hints else hints.get(_EXCLUSIVE, "")
            waits = (in_order and position > 0) or any(
                stages.get(each.name) == stages[role.name] for each in role.depends_on
            )
            independent = is_sweep(role.template) and not key and _MAKE_A_GANG.isdisjoint(hints)
            for index in range(role.replicas):
                job = f"{meta.name}-{role.name}-{index}"
                job_key = sha1(f"{meta.namespace}/{job}".encode(), usedforsecurity=False).hexdigest()
                pod_sets.append(
                    PodSetSpec(
                        job,
                        f"{where}.template.spec.template",
                        role.template.spec.template,
                        size,
                        None if independent else gang,
                        first_rank=ranks.get(gang, 0),
                        labels={
                            NAME: meta.name,
                            ROLE: role.name,
                            JOB_INDEX: str(index),
                            JOB_KEY: job_key,
                            **names.job_labels(job),
                        },
                        index_label=names.COMPLETION_INDEX,
                        late_from=0 if waits else 1 if key else MAX_PODS,
                        annotations=role.template.metadata.annotations,
                        exclusive=(Exclusive(key, JOB_KEY, job_key),) if key else (),
                        job=job,
                    )
                )
                ranks[gang] = ranks.get(gang, 0) + max(size, role.template.spec.completions or 0)
        return pod_sets
