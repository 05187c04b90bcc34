"""Where to try the pods of a pod set whose gang has rules about its own members. `AffinityFilter` has the last word."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from berth.engine.arrays import Ints
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter, follows
from berth.engine.placement.domain_choice import Counts
from berth.engine.state.view import View
from berth.model.affinity import HOSTNAME, PodAffinityRules
from berth.model.gang import DeviceRequest, PodRequirements, PodSet

Tightest: TypeAlias = Callable[[Ints], Counts]
"""The best place for a pod set's pods, given slots that hold them."""


class AffinitySearch:
    """Applies an `AffinityFilter`, which numbers nodes, to the rows of one view."""

    def __init__(self, view: View, affinity_filter: AffinityFilter) -> None:
        self._view, self.affinity_filter = view, affinity_filter
        self.nodes = affinity_filter.numbers(view.nodes)
        """The node number of each row."""

    def most(self, requirements: PodRequirements) -> Ints:
        """No row can take more such pods, wherever the rest of the gang goes."""
        slots, affinity = fit.slots(self._view, requirements), requirements.affinity
        if affinity is None:
            return slots
        for key in affinity.shuns(affinity):
            slots = np.where(self._domains(key) >= 0, np.minimum(slots, 1), slots)
        return slots * self.affinity_filter.unrepelled(affinity)[self.nodes]

    def slots(self, requirements: PodRequirements) -> Ints:
        """How many such pods each row can take, if they are placed next."""
        return self.most(requirements) * (
            self.affinity_filter.allowed(requirements.affinity)[self.nodes] if requirements.affinity else True
        )

    def proposals(self, pod_set: PodSet, slots: Ints, later: Sequence[PodSet], tightest: Tightest) -> Iterator[Counts]:
        """Best first. A pod set that others will follow is tried in each domain that has room for them too."""
        affinity = pod_set.requirements.affinity
        assert affinity is not None
        followers = [other for other in later if self._depends_on(other, affinity)]
        first = self.affinity_filter.goes_first(affinity)
        if first or followers:
            for inside in self._shared_domains(pod_set, slots, followers, tightest):
                yield from self._within(pod_set, affinity, inside, tightest)
        if not first:
            yield from self._within(pod_set, affinity, slots, tightest)
        elif any(
            other.requirements.affinity and other.requirements.affinity.near != affinity.near for other in followers
        ):
            # They follow on other keys, and need not all share the narrowest domain.
            for inside in self._shared_domains(pod_set, slots, [], tightest):
                yield from self._within(pod_set, affinity, inside, tightest)

    def _depends_on(self, pod_set: PodSet, leader: PodAffinityRules) -> bool:
        affinity = pod_set.requirements.affinity
        return affinity is not None and follows(affinity, leader) and not self.affinity_filter.has_leader(affinity)

    def _shared_domains(
        self, pod_set: PodSet, slots: Ints, followers: list[PodSet], tightest: Tightest
    ) -> Iterator[Ints]:
        together = [pod_set, *followers]
        rules = [each.requirements.affinity for each in together if each.requirements.affinity]
        keys = {term.key for affinity in rules if follows(affinity, rules[0]) for term in affinity.near}
        home_of = self._common_domains(sorted(keys))
        housed = home_of >= 0

        def total(per_row: Ints) -> Ints:
            return np.bincount(home_of[housed], per_row[housed], len(home_of)).astype(np.int64)

        rooms = [total(slots), *(total(self.most(each.requirements)) for each in followers)]
        holds = np.logical_and.reduce([room >= each.pods for room, each in zip(rooms, together, strict=True)])
        gpus = sum(each.pods * each.requirements.gpus.count for each in together if not each.requirements.gpus.shares)
        uncontended = total(fit.card_slots(self._view, DeviceRequest(1))) >= gpus
        homes = np.flatnonzero(holds & uncontended)
        homes = homes[np.argsort(sum(rooms[1:], rooms[0])[homes], kind="stable")]
        # A domain that will be closed to others should be the smallest that does. Otherwise tightness decides.
        if len(homes) > 1 and keys.isdisjoint(term.key for term in rules[0].apart):
            best = home_of[min(tightest(slots * np.isin(home_of, homes)))]
            homes = homes[np.argsort(homes != best, kind="stable")]
        return (slots * (home_of == home) for home in homes)

    def _common_domains(self, keys: Sequence[str]) -> Ints:
        """Rows have the same number if they agree on every key, and -1 if they lack one."""
        common, lacking = np.zeros(len(self.nodes), np.int64), np.zeros(len(self.nodes), bool)
        for domains in map(self._domains, keys):
            common = np.unique(common * (domains.max() + 2) + domains, return_inverse=True)[1]
            lacking |= domains < 0
        return np.where(lacking, -1, common)

    def _within(self, pod_set: PodSet, affinity: PodAffinityRules, slots: Ints, tightest: Tightest) -> Iterator[Counts]:
        if pod_set.pods == 1:
            for _, passing in self.affinity_filter.checks(affinity) if affinity.even else ():
                slots = slots * passing[self.nodes]
        elif any(rule.pods.has(affinity.pod_labels) for rule in affinity.even):
            yield from filter(None, [self._level(affinity, slots, pod_set.pods)])
            return
        else:
            for counted in self.affinity_filter.spread_counts(affinity):
                slots = slots * (counted.excess(self.nodes) <= counted.rule.skew)
            for key in sorted(affinity.shuns(affinity), key=lambda key: key != HOSTNAME):
                slots = self._one_row_each(key, slots)
        if slots.sum() >= pod_set.pods:
            yield tightest(slots)

    def _one_row_each(self, key: str, slots: Ints) -> Ints:
        domains, rows = self._domains(key), np.flatnonzero(slots)
        kept = domains < 0
        kept[rows[np.unique(domains[rows], return_index=True)[1]]] = True
        return slots * kept

    def _level(self, affinity: PodAffinityRules, slots: Ints, pods: int) -> Counts | None:
        """Pod by pod, each where its domains are emptiest, and there on the row with the least room."""
        spread_counts, slots = self.affinity_filter.spread_counts(affinity), slots.copy()
        joins = [counted.rule.pods.has(affinity.pod_labels) for counted in spread_counts]
        shunned = [self._domains(key) for key in affinity.shuns(affinity)]
        counts: Counter[int] = Counter()
        for _ in range(pods):
            excess = np.array([counted.excess(self.nodes) for counted in spread_counts])
            limits = np.array([[counted.rule.skew - join] for counted, join in zip(spread_counts, joins, strict=True)])
            rows = np.flatnonzero((slots > 0) & (excess <= limits).all(axis=0))
            if not len(rows):
                return None
            row = int(rows[np.argmin(excess.sum(axis=0)[rows] * (fit.PLENTY + 1) + slots[rows])])
            counts[row] += 1
            slots[row] -= 1
            for counted, join in zip(spread_counts, joins, strict=True):
                counted.pods[counted.domain_of[self.nodes[row]]] += join
            for domains in shunned:
                slots[(domains == domains[row]) & (domains >= 0)] = 0
        return dict(counts)

    def _domains(self, key: str) -> Ints:
        return self.affinity_filter.domains(key)[self.nodes]


def leaders_first(pod_sets: Sequence[PodSet]) -> list[int]:
    """For each pod set, the length of the chain of affinity that it waits at the end of."""
    rules = [pod_set.requirements.affinity for pod_set in pod_sets]
    depths = {affinity: 0 for affinity in rules if affinity and not affinity.near}
    waiting = list(dict.fromkeys(affinity for affinity in rules if affinity and affinity.near))
    while waiting:
        depth = 1 + max(depths.values(), default=0)
        ready = [affinity for affinity in waiting if any(follows(affinity, other) for other in depths)]
        ready = ready or [t for t in waiting if follows(t, t) or not any(follows(t, other) for other in waiting)]
        depths |= dict.fromkeys(ready or waiting, depth)
        waiting = [affinity for affinity in waiting if affinity not in depths]
    return [depths[affinity] if affinity else 0 for affinity in rules]
