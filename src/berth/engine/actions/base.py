"""What placing in cells and borrowing have in common."""

from collections import Counter
from collections.abc import Callable, Collection

from berth.engine.actions.proposal import Proposal
from berth.engine.actions.victims import EvictionCost, NodeCandidate
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.guarantees.cells import Seat
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.assignment import Assignment, room_left
from berth.engine.state.cluster_state import ClusterState
from berth.engine.state.view import View
from berth.model.config import EngineConfig
from berth.model.gang import SchedulingPolicy


class Action:
    def __init__(self, cluster: ClusterState, config: EngineConfig) -> None:
        self._cluster, self._config = cluster, config
        self._eviction = EvictionCost(cluster)
        self._scorers: dict[str | None, NodeScorer] = {}

    def scorer(self, tenant: str | None) -> NodeScorer:
        if tenant not in self._scorers:
            self._scorers[tenant] = NodeScorer()
        return self._scorers[tenant]

    def budgets_allow(self, gangs: Collection[str | None]) -> bool:
        pods = (assignment for gang in gangs for assignment in self._cluster.of_gang(gang))
        spent = Counter(budget for a in pods if a.running for budget in a.budgets)
        return all(number <= self._cluster.disruptions_left(budget) for budget, number in spent.items())

    def _outranks(self, policy: SchedulingPolicy, assignment: Assignment) -> bool:
        """Whether priority lets a gang take this assignment's room."""
        gang = self._cluster.of_gang(assignment.gang)
        if not gang or any(member.policy.priority >= policy.priority for member in gang):
            return False
        return assignment.reserved or (
            policy.preempts and self._config.evicts and self.budgets_allow([assignment.gang])
        )

    def _candidates(
        self, proposal: Proposal, may_go: Callable[[Assignment], bool | None], limits: dict[Seat | None, FreeDevices]
    ) -> list[NodeCandidate]:
        """The proposal's nodes. `may_go` gives None for an assignment that does not count at all."""
        by_node: dict[str, Proposal] = {}
        for placement in proposal:
            by_node.setdefault(placement.node, []).append(placement)
        candidates = []
        for node, placements in by_node.items():
            verdicts = [(assignment, may_go(assignment)) for assignment in self._cluster.on(node)]
            room = room_left(self._cluster.nodes[node], (assignment for assignment, goes in verdicts if goes is False))
            candidates.append(
                NodeCandidate(room, [assignment for assignment, goes in verdicts if goes], placements, limits)
            )
        return candidates


def any_gpu_room(view: View) -> bool:
    return bool(view.measure("any room", lambda cards: any(cards.free)).any())
