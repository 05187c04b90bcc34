"""The agent as a client of the driver: it follows the cards and their usage, and lets go when it is asked to."""

import asyncio
import ctypes
import logging
from collections.abc import Callable, Mapping
from contextlib import aclosing
from pathlib import Path

from berth.agent.driver.host import Host
from berth.agent.driver.maintenance import BY_HAND
from berth.agent.offer import Refusal
from berth.agent.paths import Paths
from berth.model.errors import BadInput
from berth.model.links import LinkGraph
from berth.model.machine import Machine
from berth.nvml.health import follow
from berth.nvml.history import forget_xids
from berth.nvml.library import NoNvml
from berth.nvml.usage import CardUsage, follow_usage
from berth.nvml.xid_catalog import XidRules

log = logging.getLogger(__name__)

_RETRY_SECONDS = 10


class DriverReplaced(Exception):
    """The node has another driver than the one whose library is loaded. Only a new process can load its library."""


class DriverClient:
    def __init__(
        self,
        paths: Paths,
        links: LinkGraph | None,
        xids: XidRules,
        on_found: Callable[[Machine | Refusal], None],
        on_usage: Callable[[Mapping[str, CardUsage]], None],
    ) -> None:
        self._paths, self._links, self._xids, self._on_found, self._on_usage = paths, links, xids, on_found, on_usage
        self._paused, self._resumed = asyncio.Event(), asyncio.Event()
        self._pause: Refusal | None = None
        self._library: Path | None = None

    def set_pause(self, pause: Refusal | None) -> None:
        """The driver is first opened when this has said that it may be."""
        if pause == BY_HAND != self._pause:
            forget_xids(self._paths.faults)
        self._pause = pause
        if pause:
            self._resumed.clear()
            self._paused.set()
            self._on_found(pause)
        else:
            self._resumed.set()

    async def run(self) -> None:
        while True:
            while not self._resumed.is_set():
                await self._resumed.wait()
            self._paused.clear()
            async with asyncio.TaskGroup() as tasks:
                using = tasks.create_task(self._use())
                await self._paused.wait()
                using.cancel()

    async def _use(self) -> None:
        while True:
            self._load_library()
            try:
                async with asyncio.TaskGroup() as tasks:
                    metering = tasks.create_task(self._follow_usage())
                    await self._follow_cards()
                    metering.cancel()
            except* NoNvml as errors:  # On a new node the driver is often installed after the agent has started.
                self._report(Refusal("NoDriver", str(errors.exceptions[0])))
            except* BadInput as errors:
                self._report(Refusal("WrongTopology", f"--topology: {errors.exceptions[0]}"))
            await asyncio.sleep(_RETRY_SECONDS)

    async def _follow_cards(self) -> None:
        async with aclosing(follow(self._links, self._paths.faults, self._xids)) as machines:
            async for machine in machines:
                self._report(machine)

    async def _follow_usage(self) -> None:
        try:
            async with aclosing(follow_usage()) as samples:
                async for sample in samples:
                    self._on_usage(sample)
        finally:
            self._on_usage({})

    def _report(self, found: Machine | Refusal) -> None:
        self._on_found(self._pause or found)

    def _load_library(self) -> None:
        """The bindings ask for the library by name, and get the one that is already loaded under it."""
        driver = Host(self._paths.host).find_driver()
        if driver is None or driver.nvml == self._library:
            return
        if self._library:
            raise DriverReplaced
        try:
            ctypes.CDLL(str(driver.nvml))
        except OSError as error:
            log.warning("cannot load the host's NVML: %s", error)
        else:
            self._library = driver.nvml
