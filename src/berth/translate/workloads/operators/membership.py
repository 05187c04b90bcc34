"""Which of a workload's pods is which, and which are still to come."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

from msgspec.structs import replace

from berth.translate.objects import names
from berth.translate.objects.core import (
    Affinity,
    Expression,
    Job,
    LabelSelector,
    Pod,
    PodAffinity,
    PodSpec,
    PodTerm,
    seconds,
)
from berth.translate.workloads.gang_keys import workload_gang
from berth.translate.workloads.operators.base import Exclusive, PodSetSpec, Workload
from berth.translate.workloads.spec.batch_job import pods_wanted

_FOR_ACCELERATORS = (names.REQUIRE_TOPOLOGY, names.PREFER_TOPOLOGY, names.GPU_MEMORY, names.SKU, names.SKU_COUNT)
"""On a workload, these are meant for its workers, and would strand a launcher or a head."""


class Membership(NamedTuple):
    """A pod's place in its workload."""

    annotations: Mapping[str, str] = {}
    """Those that it inherits."""
    gang: str | None = None
    gang_name: str | None = None
    rank: int | None = None
    created: float = 0
    exclusive: tuple[Exclusive, ...] = ()
    crew: str = ""
    position: int = 0
    surplus: bool = False
    """The workload's spec, as it was last seen, has no place for it."""
    labels: Mapping[str, str] = {}
    """The workload's."""
    crew_size: int = 0
    role: str = ""
    """Tells apart the templates of a gang. Several crews can be made from one."""
    role_size: int = 0
    role_start: int = 0
    """The first rank of the role."""
    ignored: tuple[str, ...] = ()


class Placeholder(NamedTuple):
    crew: PodSetSpec
    position: int
    post: Membership


@dataclass
class WorkloadPods:
    posts: dict[str, Membership] = field(default_factory=dict)
    """By UID, for the pods that have not ended."""
    vacancies: list[Placeholder] = field(default_factory=list)


def roster_of(workload: Workload, pods: Collection[Pod], job_named: Callable[[str], Job | None]) -> WorkloadPods:
    # A pod that has succeeded, and will not be replaced, still fills its place.
    counted = [pod for pod in pods if pod.active or (workload.RUNS_TO_COMPLETION and pod.status.phase == "Succeeded")]
    crews, roster = list(workload.crews(counted)), WorkloadPods()
    has_accelerators = any(
        _has_accelerators(spec) for spec in {id(c.template): c.template.spec for c in crews}.values()
    )
    created = seconds(workload.metadata.creation_timestamp)
    staff: dict[PodSetSpec, list[Pod]] = {crew: [] for crew in crews}
    for pod, crew in workload.sort(counted, crews):
        if crew:
            staff.setdefault(crew, []).append(pod)
        else:
            roster.posts[pod.identity] = Membership(surplus=True)
    roles: dict[tuple[str | None, str], tuple[int, int]] = {}
    for crew in crews:
        pods_so_far, start = roles.get((crew.gang, crew.where), (0, crew.first_rank))
        roles[crew.gang, crew.where] = pods_so_far + crew.size, start
    for crew, members in staff.items():
        role_size, role_start = roles.get((crew.gang, crew.where), (crew.size, crew.first_rank))
        post = _post_in(workload, crew, has_accelerators)
        post = post._replace(created=created, role_size=role_size, role_start=role_start)
        size = crew.size
        if (job := job_named(crew.job)) and not _will_be_replaced(job):
            size, members = pods_wanted(job), [pod for pod in members if pod.active]
        stated = {pod.identity: crew.position(pod) for pod in members}
        taken = set(stated.values())
        unused = (position for position in count() if position not in taken)
        for uid, position in stated.items():
            own = _at(post, crew, next(unused) if position is None else position)
            roster.posts[uid] = own._replace(surplus=bool(crew.gang) and len(members) > size)
        for position in islice(unused, 0 if workload.finished else max(0, size - len(members))):
            roster.vacancies.append(Placeholder(crew, position, _at(post, crew, position)))
    return roster


def with_exclusion(pod: Pod, exclusive: Exclusive) -> Pod:
    """The operator gives these terms to the leader only, and pins its followers later. Here all are placed at once."""
    key, label, value = exclusive
    together = PodTerm(key, LabelSelector({}, [Expression(label, "In", [value])]), [], LabelSelector())
    others = [Expression(label, "Exists"), Expression(label, "NotIn", [value])]
    apart = PodTerm(key, LabelSelector({}, others), [], LabelSelector())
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


def _will_be_replaced(job: Job) -> bool:
    failed = any(each.type == "Failed" and each.status == "True" for each in job.status.conditions)
    return failed or bool(job.metadata.deletion_timestamp)


def _at(post: Membership, crew: PodSetSpec, position: int) -> Membership:
    return post._replace(rank=crew.first_rank + position, crew=crew.name, position=position)


def _post_in(workload: Workload, crew: PodSetSpec, has_accelerators: bool) -> Membership:
    meta = workload.metadata
    helper = has_accelerators and not _has_accelerators(crew.template.spec)
    inherited = {key: text for key, text in meta.annotations.items() if not (helper and key in _FOR_ACCELERATORS)}
    gang = crew.gang and workload_gang(workload.KIND, meta.namespace, crew.gang, meta.uid)
    post = Membership({**inherited, **crew.annotations}, gang, crew.gang, exclusive=crew.exclusive)
    return post._replace(labels=meta.labels, crew_size=crew.size, role=crew.where, ignored=crew.ignored)


def _has_accelerators(spec: PodSpec) -> bool:
    amounts = (each.resources.limits | each.resources.requests for each in spec.containers)
    return any(some.get(name, "0") != "0" for some in amounts for name in (names.GPU, names.TPU))
