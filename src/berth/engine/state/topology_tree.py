"""The network topology above the rows of a view, as arrays."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from berth.engine.arrays import Ints, Mask
from berth.model.topology import NODE, Level, Path


class Tree:
    """Domains as runs of rows. Tier 0 is the rows themselves, and the top tier is one domain of them all.

    Rows that lack a level's label get a placeholder domain there, as large as their domain one tier down.
    It keeps the tiers nested and claims no closeness that the labels do not show.
    """

    def __init__(self, levels: tuple[Level, ...], paths: Sequence[Path]) -> None:
        """`paths` must be sorted, so that the rows of each domain are adjacent."""
        self._paths = paths
        self._depths = [depth for depth in reversed(range(len(levels))) if any(path[depth] for path in paths)]
        self.levels = (NODE, *(levels[depth] for depth in self._depths))
        """The level of each tier but the top."""
        self.top = len(self.levels)
        lowest_last = reversed(list(enumerate(self.levels)))
        self._tiers = {word: tier for tier, level in lowest_last for word in (level.name, *level.keys)}
        self.domain_of: list[Ints] = [np.arange(len(paths))]
        self.labelled: list[Mask] = [np.ones(len(paths), bool)]
        keys: list[object] = list(range(len(paths)))
        for depth in self._depths:
            keys = [path[: depth + 1] if path[depth] else key for path, key in zip(paths, keys, strict=True)]
            self.domain_of.append(np.cumsum([0, *(a != b for a, b in pairwise(keys))]))
            self.labelled.append(np.array([bool(path[depth]) for path in paths]))
        self.domain_of.append(np.zeros(len(paths), np.int64))
        self.labelled.append(self.labelled[0])
        self.starts = [np.flatnonzero(np.diff(domains, prepend=-1)) for domains in self.domain_of]
        self._real = [labelled[starts] for labelled, starts in zip(self.labelled, self.starts, strict=True)]

    def bound(self, level: str | None) -> int | None:
        """The tier to which a rule confines: the top if it names no level."""
        return self.tier(level) if level else self.top

    def tier(self, word: str) -> int | None:
        return self._tiers.get(word)

    def sums(self, tier: int, per_row: Ints) -> Ints:
        return np.add.reduceat(per_row, self.starts[tier]) if tier else per_row

    def holders(self, tier: int, per_row: Ints, needed: int) -> Mask:
        """The domains, placeholders aside, that have this much."""
        return (self.sums(tier, per_row) >= needed) & self._real[tier]

    def fewest(self, tier: int, below: int, per_row: Ints, needed: int) -> Ints:
        """For each domain that has this much, the fewest of its parts at the tier `below` that do."""
        room = self.sums(below, per_row)
        parts = np.flatnonzero(room)
        parents = self.domain_of[tier][self.starts[below][parts]]
        roomiest_first = room[parts][np.lexsort((-room[parts], parents))]
        before = np.cumsum(roomiest_first) - roomiest_first
        before -= before[np.searchsorted(parents, parents)]
        return np.bincount(parents[before < needed], minlength=len(self.starts[tier]))

    def rows(self, tier: int, domain: int) -> Mask:
        return np.equal(self.domain_of[tier], domain)

    def beside(self, tier: int, rows: Sequence[int]) -> Mask:
        """The rows that share a domain with one of these."""
        has_one = np.zeros(len(self.starts[tier]), bool)
        has_one[self.domain_of[tier][list(rows)]] = True
        return has_one.take(self.domain_of[tier]) if tier else has_one

    def span(self, rows: Sequence[int]) -> tuple[int, ...]:
        """How many domains these rows span at each tier, widest first."""
        at = np.array(rows, np.int64)
        return tuple(len(set(domains[at].tolist())) for domains in reversed(self.domain_of))

    def name(self, tier: int, row: int) -> str:
        """The whole path of a row's domain, above the node and below the top."""
        return "/".join(filter(None, self._paths[row][: self._depths[tier - 1] + 1]))
