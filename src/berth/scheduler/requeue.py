"""Sends an evicted Job back to the queue, with its age and its retries intact.

The Job controller counts an evicted pod as a failure, but not one that it deletes itself because the Job is
suspended. So a Job is suspended, and resumed once its pods are going. The Job is marked meanwhile, so that a
scheduler which has restarted knows to resume it.
"""

import logging
from collections.abc import Collection
from http import HTTPStatus

from berth.kube.api import MERGE_PATCH, STRATEGIC_PATCH, Api, ApiError
from berth.manifests import names
from berth.manifests.cluster import Cluster
from berth.manifests.schema import Job, Pod
from berth.scheduler.binder import pod_path

log = logging.getLogger(__name__)

_TRACKING = "batch.kubernetes.io/job-tracking"


class Requeuer:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._workloads = api, cluster.workloads

    async def stop_jobs(self, victims: Collection[Pod], winner: str | None) -> list[Job]:
        """Suspend each Job that loses all its pods; with no `winner`, its time is up, and it fails instead."""
        uids = {pod.identity for pod in victims}
        stopped = []
        for job in {job.identity: job for pod in victims if (job := self._workloads.job_of(pod))}.values():
            whole = all(member.pod.identity in uids for member in self._workloads.pods_of(job) if member.active)
            # Another controller, such as JobSet's, would undo a suspension.
            free = not job.spec.suspend and all(owner.kind == "CronJob" for owner in job.metadata.owner_references)
            if whole and not winner and await self._patch(job, {}, {"activeDeadlineSeconds": 1}):
                stopped.append(job)
            if whole and winner and free and await self._patch(job, {names.REQUEUED_FOR: winner}, {"suspend": True}):
                stopped.append(job)
        return stopped

    async def excuse(self, pod: Pod) -> None:
        """Keep one pod's end from counting against a Job that runs on, as the controller does for its own deletions."""
        patch = {"metadata": {"uid": pod.metadata.uid, "$deleteFromPrimitiveList/finalizers": [_TRACKING]}}
        await self._api.request("PATCH", pod_path(pod), patch, content_type=STRATEGIC_PATCH)

    async def resume_jobs(self) -> None:
        for job in [job for job in self._workloads.jobs.values() if names.REQUEUED_FOR in job.metadata.annotations]:
            noticed = any(each.type == "Suspended" and each.status == "True" for each in job.status.conditions)
            emptied = not any(member.active for member in self._workloads.pods_of(job))
            if (noticed and emptied) or not job.spec.suspend:
                await self._patch(job, {names.REQUEUED_FOR: None}, {"suspend": False}, job.metadata.resource_version)

    async def _patch(self, job: Job, annotations: dict[str, str | None], spec: object, version: str = "") -> bool:
        meta = job.metadata
        only_if = {"resourceVersion": version} if version else {"uid": meta.uid}
        path = f"/apis/batch/v1/namespaces/{meta.namespace}/jobs/{meta.name}"
        try:
            await self._api.request(
                "PATCH",
                path,
                {"metadata": {**only_if, "annotations": annotations}, "spec": spec},
                content_type=MERGE_PATCH,
            )
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                log.warning("%s", error)
            return False
        return True
