"""Reads history from the aggregated API."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from http import HTTPStatus
from typing import TypeVar

import msgspec

from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput
from berth.translate.history.pod_runs import Outcome
from berth.translate.history.reports import RUNS, USAGE, Answer, Run, RunQuery, Usage, UsageQuery, write_query
from berth.translate.objects import reports_api
from berth.translate.status.workload_report import Report, State

_Item = TypeVar("_Item", Run, Usage)

_OPTIONAL_SECONDS = 4


async def run_pages(api: Api, namespace: str, query: RunQuery) -> AsyncIterator[Answer[Run]]:
    """An empty namespace means all namespaces."""
    while True:
        yield (page := await read_runs(api, namespace, query))
        if not page.metadata.next_page:
            return
        query = msgspec.structs.replace(query, next_page=page.metadata.next_page)


async def read_runs(api: Api, namespace: str, query: RunQuery) -> Answer[Run]:
    return await _read(api, reports_api.path(RUNS, namespace), query, Answer[Run])


async def read_usage(api: Api, namespace: str, query: UsageQuery) -> Answer[Usage]:
    return await _read(api, reports_api.path(USAGE, namespace), query, Answer[Usage])


async def runs_if_kept(api: Api, namespace: str, query: RunQuery) -> list[Run]:
    """The latest, oldest first. For commands that work without history, so there are none if it cannot be read soon."""
    with suppress(ApiError, TimeoutError, msgspec.DecodeError):
        async with asyncio.timeout(_OPTIONAL_SECONDS):
            page = await read_runs(api, namespace, msgspec.structs.replace(query, newest_first=True))
        return page.items[::-1]
    return []


async def past_job(api: Api, namespace: str, query: RunQuery) -> tuple[Report, list[Run]] | None:
    """How the latest such workload ended, and its runs. It is for one that no longer exists."""
    if not (runs := await runs_if_kept(api, namespace, query)):
        return None
    last = runs[-1]
    runs = [run for run in runs if (run.kind, run.uid) == (last.kind, last.uid)]
    state, reason = _verdict(runs)
    report = Report(
        namespace,
        last.name,
        last.kind,
        uid=last.uid,
        gangs=[],
        state=state,
        reason=reason,
        scheduler="berth",
        created=last.submitted.timestamp(),
        size=last.completions or last.pods,
        devices=0,
        device="GPU",
        gpu_memory=0,
        priority=None,
        virtual_cluster=last.team,
        standing=last.standing,
        ignored=[],
        pods=[],
        replaced={},
    )
    return report, runs


def _verdict(runs: list[Run]) -> tuple[State, str]:
    latest = {run.gang: run for run in runs}.values()
    if needed := runs[-1].completions:
        succeeded = sum(run.pods for run in runs if run.outcome is Outcome.SUCCEEDED) >= needed
    else:
        succeeded = all(run.outcome is Outcome.SUCCEEDED for run in latest)
    if succeeded:
        return State.SUCCEEDED, "It has since been deleted."
    if failed := next((run for run in latest if run.outcome is Outcome.FAILED), None):
        return State.FAILED, f"Its last attempt failed{f' with {failed.cause}' if failed.cause else ''}."
    return State.DELETED, ""


async def _read(api: Api, path: str, query: RunQuery | UsageQuery, kind: type[Answer[_Item]]) -> Answer[_Item]:
    try:
        return msgspec.json.decode(await api.request("GET", path, params=write_query(query)), type=kind)
    except ApiError as error:
        if error.status == HTTPStatus.BAD_REQUEST and query.team:
            raise BadInput(error.cause) from None
        if error.status == HTTPStatus.NOT_FOUND:
            raise ApiError(error.status, "this cluster keeps no history; `berth install` adds that") from None
        if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise ApiError(error.status, f"history cannot be read: {error.cause}; see `berth doctor`") from None
        raise
