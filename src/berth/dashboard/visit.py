"""What a view has to go on for one request."""

import asyncio
import shlex
from collections.abc import Awaitable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from math import ceil
from typing import Generic, NamedTuple, TypeVar

from yarl import URL

from berth.dashboard.job_index import JobIndex
from berth.dashboard.legend import Legend
from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput, quoted, suggestion
from berth.translate.status.cluster_detail import Detail
from berth.translate.status.cluster_summary import Overview, Summary

_PATIENCE_SECONDS = 8

_T = TypeVar("_T")


class NotFound(Exception):
    """The message says what is missing, and where to look."""


async def attempt(reading: Awaitable[_T], source: str) -> _T | ApiError:
    """For a part of a page, whose failure is shown in its place."""
    try:
        return await asyncio.wait_for(reading, _PATIENCE_SECONDS)
    except TimeoutError:
        return ApiError(HTTPStatus.GATEWAY_TIMEOUT, f"{source} does not answer")
    except ApiError as error:
        return error


class Page(NamedTuple, Generic[_T]):
    items: Sequence[_T]
    number: int
    last: int
    total: int


@dataclass
class Visit:
    url: URL
    """With no host and no token."""
    now: float
    api: Api
    namespace: str
    """Whose jobs the user sees. Empty for all."""
    overview: Overview
    jobs: JobIndex
    flags: Sequence[str]
    """Those that point a command at this cluster."""

    @cached_property
    def summary(self) -> Summary:
        return self.overview.summary or Summary()

    @cached_property
    def detail(self) -> Detail:
        return self.overview.detail or Detail()

    @cached_property
    def legend(self) -> Legend:
        return Legend(self.teams)

    @cached_property
    def teams(self) -> list[str]:
        """Departments come last, since few of them run jobs."""
        departments = {each.parent for each in self.summary.virtual_clusters}
        return sorted((each.name for each in self.summary.virtual_clusters), key=departments.__contains__)

    def text(self, name: str) -> str:
        return self.url.query.get(name, "").strip()

    def choice(self, name: str, choices: Collection[str]) -> str:
        """By default, the first."""
        if (value := self.text(name) or next(iter(choices), "")) not in choices:
            raise BadInput(f"{name}: there is no {quoted(value)}; {suggestion(value, filter(None, choices))}")
        return value

    def number(self, name: str, default: int, least: int, most: int) -> int:
        if not (text := self.text(name)):
            return default
        if not (text.isascii() and text.isdecimal() and len(text) < 10 and least <= int(text) <= most):
            raise BadInput(f"{name}: {quoted(text)} will not do; give a whole number from {least:,} to {most:,}")
        return int(text)

    def page(self, items: Sequence[_T], size: int) -> Page[_T]:
        """Past the end it is the last page, since a list can shrink while it is shown."""
        last = max(1, ceil(len(items) / size))
        number = min(self.number("page", 1, 1, 10**6), last)
        return Page(items[(number - 1) * size : number * size], number, last, len(items))

    def link(self, **changes: str | int | Sequence[str] | None) -> str:
        """To this view, from its first page. None takes a parameter out."""
        kept = self.url.without_query_params("page", *changes)
        return str(kept.extend_query({name: value for name, value in changes.items() if value is not None}))

    def command(self, *words: object, program: Sequence[str] = ()) -> str:
        """For a shell. With a `program`, it is the part after `--`."""
        return shlex.join([*map(str, words), *self.flags, *(["--", *program] if program else ())])

    @property
    def scope_flags(self) -> list[str]:
        return ["-n", self.namespace] if self.namespace else ["-A"]
