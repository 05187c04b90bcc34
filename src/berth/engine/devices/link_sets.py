"""Which sets of a node's GPUs talk fastest.

A set is a bit mask. Every subset of a link graph is measured once, so each question is a few array lookups.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from berth.engine.arrays import Ints
from berth.model.links import NVLINK, Link, LinkGraph, bandwidth

_NO_PAIR = 127
_BANDWIDTH_BITS = 17
GRADE_BITS = 8 + _BANDWIDTH_BITS


def mask_of(gpus: Iterable[int]) -> int:
    return sum(1 << gpu for gpu in gpus)


def gpus_of(mask: int) -> tuple[int, ...]:
    return tuple(gpu for gpu in range(mask.bit_length()) if mask >> gpu & 1)


def even_grade(link: Link, size: int) -> int:
    """The grade of `size` GPUs that all have the same link to each other."""
    total = bandwidth(link) * size * (size - 1) // 2 if link else 0
    return ((link >= NVLINK) << 7 | link) << _BANDWIDTH_BITS | min(total, 2**_BANDWIDTH_BITS - 1)


class SetTable:
    """The measures of every subset of one link graph, indexed by mask."""

    def __init__(self, graph: LinkGraph) -> None:
        masks = np.arange(1 << len(graph))
        self._size = np.bitwise_count(masks)
        self.weakest = np.full(len(masks), _NO_PAIR, np.int8)
        total = np.zeros(len(masks), np.int64)
        # One link of a better kind outweighs all of a GPU's links of the kind below.
        kinds = sorted({link for row in graph.rows for link in row})
        self._quality = np.zeros(len(masks))
        for a, b in combinations(range(len(graph)), 2):
            link, pair = graph.rows[a][b], mask_of((a, b))
            both = masks & pair == pair
            self.weakest[both] = np.minimum(self.weakest[both], link)
            total[both] += bandwidth(link)
            self._quality[both] += 16.0 ** kinds.index(link)
        self._closeness = _joined_by_nvlink(graph, masks).astype(np.int64) << 7 | self.weakest
        self.grade = self._closeness << _BANDWIDTH_BITS | np.minimum(total, 2**_BANDWIDTH_BITS - 1)
        """Higher is better: joined by NVLink, then the weakest link, then total bandwidth."""

    def sets(self, usable: int, size: int, floor: Link) -> Ints:
        masks = np.flatnonzero((self._size == size) & (self.weakest >= floor))
        return masks.compress(masks & ~usable == 0)

    def most_disjoint(self, usable: int, size: int, floor: Link) -> int:
        return len(self._unions(self.sets(usable, size, floor), usable.bit_count() // size)) - 1

    def best_disjoint(self, usable: int, idle: int, size: int, floor: Link, pods: int) -> list[int]:
        """A set for each pod: the worst of them as close as can be, then all of them together."""
        allowed = self.sets(usable, size, floor)
        for closeness in np.unique(self._closeness[allowed])[::-1]:
            sets = allowed[self._closeness[allowed] >= closeness]
            unions = self._unions(sets, pods)
            if len(unions) > pods:
                break
        left = self._best(unions.pop(), idle)
        chosen = []
        for rest in reversed(unions):
            chosen.append(self._best(sets[(sets & ~left == 0) & np.isin(sets ^ left, rest)], left))
            left ^= chosen[-1]
        return sorted(chosen, key=gpus_of)

    def _best(self, sets: Ints, idle: int) -> int:
        """The best-graded set; among equals, the one that leaves the best links idle."""
        return int(sets[np.lexsort((-self._quality[idle & ~sets], -self.grade[sets]))[0]])

    def _unions(self, sets: Ints, most: int) -> list[Ints]:
        """For n = 0, 1, ... while there are any: the masks that n disjoint sets can make up."""
        unions = [np.zeros(1, np.int64), sets] if len(sets) else [np.zeros(1, np.int64)]
        while 1 < len(unions) <= most:
            reached = np.zeros(len(self._size), bool)
            for mask in sets.tolist():
                reached[unions[-1][unions[-1] & mask == 0] | mask] = True
            if not reached.any():
                break
            unions.append(np.flatnonzero(reached))
        return unions


def _joined_by_nvlink(graph: LinkGraph, masks: Ints) -> NDArray[np.bool_]:
    """Whether NVLink reaches every member of a set through its own members."""
    neighbours = np.zeros_like(masks)
    for gpu, row in enumerate(graph.rows):
        neighbours[masks >> gpu & 1 == 1] |= mask_of(peer for peer, link in enumerate(row) if link >= NVLINK)
    reached = masks & -masks
    for _ in graph.rows:
        reached |= neighbours[reached] & masks
    joined: NDArray[np.bool_] = reached == masks
    return joined


@lru_cache(maxsize=64)
def table_of(graph: LinkGraph) -> SetTable:
    return SetTable(graph)


def best_set(graph: LinkGraph, size: int) -> tuple[int, ...]:
    """The best GPUs of an idle node."""
    everything = mask_of(range(len(graph)))
    return gpus_of(table_of(graph).best_disjoint(everything, everything, size, 0, 1)[0])
