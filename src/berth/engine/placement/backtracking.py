"""Other places for like pods, when the best one leaves no room for the rest of their gang."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

import numpy as np

from berth.engine.arrays import Ints
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.devices.selection import card_room, gpu_slots, links_differ
from berth.engine.placement.domain_choice import Counts
from berth.model.gang import DeviceRequest

_MOST_ALLOTMENTS = 128


def thinner(slots: Ints, pods: int, most: int) -> Iterator[Ints]:
    """Slots that allow ever fewer than `most` pods on a row, down to the most even spread there is."""
    least = bisect_left(range(most), pods, key=lambda limit: int(np.minimum(slots, limit).sum()))
    while most > least:
        most = max(least, most // 2)
        yield np.minimum(slots, most)


def every_spread(rows: Sequence[int], slots: Ints, pods: int) -> Iterator[Counts]:
    """Every way to put the pods on these rows, starting with those that fill the first rows."""
    room = [int(slots[row]) for row in rows]
    taken = [0] * len(rows)
    start, left = 0, pods
    while True:
        for position in range(start, len(rows)):
            taken[position] = min(room[position], left)
            left -= taken[position]
        yield {row: number for row, number in zip(rows, taken, strict=True) if number}
        # Like an odometer: move one pod from the last row that can pass one on, and refill after it.
        spare = 0
        for position in reversed(range(len(rows))):
            if taken[position] and spare:
                taken[position] -= 1
                start, left = position + 1, left + 1
                break
            spare += room[position] - taken[position]
            left += taken[position]
        else:
            return


class Allotments(NamedTuple):
    each: tuple[FreeDevices, ...]
    """The node's cards, cut down to just what the pods would take. Never empty."""
    complete: bool


@lru_cache(maxsize=1024)
def allotments(cards: FreeDevices, request: DeviceRequest, pods: int, links_count: bool) -> Allotments:
    """The ways to divide pods among a node's cards, even ones first, but not those that only swap like cards."""
    room = card_room(cards, request)
    distinct = links_count and links_differ(cards)
    kinds = [gpu if distinct else (cards.devices.gpus[gpu], free) for gpu, free in enumerate(cards.free)]
    order = sorted((gpu for gpu, fitting in enumerate(room) if fitting), key=lambda gpu: kinds.index(kinds[gpu]))

    def allot(load: tuple[int, ...]) -> FreeDevices:
        users = dict(zip(order, load, strict=True))
        free = (users.get(gpu, 0) * request.bytes_on(size) for gpu, size in enumerate(cards.devices.sizes))
        return cards._replace(free=tuple(free))

    most = pods * request.count if request.stacks else pods
    loads = _loads([min(room[gpu], most) for gpu in order], [kinds[gpu] for gpu in order], pods * request.count)
    fitting = tuple(each for each in map(allot, islice(loads, _MOST_ALLOTMENTS)) if gpu_slots(each, request) >= pods)
    return Allotments(fitting or (cards,), next(loads, None) is None)


def _loads(room: list[int], kinds: Sequence[object], total: int) -> Iterator[tuple[int, ...]]:
    """Every division of `total` within `room` that does not rise along a run of one kind."""
    if not room:
        yield ()
        return
    for first in range(min(room[0], total) + 1):
        rest = [min(most, first) if kind == kinds[0] else most for most, kind in zip(room[1:], kinds[1:], strict=True)]
        if first + sum(rest) >= total:
            yield from ((first, *load) for load in _loads(rest, kinds[1:], total - first))
