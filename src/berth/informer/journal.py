"""Pods that have ended, kept in ConfigMaps until the recorder has stored them.

A pod can be deleted the moment it ends, and gets no finalizer. So each of the webhook's replicas writes down the ends
that it sees, and nothing is lost while the recorder is away or no scheduler leads.
"""

import asyncio
import gzip
import logging
import zlib
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from berth.informer.pod_runs import PodRunWatcher
from berth.informer.stored_summary import config_maps
from berth.kube.api import Api, ApiError
from berth.translate.history.pod_runs import PodRun, merged
from berth.translate.objects.core import Metadata, Object, Part

log = logging.getLogger(__name__)

PREFIX = "berth-journal-"
MOST_ENTRIES = 64
"""With `_PACKED_BYTES`, this bounds what etcd holds if the recorder never comes."""

_LABEL = "scheduler.berth.dev/journal"
_GROWING, _PACKED = "pods", "packed"
"""The label's values. A packed entry has no room for another."""

_KEY = "pods.jsonl.gz"
_FULL_BYTES = 192 * 1024
"""An entry that grows is kept small, since each addition writes all of it again."""

_PACKED_BYTES = 1000 * 1024
"""A ConfigMap holds 1 MiB."""

_PODS_PER_WRITE = 1000
_EVERY_SECONDS = 5
_LAST_WRITE_SECONDS = 5
_ONLY_METADATA = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"


class _ConfigMap(Part):
    metadata: Metadata
    binary_data: dict[str, bytes] = msgspec.field(default_factory=dict)


class _Listing(Part):
    items: list[Object] | None = None


class Entry(NamedTuple):
    metadata: Metadata
    pods: list[PodRun]


class Journal:
    def __init__(self, api: Api, namespace: str) -> None:
        self._api, self._path = api, config_maps(namespace)
        self._open: _ConfigMap | None = None
        """This writer's latest entry, which grows until it is full or the recorder has taken it."""

    async def keep(self, watcher: PodRunWatcher) -> None:
        """Write the ends that the watcher sees, until cancelled, and then once more."""
        try:
            while True:
                await asyncio.sleep(_EVERY_SECONDS)
                await self.flush(watcher)
        finally:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.flush(watcher), _LAST_WRITE_SECONDS)

    async def flush(self, watcher: PodRunWatcher) -> None:
        ended = [pod for pod in watcher.take_changes() if pod.end]
        try:
            while ended:
                await self.append(ended[:_PODS_PER_WRITE])
                del ended[:_PODS_PER_WRITE]
        except ApiError as error:
            log.warning("cannot write the journal: %s", error)
        finally:
            watcher.put_back(ended)

    async def backlog(self) -> list[Metadata]:
        """Oldest first."""
        listing = await self._api.request("GET", self._path, params={"labelSelector": _LABEL}, accept=_ONLY_METADATA)
        entries = (each.metadata for each in msgspec.json.decode(listing, type=_Listing).items or ())
        return sorted(entries, key=lambda meta: meta.creation_timestamp or "")

    async def entries(self) -> AsyncIterator[Entry]:
        for meta in await self.backlog():
            if found := await self._unless_outdated("GET", meta.name):
                stored = msgspec.json.decode(found, type=_ConfigMap)
                yield Entry(stored.metadata, _unpack(stored))

    async def remove(self, entry: Metadata) -> None:
        """Unless it has grown since it was read. Then it is read again."""
        only_if = {"uid": entry.uid, "resourceVersion": entry.resource_version}
        await self._unless_outdated("DELETE", entry.name, {"preconditions": only_if})

    async def append(self, pods: list[PodRun]) -> None:
        packed = _pack(pods)  # Joined, gzip files are a gzip file.
        last, answer = self._open, None
        if last and len(data := last.binary_data[_KEY] + packed) <= _FULL_BYTES:
            version = {"name": last.metadata.name, "resourceVersion": last.metadata.resource_version}
            answer = await self._unless_outdated("PUT", last.metadata.name, _manifest(version, data))
        if not answer:
            await self._make_room()
            answer = await self._api.request("POST", self._path, _manifest({"generateName": PREFIX}, packed))
        self._open = msgspec.json.decode(answer, type=_ConfigMap)

    async def _make_room(self) -> None:
        while len(backlog := await self.backlog()) >= MOST_ENTRIES:
            if len(loose := [meta for meta in backlog if not is_packed(meta)]) > 1:
                await self._merge(loose)
            else:
                log.warning("the journal is full, so its oldest runs are lost; `berth doctor` says why")
                await self.remove(backlog[0])

    async def _merge(self, entries: Sequence[Metadata]) -> None:
        """As many as fit, into the first. Every replica has written each pod, and in pieces too small to compress well.

        Each write is conditional on the version that was read, so two replicas that do this at once lose nothing.
        """
        taken: list[_ConfigMap] = []
        size = 0
        for meta in entries:
            if found := await self._unless_outdated("GET", meta.name):
                stored = msgspec.json.decode(found, type=_ConfigMap)
                size += len(stored.binary_data.get(_KEY, b""))
                if size > _PACKED_BYTES and taken:
                    break
                taken.append(stored)
        if not taken:
            return
        first, *others = (each.metadata for each in taken)
        data = await asyncio.to_thread(_packed_together, taken)
        is_full = len(data) + _FULL_BYTES > _PACKED_BYTES or (size > _PACKED_BYTES and not others)
        version = {"name": first.name, "resourceVersion": first.resource_version}
        if await self._unless_outdated("PUT", first.name, _manifest(version, data, _PACKED if is_full else _GROWING)):
            for other in others:
                await self.remove(other)

    async def _unless_outdated(self, method: str, name: str, body: object = None) -> bytes | None:
        try:
            return await self._api.request(method, f"{self._path}/{name}", body)
        except ApiError as error:
            if not error.outdated:
                raise
            return None


def is_packed(entry: Metadata) -> bool:
    return entry.labels.get(_LABEL) == _PACKED


def _manifest(identity: dict[str, str], data: bytes, state: str = _GROWING) -> object:
    return {"metadata": {**identity, "labels": {_LABEL: state}}, "binaryData": {_KEY: data}}


def _pack(pods: Iterable[PodRun]) -> bytes:
    return gzip.compress(msgspec.json.Encoder().encode_lines(pods))


def _packed_together(entries: Iterable[_ConfigMap]) -> bytes:
    pods: dict[str, PodRun] = {}
    for pod in (pod for entry in entries for pod in _unpack(entry)):
        pods[pod.uid] = merged(pods.get(pod.uid), pod)
    return _pack(pods.values())


def _unpack(stored: _ConfigMap) -> list[PodRun]:
    try:
        return msgspec.json.Decoder(PodRun).decode_lines(gzip.decompress(stored.binary_data.get(_KEY, b"")))
    except (OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
        log.warning("passing over ConfigMap %s, which is damaged: %s", stored.metadata.name, error)
        return []
