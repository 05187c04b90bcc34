"""The start estimates that people are shown. They change only when the change is worth a write to each waiting pod."""

from collections.abc import Iterator
from itertools import chain, repeat
from math import inf
from typing import NamedTuple

from berth.engine.cycle.decisions import Start
from berth.engine.engine import Engine
from berth.engine.forecast.lengths import Lengths
from berth.engine.forecast.starts import estimate_starts, expected_end
from berth.model.calendar import StartEstimate
from berth.model.quantity import format_time
from berth.translate.status.start_estimate import sentence_for

_SLACK_SECONDS = 60
_SLACK_PART = 0.1
"""Of the wait that is left."""


class _Facts(NamedTuple):
    """What an estimate rested on."""

    devices: int = 0
    gangs: frozenset[str] = frozenset()
    terms: tuple[object, ...] = ()
    """The virtual clusters and the maintenance windows."""


class Estimates:
    def __init__(self, engine: Engine, lengths: Lengths) -> None:
        self._engine, self._lengths = engine, lengths
        self.starts: dict[str, StartEstimate] = {}
        """By gang."""
        self._places: dict[str, Start] = {}
        self._moves: dict[str, str] = {}
        self._facts = _Facts()

    @property
    def are_possible(self) -> bool:
        """Whether anything says when a gang will end, or when nodes will come."""
        return bool(self._lengths) or self._engine.has_known_ends

    def lacks_any(self) -> bool:
        """Whether a gang has come since the last forecast."""
        return any(not gang.blocked and gang.key not in self.starts for gang in self._engine.waiting_gangs())

    def refresh(self, notice: float = 0) -> Iterator[None]:
        """The cluster may change at each pause. `notice` is how long an evicted pod takes to go."""
        engine, now = self._engine, self._engine.now
        waiting = [gang.key for gang in engine.waiting_gangs() if not gang.blocked]
        if not waiting or not self.are_possible:
            self.starts, self._moves, self._places = dict.fromkeys(waiting, StartEstimate()), {}, {}
            return
        usable = (node for node in engine.nodes.values() if not any(map(_is_trouble, (t.key for t in node.taints))))
        devices = sum(gpu.healthy for node in usable for gpu in node.devices.gpus)
        terms = *engine.dated_tenants.values(), *engine.windows.values()
        facts = _Facts(devices, frozenset((*waiting, *(key for key, _ in engine.running_gangs()))), terms)
        found, self._places = yield from estimate_starts(engine, self._lengths, notice, on_found=self._show_early)
        self._moves = {key: move for key, move in self._moves.items() if key in found}
        for key, new in found.items():
            old = self.starts.get(key, StartEstimate())
            if old.latest and (new.latest or inf) > old.latest + _SLACK_SECONDS:
                self._moves[key] = f"It was to start by {format_time(old.latest)}, but {self._cause(facts)}."
            elif (new.latest or 0) <= (old.latest or 0) and all(
                _is_near(*pair, now) for pair in zip(old, new, strict=True)
            ):
                found[key] = old
        self.starts, self._facts = found, facts

    def busy_until(self) -> dict[str, dict[int, float]]:
        """By node and device, when the gangs on it should have ended, and the waiting ones that are expected on it."""
        engine, ends, medians = self._engine, dict[str, dict[int, float]](), repeat(0.5)
        coming = ((key, start.assignments) for key, start in self._places.items() if engine.is_waiting(key))
        for _, pods in chain(engine.running_gangs(), coming):
            end = expected_end(engine, self._lengths, pods, max(engine.now, pods[0].started), medians)
            for pod in pods:
                on_node = ends.setdefault(pod.node, {})
                on_node.update({gpu: max(end, on_node.get(gpu, 0)) for gpu in pod.gpus})
        return ends

    def sentences(self, gang: str) -> str:
        return " ".join(filter(None, (self._moves.get(gang), sentence_for(self.starts.get(gang, StartEstimate())))))

    def _show_early(self, start: Start) -> None:
        if self._engine.is_waiting(start.gang) and not any(self.starts.get(start.gang, ())):
            self.starts[start.gang] = StartEstimate(start.at)

    def _cause(self, facts: _Facts) -> str:
        if facts.devices < self._facts.devices:
            return "a node has failed or been withdrawn"
        if facts.terms != self._facts.terms:
            return "a guarantee or a maintenance window has been changed"
        if facts.gangs - self._facts.gangs:
            return "a job with a better right has arrived"
        return "the work ahead of it has changed"


def _is_trouble(taint: str) -> bool:
    """Kubernetes' own taints and Berth's say that a node is out of order. Others say whose it is."""
    return taint.startswith(("node.kubernetes.io/", "berth.dev/"))


def _is_near(old: float | None, new: float | None, now: float) -> bool:
    if old is None or new is None:
        return old is new
    return now < old and abs(new - old) <= max(_SLACK_SECONDS, _SLACK_PART * (new - now))
