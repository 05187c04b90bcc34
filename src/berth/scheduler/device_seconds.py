"""Counts device time for Prometheus, from the engine's assignments."""

import time
from collections import Counter

from berth.cache.cluster import Cluster
from berth.scheduler import metrics

_EVERY_SECONDS = 2
_LARGE_CLUSTER_PODS = 10_000
"""Above this many pods it counts less often, since it reads them all."""


class DeviceSeconds:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._counted_at = time.time()

    def count(self) -> None:
        cluster, now, before = self._cluster, time.time(), self._counted_at
        if now < before + _EVERY_SECONDS * max(1, len(cluster.pods.by_uid) / _LARGE_CLUSTER_PODS):
            return
        self._counted_at = now
        in_use: Counter[tuple[str, str]] = Counter()
        for assignment in filter(None, map(cluster.pods.assignment, cluster.pods.by_uid)):
            if assignment.gang:
                for kind, devices in cluster.run_notes.devices(assignment).items():
                    in_use[assignment.policy.tenant or "", kind] += round(1000 * devices)
        for labels, thousandths in in_use.items():
            metrics.DEVICE_SECONDS.labels(*labels).inc(thousandths / 1000 * (now - before))
