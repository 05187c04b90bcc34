"""What a namespace's gangs hold of its ResourceQuotas, what they still need, and which of them is to have it."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple, TypeAlias

import msgspec

from berth.cache.cluster import Cluster
from berth.cache.lineage import is_stopping, lineage, to_suspend
from berth.model.errors import BadInput
from berth.translate.objects import names
from berth.translate.objects.core import Pod, seconds
from berth.translate.objects.resource_quota import ResourceQuota
from berth.translate.workloads.operators import key_of, owner_key
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, first_pod, pods_wanted
from berth.translate.workloads.pod_info import salvage_pod_info

Amounts: TypeAlias = Counter[str]
"""By a quota's name and one of its keys, as in `team/requests.cpu`."""


@dataclass
class Demand:
    """What the quotas charge for a gang's pods (`held`), and would for those yet to be created (`missing`)."""

    key: str
    created: float
    priority: int = 0
    placed: bool = False
    """Whether some of its pods have nodes."""
    held: Amounts = field(default_factory=Counter)
    missing: Amounts = field(default_factory=Counter)
    pods: list[Pod] = field(default_factory=list)
    workloads: list[Workload] = field(default_factory=list)
    """Those to suspend or resume for it."""
    can_yield: bool = True
    """Whether suspending them frees all that it holds, and stops no other gang."""
    suspended: bool = False
    limit: str | None = None
    """The one of which too little is left."""

    @property
    def turn(self) -> tuple[bool, int, float, str]:
        return not self.placed, -self.priority, self.created, self.key


class _Mark(msgspec.Struct):
    """A suspended workload has no pods to tell this."""

    needs: dict[str, int] = {}
    priority: int = 0
    gang: str = ""


class Turns(NamedTuple):
    suspend: list[Demand]
    resume: list[Demand]


def mark_of(demand: Demand) -> str:
    """The value of the mark, on each of its workloads."""
    return json.dumps({"needs": demand.held + demand.missing, "priority": demand.priority, "gang": demand.key})


def shortage(needed: Amounts, left: Mapping[str, int]) -> str | None:
    """The first of the amounts of which too little is left. A quota that has gone limits nothing."""
    return next((key for key, amount in sorted(needed.items()) if amount > left.get(key, amount)), None)


def of_all(quotas: Iterable[ResourceQuota], amounts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    pairs = zip(quotas, amounts, strict=False)
    return {f"{quota.metadata.name}/{key}": amount for quota, some in pairs for key, amount in some.items()}


def take_turns(stalled: Sequence[Demand], suspended: Sequence[Demand], left: Mapping[str, int]) -> Turns:
    """Nothing is suspended unless that lets a gang have all its pods. Then all that contend with it are.

    That includes the gang itself, unless it is placed: its controller has backed off, and tries at once if resumed.
    """
    pool = Counter(left)
    for demand in stalled:
        pool.update({key: amount for key, amount in demand.held.items() if demand.can_yield and key in left})
    winners = []
    for demand in sorted((*stalled, *suspended), key=lambda demand: demand.turn):
        needed = demand.missing + demand.held if demand.can_yield else demand.missing
        if not shortage(needed, pool):
            winners.append(demand)
            pool.subtract({key: amount for key, amount in needed.items() if key in left})
    wanted = {key for demand in winners for key in demand.missing}
    rivals = (each for each in stalled if each.can_yield and not wanted.isdisjoint(each.held + each.missing))
    if suspend := [each for each in rivals if not (each.placed and each in winners)]:
        return Turns(suspend, [])
    resume, free = [], Counter(left)
    for demand in winners:
        if demand.suspended and not shortage(demand.missing, free):
            resume.append(demand)
        free.subtract({key: amount for key, amount in demand.missing.items() if key in left})
    return Turns([], resume)


def demands_of(cluster: Cluster, workloads: Iterable[Workload], quotas: Sequence[ResourceQuota]) -> list[Demand]:
    """Of one namespace. Jobs that name one gang have one demand."""
    found: dict[str, Demand] = {}
    for item in workloads:
        with suppress(BadInput, msgspec.DecodeError):
            for part in _parts(cluster, item, quotas):
                demand = found.setdefault(part.key, part)
                if demand is not part:
                    _merge(demand, part)
    return list(found.values())


def _merge(demand: Demand, part: Demand) -> None:
    demand.created, demand.priority = min(demand.created, part.created), max(demand.priority, part.priority)
    demand.placed, demand.can_yield = demand.placed or part.placed, demand.can_yield and part.can_yield
    demand.held += part.held
    demand.missing = (
        demand.missing | part.missing if demand.suspended or part.suspended else demand.missing + part.missing
    )
    demand.suspended |= part.suspended
    demand.pods += part.pods
    demand.workloads += part.workloads


def _parts(cluster: Cluster, item: Workload, quotas: Sequence[ResourceQuota]) -> Iterator[Demand]:
    owners, meta = cluster.pods.owners, item.metadata
    if item.suspended and (text := meta.annotations.get(names.WAITS_FOR_QUOTA)):
        mark = msgspec.json.decode(text, type=_Mark)
        created, needs = seconds(meta.creation_timestamp), +Counter(mark.needs)
        yield Demand(mark.gang, created, mark.priority, missing=needs, workloads=[item], suspended=True)
        return
    family = lineage(owners, item)
    if any(map(is_stopping, family)):
        return
    pods = [pod for pod in owners.pods(key_of(item)) if pod.active]
    gang, to_come, in_gang = (
        _of_job(cluster, item, pods) if isinstance(item, Job) else _of_operator(cluster, item, pods)
    )
    if not to_come and not gang:
        if pods:
            yield Demand(family[0].identity, 0)
        return

    def charge(some: Iterable[Pod]) -> Amounts:
        return sum((Counter(of_all(quotas, (quota.charge(pod) for quota in quotas))) for pod in some), Counter())

    target, placed = to_suspend(owners, item), [pod for pod in pods if pod.spec.node_name]
    # A quota counts a pod until it has ended, so its replacement may be only a moment away.
    terminating = any(not pod.active and not pod.finished for pod in owners.pods(key_of(item)))
    yield Demand(
        gang or family[0].identity,
        seconds(family[0].metadata.creation_timestamp),
        max((pod.spec.priority or 0 for pod in pods), default=0),
        bool(placed),
        charge(pods),
        charge(to_come),
        pods,
        [target or item],
        can_yield=bool(target) and all(pod.identity in in_gang for pod in placed) and not (placed and terminating),
    )


_Shortfall: TypeAlias = tuple[str | None, list[Pod], set[str]]
"""The key of a gang that other Jobs may share; a pod like each that is missing; and the UIDs of those that exist."""


def _of_job(cluster: Cluster, job: Job, pods: list[Pod]) -> _Shortfall:
    template = first_pod(job)
    if owner_key(template) or not cluster.pods.is_ours(template):
        return None, [], set()
    member = salvage_pod_info(template, job, cluster.admission_facts().cluster, None)
    if not member.gang_name:
        return None, [], set()
    size = pods_wanted(job)
    if member.annotations.elastic:
        size = min(size, member.annotations.gang_size or 1)
    # A real pod has what admission adds, such as a sidecar or a LimitRange's defaults.
    to_come = list(repeat(pods[0] if pods else template, size - len(pods)))
    return member.gang if member.annotations.gang else None, to_come, {pod.identity for pod in pods}


def _of_operator(cluster: Cluster, item: Workload, pods: list[Pod]) -> _Shortfall:
    """Its first gang that lacks pods. One that has none may be a later stage, unless the workload has none."""
    matched = cluster.pods.owners.workload_pods(item)
    places = [(pod, matched.memberships[pod.identity]) for pod in pods if pod.identity in matched.memberships]
    begun, examples = {place.gang for _, place in places}, {place.role: pod for pod, place in places}
    absent = [each for each in matched.placeholders if each.membership.gang and not each.pod_set.optional_in]
    ours = [each for each in absent if cluster.source.schedules(each.pod_set.template.spec)]
    gang = next((each.membership.gang for each in ours if each.membership.gang in begun or not pods), None)
    to_come = [
        examples.get(place.role) or pod_set.pod(position, item.metadata.namespace)
        for pod_set, position, place in absent
        if place.gang == gang
    ]
    if to_come and owner_key(to_come[0]) != key_of(item):  # It makes them for another, as for a LeaderWorkerSet.
        return None, [], set()
    return None, to_come, {pod.identity for pod, place in places if place.gang == gang}
