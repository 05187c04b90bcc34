"""The scheduler's tasks, and their life from start to signal."""

import asyncio
import logging
import signal
import time
from pathlib import Path

from berth.kube.api import Api, connect
from berth.manifests.cluster import Cluster
from berth.manifests.settings import Settings
from berth.scheduler.binder import Binder
from berth.scheduler.mirror import SOURCES, Mirror
from berth.scheduler.reporter import Reporter

log = logging.getLogger(__name__)

_SLICE_SECONDS = 0.05
"""Deciding pauses this often, so that binds and watches keep moving."""

_REPORT_SECONDS = 0.5
_SHUTDOWN_SECONDS = 20


async def serve(kubeconfig: Path | None, context: str | None, settings: Settings) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with connect(kubeconfig, context) as api:
        await Scheduler(api, settings).run(stop)


class Scheduler:
    def __init__(self, api: Api, settings: Settings) -> None:
        self._cluster = Cluster(settings)
        self._changed = asyncio.Event()
        self._mirror = Mirror(api, self._cluster, self._changed)
        self._binder = Binder(api, self._cluster, self._changed)
        self._reporter = Reporter(api, self._cluster)

    async def run(self, stop: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as group:
            work = [self._decide(), self._report(), *map(self._mirror.follow, SOURCES)]
            tasks = [group.create_task(each) for each in work]
            await stop.wait()
            for task in tasks:
                task.cancel()
        await self._binder.finish(_SHUTDOWN_SECONDS)

    async def _decide(self) -> None:
        ready = False
        while True:
            await self._changed.wait()
            self._changed.clear()
            if self._mirror.current:
                if not ready:
                    log.info("ready, with %d nodes", len(self._cluster.engine.ledger.hosts))
                ready = True
                self._decide_for_a_while()
            await asyncio.sleep(0)

    async def _report(self) -> None:
        while True:
            await asyncio.sleep(_REPORT_SECONDS)
            if self._mirror.current and self._decide_for_a_while():
                await self._reporter.write(self._reporter.outdated())

    def _decide_for_a_while(self) -> bool:
        """Whether everything that can start has been started."""
        deadline = time.monotonic() + _SLICE_SECONDS
        for start in self._cluster.decide():
            self._binder.start(start)
            if time.monotonic() > deadline:
                self._changed.set()
                return False
        return True
