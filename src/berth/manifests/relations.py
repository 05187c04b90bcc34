"""The required anti-affinity of running pods, as rules for those that wait."""

from collections import Counter
from dataclasses import replace

from berth.manifests.constraints import Repulsion, repulsions
from berth.manifests.inventory import Inventory
from berth.manifests.schema import Pod
from berth.model.gang import Shape
from berth.model.rules import Requirement


class Repellers:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self._pods: dict[str, tuple[str, tuple[Repulsion, ...]]] = {}
        self._hosts: dict[Repulsion, Counter[str]] = {}
        self._rules: dict[Repulsion, Requirement] = {}
        self._outdated = False
        self._labels_seen = 0

    def add(self, pod: Pod) -> None:
        if pod.identity not in self._pods and (terms := repulsions(pod)):
            self._pods[pod.identity] = pod.spec.node_name, terms
            for term in terms:
                self._hosts.setdefault(term, Counter())[pod.spec.node_name] += 1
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

    def confine(self, pod: Pod, shape: Shape) -> Shape:
        """The shape, kept out of the domains from which running pods repel this one."""
        meta = pod.metadata
        repelled = tuple(rule for term, rule in self._rules.items() if term.repels(meta.namespace, meta.labels))
        return replace(shape, rules=replace(shape.rules, repelled=repelled)) if repelled else shape
