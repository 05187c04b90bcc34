"""Answers the loss of a gang's member: spares its workload the cost of a disruption, and restarts all where it must.

It acts as soon as a pod changes, since the workload's own controller is about to count the same loss.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf

from msgspec import structs

from berth.cache.cluster import Cluster
from berth.cache.owners import is_placeholder
from berth.engine.state.assignment import State
from berth.kube.api import STRATEGIC_PATCH, Api, ApiError
from berth.kube.events import timestamp
from berth.model.errors import BadInput
from berth.scheduler.lineage import is_stopping, lineage, maker_of
from berth.scheduler.requeue import Requeuer
from berth.scheduler.writes import amend, attempt, tell_of
from berth.translate.admission.pod_failure_policy import counts_disruptions, ignores
from berth.translate.objects import names
from berth.translate.objects.core import Node, Object, Pod, pod_path, seconds
from berth.translate.workloads.operators.base import Workload, number
from berth.translate.workloads.operators.job import owning_job
from berth.translate.workloads.operators.membership import membership_of
from berth.translate.workloads.pod_info import PodInfo, placed_at, salvage_pod_info
from berth.translate.workloads.restarts import (
    Restarting,
    disruption_of,
    failed_by_itself,
    is_lost,
    is_marked,
    is_past,
    replacement_among,
    restarted_in_place,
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

_STUCK_SECONDS = 30


@dataclass
class _Case:
    """A gang that may need something done."""

    since: float = field(default_factory=time.monotonic)
    ended: dict[str, PodInfo] = field(default_factory=dict)
    """By UID, its members that have ended or begun to. The cache may no longer have them in this gang, or at all."""
    expected: set[str] = field(default_factory=set)
    """Those whose end is no new loss: a restart has dealt with them, or their workload was suspended at the time."""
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
        self._cases: dict[str, _Case] = {}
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
        for member in filter(None, map(pods.by_uid.get, uids)):
            self._observe_pod(member.pod, False)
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
        if pod.status.phase == "Succeeded" and uid not in self._ended:
            return
        if not (member := self._ended.pop(uid, None) or self._as_it_ran(uid)):
            self._unread.add(uid)
            return
        if not (member.gang_name or member.membership):
            return
        if gone and pod.active:
            pod = structs.replace(pod, metadata=structs.replace(pod.metadata, deletion_timestamp=timestamp()))
        elif member.finished and failed_by_itself(member.pod):  # It stays a failure when its operator clears it away.
            pod = structs.replace(pod, metadata=structs.replace(pod.metadata, deletion_timestamp=None))
        case = self._open(member.gang)
        if not pod.active and self._is_suspended(pod):
            case.expected.add(uid)
        if not pod.active and not (gone and member.finished):  # That one has had its answer, perhaps long ago.
            case.ended[uid] = replace(member, pod=pod)
            if not gone:
                self._ended[uid] = case.ended[uid]

    def _as_it_ran(self, uid: str) -> PodInfo | None:
        """The cache takes a pod that has ended out of its workload's gang, at its next sync."""
        member = self._pods.by_uid.get(uid)
        if not member or not member.membership or member.membership.pod_set:
            return member
        pod, workload = member.pod, self._owners.named_by(member.pod)
        alive = Pod(structs.replace(pod.metadata, deletion_timestamp=None), pod.spec)
        with suppress(BadInput):
            membership = membership_of(alive, workload) if workload and not workload.finished else None
            facts = self._cluster.admission_facts().cluster
            return salvage_pod_info(pod, self._owners.job_of(pod), facts, membership or member.membership)
        return member

    def _open(self, gang: str) -> _Case:
        if gang not in self._cases:
            self._cases[gang] = _Case()
            self._spawn(self._follow(gang))
        self._cases[gang].changed = True
        return self._cases[gang]

    async def _follow(self, gang: str) -> None:
        case, due = self._cases[gang], inf
        while case.changed or due < inf:
            if case.changed or time.monotonic() >= due:
                case.changed = False
                try:
                    settled = self._is_current() and await self._answer(gang, case)
                except ApiError as error:
                    log.warning("%s", error)
                    settled = False
                due = inf if settled else time.monotonic() + _POLL_SECONDS
            await asyncio.sleep(_PAUSE_SECONDS)
        del self._cases[gang]

    async def _answer(self, gang: str, case: _Case) -> bool:
        """Returns False if it must look again, whether or not a pod changes."""
        self._pods.sync_memberships()
        known = {**self._pods.gangs.get(gang, {}), **case.ended}
        members = [each for uid, each in known.items() if not is_placeholder(uid)]
        gone = [uid for uid in case.ended if uid not in self._pods.by_uid]
        settled = await self._answer_losses(gang, case, members)
        for uid in gone if settled else ():
            case.ended.pop(uid, None)
        return await self._release_stuck(each.pod for each in members if self._is_present(each.pod)) and settled

    async def _answer_losses(self, gang: str, case: _Case, members: list[PodInfo]) -> bool:
        together = any(each.annotations.restarts_together and not each.optional_in for each in members)
        lost = [each for each in members if not is_marked(each.pod) and self._is_lost(each.pod, together)]
        # These may outlast their suspension, and a new leader must not take them for losses of the next attempt.
        expected = [each.pod for each in lost if each.pod.identity in case.expected or self._is_suspended(each.pod)]
        to_mark = (pod for pod in expected if self._is_present(pod) and (together or self._is_fatal(pod)))
        await asyncio.gather(*(amend(self._api, pod, _MARK) for pod in to_mark if not pod.active))
        lost = [each for each in lost if each.pod.identity not in case.expected]
        if stopped := {each.pod.identity: each for each in members if self._is_stopped(each)}:
            # A controller is at work on the gang, as JobSet's is when it restarts its Jobs.
            if any(each.pod.spec.node_name and not each.finished for each in stopped.values()):
                return True
            lost = [each for each in lost if each.pod.identity not in stopped]
        if any(each.state is State.EVICTING for each in self._cluster.engine.assignments_of(gang)):
            return not lost
        disrupted = [each.pod for each in lost if disruption_of(each.pod) or self._is_on_deleted_node(each.pod)]
        if together:
            replacement = replacement_among(list(self._pods.unplaced(gang)), members)
            causes = [each.pod for each in lost] or ([replacement.pod] if replacement else [])
        else:
            # To a Job, a deleted pod is a failure. An optional member is deleted whenever its workload shrinks.
            needed = (each.pod for each in lost if not each.optional_in and each.pod not in disrupted)
            deleted = [pod for pod in needed if pod.metadata.deletion_timestamp and not owning_job(pod)]
            causes = [pod for pod in (*disrupted, *deleted) if self._is_fatal(pod)]
        pods = [each.pod for each in members if each.pod.identity not in stopped]
        if causes or any(pod.active and is_marked(pod) for pod in pods):
            return await self._restart(gang, case, causes, [] if is_past(causes, members, together) else pods)
        # For a Job that has no policy to ignore them. Its controller waits a second before it counts.
        uncounted = [
            pod for pod in disrupted if owning_job(pod) and not pod.active and pod.identity not in case.excused
        ]
        await self._excuse(uncounted, {})
        case.excused.update(pod.identity for pod in uncounted)
        return True

    async def _restart(self, gang: str, case: _Case, lost: list[Pod], pods: list[Pod]) -> bool:
        """Each step is safe to repeat, and the lost pods are marked last, so a new leader can finish this."""
        failed = [pod for pod in lost if failed_by_itself(pod)]
        if any(restarted_in_place(pod) and time.time() < placed_at(pod) + _SHORTEST_RUN_SECONDS for pod in failed):
            return False
        judged_by_operator = any(pod.finished and not owning_job(pod) for pod in failed)
        if judged_by_operator and time.monotonic() < case.since + _CONTROLLER_SECONDS:
            return False
        running = [pod for pod in pods if pod.active and (pod.spec.node_name or self._pods.assignment(pod.identity))]
        if not any(self._pods.unplaced(gang)) and not all(pod.metadata.owner_references for pod in running):
            return True  # Nothing would make these again. They go when their user brings a replacement.
        first = min(failed, key=_ended_at, default=None)
        if not await self._charge(failed):
            return False
        stopped: dict[str, Workload] = {}
        if lost and (running or any(self._is_fatal(pod) and not owning_job(pod) for pod in lost)):
            cause = first or lost[0]
            what = "has failed" if first else "was lost" if cause.spec.node_name else "replaces a lost one"
            why = f"Pod {cause.metadata.name} {what}, so the whole gang starts again."
            # First of all, since an operator fails its job as soon as it sees the lost pod end.
            stopped = await self._requeuer.requeue([*running, *lost], "restart")
            maker = maker_of(self._owners, cause)
            if not case.told:
                case.told = True
                log.info("restarting %s/%s: %s", cause.metadata.namespace, (maker or cause).metadata.name, why)
                self._spawn(tell_of(self._api, lineage(self._owners, maker)[0] if maker else cause, "Restarting", why))
        # The Job keeps the first failure, for its own count and its delay before the next attempt.
        ended = [pod for pod in lost if pod.spec.node_name and not pod.active and pod is not first]
        await self._excuse([*(pod for pod in running if not is_marked(pod)), *ended], _MARK)
        if first and first.finished and not await amend(self._api, first, _MARK) and self._is_present(first):
            return False
        case.expected.update(pod.identity for pod in (*running, *lost))  # One that has gone cannot show its mark.
        if stopped:
            await asyncio.sleep(_CONTROLLER_SECONDS)
        left = [pod for pod in running if (now := self._pods.by_uid.get(pod.identity)) and now.active]
        await asyncio.gather(*map(self._requeuer.mark_disrupted, left))
        await asyncio.gather(*map(self._requeuer.delete, left))
        return not (lost or left)

    async def _charge(self, failed: list[Pod]) -> bool:
        """Count one restart for all these failures. Returns False if the gang is not to restart now."""
        failed = [each for each in failed if not ((job := self._owners.job_of(each)) and ignores(job, each))]
        if not (pod := min(failed, key=_ended_at, default=None)):
            return True
        payers = [each for one in failed if (each := self._owners.job_of(one) or maker_of(self._owners, one))]
        payer = self._owners.job_of(pod) or maker_of(self._owners, pod)
        counted = {each.metadata.annotations.get(names.LAST_FAILURE) for each in payers}
        if not payer or payer.retries is None or any(each.identity in counted for each in failed):
            return True
        restarts = number(payer.metadata.annotations.get(names.RESTARTS)) or 0
        if restarts < payer.retries:
            return await amend(self._api, payer, {names.RESTARTS: str(restarts + 1), names.LAST_FAILURE: pod.identity})
        if not payer.retries and owning_job(pod) and pod.finished:  # The Job is about to fail by its own count.
            return False
        why = f"Pod {pod.metadata.name} has failed, and the backoffLimit of {payer.retries} allows no more restarts."
        if target := await self._requeuer.end_workload(payer, why):
            await tell_of(self._api, target, "BackoffLimitExceeded", why)
        return False

    async def _excuse(self, pods: Iterable[Pod], annotations: dict[str, str]) -> None:
        async def excuse(pod: Pod) -> None:
            try:
                await self._requeuer.excuse(pod, annotations)
            except ApiError as error:
                if not error.outdated and self._is_present(pod):
                    raise

        await asyncio.gather(*map(excuse, pods))

    async def _release_stuck(self, pods: Iterable[Pod]) -> bool:
        """Fail a Job's pods that are terminating on an unreachable node. Returns False if some are not due yet.

        A Job with a pod failure policy replaces only pods that have ended, and that node's kubelet cannot say so.
        """
        stuck = [
            pod
            for pod in pods
            if pod.metadata.deletion_timestamp
            and not pod.finished
            and (job := self._owners.job_of(pod))
            and job.failure_rules
        ]
        for pod in stuck:
            node = self._cluster.nodes.items.get(pod.spec.node_name)
            unreachable = node and any(each.key == "node.kubernetes.io/unreachable" for each in node.spec.taints)
            if unreachable and time.time() > seconds(pod.metadata.deletion_timestamp) + _STUCK_SECONDS:
                status = {"phase": "Failed", "reason": "NodeLost", "message": f"{pod.spec.node_name} is unreachable."}
                patch = {"metadata": {"uid": pod.metadata.uid}, "status": status}
                await attempt(self._api, "PATCH", f"{pod_path(pod)}/status", patch, STRATEGIC_PATCH)
        return not stuck

    def _is_lost(self, pod: Pod, together: bool) -> bool:
        if not together and (job := self._owners.job_of(pod)) and counts_disruptions(job):
            return False
        return is_lost(pod) or restarted_in_place(pod) or (pod.active and self._is_on_deleted_node(pod))

    def _is_on_deleted_node(self, pod: Pod) -> bool:
        since = self._deleted_nodes.get(pod.spec.node_name)
        return since is not None and time.monotonic() > since + _NODE_SECONDS

    def _is_fatal(self, pod: Pod) -> bool:
        """Whether its workload would not go on with a replacement."""
        maker = maker_of(self._owners, pod)
        return bool(maker and not all(each.survives_loss_of(pod) for each in lineage(self._owners, maker)))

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


def _ended_at(pod: Pod) -> tuple[float, str]:
    return max((seconds(each.last_transition_time) for each in pod.status.conditions), default=0), pod.metadata.name
