"""What a long-running part of Berth shows its operators: probes, metrics and logs."""

import json
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from berth.model.errors import BadInput, quoted

_OF_EVERY_RECORD = {*vars(logging.makeLogRecord({})), "message", "asctime"}


class Address(NamedTuple):
    host: str
    port: int


def parse_address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 2**16):
        raise BadInput(f"{quoted(text)} is not an address; write it like 127.0.0.1:9090, or :9090 for every interface")
    return Address(host.strip("[]"), int(port))


@asynccontextmanager
async def probes(
    address: Address | None, ready: Callable[[], bool], healthy: Callable[[], bool] = lambda: True
) -> AsyncIterator[None]:
    """Serves /healthz, /readyz and /metrics, if there is an address."""
    if address is None:
        yield
        return

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def probe(request: web.Request) -> web.Response:
        passes = ready() if request.path == "/readyz" else healthy()
        return web.Response(text="ok\n") if passes else web.Response(text="no\n", status=HTTPStatus.SERVICE_UNAVAILABLE)

    application = web.Application()
    application.add_routes([web.get("/metrics", metrics), web.get("/healthz", probe), web.get("/readyz", probe)])
    runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await listen(runner, address, None, "--http")
        yield
    finally:
        await runner.cleanup()


async def listen(runner: web.AppRunner, address: Address, tls: ssl.SSLContext | None, flags: str) -> None:
    """`flags` are those that gave the address."""
    try:
        await web.TCPSite(runner, address.host or None, address.port, ssl_context=tls).start()
    except OSError as error:
        raise BadInput(f"cannot listen on {address.host}:{address.port}: {error.strerror}; check {flags}") from None


def start_logging(as_json: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if as_json else logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


class _Json(logging.Formatter):
    """One object a line, with whatever was logged as `extra` for fields of its own."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _OF_EVERY_RECORD},
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)
