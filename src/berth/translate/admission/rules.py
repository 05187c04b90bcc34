"""What happens to a pod as it is created. The webhook serves this, and `berth plan` applies it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from msgspec.structs import replace

from berth.model.errors import BadInput, located, quoted
from berth.model.node_rules import Taint
from berth.model.quantity import GIB, format_quantity, parse_quantity
from berth.model.reasons import OwnerUnknown
from berth.translate.admission.facts import AdmissionFacts
from berth.translate.admission.tpu.mutate import TpuFacts, identify
from berth.translate.admission.tpu.validate import check_tpu_workload
from berth.translate.admission.tpu.worker_ids import with_slice_affinity
from berth.translate.nodes.node_pools import Term, type_terms
from berth.translate.nodes.tpu_shapes import chips_of, hosts_per_slice
from berth.translate.nodes.vendors import NVIDIA, vendor_of
from berth.translate.objects import names
from berth.translate.objects.core import (
    Affinity,
    Container,
    Expression,
    NodeAffinity,
    NodeTerm,
    NodeTerms,
    Pod,
    Toleration,
)
from berth.translate.tenants.job_defaults import check_runtime
from berth.translate.tenants.spec import Sku, TenantSpec
from berth.translate.workloads.operators.apps import MUST_BE_PARALLEL, StatefulSet
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, check_job, first_pod
from berth.translate.workloads.operators.membership import Membership, membership_of
from berth.translate.workloads.operators.trainer import TrainJob
from berth.translate.workloads.pod_info import PodInfo, lacks_gpu_limit, read_pod_info, salvage_pod_info
from berth.translate.workloads.spec.annotations import Annotations, check_labels, read_annotations
from berth.translate.workloads.spec.gpu_claim import claim_of, with_claim
from berth.translate.workloads.spec.node_constraints import node_rules

HOST_RESERVE = 4 * GIB
"""What `memoryLimit: host` leaves to the node."""


@dataclass
class Admitted:
    pod: Pod
    """It shares with the original whatever is unchanged."""
    warnings: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    """The variables added to its first TPU container."""


Admit: TypeAlias = Callable[[Pod, Job | None, AdmissionFacts, Membership | None, TpuFacts | None, str], Admitted]


def admit(
    pod: Pod,
    job: Job | None,
    facts: AdmissionFacts,
    membership: Membership | None = None,
    tpu: TpuFacts | None = None,
    unique: str = "",
) -> Admitted:
    """Raises BadInput for a pod that is to be refused. `unique` names its claim, as it has no UID or name yet."""
    info = read_pod_info(pod, job, facts.cluster, membership)
    annotations, requirements = info.annotations, info.requirements
    admitted = admit_devices(info, facts, tpu)
    if annotations.sku:
        apply_sku(admitted, info, job, facts)
    else:
        admitted.pod = _without_sku_record(admitted.pod)
    has_gpus = NVIDIA.plugin_class in requirements.gpus.classes
    if annotations.sku or has_gpus:  # A SKU has changed its resources, and either has given it a toleration.
        requirements = read_pod_info(admitted.pod, job, facts.cluster, membership).requirements
        has_gpus = NVIDIA.plugin_class in requirements.gpus.classes
    if has_gpus and (types := annotations.gpu_types):
        admitted.pod = _with_type_affinity(admitted.pod, type_terms(types, facts.nodes.model_labels(types)))
    # A pod that names its own node is never scheduled, so nobody would write its claim.
    if claim_of(pod) or (has_gpus and not pod.spec.node_name and facts.agent_could_run(requirements)):
        admitted.pod = with_claim(admitted.pod, unique)
    return admitted


def admit_devices(info: PodInfo, facts: AdmissionFacts, tpu: TpuFacts | None) -> Admitted:
    """Check the pod's virtual cluster, and add its TPU identity, GPU limit and tolerations."""
    pod, annotations = info.pod, info.annotations
    # A PodGroup that has not been seen may be what names the virtual cluster.
    if annotations.sku or not isinstance(info.blocked, OwnerUnknown):
        spec = facts.tenant_of(pod.metadata.namespace, annotations.virtual_cluster)
        if spec:
            check_runtime(spec.tenant, annotations.max_runtime)
    admitted = _with_tpus(pod, tpu or TpuFacts())
    admitted.warnings += (f"ignored {note}" for note in info.ignored)
    if lacks_gpu_limit(info):
        admitted.pod = _with_gpu_limit(admitted.pod, annotations)
    vendors = [vendor_of(each.name) for each in info.requirements.gpus.classes]
    for vendor in filter(None, [*vendors, NVIDIA if annotations.sku else None]):
        admitted.pod = _tolerating(admitted.pod, vendor.resource)
    return admitted


def apply_sku(admitted: Admitted, info: PodInfo, job: Job | None, facts: AdmissionFacts) -> None:
    """Give the admitted pod the requests and limits of the SKU that it names."""
    annotations = info.annotations
    spec = facts.tenant_of(info.pod.metadata.namespace, annotations.virtual_cluster)
    sku, count = _find_sku(annotations.sku or "", spec), annotations.sku_count or 1
    if sku.memory_limit is None:
        sized = read_pod_info(_with_sku(admitted.pod, annotations, sku, 0, []), job, facts.cluster, info.membership)
        limit = max(sku.memory * count, facts.nodes.largest_node_memory(sized.requirements) - HOST_RESERVE)
    else:
        limit = sku.memory_limit * count
    admitted.pod = _with_sku(admitted.pod, annotations, sku, limit, admitted.warnings)


def admit_for_another_scheduler(pod: Pod, tpu: TpuFacts) -> Admitted:
    """For a KubeRay TPU pod. It gets its identity, and none of Berth's other rules."""
    admitted = _with_tpus(pod, tpu)
    if hosts_per_slice(pod.spec) > 1:
        admitted.pod = with_slice_affinity(admitted.pod)
    return admitted


def check_workload(
    workload: Workload, facts: AdmissionFacts, admit: Admit = admit, parent: Workload | None = None
) -> list[str]:
    """Refuse a workload whose pods would be refused. Returns their warnings. `parent` is, say, a Job's JobSet."""
    job = workload if isinstance(workload, Job) else None
    if job:
        check_job(job)
    check_tpu_workload(workload)
    samples = {"spec.template": first_pod(job)} if job else _sample_pods(workload, facts)
    if samples or isinstance(workload, TrainJob):
        check_labels(workload.metadata.labels)
        read_annotations(workload.metadata.annotations, facts.cluster.settings.levels)
    warnings, owner = [], parent if job else workload
    for where, pod in samples.items():
        membership = membership_of(pod, owner) if owner else None
        with located(where):
            warnings += admit(pod, job, facts, membership, TpuFacts(owner), "").warnings
        if isinstance(workload, StatefulSet):
            check_start_order(workload, pod, facts)
    return warnings


def check_start_order(workload: StatefulSet, pod: Pod, facts: AdmissionFacts) -> None:
    """Refuse a gang whose first pod would wait for ever for the second. `pod` is any that the StatefulSet makes."""
    if workload.starts_in_order:
        info = salvage_pod_info(pod, None, facts.cluster, membership_of(pod, workload))
        if (info.annotations.gang_size or 1) > 1:
            raise BadInput(MUST_BE_PARALLEL)


def _sample_pods(workload: Workload, facts: AdmissionFacts) -> dict[str, Pod]:
    """A pod for each template that names Berth, by the template's path. The others are not held to Berth's rules."""
    ours = facts.cluster.settings.scheduler_names
    pod_sets = {each.where: each for each in workload.pod_sets() if each.template.spec.scheduler_name in ours}
    return {where: each.pod(0, workload.metadata.namespace) for where, each in pod_sets.items()}


def _with_tpus(pod: Pod, facts: TpuFacts) -> Admitted:
    admitted = Admitted(pod)
    if any(chips_of(pod.spec)):
        admitted.pod, admitted.env = identify(_tolerating(pod, names.TPU), facts, admitted.warnings)
    return admitted


def _tolerating(pod: Pod, resource: str) -> Pod:
    """Nodes with accelerators are tainted with the name of the resource."""
    if node_rules(pod).tolerates(Taint(resource, "present")):
        return pod
    toleration = Toleration(resource, "Exists", effect="NoSchedule")
    return replace(pod, spec=replace(pod.spec, tolerations=[*pod.spec.tolerations, toleration]))


def _with_gpu_limit(pod: Pod, annotations: Annotations) -> Pod:
    name, limit = annotations.gpu_container or pod.spec.containers[0].name, {names.GPU: str(annotations.gpus or 1)}

    def limited(container: Container) -> Container:
        own = container.resources
        given = replace(own, requests=own.requests | limit, limits=own.limits | limit)
        return replace(container, resources=given) if container.name == name else container

    first, others = list(map(limited, pod.spec.init_containers)), list(map(limited, pod.spec.containers))
    return replace(pod, spec=replace(pod.spec, init_containers=first, containers=others))


def _find_sku(name: str, spec: TenantSpec | None) -> Sku:
    with located(f"metadata.annotations[{names.SKU}]"):
        if spec is None:
            raise BadInput(f"{quoted(name)} needs a virtual cluster, and this namespace is in none; ask for resources")
        if name not in spec.skus:
            known = f"use one of {', '.join(spec.skus)}" if spec.skus else "it has none, so ask for resources"
            raise BadInput(f"{quoted(name)} is not a SKU of {spec.tenant.name}; {known}")
    return spec.skus[name]


def _with_sku(pod: Pod, annotations: Annotations, sku: Sku, memory_limit: int, warnings: list[str]) -> Pod:
    """The SKU goes to the container that asks for GPUs, or else to the first."""
    count = annotations.sku_count or 1
    containers = list(pod.spec.containers)
    position = next((n for n, each in enumerate(containers) if names.GPU in each.resources.limits), 0)
    stated = containers[position].resources
    requests, limits = dict(stated.requests), dict(stated.limits)
    amounts = {"cpu": sku.cpu * count, "memory": sku.memory * count, names.GPU: sku.gpus * count}
    for resource, amount in amounts.items():
        own = requests.get(resource) or limits.get(resource)
        if amount or resource == names.GPU:
            if own and parse_quantity(resource, own) != amount:
                warnings.append(
                    f"SKU {annotations.sku} sets {resource} to {format_quantity(resource, amount)}, not {own}"
                )
            requests[resource] = format_quantity(resource, amount)
    if sku.gpus:
        limits[names.GPU] = requests[names.GPU]
    else:
        del requests[names.GPU]
        limits.pop(names.GPU, None)
    if memory_limit:
        limits["memory"] = format_quantity("memory", memory_limit)
    if "cpu" in limits and parse_quantity("cpu", limits["cpu"]) < amounts["cpu"]:
        limits["cpu"] = requests["cpu"]
    containers[position] = replace(containers[position], resources=replace(stated, requests=requests, limits=limits))

    written = {**pod.metadata.annotations, names.SKU_APPLIED: f"{count} x {annotations.sku}"}
    # More of a share is a larger share, unless the SKU says on how many GPUs it is.
    if share := sku.gpu_memory * (1 if sku.gpus else count):
        if annotations.gpu_memory not in (0, share):
            raise BadInput(
                f"metadata.annotations[{names.GPU_MEMORY}]: SKU {annotations.sku} sets this; remove one of them"
            )
        written[names.GPU_MEMORY] = format_quantity("memory", share)
    return Pod(replace(pod.metadata, annotations=written), replace(pod.spec, containers=containers), pod.status)


def _without_sku_record(pod: Pod) -> Pod:
    """Remove a forged annotation. An admission policy could not tell it from one that the webhook wrote."""
    written = {key: text for key, text in pod.metadata.annotations.items() if key != names.SKU_APPLIED}
    return replace(pod, metadata=replace(pod.metadata, annotations=written))


def _with_type_affinity(pod: Pod, choices: Sequence[Term]) -> Pod:
    """Repeats the pod's GPU types as node affinity, which is what autoscalers read."""
    if not choices:
        return pod
    affinity = pod.spec.affinity or Affinity()
    required = affinity.node_affinity and affinity.node_affinity.required
    wanted = [[Expression(each.key, each.operator, list(each.values)) for each in term] for term in choices]
    own = required.node_selector_terms if required else [NodeTerm()]
    if required and any(
        term == NodeTerm() or any(more[0] in term.match_expressions for more in wanted) for term in own
    ):
        return pod
    terms = [replace(term, match_expressions=[*term.match_expressions, *more]) for term in own for more in wanted]
    affinity = replace(affinity, node_affinity=NodeAffinity(NodeTerms(terms)))
    return replace(pod, spec=replace(pod.spec, affinity=affinity))
