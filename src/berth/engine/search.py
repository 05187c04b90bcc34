"""Placing a whole gang in a view.

Like pods are placed directly, and exactly. Unlike roles compete for the same room, so they are placed
hardest first, and an earlier role is moved when a later one finds no place. That part has a budget.

Each step is a generator that yields once for every way to take it, with the view charged accordingly.
"""

from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple, TypeAlias

import numpy as np

from berth.engine import fit
from berth.engine.gpu_sets import Ints
from berth.engine.packing import Packer
from berth.engine.room import Gpus
from berth.engine.spread import Counts, Spreader, every_spread
from berth.engine.tree import Mask
from berth.engine.view import View
from berth.model.gang import GpuAsk, Group, Role, Shape

RETRIES = 400
"""Second thoughts allowed at each level of the tree."""


class Spot(NamedTuple):
    row: int
    gpus: Gpus


Placement: TypeAlias = dict[int, list[Spot]]
"""A spot for each pod, by the order of its role."""

_Ways: TypeAlias = Generator[bool, None, None]


class Search:
    """One attempt to place one group. The view is left as it was found."""

    def __init__(self, view: View, packer: Packer, group: Group) -> None:
        self._view, self._tree, self._packer, self._root = view, view.tree, packer, group
        self._roles = list(group.roles())
        self._spots: dict[int, list[Spot]] = {}
        self._retries = RETRIES
        self.gave_up = False
        """Whether a failure is down to the budget, so that a placement may exist."""

    def run(self, allowed: Mask | None = None) -> Placement | None:
        if not len(self._view):
            return None
        rows = np.ones(len(self._view), bool) if allowed is None else allowed
        with closing(self._group(self._root, rows)) as ways:
            return dict(self._spots) if next(ways, False) else None

    def _group(self, group: Group, rows: Mask) -> _Ways:
        parts = sorted(group.parts, key=_hardness, reverse=True)
        for attempt, domain in enumerate(self._domains(group, rows)):
            if attempt and group is not self._root and not self._may_retry():
                return
            yield from self._parts(parts, domain)

    def _parts(self, parts: list[Role | Group], rows: Mask) -> _Ways:
        # A stack rather than recursion: a gang of bare pods can have as many roles as pods.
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

    def _part(self, part: Role | Group, rows: Mask) -> _Ways:
        return self._role(part, rows) if isinstance(part, Role) else self._group(part, rows)

    def _role(self, role: Role, rows: Mask) -> _Ways:
        slots = fit.slots(self._view, role.shape) * rows
        if slots.sum() < role.pods:
            return
        near = [*self._peers(self._root), *{spot.row for spots in self._spots.values() for spot in spots}]
        best = Spreader(self._view, self._packer, role.shape).spread(slots, role.pods, near)
        yield from self._take(role, best)
        if not self._may_retry():
            return
        # A later role found no place. Try first the rows that are of least use to those still waiting.
        wanted = np.zeros(len(slots))
        for other in self._roles:
            if other is not role and other.order not in self._spots:
                room = fit.slots(self._view, other.shape) * rows
                wanted += room * other.pods / max(1, room.sum())
        candidates = np.flatnonzero(slots)
        for counts in every_spread(
            candidates[np.argsort(wanted[candidates], kind="stable")].tolist(), slots, role.pods
        ):
            if not self._may_retry():
                return
            if counts != best:
                yield from self._take(role, counts)

    def _take(self, role: Role, counts: Counts) -> _Ways:
        view = self._view
        chosen = {row: self._packer.choose(view.rooms[row].cards, role.shape.gpus, n) for row, n in counts.items()}
        self._spots[role.order] = [Spot(row, gpus) for row in sorted(chosen) for gpus in chosen[row]]
        with view.trial():
            if len(self._spots) < len(self._roles):
                for row, pods in chosen.items():
                    view.set(row, view.rooms[row].less(role.shape, pods))
            yield True
        del self._spots[role.order]

    def _domains(self, group: Group, rows: Mask) -> Iterator[Mask]:
        """The domains that could hold the group, best first: by level, then by its hardest role."""
        tree = self._tree
        widest = tree.tier(group.require) if group.require else tree.top
        if widest is None:
            return
        rows = rows & tree.labelled[widest]
        preferred = tree.tier(group.prefer) if group.prefer else None
        if preferred is not None and preferred < widest and not tree.labelled[preferred][rows].all():
            yield from self._domains_up_to(preferred, group, rows & tree.labelled[preferred])
        yield from self._domains_up_to(widest, group, rows)

    def _domains_up_to(self, widest: int, group: Group, rows: Mask) -> Iterator[Mask]:
        tree, peers = self._tree, self._peers(group)
        if widest == tree.top and len(self._roles) == 1 and not peers:
            yield rows  # Spreading a role finds its tightest domain anyway.
            return
        pods: Counter[Shape] = Counter()
        for role in sorted(group.roles(), key=_hardness, reverse=True):
            pods[role.shape] += role.pods
        needs = [(fit.slots(self._view, shape) * rows, number) for shape, number in pods.items()]
        if len(pods) > 1:
            needs += [(have * rows, needed) for have, needed in self._totals(pods)]
        lead = Spreader(self._view, self._packer, next(iter(pods)))
        for tier in range(widest + 1):
            if group is self._root:
                self._retries, self.gave_up = RETRIES, False
            holders = np.logical_and.reduce([tree.holders(tier, *need) for need in needs])
            for domain in set(tree.domain_of[tier][peers].tolist()):
                holders &= np.arange(len(holders)) == domain
            for domain in lead.ranked(tier, np.flatnonzero(holders), *needs[0]):
                yield rows & tree.rows(tier, domain)

    def _totals(self, pods: Counter[Shape]) -> Iterator[tuple[Ints, int]]:
        """What unlike roles need between them. It rules out hopeless domains before any search."""
        whole = sum(shape.gpus.count * number for shape, number in pods.items() if not shape.gpus.memory)
        yield fit.card_slots(self._view, GpuAsk(1)), whole
        for resource in ("cpu", "memory", "pods"):
            needed = sum(shape.amount(resource) * number for shape, number in pods.items())
            if needed * len(self._view) < 2**63:
                yield np.minimum(self._view.free(resource), needed), needed

    def _peers(self, group: Group) -> list[int]:
        return [row for host in group.peers for row in self._view.rows_of.get(host, ())]

    def _may_retry(self) -> bool:
        self._retries -= 1
        self.gave_up |= self._retries < 0
        return self._retries >= 0


def _hardness(part: Role | Group) -> tuple[int, ...]:
    if isinstance(part, Group):
        return (1 + bool(part.require), *max(map(_hardness, part.parts))[1:])
    ask, shape = part.shape.gpus, part.shape
    return (
        0,
        ask.count,
        not ask.memory,
        ask.memory,
        ask.link,
        part.pods * ask.count,
        shape.amount("cpu"),
        shape.amount("memory"),
    )
