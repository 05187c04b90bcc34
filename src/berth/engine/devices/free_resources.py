"""What is free in one place."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from berth.model.gang import GpuAsk, Shape
from berth.model.node_info import Board
from berth.model.node_rules import Port

Gpus: TypeAlias = tuple[int, ...]
"""Device indices."""


class Cards(NamedTuple):
    """The state of a board. Places whose cards are equal are measured once."""

    board: Board
    free: tuple[int, ...]
    """Bytes on each card."""
    blind: bool = False
    """The number of idle cards is known, but not which they are."""

    @staticmethod
    @lru_cache(maxsize=1024)
    def unused(board: Board) -> "Cards":
        free = tuple(size if gpu.healthy else 0 for gpu, size in zip(board.gpus, board.sizes, strict=True))
        return Cards(board, free, not board.exact)

    def idle(self) -> Gpus:
        return tuple(gpu for gpu, size in enumerate(self.board.sizes) if self.free[gpu] == size)

    def holds(self, ask: GpuAsk, gpus: Gpus) -> bool:
        return all(gpu < len(self.free) and self.free[gpu] >= ask.bytes_on(self.board.sizes[gpu]) for gpu in gpus)

    def within(self, limit: "Cards") -> "Cards":
        return self._replace(free=tuple(map(min, self.free, limit.free)))

    def less(self, ask: GpuAsk, gpus: Iterable[int]) -> "Cards":
        free, shares = list(self.free), ask.shares
        for gpu in gpus:
            free[gpu] = max(0, free[gpu] - ask.bytes_on(self.board.sizes[gpu])) if shares else 0
        return Cards(self.board, tuple(free), self.blind)


class Room(NamedTuple):
    free: Mapping[str, int]
    """Negative where others have overbooked the node."""
    cards: Cards
    ports: frozenset[Port] = frozenset()
    """Those in use."""

    def less(self, shape: Shape, pods: Sequence[Gpus]) -> "Room":
        """What is left once pods of this shape are here, one on each set of GPUs."""
        free = dict(self.free)
        for resource, amount in shape.requests:
            free[resource] = free.get(resource, 0) - amount * len(pods)
        cards = self.cards.less(shape.gpus, (gpu for gpus in pods for gpu in gpus))
        return Room(free, cards, self.ports.union(shape.ports))
