"""The pods on this node, and how the agent ends one."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from typing import TypeVar

from berth.kube.api import STRATEGIC_PATCH, Api, ApiError
from berth.kube.events import Subject, tell, timestamp
from berth.kube.watch import Changed, Deleted, Listed, watch
from berth.model.errors import BadInput
from berth.translate.admission.pod_failure_policy import rules_on_disruption
from berth.translate.objects import names
from berth.translate.objects.core import Pod, PodDisruptionBudget, pod_path
from berth.translate.objects.decode import from_document, from_json
from berth.translate.workloads.operators.job import Job, owning_job

log = logging.getLogger(__name__)

URGENT_GRACE_SECONDS = 3
"""For a pod that holds memory which its neighbours need."""

_REQUEST_SECONDS = 5
_LINGER_SECONDS = 15

_T = TypeVar("_T")


class NodePods:
    def __init__(self, api: Api, node: str) -> None:
        self._api, self.node = api, node
        self.by_uid: dict[str, Pod] = {}
        self.listed = False

    async def follow(self) -> None:
        async for event in watch(self._api, "/api/v1/pods", {"fieldSelector": f"spec.nodeName={self.node}"}):
            match event:
                case Listed(items):
                    self.by_uid = {pod.identity: pod for pod in (from_json(item, Pod) for item in items)}
                    self.listed = True
                case Changed(item):
                    pod = from_json(item, Pod)
                    self.by_uid[pod.identity] = pod
                case Deleted(item):
                    # A force-deleted pod still holds its memory. Keep it a while, or another would be evicted.
                    pod = from_json(item, Pod)
                    self.by_uid[pod.identity] = pod
                    asyncio.get_running_loop().call_later(_LINGER_SECONDS, self.by_uid.pop, pod.identity, None)

    async def fetch(self, pod: Pod) -> Pod:
        """The pod that has its name now."""
        return from_json(await _promptly(self._api.request("GET", pod_path(pod))), Pod)

    async def budgets(self, namespace: str) -> list[PodDisruptionBudget]:
        path = f"/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets"
        items = json.loads(await _promptly(self._api.request("GET", path)))["items"]
        return [from_document(item, PodDisruptionBudget) for item in items]

    async def evict(
        self, pod: Pod, reason: str, message: str, grace: int | None = None, *, disruption: bool = True
    ) -> None:
        """A disruption is not the pod's fault, and costs its Job no retry. `grace` shortens the pod's grace period.

        This does not use the Eviction API, since no admission policy could keep that to this node's pods.
        """
        reasons = {names.ENDED_BY_AGENT: reason}
        if disruption:
            reasons[names.DISRUPTION_TARGET] = "EvictionByEvictionAPI"
        common = {"status": "True", "message": message, "lastTransitionTime": timestamp()}
        status = {"conditions": [{"type": kind, "reason": why, **common} for kind, why in reasons.items()]}
        # Before the deletion, which a Job counts at once.
        excused = disruption and await self._job_would_count(pod)
        await self._mark(pod, {"$deleteFromPrimitiveList/finalizers": [names.JOB_FINALIZER]} if excused else {}, status)
        own = pod.spec.termination_grace_period_seconds
        # Never 0, which would free the pod's name and its GPUs while its containers still run.
        options = {"gracePeriodSeconds": max(1, min(own, grace or own)), "preconditions": {"uid": pod.metadata.uid}}
        try:
            await _promptly(self._api.request("DELETE", pod_path(pod), options))
        except ApiError as error:
            if excused and not error.outdated:  # It runs on, and its Job must count its success.
                await self._mark(pod, {"finalizers": [names.JOB_FINALIZER]}, {})
            raise
        await self.tell(pod, "Evicted", message)

    async def _job_would_count(self, pod: Pod) -> bool:
        """Whether the pod has a Job with no rule on disruptions, which therefore takes one for a failure."""
        if not (owner := owning_job(pod)):
            return False
        path = f"/apis/batch/v1/namespaces/{pod.metadata.namespace}/jobs/{owner.name}"
        try:
            return not rules_on_disruption(from_json(await _promptly(self._api.request("GET", path)), Job))
        except (ApiError, BadInput) as error:
            log.info("cannot read the Job of %s: %s", pod_name(pod), error)
            return False

    async def _mark(self, pod: Pod, metadata: Mapping[str, object], status: Mapping[str, object]) -> None:
        patch = {"metadata": {"uid": pod.metadata.uid, **metadata}, "status": status}
        try:
            await _promptly(self._api.request("PATCH", f"{pod_path(pod)}/status", patch, content_type=STRATEGIC_PATCH))
        except ApiError as error:
            log.info("cannot mark %s: %s", pod_name(pod), error)

    async def tell(self, pod: Pod | None, reason: str, message: str) -> None:
        """Write an Event on the pod, or on the Node."""
        # The kubelet also uses a node's name as its UID in events, and `kubectl describe` looks for that.
        about = Subject("Node", self.node, uid=self.node)
        if pod:
            about = Subject("Pod", pod.metadata.name, pod.metadata.uid, pod.metadata.namespace)
        with suppress(ApiError):
            await _promptly(tell(self._api, about, reason, message))


def pod_name(pod: Pod) -> str:
    return f"{pod.metadata.namespace}/{pod.metadata.name}"


async def _promptly(request: Awaitable[_T]) -> _T:
    """A short timeout, because memory goes on filling while a request hangs."""
    try:
        return await asyncio.wait_for(request, _REQUEST_SECONDS)
    except TimeoutError:
        raise ApiError(0, f"the API server gave no answer in {_REQUEST_SECONDS} s") from None
