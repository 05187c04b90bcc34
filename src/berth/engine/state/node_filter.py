"""Which nodes a pod's selectors and tolerations allow, however full they are."""

from collections.abc import Iterable, Iterator, Sequence, Set

import numpy as np

from berth.engine.arrays import Ints, Mask
from berth.model.node_info import NodeInfo
from berth.model.node_rules import CORDON, MAINTENANCE, NODE_NAME, QUARANTINE, NodeRules, Requirement, Taint

_MOST_KEPT = 256
_TITLES = {
    CORDON: "a cordon",
    MAINTENANCE: "a maintenance window that is open",
    QUARANTINE: "a quarantine for rejecting pods, as the node's Events tell",
}


class NodeFilter:
    def __init__(self, nodes: Sequence[NodeInfo]) -> None:
        self._nodes = nodes
        self._tainted: dict[Taint, list[int]] = {}
        for row, node in enumerate(nodes):
            for taint in node.taints:
                self._tainted.setdefault(taint, []).append(row)
        self._labels: dict[str, tuple[dict[str | None, int], Ints]] = {}
        self._domains: dict[str, Ints] = {}
        self._allowed: dict[NodeRules, Mask] = {}

    def with_nodes(self, nodes: Sequence[NodeInfo], relabelled: Set[str]) -> "NodeFilter":
        """For later versions of the same nodes, on which only the labels with these keys have changed."""
        other = NodeFilter(nodes)
        other._labels = {key: numbered for key, numbered in self._labels.items() if key not in relabelled}
        return other

    def allowed(self, rules: NodeRules) -> Mask:
        if (allowed := self._allowed.get(rules)) is None:
            if len(self._allowed) > _MOST_KEPT:
                self._allowed.clear()
            allowed = self._allowed[rules] = self._all(mask for _, mask in self.checks(rules))
        return allowed

    def selected(self, rules: NodeRules) -> Mask:
        """By the pod's nodeSelector and node affinity alone."""
        by_selector = self._all(map(self._passing, rules.selector))
        return by_selector if rules.affinity is None else by_selector & self._any(rules.affinity)

    def checks(self, rules: NodeRules, excused: Mask | bool = False) -> Iterator[tuple[str, Mask]]:
        """Each rule's name, and the nodes that pass it. `excused` nodes pass the node affinity."""
        for requirement in rules.selector:
            wanted = "=" if requirement.operator == "In" else "!="
            yield (
                f"nodeSelector {requirement.key}{wanted}{','.join(requirement.values)}",
                self._passing(requirement),
            )
        if rules.affinity is not None:
            keys = sorted({each.key or "the node's name" for term in rules.affinity for each in term})
            yield f"node affinity{' on ' * bool(keys)}{', '.join(keys[:3])}", self._any(rules.affinity) | excused
        for taint, rows in self._tainted.items():
            if not rules.tolerates(taint):
                untainted = np.ones(len(self._nodes), bool)
                untainted[rows] = False
                yield _TITLES.get(taint, f"the taint {taint.key}"), untainted
        for demand in rules.demands:
            yield demand.title, self._any(demand.alternatives)

    def domains(self, key: str) -> Ints:
        """A number for each node's value of this label, or -1 where it has none."""
        if key not in self._domains:
            if len(self._domains) > _MOST_KEPT:
                self._domains.clear()
            numbers, per_node = self._label(key)
            self._domains[key] = np.where(per_node == numbers.get(None, -1), -1, per_node)
        return self._domains[key]

    def _any(self, alternatives: Iterable[Iterable[Requirement]]) -> Mask:
        matching = np.zeros(len(self._nodes), bool)
        for term in alternatives:
            matching |= self._all(map(self._passing, term))
        return matching

    def _all(self, masks: Iterable[Mask]) -> Mask:
        result = np.ones(len(self._nodes), bool)
        for mask in masks:
            result &= mask
        return result

    def _passing(self, requirement: Requirement) -> Mask:
        numbers, per_node = self._label(requirement.key)
        if requirement.operator in (
            "In",
            "NotIn",
        ):  # The usual cases, and with hostnames there are as many values as nodes.
            passes = np.full(len(numbers), requirement.operator == "NotIn")
            passes[[numbers[value] for value in requirement.values if value in numbers]] = requirement.operator == "In"
        else:
            passes = np.array([requirement.allows(value) for value in numbers], bool)
        return passes[per_node]

    def _label(self, key: str) -> tuple[dict[str | None, int], Ints]:
        """A number for each value that the label has, and each node's number."""
        if key not in self._labels:
            if len(self._labels) > _MOST_KEPT:
                self._labels.clear()
            numbers: dict[str | None, int] = {}
            values = (node.name if key == NODE_NAME else node.labels.get(key) for node in self._nodes)
            per_node = np.array([numbers.setdefault(value, len(numbers)) for value in values], np.int64)
            self._labels[key] = numbers, per_node
        return self._labels[key]
