"""A pod at its post, read with all that the cluster knows of it. A fault becomes the reason why it waits."""

from functools import reduce

from berth.cache.owners import PodWithMembership
from berth.cache.tenants import TenantCache
from berth.engine.state.assignment import Assignment
from berth.model.errors import BadInput
from berth.model.reasons import Invalid, OwnerUnknown
from berth.translate.objects import names
from berth.translate.workloads.compat.context import ClusterFacts
from berth.translate.workloads.operators.job import Job, owning_job
from berth.translate.workloads.operators.membership import with_exclusion
from berth.translate.workloads.pod_info import PodInfo, lacks_gpu_limit, read_pod_info, salvage_pod_info


def read_pod(
    entry: PodWithMembership, job: Job | None, assignment: Assignment | None, facts: ClusterFacts, tenants: TenantCache
) -> PodInfo:
    pod, membership, blocked = entry
    pod = reduce(with_exclusion, membership.exclusive, pod) if membership else pod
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
    try:
        spec = tenants.of(meta.namespace, (assignment and assignment.policy.tenant) or info.annotations.virtual_cluster)
    except BadInput as error:
        info.blocked = info.blocked or Invalid(meta.name, str(error))
        spec = tenants.only_one_of(meta.namespace) if pod.spec.node_name else None
    info.tenant = spec.tenant.name if spec else None
    if not job and not facts.settings.offline and (owner := owning_job(pod)):
        info.blocked = OwnerUnknown(f"Job {owner.name}")
    if assignment and assignment.gang:
        info.gang = assignment.gang
    info.blocked = blocked or info.blocked
    return info
