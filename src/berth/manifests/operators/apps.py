"""Deployments, ReplicaSets and StatefulSets. Their pods are independent."""

from collections.abc import Sequence

from msgspec import field

from berth.manifests.operators.base import Crew, Workload, counted
from berth.manifests.schema import Owner, Part, Template


class _Spec(Part):
    replicas: int = 1
    template: Template = field(default_factory=Template)


class _Replicated(Workload):
    spec: _Spec = field(default_factory=_Spec)

    def crews(self) -> Sequence[Crew]:
        meta, size = self.metadata, counted("spec.replicas", self.spec.replicas)
        owner = Owner("apps/v1", type(self).__name__, meta.name, meta.uid)
        return [Crew(meta.name, "spec.template", self.spec.template, size, owner=owner)]


class ReplicaSet(_Replicated):
    pass


class StatefulSet(_Replicated):
    pass


class Deployment(_Replicated):
    def unwrapped(self) -> ReplicaSet:
        return ReplicaSet(self.metadata, self.spec)
