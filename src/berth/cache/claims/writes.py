"""What the binder must write for a pod's claims on other drivers' devices. Nothing here changes anything.

`claims` is `Cluster.claims`. For a gang that has started:

1. `writes_for` says what each pod needs, or why the gang must be taken back. Ask just before writing, and again after a
   conflict: it goes by the claims as the watch last showed them. Pods that share a claim each get a write for it, with
   the same allocation, so make those one after another; the later ones then need only `reservedFor`.
2. Add the finalizer and write the status, under the claim's `resourceVersion`. Fill in `allocationTimestamp`, and a new
   UUID for each `shareID` that is there and empty. For extended resources create `ExtendedClaim.manifest` first, and
   afterwards give the pod `status.extendedResourceClaimStatus`: the claim's name, and `request_mappings`.
3. Wait until `claims.store.claims[namespace, name]` shows the allocation, and then ask `rival_of`. The API server does
   not check devices, so another scheduler may have chosen the same ones.
4. To undo, clear the claims *before* `PodCache.take_back`: a claim that is still allocated confines its pod.

`abandoned` lists what an earlier leader has left half done. Berth's own claim is no part of any of this.
"""

from collections import Counter
from typing import Any, NamedTuple

from berth.cache.claims.claim_cache import ClaimCache
from berth.cache.claims.store import Key, entries_of, made_for, pools_of, unnamed
from berth.cache.pods import PodCache
from berth.engine.engine import Engine
from berth.model.claims import Allocation, CounterKey, DeviceId
from berth.model.reasons import ClaimNotReady, Reason
from berth.translate.dra import extended_resources
from berth.translate.dra.allocations import write_allocation
from berth.translate.dra.claims import ClaimSpec
from berth.translate.objects.core import Pod
from berth.translate.objects.resource_claims import ResourceClaim


class ClaimWrite(NamedTuple):
    claim: ResourceClaim
    """As last seen, with its namespace, name, UID, resourceVersion and present consumers."""
    allocation: dict[str, Any] | None
    """Its `status.allocation`. None if it has one, and needs only the pod in `reservedFor`."""


class ExtendedClaim(NamedTuple):
    manifest: dict[str, Any]
    """To create. It has the finalizer."""
    allocation: dict[str, Any]
    request_mappings: list[dict[str, str]]


class PodWrites(NamedTuple):
    claims: list[ClaimWrite]
    extended: ExtendedClaim | None


def has_writes(claims: ClaimCache, pod: Pod) -> bool:
    """For a pod that has been assigned a node."""
    return any(entries_of(pod)) or unnamed(pod) in claims.usage.assumed


def writes_for(claims: ClaimCache, pod: Pod, node: str) -> PodWrites | Reason:
    """`extended` is None again once the watch has shown that claim with its allocation."""
    writes = []
    for entry in {each.key: each for each in entries_of(pod)}.values():
        if isinstance(claim := claims.claim_for(pod, entry), Reason):
            return claim
        allocation = None
        if not claim.status.allocation:
            key = entry.key if entry.key in claims.usage.assumed else unnamed(pod, entry.name)
            written = _allocation(claims, pod, entry.name, key, claims.read(pod, entry.name, claim.spec))
            if isinstance(written, Reason):
                return written
            allocation = written
        if not claims.can_be_used_on(entry.key, node):
            return ClaimNotReady(pod.metadata.name, f"its claim {entry.name}", f"is allocated out of reach of {node}")
        writes.append(ClaimWrite(claim, allocation))
    if not (assumed := claims.usage.assumed.get(unnamed(pod))):
        return PodWrites(writes, None)
    name, resources = "for extended resources", {each.claim for each in assumed.allocation}
    uses = [use for use in claims.extended_uses(pod) if use.resource in resources]
    document = extended_resources.claim_spec(uses, claims.inventory.served)
    if isinstance(written := _allocation(claims, pod, name, unnamed(pod), claims.read(pod, name, document)), Reason):
        return written
    manifest = extended_resources.new_claim(pod, document)
    return PodWrites(writes, ExtendedClaim(manifest, written, extended_resources.request_mappings(uses)))


def rival_of(claims: ClaimCache, namespace: str, name: str) -> str | None:
    """Another claim that has this one's devices, or the capacity or counters that they need, as namespace/name."""
    store, devices = claims.store, claims.inventory.devices
    own = _taken(store.allocations.get((namespace, name), ()))
    others = sorted({key for pool in pools_of(own) for key in store.by_pool[pool]} - {(namespace, name)})
    whole, used = {each.device for each in own if each.consumed is None}, {each.device for each in own}
    consumed, counted = Counter[tuple[DeviceId, str]](), Counter[CounterKey]()
    charged: set[DeviceId] = set()
    own_counters = {key for each in used if each in devices for key in devices[each].counters}
    for key in ((namespace, name), *others):
        is_over = False
        for each in _taken(store.allocations.get(key, ())):
            device = devices.get(each.device)
            is_over |= each.device in whole or (each.device in used and each.consumed is None)
            for capacity, amount in each.consumed or () if device and each.device in used else ():
                consumed[each.device, capacity] += amount
                limit = device and device.capacity.get(capacity)
                is_over |= bool(limit and consumed[each.device, capacity] > limit.value)
            if device and each.device not in charged:
                charged.add(each.device)
                counted.update(device.counters)
                limits = claims.inventory.pools[each.device[:2]].counters
                is_over |= any(counted[key] > limits.get(key, 0) for key in own_counters.intersection(device.counters))
        if is_over and key != (namespace, name):
            return "/".join(key)
    return None


def abandoned(pods: PodCache, engine: Engine) -> set[str]:
    """The pods of Berth's that have a claim's devices, though they have no node and are not being bound."""
    store, holders = pods.claims.store, set[str]()
    for key, claim in store.claims.items():
        if uid := made_for(claim):
            # A nominated pod keeps the empty claim that was created to check its quota.
            if claim.status.allocation or not engine.nominated_node(uid):
                holders.add(uid)
        elif store.allocations.get(key):
            holders.update(each.uid for each in claim.status.reserved_for)
    unbound = (uid for uid in holders if uid in pods.by_uid and not pods.by_uid[uid].pod.spec.node_name)
    return {uid for uid in unbound if not pods.assignment(uid)}


def _allocation(claims: ClaimCache, pod: Pod, name: str, key: Key, spec: ClaimSpec | Reason) -> dict[str, Any] | Reason:
    if isinstance(spec, Reason):
        return spec
    assumed, devices = claims.usage.assumed.get(key), claims.inventory.devices
    if not assumed or not _still_holds(claims, spec, assumed.allocation):
        return ClaimNotReady(pod.metadata.name, f"its claim {name}", "has lost the devices that were chosen for it")
    return write_allocation(spec, assumed.allocation, devices, assumed.node)


def _still_holds(claims: ClaimCache, spec: ClaimSpec, allocation: Allocation) -> bool:
    """The claim, its class or a slice may have changed since."""
    requests = {request.name: request for alternatives in spec.claim.requests for request in alternatives}
    for each in allocation:
        device, request = claims.inventory.devices.get(each.device), requests.get(each.request)
        if not device or not request or not request.tolerates(device):
            return False
        if not all(selector(device) for selector in request.selectors):
            return False
    return len({each.request.partition("/")[0] for each in allocation}) == len(spec.claim.requests)


def _taken(allocation: Allocation) -> Allocation:
    return tuple(each for each in allocation if not each.admin_access)
