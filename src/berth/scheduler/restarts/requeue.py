"""Stops a workload through its controller: to send it back to the queue with its age and retries intact, or to end it.

A controller counts an evicted pod as a failure, but not one that it deletes itself because its workload is suspended.
So a workload is suspended, and resumed once its pods are going. It is marked meanwhile, so that a scheduler which has
restarted knows to resume it.
"""

import asyncio
import json
import logging
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress

from berth.cache.cluster import Cluster
from berth.cache.lineage import is_fatal, maker_of, to_suspend
from berth.kube.api import STRATEGIC_PATCH, Api, ApiError
from berth.kube.events import timestamp
from berth.scheduler.restarts.deadlines import is_overdue, is_paused_by_user, starts_to_note
from berth.scheduler.writes import amend, attempt, delete_pod, tell_of
from berth.translate.admission.pod_failure_policy import acts_on_failures
from berth.translate.objects import names
from berth.translate.objects.core import Pod, pod_path
from berth.translate.workloads.operators import key_of
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, is_sweep, owning_job
from berth.translate.workloads.restarts import disruption_of

log = logging.getLogger(__name__)

_MARKS = (names.REQUEUED_FOR, names.WAITS_FOR_QUOTA, names.ENDED, names.RESUME_WITH)

_SETTLE_SECONDS = 1
"""For an operator's cache to learn, as Berth's has, that the pods are gone."""


class Requeuer:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._pods, self._owners = api, cluster.pods, cluster.pods.owners
        self._evicts = cluster.settings.evicts
        self._last_seen: dict[str, float] = {}
        """By UID, when each suspended workload last had a pod that its operator would count as failed."""

    async def requeue(self, victims: Collection[Pod], why: str, fatal: Collection[Pod] = ()) -> dict[str, Workload]:
        """Suspend each workload that loses all its placed pods, or one that it cannot do without.

        `fatal` names such victims among those that have ended, whose gang the cache may no longer know.
        Returns the pods that their controllers will now end, with the workload of each.
        """
        stopped: dict[str, Workload] = {}
        active = (info for pod in victims if (info := self._pods.by_uid.get(pod.identity)) and info.active)
        needed = {pod.identity for pod in (*fatal, *(info.pod for info in active if is_fatal(self._owners, info)))}
        for item, lost in self._by_workload(victims):
            pods, fails = self._active_pods(item), any(pod.identity in needed for pod in lost)
            # Scaling to nothing is no way to requeue: an autoscaler may own the number, and the pods come back anyway.
            target = to_suspend(self._owners, item) if item.SUSPEND else None
            if target and not target.suspended and (fails or self._has_no_others(item, lost)):
                await asyncio.gather(*map(self.mark_disrupted, pods))
                if await self.suspend(target, names.REQUEUED_FOR, why):
                    stopped |= {pod.identity: target for pod in pods}
        return stopped

    async def end(self, victims: Collection[Pod], why: str) -> dict[str, Workload]:
        """As `requeue`, for good. A Job fails. Other kinds cannot be made to, and stay suspended."""
        stopped: dict[str, Workload] = {}
        for item, lost in self._by_workload(victims):
            members = (self._pods.by_uid.get(pod.identity) for pod in lost)
            loses_gang = any(each and each.gang_name and not each.optional_in for each in members)
            pods = self._active_pods(item)
            # Where pods are independent, each has a max-runtime of its own.
            has_more_to_run = any((job := self._owners.job_of(pod)) and is_sweep(job) for pod in lost)
            if not loses_gang and (has_more_to_run or {pod.identity for pod in pods} - {pod.identity for pod in lost}):
                continue
            if target := await self.end_workload(item, why):
                stopped |= {pod.identity: target for pod in pods}
        return stopped

    async def end_workload(self, item: Workload, why: str) -> Workload | None:
        """Returns the one that was marked."""
        if not self._evicts:
            return None
        if isinstance(item, Job):
            return item if await amend(self._api, item, {names.ENDED: why}, {"activeDeadlineSeconds": 1}) else None
        if not (target := to_suspend(self._owners, item)):
            return None
        if target.suspended:  # If that was for a requeue, it is not resumed after all.
            marked = await amend(self._api, target, {names.REQUEUED_FOR: None, names.ENDED: why})
        else:
            marked = await self.suspend(target, names.ENDED, why)
        return target if marked else None

    async def suspend(self, item: Workload, mark: str, text: str) -> bool:
        if not self._evicts or type(item) in self._pods.unreadable.causes or not (suspension := item.suspension()):
            return False
        saved = {names.RESUME_WITH: json.dumps(suspension.saved)} if suspension.saved else {}
        # Read first, since a controller may forget when a workload started as soon as it is suspended.
        starts = [] if mark == names.ENDED else list(starts_to_note(self._owners, item))
        own = next(({names.STARTED: note} for each, note in starts if each.identity == item.identity), {})
        if not await amend(self._api, item, {mark: text, **saved, **own}, suspension.spec):
            return False
        parts = ((each, note) for each, note in starts if each.identity != item.identity)
        await asyncio.gather(*(amend(self._api, each, {names.STARTED: note}) for each, note in parts))
        return True

    async def resume(self, item: Workload) -> bool:
        return await amend(self._api, item, dict.fromkeys(_MARKS), item.resumption(_saved(item)), if_unchanged=True)

    async def resume_due(self) -> None:
        """Resume what was requeued, clear the marks of what someone else has resumed, and end what is overdue."""
        marked = [
            item
            for item in self._owners.workloads.values()
            if not item.metadata.annotations.keys().isdisjoint(_MARKS) and (item.SUSPEND or item.suspension())
        ]
        self._last_seen = {item.identity: self._last_seen.get(item.identity, 0) for item in marked}
        for item in marked:
            marks = item.metadata.annotations
            if item.suspended:
                due = names.REQUEUED_FOR in marks and await self.has_stopped(item)
            else:
                due = not (isinstance(item, Job) and names.ENDED in marks)
            if due:
                await self.resume(item)
        noted = [item for item in self._owners.workloads.values() if names.STARTED in item.metadata.annotations]
        await asyncio.gather(*map(self._keep_deadline, noted))

    async def _keep_deadline(self, item: Workload) -> None:
        if is_paused_by_user(self._owners, item):
            await amend(self._api, item, {names.STARTED: None}, if_unchanged=True)
        elif self._evicts and (deadline := item.deadline) and is_overdue(item, time.time()):
            why = f"Its activeDeadlineSeconds of {deadline.seconds} have passed since it first started."
            if await (
                amend(self._api, item, {names.STARTED: None}, deadline.expiry, if_unchanged=True)
                if deadline.expiry
                else self.suspend(item, names.ENDED, why)
            ):
                await tell_of(self._api, item, "DeadlineExceeded", why)

    async def has_stopped(self, item: Workload) -> bool:
        """Whether a suspended workload can be resumed without harm."""
        # Kubeflow's operators take any pod of theirs that ends badly for a failure, even one that they have deleted.
        counted = [pod for pod in self._owners.pods(key_of(item)) if item.RUNS_TO_COMPLETION and not owning_job(pod)]
        if counted := [pod for pod in counted if pod.status.phase != "Succeeded" or pod.metadata.deletion_timestamp]:
            self._last_seen[item.identity] = time.monotonic()
            await asyncio.gather(
                *(self.delete(pod) for pod in counted if not pod.metadata.deletion_timestamp and pod.finished)
            )
        settled = time.monotonic() > self._last_seen.get(item.identity, 0) + _SETTLE_SECONDS
        return settled and not item.suspending and not any(map(self._active_pods, self._with_children(item)))

    async def excuse(self, pod: Pod, annotations: Mapping[str, str] | None = None) -> None:
        """Remove the Job's finalizer, so that this pod's end does not count against the Job's backoffLimit."""
        meta = {"uid": pod.metadata.uid, **({"annotations": annotations} if annotations else {})}
        finalizers = {"$deleteFromPrimitiveList/finalizers": [names.JOB_FINALIZER]} if owning_job(pod) else {}
        await self._api.request("PATCH", pod_path(pod), {"metadata": meta | finalizers}, content_type=STRATEGIC_PATCH)

    async def mark_disrupted(self, pod: Pod) -> None:
        """Or a Job's rule on exit codes could fail it for the code with which this pod answers SIGTERM."""
        job = self._owners.job_of(pod)
        if job and pod.spec.node_name and not disruption_of(pod) and acts_on_failures(job):
            condition = {"type": names.DISRUPTION_TARGET, "status": "True", "reason": "PreemptionByScheduler"}
            status = {"conditions": [{**condition, "lastTransitionTime": timestamp()}]}
            patch = {"metadata": {"uid": pod.metadata.uid}, "status": status}
            await attempt(self._api, "PATCH", f"{pod_path(pod)}/status", patch, STRATEGIC_PATCH)

    async def delete(self, pod: Pod) -> None:
        if not self._evicts:
            return
        try:
            await delete_pod(self._api, pod)
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)

    def _by_workload(self, victims: Collection[Pod]) -> list[tuple[Workload, list[Pod]]]:
        found: dict[str, tuple[Workload, list[Pod]]] = {}
        for pod in victims:
            if self._pods.is_ours(pod) and (item := maker_of(self._owners, pod)):
                found.setdefault(item.identity, (item, []))[1].append(pod)
        return list(found.values())

    def _has_no_others(self, item: Workload, lost: list[Pod]) -> bool:
        """Pending pods have no work to lose, and may be pinned to the place that their gang is leaving."""
        placed = (pod for pod in self._active_pods(item) if pod.spec.node_name or self._pods.assignment(pod.identity))
        return {pod.identity for pod in placed} <= {pod.identity for pod in lost}

    def _with_children(self, item: Workload) -> Iterator[Workload]:
        yield item
        if not isinstance(item, Job):
            everything = self._owners.workloads.values()
            yield from (
                each for each in everything if any(o.uid == item.metadata.uid for o in each.metadata.owner_references)
            )

    def _active_pods(self, item: Workload) -> list[Pod]:
        return [pod for pod in self._owners.pods(key_of(item)) if pod.active]


def _saved(item: Workload) -> Mapping[str, object]:
    with suppress(ValueError, RecursionError):
        if isinstance(saved := json.loads(item.metadata.annotations.get(names.RESUME_WITH, "")), dict):
            return saved
    return {}
