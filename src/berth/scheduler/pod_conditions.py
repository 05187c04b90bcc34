"""Tells each waiting pod why, and where room is being made for it. Also names quarantined nodes and stuck pods."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping

from berth.cache.autoscaling.nominations import Nominations
from berth.cache.cluster import Cluster
from berth.cache.owners import is_placeholder
from berth.kube.api import STRATEGIC_PATCH, Api, ApiError
from berth.kube.events import Subject, tell, timestamp
from berth.model.reasons import Reason
from berth.scheduler.pod_events import PodEvents, without_numbers
from berth.scheduler.writes import tell_of
from berth.translate.objects.core import Pod, pod_path, seconds
from berth.translate.status.start_estimate import split_estimate
from berth.translate.workloads.spec.gke_gate import is_gated

log = logging.getLogger(__name__)

_MOST_WRITES = 64
"""In one round, so that a long queue cannot crowd out binds."""

_REFRESH_SECONDS = 15

_STUCK_SECONDS = 60
"""A pod that outlasts its grace period by this long gets an Event."""

_Status = dict[str, object]


class ConditionWriter:
    def __init__(
        self,
        api: Api,
        cluster: Cluster,
        events: PodEvents,
        delayed: Mapping[str, Reason],
        qualify: Callable[[Pod, Reason], Reason],
    ) -> None:
        self._api, self._cluster, self._events, self._delayed, self._qualify = api, cluster, events, delayed, qualify
        self._round: list[str] = []
        self._recent: set[str] = set()
        self._recent_until = 0.0
        self._nominations = Nominations(cluster)
        self._stuck: set[str] = set()
        self._next_search = 0.0

    def outdated(self) -> list[tuple[Pod, _Status]]:
        """The next pods whose status is not what it should be, with the change. Gangs take turns from call to call."""
        pod_cache = self._cluster.pods
        if time.monotonic() > self._recent_until:
            self._recent, self._recent_until = set(), time.monotonic() + _REFRESH_SECONDS
            self._events.forget_placed()
        self._round = self._round or sorted(pod_cache.waiting)
        delayed = ((member.pod, why) for uid, why in self._delayed.items() if (member := pod_cache.by_uid.get(uid)))
        pods = [(pod, change) for pod, why in delayed if (change := self._change(pod, why))][:_MOST_WRITES]
        while self._round and len(pods) < _MOST_WRITES:
            key = self._round.pop()
            if reason := self._cluster.engine.why(key):
                outlook = f"{pod_cache.in_the_way(key)} {self._cluster.estimates.sentences(key)}".strip()
                existing = (member.pod for member in pod_cache.unplaced(key) if not is_placeholder(member.pod.identity))
                pods += [(pod, change) for pod in existing if (change := self._change(pod, reason, outlook))]
        listed = {pod.identity for pod, _ in pods}
        ended = [pod for pod in self._nominations.ended() if pod.identity not in listed][:_MOST_WRITES]
        return pods + [(pod, {"nominatedNodeName": None}) for pod in ended]

    def _change(self, pod: Pod, reason: Reason, outlook: str = "") -> _Status:
        code, message = self._wording(pod, reason)
        if is_gated(pod.spec) or not pod.spec.scheduling_gates:
            self._events.waits(pod, message)
        if pod.spec.scheduling_gates:  # The API server owns the condition of a gated pod.
            return {}
        cause, message = without_numbers(message), f"{message} {outlook}".rstrip()
        node, shown = self._nominations.node_for(pod), _shown(pod)
        status: _Status = {} if node == pod.status.nominated_node_name else {"nominatedNodeName": node or None}
        if shown == (code, message):
            return status
        # A message's numbers, and who is in the way, change with every bind. An update of only those is rate-limited.
        same_cause = shown and shown[0] == code and without_numbers(shown[1]).startswith(cause)
        if shown and same_cause and _has_estimate(shown[1]) == _has_estimate(message) and pod.identity in self._recent:
            return status
        condition = {"type": "PodScheduled", "status": "False", "reason": code, "message": message}
        if shown is None:
            condition["lastTransitionTime"] = timestamp()
        return {**status, "conditions": [condition]}

    async def write(self, pods: list[tuple[Pod, _Status]]) -> None:
        await asyncio.gather(*(self._write(*entry) for entry in pods))

    async def announce(self) -> None:
        await self._announce_quarantines()
        warnings = self._cluster.idle_gangs.warnings
        while warnings:
            pod, message = warnings.pop()
            await tell_of(self._api, pod, "Idle", message)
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
            await tell_of(self._api, pod, "StuckTerminating", message)
            if job := pod_cache.owners.job_of(pod):
                await tell_of(self._api, job, "StuckTerminating", message)

    async def _announce_quarantines(self) -> None:
        notices = self._cluster.quarantine.notices
        while notices:
            name, message = notices.pop(0)
            log.warning("quarantined %s: %s", name, message)
            if node := self._cluster.nodes.items.get(name):
                await tell(self._api, Subject("Node", name, node.metadata.uid), "Quarantined", message)

    async def _write(self, pod: Pod, status: _Status) -> None:
        # The version keeps this from overwriting the status of a pod that has been bound meanwhile.
        patch = {"metadata": {"resourceVersion": pod.metadata.resource_version}, "status": status}
        try:
            await self._api.request("PATCH", f"{pod_path(pod)}/status", patch, content_type=STRATEGIC_PATCH)
            self._recent.add(pod.identity)
        except ApiError as error:
            if not error.outdated:
                log.warning("%s", error)

    def _wording(self, pod: Pod, reason: Reason) -> tuple[str, str]:
        reason = self._qualify(pod, self._cluster.pods.storage.qualify(pod, reason))
        return "Unschedulable" if reason.more_nodes_would_help else reason.code, str(reason)


def _has_estimate(message: str) -> bool:
    return split_estimate(message)[1].expected is not None


def _shown(pod: Pod) -> tuple[str, str] | None:
    return next(((c.reason, c.message) for c in pod.status.conditions if c.type == "PodScheduled"), None)
