"""The requests that allocate a claim and undo that. Each raises ApiError, and is safe to repeat."""

import hashlib
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

import msgspec

from berth.cache.claims.store import Key, key_of
from berth.cache.claims.writes import ExtendedClaim
from berth.kube.api import JSON, MERGE_PATCH, STRATEGIC_PATCH, Api, ApiError
from berth.kube.events import timestamp
from berth.scheduler.claims.encoding import PROTOBUF, as_go_spells, with_consumers, with_finalizer
from berth.translate.objects.core import Pod, pod_path
from berth.translate.objects.resource_claims import ResourceClaim
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.spec.gpu_claim import FINALIZER

_CLEARED = {"allocation": None, "reservedFor": None, "devices": None}


class ClaimRequests:
    """Those that return a number return the claim's new `resourceVersion`."""

    def __init__(self, api: Api, dry_run: bool = False) -> None:
        self._api, self._params = api, {"dryRun": "All"} if dry_run else None

    async def allocate(self, claim: ResourceClaim, allocation: Mapping[str, Any], pods: Sequence[Pod]) -> int:
        """It fails on a conflict if the claim has changed since it was read."""
        key, version = key_of(claim), claim.metadata.resource_version
        patch = {"metadata": {"resourceVersion": version, "finalizers": [FINALIZER]}}
        if not (protected := await self._patch_if_spelling_allows(_path(key), patch)):
            protected = await self._edit(key, "", lambda found: with_finalizer(found, version, FINALIZER))
        return await self._put_status(protected, allocation, pods)

    async def reserve(self, claim: ResourceClaim, pods: Sequence[Pod]) -> int:
        """The patch adds to the consumers, so pods that share a claim do not conflict."""
        key, joining = key_of(claim), list(map(_consumer, pods))
        patch = {"metadata": {"uid": claim.metadata.uid}, "status": {"reservedFor": joining}}
        if patched := await self._patch_if_spelling_allows(f"{_path(key)}/status", patch):
            return _version(patched)
        now = msgspec.json.decode(await self._api.request("GET", _path(key)))
        consumers = {each["uid"]: each for each in (*now["status"].get("reservedFor", ()), *joining)}
        return await self._set_consumers(key, now, consumers.values())

    async def allocate_extended(self, pod: Pod, extended: ExtendedClaim, may_exist: bool) -> int:
        """The claim is really created even in a dry run, which would not show a quota with room for only some claims.

        A quota is charged for a create that fails on a conflict, so a claim that `may_exist` is looked up first.
        """
        namespace, name = key = extended_key(pod, extended)
        if not may_exist or not (claim := await self._read(key)):
            manifest = extended.manifest | {"metadata": extended.manifest["metadata"] | {"name": name}}
            claim = msgspec.json.decode(await self._api.request("POST", KINDS[ResourceClaim].path(namespace), manifest))
        if claim["status"].get("allocation"):  # An allocation can be removed but not edited.
            claim = msgspec.json.decode(await self._api.request("PUT", f"{_path(key)}/status", claim | {"status": {}}))
        version = await self._put_status(claim, extended.allocation, [pod])
        await self._tell_kubelet(pod, {"resourceClaimName": name, "requestMappings": extended.request_mappings})
        return version

    async def release(self, key: Key, uids: Collection[str]) -> int:
        """Take these pods off the claim. If they were the last, clear it, as Kubernetes would once they had gone."""
        if not (claim := await self._read(key)):
            return 0
        consumers = claim["status"].get("reservedFor", ())
        staying = [each for each in consumers if each["uid"] not in uids]
        if len(staying) == len(consumers):
            return _version(claim)
        # Without the finalizer it was not a scheduler that allocated it.
        if staying or FINALIZER not in claim["metadata"].get("finalizers", ()):
            return await self._set_consumers(key, claim, staying)
        patch = {"metadata": {"resourceVersion": claim["metadata"]["resourceVersion"]}, "status": _CLEARED}
        return _version(await self._send("PATCH", f"{_path(key)}/status", patch, MERGE_PATCH))

    async def delete_extended(self, pod: Pod, key: Key) -> None:
        """The pod's status goes first, since a kubelet would wait for ever for a claim that it names."""
        try:
            await self._tell_kubelet(pod, None)
            await self._send("PATCH", _path(key), {"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}})
            await self._api.request("DELETE", _path(key))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:  # If it is the pod that has gone, its claim will follow.
                raise

    async def delete(self, key: Key) -> None:
        """Its finalizer stays, so Kubernetes frees the devices only once no pod that reserves it can run."""
        try:
            await self._api.request("DELETE", _path(key))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise

    async def _put_status(self, claim: Any, allocation: Mapping[str, Any], pods: Sequence[Pod]) -> int:
        devices, metadata = allocation["devices"], claim["metadata"]
        results = [each | {"shareID": str(uuid.uuid4())} if "shareID" in each else each for each in devices["results"]]
        config = [
            each | {"opaque": each["opaque"] | {"parameters": as_go_spells(each["opaque"]["parameters"])}}
            for each in devices["config"]
        ]
        allocation = {
            **allocation,
            "devices": {"results": results, "config": config},
            "allocationTimestamp": timestamp(),
        }
        metadata.pop("managedFields", None)  # The server keeps its own, and is spared reading them.
        claim["status"] = {"allocation": allocation, "reservedFor": list(map(_consumer, pods))}
        path = _path((metadata["namespace"], metadata["name"]))
        return _version(await self._send("PUT", f"{path}/status", claim, JSON))

    async def _patch_if_spelling_allows(self, path: str, patch: object) -> Any:
        """None if the claim has opaque parameters that a patch would spell differently."""
        try:
            return await self._send("PATCH", path, patch)
        except ApiError as error:
            if error.status != HTTPStatus.UNPROCESSABLE_ENTITY or "immutable" not in str(error):
                raise
            return None

    async def _set_consumers(self, key: Key, claim: Any, consumers: Iterable[Mapping[str, str]]) -> int:
        version = claim["metadata"]["resourceVersion"]
        return _version(await self._edit(key, "/status", lambda found: with_consumers(found, version, consumers)))

    async def _edit(self, key: Key, subresource: str, change: Callable[[bytes], bytes]) -> Any:
        body = change(await self._api.request("GET", _path(key), accept=PROTOBUF))
        path = _path(key) + subresource
        return msgspec.json.decode(
            await self._api.request("PUT", path, body, content_type=PROTOBUF, params=self._params)
        )

    async def _tell_kubelet(self, pod: Pod, status: object) -> None:
        patch = {"metadata": {"uid": pod.metadata.uid}, "status": {"extendedResourceClaimStatus": status}}
        await self._send("PATCH", f"{pod_path(pod)}/status", patch, MERGE_PATCH)

    async def _read(self, key: Key) -> Any:
        try:
            return msgspec.json.decode(await self._api.request("GET", _path(key)))
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            return None

    async def _send(self, method: str, path: str, body: object, kind: str = STRATEGIC_PATCH) -> Any:
        return msgspec.json.decode(await self._api.request(method, path, body, content_type=kind, params=self._params))


def extended_key(pod: Pod, extended: ExtendedClaim) -> Key:
    """Berth chooses the name itself, so that a create which got no answer can be repeated."""
    digest = hashlib.sha256(msgspec.json.encode([pod.metadata.uid, extended.manifest["spec"]])).hexdigest()
    return pod.metadata.namespace, extended.manifest["metadata"]["generateName"] + digest[:10]


def _consumer(pod: Pod) -> dict[str, str]:
    return {"resource": "pods", "name": pod.metadata.name, "uid": pod.metadata.uid}


def _path(key: Key) -> str:
    return f"{KINDS[ResourceClaim].path(key[0])}/{key[1]}"


def _version(claim: Any) -> int:
    return int(claim["metadata"]["resourceVersion"])
