"""Records and answers queries until SIGINT or SIGTERM. Only the webhook can connect, and it has the caller's rights."""

import asyncio
import logging
import signal
import ssl
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
from aiohttp import web
from sqlalchemy import Connection

from berth.kube.api import JSON, MERGE_PATCH, Api, ApiError, connect
from berth.model.errors import BadInput
from berth.recorder.database import Database, DatabaseError
from berth.recorder.queries import find_runs, find_usage
from berth.recorder.recording import Recorder
from berth.serving.certificates import Authority
from berth.serving.recorder_keys import SERVER_NAME, RecorderKeys, mutual_tls, secret_path
from berth.serving.telemetry import Address, listen, probes
from berth.translate.history.reports import KINDS, RUNS, USAGE, Answer, ListMetadata, RunQuery, UsageQuery, read_query
from berth.translate.objects import reports_api

log = logging.getLogger(__name__)

_Find: TypeAlias = Callable[[Connection, str, Mapping[str, str]], Answer[Any]]

_QUERIES_AT_ONCE = 2
"""The rest wait, so that readers cannot take all the memory, or the threads that writing needs."""

_LONGEST_URL = 2**20
"""A query names every team of a department."""

_PUBLISH_SECONDS, _RETRY_SECONDS = 60, 2


@dataclass(frozen=True)
class Options:
    namespace: str
    retention: float
    listen: Address
    url: str
    http: Address | None


async def serve(kubeconfig: Path | None, context: str | None, database: Database, options: Options) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    tls, keys = _new_keys(options.url)
    async with connect(kubeconfig, context) as api, probes(options.http, lambda: True):
        recorder = Recorder(api, database, options.namespace, options.retention)
        application = _application(recorder, database)
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1, max_line_size=_LONGEST_URL)
        await runner.setup()
        try:
            await listen(runner, options.listen, tls, "--listen")
            await _publish(api, options.namespace, keys)
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(each) for each in (recorder.run(), _republish(api, options.namespace, keys))]
                await stop.wait()
                await recorder.flush()
                for task in tasks:
                    task.cancel()
        finally:
            await runner.cleanup()


def _new_keys(url: str) -> tuple[ssl.SSLContext, RecorderKeys]:
    authority = Authority(SERVER_NAME, timedelta(days=3650))
    server, client = authority.server("recorder", SERVER_NAME), authority.client("webhook", "berth")
    keys = RecorderKeys(url.rstrip("/").encode(), authority.certificate, client.certificate, client.key)
    return mutual_tls(ssl.PROTOCOL_TLS_SERVER, server, authority.certificate), keys


async def _publish(api: Api, namespace: str, keys: RecorderKeys) -> bool:
    try:
        await api.request("PATCH", secret_path(namespace), {"data": keys}, content_type=MERGE_PATCH)
    except ApiError as error:
        log.warning("cannot tell the webhook how to connect: %s", error)
        return False
    return True


async def _republish(api: Api, namespace: str, keys: RecorderKeys) -> None:
    """In case the Secret has been made anew."""
    while True:
        await asyncio.sleep(_PUBLISH_SECONDS if await _publish(api, namespace, keys) else _RETRY_SECONDS)


def _application(recorder: Recorder, database: Database) -> web.Application:
    slots = asyncio.Semaphore(_QUERIES_AT_ONCE)

    def read(find: _Find, namespace: str, parameters: Mapping[str, str]) -> bytes:
        with database.reading() as connection:
            answer = find(connection, namespace, parameters)
        answer.problem = recorder.problem
        return msgspec.json.encode(answer)

    async def answer(find: _Find, request: web.Request) -> web.Response:
        if not recorder.is_open:
            raise web.HTTPServiceUnavailable(text=f"the recorder is not ready: {recorder.problem}")
        if not recorder.problem:
            await recorder.flush()
        try:
            async with slots:
                body = await asyncio.to_thread(read, find, request.match_info.get("namespace", ""), request.query)
        except BadInput as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except DatabaseError as error:
            raise web.HTTPServiceUnavailable(text=f"the recorder cannot read {error}") from None
        return web.Response(body=body, content_type=JSON)

    application = web.Application()
    for plural, find in {RUNS: _runs, USAGE: _usage}.items():
        for namespace in ("", "{namespace}"):
            application.router.add_get(reports_api.path(plural, namespace), partial(answer, find))
    return application


def _runs(connection: Connection, namespace: str, parameters: Mapping[str, str]) -> Answer[Any]:
    runs, next_page = find_runs(connection, namespace, read_query(parameters, RunQuery), time.time())
    return Answer(f"{KINDS[RUNS]}List", runs, ListMetadata(next_page))


def _usage(connection: Connection, namespace: str, parameters: Mapping[str, str]) -> Answer[Any]:
    rows = find_usage(connection, namespace, read_query(parameters, UsageQuery), time.time())
    return Answer(f"{KINDS[USAGE]}List", rows)
