"""GKE's topology gate: which pods carry it, and how one is pinned to a node for kube-scheduler to bind."""

from msgspec.structs import replace

from berth.translate.objects import names
from berth.translate.objects.core import Affinity, Expression, Named, NodeAffinity, NodeTerm, NodeTerms, PodSpec

GATE = "gke.io/topology-aware-auto-"

_VALUE = "gate-"
"""Makes a valid label value of whatever follows the gate's prefix."""


def is_gated(spec: PodSpec) -> bool:
    return any(each.name.startswith(GATE) for each in spec.scheduling_gates)


def other_gates(spec: PodSpec) -> list[Named]:
    return [each for each in spec.scheduling_gates if not each.name.startswith(GATE)]


def gate_name(spec: PodSpec) -> str | None:
    """What follows the prefix, in the gate that it has or had."""
    own = next((each.name.removeprefix(GATE) for each in spec.scheduling_gates if each.name.startswith(GATE)), None)
    return own or (term.match_expressions[-1].values[0].removeprefix(_VALUE) if (term := _pinned_term(spec)) else None)


def pinned_to(spec: PodSpec) -> str | None:
    return term.match_fields[-1].values[0] if (term := _pinned_term(spec)) else None


def pinned(spec: PodSpec, node: str) -> PodSpec:
    """Lift the gate and require the node. The gate's name goes into the affinity too, which cannot be edited later."""
    mark = Expression(names.PINNED, "NotIn", [f"{_VALUE}{gate_name(spec)}"])
    place = Expression("metadata.name", "In", [node])

    def narrowed(term: NodeTerm) -> NodeTerm:
        return NodeTerm([*term.match_expressions, mark], [*term.match_fields, place])

    # An empty term matches no node, and the API server allows no additions to it.
    terms = [term if term == NodeTerm() else narrowed(term) for term in _terms(spec)] or [narrowed(NodeTerm())]
    return _with(spec, terms, other_gates(spec))


def unpinned(spec: PodSpec) -> PodSpec:
    """As it was before it was pinned."""
    terms = [NodeTerm(term.match_expressions[:-1], term.match_fields[:-1]) for term in _terms(spec)]
    return _with(spec, [term for term in terms if term != NodeTerm()], [Named(f"{GATE}{gate_name(spec)}")])


def _terms(spec: PodSpec) -> list[NodeTerm]:
    required = spec.affinity and spec.affinity.node_affinity and spec.affinity.node_affinity.required
    return required.node_selector_terms if required else []


def _with(spec: PodSpec, terms: list[NodeTerm], gates: list[Named]) -> PodSpec:
    nodes = NodeAffinity(NodeTerms(terms)) if terms else None
    return replace(spec, affinity=replace(spec.affinity or Affinity(), node_affinity=nodes), scheduling_gates=gates)


def _pinned_term(spec: PodSpec) -> NodeTerm | None:
    for term in _terms(spec):
        match term:
            case NodeTerm([*_, Expression(names.PINNED, "NotIn", [_])], [*_, Expression("metadata.name", "In", [_])]):
                return term
    return None
