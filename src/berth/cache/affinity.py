"""Adds to pods' requirements their affinity and spread rules, and the labels that other pods' rules select on."""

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
    """It does nothing until some pod has a rule. From then on, every pod carries the labels that any rule reads."""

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
        """A bound pod's requirements, with its labels and its anti-affinity."""
        if apart := read_apart(pod):
            self._track_label_keys([term.pods for term in apart])
        return (
            _with_rules(requirements, PodAffinityRules(self._pod_labels(pod), apart=apart))
            if self._in_use
            else requirements
        )

    def add(self, pod: Pod) -> None:
        """Record a pod that is bound or being bound. Called again at each update of the pod."""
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
        """Whether the requirements of pending pods have changed since the last call."""
        self._sync_unmanaged_nodes()
        changed, self._pod_labels_changed, self._gang = self._pod_labels_changed, False, ()
        return changed

    def constrain(self, pod: Pod, requirements: PodRequirements, gang: Sequence[Pod]) -> PodRequirements | Reason:
        """A pending pod's requirements, with its labels and all its rules."""
        if gang is not self._gang:  # The pod must carry the labels that any other member's rules read.
            self._gang = gang
            for member in filter(has_pod_affinity, gang):
                with suppress(BadInput):  # It is reported when that member is constrained.
                    self._track_label_keys(_selectors(read_pod_affinity(member, PodLabels(""))))
        if not self._in_use and not has_pod_affinity(pod):
            return requirements
        try:
            affinity = read_pod_affinity(pod, PodLabels(""))
        except BadInput as error:
            return Invalid(pod.metadata.name, str(error))
        self._track_label_keys(_selectors(affinity))
        return _with_rules(requirements, replace(affinity, pod_labels=self._pod_labels(pod)))

    def _track_label_keys(self, selectors: Sequence[PodSelector]) -> None:
        keys = {rule.key for pods in selectors for rule in pods.labels}
        namespace_keys = {rule.key for pods in selectors for rule in pods.namespace_selector or ()}
        if not (self._in_use and keys <= self._keys and namespace_keys <= self._namespace_keys):
            self._in_use = True
            self._keys |= keys
            self._namespace_keys |= namespace_keys
            self._sync_unmanaged_nodes()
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

    def _sync_unmanaged_nodes(self) -> None:
        if self._in_use and self._labels_seen != self._nodes.relabelled:
            self._labels_seen = self._nodes.relabelled
            others = sorted(self._nodes.items.keys() - self._engine.nodes.keys())
            self._engine.set_other_nodes([_labels_and_taints(self._nodes.items[name]) for name in others])


@lru_cache(maxsize=4096)
def _with_rules(requirements: PodRequirements, affinity: PodAffinityRules) -> PodRequirements:
    """Cached so that identical pods share one object, which makes comparing them cheap."""
    return replace(requirements, affinity=affinity)


def _selectors(affinity: PodAffinityRules) -> list[PodSelector]:
    return [*(term.pods for term in affinity.near + affinity.apart), *(rule.pods for rule in affinity.even)]


def _only(keys: set[str], labels: dict[str, str]) -> Labels:
    return tuple(sorted(item for item in labels.items() if item[0] in keys))


def _is_leaving(pod: Pod) -> bool:
    return bool(pod.metadata.deletion_timestamp)


def _labels_and_taints(node: Node) -> NodeInfo:
    taints = (
        Taint(each.key, each.value, each.effect) for each in node.spec.taints if each.effect != "PreferNoSchedule"
    )
    return NodeInfo(node.metadata.name, labels=node.metadata.labels, allocatable={}, taints=tuple(taints))
