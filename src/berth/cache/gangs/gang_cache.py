"""Collects pods into gangs, and tells the engine of those that wait."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeAlias

from berth.cache.gangs.job_gangs import JobGangs
from berth.cache.gangs.optional_members import OptionalMembers
from berth.cache.owners import OwnerCache
from berth.cache.pauses import Pauses
from berth.cache.source import Source
from berth.cache.tenants import TenantCache
from berth.engine.engine import Engine
from berth.model.gang import Gang, PodRequirements
from berth.model.reasons import Gathering, Incomplete, Invalid, JobFailed, Reason, WaitingForGang
from berth.translate.objects.core import Pod
from berth.translate.workloads.gang_keys import workload_gang_name
from berth.translate.workloads.gangs import Together, assemble
from berth.translate.workloads.operators import key_of
from berth.translate.workloads.operators.apps import MUST_BE_PARALLEL, StatefulSet
from berth.translate.workloads.operators.job import lacks_pods
from berth.translate.workloads.pod_info import PodInfo, gang_in_workload, unpinned

_Peers: TypeAlias = Callable[[str], Mapping[Hashable, tuple[str, ...]]]
"""For a gang with optional members, the nodes that they all run on, by topology rule."""


class GangCache:
    def __init__(
        self,
        engine: Engine,
        owners: OwnerCache,
        tenants: TenantCache,
        source: Source,
        requirements_of: Callable[[PodInfo, Sequence[Pod]], PodRequirements | Reason],
        together: Callable[[Pod, Sequence[Pod]], Iterable[Together]],
    ) -> None:
        self._engine, self._owners, self._tenants, self._source = engine, owners, tenants, source
        self._constrain, self._together = requirements_of, together
        self.members: dict[str, dict[str, PodInfo]] = {}
        """By gang and UID."""
        self.waiting: dict[str, Gang] = {}
        """The gangs that have a member with no node assigned."""
        self.jobs = JobGangs(source)
        self._optional = OptionalMembers(engine)
        self._pauses: Pauses[str] = Pauses()
        self._changed: dict[str, None] = {}
        self._touched: set[str] = set()
        self.lacking: set[str] = set()
        """The gangs whose workload has yet to create a pod, and that have none waiting."""

    def put(self, info: PodInfo) -> None:
        uid, key = info.pod.identity, info.gang
        members = self.members.setdefault(key, {})
        like = members.get(uid) or next(reversed(members.values()), None)
        members[uid] = info
        if info.active and self._engine.assignment(uid) and key not in self.waiting:
            self._touched.add(key)  # To assemble it again at each member's bind would be quadratic.
        elif not info.active:
            self._ended(key)
        elif not (like and _only_fills(info, like) and self._pauses.put_off_arrival(key, len(members))):
            self._changed[key] = None

    def drop(self, info: PodInfo) -> None:
        if self.members.get(info.gang, {}).pop(info.pod.identity, None):
            self._ended(info.gang)
            if not self.members[info.gang]:
                del self.members[info.gang]

    def is_behind(self, key: str) -> bool:
        """Whether it has changes that are yet to be read. It counts as touched once they are."""
        return key in self._pauses.behind

    def changed(self, keys: Iterable[str], first: bool = False) -> None:
        """`first` is for gangs that the engine does not have yet, and queues them in this order."""
        if first:
            self._changed = dict.fromkeys(keys) | self._changed
        else:
            self._changed.update(dict.fromkeys(keys))

    def started(self, key: str) -> None:
        gang, main = self.waiting.pop(key, None), self._engine.main_gang(key)
        if gang and main and not gang.group.peers and (gang.group.require or gang.group.prefer):
            self.changed(self._engine.optional_members(main))  # It is the first, so it has chosen the others' domain.
        members = self.members.get(key, {}).values()
        has_more = any(info.annotations.elastic and info.active and not self._node_of(info) for info in members)
        if has_more or self._engine.optional_members(key):
            self._changed[key] = None

    def sync(self, now: float) -> bool:
        """Assemble the gangs that have changed: once each, however many of their pods did."""
        self.changed((*self.jobs.gathered(now), *self._pauses.due(now)))
        changed, self._changed = self._changed, {}
        mains = {key: self._optional.main_gang(key, self.members.get(key, {}).values()) for key in changed}
        peers = cache(self._peers_by_rule)
        # Optional members come last, since whether they may start depends on their main gang.
        optional = {key: None for key in changed if mains[key]}
        for key in changed:
            if key not in optional:
                self._queue(key, now, peers)
        for main in dict.fromkeys(mains[key] or key for key in changed):
            if self._engine.optional_members(main):
                optional |= dict.fromkeys(self._optional.set_running(main, self._runs_whole(main)))
        for key in optional:
            self._queue(key, now, peers)
        self._touched.update(changed)
        return bool(changed)

    def take_touched(self) -> set[str]:
        """The gangs that have changed since this was last called."""
        touched, self._touched = self._touched, set()
        return touched

    def as_a_whole(self, key: str) -> Gang | None:
        """The gang as it would wait if its workload made all its pods again."""
        members = {uid: unpinned(info) for uid, info in self.members[key].items() if info.active}
        return self._assemble(key, members, lambda _: "")

    def _ended(self, key: str) -> None:
        # Optional members may start only while their main gang runs whole, so that must be known at once.
        if self._engine.optional_members(key) or not self._pauses.put_off_ending(key, len(self.members[key])):
            self._changed[key] = None

    def _queue(self, key: str, now: float, peers: _Peers) -> None:
        self.lacking.discard(key)
        if gang := self._assemble(key, self.members.get(key, {}), self._node_of):
            if not gang.blocked and (reason := self._why_not_yet(gang)):
                gang = replace(gang, blocked=reason)
            gang = self._beside_main_gang(gang, peers)
            self._engine.put_gang(self._source.to_queue(gang, now))
            self.waiting[key] = gang
        else:
            self._engine.drop_gang(key)
            self.waiting.pop(key, None)
            if self._lacks_pods(key):
                self.lacking.add(key)
        if not self._source.is_complete:
            self._pause(key, gang, now)

    def _pause(self, key: str, gang: Gang | None, now: float) -> None:
        pods = len(self.members.get(key, ()))
        # One that has started has a deadline for its repair, which follows the pods that arrive.
        if gang and isinstance(lack := gang.blocked, Incomplete) and not gang.group.peers:
            self._pauses.begin(key, now, pods, awaited=lack.size - lack.present)
        elif not gang:
            self._pauses.begin(key, now, pods, all_placed=True)
        else:
            self._pauses.end(key)

    def _lacks_pods(self, key: str) -> bool:
        members, owners = self.members.get(key, {}).values(), self._owners
        if not (member := next((info for info in members if info.active and info.gang_name), None)):
            return False
        if self.jobs.failed(key):
            return True
        if member.membership and gang_in_workload(member.membership, member.annotations)[0]:
            return bool(self._missing(key))
        jobs = {job.identity: job for info in members if (job := owners.job_of(info.pod))}
        return any(lacks_pods(job, owners.pods(key_of(job))) for job in jobs.values())

    def _assemble(self, key: str, members: Mapping[str, PodInfo], node_of: Callable[[PodInfo], str]) -> Gang | None:
        if all(node_of(info) or not info.active for info in members.values()):
            return None
        jobs = {job.identity: job for info in members.values() if (job := self._owners.job_of(info.pod))}
        if self.jobs.of(key) and not any(map(node_of, members.values())):
            jobs |= {job.identity: job for job in self.jobs.of(key) if not job.finished}
        gang = assemble(
            members, list(jobs.values()), self._missing(key), node_of, self._requirements_of, self._together
        )
        if gang and (failed := self.jobs.failed(key)):
            return replace(gang, blocked=JobFailed(failed.metadata.name))
        if gang and isinstance(gang.blocked, Incomplete):
            for pod in (info.pod for info in members.values()):
                if isinstance(owner := self._owners.workload_of(pod), StatefulSet) and owner.starts_in_order:
                    return replace(gang, blocked=Invalid(pod.metadata.name, f"its StatefulSet's {MUST_BE_PARALLEL}"))
        return gang

    def _beside_main_gang(self, gang: Gang, peers: _Peers) -> Gang:
        """An optional member keeps to the domain of the others with its topology rule.

        Multi-host replicas do not draw each other, since such a rule is usually meant for each of them alone.
        """
        group, main = gang.group, self._engine.main_gang(gang.key)
        if not main or group.peers or not (group.require or group.prefer):
            return gang
        rule = _topology_rule(self.members[gang.key][gang.members[0][0]])
        return replace(gang, group=group._replace(peers=peers(main).get(rule, ())), joins_another=True)

    def _peers_by_rule(self, main: str) -> dict[Hashable, tuple[str, ...]]:
        nodes: dict[Hashable, set[str]] = {}
        for key in (main, *self._engine.optional_members(main)):
            for info in self.members.get(key, {}).values():
                if info.active and (key == main or not info.gang_name) and (node := self._node_of(info)):
                    nodes.setdefault(_topology_rule(info), set()).add(node)
        return {rule: tuple(sorted(some)) for rule, some in nodes.items()}

    def _why_not_yet(self, gang: Gang) -> Reason | None:
        if (main := self._engine.main_gang(gang.key)) and not self._optional.runs(main):
            return WaitingForGang(workload_gang_name(main))
        if self.jobs.is_gathering(gang.key) and not gang.group.peers:
            has_a_size = any(info.annotations.gang_size for info in self.members[gang.key].values())
            return None if has_a_size else Gathering("Jobs of this gang")
        return None

    def _runs_whole(self, key: str) -> bool:
        has_pods = any(info.active for info in self.members.get(key, {}).values())
        return has_pods and key not in self.waiting and not self._missing(key)

    def _requirements_of(self, info: PodInfo, gang: Sequence[Pod]) -> PodRequirements | Reason:
        asked = self._constrain(info, gang)
        return asked if isinstance(asked, Reason) else self._tenants.with_defaults(info.tenant, asked)

    def _missing(self, key: str) -> int:
        owners = {owner for info in self.members.get(key, {}).values() if (owner := self._owners.owner(info.pod))}
        return sum(self._owners.missing[owner][key] for owner in owners)

    def _node_of(self, info: PodInfo) -> str:
        assignment = self._engine.assignment(info.pod.identity)
        return assignment.node if assignment else ""


def _only_fills(info: PodInfo, like: PodInfo) -> bool:
    """Whether it is a pending pod that says nothing new of its gang, beside another member or its former self."""
    size, other_size = info.annotations.gang_size, like.annotations.gang_size
    return not info.pod.spec.node_name and not info.blocked and size == other_size


def _topology_rule(info: PodInfo) -> Hashable:
    return info.annotations.require, info.annotations.prefer, info.annotations.scope
