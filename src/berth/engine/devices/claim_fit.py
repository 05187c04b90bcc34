"""How many pods with claims a node can take, and which of its GPUs they get.

Where a claim is for the node's accelerators, they must suit both the allocator and the pod's DeviceRequest.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import islice
from typing import TypeAlias

from berth.engine.devices.allocator import allocate, gpus_in
from berth.engine.devices.free_resources import FreeClaimable, FreeDevices, FreeResources, Gpus
from berth.engine.devices.selection import MOST_SHARES, card_room, gpu_slots, weakest_link
from berth.model.claims import Allocation, Claim
from berth.model.gang import DeviceRequest, PodRequirements

Chooser: TypeAlias = Callable[[FreeDevices, DeviceRequest, int], tuple[Gpus, ...]]


def claim_slots(room: FreeResources, requirements: PodRequirements) -> int:
    return _slots(room.claimable, room.cards, requirements.claims, requirements.gpus)


def choose_with_claims(
    room: FreeResources, requirements: PodRequirements, pods: int, choose: Chooser
) -> tuple[Gpus, ...]:
    """The GPUs for each of `pods` pods, which must fit: those that `choose` likes best, if their claims allow."""
    claimable, request = room.claimable, requirements.gpus
    if not claimable or not claimable.gpus_selected_by(requirements.claims):
        return choose(room.cards, request, pods)
    found = list(islice(_one_by_one(claimable, room.cards, requirements.claims, request), pods))
    first = tuple(gpus_in(claimable.devices, allocation) for allocation in found)
    # Links must not decide between a claim's alternatives, so only the GPUs are chosen again.
    if len({tuple(each.request for each in allocation) for allocation in found}) > 1 or not first[0]:
        return first
    claims, request = (
        _as_allocated(claimable.counting(requirements.claims), found[0]),
        request._replace(count=len(first[0])),
    )
    cards = room.cards.less(DeviceRequest(1), set(range(len(room.cards.free))) - claimable.gpus_selected_by(claims))
    if gpu_slots(cards, request) < pods:
        return first
    best = choose(cards, request, pods)
    for gpus in best:
        if (allocation := claimable.allocate(claims, gpus)) is None:
            return first
        claimable = claimable.less(allocation)
    return best


def first_choices(requirements: PodRequirements) -> PodRequirements:
    """With only the first alternative of each request."""
    claims = (claim._replace(requests=tuple(each[:1] for each in claim.requests)) for claim in requirements.claims)
    return replace(requirements, claims=tuple(claims))


def _as_allocated(claims: tuple[Claim, ...], allocation: Allocation) -> tuple[Claim, ...]:
    """Without the alternatives that lost."""
    won = {(each.claim, each.request) for each in allocation}
    return tuple(
        claim._replace(requests=tuple(tuple(r for r in some if (claim.name, r.name) in won) for some in claim.requests))
        for claim in claims
    )


@lru_cache(maxsize=4096)
def _slots(
    claimable: FreeClaimable | None, cards: FreeDevices, claims: tuple[Claim, ...], request: DeviceRequest
) -> int:
    if claimable is None:
        return MOST_SHARES * all(claim.resource for claim in claims)
    if not claimable.counting(claims):
        return MOST_SHARES
    return sum(1 for _ in islice(_one_by_one(claimable, cards, claims, request), MOST_SHARES))


def _one_by_one(
    claimable: FreeClaimable, cards: FreeDevices, claims: tuple[Claim, ...], request: DeviceRequest
) -> Iterator[Allocation]:
    """The devices of each pod, for as long as another fits."""
    claims = claimable.counting(claims)
    # Only Berth's own agent can hand out a part of a card.
    usable = set() if request.shares else {gpu for gpu, pods in enumerate(card_room(cards, request)) if pods}

    def is_linked(gpus: Gpus) -> bool:
        return len(gpus) < 2 or weakest_link(cards, gpus) >= request.link

    while True:
        allocation = allocate(claimable.devices, claimable.in_use, claims, usable, is_linked if request.link else None)
        if allocation is None:
            return
        yield allocation
        claimable, usable = claimable.less(allocation), usable.difference(gpus_in(claimable.devices, allocation))
