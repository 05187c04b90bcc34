"""Follow a collection for ever: list it, watch it, and list it again whenever the watch cannot be resumed."""

import asyncio
import math
import random
import time
from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec

from berth.kube.api import Api, ApiError, Status

_PAGE_SIZE = 500
_WATCH_SECONDS = 60
"""The server ends each watch after this long, so a longer silence means a dead connection."""

_STRICT_WATCH_SECONDS = 10
"""The watch length for `strict`. It makes too many requests for a program that runs on every node."""

_SILENCE_MARGIN = 5
_RECONCILE_SECONDS = 1800
_ABSENT_POLL_SECONDS = 3
_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 15.0
_HEALTHY_SECONDS = 10


@dataclass(frozen=True, slots=True)
class Listed:
    """Every object there is, replacing all before. These items may lack `kind` and `apiVersion`."""

    items: list[Any]
    """JSON, or what `trim` made of it."""


@dataclass(frozen=True, slots=True)
class Changed:
    """An object was created or modified."""

    item: bytes


@dataclass(frozen=True, slots=True)
class Deleted:
    """An object was deleted, or stopped matching the selector."""

    item: bytes


@dataclass(frozen=True, slots=True)
class Interrupted:
    """The consumer's view is stale from now until the next Listed."""

    error: ApiError


@dataclass(frozen=True, slots=True)
class Relisting:
    """As Interrupted, but routine: nothing has failed."""


async def watch(
    api: Api,
    path: str,
    params: Mapping[str, str] | None = None,
    *,
    strict: bool = False,
    trim: Callable[[bytes], object] = bytes,
    older: Sequence[str] = (),
    longest_backoff: float = _LONGEST_BACKOFF,
) -> AsyncGenerator[Listed | Changed | Deleted | Interrupted | Relisting, None]:
    """What happens at `path`. A resource that the cluster does not serve is empty until it appears.

    A `strict` watch notices silence sooner, lists again now and then in case a change was ever missed, and says so.
    `trim` shortens or decodes the items of each page as it arrives. `older` are paths to try if `path` is not served.
    """
    params = params or {}
    backoff = _FIRST_BACKOFF
    known_absent, paths, missed = False, (path, *older), 0
    while True:
        began, path = time.monotonic(), paths[missed]
        try:
            listed, version = await _list(api, path, params, trim)
            known_absent, missed = False, 0
            yield listed
            del listed  # A large cluster's list should not stay in memory for the life of the watch.
            async with aclosing(_follow(api, path, params, version, strict)) as changes:
                async for change in changes:
                    yield change
            yield Relisting()
        except ApiError as error:
            # Every cluster serves pods and nodes, so a 404 for them comes from a proxy and does not mean "none".
            if error.status == HTTPStatus.NOT_FOUND and not path.startswith("/api/v1/"):
                if missed := (missed + 1) % len(paths):
                    continue
                if not known_absent:
                    yield Listed([])
                known_absent = True
                # Most kinds that Berth knows are absent. Asking for all at one moment would take a connection each.
                await asyncio.sleep(_ABSENT_POLL_SECONDS * random.uniform(0.5, 1.5))
                continue
            known_absent = False
            if error.status != HTTPStatus.GONE:
                yield Interrupted(error)
            elif strict:
                yield Relisting()
            if time.monotonic() - began > _HEALTHY_SECONDS:
                backoff = _FIRST_BACKOFF
            asked = error.retry_after if error.status == HTTPStatus.TOO_MANY_REQUESTS else 0
            await asyncio.sleep(max(min(asked, _LONGEST_BACKOFF), backoff * random.uniform(0.5, 1)))
            backoff = min(2 * backoff, longest_backoff)


class _Metadata(msgspec.Struct, rename={"version": "resourceVersion", "next_page": "continue"}):
    version: str = ""
    next_page: str = ""


class _Object(msgspec.Struct):
    metadata: _Metadata


class _Page(msgspec.Struct):
    metadata: _Metadata
    items: list[msgspec.Raw] | None = None


class _Event(msgspec.Struct):
    type: str
    object: msgspec.Raw


async def _list(api: Api, path: str, params: Mapping[str, str], trim: Callable[[bytes], object]) -> tuple[Listed, str]:
    items: list[object] = []
    query = {**params, "limit": str(_PAGE_SIZE)}
    while True:
        page = _decode(await api.request("GET", path, params=query), _Page, path)
        items.extend(trim(bytes(item)) for item in page.items or ())
        if not page.metadata.next_page:
            return Listed(items), page.metadata.version
        query["continue"] = page.metadata.next_page


async def _follow(
    api: Api, path: str, params: Mapping[str, str], version: str, strict: bool
) -> AsyncGenerator[Changed | Deleted, None]:
    """Every change after `version`, over as many connections as it takes, until it is time for a new list."""
    seconds = _STRICT_WATCH_SECONDS if strict else _WATCH_SECONDS
    until = time.monotonic() + (_RECONCILE_SECONDS if strict else math.inf)
    query = {**params, "watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(seconds)}
    while (began := time.monotonic()) < until:
        query["resourceVersion"] = version
        async with aclosing(api.lines(path, query, seconds + _SILENCE_MARGIN)) as lines:
            async for line in lines:
                event = _decode(line, _Event, path)
                item = bytes(event.object)
                if event.type == "ERROR":
                    status = _decode(item, Status, path)
                    raise ApiError(status.code, f"watch {path}: {status.code} {status.message}")
                version = _decode(item, _Object, path).metadata.version
                if event.type == "DELETED":
                    yield Deleted(item)
                elif event.type != "BOOKMARK":
                    yield Changed(item)
        if time.monotonic() < began + _FIRST_BACKOFF:  # A server that is shutting down can end every watch at once.
            await asyncio.sleep(_FIRST_BACKOFF)


_T = TypeVar("_T")


def _decode(data: bytes, kind: type[_T], path: str) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as error:
        raise ApiError(0, f"watch {path}: unreadable answer: {error}") from None
