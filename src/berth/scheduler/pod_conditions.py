"""Tells each waiting pod why, in its PodScheduled condition or an Event, and names quarantined nodes and stuck pods."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Mapping

from berth.cache.cluster import Cluster
from berth.cache.owners import is_placeholder
from berth.kube.api import STRATEGIC_PATCH, Api, ApiError
from berth.kube.events import Subject, tell, timestamp
from berth.model.reasons import Reason
from berth.translate.objects.core import Pod, pod_path, seconds
from berth.translate.workloads.spec.gke_gate import is_gated

log = logging.getLogger(__name__)

_MOST_WRITES = 64
"""In one round, so that a long queue cannot crowd out binds."""

_REFRESH_SECONDS = 15

_STUCK_SECONDS = 60
"""A pod that outlasts its grace period by this long gets an Event."""


class ConditionWriter:
    def __init__(
        self, api: Api, cluster: Cluster, delayed: Mapping[str, Reason], qualify: Callable[[Pod, Reason], Reason]
    ) -> None:
        self._api, self._cluster, self._delayed, self._qualify = api, cluster, delayed, qualify
        self._round: list[str] = []
        self._recent: set[str] = set()
        self._recent_until = 0.0
        self._last_events: dict[str, str] = {}
        """For each pod behind GKE's gate, its last Event's message without the numbers."""
        self._stuck: set[str] = set()
        self._next_search = 0.0

    def outdated(self) -> list[tuple[Pod, Reason]]:
        """The next pods whose condition is not what it should be. Gangs take turns from call to call."""
        pod_cache = self._cluster.pods
        if time.monotonic() > self._recent_until:
            self._recent, self._recent_until = set(), time.monotonic() + _REFRESH_SECONDS
            self._last_events = {uid: text for uid, text in self._last_events.items() if uid in pod_cache.by_uid}
        self._round = self._round or sorted(pod_cache.waiting)
        delayed = ((member.pod, why) for uid, why in self._delayed.items() if (member := pod_cache.by_uid.get(uid)))
        pods = [entry for entry in delayed if self._is_due(*entry)][:_MOST_WRITES]
        while self._round and len(pods) < _MOST_WRITES:
            key = self._round.pop()
            if reason := self._cluster.engine.why(key):
                existing = (member.pod for member in pod_cache.unplaced(key) if not is_placeholder(member.pod.identity))
                pods += [(pod, reason) for pod in existing if self._is_due(pod, reason)]
        return pods

    def _is_due(self, pod: Pod, reason: Reason) -> bool:
        shown, wanted = _shown(pod), self._wording(pod, reason)
        if pod.spec.scheduling_gates:  # The API server owns the condition of a gated pod.
            return is_gated(pod.spec) and self._last_events.get(pod.identity) != _without_numbers(wanted[1])
        if shown == wanted:
            return False
        # The numbers in a message change with every bind, so rate-limit an update that changes only those.
        same_wording = shown and (shown[0], _without_numbers(shown[1])) == (wanted[0], _without_numbers(wanted[1]))
        return not same_wording or pod.identity not in self._recent

    async def write(self, pods: list[tuple[Pod, Reason]]) -> None:
        for start in range(0, len(pods), _MOST_WRITES):
            await asyncio.gather(*(self._write(*entry) for entry in pods[start : start + _MOST_WRITES]))

    async def announce(self) -> None:
        await self._announce_quarantines()
        if time.monotonic() > self._next_search:
            self._next_search = time.monotonic() + _REFRESH_SECONDS
            await self._announce_stuck_pods()

    async def _announce_stuck_pods(self) -> None:
        """Berth never removes one by force: its containers may still run, and hold the devices."""
        pod_cache, limit = self._cluster.pods, time.time() - _STUCK_SECONDS
        terminating = (each.pod for each in pod_cache.by_uid.values() if each.pod.metadata.deletion_timestamp)
        stuck = {
            pod.identity: pod
            for pod in terminating
            if pod_cache.is_ours(pod) and not pod.finished and seconds(pod.metadata.deletion_timestamp) < limit
        }
        self._stuck &= stuck.keys()
        for pod in [pod for uid, pod in stuck.items() if uid not in self._stuck][:_MOST_WRITES]:
            self._stuck.add(pod.identity)
            meta, node = pod.metadata, pod.spec.node_name
            message = (
                f"Pod {meta.namespace}/{meta.name} should have ended by {meta.deletion_timestamp}, and keeps its "
                f"room on {node}. If the machine is off, delete the Node or taint it node.kubernetes.io/out-of-service."
            )
            log.warning("%s", message)
            await tell(self._api, Subject("Pod", meta.name, meta.uid, meta.namespace), "StuckTerminating", message)
            if job := pod_cache.owners.job_of(pod):
                subject = Subject("Job", job.metadata.name, job.metadata.uid, meta.namespace, "batch/v1")
                await tell(self._api, subject, "StuckTerminating", message)

    async def _announce_quarantines(self) -> None:
        notices = self._cluster.quarantine.notices
        while notices:
            name, message = notices.pop(0)
            log.warning("quarantined %s: %s", name, message)
            if node := self._cluster.nodes.items.get(name):
                await tell(self._api, Subject("Node", name, node.metadata.uid), "Quarantined", message)

    async def _write(self, pod: Pod, reason: Reason) -> None:
        code, message = self._wording(pod, reason)
        if pod.spec.scheduling_gates:
            self._last_events[pod.identity], meta = _without_numbers(message), pod.metadata
            await tell(self._api, Subject("Pod", meta.name, meta.uid, meta.namespace), "FailedScheduling", message)
            return
        condition = {"type": "PodScheduled", "status": "False", "reason": code, "message": message}
        if _shown(pod) is None:
            condition["lastTransitionTime"] = timestamp()
        # The version keeps this from overwriting the condition of a pod that has been bound meanwhile.
        patch = {
            "metadata": {"resourceVersion": pod.metadata.resource_version},
            "status": {"conditions": [condition]},
        }
        try:
            await self._api.request("PATCH", f"{pod_path(pod)}/status", patch, content_type=STRATEGIC_PATCH)
            self._recent.add(pod.identity)
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)

    def _wording(self, pod: Pod, reason: Reason) -> tuple[str, str]:
        reason = self._qualify(pod, self._cluster.pods.storage.qualify(pod, reason))
        return "Unschedulable" if reason.more_nodes_would_help else reason.code, str(reason)


def _without_numbers(message: str) -> str:
    return re.sub(r"\(.*?\)|[^ ]*[0-9][^ ]*|nodes?", "", message)


def _shown(pod: Pod) -> tuple[str, str] | None:
    return next(((c.reason, c.message) for c in pod.status.conditions if c.type == "PodScheduled"), None)
