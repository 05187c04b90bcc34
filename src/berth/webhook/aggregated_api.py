"""Serves Berth's aggregated API to the API server, which has already checked who asks and what they may list.

While an APIService does not answer discovery, no namespace in the cluster can finish deleting. So it is served by the
webhook's replicas, and discovery depends on nothing else. Every resource has only the verb `list`, which also keeps the
garbage collector and the namespace controller from calling it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from http import HTTPStatus
from typing import NamedTuple

import msgspec
from aiohttp import web

from berth.kube.api import JSON, Api, ApiError
from berth.model.errors import BadInput
from berth.translate.objects import reports_api

log = logging.getLogger(__name__)

_AUTHENTICATION = "/api/v1/namespaces/kube-system/configmaps/extension-apiserver-authentication"
_NAMESPACE = "{namespace:[a-z0-9-]{1,63}}"
_REFRESH_SECONDS, _RETRY_SECONDS = 30, 2


class Resource(NamedTuple):
    plural: str
    kind: str
    read: Callable[[str, Mapping[str, str]], Awaitable[bytes]]
    """From a namespace, which is empty for all, and the query's parameters, to the JSON of a list.

    Only the namespace has been authorised. It raises BadInput or ApiError.
    """


class _ConfigMap(msgspec.Struct):
    data: dict[str, str] = {}


class AggregatedApi:
    def __init__(self, api: Api, resources: Sequence[Resource]) -> None:
        self._api, self._resources = api, resources
        self.proxy_authority = ""
        """Signs the certificate with which the API server forwards requests, as PEM."""
        self._proxy_names: list[str] = []

    def application(self) -> web.Application:
        application = web.Application()
        application.router.add_get(reports_api.ROOT, self._discovery)
        for resource in self._resources:
            for namespace in ("", _NAMESPACE):
                application.router.add_get(reports_api.path(resource.plural, namespace), partial(self._list, resource))
        return application

    async def follow_proxy(self) -> None:
        """Keep up with the API server's statement of how it can be recognised."""
        while True:
            try:
                data = msgspec.json.decode(await self._api.request("GET", _AUTHENTICATION), type=_ConfigMap).data
                self._proxy_names = msgspec.json.decode(data.get("requestheader-allowed-names", "[]")) or []
                self.proxy_authority = data.get("requestheader-client-ca-file", "")
            except ApiError as error:
                log.warning("cannot learn the API server's certificate: %s", error)
            await asyncio.sleep(_REFRESH_SECONDS if self.proxy_authority else _RETRY_SECONDS)

    async def _discovery(self, _: web.Request) -> web.Response:
        resources = [
            {"name": each.plural, "singularName": "", "kind": each.kind, "namespaced": True, "verbs": ["list"]}
            for each in self._resources
        ]
        version = f"{reports_api.GROUP}/{reports_api.VERSION}"
        return web.json_response(
            {"apiVersion": "v1", "kind": "APIResourceList", "groupVersion": version, "resources": resources}
        )

    async def _list(self, resource: Resource, request: web.Request) -> web.Response:
        if not self._is_from_proxy(request):
            return _failure(HTTPStatus.UNAUTHORIZED, "only the API server may call this; send the request to it")
        if "watch" in request.query:  # The API server has then checked the right to watch, and not to list.
            return _failure(HTTPStatus.METHOD_NOT_ALLOWED, f"{resource.plural} can only be listed")
        try:
            body = await resource.read(request.match_info.get("namespace", ""), request.query)
        except BadInput as error:
            return _failure(HTTPStatus.BAD_REQUEST, str(error))
        except ApiError as error:
            return _failure(HTTPStatus.SERVICE_UNAVAILABLE, error.cause)
        return web.Response(body=body, content_type=JSON)

    def _is_from_proxy(self, request: web.Request) -> bool:
        """The handshake has verified whatever certificate there is."""
        if not (certificate := request.get_extra_info("peercert")):
            return False
        names = {value for part in certificate["subject"] for key, value in part if key == "commonName"}
        return not self._proxy_names or not names.isdisjoint(self._proxy_names)


def _failure(code: HTTPStatus, message: str) -> web.Response:
    reason = code.phrase.replace(" ", "")
    status = {"apiVersion": "v1", "kind": "Status", "status": "Failure", "reason": reason, "message": message}
    return web.json_response({**status, "code": code.value}, status=code)
