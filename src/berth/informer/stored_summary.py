"""The scheduler's summary in its ConfigMap. It names all waiting jobs, so tenants get their part from the webhook."""

import asyncio
import gzip
import time
import zlib
from collections import Counter
from functools import lru_cache
from http import HTTPStatus
from typing import TypeVar

import msgspec
from msgspec import structs

from berth.kube.api import Api, ApiError
from berth.kube.lease import current_leader, read_lease
from berth.model.errors import BadInput
from berth.model.quantity import format_time
from berth.translate.objects import names
from berth.translate.objects.core import seconds
from berth.translate.status.cluster_detail import Detail
from berth.translate.status.cluster_summary import Overview, Summary, Waiting

NAME = "berth-status"

_SUMMARY, _DETAIL, _WRITTEN = "summary.json.gz", "detail.json.gz", "written"
_MOST_BYTES = 1_000_000
"""A ConfigMap holds 1 MiB."""

_FRESH_SECONDS = 1

_T = TypeVar("_T", Summary, Detail)


class _Name(msgspec.Struct):
    name: str = NAME


class StoredSummary(msgspec.Struct, rename="camel"):
    """The ConfigMap."""

    metadata: _Name = msgspec.field(default_factory=_Name)
    binary_data: dict[str, bytes] = {}
    data: dict[str, str] = {}

    @property
    def packed(self) -> bytes:
        return self.binary_data.get(_SUMMARY, b"")

    @property
    def size(self) -> int:
        return sum(map(len, self.binary_data.values()))


def config_maps(namespace: str) -> str:
    return f"/api/v1/namespaces/{namespace}/configmaps"


def pack(summary: Summary, detail: Detail, now: float) -> StoredSummary:
    """If the queue does not fit, the namespaces with the most jobs lose their last, so none crowds out another."""
    if len(details := _packed(detail)) > _MOST_BYTES // 2:
        details = _packed(structs.replace(detail, nodes=(), hardware=(), states=(), cells=()))
    while len(packed := _packed(summary)) + len(details) > _MOST_BYTES and summary.queue:
        most, counts = max(Counter(each.namespace for each in summary.queue).values()) * 2 // 3, Counter[str]()
        kept: list[Waiting] = []
        for each in summary.queue:
            counts[each.namespace] += 1
            if counts[each.namespace] <= most:
                kept.append(each)
        summary = structs.replace(summary, queue=kept)
    return StoredSummary(binary_data={_SUMMARY: packed, _DETAIL: details}, data={_WRITTEN: format_time(now)})


def _packed(part: Summary | Detail) -> bytes:
    return gzip.compress(msgspec.json.encode(part), 6, mtime=0)


class SummaryReader:
    """However many ask, it reads the ConfigMap once a second, and unpacks a part only when it has changed."""

    def __init__(self, api: Api) -> None:
        self._api, self._turn, self._read_at = api, asyncio.Lock(), -float("inf")
        self._stored = StoredSummary()
        self._summary = lru_cache(1)(lambda packed: _unpacked(Summary, packed))
        self._detail = lru_cache(1)(lambda packed: _unpacked(Detail, packed))

    async def read(self, namespace: str, *, with_leader: bool, with_detail: bool = False) -> Overview:
        """With only that namespace's jobs, or all if it is empty. To find that there is no leader takes seconds."""
        leader = await current_leader(self._api) if with_leader else None
        async with self._turn:
            if time.monotonic() > self._read_at + _FRESH_SECONDS:
                self._stored = await self._fetch()
                self._read_at = time.monotonic()
        stored = self._stored
        if (summary := self._summary(stored.packed)) and namespace:
            summary = structs.replace(summary, queue=[each for each in summary.queue if each.namespace == namespace])
        detail = self._detail(stored.binary_data.get(_DETAIL, b"")) if with_detail else None
        if detail and namespace:
            detail = structs.replace(detail, teams_of={namespace: detail.teams_of.get(namespace, [])})
        return Overview(leader, summary, detail, seconds(stored.data.get(_WRITTEN)) or None)

    async def _fetch(self) -> StoredSummary:
        lease = await read_lease(self._api)
        if home := lease and lease.metadata.get("annotations", {}).get(names.SUMMARY_NAMESPACE):
            try:
                stored = await self._api.request("GET", f"{config_maps(home)}/{NAME}")
                return msgspec.json.decode(stored, type=StoredSummary)
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    raise
        return StoredSummary()


def _unpacked(kind: type[_T], packed: bytes) -> _T | None:
    try:
        return msgspec.json.decode(gzip.decompress(packed), type=kind) if packed else None
    except (OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
        raise BadInput(f"the ConfigMap {NAME} is not as the scheduler writes it: {error}") from None
