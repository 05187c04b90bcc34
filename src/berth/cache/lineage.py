"""Which workloads a pod comes from, whether they can do without it, and which of them to suspend."""

from berth.cache.owners import OwnerCache
from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, owning_job
from berth.translate.workloads.operators.jobset import JobSet
from berth.translate.workloads.pod_info import PodInfo

_BY_NAME = {kind.KIND: kind for kind in KINDS if issubclass(kind, Workload)}


def maker_of(owners: OwnerCache, pod: Pod) -> Workload | None:
    """The workload whose spec has the pod's template."""
    return owners.named_by(pod) or owners.job_of(pod)


def controller_of(owners: OwnerCache, pod: Pod) -> Workload | None:
    """The workload that counts such pods and their failures. In a JobSet, that is the pod's Job."""
    return owners.job_of(pod) or owners.named_by(pod)


def is_fatal(owners: OwnerCache, lost: PodInfo) -> bool:
    """Whether its workload would not go on with a replacement."""
    maker = maker_of(owners, lost.pod)
    is_independent = not lost.gang_name and not lost.optional_in
    # A Job's pod can be kept out of its count. Kubeflow's operators fail their job for a pod whatever Berth does.
    if not maker or (is_independent and (owning_job(lost.pod) or isinstance(maker, JobSet))):
        return False
    return not all(each.survives_loss_of(lost.pod) for each in lineage(owners, maker))


def parent_of(owners: OwnerCache, item: Workload) -> Workload | None:
    for owner in item.metadata.owner_references:
        kind = _BY_NAME.get(owner.kind)
        parent = owners.workloads.get((kind, item.metadata.namespace, owner.name)) if kind else None
        if parent and parent.metadata.uid == owner.uid:
            return parent
    return None


def lineage(owners: OwnerCache, item: Workload) -> list[Workload]:
    """The workload and the one that it stands for, as a RayCluster does for a RayJob. That one is first.

    A Job is at most a part of its parent, as a RayJob's submitter is.
    """
    parent = None if isinstance(item, Job) else parent_of(owners, item)
    return [parent, item] if parent else [item]


def to_suspend(owners: OwnerCache, item: Workload) -> Workload | None:
    """The outermost that can be, since a parent undoes its child's suspension, or fails by it."""
    family = lineage(owners, item)
    return next((each for each in family if each.suspended or (not each.finished and each.suspension())), None)


def is_stopping(item: Workload) -> bool:
    """Whether its controller is ending its pods, or has."""
    decided = isinstance(item, Job) and any(map(item.has_condition, ("FailureTarget", "SuccessCriteriaMet")))
    marked = names.ENDED in item.metadata.annotations and isinstance(item, Job)
    return decided or marked or item.suspended or item.finished or bool(item.metadata.deletion_timestamp)
