"""Placing a whole gang in a view.

Like pods are placed directly, and exactly. Unlike pod sets compete for the same room, so they are placed
hardest first, and an earlier pod set is moved when a later one finds no place. That part has a budget.
Pod sets that ask for the same GPUs, such as a master and its workers, are first tried as one.
Where members have rules about one another, those that are followed go first, and each pod set is checked as it lands.

Each step is a generator that yields once for every way to take it, with the view charged accordingly.
"""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import reduce
from itertools import groupby, islice, product
from typing import NamedTuple, TypeAlias

import numpy as np

from berth.engine.arrays import Ints, Mask
from berth.engine.devices.claim_fit import first_choices
from berth.engine.devices.free_resources import Gpus
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter
from berth.engine.placement.affinity_search import AffinitySearch, leaders_first
from berth.engine.placement.backtracking import allotments, every_spread, thinner
from berth.engine.placement.domain_choice import Counts, DomainPacker
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.view import View
from berth.model.gang import DeviceRequest, Group, PodRequirements, PodSet
from berth.model.quantity import GIB
from berth.model.topology import NVLINK_DOMAIN

RETRIES = 400
"""Alternative placements that may be tried at each level of the tree."""

EVEN_SPREADS = 64
"""Even spreads allowed besides. They are counted apart, or a later pod set's retries would leave none for them."""

_USUAL_CARD = 80 * GIB
"""For telling whether a fraction or a number of bytes is the harder to place."""


class RowPlacement(NamedTuple):
    row: int
    gpus: Gpus


SearchResult: TypeAlias = dict[int, list[RowPlacement]]
"""A placement for each pod, by the order of its pod set."""

_SameDevices: TypeAlias = list[PodSet]
"""Pod sets of one group that ask for the same GPUs."""

_Part: TypeAlias = PodSet | Group | _SameDevices
_Attempts: TypeAlias = Generator[bool, None, None]


class Search:
    """One attempt to place one group. The view is left as it was found."""

    def __init__(
        self, view: View, scorer: NodeScorer, group: Group, affinity_filter: AffinityFilter | None = None
    ) -> None:
        self._view, self._tree, self._scorer, self._root = view, view.tree, scorer, group
        self._pod_sets = {pod_set.order: pod_set for pod_set in group.pod_sets()}
        self._placed: dict[int, list[RowPlacement]] = {}
        affinity = group.affinity()
        self._affinity = (
            AffinitySearch(view, affinity_filter or AffinityFilter(view.layout.affinity_index)) if affinity else None
        )
        self._has_own_rules = any(each.fields for each in affinity)
        self._retries, self._even_spreads = RETRIES, EVEN_SPREADS
        self.gave_up = False
        """Whether a failure is down to the budget, so that a placement may exist."""

    def run(self, allowed: Mask | None = None) -> SearchResult | None:
        if not len(self._view):
            return None
        rows = np.ones(len(self._view), bool) if allowed is None else allowed
        for choice in self._best_rows_first(rows):
            with closing(self._group(self._root, choice)) as attempts:
                if next(attempts, False):
                    return dict(self._placed)
        if self._affinity:
            self._view.layout.affinity_index.wake_on_pod_change(
                filter(self._affinity.affinity_filter.binds, self._root.affinity())
            )
        return None

    def _best_rows_first(self, rows: Mask) -> Iterator[Mask]:
        """Preferences that come before tightness. The last has all the rows."""
        view, pod_sets = self._view, self._pod_sets.values()
        with_claims = (each.requirements for each in pod_sets if each.requirements.claims)
        if firsts := [first for each in with_claims if (first := first_choices(each)) != each]:
            yield rows & np.logical_or.reduce([fit.slots(view, each) > 0 for each in firsts])
        if len(pod_sets) > 1 and not self._root.devices:
            # Tightness would otherwise put unlike pods on one large node with devices, and spoil it.
            yield rows & (fit.card_counts(view) == 0)
        elif np.count_nonzero(view.layout.in_nvlink_rack) and _takes_any_gpu(self._root):
            # Such racks are scarce, and some jobs can run nowhere else. Tightness would otherwise fill them first.
            yield rows & ~view.layout.in_nvlink_rack
        yield rows

    def _group(self, group: Group, rows: Mask) -> _Attempts:
        parts = _leaders_first(group) if self._has_own_rules else _in_order(group.parts)
        for attempt, domain in enumerate(self._domains(group, rows)):
            if attempt and group is not self._root and not self._may_retry():
                return
            yield from self._parts(parts, domain)

    def _parts(self, parts: Sequence[_Part], rows: Mask) -> _Attempts:
        # A stack rather than recursion: a gang of bare pods can have as many pod sets as pods.
        stack = [self._part(parts[0], rows)]
        try:
            while stack:
                if not next(stack[-1], False):
                    stack.pop()
                elif len(stack) < len(parts):
                    stack.append(self._part(parts[len(stack)], rows))
                else:
                    yield True
        finally:
            while stack:
                stack.pop().close()

    def _part(self, part: _Part, rows: Mask) -> _Attempts:
        if isinstance(part, PodSet):
            return self._pod_set_with_affinity(part, rows) if self._has_own_rules else self._pod_set(part, rows)
        return self._group(part, rows) if isinstance(part, Group) else self._same_devices(part, rows)

    def _same_devices(self, pod_sets: _SameDevices, rows: Mask) -> _Attempts:
        """Placed one by one, the first pod set would take a snug fit that leaves the others outside."""
        slots = {pod_set.order: self._slots(pod_set.requirements) * rows for pod_set in pod_sets}
        pods, largest = sum(pod_set.pods for pod_set in pod_sets), pod_sets[0]
        packer = DomainPacker(self._view, self._scorer, largest.requirements)
        for shared in (np.maximum.reduce(list(slots.values())), slots[largest.order]):
            if shared.sum() >= pods:
                placements = self._choose_gpus(largest, packer.spread(shared, pods, self._near()))
                if result := _distribute(self._view, pod_sets, slots, placements):
                    yield from self._take(result)
                    if not (self._may_spread_evenly() or self._may_retry()):
                        return
                    break
        yield from self._parts(pod_sets, rows)

    def _pod_set(self, pod_set: PodSet, rows: Mask) -> _Attempts:
        slots = self._slots(pod_set.requirements) * rows
        if slots.sum() < pod_set.pods:
            return
        best = DomainPacker(self._view, self._scorer, pod_set.requirements).spread(slots, pod_set.pods, self._near())
        yield from self._take({pod_set.order: self._choose_gpus(pod_set, best)})
        yield from self._alternatives(pod_set, rows, slots, best)

    def _pod_set_with_affinity(self, pod_set: PodSet, rows: Mask) -> _Attempts:
        assert self._affinity is not None
        slots = self._affinity.slots(pod_set.requirements) * rows
        if slots.sum() < pod_set.pods:
            return
        packer, near = DomainPacker(self._view, self._scorer, pod_set.requirements), self._near()

        def tightest(slots: Ints) -> Counts:
            return packer.spread(slots, pod_set.pods, near)

        best = None
        for counts in self._affinity.proposals(pod_set, slots, self._waiting(pod_set), tightest):
            if best and not self._may_retry():
                return
            best = best or counts
            yield from self._take({pod_set.order: self._choose_gpus(pod_set, counts)})
        if best:
            yield from self._alternatives(pod_set, rows, slots, best)

    def _alternatives(self, pod_set: PodSet, rows: Mask, slots: Ints, best: Counts) -> _Attempts:
        """Other placements of this pod set, for when a later one finds no place."""
        for placements in self._even_layouts(pod_set, slots, best):
            if not self._may_spread_evenly():
                break
            yield from self._take({pod_set.order: placements})
        if self._may_retry():
            for placements in self._other_layouts(pod_set, rows, slots, best):
                if not self._may_retry():
                    return
                yield from self._take({pod_set.order: placements})

    def _even_layouts(self, pod_set: PodSet, slots: Ints, best: Counts) -> Iterator[list[RowPlacement]]:
        """Pod sets that need different things often fit only side by side, on every node or on every card."""
        packer = DomainPacker(self._view, self._scorer, pod_set.requirements)
        yield from islice(self._on_other_cards(pod_set, best), 1)
        for fewer in thinner(slots, pod_set.pods, max(best.values())):
            counts = packer.spread(fewer, pod_set.pods, self._near())
            yield self._choose_gpus(pod_set, counts)
            yield from islice(self._on_other_cards(pod_set, counts), 1)

    def _other_layouts(self, pod_set: PodSet, rows: Mask, slots: Ints, best: Counts) -> Iterator[list[RowPlacement]]:
        """All the rest, starting on the rows that are of least use to the pod sets that still wait."""
        wanted = np.zeros(len(slots))
        for other in self._waiting(pod_set):
            room = self._slots(other.requirements) * rows
            wanted += room * other.pods / max(1, room.sum())
        candidates = np.flatnonzero(slots)
        order = candidates[np.argsort(wanted[candidates], kind="stable")].tolist()
        yield from (
            self._choose_gpus(pod_set, counts) for counts in every_spread(order, slots, pod_set.pods) if counts != best
        )
        for counts in every_spread(order, slots, pod_set.pods):
            yield from self._on_other_cards(pod_set, counts)

    def _on_other_cards(self, pod_set: PodSet, counts: Counts) -> Iterator[list[RowPlacement]]:
        request, later = (
            pod_set.requirements.gpus,
            [other.requirements.gpus for other in self._waiting(pod_set) if other.requirements.gpus.count],
        )
        if (
            not request.count
            or not later
            or pod_set.requirements.claims
            or not any(each.shares or each.types or each.link for each in (request, *later))
        ):
            return  # Any card is as good as another.
        rows, links_count = sorted(counts), any(each.link for each in (request, *later))
        options = [allotments(self._view.rooms[row].cards, request, counts[row], links_count) for row in rows]
        self.gave_up |= not all(option.complete for option in options)
        if all(len(option.each) == 1 and option.complete for option in options):
            return
        for choice in product(*(option.each for option in options)):
            yield [
                RowPlacement(row, gpus)
                for row, cards in zip(rows, choice, strict=True)
                for gpus in self._scorer.choose(cards, request, counts[row])
            ]

    def _choose_gpus(self, pod_set: PodSet, counts: Counts) -> list[RowPlacement]:
        """The best cards on each row, in tree order."""
        rooms = self._view.rooms
        return [
            RowPlacement(row, gpus)
            for row in sorted(counts)
            for gpus in self._scorer.choose_in(rooms[row], pod_set.requirements, counts[row])
        ]

    def _slots(self, requirements: PodRequirements) -> Ints:
        return self._affinity.most(requirements) if self._affinity else fit.slots(self._view, requirements)

    def _take(self, result: SearchResult) -> _Attempts:
        return self._take_if_allowed(result) if self._has_own_rules else self._charge(result)

    def _take_if_allowed(self, result: SearchResult) -> _Attempts:
        ((order, placements),) = result.items()
        affinity = self._pod_sets[order].requirements.affinity
        assert self._affinity is not None
        assert affinity is not None
        affinity_filter, nodes = (
            self._affinity.affinity_filter,
            self._affinity.nodes[[placement.row for placement in placements]],
        )
        if affinity_filter.admits(affinity, nodes):
            with affinity_filter.planning(affinity, nodes):
                if len(self._placed) + 1 < len(self._pod_sets) or affinity_filter.is_even():
                    yield from self._charge(result)

    def _charge(self, result: SearchResult) -> _Attempts:
        view = self._view
        self._placed.update(result)
        with view.scratch():
            if len(self._placed) < len(self._pod_sets):
                for order, placements in result.items():
                    for row, here in groupby(placements, key=lambda placement: placement.row):
                        view.set(
                            row,
                            view.rooms[row].less(
                                self._pod_sets[order].requirements, [placement.gpus for placement in here]
                            ),
                        )
            yield True
        for order in result:
            del self._placed[order]

    def _domains(self, group: Group, rows: Mask) -> Iterator[Mask]:
        """The domains that could hold the group, best first: by level, then by its hardest pod set."""
        tree = self._tree
        widest = tree.bound(group.require)
        if widest is None:
            return
        rows = rows & tree.labelled[widest]
        preferred = tree.tier(group.prefer) if group.prefer else None
        if preferred is not None and preferred < widest and not tree.labelled[preferred][rows].all():
            yield from self._domains_up_to(preferred, group, rows & tree.labelled[preferred])
        yield from self._domains_up_to(widest, group, rows)

    def _domains_up_to(self, widest: int, group: Group, rows: Mask) -> Iterator[Mask]:
        tree, peers = self._tree, self._peers(group)
        first, *others = self._pod_sets.values()
        on_one_node = first.pods == 1 and first.requirements.gpus.count and not self._affinity
        if (widest == tree.top or on_one_node) and not others and not peers:
            yield rows  # Spreading a pod set finds its tightest domain anyway.
            return
        pods: Counter[PodRequirements] = Counter()
        for pod_set in sorted(group.pod_sets(), key=_hardness, reverse=True):
            pods[pod_set.requirements] += pod_set.pods
        needs = [(self._slots(requirements) * rows, number) for requirements, number in pods.items()]
        if len(pods) > 1:
            needs += [(have * rows, needed) for _, have, needed in totals(self._view, pods)]
        lead = DomainPacker(self._view, self._scorer, next(iter(pods)))
        for tier in range(widest + 1):
            if group is self._root:
                self._retries, self._even_spreads, self.gave_up = RETRIES, EVEN_SPREADS, False
            holders = reduce(np.logical_and, [tree.holders(tier, *need) for need in needs])
            for domain in set(tree.domain_of[tier][peers].tolist()):
                holders[:domain] = holders[domain + 1 :] = False
            for domain in lead.ranked(tier, holders.nonzero()[0], *needs[0]):
                yield rows & tree.rows(tier, domain)

    def _waiting(self, besides: PodSet) -> list[PodSet]:
        return [
            pod_set for order, pod_set in self._pod_sets.items() if pod_set is not besides and order not in self._placed
        ]

    def _near(self) -> list[int]:
        return [
            *self._peers(self._root),
            *{placement.row for placements in self._placed.values() for placement in placements},
        ]

    def _peers(self, group: Group) -> list[int]:
        return [row for node in group.peers for row in self._view.rows_of.get(node, ())]

    def _may_retry(self) -> bool:
        self._retries -= 1
        self.gave_up |= self._retries < 0
        return self._retries >= 0

    def _may_spread_evenly(self) -> bool:
        self._even_spreads -= 1
        return self._even_spreads >= 0


def totals(view: View, pods: Counter[PodRequirements]) -> Iterator[tuple[str, Ints, int]]:
    """A resource, what each row has of it, and what these pods need between them. It rules out hopeless domains."""
    whole = sum(
        requirements.gpus.count * number for requirements, number in pods.items() if not requirements.gpus.shares
    )
    yield fit.GPUS, fit.card_slots(view, DeviceRequest(1)), whole
    for resource in ("cpu", "memory", "pods"):
        needed = sum(requirements.amount(resource) * number for requirements, number in pods.items())
        if needed * len(view) < 2**63:
            yield resource, np.minimum(view.free(resource), needed), needed


def _takes_any_gpu(root: Group) -> bool:
    """Whether it says nothing of the GPUs that it is to have, and does not follow members that run."""
    requirements = [pod_set.requirements for pod_set in root.pod_sets()]
    asks = any(each.gpus.types or any(not claim.resource for claim in each.claims) for each in requirements)
    prefers = any(NVLINK_DOMAIN in (group.require, group.prefer) for group in root.groups())
    return not (asks or prefers or root.peers)


def _distribute(
    view: View, pod_sets: _SameDevices, slots: dict[int, Ints], placements: list[RowPlacement]
) -> SearchResult | None:
    """Hand the placements out in rank order, but first to the pod sets that can use the fewest of them."""
    rows = [placement.row for placement in placements]
    rooms = {row: view.rooms[row] for row in rows}
    result: SearchResult = {}
    for pod_set in sorted(pod_sets, key=lambda pod_set: (np.count_nonzero(slots[pod_set.order][rows]), pod_set.order)):
        taken: list[RowPlacement] = []
        left = []
        for placement in placements:
            row, gpus = placement
            if (
                len(taken) < pod_set.pods
                and slots[pod_set.order][row]
                and fit.takes(rooms[row], pod_set.requirements, gpus)
            ):
                rooms[row] = rooms[row].less(pod_set.requirements, [gpus])
                taken.append(placement)
            else:
                left.append(placement)
        if len(taken) < pod_set.pods:
            return None
        result[pod_set.order], placements = taken, left
    return result


def _in_order(parts: Sequence[PodSet | Group]) -> Sequence[_Part]:
    """Hardest first, with pod sets that ask for the same GPUs together."""
    if len(parts) == 1:
        return parts
    ordered: list[_Part] = []
    same_devices: dict[DeviceRequest, _SameDevices] = {}
    for part in sorted(parts, key=_hardness, reverse=True):
        if isinstance(part, Group) or not part.requirements.gpus.count:
            ordered.append(part)
        elif part.requirements.gpus in same_devices:
            same_devices[part.requirements.gpus].append(part)
        else:
            same_devices[part.requirements.gpus] = [part]
            ordered.append(same_devices[part.requirements.gpus])
    return [part[0] if isinstance(part, list) and len(part) == 1 else part for part in ordered]


def _leaders_first(group: Group) -> Sequence[_Part]:
    """Hardest first, but after those that they follow."""
    pod_sets = list(group.pod_sets())
    depths = {pod_set.order: depth for pod_set, depth in zip(pod_sets, leaders_first(pod_sets), strict=True)}

    def depth(part: PodSet | Group) -> int:
        return depths[part.order] if isinstance(part, PodSet) else max(map(depth, part.parts))

    return sorted(sorted(group.parts, key=_hardness, reverse=True), key=depth)


def _hardness(part: PodSet | Group) -> tuple[int, ...]:
    if isinstance(part, Group):
        return (1 + bool(part.require), *max(map(_hardness, part.parts))[1:])
    request, requirements = part.requirements.gpus, part.requirements
    return (
        0,
        request.count,
        not request.shares,
        request.bytes_on(_USUAL_CARD),
        request.link,
        part.pods * request.count,
        requirements.amount("cpu"),
        requirements.amount("memory"),
    )
