"""Volcano: PodGroups, queues, network topology and vGPUs."""

from typing import ClassVar

import msgspec

from berth.translate.nodes.topology_levels import level_of_tier
from berth.translate.objects import names
from berth.translate.objects.core import LabelSelector, Object, Part
from berth.translate.objects.selectors import read_selector, selects
from berth.translate.workloads.compat.context import PodContext
from berth.translate.workloads.compat.fields import Field, group_fields
from berth.translate.workloads.compat.hami import read_mode, read_share
from berth.translate.workloads.spec.annotations import Subgroup

GROUP_NAME = "scheduling.k8s.io/group-name"
TASK, TASK_INDEX = "volcano.sh/task-spec", "volcano.sh/task-index"
_RAY_PRIORITY = "ray.io/priority-class-name"
PREFIXES = (GROUP_NAME, "scheduling.volcano.sh/", "volcano.sh/", _RAY_PRIORITY)
RECORDS = (
    TASK,
    TASK_INDEX,
    *(f"volcano.sh/{key}" for key in ("job-name", "job-namespace", "job-version", "job-retry-count")),
    *(f"volcano.sh/{key}" for key in ("template-uid", "partition-id")),
)

_NUMBER, _MEMORY, _PERCENT, _CORES = (
    f"volcano.sh/vgpu-{key}" for key in ("number", "memory", "memory-percentage", "cores")
)
_OLD_NUMBER, _OLD_MEMORY = "volcano.sh/gpu-number", "volcano.sh/gpu-memory"
RESOURCES = (_NUMBER, _MEMORY, _PERCENT, _CORES, _OLD_NUMBER, _OLD_MEMORY)


class Topology(Part):
    mode: str = "hard"
    highest_tier_allowed: int | None = None
    highest_tier_name: str = ""


class SubGroup(Part):
    name: str = ""
    label_selector: LabelSelector | None = None
    match_label_keys: list[str] = []
    network_topology: Topology | None = None
    sub_group_size: int | None = None
    min_sub_groups: int | None = None


class Spec(Part):
    min_member: int = 0
    min_task_member: dict[str, int] = {}
    min_resources: dict[str, str] = {}
    queue: str = ""
    priority_class_name: str = ""
    network_topology: Topology | None = None
    sub_group_policy: list[SubGroup] = []


class PodGroup(Object):
    KIND: ClassVar = "PodGroup"

    spec: Spec = msgspec.field(default_factory=Spec)


def read(pod: PodContext) -> None:
    name = pod.annotation(GROUP_NAME) or pod.annotation("scheduling.volcano.sh/group-name")
    # Volcano makes a PodGroup of these, and so does KubeRay, which takes them as labels.
    mode, tier = _either(pod, "network-topology-mode"), _either(pod, "network-topology-highest-tier")
    tier = tier or _either(pod, "network-topology-highest-tier-allowed")
    least = pod.annotation("scheduling.volcano.sh/group-min-member")
    group = pod.pod_group(PodGroup, name) if name else None
    if not (group and group.spec.network_topology):
        _read_topology(pod, mode, tier)
    if group:
        _read_group(pod, name.text, group.spec)
    elif not name:
        pod.start_with(least)
        if (mode or tier) and pod.annotations.require and not pod.job and pod.pod.metadata.owner_references:
            pod.keep_together(mode or tier)
    for queue in (pod.annotation(names.VOLCANO_QUEUE), _either(pod, "queue-name")):
        pod.queue(queue)
    _read_gpus(pod)
    if (numa := pod.annotation("volcano.sh/numa-topology-policy")).text in ("restricted", "single-numa-node"):
        pod.refuse(numa)
    else:
        pod.ignore(numa, "Berth does not align CPUs")
    pod.ignore(pod.label(_RAY_PRIORITY), "set priorityClassName in the templates")
    pod.ignore(_either(pod, "preemptable"), f"use {names.CAPACITY}")
    pod.ignore(pod.annotation("volcano.sh/task-priority"), "a gang has one priority")


def _either(pod: PodContext, key: str) -> Field:
    annotation, label = pod.annotation(f"volcano.sh/{key}"), pod.label(f"volcano.sh/{key}")
    return annotation or label


def _read_topology(pod: PodContext, mode: Field, tier: Field) -> None:
    if mode or tier:
        require, prefer = _levels(pod, mode or tier, Topology(mode.text or "hard", tier.number(0) if tier else None))
        pod.annotate(mode or tier, **_given(require=require, prefer=prefer))


def _read_group(pod: PodContext, name: str, spec: Spec) -> None:
    field = group_fields(name)
    if topology := spec.network_topology:
        source = field("networkTopology", topology.highest_tier_name or topology.highest_tier_allowed or topology.mode)
        require, prefer = _levels(pod, source, topology)
        pod.annotate(source, **_given(require=require, prefer=prefer))
    for policy in spec.sub_group_policy:
        pod.ignore(field("subGroupPolicy[].minSubGroups", policy.min_sub_groups or ""), "all subgroups start together")
    _read_subgroup(pod, field("subGroupPolicy", ""), spec.sub_group_policy)
    in_subgroups = sum((each.min_sub_groups or 0) * (each.sub_group_size or 1) for each in spec.sub_group_policy)
    least = field("minMember", max(spec.min_member, in_subgroups) if in_subgroups else spec.min_member)
    ranked = _rank_by_task(pod, field("minTaskMember", spec.min_task_member or ""), spec.min_task_member)
    # Pods that joined one by one could leave a subgroup incomplete.
    pod.join(least, name, least.number(least=0), elastic=ranked and not spec.sub_group_policy)
    pod.ignore(field("minResources", spec.min_resources or ""), "the pods' own requests count")
    pod.queue(field("queue", spec.queue))
    if spec.priority_class_name != pod.pod.spec.priority_class_name:
        pod.ignore(field("priorityClassName", spec.priority_class_name), "set it on the pods")


def _rank_by_task(pod: PodContext, source: Field, least: dict[str, int]) -> bool:
    """A gang starts with its lowest ranks, so those go to the pods that each task needs. Returns whether that is so."""
    if not least or pod.has_workload_gang:
        return True
    task, index = _either(pod, "task-spec").text, _either(pod, "task-index")
    if not index or pod.annotations.rank is not None:
        pod.ignore(source, "all the pods that exist start together")
        return False
    if (position := index.number(least=0)) < least.get(task, 0):
        pod.annotate(index, rank=position + sum(max(0, count) for other, count in least.items() if other < task))
    return True


def _read_subgroup(pod: PodContext, policies_field: Field, policies: list[SubGroup]) -> None:
    labels = pod.pod.metadata.labels
    for policy in policies:
        chosen = not policy.label_selector or selects(read_selector(policy.label_selector), labels)
        if policy.network_topology and chosen and all(key in labels for key in policy.match_label_keys):
            source = policies_field._replace(text=policy.name)
            subgroup = "/".join([policy.name, *(labels[key] for key in policy.match_label_keys)])
            pod.annotate(source, subgroups=(Subgroup(*_levels(pod, source, policy.network_topology), name=subgroup),))
            break


def _levels(pod: PodContext, source: Field, topology: Topology) -> tuple[str | None, str | None]:
    """The level that is required, and the one that is preferred."""
    if topology.mode not in ("hard", "soft"):
        raise source._replace(text=topology.mode).error("is not a mode; use hard or soft")
    level: str | None
    if topology.highest_tier_name:
        level = pod.level(source._replace(text=topology.highest_tier_name))
    else:
        tier = source._replace(text=str(1 if topology.highest_tier_allowed is None else topology.highest_tier_allowed))
        level = level_of_tier(tier.number(least=0), pod.facts.settings.levels)
    return (level, None) if topology.mode == "hard" else (None, level)


def _given(**annotations: str | None) -> dict[str, str]:
    return {name: value for name, value in annotations.items() if value}


def _read_gpus(pod: PodContext) -> None:
    for resource in (_NUMBER, _OLD_NUMBER):
        if count := pod.requests.get(resource):
            container, source = next(iter(pod.resources(resource).items()))
            pod.annotate(source, gpus=count, gpu_container=container)
    read_share(pod, _NUMBER, _MEMORY, _PERCENT, _CORES)
    read_share(pod, _OLD_NUMBER, _OLD_MEMORY)
    read_mode(pod, pod.annotation("volcano.sh/vgpu-mode"))
    for key in ("use-gpuuuid", "nouse-gpuuuid"):
        pod.refuse(pod.annotation(f"volcano.sh/vgpu-{key}"))
    if (policy := pod.annotation("volcano.sh/vgpu-podgroup-policy")).text == "spread":
        pod.refuse(policy)
