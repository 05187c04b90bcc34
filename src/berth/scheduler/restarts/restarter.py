"""Follows each gang that has lost a member, and carries out what `decision.decide` says of it.

It acts as soon as a pod changes, since the workload's own controller is about to count the same loss.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from math import inf

from msgspec import structs

from berth.cache.cluster import Cluster
from berth.cache.lineage import controller_of, is_fatal, is_stopping, lineage, maker_of
from berth.cache.owners import is_placeholder
from berth.engine.state.assignment import State
from berth.kube.api import Api, ApiError
from berth.kube.events import timestamp
from berth.scheduler.restarts.decision import Excuse, Member, Restart, decide, lost_members
from berth.scheduler.restarts.ended_pods import as_they_ran, has_lost_membership
from berth.scheduler.restarts.requeue import Requeuer
from berth.scheduler.restarts.retries import first_to_end, take_retry
from berth.scheduler.restarts.scale_down import bound_members, has_newer_spec, no_longer_needed
from berth.scheduler.restarts.stuck_pods import end_if_stuck, holds_up_its_job
from berth.scheduler.writes import amend, tell_of
from berth.translate.admission.pod_failure_policy import counts_disruptions
from berth.translate.objects import names
from berth.translate.objects.core import Node, Object, Pod
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import owning_job
from berth.translate.workloads.pod_info import PodInfo, placed_at, recorded_size
from berth.translate.workloads.restarts import (
    Restarting,
    disruption_of,
    failed_by_itself,
    is_marked,
    lost_a_peer,
    restarted_in_place,
    restarts_together,
    was_interrupted,
)

log = logging.getLogger(__name__)

_MARK = {names.REQUEUED_FOR: "restart"}
_POLL_SECONDS = 0.5
_PAUSE_SECONDS = 0.05
"""A large gang's pods change all at once, and one look will do for many."""

_CONTROLLER_SECONDS = 2
"""For an operator to act first: to fail its job for a failed pod, or to delete the pods of a suspended one."""

_NODE_SECONDS = 10
"""For a deleted Node to register again. After 40, Kubernetes fails its pods, and an operator may fail their job."""

_SHORTEST_RUN_SECONDS = 10
"""A container that crashes at once restarts its gang no more often than this."""


class _Next(Enum):
    DONE = auto()
    """Until a pod changes."""
    LOOK_AGAIN = auto()
    """Shortly, whether or not one does."""


@dataclass
class _GangState:
    """What is remembered of a gang while it may need something done."""

    since: float = field(default_factory=time.monotonic)
    ended: dict[str, PodInfo] = field(default_factory=dict)
    """By UID, its members that have ended or begun to. The cache may no longer have them in this gang, or at all."""
    expected: set[str] = field(default_factory=set)
    """Those whose end is no new loss: a restart has dealt with them, or their workload was suspended or shrank."""
    excused: set[str] = field(default_factory=set)
    told: bool = False
    changed: bool = True


class Restarter:
    def __init__(
        self,
        api: Api,
        cluster: Cluster,
        is_current: Callable[[], bool],
        spawn: Callable[[Coroutine[None, None, None]], None],
    ) -> None:
        self._api, self._cluster, self._is_current, self._spawn = api, cluster, is_current, spawn
        self._pods, self._owners, self._requeuer = cluster.pods, cluster.pods.owners, Requeuer(api, cluster)
        self._gangs: dict[str, _GangState] = {}
        self._ended: dict[str, PodInfo] = {}
        """By UID, the pods that exist and are not active, each with the gang and annotations that it ran with."""
        self._unread: set[str] = set()
        """Pods that were seen before their gang was known."""
        self._deleted_nodes: dict[str, float] = {}

    def observe(self, item: Object, gone: bool) -> None:
        if isinstance(item, Node) and gone:
            self._deleted_nodes[item.metadata.name] = time.monotonic()
        elif isinstance(item, Node):
            self._deleted_nodes.pop(item.metadata.name, None)
        elif isinstance(item, Pod) and item.spec.node_name and self._pods.is_ours(item):
            self._observe_pod(item, gone)

    def review(self) -> None:
        """Find what no change of a pod announces. Call it regularly, once the cache has synced."""
        pods, (uids, self._unread) = self._pods, (self._unread, set())
        for info in as_they_ran(self._cluster, filter(None, map(pods.by_uid.get, uids))):
            self._note(info, info.pod, False)
        for node in list(self._deleted_nodes):
            if not (assignments := self._cluster.engine.assignments_on(node)):
                del self._deleted_nodes[node]
            for gang in {each.gang for each in assignments if each.gang}:
                self._open(gang)
        for key, waiting in pods.waiting.items():
            if isinstance(waiting.blocked, Restarting):
                self._open(key)

    def _observe_pod(self, pod: Pod, gone: bool) -> None:
        uid = pod.identity
        if pod.active and not (gone or restarted_in_place(pod) or is_marked(pod)):
            return
        if pod.status.phase == "Succeeded" and uid not in self._ended and not disruption_of(pod):
            return
        known = self._pods.by_uid.get(uid)
        if member := self._ended.pop(uid, None if known and has_lost_membership(known) else known):
            self._note(member, pod, gone)
        else:
            self._unread.add(uid)

    def _note(self, member: PodInfo, pod: Pod, gone: bool) -> None:
        """`member` is as the pod ran, and `pod` is as it is now."""
        uid = pod.identity
        if not (member.gang_name or member.membership):
            return
        if was_interrupted(pod):  # The webhook would have said so, had it been up.
            pod = structs.replace(pod, status=structs.replace(pod.status, phase="Failed"))
        if gone and pod.active:
            pod = structs.replace(pod, metadata=structs.replace(pod.metadata, deletion_timestamp=timestamp()))
        elif member.finished and failed_by_itself(member.pod):  # It stays a failure when its operator clears it away.
            pod = structs.replace(pod, metadata=structs.replace(pod.metadata, deletion_timestamp=None))
        state = self._open(member.gang)
        if not pod.active and self._is_suspended(pod):
            state.expected.add(uid)
        if not pod.active and not (gone and member.finished):  # That one has been dealt with, perhaps long ago.
            state.ended[uid] = replace(member, pod=pod)
            if not gone:
                self._ended[uid] = state.ended[uid]

    def _open(self, gang: str) -> _GangState:
        if gang not in self._gangs:
            self._gangs[gang] = _GangState()
            self._spawn(self._follow(gang))
        self._gangs[gang].changed = True
        return self._gangs[gang]

    async def _follow(self, gang: str) -> None:
        state, due = self._gangs[gang], inf
        while state.changed or due < inf:
            if state.changed or time.monotonic() >= due:
                state.changed = False
                try:
                    step = await self._reconcile(gang, state) if self._is_current() else _Next.LOOK_AGAIN
                except ApiError as error:
                    log.warning("%s", error)
                    step = _Next.LOOK_AGAIN
                due = inf if step is _Next.DONE else time.monotonic() + _POLL_SECONDS
            await asyncio.sleep(_PAUSE_SECONDS)
        del self._gangs[gang]

    async def _reconcile(self, gang: str, state: _GangState) -> _Next:
        members = self._members(gang, state)
        gone = [uid for uid in state.ended if uid not in self._pods.by_uid]
        await self._mark_expected(members)
        step = await self._handle_losses(gang, state)
        for uid in gone if step is _Next.DONE else ():
            state.ended.pop(uid, None)
        present = (each.pod for each in members if self._is_present(each.pod))
        terminating = [pod for pod in present if holds_up_its_job(self._cluster, pod)]
        for pod in terminating:
            await end_if_stuck(self._api, self._cluster, pod)
        return _Next.LOOK_AGAIN if terminating else step

    def _members(self, gang: str, state: _GangState) -> list[Member]:
        self._pods.sync_memberships()
        return [
            Member(
                info,
                fatal=is_fatal(self._owners, info),
                owner_stopping=self._is_stopped(info),
                node_deleted=self._is_on_deleted_node(info.pod),
                lost_a_peer=info.finished and any(lost_a_peer(info.pod, each) for each in self._workloads_of(info.pod)),
                job_counts_disruptions=bool((job := self._owners.job_of(info.pod)) and counts_disruptions(job)),
                expected=uid in state.expected,
            )
            for uid, info in {**self._pods.gangs.get(gang, {}), **state.ended}.items()
            if not is_placeholder(uid)
        ]

    async def _mark_expected(self, members: list[Member]) -> None:
        """These may outlast their suspension, and a new leader must not take them for losses of the next attempt."""
        together = restarts_together(each.info for each in members)
        ended = (each for each in lost_members(members) if not each.pod.active and (together or each.fatal))
        expected = (each.pod for each in ended if each.expected or self._is_suspended(each.pod))
        await asyncio.gather(*(amend(self._api, pod, _MARK) for pod in expected if self._is_present(pod)))

    async def _handle_losses(self, gang: str, state: _GangState) -> _Next:
        members = self._members(gang, state)
        if any(self._pods.unreadable.reason(each.info) for each in members):
            return _Next.LOOK_AGAIN
        evicting = any(each.state is State.EVICTING for each in self._cluster.engine.assignments_of(gang))
        decision = decide(members, list(self._pods.unplaced(gang)), evicting, self._cluster.settings.evicts)
        if isinstance(decision, Excuse):
            await self._excuse((pod for pod in decision.pods if pod.identity not in state.excused), {})
            state.excused.update(pod.identity for pod in decision.pods)
            return _Next.DONE
        if not isinstance(decision, Restart):
            return _Next.LOOK_AGAIN
        deleted = [each for each in decision.causes if each.deleted]
        if removed := list(no_longer_needed(self._cluster, gang, deleted)):
            state.expected.update(each.pod.identity for each in removed)
            if len(removed) == len(decision.causes):
                await self._record_size(gang)
            return await self._handle_losses(gang, state)
        controllers = {item.identity: item for each in deleted if (item := controller_of(self._owners, each.pod))}
        if any(await asyncio.gather(*(has_newer_spec(self._api, item) for item in controllers.values()))):
            return _Next.LOOK_AGAIN
        return await self._restart(gang, state, decision)

    async def _record_size(self, gang: str) -> None:
        """Of a gang that has shrunk. Otherwise a pod that is added later would look like a lost one's replacement."""
        bound = bound_members(self._cluster, gang)
        stale = (info.pod for info in bound if recorded_size(info) > len(bound))
        await asyncio.gather(*(amend(self._api, pod, {names.PLACED: str(len(bound))}) for pod in stale))

    async def _restart(self, gang: str, state: _GangState, restart: Restart) -> _Next:
        """Each step is safe to repeat, and the lost pods are marked last, so a new leader can finish this."""
        lost, fatal = [each.pod for each in restart.causes], [each.pod for each in restart.causes if each.fatal]
        failed = [each.pod for each in restart.causes if failed_by_itself(each.pod) and not each.lost_a_peer]
        if any(restarted_in_place(pod) and time.time() < placed_at(pod) + _SHORTEST_RUN_SECONDS for pod in failed):
            return _Next.LOOK_AGAIN
        judged_by_operator = any(pod.finished and not owning_job(pod) for pod in failed)
        if judged_by_operator and time.monotonic() < state.since + _CONTROLLER_SECONDS:
            return _Next.LOOK_AGAIN
        active = (pod for pod in restart.pods if pod.active)
        running = [pod for pod in active if pod.spec.node_name or self._pods.assignment(pod.identity)]
        if not any(self._pods.unplaced(gang)) and not all(pod.metadata.owner_references for pod in running):
            return _Next.DONE  # Nothing would make these again. They go when their user brings a replacement.
        if not await take_retry(self._api, self._owners, self._requeuer, failed):
            return _Next.LOOK_AGAIN
        first = first_to_end(failed)
        stopped: dict[str, Workload] = {}
        if lost and (running or not all(map(owning_job, fatal))):
            # First of all, since only the webhook keeps an operator from failing its job for the lost pod.
            stopped = await self._requeuer.requeue([*running, *lost], "restart", fatal)
            if not state.told:
                state.told = True
                self._announce(first or lost[0], failed=bool(first))
        # The Job keeps the first failure, for its own count and its delay before the next attempt.
        ended = [pod for pod in lost if pod.spec.node_name and not pod.active and pod is not first]
        await self._excuse([*(pod for pod in running if not is_marked(pod)), *ended], _MARK)
        if first and first.finished and not await amend(self._api, first, _MARK) and self._is_present(first):
            return _Next.LOOK_AGAIN
        state.expected.update(pod.identity for pod in (*running, *lost))  # One that has gone cannot show its mark.
        if stopped:
            await asyncio.sleep(_CONTROLLER_SECONDS)
        left = [pod for pod in running if (now := self._pods.by_uid.get(pod.identity)) and now.active]
        await asyncio.gather(*map(self._requeuer.mark_disrupted, left))
        await asyncio.gather(*map(self._requeuer.delete, left))
        return _Next.LOOK_AGAIN if lost or left else _Next.DONE

    def _announce(self, cause: Pod, failed: bool) -> None:
        what = "has failed" if failed else "was lost" if cause.spec.node_name else "replaces a lost one"
        why = f"Pod {cause.metadata.name} {what}, so the whole gang starts again."
        maker = maker_of(self._owners, cause)
        log.info("restarting %s/%s: %s", cause.metadata.namespace, (maker or cause).metadata.name, why)
        self._spawn(tell_of(self._api, lineage(self._owners, maker)[0] if maker else cause, "Restarting", why))

    async def _excuse(self, pods: Iterable[Pod], annotations: dict[str, str]) -> None:
        async def excuse(pod: Pod) -> None:
            try:
                await self._requeuer.excuse(pod, annotations)
            except ApiError as error:
                if not error.outdated and self._is_present(pod):
                    raise

        await asyncio.gather(*map(excuse, pods))

    def _is_on_deleted_node(self, pod: Pod) -> bool:
        since = self._deleted_nodes.get(pod.spec.node_name)
        return since is not None and time.monotonic() > since + _NODE_SECONDS

    def _is_stopped(self, member: PodInfo) -> bool:
        """Whether the pod's workload or Job has gone, or is ending its pods."""
        pod = member.pod
        if (owning_job(pod) and not self._owners.job_of(pod)) or (member.membership and not self._owners.named_by(pod)):
            return True
        return any(map(is_stopping, self._workloads_of(pod)))

    def _is_suspended(self, pod: Pod) -> bool:
        return any(item.suspended for item in self._workloads_of(pod))

    def _workloads_of(self, pod: Pod) -> list[Workload]:
        job, workload = self._owners.job_of(pod), self._owners.named_by(pod)
        return [*([job] if job else []), *(lineage(self._owners, workload) if workload else [])]

    def _is_present(self, pod: Pod) -> bool:
        return pod.identity in self._pods.by_uid
