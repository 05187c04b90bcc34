"""Finds the nodes on which several teams' gangs have lately failed, so that gangs go elsewhere if they can."""

from typing import NamedTuple

from berth.cache.node_health.marks import Marks
from berth.cache.pods import Outcome, PodCache
from berth.engine.engine import Engine
from berth.translate.nodes.marks import SUSPECT

MEMORY_SECONDS = 24 * 3600
"""A failure counts for this long, and so does the mark."""

LEAST_GANGS, LEAST_TEAMS = 3, 2
_LAST_OUTCOMES = 8
"""About 40% of jobs fail wherever they run, so a node is judged by the last few, of which most must have failed."""

_MOST_MARKED = 0.05
"""Of all nodes. A fault that is everywhere, such as a registry that is down, is no node's."""


class _Seen(NamedTuple):
    at: float
    outcome: Outcome


class Suspects:
    def __init__(self, engine: Engine, pods: PodCache) -> None:
        self._engine, self._pods = engine, pods
        self.marks = Marks(SUSPECT)
        self._seen: dict[str, list[_Seen]] = {}
        """By node, from its first failure on."""

    def check(self, now: float) -> None:
        self.marks.expire(now)
        for outcome in self._pods.take_outcomes():
            self._count(outcome, now)
        self._engine.avoid(self.marks.until.keys())

    def _count(self, outcome: Outcome, now: float) -> None:
        earlier = (each for each in self._seen.pop(outcome.node, ()) if now < each.at + MEMORY_SECONDS)
        seen = [*(each for each in earlier if each.outcome.gang != outcome.gang), _Seen(now, outcome)][-_LAST_OUTCOMES:]
        teams = [each.outcome.team for each in seen if each.outcome.failed]
        is_suspect = len(teams) >= max(LEAST_GANGS, 0.75 * len(seen)) and len(set(teams)) >= LEAST_TEAMS
        others = self.marks.until.keys() - {outcome.node}
        if is_suspect and len(others) < max(1, _MOST_MARKED * len(self._engine.nodes)):
            self.marks.add(outcome.node, now + MEMORY_SECONDS)
        elif teams:
            self._seen[outcome.node] = seen
