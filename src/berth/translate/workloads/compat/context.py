"""One pod as the readers of other schedulers' keys see it, and what they have translated so far."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, TypeVar

from berth.model.errors import BadInput, located, quoted
from berth.model.gang import PARTS_PER_GPU, Capacity
from berth.model.reasons import OwnerUnknown, Reason, Unsupported
from berth.translate.nodes.topology_levels import check_any_level
from berth.translate.objects import names
from berth.translate.objects.core import Object, Owner, Pod
from berth.translate.objects.pod_resources import Amounts
from berth.translate.objects.settings import Settings
from berth.translate.workloads.compat.fields import Field
from berth.translate.workloads.compat.queues import Queues
from berth.translate.workloads.operators.job import Job, is_indexed, is_sweep, owning_job, pods_at_once
from berth.translate.workloads.operators.membership import Membership
from berth.translate.workloads.spec.annotations import Annotations, stated
from berth.translate.workloads.spec.device_request import device_resources

GroupKey: TypeAlias = tuple[type[Object], str, str]
"""A PodGroup's kind, namespace and name."""

_G = TypeVar("_G", bound=Object)

_CONFLICTS_WITH = {"gpu_fraction": "gpu_memory"}


class ClusterFacts(NamedTuple):
    """What reading a pod needs to know of its cluster."""

    settings: Settings
    queues: Queues
    pod_groups: Mapping[GroupKey, Object]


@dataclass
class PodContext:
    pod: Pod
    job: Job | None
    membership: Membership | None
    facts: ClusterFacts
    raw_annotations: Mapping[str, str]
    """Its own, and those that it inherits."""
    requests: Amounts
    annotations: Annotations
    ignored: list[str] = field(default_factory=list)
    """What was recognised and has no effect, and why."""
    blocked: Reason | None = None
    pod_groups: list[GroupKey] = field(default_factory=list)
    """The PodGroups that it names, found or not."""
    node_selector: list[tuple[str, str]] = field(default_factory=list)
    """More labels that its node must have."""
    _asked: set[str] = field(default_factory=set)

    # What the pod says.

    @cached_property
    def labels(self) -> Mapping[str, str]:
        inherited = {
            **(self.membership.labels if self.membership else {}),
            **(self.job.metadata.labels if self.job else {}),
        }
        return inherited | self.pod.metadata.labels

    def annotation(self, key: str) -> Field:
        return self._ask(f"metadata.annotations[{key}]", self.raw_annotations.get(key, "").strip())

    def own_annotation(self, key: str) -> Field:
        """For a key that its scheduler reads on pods alone. On a workload it could be anyone's."""
        return self.annotation(key) if key in self.pod.metadata.annotations else Field(key, "")

    def label(self, key: str) -> Field:
        return self._ask(f"metadata.labels[{key}]", self.labels.get(key, ""))

    def unasked(self, is_meant: Callable[[str], bool]) -> Iterator[Field]:
        """The labels and annotations that no reader has looked at."""
        for part, entries in (("annotations", self.raw_annotations), ("labels", self.labels)):
            for key in filter(is_meant, entries):
                if (where := f"metadata.{part}[{key if key.isprintable() else quoted(key)}]") not in self._asked:
                    yield Field(where, entries[key])

    def _ask(self, where: str, text: str) -> Field:
        self._asked.add(where)
        return Field(where, text)

    def resources(self, name: str) -> dict[str, Field]:
        """By container."""
        spec = self.pod.spec
        amounts = {each.name: each.resources.requests | each.resources.limits for each in spec.all_containers}
        return {key: Field(f"resources[{name}]", some[name].strip()) for key, some in amounts.items() if name in some}

    def find_group(self, kind: type[_G], name: str) -> _G | None:
        key = kind, self.pod.metadata.namespace, name
        self.pod_groups.append(key)
        group = self.facts.pod_groups.get(key)
        return group if isinstance(group, kind) else None

    def pod_group(self, kind: type[_G], name: Field) -> _G | None:
        """The pod waits for it, unless its workload gives it a gang."""
        group = self.find_group(kind, name.name())
        if group is None and not self.has_workload_gang:
            self.annotate(name, gang=name.text)
            self.blocked = self.blocked or OwnerUnknown(f"PodGroup {name.text}")
        return group

    def level(self, word: Field) -> str:
        with located(word.where):
            return check_any_level(word.text, self.facts.settings.levels)

    @property
    def owner(self) -> Owner:
        """A pod that has none stands for its own."""
        meta = self.pod.metadata
        return meta.owner_references[0] if meta.owner_references else Owner("v1", Pod.KIND, meta.name)

    @property
    def has_workload_gang(self) -> bool:
        """If so, its PodGroup is not needed: the workload says more, such as which pods are still to be created."""
        return bool(self.membership and (self.membership.gang or self.membership.elastic))

    @property
    def role_size(self) -> int | None:
        """How many pods its template makes for one gang. A bare pod cannot tell how many are like it."""
        if self.membership and self.membership.gang:
            return self.membership.role_size
        if self.job:
            return pods_at_once(self.job)
        return None

    # What it is translated to.

    def annotate(self, source: Field, **annotations: Any) -> None:
        for name, value in annotations.items():
            other, *said = self._first_set.setdefault(_CONFLICTS_WITH.get(name, name), (source, name, value))
            if said == [name, value]:
                self.annotations = replace(self.annotations, **{name: value})
            elif not self.pod.spec.node_name:  # A bound pod also has the annotations that Berth wrote at its bind.
                raise BadInput(
                    f"{source.where} ({quoted(source.text)}) disagrees with {other.where} ({quoted(other.text)}); "
                    "remove one of them"
                )

    def share(self, source: Field, part: int) -> None:
        self.annotate(source, gpu_fraction=part if part < PARTS_PER_GPU else 0)
        if part == PARTS_PER_GPU:
            self.one_card_at_least(source)

    def one_card_at_least(self, source: Field) -> None:
        if not self.annotations.gpus and names.GPU not in self.requests:
            self.annotate(source, gpus=1)

    def join(self, source: Field, name: str | None, least: int, *, elastic: bool = True) -> None:
        """The gang starts with `least` pods. If it is `elastic`, any more join one by one as they find room."""
        if self.membership and self.membership.elastic:
            self.annotations = replace(self.annotations, at_least=max(least, self.annotations.at_least))
        if self.has_workload_gang or (least <= 1 and not any(self.annotations.levels())):
            return
        owner = next((each.name for each in self.pod.metadata.owner_references), self.pod.metadata.name)
        if least > 1 and (revision := self.pod.metadata.labels.get("pod-template-hash")):
            # A rolling update adds a few pods at a time, so a Deployment's ReplicaSets must be one gang.
            owner = owner.removesuffix(f"-{revision}")
        if name or not owning_job(self.pod):
            self.annotate(source, gang=name or owner)
        self.annotate(source, gang_size=max(least, 1))
        self.annotations = replace(self.annotations, elastic=elastic)

    def keep_together(self, source: Field, name: str | None = None) -> None:
        """For pods that may start one by one but have a rule in common, which only a gang can keep."""
        if self.has_workload_gang or self.annotations.gang or self.annotations.gang_size:
            return
        if not (self.job and is_indexed(self.job) and not is_sweep(self.job)):
            self.annotate(source, gang=name or self.owner.name, gang_size=1, elastic=True)
        elif name:  # An Indexed Job is placed whole in any case.
            self.annotate(source, gang=name)

    def start_with(self, least: Field) -> None:
        """For a minimum that its author wrote on the workload."""
        if self.has_workload_gang and not (self.membership and self.membership.elastic):
            self.ignore(least, "its workload's gang is placed whole")
        elif least and least.number(least=0) <= 1 and any(self.annotations.levels()):
            self.keep_together(least)
        elif least:
            self.join(least, None, least.number(least=0))

    def preemptibility(self, source: Field, *, protected: bool) -> None:
        """Elsewhere a `protected` pod runs only within its queue's quota, and so is never evicted for another team."""
        namespace, said = self.pod.metadata.namespace, self.annotations
        if not protected:
            self.ignore(source, f"use {names.CAPACITY}")
        elif not any(namespace in listed for listed in self.facts.queues.namespaces.values()):
            self.ignore(source, "only a virtual cluster's guarantee protects a pod")
        elif said.gpus or said.gpu_memory or said.gpu_fraction or device_resources(self.requests):
            self.annotate(source, capacity=Capacity.GUARANTEED)

    def queue(self, name: Field) -> bool:
        """Whether it names a virtual cluster of the pod's."""
        if not name:
            return False
        queues, namespace = self.facts.queues, self.pod.metadata.namespace
        with located(name.where):
            tenant = queues.find(namespace, name.text)
        if tenant:
            self.annotate(name, virtual_cluster=tenant)
            return True
        exists = name.text in queues.namespaces
        settled = self.pod.spec.node_name or (self.annotations.virtual_cluster and not exists)
        if not settled and (mistake := queues.mistake(namespace, name.text)):
            raise name.error(mistake)
        if exists:
            self.ignore(name, f"virtual cluster {quoted(name.text)} does not list namespace {namespace}")
        else:
            self.ignore(name, f"no virtual cluster is named {quoted(name.text)}")
        return False

    def ignore(self, source: Field, why: str) -> None:
        if source and (note := f"{source.where}: {why}") not in self.ignored:
            self.ignored.append(note)

    def refuse(self, source: Field) -> None:
        """For a hard rule. To ignore it would run the pod where its author has said that it must not."""
        if source:
            self.blocked = self.blocked or Unsupported(self.pod.metadata.name, source.where)

    @cached_property
    def _first_set(self) -> dict[str, tuple[Field, str, object]]:
        """For each field of Annotations, the source that first set it, with the field's name and value."""
        said = {
            name: (self.annotation(key), name, getattr(self.annotations, name))
            for name, key in stated(self.raw_annotations)
        }
        if count := self.requests.get(names.GPU):
            said["gpus"] = Field(f"resources[{names.GPU}]", str(count)), "gpus", count
        return said
