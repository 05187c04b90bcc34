"""Runs the agent's tasks until a signal stops them."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from berth.agent.cdi import ClaimFiles, check_writable, toolkit_devices
from berth.agent.guard import guard_memory
from berth.agent.offer import SWITCHED_OFF, Refusal, offer_of
from berth.agent.paths import Paths
from berth.agent.plugin import Plugin
from berth.agent.pressure import Threshold
from berth.agent.publisher import Publisher
from berth.agent.runtime import check_runtime
from berth.agent.stock_plugin import check_stock_plugin
from berth.kube.api import Api, ApiError, connect
from berth.model.errors import BadInput
from berth.model.links import LinkGraph
from berth.model.machine import Machine
from berth.nvml.health import follow
from berth.nvml.library import NoNvml
from berth.serving.telemetry import Address, probes

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 5
_DRIVER_RETRY_SECONDS = 10
_WRITE_PAUSE_SECONDS = 1
"""The pause between writes. Without it, two agents on one node would overwrite each other in a tight loop."""


async def serve(
    kubeconfig: Path | None,
    context: str | None,
    node: str,
    paths: Paths | None,
    links: LinkGraph | None,
    threshold: Threshold | None,
    cgroup_root: Path,
    http: Address | None,
) -> None:
    """Without `paths` no devices are offered, and without `threshold` memory is not guarded."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with connect(kubeconfig, context) as api:
        agent = Agent(api, node, paths, links)
        work = agent.work()
        if threshold is not None:
            work.append(guard_memory(api, node, threshold, cgroup_root))
        try:
            async with probes(http, lambda: agent.ready), asyncio.TaskGroup() as group:
                tasks = [group.create_task(each) for each in work]
                await stop.wait()
                for task in tasks:
                    task.cancel()
        except* BadInput as errors:
            raise errors.exceptions[0] from None


class Agent:
    def __init__(self, api: Api, node: str, paths: Paths | None, links: LinkGraph | None) -> None:
        self._api, self._node, self._paths, self._links = api, node, paths, links
        self._publisher = Publisher(api, node)
        self._changed = asyncio.Event()
        self._found: Machine | Refusal | None = None if paths else SWITCHED_OFF
        """What the NVIDIA driver reports. While this is None, what an earlier agent published is left in place."""
        self._offer: Machine | Refusal = Refusal("Starting", "the agent is starting")
        self._offer_known = asyncio.Event()
        self.ready = False
        """Whether the cluster has been told what is offered, or why nothing is."""

    def work(self) -> list[Coroutine[None, None, None]]:
        work = [self._publisher.follow(self._changed), self._publish()]
        if paths := self._paths:
            plugin = Plugin(self._api, self._node, ClaimFiles(paths.cdi), lambda: self._offer)
            work += [self._follow_cards(paths), self._serve_plugin(plugin, paths.socket), plugin.sweep()]
        return work

    async def _follow_cards(self, paths: Paths) -> None:
        while True:
            try:
                async for machine in follow(self._links, paths.faults):
                    self._found = machine
                    self._changed.set()
            except NoNvml as error:  # On a new node the driver is often installed after the agent has started.
                self._found = Refusal("NoDriver", str(error))
            except BadInput as error:
                self._found = Refusal("WrongTopology", f"--topology: {error}")
            self._changed.set()
            await asyncio.sleep(_DRIVER_RETRY_SECONDS)

    async def _serve_plugin(self, plugin: Plugin, socket: Path) -> None:
        # Serve only once the offer is known: after an error, the kubelet waits a minute or more to ask again.
        await self._offer_known.wait()
        await plugin.serve(socket)

    async def _publish(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_RECHECK_SECONDS):
                    await self._changed.wait()
            self._changed.clear()
            if await self._publish_once() and not self.ready:
                log.info("ready, on %s", self._node)
                self.ready = True
            await asyncio.sleep(_WRITE_PAUSE_SECONDS)

    async def _publish_once(self) -> bool:
        """Update the offer and publish it. False if that failed, though the DRA plugin uses the new offer anyway."""
        node, current = self._publisher.node, self._publisher.current
        if node is None and current:
            log.warning("the cluster has no Node named %s; check --node", self._node)
        if node is None or self._found is None:
            return False
        self._offer = self._make_offer(self._found, node["status"])
        self._offer_known.set()
        if not current:
            return False
        try:
            await self._publisher.publish(node, self._offer)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                log.warning("%s", error)
            return False
        return True

    def _make_offer(self, found: Machine | Refusal, status: dict[str, Any]) -> Machine | Refusal:
        paths = self._paths
        if isinstance(found, Refusal) or paths is None:
            return found
        try:
            return (
                check_stock_plugin(status.get("capacity", {}), paths.device_plugins)
                or check_runtime(status["nodeInfo"]["containerRuntimeVersion"], paths.containerd_config)
                or check_writable(paths.cdi)
                or offer_of(found, toolkit_devices((paths.toolkit, paths.cdi)))
            )
        except OSError as error:
            return Refusal("CannotCheck", f"{error}; run the agent as root")
