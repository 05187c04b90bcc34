"""KAI: GPU shares, queues, PodGroups, topology and segments."""

from typing import ClassVar

import msgspec

from berth.model.errors import located
from berth.model.quantity import parse_size
from berth.translate.nodes.plugin_devices import MAX_GPUS
from berth.translate.objects.core import Object, Part
from berth.translate.workloads.compat.context import PodContext
from berth.translate.workloads.compat.fields import Field, group_fields
from berth.translate.workloads.operators import lws
from berth.translate.workloads.spec.annotations import Subgroup

_PREFIX = "kai.scheduler/"
_NODE_POOL = _PREFIX + "node-pool"
_CONTAINER = "nvidia.com/container."
PREFIXES = (_PREFIX, _CONTAINER, "gpu-memory", "gpu-fraction", "pod-group-name")
RECORDS = (_PREFIX + "subgroup-name",)

_MOST_NESTED = 8


class _Topology(Part):
    required_topology_level: str = ""
    preferred_topology_level: str = ""


class _SubGroup(Part):
    name: str = ""
    parent: str | None = None
    min_member: int | None = None
    topology_constraint: _Topology = msgspec.field(default_factory=_Topology)


class _Spec(Part):
    min_member: int | None = None
    min_sub_group: int | None = None
    priority_class_name: str = ""
    preemptibility: str = ""
    queue: str = ""
    topology_constraint: _Topology = msgspec.field(default_factory=_Topology)
    sub_groups: list[_SubGroup] = []


class PodGroup(Object):
    KIND: ClassVar = "PodGroup"

    spec: _Spec = msgspec.field(default_factory=_Spec)


def read(pod: PodContext) -> None:
    def annotation(key: str) -> Field:
        return pod.annotation(_PREFIX + key)

    _read_topology(pod, annotation("topology-required-placement"), annotation("topology-preferred-placement"))
    pod.ignore(annotation("topology"), "there is one tree, and any node label can be a level of it")
    _read_segments(pod)
    least = annotation("batch-min-member")
    name = pod.own_annotation("pod-group-name")
    if group := pod.pod_group(PodGroup, name) if name else None:
        _read_group(pod, name.text, group.spec)
    else:
        pod.start_with(least)
        # KAI groups the pods of one owner, except those of a Deployment.
        rule = annotation("topology-required-placement")
        if rule and not pod.job and pod.owner.kind not in ("Pod", "ReplicaSet"):
            pod.keep_together(rule)
    pod.queue(pod.label(_PREFIX + "queue"))
    if pool := pod.label(_NODE_POOL):
        pod.node_selector.append((_NODE_POOL, pool.text))
    # Once KAI has placed a share, a pod of its own holds the whole card.
    if not (pod.pod.spec.node_name and any(key.startswith("runai-gpu-group") for key in pod.labels)):
        _read_share(pod)
    of_group = group_fields(name.text)("preemptibility", group.spec.preemptibility if group else "")
    preemptibility = pod.label(_PREFIX + "preemptibility") or of_group
    pod.preemptibility(preemptibility, protected=preemptibility.text == "non-preemptible")
    pod.ignore(pod.label("priorityClassName"), "use spec.priorityClassName")


def _read_topology(pod: PodContext, required: Field, preferred: Field) -> None:
    if required:
        pod.annotate(required, require=pod.level(required))
    if preferred:
        pod.annotate(preferred, prefer=pod.level(preferred))


def _read_segments(pod: PodContext) -> None:
    required, preferred = (
        pod.annotation(f"{_PREFIX}segment-topology-{key}-placement") for key in ("required", "preferred")
    )
    size = pod.annotation(_PREFIX + "segment-size")
    if required or preferred:
        size = pod.annotation(lws.SUBGROUP_SIZE) or size
    if not size:
        if required and (pod.job or pod.membership):
            pod.refuse(required._replace(where=f"{required.where} without {_PREFIX}segment-size"))
        else:
            pod.ignore(required or preferred, f"it needs {_PREFIX}segment-size")
        return
    require, prefer = (pod.level(level) if level else None for level in (required, preferred))
    each, rank = size.number(), pod.membership.rank if pod.membership else None
    if rank is None or not (pods := pod.annotation(lws.SIZE)):
        pod.annotate(size, subgroups=(Subgroup(require, prefer, each),))
    elif rank or pod.annotation(lws.SUBGROUP_POLICY).text != "LeaderExcluded":
        # A leader shares the first segment with its workers. Where they divide evenly, it is an extra there.
        segment = max(0, rank - (pods.number() % each == 1)) // each
        pod.annotate(size, subgroups=(Subgroup(require, prefer, name=f"segment-{segment}"),))


def _read_group(pod: PodContext, name: str, spec: _Spec) -> None:
    field = group_fields(name)
    levels = spec.topology_constraint.required_topology_level, spec.topology_constraint.preferred_topology_level
    _read_topology(pod, *(field("topologyConstraint", level) for level in levels))
    if not pod.annotations.subgroups:  # KAI writes segments down as subgroups too.
        _read_subgroups(pod, field("subGroups", pod.label(_PREFIX + "subgroup-name").text), spec.sub_groups)
    leaves = {each.name: each.min_member or 0 for each in spec.sub_groups}
    parents = {each.parent for each in spec.sub_groups}
    in_subgroups = sum(size for key, size in leaves.items() if key not in parents)
    # With minSubGroup, it can do without some of them.
    least = field("minMember", (spec.min_sub_group and spec.min_member) or max(spec.min_member or 0, in_subgroups))
    pod.join(least, name, least.number(least=0), elastic=not spec.sub_groups)
    pod.queue(field("queue", spec.queue))
    if spec.sub_groups:
        pod.ignore(field("subGroups[].minMember", len(spec.sub_groups)), "all the pods are placed as one gang")
    pod.ignore(field("minSubGroup", spec.min_sub_group or ""), "all the pods are placed as one gang")
    if spec.priority_class_name != pod.pod.spec.priority_class_name:
        pod.ignore(field("priorityClassName", spec.priority_class_name), "set it on the pods")


def _read_subgroups(pod: PodContext, own: Field, declared: list[_SubGroup]) -> None:
    """The topology rules of the pod's own subgroup and of all its ancestors apply."""
    unseen, subgroups = {each.name: each for each in declared}, []
    name: str | None = own.text
    while name and (subgroup := unseen.pop(name, None)):
        rule = subgroup.topology_constraint
        levels = rule.required_topology_level, rule.preferred_topology_level
        require, prefer = (pod.level(own._replace(text=level)) if level else None for level in levels)
        if require or prefer:
            subgroups.append(Subgroup(require, prefer, name=name))
        name = subgroup.parent
    if len(subgroups) > _MOST_NESTED:
        raise own.error(f"is inside {len(subgroups)} topology rules; the limit is {_MOST_NESTED}")
    if subgroups:
        pod.annotate(own, subgroups=tuple(reversed(subgroups)))


def _read_share(pod: PodContext) -> None:
    memory, fraction = pod.own_annotation("gpu-memory"), pod.own_annotation("gpu-fraction")
    if not memory and not fraction and not _read_container_shares(pod):
        return
    pod.ignore(pod.own_annotation("mps"), "Berth does not start MPS")
    if count := pod.own_annotation("gpu-fraction-num-devices"):
        pod.annotate(count, gpus=count.number(most=MAX_GPUS))
    if container := pod.own_annotation("gpu-fraction-container-name"):
        spec = pod.pod.spec
        if all(each.name != container.text for each in spec.all_containers):
            raise container.error("is not a container of this pod")
        pod.annotate(container, gpu_container=container.text)
    if memory:
        pod.annotate(memory, gpu_memory=memory.mib())
    if fraction:
        pod.share(fraction, fraction.part(1))


def _read_container_shares(pod: PodContext) -> bool:
    """The newer spelling, which is a Kubernetes quantity for each container. Returns whether there is one."""
    shares = {}
    for container in pod.pod.spec.containers:
        key = f"{_CONTAINER}{container.name}.gpu-memory"
        if source := pod.own_annotation(f"{key}.request") or pod.own_annotation(f"{key}.limit"):
            shares[container.name] = source
    if not shares:
        return False
    (name, source), *others = shares.items()
    for _, other in others:
        pod.refuse(other)
    with located(source.where):
        size = parse_size(source.text)
    pod.annotate(source, gpu_memory=size)
    if name != pod.pod.spec.containers[0].name:
        pod.annotate(source, gpu_container=name)
    return True
