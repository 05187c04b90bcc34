"""Runs the agent's tasks until a signal stops them."""

import asyncio
import logging
import signal
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from http import HTTPStatus
from pathlib import Path
from typing import Any

from berth.agent.cdi import ClaimFiles, check_writable
from berth.agent.cgroups import is_v2
from berth.agent.driver.client import DriverClient
from berth.agent.driver.generation import SpecKeeper
from berth.agent.driver.host import Host
from berth.agent.driver.maintenance import UpgradeDrain, pause_for
from berth.agent.guard import guard_memory
from berth.agent.offer import SWITCHED_OFF, Offer, Refusal, driver_has_limits, offer_of
from berth.agent.paths import Paths
from berth.agent.plugin import Plugin
from berth.agent.pods import NodePods
from berth.agent.pressure import Threshold
from berth.agent.publisher import Publisher
from berth.agent.runtime import Runtime
from berth.agent.stock_plugin import check_stock_plugin
from berth.agent.usage.monitor import Monitor
from berth.kube.api import Api, ApiError, connect
from berth.model.errors import BadInput
from berth.model.links import LinkGraph
from berth.model.machine import Machine
from berth.model.shares import Enforcement, OverShare
from berth.nvml.xid_catalog import XidRules
from berth.serving.telemetry import Address, probes

log = logging.getLogger(__name__)

_RECHECK_SECONDS = 5
_WRITE_PAUSE_SECONDS = 1
"""The pause between writes. Without it, two agents on one node would overwrite each other in a tight loop."""

_Work = list[Coroutine[None, None, None]]


@dataclass(frozen=True, slots=True)
class GpuSettings:
    paths: Paths
    links: LinkGraph | None
    xids: XidRules
    over_share: OverShare


async def serve(
    kubeconfig: Path | None,
    context: str | None,
    node: str,
    settings: GpuSettings | None,
    threshold: Threshold | None,
    cgroup_root: Path,
    http: Address | None,
) -> None:
    """Without `settings` no devices are offered, and without `threshold` memory is not guarded."""
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with connect(kubeconfig, context) as api:
        pods, changed = NodePods(api, node), asyncio.Event()
        gpus = Gpus(api, pods, settings, cgroup_root, changed) if settings else None
        agent = Agent(api, node, gpus, changed)
        work = agent.work()
        if gpus or threshold:
            work.append(pods.follow())
        if threshold:
            work.append(guard_memory(pods, threshold, cgroup_root))
        try:
            async with probes(http, lambda: agent.ready), asyncio.TaskGroup() as group:
                tasks = [group.create_task(each) for each in work]
                await stop.wait()
                for task in tasks:
                    task.cancel()
        except* BadInput as errors:
            raise errors.exceptions[0] from None


class Gpus:
    """All that the agent does with the node's GPUs, but for telling the cluster."""

    def __init__(
        self, api: Api, pods: NodePods, settings: GpuSettings, cgroup_root: Path, changed: asyncio.Event
    ) -> None:
        paths, files = settings.paths, ClaimFiles(settings.paths.cdi)
        self._settings, self._cgroup_root, self._changed = settings, cgroup_root, changed
        self.monitor = Monitor(pods, files, settings.over_share, cgroup_root, paths.job_mapping, changed.set)
        self._driver = DriverClient(paths, settings.links, settings.xids, self._see_cards, self.monitor.observe)
        self._drain = UpgradeDrain(pods, lambda: {h.pod.identity: h.pod for h in self.monitor.holdings()}.values())
        self._specs = SpecKeeper(paths)
        self._runtime = Runtime(Host(paths.host), paths.containerd_config)
        self._plugin = Plugin(api, pods.node, files, lambda: self._offer)
        self._found: Machine | Refusal | None = None
        self._offer: Offer | Refusal = Refusal("Starting", "the agent is starting")
        self._offer_known = asyncio.Event()

    def work(self) -> _Work:
        return [self._driver.run(), self.monitor.run(), self._drain.run(), self._serve_plugin(), self._plugin.sweep()]

    def see_node(self, node: dict[str, Any]) -> None:
        labels = node["metadata"].get("labels", {})
        self._driver.set_pause(pause_for(labels))
        self._drain.see(labels)

    async def offer(self, status: dict[str, Any]) -> Offer | Refusal | None:
        """Renew the offer, which the DRA plugin then uses. None until the NVIDIA driver has answered."""
        if (found := self._found) is None:
            return None
        try:
            self._offer = found if isinstance(found, Refusal) else await self._offer_of(found, status)
        except OSError as error:
            self._offer = Refusal("CannotCheck", f"{error}; run the agent as root")
        self._offer_known.set()
        return self._offer

    def _see_cards(self, found: Machine | Refusal) -> None:
        self._found = found
        if isinstance(found, Machine):
            self.monitor.cards = {card.uuid: card for card in found.cards if card.uuid}
        self._changed.set()

    async def _serve_plugin(self) -> None:
        # Serve only once the offer is known: after an error, the kubelet waits a minute or more to ask again.
        await self._offer_known.wait()
        await self._plugin.serve(self._settings.paths.socket)

    async def _offer_of(self, machine: Machine, status: dict[str, Any]) -> Offer | Refusal:
        paths, action = self._settings.paths, self._settings.over_share
        if refusal := (
            check_stock_plugin(status.get("capacity", {}), paths.device_plugins)
            or await self._runtime.check(status["nodeInfo"]["containerRuntimeVersion"])
            or check_writable(paths.cdi)
        ):
            return refusal
        devices, problem = await self._specs.devices(machine)
        offer = offer_of(machine, {uuid: device.id for uuid, device in devices.items()}, problem)
        if isinstance(offer, Refusal):
            return offer
        if action is not OverShare.EVICT:
            return replace(offer, enforcement=Enforcement.COUNTED, caveat=f"the agent runs with --over-share={action}")
        # Asked for a limit that the driver or the cgroups cannot keep, the hook would stop the container from starting.
        hooked = bool(devices) and all(device.sets_limits for device in devices.values())
        if hooked and driver_has_limits(machine) and is_v2(self._cgroup_root):
            return replace(offer, enforcement=Enforcement.LIMITED)
        blind = self.monitor.blind
        return replace(offer, enforcement=Enforcement.COUNTED, caveat=blind) if blind else offer


class Agent:
    """Tells the cluster what the node offers."""

    def __init__(self, api: Api, node: str, gpus: Gpus | None, changed: asyncio.Event) -> None:
        self._node, self._gpus, self._changed = node, gpus, changed
        self._publisher = Publisher(api, node)
        self.ready = False
        """Whether the cluster has been told what is offered, or why nothing is."""

    def work(self) -> _Work:
        return [self._publisher.follow(self._see_change), self._publish(), *(self._gpus.work() if self._gpus else ())]

    def _see_change(self) -> None:
        if self._gpus and (node := self._publisher.node):
            self._gpus.see_node(node)
        self._changed.set()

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
        """False if nothing could be published. What an earlier agent published is then left in place."""
        node, gpus = self._publisher.node, self._gpus
        if node is None:
            if self._publisher.current:
                log.warning("the cluster has no Node named %s; check --node", self._node)
            return False
        offer = await gpus.offer(node["status"]) if gpus else SWITCHED_OFF
        if offer is None or not self._publisher.current:
            return False
        try:
            await self._publisher.publish(node, offer, gpus.monitor.idle.report if gpus else None)
        except ApiError as error:
            if error.status != HTTPStatus.CONFLICT:
                log.warning("%s", error)
            return False
        return True
