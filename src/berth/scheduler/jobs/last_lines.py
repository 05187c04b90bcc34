"""Copies the last lines of a failed or evicted pod's log to its Job, before the pod goes."""

import asyncio
from itertools import islice

import msgspec

from berth.cache.owners import OwnerCache
from berth.kube.api import Api
from berth.scheduler.writes import amend
from berth.translate.objects import names
from berth.translate.objects.core import Object, Pod
from berth.translate.status.last_lines import LastLines, kept_lines, last_lines_of, worth_keeping
from berth.translate.status.workload_report import SUBMITTED
from berth.translate.workloads.operators.job import owning_job

_MOST_WRITES = 16


class LastLinesKeeper:
    def __init__(self, api: Api, owners: OwnerCache) -> None:
        self._api, self._owners = api, owners
        self._unwritten: dict[tuple[str, str, str], list[LastLines]] = {}
        """By the Job's namespace, name and UID."""

    def observe(self, item: Object, gone: bool) -> None:
        if not isinstance(item, Pod) or not SUBMITTED.items() <= item.metadata.labels.items():
            return
        if (lines := last_lines_of(item)) and (job := owning_job(item)):
            key = item.metadata.namespace, job.name, job.uid
            self._unwritten[key] = worth_keeping([*self._unwritten.get(key, ()), lines])

    async def write(self) -> None:
        """Lines stay unwritten until the cached Job shows them, so a write that fails is made again."""
        writes = []
        for key in list(islice(self._unwritten, _MOST_WRITES)):
            (namespace, name, uid), new = key, self._unwritten.pop(key)
            job = self._owners.job_named(namespace, name)
            if not job or job.metadata.uid != uid or job.metadata.deletion_timestamp:
                continue
            if (lines := worth_keeping([*(kept := kept_lines(job)), *new])) != kept:
                self._unwritten[key] = new
                text = msgspec.json.encode(lines).decode()
                writes.append(amend(self._api, job, {names.LAST_LINES: text}, if_unchanged=True))
        await asyncio.gather(*writes)
