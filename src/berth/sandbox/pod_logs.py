"""The kubelet's endpoint that the API server reads `pods/log` from. The lines are made up from the pod's status."""

import asyncio
import ssl
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web

from berth.kube.api import Api, ApiError
from berth.sandbox.control_plane import LOOPBACK
from berth.sandbox.fleet import Manifest
from berth.translate.objects.core import Part, seconds

_LINE_SECONDS = 10
_MOST_LINES = 1000
"""Older ones are dropped, as a real kubelet rotates its files."""


class _Terminated(Part):
    exit_code: int = 0
    finished_at: str | None = None


class _State(Part):
    terminated: _Terminated | None = None


class _Container(Part):
    name: str
    state: _State | None = None


class _Status(Part):
    start_time: str | None = None
    container_statuses: tuple[_Container, ...] = ()


class _Pod(Part):
    status: _Status


class _Options(Part):
    follow: bool = False
    previous: bool = False
    timestamps: bool = False
    tail_lines: int | None = None
    since_seconds: int | None = None
    since_time: str | None = None
    limit_bytes: int | None = None


def served_at(port: int, fleet: Iterable[Manifest]) -> Iterator[Manifest]:
    """The same manifests, with each Node telling the API server to find its kubelet at this port."""
    where = {
        "addresses": [{"type": "InternalIP", "address": LOOPBACK}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
    }
    return (each | {"status": each["status"] | where} if each["kind"] == "Node" else each for each in fleet)


async def serve_logs(api: Api, port: int, keys: Path) -> None:
    """Listen until the process ends. Loopback is open to every user of the machine, so clients need a certificate."""
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=keys / "ca.crt")
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_cert_chain(keys / "server.crt", keys / "server.key")
    app = web.Application()
    app.router.add_get("/containerLogs/{namespace}/{pod}/{container}", partial(_send_log, api))
    app.router.add_route("*", "/{rest:.*}", _refuse)
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, LOOPBACK, port, ssl_context=tls).start()


async def _refuse(_: web.Request) -> web.Response:
    raise web.HTTPBadRequest(text="the sandbox's nodes are simulated, and run no containers")


async def _send_log(api: Api, request: web.Request) -> web.StreamResponse:
    try:
        options = msgspec.convert(dict(request.query), _Options, strict=False)
        lines, ended = await _read(api, **request.match_info)
    except (ApiError, msgspec.ValidationError) as error:
        raise web.HTTPBadRequest(text=str(error)) from None
    if options.previous or not lines:
        raise web.HTTPBadRequest(text=f"the container {'has not restarted' if lines else 'is waiting to start'}")
    since = time.time() - options.since_seconds if options.since_seconds else seconds(options.since_time)
    new = [line for line in lines if line[0] >= since]
    new = new if options.tail_lines is None else new[max(0, len(new) - options.tail_lines) :]
    response, room = web.StreamResponse(headers={"Content-Type": "text/plain"}), options.limit_bytes
    await response.prepare(request)
    with suppress(ApiError, ConnectionError):  # The pod has gone, or the reader.
        while True:
            text = "".join(f"{_stamp(at) * options.timestamps}{line}\n" for at, line in new).encode()[:room]
            await response.write(text)
            room = None if room is None else room - len(text)
            if ended or not options.follow or room == 0:
                break
            await asyncio.sleep(1)
            sent = set(lines)
            lines, ended = await _read(api, **request.match_info)
            new = [line for line in lines if line not in sent]
    return response


async def _read(api: Api, namespace: str, pod: str, container: str) -> tuple[list[tuple[float, str]], bool]:
    """Each line with its time, and whether the container has exited."""
    answer = await api.request("GET", f"/api/v1/namespaces/{namespace}/pods/{pod}")
    status = msgspec.json.decode(answer, type=_Pod).status
    state = next((each.state for each in status.container_statuses if each.name == container), None)
    if not state or not (started := seconds(status.start_time)):
        return [], False
    end = state.terminated
    until = (end and seconds(end.finished_at)) or time.time()
    lines = [(started, f"simulated container {container} of {namespace}/{pod} started; the sandbox runs no program")]
    for age in range(_LINE_SECONDS, int(until - started) + 1, _LINE_SECONDS)[-_MOST_LINES:]:
        lines.append((started + age, f"simulated container has run for {age} s"))
    if end:
        lines.append((until, last_line(end.exit_code)))
    return lines, end is not None


def last_line(exit_code: int) -> str:
    return f"simulated container exited with status {exit_code}"


def _stamp(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).strftime("%Y-%m-%dT%H:%M:%S.%f000Z ")
