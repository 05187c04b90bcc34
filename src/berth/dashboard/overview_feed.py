"""The scheduler's summary, as last read. It is read again when a page needs it, so an idle dashboard asks for none."""

import asyncio
import time
from http import HTTPStatus

import msgspec

from berth.client.overview import read_overview
from berth.kube.api import Api, ApiError, if_allowed
from berth.model.errors import BadInput
from berth.translate.status.cluster_summary import Overview

_FRESH_SECONDS = 2
_PATIENCE_SECONDS = 1
"""A page waits this long for news, and then shows what there is, with its age."""

_FIRST_PATIENCE_SECONDS = 5
_STALE_SECONDS = 15


class OverviewFeed:
    def __init__(self, api: Api, namespace: str, tries_all: bool) -> None:
        """With `tries_all`, it is for all namespaces if the user may list pods in all."""
        self._api, self._is_scoped = api, not tries_all
        self.namespace = namespace
        """Empty for all."""
        self.overview = Overview()
        self.read_at: float | None = None
        self.error: ApiError | None = None
        self._reading: asyncio.Task[None] | None = None
        self._tried_at = -float("inf")

    @property
    def is_stale(self) -> bool:
        return self.read_at is None or self.error is not None or time.time() - self.read_at > _STALE_SECONDS

    async def scope(self) -> str:
        """The namespace, once the cluster has said what the user may see."""
        while not self._is_scoped:
            await self.refresh()
            await asyncio.sleep(0 if self._is_scoped else _FRESH_SECONDS)
        return self.namespace

    async def refresh(self) -> None:
        if not self._reading or (self._reading.done() and time.monotonic() > self._tried_at + _FRESH_SECONDS):
            self._reading = asyncio.create_task(self._read())
        await asyncio.wait([self._reading], timeout=_PATIENCE_SECONDS if self.read_at else _FIRST_PATIENCE_SECONDS)

    async def _read(self) -> None:
        try:
            if not self._is_scoped:
                if await if_allowed(self._api.request("GET", "/api/v1/pods", params={"limit": "1"})):
                    self.namespace = ""
                self._is_scoped = True
            self.overview = await read_overview(self._api, self.namespace, with_detail=True)
            self.read_at, self.error = time.time(), None
        except ApiError as error:
            self.error = error
            if error.status == HTTPStatus.FORBIDDEN:
                self.overview, self.read_at = Overview(), None
        except (BadInput, msgspec.DecodeError) as error:
            self.error = ApiError(HTTPStatus.BAD_GATEWAY, f"Berth's status cannot be understood: {error}")
        self._tried_at = time.monotonic()
