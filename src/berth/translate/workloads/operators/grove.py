"""Grove's PodGang. Grove makes one for each replica of a PodCliqueSet, and copies the set's annotations to it."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

from msgspec import field

from berth.translate.objects.core import Named, Part, Pod, Template
from berth.translate.workloads.operators.base import PodSetSpec, Workload, counted
from berth.translate.workloads.operators.interchangeable import bound_pods_first
from berth.translate.workloads.spec.annotations import Subgroup

API_VERSION = "scheduler.grove.io/v1alpha1"
GANG, CLIQUE, POD_INDEX = (f"grove.io/{key}" for key in ("podgang", "podclique", "podclique-pod-index"))


class _Pack(Part):
    """Keys of node labels."""

    required: str | None = None
    preferred: str | None = None


class _Constraint(Part):
    pack_constraint: _Pack = field(default_factory=_Pack)


class _Packed(Named):
    topology_constraint: _Constraint = field(default_factory=_Constraint)


class _Group(_Packed):
    """The pods of the PodClique of the same name."""

    min_replicas: int = 0
    pod_references: list[Named] = []


class _Groups(_Packed):
    pod_group_names: list[str] = []


class _Spec(_Packed):
    podgroups: list[_Group] = []
    topology_constraint_group_configs: list[_Groups] = []
    priority_class_name: str = ""


class PodGang(Workload):
    KIND: ClassVar = "PodGang"

    spec: _Spec = field(default_factory=_Spec)

    @classmethod
    def owner_of(cls, pod: Pod) -> str | None:
        return pod.metadata.labels.get(GANG)

    gang_of = owner_of

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        """Each group's minimum, then the pods above those. It has no templates, so a pod stands for its group."""
        name = self.metadata.name
        present = Counter(map(_clique_of, pods))
        templates = {_clique_of(pod): Template(spec=pod.spec) for pod in pods}
        needed: list[PodSetSpec] = []
        optional: list[PodSetSpec] = []
        rank = 0
        for position, group in enumerate(self.spec.podgroups):
            where, template = f"spec.podgroups[{position}]", templates.get(group.name, Template())
            size = max(group.min_replicas, len(group.pod_references), present[group.name])
            subgroups = tuple(self._subgroups(group))
            # An optional pod is placed by itself, and would not be kept with the others.
            least = size if any(each.require for each in subgroups) else group.min_replicas
            counted(where, rank + counted(f"{where}.minReplicas", least))
            pod_set = PodSetSpec(group.name, where, template, least, name, rank, index_label=POD_INDEX)
            pod_set = replace(pod_set, subgroups=subgroups, ignored=tuple(self._ignored(group, template, least)))
            needed.append(pod_set)
            optional.append(replace(pod_set, size=size - least, gang=None, first_index=least, subgroups=()))
            rank += least
        gang = name if rank else None
        for position, pod_set in enumerate(optional):
            optional[position] = replace(pod_set, first_rank=rank, optional_in=gang)
            rank += pod_set.size
        return [pod_set for pod_set in (*needed, *optional) if pod_set.size]

    def sort(self, pods: Collection[Pod], pod_sets: Sequence[PodSetSpec]) -> Iterator[tuple[Pod, PodSetSpec | None]]:
        return bound_pods_first(pods, pod_sets, POD_INDEX, lambda pod, each: each.name == _clique_of(pod))

    def _subgroups(self, group: _Group) -> Iterator[Subgroup]:
        """Outermost first."""
        around = (each for each in self.spec.topology_constraint_group_configs if group.name in each.pod_group_names)
        for scope in (self.spec, *around, group):
            pack = scope.topology_constraint.pack_constraint
            if pack.required or pack.preferred:
                yield Subgroup(pack.required, pack.preferred, name=scope.name or self.metadata.name)

    def _ignored(self, group: _Group, template: Template, least: int) -> Iterator[str]:
        if self.spec.priority_class_name not in ("", template.spec.priority_class_name):
            yield "spec.priorityClassName: set priorityClassName in each clique's podSpec"
        if least > group.min_replicas:
            yield f"minAvailable of {group.name}: pods that must share a domain start together"


def _clique_of(pod: Pod) -> str | None:
    return pod.metadata.labels.get(CLIQUE)
