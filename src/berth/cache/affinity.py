"""Gives pods their ties: the rules that they set about other pods, and the badge by which such rules see them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from berth.cache.nodes import NodeCache
from berth.engine.engine import Engine
from berth.model.affinity import Labels, PodAffinityRules, PodLabels, PodSelector
from berth.model.errors import BadInput
from berth.model.gang import PodRequirements
from berth.model.node_info import NodeInfo
from berth.model.node_rules import Taint
from berth.model.reasons import Invalid, Reason
from berth.translate.objects.core import Node, Object, Pod
from berth.translate.workloads.spec.pod_affinity import has_pod_affinity, read_apart, read_pod_affinity


class AffinityCache:
    """No pod has ties until some pod has a rule. From then on all have a badge, with the labels that rules read."""

    def __init__(self, engine: Engine, nodes: NodeCache) -> None:
        self._engine, self._nodes = engine, nodes
        self._namespaces: dict[str, Object] = {}
        self._bound: dict[str, Pod] = {}
        self._in_use = False
        self._keys: set[str] = set()
        self._namespace_keys: set[str] = set()
        self._pod_labels_changed = False
        self._labels_seen = -1
        self._gang: Sequence[Pod] = ()

    def put(self, item: Object) -> None:
        name = item.metadata.name
        before, self._namespaces[name] = self._namespace_labels(name), item
        if self._namespace_labels(name) != before:
            self._refresh_pod_labels()

    def drop(self, item: Object) -> None:
        self._namespaces.pop(item.metadata.name, None)

    def objects(self, kind: type[Object]) -> list[Object]:
        return list(self._namespaces.values())

    def with_affinity(self, pod: Pod, requirements: PodRequirements) -> PodRequirements:
        """The shape under which a bound pod is booked."""
        if apart := read_apart(pod):
            self._learn([term.pods for term in apart])
        return (
            _with_rules(requirements, PodAffinityRules(self._pod_labels(pod), apart=apart))
            if self._in_use
            else requirements
        )

    def add(self, pod: Pod) -> None:
        """A pod is bound, or is being bound. It is told again whenever the pod changes."""
        before, self._bound[pod.identity] = self._bound.get(pod.identity), pod
        if not self._in_use:
            return
        self._update_assignment(pod)
        if before is None:
            self._engine.pod_arrived(PodAffinityRules(self._pod_labels(pod)))
        elif (self._pod_labels(before), _is_leaving(before)) != (self._pod_labels(pod), _is_leaving(pod)):
            self._engine.pods_changed()

    def remove(self, uid: str) -> None:
        if self._bound.pop(uid, None):
            self._engine.pods_changed()

    def refresh(self) -> bool:
        """Whether the shapes of waiting pods have changed since the last call."""
        self._survey_nodes()
        changed, self._pod_labels_changed, self._gang = self._pod_labels_changed, False, ()
        return changed

    def constrain(self, pod: Pod, requirements: PodRequirements, gang: Sequence[Pod]) -> PodRequirements | Reason:
        """The shape under which a pod waits."""
        if gang is not self._gang:  # Its badge must show what any other member's rules read.
            self._gang = gang
            for member in filter(has_pod_affinity, gang):
                with suppress(BadInput):  # That member's own turn reports it.
                    self._learn(_selectors(read_pod_affinity(member, PodLabels(""))))
        if not self._in_use and not has_pod_affinity(pod):
            return requirements
        try:
            affinity = read_pod_affinity(pod, PodLabels(""))
        except BadInput as error:
            return Invalid(pod.metadata.name, str(error))
        self._learn(_selectors(affinity))
        return _with_rules(requirements, replace(affinity, pod_labels=self._pod_labels(pod)))

    def _learn(self, selectors: Sequence[PodSelector]) -> None:
        keys = {rule.key for pods in selectors for rule in pods.labels}
        namespace_keys = {rule.key for pods in selectors for rule in pods.namespace_selector or ()}
        if not (self._in_use and keys <= self._keys and namespace_keys <= self._namespace_keys):
            self._in_use = True
            self._keys |= keys
            self._namespace_keys |= namespace_keys
            self._survey_nodes()
            self._refresh_pod_labels()

    def _refresh_pod_labels(self) -> None:
        self._pod_labels_changed = True
        self._engine.pods_changed()
        for pod in self._bound.values():
            self._update_assignment(pod)

    def _update_assignment(self, pod: Pod) -> None:
        assignment = self._engine.assignment(pod.identity)
        if assignment:
            requirements = _with_rules(
                assignment.requirements, PodAffinityRules(self._pod_labels(pod), apart=read_apart(pod))
            )
            if requirements != assignment.requirements:
                self._engine.set_pod_affinity(pod.identity, requirements)

    def _pod_labels(self, pod: Pod) -> PodLabels:
        meta = pod.metadata
        return PodLabels(meta.namespace, _only(self._keys, meta.labels), self._namespace_labels(meta.namespace))

    def _namespace_labels(self, name: str) -> Labels | None:
        if not self._namespace_keys:
            return ()
        return _only(self._namespace_keys, self._namespaces[name].metadata.labels) if name in self._namespaces else None

    def _survey_nodes(self) -> None:
        if self._in_use and self._labels_seen != self._nodes.relabelled:
            self._labels_seen = self._nodes.relabelled
            others = sorted(self._nodes.items.keys() - self._engine.nodes.keys())
            self._engine.set_other_nodes([_outline(self._nodes.items[name]) for name in others])


@lru_cache(maxsize=4096)
def _with_rules(requirements: PodRequirements, affinity: PodAffinityRules) -> PodRequirements:
    """Like pods share one shape, which makes comparing them cheap."""
    return replace(requirements, affinity=affinity)


def _selectors(affinity: PodAffinityRules) -> list[PodSelector]:
    return [*(term.pods for term in affinity.near + affinity.apart), *(rule.pods for rule in affinity.even)]


def _only(keys: set[str], labels: dict[str, str]) -> Labels:
    return tuple(sorted(item for item in labels.items() if item[0] in keys))


def _is_leaving(pod: Pod) -> bool:
    return bool(pod.metadata.deletion_timestamp)


def _outline(node: Node) -> NodeInfo:
    taints = (
        Taint(each.key, each.value, each.effect) for each in node.spec.taints if each.effect != "PreferNoSchedule"
    )
    return NodeInfo(node.metadata.name, labels=node.metadata.labels, allocatable={}, taints=tuple(taints))
