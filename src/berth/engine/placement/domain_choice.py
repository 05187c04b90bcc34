"""Where like pods go: the tightest domain that holds them, and inside it the fewest children."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from berth.engine.arrays import Floats, Ints
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.devices.selection import link_grade, weakest_link
from berth.engine.placement.fewest_domains import fewest_rows
from berth.engine.placement.fit import card_slots
from berth.engine.scoring.cpu_pods import harmless_rows
from berth.engine.scoring.node_scorer import SCORED_RESOURCES, NodeScorer
from berth.engine.state.view import View
from berth.model.gang import PodRequirements
from berth.model.links import Link

Counts: TypeAlias = dict[int, int]
"""Pods by row."""

_MANY_ROWS = 64
"""From this many, it pays to look for runs of like rows."""


class DomainPacker:
    """Spreads pods of one shape. Every method takes `slots`: how many of them each row may take."""

    def __init__(self, view: View, scorer: NodeScorer, requirements: PodRequirements) -> None:
        self._view, self._tree, self._scorer, self._requirements = view, view.tree, scorer, requirements

    def spread(self, slots: Ints, pods: int, near: Sequence[int]) -> Counts:
        """The best place for the pods, which must fit, next to the rows in `near` if there are any."""
        request = self._requirements.gpus
        if not request.count:
            return self._spread_off_accelerators(slots, pods, near)
        counts = self._spread(slots, pods, near)
        if len(counts) == 1 or request.count < 2:
            return counts
        # Better links inside the nodes are taken wherever they cost nothing in the network.
        weakest = min(self._weakest(self._view.rooms[row].cards, number) for row, number in counts.items())
        offered = self._view.measure(("link", request), lambda cards: self._weakest(cards, 1), slots.nonzero()[0])
        for link in sorted(set(offered[offered > weakest].tolist()), reverse=True):
            stricter = replace(self._requirements, gpus=request._replace(link=int(link)))
            fewer = np.minimum(slots, card_slots(self._view, stricter.gpus))
            if fewer.sum() >= pods:
                better = DomainPacker(self._view, self._scorer, stricter)._spread(fewer, pods, near)
                if self._tree.span([*near, *better]) <= self._tree.span([*near, *counts]):
                    return better
        return counts

    def ranked(self, tier: int, domains: Ints, slots: Ints, pods: int) -> Iterator[int]:
        """Domains that hold the pods, best first."""
        while len(domains):
            best = self._best(tier, domains, slots, pods)
            yield best
            domains = domains[domains != best]

    def _spread_off_accelerators(self, slots: Ints, pods: int, near: Sequence[int]) -> Counts:
        """To leave accelerators usable matters more than to keep these pods close together."""
        counts: Counts = {}
        for rows in harmless_rows(self._view):
            harmless = slots * rows
            if harmless.sum() >= pods:
                slots = harmless
                break
            counts |= {row: int(harmless[row]) for row in np.flatnonzero(harmless).tolist()}
            slots, pods = slots - harmless, pods - int(harmless.sum())
        return counts | self._spread(slots, pods, [*near, *counts])

    def _spread(self, slots: Ints, pods: int, near: Sequence[int]) -> Counts:
        tree = self._tree
        if near:
            for tier in range(tree.top + 1):
                beside = slots * tree.beside(tier, near)
                if beside.sum() >= pods:
                    slots = beside
                    break
        top, domain = self._tightest(slots, pods)
        if top == 0:
            return {domain: pods}
        slots = slots * tree.rows(top, domain)
        counts = self._fill(top, slots, pods)
        # The roomiest children are the fewest, but other children may hold the pods in fewer of their own.
        spans = tree.span(list(counts))[::-1]
        if any(spans[tier] > tree.fewest(top, tier, slots, pods)[domain] for tier in range(top - 1)):
            other = self._fill(top, slots * fewest_rows(tree, top, domain, slots, pods), pods)
            return min(counts, other, key=lambda each: tree.span(list(each)))
        return counts

    def _fill(self, top: int, slots: Ints, pods: int) -> Counts:
        """The fewest children of the one domain that has slots, then the fewest of theirs, and so on down."""
        tree = self._tree
        for tier in reversed(range(top)):
            # The roomiest are filled until one more can hold the rest; that one should be a snug fit.
            room = tree.sums(tier, slots)
            (children,) = room.nonzero()
            roomiest = children[(-room[children]).argsort(kind="stable")]
            filled = roomiest[: room[roomiest].cumsum().searchsorted(pods)]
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
            if len(domains := self._tree.holders(tier, slots, pods).nonzero()[0]):
                return tier, self._best(tier, domains, slots, pods)
        raise ValueError("the pods do not fit")

    def _best(self, tier: int, domains: Ints, slots: Ints, pods: int) -> int:
        view, tree, request = self._view, self._tree, self._requirements.gpus
        if not request.count:
            for rows in harmless_rows(view):
                domains = _least(domains, -np.minimum(tree.sums(tier, slots * rows), pods)[domains])
        if tier == 0 and len(domains) > 1:
            domains = self._best_of_runs(domains, pods) if request.count else self._best_rows(domains, pods)
        # Then the least room to spare, the fewest children, and the fuller parent, so that empty domains stay empty.
        for above in range(tier, tree.top):
            if len(domains) > 1:
                ancestors = tree.domain_of[above][tree.starts[tier][domains] if tier else domains]
                domains = _least(domains, tree.sums(above, slots)[ancestors])
            if tier and above == tier:
                domains = self._least_divided(tier, domains, slots, pods)
        return int(domains[0])

    def _best_of_runs(self, rows: Ints, pods: int) -> Ints:
        """As `_best_rows`, but each run of like rows is scored once. Idle nodes make long runs."""
        if len(rows) < _MANY_ROWS:
            return self._best_rows(rows, pods)
        edges = self._view.runs(rows, SCORED_RESOURCES)
        if len(edges) == 2:
            return rows
        firsts = rows[edges[:-1]]
        is_best = np.zeros(len(firsts), bool)
        is_best[firsts.searchsorted(self._best_rows(firsts, pods))] = True
        return rows[is_best.repeat(edges[1:] - edges[:-1])]

    def _best_rows(self, rows: Ints, pods: int) -> Ints:
        """Those with the best links, and then the least loss."""
        view, request = self._view, self._requirements.gpus
        if request.count > 1 or (request.count and pods > 1 and not request.shares):
            rows = _least(rows, -view.measure(("grade", request, pods), lambda cards: self._grade(cards, pods), rows))
        return _least(rows, self._scorer.loss(view, self._requirements, pods, rows).round(9))

    def _least_divided(self, tier: int, domains: Ints, slots: Ints, pods: int) -> Ints:
        for below in reversed(range(tier)):
            if len(domains) > 1 and (below or slots.max() > 1):
                domains = _least(domains, self._tree.fewest(tier, below, slots, pods)[domains])
        return domains

    def _grade(self, cards: FreeDevices, pods: int) -> int:
        return link_grade(cards, self._scorer.choose(cards, self._requirements.gpus, pods))

    def _weakest(self, cards: FreeDevices, pods: int) -> Link:
        return min(weakest_link(cards, gpus) for gpus in self._scorer.choose(cards, self._requirements.gpus, pods))


def _least(choices: Ints, costs: Ints | Floats) -> Ints:
    cheapest: Ints = choices[costs == costs[costs.argmin()]]
    return cheapest
