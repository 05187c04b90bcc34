"""What one leader leaves for the next, in a ConfigMap: the little that no other object shows."""

import gzip
import logging
import zlib
from http import HTTPStatus
from typing import Generic, TypeVar

import msgspec

from berth.cache.gangs.kept_room import LostMember
from berth.engine.cycle.counts import Counts
from berth.informer.stored_summary import config_maps
from berth.kube.api import MERGE_PATCH, Api, ApiError
from berth.scheduler.backoff import Failures

log = logging.getLogger(__name__)

NAME = "berth-handover"

_MOST_BYTES = 900_000
"""A ConfigMap holds 1 MiB."""

_T = TypeVar("_T")


class Memory(msgspec.Struct, rename="camel", omit_defaults=True):
    """It is stored, so a field can be added but never changed."""

    lost_members: list[LostMember] = []
    deadlines: dict[str, float] = {}
    failures: dict[str, Failures] = {}
    counts: Counts | None = None


class _ConfigMap(msgspec.Struct, rename="camel"):
    binary_data: dict[str, bytes] = {}


class Handover(Generic[_T]):
    """One key of the ConfigMap."""

    def __init__(self, api: Api, namespace: str, key: str, kind: type[_T]) -> None:
        self._api, self._config_maps, self._key, self._kind = api, config_maps(namespace), f"{key}.json.gz", kind
        self.value: _T | None = None

    async def read(self) -> None:
        try:
            stored = msgspec.json.decode(await self._api.request("GET", f"{self._config_maps}/{NAME}"), type=_ConfigMap)
            if packed := stored.binary_data.get(self._key):
                self.value = msgspec.json.decode(gzip.decompress(packed), type=self._kind)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        except (OSError, EOFError, zlib.error, msgspec.DecodeError) as error:
            log.warning("passing over %s in ConfigMap %s, which is damaged: %s", self._key, NAME, error)

    async def write(self, value: _T | None) -> None:
        if value == self.value:
            return
        packed = None if value is None else gzip.compress(msgspec.json.encode(value), 3)
        if packed and len(packed) > _MOST_BYTES:
            log.warning("%s is too large for ConfigMap %s, so the next leader will not have it", self._key, NAME)
            packed = None
        body = {"metadata": {"name": NAME}, "binaryData": {self._key: packed}}
        try:
            await self._api.request("PATCH", f"{self._config_maps}/{NAME}", body, content_type=MERGE_PATCH)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
            if packed:
                await self._api.request("POST", self._config_maps, body)
        self.value = value
