"""The memory guard: when the node runs short, it evicts the pod furthest above its request."""

import asyncio
import logging
import math
import time
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from berth.agent.cgroups import PodCgroups, host_room
from berth.agent.pressure import Offender, Threshold, choose_victim, describe_offence, describe_shortage, shortest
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
"""How long a pod has to free its memory, from when it begins to terminate, before the next pod is judged."""

_REFUSED_SECONDS = 60
"""How long a pod that may not be deleted is left out of the choice."""

_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
"""What an admission rule answers. It may well hold for one pod only."""


async def guard_memory(api: Api, node: str, threshold: Threshold, cgroup_root: Path) -> None:
    """Runs until cancelled."""
    guard = _Guard(api, node, threshold, cgroup_root)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(guard.follow_pods())
        tasks.create_task(guard.patrol())


class _Guard:
    def __init__(self, api: Api, node: str, threshold: Threshold, cgroup_root: Path) -> None:
        self._api, self._node, self._threshold, self._cgroup_root = api, node, threshold, cgroup_root
        self._pods: dict[str, Pod] = {}
        self._listed = False
        self._passed_over: dict[str, float] = {}
        """Until when each pod is left out of the choice. A victim is for good: nothing more can be done to it."""
        self._said: set[str] = set()
        """The troubles reported since the node was last seen to have room."""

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
                    # One that was deleted by force still holds its memory, and others must not go in its place.
                    pod = from_json(item, Pod)
                    self._pods[pod.identity] = pod
                    asyncio.get_running_loop().call_later(_RELEASE_SECONDS, self._pods.pop, pod.identity, None)

    async def patrol(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not (cgroups := PodCgroups.find(self._cgroup_root)):
                self._say_once(
                    "blind",
                    f"memory is not guarded: {self._cgroup_root} holds no kubepods cgroup; "
                    "mount the host's /sys/fs/cgroup there",
                )
            elif room := shortest([host_room(), *cgroups.rooms()], self._threshold):
                shortage = f"Node {self._node} is short of memory: {describe_shortage(room, self._threshold)}."
                await self._relieve(cgroups, shortage)
            else:
                self._said.clear()

    async def _relieve(self, cgroups: PodCgroups, shortage: str) -> None:
        if not self._listed:
            self._say_once("unlisted", f"{shortage} The API server has not yet listed its pods.")
            return
        now = time.monotonic()
        self._passed_over = {uid: end for uid, end in self._passed_over.items() if end > now and uid in self._pods}
        pods = (pod for uid, pod in self._pods.items() if uid not in self._passed_over)
        if not (usage := cgroups.usage()):
            await self._give_up("unmeasured", f"{shortage} No pod's memory can be read under {self._cgroup_root}.")
        elif victim := choose_victim(pods, usage):
            await self._end(victim, cgroups, shortage)
        else:
            why = "No pod may be evicted: each is within its request, a system pod, or would not go."
            await self._give_up("no victim", f"{shortage} {why}")

    async def _give_up(self, trouble: str, message: str) -> None:
        if self._say_once(trouble, message):
            # The kubelet too gives a node's name as its UID, and `kubectl describe` looks for that.
            await self._tell(Subject("Node", self._node, uid=self._node), "MemoryShort", message)

    async def _end(self, victim: Offender, cgroups: PodCgroups, shortage: str) -> None:
        uid = victim.pod.identity
        try:
            # The kubelet does not shorten a grace period that is running, so a terminating pod is only waited for.
            if not victim.pod.metadata.deletion_timestamp and not await self._evict(victim, shortage):
                return
        except ApiError as error:
            if not error.outdated:  # Otherwise it has been deleted already, and its memory is about to follow.
                self._say_once(f"{uid} {error.status}", f"{shortage} Cannot evict {_title(victim.pod)}: {error}")
                if error.status in _REFUSALS:
                    self._passed_over[uid] = time.monotonic() + _REFUSED_SECONDS
                return
        if not await _released(cgroups, victim.pod):
            log.warning("%s is terminating but still holds its memory; passing over it", _title(victim.pod))
        self._passed_over[uid] = math.inf

    async def _evict(self, suspect: Offender, shortage: str) -> bool:
        """False if the pod is found to be within its request after all: the watch may have missed a resize."""
        meta = suspect.pod.metadata
        path = f"/api/v1/namespaces/{meta.namespace}/pods/{meta.name}"
        pod = from_json(await self._request("GET", path), Pod)
        if pod.identity != meta.uid:
            raise ApiError(HTTPStatus.CONFLICT, f"{_title(pod)} has been replaced")
        if not (victim := choose_victim([pod], {meta.uid: suspect.used})):
            self._pods[meta.uid] = pod
            return False
        await self._remove(pod, path)
        offence = describe_offence(victim)
        log.warning("%s Evicted %s: it %s.", shortage, _title(pod), offence)
        about = Subject("Pod", meta.name, meta.uid, meta.namespace)
        await self._tell(about, "Evicted", f"{shortage} This pod {offence}. Request more memory to keep it safe.")
        return True

    async def _remove(self, pod: Pod, path: str) -> None:
        """Through the Eviction API, and by deletion if that fails for any reason, a disruption budget above all."""
        # Never 0, which would free the pod's name and its GPUs while its containers still run.
        grace = max(1, min(pod.spec.termination_grace_period_seconds, _GRACE_SECONDS))
        options = {"gracePeriodSeconds": grace, "preconditions": {"uid": pod.metadata.uid}}
        meta = {"name": pod.metadata.name, "namespace": pod.metadata.namespace}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": meta, "deleteOptions": options}
        try:
            await self._request("POST", f"{path}/eviction", eviction)
        except ApiError as error:
            await self._request("DELETE", path, options)
            log.info("deleted %s, because its eviction failed: %s", _title(pod), error)

    async def _tell(self, about: Subject, reason: str, message: str) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                await tell(self._api, about, reason, message)

    async def _request(self, method: str, path: str, body: object = None) -> bytes:
        """Memory goes on filling while a request hangs, so these get less time than most."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_REQUEST_SECONDS):
                return await self._api.request(method, path, body)
        raise ApiError(0, f"{method} {path}: no answer in {_REQUEST_SECONDS} s")

    def _say_once(self, trouble: str, message: str) -> bool:
        if new := trouble not in self._said:
            self._said.add(trouble)
            log.warning("%s", message)
        return new


async def _released(cgroups: PodCgroups, pod: Pod) -> bool:
    """Wait on the cgroup, not on the API: a pod can be gone from there while its processes still hold memory."""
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


def _title(pod: Pod) -> str:
    return f"{pod.metadata.namespace}/{pod.metadata.name}"
