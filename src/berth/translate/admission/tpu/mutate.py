"""What admission does to a pod that asks for TPUs, whichever scheduler it is for."""

from typing import NamedTuple

from berth.model.errors import BadInput
from berth.translate.admission.tpu.environment import (
    COORDINATOR,
    NUM_SLICES,
    Identity,
    job_identity,
    ray_identity,
    stated,
    with_identity,
)
from berth.translate.admission.tpu.validate import check_group_name, check_tpu_pod
from berth.translate.admission.tpu.worker_ids import WorkerId, stated_id, tpu_group_of, with_replica_label
from berth.translate.nodes.tpu_shapes import TOPOLOGY, workers_per_slice
from berth.translate.objects.core import EnvVar, Pod
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import completion_index, owning_job
from berth.translate.workloads.operators.ray import GROUP, HOST_INDEX


class TpuFacts(NamedTuple):
    """What a pod's identity depends on, and the pod does not say."""

    workload: Workload | None = None
    worker: WorkerId | None = None
    """For a Ray pod that states none."""
    service: str = ""
    """The name of its RayCluster's headless Service."""


def identify(pod: Pod, facts: TpuFacts, warnings: list[str]) -> tuple[Pod, dict[str, str]]:
    """The pod with its TPU identity, if it has one, and the variables added to its first TPU container."""
    group = tpu_group_of(pod)
    check_tpu_pod(pod, needs_topology=bool(group))
    identity: Identity | None = None
    if group:
        identity = ray_identity(pod, _checked_id(pod, facts.worker), facts.service)
        pod = with_replica_label(pod, identity.slice_name)
    elif TOPOLOGY in pod.spec.node_selector:
        identity = job_identity(pod, facts.workload)
    if identity is None:
        warnings += _no_identity_warnings(pod)
        return pod, {}
    warnings += _warnings(pod, identity, facts.workload)
    identified, gains = with_identity(pod, identity)
    return identified, {each.name: _as_text(each) for each in gains}


def _checked_id(pod: Pod, reserved: WorkerId | None) -> WorkerId:
    worker, hosts = stated_id(pod) or reserved or WorkerId(0, 0), workers_per_slice(pod)
    if worker.host >= hosts:
        raise BadInput(f"metadata.labels[{HOST_INDEX}]: its slice has no host {worker.host}; set numOfHosts to {hosts}")
    check_group_name(f"metadata.labels[{GROUP}]", pod.metadata.labels[GROUP], worker.replica, hosts)
    return worker


def _warnings(pod: Pod, identity: Identity, workload: Workload | None) -> list[str]:
    if not identity.multi_host:
        if any(stated(each, NUM_SLICES) and not stated(each, COORDINATOR) for each in pod.spec.containers):
            return [f"single-host TPU workers have no DNS names, so {identity.group} must set {COORDINATOR}"]
    elif identity.keeps_own_env and not pod.spec.subdomain and workload is None:
        return [f"{identity.group} has no subdomain, so its hosts need a headless Service named {identity.subdomain}"]
    return []


def _no_identity_warnings(pod: Pod) -> list[str]:
    numbers_itself = any(stated(each, "TPU_WORKER_ID") for each in pod.spec.containers)
    job = owning_job(pod)
    if not job or completion_index(pod) is not None or workers_per_slice(pod) == 1 or numbers_itself:
        return []
    return [
        f"Job {job.name} is not Indexed, so its hosts get no TPU_WORKER_ID or TPU_WORKER_HOSTNAMES "
        "and cannot find each other; set completionMode: Indexed"
    ]


def _as_text(variable: EnvVar) -> str:
    return f"<{variable.value_from['fieldRef']['fieldPath']}>" if variable.value_from else variable.value
