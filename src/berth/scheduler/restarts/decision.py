"""Decides what to do about the members that a gang has lost. It reads no cache and no clock."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from berth.translate.objects.core import Pod
from berth.translate.workloads.operators.job import owning_job
from berth.translate.workloads.pod_info import PodInfo
from berth.translate.workloads.restarts import (
    already_replaced,
    disruption_of,
    exceeded_its_share,
    is_lost,
    is_marked,
    replacement_among,
    restarted_in_place,
    restarts_together,
)


@dataclass(frozen=True)
class Member:
    """A pod of the gang, which may have gone, and what its node and its workload say about it."""

    info: PodInfo
    fatal: bool
    """Its workload would fail without it, rather than go on with a replacement."""
    owner_stopping: bool
    """Its workload or Job has gone, or is ending its pods."""
    node_deleted: bool
    lost_a_peer: bool
    """It has ended, and another member was disrupted while it ran, which no leader may have seen."""
    job_counts_disruptions: bool
    """Its Job's own podFailurePolicy says that a disruption is a failure."""
    expected: bool
    """Its end is no new loss: it comes of a restart, a suspension or a scale-down."""

    @property
    def pod(self) -> Pod:
        return self.info.pod

    @property
    def disrupted(self) -> bool:
        return self.node_deleted or self.lost_a_peer or bool(disruption_of(self.pod))

    @property
    def deleted(self) -> bool:
        """By its user or its controller."""
        return bool(self.pod.metadata.deletion_timestamp) and not self.disrupted


class Wait(NamedTuple):
    """Berth is evicting the gang. What is left of its losses is decided afterwards."""


class Excuse(NamedTuple):
    """Keep these pods, if any, out of their Jobs' counts of failures. The rest of the gang runs on."""

    pods: Sequence[Pod] = ()


class Restart(NamedTuple):
    causes: Sequence[Member]
    """Empty for a restart that is under way."""
    pods: Sequence[Pod]
    """Those to start again. Empty if that has happened, and the causes have only to be counted and marked."""


Decision: TypeAlias = Wait | Excuse | Restart


def decide(members: Sequence[Member], unplaced: Sequence[PodInfo], evicting: bool, may_evict: bool) -> Decision:
    if any(each.owner_stopping and each.pod.spec.node_name and not each.pod.finished for each in members):
        return Excuse()  # A controller is at work on the gang, as JobSet's is when it restarts its Jobs.
    infos = [each.info for each in members]
    together = restarts_together(infos)
    lost = [each for each in lost_members(members) if not each.expected and not each.owner_stopping]
    if evicting:
        return Wait() if lost else Excuse()
    causes = lost if together else list(filter(_fails_workload, lost))
    if together and not causes and (replacement := replacement_among(unplaced, infos)):
        causes = [each for each in members if each.pod.identity == replacement.pod.identity]
    pods = [each.pod for each in members if not each.owner_stopping]
    if may_evict and (causes or any(pod.active and is_marked(pod) for pod in pods)):
        return Restart(causes, [] if already_replaced([each.pod for each in causes], infos, together) else pods)
    # For a Job that has no policy to ignore them. Its controller waits a second before it counts.
    return Excuse([each.pod for each in lost if each.disrupted and owning_job(each.pod) and not each.pod.active])


def lost_members(members: Sequence[Member]) -> list[Member]:
    """Those that have ended short of success, or are about to, and that no restart has marked."""
    together = restarts_together(each.info for each in members)
    return [
        each
        for each in members
        if not is_marked(each.pod)
        and (together or not each.job_counts_disruptions)
        and (is_lost(each.pod) or restarted_in_place(each.pod) or (each.pod.active and each.node_deleted))
    ]


def _fails_workload(member: Member) -> bool:
    """Whether it would, through no fault of the pod's. To a Job, a deleted pod is a failure like any other."""
    deleted = member.deleted and not owning_job(member.pod) and not member.info.optional_in
    return member.fatal and (member.disrupted or (deleted and not exceeded_its_share(member.pod)))
