"""Where like pods go: the tightest domain that holds them, and inside it the fewest children."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from berth.engine.fit import card_slots
from berth.engine.gpu_choice import link_grade, weakest_link
from berth.engine.gpu_sets import Ints
from berth.engine.packing import Packer
from berth.engine.room import Cards
from berth.engine.view import Floats, View
from berth.model.gang import Shape
from berth.model.links import Link

Counts: TypeAlias = dict[int, int]
"""Pods by row."""


class Spreader:
    """Spreads pods of one shape. Every method takes `slots`: how many of them each row may take."""

    def __init__(self, view: View, packer: Packer, shape: Shape) -> None:
        self._view, self._tree, self._packer, self._shape = view, view.tree, packer, shape

    def spread(self, slots: Ints, pods: int, near: Sequence[int]) -> Counts:
        """The best place for the pods, which must fit, next to the rows in `near` if there are any."""
        counts = self._spread(slots, pods, near)
        ask = self._shape.gpus
        if len(counts) == 1 or ask.count < 2:
            return counts
        # Better links inside the nodes are taken wherever they cost nothing in the network.
        weakest = min(self._weakest(self._view.rooms[row].cards, number) for row, number in counts.items())
        offered = self._view.measure(("link", ask), lambda cards: self._weakest(cards, 1), np.flatnonzero(slots))
        for link in np.unique(offered[offered > weakest])[::-1]:
            stricter = replace(self._shape, gpus=ask._replace(link=int(link)))
            fewer = np.minimum(slots, card_slots(self._view, stricter.gpus))
            if fewer.sum() >= pods:
                better = Spreader(self._view, self._packer, stricter)._spread(fewer, pods, near)
                if self._tree.spread([*near, *better]) <= self._tree.spread([*near, *counts]):
                    return better
        return counts

    def ranked(self, tier: int, domains: Ints, slots: Ints, pods: int) -> Iterator[int]:
        """Domains that hold the pods, best first."""
        while len(domains):
            best = self._best(tier, domains, slots, pods)
            yield best
            domains = domains[domains != best]

    def _spread(self, slots: Ints, pods: int, near: Sequence[int]) -> Counts:
        tree = self._tree
        if near:
            for domains in tree.domain_of:
                beside = slots * np.isin(domains, domains[list(near)])
                if beside.sum() >= pods:
                    slots = beside
                    break
        top, domain = self._tightest(slots, pods)
        if top == 0:
            return {domain: pods}
        slots = slots * tree.rows(top, domain)
        for tier in reversed(range(top)):
            # The roomiest are filled until one more can hold the rest; that one should be a snug fit.
            room = tree.sums(tier, slots)
            roomiest = np.argsort(-room, kind="stable")
            filled = roomiest[: np.searchsorted(np.cumsum(room[roomiest]), pods)]
            rest = pods - int(room[filled].sum())
            chosen = np.zeros(len(room), bool)
            chosen[filled] = True
            inner, last = self._tightest(slots * ~chosen[tree.domain_of[tier]], rest)
            chosen[tree.domain_of[tier][tree.starts[inner][last]]] = True
            slots = slots * chosen[tree.domain_of[tier]]
        return {**dict(zip(filled.tolist(), slots[filled].tolist(), strict=True)), last: rest}

    def _tightest(self, slots: Ints, pods: int) -> tuple[int, int]:
        """The tier and number of the best domain that holds the pods."""
        for tier in range(self._tree.top + 1):
            if len(domains := np.flatnonzero(self._tree.holders(tier, slots, pods))):
                return tier, self._best(tier, domains, slots, pods)
        raise ValueError("the pods do not fit")

    def _best(self, tier: int, domains: Ints, slots: Ints, pods: int) -> int:
        view, tree, ask = self._view, self._tree, self._shape.gpus
        if tier == 0 and len(domains) > 1:
            if ask.count > 1 or (ask.count and pods > 1 and not ask.memory):
                grades = view.measure(("grade", ask, pods), lambda cards: self._grade(cards, pods), domains)
                domains = _least(domains, -grades)
            domains = _least(domains, self._packer.loss(view, self._shape, pods, domains).round(9))
        # Then the least room to spare; a tie goes to the fuller parent, so that empty domains stay empty.
        for above in range(tier, tree.top):
            if len(domains) > 1:
                ancestors = tree.domain_of[above][tree.starts[tier][domains]]
                domains = _least(domains, tree.sums(above, slots)[ancestors])
        return int(domains[0])

    def _grade(self, cards: Cards, pods: int) -> int:
        return link_grade(cards, self._packer.choose(cards, self._shape.gpus, pods))

    def _weakest(self, cards: Cards, pods: int) -> Link:
        return min(weakest_link(cards, gpus) for gpus in self._packer.choose(cards, self._shape.gpus, pods))


def _least(choices: Ints, costs: Ints | Floats) -> Ints:
    cheapest: Ints = choices[costs == costs.min()]
    return cheapest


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
