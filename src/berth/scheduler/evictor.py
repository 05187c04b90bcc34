"""Carries out the engine's evictions."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus

from msgspec import structs

from berth.cache.cluster import Cluster
from berth.engine.cycle.decisions import Cause, Evict
from berth.engine.state.assignment import State
from berth.kube.api import Api, ApiError
from berth.scheduler import metrics
from berth.scheduler.restarts.requeue import Requeuer
from berth.scheduler.writes import amend, delete_pod, tell_of
from berth.translate.history.notes import EvictionNote, write_note
from berth.translate.objects import names
from berth.translate.objects.core import Pod, pod_path

log = logging.getLogger(__name__)

PODS_PER_SECOND = 20

_POLL_SECONDS = 0.2
_RETRY_SECONDS = 1
_CONTROLLER_SECONDS = 10
"""How long a workload's controller has to end its pods before Berth does."""

_BUDGET_SECONDS = 2
"""How long a disruption budget's status has to count a pod that has begun to terminate."""


class Evictor:
    def __init__(
        self,
        api: Api,
        cluster: Cluster,
        changed: asyncio.Event,
        notice: float,
        may_evict_for: Callable[[str], Awaitable[bool]],
    ) -> None:
        self._may_evict_for = may_evict_for
        self._api, self._cluster, self._changed, self._notice = api, cluster, changed, notice
        self.requeuer = Requeuer(api, cluster)
        self._next_start = 0.0
        self._uncounted: dict[str, Pod] = {}
        """Victims that their budgets may not show yet. A suspended Job's pods never pass the Eviction API's check."""

    async def evict(self, eviction: Evict) -> None:
        pod_cache, cause = self._cluster.pods, eviction.cause
        winner = pod_cache.title_for(eviction.gang, eviction.for_gang) if eviction.for_gang else ""
        why = _WORDING[cause].format(winner)
        note = self._cluster.run_notes.eviction_note(cause.value, eviction.for_gang, time.time())
        if not eviction.in_the_way:  # Then it goes whatever becomes of the other gang.
            eviction = replace(eviction, for_gang=None)
        if cause is Cause.HURRY:
            eviction = replace(eviction, uids=await self._once_terminating(eviction.uids))
            if not eviction.uids:
                return
        elif eviction.for_gang and not await self._may_evict_for(eviction.for_gang):
            self._spare(eviction)
            return
        metrics.EVICTIONS.labels(cause.value).inc()
        log.info("evicting %s (%d pods): %s", pod_cache.title(eviction.gang), len(eviction.uids), why)
        await self._rate_limit(len(eviction.uids))
        deadline = time.monotonic() + self._notice
        if cause is not Cause.HURRY:
            if not await self._give_notice(eviction, why, deadline):
                self._spare(eviction)
                return
            await self._note(self._running(eviction), note)
            if cause.is_final:
                stopped = await self.requeuer.end(self._present(eviction), why)
            else:
                purpose = "repair" if cause is Cause.BROKEN else cause.value
                stopped = await self.requeuer.requeue(self._present(eviction), winner or purpose)
            await asyncio.gather(
                *(
                    tell_of(self._api, item, "Evicted", why)
                    for item in {i.identity: i for i in stopped.values()}.values()
                )
            )
            await self._note(filter(None, map(self._pod, stopped.keys() - eviction.uids)), note)
            await self._until_terminating(set(stopped))
        await asyncio.gather(*(self._end(uid, cause, deadline) for uid in eviction.uids))
        await asyncio.sleep(_BUDGET_SECONDS)
        for uid in eviction.uids:
            self._uncounted.pop(uid, None)

    async def _note(self, pods: Iterable[Pod], note: EvictionNote) -> None:
        """For history. To whoever else watches, an eviction looks like any deletion."""
        text = write_note(structs.replace(note, at=int(time.time())))
        await asyncio.gather(*(amend(self._api, pod, {names.EVICTED: text}) for pod in pods))

    def _spare(self, eviction: Evict) -> None:
        log.info("sparing %s after all", self._cluster.pods.title(eviction.gang))
        self._cluster.engine.cancel_evictions(pod.identity for pod in self._running(eviction))
        self._changed.set()

    async def _once_terminating(self, uids: tuple[str, ...]) -> tuple[str, ...]:
        """The engine counts a pod as leaving once its eviction is decided, but that eviction may yet be called off."""
        while any((each := self._cluster.pods.assignment(uid)) and each.state is State.EVICTING for uid in uids):
            await asyncio.sleep(_POLL_SECONDS)
        return tuple(uid for uid in uids if (pod := self._pod(uid)) and _terminating(pod))

    async def _rate_limit(self, pods: int) -> None:
        """A gang is evicted all at once, and the next one waits in proportion to its size."""
        turn = max(self._next_start, time.monotonic())
        self._next_start = turn + pods / PODS_PER_SECOND
        await asyncio.sleep(turn - time.monotonic())

    async def _give_notice(self, eviction: Evict, why: str, deadline: float) -> bool:
        """Emit the Events and wait for the disruption budgets. Returns False if the eviction is called off."""
        budgets, overrides, told = self._cluster.budgets, eviction.cause.is_urgent, False
        while not eviction.for_gang or self._cluster.engine.is_waiting(eviction.for_gang):
            pods = self._running(eviction)
            if not overrides and not budgets.allow(pods):
                return False
            go = budgets.allow(pods, self._uncounted.values()) or (overrides and time.monotonic() >= deadline)
            if go:
                self._uncounted |= {pod.identity: pod for pod in pods}
            if (go or overrides) and not told:
                await asyncio.gather(*(tell_of(self._api, pod, "Evicted", why) for pod in self._present(eviction)))
                told = True
            if go:
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def _until_terminating(self, uids: set[str]) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONTROLLER_SECONDS):
                while any((pod := self._pod(uid)) and not _terminating(pod) for uid in uids):
                    await asyncio.sleep(_POLL_SECONDS)

    async def _end(self, uid: str, cause: Cause, deadline: float) -> None:
        """Through the Eviction API. If a budget still refuses when the notice has run out, by deletion."""
        refused = False
        while pod := self._pod(uid):
            left = deadline - (asked := time.monotonic())
            grace = pod.metadata.deletion_grace_period_seconds or pod.spec.termination_grace_period_seconds
            if cause.is_urgent:
                # Never 0, which would free the pod's name while its containers may still hold the GPUs.
                grace = min(grace, max(1, math.ceil(left)))
            elif refused and left <= 0:
                self._cluster.engine.cancel_evictions([uid])
                self._changed.set()
                return
            try:
                await self._remove(pod, grace, forced=refused and left <= 0, requeue=not cause.is_final)
                return
            except ApiError as error:
                if error.status == HTTPStatus.NOT_FOUND:
                    return
                if not refused:
                    log.warning("%s", error)
                if error.transient:  # The pod has not been told, so this time does not come out of its notice.
                    deadline += time.monotonic() - asked + _RETRY_SECONDS
                else:
                    refused = True
            await asyncio.sleep(_RETRY_SECONDS)

    async def _remove(self, pod: Pod, grace: int, forced: bool, requeue: bool) -> None:
        options = {"gracePeriodSeconds": grace, "preconditions": {"uid": pod.identity}}
        meta = {"name": pod.metadata.name, "namespace": pod.metadata.namespace}
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": meta, "deleteOptions": options}
        of_a_job = not _terminating(pod) and self._cluster.pods.owners.job_of(pod)
        if requeue and of_a_job:
            if not forced:  # Dry run first: if the eviction is refused, the pod must keep its Job finalizer.
                trial = {**eviction, "deleteOptions": {**options, "dryRun": ["All"]}}
                await self._api.request("POST", f"{pod_path(pod)}/eviction", trial)
            await self.requeuer.excuse(pod)
        # A Job may be set to ignore evictions, and would then run a pod that is over its max-runtime again and again.
        if forced or (of_a_job and not requeue):
            await delete_pod(self._api, pod, grace)
        else:
            await self._api.request("POST", f"{pod_path(pod)}/eviction", eviction)

    def _pod(self, uid: str) -> Pod | None:
        member = self._cluster.pods.by_uid.get(uid)
        return member.pod if member and not member.finished else None

    def _present(self, eviction: Evict) -> list[Pod]:
        return [pod for uid in eviction.uids if (pod := self._pod(uid))]

    def _running(self, eviction: Evict) -> list[Pod]:
        return [pod for pod in self._present(eviction) if not _terminating(pod)]


_WORDING = {
    Cause.RECLAIM: "It was borrowing, and {} is guaranteed its devices.",
    Cause.HURRY: "It is slow to terminate, and {} is guaranteed its devices.",
    Cause.PRIORITY: "Its room is needed by {}, which has a higher priority.",
    Cause.DEPARTMENT: "It was borrowing devices that the department of {} is entitled to.",
    Cause.IDLE: "Its GPUs have been idle for longer than its virtual cluster allows, and {} waits for them.",
    Cause.OVERTIME: "It has reached its max-runtime.",
    Cause.BROKEN: "Its gang has lost a member, and cannot be made whole where it is.",
    Cause.MAINTENANCE: "A maintenance window has opened on its node.",
}


def _terminating(pod: Pod) -> bool:
    return bool(pod.metadata.deletion_timestamp)
