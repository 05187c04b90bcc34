"""Sends an evicted workload back to the queue, with its age and its retries intact.

The Job controller counts an evicted pod as a failure, but not one that it deletes itself because the Job is
suspended. So a Job is suspended, and resumed once its pods are going. The Job is marked meanwhile, so that a
scheduler which has restarted knows to resume it. Other kinds that can be suspended are treated alike.
"""

import logging
from collections.abc import Collection

from berth.cache.cluster import Cluster
from berth.kube.api import MERGE_PATCH, STRATEGIC_PATCH, Api, ApiError
from berth.translate.objects import names
from berth.translate.objects.core import Pod, pod_path
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators import key_of
from berth.translate.workloads.operators.base import Workload

log = logging.getLogger(__name__)

_TRACKING = "batch.kubernetes.io/job-tracking"


class Requeuer:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._owners = api, cluster.pods.owners

    async def stop(self, victims: Collection[Pod], why: str | None) -> dict[str, Workload]:
        """Suspend each workload that loses all its pods. No `why` means max-runtime, and then a Job is failed.

        Returns the victims that their controllers will now end, with the workload of each.
        """
        uids = {pod.identity for pod in victims}
        stopped: dict[str, Workload] = {}
        for item in {each.identity: each for pod in victims if (each := self._workload_of(pod, bool(why)))}.values():
            own = {pod.identity for pod in self._active_pods(item)}
            # Another controller, such as a RayJob's, would undo a suspension.
            free = not item.suspended and all(owner.kind == "CronJob" for owner in item.metadata.owner_references)
            if not own <= uids or (why and not free):
                continue
            change = _suspension(item, True) if why else {"activeDeadlineSeconds": 1}
            if await self._patch(item, {names.REQUEUED_FOR: why} if why else {}, change):
                stopped |= dict.fromkeys(own, item)
        return stopped

    async def excuse(self, pod: Pod) -> None:
        """Remove the Job's finalizer, so that deleting this pod does not count against the Job's backoffLimit."""
        patch = {"metadata": {"uid": pod.metadata.uid, "$deleteFromPrimitiveList/finalizers": [_TRACKING]}}
        await self._api.request("PATCH", pod_path(pod), patch, content_type=STRATEGIC_PATCH)

    async def resume(self) -> None:
        workloads = self._owners.workloads.values()
        for item in [item for item in workloads if names.REQUEUED_FOR in item.metadata.annotations]:
            if not item.suspended or not (item.suspending or self._active_pods(item)):
                await self._patch(
                    item, {names.REQUEUED_FOR: None}, _suspension(item, False), item.metadata.resource_version
                )

    def _workload_of(self, pod: Pod, to_suspend: bool) -> Workload | None:
        outermost = self._owners.workload_of(pod)
        return outermost if to_suspend and outermost and outermost.SUSPEND else self._owners.job_of(pod)

    def _active_pods(self, item: Workload) -> list[Pod]:
        return [pod for pod in self._owners.pods(key_of(item)) if pod.active]

    async def _patch(self, item: Workload, annotations: dict[str, str | None], spec: object, version: str = "") -> bool:
        meta = item.metadata
        only_if = {"resourceVersion": version} if version else {"uid": meta.uid}
        path = f"{KINDS[type(item)].path(meta.namespace)}/{meta.name}"
        try:
            await self._api.request(
                "PATCH",
                path,
                {"metadata": {**only_if, "annotations": annotations}, "spec": spec},
                content_type=MERGE_PATCH,
            )
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)
            return False
        return True


def _suspension(item: Workload, suspend: bool) -> object:
    """The patch to its spec."""
    change: object = suspend
    for key in reversed(item.SUSPEND):
        change = {key: change}
    return change
