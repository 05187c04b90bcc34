"""Which of a workload's pods still count. Those that have ended stay in Kubernetes beside their replacements."""

from collections import deque
from collections.abc import Iterable

from berth.translate.objects.core import seconds
from berth.translate.workloads.operators.job import completion_index, owning_job
from berth.translate.workloads.pod_info import PodInfo, placed_at
from berth.translate.workloads.ranks import natural_order


def latest_tries(members: list[PodInfo]) -> list[PodInfo]:
    """In order of `berth.dev/rank`, and then of name."""
    if len(members) < 2:
        return members

    def slot(member: PodInfo) -> str:
        job, index = owning_job(member.pod), completion_index(member.pod)
        return f"{job.name}-{index}" if job and index is not None else member.pod.metadata.name

    by_age = sorted(_unretried(_unreplaced(members)), key=lambda member: (member.active, _created(member)))
    slots = {slot(member): member for member in by_age}
    in_order = sorted(slots, key=natural_order)
    return sorted(map(slots.__getitem__, in_order), key=lambda member: member.annotations.rank or 0)


def _unretried(members: Iterable[PodInfo]) -> Iterable[PodInfo]:
    """In a Job with no indexes, a pod replaces any that was placed before it came and did not succeed."""
    kept: dict[str, PodInfo] = {}
    lost: dict[str, deque[PodInfo]] = {}
    for member in sorted(members, key=_created):
        kept[member.pod.identity] = member
        if (job := owning_job(member.pod)) and completion_index(member.pod) is None:
            earlier = lost.setdefault(job.uid, deque())
            if earlier and placed_at(earlier[0].pod) < _created(member):
                del kept[earlier.popleft().pod.identity]
            if not member.active and not _succeeded(member):
                earlier.append(member)
    return kept.values()


def _unreplaced(members: list[PodInfo]) -> Iterable[PodInfo]:
    """A bare pod replaces one of its own rank, if they have ranks, that was placed before it came and has ended."""
    kept: dict[str, PodInfo] = {}
    ended: dict[str, float] = {}  # When each was placed.
    for member in sorted(members, key=_created):
        uid, annotations, created = member.pod.identity, member.annotations, _created(member)
        if member.gang_name and not owning_job(member.pod):
            earlier = (kept[other] for other, placed in ended.items() if placed < created)
            replaced = min(
                (each for each in earlier if each.annotations.rank == annotations.rank), key=_succeeded, default=None
            )
            # With neither a rank nor a full gang to go by, one that follows a success is only a further member.
            is_full = not annotations.elastic and annotations.gang_size and len(kept) >= annotations.gang_size
            if replaced and (annotations.rank is not None or is_full or not _succeeded(replaced)):
                del kept[replaced.pod.identity], ended[replaced.pod.identity]
            if not member.active:
                ended[uid] = placed_at(member.pod)
        kept[uid] = member
    return kept.values()


def _succeeded(member: PodInfo) -> bool:
    return member.pod.status.phase == "Succeeded"


def _created(member: PodInfo) -> float:
    return seconds(member.pod.metadata.creation_timestamp)
