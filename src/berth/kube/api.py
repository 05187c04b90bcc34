"""Requests to the Kubernetes API. Answers come back as raw JSON, so callers decode only what they use."""

import asyncio
import re
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, TypeVar

import aiohttp
import msgspec

from berth.kube.credentials import Credentials, load_credentials
from berth.kube.pacing import Pacer
from berth.model.errors import BadInput

JSON = "application/json"
MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"

_REQUEST_DEADLINE = aiohttp.ClientTimeout(total=30)
_CONNECT_SECONDS = 10
_THROTTLED_RETRIES = 5
_LONGEST_RETRY_AFTER = 10
_UNANSWERED = (0, HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)

_T = TypeVar("_T")


class ApiError(Exception):
    """A request that failed. A status of 0 means that no answer came, so it may still have taken effect."""

    def __init__(self, status: int, message: str, retry_after: int = 1, *, denied: bool = False) -> None:
        super().__init__(" ".join(message.split()))
        self.status = status
        self.retry_after = retry_after
        self.overloaded = status == HTTPStatus.TOO_MANY_REQUESTS and not denied
        """The server turned it away unread. A disruption budget or an admission webhook also denies with 429."""

    @property
    def cause(self) -> str:
        """The server's message without the method and path, for showing to users."""
        return re.sub(r"^[A-Z]+ /\S*: ([0-9]{3} )?", "", str(self))

    @property
    def outdated(self) -> bool:
        """Whether the object was deleted or changed since it was read. That is routine: a watch delivers the change."""
        return self.status in (HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT)

    @property
    def transient(self) -> bool:
        """Whether it says nothing of the request itself, which may well succeed when it is sent again."""
        return self.overloaded or self.status in _UNANSWERED

    @property
    def transient_for_a_read(self) -> bool:
        """A 500 is then etcd's failure. For a write, such as an eviction, it can also be a lasting refusal."""
        return self.transient or self.status == HTTPStatus.INTERNAL_SERVER_ERROR


class _Cause(msgspec.Struct):
    reason: str = ""


class _Details(msgspec.Struct):
    causes: list[_Cause] = []


class Status(msgspec.Struct):
    """The body of the API server's error response."""

    code: int = 0
    message: str = ""
    details: _Details | None = None

    @property
    def denied(self) -> bool:
        causes = self.details.causes if self.details else []
        return any(each.reason == "DisruptionBudget" for each in causes) or self.message.startswith(
            "admission webhook "
        )


class Term(NamedTuple):
    """One replica's time as the leader."""

    number: int
    seconds_left: Callable[[], float]
    """For how much longer it may change anything."""


class Api:
    def __init__(self, session: aiohttp.ClientSession, credentials: Credentials, term: Term | None = None) -> None:
        self._session = session
        self.term = term
        self._credentials = credentials
        self._pacer = Pacer()

    def with_own_queue(self) -> "Api":
        """A client on the same connections, whose writes do not wait behind this one's."""
        return Api(self._session, self._credentials, self.term)

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        content_type: str = JSON,
        params: Mapping[str, str] | None = None,
        accept: str = JSON,
    ) -> bytes:
        """Send one request and return the answer's body, or raise ApiError. A body of bytes is sent as it is."""
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        if self.term and method in ("POST", "PUT", "PATCH"):
            # An admission policy can read this option of any write, so the chart's refuses a former leader's.
            params = {**(params or {}), "fieldManager": f"berth-term-{self.term.number}"}

        async def send() -> bytes:
            async with (
                asyncio.timeout(self._time_for(method, path)),
                self._open(method, path, params, _REQUEST_DEADLINE, data, content_type, accept) as answer,
            ):
                return await answer.read()

        retries = _THROTTLED_RETRIES
        while True:
            try:
                return await (self._pacer.send(send) if self.term and method != "GET" else send())
            except TimeoutError:
                raise ApiError(0, f"{method} {path}: no answer while this was the leader") from None
            except ApiError as error:
                if not error.overloaded or retries == 0:
                    raise
                retries -= 1
                await asyncio.sleep(min(error.retry_after, _LONGEST_RETRY_AFTER))

    async def lines(self, path: str, params: Mapping[str, str], silence: float) -> AsyncGenerator[bytes, None]:
        """The lines of a streamed answer, however long. `silence` seconds without data is an ApiError."""
        deadline = aiohttp.ClientTimeout(connect=_CONNECT_SECONDS, sock_read=silence)
        async with self._open("GET", path, params, deadline) as answer:
            unfinished = b""
            async for chunk in answer.content.iter_any():
                *finished, unfinished = (unfinished + chunk).split(b"\n")
                for line in finished:
                    yield line

    def _time_for(self, method: str, path: str) -> float | None:
        if method == "GET" or self.term is None:
            return None
        if (seconds := self.term.seconds_left()) <= 0:
            raise ApiError(0, f"{method} {path}: not sent, as this is no longer the leader")
        return seconds

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        params: Mapping[str, str] | None,
        deadline: aiohttp.ClientTimeout,
        data: bytes | None = None,
        content_type: str = JSON,
        accept: str = JSON,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        credentials = self._credentials
        try:
            identity = await credentials.headers()
        except BadInput as error:
            raise ApiError(HTTPStatus.UNAUTHORIZED.value, f"{method} {path}: {error}") from None
        try:
            async with self._session.request(
                method,
                credentials.server + path,
                params=params,
                data=data,
                headers=[("Content-Type", content_type), ("Accept", accept), *identity],
                timeout=deadline,
                allow_redirects=False,
                ssl=credentials.tls,
                server_hostname=credentials.server_name,
                proxy=credentials.proxy,
            ) as answer:
                if answer.status == HTTPStatus.UNAUTHORIZED:
                    credentials.expire()
                if answer.status >= HTTPStatus.MULTIPLE_CHOICES:
                    raise await _refusal(f"{method} {path}", answer)
                yield answer
        except (aiohttp.ClientError, OSError) as error:
            cause = "timed out" if isinstance(error, TimeoutError) else re.sub(r" ssl:(<.*?>|\w+)", "", str(error))
            raise ApiError(0, f"{method} {path}: no answer from {credentials.server}: {cause}") from None


@asynccontextmanager
async def connect(kubeconfig: Path | None, context: str | None = None, term: Term | None = None) -> AsyncIterator[Api]:
    """A client for one cluster. Raises BadInput for unusable credentials, and contacts nothing yet."""
    credentials = await load_credentials(kubeconfig, context)
    # A limit here would make requests queue behind open watches.
    connector = aiohttp.TCPConnector(limit=0)
    headers = {"User-Agent": "berth"}
    async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
        yield Api(session, credentials, term)


async def if_allowed(reading: Awaitable[_T]) -> _T | None:
    """The result of a read, or None if it is forbidden."""
    try:
        return await reading
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        return None


async def _refusal(request: str, answer: aiohttp.ClientResponse) -> ApiError:
    body = await answer.read()
    try:
        status = msgspec.json.decode(body, type=Status)
    except msgspec.DecodeError:
        status = Status(message=body[:200].decode(errors="replace"))
    wait = answer.headers.get("Retry-After", "")
    retry_after = int(wait) if wait.isdecimal() else 1
    message = f"{request}: {answer.status} {status.message or answer.reason}"
    return ApiError(answer.status, message, retry_after, denied=status.denied)
