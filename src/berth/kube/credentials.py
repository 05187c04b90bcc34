"""Where the API server is and how to prove who we are. The only user of kubernetes_asyncio."""

import asyncio
import os
import re
import ssl
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import yaml
from kubernetes_asyncio.client import Configuration
from kubernetes_asyncio.config import ConfigException, load_incluster_config, load_kube_config

from berth.model.errors import BadInput, located

_REFRESH_SECONDS = 60
"""Well inside the five minutes before its expiry at which the library replaces a token."""

_PLUGIN_SECONDS = 60
_LOOPBACK = {"127.0.0.1", "::1", "localhost"}


class Credentials:
    def __init__(self, config: Configuration, reload: Callable[[], Awaitable[None]]) -> None:
        self.server = str(config.host)
        self.server_name: str | None = config.tls_server_name
        self.proxy: str | None = config.proxy or _proxy_for(self.server)
        self.tls = _tls_context(config)
        self._config = config
        self._reload = reload
        self._loaded_at = time.monotonic()
        self._reloading = asyncio.Lock()

    async def headers(self) -> dict[str, str]:
        """The headers that identify us. Raises BadInput if they are due for renewal and that fails."""
        async with self._reloading:
            if time.monotonic() - self._loaded_at > _REFRESH_SECONDS:
                await self._refresh()
        token = self._config.api_key.get("BearerToken")
        return {"Authorization": token.strip()} if token else {}

    def expire(self) -> None:
        """Renew before the next request, because the server has refused what we hold."""
        self._loaded_at = float("-inf")

    async def _refresh(self) -> None:
        certificate = self._config.cert_file
        try:
            await asyncio.wait_for(self._reload(), _PLUGIN_SECONDS)
            # A new context means new connections, so make one only for a new certificate.
            if self._config.cert_file != certificate:
                self.tls = _tls_context(self._config)
        except Exception as error:
            raise BadInput(f"cannot renew the credentials: {_describe(error)}") from None
        self._loaded_at = time.monotonic()


async def load_credentials(kubeconfig: Path | None, context: str | None) -> Credentials:
    """Look where kubectl does: the given file, KUBECONFIG, ~/.kube/config, the pod's service account."""
    paths = str(kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube" / "config")
    if any(Path(path).expanduser().exists() for path in paths.split(os.pathsep) if path):
        source, load = f"kubeconfig {paths}", partial(_from_kubeconfig, paths, context)
    elif kubeconfig is None and context is None and "KUBERNETES_SERVICE_HOST" in os.environ:
        source, load = "the pod's service account", partial(_from_service_account)
    else:
        raise BadInput(f"kubeconfig {paths}: no such file; name one with --kubeconfig or KUBECONFIG")

    with located(source):
        try:
            return await asyncio.wait_for(load(), _PLUGIN_SECONDS)
        except Exception as error:  # The library checks little, so a malformed file can raise anything.
            raise BadInput(_describe(error)) from None


async def _from_kubeconfig(paths: str, context: str | None) -> Credentials:
    config = Configuration(host="")
    loader = await load_kube_config(paths, context, config, persist_config=False)
    if not str(config.host).startswith(("https://", "http://")):
        raise BadInput("the cluster's server must be a URL that starts with https://")
    return Credentials(config, partial(loader.load_and_set, config))


async def _from_service_account() -> Credentials:
    config = Configuration()

    async def read_token() -> None:
        load_incluster_config(config, try_refresh_token=False)

    await read_token()
    return Credentials(config, read_token)


def _tls_context(config: Configuration) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=config.ssl_ca_cert)
    # Python 3.13 turns this on, and the authorities of many older clusters do not pass it.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if config.cert_file:
        context.load_cert_chain(config.cert_file, config.key_file)
    if not config.verify_ssl:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _proxy_for(server: str) -> str | None:
    """The environment's proxy, which like kubectl we never use for loopback."""
    url = urlsplit(server)
    if url.hostname in _LOOPBACK or proxy_bypass(url.hostname or ""):
        return None
    return getproxies().get(url.scheme)


def _describe(error: Exception) -> str:
    """One line that quotes nothing from the file, which holds secrets."""
    match error:
        case yaml.MarkedYAMLError(problem_mark=mark) if mark:
            return f"not valid YAML at line {mark.line + 1}"
        case TimeoutError():
            return f"the credential plugin gave no answer in {_PLUGIN_SECONDS} s"
        case ssl.SSLError():
            return "a certificate or key in it cannot be used"
        case BadInput() | ConfigException() | OSError():
            return re.sub(r"/\{.*\}", "", " ".join(str(error).split()))
        case _:
            return "not a kubeconfig: it needs clusters, users, contexts and a current-context"
