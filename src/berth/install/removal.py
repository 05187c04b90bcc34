"""Takes Berth off a cluster. Jobs, VirtualClusters and their definition stay."""

import json
from http import HTTPStatus

from berth.install.release import Release
from berth.kube import lease
from berth.kube.api import STRATEGIC_PATCH, Api, ApiError
from berth.translate.objects import names
from berth.translate.status import cluster_summary
from berth.webhook.renewal import CONFIGURATIONS

_NODES = "/api/v1/nodes"


async def remove(release: Release) -> None:
    api = release.api
    # Webhook configurations go first: while they point to a deleted webhook, no matching pod can be created.
    for path in CONFIGURATIONS:
        await _unless_gone(api, "DELETE", path)
    await release.remove()
    # These go last, once Berth's service account is deleted and nothing can write them again.
    for path in (f"{lease.LEASES}/{lease.NAME}", f"{cluster_summary.CONFIG_MAPS}/{cluster_summary.NAME}"):
        await _unless_gone(api, "DELETE", path)
    withdrawal = {"status": {"conditions": [{"type": names.AGENT_CONDITION, "$patch": "delete"}]}}
    for node in json.loads(await api.request("GET", _NODES))["items"]:
        if any(each["type"] == names.AGENT_CONDITION for each in node["status"].get("conditions", [])):
            await _unless_gone(api, "PATCH", f"{_NODES}/{node['metadata']['name']}/status", withdrawal)


async def _unless_gone(api: Api, method: str, path: str, patch: object = None) -> None:
    try:
        await api.request(method, path, patch, content_type=STRATEGIC_PATCH)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
