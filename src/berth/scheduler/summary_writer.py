"""Publishes the summary from which `berth status` and `berth explain` answer tenants."""

import logging
import time
from http import HTTPStatus

import msgspec

from berth.cache.cluster import Cluster
from berth.cache.summarise import summarise
from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.scheduler import metrics
from berth.translate.status.cluster_summary import CONFIG_MAPS, KEY, NAME, Summary

log = logging.getLogger(__name__)

_EVERY_SECONDS = 2
_AGAIN_SECONDS = 60
"""An unchanged summary is written this often, in case someone has deleted it."""


class SummaryWriter:
    def __init__(self, api: Api, cluster: Cluster) -> None:
        self._api, self._cluster = api, cluster
        self._written: Summary | None = None
        self._made_at = self._written_at = -float("inf")

    def outdated(self) -> Summary | None:
        now = time.monotonic()
        if now < self._made_at + _EVERY_SECONDS:
            return None
        self._made_at, summary = now, summarise(self._cluster)
        metrics.show(summary)
        return summary if summary != self._written or now > self._written_at + _AGAIN_SECONDS else None

    async def write(self, summary: Summary | None) -> None:
        if summary is None:
            return
        body = {"metadata": {"name": NAME}, "data": {KEY: msgspec.json.encode(summary).decode()}}
        try:
            try:
                await self._api.request("PATCH", f"{CONFIG_MAPS}/{NAME}", body, content_type=MERGE_PATCH)
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
                await self._api.request("POST", CONFIG_MAPS, body)
            self._written, self._written_at = summary, time.monotonic()
        except ApiError as error:
            log.warning("%s", error)
