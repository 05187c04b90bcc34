"""A pod at its post, read with all that the cluster knows of it. A fault becomes the reason why it waits."""

from functools import reduce

from berth.cache.owners import PodWithMembership
from berth.cache.tenants import TenantCache
from berth.engine.state.assignment import Assignment
from berth.model.errors import BadInput
from berth.model.reasons import Invalid, OwnerUnknown
from berth.translate.objects import names
from berth.translate.objects.core import Job
from berth.translate.workloads.compat.context import ClusterFacts
from berth.translate.workloads.operators.membership import with_exclusion
from berth.translate.workloads.pod_info import PodInfo, lacks_gpu_limit, read_member, salvage_member
from berth.translate.workloads.spec.batch_job import owning_job


def read_posting(
    posting: PodWithMembership, job: Job | None, assignment: Assignment | None, known: ClusterFacts, teams: TenantCache
) -> PodInfo:
    pod, post, blocked = posting
    pod = reduce(with_exclusion, post.exclusive, pod) if post else pod
    meta = pod.metadata
    try:
        member = read_member(pod, job, known, post)
        if member.wishes.sku and names.SKU_APPLIED not in meta.annotations:
            raise BadInput(f"{names.SKU} needs `berth webhook`, which did not see this pod; create it again")
        if lacks_gpu_limit(member) and not pod.spec.node_name:
            raise BadInput(
                f"it needs a limit of {names.GPU}; add it, or create the pod again with `berth webhook` running"
            )
    except BadInput as error:
        member = salvage_member(pod, job, known, post)
        member.blocked = Invalid(meta.name, str(error))
    try:
        team = teams.of(meta.namespace, (assignment and assignment.policy.tenant) or member.wishes.virtual_cluster)
    except BadInput as error:
        member.blocked = member.blocked or Invalid(meta.name, str(error))
        team = teams.only_one_of(meta.namespace) if pod.spec.node_name else None
    member.tenant = team.tenant.name if team else None
    if not job and not known.settings.offline and (owner := owning_job(pod)):
        member.blocked = OwnerUnknown(f"Job {owner.name}")
    if assignment and assignment.gang:
        member.gang = assignment.gang
    member.blocked = blocked or member.blocked
    return member
