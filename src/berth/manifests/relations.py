"""The required anti-affinity of running pods, as rules for those that wait."""

from collections import Counter
from collections.abc import Sequence

from berth.engine.core import Engine
from berth.manifests.constraints import Repulsion, repulsions
from berth.manifests.inventory import Inventory
from berth.manifests.schema import Kind, Object, Pod
from berth.model.gang import Shape
from berth.model.reasons import Reason
from berth.model.rules import Demand, Requirement

KINDS: tuple[Kind, ...] = ()


class Relations:
    def __init__(self, engine: Engine, inventory: Inventory) -> None:
        self._inventory = inventory
        self._pods: dict[str, tuple[str, tuple[Repulsion, ...]]] = {}
        self._hosts: dict[Repulsion, Counter[str]] = {}
        self._rules: dict[Repulsion, Requirement] = {}
        self._outdated = False
        self._labels_seen = 0

    def put(self, item: Object) -> None:
        raise TypeError(f"{type(item).__name__} is not one of its kinds")

    drop = put

    def known(self, kind: type[Object]) -> list[Object]:
        return []

    def dress(self, pod: Pod, shape: Shape) -> Shape:
        """The shape under which a bound pod is booked."""
        return shape

    def add(self, pod: Pod, host: str) -> None:
        """A pod is bound, or is being bound. It is told again whenever the pod changes."""
        if pod.identity not in self._pods and (terms := repulsions(pod)):
            self._pods[pod.identity] = host, terms
            for term in terms:
                self._hosts.setdefault(term, Counter())[host] += 1
            self._outdated = True

    def remove(self, uid: str) -> None:
        host, terms = self._pods.pop(uid, ("", ()))
        for term in terms:
            self._hosts[term] -= Counter([host])
            if not self._hosts[term]:
                del self._hosts[term]
            self._outdated = True

    def refresh(self) -> bool:
        """Whether the rules have changed since the last call."""
        if not self._outdated and self._labels_seen == self._inventory.relabelled:
            return False
        self._outdated, self._labels_seen = False, self._inventory.relabelled
        before, self._rules = self._rules, {}
        for term, hosts in self._hosts.items():
            values = (self._inventory.labels_of(host).get(term.topology_key) for host in hosts)
            if domains := sorted({value for value in values if value is not None}):
                self._rules[term] = Requirement(term.topology_key, "NotIn", tuple(domains))
        return self._rules != before

    def confine(self, pod: Pod, shape: Shape, gang: Sequence[Pod]) -> Shape | Reason:
        """The shape, kept out of the domains from which running pods repel this one."""
        meta = pod.metadata
        repelled = tuple(rule for term, rule in self._rules.items() if term.repels(meta.namespace, meta.labels))
        return shape.also(Demand("another pod's podAntiAffinity", (repelled,))) if repelled else shape
