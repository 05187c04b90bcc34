"""The nodes from which a volume can be reached, or for which a class can make one."""

from collections.abc import Iterator, Mapping

from berth.model.node_rules import DerivedNodeRule, Requirement
from berth.translate.objects.core import NodeTerms
from berth.translate.objects.selectors import is_usable, read_expression, selects
from berth.translate.objects.storage import PersistentVolume, StorageClass
from berth.translate.volumes.claims import Backing

_Alternatives = tuple[tuple[Requirement, ...], ...]

_SUCCESSORS = {
    "failure-domain.beta.kubernetes.io/zone": "topology.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region": "topology.kubernetes.io/region",
}
_ZONE_LABELS = (*_SUCCESSORS, *_SUCCESSORS.values())
_NO_ZONE = tuple(Requirement(key, "DoesNotExist") for key in _ZONE_LABELS)


def reach(backing: Backing) -> Iterator[DerivedNodeRule]:
    """The titles name no claim, so that members with a claim each still have equal requirements."""
    source, field = backing.source, backing.mount.field
    if isinstance(source, StorageClass):
        if source.allowed_topologies:
            yield DerivedNodeRule(f"allowedTopologies of StorageClass {source.metadata.name}", _allowed(source))
        return
    if source.spec.node_affinity.required:
        yield DerivedNodeRule(
            f"the volume's node affinity, for {field}", affinity_terms(source.spec.node_affinity.required)
        )
    for alternatives in _zones(source):
        yield DerivedNodeRule(f"the volume's zone labels, for {field}", alternatives)


def reaches(backing: Backing, labels: Mapping[str, str]) -> bool:
    return all(any(selects(term, labels) for term in demand.alternatives) for demand in reach(backing))


def affinity_terms(required: NodeTerms) -> _Alternatives:
    """Kubernetes matches a volume against a node's labels alone, and skips `matchFields`."""
    terms = (term for term in required.node_selector_terms if term.match_expressions or term.match_fields)
    read = (tuple(map(read_expression, term.match_expressions)) for term in terms)
    return tuple(term for term in read if all(map(is_usable, term)))


def _allowed(storage_class: StorageClass) -> _Alternatives:
    return tuple(
        tuple(Requirement(label.key, "In", tuple(label.values)) for label in term.match_label_expressions)
        for term in storage_class.allowed_topologies
        if term.match_label_expressions
    )


def _zones(volume: PersistentVolume) -> Iterator[_Alternatives]:
    """A node with no such label at all passes, since a cluster of one zone may not label it."""
    for key in _ZONE_LABELS:
        if text := volume.metadata.labels.get(key):
            zones = tuple(text.split("__"))
            alternatives = [_NO_ZONE, (Requirement(key, "In", zones),)]
            if key in _SUCCESSORS:
                alternatives.append((Requirement(key, "DoesNotExist"), Requirement(_SUCCESSORS[key], "In", zones)))
            yield tuple(alternatives)
