"""Takes Berth's APIService away while it keeps namespaces from being deleted, and then puts it back.

Kubernetes finishes deleting a namespace only if every APIService answers discovery. Berth's is served by the webhook,
so an outage of that, or a firewall before its port, would otherwise hold up every namespace in the cluster.
"""

import asyncio
import json
import logging
import time
from http import HTTPStatus
from typing import Any

from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.scheduler.handover import Handover
from berth.translate.objects.core import seconds
from berth.translate.objects.reports_api import API_SERVICE, GROUP

log = logging.getLogger(__name__)

_EVERY_SECONDS = 5
_PATIENCE_SECONDS = 30
"""For a webhook that is only restarting."""


class ApiServiceKeeper:
    def __init__(self, api: Api, namespace: str) -> None:
        self._api = api
        self._removed: Handover[dict[str, Any]] = Handover(api, namespace, "api-service", dict)
        self._has_read = False

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_EVERY_SECONDS)
            try:
                await self.reconcile()
            except ApiError as error:
                log.warning("cannot look after the APIService: %s", error)

    async def reconcile(self) -> None:
        if not self._has_read:
            await self._removed.read()
            self._has_read = True
        if service := await self._get():
            if _is_down(service) and await self._holds_up_a_namespace():
                await self._remove(service)
            else:
                await self._removed.write(None)
        elif (removed := self._removed.value) and not await self._holds_up_a_namespace():
            await self._restore(removed)

    async def _get(self) -> Any:
        try:
            return json.loads(await self._api.request("GET", API_SERVICE))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def _holds_up_a_namespace(self) -> bool:
        listing = await self._api.request(
            "GET", "/api/v1/namespaces", params={"fieldSelector": "status.phase=Terminating"}
        )
        return any(
            each["type"] == "NamespaceDeletionDiscoveryFailure" and GROUP in each.get("message", "")
            for namespace in json.loads(listing)["items"]
            for each in namespace["status"].get("conditions", [])
        )

    async def _remove(self, service: dict[str, Any]) -> None:
        await self._removed.write(service)  # First, so that whoever leads can put it back.
        only_if = {key: service["metadata"][key] for key in ("uid", "resourceVersion")}
        await self._api.request("DELETE", API_SERVICE, {"preconditions": only_if})
        log.warning("removed the APIService of %s until namespaces have finished deleting; see `berth doctor`", GROUP)

    async def _restore(self, service: dict[str, Any]) -> None:
        meta = service["metadata"]
        manifest = {key: service[key] for key in ("apiVersion", "kind", "spec")}
        manifest["metadata"] = {key: meta[key] for key in ("name", "labels", "annotations") if key in meta}
        # An apply, since RBAC cannot limit a POST to one name.
        await self._api.request("PATCH", API_SERVICE, manifest, content_type="application/apply-patch+yaml")
        # Its fields get their former managers back, or Helm's next upgrade would conflict with this write.
        managers = {"metadata": {"managedFields": meta.get("managedFields", [{}])}}
        await self._api.request("PATCH", API_SERVICE, managers, content_type=MERGE_PATCH)
        log.info("put the APIService of %s back", GROUP)


def _is_down(service: dict[str, Any]) -> bool:
    return any(
        (each["type"], each["status"]) == ("Available", "False")
        and time.time() > seconds(each.get("lastTransitionTime")) + _PATIENCE_SECONDS
        for each in service.get("status", {}).get("conditions", [])
    )
