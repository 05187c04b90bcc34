"""Where the API server is and how to prove who we are. The only user of kubernetes_asyncio."""

import asyncio
import os
import re
import ssl
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import yaml

from berth.model.errors import BadInput, located

if TYPE_CHECKING:
    from kubernetes_asyncio.config.kube_config import KubeConfigLoader

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_REFRESH_SECONDS = 60
"""Well inside the five minutes before its expiry at which the library replaces a token."""

_PLUGIN_SECONDS = 60
_LOOPBACK = {"127.0.0.1", "::1", "localhost"}


@dataclass
class _Connection:
    """The fields of kubernetes_asyncio's Configuration that are read here, which its kubeconfig loader fills in.

    A pod's service account needs no loader, and so spares every agent the 40 MiB that the library takes to import.
    """

    host: str = ""
    ssl_ca_cert: str | None = None
    api_key: dict[str, str] = field(default_factory=dict)
    cert_file: str | None = None
    key_file: str | None = None
    verify_ssl: bool = True
    proxy: str | None = None
    tls_server_name: str | None = None


class Credentials:
    def __init__(self, config: _Connection, reload: Callable[[], Awaitable[None]]) -> None:
        self.server = config.host
        self.server_name = config.tls_server_name
        self.proxy = config.proxy or _proxy_for(self.server)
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
    paths = _search_path(kubeconfig)
    if _any_exists(paths):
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


def default_namespace(kubeconfig: Path | None, context: str | None) -> str:
    """The context's namespace, or the pod's own. Call `load_credentials` first, which reports a malformed file."""
    if not _any_exists(paths := _search_path(kubeconfig)):
        own = SERVICE_ACCOUNT / "namespace"
        return own.read_text().strip() if own.exists() else "default"
    chosen: Any = _kubeconfig_loader(paths, context).current_context
    return str(chosen["context"].get("namespace") or "default")


def _search_path(kubeconfig: Path | None) -> str:
    return str(kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube" / "config")


def _any_exists(paths: str) -> bool:
    return any(Path(path).expanduser().exists() for path in paths.split(os.pathsep) if path)


def _kubeconfig_loader(paths: str, context: str | None) -> "KubeConfigLoader":
    from kubernetes_asyncio.config.kube_config import KubeConfigLoader, KubeConfigMerger

    merged = KubeConfigMerger(paths)
    # The library would take the last file's current context, and kubectl takes the first's.
    current = next(filter(None, (file.get("current-context") for file in merged.config_files.values())), None)
    # With no base path, a relative path is resolved against the file that it is in.
    return KubeConfigLoader(merged.config, context or current, config_base_path=None)


async def _from_kubeconfig(paths: str, context: str | None) -> Credentials:
    from kubernetes_asyncio.config import ConfigException

    config = _Connection()
    try:
        loader = _kubeconfig_loader(paths, context)
        await loader.load_and_set(config)
    except ConfigException as error:
        raise BadInput(str(error)) from None
    if not config.host.startswith(("https://", "http://")):
        raise BadInput("the cluster's server must be a URL that starts with https://")

    async def reload() -> None:
        try:
            await loader.load_and_set(config)
        except ConfigException as error:
            raise BadInput(str(error)) from None

    return Credentials(config, reload)


async def _from_service_account() -> Credentials:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    address = f"[{host}]" if ":" in host else host
    config = _Connection(f"https://{address}:{port}", str(SERVICE_ACCOUNT / "ca.crt"))

    async def read_token() -> None:
        config.api_key["BearerToken"] = f"Bearer {(SERVICE_ACCOUNT / 'token').read_text()}"

    await read_token()
    return Credentials(config, read_token)


def _tls_context(config: _Connection) -> ssl.SSLContext:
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
        case UnicodeDecodeError():
            return "not text in this system's encoding; save it as UTF-8"
        case TimeoutError():
            return f"the credential plugin gave no answer in {_PLUGIN_SECONDS} s"
        case ssl.SSLError():
            return "a certificate or key in it cannot be used"
        case BadInput() | OSError():
            return re.sub(r"/\{.*\}", "", " ".join(str(error).split()))
        case _:
            return "not a kubeconfig: it needs clusters, users, contexts and a current-context"
