"""LeaderWorkerSet: a gang for each leader and its workers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from hashlib import sha1
from typing import ClassVar

from msgspec import field

from berth.manifests.operators.base import Crew, Exclusive, Workload, counted
from berth.manifests.schema import Part, Pod, Template
from berth.model.errors import BadInput

_PREFIX = "leaderworkerset.sigs.k8s.io/"
_NAME, _GROUP, _WORKER, _GROUP_KEY = (_PREFIX + key for key in ("name", "group-index", "worker-index", "group-key"))
_EXCLUSIVE = _PREFIX + "exclusive-topology"


class _Templates(Part):
    size: int = 1
    leader_template: Template | None = None
    worker_template: Template = field(default_factory=Template)


class _Spec(Part):
    replicas: int = 1
    leader_worker_template: _Templates = field(default_factory=_Templates)


class LeaderWorkerSet(Workload):
    MARKS: ClassVar = (_GROUP,)

    spec: _Spec = field(default_factory=_Spec)

    @classmethod
    def owner_of(cls, pod: Pod) -> str | None:
        return pod.metadata.labels.get(_NAME)

    @classmethod
    def gang_of(cls, pod: Pod) -> str | None:
        return f"{cls.owner_of(pod)}-{pod.metadata.labels.get(_GROUP)}"

    def crews(self) -> Sequence[Crew]:
        counted("spec.replicas", self.spec.replicas, self.spec.leader_worker_template.size)
        if self.spec.leader_worker_template.size < 1:
            raise BadInput("spec.leaderWorkerTemplate.size: it counts the leader; write 1 or more")
        return [crew for group in range(self.spec.replicas) for crew in self._group(str(group))]

    def sort(self, pods: Collection[Pod], crews: Sequence[Crew]) -> Iterator[tuple[Pod, Crew | None]]:
        groups = {
            leader.labels[_GROUP]: (leader, workers) for leader, workers in zip(crews[::2], crews[1::2], strict=True)
        }
        for pod in pods:
            labels = pod.metadata.labels
            if (group := labels.get(_GROUP, "")) not in groups:  # A rolling update runs more groups than the spec has.
                groups[group] = self._group(group)
            yield pod, groups[group][labels.get(_WORKER) != "0"]

    def _group(self, group: str) -> tuple[Crew, Crew]:
        meta, templates = self.metadata, self.spec.leader_worker_template
        gang = f"{meta.name}-{group}"
        group_key = sha1(f"{meta.namespace}/{gang}".encode(), usedforsecurity=False).hexdigest()
        labels = {_NAME: meta.name, _GROUP: group, _GROUP_KEY: group_key}
        key = meta.annotations.get(_EXCLUSIVE)
        where = "spec.leaderWorkerTemplate."
        leader = Crew(
            gang,
            where + ("leaderTemplate" if templates.leader_template else "workerTemplate"),
            templates.leader_template or templates.worker_template,
            1,
            gang,
            labels=labels,
            index_label=_WORKER,
            exclusive=Exclusive(key, _GROUP_KEY, group_key) if key else None,
        )
        # The workers' StatefulSet is made for a leader that exists: by some policies, for one that is bound or ready.
        return leader, replace(
            leader,
            where=where + "workerTemplate",
            template=templates.worker_template,
            size=templates.size - 1,
            first_rank=1,
            first_index=1,
            late_from=0,
        )
