"""Takes Berth off a cluster. Jobs, VirtualClusters and their definition stay."""

import asyncio
import json
import time
from functools import partial
from http import HTTPStatus

from berth.informer import stored_summary
from berth.informer.snapshot import RUNNING_PODS, list_once
from berth.install.dependents import agents_pods
from berth.install.release import Release
from berth.kube import lease
from berth.kube.api import STRATEGIC_PATCH, Api, ApiError
from berth.scheduler import handover
from berth.translate.nodes.marks import QUARANTINED, SUSPECT
from berth.translate.nodes.protection import node_changes, pod_release
from berth.translate.objects import names
from berth.translate.objects.core import Object, Pod, pod_path
from berth.translate.objects.decode import from_json, trimmed
from berth.translate.objects.reports_api import API_SERVICE
from berth.webhook.renewal import CONFIGURATIONS

_NODES = "/api/v1/nodes"
_NAMESPACES = "/api/v1/namespaces"
_RBAC = "/apis/rbac.authorization.k8s.io/v1"
_POLICY_BINDINGS = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings"

_TEAM_POLICIES = "pods", "claims", "workloads"

_TERMINATING_SECONDS = 60
_POLL_SECONDS = 1


async def remove(release: Release, has_agent: bool) -> list[Pod]:
    """Returns the pods that still need the agent. If there are any, it stays, and so does the release."""
    api = release.api
    await _stop_scheduling(api, release.namespace)
    needy = await _after_terminating(api) if has_agent else []
    await _clear_up(api, release.namespace, agent_too=False)
    if not needy:
        await release.remove()
        await _clear_up(api, release.namespace, agent_too=True)
    return needy


async def _stop_scheduling(api: Api, namespace: str) -> None:
    for path in (
        # While this points to a deleted webhook, no namespace can finish deleting.
        API_SERVICE,
        # While these point to a deleted webhook, no matching pod can be created.
        *CONFIGURATIONS,
        # Other schedulers may have the teams' accelerators now.
        *(f"{_POLICY_BINDINGS}/berth-team-{each}{by}" for each in _TEAM_POLICIES for by in ("", "-by-label")),
        # Its pods take a while to stop, but without its rights the scheduler binds and protects nothing more.
        f"{_RBAC}/clusterrolebindings/berth-scheduler",
        f"{_RBAC}/namespaces/{lease.NAMESPACE}/rolebindings/berth-leader",
        f"{_RBAC}/namespaces/{namespace}/rolebindings/berth-summary",
        f"/api/v1/namespaces/{namespace}/serviceaccounts/berth-scheduler",
        *(f"/apis/apps/v1/namespaces/{namespace}/deployments/berth-{each}" for each in ("scheduler", "webhook")),
    ):
        await _unless_gone(api, "DELETE", path)


async def _after_terminating(api: Api) -> list[Pod]:
    """The pods that need the agent. If all of them are on their way out, they are given time to go."""
    deadline = time.monotonic() + _TERMINATING_SECONDS
    while (pods := await agents_pods(api)) and not any(pod.active for pod in pods) and time.monotonic() < deadline:
        await asyncio.sleep(_POLL_SECONDS)
    return pods


async def _clear_up(api: Api, namespace: str, *, agent_too: bool) -> None:
    """Remove what Berth's programs have written outside the release."""
    config_maps = (f"{stored_summary.config_maps(namespace)}/{name}" for name in (stored_summary.NAME, handover.NAME))
    # The APIService again, since the scheduler may have put it back just before it lost its rights.
    for path in (f"{lease.LEASES}/{lease.NAME}", *config_maps, API_SERVICE):
        await _unless_gone(api, "DELETE", path)
    for item in await list_once(api, _NAMESPACES, {"labelSelector": names.TEAM_LABEL}, bytes):
        path = f"{_NAMESPACES}/{from_json(item, Object).metadata.name}"
        await _unless_gone(api, "PATCH", path, {"metadata": {"labels": {names.TEAM_LABEL: None}}})
    withdrawal = {"status": {"conditions": [{"type": names.AGENT_CONDITION, "$patch": "delete"}]}}
    for node in json.loads(await api.request("GET", _NODES))["items"]:
        path = f"{_NODES}/{node['metadata']['name']}"
        annotations = node["metadata"].get("annotations", {})
        marks = dict.fromkeys(annotations.keys() & {QUARANTINED, SUSPECT})
        if changes := node_changes(annotations, protect=False) | marks:
            await _unless_gone(api, "PATCH", path, {"metadata": {"annotations": changes}})
        if agent_too and any(each["type"] == names.AGENT_CONDITION for each in node["status"].get("conditions", [])):
            await _unless_gone(api, "PATCH", f"{path}/status", withdrawal)
    for item in await list_once(api, "/api/v1/pods", RUNNING_PODS, partial(trimmed, kind=Object)):
        pod = Pod(from_json(item, Object).metadata)
        if release := pod_release(pod.metadata.annotations):
            await _unless_gone(api, "PATCH", pod_path(pod), {"metadata": {"annotations": release}})


async def _unless_gone(api: Api, method: str, path: str, patch: object = None) -> None:
    try:
        await api.request(method, path, patch, content_type=STRATEGIC_PATCH)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
