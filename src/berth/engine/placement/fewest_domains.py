"""The fewest domains that hold like pods, counted widest tier first: a knapsack over the tree."""

from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np

from berth.engine.arrays import Floats, Ints, Mask
from berth.engine.state.topology_tree import Tree

_MOST_CELLS = 1 << 24
"""Rows times pods. Time and memory grow with it."""


def fewest_rows(tree: Tree, tier: int, domain: int, slots: Ints, pods: int) -> Mask:
    """The rows of the tier-1 domains to use within `domain`, or all of its rows if there are too many to weigh."""
    if np.count_nonzero(slots) * pods > _MOST_CELLS:
        return tree.rows(tier, domain)
    # Like digits: one domain more costs more than any number of those below it, and spare room costs least.
    prices = np.cumprod([slots.sum() + 1.0, *(min(pods, len(starts)) + 1.0 for starts in tree.starts[:tier])])
    chosen = _Domain(tree, tier, np.flatnonzero(slots), slots, pods, prices).leaves_for(pods)
    return np.isin(tree.domain_of[1], chosen)


class _Domain:
    """`cost[n]` is the least that it costs to put n pods here."""

    def __init__(self, tree: Tree, tier: int, rows: Ints, slots: Ints, pods: int, prices: Floats) -> None:
        self._leaf = int(tree.domain_of[1][rows[0]])
        self._children: list[_Domain] = []
        self.cost: Floats
        if tier == 1:
            nodes, room = _nodes_needed(tuple(sorted(slots[rows].tolist(), reverse=True)), pods)
            self.cost = nodes * prices[0] + room
        else:
            starts = np.flatnonzero(np.diff(tree.domain_of[tier - 1][rows], prepend=-1)).tolist()
            runs = pairwise([*starts, len(rows)])
            self._children = [_Domain(tree, tier - 1, rows[a:b], slots, pods, prices) for a, b in runs]
            costs = (child.cost for child in self._children)
            self._before = list(accumulate(costs, lambda a, b: _together(a, b)[: pods + 1], initial=np.zeros(1)))
            self.cost = self._before.pop()
        self.cost += prices[tier]
        self.cost[0] = 0

    def leaves_for(self, pods: int) -> list[int]:
        if not self._children:
            return [self._leaf]
        leaves = []
        for child, before in zip(reversed(self._children), reversed(self._before), strict=True):
            shares = np.arange(max(0, pods + 1 - len(before)), min(pods + 1, len(child.cost)))
            if share := int(shares[(child.cost[shares] + before[pods - shares]).argmin()]):
                leaves += child.leaves_for(share)
                pods -= share
        return leaves


@lru_cache(maxsize=64)
def _nodes_needed(roomiest_first: tuple[int, ...], pods: int) -> tuple[Ints, int]:
    """For each number of pods that these nodes hold, how many of them it takes; and all their room."""
    room = np.cumsum(roomiest_first)
    return np.searchsorted(room, np.arange(min(pods, room[-1]) + 1)) + 1, int(room[-1])


def _together(first: Floats, second: Floats) -> Floats:
    """The cost of each number of pods, divided in the best way between two places."""
    cost = np.full(len(first) + len(second) - 1, np.inf)
    # Of the numbers that cost the same only the largest is tried, and smaller totals inherit its cost.
    for number, (price, following) in enumerate(pairwise([*second.tolist(), np.inf])):
        if price != following:
            window = cost[number : number + len(first)]
            np.minimum(window, first + price, out=window)
    return np.minimum.accumulate(cost[::-1])[::-1]
