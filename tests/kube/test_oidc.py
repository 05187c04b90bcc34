"""Renewing the token of a kubeconfig's `oidc` auth-provider, at a stand-in for its issuer."""

import asyncio
import base64
import json
import ssl
import time

import pytest
import yaml
from aiohttp import web

from berth.kube.credentials import load_credentials
from berth.model.errors import BadInput
from berth.serving.certificates import Authority
from tests.kube.test_credentials import write


def token(expires):
    claims = base64.urlsafe_b64encode(json.dumps({"exp": expires, "sub": "???>>>"}).encode())
    return f"e30.{claims.decode().rstrip('=')}.x"


FRESH, EXPIRED = token(2**33), token(1)


class Issuer:
    def __init__(self, directory):
        self.directory, self.authority = directory, Authority("issuer")
        self.answers, self.seen = [{"id_token": FRESH}], []
        (directory / "ca.pem").write_bytes(self.authority.certificate)

    async def answer(self, request):
        if request.path == "/.well-known/openid-configuration":
            return web.json_response({"token_endpoint": str(request.url.with_path("/token"))})
        self.seen.append((request.headers.get("Authorization"), dict(await request.post())))
        answer = self.answers.pop(0)
        return web.json_response(answer, status=400 if "error" in answer else 200)

    def log_in(self, config, renewals=0, meanwhile=lambda: None):
        """Returns the headers for the API server."""

        async def scenario():
            identity, tls = self.authority.server("issuer", "127.0.0.1"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            (pair := self.directory / "pair.pem").write_bytes(identity.certificate + identity.key)
            tls.load_cert_chain(pair)
            await (runner := web.ServerRunner(web.Server(self.answer))).setup()
            try:
                await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
                usual = {"client-id": "id", "client-secret": "secret", "id-token": EXPIRED, "refresh-token": "first"}
                usual["idp-issuer-url"] = f"https://127.0.0.1:{runner.addresses[0][1]}/"
                write(self.directory, {"auth-provider": {"name": "oidc", "config": usual | config}})
                credentials = await load_credentials(self.directory / "config", "x")
                meanwhile()
                for _ in range(renewals):
                    credentials.expire()
                    await credentials.headers()
                return await credentials.headers()
            finally:
                await runner.cleanup()

        return asyncio.run(scenario())


@pytest.fixture
def issuer(tmp_path):
    return Issuer(tmp_path)


TRUSTING = {"idp-certificate-authority": "ca.pem"}


def test_an_issuer_that_is_not_trusted_is_sent_no_secret(issuer):
    with pytest.raises(BadInput, match="certificate verify failed"):
        issuer.log_in({})
    assert issuer.seen == []


@pytest.mark.parametrize("trust", ["file", "data", "system"])
def test_an_expired_token_is_renewed(issuer, monkeypatch, trust):
    if trust == "system":
        monkeypatch.setenv("SSL_CERT_FILE", str(issuer.directory / "ca.pem"))
    data = {"idp-certificate-authority-data": base64.b64encode(issuer.authority.certificate).decode()}
    assert issuer.log_in({"file": TRUSTING, "data": data, "system": {}}[trust]) == [
        ("Authorization", f"Bearer {FRESH}")
    ]
    assert issuer.seen == [("Basic aWQ6c2VjcmV0", {"grant_type": "refresh_token", "refresh_token": "first"})]


def test_a_client_with_no_secret_names_itself_and_uses_its_newest_refresh_token(issuer):
    issuer.answers.insert(0, {"id_token": EXPIRED, "refresh_token": "second"})
    issuer.log_in(TRUSTING | {"client-secret": ""}, renewals=2)
    form = {"grant_type": "refresh_token", "client_id": "id"}
    assert issuer.seen == [(None, form | {"refresh_token": each}) for each in ("first", "second")]


def test_renewed_tokens_are_shared_with_kubectl_through_the_kubeconfig(issuer):
    file = issuer.directory / "config"
    issuer.answers = [{"id_token": token(2), "refresh_token": "second"}, {"id_token": FRESH, "refresh_token": "fourth"}]

    def kubectl_renews():
        file.write_text("# third\n" + file.read_text().replace("second", "third"))
        file.chmod(0o640)

    issuer.log_in(TRUSTING, renewals=1, meanwhile=kubectl_renews)
    assert [form["refresh_token"] for _, form in issuer.seen] == ["first", "third"]
    stored = yaml.safe_load(file.read_text())["users"][0]["user"]["auth-provider"]["config"]
    assert (stored["id-token"], stored["refresh-token"]) == (FRESH, "fourth")
    assert (file.read_text()[:8], file.stat().st_mode & 0o777) == ("# third\n", 0o640)


def test_a_token_that_still_has_minutes_left_is_used_if_it_cannot_be_renewed(issuer):
    issuer.answers, old = [{"error": "server_error"}], token(time.time() + 280)
    assert issuer.log_in(TRUSTING | {"id-token": old}) == [("Authorization", f"Bearer {old}")]


def test_a_spent_token_is_not_taken_up_again_when_the_user_leaves_the_file(issuer):
    issuer.answers = [{"id_token": FRESH, "refresh_token": "second"}]
    issuer.log_in(TRUSTING, renewals=1, meanwhile=lambda: (issuer.directory / "config").write_text("users: []"))
    assert len(issuer.seen) == 1


@pytest.mark.parametrize(
    ("config", "answer", "cause"),
    [
        ({}, {"error": "invalid_grant"}, "400.*log in again"),
        ({}, {"access_token": "a"}, "id_token"),
        ({"client-id": ""}, {}, "lacks client-id"),
        ({"refresh-token": ""}, {}, "no refresh-token; log in again"),
    ],
)
def test_a_failure_names_its_cause(issuer, config, answer, cause):
    issuer.answers = [answer]
    with pytest.raises(BadInput, match=cause):
        issuer.log_in(TRUSTING | config)
