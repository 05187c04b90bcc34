"""The scheduler's summary in its ConfigMap. It names all waiting jobs, so tenants get their part from the webhook."""

import asyncio
import gzip
import time
import zlib
from collections import Counter
from http import HTTPStatus

import msgspec
from msgspec import structs

from berth.kube.api import Api, ApiError
from berth.kube.lease import current_leader, read_lease
from berth.model.errors import BadInput
from berth.translate.objects import names
from berth.translate.status.cluster_summary import Overview, Summary, Waiting

NAME = "berth-status"

_KEY = "summary.json.gz"
_MOST_BYTES = 1_000_000
"""A ConfigMap holds 1 MiB."""

_FRESH_SECONDS = 1


class _Name(msgspec.Struct):
    name: str = NAME


class StoredSummary(msgspec.Struct, rename="camel"):
    """The ConfigMap."""

    metadata: _Name = msgspec.field(default_factory=_Name)
    binary_data: dict[str, bytes] = {}

    @property
    def packed(self) -> bytes:
        return self.binary_data.get(_KEY, b"")


def config_maps(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/configmaps"


def pack(summary: Summary) -> StoredSummary:
    """If the queue does not fit, the namespaces with the most jobs lose their last, so none crowds out another."""
    while len(packed := gzip.compress(msgspec.json.encode(summary), 6, mtime=0)) > _MOST_BYTES and summary.queue:
        most, counts = max(Counter(each.namespace for each in summary.queue).values()) * 2 // 3, Counter[str]()
        kept: list[Waiting] = []
        for each in summary.queue:
            counts[each.namespace] += 1
            kept += [each] * (counts[each.namespace] <= most)
        summary = structs.replace(summary, queue=kept)
    return StoredSummary(binary_data={_KEY: packed})


class SummaryReader:
    """However many ask, it reads the ConfigMap once a second, and unpacks it only when it has changed."""

    def __init__(self, api: Api) -> None:
        self._api, self._turn, self._read_at = api, asyncio.Lock(), -float("inf")
        self._packed = b""
        self._summary: Summary | None = None

    async def read(self, namespace: str, *, with_leader: bool) -> Overview:
        """With only that namespace's jobs, or all if it is empty. To find that there is no leader takes seconds."""
        leader = await current_leader(self._api) if with_leader else None
        async with self._turn:
            if time.monotonic() > self._read_at + _FRESH_SECONDS:
                await self._refresh()
                self._read_at = time.monotonic()
        if (summary := self._summary) and namespace:
            summary = structs.replace(summary, queue=[each for each in summary.queue if each.namespace == namespace])
        return Overview(leader, summary)

    async def _refresh(self) -> None:
        lease, packed = await read_lease(self._api), b""
        if home := lease and lease.metadata.get("annotations", {}).get(names.SUMMARY_NAMESPACE):
            try:
                stored = await self._api.request("GET", f"{config_maps(home)}/{NAME}")
                packed = msgspec.json.decode(stored, type=StoredSummary).packed
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
        if packed != self._packed:
            try:
                self._summary = msgspec.json.decode(gzip.decompress(packed), type=Summary) if packed else None
            except (OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
                raise BadInput(f"ConfigMap {home}/{NAME} is not as the scheduler writes it: {error}") from None
            self._packed = packed
