"""A kubeconfig means what it does to kubectl."""

import asyncio
import base64
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import uvloop

from berth.kube import credentials
from berth.kube.credentials import default_namespace, load_credentials
from berth.kube.proxies import proxy_for
from berth.model.errors import BadInput
from tests.kube.test_api import WHO_AM_I, request

SERVER = "https://127.0.0.1:1"


def write(tmp_path, user, cluster=None):
    entries = {"context": {"cluster": "x", "user": "x"}, "cluster": cluster or {"server": SERVER}, "user": user}
    document = {f"{kind}s": [{"name": "x", kind: entry}] for kind, entry in entries.items()}
    (tmp_path / "config").write_text(json.dumps(document | {"current-context": "x"}))


def load(tmp_path, user):
    write(tmp_path, user)
    return asyncio.run(load_credentials(tmp_path / "config", "x"))


def test_a_users_entry_cannot_name_the_server(tmp_path):
    assert load(tmp_path, {"token": "t", "server": "https://127.0.0.1:2"}).server == SERVER


def test_a_missing_key_file_is_named_even_with_no_certificate(tmp_path):
    with pytest.raises(BadInput, match=r"absent\.pem"):
        load(tmp_path, {"client-key": "absent.pem"})


def test_the_first_of_several_files_chooses_the_context_and_its_namespace(tmp_path, monkeypatch):
    for name, port in ("first", 1), ("second", 2):
        document = {
            "clusters": [{"name": name, "cluster": {"server": f"https://127.0.0.1:{port}"}}],
            "contexts": [{"name": name, "context": {"cluster": name, "namespace": f"of-{name}"}}],
            "current-context": name,
        }
        (tmp_path / name).write_text(json.dumps(document))
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(str(tmp_path / name) for name in ("absent", "first", "second")))
    assert asyncio.run(load_credentials(None, None)).server == SERVER
    assert (default_namespace(None, None), default_namespace(None, "second")) == ("of-first", "of-second")


def test_an_oidc_providers_token_is_used(tmp_path):
    token = f"e30.{base64.b64encode(json.dumps({'exp': 2**33}).encode()).decode().rstrip('=')}.x"
    loaded = load(tmp_path, {"auth-provider": {"name": "oidc", "config": {"id-token": token}}})
    assert (loaded.server, asyncio.run(loaded.headers())) == (SERVER, [("Authorization", f"Bearer {token}")])


def test_a_utf16_file_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "config").write_text("kind: Config", encoding="utf-16")
    with pytest.raises(BadInput, match="save it as UTF-8"):
        asyncio.run(load_credentials(tmp_path / "config", None))


VERSION = "client.authentication.k8s.io/v1"


def plugin(directory, status, **fields):
    """It is named relative to the kubeconfig, and adds what it is told to `calls`."""
    (directory / "bin").mkdir(exist_ok=True)
    (directory / "answer").write_text(json.dumps({"apiVersion": VERSION, "kind": "ExecCredential", "status": status}))
    script = f"""#!/bin/sh
echo "$KUBERNETES_EXEC_INFO" >> {directory}/calls
case "$KUBERNETES_EXEC_INFO" in
  *'"interactive":true'*) echo Password: >&2; read typed; [ "$typed" = secret ] || exit 3;;
esac
cat {directory}/answer
"""
    (directory / "bin" / "login").write_text(script)
    (directory / "bin" / "login").chmod(0o700)
    return {"exec": {"apiVersion": VERSION, "command": "bin/login", "interactiveMode": "Never", **fields}}


def calls(directory):
    return [json.loads(line) for line in (directory / "calls").read_text().splitlines() if line]


def test_a_plugin_runs_again_only_once_its_token_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "_REFRESH_SECONDS", 0)
    loaded = load(tmp_path, plugin(tmp_path, {"token": "t"}))
    assert (asyncio.run(loaded.headers()), len(calls(tmp_path))) == ([("Authorization", "Bearer t")], 1)
    loaded.expire()
    asyncio.run(loaded.headers())
    assert len(calls(tmp_path)) == 2


def test_a_plugin_runs_in_the_thread_and_loop_of_a_schedulers_term(tmp_path):
    write(tmp_path, plugin(tmp_path, {"token": "t"}))
    loaded = asyncio.run(asyncio.to_thread(uvloop.run, load_credentials(tmp_path / "config", "x")))
    assert asyncio.run(loaded.headers()) == [("Authorization", "Bearer t")]


@pytest.mark.parametrize(("mode", "interactive"), [("Never", False), ("IfAvailable", True), ("Always", True)])
def test_a_plugin_can_prompt_on_a_terminal(tmp_path, mode, interactive):
    write(tmp_path, plugin(tmp_path, {"token": "t"}, interactiveMode=mode))
    program = "import asyncio, sys, berth.kube.credentials as c; asyncio.run(c.load_credentials(sys.argv[1], 'x'))"
    keyboard, terminal = os.openpty()
    try:
        os.write(keyboard, b"secret\n")
        command = [sys.executable, "-c", program, tmp_path / "config"]
        done = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=60)
    finally:
        os.close(keyboard)
        os.close(terminal)
    assert (done.returncode, done.stderr) == (0, "Password:\n" * interactive)


@pytest.mark.parametrize(
    ("status", "fields", "cause"),
    [
        ({}, {"command": "absent-login", "installHint": "Run:\n  get it"}, r"not installed\. Run: get it"),
        ({}, {"command": "false"}, "false failed with exit code 1"),
        ({}, {"command": "echo", "args": ["hunter2"]}, "printed no ExecCredential"),
        ({}, {"interactiveMode": "Always"}, "needs a terminal"),
        ({}, {"interactiveMode": "Sometimes"}, "interactiveMode"),
        ({"token": "hunter2"}, {"apiVersion": VERSION + "beta1"}, "did not answer in .*v1beta1"),
        ({"clientKeyData": "hunter2"}, {}, "only one of a certificate and its key"),
        ({}, {}, "neither a token nor a certificate"),
    ],
)
def test_a_plugins_failure_is_named(tmp_path, status, fields, cause):
    with pytest.raises(BadInput, match=cause) as caught:
        load(tmp_path, plugin(tmp_path, status, **fields))
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("user", "cause"),
    [({"as-groups": ["g"]}, "need a user"), ({"as": ["a"]}, r"\$\.as"), ({"as": "a\nb"}, "line break")],
)
def test_an_impersonation_that_cannot_be_sent_is_never_left_out(tmp_path, user, cause):
    with pytest.raises(BadInput, match=cause):
        load(tmp_path, {"token": "t", **user})


def test_no_token_is_sent_without_tls(tmp_path):
    write(tmp_path, {"token": "t", "as": "a"}, {"server": "http://127.0.0.1:1"})
    loaded = asyncio.run(load_credentials(tmp_path / "config", "x"))
    assert asyncio.run(loaded.headers()) == [("Impersonate-User", "a")]


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("192.0.2.7", "", False),
        ("192.0.2.7", "a.example, 192.0.2.0/24", True),
        ("192.0.2.7", "192.0.2.128/25,2.7", False),
        ("192.0.2.7:6443", "192.0.2.7:6443", True),
        ("192.0.2.7", "192.0.2.7:6443", False),
        ("[2001:db8::1]:6443", "2001:db8::/32", True),
        ("[2001:db8::1]", "[2001:db8::1]:443", True),
        ("api.k8s.example", "K8S.example", True),
        ("api.k8s.example", "*.k8s.example", True),
        ("k8s.example", ".k8s.example", False),
        ("notk8s.example", "k8s.example,", False),
        ("k8s.example", "a.example,*", True),
        ("127.0.0.2", "", True),
    ],
)
def test_no_proxy(monkeypatch, host, no_proxy, direct):
    monkeypatch.setattr(os, "environ", {"HTTPS_PROXY": "127.0.0.1:1", "https_proxy": "unused", "no_proxy": no_proxy})
    assert proxy_for(f"https://{host}") == (None if direct else "http://127.0.0.1:1")


def test_the_api_server_and_a_plugin_see_berth_as_they_see_kubectl(cluster, binaries, tmp_path):
    config = json.loads(cluster.kubeconfig.read_text())
    server, admin = config["clusters"][0]["cluster"], config["users"][0]["user"]
    server["extensions"] = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}]
    pair = {"clientCertificateData": admin["client-certificate"], "clientKeyData": admin["client-key"]}
    login = plugin(tmp_path, {key: Path(path).read_text() for key, path in pair.items()}, provideClusterInfo=True)
    token = cluster.kubectl("create", "token", "default").strip()
    (tmp_path / "token").write_text(token)
    extra = {"example.com/Scope": ["a", "b"]}
    users = [
        ("admin", login),
        ("ada", {**admin, "as": "ada", "as-uid": "7", "as-groups": ["x", "y"], "as-user-extra": extra}),
        ("ada", {**login, "as": "ada"}),
        ("default", {**login, "token": token}),
        ("default", {"token": "stale", "tokenFile": "token"}),
    ]
    for name, user in users:
        write(tmp_path, user, server)
        whoami = [binaries / "kubectl", f"--kubeconfig={tmp_path / 'config'}", "create", "--raw", WHO_AM_I, "-f", "-"]
        review = {"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"}
        theirs = json.loads(subprocess.check_output(whoami, input=json.dumps(review), text=True, timeout=60))["status"]
        assert theirs["userInfo"]["username"].endswith(name)
        assert request(tmp_path / "config", "POST", WHO_AM_I, review)["status"] == theirs
    first, *others = calls(tmp_path)
    assert (first["spec"]["cluster"]["config"], others) == ({"audience": "a"}, [first] * 3)
