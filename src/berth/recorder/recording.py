"""Keeps the database up to date. It outwaits any failure of the database, and says what that is."""

import asyncio
import logging
import time

from prometheus_client import Gauge

from berth.informer.journal import Journal
from berth.informer.pod_runs import PodRunWatcher
from berth.kube.api import Api, ApiError
from berth.recorder.database import Database, DatabaseError
from berth.recorder.store import Store

log = logging.getLogger(__name__)

_WRITE_SECONDS = 1
_JOURNAL_SECONDS = 5
_IDLE_WRITE_SECONDS = 10
"""With nothing to store it still notes that it is watching, which also shows whether the database can be written."""

_EXPIRE_SECONDS = 600

_RECORDED = Gauge("berth_recorded_until_timestamp_seconds", "The time up to which history is stored.")


class Recorder:
    def __init__(self, api: Api, database: Database, namespace: str, retention: float) -> None:
        self._api, self._database, self._retention = api, database, retention
        self._store, self._journal = Store(database), Journal(api, namespace)
        self._watcher: PodRunWatcher | None = None
        self._failure = "it is opening its database"
        self._turn = asyncio.Lock()
        self._written_at = 0.0

    @property
    def is_open(self) -> bool:
        return self._watcher is not None

    @property
    def problem(self) -> str:
        """Why runs are not being stored, if they are not."""
        return self._failure or (self._watcher.problem if self._watcher else "")

    async def run(self) -> None:
        self._watcher = watcher = await self._open()
        log.info("ready, with %s", self._database.title)
        await asyncio.gather(watcher.follow(), self._keep_writing(), self._keep_draining(), self._keep_expiring())

    async def flush(self) -> None:
        """Store what the watcher has seen. A query calls this first, so that its answer is up to date."""
        async with self._turn:
            if not (watcher := self._watcher):
                return
            changes, until = watcher.take_changes(), watcher.watched_until
            if not changes and time.monotonic() < self._written_at + _IDLE_WRITE_SECONDS and not self._failure:
                return
            try:
                await asyncio.to_thread(self._store.record, changes, until)
                changes, self._failure, self._written_at = [], "", time.monotonic()
                _RECORDED.set(until)
            except DatabaseError as error:
                self._fail(f"it cannot write to {error}")
            finally:
                watcher.put_back(changes)

    async def _open(self) -> PodRunWatcher:
        while True:
            try:
                await asyncio.to_thread(self._database.migrate)
                running, last_watched = await asyncio.to_thread(self._store.running)
            except DatabaseError as error:
                self._fail(f"it cannot open its database: {error}")
                await asyncio.sleep(_WRITE_SECONDS)
            else:
                self._failure = ""
                return PodRunWatcher(self._api, running, last_watched)

    async def _keep_writing(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_SECONDS)
            await self.flush()

    async def _keep_draining(self) -> None:
        """An entry is removed only once it is stored."""
        while True:
            try:
                if not self._failure:
                    async for entry in self._journal.entries():
                        async with self._turn:
                            await asyncio.to_thread(self._store.record, entry.pods)
                        await self._journal.remove(entry.metadata)
            except (ApiError, DatabaseError) as error:
                log.warning("cannot store the journal: %s", error)
            await asyncio.sleep(_JOURNAL_SECONDS)

    async def _keep_expiring(self) -> None:
        while True:
            try:
                async with self._turn:
                    more = await asyncio.to_thread(self._store.expire, time.time() - self._retention)
            except DatabaseError as error:
                log.warning("cannot forget old runs: %s", error)
                more = False
            await asyncio.sleep(_WRITE_SECONDS if more else _EXPIRE_SECONDS)

    def _fail(self, failure: str) -> None:
        if failure != self._failure:
            log.warning("%s", failure)
        self._failure = failure
