"""Decides for how long a gang keeps the room of a member that has ended: while its workload means to replace it."""

from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

from berth.cache.owners import is_placeholder
from berth.cache.pods import PodCache
from berth.engine.engine import Engine
from berth.engine.state.assignment import State
from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.workloads.operators import WorkloadKey, key_of
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, lacks_pods, owning_job
from berth.translate.workloads.pod_info import PodInfo, gang_in_workload

UNKNOWN_CONTROLLER_SECONDS = 30
"""The time that a controller is given to replace a pod, where Berth cannot read whether it means to."""


class LostMember(NamedTuple):
    """As it is stored for the next leader."""

    pod: Pod
    since: float


@dataclass
class _Record:
    since: float
    """When the gang last lost a member."""
    lost: dict[str, PodInfo] = field(default_factory=dict)
    """One of the lost members for each of their controllers."""
    pods: dict[str, LostMember] = field(default_factory=dict)
    """By UID, the lost members whose room was kept."""
    judged_by: list[Workload | None] = field(default_factory=list)
    """The versions of their workloads that wanted the room."""
    parent: WorkloadKey | None = None
    """Their RayJob or TrainJob, which restarts them by deleting or suspending their workload."""


class KeptRoom:
    def __init__(self, engine: Engine, pod_cache: PodCache, timeout: float) -> None:
        self._engine, self._pods, self._owners, self._timeout = engine, pod_cache, pod_cache.owners, timeout
        self._records: dict[str, _Record] = {}

    def note(self, member: PodInfo, now: float, parent: WorkloadKey | None = None) -> None:
        """The engine keeps room for this member's successor."""
        record = self._records.setdefault(member.gang, _Record(now))
        record.since, record.judged_by = now, []
        record.lost[next((owner.uid for owner in member.pod.metadata.owner_references), "")] = member
        record.parent = parent or record.parent or self._owners.parent_key(member.pod)
        assignment = self._engine.assignment(member.pod.identity)
        is_moving = assignment and assignment.state is State.EVICTING  # The room that is kept is then elsewhere.
        if member.pod.spec.node_name and not is_moving and not is_placeholder(member.pod.identity):
            record.pods[member.pod.identity] = LostMember(member.pod, now)

    def lost_members(self) -> list[LostMember]:
        return [each for record in self._records.values() for each in record.pods.values()]

    def check(self, now: float, touched: Set[str]) -> None:
        """`touched` has the gangs whose pods have changed."""
        for member, parent in self._pods.take_departed():
            self.note(member, now, parent)
        self._follow_parents(touched)
        for gang, record in list(self._records.items()):
            if not self._engine.keeps_room(gang) or not self._is_wanted(record, now, gang in touched):
                self._engine.give_up_room(gang)
                del self._records[gang]

    def _follow_parents(self, touched: Set[str]) -> None:
        """A RayJob's next attempt has a new cluster, and so is a new gang."""
        by_parent = {record.parent: gang for gang, record in self._records.items() if record.parent}
        for gang in sorted(touched & self._pods.waiting.keys()) if by_parent else ():
            member = next(iter(self._pods.gangs[gang].values()))
            parent = None if member.optional_in or gang in self._records else self._owners.parent_key(member.pod)
            if parent in by_parent and not any(map(self._workload_of, self._records[by_parent[parent]].lost.values())):
                old = by_parent.pop(parent)
                self._engine.pass_room(old, gang)
                self.note(member, self._records.pop(old).since)

    def _is_wanted(self, record: _Record, now: float, touched: bool) -> bool:
        workloads = [self._workload_of(member) for member in record.lost.values()]
        parent = self._owners.workloads.get(record.parent) if record.parent else None
        timeout = self._timeout if parent or any(workloads) else min(self._timeout, UNKNOWN_CONTROLLER_SECONDS)
        if now >= record.since + timeout:
            return False
        if parent and not any(each and (each.finished or _makes_pods(each)) for each in workloads):
            return _makes_pods(parent)
        if not touched and list(map(id, workloads)) == list(map(id, record.judged_by)):
            return True
        record.judged_by = workloads
        return any(map(self._will_be_replaced, record.lost.values(), workloads))

    def _workload_of(self, member: PodInfo) -> Workload | None:
        """A Job that is a gang by itself answers for its pods, even inside a JobSet."""
        by_itself = owning_job(member.pod) and not _in_workloads_gang(member)
        return self._owners.job_of(member.pod) if by_itself else self._owners.named_by(member.pod)

    def _will_be_replaced(self, member: PodInfo, workload: Workload | None) -> bool:
        pods, gang = self._pods, member.gang
        if workload is None:
            return not member.membership and not owning_job(member.pod) and self._looks_short(member)
        if not _makes_pods(workload):
            return False
        if gang in pods.waiting or pods.gang_cache.is_behind(gang):
            return True
        if isinstance(workload, Job):
            return lacks_pods(workload, self._owners.pods(key_of(workload)))
        to_come = (each.membership for each in self._owners.workload_pods(workload).placeholders)
        if _in_workloads_gang(member):
            return any(gang_in_workload(each, member.annotations)[0] == gang for each in to_come)
        return any(True for _ in to_come)

    def _looks_short(self, member: PodInfo) -> bool:
        """Whether a gang under a controller that Berth does not read goes on, and lacks pods."""
        if self._pods.gang_cache.is_behind(member.gang):
            return True
        active = sum(each.active for each in self._pods.gangs.get(member.gang, {}).values())
        goes_on = active or any(key in self._pods.pod_groups.items for key in member.pod_groups)
        return bool(goes_on) and (member.gang in self._pods.waiting or active < (member.annotations.gang_size or 0))


def _makes_pods(workload: Workload) -> bool:
    """One that Berth itself has suspended is about to be resumed."""
    meta = workload.metadata
    paused = workload.suspended and names.REQUEUED_FOR not in meta.annotations
    return not (paused or workload.finished or meta.deletion_timestamp)


def _in_workloads_gang(member: PodInfo) -> bool:
    """As opposed to one that its own annotations, or its Job, put it in."""
    return bool(member.membership and gang_in_workload(member.membership, member.annotations)[0])
