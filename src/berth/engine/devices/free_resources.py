"""What is free in one place."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from berth.model.gang import DeviceRequest, PodRequirements
from berth.model.node_info import NodeDevices
from berth.model.node_rules import Port

Gpus: TypeAlias = tuple[int, ...]
"""Device indices."""


class FreeDevices(NamedTuple):
    """The state of a board. Places whose cards are equal are measured once."""

    board: NodeDevices
    free: tuple[int, ...]
    """Bytes on each card."""
    blind: bool = False
    """The number of idle cards is known, but not which they are."""

    @staticmethod
    @lru_cache(maxsize=1024)
    def unused(board: NodeDevices) -> "FreeDevices":
        free = tuple(size if gpu.healthy else 0 for gpu, size in zip(board.gpus, board.sizes, strict=True))
        return FreeDevices(board, free, not board.exact)

    def idle(self) -> Gpus:
        return tuple(gpu for gpu, size in enumerate(self.board.sizes) if self.free[gpu] == size)

    def holds(self, ask: DeviceRequest, gpus: Gpus) -> bool:
        return all(gpu < len(self.free) and self.free[gpu] >= ask.bytes_on(self.board.sizes[gpu]) for gpu in gpus)

    def within(self, limit: "FreeDevices") -> "FreeDevices":
        return self._replace(free=tuple(map(min, self.free, limit.free)))

    def less(self, ask: DeviceRequest, gpus: Iterable[int]) -> "FreeDevices":
        free, shares = list(self.free), ask.shares
        for gpu in gpus:
            free[gpu] = max(0, free[gpu] - ask.bytes_on(self.board.sizes[gpu])) if shares else 0
        return FreeDevices(self.board, tuple(free), self.blind)


class FreeResources(NamedTuple):
    free: Mapping[str, int]
    """Negative where others have overbooked the node."""
    cards: FreeDevices
    ports: frozenset[Port] = frozenset()
    """Those in use."""

    def less(self, shape: PodRequirements, pods: Sequence[Gpus]) -> "FreeResources":
        """What is left once pods of this shape are here, one on each set of GPUs."""
        free = dict(self.free)
        for resource, amount in shape.requests:
            free[resource] = free.get(resource, 0) - amount * len(pods)
        cards = self.cards.less(shape.gpus, (gpu for gpus in pods for gpu in gpus))
        return FreeResources(free, cards, self.ports.union(shape.ports))
