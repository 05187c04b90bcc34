"""How many pods with claims a node can take, and which of its GPUs they get.

Where a claim is for the node's accelerators, they must suit both the allocator and the pod's DeviceRequest.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import islice
from typing import TypeAlias

from berth.engine.devices.allocator import allocate, gpus_in
from berth.engine.devices.free_resources import FreeClaimable, FreeDevices, FreeResources, Gpus
from berth.engine.devices.selection import MOST_SHARES, card_room, gpu_slots, weakest_link
from berth.model.claims import Claim
from berth.model.gang import DeviceRequest, PodRequirements

Chooser: TypeAlias = Callable[[FreeDevices, DeviceRequest, int], tuple[Gpus, ...]]


def claim_slots(room: FreeResources, requirements: PodRequirements) -> int:
    return _slots(room.claimable, room.cards, requirements.claims, requirements.gpus)


def choose_with_claims(
    room: FreeResources, requirements: PodRequirements, pods: int, choose: Chooser
) -> tuple[Gpus, ...]:
    """The GPUs for each of `pods` pods, which must fit: those that `choose` likes best, if their claims allow."""
    claimable, request, claims = room.claimable, requirements.gpus, requirements.claims
    if not claimable or not (selected := claimable.gpus_selected_by(claims)):
        return choose(room.cards, request, pods)
    cards = room.cards.less(DeviceRequest(1), set(range(len(room.cards.free))) - selected)
    if request.count and gpu_slots(cards, request) >= pods:
        best, left = choose(cards, request, pods), claimable
        for gpus in best:
            if (allocation := left.allocate(claims, gpus)) is None:
                break
            left = left.less(allocation)
        else:
            return best
    return tuple(islice(_one_by_one(claimable, room.cards, claims, request), pods))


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
) -> Iterator[Gpus]:
    """The GPUs of each pod, for as long as another fits."""
    claims = claimable.counting(claims)
    # Only Berth's own agent can hand out a part of a card.
    usable = set() if request.shares else {gpu for gpu, pods in enumerate(card_room(cards, request)) if pods}

    def is_linked(gpus: Gpus) -> bool:
        return len(gpus) < 2 or weakest_link(cards, gpus) >= request.link

    while True:
        allocation = allocate(claimable.devices, claimable.in_use, claims, usable, is_linked if request.link else None)
        if allocation is None:
            return
        gpus = gpus_in(claimable.devices, allocation)
        yield gpus
        claimable, usable = claimable.less(allocation), usable.difference(gpus)
