"""Ranks places to hold for a gang. The one that its occupants will leave soonest comes first."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from berth.engine.actions.plan import Plan
from berth.engine.arrays import Floats
from berth.engine.state.assignment import Assignment
from berth.engine.state.cluster_state import ClusterState

_LEAST_TIME_LEFT = 3600
"""A pod whose end is unknown is expected to run for this long, and as long again as it has run already."""


class Wait(NamedTuple):
    ready: float
    """Infinite unless every pod in the way has a max-runtime."""
    expected: float
    """The time that they are expected to run on, added up."""
    pods: int

    def is_worth_leaving(self, held: "Wait") -> bool:
        """Whether to move a hold here. Moving wastes the room that has been saved up, so a small gain will not do."""
        if self.ready != held.ready:
            return self.ready < held.ready
        return self.expected < held.expected / (1 if self.pods < held.pods else 2)


class WaitCost:
    shortlist = 1
    """A hold is looked at again and again, so it need not be the best at once."""

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster

    def cost(self, plan: Plan) -> Wait:
        ready, pods, started = self.summarise(plan.blockers)
        return Wait(ready, pods * (self._cluster.now + _LEAST_TIME_LEFT) - started, len(plan.blockers))

    def sparing_orders(self, gangs: Sequence[list[Assignment]]) -> list[list[list[Assignment]]]:
        return [sorted(gangs, key=lambda pods: self.cost(Plan([], pods)), reverse=True)]

    def summarise(self, occupants: Iterable[Assignment]) -> list[float]:
        running = [assignment for assignment in occupants if assignment.running]
        return [Plan([], running).ready, len(running), sum(assignment.started for assignment in running)]

    def estimates(self, summaries: Floats, spare: Floats, nodes: int) -> list[tuple[Floats, ...]]:
        ready, pods, started = summaries.T
        return [(ready, pods * (self._cluster.now + _LEAST_TIME_LEFT) - started)]
