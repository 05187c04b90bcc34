"""Sends writes no faster than the API server answers them.

Each request in flight needs a connection of its own. A new leader, or the eviction of a large gang, could open
thousands at once, and the handshakes would delay the renewal of the Lease until it was lost.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

FEWEST, MOST = 8, 64
SLOW_SECONDS = 2.0
"""Half of what a renewal of the Lease is given."""

_T = TypeVar("_T")


class Pacer:
    """As in TCP, the limit on writes in flight starts low, grows with each prompt answer, and halves with a slow one.

    A slow write also stops counting, so that those stuck in somebody's admission webhook cannot hold up the rest.
    """

    def __init__(self, slow_seconds: float = SLOW_SECONDS) -> None:
        self._slow_seconds, self._limit = slow_seconds, FEWEST
        self._in_flight: set[asyncio.Future[None]] = set()
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def send(self, write: Callable[[], Awaitable[_T]]) -> _T:
        """Writes begin in the order in which they were given."""
        loop = asyncio.get_running_loop()
        self._waiting.append(turn := loop.create_future())
        self._admit()
        try:
            await turn
            slow = loop.call_later(self._slow_seconds, self._slow_down, turn)
            try:
                answer = await write()
            finally:
                slow.cancel()
            if turn in self._in_flight:
                self._limit = min(self._limit + 1, MOST)
            return answer
        finally:
            self._release(turn)

    def _slow_down(self, turn: asyncio.Future[None]) -> None:
        self._limit = max(self._limit // 2, FEWEST)
        self._release(turn)

    def _release(self, turn: asyncio.Future[None]) -> None:
        self._in_flight.discard(turn)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._in_flight) < self._limit:
            if not (turn := self._waiting.popleft()).cancelled():
                self._in_flight.add(turn)
                turn.set_result(None)
