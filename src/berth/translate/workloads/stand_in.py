"""Stand-ins: pods that never run, and that say in Kubernetes' own fields which nodes an autoscaler should add."""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from itertools import chain, islice, product
from typing import Any

import msgspec

from berth.model.gang import DeviceRequest, PodRequirements
from berth.model.node_info import ATTACHABLE
from berth.model.node_rules import NODE_NAME, NodeRules, Requirement
from berth.translate.nodes.node_pools import Term
from berth.translate.nodes.tpu_shapes import LONE_HOST, SLICE
from berth.translate.nodes.vendors import NVIDIA, vendor_of
from berth.translate.objects.core import REQUIRED, Pod, PodTerm
from berth.translate.objects.selectors import read_selector, selects
from berth.translate.workloads.spec.gpu_claim import CLAIMS_GPUS

SCHEDULER = "berth-stand-in"
"""No scheduler answers to this name."""

SHAPE = "scheduler.berth.dev/stand-in"
"""A label, with the same value on stand-ins that are alike."""

_MOST_TERMS = 64
_HOST = "kubernetes.io/hostname"


class Shape:
    """All that like stand-ins have in common."""

    def __init__(self, spec: dict[str, Any], labels: dict[str, str] | None = None) -> None:
        self._spec, self._labels = spec, labels or {}
        self.name = sha256(msgspec.json.encode(spec, order="sorted")).hexdigest()[:10]

    def manifest(self, name: str) -> dict[str, Any]:
        labels = {**self._labels, SHAPE: self.name}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": self._spec}


def is_stand_in(item: object) -> bool:
    return isinstance(item, Pod) and item.spec.scheduler_name == SCHEDULER


def for_a_pod(pod: Pod, requirements: PodRequirements, nodes: Sequence[Sequence[Term]]) -> Shape | None:
    """It asks a device plugin for the GPUs. Its node must match a term of each of `nodes`; None if no new node can."""
    amounts = {name: f"{amount}m" if name == "cpu" else str(amount) for name, amount in requirements.requests}
    amounts = {name: text for name, text in amounts.items() if name != "pods" and not name.startswith(ATTACHABLE)}
    amounts |= {_resource(each): str(each.count) for each in requirements.gpus.split() if each.count}
    ports = [
        {"containerPort": each.number, "hostPort": each.number, "protocol": each.protocol, "hostIP": each.address}
        for each in requirements.ports
    ]
    if not (spec := _spec(pod, requirements.rules, nodes, {"resources": {"limits": amounts}, "ports": ports})):
        return None
    if requirements.affinity and (own := pod.spec.affinity):
        for key, rule in (("podAffinity", own.pod_affinity), ("podAntiAffinity", own.pod_anti_affinity)):
            terms = (_pod_terms(pod, term, key == "podAffinity") for term in (rule.required if rule else ()))
            spec["affinity"][key] = {REQUIRED: list(chain.from_iterable(terms))}
    return Shape(spec)


def for_a_node(pod: Pod, rules: NodeRules, nodes: Sequence[Sequence[Term]]) -> Shape | None:
    """An agent's node has no GPU that an autoscaler can count, so this asks for a node on which no GPU is in use."""
    if not (spec := _spec(pod, rules, nodes, {})):
        return None
    label = {CLAIMS_GPUS: "true"}
    apart = {"topologyKey": _HOST, "labelSelector": {"matchLabels": label}, "namespaceSelector": {}}
    spec["affinity"]["podAntiAffinity"] = {REQUIRED: [apart]}
    return Shape(spec, label)


def _spec(pod: Pod, rules: NodeRules, nodes: Sequence[Sequence[Term]], container: dict[str, Any]) -> dict[str, Any]:
    own = [[rules.selector], [()] if rules.affinity is None else rules.affinity]
    choices = [*own, *(each.alternatives for each in rules.demands), *filter(None, nodes)]
    combined = (dict.fromkeys(chain(*terms)) for terms in product(*(list(_for_new_nodes(each)) for each in choices)))
    if not (terms := list(dict.fromkeys(map(tuple, islice(combined, _MOST_TERMS))))):
        return {}
    written = [{"matchExpressions": [each._asdict() for each in term]} for term in terms]
    tolerations = [
        {"key": each.key, "effect": each.effect, "operator": "Exists" if each.value is None else "Equal"}
        | ({"value": each.value} if each.value else {})
        for each in rules.tolerations
    ]
    return {
        "schedulerName": SCHEDULER,
        # cluster-autoscaler adds no node for a priority below its cutoff.
        "priorityClassName": pod.spec.priority_class_name,
        "automountServiceAccountToken": False,
        "affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": written}}} if all(terms) else {},
        "tolerations": tolerations,
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [
            {
                "name": "stand-in",
                "image": "stand-in.invalid/none",
                "imagePullPolicy": "Never",
                "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
                **container,
            }
        ],
    }


def _for_new_nodes(terms: Iterable[Term]) -> Iterator[Term]:
    """Without the terms that name a node, and the labels that nodes have only in Berth's own view."""

    def is_real(each: Requirement) -> bool:
        return each.key not in (NODE_NAME, _HOST, SLICE, LONE_HOST) and " " not in each.key

    for term in terms:
        if not any(each.key in (NODE_NAME, _HOST) and each.operator == "In" for each in term):
            yield tuple(filter(is_real, term))


def _pod_terms(pod: Pod, term: PodTerm, attracts: bool) -> Iterator[dict[str, Any]]:
    """A stand-in is in another namespace and lacks the pod's labels, so the other stand-ins play the pod's gang."""
    is_own = term.label_selector is not None and selects(read_selector(term.label_selector), pod.metadata.labels)
    if is_own:
        yield {"topologyKey": term.topology_key, "labelSelector": {}, "matchLabelKeys": [SHAPE]}
    if not (is_own and attracts):
        anywhere_else = term.namespaces or term.namespace_selector is not None
        namespaces = term.namespaces if anywhere_else else [pod.metadata.namespace]
        yield msgspec.to_builtins(PodTerm(term.topology_key, term.label_selector, namespaces, term.namespace_selector))


def _resource(request: DeviceRequest) -> str:
    name = request.classes[0].name if request.classes else NVIDIA.resource
    vendor = vendor_of(name)
    return vendor.resource if vendor and name == vendor.driver else name
