"""The ResourceClaims and templates that exist, and which of them a pod names."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from berth.model.claims import Allocation
from berth.translate.dra import extended_resources
from berth.translate.dra.allocations import read_allocation
from berth.translate.dra.slices import PoolId
from berth.translate.objects import names
from berth.translate.objects.core import Object, Pod
from berth.translate.objects.resource_claims import ResourceClaim, ResourceClaimTemplate

Key: TypeAlias = tuple[str, str]
"""A claim's namespace and name. Until it has a name: its pod's UID, and a slash before the pod's name for it."""


class Entry(NamedTuple):
    """One of a pod's `spec.resourceClaims`."""

    name: str
    key: Key
    template: str | None


class ClaimStore:
    def __init__(self) -> None:
        self.claims: dict[Key, ResourceClaim] = {}
        self.templates: dict[Key, ResourceClaimTemplate] = {}
        self.allocations: dict[Key, Allocation] = {}
        """Of each claim that is allocated."""
        self.extended: dict[str, set[Key]] = {}
        """By a pod's UID, the claims that a scheduler has made for its extended resources."""
        self.by_pool: dict[PoolId, set[Key]] = {}

    def put(self, claim: ResourceClaim) -> None:
        key = key_of(claim)
        self.drop(key)
        if claim.status.allocation:
            self.allocations[key] = allocation = read_allocation(claim)
            for pool in pools_of(allocation):
                self.by_pool.setdefault(pool, set()).add(key)
        self.claims[key] = claim
        if pod := made_for(claim):
            self.extended.setdefault(pod, set()).add(key)

    def drop(self, key: Key) -> None:
        for pool in pools_of(self.allocations.pop(key, ())):
            self.by_pool[pool].remove(key)
            if not self.by_pool[pool]:
                del self.by_pool[pool]
        if (claim := self.claims.pop(key, None)) and (pod := made_for(claim)):
            self.extended[pod].remove(key)
            if not self.extended[pod]:
                del self.extended[pod]


def key_of(item: Object) -> Key:
    return item.metadata.namespace, item.metadata.name


def unnamed(pod: Pod, name: str = "") -> Key:
    """With no name, the key of the claim for its extended resources."""
    return pod.identity, f"/{name}"


def entries_of(pod: Pod) -> Iterator[Entry]:
    """Without Berth's own, and without those that the controller has found to need no claim."""
    generated = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    for each in pod.spec.resource_claims:
        claim = each.resource_claim_name or generated.get(each.name)
        if each.name != names.CLAIM and (claim or each.name not in generated):
            key = (pod.metadata.namespace, claim) if claim else unnamed(pod, each.name)
            yield Entry(each.name, key, each.resource_claim_template_name)


def made_for(claim: ResourceClaim) -> str | None:
    """The UID of the pod whose extended resources it stands for."""
    owners = claim.metadata.owner_references if extended_resources.MARK in claim.metadata.annotations else ()
    return next((owner.uid for owner in owners if owner.kind == "Pod"), None)


def pools_of(allocation: Allocation) -> set[PoolId]:
    return {(each.device.driver, each.device.pool) for each in allocation}
