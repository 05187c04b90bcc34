"""A kubeconfig's `oidc` auth-provider. kubernetes_asyncio would renew it without checking the issuer's certificate."""

import base64
import re
import shutil
import ssl
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote_plus

import aiohttp
import msgspec
import yaml
from msgspec.structs import astuple

from berth.kube.kubeconfig import Entry, read_again
from berth.kube.proxies import proxy_for
from berth.model.errors import BadInput

_MARGIN_SECONDS = 300
_TOKEN_KEY = rb"""(?P<key>(?:id|refresh)-token["']?\s*:\s*["']?)"""


class _Claims(msgspec.Struct):
    exp: float = 0


class _Discovery(msgspec.Struct):
    token_endpoint: str


class _Tokens(msgspec.Struct):
    id_token: str
    refresh_token: str = ""


class OidcLogin:
    """Many issuers take a refresh token only once, so this and kubectl share their newest through the kubeconfig."""

    def __init__(self, user: Entry) -> None:
        self._user, self._config = user, _config_of(user)
        self._tokens = self._in_file = _tokens_of(user)

    async def token(self) -> str:
        """It is renewed if it will soon expire."""
        with suppress(OSError, yaml.YAMLError):
            if (stored := _tokens_of(read_again(self._user))) != self._in_file and stored.refresh_token:
                self._tokens = self._in_file = stored
        left = _expiry(self._tokens.id_token) - time.time()
        if left < _MARGIN_SECONDS and self._tokens.refresh_token:
            try:
                new = await self._renew()
            except (aiohttp.ClientError, msgspec.DecodeError) as error:
                if left > 0:
                    return self._tokens.id_token
                raise BadInput(f"cannot renew its OIDC token: {error}; check the issuer, or log in again") from None
            self._tokens = _Tokens(new.id_token, new.refresh_token or self._tokens.refresh_token)
            with suppress(OSError):  # The file may be read-only.
                self._store()
        elif left <= 0:
            raise BadInput("its OIDC token has expired, and it has no refresh-token; log in again")
        return self._tokens.id_token

    def _store(self) -> None:
        """Only the tokens' own text is replaced, so the file keeps its layout and its comments."""
        file = self._user.file.resolve()
        content = file.read_bytes()
        for old, new in zip(astuple(self._in_file), astuple(self._tokens), strict=True):
            value = re.compile(_TOKEN_KEY + re.escape(old.encode()) + rb"(?![\w.-])")
            content = value.sub(rb"\g<key>" + new.encode().replace(b"\\", b"\\\\"), content) if old else content
        with tempfile.TemporaryDirectory(dir=file.parent) as private:
            (draft := Path(private, file.name)).write_bytes(content)
            shutil.copymode(file, draft)
            draft.replace(file)
        self._in_file = _tokens_of(read_again(self._user))

    async def _renew(self) -> _Tokens:
        fields, authority = self._config.fields, self._config.content("idp-certificate-authority")
        if missing := [key for key in ("idp-issuer-url", "client-id") if not fields.get(key)]:
            raise BadInput(f"its OIDC auth-provider lacks {missing[0]}; add it")
        form, headers = {"grant_type": "refresh_token", "refresh_token": self._tokens.refresh_token}, {}
        if secret := fields.get("client-secret"):
            pair = f"{quote_plus(str(fields['client-id']))}:{quote_plus(secret)}"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        else:
            form["client_id"] = fields["client-id"]
        tls = ssl.create_default_context(cadata=authority.decode("ascii", "ignore") if authority else None)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls), raise_for_status=True) as session:
            url = f"{fields['idp-issuer-url'].rstrip('/')}/.well-known/openid-configuration"
            async with session.get(url, proxy=proxy_for(url)) as answer:
                url = msgspec.json.decode(await answer.read(), type=_Discovery).token_endpoint
            async with session.post(url, data=form, headers=headers, proxy=proxy_for(url)) as answer:
                return msgspec.json.decode(await answer.read(), type=_Tokens)


def _config_of(user: Entry) -> Entry:
    return user._replace(fields=(user.fields.get("auth-provider") or {}).get("config") or {})


def _tokens_of(user: Entry) -> _Tokens:
    fields = _config_of(user).fields
    return _Tokens(fields.get("id-token") or "", fields.get("refresh-token") or "")


def _expiry(token: str) -> float:
    """0 if it is not a JSON Web Token."""
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="), type=_Claims).exp
    except (IndexError, ValueError, msgspec.DecodeError):
        return 0
