"""Tells each waiting pod why, in its PodScheduled condition."""

import asyncio
import logging
from datetime import UTC, datetime
from http import HTTPStatus

from berth.kube.api import STRATEGIC_PATCH, Api, ApiError
from berth.manifests.cluster import Cluster
from berth.manifests.schema import Pod
from berth.model.reasons import Reason
from berth.scheduler.binder import pod_path

log = logging.getLogger(__name__)

_MOST_WRITES = 64
"""In one round, so that a long queue cannot crowd out binds."""


class Reporter:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._cluster = api, cluster
        self._round: list[str] = []

    def outdated(self) -> list[tuple[Pod, Reason]]:
        """The next pods whose condition is not what it should be. Gangs take turns from call to call."""
        workloads = self._cluster.workloads
        self._round = self._round or sorted(workloads.waiting)
        pods: list[tuple[Pod, Reason]] = []
        while self._round and len(pods) < _MOST_WRITES:
            key = self._round.pop()
            if reason := self._cluster.engine.why(key):
                wanted = _wording(reason)
                # The API server owns the condition of a gated pod.
                ungated = (member.pod for member in workloads.unplaced(key) if not member.pod.spec.scheduling_gates)
                pods += [(pod, reason) for pod in ungated if _shown(pod) != wanted]
        return pods

    async def write(self, pods: list[tuple[Pod, Reason]]) -> None:
        for start in range(0, len(pods), _MOST_WRITES):
            await asyncio.gather(*(self._write(*entry) for entry in pods[start : start + _MOST_WRITES]))

    async def _write(self, pod: Pod, reason: Reason) -> None:
        code, message = _wording(reason)
        condition = {"type": "PodScheduled", "status": "False", "reason": code, "message": message}
        if _shown(pod) is None:
            condition["lastTransitionTime"] = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        # The version keeps this from overwriting the condition of a pod that has been bound meanwhile.
        patch = {
            "metadata": {"resourceVersion": pod.metadata.resource_version},
            "status": {"conditions": [condition]},
        }
        try:
            await self._api.request("PATCH", f"{pod_path(pod)}/status", patch, content_type=STRATEGIC_PATCH)
        except ApiError as error:
            if error.status not in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
                log.warning("%s", error)


def _wording(reason: Reason) -> tuple[str, str]:
    return "Unschedulable" if reason.more_nodes_would_help else type(reason).__name__, str(reason)


def _shown(pod: Pod) -> tuple[str, str] | None:
    return next(((c.reason, c.message) for c in pod.status.conditions if c.type == "PodScheduled"), None)
