"""Counts a gang's restarts against its workload's backoffLimit, and ends the workload when none is left."""

from collections.abc import Iterable, Sequence

from berth.cache.lineage import controller_of
from berth.cache.owners import OwnerCache
from berth.kube.api import Api
from berth.scheduler.restarts.requeue import Requeuer
from berth.scheduler.writes import amend, tell_of
from berth.translate.admission.pod_failure_policy import action_for
from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.workloads.operators.base import number
from berth.translate.workloads.operators.job import owning_job


def first_to_end(pods: Iterable[Pod]) -> Pod | None:
    def ended_at(pod: Pod) -> tuple[float, str]:
        return pod.last_transition, pod.metadata.name

    return min(pods, key=ended_at, default=None)


async def take_retry(api: Api, owners: OwnerCache, requeuer: Requeuer, failed: Sequence[Pod]) -> bool:
    """Count one restart for all these failures. Returns whether the gang may restart now."""
    actions = [action_for(job, each) if (job := owners.job_of(each)) else "" for each in failed]
    if any(action == "FailJob" and each.finished for each, action in zip(failed, actions, strict=True)):
        return False
    failed = [each for each, action in zip(failed, actions, strict=True) if action != "Ignore"]
    if not (pod := first_to_end(failed)):
        return True
    workloads = filter(None, (controller_of(owners, each) for each in failed))
    counted = {each.metadata.annotations.get(names.LAST_FAILURE) for each in workloads}
    workload = controller_of(owners, pod)
    if not workload or workload.retries is None or any(each.identity in counted for each in failed):
        return True
    restarts = number(workload.metadata.annotations.get(names.RESTARTS)) or 0
    if restarts < workload.retries:
        return await amend(api, workload, {names.RESTARTS: str(restarts + 1), names.LAST_FAILURE: pod.identity})
    if not workload.retries and owning_job(pod) and pod.finished:  # The Job is about to fail by its own count.
        return False
    why = f"Pod {pod.metadata.name} has failed, and the backoffLimit of {workload.retries} allows no more restarts."
    if target := await requeuer.end_workload(workload, why):
        await tell_of(api, target, "BackoffLimitExceeded", why)
    return False
