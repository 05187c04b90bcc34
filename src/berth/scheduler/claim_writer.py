"""Writes the claim that hands a pod the GPUs that were chosen for it."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

import msgspec

from berth.kube.api import Api, ApiError
from berth.translate.objects.core import Pod
from berth.translate.objects.resource_claims import ResourceClaim
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.spec.gpu_claim import claim_of, claim_status, new_claim


async def allocate(api: Api, pod: Pod, node: str, devices: Sequence[str], share: int) -> None:
    """Raises ApiError. It can be repeated, for the same place or another, until the pod is bound."""
    claims = KINDS[ResourceClaim].path(pod.metadata.namespace)
    path = f"{claims}/{claim_of(pod)}"
    try:
        claim = msgspec.json.decode(await api.request("POST", claims, new_claim(pod)))
    except ApiError as error:
        if error.status != HTTPStatus.CONFLICT:
            raise
        claim = await _clear_allocation(api, path, pod)
    await api.request("PUT", f"{path}/status", claim | {"status": claim_status(pod, node, devices, share)})


async def _clear_allocation(api: Api, path: str, pod: Pod) -> Any:
    """The claim of an earlier try, emptied: an allocation can be removed but not edited."""
    claim = msgspec.json.decode(await api.request("GET", path))
    if all(owner["uid"] != pod.metadata.uid for owner in claim["metadata"].get("ownerReferences", ())):
        raise ApiError(HTTPStatus.FORBIDDEN, f"ResourceClaim {claim_of(pod)} is not this pod's; create the pod again")
    if claim.get("status"):
        claim = msgspec.json.decode(await api.request("PUT", f"{path}/status", claim | {"status": {}}))
    return claim
