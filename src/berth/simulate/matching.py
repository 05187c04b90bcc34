"""Gives a trace's jobs what the cluster would give them: its own names for teams and GPUs, and its time limits."""

from collections import Counter
from collections.abc import Sequence
from functools import cache

from berth.model.errors import BadInput, quoted
from berth.simulate.fleet import Fleet
from berth.simulate.job import TraceJob
from berth.translate.tenants.job_defaults import runtime_limit
from berth.translate.workloads.compat.hived import dns_name


def with_local_names(jobs: Sequence[TraceJob], fleet: Fleet, notes: list[str]) -> list[TraceJob]:
    """Slurm's accounts need not be valid in Kubernetes, and its GPU types are whatever an administrator called them."""
    devices = {gpu for node in fleet.nodes.values() for gpu in node.devices.gpus}
    unknown = Counter[str]()

    @cache
    def tenant(name: str) -> str:
        return dns_name(name) if name not in fleet.tenants and dns_name(name) in fleet.tenants else name

    @cache
    def is_present(gpu_type: str) -> bool:
        return any(gpu.is_type(gpu_type) for gpu in devices)

    def renamed(job: TraceJob) -> TraceJob:
        if not any(map(is_present, job.gpu_types)):
            unknown.update(job.gpu_types)
            job = job._replace(gpu_types=())
        return job._replace(tenant=tenant(job.tenant))

    jobs = [renamed(job) if job.recorded else job for job in jobs]
    if unknown:
        named = ", ".join(quoted(each) for each, _ in unknown.most_common(5))
        notes.append(f"the cluster has no GPU of these types, so their jobs take any: {named}")
    return jobs


def time_limit(job: TraceJob, fleet: Fleet) -> int | None:
    """Seconds, or 0 for none. None if it asks for more than its tenant allows, and so never starts."""
    if job.tenant not in fleet.tenants:
        return job.max_runtime
    try:
        return runtime_limit(fleet.tenants[job.tenant], job.max_runtime)
    except BadInput:
        return None
