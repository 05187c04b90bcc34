"""A pod's required affinity, anti-affinity and spread, read as PodAffinityRules."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from berth.model.affinity import (
    AFFINITY,
    ANTI_AFFINITY,
    SPREAD,
    AffinityTerm,
    PodAffinityRules,
    PodLabels,
    PodSelector,
    SpreadConstraint,
)
from berth.model.errors import BadInput, located, quoted
from berth.model.node_rules import NodeRules, Operator, Requirement, Toleration
from berth.translate.objects.core import REQUIRED, LabelSelector, Pod, PodAffinity, PodTerm, Spread
from berth.translate.objects.selectors import equal_to, is_usable, read_selector
from berth.translate.workloads.spec.node_constraints import node_rules


def has_pod_affinity(pod: Pod) -> bool:
    affinity = pod.spec.affinity
    rules = (affinity.pod_affinity, affinity.pod_anti_affinity) if affinity else ()
    return any(rule and rule.required for rule in rules) or bool(_hard_spreads(pod))


def read_pod_affinity(pod: Pod, pod_labels: PodLabels) -> PodAffinityRules:
    affinity = pod.spec.affinity
    near = _terms(pod, AFFINITY, affinity.pod_affinity if affinity else None)
    with located(f"spec.{SPREAD}"):
        even = tuple(_spread_constraint(pod, spread) for spread in _hard_spreads(pod))
    return PodAffinityRules(pod_labels, near, read_apart(pod), even)


def read_apart(pod: Pod) -> tuple[AffinityTerm, ...]:
    """Its anti-affinity: the only rules that still constrain other pods once it runs."""
    affinity = pod.spec.affinity
    return _terms(pod, ANTI_AFFINITY, affinity.pod_anti_affinity if affinity else None)


def _terms(pod: Pod, name: str, rule: PodAffinity | None) -> tuple[AffinityTerm, ...]:
    if not rule:
        return ()
    with located(f"spec.affinity.{name}.{REQUIRED}"):
        return tuple(AffinityTerm(_selection(pod, term), _key(term.topology_key)) for term in rule.required)


def _selection(pod: Pod, term: PodTerm) -> PodSelector:
    if term.label_selector is None:
        return PodSelector()
    labels = _selector(term.label_selector)
    labels += (*_own_values(pod, term.match_label_keys, "In", labels),)
    labels += (*_own_values(pod, term.mismatch_label_keys, "NotIn", labels),)
    if term.namespace_selector is None:
        return PodSelector(labels, tuple(term.namespaces or [pod.metadata.namespace]))
    return PodSelector(labels, tuple(term.namespaces), _selector(term.namespace_selector))


def _own_values(pod: Pod, keys: list[str], operator: Operator, given: Sequence[Requirement]) -> Iterator[Requirement]:
    """The API server adds these when it stores a pod. The stored values apply, even if the pod is relabelled."""
    merged = {rule.key for rule in given if rule.operator == operator} if pod.metadata.resource_version else ()
    labels = pod.metadata.labels
    return (Requirement(key, operator, (labels[key],)) for key in keys if key in labels and key not in merged)


def _hard_spreads(pod: Pod) -> list[Spread]:
    return [spread for spread in pod.spec.topology_spread_constraints if spread.when_unsatisfiable != "ScheduleAnyway"]


def _spread_constraint(pod: Pod, spread: Spread) -> SpreadConstraint:
    min_domains = 1 if spread.min_domains is None else spread.min_domains
    if min(spread.max_skew, min_domains) < 1:
        raise BadInput(f"{'maxSkew' if spread.max_skew < 1 else 'minDomains'}: give a number from 1")
    pods = PodSelector()
    if spread.label_selector is not None:
        labels = _selector(spread.label_selector)
        labels += (*_own_values(pod, spread.match_label_keys, "In", labels),)
        if labels:  # Here, unlike anywhere else, kube-scheduler takes an empty selector to count nobody.
            pods = PodSelector(labels, (pod.metadata.namespace,))
    return SpreadConstraint(pods, _key(spread.topology_key), spread.max_skew, min_domains, _counted_nodes(pod, spread))


def _counted_nodes(pod: Pod, spread: Spread) -> NodeRules:
    own = node_rules(pod)
    keyed = tuple(Requirement(_key(each.topology_key), "Exists") for each in _hard_spreads(pod))
    rules = NodeRules(keyed, tolerations=(Toleration(),))
    if _honours("nodeAffinityPolicy", spread.node_affinity_policy or "Honor"):
        rules = replace(rules, selector=keyed + equal_to(pod.spec.node_selector), affinity=own.affinity)
    if _honours("nodeTaintsPolicy", spread.node_taints_policy or "Ignore"):
        rules = replace(rules, tolerations=own.tolerations)
    return rules


def _honours(field: str, policy: str) -> bool:
    if policy not in ("Honor", "Ignore"):
        raise BadInput(f"{field}: {quoted(policy)} is unknown; use Honor or Ignore")
    return policy == "Honor"


def _selector(selector: LabelSelector) -> tuple[Requirement, ...]:
    rules = read_selector(selector)
    if bad := next((rule for rule in rules if not is_usable(rule)), None):
        raise BadInput(f"{quoted(bad.key)} has the wrong number of values for {bad.operator}")
    return rules


def _key(topology_key: str) -> str:
    if not topology_key:
        raise BadInput("topologyKey is missing; add the key of a node label")
    return topology_key
