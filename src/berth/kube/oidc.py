"""A kubeconfig's `oidc` auth-provider. kubernetes_asyncio would renew it without checking the issuer's certificate."""

import base64
import ssl
import time
from urllib.parse import quote_plus

import aiohttp
import msgspec

from berth.kube.kubeconfig import Entry
from berth.kube.proxies import proxy_for
from berth.model.errors import BadInput

_MARGIN_SECONDS = 300


class _Claims(msgspec.Struct):
    exp: float = 0


class _Discovery(msgspec.Struct):
    token_endpoint: str


class _Tokens(msgspec.Struct):
    id_token: str
    refresh_token: str = ""


class OidcLogin:
    def __init__(self, config: Entry) -> None:
        self._config = config
        self._tokens = _Tokens(config.fields.get("id-token") or "", config.fields.get("refresh-token") or "")

    async def token(self) -> str:
        """It is renewed if it will soon expire, but not written back to the kubeconfig."""
        left = _expiry(self._tokens.id_token) - time.time()
        if left < _MARGIN_SECONDS and self._tokens.refresh_token:
            try:
                new = await self._renew()
            except (aiohttp.ClientError, msgspec.DecodeError) as error:
                raise BadInput(f"cannot renew its OIDC token: {error}; check the issuer, or log in again") from None
            self._tokens = _Tokens(new.id_token, new.refresh_token or self._tokens.refresh_token)
        elif left <= 0:
            raise BadInput("its OIDC token has expired, and it has no refresh-token; log in again")
        return self._tokens.id_token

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


def _expiry(token: str) -> float:
    """0 if it is not a JSON Web Token."""
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(token.split(".")[1] + "=="), type=_Claims).exp
    except (IndexError, ValueError, msgspec.DecodeError):
        return 0
