"""One pod, read for scheduling."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from msgspec import structs

from berth.model.errors import BadInput
from berth.model.gang import PodRequirements, SchedulingPolicy
from berth.model.node_rules import NodeRules
from berth.model.quantity import LARGEST
from berth.model.reasons import Gated, Reason, Unsupported
from berth.translate.nodes.topology_levels import check_any_level
from berth.translate.nodes.tpu_shapes import hosts_per_slice
from berth.translate.nodes.vendors import vendor_of
from berth.translate.objects import names
from berth.translate.objects.core import Pod, seconds
from berth.translate.objects.memo import cached_by
from berth.translate.objects.pod_resources import check_resources, pod_requests
from berth.translate.workloads.compat import RESOURCES, translate
from berth.translate.workloads.compat.context import ClusterFacts, GroupKey, PodContext
from berth.translate.workloads.gang_keys import gate_gang, named_gang, single_pod_gang, workload_gang
from berth.translate.workloads.operators.job import Job, completion_index, is_indexed, is_sweep, owning_job
from berth.translate.workloads.operators.membership import Membership
from berth.translate.workloads.spec.annotations import Annotations, Subgroup, check_labels, read_annotations
from berth.translate.workloads.spec.device_request import device_annotations, device_resources, read_device_request
from berth.translate.workloads.spec.gke_gate import gate_name, other_gates
from berth.translate.workloads.spec.gpu_claim import claim_of
from berth.translate.workloads.spec.node_constraints import OS_LABEL, host_ports, node_rules, unsupported_fields

_NODE_FAULTS = ("DeletionByTaintManager", "DeletionByPodGC", "TerminationByKubelet")


@dataclass(slots=True)
class PodInfo:
    """A pod, as a member of its gang."""

    pod: Pod
    requirements: PodRequirements
    annotations: Annotations
    gang: str
    """The gang's key, which is unique in the cluster."""
    gang_name: str | None
    """None for an independent pod."""
    blocked: Reason | None = None
    tenant: str | None = None
    membership: Membership | None = None
    ignored: Sequence[str] = ()
    """Its labels and annotations for other schedulers that have no effect here, each with why."""
    pod_groups: Sequence[GroupKey] = ()

    @property
    def policy(self) -> SchedulingPolicy:
        spec, annotations = self.pod.spec, self.annotations
        preempts = spec.preemption_policy != "Never"
        return SchedulingPolicy(
            self.tenant,
            spec.priority or annotations.priority or 0,
            annotations.capacity,
            preempts,
            annotations.max_runtime,
            annotations.mixes_models,
            annotations.user,
        )

    @property
    def optional_in(self) -> str | None:
        """The key of the gang that it runs with, and that can do without it."""
        elastic = self.membership and self.membership.elastic
        ungrouped = self.annotations.gang or self.annotations.gang_size == 1
        return elastic.gang if elastic and elastic.gang != self.gang and not ungrouped else None

    @property
    def title(self) -> str:
        """Its gang's namespace and name, for messages."""
        return f"{self.pod.metadata.namespace}/{self.gang_name or self.pod.metadata.name}"

    @property
    def leads_elastic_gang(self) -> bool:
        """Whether it is a head or a master, for which no number of workers can stand in."""
        return bool(self.membership and self.membership.elastic and not self.optional_in and self.membership.rank == 0)

    @property
    def has_controller(self) -> bool:
        return bool(self.pod.metadata.owner_references or self.membership)

    @property
    def has_failed(self) -> bool:
        """By itself or with its node. Any pod that is deleted can end as Failed, so that does not count."""
        status = self.pod.status
        lost = any(each.type == names.DISRUPTION_TARGET and each.reason in _NODE_FAULTS for each in status.conditions)
        return lost or (status.phase == "Failed" and not self.pod.metadata.deletion_timestamp)

    @property
    def finished(self) -> bool:
        return self.pod.finished

    @property
    def active(self) -> bool:
        return self.pod.active


def read_pod_info(pod: Pod, job: Job | None, facts: ClusterFacts, membership: Membership | None = None) -> PodInfo:
    """Raises BadInput for any error. A pod's annotations override its Job's, which override its workload's."""
    if not pod.spec.containers:
        raise BadInput("spec.containers: there are none; check the indentation, or add one")
    check_resources(pod.spec)
    check_labels(pod.metadata.labels)
    raw = _inherited_annotations(pod, job, membership)
    context = PodContext(
        pod, job, membership, facts, raw, pod_requests(pod), read_annotations(raw, facts.settings.levels)
    )
    translate(context, strict=True)
    if membership and membership.subgroups:  # Its operator may have repeated them in another scheduler's PodGroup.
        subgroups = tuple(_with_level_names(each, facts) for each in membership.subgroups)
        context.annotations = replace(context.annotations, subgroups=subgroups)
    annotations = context.annotations
    if not owning_job(pod) and not context.has_workload_gang and not context.blocked:
        _check_bare_gang(annotations, gate_name(pod.spec))
    if annotations.sku_count and not annotations.sku:
        raise BadInput(f"metadata.annotations: {names.SKU_COUNT} needs {names.SKU}; add the name of a SKU")
    requirements = _whole_requirements(context)
    blocked = context.blocked
    if gates := other_gates(pod.spec) if facts.settings.gke_gate else pod.spec.scheduling_gates:
        blocked = Gated(pod.metadata.name, gates[0].name)
    elif fields := list(unsupported_fields(pod.spec)):
        blocked = Unsupported(pod.metadata.name, " and ".join(fields))
    elif annotations.gpu_types and (
        other := next((n for n, _ in requirements.requests if n.startswith("nvidia.com/")), None)
    ):
        blocked = Unsupported(pod.metadata.name, f"{names.GPU_TYPE} beside {other}")
    return _pod_info(context, requirements, blocked)


def salvage_pod_info(pod: Pod, job: Job | None, facts: ClusterFacts, membership: Membership | None) -> PodInfo:
    """Read what can be read. A bad annotation must not hide a pod's use of a node, or take it out of its gang."""
    good, levels = {}, facts.settings.levels
    for key, text in _inherited_annotations(pod, job, membership).items():
        with suppress(BadInput):
            read_annotations({key: text}, levels)
            good[key] = text
    context = PodContext(pod, job, membership, facts, good, pod_requests(pod), read_annotations(good, levels))
    translate(context, strict=False)
    return _pod_info(context, _requirements(context, NodeRules()), None)


def lacks_gpu_limit(info: PodInfo) -> bool:
    """Whether it asks for GPUs only in another scheduler's annotations, without the limit that a kubelet needs."""
    annotations = info.annotations
    plain_share = (
        annotations.gpus <= 1 and not annotations.gpu_container and (annotations.gpu_memory or annotations.gpu_fraction)
    )
    return (
        bool(annotations.gpus or annotations.gpu_container)
        and not plain_share
        and not device_resources(pod_requests(info.pod))
    )


def _pod_info(context: PodContext, requirements: PodRequirements, blocked: Reason | None) -> PodInfo:
    pod, annotations, membership = context.pod, context.annotations, context.membership
    gang, name = _gang(pod, context.job, annotations, membership)
    if (elastic := membership and membership.elastic) and elastic.inseparable and gang == elastic.gang:
        least = min(max(elastic.least, least_size(annotations)), elastic.most)
        annotations = replace(annotations, elastic=True, gang_size=least)
    if annotations.restarts_together and not context.facts.settings.evicts:
        annotations = replace(annotations, restarts_together=False)
        context.ignored.append(f"{names.RESTART}: under --no-evict, only a lost member is replaced")
    is_alone = membership and name is None and not membership.elastic
    if is_alone and annotations.gang_size != 1 and (level := next(annotations.levels(), None)):
        context.ignored.append(f"topology {level}: it is in no gang, so it is not kept with its workload's other pods")
    ignored = (*(membership.ignored if membership else ()), *context.ignored)
    return PodInfo(
        pod, requirements, annotations, gang, name, blocked, None, membership, ignored, (*context.pod_groups,)
    )


def _with_level_names(subgroup: Subgroup, facts: ClusterFacts) -> Subgroup:
    require, prefer = (key and check_any_level(key, facts.settings.levels) for key in subgroup[:2])
    return subgroup._replace(require=require, prefer=prefer)


def _inherited_annotations(pod: Pod, job: Job | None, membership: Membership | None) -> Mapping[str, str]:
    if not job and not membership:
        return pod.metadata.annotations
    return {
        **(membership.annotations if membership else {}),
        **(job.metadata.annotations if job else {}),
        **pod.metadata.annotations,
    }


def recorded_size(info: PodInfo) -> int:
    """How many pods its gang needs, as recorded on the pod when it was bound. 0 if there is no record."""
    text = info.pod.metadata.annotations.get(names.PLACED, "")
    return needed_size(int(text) if text.isdecimal() and len(text) < 10 else 0, info)


def gang_in_workload(membership: Membership, annotations: Annotations) -> tuple[str | None, str | None]:
    """The key and name of the gang that its workload gives a pod, unless its annotations say otherwise."""
    if annotations.gang or (annotations.gang_size == 1 and not annotations.elastic):
        return None, None
    if (elastic := membership.elastic) and (elastic.inseparable or elastic.needed_from <= least_size(annotations)):
        return elastic.gang, elastic.gang_name
    return membership.gang, membership.gang_name


def least_size(annotations: Annotations) -> int:
    """The size that its author asks of a workload's gang, whatever the workload's own minimum."""
    return max(annotations.at_least, annotations.gang_size or 0)


def needed_size(size: int, info: PodInfo) -> int:
    """How many of `size` pods the member's gang cannot do without: all, unless it is elastic."""
    return min(size, info.annotations.gang_size or 1) if info.annotations.elastic else size


def placed_at(pod: Pod) -> float:
    """When the pod was scheduled. Without a PodScheduled condition, when it started or else was created; or 0."""
    stamp = next((c.last_transition_time for c in pod.status.conditions if c.type == "PodScheduled"), None)
    return seconds(stamp or pod.status.start_time or pod.metadata.creation_timestamp)


def on_nominated_node(pod: Pod) -> Pod:
    """Another scheduler's pod, as if it were where that scheduler is making room for it.

    If Berth filled that room, its pods would only be preempted again. The labels are left off, since the pod may yet go
    elsewhere, and must not draw others to this node by their affinity.
    """
    if pod.spec.node_name or not (node := pod.status.nominated_node_name):
        return pod
    meta, spec = structs.replace(pod.metadata, labels={}), structs.replace(pod.spec, node_name=node)
    return structs.replace(pod, metadata=meta, spec=spec)


def unpinned(info: PodInfo) -> PodInfo:
    """Without the nodeSelector by which an operator sends a follower to its leader's exclusive domain."""
    if not (keys := {each.topology_key for each in info.membership.exclusive} if info.membership else None):
        return info
    rules = info.requirements.rules
    rules = replace(rules, selector=tuple(each for each in rules.selector if each.key not in keys))
    return replace(info, requirements=replace(info.requirements, rules=rules))


def _check_bare_gang(annotations: Annotations, gate: str | None) -> None:
    if annotations.gang and not annotations.gang_size:
        raise BadInput(f"metadata.annotations: {names.GANG} needs {names.GANG_SIZE}; add the number of its pods")
    if not annotations.gang and not gate and (annotations.gang_size or 1) > 1:
        raise BadInput(f"metadata.annotations: {names.GANG_SIZE} needs {names.GANG}; add the name that its pods share")


def _gang(pod: Pod, job: Job | None, annotations: Annotations, membership: Membership | None) -> tuple[str, str | None]:
    owner, gate = owning_job(pod), gate_name(pod.spec)
    key, name = gang_in_workload(membership, annotations) if membership else (None, None)
    if key:
        return key, name
    if annotations.gang_size != 1 or (annotations.gang and (annotations.elastic or not owner)):
        if annotations.gang:
            return named_gang(pod.metadata.namespace, annotations.gang), annotations.gang
        indexed = is_indexed(job) and not is_sweep(job) if job else completion_index(pod) is not None
        if owner and (
            indexed
            or gate
            or annotations.gang_size
            or annotations.restarts_together
            or annotations.require
            or annotations.prefer
            or annotations.subgroups
            or hosts_per_slice(pod.spec) > 1
        ):
            return workload_gang(Job.KIND, pod.metadata.namespace, owner.name, owner.uid), owner.name
        if gate:
            return gate_gang(pod.metadata.namespace, gate), gate
    return single_pod_gang(pod.identity), None


def _likeness(context: PodContext) -> object:
    """What a pod's requirements follow from. It leaves out the fields in which the pods of one template differ."""
    pod = context.pod
    spec = structs.replace(pod.spec, node_name="", hostname="", subdomain="", volumes=[], resource_claims=[])
    system, devices = pod.metadata.labels.get(OS_LABEL), device_annotations(context.annotations)
    return spec, system, bool(claim_of(pod)), context.requests, devices, context.node_selector


@cached_by(_likeness)
def _whole_requirements(context: PodContext) -> PodRequirements:
    return _requirements(context, node_rules(context.pod, context.node_selector))


def _requirements(context: PodContext, rules: NodeRules) -> PodRequirements:
    pod, annotations = context.pod, context.annotations
    requests = {name: n for name, n in context.requests.items() if name not in RESOURCES and not vendor_of(name)}
    gpus, demands = read_device_request(pod, context.requests, annotations)
    if demands:
        rules = replace(rules, demands=(*rules.demands, *demands))
    amounts = sorted((name, min(amount, LARGEST)) for name, amount in (requests | {"pods": 1}).items() if amount)
    return _shared_requirements(tuple(amounts), gpus, rules, host_ports(pod.spec))


_shared_requirements = lru_cache(maxsize=4096)(PodRequirements)
