"""Where the pods are that other pods' rules can see."""

from collections.abc import Iterable, Sequence

from berth.engine.state.assignment import Assignment
from berth.engine.state.node_filter import NodeFilter
from berth.model.affinity import PodAffinityRules, PodSelector
from berth.model.node_info import NodeInfo


class NumberedNodes:
    """Every node, numbered. Berth's own come first, in the order of the cluster's rows."""

    def __init__(self, own: Sequence[NodeInfo], others: Sequence[NodeInfo]) -> None:
        self.own = own
        self.node_filter = NodeFilter([*own, *others])
        self.number_of = {node.name: number for number, node in enumerate((*own, *others))}


class AffinityIndex:
    """It is empty until some pod has a rule about other pods."""

    def __init__(self) -> None:
        self.residents: dict[PodAffinityRules, dict[str, Assignment]] = {}
        self._own: Sequence[NodeInfo] = ()
        self._others: Sequence[NodeInfo] = ()
        self._nodes: NumberedNodes | None = None
        self._awaited: set[PodSelector] = set()
        self._anyone_waits = self._changed = False

    @property
    def nodes(self) -> NumberedNodes:
        self._nodes = self._nodes or NumberedNodes(self._own, self._others)
        return self._nodes

    def set_own(self, nodes: Sequence[NodeInfo]) -> None:
        self._own, self._nodes = nodes, None

    def set_others(self, nodes: Sequence[NodeInfo]) -> None:
        """Nodes that Berth does not use. The pods on them are still in a zone."""
        if list(nodes) != list(self._others):
            self._others, self._nodes = nodes, None
            self.departed()

    def replace(self, before: Assignment | None, after: Assignment | None) -> None:
        if before and (affinity := before.requirements.affinity):
            del self.residents[affinity][before.uid]
            if not self.residents[affinity]:
                del self.residents[affinity]
        if after and (affinity := after.requirements.affinity):
            self.residents.setdefault(affinity, {})[after.uid] = after

    def wake_on_pod_change(self, waiting: Iterable[PodAffinityRules]) -> None:
        """These found no place, and may find one when other pods come or go."""
        for affinity in waiting:
            self._anyone_waits = True
            self._awaited.update((term.pods for term in affinity.near), (rule.pods for rule in affinity.even))

    def arrived(self, affinity: PodAffinityRules) -> None:
        self._changed = self._changed or any(pods.has(affinity.pod_labels) for pods in self._awaited)

    def departed(self) -> None:
        self._changed |= self._anyone_waits

    def pop_wakeup(self) -> bool:
        """True if a pod has changed since a gang last failed on affinity."""
        if not self._changed:
            return False
        self._awaited.clear()
        self._anyone_waits = self._changed = False
        return True
