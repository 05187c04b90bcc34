"""Where to try the pods of a role whose gang has rules about its own members. `AffinityFilter` has the last word."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from berth.engine.devices.link_sets import Ints
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter, follows
from berth.engine.placement.domain_choice import Counts
from berth.engine.state.view import View
from berth.model.affinity import HOSTNAME, PodAffinityRules
from berth.model.gang import DeviceRequest, PodRequirements, PodSet

Tightest: TypeAlias = Callable[[Ints], Counts]
"""The best place for a role's pods, given slots that hold them."""


class AffinitySearch:
    """A company, as one view's rows see it."""

    def __init__(self, view: View, company: AffinityFilter) -> None:
        self._view, self.company = view, company
        self.nodes = company.numbers(view.hosts)
        """Each row's."""

    def most(self, shape: PodRequirements) -> Ints:
        """No row can take more such pods, wherever the rest of the gang goes."""
        slots, ties = fit.slots(self._view, shape), shape.ties
        if ties is None:
            return slots
        for key in ties.shuns(ties):
            slots[(self._domains(key) >= 0) & (slots > 1)] = 1
        return slots * self.company.unrepelled(ties)[self.nodes]

    def slots(self, shape: PodRequirements) -> Ints:
        """The same, if they come next."""
        return self.most(shape) * (self.company.allowed(shape.ties)[self.nodes] if shape.ties else True)

    def proposals(self, role: PodSet, slots: Ints, later: Sequence[PodSet], tightest: Tightest) -> Iterator[Counts]:
        """Best first. A role that others will follow is tried in each domain that has room for them too."""
        ties = role.shape.ties
        assert ties is not None
        followers = [other for other in later if self._depends_on(other, ties)]
        first = self.company.goes_first(ties)
        if first or followers:
            for inside in self._homes(role, slots, followers, tightest):
                yield from self._within(role, ties, inside, tightest)
        if not first:
            yield from self._within(role, ties, slots, tightest)
        elif any(other.shape.ties and other.shape.ties.near != ties.near for other in followers):
            # They follow on other keys, and need not all share the narrowest domain.
            for inside in self._homes(role, slots, [], tightest):
                yield from self._within(role, ties, inside, tightest)

    def _depends_on(self, role: PodSet, leader: PodAffinityRules) -> bool:
        ties = role.shape.ties
        return ties is not None and follows(ties, leader) and not self.company.has_leader(ties)

    def _homes(self, role: PodSet, slots: Ints, followers: list[PodSet], tightest: Tightest) -> Iterator[Ints]:
        party = [role, *followers]
        rules = [each.shape.ties for each in party if each.shape.ties]
        keys = {term.key for ties in rules if follows(ties, rules[0]) for term in ties.near}
        home_of = self._common_domains(sorted(keys))
        housed = home_of >= 0

        def total(per_row: Ints) -> Ints:
            return np.bincount(home_of[housed], per_row[housed], len(home_of)).astype(np.int64)

        rooms = [total(slots), *(total(self.most(each.shape)) for each in followers)]
        holds = np.logical_and.reduce([room >= each.pods for room, each in zip(rooms, party, strict=True)])
        gpus = sum(each.pods * each.shape.gpus.count for each in party if not each.shape.gpus.shares)
        roomy = total(fit.card_slots(self._view, DeviceRequest(1))) >= gpus
        homes = np.flatnonzero(holds & roomy)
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

    def _within(self, role: PodSet, ties: PodAffinityRules, slots: Ints, tightest: Tightest) -> Iterator[Counts]:
        if role.pods == 1:
            for _, passing in self.company.checks(ties) if ties.even else ():
                slots = slots * passing[self.nodes]
        elif any(rule.pods.has(ties.badge) for rule in ties.even):
            yield from filter(None, [self._level(ties, slots, role.pods)])
            return
        else:
            for tally in self.company.tallies(ties):
                slots = slots * (tally.excess(self.nodes) <= tally.rule.skew)
            for key in sorted(ties.shuns(ties), key=lambda key: key != HOSTNAME):
                slots = self._one_row_each(key, slots)
        if slots.sum() >= role.pods:
            yield tightest(slots)

    def _one_row_each(self, key: str, slots: Ints) -> Ints:
        domains, rows = self._domains(key), np.flatnonzero(slots)
        kept = domains < 0
        kept[rows[np.unique(domains[rows], return_index=True)[1]]] = True
        return slots * kept

    def _level(self, ties: PodAffinityRules, slots: Ints, pods: int) -> Counts | None:
        """Pod by pod, each where its domains are emptiest, and there on the row with the least room."""
        tallies, slots = self.company.tallies(ties), slots.copy()
        joins = [tally.rule.pods.has(ties.badge) for tally in tallies]
        shunned = [self._domains(key) for key in ties.shuns(ties)]
        counts: Counter[int] = Counter()
        for _ in range(pods):
            excess = np.array([tally.excess(self.nodes) for tally in tallies])
            limits = np.array([[tally.rule.skew - join] for tally, join in zip(tallies, joins, strict=True)])
            rows = np.flatnonzero((slots > 0) & (excess <= limits).all(axis=0))
            if not len(rows):
                return None
            row = int(rows[np.argmin(excess.sum(axis=0)[rows] * (fit.PLENTY + 1) + slots[rows])])
            counts[row] += 1
            slots[row] -= 1
            for tally, join in zip(tallies, joins, strict=True):
                tally.pods[tally.domain_of[self.nodes[row]]] += join
            for domains in shunned:
                slots[(domains == domains[row]) & (domains >= 0)] = 0
        return dict(counts)

    def _domains(self, key: str) -> Ints:
        return self.company.domains(key)[self.nodes]


def leaders_first(roles: Sequence[PodSet]) -> list[int]:
    """For each role, the length of the chain of affinity that it waits at the end of."""
    rules = [role.shape.ties for role in roles]
    depths = {ties: 0 for ties in rules if ties and not ties.near}
    waiting = list(dict.fromkeys(ties for ties in rules if ties and ties.near))
    while waiting:
        depth = 1 + max(depths.values(), default=0)
        ready = [ties for ties in waiting if any(follows(ties, other) for other in depths)]
        ready = ready or [t for t in waiting if follows(t, t) or not any(follows(t, other) for other in waiting)]
        depths |= dict.fromkeys(ready or waiting, depth)
        waiting = [ties for ties in waiting if ties not in depths]
    return [depths[ties] if ties else 0 for ties in rules]
