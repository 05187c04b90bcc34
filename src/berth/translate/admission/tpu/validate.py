"""Refuses TPU workloads that could only hang, each with the value that would work."""

import re

from berth.model.errors import BadInput, located, quoted
from berth.translate.nodes.tpu_shapes import (
    ACCELERATOR,
    DYNAMIC_TOPOLOGY,
    TOPOLOGY,
    check_topology,
    chips_of,
    chips_per_host,
    hosts_per_slice,
    needs_dynamic_slice,
    workers_per_slice,
)
from berth.translate.objects import names
from berth.translate.objects.core import Pod, PodSpec, Template
from berth.translate.workloads.operators.base import Workload, number
from berth.translate.workloads.operators.job import Job
from berth.translate.workloads.operators.jobset import JobSet
from berth.translate.workloads.operators.ray import RayCluster, WorkerGroup

_LONGEST_LABEL = 63
_LONGEST_RAY_CLUSTER = 53
"""KubeRay's own limit, which leaves room for the names of its Services."""

_MOST_HOSTS = 4096
"""More than any slice has. Each host is told the name of every other."""


def check_tpu_pod(pod: Pod, *, needs_topology: bool) -> None:
    """Which dynamic slices there can be is for GKE to say."""
    if not needs_dynamic_slice(pod.metadata.annotations, pod.spec):
        _check_spec(pod.spec, needs_topology=needs_topology)
    elif workers_per_slice(pod) > _MOST_HOSTS:
        raise BadInput(
            f"metadata.annotations[{DYNAMIC_TOPOLOGY}]: this is more than {_MOST_HOSTS} hosts; ask for fewer"
        )


def _takes_whole_slices(template: Template) -> bool:
    return any(chips_of(template.spec)) and not needs_dynamic_slice(template.metadata.annotations, template.spec)


def _check_spec(spec: PodSpec, *, needs_topology: bool = False) -> None:
    field, accelerator = f"spec.nodeSelector[{TOPOLOGY}]", spec.node_selector.get(ACCELERATOR, "")
    if not (topology := spec.node_selector.get(TOPOLOGY)):
        if needs_topology:
            raise BadInput(f"{field}: a Ray pod with TPUs needs this; add the shape of its slice, such as 2x2x1 or 4x4")
        return
    with located(field):
        sizes = chips_per_host(accelerator, check_topology(accelerator, topology))
    if sizes and (chips := sum(chips_of(spec))) not in sizes:
        fix = " or ".join(map(str, sizes))
        raise BadInput(f"spec.containers: {names.TPU} comes to {chips}, but a pod takes a whole host; ask for {fix}")
    if hosts_per_slice(spec) > _MOST_HOSTS:
        raise BadInput(f"{field}: {topology} is more than {_MOST_HOSTS} such pods; ask for all the chips of a host")


def _check_job(job: Job) -> None:
    spec = job.spec.template.spec
    if not _takes_whole_slices(job.spec.template):
        return
    with located("spec.template"):
        _check_spec(spec)
    hosts = hosts_per_slice(spec)
    for field, pods in (("parallelism", job.spec.parallelism), ("completions", job.spec.completions or 0)):
        if pods % hosts:
            fix = (pods // hosts + 1) * hosts
            raise BadInput(f"spec.{field}: {pods} is not a whole number of slices, as {_slice(spec)}; write {fix}")
    if hosts == 1:
        return
    if 0 < job.spec.parallelism < (job.spec.completions or 0):  # The next slice's pods would come one by one.
        raise BadInput(f"spec.parallelism: all of a multi-host Job must run at once; write {job.spec.completions}")
    size = number({**job.metadata.annotations, **job.spec.template.metadata.annotations}.get(names.GANG_SIZE))
    if size and size < hosts:
        raise BadInput(
            f"{names.GANG_SIZE}: {size} would split a slice, as {_slice(spec)}; write {job.spec.parallelism}"
        )
    if job.metadata.name:
        _check_name("metadata.name", job.metadata.name, f"-{_last_index(job)}")


def check_tpu_workload(workload: Workload) -> None:
    if isinstance(workload, Job):
        _check_job(workload)
    elif isinstance(workload, RayCluster):
        _check_ray_cluster(workload)
    elif isinstance(workload, JobSet):
        _check_jobset(workload)


def check_group_name(field: str, name: str, replica: int, hosts: int) -> None:
    """It begins each hostname, and the value of a label."""
    if hosts > 1 and not re.fullmatch(r"[a-z0-9][a-z0-9-]*", name):
        fix = re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-") or "workers"
        raise BadInput(f"{field}: {quoted(name)} cannot begin a DNS name; write {quoted(fix)}")
    _check_name(field, name, f"-{replica}-{hosts - 1}" if hosts > 1 else f"-{replica}")


def _check_ray_cluster(cluster: RayCluster) -> None:
    for position, group in enumerate(cluster.spec.worker_group_specs):
        if _takes_whole_slices(group.template):
            _check_group(f"spec.workerGroupSpecs[{position}]", group, cluster.most_replicas(group))
            if group.num_of_hosts > 1:
                _check_name("metadata.name", cluster.metadata.name, "", _LONGEST_RAY_CLUSTER)


def _check_group(where: str, group: WorkerGroup, replicas: int) -> None:
    spec = group.template.spec
    with located(f"{where}.template"):
        _check_spec(spec, needs_topology=True)
    if group.num_of_hosts != (hosts := hosts_per_slice(spec)):
        raise BadInput(f"{where}.numOfHosts: {group.num_of_hosts} will not do, as {_slice(spec)}; write {hosts}")
    check_group_name(f"{where}.groupName", group.group_name, max(0, replicas - 1), hosts)


def _check_jobset(jobset: JobSet) -> None:
    for position, role in enumerate(jobset.spec.replicated_jobs):
        with located(f"spec.replicatedJobs[{position}].template"):
            _check_job(role.template)
        if hosts_per_slice(role.template.spec.template.spec) > 1:
            suffix = f"-{role.name}-{max(0, role.replicas - 1)}-{_last_index(role.template)}"
            if len(suffix) >= _LONGEST_LABEL:
                rest = f"{jobset.metadata.name[:20]}-{suffix[len(role.name) + 1 :]}"
                _check_name(f"spec.replicatedJobs[{position}].name", role.name, rest)
            _check_name("metadata.name", jobset.metadata.name, suffix)


def _check_name(field: str, name: str, suffix: str, limit: int = _LONGEST_LABEL) -> None:
    if len(name) > (room := limit - len(suffix)):
        fix = quoted(name[:room].rstrip("-."))
        raise BadInput(f"{field}: {quoted(name)} is too long for DNS; use at most {room} characters, such as {fix}")


def _last_index(job: Job) -> int:
    return max(0, (job.spec.completions or job.spec.parallelism) - 1)


def _slice(spec: PodSpec) -> str:
    hosts = hosts_per_slice(spec)
    return f"{spec.node_selector[TOPOLOGY]} is {hosts} host{'s' * (hosts > 1)} of {sum(chips_of(spec))} chips"
