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
        self.eligibility = NodeFilter([*own, *others])
        self.number_of = {host.name: number for number, host in enumerate((*own, *others))}


class AffinityIndex:
    """It is empty until some pod has a rule about other pods."""

    def __init__(self) -> None:
        self.residents: dict[PodAffinityRules, dict[str, Assignment]] = {}
        self._own: Sequence[NodeInfo] = ()
        self._others: Sequence[NodeInfo] = ()
        self._nodes: NumberedNodes | None = None
        self._awaited: set[PodSelector] = set()
        self._anyone_waits = self._news = False

    @property
    def nodes(self) -> NumberedNodes:
        self._nodes = self._nodes or NumberedNodes(self._own, self._others)
        return self._nodes

    def set_own(self, hosts: Sequence[NodeInfo]) -> None:
        self._own, self._nodes = hosts, None

    def set_others(self, hosts: Sequence[NodeInfo]) -> None:
        """Nodes that Berth does not use. The pods on them are still in a zone."""
        if list(hosts) != list(self._others):
            self._others, self._nodes = hosts, None
            self.departed()

    def replace(self, before: Assignment | None, after: Assignment | None) -> None:
        if before and (ties := before.shape.ties):
            del self.residents[ties][before.uid]
            if not self.residents[ties]:
                del self.residents[ties]
        if after and (ties := after.shape.ties):
            self.residents.setdefault(ties, {})[after.uid] = after

    def disappoint(self, waiting: Iterable[PodAffinityRules]) -> None:
        """These found no place, and may find one when other pods come or go."""
        for ties in waiting:
            self._anyone_waits = True
            self._awaited.update((term.pods for term in ties.near), (rule.pods for rule in ties.even))

    def arrived(self, ties: PodAffinityRules) -> None:
        self._news = self._news or any(pods.has(ties.badge) for pods in self._awaited)

    def departed(self) -> None:
        self._news |= self._anyone_waits

    def take_news(self) -> bool:
        """Whether those who were disappointed should try again."""
        if not self._news:
            return False
        self._awaited.clear()
        self._anyone_waits = self._news = False
        return True
