"""The ways in which several seats can share the cards of one node."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations, islice
from typing import TypeAlias

from berth.engine.devices.free_resources import FreeDevices, Gpus
from berth.engine.devices.link_sets import gpus_of, mask_of
from berth.engine.devices.selection import card_room, links_differ, weakest_link
from berth.model.gang import DeviceRequest

Packing: TypeAlias = tuple[tuple[Gpus, ...], ...]
"""For each request, the cards of every seat that makes it."""

_MAX_CARD_SETS = 70
"""The most sets of cards that are tried for one seat. No size has more sets among 8 cards."""

_MAX_PACKINGS = 2000


@lru_cache(maxsize=256)
def packings(cards: FreeDevices, requests: tuple[DeviceRequest, ...]) -> list[Packing]:
    """One packing for each count of seats that fits and leaves room for no more. Each request must fit alone."""
    # Requests that take any cards come last, when it no longer matters which they take.
    order = sorted(range(len(requests)), key=lambda index: _takes_any(cards, requests[index]))
    found: dict[tuple[int, ...], dict[int, Packing]] = {
        (0,) * len(requests): {mask_of(cards.idle()): ((),) * len(requests)}
    }
    """By the count of each request, and then by the mask of the cards that are left."""
    for index in order:
        for counts, ways in list(found.items()):
            while len(found) < _MAX_PACKINGS and (ways := _with_another(cards, requests[index], index, ways)):
                counts = _plus_one(counts, index)
                found[counts] = ways
    return [
        next(iter(ways.values()))
        for counts, ways in found.items()
        if not any(_plus_one(counts, index) in found for index in order)
    ]


def simplest(cards: FreeDevices, request: DeviceRequest) -> DeviceRequest:
    """The request without a type or link that all these cards have anyway. Fewer kinds mean fewer packings."""
    return DeviceRequest(request.count) if _takes_any(cards, request) else request


def _with_another(
    cards: FreeDevices, request: DeviceRequest, index: int, ways: dict[int, Packing]
) -> dict[int, Packing]:
    more: dict[int, Packing] = {}
    for left, packing in ways.items():
        for mask in islice(_card_sets(cards, request, left), _MAX_CARD_SETS):
            if len(more) < _MAX_CARD_SETS and left ^ mask not in more:
                more[left ^ mask] = (*packing[:index], (*packing[index], gpus_of(mask)), *packing[index + 1 :])
    return more


def _card_sets(cards: FreeDevices, request: DeviceRequest, left: int) -> Iterator[int]:
    if _link_matters(cards, request):
        yield from (mask for mask in _linked_sets(cards, request) if not mask & ~left)
    elif not _takes_any(cards, request):
        yield from map(mask_of, combinations(gpus_of(left & _usable(cards, request)), request.count))
    elif left.bit_count() >= request.count:
        yield mask_of(gpus_of(left)[: request.count])


@lru_cache(maxsize=256)
def _linked_sets(cards: FreeDevices, request: DeviceRequest) -> list[int]:
    sets = combinations(gpus_of(_usable(cards, request)), request.count)
    return [mask_of(gpus) for gpus in sets if weakest_link(cards, gpus) >= request.link]


@lru_cache(maxsize=1024)
def _takes_any(cards: FreeDevices, request: DeviceRequest) -> bool:
    return _usable(cards, request) == mask_of(cards.idle()) and not _link_matters(cards, request)


def _link_matters(cards: FreeDevices, request: DeviceRequest) -> bool:
    return request.count > 1 and links_differ(cards) and request.link > weakest_link(cards, cards.idle())


def _usable(cards: FreeDevices, request: DeviceRequest) -> int:
    return mask_of(gpu for gpu, pods in enumerate(card_room(cards, request)) if pods)


def _plus_one(counts: tuple[int, ...], index: int) -> tuple[int, ...]:
    return (*counts[:index], counts[index] + 1, *counts[index + 1 :])
