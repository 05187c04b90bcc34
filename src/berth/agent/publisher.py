"""Keeps the node's ResourceSlice and its condition true to the offer, writing only what differs.

Each write names the version that it replaces. One made from a stale view is refused, and the watch brings the next try.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import msgspec

from berth.agent.offer import SWITCHED_OFF, Offer, Refusal, describe
from berth.kube.api import STRATEGIC_PATCH, Api
from berth.kube.events import Subject, tell, timestamp
from berth.kube.watch import Changed, Deleted, Interrupted, Listed, watch
from berth.translate.nodes.idle_pods import IDLE_PODS, IdlePods, idle_pods_annotation
from berth.translate.nodes.resource_slice import resource_slice
from berth.translate.objects import names

log = logging.getLogger(__name__)

Manifest = dict[str, Any]

_NODES = "/api/v1/nodes"
_SLICES = "/apis/resource.k8s.io/v1/resourceslices"


class _Watched:
    """The few objects that a field selector picks, by name."""

    def __init__(self, path: str, selector: str) -> None:
        self._path, self._selector = path, selector
        self.objects: dict[str, Manifest] = {}
        self.current = False

    async def follow(self, api: Api, changed: Callable[[], None]) -> None:
        async for event in watch(api, self._path, {"fieldSelector": self._selector}):
            match event:
                case Listed(items):
                    self.objects, self.current = dict(map(_named, items)), True
                case Changed(item):
                    self.objects.update([_named(item)])
                case Deleted(item):
                    self.objects.pop(_named(item)[0], None)
                case Interrupted(error):
                    log.warning("%s", error)
                    self.current = False
            changed()


class Publisher:
    def __init__(self, api: Api, node: str) -> None:
        self._api, self._name = api, node
        self._nodes = _Watched(_NODES, f"metadata.name={node}")
        self._slices = _Watched(_SLICES, f"spec.nodeName={node},spec.driver={names.DRIVER}")
        self._written: dict[str, str] | None = None

    @property
    def current(self) -> bool:
        return self._nodes.current and self._slices.current

    @property
    def node(self) -> Manifest | None:
        return self._nodes.objects.get(self._name)

    async def follow(self, changed: Callable[[], None]) -> None:
        """The slice is watched because the kubelet deletes it whenever it restarts."""
        await asyncio.gather(self._nodes.follow(self._api, changed), self._slices.follow(self._api, changed))

    async def publish(self, node: Manifest, offer: Offer | Refusal, idle: IdlePods | None) -> None:
        kept = await self._write_slice(node, offer, idle) if isinstance(offer, Offer) else None
        for name in self._slices.objects.keys() - {kept}:
            await self._api.request("DELETE", f"{_SLICES}/{name}")
            self._slices.objects.pop(name, None)
        await self._write_condition(node, offer)

    async def _write_slice(self, node: Manifest, offer: Offer, idle: IdlePods | None) -> str:
        wanted = resource_slice(self._name, offer.machine)
        wanted["metadata"]["annotations"] |= {
            names.SHARE_ENFORCEMENT: offer.enforcement.value,
            **idle_pods_annotation(idle),
        }
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._name, "uid": node["metadata"]["uid"]}
        wanted["metadata"]["ownerReferences"] = [{**owner, "controller": True}]
        name: str = wanted["metadata"]["name"]
        found = self._slices.objects.get(name)
        if found is None:
            await self._api.request("POST", _SLICES, wanted)
        elif (renewed := _content(found) != _content(wanted)) or _reports(found) != _reports(wanted):
            wanted["metadata"]["resourceVersion"] = found["metadata"]["resourceVersion"]
            wanted["spec"]["pool"]["generation"] = found["spec"]["pool"]["generation"] + int(renewed)
            await self._api.request("PUT", f"{_SLICES}/{name}", wanted)
        return name

    async def _write_condition(self, node: Manifest, offer: Offer | Refusal) -> None:
        wanted = _condition(offer)
        conditions = node["status"].get("conditions", ())
        found: Manifest = next((each for each in conditions if each["type"] == names.AGENT_CONDITION), {})
        if wanted.items() <= found.items():
            return
        said, now = dict(wanted), timestamp()
        if found.get("status") != wanted["status"]:
            wanted["lastTransitionTime"] = now
        patch = {
            "metadata": {"resourceVersion": node["metadata"]["resourceVersion"]},
            "status": {"conditions": [{**wanted, "lastHeartbeatTime": now}]},
        }
        await self._api.request("PATCH", f"{_NODES}/{self._name}/status", patch, content_type=STRATEGIC_PATCH)
        if found and said == self._written:
            log.warning("another has changed this node's %s; run only one agent on it", names.AGENT_CONDITION)
        self._written = said
        well = offer == SWITCHED_OFF or (
            isinstance(offer, Offer) and not any(card.fault for card in offer.machine.cards)
        )
        log.log(logging.INFO if well else logging.WARNING, "%s: %s", wanted["reason"], wanted["message"])
        # The kubelet also uses a node's name as its UID in events, and `kubectl describe` looks for that.
        subject = Subject("Node", self._name, uid=self._name)
        await tell(self._api, subject, wanted["reason"], wanted["message"], warning=not well)


def _condition(offer: Offer | Refusal) -> dict[str, str]:
    if isinstance(offer, Refusal):
        return {"type": names.AGENT_CONDITION, "status": "False", "reason": offer.reason, "message": offer.message}
    return {"type": names.AGENT_CONDITION, "status": "True", "reason": "GPUsOffered", "message": describe(offer)}


def _content(inventory: Manifest) -> tuple[object, ...]:
    metadata = inventory["metadata"]
    links = metadata.get("annotations", {}).get(names.GPU_TOPOLOGY)
    return inventory["spec"].get("devices") or [], links, metadata.get("ownerReferences")


def _reports(inventory: Manifest) -> list[str | None]:
    """What the slice says besides its devices. A change in these is no new generation of the pool."""
    return [inventory["metadata"].get("annotations", {}).get(key) for key in (names.SHARE_ENFORCEMENT, IDLE_PODS)]


def _named(item: bytes) -> tuple[str, Manifest]:
    manifest = msgspec.json.decode(item)
    return manifest["metadata"]["name"], manifest
