"""Gives each of a workload's pods its gang and rank, and lists the pods that are still to be created."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from msgspec.structs import replace

from berth.translate.nodes.vendors import vendor_of
from berth.translate.objects import names
from berth.translate.objects.core import (
    Affinity,
    Expression,
    LabelSelector,
    Pod,
    PodAffinity,
    PodSpec,
    PodTerm,
    seconds,
)
from berth.translate.workloads.gang_keys import workload_gang
from berth.translate.workloads.operators.base import Exclusive, PodSetSpec, Workload
from berth.translate.workloads.operators.job import Job, pods_wanted
from berth.translate.workloads.operators.jobset import JOB_KEY
from berth.translate.workloads.spec.annotations import Subgroup

_FOR_ACCELERATORS = (names.REQUIRE_TOPOLOGY, names.PREFER_TOPOLOGY, names.GPU_MEMORY, names.SKU, names.SKU_COUNT)
"""On a workload, these are meant for its workers, and could make a launcher or a head unschedulable."""


class Elastic(NamedTuple):
    """A pod's place in a gang that has optional members."""

    gang: str
    gang_name: str
    needed_from: int
    """The least size at which the gang needs this pod, or 0 if it always does."""
    least: int
    most: int
    """The gang's size with all its optional members."""
    inseparable: bool
    """Whether the workload fails when it loses even an optional member. If so they all join the gang itself."""


class Membership(NamedTuple):
    """A pod's place in its workload."""

    annotations: Mapping[str, str] = {}
    """The annotations that it inherits from the workload."""
    gang: str | None = None
    gang_name: str | None = None
    rank: int | None = None
    created: float = 0
    exclusive: tuple[Exclusive, ...] = ()
    pod_set: str = ""
    position: int = 0
    surplus: bool = False
    """The workload's spec, as it was last seen, has no place for it."""
    labels: Mapping[str, str] = {}
    """The workload's labels."""
    pod_set_size: int = 0
    role: str = ""
    """Identifies its template in the workload. Several pod sets can be made from one template."""
    role_size: int = 0
    role_start: int = 0
    """The first rank of the role."""
    ignored: tuple[str, ...] = ()
    elastic: Elastic | None = None
    late: bool = False
    """Its operator creates it only once other members are bound or ready."""
    subgroups: tuple[Subgroup, ...] = ()


class Placeholder(NamedTuple):
    pod_set: PodSetSpec
    position: int
    membership: Membership


@dataclass
class WorkloadPods:
    memberships: dict[str, Membership] = field(default_factory=dict)
    """By UID, for the pods that have not ended."""
    placeholders: list[Placeholder] = field(default_factory=list)


class Vacancies:
    """Gives a new pod the membership that `match_pods` would, without a look at the workload's other pods."""

    def __init__(self, workload: Workload, placeholders: Iterable[Placeholder]) -> None:
        self._keys = workload.POD_SET_LABELS
        self._open: dict[tuple[str | None, ...], tuple[PodSetSpec, OrderedDict[int, Membership]]] = {}
        self._job_sizes = {pod_set.job: pod_set.size for pod_set in workload.pod_sets()}
        for pod_set, position, membership in placeholders:
            if (labels := tuple(map(pod_set.labels.get, self._keys))) not in self._open:
                self._open[labels] = pod_set, OrderedDict()
            self._open[labels][1][position] = membership

    def outdated_by(self, name: str, before: Job | None, after: Job | None) -> bool:
        """Whether this change to a Job of the namespace alters how many pods are to come."""
        planned = self._job_sizes.get(name)
        sizes = {pods_wanted(job) if job and not _will_be_replaced(job) else planned for job in (before, after)}
        return planned is not None and len(sizes) > 1

    def fill(self, pod: Pod) -> Membership | None:
        """None unless it is one of the pods that were expected."""
        if not pod.active or not (found := self._open.get(tuple(map(pod.metadata.labels.get, self._keys)))):
            return None
        pod_set, by_position = found
        position = pod_set.position(pod)
        return by_position.pop(next(iter(by_position), 0) if position is None else position, None)


def match_pods(workload: Workload, pods: Collection[Pod], job_named: Callable[[str], Job | None]) -> WorkloadPods:
    # A pod that has succeeded, and will not be replaced, still fills its place.
    counted = [pod for pod in pods if pod.active or (workload.RUNS_TO_COMPLETION and pod.status.phase == "Succeeded")]
    pod_sets, workload_pods = list(workload.pod_sets(counted)), WorkloadPods()
    has_accelerators = any(
        _has_accelerators(spec) for spec in {id(c.template): c.template.spec for c in pod_sets}.values()
    )
    created = seconds(workload.metadata.creation_timestamp)
    by_pod_set: dict[PodSetSpec, list[Pod]] = {pod_set: [] for pod_set in pod_sets}
    for pod, pod_set in workload.sort(counted, pod_sets):
        if pod_set:
            by_pod_set.setdefault(pod_set, []).append(pod)
        else:
            workload_pods.memberships[pod.identity] = Membership(surplus=True)
    roles: dict[tuple[str | None, str], tuple[int, int]] = {}
    for pod_set in pod_sets:
        pods_so_far, start = roles.get((pod_set.gang, pod_set.where), (0, pod_set.first_rank))
        roles[pod_set.gang, pod_set.where] = pods_so_far + pod_set.size, start
    elastic = dict(_elastic_places(workload, by_pod_set))
    for pod_set, members in by_pod_set.items():
        role_size, role_start = roles.get((pod_set.gang, pod_set.where), (pod_set.size, pod_set.first_rank))
        membership = _membership_in(workload, pod_set, has_accelerators)
        membership = membership._replace(
            created=created, role_size=role_size, role_start=role_start, elastic=elastic.get(pod_set)
        )
        size = pod_set.size
        if (job := job_named(pod_set.job)) and not _will_be_replaced(job):
            size, members = pods_wanted(job), [pod for pod in members if pod.active]
        stated = {pod.identity: pod_set.position(pod) for pod in members}
        taken = set(stated.values())
        unused = (position for position in count() if position not in taken)
        for uid, position in stated.items():
            own = _at(membership, pod_set, next(unused) if position is None else position)
            workload_pods.memberships[uid] = own._replace(surplus=bool(pod_set.gang) and len(members) > size)
        for position in islice(unused, 0 if workload.finished else max(0, size - len(members))):
            workload_pods.placeholders.append(Placeholder(pod_set, position, _at(membership, pod_set, position)))
    return workload_pods


def membership_of(pod: Pod, workload: Workload) -> Membership | None:
    """The pod's membership, as far as can be told without the workload's other pods."""
    return match_pods(workload, [pod], lambda _: None).memberships.get(pod.identity)


def with_exclusion(pod: Pod, exclusive: Exclusive) -> Pod:
    """The operator gives these terms to the leader only, and pins its followers later. Here all are placed at once."""
    key, label, value = exclusive
    namespaces = LabelSelector() if label == JOB_KEY else None  # Only JobSet's terms reach beyond the pod's namespace.
    together = PodTerm(key, LabelSelector({}, [Expression(label, "In", [value])]), [], namespaces)
    others = [Expression(label, "Exists"), Expression(label, "NotIn", [value])]
    apart = PodTerm(key, LabelSelector({}, others), [], namespaces)
    affinity = pod.spec.affinity or Affinity()

    def adding(rule: PodAffinity | None, term: PodTerm) -> PodAffinity:
        def is_the_operators(each: PodTerm) -> bool:
            selector = each.label_selector
            return each.topology_key == key and bool(
                selector and any(e.key == label for e in selector.match_expressions)
            )

        return PodAffinity([*(each for each in (rule.required if rule else ()) if not is_the_operators(each)), term])

    affinity = Affinity(
        affinity.node_affinity, adding(affinity.pod_affinity, together), adding(affinity.pod_anti_affinity, apart)
    )
    metadata = replace(pod.metadata, labels={**pod.metadata.labels, label: value})
    return Pod(metadata, replace(pod.spec, affinity=affinity), pod.status)


def _elastic_places(workload: Workload, pod_sets: Collection[PodSetSpec]) -> Iterator[tuple[PodSetSpec, Elastic]]:
    meta = workload.metadata
    for name in {pod_set.optional_in for pod_set in pod_sets if pod_set.optional_in}:
        needed = [pod_set for pod_set in pod_sets if pod_set.gang == name]
        optional = [pod_set for pod_set in pod_sets if pod_set.optional_in == name]
        size = sum(pod_set.size for pod_set in needed)
        most = size + sum(pod_set.size for pod_set in optional)
        inseparable = any(pod_set.inseparable for pod_set in optional)
        place = Elastic(workload_gang(workload.KIND, meta.namespace, name, meta.uid), name, 0, size, most, inseparable)
        yield from ((pod_set, place) for pod_set in needed)
        for pod_set in optional:
            yield pod_set, place._replace(needed_from=size + 1)
            size += pod_set.size


def _will_be_replaced(job: Job) -> bool:
    return job.has_condition("Failed") or bool(job.metadata.deletion_timestamp)


def _at(membership: Membership, pod_set: PodSetSpec, position: int) -> Membership:
    elastic = membership.elastic
    if elastic and pod_set.optional_in and not pod_set.gang:  # Pods that have a gang of their own join all together.
        elastic = elastic._replace(needed_from=elastic.needed_from + position)
    rank = pod_set.first_rank + position
    late = position >= pod_set.late_from
    return membership._replace(rank=rank, pod_set=pod_set.name, position=position, elastic=elastic, late=late)


def _membership_in(workload: Workload, pod_set: PodSetSpec, has_accelerators: bool) -> Membership:
    meta = workload.metadata
    helper = has_accelerators and not _has_accelerators(pod_set.template.spec)
    inherited = {key: text for key, text in meta.annotations.items() if not (helper and key in _FOR_ACCELERATORS)}
    gang = pod_set.gang and workload_gang(workload.KIND, meta.namespace, pod_set.gang, meta.uid)
    membership = Membership({**inherited, **pod_set.annotations}, gang, pod_set.gang, exclusive=pod_set.exclusive)
    return membership._replace(
        labels=meta.labels,
        pod_set_size=pod_set.size,
        role=pod_set.where,
        ignored=pod_set.ignored,
        subgroups=pod_set.subgroups,
    )


def _has_accelerators(spec: PodSpec) -> bool:
    amounts = (each.resources.limits | each.resources.requests for each in spec.containers)
    return any(amount != "0" and vendor_of(name) for some in amounts for name, amount in some.items())
