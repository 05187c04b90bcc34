"""The memory guard: when the node runs short, it evicts the pod furthest above its request."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from berth.agent.cgroups import PodCgroups, host_limit
from berth.agent.pressure import Offender, Threshold, choose_victim, describe_offence, describe_shortage, tightest_limit
from berth.kube.api import Api, ApiError
from berth.kube.events import Subject, tell
from berth.kube.watch import Changed, Deleted, Listed, watch
from berth.model.quantity import MIB
from berth.translate.objects.core import Pod, seconds
from berth.translate.objects.decode import from_json

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_REQUEST_SECONDS = 5
_GRACE_SECONDS = 3
_RELEASE_SECONDS = 15.0
"""How long a pod has to free its memory, from when it begins to terminate, before another victim is chosen."""

_REFUSED_SECONDS = 60
"""How long to skip a pod after the API server has refused to delete it."""

_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
"""The statuses with which an admission rule refuses. Such a rule may protect only this pod."""


async def guard_memory(api: Api, node: str, threshold: Threshold, cgroup_root: Path) -> None:
    """Runs until cancelled."""
    guard = _Guard(api, node, threshold, cgroup_root)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(guard.follow_pods())
        tasks.create_task(guard.monitor())


class _Guard:
    def __init__(self, api: Api, node: str, threshold: Threshold, cgroup_root: Path) -> None:
        self._api, self._node, self._threshold, self._cgroup_root = api, node, threshold, cgroup_root
        self._pods: dict[str, Pod] = {}
        self._listed = False
        self._skipped_until: dict[str, float] = {}
        """Until when each pod is skipped, by UID. An evicted pod is skipped for ever: evicting it again cannot help."""
        self._logged: set[str] = set()
        """The problems logged since the node last had enough memory."""

    async def follow_pods(self) -> None:
        async for event in watch(self._api, "/api/v1/pods", {"fieldSelector": f"spec.nodeName={self._node}"}):
            match event:
                case Listed(items):
                    self._pods = {pod.identity: pod for pod in (from_json(item, Pod) for item in items)}
                    self._listed = True
                case Changed(item):
                    pod = from_json(item, Pod)
                    self._pods[pod.identity] = pod
                case Deleted(item):
                    # A force-deleted pod still holds its memory. Keep it a while, or another would be evicted.
                    pod = from_json(item, Pod)
                    self._pods[pod.identity] = pod
                    asyncio.get_running_loop().call_later(_RELEASE_SECONDS, self._pods.pop, pod.identity, None)

    async def monitor(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not (cgroups := PodCgroups.find(self._cgroup_root)):
                self._log_once(
                    "blind",
                    f"memory is not guarded: {self._cgroup_root} holds no kubepods cgroup; "
                    "mount the host's /sys/fs/cgroup there",
                )
            elif limit := tightest_limit([host_limit(), *cgroups.limits()], self._threshold):
                shortage = f"Node {self._node} is short of memory: {describe_shortage(limit, self._threshold)}."
                await self._relieve(cgroups, shortage)
            else:
                self._logged.clear()

    async def _relieve(self, cgroups: PodCgroups, shortage: str) -> None:
        if not self._listed:
            self._log_once("unlisted", f"{shortage} The API server has not yet listed its pods.")
            return
        now = time.monotonic()
        self._skipped_until = {uid: end for uid, end in self._skipped_until.items() if end > now and uid in self._pods}
        pods = (pod for uid, pod in self._pods.items() if uid not in self._skipped_until)
        if not (usage := cgroups.usage()):
            await self._report_no_eviction(
                "unmeasured", f"{shortage} No pod's memory can be read under {self._cgroup_root}."
            )
        elif victim := choose_victim(pods, usage):
            await self._evict_and_wait(victim, cgroups, shortage)
        else:
            why = "No pod may be evicted: each is within its request, a system pod, or would not go."
            await self._report_no_eviction("no victim", f"{shortage} {why}")

    async def _report_no_eviction(self, problem: str, message: str) -> None:
        if self._log_once(problem, message):
            # The kubelet also uses a node's name as its UID in events, and `kubectl describe` looks for that.
            await self._write_event(Subject("Node", self._node, uid=self._node), "MemoryShort", message)

    async def _evict_and_wait(self, victim: Offender, cgroups: PodCgroups, shortage: str) -> None:
        uid = victim.pod.identity
        try:
            # The kubelet does not shorten a grace period that is running, so a terminating pod is only waited for.
            if not victim.pod.metadata.deletion_timestamp and not await self._evict(victim, shortage):
                return
        except ApiError as error:
            if not error.outdated:  # A pod that has been deleted already is about to free its memory.
                self._log_once(f"{uid} {error.status}", f"{shortage} Cannot evict {_pod_name(victim.pod)}: {error}")
                if error.status in _REFUSALS:
                    self._skipped_until[uid] = time.monotonic() + _REFUSED_SECONDS
                return
        if not await _wait_for_release(cgroups, victim.pod):
            log.warning("%s is terminating but still holds its memory; passing over it", _pod_name(victim.pod))
        self._skipped_until[uid] = math.inf

    async def _evict(self, suspect: Offender, shortage: str) -> bool:
        """False if the pod is found to be within its request after all: the watch may have missed a resize."""
        meta = suspect.pod.metadata
        path = f"/api/v1/namespaces/{meta.namespace}/pods/{meta.name}"
        pod = from_json(await self._request("GET", path), Pod)
        if pod.identity != meta.uid:
            raise ApiError(HTTPStatus.CONFLICT, f"{_pod_name(pod)} has been replaced")
        if not (victim := choose_victim([pod], {meta.uid: suspect.used})):
            self._pods[meta.uid] = pod
            return False
        await self._remove(pod, path)
        offence = describe_offence(victim)
        log.warning("%s Evicted %s: it %s.", shortage, _pod_name(pod), offence)
        about = Subject("Pod", meta.name, meta.uid, meta.namespace)
        await self._write_event(
            about, "Evicted", f"{shortage} This pod {offence}. Request more memory to keep it safe."
        )
        return True

    async def _remove(self, pod: Pod, path: str) -> None:
        """Use the Eviction API, and delete the pod if that fails, as it does when a disruption budget refuses."""
        # Never 0, which would free the pod's name and its GPUs while its containers still run.
        grace = max(1, min(pod.spec.termination_grace_period_seconds, _GRACE_SECONDS))
        options = {"gracePeriodSeconds": grace, "preconditions": {"uid": pod.metadata.uid}}
        meta = {"name": pod.metadata.name, "namespace": pod.metadata.namespace}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": meta, "deleteOptions": options}
        try:
            await self._request("POST", f"{path}/eviction", eviction)
        except ApiError as error:
            await self._request("DELETE", path, options)
            log.info("deleted %s, because its eviction failed: %s", _pod_name(pod), error)

    async def _write_event(self, about: Subject, reason: str, message: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                await tell(self._api, about, reason, message)

    async def _request(self, method: str, path: str, body: object = None) -> bytes:
        """A request with a short timeout, because memory goes on filling while it hangs."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                return await self._api.request(method, path, body)
        raise ApiError(0, f"{method} {path}: no answer in {_REQUEST_SECONDS} s")

    def _log_once(self, problem: str, message: str) -> bool:
        if new := problem not in self._logged:
            self._logged.add(problem)
            log.warning("%s", message)
        return new


async def _wait_for_release(cgroups: PodCgroups, pod: Pod) -> bool:
    """Wait until the pod's cgroup is empty. A pod can leave the API while its processes still hold memory."""
    deadline = time.monotonic() + _RELEASE_SECONDS - _seconds_terminating(pod)
    while cgroups.usage_of(pod.identity) > MIB:
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_POLL_SECONDS / 4)
    return True


def _seconds_terminating(pod: Pod) -> float:
    """The deletion timestamp is the end of the grace period."""
    meta = pod.metadata
    if not meta.deletion_timestamp:
        return 0
    return max(0, time.time() - seconds(meta.deletion_timestamp) + meta.deletion_grace_period_seconds)


def _pod_name(pod: Pod) -> str:
    return f"{pod.metadata.namespace}/{pod.metadata.name}"
