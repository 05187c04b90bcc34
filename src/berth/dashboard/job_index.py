"""The reports of `berth list`, kept current by watches. A change costs only the job that it concerns."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import NamedTuple, TypeAlias

from berth.client.jobs import SUSPENDED_WITHOUT_PODS, container_problem
from berth.kube.api import Api, ApiError
from berth.kube.watch import Changed, Deleted, Interrupted, Listed, watch
from berth.translate.objects.core import Object, Pod
from berth.translate.objects.decode import compact, from_json
from berth.translate.status.workload_report import Report
from berth.translate.status.workload_state import listed_name, reports_of
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, first_pod

log = logging.getLogger(__name__)

_Key: TypeAlias = tuple[str, str]
"""A namespace and a name. It leaves out the kind, since a TrainJob and its JobSet make one report."""

_NEEDED: frozenset[type[Object]] = frozenset({Pod, Job})
_SLICE_SECONDS = 0.02
"""It pauses this often, so that pages are served while a large cluster is read."""

_BATCH_SECONDS = 0.3
_LONGEST_BACKOFF = 5


class _Entry(NamedTuple):
    """An object, as it is kept until its job's report must be made again."""

    kind: type[Object]
    uid: str
    key: _Key
    data: bytes
    """The JSON of the fields that Berth reads. Decoded, they take twice the memory."""
    trouble: str
    """Why a pod's containers are not running."""


class JobIndex:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._entries: dict[_Key, dict[str, _Entry]] = {}
        self._keys: dict[type[Object], dict[str, _Key]] = {kind: {} for kind in _NEEDED | SUSPENDED_WITHOUT_PODS}
        """By kind and UID."""
        self._reports: dict[_Key, list[Report]] = {}
        self._outdated: dict[_Key, None] = {}
        self._listed: set[type[Object]] = set()
        self._errors: dict[type[Object], ApiError] = {}
        self._scheduler_names: tuple[str, ...] = ()
        self.is_complete = False
        """Whether every job has had a report."""

    @property
    def error(self) -> ApiError | None:
        """Why the reports may be old, or are missing."""
        return next(iter(self._errors.values()), None)

    def __iter__(self) -> Iterator[Report]:
        return (report for reports in self._reports.values() for report in reports)

    def find(self, namespace: str, kind: str, name: str) -> Report | None:
        """`kind` is in lower case."""
        if (key := (namespace, name)) in self._outdated and self._listed >= _NEEDED:
            self._report(key)
        return next((each for each in self._reports.get(key, ()) if each.kind.lower() == kind), None)

    def set_scheduler_names(self, names: Iterable[str]) -> None:
        if (names := tuple(names)) != self._scheduler_names:
            self._scheduler_names = names
            self._outdated = dict.fromkeys(self._entries)

    async def follow(self, namespace: str) -> None:
        async with asyncio.TaskGroup() as group:
            for kind in self._keys:
                group.create_task(self._watch(kind, namespace))
            while True:
                await asyncio.sleep(_BATCH_SECONDS)
                if self._listed >= _NEEDED:
                    await self._catch_up()

    async def _catch_up(self) -> None:
        pause = _Pause()
        for key in list(self._outdated):
            self._report(key)
            await pause.if_due()
        self.is_complete = True

    async def _watch(self, kind: type[Object], namespace: str) -> None:
        read = partial(_entry_of, kind)
        async for event in watch(self._api, KINDS[kind].path(namespace), trim=read, longest_backoff=_LONGEST_BACKOFF):
            match event:
                case Listed(items):
                    await self._replace(kind, items)
                    self._listed.add(kind)
                    self._errors.pop(kind, None)
                case Changed(item):
                    if entry := read(item):
                        self._put(entry)
                case Deleted(item):
                    self._drop(kind, from_json(item, Object).identity)
                case Interrupted(error):
                    if error.status == HTTPStatus.FORBIDDEN:
                        await self._replace(kind, [])
                    if kind in _NEEDED:
                        self._errors[kind] = error

    async def _replace(self, kind: type[Object], entries: list[_Entry | None]) -> None:
        gone, pause = set(self._keys[kind]), _Pause()
        for entry in filter(None, entries):
            self._put(entry)
            gone.discard(entry.uid)
            await pause.if_due()
        for uid in gone:
            self._drop(kind, uid)

    def _put(self, entry: _Entry) -> None:
        kind, uid, key = entry.kind, entry.uid, entry.key
        if self._keys[kind].get(uid, key) != key:
            self._drop(kind, uid)
        if (entries := self._entries.setdefault(key, {})).get(uid) != entry:
            self._keys[kind][uid], entries[uid], self._outdated[key] = key, entry, None

    def _drop(self, kind: type[Object], uid: str) -> None:
        if key := self._keys[kind].pop(uid, None):
            del self._entries[key][uid]
            self._outdated[key] = None

    def _report(self, key: _Key) -> None:
        self._outdated.pop(key, None)
        self._reports.pop(key, None)
        if not (entries := self._entries.get(key, {}).values()):
            self._entries.pop(key, None)
            return
        with _passing_over("/".join(key)):
            objects = [from_json(each.data, each.kind) for each in entries]
            troubles = {each.uid: each.trouble for each in entries}
            jobs, pods = [e for e in objects if type(e) is Job], [e for e in objects if type(e) is Pod]
            workloads = [each for each in objects if isinstance(each, Workload) and type(each) is not Job]
            self._reports[key] = reports_of(jobs, pods, troubles, self._scheduler_names, workloads)


def _entry_of(kind: type[Object], data: bytes) -> _Entry | None:
    with _passing_over(kind.KIND):
        item = from_json(data, kind)
        pod = first_pod(item) if isinstance(item, Job) else item
        key = item.metadata.namespace, listed_name(pod) if isinstance(pod, Pod) else item.metadata.name
        return _Entry(kind, item.identity, key, compact(item), container_problem(data) if kind is Pod else "")
    return None


@contextmanager
def _passing_over(what: str) -> Iterator[None]:
    """Anyone can write an object, and no one object may end the dashboard."""
    try:
        yield
    except Exception as error:
        log.warning("cannot show %s: %r", what, error)


class _Pause:
    def __init__(self) -> None:
        self._due = time.monotonic() + _SLICE_SECONDS

    async def if_due(self) -> None:
        if time.monotonic() > self._due:
            await asyncio.sleep(0.001)  # Not 0: a request takes several passes of the loop.
            self._due = time.monotonic() + _SLICE_SECONDS
