"""A certificate that the webhook makes and renews for itself.

The replicas share it through a Secret, which they change by compare-and-swap. Each certificate has an authority of
its own, whose key is thrown away. So that no call fails, the API server is told to trust the new authority beside the
last one, and a replica serves the new certificate only a round after it has found that done.
"""

import asyncio
import logging
import re
import tempfile
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgspec

from berth.kube.api import MERGE_PATCH, STRATEGIC_PATCH, Api, ApiError
from berth.model.errors import BadInput, quoted
from berth.serving.certificates import LIFETIME, Authority, Identity, expiry, serves
from berth.translate.objects.names import CERTIFICATE_EXPIRES
from berth.translate.objects.reports_api import API_SERVICE
from berth.webhook.certificate import CertificateFiles

log = logging.getLogger(__name__)

CONFIGURATIONS = [
    f"/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations/berth" for kind in ("mutating", "validating")
]

_ROUND_SECONDS = 5
_RENEW_WITH = LIFETIME / 3


class SecretName(NamedTuple):
    namespace: str
    name: str


def parse_secret_name(text: str) -> SecretName:
    if not re.fullmatch(r"[a-z0-9-]+/[a-z0-9][a-z0-9.-]*", text):
        raise BadInput(f"{quoted(text)} does not name a Secret; write it like berth-system/berth-webhook")
    return SecretName(*text.split("/"))


class _Keys(msgspec.Struct, frozen=True):
    certificate: bytes = msgspec.field(name="tls.crt", default=b"")
    key: bytes = msgspec.field(name="tls.key", default=b"")
    authority: bytes = msgspec.field(name="ca.crt", default=b"")
    last_authority: bytes = msgspec.field(name="last-ca.crt", default=b"")

    @property
    def identity(self) -> Identity:
        return Identity(self.certificate, self.key)

    @property
    def bundle(self) -> bytes:
        return self.authority + self.last_authority


class _Metadata(msgspec.Struct, rename="camel"):
    resource_version: str
    annotations: dict[str, str] = {}


class _Secret(msgspec.Struct):
    metadata: _Metadata
    data: _Keys = _Keys()


class _Client(msgspec.Struct, rename="camel"):
    url: str = ""
    service: dict[str, Any] = {}
    ca_bundle: bytes = b""

    @property
    def host(self) -> str:
        return urlsplit(self.url).hostname or "{name}.{namespace}.svc".format_map(self.service)


class _Webhook(msgspec.Struct, rename="camel"):
    name: str
    client_config: _Client


class _Configuration(msgspec.Struct):
    metadata: _Metadata
    webhooks: list[_Webhook] = []


class _ApiService(msgspec.Struct):
    metadata: _Metadata
    spec: _Client


class Renewer:
    def __init__(self, api: Api, secret: SecretName) -> None:
        self._api, self._secret = api, f"/api/v1/namespaces/{secret.namespace}/secrets/{secret.name}"

    async def run(self, listen: Callable[[CertificateFiles], Awaitable[None]]) -> None:
        """Calls `listen` once there is a certificate, and keeps its files current for good."""
        with tempfile.TemporaryDirectory() as directory:  # The ssl module loads keys only from files.
            files = CertificateFiles(Path(directory, "tls.crt"), Path(directory, "tls.key"))
            trusted = served = await self._trusted()
            _write(served, *files)
            await listen(files)
            while True:
                await asyncio.sleep(_ROUND_SECONDS)
                if trusted != served:
                    _write(served := trusted, *files)
                trusted = await self._trusted()

    async def _trusted(self) -> Identity:
        """The current certificate, once the API server has been told to trust it."""
        while True:
            try:
                return await self._round()
            except ApiError as error:
                # Another replica was first, or the chart's last objects are still to come.
                log.log(
                    logging.INFO if error.outdated else logging.WARNING, "cannot renew the certificate yet: %s", error
                )
                await asyncio.sleep(1 if error.outdated else _ROUND_SECONDS)

    async def _round(self) -> Identity:
        # Read these before the Secret. Then a patch made from a stale Secret has a stale resourceVersion too.
        configurations = [
            msgspec.json.decode(await self._api.request("GET", path), type=_Configuration) for path in CONFIGURATIONS
        ]
        hosts = [webhook.client_config.host for each in configurations for webhook in each.webhooks]
        if not hosts:
            raise ApiError(0, "the configurations named berth have no webhooks")
        services = await self._api_services()
        keys = await self._keys_for(sorted({hosts[0], *(each.spec.host for each in services)}))
        for path, configuration in zip(CONFIGURATIONS, configurations, strict=True):
            await self._publish(keys, path, configuration)
        for service in services:
            if service.spec.ca_bundle != keys.bundle:
                patch = {"metadata": {"resourceVersion": service.metadata.resource_version}}
                await self._api.request(
                    "PATCH", API_SERVICE, {**patch, "spec": {"caBundle": keys.bundle}}, content_type=MERGE_PATCH
                )
        return keys.identity

    async def _api_services(self) -> list[_ApiService]:
        """Empty if it has been deleted, which must not stop admission."""
        try:
            return [msgspec.json.decode(await self._api.request("GET", API_SERVICE), type=_ApiService)]
        except ApiError as error:
            if not error.outdated:
                raise
            return []

    async def _keys_for(self, hosts: list[str]) -> _Keys:
        secret = msgspec.json.decode(await self._api.request("GET", self._secret), type=_Secret)
        old = secret.data
        fits = old.authority and all(serves(old.identity, host) for host in hosts)
        if fits and expiry(old.certificate) > datetime.now(UTC) + _RENEW_WITH:
            return old
        authority = Authority("berth-webhook")
        identity = authority.server("webhook", *hosts)
        keys = _Keys(identity.certificate, identity.key, authority.certificate, old.authority)
        patch = {"metadata": {"resourceVersion": secret.metadata.resource_version}, "data": keys}
        await self._api.request("PATCH", self._secret, patch, content_type=MERGE_PATCH)
        log.info("made a certificate for %s", " and ".join(hosts))
        return keys

    async def _publish(self, keys: _Keys, path: str, configuration: _Configuration) -> None:
        bundle, ends = keys.bundle, f"{expiry(keys.certificate):%Y-%m-%dT%H:%M:%SZ}"
        metadata, webhooks = configuration.metadata, configuration.webhooks
        if metadata.annotations.get(CERTIFICATE_EXPIRES) != ends or any(
            each.client_config.ca_bundle != bundle for each in webhooks
        ):
            patch = {
                "metadata": {"resourceVersion": metadata.resource_version, "annotations": {CERTIFICATE_EXPIRES: ends}},
                "webhooks": [{"name": each.name, "clientConfig": {"caBundle": bundle}} for each in webhooks],
            }
            await self._api.request("PATCH", path, patch, content_type=STRATEGIC_PATCH)


def _write(identity: Identity, cert_file: Path, key_file: Path) -> None:
    cert_file.write_bytes(identity.certificate)
    key_file.write_bytes(identity.key)
