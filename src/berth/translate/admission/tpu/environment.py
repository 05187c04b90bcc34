"""What a TPU worker is told about itself and its peers. The names and formats are the KubeRay TPU webhook's."""

from typing import NamedTuple

from msgspec.structs import replace

from berth.translate.admission.tpu.worker_ids import WorkerId
from berth.translate.nodes.tpu_shapes import ACCELERATOR, chips_of, workers_per_slice
from berth.translate.objects.core import Container, EnvVar, Pod, PodSpec
from berth.translate.workloads.operators.base import Workload, number
from berth.translate.workloads.operators.job import completion_index, owning_job
from berth.translate.workloads.operators.jobset import JOB_INDEX, NAME, ROLE, JobSet
from berth.translate.workloads.operators.ray import CLUSTER, GROUP

NUM_SLICES, COORDINATOR = "MEGASCALE_NUM_SLICES", "MEGASCALE_COORDINATOR_ADDRESS"
_HOST_IP = "TPU_DEVICE_PLUGIN_HOST_IP"
_MEGASCALE_PORT, _PROCESS_PORT, _PLUGIN_PORT = 8081, 8471, 2112


class Identity(NamedTuple):
    group: str
    id: WorkerId
    hostnames: list[str]
    """Of its slice, in order."""
    coordinator: str
    """The hostname of the first host of the group's first slice."""
    subdomain: str
    keeps_own_env: bool = False
    """Whether every variable that the pod already sets is kept, even one that looks like a placeholder."""

    @property
    def slice_name(self) -> str:
        return f"{self.group}-{self.id.replica}"

    @property
    def multi_host(self) -> bool:
        return len(self.hostnames) > 1


def ray_identity(pod: Pod, worker: WorkerId, service: str) -> Identity:
    """Without a `service`, the name is the one that KubeRay has given it since 1.4."""
    cluster, group = pod.metadata.labels[CLUSTER], pod.metadata.labels[GROUP]
    hostnames = [f"{group}-{worker.replica}-{host}" for host in range(workers_per_slice(pod))]
    return Identity(group, worker, hostnames, f"{group}-0-0", service or f"{cluster}-headless")


def job_identity(pod: Pod, workload: Workload | None) -> Identity | None:
    """A Job of several slices fills them in the order of its indexes. None for a pod of no Indexed Job."""
    index, hosts = completion_index(pod), workers_per_slice(pod)
    jobset, role, job_index = (pod.metadata.labels.get(mark, "") for mark in (NAME, ROLE, JOB_INDEX))
    if index is None:
        return None
    if jobset and role:
        group, job, first_job = f"{jobset}-{role}", f"{jobset}-{role}-{job_index}", f"{jobset}-{role}-0"
        subdomain, size = _jobset_layout(workload, role)
        subdomain, slices_before = subdomain or jobset, (number(job_index) or 0) * max(1, size // hosts)
    elif owner := owning_job(pod):
        group = job = first_job = subdomain = owner.name
        slices_before = 0
    else:
        return None
    nth, host = divmod(index, hosts)
    hostnames = [f"{job}-{nth * hosts + peer}" for peer in range(hosts)]
    worker = WorkerId(slices_before + nth, host)
    return Identity(group, worker, hostnames, f"{first_job}-0", pod.spec.subdomain or subdomain, keeps_own_env=True)


def with_identity(pod: Pod, identity: Identity) -> tuple[Pod, list[EnvVar]]:
    """Also returns the variables added to its first TPU container."""
    spec, containers = pod.spec, list(pod.spec.containers)
    positions = [position for position, chips in enumerate(chips_of(spec)) if chips]
    gains = []
    for process, position in enumerate(positions):
        container = containers[position]
        wanted = _variables(identity, spec, container, process, len(positions))
        gains.append([each for each in wanted if not _is_kept(stated(container, each.name), each, identity, process)])
        containers[position] = replace(container, env=[*container.env, *gains[-1]])
    spec = replace(spec, containers=containers)
    if identity.multi_host:
        spec = replace(spec, hostname=identity.hostnames[identity.id.host], subdomain=identity.subdomain)
    return replace(pod, spec=spec), gains[0]


def stated(container: Container, name: str) -> EnvVar | None:
    """Of several entries, the last counts."""
    entry = next((each for each in reversed(container.env) if each.name == name), None)
    return entry if entry and (entry.value or entry.value_from) else None


def _jobset_layout(workload: Workload | None, role: str) -> tuple[str, int]:
    """Its own choice of subdomain, and how many pods each Job of the role has."""
    if not isinstance(workload, JobSet):
        return "", 0
    jobs = (each.template.spec for each in workload.spec.replicated_jobs if each.name == role)
    return workload.spec.network.subdomain, next((job.completions or job.parallelism for job in jobs), 0)


def _variables(identity: Identity, spec: PodSpec, container: Container, process: int, processes: int) -> list[EnvVar]:
    """Each TPU container of a pod is a process. Where a host can have several, each needs its own ID and ports."""
    with_ports = processes > 1 or spec.node_selector.get(ACCELERATOR, "").startswith("tpu7x")
    peers = [f"{hostname}.{identity.subdomain}" for hostname in identity.hostnames]
    values: dict[str, str | int] = {}
    if stated(container, NUM_SLICES):
        values["MEGASCALE_SLICE_ID"] = identity.id.replica
        if identity.multi_host:  # A lone host has no DNS record.
            port = f":{_MEGASCALE_PORT}" if with_ports else ""
            values[COORDINATOR] = f"{identity.coordinator}.{identity.subdomain}{port}"
        values["MEGASCALE_PORT"] = _MEGASCALE_PORT + process
    if identity.multi_host:
        values["TPU_WORKER_HOSTNAMES"] = ",".join(peers)
    if identity.multi_host and with_ports:
        ports = range(_PROCESS_PORT, _PROCESS_PORT + processes)
        values["TPU_PROCESS_ADDRESSES"] = ",".join(f"{peer}:{port}" for peer in peers for port in ports)
        values["TPU_PROCESS_PORT"] = ports[process]
    values["TPU_WORKER_ID"] = identity.id.host * processes + process
    values["TPU_NAME"] = identity.slice_name
    return [
        *(EnvVar(name, str(value)) for name, value in values.items()),
        # The kubelet expands only variables that come earlier.
        EnvVar(_HOST_IP, value_from={"fieldRef": {"fieldPath": "status.hostIP"}}),
        EnvVar("TPU_DEVICE_PLUGIN_ADDR", f"$({_HOST_IP}):{_PLUGIN_PORT}"),
    ]


def _is_kept(own: EnvVar | None, wanted: EnvVar, identity: Identity, process: int) -> bool:
    """In a Ray pod, a value that would describe a lone host is taken for a placeholder."""
    if own is None:
        return False
    if identity.keeps_own_env or own.value == wanted.value or own.name == _HOST_IP:
        return True
    placeholder = {
        "TPU_WORKER_HOSTNAMES": own.value == "localhost",
        "TPU_PROCESS_ADDRESSES": "localhost" in own.value,
        "TPU_WORKER_ID": own.value == str(process),
    }
    return bool(own.value) and not placeholder.get(own.name)
