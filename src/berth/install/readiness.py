"""Whether a job that is submitted next would be admitted and scheduled, by the version just installed."""

import asyncio
import json
import time
from typing import Any

from berth.install.checks.history import unavailable
from berth.kube.api import Api, ApiError
from berth.kube.lease import current_leader
from berth.translate.objects import names
from berth.translate.objects.reports_api import API_SERVICE

_POLL_SECONDS = 1
_TRIAL = {
    "metadata": {"generateName": "berth-trial-"},
    "spec": {"schedulerName": names.SCHEDULER, "containers": [{"name": "trial", "image": "unused"}]},
}


async def wait_until_ready(api: Api, namespace: str, timeout: float) -> str | None:
    """Returns what is still wrong when the time is up.

    Agents are not awaited, or one bad node would fail it all. Nor is the recorder, which may have no volume.
    """
    deadline = time.monotonic() + timeout
    while (obstacle := await _obstacle(api, namespace)) and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    return obstacle


async def _obstacle(api: Api, namespace: str) -> str | None:
    for component in ("scheduler", "webhook"):
        if obstacle := await _rollout(api, namespace, component):
            return obstacle
    if not await current_leader(api):
        return "no scheduler leads"
    try:
        await api.request("POST", "/api/v1/namespaces/default/pods", _TRIAL, params={"dryRun": "All"})
    except ApiError as error:
        # Any other refusal is from the cluster's own rules for that namespace.
        if 'failed calling webhook "pods.berth.dev"' in error.cause or not error.status:
            return error.cause
    try:
        cause = unavailable(json.loads(await api.request("GET", API_SERVICE)))
    except ApiError as error:
        if not error.outdated:
            raise
        cause = "the scheduler has removed the APIService while namespaces finish deleting"
    return cause and f"the API server cannot reach webhook.apiPort: {cause}"


async def _rollout(api: Api, namespace: str, component: str) -> str | None:
    name = f"berth-{component}"
    deployment = json.loads(await api.request("GET", f"/apis/apps/v1/namespaces/{namespace}/deployments/{name}"))
    status, wanted = deployment["status"], deployment["spec"]["replicas"]
    counts = {status.get(each, 0) for each in ("replicas", "updatedReplicas", "availableReplicas")}
    if status.get("observedGeneration") == deployment["metadata"]["generation"] and counts == {wanted}:
        return None
    own = {"labelSelector": f"app.kubernetes.io/name=berth,app.kubernetes.io/component={component}"}
    pods = json.loads(await api.request("GET", f"/api/v1/namespaces/{namespace}/pods", params=own))["items"]
    cause = next(filter(None, map(_trouble, [*pods, deployment])), "its pods are starting")
    return f"{name} has not rolled out: {cause}"


def _trouble(item: dict[str, Any]) -> str:
    """Why the object is not ready. A container that cannot start explains more than a condition, so it is first."""
    status = item["status"]
    waits = [each["state"]["waiting"] for each in status.get("containerStatuses", []) if "waiting" in each["state"]]
    bad = {("PodScheduled", "False"), ("Ready", "False"), ("ReplicaFailure", "True")}
    conditions = [each for each in status.get("conditions", []) if (each["type"], each["status"]) in bad]
    return next((each.get("message") or each.get("reason", "") for each in [*waits, *conditions]), "")
