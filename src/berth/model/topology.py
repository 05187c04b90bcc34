"""The levels of a network."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias


class Level(NamedTuple):
    name: str
    keys: tuple[str, ...] = ()
    """Node labels that name a domain at this level. The first that a node has counts."""

    def answers_to(self, word: str) -> bool:
        return word == self.name or word in self.keys

    def domain(self, labels: Mapping[str, str]) -> str:
        """The name of the node's domain, or nothing."""
        return next((labels[key] for key in self.keys if labels.get(key)), "")


NODE = Level("node", ("kubernetes.io/hostname",))
NVLINK_DOMAIN = "nvlink-domain"

Path: TypeAlias = tuple[str, ...]
"""A place's domain at each level above the node, widest first; empty where it is not known."""


def path_of(levels: tuple[Level, ...], labels: Mapping[str, str]) -> Path:
    return tuple(level.domain(labels) for level in levels)
