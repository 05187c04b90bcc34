"""The PodGangs and pods that Grove would make of a PodCliqueSet."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import field

from berth.model.errors import BadInput, located, quoted
from berth.plan.manifests import Catalogue, Manifest, NotPlanned, describes_pods
from berth.translate.objects.core import Object, Part
from berth.translate.objects.decode import from_document
from berth.translate.workloads.operators.base import counted
from berth.translate.workloads.operators.grove import API_VERSION, CLIQUE, GANG, POD_INDEX, PodGang

KIND = "grove.io", "PodCliqueSet"
TOPOLOGIES = {
    ("grove.io", "ClusterTopologyBinding"): "clustertopologybindings",
    ("grove.io", "ClusterTopology"): "clustertopologies",
}

_WELL_KNOWN = {
    "host": "kubernetes.io/hostname",
    "zone": "topology.kubernetes.io/zone",
    "region": "topology.kubernetes.io/region",
}


class _Pack(Part):
    required: str = ""
    preferred: str = ""


class _Constraint(Part):
    topology_name: str = ""
    pack: _Pack = field(default_factory=_Pack)
    pack_domain: str = ""


class _Scope(Part):
    """The whole set, a scaling group or a clique."""

    name: str = ""
    topology_constraint: _Constraint | None = None
    resource_sharing: list[Manifest] = []


class _CliqueSpec(Part):
    pod_spec: Manifest
    replicas: int = 1
    min_available: int | None = None


class _Clique(_Scope, kw_only=True):
    spec: _CliqueSpec
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}

    @property
    def size(self) -> int:
        return self.spec.replicas or 1


class _ScalingGroup(_Scope):
    clique_names: list[str] = []
    replicas: int = 1
    min_available: int = 1


class _Template(_Scope, kw_only=True):
    cliques: list[_Clique]
    pod_clique_scaling_groups: list[_ScalingGroup] = []
    priority_class_name: str = ""


class _Spec(Part):
    template: _Template
    replicas: int | None = None


class _Set(Object, kw_only=True):
    spec: _Spec


class _Level(Part):
    domain: str
    key: str


class _Levels(Part):
    levels: list[_Level]


class _Topology(Object, kw_only=True):
    spec: _Levels


class _Gang(NamedTuple):
    name: str
    constraint: _Constraint | None
    cliques: dict[str, _Clique]
    """By the name of the PodClique."""
    groups: list[tuple[str, _Constraint | None, list[str]]]
    """The replicas of scaling groups in it, each with the names of its PodCliques."""


def children(manifest: Manifest, catalogue: Catalogue) -> Iterator[Manifest]:
    owner = from_document(manifest, _Set)
    meta, template = owner.metadata, owner.spec.template
    _check(owner.spec)
    if owner.spec.replicas is None:
        raise NotPlanned("Grove makes no pods without spec.replicas; set it")
    keys = _label_keys(template, catalogue)

    def packed(constraint: _Constraint | None) -> Manifest:
        rule = constraint or _Constraint()
        domains = {"required": rule.pack.required or rule.pack_domain, "preferred": rule.pack.preferred}
        if unknown := next((domain for domain in domains.values() if domain and domain not in keys), None):
            raise NotPlanned(
                f"nothing in the input says which node label is its {quoted(unknown)}; "
                "add `kubectl get clustertopologybindings -o yaml`"
            )
        return {"topologyConstraint": {"packConstraint": {how: keys[each] for how, each in domains.items() if each}}}

    for replica in range(owner.spec.replicas):
        for gang in _gangs(f"{meta.name}-{replica}", template):
            groups = [
                {"name": name, "minReplicas": each.spec.min_available or each.size, **packed(each.topology_constraint)}
                for name, each in gang.cliques.items()
            ]
            configs = [{"name": name, "podGroupNames": inside, **packed(rule)} for name, rule, inside in gang.groups]
            spec = {"podgroups": groups, "topologyConstraintGroupConfigs": configs, **packed(gang.constraint)}
            yield {
                "apiVersion": API_VERSION,
                "kind": PodGang.KIND,
                "metadata": {"name": gang.name, "labels": meta.labels, "annotations": meta.annotations},
                "spec": {**spec, "priorityClassName": template.priority_class_name},
            }
            yield from _pods(gang)


def _check(spec: _Spec) -> None:
    template = spec.template
    sizes = {each.name: counted(f"clique {quoted(each.name)}: replicas", each.size) for each in template.cliques}
    if not describes_pods([each.spec.pod_spec for each in template.cliques]):
        raise BadInput("spec.template.cliques: there is no container; check the spelling and the indentation")
    for position, group in enumerate(template.pod_clique_scaling_groups):
        with located(f"spec.template.podCliqueScalingGroups[{position}]"):
            if not group.clique_names or not sizes.keys() >= set(group.clique_names):
                raise BadInput(f"cliqueNames: name one or more of {', '.join(map(quoted, sizes))}")
            if not 1 <= group.min_available <= group.replicas:
                raise BadInput(f"minAvailable: {group.min_available} will not do; write a number from 1 to replicas")
            sizes |= {name: counted("replicas", group.replicas, sizes[name]) for name in group.clique_names}
    counted("spec.replicas", spec.replicas or 0, sum(sizes.values()))
    if any(each.resource_sharing for each in _scopes(template)):
        raise NotPlanned("Berth does not read resourceSharing; remove it to plan the rest")


def _scopes(template: _Template) -> list[_Scope]:
    return [template, *template.pod_clique_scaling_groups, *template.cliques]


def _label_keys(template: _Template, catalogue: Catalogue) -> dict[str, str]:
    """By Grove's name for a domain. A set can name only one topology, and the input's only one needs no naming."""
    named = {rule.topology_name for each in _scopes(template) if (rule := each.topology_constraint)} - {""}
    kinds = [kind for _, kind in TOPOLOGIES]
    given = {name: each for (kind, _, name), each in catalogue.items() if kind in kinds}
    found = {name: each for name, each in given.items() if name in named or not named}
    if len(found) != 1:
        return _WELL_KNOWN
    ((name, topology),) = found.items()
    with located(f"{topology['kind']} {quoted(name)}"):
        return {level.domain: level.key for level in from_document(topology, _Topology).spec.levels}


def _gangs(name: str, template: _Template) -> list[_Gang]:
    """One for a replica of the set, and one for each replica of a scaling group above its minimum."""
    by_name, groups = {each.name: each for each in template.cliques}, template.pod_clique_scaling_groups
    grouped = {clique for group in groups for clique in group.clique_names}
    alone = {f"{name}-{each.name}": each for each in template.cliques if each.name not in grouped}
    gangs = [base := _Gang(name, template.topology_constraint, alone, [])]
    for group in groups:
        for replica in range(group.replicas):
            prefix = f"{name}-{group.name}-{replica}"
            cliques = {f"{prefix}-{each}": by_name[each] for each in group.clique_names}
            if replica < group.min_available:
                base.cliques.update(cliques)
                base.groups.append((prefix, group.topology_constraint, list(cliques)))
            else:
                constraint = group.topology_constraint or template.topology_constraint
                gangs.append(_Gang(f"{name}-{group.name}-{replica - group.min_available}", constraint, cliques, []))
    return gangs


def _pods(gang: _Gang) -> Iterator[Manifest]:
    for name, clique in gang.cliques.items():
        for index in range(clique.size):
            labels = {**clique.labels, GANG: gang.name, CLIQUE: name, POD_INDEX: str(index)}
            meta = {"name": f"{name}-{index}", "labels": labels, "annotations": clique.annotations}
            yield {"apiVersion": "v1", "kind": "Pod", "metadata": meta, "spec": clique.spec.pod_spec}
