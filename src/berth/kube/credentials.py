"""Where the API server is and how to prove who we are, as kubectl has it. The only user of kubernetes_asyncio."""

import asyncio
import base64
import os
import re
import ssl
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import msgspec
import yaml

from berth.kube.exec_plugin import Credential, ExecPlugin
from berth.kube.proxies import proxy_for
from berth.model.errors import BadInput, located

if TYPE_CHECKING:
    from kubernetes_asyncio.config.kube_config import KubeConfigLoader

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_REFRESH_SECONDS = 60
"""Well inside the five minutes before its expiry at which the library replaces a token."""

_LOAD_SECONDS = 60
_PLUGIN_EXTENSION = "client.authentication.k8s.io/exec"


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


class _Impersonation(msgspec.Struct, rename={"user": "as", "uid": "as-uid", "groups": "as-groups"}):
    user: str | None = None
    uid: str | None = None
    groups: list[str] | None = None
    extra: dict[str, list[str]] | None = msgspec.field(default=None, name="as-user-extra")


class Credentials:
    def __init__(
        self,
        config: _Connection,
        reload: Callable[[], Awaitable[None]],
        plugin: ExecPlugin | None = None,
        impersonation: Sequence[tuple[str, str]] = (),
    ) -> None:
        self.server = config.host
        self.server_name = config.tls_server_name
        self.proxy = config.proxy or proxy_for(self.server)
        if self.proxy and not self.proxy.startswith(("http://", "https://")):
            raise BadInput("its proxy must be an http:// or https:// one; for SOCKS, go through `kubectl proxy`")
        self.tls = _tls_context(config)
        self._config, self._reload, self._plugin, self._impersonation = config, reload, plugin, impersonation
        self._issued: Credential | None = None
        """The plugin's last answer. It is kept until it expires or is refused, since a plugin may ask for a login."""
        self._loaded_at, self._refused = time.monotonic(), False
        self._reloading = asyncio.Lock()

    async def headers(self) -> list[tuple[str, str]]:
        """The headers that identify us. Raises BadInput if they are due for renewal and that fails."""
        async with self._reloading:
            try:
                await self.renew_if_due()
            except Exception as error:
                raise BadInput(f"cannot renew the credentials: {_describe(error)}") from None
        token = self._config.api_key.get("BearerToken")
        return [*([("Authorization", token.strip())] if token else []), *self._impersonation]

    def expire(self) -> None:
        """Renew before the next request, because the server has refused what we hold."""
        self._refused = True

    async def renew_if_due(self) -> None:
        if not self._refused and not self._is_old():
            return
        if self._plugin:
            self._use(await self._plugin.run())
        else:
            await asyncio.wait_for(self._reload(), _LOAD_SECONDS)
        self._loaded_at, self._refused = time.monotonic(), False

    def _is_old(self) -> bool:
        if self._plugin:
            return not self._issued or self._issued.expired
        return time.monotonic() - self._loaded_at > _REFRESH_SECONDS

    def _use(self, issued: Credential) -> None:
        # A new context means new connections, so make one only for a new certificate.
        if issued.client_certificate_data != (self._issued or Credential()).client_certificate_data:
            self.tls = _tls_context(self._config, issued)
        self._config.api_key = {"BearerToken": f"Bearer {issued.token}"} if issued.token else {}
        self._issued = issued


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
            credentials = await asyncio.wait_for(load(), _LOAD_SECONDS)
            await credentials.renew_if_due()
        except Exception as error:  # The library checks little, so a malformed file can raise anything.
            raise BadInput(_describe(error)) from None
    return credentials


def default_namespace(kubeconfig: Path | None, context: str | None) -> str:
    """The context's namespace, or the pod's own. Call `load_credentials` first, which reports a malformed file."""
    if not _any_exists(paths := _search_path(kubeconfig)):
        own = SERVICE_ACCOUNT / "namespace"
        return own.read_text().strip() if own.exists() else "default"
    loader, _ = _kubeconfig_loader(paths, context)
    chosen: Any = loader.current_context
    return str(chosen["context"].get("namespace") or "default")


def _search_path(kubeconfig: Path | None) -> str:
    return str(kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube" / "config")


def _any_exists(paths: str) -> bool:
    return any(Path(path).expanduser().exists() for path in paths.split(os.pathsep) if path)


def _kubeconfig_loader(paths: str, context: str | None) -> tuple["KubeConfigLoader", Any]:
    """With the merged files that it reads."""
    from kubernetes_asyncio.config.kube_config import KubeConfigLoader, KubeConfigMerger

    merged = KubeConfigMerger(paths)
    # The library would take the last file's current context, and kubectl takes the first's.
    current = next(filter(None, (file.get("current-context") for file in merged.config_files.values())), None)
    # With no base path, a relative path is resolved against the file that it is in.
    return KubeConfigLoader(merged.config, context or current, config_base_path=None), merged.config


async def _from_kubeconfig(paths: str, context: str | None) -> Credentials:
    from kubernetes_asyncio.config import ConfigException

    config = _Connection()

    async def reload() -> None:
        try:
            await loader.load_and_set(config)
        except ConfigException as error:
            raise BadInput(str(error)) from None

    try:
        loader, merged = _kubeconfig_loader(paths, context)
    except ConfigException as error:
        raise BadInput(str(error)) from None
    chosen: Any = loader.current_context
    (cluster, _), (user, directory) = (_entry(merged, kind, chosen["context"]) for kind in ("cluster", "user"))
    # Hidden from the library, which gives a plugin neither the terminal nor the cluster, and prefers a stale token.
    command = user.pop("exec", None)
    if user.get("tokenFile") and (directory / user["tokenFile"]).exists():
        user.pop("token", None)
    await reload()
    if not config.host.startswith(("https://", "http://")):
        raise BadInput("the cluster's server must be a URL that starts with https://")
    if config.host.startswith("http://"):  # No secret is sent in the clear.
        return Credentials(_Connection(config.host, proxy=config.proxy), reload, None, _impersonation(user))
    uses_plugin = command and not config.api_key and not config.cert_file
    plugin = ExecPlugin(command, directory, _cluster_info(cluster, config)) if uses_plugin else None
    return Credentials(config, reload, plugin, _impersonation(user))


def _entry(merged: Any, kind: str, context: dict[str, Any]) -> tuple[dict[str, Any], Path]:
    """The context's cluster or user, and the directory of the file that has it."""
    found = next((each for each in merged.value[f"{kind}s"] if each.value["name"] == context.get(kind)), None)
    return (found.value[kind], Path(found.path).absolute().parent) if found else ({}, Path())


def _impersonation(user: dict[str, Any]) -> list[tuple[str, str]]:
    try:
        wanted = msgspec.convert(user, _Impersonation)
    except msgspec.ValidationError as error:
        raise BadInput(f"the user: {error}") from None
    parts = {"User": [wanted.user], "Uid": [wanted.uid], "Group": [*(wanted.groups or ())]}
    parts |= {f"Extra-{quote(key, safe='')}": [*values] for key, values in (wanted.extra or {}).items()}
    headers = [(f"Impersonate-{part}", value) for part, values in parts.items() for value in values if value]
    if headers and not wanted.user:
        raise BadInput("as-uid, as-groups and as-user-extra need a user to impersonate; name one with `as`")
    if not all(value.isprintable() for _, value in headers):
        raise BadInput("whom it impersonates has a line break or a control character; remove that")
    return headers


def _cluster_info(cluster: dict[str, Any], config: _Connection) -> dict[str, Any]:
    """What a plugin is told of the cluster, if it asks."""
    keys = "server", "tls-server-name", "insecure-skip-tls-verify", "proxy-url", "disable-compression"
    info = {key: cluster[key] for key in keys if cluster.get(key)}
    if config.ssl_ca_cert:
        info["certificate-authority-data"] = base64.b64encode(Path(config.ssl_ca_cert).read_bytes()).decode()
    extensions = {each["name"]: each.get("extension") for each in cluster.get("extensions") or ()}
    return info | {"config": extensions.get(_PLUGIN_EXTENSION)}


async def _from_service_account() -> Credentials:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    address = f"[{host}]" if ":" in host else host
    config = _Connection(f"https://{address}:{port}", str(SERVICE_ACCOUNT / "ca.crt"))

    async def read_token() -> None:
        config.api_key["BearerToken"] = f"Bearer {(SERVICE_ACCOUNT / 'token').read_text()}"

    await read_token()
    return Credentials(config, read_token)


def _tls_context(config: _Connection, issued: Credential | None = None) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=config.ssl_ca_cert)
    # Python 3.13 turns this on, and the authorities of many older clusters do not pass it.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if config.cert_file:
        context.load_cert_chain(config.cert_file, config.key_file)
    elif issued and issued.client_key_data:
        with tempfile.TemporaryDirectory() as private:  # Python loads a key only from a file.
            pair = Path(private, "pair.pem")
            pair.write_text(f"{issued.client_certificate_data}\n{issued.client_key_data}")
            context.load_cert_chain(pair)
    if not config.verify_ssl:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context


def _describe(error: Exception) -> str:
    """One line that quotes nothing from the file, which holds secrets."""
    match error:
        case yaml.MarkedYAMLError(problem_mark=mark) if mark:
            return f"not valid YAML at line {mark.line + 1}"
        case UnicodeDecodeError():
            return "not text in this system's encoding; save it as UTF-8"
        case TimeoutError():
            return f"its auth-provider gave no answer in {_LOAD_SECONDS} s"
        case ssl.SSLError():
            return "a certificate or key in it cannot be used"
        case BadInput() | OSError():
            return re.sub(r"/\{.*\}", "", " ".join(str(error).split()))
        case _:
            return "not a kubeconfig: it needs clusters, users, contexts and a current-context"
