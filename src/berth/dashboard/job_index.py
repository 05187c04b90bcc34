"""The reports of `berth list`, kept current by watches. A change costs only the job that it concerns."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TypeAlias

from berth.client.jobs import SUSPENDED_WITHOUT_PODS, container_problem
from berth.kube.api import Api, ApiError
from berth.kube.watch import Changed, Deleted, Interrupted, Listed, watch
from berth.translate.objects.core import Object, Pod
from berth.translate.objects.decode import from_json, trimmed
from berth.translate.status.workload_report import Report
from berth.translate.status.workload_state import listed_name, reports_of
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, first_pod

log = logging.getLogger(__name__)

_Key: TypeAlias = tuple[str, str]
"""A namespace and a name. It leaves out the kind, since a TrainJob and its JobSet make one report."""

_NEEDED: frozenset[type[Object]] = frozenset({Pod, Job})
_SLICE_SECONDS = 0.01
"""It pauses this often, so that pages are served while a large cluster is read."""

_BATCH_SECONDS = 0.3
_LONGEST_BACKOFF = 5


class JobIndex:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._objects: dict[_Key, dict[str, Object]] = {}
        self._keys: dict[type[Object], dict[str, _Key]] = {kind: {} for kind in _NEEDED | SUSPENDED_WITHOUT_PODS}
        """By kind and UID."""
        self._troubles: dict[str, str] = {}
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
            for item in [item for objects in self._objects.values() for item in objects.values()]:
                self._file(item)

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
        def trim(item: bytes) -> bytes:
            return trimmed(item, kind) if kind is Pod and not container_problem(item) else item

        async for event in watch(self._api, KINDS[kind].path(namespace), trim=trim, longest_backoff=_LONGEST_BACKOFF):
            match event:
                case Listed(items):
                    await self._replace(kind, items)
                    self._listed.add(kind)
                    self._errors.pop(kind, None)
                case Changed(item):
                    self._put(kind, item)
                case Deleted(item):
                    self._drop(kind, from_json(item, Object).identity)
                case Interrupted(error):
                    if error.status == HTTPStatus.FORBIDDEN:
                        await self._replace(kind, [])
                    if kind in _NEEDED:
                        self._errors[kind] = error

    async def _replace(self, kind: type[Object], items: list[bytes]) -> None:
        gone, pause = set(self._keys[kind]), _Pause()
        for item in items:
            gone.discard(self._put(kind, item))
            await pause.if_due()
        for uid in gone:
            self._drop(kind, uid)

    def _put(self, kind: type[Object], data: bytes) -> str:
        """Returns its UID."""
        with _passing_over(kind.KIND):
            item = from_json(data, kind)
            self._file(item)
            if kind is Pod:
                self._troubles[item.identity] = container_problem(data)
            return item.identity
        return ""

    def _file(self, item: Object) -> None:
        pod = first_pod(item) if isinstance(item, Job) else item
        name = listed_name(pod, self._scheduler_names) if isinstance(pod, Pod) else item.metadata.name
        key, keys = (item.metadata.namespace, name), self._keys[type(item)]
        if keys.get(item.identity, key) != key:
            self._drop(type(item), item.identity)
        keys[item.identity] = key
        self._objects.setdefault(key, {})[item.identity] = item
        self._outdated[key] = None

    def _drop(self, kind: type[Object], uid: str) -> None:
        if key := self._keys[kind].pop(uid, None):
            del self._objects[key][uid]
            self._troubles.pop(uid, None)
            self._outdated[key] = None

    def _report(self, key: _Key) -> None:
        self._outdated.pop(key, None)
        self._reports.pop(key, None)
        if not (objects := self._objects.get(key, {}).values()):
            self._objects.pop(key, None)
            return
        jobs, pods = [each for each in objects if type(each) is Job], [each for each in objects if type(each) is Pod]
        workloads = [each for each in objects if isinstance(each, Workload) and type(each) is not Job]
        with _passing_over("/".join(key)):
            self._reports[key] = reports_of(jobs, pods, self._troubles, self._scheduler_names, workloads)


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
