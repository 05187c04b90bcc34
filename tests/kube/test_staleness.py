"""The scheduler against a small stand-in for the API server, which is slow, silent or busy on cue."""

import asyncio
import json
import time
from collections import defaultdict
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from berth.cache.cluster import Cluster
from berth.informer import watching as informer
from berth.kube import watch as watching
from berth.kube.api import connect
from berth.scheduler.loop import Scheduler
from berth.translate.objects import names
from berth.translate.objects.core import Pod, ResourceSlice
from berth.translate.objects.settings import Settings
from tests.build import node, pod
from tests.operators import kubeflow_pod, pytorch

PODS, NODES, SLICES = "/api/v1/pods", "/api/v1/nodes", "/apis/resource.k8s.io/v1/resourceslices"
TORCH = "/apis/kubeflow.org/v1/pytorchjobs"


def stored(manifest):
    manifest["metadata"] |= {"uid": manifest["metadata"]["name"], "resourceVersion": "1"}
    return manifest


class Server:
    """One node, full with `old`, and `new` waiting. Its watches say only what they are told to."""

    def __init__(self):
        self.items = {NODES: [stored(node("n"))], PODS: [stored(pod("old", 8, on="n")), stored(pod("new", 8))]}
        self.said = []
        self.events = defaultdict(asyncio.Queue)
        self.withheld, self.throttled, self.missing, self.lists, self.binds = set(), set(), set(), [], []

    def say(self, path, kind, item):
        self.events[path].put_nowait(json.dumps({"type": kind, "object": item}).encode() + b"\n")

    async def answer(self, request):
        if request.path in self.throttled:
            self.throttled.remove(request.path)
            return web.Response(status=429, headers={"Retry-After": "2"})
        if request.method != "GET":
            self.said += [(await request.text())] * request.path.endswith("/status")
            self.binds += [request.path] * request.path.endswith("/binding")
            return web.json_response({})
        if request.path in self.missing or not (request.path in self.items or request.path.startswith("/api/v1/")):
            return web.Response(status=404)
        if "watch" in request.query:
            return await self._stream(request)
        self.lists.append(request.path)
        await until(lambda: request.path not in self.withheld)
        return web.json_response({"metadata": {"resourceVersion": "1"}, "items": self.items.get(request.path)})

    async def _stream(self, request):
        await (response := web.StreamResponse()).prepare(request)
        while line := await self.events[request.path].get():
            await response.write(line)
        return response


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def serving(tmp_path):
    @asynccontextmanager
    async def serving(server):
        runner = web.ServerRunner(web.Server(server.answer, handler_cancellation=True), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        config = {
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{runner.addresses[0][1]}"}}],
            "users": [{"name": "u", "user": {}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (tmp_path / "config").write_text(json.dumps(config))
        try:
            async with connect(tmp_path / "config") as api:
                yield api
        finally:
            await runner.cleanup()

    return serving


@pytest.fixture
def scheduling(serving):
    @asynccontextmanager
    async def scheduling(server):
        async with serving(server) as api:
            scheduler = Scheduler(api, Settings(), notice=1, volume_timeout=1, term=1, namespace="kube-system")
            stop = asyncio.Event()
            running = asyncio.create_task(scheduler.run(stop))
            yield scheduler
            stop.set()
            await running

    return scheduling


def test_the_scheduler_is_not_ready_and_binds_nothing_until_every_list_is_applied(scheduling):
    async def scenario():
        server = Server()
        server.items[PODS].reverse()
        server.withheld.add(PODS)
        async with scheduling(server) as scheduler:
            await until(lambda: PODS in server.lists)
            assert not scheduler.current
            server.withheld.clear()
            await until(lambda: scheduler.current)
            await asyncio.sleep(0.2)
        assert server.binds == []

    asyncio.run(scenario())


def test_listing_again_keeps_the_pods_that_are_the_same_and_reads_a_change_that_was_missed(serving):
    async def scenario():
        server, cluster = Server(), Cluster(Settings())
        server.items[PODS].append(stored(pod("gone")))
        async with serving(server) as api:
            following = asyncio.create_task(informer.Informer(api, cluster, asyncio.Event(), [Pod]).follow(Pod))
            await until(lambda: cluster.pods.by_uid)
            old = cluster.pods.by_uid["old"].pod
            server.items[PODS][1:] = [stored(pod("new", 4))]
            server.say(PODS, "ERROR", {"code": 410})
            await until(lambda: "gone" not in cluster.pods.by_uid)
            following.cancel()
        assert cluster.pods.by_uid["old"].pod is old
        assert cluster.pods.by_uid["new"].requirements.gpus.count == 4

    asyncio.run(scenario())


def test_a_pod_that_fits_waits_for_the_last_list(scheduling):
    async def scenario():
        server = Server()
        del server.items[PODS][0]
        server.items[SLICES] = []
        server.withheld.add(SLICES)
        async with scheduling(server):
            await until(lambda: {PODS, NODES} <= set(server.lists))
            await asyncio.sleep(0.7)
            assert server.binds == []
            server.withheld.clear()
            await until(lambda: server.binds)

    asyncio.run(scenario())


def with_a_pytorchjob():
    """With room for `new`, and for the PyTorchJob's one pod."""
    server, owner = Server(), stored(pytorch("torch", 0, gpus=0))
    server.items |= {TORCH: [owner], PODS: [stored(pod("new", 8)), stored(kubeflow_pod(owner, "Master"))]}
    return server, owner


def test_a_list_that_hangs_holds_up_only_the_pods_of_its_kind(scheduling, monkeypatch):
    monkeypatch.setattr(informer, "_PATIENCE_SECONDS", 0.5)

    async def scenario():
        server, _ = with_a_pytorchjob()
        server.withheld.add(TORCH)
        async with scheduling(server):
            await until(lambda: server.binds and any("PyTorchJob torch, which Berth cannot" in s for s in server.said))
            assert [path.split("/")[-2] for path in server.binds] == ["new"]
            server.withheld.clear()
            await until(lambda: any("torch-master" in path for path in server.binds))

    asyncio.run(scenario())


def test_a_brief_failure_of_an_optional_kind_is_waited_out(scheduling, monkeypatch):
    monkeypatch.setattr(informer, "_PATIENCE_SECONDS", 60)

    async def scenario():
        server, _ = with_a_pytorchjob()
        async with scheduling(server) as scheduler:
            await until(lambda: scheduler.current)
            server.withheld.add(TORCH)
            server.say(TORCH, "ERROR", {"code": 503, "message": "restarting"})
            await until(lambda: server.lists.count(TORCH) == 2)
            assert not scheduler.current
            server.withheld.clear()
            await until(lambda: scheduler.current)

    asyncio.run(scenario())


def test_the_pods_of_an_object_that_cannot_be_decoded_are_told_which_field(scheduling):
    async def scenario():
        server, owner = with_a_pytorchjob()
        server.items[TORCH] = [owner | {"spec": {"runPolicy": {"backoffLimit": "many"}}}]
        async with scheduling(server):
            await until(lambda: server.binds and any("cannot read: spec.runPolicy.backoff" in s for s in server.said))
            assert [path.split("/")[-2] for path in server.binds] == ["new"]
            server.say(TORCH, "MODIFIED", owner)
            await until(lambda: any("torch-master" in path for path in server.binds))

    asyncio.run(scenario())


def test_a_404_does_not_mean_that_there_are_no_pods(scheduling):
    async def scenario():
        server = Server()
        server.missing.add(PODS)
        async with scheduling(server) as scheduler:
            await until(lambda: NODES in server.lists)
            await asyncio.sleep(0.5)
            assert not scheduler.current
            server.missing.clear()
            await until(lambda: scheduler.current)

    asyncio.run(scenario())


def test_after_410_a_list_applies_the_deletion_that_was_missed(scheduling):
    async def scenario():
        server = Server()
        async with scheduling(server) as scheduler:
            await until(lambda: scheduler.current)
            del server.items[PODS][0]
            server.say(PODS, "ERROR", {"kind": "Status", "code": 410})
            await until(lambda: not scheduler.current)
            await until(lambda: server.binds)

    asyncio.run(scenario())


def test_a_silent_watch_is_given_up_and_nothing_is_bound_until_it_is_back(scheduling, monkeypatch):
    monkeypatch.setattr(watching, "_STRICT_WATCH_SECONDS", 1)
    monkeypatch.setattr(watching, "_SILENCE_MARGIN", 0)

    async def scenario():
        server = Server()
        async with scheduling(server) as scheduler:
            await until(lambda: scheduler.current)
            server.withheld.add(NODES)
            del server.items[PODS][0]
            await until(lambda: server.lists.count(PODS) > 1 and server.lists.count(NODES) > 1)
            await asyncio.sleep(0.3)
            assert (scheduler.current, server.binds) == (False, [])
            server.withheld.clear()
            await until(lambda: server.binds)

    asyncio.run(scenario())


def test_a_deletion_that_no_watch_reported_is_found_by_reconciling(scheduling, monkeypatch):
    monkeypatch.setattr(watching, "_RECONCILE_SECONDS", 0.2)

    async def scenario():
        server = Server()
        async with scheduling(server) as scheduler:
            await until(lambda: scheduler.current)
            del server.items[PODS][0]
            server.events[PODS].put_nowait(None)
            async with asyncio.timeout(10):  # Sooner than silence would be noticed.
                await until(lambda: server.binds)

    asyncio.run(scenario())


def test_a_request_waits_as_long_as_retry_after_says(serving):
    async def scenario():
        server = Server()
        server.throttled.add(NODES)
        async with serving(server) as api:
            began = time.monotonic()
            assert b"items" in await api.request("GET", NODES)
            assert time.monotonic() >= began + 2

    asyncio.run(scenario())


def test_listing_again_drops_the_slices_that_have_gone(serving):
    def slices(*numbers):
        nodes = [{"nodeName": f"n{n}", "pool": {"name": f"n{n}", "resourceSliceCount": 1}} for n in numbers]
        specs = [each | {"driver": driver} for each in nodes for driver in (names.DRIVER, "example.com")]
        return [stored({"metadata": {"name": "{driver}-{nodeName}".format_map(spec)}, "spec": spec}) for spec in specs]

    async def scenario():
        server, cluster = Server(), Cluster(Settings())
        server.items[SLICES] = slices(1, 2, 3)
        async with serving(server) as api:
            following = informer.Informer(api, cluster, asyncio.Event(), [ResourceSlice]).follow(ResourceSlice)
            task = asyncio.create_task(following)
            await until(lambda: len(list(cluster.objects(ResourceSlice))) == 6)
            server.items[SLICES] = slices(2)
            server.say(SLICES, "ERROR", {"code": 410})
            await until(lambda: len(list(cluster.objects(ResourceSlice))) < 6)
            task.cancel()
        assert [each.node_name for each in cluster.objects(ResourceSlice)] == ["n2", "n2"]

    asyncio.run(scenario())
