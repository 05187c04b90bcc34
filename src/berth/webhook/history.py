"""The aggregated API's history. Each request is passed on to the recorder."""

import ssl
from collections.abc import Mapping
from functools import partial
from http import HTTPStatus

import aiohttp
import msgspec

from berth.informer.stored_summary import SummaryReader
from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput
from berth.serving.certificates import Identity
from berth.serving.recorder_keys import SERVER_NAME, RecorderKeys, mutual_tls, secret_path
from berth.translate.history.reports import KINDS
from berth.translate.objects import reports_api
from berth.translate.status.cluster_summary import subtree
from berth.webhook.aggregated_api import Resource

_DEADLINE = aiohttp.ClientTimeout(total=25, sock_connect=2)


class _Secret(msgspec.Struct):
    data: RecorderKeys = RecorderKeys()


class History:
    def __init__(self, api: Api, session: aiohttp.ClientSession, namespace: str | None) -> None:
        """`namespace` is the recorder's, if there is one."""
        self._api, self._session, self._namespace = api, session, namespace
        self._summaries = SummaryReader(api)
        self._keys = RecorderKeys()
        self._tls: ssl.SSLContext | None = None

    def resources(self) -> list[Resource]:
        return [Resource(plural, kind, partial(self._read, plural)) for plural, kind in KINDS.items()]

    async def _read(self, plural: str, namespace: str, query: Mapping[str, str]) -> bytes:
        url, tls = await self._recorder()
        if team := query.get("team"):  # A run names only its own team, and the recorder knows no departments.
            summary = (await self._summaries.read(namespace, with_leader=False)).summary
            query = {**query, "subtree": ",".join(subtree(summary.virtual_clusters if summary else (), team))}
        try:
            async with self._session.get(
                url + reports_api.path(plural, namespace),
                params=query,
                ssl=tls,
                server_hostname=SERVER_NAME,
                timeout=_DEADLINE,
                allow_redirects=False,
            ) as answer:
                body = await answer.read()
        except (aiohttp.ClientError, OSError):
            raise ApiError(0, "the recorder does not answer") from None
        if answer.status == HTTPStatus.BAD_REQUEST:
            raise BadInput(body.decode())
        if answer.status != HTTPStatus.OK:
            raise ApiError(answer.status, body.decode())
        return body

    async def _recorder(self) -> tuple[str, ssl.SSLContext]:
        """It may have started again since the last request, so its Secret is read each time."""
        if not self._namespace:
            raise ApiError(0, "no history is kept, since recorder.enabled is false")
        keys = msgspec.json.decode(await self._api.request("GET", secret_path(self._namespace)), type=_Secret).data
        if not keys.url:
            raise ApiError(0, "the recorder has never started")
        if keys != self._keys or not self._tls:
            identity = Identity(keys.certificate, keys.key)
            self._keys, self._tls = keys, mutual_tls(ssl.PROTOCOL_TLS_CLIENT, identity, keys.authority)
        return keys.url.decode(), self._tls
