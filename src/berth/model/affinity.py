"""The rules by which a pod's place depends on where other pods are."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from berth.model.node_rules import NodeRules, Requirement
from berth.model.reasons import Reason

HOSTNAME = "kubernetes.io/hostname"
NAMESPACE_NAME = "kubernetes.io/metadata.name"

AFFINITY, ANTI_AFFINITY, SPREAD = "podAffinity", "podAntiAffinity", "topologySpreadConstraints"

Labels = tuple[tuple[str, str], ...]


class PodLabels(NamedTuple):
    """What selections can see of a pod."""

    namespace: str
    labels: Labels = ()
    """Only those that some selection reads, so that pods stay alike."""
    namespace_labels: Labels | None = None
    """None if the Namespace has not been seen."""


class PodSelector(NamedTuple):
    """A set of pods. By default it is empty."""

    labels: tuple[Requirement, ...] = ()
    namespaces: tuple[str, ...] = ()
    namespace_selector: tuple[Requirement, ...] | None = None

    def has(self, pod_labels: PodLabels, if_unsure: bool = False) -> bool:
        labels = dict(pod_labels.labels)
        return all(rule.allows(labels.get(rule.key)) for rule in self.labels) and self._covers(pod_labels, if_unsure)

    def _covers(self, pod_labels: PodLabels, if_unsure: bool) -> bool:
        if pod_labels.namespace in self.namespaces or self.namespace_selector is None:
            return pod_labels.namespace in self.namespaces
        labels = {**dict(pod_labels.namespace_labels or ()), NAMESPACE_NAME: pod_labels.namespace}
        return all(
            if_unsure
            if pod_labels.namespace_labels is None and rule.key != NAMESPACE_NAME
            else rule.allows(labels.get(rule.key))
            for rule in self.namespace_selector
        )


class AffinityTerm(NamedTuple):
    pods: PodSelector
    key: str
    """The node label whose values are the domains."""


class SpreadConstraint(NamedTuple):
    """No domain may have more than `skew` of these pods beyond the emptiest."""

    pods: PodSelector
    key: str
    skew: int
    min_domains: int
    """With fewer domains, the emptiest is taken to have none."""
    nodes: NodeRules
    """The nodes that count."""


@dataclass(frozen=True)
class PodAffinityRules:
    pod_labels: PodLabels
    near: tuple[AffinityTerm, ...] = ()
    apart: tuple[AffinityTerm, ...] = ()
    even: tuple[SpreadConstraint, ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.pod_labels, self.near, self.apart, self.even))

    @property
    def fields(self) -> tuple[str, ...]:
        """The kinds of rule that the pod itself sets."""
        rules = {AFFINITY: self.near, ANTI_AFFINITY: self.apart, SPREAD: self.even}
        return tuple(name for name, some in rules.items() if some)

    def follows(self, other: "PodAffinityRules") -> bool:
        """One pod has to satisfy all of its affinity terms."""
        return bool(self.near) and all(term.pods.has(other.pod_labels) for term in self.near)

    def shuns(self, other: "PodAffinityRules") -> list[str]:
        """The keys of the domains that it will not share with the other."""
        return [term.key for term in self.apart if term.pods.has(other.pod_labels, if_unsure=True)]


@dataclass(frozen=True)
class NoAffinityTarget(Reason):
    code = "NobodyToFollow"

    def __str__(self) -> str:
        return f"Its {AFFINITY} selects no pod that is on a node, nor any that could go first."


@dataclass(frozen=True)
class AffinityNodesFull(Reason):
    code = "TiedToFullNodes"
    cause: Reason

    def __str__(self) -> str:
        return f"{self.cause} Its {AFFINITY} allows only nodes that already run the pods that it selects."


@dataclass(frozen=True)
class AffinityUnmet(Reason):
    code = "TiesUnmet"
    more_nodes_would_help = True
    pods: int
    fields: tuple[str, ...]
    level: str | None
    gave_up: bool

    def __str__(self) -> str:
        where = f" in one {self.level}" if self.level else ""
        limit = " before the search reached its limit" if self.gave_up else ""
        rules = " and ".join(self.fields)
        return f"The gang's {self.pods} pods found no place{where} that keeps their {rules}{limit}."
