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
from typing import Any
from urllib.parse import quote

import msgspec
import yaml

from berth.kube.exec_plugin import Credential, ExecPlugin
from berth.kube.kubeconfig import Entry, existing, read_context
from berth.kube.oidc import OidcLogin
from berth.kube.proxies import proxy_for
from berth.model.errors import BadInput, located

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")

_REFRESH_SECONDS = 60
"""Well inside the five minutes before its expiry at which an auth-provider's token is replaced."""

_LOAD_SECONDS = 60
_PLUGIN_EXTENSION = "client.authentication.k8s.io/exec"


@dataclass
class _Connection:
    host: str
    authority: bytes | None = None
    key_pair: bytes | None = None
    """The client's certificate and its key. These two fields are in PEM."""
    api_key: dict[str, str] = field(default_factory=dict)
    """Named as in kubernetes_asyncio's Configuration, since that library fills it in for an auth-provider."""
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
    if existing(paths):
        source, load = f"kubeconfig {paths}", partial(_from_kubeconfig, paths, context)
    elif kubeconfig is None and context is None and "KUBERNETES_SERVICE_HOST" in os.environ:
        source, load = "the pod's service account", partial(_from_service_account)
    else:
        raise BadInput(f"kubeconfig {paths}: no such file; name one with --kubeconfig or KUBECONFIG")

    with located(source):
        try:
            credentials = await asyncio.wait_for(load(), _LOAD_SECONDS)
            await credentials.renew_if_due()
        except Exception as error:  # A malformed file can raise anything.
            raise BadInput(_describe(error)) from None
    return credentials


def default_namespace(kubeconfig: Path | None, context: str | None) -> str:
    """The context's namespace, or the pod's own. Call `load_credentials` first, which reports a malformed file."""
    if not existing(paths := _search_path(kubeconfig)):
        own = SERVICE_ACCOUNT / "namespace"
        return own.read_text().strip() if own.exists() else "default"
    return read_context(paths, context).namespace


def _search_path(kubeconfig: Path | None) -> str:
    return str(kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube" / "config")


async def _from_kubeconfig(paths: str, context: str | None) -> Credentials:
    cluster, user, _ = read_context(paths, context)
    config = _Connection(str(cluster.fields.get("server", "")).rstrip("/"), proxy=cluster.fields.get("proxy-url"))
    if not config.host.startswith(("https://", "http://")):
        raise BadInput("the cluster's server must be a URL that starts with https://")
    if config.host.startswith("http://"):  # No secret is sent in the clear.
        return Credentials(config, partial(asyncio.sleep, 0), None, _impersonation(user.fields))
    certificate, key = user.content("client-certificate"), user.content("client-key")
    config.authority = cluster.content("certificate-authority")
    config.key_pair = certificate + b"\n" + (key or b"") if certificate else None
    config.verify_ssl = not cluster.fields.get("insecure-skip-tls-verify")
    config.tls_server_name = cluster.fields.get("tls-server-name")

    async def read_token() -> None:
        config.api_key = {"BearerToken": header} if (header := _authorization(user)) else {}

    reload = _auth_provider(user, config) or read_token
    await reload()
    command = None if config.api_key or config.key_pair else user.fields.get("exec")
    plugin = ExecPlugin(command, user.directory, _cluster_info(cluster.fields, config)) if command else None
    return Credentials(config, reload, plugin, _impersonation(user.fields))


def _authorization(user: Entry) -> str | None:
    token, file = user.fields.get("token"), user.fields.get("tokenFile")
    if file and (not token or (user.directory / file).exists()):
        token = (user.directory / file).read_text()
    if not token and {"username", "password"} <= user.fields.keys():
        return "Basic " + base64.b64encode("{username}:{password}".format_map(user.fields).encode()).decode()
    return f"Bearer {token}" if token else None


def _auth_provider(user: Entry, config: _Connection) -> Callable[[], Awaitable[None]] | None:
    """What gets the token, for the older kinds of login."""
    provider = user.fields.get("auth-provider") or {}
    if provider.get("name") == "oidc":
        login = OidcLogin(user)

        async def log_in() -> None:
            config.api_key = {"BearerToken": f"Bearer {await login.token()}"}

        return log_in
    if provider.get("name") != "gcp":
        return None
    from kubernetes_asyncio.config import ConfigException
    from kubernetes_asyncio.config.kube_config import KubeConfigLoader

    entries = {"context": {"cluster": "x", "user": "x"}, "cluster": {"name": "x"}, "user": {"auth-provider": provider}}
    loader = KubeConfigLoader({f"{kind}s": [{"name": "x", kind: entry}] for kind, entry in entries.items()}, "x")

    async def reload() -> None:
        try:
            await loader.load_and_set(config)
        except ConfigException as error:
            raise BadInput(str(error)) from None

    return reload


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
    if config.authority:
        info["certificate-authority-data"] = base64.b64encode(config.authority).decode()
    extensions = {each["name"]: each.get("extension") for each in cluster.get("extensions") or ()}
    return info | {"config": extensions.get(_PLUGIN_EXTENSION)}


async def _from_service_account() -> Credentials:
    host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ.get("KUBERNETES_SERVICE_PORT", "443")
    address = f"[{host}]" if ":" in host else host
    config = _Connection(f"https://{address}:{port}", (SERVICE_ACCOUNT / "ca.crt").read_bytes())

    async def read_token() -> None:
        config.api_key["BearerToken"] = f"Bearer {(SERVICE_ACCOUNT / 'token').read_text()}"

    await read_token()
    return Credentials(config, read_token)


def _tls_context(config: _Connection, issued: Credential | None = None) -> ssl.SSLContext:
    pair = config.key_pair
    if not pair and issued and issued.client_key_data:
        pair = f"{issued.client_certificate_data}\n{issued.client_key_data}".encode()
    if config.authority == b"":  # Python would trust the system's authorities instead.
        raise BadInput("its certificate authority's file is empty")
    context = ssl.create_default_context(cadata=config.authority and config.authority.decode("ascii", "ignore"))
    # Python 3.13 turns this on, and the authorities of many older clusters do not pass it.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if pair:
        with tempfile.TemporaryDirectory() as private:  # Python loads a key only from a file.
            (file := Path(private, "pair.pem")).write_bytes(pair)
            context.load_cert_chain(file)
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
