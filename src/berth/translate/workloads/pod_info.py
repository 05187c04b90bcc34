"""One pod, read for scheduling."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache

from msgspec import structs

from berth.model.errors import BadInput
from berth.model.gang import DeviceRequest, PodRequirements, SchedulingPolicy
from berth.model.node_info import TPU
from berth.model.node_rules import DerivedNodeRule, NodeRules, Requirement
from berth.model.quantity import LARGEST
from berth.model.reasons import Gated, Reason, Unsupported
from berth.translate.nodes.tpu_shapes import LONE_HOST, NO_TPUS, SLICE, hosts_per_slice
from berth.translate.objects import names
from berth.translate.objects.core import Job, Pod, seconds
from berth.translate.objects.pod_resources import check_resources, pod_requests
from berth.translate.workloads.compat import RESOURCES, translate
from berth.translate.workloads.compat.context import ClusterFacts, GroupKey, PodContext
from berth.translate.workloads.gang_keys import gate_gang, named_gang, single_pod_gang, workload_gang
from berth.translate.workloads.operators.membership import Membership
from berth.translate.workloads.spec.annotations import Annotations, check_labels, read_annotations
from berth.translate.workloads.spec.batch_job import completion_index, is_indexed, owning_job
from berth.translate.workloads.spec.gke_gate import gate_name, other_gates
from berth.translate.workloads.spec.gpu_claim import NO_AGENT, claim_of
from berth.translate.workloads.spec.node_constraints import host_ports, node_rules, unsupported_fields

_MOST_GPUS = 2**16
_TPUS = DerivedNodeRule("having no TPUs", ((Requirement(SLICE, "Exists"),),))
_MULTI_HOST = DerivedNodeRule("being a single-host TPU slice", ((Requirement(LONE_HOST, "DoesNotExist"),),))


@dataclass(slots=True)
class PodInfo:
    """A pod, as a member of its gang."""

    pod: Pod
    requirements: PodRequirements
    wishes: Annotations
    gang: str
    """The gang's key, which is unique in the cluster."""
    gang_name: str | None
    """None for an independent pod."""
    blocked: Reason | None = None
    tenant: str | None = None
    post: Membership | None = None
    ignored: Sequence[str] = ()
    """What it says in another scheduler's words that has no effect here."""
    pod_groups: Sequence[GroupKey] = ()

    @property
    def policy(self) -> SchedulingPolicy:
        spec, wishes = self.pod.spec, self.wishes
        preempts = spec.preemption_policy != "Never"
        return SchedulingPolicy(
            self.tenant, spec.priority or wishes.priority or 0, wishes.capacity, preempts, wishes.max_runtime
        )

    @property
    def title(self) -> str:
        """Its gang, as people know it."""
        return f"{self.pod.metadata.namespace}/{self.gang_name or self.pod.metadata.name}"

    @property
    def finished(self) -> bool:
        return self.pod.finished

    @property
    def active(self) -> bool:
        return self.pod.active


def read_member(pod: Pod, job: Job | None, known: ClusterFacts, post: Membership | None = None) -> PodInfo:
    """Read a pod strictly. Its own annotations count for more than its Job's, and those than its workload's."""
    if not pod.spec.containers:
        raise BadInput("spec.containers: there are none; check the indentation, or add one")
    check_resources(pod.spec)
    check_labels(pod.metadata.labels)
    annotations = _annotations(pod, job, post)
    reading = PodContext(
        pod, job, post, known, annotations, pod_requests(pod), read_annotations(annotations, known.settings.levels)
    )
    translate(reading, strict=True)
    wishes = reading.wishes
    if not owning_job(pod) and not (post and post.gang) and not reading.blocked:
        _check_bare_gang(wishes, gate_name(pod.spec))
    if wishes.sku_count and not wishes.sku:
        raise BadInput(f"metadata.annotations: {names.SKU_COUNT} needs {names.SKU}; add the name of a SKU")
    requirements = _shape(reading, node_rules(pod))
    blocked = reading.blocked
    if gates := other_gates(pod.spec) if known.settings.serves_gate else pod.spec.scheduling_gates:
        blocked = Gated(pod.metadata.name, gates[0].name)
    elif fields := list(unsupported_fields(pod.spec)):
        blocked = Unsupported(pod.metadata.name, " and ".join(fields))
    elif (
        wishes.gpu_types
        and requirements.gpus.types != (TPU,)
        and (other := next((n for n, _ in requirements.requests if n.startswith("nvidia.com/")), None))
    ):
        blocked = Unsupported(pod.metadata.name, f"{names.GPU_TYPE} beside {other}")
    return _member(reading, requirements, blocked)


def salvage_member(pod: Pod, job: Job | None, known: ClusterFacts, post: Membership | None) -> PodInfo:
    """Read what can be read. A bad annotation must not hide a pod's use of a node, or part it from its gang."""
    good, levels = {}, known.settings.levels
    for key, text in _annotations(pod, job, post).items():
        with suppress(BadInput):
            read_annotations({key: text}, levels)
            good[key] = text
    reading = PodContext(pod, job, post, known, good, pod_requests(pod), read_annotations(good, levels))
    translate(reading, strict=False)
    return _member(reading, _shape(reading, NodeRules()), None)


def lacks_gpu_limit(member: PodInfo) -> bool:
    """Whether only another scheduler's words say how many GPUs it has, or for which container. A kubelet needs more."""
    wishes = member.wishes
    plain_share = wishes.gpus <= 1 and not wishes.gpu_container and (wishes.gpu_memory or wishes.gpu_fraction)
    return bool(wishes.gpus or wishes.gpu_container) and not plain_share and not pod_requests(member.pod).get(names.GPU)


def _member(reading: PodContext, requirements: PodRequirements, blocked: Reason | None) -> PodInfo:
    pod, wishes, post = reading.pod, reading.wishes, reading.post
    gang, name = _gang(pod, reading.job, wishes, post)
    if post and name is None and wishes.gang_size != 1 and (level := next(wishes.levels(), None)):
        reading.ignored.append(f"topology {level}: it is in no gang, so it is not kept with its workload's other pods")
    ignored = (*(post.ignored if post else ()), *reading.ignored)
    return PodInfo(pod, requirements, wishes, gang, name, blocked, None, post, ignored, (*reading.pod_groups,))


def _annotations(pod: Pod, job: Job | None, post: Membership | None) -> Mapping[str, str]:
    if not job and not post:
        return pod.metadata.annotations
    return {
        **(post.annotations if post else {}),
        **(job.metadata.annotations if job else {}),
        **pod.metadata.annotations,
    }


def recorded_size(member: PodInfo) -> int:
    """How many pods its gang needs, as recorded on the pod when it was bound. 0 if there is no record."""
    text = member.pod.metadata.annotations.get(names.PLACED, "")
    return needed_size(int(text) if text.isdecimal() and len(text) < 10 else 0, member)


def needed_size(size: int, member: PodInfo) -> int:
    """How many of `size` pods the member's gang cannot do without: all, unless it is elastic."""
    return min(size, member.wishes.gang_size or 1) if member.wishes.elastic else size


def placed_at(pod: Pod) -> float:
    """Or when it was created, if no condition says."""
    stamp = next((c.last_transition_time for c in pod.status.conditions if c.type == "PodScheduled"), None)
    return seconds(stamp or pod.metadata.creation_timestamp)


def on_nominated_node(pod: Pod) -> Pod:
    """Another scheduler's pod, as if it were where that scheduler is making room for it.

    If Berth filled that room, its pods would only be preempted again. The labels are left off, since the pod may yet go
    elsewhere, and must not draw others to this node by their affinity.
    """
    if pod.spec.node_name or not (node := pod.status.nominated_node_name):
        return pod
    meta, spec = structs.replace(pod.metadata, labels={}), structs.replace(pod.spec, node_name=node)
    return structs.replace(pod, metadata=meta, spec=spec)


def _check_bare_gang(wishes: Annotations, gate: str | None) -> None:
    if wishes.gang and not wishes.gang_size:
        raise BadInput(f"metadata.annotations: {names.GANG} needs {names.GANG_SIZE}; add the number of its pods")
    if not wishes.gang and not gate and (wishes.gang_size or 1) > 1:
        raise BadInput(f"metadata.annotations: {names.GANG_SIZE} needs {names.GANG}; add the name that its pods share")


def _gang(pod: Pod, job: Job | None, wishes: Annotations, post: Membership | None) -> tuple[str, str | None]:
    owner, gate = owning_job(pod), gate_name(pod.spec)
    if post and post.gang and not wishes.gang and wishes.gang_size != 1:
        return post.gang, post.gang_name
    if wishes.gang_size != 1 or (wishes.gang and (wishes.elastic or not owner)):
        if wishes.gang:
            return named_gang(pod.metadata.namespace, wishes.gang), wishes.gang
        indexed = is_indexed(job) if job else completion_index(pod) is not None
        if owner and (
            indexed
            or gate
            or wishes.gang_size
            or wishes.require
            or wishes.prefer
            or wishes.slices
            or hosts_per_slice(pod.spec) > 1
        ):
            return workload_gang(Job.KIND, pod.metadata.namespace, owner.name, owner.uid), owner.name
        if gate:
            return gate_gang(pod.metadata.namespace, gate), gate
    return single_pod_gang(pod.identity), None


def _shape(reading: PodContext, rules: NodeRules) -> PodRequirements:
    pod, wishes = reading.pod, reading.wishes
    requests = {name: amount for name, amount in reading.requests.items() if name not in RESOURCES}
    shares = bool(wishes.gpu_memory or wishes.gpu_fraction)
    count = min(requests.pop(names.GPU, 0) or wishes.gpus, _MOST_GPUS) or int(shares)
    # A launcher takes its workload's annotations too. With no GPU of its own, they do not bind it.
    gpus = DeviceRequest()
    if count:
        gpus = DeviceRequest(
            count, wishes.gpu_memory, wishes.gpu_types, wishes.gpu_link if count > 1 else 0, wishes.gpu_fraction
        )
        rules = replace(rules, demands=(NO_TPUS,) if claim_of(pod) else (NO_TPUS, NO_AGENT))
    elif chips := min(requests.pop(names.TPU, 0), _MOST_GPUS):
        demands = (_TPUS, _MULTI_HOST) if hosts_per_slice(pod.spec) > 1 else (_TPUS,)
        gpus, rules = DeviceRequest(chips, types=(TPU,)), replace(rules, demands=demands)
    amounts = sorted((name, min(amount, LARGEST)) for name, amount in (requests | {"pods": 1}).items() if amount)
    return _shared_shape(tuple(amounts), gpus, rules, host_ports(pod.spec))


_shared_shape = lru_cache(maxsize=4096)(PodRequirements)
