"""Publishes the summary from which `berth status`, `berth explain` and the dashboard answer tenants."""

import asyncio
import logging
import time
from http import HTTPStatus

from berth.cache.cluster import Cluster
from berth.cache.status.detail import detail_of
from berth.cache.status.summary import summarise
from berth.informer.stored_summary import NAME, config_maps, pack
from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.scheduler import metrics
from berth.translate.status.cluster_detail import Detail
from berth.translate.status.cluster_summary import Summary

log = logging.getLogger(__name__)

_EVERY_SECONDS = 2
_BYTES_A_SECOND = 50_000
"""A long queue is written less often, since etcd keeps every version for minutes."""

_AGAIN_SECONDS = 60
"""An unchanged summary is written this often, in case someone has deleted it."""

_DETAIL_SHARE = 0.02
"""The most of its time that the scheduler spends on the detail, which takes a look at every device."""


class SummaryWriter:
    def __init__(self, api: Api, cluster: Cluster, namespace: str) -> None:
        self._api, self._cluster, self._config_maps = api, cluster, config_maps(namespace)
        self._size = 0
        self._detail = Detail()
        self._written: tuple[Summary, Detail] | None = None
        self._made_at = self._written_at = self._detail_due = -float("inf")

    def outdated(self) -> tuple[Summary, Detail] | None:
        now = time.monotonic()
        if now < self._made_at + max(_EVERY_SECONDS, self._size / _BYTES_A_SECOND):
            return None
        self._made_at, summary = now, summarise(self._cluster)
        metrics.show(summary)
        if now >= self._detail_due:
            began, self._detail = time.thread_time(), detail_of(self._cluster)
            self._detail_due = now + (time.thread_time() - began) / _DETAIL_SHARE
        parts = summary, self._detail
        return parts if parts != self._written or now > self._written_at + _AGAIN_SECONDS else None

    async def write(self, parts: tuple[Summary, Detail] | None) -> None:
        if parts is None:
            return
        body = await asyncio.to_thread(pack, *parts, time.time())
        self._size = body.size
        try:
            try:
                await self._api.request("PATCH", f"{self._config_maps}/{NAME}", body, content_type=MERGE_PATCH)
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                await self._api.request("POST", self._config_maps, body)
            self._written, self._written_at = parts, time.monotonic()
        except ApiError as error:
            log.warning("%s", error)
