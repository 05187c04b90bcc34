"""Resumes a Job once those that it follows have succeeded, or fails it once they never will.

It waits suspended, and not as pending pods, which could take the ResourceQuota that the earlier Job needs.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable
from functools import partial
from itertools import islice

import msgspec

from berth.cache.owners import OwnerCache
from berth.kube.api import Api, ApiError, if_allowed
from berth.kube.events import tell
from berth.scheduler.writes import amend, subject_of, tell_of
from berth.translate.objects import names
from berth.translate.objects.core import Object, Part, seconds
from berth.translate.status.dependencies import (
    Dependency,
    DependencyFailed,
    Fate,
    dependencies_of,
    fate_of,
    why_held,
    write_dependencies,
)
from berth.translate.status.suspension import kueue_queue
from berth.translate.workloads.operators.job import Job

log = logging.getLogger(__name__)

_MOST_WRITES = 64

_ARRIVAL_SECONDS = 30
"""For a Job that is named without a UID, and may be further down the same `kubectl apply`."""

_REMEMBER_SECONDS = 600
"""A Job can be deleted the moment that it ends."""

_FAIL_WITHOUT_PODS = {"suspend": False, "parallelism": 0, "activeDeadlineSeconds": 1}
"""A suspended Job's deadline does not run."""


class _Subject(Part):
    name: str = ""
    uid: str = ""


class _Event(Object):
    involved_object: _Subject = msgspec.field(default_factory=_Subject)


class _Events(Part):
    items: tuple[_Event, ...] = ()


class DependencyKeeper:
    def __init__(self, api: Api, owners: OwnerCache) -> None:
        self._api, self._owners = api, owners
        self._held: dict[str, Job] = {}
        self._told: set[str] = set()
        self._deleted: dict[tuple[str, str], tuple[Job, float]] = {}
        """By namespace and name, the Jobs that were lately deleted after they had finished."""

    def observe(self, item: Object, gone: bool) -> None:
        if not isinstance(item, Job):
            return
        meta = item.metadata
        if names.AFTER in meta.annotations and not (gone or item.finished or kueue_queue(item)):
            self._held[item.identity] = item
        else:
            self._held.pop(item.identity, None)
            self._told.discard(item.identity)
        if gone and item.finished:
            self._deleted[meta.namespace, meta.name] = item, time.monotonic()

    async def write(self) -> None:
        """Call it only while the cache is current."""
        writes = list(islice(filter(None, map(self._next_write, self._held.values())), _MOST_WRITES))
        if not writes:
            oldest = time.monotonic() - _REMEMBER_SECONDS
            self._deleted = {key: entry for key, entry in self._deleted.items() if entry[1] > oldest}
        await asyncio.gather(*writes)

    def _next_write(self, job: Job) -> Awaitable[object] | None:
        why = why_held(job, partial(self._fate, job))
        if why is None or not job.suspended:  # Its user may have resumed it, to run it regardless.
            return amend(self._api, job, {names.AFTER: None}, {"suspend": False}, if_unchanged=True)
        if isinstance(why, DependencyFailed):
            return self._fail(job, why) if why.fate is Fate.FAILED else self._fail_unless_it_succeeded(job, why)
        # Those that have succeeded are struck off, since they may be deleted before the others end.
        if (left := [each for each in dependencies_of(job) if each.name in why.jobs]) != dependencies_of(job):
            return amend(self._api, job, {names.AFTER: write_dependencies(left)}, if_unchanged=True)
        if job.identity in self._told:
            return None
        self._told.add(job.identity)
        return tell(self._api, subject_of(job), why.code, str(why), warning=False)

    def _fate(self, job: Job, dependency: Dependency) -> Fate:
        key = job.metadata.namespace, dependency.name
        fate = fate_of(dependency, self._owners.job_named(*key))
        if fate in (Fate.DELETED, Fate.UNKNOWN) and key in self._deleted:
            fate = fate_of(dependency, self._deleted[key][0])
        is_new = time.time() < seconds(job.metadata.creation_timestamp) + _ARRIVAL_SECONDS
        return Fate.UNFINISHED if fate is Fate.UNKNOWN and is_new else fate

    async def _fail_unless_it_succeeded(self, job: Job, why: DependencyFailed) -> None:
        """The earlier Job may have ended and gone while no scheduler watched. Its Events outlast it by an hour."""
        path = f"/api/v1/namespaces/{job.metadata.namespace}/events"
        only = {"fieldSelector": "involvedObject.kind=Job,reason=Completed"}
        try:
            answer = await if_allowed(self._api.request("GET", path, params=only))
        except ApiError as error:
            log.warning("%s", error)
            return
        events = msgspec.json.decode(answer, type=_Events).items if answer else ()
        succeeded = {Dependency(each.involved_object.name, each.involved_object.uid) for each in events}
        # Where no UID is given, an older Event may be of another Job that had the name.
        since = seconds(job.metadata.creation_timestamp)
        recent = (each for each in events if seconds(each.metadata.creation_timestamp) >= since)
        succeeded |= {Dependency(each.involved_object.name) for each in recent}
        dependencies = dependencies_of(job)
        left = [each for each in dependencies if each.name != why.job or each not in succeeded]
        if left == dependencies:
            await self._fail(job, why)
        else:
            after, spec = write_dependencies(left) or None, None if left else {"suspend": False}
            await amend(self._api, job, {names.AFTER: after}, spec, if_unchanged=True)

    async def _fail(self, job: Job, why: DependencyFailed) -> None:
        marks = {names.AFTER: None, names.ENDED: str(why)}
        if await amend(self._api, job, marks, _FAIL_WITHOUT_PODS, if_unchanged=True):
            await tell_of(self._api, job, why.code, str(why))
