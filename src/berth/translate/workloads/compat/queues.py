"""Which virtual cluster another scheduler's queue stands for."""

from collections.abc import Collection, Container, Mapping
from difflib import SequenceMatcher
from functools import lru_cache, partial
from typing import NamedTuple

from berth.model.errors import BadInput, quoted, suggestion

IMPLIED = ("default", "default-queue")
"""Kueue, Volcano and KAI write these where the author named none."""

_LIKE_A_TYPO = 0.8


class Queues(NamedTuple):
    namespaces: Mapping[str, Container[str]]
    """Each virtual cluster's namespaces."""
    listed: Mapping[str, Collection[str]]
    """Each one's `spec.queues`: NAME, or NAMESPACE/NAME."""

    def find(self, namespace: str, queue: str) -> str | None:
        """Among the namespace's own virtual clusters."""
        return self.listing(namespace, queue) or (queue if namespace in self.namespaces.get(queue, ()) else None)

    def listing(self, namespace: str, queue: str) -> str | None:
        """The one that has it in `spec.queues`."""
        own = self._own(namespace)
        for entry in (f"{namespace}/{queue}", queue):
            match [name for name in own if entry in self.listed.get(name, ())]:
                case [name]:
                    return name
                case [first, second, *_]:
                    raise BadInput(f"{first} and {second} both have {quoted(entry)} in spec.queues; remove one")
        return None

    def mistake(self, namespace: str, queue: str) -> str | None:
        """For a queue that was not found: why the namespace cannot be left to decide, if it cannot."""
        own = self._own(namespace)
        if queue in IMPLIED:
            return None
        if queue in self.namespaces:
            return f"does not list namespace {namespace}; name another, or have the namespace added to it"
        entries = [entry.removeprefix(f"{namespace}/") for name in own for entry in self.listed.get(name, ())]
        if queues := [each for each in entries if "/" not in each]:
            return f"is not a queue of namespace {namespace}; {suggestion(queue, queues)}"
        meant = _nearest(queue, tuple(name for name in self.namespaces if [name] != own))
        if meant and (len(own) != 1 or _likeness(queue, meant) >= _likeness(queue, own[0])):
            return f"names no virtual cluster; did you mean {meant!r}? If not, have it added to your team's spec.queues"
        return None

    def _own(self, namespace: str) -> list[str]:
        return sorted(name for name, listed in self.namespaces.items() if namespace in listed)


@lru_cache(maxsize=256)
def _nearest(queue: str, names: tuple[str, ...]) -> str | None:
    nearest = max(names, key=partial(_likeness, queue), default=None)
    return nearest if nearest and _likeness(queue, nearest) >= _LIKE_A_TYPO else None


def _likeness(queue: str, name: str) -> float:
    return SequenceMatcher(None, queue[:320].lower(), name).ratio()
