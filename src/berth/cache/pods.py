"""Keeps the engine's assignments and gangs in step with Pods and their workloads."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from berth.cache.affinity import AffinityCache
from berth.cache.assignments import assignment_of
from berth.cache.calendar.run_lengths import RunLengths
from berth.cache.claims.claim_cache import ClaimCache
from berth.cache.disruption_budgets import Budgets
from berth.cache.gangs.gang_cache import GangCache
from berth.cache.nodes import NodeCache
from berth.cache.owners import OwnerCache, PodWithMembership, is_placeholder, placeholder_uid
from berth.cache.pod_groups import PodGroups
from berth.cache.read_pod import after_status_update, read_pod
from berth.cache.source import Source
from berth.cache.tenants import TenantCache
from berth.cache.unreadable import Unreadable
from berth.cache.volumes.volume_cache import VolumeCache
from berth.engine.cycle.decisions import Start
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment, State
from berth.model.errors import BadInput
from berth.model.gang import PodRequirements, title_for
from berth.model.node_info import NodeInfo
from berth.model.reasons import Reason
from berth.translate.objects.core import Object, Pod
from berth.translate.workloads.compat.context import ClusterFacts, GroupKey
from berth.translate.workloads.operators import WorkloadKey, key_of
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, is_sweep
from berth.translate.workloads.operators.membership import Membership
from berth.translate.workloads.pod_info import PodInfo, on_nominated_node
from berth.translate.workloads.spec.scheduler_name import is_for_berth

_MOST_NAMED = 4


class Outcome(NamedTuple):
    """How a pod ended, if it ended by itself."""

    node: str
    team: str
    gang: str
    failed: bool


class PodCache:
    def __init__(
        self,
        engine: Engine,
        nodes: NodeCache,
        tenants: TenantCache,
        source: Source,
        admit: Callable[[Pod, Membership], Pod],
    ) -> None:
        self._engine, self._nodes, self._tenants, self._source = engine, nodes, tenants, source
        self.by_uid: dict[str, PodInfo] = {}
        """Every pod that uses a node or is Berth's to place, by UID."""
        self.pod_groups = PodGroups()
        self.budgets = Budgets(source.is_ready)
        self._facts = ClusterFacts(source.settings, tenants.queues, self.pod_groups.items)
        self._departed: list[tuple[PodInfo, WorkloadKey | None]] = []
        self._outcomes: list[Outcome] = []
        self._refused: dict[str, Reason] = {}
        self.affinity, self.storage = AffinityCache(engine, nodes), VolumeCache(engine, nodes, source)
        self.claims = ClaimCache(engine, nodes, self.by_uid)
        self.owners = OwnerCache(source)
        self.run_lengths = RunLengths(engine)
        self.unreadable = Unreadable(self.owners)
        self._guessed: set[str] = set()
        """Bound pods that were first seen while their workload was unreadable, so that their terms are a guess."""
        self.gang_cache = gangs = GangCache(
            engine, self.owners, tenants, source, self._requirements_of, self.claims.together
        )
        self.gangs, self.waiting = gangs.members, gangs.waiting
        self._admit = admit
        self.placeholder_starts: list[Start] = []
        """Binds for new pods that took over a placeholder's assignment."""

    def put_pod(self, pod: Pod, *, reparse: bool = False) -> None:
        """A status update does not parse the pod again. Pass `reparse` if an object that it is parsed with changed."""
        if not self._is_placed_here(pod):
            pod, known = on_nominated_node(pod), self.by_uid.get(pod.identity)
            was_ours = self.owners.owner(pod) or (known and self.is_ours(known.pod))  # Someone has lifted its gate.
            if was_ours or (known and known.pod.spec.node_name != pod.spec.node_name):
                self.drop_pod(pod)
            if pod.spec.node_name:
                self._store(PodWithMembership(pod, None), reparse=reparse)
        elif not self.owners.add_pod(pod):
            self._store(PodWithMembership(pod, None), reparse=reparse)
        elif entry := self.owners.membership(pod):
            # Count the pod's resources now. Its gang and rank are worked out at the next sync.
            awaited_by = pod.identity not in self.by_uid and entry.membership and entry.membership.gang
            self._store(entry._replace(pod=pod), reparse=reparse)
            if awaited_by and awaited_by != self.by_uid[pod.identity].gang:  # Its annotations put it in another.
                self.gang_cache.changed([awaited_by])

    def _store(self, entry: PodWithMembership, *, reparse: bool = False) -> None:
        pod, uid = entry.pod, entry.pod.identity
        before, known = self.assignment(uid), self.by_uid.get(uid)
        info = after_status_update(known, entry) if known and not reparse else None
        info = info or read_pod(entry, self.owners.job_of(pod), before, self._facts, self._tenants, self._source)
        unreadable = self.unreadable.reason(info)
        info.blocked = unreadable or info.blocked or self._refused.get(uid)
        if unreadable and not before and pod.spec.node_name:
            self._guessed.add(uid)
            info.gang = self._tenants.recorded_gang(info) or info.gang
        elif not unreadable and uid in self._guessed:
            self._guessed.remove(uid)
            info = read_pod(entry, self.owners.job_of(pod), None, self._facts, self._tenants, self._source)
            before = before._replace(gang=info.gang, policy=info.policy) if before and before.gang else before
        if known and known.gang != info.gang:
            self.gang_cache.drop(known)
        self.pod_groups.note(uid, info.pod_groups)
        self.by_uid[uid] = info
        if self._is_placed_here(pod):
            for level in info.annotations.levels():
                self._nodes.want_level(level)
            self.gang_cache.put(info)
        if not pod.active and (not known or known.pod.active) and self.is_ours(pod):
            self.run_lengths.ended(info)
        keeps_room = bool(known and not pod.active and self._note_departure(replace(known, pod=pod)))
        if info.finished:
            self._release(uid, keeps_room)
        elif pod.spec.node_name:
            before = before if before and before.node == pod.spec.node_name else None
            assignment = assignment_of(
                info, before, self.is_ours(pod), self.budgets.charged_for(pod), keeps_room and bool(before)
            )
            requirements = self.affinity.with_affinity(info.pod, assignment.requirements)
            requirements = self.storage.attached.charged(uid, assignment.node, requirements)
            evictable = not (unreadable and unreadable.whole_kind)
            self._engine.put_assignment(assignment._replace(requirements=requirements, evictable=evictable))
            self.placed(info.pod, assignment.node)

    def set_unreadable(self, subject: type[Object] | GroupKey, cause: str | None) -> None:
        """Say why a kind, or one object, cannot be read; or with None that it can be again."""
        causes = self.unreadable.causes
        if causes.get(subject) == cause:
            return
        self.sync_memberships()  # First, so that no guess is corrected from a workload's former state.
        if cause:
            causes[subject] = cause
        else:
            del causes[subject]
        for info in [info for info in self.by_uid.values() if self.unreadable.concerns(info, subject)]:
            if is_placeholder(info.pod.identity):
                self._store(PodWithMembership(info.pod, info.membership), reparse=True)
            else:
                self.put_pod(info.pod, reparse=True)

    def placed(self, pod: Pod, node: str) -> None:
        self.affinity.add(pod)
        self.storage.add(pod, node)
        self.claims.placed(pod)

    def drop_pod(self, pod: Pod) -> None:
        self.owners.remove_pod(pod.identity)
        self._guessed.discard(pod.identity)
        if info := self.by_uid.pop(pod.identity, None):
            if info.pod.active and self.is_ours(info.pod):
                self.run_lengths.ended(info)
            self._release(pod.identity, self._note_departure(info))
            self.pod_groups.note(pod.identity, ())
            self.gang_cache.drop(info)

    def put_workload(self, workload: Workload) -> None:
        before = self.owners.put(workload)
        if before and before.reads_as(workload):
            return
        if isinstance(workload, Job):
            self.gang_cache.changed(sorted(self.gang_cache.jobs.put(workload)))
        same = before is not None and before.inherited == workload.inherited
        for pod in self._pods_of(workload):
            gang = self.by_uid[pod.identity].gang
            if not same:
                self.put_pod(pod, reparse=True)
            if same or gang in self.waiting:  # Its size or status may have changed whether the gang is complete.
                self.gang_cache.changed([gang])

    def drop_workload(self, workload: Workload) -> None:
        """Its pods outlive it for a moment, and must not be placed as if they had never had an owner."""
        self.owners.drop(workload)
        if isinstance(workload, Job):
            self.gang_cache.changed(self.gang_cache.jobs.drop(workload))
        for pod in self._pods_of(workload):
            self.put_pod(pod, reparse=True)

    def _pods_of(self, workload: Workload) -> list[Pod]:
        return [pod for pod in self.owners.pods(key_of(workload)) if pod.identity in self.by_uid]

    def read_again(self, namespaces: Container[str]) -> None:
        for info in [info for info in self.by_uid.values() if info.pod.metadata.namespace in namespaces]:
            if not is_placeholder(info.pod.identity):
                self.put_pod(info.pod, reparse=True)

    def put_pod_group(self, group: Object) -> None:
        self._read_users(self.pod_groups.put(group))

    def drop_pod_group(self, group: Object) -> None:
        self._read_users(self.pod_groups.drop(group))

    def _read_users(self, uids: Iterable[str]) -> None:
        for uid in uids:
            if not is_placeholder(uid):
                self.put_pod(self.by_uid[uid].pod, reparse=True)

    def is_ours(self, pod: Pod) -> bool:
        return is_for_berth(pod.spec, self._source.settings)

    def assignment(self, uid: str) -> Assignment | None:
        """Of a pod that is bound, or is being bound."""
        return self._engine.assignment(uid)

    def unplaced(self, gang: str) -> Iterator[PodInfo]:
        members = self.gangs.get(gang, {})
        return (info for uid, info in members.items() if info.active and not self.assignment(uid))

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def title(self, gang: str) -> str:
        return next((info.title for info in self.gangs.get(gang, {}).values()), gang)

    def title_for(self, reader: str, gang: str) -> str:
        """What the gang `reader` may be told of another."""
        tenant = next((info.tenant for info in self.gangs.get(gang, {}).values()), None)
        return title_for(self.title(reader), self.title(gang), tenant)

    def in_the_way(self, gang: str) -> str:
        """A sentence on whose work the gang waits for, as its owner may know it. Empty if there is none."""
        pods, reader = self._engine.in_the_way(gang), self.title(gang)
        others = {pod.gang: pod.policy.tenant for pod in pods if pod.gang != gang}
        titles = Counter(
            title_for(reader, self.title(key), tenant) if key else "another scheduler's pods"
            for key, tenant in others.items()
        )
        named = [title if n == 1 else title.replace("a job", f"{n} jobs", 1) for title, n in sorted(titles.items())]
        more = f" and {len(named) - _MOST_NAMED} more" if named[_MOST_NAMED:] else ""
        return f"In its way: {', '.join(named[:_MOST_NAMED])}{more}." if named else ""

    def take_back(self, uid: str, reason: Reason) -> None:
        """Undo a decision that could not be carried out. The pod waits until `lift_refusal`."""
        info = self.by_uid.get(uid)
        if info and not info.pod.spec.node_name:
            self._release(uid)
            for other in list(self.gangs.get(info.gang, ())):  # The pods that it would lead to will not be created.
                if is_placeholder(other):
                    self._release(other)
            self._refused[uid] = reason
            self.put_pod(info.pod, reparse=True)

    def lift_refusal(self, uid: str) -> None:
        if self._refused.pop(uid, None) and uid in self.by_uid:
            self.put_pod(self.by_uid[uid].pod)

    def sync_memberships(self) -> None:
        for entries, gangs in self.owners.memberships():
            for entry in entries:
                self._apply_membership(entry)
            self._replace_placeholders(entries)
            for pod, membership, _ in entries:
                if membership is None:  # Last, so that the real pods can first take over their assignments.
                    self.drop_pod(pod)
            self.gang_cache.changed(sorted(gangs))

    def order_by(self, uids: Iterable[str]) -> None:
        """Queue the gangs that the engine does not have yet in the order of these pods."""
        self.gang_cache.changed((self.by_uid[uid].gang for uid in uids), first=True)

    def sync(self, now: float = 0) -> bool:
        """Tell the engine of the gangs that have changed. Returns whether any has."""
        self.sync_memberships()
        self.claims.sync(now)
        self.gang_cache.changed(self.by_uid[uid].gang for uid in self.claims.take_outdated() if uid in self.by_uid)
        if self.affinity.refresh() | self.storage.refresh():
            self.gang_cache.changed(sorted(self.waiting))
        return self.gang_cache.sync(now) | self.storage.attached.sync(now)

    def take_departed(self) -> list[tuple[PodInfo, WorkloadKey | None]]:
        """The members whose room the engine has been told to keep since the last call, each with its parent's key."""
        departed, self._departed = self._departed, []
        return departed

    def _note_departure(self, info: PodInfo) -> bool:
        """For a pod that has ended or begun to. Returns whether its gang keeps its room until the next sync."""
        engine, pod, gang = self._engine, info.pod, info.gang
        assignment = engine.assignment(pod.identity)
        if not assignment or not assignment.gang or assignment.state is not State.ASSUMED:
            return False
        # When one member fails, the others soon do. Only the first says anything about its node.
        is_first = not engine.keeps_room(gang)
        failed = is_first and (info.has_failed or _is_lost(engine.nodes.get(assignment.node)))
        if failed and info.gang_name:
            engine.failed_on(gang, assignment.node)
        if failed or pod.status.phase == "Succeeded":
            self._outcomes.append(Outcome(assignment.node, info.tenant or pod.metadata.namespace, gang, failed))
        has_others = len(self.gangs.get(gang, ())) > 1 or engine.keeps_room(gang) or engine.optional_members(gang)
        job = self.owners.job_of(pod)
        is_done = pod.status.phase == "Succeeded" and not (job and is_sweep(job))
        if is_done or not has_others or not info.has_controller:
            return False
        self._departed.append((info, self.owners.parent_key(pod)))
        return True

    def _apply_membership(self, entry: PodWithMembership) -> None:
        pod, membership, _ = entry
        if membership and is_placeholder(pod.identity):
            with suppress(BadInput):  # Parsing it raises the same error, which becomes the gang's reason.
                pod = self._admit(pod, membership)
            self._store(PodWithMembership(pod, membership), reparse=True)
        elif membership:
            self._store(entry)

    def _replace_placeholders(self, entries: Iterable[PodWithMembership]) -> None:
        real = ((pod.identity, each) for pod, each, _ in entries if each and not is_placeholder(pod.identity))
        planned = {uid: placeholder_uid(membership) for uid, membership in real if not self.assignment(uid)}
        replaced = set(planned.values())

        @cache
        def pods_of(gang: str) -> list[Pod]:
            return [each.pod for uid, each in self.gangs[gang].items() if uid not in replaced]

        for uid, placeholder in planned.items():
            if reserved := self.assignment(placeholder):
                self._replace_placeholder(reserved, self.by_uid[uid], pods_of(self.by_uid[uid].gang))

    def _replace_placeholder(self, reserved: Assignment, info: PodInfo, gang: Sequence[Pod]) -> None:
        """Move a placeholder's assignment to the real pod, if the pod matches its template."""
        self.affinity.remove(reserved.uid)
        self.storage.remove(reserved.uid)
        self.claims.remove(reserved.uid)
        planned = self.by_uid[reserved.uid]
        same_affinity = info.pod.spec.affinity == planned.pod.spec.affinity and info.gang == planned.gang
        requirements = self._requirements_of(info, gang, from_templates=True)
        if not info.active or info.blocked or not same_affinity or isinstance(requirements, Reason):
            return
        if assignment := self._engine.replace_placeholder(reserved.uid, info.pod.identity, requirements):
            self.placed(info.pod, assignment.node)
            self.placeholder_starts.append(Start(info.gang, (assignment,)))

    def _is_placed_here(self, pod: Pod) -> bool:
        return self._source.schedules(pod.spec) or is_placeholder(pod.identity)

    def _release(self, uid: str, keep_room: bool = False) -> None:
        self._engine.release(uid, keep_room)
        self.affinity.remove(uid)
        self.storage.remove(uid)
        self.claims.remove(uid)

    def _requirements_of(
        self, info: PodInfo, gang: Sequence[Pod], from_templates: bool = False
    ) -> PodRequirements | Reason:
        requirements = self.affinity.constrain(info.pod, info.requirements, gang)
        if isinstance(requirements, PodRequirements):
            requirements = self.storage.constrain(info.pod, requirements, gang)
        if isinstance(requirements, PodRequirements):
            requirements = self.claims.constrain(info, requirements, gang, from_templates)
        return requirements


def _is_lost(node: NodeInfo | None) -> bool:
    return node is None or any(
        taint.effect == "NoExecute" and taint.key.startswith("node.kubernetes.io/") for taint in node.taints
    )
