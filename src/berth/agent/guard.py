"""The memory guard: when the node runs short, it evicts the pod furthest above its request."""

import asyncio
import logging
import math
import time
from http import HTTPStatus
from pathlib import Path

from berth.agent.cgroups import PodCgroups, host_limit
from berth.agent.pods import URGENT_GRACE_SECONDS, NodePods, pod_name
from berth.agent.pressure import Offender, Threshold, choose_victim, describe_offence, describe_shortage, tightest_limit
from berth.kube.api import ApiError
from berth.model.quantity import MIB
from berth.translate.objects import names
from berth.translate.objects.core import Pod, seconds

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_RELEASE_SECONDS = 15.0
"""How long a pod has to free its memory, from when it begins to terminate, before another victim is chosen."""

_REFUSED_SECONDS = 60
"""How long to skip a pod after the API server has refused to delete it."""

_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN, HTTPStatus.UNPROCESSABLE_ENTITY)
"""The statuses with which an admission rule refuses. Such a rule may protect only this pod."""


async def guard_memory(pods: NodePods, threshold: Threshold, cgroup_root: Path) -> None:
    """Runs until cancelled."""
    await _Guard(pods, threshold, cgroup_root).monitor()


class _Guard:
    def __init__(self, pods: NodePods, threshold: Threshold, cgroup_root: Path) -> None:
        self._pods, self._threshold, self._cgroup_root = pods, threshold, cgroup_root
        self._skipped_until: dict[str, float] = {}
        """Until when each pod is skipped, by UID. An evicted pod is skipped for ever: evicting it again cannot help."""
        self._logged: set[str] = set()
        """The problems logged since the node last had enough memory."""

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
                shortage = f"Node {self._pods.node} is short of memory: {describe_shortage(limit, self._threshold)}."
                await self._relieve(cgroups, shortage)
            else:
                self._logged.clear()

    async def _relieve(self, cgroups: PodCgroups, shortage: str) -> None:
        if not self._pods.listed:
            self._log_once("unlisted", f"{shortage} The API server has not yet listed its pods.")
            return
        now, known = time.monotonic(), self._pods.by_uid
        self._skipped_until = {uid: end for uid, end in self._skipped_until.items() if end > now and uid in known}
        pods = (pod for uid, pod in known.items() if uid not in self._skipped_until)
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
            await self._pods.tell(None, "MemoryShort", message)

    async def _evict_and_wait(self, victim: Offender, cgroups: PodCgroups, shortage: str) -> None:
        uid = victim.pod.identity
        try:
            # The kubelet does not shorten a grace period that is running, so a terminating pod is only waited for.
            if not victim.pod.metadata.deletion_timestamp and not await self._evict(victim, shortage):
                return
        except ApiError as error:
            if not error.outdated:  # A pod that has been deleted already is about to free its memory.
                self._log_once(f"{uid} {error.status}", f"{shortage} Cannot evict {pod_name(victim.pod)}: {error}")
                if error.status in _REFUSALS:
                    self._skipped_until[uid] = time.monotonic() + _REFUSED_SECONDS
                return
        if not await _wait_for_release(cgroups, victim.pod):
            log.warning("%s is terminating but still holds its memory; passing over it", pod_name(victim.pod))
        self._skipped_until[uid] = math.inf

    async def _evict(self, suspect: Offender, shortage: str) -> bool:
        """False if the pod is found to be within its request after all: the watch may have missed a resize."""
        meta = suspect.pod.metadata
        pod = await self._pods.fetch(suspect.pod)
        if pod.identity != meta.uid:
            raise ApiError(HTTPStatus.CONFLICT, f"{pod_name(pod)} has been replaced")
        if not (victim := choose_victim([pod], {meta.uid: suspect.used})):
            self._pods.by_uid[meta.uid] = pod
            return False
        offence = describe_offence(victim)
        message = f"{shortage} This pod {offence}. Request more memory to keep it safe."
        await self._pods.evict(pod, names.HOST_MEMORY, message, URGENT_GRACE_SECONDS)
        log.warning("%s Evicted %s: it %s.", shortage, pod_name(pod), offence)
        return True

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
