"""Watches the pods that Berth has placed, for history."""

import time
from collections.abc import Iterable

import msgspec

from berth.kube.api import Api
from berth.kube.watch import Changed, Deleted, Interrupted, Listed, Relisting, watch
from berth.translate.history.pod_runs import PodRun, WatchedPod, merged, observed, vanished
from berth.translate.objects import names
from berth.translate.objects.decode import trimmed

_NOTED = names.RUN.encode()
_RETRY_SECONDS = 1
"""A pod that is deleted while the watch is down leaves no word of when, so it is tried again soon."""

_MOST_CHANGES = 100_000


class PodRunWatcher:
    def __init__(self, api: Api, running: Iterable[PodRun] = (), last_watched: float = 0) -> None:
        """`running` is what was known at `last_watched`."""
        self._api = api
        self._running = {pod.uid: pod for pod in running}
        self._finished: set[str] = set()
        """Pods that have ended and still exist."""
        self._changes: dict[str, PodRun] = {}
        self._lost_at: float | None = last_watched
        self.problem = ""

    @property
    def watched_until(self) -> float:
        return time.time() if self._lost_at is None else self._lost_at

    def take_changes(self) -> list[PodRun]:
        changes, self._changes = self._changes, {}
        return list(changes.values())

    def put_back(self, changes: Iterable[PodRun]) -> None:
        """For changes that could not be stored. Past a limit, those of ended pods are left to the other watchers."""
        for pod in changes:
            if not pod.end or len(self._changes) < _MOST_CHANGES:
                self._changes[pod.uid] = merged(self._changes.get(pod.uid), pod)

    async def follow(self) -> None:
        bound = {"fieldSelector": "spec.nodeName!="}
        events = watch(self._api, "/api/v1/pods", bound, strict=True, trim=_trim, longest_backoff=_RETRY_SECONDS)
        async for event in events:
            match event:
                case Changed(item):
                    self._observe(item, time.time())
                case Deleted(item):
                    self._finished.discard(self._observe(item, time.time(), gone=True))
                case Listed(items):
                    self._replace(items)
                    items.clear()  # Or this variable would keep the list in memory for as long as the watch lasts.
                case Relisting():
                    self._lost_at = self.watched_until
                case Interrupted(error):
                    self._lost_at, self.problem = self.watched_until, f"it cannot watch pods: {error.cause}"

    def _replace(self, items: list[bytes]) -> None:
        now = time.time()
        unwatched = max(0, now - self.watched_until)
        listed = {self._observe(item, now, unwatched=unwatched) for item in items}
        for uid in self._running.keys() - listed:
            self._note(vanished(self._running[uid], now, unwatched))
        self._finished &= listed
        self._lost_at, self.problem = None, ""

    def _observe(self, item: bytes, now: float, *, gone: bool = False, unwatched: float = 0) -> str:
        """Returns the pod's UID, if it is Berth's."""
        if _NOTED not in item:
            return ""
        pod = msgspec.json.decode(item, type=WatchedPod)
        if pod.metadata.uid not in self._finished and (seen := observed(pod, now, gone=gone, unwatched=unwatched)):
            self._note(seen)
        return pod.metadata.uid

    def _note(self, seen: PodRun) -> None:
        known = self._running.pop(seen.uid, None)
        if (pod := merged(known, seen)) != known:
            self._changes[pod.uid] = pod
        if pod.end:
            self._finished.add(pod.uid)
        else:
            self._running[pod.uid] = pod


def _trim(item: bytes) -> bytes:
    return trimmed(item, WatchedPod) if _NOTED in item else b""
