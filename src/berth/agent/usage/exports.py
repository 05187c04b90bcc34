"""GPU usage by pod, for Prometheus; and the pods' names, for NVIDIA's DCGM exporter."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from prometheus_client.core import GaugeMetricFamily

from berth.agent.paths import replace_file
from berth.agent.pods import pod_name
from berth.agent.usage.holdings import Holding, Usage
from berth.model.machine import DiscoveredGpu

log = logging.getLogger(__name__)

_GAUGES = {
    "berth_pod_gpu_memory_allocated_bytes": "The pod's share of the card, or all of the card.",
    "berth_pod_gpu_memory_used_bytes": "What the pod's processes hold on the card.",
    "berth_pod_gpu_utilization_ratio": "The part of the time that the pod ran kernels on the card.",
    "berth_pod_gpu_idle_seconds": "How long all the pod's cards on this node have been idle.",
}


def pod_metrics(
    usages: Iterable[Usage], cards: Mapping[str, DiscoveredGpu], idle_seconds: Mapping[str, float]
) -> list[GaugeMetricFamily]:
    """A figure that is not known has no series."""
    series = {}  # By its labels, since a pod that has been deleted can briefly share its name with a new one.
    for usage in usages:
        pod, active = usage.holding.pod, usage.utilization
        if card := cards.get(usage.holding.card):
            series[pod.metadata.namespace, pod.metadata.name, str(card.index), card.uuid] = (
                usage.holding.booking.share or card.memory,
                usage.memory,
                None if active is None else active / 100,
                None if active is None else idle_seconds.get(pod.identity, 0),
            )
    gauges = [GaugeMetricFamily(*each, labels=("namespace", "pod", "gpu", "uuid")) for each in _GAUGES.items()]
    for labels, figures in series.items():
        for gauge, figure in zip(gauges, figures, strict=True):
            if figure is not None:
                gauge.add_metric(labels, figure)
    return gauges


class JobMapping:
    """The exporter knows the pods of NVIDIA's own plugins only. It labels a card with each line of a file here."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._written: dict[int, str] = {}

    def write(self, held: Sequence[Holding], cards: Iterable[DiscoveredGpu]) -> None:
        for card in cards:
            text = "".join(sorted({f"{pod_name(each.pod)}\n" for each in held if each.card == card.uuid}))
            if self._written.get(card.index) != text:
                self._written[card.index] = text
                try:
                    # Emptied and never deleted: the exporter fails a scrape if a file goes while it reads them.
                    replace_file(self._directory / str(card.index), text.encode())
                except OSError as error:
                    log.warning("cannot name the pods for the DCGM exporter: %s", error)
