import asyncio
import json
from contextlib import aclosing, asynccontextmanager

import pytest

from berth.kube import watch as watching
from berth.kube.api import MERGE_PATCH, connect
from berth.kube.watch import Changed, Deleted, Interrupted, Listed, watch


@asynccontextmanager
async def watched(kubeconfig, path, params=None):
    async with (
        asyncio.timeout(30),
        connect(kubeconfig) as api,
        aclosing(watch(api, path, params)) as events,
    ):
        yield api, events


def summary(event):
    """An event's type and the names of its objects."""
    items = event.items if isinstance(event, Listed) else [event.item]
    return type(event), *(json.loads(item)["metadata"]["name"] for item in items)


class Widgets:
    """A custom resource that belongs to one test."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._group = f"{cluster.namespace}.berth.test"
        self.name = f"widgets.{self._group}"
        self.path = f"/apis/{self._group}/v1/widgets"

    def define(self, **properties):
        schema = {"type": "object", "properties": {"text": {"type": "string"}, **properties}}
        version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
        names = {"kind": "Widget", "plural": "widgets"}
        self._cluster.apply(
            {
                "apiVersion": "apiextensions.k8s.io/v1",
                "kind": "CustomResourceDefinition",
                "metadata": {"name": self.name},
                "spec": {"group": self._group, "scope": "Cluster", "names": names, "versions": [version]},
            }
        )
        self._cluster.kubectl("wait", "--for=condition=Established", f"crd/{self.name}")

    def undefine(self):
        self._cluster.kubectl("delete", "crd", self.name, "--ignore-not-found")

    def one(self, name, text=""):
        return {"apiVersion": f"{self._group}/v1", "kind": "Widget", "metadata": {"name": name}, "text": text}


@pytest.fixture
def widgets(cluster):
    widgets = Widgets(cluster)
    yield widgets
    widgets.undefine()


def test_lists_every_page_and_then_follows_changes(cluster, monkeypatch):
    monkeypatch.setattr(watching, "_PAGE_SIZE", 2)
    path = f"/api/v1/namespaces/{cluster.namespace}/secrets"
    cluster.apply(*({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}} for name in "abcde"))

    async def scenario():
        async with watched(cluster.kubeconfig, path, {"fieldSelector": "metadata.name!=c"}) as (api, events):
            assert summary(await anext(events)) == (Listed, "a", "b", "d", "e")
            await api.request("POST", path, {"metadata": {"name": "f"}})
            await api.request("DELETE", f"{path}/c")
            await api.request("PATCH", f"{path}/a", {"stringData": {"k": "v"}}, content_type=MERGE_PATCH)
            await api.request("DELETE", f"{path}/b")
            seen = [summary(await anext(events)) for _ in range(3)]
            assert seen == [(Changed, "f"), (Changed, "a"), (Deleted, "b")]

    asyncio.run(scenario())


def test_resumes_quietly_when_the_server_ends_the_watch(cluster, monkeypatch):
    monkeypatch.setattr(watching, "_WATCH_SECONDS", 1)
    path = f"/api/v1/namespaces/{cluster.namespace}/secrets"

    async def scenario():
        async with watched(cluster.kubeconfig, path) as (api, events):
            assert await anext(events) == Listed([])
            await api.request("POST", path, {"metadata": {"name": "early"}})
            assert summary(await anext(events)) == (Changed, "early")
            following = asyncio.ensure_future(anext(events))
            await asyncio.sleep(2)
            await api.request("POST", path, {"metadata": {"name": "late"}})
            assert summary(await following) == (Changed, "late")

    asyncio.run(scenario())


def test_a_resource_is_empty_while_the_cluster_lacks_it(cluster, widgets, monkeypatch):
    monkeypatch.setattr(watching, "_ABSENT_POLL_SECONDS", 0.2)

    async def scenario():
        async with watched(cluster.kubeconfig, widgets.path) as (api, events):
            assert await anext(events) == Listed([])
            widgets.define()
            await api.request("POST", widgets.path, widgets.one("first"))
            assert summary(await anext(events)) == (Listed, "first")
            await api.request("POST", widgets.path, widgets.one("large", "x" * 1_200_000))
            assert len(json.loads((await anext(events)).item)["text"]) == 1_200_000
            widgets.undefine()
            assert {summary(await anext(events)) for _ in range(2)} == {
                (Deleted, "first"),
                (Deleted, "large"),
            }
            assert await anext(events) == Listed([])

    asyncio.run(scenario())


def test_lists_again_when_the_server_has_forgotten_its_version(cluster, widgets):
    widgets.define()

    async def scenario():
        async with watched(cluster.kubeconfig, widgets.path) as (api, events):
            assert await anext(events) == Listed([])
            await api.request("POST", widgets.path, widgets.one("missed"))
            # A new schema makes the server drop the resource's history, so the watch is answered with 410.
            widgets.define(colour={"type": "string", "default": "teal"})
            cluster.wait(lambda: "teal" in cluster.kubectl("get", "--raw", widgets.path))
            assert summary(await anext(events)) == (Listed, "missed")

    asyncio.run(scenario())


def test_reports_each_failure_and_recovers_with_a_list(cluster, tmp_path):
    config = json.loads(cluster.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": cluster.kubectl("create", "token", "default")}
    kubeconfig = tmp_path / "config"
    kubeconfig.write_text(json.dumps(config))
    account = f"--serviceaccount={cluster.namespace}:default"

    async def scenario():
        async with watched(kubeconfig, f"/api/v1/namespaces/{cluster.namespace}/pods") as (_, events):
            assert [(await anext(events)).error.status for _ in range(2)] == [403, 403]
            cluster.kubectl("create", "role", "reader", "--verb=list,watch", "--resource=pods")
            cluster.kubectl("create", "rolebinding", "reader", "--role=reader", account)
            assert await anext(e async for e in events if not isinstance(e, Interrupted)) == Listed([])

    asyncio.run(scenario())
