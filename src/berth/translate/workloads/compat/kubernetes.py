"""Kubernetes' own gangs: PodGroups, the Workload of 1.35, and a Job's `spec.scheduling`."""

from collections.abc import Callable
from typing import ClassVar

import msgspec

from berth.model.errors import quoted
from berth.model.reasons import OwnerUnknown
from berth.translate.objects.core import Object, Part, WorkloadRef
from berth.translate.objects.scheduling import DisruptionMode, Policy, Scheduling
from berth.translate.workloads.compat.context import PodContext
from berth.translate.workloads.compat.fields import Field, group_fields
from berth.translate.workloads.operators.job import pods_at_once
from berth.translate.workloads.spec.annotations import Subgroup

PREFIXES = ()


class _Spec(Scheduling):
    parent_composite_pod_group_name: str | None = None
    priority_class_name: str = ""
    preemption_policy: str | None = None


class PodGroup(Object):
    KIND: ClassVar = "PodGroup"

    spec: _Spec = msgspec.field(default_factory=_Spec)


class Alpha2PodGroup(PodGroup):
    """The only version that 1.36 serves."""

    KIND: ClassVar = "PodGroup"


class Alpha3PodGroup(PodGroup):
    """1.37 serves this, the beta, or both."""

    KIND: ClassVar = "PodGroup"


POD_GROUPS = PodGroup, Alpha3PodGroup, Alpha2PodGroup


class _WorkloadGroup(Part):
    name: str = ""
    policy: Policy = msgspec.field(default_factory=Policy)


class _WorkloadSpec(Part):
    pod_groups: list[_WorkloadGroup] = []


class Workload(Object):
    """From 1.36 it holds only the templates of PodGroups, which a scheduler does not need."""

    KIND: ClassVar = "Workload"

    spec: _WorkloadSpec = msgspec.field(default_factory=_WorkloadSpec)


def is_used(pod: PodContext) -> bool:
    return bool(pod.pod.spec.scheduling_group or pod.pod.spec.workload_ref or (pod.job and pod.job.spec.scheduling))


def read(pod: PodContext) -> None:
    spec, job = pod.pod.spec, pod.job
    if job and job.spec.scheduling and not job.spec.template.spec.scheduling_group:
        # Any PodGroup that the pod names is the Job controller's copy of this.
        _read_scheduling(pod, _job_field, job.metadata.name, job.spec.scheduling, of_job=True)
    elif spec.scheduling_group:
        _read_pod_group(pod, Field("spec.schedulingGroup.podGroupName", spec.scheduling_group.pod_group_name).name())
    elif spec.workload_ref:
        _read_workload(pod, spec.workload_ref)


def _job_field(key: str, value: object) -> Field:
    return Field(f"spec.scheduling.{key}", str(value))


def _read_pod_group(pod: PodContext, name: str) -> None:
    if not (group := next(filter(None, (pod.find_group(kind, name) for kind in POD_GROUPS)), None)):
        pod.blocked = pod.blocked or OwnerUnknown(f"PodGroup {name} (its spec.schedulingGroup)")
        return
    field, spec, own = group_fields(name), group.spec, pod.pod.spec
    _read_scheduling(pod, field, name, spec)
    pod.refuse(field("parentCompositePodGroupName", spec.parent_composite_pod_group_name or ""))
    if spec.preemption_policy == "Never" != own.preemption_policy:
        pod.refuse(field("preemptionPolicy", spec.preemption_policy))
    if spec.priority_class_name != own.priority_class_name:
        pod.ignore(field("priorityClassName", spec.priority_class_name), "set it on the pods")


def _read_workload(pod: PodContext, ref: WorkloadRef) -> None:
    workload = pod.find_group(Workload, Field("spec.workloadRef.name", ref.name).name())
    groups = workload.spec.pod_groups if workload else []
    if group := next((each for each in groups if each.name == ref.pod_group), None):
        _read_scheduling(
            pod,
            lambda _, value: Field(f"Workload {ref.name}: spec.podGroups[{group.name}].policy", str(value)),
            ".".join(filter(None, (ref.name, group.name, ref.pod_group_replica_key))),
            Scheduling(group.policy),
        )
    else:
        pod.blocked = pod.blocked or OwnerUnknown(
            f"group {quoted(ref.pod_group)} of Workload {ref.name} (its spec.workloadRef)"
        )


def _read_scheduling(
    pod: PodContext, field: Callable[[str, object], Field], name: str, spec: Scheduling, *, of_job: bool = False
) -> None:
    for constraint in spec.scheduling_constraints.topology if spec.scheduling_constraints else ():
        key = field("schedulingConstraints.topology", constraint.key)
        if pod.has_workload_gang:  # The group may be only a part of that gang.
            pod.annotate(key, subgroups=(Subgroup(pod.level(key), None, name=name),))
        else:
            pod.annotate(key, require=pod.level(key))
    policy, job = spec.scheduling_policy or Policy(), pod.job if of_job else None
    if policy.gang and policy.basic is not None:
        raise field("schedulingPolicy", "gang, basic").error("are both set; keep one of them")
    count = policy.gang.min_count if policy.gang else 1
    if count is None:
        count = max(1, pods_at_once(job)) if job else 0
    source = field("schedulingPolicy.gang.minCount", count)
    least, mode = source.number(), spec.disruption_mode
    if least > 1:
        pod.join(source, None if job else name, least, elastic=not job or least < pods_at_once(job))
    elif pod.annotations.require or (mode.all is not None if isinstance(mode, DisruptionMode) else mode == "PodGroup"):
        pod.keep_together(source, None if job else name)
