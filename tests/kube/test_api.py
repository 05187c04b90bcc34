import asyncio
import json
import socket
import sys
from pathlib import Path

import pytest

from berth.kube.api import MERGE_PATCH, ApiError, connect
from berth.model.errors import BadInput

WHO_AM_I = "/apis/authentication.k8s.io/v1/selfsubjectreviews"


def request(kubeconfig, *args, **options):
    async def send():
        async with connect(kubeconfig) as api:
            return json.loads(await api.request(*args, **options))

    return asyncio.run(send())


async def username(api):
    return json.loads(await api.request("POST", WHO_AM_I, {}))["status"]["userInfo"]["username"]


def kubeconfig_text(cluster, user):
    return json.dumps(
        {
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
    )


def test_creates_patches_and_selects(cluster):
    path = f"/api/v1/namespaces/{cluster.namespace}/configmaps"
    request(cluster.kubeconfig, "POST", path, {"metadata": {"name": "one"}, "data": {"a": "1"}})
    request(cluster.kubeconfig, "PATCH", f"{path}/one", {"data": {"b": "2"}}, content_type=MERGE_PATCH)
    found = request(cluster.kubeconfig, "GET", path, params={"fieldSelector": "metadata.name=one"})
    assert [item["data"] for item in found["items"]] == [{"a": "1", "b": "2"}]


def test_a_refusal_carries_the_status_and_the_servers_words(sandbox):
    with pytest.raises(ApiError, match='nodes "nowhere" not found') as caught:
        request(sandbox.kubeconfig, "GET", "/api/v1/nodes/nowhere")
    assert caught.value.status == 404


def test_no_answer_is_status_zero(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        kubeconfig = tmp_path / "config"
        kubeconfig.write_text(kubeconfig_text({"server": f"https://127.0.0.1:{deaf.getsockname()[1]}"}, {}))
        with pytest.raises(ApiError, match="no answer") as caught:
            request(kubeconfig, "GET", "/version")
    assert caught.value.status == 0


def test_a_disruption_budgets_refusal_is_not_retried(cluster):
    labels = {"app": "guarded"}
    cluster.apply(
        {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": {"name": "all"},
            "spec": {"minAvailable": 1, "selector": {"matchLabels": labels}},
        }
    )
    cluster.kubectl("run", "guarded", "--image=none", "--labels=app=guarded")
    cluster.wait(lambda: cluster.get("pdb", "all")["status"]["currentHealthy"] == 1)

    async def evict():
        path = f"/api/v1/namespaces/{cluster.namespace}/pods/guarded/eviction"
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "guarded"}}
        async with connect(cluster.kubeconfig) as api, asyncio.timeout(4):  # Retries would take five.
            await api.request("POST", path, body)

    with pytest.raises(ApiError, match="disruption budget") as caught:
        asyncio.run(evict())
    assert (caught.value.status, caught.value.overloaded) == (429, False)


def test_the_environment_names_the_kubeconfig(sandbox, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(sandbox.kubeconfig))
    assert request(None, "POST", WHO_AM_I, {})["status"]["userInfo"]["username"] == "admin"


def test_a_plugins_token_is_renewed(cluster, tmp_path):
    answer, kubeconfig = tmp_path / "answer.json", tmp_path / "config"
    version = "client.authentication.k8s.io/v1"
    plugin = {
        "apiVersion": version,
        "command": sys.executable,
        "args": ["-c", f"print(open({str(answer)!r}).read())"],
    }
    server = json.loads(cluster.kubeconfig.read_text())["clusters"][0]["cluster"]
    kubeconfig.write_text(kubeconfig_text(server, {"exec": plugin}))

    def log_in(account):
        cluster.kubectl("create", "serviceaccount", account)
        status = {"token": cluster.kubectl("create", "token", account), "expirationTimestamp": "2000-01-01T00:00:00Z"}
        answer.write_text(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))

    async def scenario():
        log_in("first")
        async with connect(kubeconfig) as api:
            assert (await username(api)).endswith(":first")
            log_in("second")
            assert (await username(api)).endswith(":second")
            answer.unlink()
            with pytest.raises(ApiError, match="cannot renew the credentials"):
                await username(api)

    asyncio.run(scenario())


async def open_and_close(kubeconfig, context=None):
    async with connect(kubeconfig, context):
        pass


LOOPBACK = {"server": "https://127.0.0.1:1"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a kubeconfig"),
        ("- a list", "not a kubeconfig"),
        ("users:\n- token: hunter2: [", "not valid YAML at line 2"),
        ("kind: Config", "current-context"),
        (kubeconfig_text({"server": "127.0.0.1"}, {}), "must be a URL"),
        (kubeconfig_text(LOOPBACK, {}).replace('"user": {}', '"token": "hunter2"'), "key user"),
        (kubeconfig_text({**LOOPBACK, "certificate-authority": "lost.crt"}, {}), "lost.crt"),
        (kubeconfig_text({**LOOPBACK, "certificate-authority-data": "aGk="}, {}), "certificate or key"),
    ],
    ids=["empty", "list", "syntax", "no-context", "no-scheme", "no-user", "lost-file", "bad-certificate"],
)
def test_a_broken_kubeconfig_gets_one_line_without_its_secrets(tmp_path, text, cause):
    kubeconfig = tmp_path / "config"
    kubeconfig.write_text(text)
    with pytest.raises(BadInput, match=cause) as caught:
        asyncio.run(open_and_close(kubeconfig))
    message = str(caught.value)
    assert message.startswith(f"kubeconfig {kubeconfig}: ")
    assert "\n" not in message
    assert "hunter2" not in message


def test_a_missing_kubeconfig_is_named():
    with pytest.raises(BadInput, match=r"absent\.yaml: no such file"):
        asyncio.run(open_and_close(Path("absent.yaml")))


def test_an_unknown_context_is_named(tmp_path):
    kubeconfig = tmp_path / "config"
    kubeconfig.write_text(kubeconfig_text(LOOPBACK, {}))
    with pytest.raises(BadInput, match="staging"):
        asyncio.run(open_and_close(kubeconfig, "staging"))
