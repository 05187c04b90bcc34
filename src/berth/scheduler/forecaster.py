"""Works out start estimates and bookings' shortfalls, in the time that deciding leaves over."""

import asyncio
import logging
import time
from collections.abc import Callable

from berth.cache.cluster import Cluster
from berth.scheduler import metrics

log = logging.getLogger(__name__)

_SLICE_SECONDS = 0.005

_SHARE_WHEN_IDLE = 0.2
"""Of the scheduler's time, so that a long queue does not keep a core busy."""

_SHARE_WHEN_BUSY = 0.08
"""It gets this much even while decisions wait. Otherwise a steady flow of binds would leave estimates to grow old."""

_POLL_SECONDS = 0.25
_REST_SECONDS = 5
_LONGEST_PAUSE = 300
"""From the start of one forecast to that of the next. The chart's alert goes off at twice this age."""

_WORK_OF_A_FAULT = 6
"""The seconds that a forecast which fails counts as."""

_TO_REACT = 5
"""Seconds from a pod's end to the next bind, at most."""


class Forecaster:
    def __init__(self, cluster: Cluster, notice: float, is_current: Callable[[], bool], is_busy: Callable[[], bool]):
        self._cluster, self._notice, self._is_current, self._is_busy = cluster, notice, is_current, is_busy

    async def run(self) -> None:
        rested = due = 0.0
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            now = time.monotonic()
            if now < rested or not self._is_current() or not (now >= due or self._cluster.estimates.lacks_any()):
                continue
            try:
                worked = await self._forecast()
                metrics.FORECAST_TIME.set(time.time() - (time.monotonic() - now))
            except Exception:  # Scheduling does not need estimates, so a fault in them must not stop it.
                log.exception("cannot estimate starts")
                worked = _WORK_OF_A_FAULT
            rested = now + min(_LONGEST_PAUSE, worked / _SHARE_WHEN_IDLE)
            due = time.monotonic() + _REST_SECONDS

    async def _forecast(self) -> float:
        """Returns the seconds that it worked for."""
        worked, began = 0.0, time.monotonic()
        for _ in self._cluster.forecast(self._notice + _TO_REACT):
            if (spent := time.monotonic() - began) >= _SLICE_SECONDS:
                worked += spent
                await self._give_way(spent / _SHARE_WHEN_BUSY)
                began = time.monotonic()
        return worked + time.monotonic() - began

    async def _give_way(self, seconds: float) -> None:
        """Until the scheduler is idle, or for this long."""
        deadline = time.monotonic() + seconds
        await asyncio.sleep(0.001)  # Not 0: an event takes several passes of the loop to become a decision.
        while self._is_busy() and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
