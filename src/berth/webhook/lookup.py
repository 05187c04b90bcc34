"""Reads from the API server itself, for objects that a watch may not have delivered yet."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import quote

import msgspec

from berth.kube.api import Api, ApiError
from berth.translate.objects.core import Object, Part
from berth.translate.objects.decode import from_json
from berth.translate.workloads.kinds import KINDS

_O = TypeVar("_O", bound=Object)


class Listing(Part):
    items: list[msgspec.Raw]


class Lookup:
    def __init__(self, api: Api) -> None:
        self._api = api

    async def named(self, kind: type[_O], namespace: str, name: str) -> _O | None:
        return await self.get(kind, f"{KINDS[kind].path(quote(namespace, safe=''))}/{quote(name, safe='')}")

    async def get(self, kind: type[_O], path: str) -> _O | None:
        try:
            return from_json(await self._api.request("GET", path), kind)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def labelled(self, plural: str, kind: type[_O], namespace: str, labels: Mapping[str, str]) -> list[_O]:
        """For the kinds of the core API."""
        path = f"/api/v1/namespaces/{quote(namespace, safe='')}/{plural}"
        selector = ",".join(f"{key}={value}" for key, value in labels.items())
        listing = from_json(await self._api.request("GET", path, params={"labelSelector": selector}), Listing)
        return [from_json(bytes(item), kind) for item in listing.items]
