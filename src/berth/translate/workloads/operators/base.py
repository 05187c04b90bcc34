"""The interface that every kind of workload implements."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from msgspec.structs import replace

from berth.model.errors import BadInput
from berth.translate.objects.core import Metadata, Object, Owner, Pod, Template, seconds
from berth.translate.workloads.spec.annotations import MAX_PODS, Subgroup


class Exclusive(NamedTuple):
    """Pods that take one domain together, and share it with no other pods that are marked in this way."""

    topology_key: str
    label: str
    value: str


@dataclass(frozen=True, eq=False)
class PodSetSpec:
    """Pods that a workload makes from one template."""

    name: str
    """The prefix of its pods' names, which end in their index."""
    where: str
    """Where the template is, for messages."""
    template: Template
    size: int
    gang: str | None = None
    """The name of its gang, or None if its pods are independent."""
    first_rank: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    """The labels by which the operator tells these pods from the workload's others."""
    index_label: str = ""
    first_index: int = 0
    late_from: int = MAX_PODS
    """Pods from this position on are created only once others are bound or ready."""
    annotations: Mapping[str, str] = field(default_factory=dict)
    exclusive: tuple[Exclusive, ...] = ()
    subgroups: tuple[Subgroup, ...] = ()
    """The topology rules that the workload itself has for them, outermost first. Any node label can be a level."""
    claims: tuple[str, ...] = ()
    """The names of a StatefulSet's volumeClaimTemplates. Each pod mounts a claim named TEMPLATE-POD."""
    job: str = ""
    """The Job through which they are made, if any. Its status knows of pods that have finished and gone."""
    owner: Owner | None = None
    ignored: tuple[str, ...] = ()
    """What the workload asks of another scheduler that has no effect here, and why."""
    optional_in: str | None = None
    """The name of a gang that can do without these pods. They run only while it does."""
    inseparable: bool = False
    """Whether the workload fails if it loses one of these optional pods, though it could have started without."""

    def pod(self, position: int, namespace: str) -> Pod:
        """As the operator would create it."""
        index, meta = self.first_index + position, self.template.metadata
        labels = {**meta.labels, **self.labels, **({self.index_label: str(index)} if self.index_label else {})}
        owners = [self.owner] if self.owner else []
        name, spec = f"{self.name}-{index}", self.template.spec
        if self.claims:
            volumes = [{"name": each, "persistentVolumeClaim": {"claimName": f"{each}-{name}"}} for each in self.claims]
            spec = replace(spec, volumes=[*spec.volumes, *volumes])
        return Pod(Metadata(name, "", namespace, "", "", labels, meta.annotations, owners), spec)

    def position(self, pod: Pod) -> int | None:
        meta = pod.metadata
        index = number(meta.labels.get(self.index_label) or meta.annotations.get(self.index_label))
        return None if index is None else max(0, index - self.first_index)


class Suspension(NamedTuple):
    """How to have a workload's controller delete its pods, and make no more."""

    spec: Mapping[str, object]
    """A merge patch."""
    saved: Mapping[str, object] = {}
    """What that overwrites, and `Workload.resumption` cannot know."""


class Deadline(NamedTuple):
    """An `activeDeadlineSeconds`, as its controller counts it now."""

    seconds: int
    since: float
    expiry: Mapping[str, object] | None
    """The merge patch to its spec that has the controller fail it at once. None if the field is immutable."""
    attempt: int = 0
    """For a kind whose own retries each get the whole time."""


def deadline_of(limit: int | None, start: str | None, *path: str, attempt: int = 0) -> Deadline | None:
    """`path` leads from the spec to the part that has the field."""
    expiry: Mapping[str, object] = {"activeDeadlineSeconds": 1}
    for key in reversed(path):
        expiry = {key: expiry}
    with suppress(BadInput):  # Not every CRD checks its times.
        return Deadline(limit, seconds(start), expiry, attempt) if limit and start else None
    return None


class Workload(Object):
    POD_SET_LABELS: ClassVar[tuple[str, ...]] = ()
    """The labels that say which pod set a pod is in, for a kind whose spec alone gives its pod sets."""

    SUSPEND: ClassVar[tuple[str, ...]] = ()
    """The path to its suspend field, if it has one."""

    RUNS_TO_COMPLETION: ClassVar[bool] = False
    """Whether a pod that has succeeded is left unreplaced."""

    @classmethod
    def owner_of(cls, pod: Pod) -> str | None:
        """The name of the workload of this kind that the pod is part of."""
        for each in pod.metadata.owner_references:
            if each.kind == cls.KIND and each.api_version == "apps/v1":
                return each.name
        return None

    @classmethod
    def gang_of(cls, pod: Pod) -> str | None:
        """What a pod's labels alone say, for a file that leaves the workload out."""
        return None

    @classmethod
    def size_of(cls, pod: Pod) -> int | None:
        """The size of its gang, if the operator writes that on each pod."""
        return None

    @property
    def suspended(self) -> bool:
        return False

    @property
    def suspending(self) -> bool:
        """Whether it is suspended and its controller has yet to say so, for the kinds that must be waited for."""
        return False

    def suspension(self) -> Suspension | None:
        """None if it cannot be suspended now."""
        return Suspension(self._with_suspend(True)) if self.SUSPEND else None

    def resumption(self, saved: Mapping[str, object]) -> Mapping[str, object]:
        """The merge patch to its spec that undoes a suspension, or what is left of one after a user has resumed it."""
        return self._with_suspend(False) if self.SUSPEND else {}

    def _with_suspend(self, suspend: bool) -> dict[str, object]:
        change: dict[str, object] = {self.SUSPEND[-1]: suspend}
        for key in reversed(self.SUSPEND[:-1]):
            change = {key: change}
        return change

    def survives_loss_of(self, pod: Pod) -> bool:
        """Whether it goes on with a replacement when this pod is evicted. If not, all of it must start again."""
        return True

    @property
    def disrupted_at(self) -> float:
        """When it last lost a pod through no fault of its own, if that is recorded. Otherwise 0."""
        return 0

    @property
    def retries(self) -> int | None:
        """How many failures it allows, if it has a limit."""
        return None

    @property
    def deadline(self) -> Deadline | None:
        """None until it has started."""
        return None

    @property
    def inherited(self) -> object:
        """The fields that its pods are parsed with. When they change, the pods are parsed again."""
        return self.identity, self.metadata.annotations, self.metadata.labels

    def reads_as(self, other: "Workload") -> bool:
        """Whether they differ only in fields that Berth does not read, such as a Job's count of its ready pods."""
        return replace(self, metadata=replace(self.metadata, resource_version=other.metadata.resource_version)) == other

    @property
    def finished(self) -> bool:
        return False

    def unwrapped(self) -> "Workload | None":
        """The workload that owns the pods: itself, or the child that it creates, as a RayJob does a RayCluster."""
        return self

    def pod_sets(self, pods: Collection[Pod] = ()) -> Sequence[PodSetSpec]:
        """`pods` are those that it has, some of which may date from an earlier spec."""
        return ()

    def sort(self, pods: Collection[Pod], pod_sets: Sequence[PodSetSpec]) -> Iterator[tuple[Pod, PodSetSpec | None]]:
        """Each pod's pod set, or None if the spec as it was last seen has no place for it."""
        by_labels = {tuple(pod_set.labels.get(key) for key in self.POD_SET_LABELS): pod_set for pod_set in pod_sets}
        return ((pod, by_labels.get(tuple(map(pod.metadata.labels.get, self.POD_SET_LABELS)))) for pod in pods)


def number(text: str | None) -> int | None:
    return int(text) if text and re.fullmatch(r"[0-9]{1,9}", text) else None


def counted(field: str, *factors: int) -> int:
    """A number of pods, checked against the limit before any of them is built."""
    total = 1
    for factor in factors:
        total *= factor
        if not 0 <= factor <= MAX_PODS or total > MAX_PODS:
            raise BadInput(
                f"{field}: {' x '.join(map(str, factors))} will not do; the limit is {MAX_PODS} pods, from 0"
            )
    return total
