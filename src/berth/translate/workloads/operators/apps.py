"""Deployments, ReplicaSets and StatefulSets. Their pods are independent."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import ClassVar

from msgspec import field

from berth.translate.objects.core import Owner, Part, Pod, Template
from berth.translate.objects.storage import ClaimTemplate, PersistentVolumeClaim
from berth.translate.workloads.operators.base import PodSetSpec, Workload, counted

MUST_BE_PARALLEL = (
    "spec.podManagementPolicy must be Parallel for a gang, or each pod is created only once the last is ready; "
    "set it, and create the StatefulSet again"
)


class _Ordinals(Part):
    start: int = 0


class _Spec(Part):
    replicas: int = 1
    template: Template = field(default_factory=Template)
    ordinals: _Ordinals = field(default_factory=_Ordinals)
    pod_management_policy: str = "OrderedReady"
    volume_claim_templates: list[ClaimTemplate] = []


class _Replicated(Workload):
    spec: _Spec = field(default_factory=_Spec)

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        meta, size = self.metadata, counted("spec.replicas", self.spec.replicas)
        owner = Owner("apps/v1", self.KIND, meta.name, meta.uid)
        return [PodSetSpec(meta.name, "spec.template", self.spec.template, size, owner=owner)]


class ReplicaSet(_Replicated):
    KIND: ClassVar = "ReplicaSet"


class StatefulSet(_Replicated):
    KIND: ClassVar = "StatefulSet"

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        (pod_set,) = super().pod_sets()
        claims = tuple(each.metadata.name for each in self.spec.volume_claim_templates)
        return [
            replace(
                pod_set, index_label="apps.kubernetes.io/pod-index", first_index=self.spec.ordinals.start, claims=claims
            )
        ]

    @property
    def starts_in_order(self) -> bool:
        """Whether its controller waits for each pod to be ready before it creates the next."""
        return self.spec.pod_management_policy != "Parallel" and self.spec.replicas > 1

    def claims_for(self, pods: Iterable[Pod]) -> Iterator[PersistentVolumeClaim]:
        """As its controller would create them."""
        for pod, template in product(pods, self.spec.volume_claim_templates):
            yield template.claim(f"{template.metadata.name}-{pod.metadata.name}", self.metadata.namespace)


class Deployment(_Replicated):
    KIND: ClassVar = "Deployment"

    def unwrapped(self) -> ReplicaSet:
        return ReplicaSet(self.metadata, self.spec)
