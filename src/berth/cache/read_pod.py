"""Parses a pod with its workload and its virtual cluster. An error becomes the reason why the pod is pending."""

from dataclasses import replace
from functools import reduce

from msgspec import structs

from berth.cache.owners import PodWithMembership
from berth.cache.source import Source
from berth.cache.tenants import TenantCache
from berth.engine.state.assignment import Assignment
from berth.model.errors import BadInput
from berth.model.reasons import Invalid
from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.objects.pod_resources import same_requests
from berth.translate.tenants.job_defaults import runtime_limit
from berth.translate.workloads.compat.context import ClusterFacts
from berth.translate.workloads.operators.job import Job, owning_job
from berth.translate.workloads.operators.membership import with_exclusion
from berth.translate.workloads.pod_info import PodInfo, lacks_gpu_limit, read_pod_info, salvage_pod_info
from berth.translate.workloads.terms import on_recorded_terms


def read_pod(
    entry: PodWithMembership,
    job: Job | None,
    assignment: Assignment | None,
    facts: ClusterFacts,
    tenants: TenantCache,
    source: Source,
) -> PodInfo:
    pod, membership, blocked = _with_exclusions(entry), entry.membership, entry.blocked
    meta = pod.metadata
    try:
        info = read_pod_info(pod, job, facts, membership)
        if info.annotations.sku and names.SKU_APPLIED not in meta.annotations:
            raise BadInput(f"{names.SKU} needs `berth webhook`, which did not see this pod; create it again")
        if lacks_gpu_limit(info) and not pod.spec.node_name:
            raise BadInput(
                f"it needs a limit of {names.GPU}; add it, or create the pod again with `berth webhook` running"
            )
    except BadInput as error:
        info = salvage_pod_info(pod, job, facts, membership)
        info.blocked = Invalid(meta.name, str(error))
    info = on_recorded_terms(info)
    try:
        spec = tenants.of(meta.namespace, (assignment and assignment.policy.tenant) or info.annotations.virtual_cluster)
    except BadInput as error:
        info.blocked = info.blocked or Invalid(meta.name, str(error))
        spec = tenants.only_one_of(meta.namespace) if pod.spec.node_name else None
    info.tenant = spec.tenant.name if spec else None
    # A pod that runs has had its limit written on it, and a later edit of the defaults must not end it.
    if spec and spec.tenant.default_runtime and not pod.spec.node_name:
        try:
            limit = runtime_limit(spec.tenant, info.annotations.max_runtime)
            info.annotations = replace(info.annotations, max_runtime=limit)
        except BadInput as error:
            info.blocked = info.blocked or Invalid(meta.name, str(error))
    if not job and (owner := owning_job(pod)):
        info.blocked = source.owner_missing(f"Job {owner.name}") or info.blocked
    if assignment and assignment.gang:
        info.gang = assignment.gang
    info.blocked = blocked or info.blocked
    return info


def after_status_update(known: PodInfo, entry: PodWithMembership) -> PodInfo | None:
    """`known` with the new version of its pod, or None if more than the status changed and it must be parsed again.

    A blocked pod is always parsed again, since what blocks it may have gone.
    """
    if known.blocked or entry.blocked or known.membership != entry.membership:
        return None
    old, new = known.pod, _with_exclusions(entry)
    metadata = structs.replace(new.metadata, resource_version=old.metadata.resource_version)
    if metadata != old.metadata or new.spec != old.spec or not same_requests(old, new):
        return None
    return replace(known, pod=new)


def _with_exclusions(entry: PodWithMembership) -> Pod:
    return reduce(with_exclusion, entry.membership.exclusive, entry.pod) if entry.membership else entry.pod
