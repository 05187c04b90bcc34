"""Nodes, grouped by the network's domains."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from berth.translate.status.cluster_detail import NodeState


@dataclass
class Domain:
    level: str
    name: str
    """Both are empty for the nodes that are in none of their neighbours' domains."""
    path: tuple[str, ...]
    nodes: Sequence[NodeState]
    parts: list["Domain"] = field(default_factory=list)

    def states(self) -> Counter[int]:
        """How many devices are in each state."""
        return Counter(chain.from_iterable(node.devices for node in self.nodes))

    def count(self, depth: int) -> int:
        """How many domains there are, when it is divided this many times."""
        return sum(part.count(depth - 1) for part in self.parts) if depth and self.parts else 1


def domain_of(levels: Sequence[str], nodes: Sequence[NodeState], path: tuple[str, ...] = ()) -> Domain:
    """All of `nodes` must be under `path`."""
    parts = list(_parts(levels, nodes, path))
    name = path[-1] if path else ""
    return Domain(levels[len(path) - 1] if name else "", name, path, nodes, parts if any(p.name for p in parts) else [])


def _parts(levels: Sequence[str], nodes: Sequence[NodeState], path: tuple[str, ...]) -> Iterator[Domain]:
    """Nodes that lack one level's label are grouped by the next."""
    if len(path) == len(levels):
        yield Domain("", "", path, nodes)
        return
    groups: dict[str, list[NodeState]] = {}
    for node in nodes:
        groups.setdefault(node.domains[len(path)], []).append(node)
    unlabelled = groups.pop("", None)
    yield from (domain_of(levels, members, (*path, name)) for name, members in groups.items())
    if unlabelled:
        yield from _parts(levels, unlabelled, (*path, ""))
