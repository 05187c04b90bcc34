"""The peers' placement rules, written afresh. tests/test_benchmarks.py holds them to known answers."""

from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise

Key = tuple[str, str, str]
"""A node's block, sub-block and host."""

Gpus = tuple[int, ...]
Scores = Sequence[Sequence[int]]

_DISTANCES = (1_000_000, 10_000, 100)
_PCIE_SCORES = {"X": 0, "SYS": 10, "NODE": 20, "PHB": 30, "PXB": 40, "PIX": 50}
_NVLINK_SCORE = 100


def chain_cost(keys: Sequence[Key]) -> int:
    """The distances between neighbours, each set by the widest level at which the two differ."""
    return sum(
        next((distance for distance, mine, theirs in zip(_DISTANCES, a, b, strict=True) if mine != theirs), 0)
        for a, b in pairwise(keys)
    )


def sliding_window(free: Sequence[Key], pods: int) -> list[Key]:
    """GKE's topology scheduler: the cheapest run of consecutive nodes in sorted order, the earliest on a tie."""
    ordered = sorted(free)
    windows = (ordered[start : start + pods] for start in range(len(ordered) - pods + 1))
    return min(windows, key=chain_cost, default=[])


def pair_score(pcie: str, nvlinks: int) -> int:
    return _PCIE_SCORES[pcie] + _NVLINK_SCORE * nvlinks


def best_effort(scores: Scores, available: Sequence[int], size: int, required: Sequence[int] = ()) -> Gpus:
    """go-gpuallocator's best-effort policy: the best set in the best way to split all the GPUs into such sets."""
    if not 0 < size <= len(available) or len(required) > size:
        return ()
    if size == 1:
        return ((required or available)[0],)

    def score(gpus: Gpus) -> int:
        return sum(scores[a][b] for a, b in combinations(gpus, 2))

    def candidates(partition: list[Gpus]) -> list[Gpus]:
        # Upstream can answer with the short set, padded. Leaving that out is in the peer's favour.
        return [gpus for gpus in partition if len(gpus) == size and set(required) <= set(gpus)]

    partitions = filter(candidates, _partitions(tuple(available), size))
    best = max(partitions, key=lambda partition: sum(map(score, partition)), default=[])
    return tuple(sorted(max(candidates(best), key=score, default=())))


def _partitions(gpus: Gpus, size: int) -> Iterator[list[Gpus]]:
    """Every split into sets of `size` and at most one short set, in upstream's order, which settles ties."""
    if not gpus:
        yield []
        return
    blanks = -len(gpus) % size
    for others in dict.fromkeys(combinations([*gpus[1:], *[None] * blanks], size - 1)):
        if others.count(None) in (0, blanks):
            first = (gpus[0], *(gpu for gpu in others if gpu is not None))
            for rest in _partitions(tuple(gpu for gpu in gpus if gpu not in first), size):
                yield [first, *rest]
