"""Deployments, ReplicaSets and StatefulSets. Their pods are independent."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from msgspec import field

from berth.manifests.operators.base import Crew, Workload, counted
from berth.manifests.schema import Object, Owner, Part, Pod, Template, from_document


class _Ordinals(Part):
    start: int = 0


class _Spec(Part):
    replicas: int = 1
    template: Template = field(default_factory=Template)
    ordinals: _Ordinals = field(default_factory=_Ordinals)
    volume_claim_templates: list[dict[str, Any]] = []


class _Replicated(Workload):
    spec: _Spec = field(default_factory=_Spec)

    def crews(self, pods: Collection[Pod] = ()) -> Sequence[Crew]:
        meta, size = self.metadata, counted("spec.replicas", self.spec.replicas)
        owner = Owner("apps/v1", type(self).__name__, meta.name, meta.uid)
        return [Crew(meta.name, "spec.template", self.spec.template, size, owner=owner)]


class ReplicaSet(_Replicated):
    pass


class StatefulSet(_Replicated):
    def crews(self, pods: Collection[Pod] = ()) -> Sequence[Crew]:
        (crew,) = super().crews()
        claims = tuple(from_document(each, Object).metadata.name for each in self.spec.volume_claim_templates)
        return [
            replace(
                crew, index_label="apps.kubernetes.io/pod-index", first_index=self.spec.ordinals.start, claims=claims
            )
        ]


class Deployment(_Replicated):
    def unwrapped(self) -> ReplicaSet:
        return ReplicaSet(self.metadata, self.spec)
