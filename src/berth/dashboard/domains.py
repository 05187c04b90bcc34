"""Nodes, grouped by the network's domains."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

from berth.translate.status.cluster_detail import NodeState


@dataclass
class Domain:
    path: tuple[str, ...]
    nodes: Sequence[NodeState]
    names: list[tuple[str, str]] = field(default_factory=list)
    """Levels and names, widest first. It has several where they hold the same nodes, and none where it is only the
    nodes that are in none of their neighbours' domains."""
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
    if len(parts) == 1:
        return Domain(path, nodes, parts[0].names, parts[0].parts)
    return Domain(path, nodes, parts=parts)


def _parts(levels: Sequence[str], nodes: Sequence[NodeState], path: tuple[str, ...]) -> Iterator[Domain]:
    """Nodes that lack one level's label are grouped by the next."""
    if len(path) == len(levels):
        yield Domain(path, nodes)
        return
    groups: dict[str, list[NodeState]] = {}
    for node in nodes:
        groups.setdefault(node.domains[len(path)], []).append(node)
    unlabelled = groups.pop("", None)
    for name, members in groups.items():
        part = domain_of(levels, members, (*path, name))
        part.names.insert(0, (levels[len(path)], name))
        yield part
    if unlabelled:
        yield from _parts(levels, unlabelled, (*path, ""))
