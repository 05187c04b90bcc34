"""The Events that `kubectl describe` shows of scheduling. They are sent one at a time, and give way to binds."""

import asyncio
import re
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from berth.cache.cluster import Cluster
from berth.kube.api import Api
from berth.kube.events import Subject, tell
from berth.scheduler.writes import subject_of
from berth.translate.objects.core import Pod

_PAUSE_SECONDS = 0.02
_PAUSE_WHILE_BINDING = 0.25

MOST_QUEUED = 1000
"""Of each kind. A waiting pod that finds no room has its turn later; the oldest `Scheduled` is dropped."""

FREE_CHANGES = 5
SETTLE_SECONDS = 60
"""After its first few Events, a pod whose reason keeps changing gets one this often."""

REPEAT_SECONDS = 1800
"""The API server deletes an Event after an hour."""


class _Told(NamedTuple):
    wording: str
    at: float
    times: int


class PodEvents:
    def __init__(self, api: Api, cluster: Cluster, clock: Callable[[], float] = time.monotonic) -> None:
        self._api, self._pods, self._clock = api, cluster.pods, clock
        self._told: dict[str, _Told] = {}
        self._failures: dict[str, str] = {}
        """By UID, the latest message that has yet to be sent."""
        self._starts: deque[tuple[Subject, str]] = deque(maxlen=MOST_QUEUED)
        self._queued = asyncio.Event()

    def waits(self, pod: Pod, message: str) -> None:
        """Call this as often as you like. A change in the message's figures alone is no news."""
        uid, wording, now = pod.identity, without_numbers(message), self._clock()
        told = self._told.get(uid)
        if uid in self._failures and told:
            self._failures[uid], self._told[uid] = message, told._replace(wording=wording)
            return
        pause = REPEAT_SECONDS if told and told.wording == wording else SETTLE_SECONDS
        is_early = told and now < told.at + pause and (told.wording == wording or told.times >= FREE_CHANGES)
        if not is_early and len(self._failures) < MOST_QUEUED:
            self._failures[uid], self._told[uid] = message, _Told(wording, now, told.times + 1 if told else 1)
            self._queued.set()

    def bound(self, pods: Sequence[Pod], nodes: str) -> None:
        """One Event for pods that were bound together: on their workload if they are a gang, else on the first."""
        first, owners = pods[0], self._pods.owners
        if info := self._pods.by_uid.get(first.identity):
            workload = (owners.workload_of(first) or owners.job_of(first)) if info.gang_name and pods[1:] else None
            what = (
                f"{len(pods)} pods of {info.title}" if pods[1:] else f"{first.metadata.namespace}/{first.metadata.name}"
            )
            self._starts.append((subject_of(workload or first), f"Assigned {what} to {nodes}"))
            self._queued.set()

    def forget_placed(self) -> None:
        self._told = {uid: told for uid, told in self._told.items() if self._waiting(uid)}

    async def keep_sending(self, is_binding: Callable[[], bool]) -> None:
        while True:
            await self._queued.wait()
            self._queued.clear()
            while await self.send():
                await asyncio.sleep(_PAUSE_WHILE_BINDING if is_binding() else _PAUSE_SECONDS)

    async def send(self) -> bool:
        """One of each kind, so that neither starves the other. Returns False if there was nothing to send."""
        pod = None
        while self._failures and not pod:
            message = self._failures.pop(uid := next(iter(self._failures)))
            if pod := self._waiting(uid):
                await tell(self._api, subject_of(pod), "FailedScheduling", message)
        if not self._starts:
            return bool(pod)
        subject, message = self._starts.popleft()
        await tell(self._api, subject, "Scheduled", message, warning=False)
        return True

    def _waiting(self, uid: str) -> Pod | None:
        info = self._pods.by_uid.get(uid)
        return info.pod if info and info.active and not info.pod.spec.node_name else None


@lru_cache(maxsize=1024)
def without_numbers(message: str) -> str:
    return re.sub(r"\(.*?\)|[^ ]*[0-9][^ ]*|nodes?", "", message)
