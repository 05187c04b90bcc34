"""Each pod's rank. The scheduler, `berth plan`, `explain` and `logs` all take it from here."""

import re
from collections import Counter
from collections.abc import Collection
from string import digits

from berth.translate.objects import names
from berth.translate.workloads.gang_keys import is_gate_gang
from berth.translate.workloads.operators.base import number
from berth.translate.workloads.operators.job import completion_index, owning_job
from berth.translate.workloads.pod_info import PodInfo


def ranks_of(members: Collection[PodInfo]) -> dict[str, int]:
    """The rank of each active member of one gang, by UID and in rank order."""
    return _ranks([member for member in members if member.active])


def workload_ranks(pods: Collection[PodInfo]) -> dict[str, int]:
    """The same for a whole workload, with its pods that have ended.

    Each of its gangs counts from 0, so later gangs are numbered on from the first. Pods in no gang come last.
    """
    gangs: dict[str, list[PodInfo]] = {}
    for info in pods:
        gang = info.annotations.gang or (info.membership.gang_name if info.membership else info.gang_name)
        gangs.setdefault(gang or "", []).append(info)
    ranks: dict[str, int] = {}
    end = 0
    for gang in sorted(gangs, key=lambda name: (not name, natural_order(name))):
        own = _ranks(gangs[gang])
        offset = end if min(own.values()) < end else 0
        ranks |= {uid: offset + rank for uid, rank in own.items()}
        end = offset + max(own.values()) + 1
    return ranks


def natural_order(name: str) -> str:
    """A sort key that puts w-2 before w-10."""
    return re.sub(r"[0-9]+", lambda run: run[0].zfill(10), name)


def _ranks(members: Collection[PodInfo]) -> dict[str, int]:
    """Members that state no rank take the unused ones. If a stated rank repeats, all are numbered afresh."""
    stated = {member.pod.identity: _stated_rank(member) for member in _in_order(members)}
    times = Counter(stated.values())
    unique = {uid: rank for uid, rank in stated.items() if rank is not None and times[rank] == 1}
    if len(unique) + times[None] < len(stated):  # Several Jobs in one gang each count from 0.
        owners = {m.pod.identity: (owner.name if (owner := owning_job(m.pod)) else "") for m in members}
        ordered = sorted(stated, key=lambda uid: (owners[uid], stated[uid] or 0))
        return {uid: rank for rank, uid in enumerate(ordered)}
    unused = (rank for rank in range(len(stated)) if rank not in times)
    ranks = {uid: unique[uid] if uid in unique else next(unused) for uid in stated}
    return dict(sorted(ranks.items(), key=lambda entry: entry[1]))


def _stated_rank(member: PodInfo) -> int | None:
    if member.annotations.rank is not None:
        return member.annotations.rank
    if member.membership and member.membership.rank is not None:
        return member.membership.rank
    return completion_index(member.pod)


def _in_order(members: Collection[PodInfo]) -> Collection[PodInfo]:
    """In order of arrival, except that bare pods behind GKE's gate are sorted as GKE's own scheduler sorts them."""

    def by_index(member: PodInfo) -> tuple[int, str, int]:
        meta = member.pod.metadata
        stem = meta.name.rstrip(digits)
        return number(meta.labels.get(names.REPLICA_INDEX)) or 0, stem, number(meta.name[len(stem) :]) or 0

    return sorted(members, key=by_index) if all(is_gate_gang(member.gang) for member in members) else members
