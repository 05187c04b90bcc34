"""The workloads whose pods nobody would schedule if Berth were gone, and the pods that could not end."""

import json
from collections.abc import AsyncIterator, Collection, Mapping
from http import HTTPStatus
from typing import Any

from berth.informer.snapshot import list_kind
from berth.kube.api import Api, ApiError
from berth.translate.objects.core import Node, Pod
from berth.translate.objects.names import DRIVER
from berth.translate.objects.resource_claims import ResourceClaim
from berth.translate.workloads import operators
from berth.translate.workloads.spec.gke_gate import GATE

_COLLECTIONS = [
    "/api/v1/pods",
    "/apis/batch/v1/jobs",
    "/apis/batch/v1/cronjobs",
    "/apis/apps/v1/daemonsets",
    "/apis/batch.volcano.sh/v1alpha1/jobs",
    *(kind.path() for kind in (*operators.KINDS, *operators.WRAPPERS)),
]
_ENDINGS = {"Complete", "Completed", "Succeeded", "Failed"}
_PAGE = "500"


async def dependents(api: Api, scheduler_names: Collection[str], gke_gate: bool) -> list[str]:
    """Each as `Job vision/train`. What a listed workload owns is left out, and so is what has finished."""
    found = {
        item["metadata"]["uid"]: (kind, item["metadata"])
        for path in _COLLECTIONS
        async for kind, item in _items(api, path)
        if _names_berth(item.get("spec"), scheduler_names, gke_gate) and not _is_over(kind, item)
    }
    return sorted(
        f"{kind} {meta['namespace']}/{meta['name']}"
        for kind, meta in found.values()
        if not any(owner["uid"] in found for owner in meta.get("ownerReferences", []))
    )


async def agents_pods(api: Api) -> list[Pod]:
    """Those that have the agent's GPUs. A kubelet keeps each `Terminating` until the agent has unprepared its claim."""
    claims = await list_kind(api, ResourceClaim, [])
    held = (claim for claim in claims if any(result.driver == DRIVER for result in claim.results))
    users = {user.uid for claim in held for user in claim.status.reserved_for}
    pods = await list_kind(api, Pod, []) if users else []
    return [pod for pod in pods if pod.metadata.uid in users and pod.spec.node_name and not pod.finished]


async def stranded_by(api: Api, selector: Mapping[str, str] | None) -> list[Pod]:
    """Those of `agents_pods` that would lose the agent if it ran only on the nodes with these labels, or on none."""
    if not (pods := await agents_pods(api)) or selector is None:
        return pods
    left = {
        node.metadata.name
        for node in await list_kind(api, Node, [])
        if not selector.items() <= node.metadata.labels.items()
    }
    return [pod for pod in pods if pod.spec.node_name in left]


async def _items(api: Api, path: str) -> AsyncIterator[tuple[str, dict[str, Any]]]:
    query = {"limit": _PAGE}
    while True:
        try:
            page = json.loads(await api.request("GET", path, params=query))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return
            raise
        for item in page["items"]:
            yield page["kind"].removesuffix("List"), item
        if not (token := page["metadata"].get("continue")):
            return
        query["continue"] = token


def _names_berth(value: object, names: Collection[str], gke_gate: bool) -> bool:
    """Whether `schedulerName` is Berth's anywhere in the object. Each kind keeps its pod templates in another place."""
    match value:
        case {"schedulerName": str(name)} if name in names:
            return True
        case {"schedulingGates": list(gates)} if gke_gate:
            return any(gate.get("name", "").startswith(GATE) for gate in gates)
        case dict():
            return any(_names_berth(each, names, gke_gate) for each in value.values())
        case list():
            return any(_names_berth(each, names, gke_gate) for each in value)
    return False


def _is_over(kind: str, item: dict[str, Any]) -> bool:
    status = item.get("status", {})
    states = {each["type"] for each in status.get("conditions") or [] if each.get("status") == "True"}
    # A Deployment keeps its earlier versions as empty ReplicaSets.
    retired = kind == "ReplicaSet" and not item["spec"]["replicas"] and "ownerReferences" in item["metadata"]
    return retired or "deletionTimestamp" in item["metadata"] or bool(_ENDINGS & {status.get("phase"), *states})
