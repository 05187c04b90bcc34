"""What the checks read, each thing once, and how they word what they find."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from functools import cached_property
from http import HTTPStatus
from typing import Any, TypeAlias, TypeVar

import msgspec

from berth.client.scheduler_settings import deployed_settings
from berth.informer.snapshot import list_kind
from berth.kube.api import Api, ApiError
from berth.model.finding import Finding, Severity
from berth.translate.objects.core import Object
from berth.translate.objects.settings import Settings

ADMISSION = "/apis/admissionregistration.k8s.io/v1"

Findings: TypeAlias = AsyncIterator[Finding]

_O = TypeVar("_O", bound=Object)
_MOST_NAMED = 5


class Survey:
    def __init__(self, api: Api, settings: Settings | None) -> None:
        self.api, self._settings = api, settings
        self._lists: dict[type[Object], asyncio.Task[Any]] = {}

    async def settings(self) -> Settings:
        return self._settings or await self._deployed

    async def all(self, kind: type[_O]) -> list[_O]:
        if kind not in self._lists:
            self._lists[kind] = asyncio.create_task(list_kind(self.api, kind, []))
        items: list[_O] = await self._lists[kind]
        return items

    async def get(self, path: str) -> Any:
        """None if it is not there."""
        try:
            return msgspec.json.decode(await self.api.request("GET", path))
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return None
            raise

    async def webhook(self) -> Any:
        return await self.get(f"{ADMISSION}/mutatingwebhookconfigurations/berth")

    @cached_property
    def _deployed(self) -> asyncio.Task[Settings]:
        return asyncio.create_task(deployed_settings(self.api))


def ok(text: str) -> Finding:
    return Finding(Severity.OK, text)


def warning(text: str, fix: str) -> Finding:
    return Finding(Severity.WARNING, text, fix)


def error(text: str, fix: str) -> Finding:
    return Finding(Severity.ERROR, text, fix)


def some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    more = len(ordered) - _MOST_NAMED
    return ", ".join(ordered[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def title(item: Object) -> str:
    return f"{item.metadata.namespace}/{item.metadata.name}"
