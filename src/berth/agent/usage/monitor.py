"""Turns each sample from the driver into usage by pod, for the watchdog, the idle report and the metrics."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from prometheus_client import REGISTRY, Metric
from prometheus_client.registry import Collector

from berth.agent.cdi import ClaimFiles
from berth.agent.cgroups import PodCgroups
from berth.agent.grants import bookings_of
from berth.agent.pods import NodePods
from berth.agent.usage.exports import JobMapping, pod_metrics
from berth.agent.usage.holdings import Holding, Usage, holdings, measure
from berth.agent.usage.idle import IdleTracker
from berth.agent.usage.watchdog import Watchdog
from berth.model.machine import DiscoveredGpu
from berth.model.shares import OverShare
from berth.nvml.usage import CardUsage

log = logging.getLogger(__name__)

_BLIND_SAMPLES = 10
"""The samples in a row that must fail to measure any pod before the node says so. A few do whenever a process ends."""

_NO_PROCESSES = "the agent cannot see which processes use the GPUs; run it in the host's PID namespace (hostPID)"


class Monitor(Collector):
    def __init__(
        self,
        pods: NodePods,
        files: ClaimFiles,
        action: OverShare,
        cgroup_root: Path,
        job_mapping: Path | None,
        on_change: Callable[[], None],
    ) -> None:
        self._pods, self._files, self._cgroup_root, self._on_change = pods, files, cgroup_root, on_change
        self._watchdog = Watchdog(pods, action)
        self._mapping = JobMapping(job_mapping) if job_mapping else None
        self._usages: list[Usage] = []
        self._unmeasured = 0
        self._strays: set[int] = set()
        self.idle = IdleTracker()
        self.cards: Mapping[str, DiscoveredGpu] = {}
        """By UUID."""

    @property
    def blind(self) -> str:
        """Why pods' usage cannot be measured, or empty."""
        if PodCgroups.find(self._cgroup_root) is None:
            return f"{self._cgroup_root} holds no kubepods cgroup; mount the host's /sys/fs/cgroup there"
        return _NO_PROCESSES if self._unmeasured >= _BLIND_SAMPLES else ""

    def holdings(self) -> list[Holding]:
        claims = {(name.namespace, name.name): bookings_of(devices) for name, devices in self._files.read().items()}
        return list(holdings(self._pods.by_uid.values(), claims))

    def observe(self, sample: Mapping[str, CardUsage]) -> None:
        held, reported = self.holdings(), self.idle.report
        cgroups = PodCgroups.find(self._cgroup_root) if held else None
        pids = cgroups.processes({each.pod.identity for each in held}) if cgroups else {}
        self._usages = measure(held, sample, pids)
        self._watchdog.observe(self._usages)
        self.idle.observe(self._usages, time.time())
        # One pod's figure shows that processes can be seen. Another may have none, as between restarts.
        running = [each.memory for each in self._usages if each.holding.card in sample and _is_running(each.holding)]
        self._unmeasured = self._unmeasured + 1 if set(running) == {None} else 0
        self._log_strays(held, sample, pids)
        if self._mapping and self._pods.listed:
            self._mapping.write(held, self.cards.values())
        if self.idle.report != reported:
            self._on_change()

    async def run(self) -> None:
        REGISTRY.register(self)
        try:
            await self._watchdog.run()
        finally:
            REGISTRY.unregister(self)

    def collect(self) -> Iterable[Metric]:
        return pod_metrics(self._usages, self.cards, {uid: time.time() - at for uid, at in self.idle.since.items()})

    def _log_strays(self, held: list[Holding], sample: Mapping[str, CardUsage], pids: Mapping[str, set[int]]) -> None:
        """A process of the host, or of a privileged pod, takes memory that has been promised. It is left alone."""
        known = set[int]().union(*pids.values())
        cards = {each.card for each in held} & sample.keys()
        strays = {pid: card for card in cards for pid in sample[card].memory or () if pid not in known}
        for pid in strays.keys() - self._strays:
            log.warning("process %d uses %s, but belongs to no pod that was given a GPU", pid, strays[pid])
        self._strays = set(strays)


def _is_running(holding: Holding) -> bool:
    return holding.pod.active and holding.pod.status.phase == "Running"
