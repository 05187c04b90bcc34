"""LeaderWorkerSet: a gang for each leader and its workers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from hashlib import sha1
from itertools import groupby
from typing import ClassVar

from msgspec import field

from berth.model.errors import BadInput
from berth.translate.objects.core import Part, Pod, Template
from berth.translate.workloads.operators.base import Exclusive, PodSetSpec, Suspension, Workload, counted, number
from berth.translate.workloads.spec.annotations import MAX_PODS

_PREFIX = "leaderworkerset.sigs.k8s.io/"
_NAME, _GROUP, _WORKER, _GROUP_KEY = (_PREFIX + key for key in ("name", "group-index", "worker-index", "group-key"))
_EXCLUSIVE = _PREFIX + "exclusive-topology"
_SUBGROUP_KEY, _SUBGROUP_EXCLUSIVE = _PREFIX + "subgroup-key", _PREFIX + "subgroup-exclusive-topology"
SIZE, SUBGROUP_SIZE, SUBGROUP_POLICY = (_PREFIX + key for key in ("size", "subgroup-size", "subgroup-policy-type"))


class _SubGroups(Part):
    sub_group_size: int = 0
    sub_group_policy_type: str = ""


class _Templates(Part):
    sub_group_policy: _SubGroups = field(default_factory=_SubGroups)
    size: int = 1
    leader_template: Template | None = None
    worker_template: Template = field(default_factory=Template)


class _Spec(Part):
    replicas: int = 1
    leader_worker_template: _Templates = field(default_factory=_Templates)


class LeaderWorkerSet(Workload):
    KIND: ClassVar = "LeaderWorkerSet"

    spec: _Spec = field(default_factory=_Spec)

    @classmethod
    def owner_of(cls, pod: Pod) -> str | None:
        return pod.metadata.labels.get(_NAME)

    @classmethod
    def gang_of(cls, pod: Pod) -> str | None:
        return f"{cls.owner_of(pod)}-{pod.metadata.labels.get(_GROUP)}"

    @classmethod
    def size_of(cls, pod: Pod) -> int | None:
        return number(pod.metadata.annotations.get(_PREFIX + "size"))

    @property
    def suspended(self) -> bool:
        return self.spec.replicas == 0

    def suspension(self) -> Suspension:
        """It has no suspend field."""
        return Suspension({"replicas": 0}, {"replicas": self.spec.replicas})

    def resumption(self, saved: Mapping[str, object]) -> Mapping[str, object]:
        return {"replicas": saved["replicas"]} if self.suspended and "replicas" in saved else {}

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        size = self.spec.leader_worker_template.size
        counted("spec.replicas", self.spec.replicas, size)
        if size < 1:
            raise BadInput("spec.leaderWorkerTemplate.size: it counts the leader; write 1 or more")
        # In a rolling update there are more groups than the spec has, and old ones keep their old size.
        sizes = {str(group): size for group in range(self.spec.replicas)}
        sizes |= {pod.metadata.labels.get(_GROUP, ""): self.size_of(pod) or size for pod in pods}
        counted("spec.replicas", sum(sizes.values()))
        return [pod_set for group, its_size in sizes.items() for pod_set in self._group(group, its_size)]

    def sort(self, pods: Collection[Pod], pod_sets: Sequence[PodSetSpec]) -> Iterator[tuple[Pod, PodSetSpec | None]]:
        places = {(c.labels[_GROUP], str(c.first_index + n)): c for c in pod_sets for n in range(c.size)}
        return (
            (pod, places.get((pod.metadata.labels.get(_GROUP, ""), pod.metadata.labels.get(_WORKER, ""))))
            for pod in pods
        )

    def _group(self, group: str, size: int) -> Iterator[PodSetSpec]:
        """The leader, then the workers of each subgroup."""
        meta, templates = self.metadata, self.spec.leader_worker_template
        gang = f"{meta.name}-{group}"
        for (is_worker, subgroup), run in groupby(range(size), lambda index: (index > 0, self._subgroup(index, size))):
            indices = list(run)
            own = None if is_worker else templates.leader_template
            keys = {_GROUP_KEY: _digest(f"{meta.namespace}/{gang}")}
            if subgroup is not None:
                keys[_SUBGROUP_KEY] = _digest(f"{gang}/{subgroup}")
            wanted = {_GROUP_KEY: _EXCLUSIVE, _SUBGROUP_KEY: _SUBGROUP_EXCLUSIVE}
            yield PodSetSpec(
                gang,
                f"spec.leaderWorkerTemplate.{'leader' if own else 'worker'}Template",
                own or templates.worker_template,
                len(indices),
                gang,
                first_rank=indices[0],
                labels={_NAME: meta.name, _GROUP: group, _GROUP_KEY: keys[_GROUP_KEY]},
                index_label=_WORKER,
                first_index=indices[0],
                # The workers are made for a leader that exists: by some policies, for one that is bound or ready.
                late_from=0 if is_worker else MAX_PODS,
                annotations=self._annotations(size),
                exclusive=tuple(
                    Exclusive(meta.annotations[annotation], label, keys[label])
                    for label, annotation in wanted.items()
                    if meta.annotations.get(annotation) and label in keys
                ),
            )

    def _annotations(self, size: int) -> dict[str, str]:
        """What the operator writes on pods, and KAI's segments, which the worker template sets for the leader too."""
        templates = self.spec.leader_worker_template
        policy, of_workers = templates.sub_group_policy, templates.worker_template.metadata.annotations
        return {
            SIZE: str(size),
            SUBGROUP_SIZE: str(policy.sub_group_size or ""),
            SUBGROUP_POLICY: policy.sub_group_policy_type,
            **{key: text for key, text in of_workers.items() if key.startswith("kai.scheduler/segment-")},
        }

    def _subgroup(self, index: int, size: int) -> int | None:
        """Where only the workers divide evenly, the leader is an extra in the first, unless it is excluded."""
        policy = self.spec.leader_worker_template.sub_group_policy
        if (each := policy.sub_group_size) < 1 or (index == 0 and policy.sub_group_policy_type == "LeaderExcluded"):
            return None
        return max(0, index - (size % each == 1)) // each


def _digest(name: str) -> str:
    return sha1(name.encode(), usedforsecurity=False).hexdigest()
