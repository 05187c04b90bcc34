"""Publishes the summary from which `berth status` and `berth explain` answer tenants."""

import asyncio
import logging
import time
from http import HTTPStatus

from berth.cache.cluster import Cluster
from berth.cache.summarise import summarise
from berth.informer.stored_summary import NAME, config_maps, pack
from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.scheduler import metrics
from berth.translate.status.cluster_summary import Summary

log = logging.getLogger(__name__)

_EVERY_SECONDS = 2
_BYTES_A_SECOND = 50_000
"""A long queue is written less often, since etcd keeps every version for minutes."""

_AGAIN_SECONDS = 60
"""An unchanged summary is written this often, in case someone has deleted it."""


class SummaryWriter:
    def __init__(self, api: Api, cluster: Cluster, namespace: str) -> None:
        self._api, self._cluster, self._config_maps = api, cluster, config_maps(namespace)
        self._size = 0
        self._written: Summary | None = None
        self._made_at = self._written_at = -float("inf")

    def outdated(self) -> Summary | None:
        now = time.monotonic()
        if now < self._made_at + max(_EVERY_SECONDS, self._size / _BYTES_A_SECOND):
            return None
        self._made_at, summary = now, summarise(self._cluster)
        metrics.show(summary)
        return summary if summary != self._written or now > self._written_at + _AGAIN_SECONDS else None

    async def write(self, summary: Summary | None) -> None:
        if summary is None:
            return
        body = await asyncio.to_thread(pack, summary)
        self._size = len(body.packed)
        try:
            try:
                await self._api.request("PATCH", f"{self._config_maps}/{NAME}", body, content_type=MERGE_PATCH)
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                await self._api.request("POST", self._config_maps, body)
            self._written, self._written_at = summary, time.monotonic()
        except ApiError as error:
            log.warning("%s", error)
