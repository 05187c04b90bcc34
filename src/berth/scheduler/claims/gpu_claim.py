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


async def create_claim(api: Api, pod: Pod, may_exist: bool) -> Any:
    """The pod's claim, created without an allocation unless an earlier try did that. Raises ApiError.

    A quota is charged even for a create that fails on a conflict, so a claim that `may_exist` is looked up first.
    """
    if may_exist and (claim := await _read(api, pod)):
        return claim
    try:
        return msgspec.json.decode(await api.request("POST", _claims(pod), new_claim(pod)))
    except ApiError as error:
        # A full quota refuses the create before the API server sees that the claim exists.
        if error.status not in (HTTPStatus.CONFLICT, HTTPStatus.FORBIDDEN) or not (claim := await _read(api, pod)):
            raise
        return claim


async def allocate(api: Api, pod: Pod, node: str, devices: Sequence[str], share: int, may_exist: bool) -> None:
    """Raises ApiError. It can be repeated, for the same place or another, until the pod is bound."""
    claim, path = await create_claim(api, pod, may_exist), f"{_claims(pod)}/{claim_of(pod)}/status"
    if claim.get("status"):  # An allocation can be removed but not edited.
        claim = msgspec.json.decode(await api.request("PUT", path, claim | {"status": {}}))
    await api.request("PUT", path, claim | {"status": claim_status(pod, node, devices, share)})


async def _read(api: Api, pod: Pod) -> Any:
    try:
        claim = msgspec.json.decode(await api.request("GET", f"{_claims(pod)}/{claim_of(pod)}"))
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return None
    if all(owner["uid"] != pod.metadata.uid for owner in claim["metadata"].get("ownerReferences", ())):
        raise ApiError(HTTPStatus.FORBIDDEN, f"ResourceClaim {claim_of(pod)} is not this pod's; create the pod again")
    return claim


def _claims(pod: Pod) -> str:
    return KINDS[ResourceClaim].path(pod.metadata.namespace)
