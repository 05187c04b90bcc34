"""Fragmentation gradient descent and best fit, as Weng et al. evaluate them. Neither uses Berth's engine.

Both score nodes in whole numbers, and a tie goes to the first node.
"""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from berth.model.node_info import NodeInfo
from berth.simulate.fill import Place, Policy, berth_policy, thousandths_each
from berth.simulate.job import TraceJob

_Array: TypeAlias = NDArray[Any]

_TYPICAL = 0.95
_MOST_CPU, _MOST_GPU = 128_000, 8000


class _Nodes:
    """What is free, with GPUs in thousandths."""

    def __init__(self, hosts: Sequence[NodeInfo], card: int) -> None:
        self.card = card
        self.cpu = np.array([host.allocatable.get("cpu", 0) for host in hosts])
        self.memory = np.array([host.allocatable.get("memory", 0) for host in hosts])
        sizes = np.array([len(host.devices.gpus) for host in hosts])
        self.gpus = 1000 * (np.arange(sizes.max()) < sizes[:, None])

        @cache
        def of_types(types: tuple[str, ...]) -> _Array:
            return np.array([not types or any(g.is_type(t) for g in h.devices.gpus[:1] for t in types) for h in hosts])

        self.of_types = of_types

    def fitting(self, job: TraceJob) -> _Array:
        enough = (self.gpus >= thousandths_each(job, self.card)).sum(axis=1) >= job.gpus
        return np.flatnonzero(
            enough & (self.cpu >= job.cpu) & (self.memory >= job.memory) & self.of_types(job.gpu_types)
        )

    def tightest(self, node: int, job: TraceJob) -> _Array:
        free = self.gpus[node]
        return np.argsort(np.where(free >= thousandths_each(job, self.card), free, 1001), kind="stable")[: job.gpus]

    def take(self, node: int, job: TraceJob, gpus: _Array) -> None:
        self.cpu[node] -= job.cpu
        self.memory[node] -= job.memory
        self.gpus[node, gpus] -= thousandths_each(job, self.card)


def best_fit(hosts: Sequence[NodeInfo], _trace: Sequence[TraceJob], card: int) -> Place:
    nodes = _Nodes(hosts, card)

    def place(job: TraceJob) -> bool:
        if not len(fitting := nodes.fitting(job)):
            return False
        cpu, gpu = (
            nodes.cpu[fitting] - job.cpu,
            nodes.gpus[fitting].sum(axis=1) - job.gpus * thousandths_each(job, card),
        )
        node = fitting[np.trunc(100 * (1 - cpu / _MOST_CPU / 2 - gpu / _MOST_GPU / 2)).argmax()]
        nodes.take(node, job, nodes.tightest(node, job))
        return True

    return place


class Fgd:
    """It is told the trace's mix in advance."""

    def __init__(self, hosts: Sequence[NodeInfo], trace: Sequence[TraceJob], card: int) -> None:
        self._nodes = nodes = _Nodes(hosts, card)
        classes = Counter((job.cpu, thousandths_each(job, card), job.gpus, job.gpu_types) for job in trace)
        ranked = sorted(classes, key=lambda each: (classes[each], each), reverse=True)
        covered = np.cumsum([classes[each] for each in ranked])
        typical = ranked[: int(np.searchsorted(covered, _TYPICAL * len(trace))) + 1]
        self._cpu, self._part, self._count = np.array([each[:3] for each in typical]).T
        self._weight = np.array([classes[each] for each in typical]) / covered[len(typical) - 1]
        self._serves = np.array([nodes.of_types(each[3]) for each in typical]).T & (self._count > 0)
        # A node's score for a kind of pod stands until the node changes.
        self._scores: dict[tuple[int, int, int], _Array] = {}

    def __call__(self, job: TraceJob) -> bool:
        nodes = self._nodes
        if not len(fitting := nodes.fitting(job)):
            return False
        scores = self._scores.setdefault((job.cpu, job.gpus, job.gpu_memory), np.full(len(nodes.cpu), -1))
        stale = fitting[scores[fitting] < 0]
        scores[stale] = self._score(stale, job)[0].max(axis=1)
        node = fitting[scores[fitting].argmax()]
        by_choice, taken = self._score(np.array([node]), job)
        nodes.take(node, job, np.flatnonzero(taken[0, by_choice.argmax()]))
        for each in self._scores.values():
            each[node] = -1
        return True

    def _score(self, rows: _Array, job: TraceJob) -> tuple[_Array, _Array]:
        """For each node and each choice of GPUs there: its score, and which GPUs it takes."""
        nodes, part = self._nodes, thousandths_each(job, self._nodes.card)
        free, cpu = nodes.gpus[rows, None], nodes.cpu[rows, None]
        able = free >= part
        if job.gpus == 1 and part < 1000:
            taken = able & np.eye(free.shape[2], dtype=bool)
        else:
            taken = able & (able.cumsum(axis=2) <= job.gpus)
        gain = self._fragmentation(rows, cpu, free) - self._fragmentation(rows, cpu - job.cpu, free - part * taken)
        return np.where(taken.sum(axis=2) == job.gpus, np.trunc(100 / (1 + np.exp(-gain / 1000))), -1), taken

    def _fragmentation(self, rows: _Array, cpu: _Array, free: _Array) -> _Array:
        """The free room that a typical pod could not use. Axes are node, choice, GPU and class of pod."""
        large_enough = free[..., None] >= self._part
        served = self._serves[rows, None] & (cpu[..., None] >= self._cpu) & (large_enough.sum(axis=2) >= self._count)
        usable = (free[..., None] * large_enough).sum(axis=2) * served
        fragmentation: _Array = free.sum(axis=2) - usable @ self._weight
        return fragmentation


POLICIES: dict[str, Policy] = {"berth": berth_policy, "fgd": Fgd, "best-fit": best_fit}
