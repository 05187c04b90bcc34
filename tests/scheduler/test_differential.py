"""Berth and the real kube-scheduler are asked whether random pods fit each node of random clusters.

A node is singled out by a resource that only it has, since a selector would change which nodes a spread counts.
The clusters share one control plane, and cannot see each other because each has its own topology keys.
"""

import asyncio
import copy
import json
import random
import time
from typing import NamedTuple

import pytest

from berth.kube.api import connect
from berth.sandbox.lifecycle import Sandbox
from berth.sandbox.state import StateDirectory
from berth.translate.objects.core import REQUIRED
from tests.build import container, node, plan, pod
from tests.live import Cluster, reason_of

SEED, CLUSTERS, PODS, NODES = 1, 80, 4, 4
MARK = "example.com/differential"
THEIRS = {"schedulerName": "default-scheduler"}
NAMESPACE_LABELS = ({"tier": "gold"}, {"tier": "tin"}, {})


class Scene(NamedTuple):
    nodes: list
    running: list
    waiting: list


class Author:
    """Writes one small cluster. It has few labels and values, so that rules often bite."""

    def __init__(self, number, namespaces):
        self.random, self.name, self.namespaces = random.Random(f"{SEED}/{number}"), f"c{number}", namespaces
        self.keys = [f"{self.name}.example.com/{level}" for level in ("host", "zone", "rack")]

    def scene(self):
        nodes = [self.node(f"{self.name}-n{n}") for n in range(NODES)]
        running = [self.running(f"{self.name}-r{n}", self.pick(*nodes)) for n in range(self.random.randint(2, 7))]
        waiting = [self.waiting(f"{self.name}-p{n}") for n in range(PODS - 1)]
        return Scene(nodes, running, [*waiting, self.spreading(f"{self.name}-s")])

    def node(self, name):
        host, zone, rack = self.keys
        labels = {MARK: "node", host: name, "size": self.pick("1", "2", "3")}
        labels |= self.maybe(0.9, {zone: self.pick("a", "b")}) | self.maybe(0.7, {rack: self.pick("r", "s", "t")})
        labels |= self.maybe(0.7, {"disk": self.pick("ssd", "hdd")})
        effect = self.pick("NoSchedule", "NoExecute", "PreferNoSchedule")
        spec = self.maybe(0.3, {"taints": [{"key": "k", "value": self.pick("1", "2"), "effect": effect}]})
        # In a real cluster, a controller gives a cordoned node this taint.
        cordon = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
        spec |= self.maybe(0.04, {"unschedulable": True, "taints": [cordon]})
        more = {_resource_of(name): "1", "pods": self.pick("3", "110", "110")}
        return node(name, self.pick(0, 2, 4), cpu=self.pick(4, 8), memory="8Gi", labels=labels, more=more, **spec)

    def running(self, name, host):
        spec = {
            "containers": [container(cpu=self.pick(0, "500m", 1), memory=self.pick(None, "1Gi"), ports=self.ports())],
            "tolerations": [{"operator": "Exists"}],
            "terminationGracePeriodSeconds": 3600,
            "affinity": self.maybe(0.25, {"podAntiAffinity": self.terms()})
            | self.maybe(0.1, {"podAffinity": self.terms()}),
        }
        manifest = self.pod(name, spec | {"nodeName": host["metadata"]["name"]})
        manifest["metadata"] |= self.maybe(0.15, {"deletionTimestamp": "2026-01-01T00:00:00Z"})
        return manifest

    def waiting(self, name):
        amounts = self.pick(0, 0, 0, 0, 0, 1, 4), self.pick(0, 0, 1, 1, "3500m"), self.pick(None, None, "1Gi", "7Gi")
        starter = container("init", cpu=self.pick(1, 3), **self.maybe(0.5, {"restartPolicy": "Always"}))
        spec = {"containers": [container("main", *amounts, ports=self.ports())]}
        spec |= self.maybe(0.15, {"initContainers": [starter]})
        spec |= self.maybe(0.15, {"nodeSelector": {"disk": self.pick("ssd", "hdd")}})
        spec |= self.maybe(0.5, {"tolerations": [self.toleration()]})
        spec |= self.maybe(0.45, {"topologySpreadConstraints": [self.spread(key) for key in self.some(self.keys)]})
        spec["affinity"] = (
            self.maybe(0.25, {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": self.node_terms()}}})
            | self.maybe(0.3, {"podAffinity": self.terms()})
            | self.maybe(0.3, {"podAntiAffinity": self.terms()})
        )
        return self.pod(name, spec)

    def spreading(self, name):
        """The finer points of a spread seldom decide anything for a pod that has other rules too."""
        rule = self.spread(self.pick(*self.keys)) | {"maxSkew": 1, "labelSelector": {"matchLabels": {"app": "x"}}}
        spec = {"topologySpreadConstraints": [rule]} | self.maybe(0.5, {"nodeSelector": {"disk": "ssd"}})
        return pod(name, namespace=self.namespaces[0], labels={"app": "x"}, spec=spec | THEIRS)

    def pod(self, name, spec):
        labels = {"app": self.pick("x", "x", "y")} | self.maybe(0.7, {"version": self.pick("1", "2")})
        namespace = self.pick(*self.namespaces, *self.namespaces[:1] * 5)
        return pod(name, namespace=namespace, labels=labels, spec=spec | THEIRS)

    def ports(self):
        port = {"containerPort": 80, "hostPort": 80, "protocol": self.pick("TCP", "TCP", "UDP")}
        return [port | self.maybe(0.4, {"hostIP": self.pick("127.0.0.1", "127.0.0.2")})] * self.pick(0, 0, 0, 1)

    def toleration(self):
        match = self.pick({"operator": "Exists"}, {"key": "k", "operator": "Exists"}, {"key": "k", "value": "1"})
        return match | self.maybe(0.4, {"effect": self.pick("NoSchedule", "NoExecute")})

    def node_terms(self):
        choices = [
            _expression("disk", self.pick("In", "NotIn"), "ssd"),
            _expression("disk", self.pick("Exists", "DoesNotExist")),
            _expression("size", "Gt", "1"),
            _expression("size", "Lt", "3"),
        ]
        by_name = {"matchFields": [_expression("metadata.name", "NotIn", f"{self.name}-n0")]}
        return [{"matchExpressions": self.some(choices)} | self.maybe(0.2, by_name) for _ in range(self.pick(1, 2))]

    def terms(self):
        return {REQUIRED: [self.term(key) for key in self.some(self.keys)]}

    def term(self, key):
        tiers = self.pick({}, {"matchLabels": {"tier": "gold"}}, {"matchExpressions": [_expression("tier", "Exists")]})
        scope = self.maybe(0.2, {"namespaces": self.some(self.namespaces)})
        scope |= self.maybe(0.3, {"namespaceSelector": tiers})
        return {"topologyKey": key, **scope, **self.selection("matchLabelKeys", "mismatchLabelKeys")}

    def spread(self, key):
        rule = {"topologyKey": key, "maxSkew": self.pick(1, 1, 1, 2), "whenUnsatisfiable": "DoNotSchedule"}
        rule |= self.pick({}, {}, {}, {"minDomains": self.pick(2, 3, 5)}, {"whenUnsatisfiable": "ScheduleAnyway"})
        rule |= self.maybe(0.7, {"nodeAffinityPolicy": self.pick("Ignore", "Ignore", "Honor")})
        rule |= self.maybe(0.7, {"nodeTaintsPolicy": self.pick("Honor", "Honor", "Ignore")})
        return rule | self.selection("matchLabelKeys")

    def selection(self, *key_fields):
        selector = self.pick(
            *[{"matchLabels": {"app": app}} for app in "xxxy"],
            {"matchExpressions": [_expression("app", self.pick("In", "NotIn"), "y", "z")]},
            {"matchExpressions": [_expression("app", "Exists")]},
            {},
        )
        return self.maybe(0.95, {"labelSelector": selector} | self.maybe(0.3, {self.pick(*key_fields): ["version"]}))

    def pick(self, *choices):
        return self.random.choice(choices)

    def some(self, choices):
        return self.random.sample(choices, self.pick(1, 1, 1, 2))

    def maybe(self, chance, fields):
        return fields if self.random.random() < chance else {}


def _expression(key, operator, *values):
    return {"key": key, "operator": operator, "values": list(values)}


def _resource_of(node_name):
    return f"example.com/{node_name}"


def probe(scene, waiting, host):
    """One of the scene's waiting pods, confined to one of its nodes."""
    manifest = copy.deepcopy(scene.waiting[waiting])
    manifest["metadata"]["name"] += f"-n{host}"
    manifest["metadata"]["labels"][MARK] = "probe"
    manifest["spec"]["containers"][0]["resources"]["limits"][_resource_of(scene.nodes[host]["metadata"]["name"])] = "1"
    return manifest


QUESTIONS = [(waiting, host) for waiting in range(PODS) for host in range(NODES)]


class KubeScheduler:
    def __init__(self, api, namespaces):
        self._api, self._namespaces, self._in_flight = api, namespaces, asyncio.Semaphore(16)

    async def verdicts(self, scenes):
        """Whether each probe fits, by name. A cluster has one probe at a time, so that they do not meet."""
        await self._build(scenes)
        verdicts = {}
        for question in QUESTIONS:
            verdicts |= await self._ask([probe(scene, *question) for scene in scenes])
        return verdicts

    async def _build(self, scenes):
        last = node("last", 0, labels={MARK: "node"}, more={_resource_of("last"): "1"})
        await asyncio.gather(*(self._send("POST", "/api/v1/nodes", each) for scene in scenes for each in scene.nodes))
        await asyncio.gather(*(self._create(each) for scene in scenes for each in scene.running))
        await self._send("POST", "/api/v1/nodes", last)
        # Once it has placed a pod on the last node, it has seen everything before.
        plain = pod("plain", namespace=self._namespaces[0], spec=THEIRS)
        await self._ask([probe(Scene([last], [], [plain]), 0, 0)], until=lambda each: "nodeName" in each["spec"])

    async def _ask(
        self, probes, until=lambda each: "nodeName" in each["spec"] or reason_of(each)[0] == "Unschedulable"
    ):
        await asyncio.gather(*map(self._create, probes))
        deadline, probing = time.monotonic() + 60, f"{MARK}=probe"
        while not all(map(until, pods := (await self._send("GET", "/api/v1/pods", labelSelector=probing))["items"])):
            assert time.monotonic() < deadline, [reason_of(each) for each in pods if not until(each)]
            await asyncio.sleep(0.4)
        for namespace in self._namespaces:
            await self._send("DELETE", _pods_path(namespace), labelSelector=probing, gracePeriodSeconds="0")
        return {each["metadata"]["name"]: "nodeName" in each["spec"] for each in pods}

    async def _create(self, manifest):
        meta = manifest["metadata"]
        await self._send("POST", _pods_path(meta["namespace"]), manifest)
        if "deletionTimestamp" in meta:
            await self._send("DELETE", f"{_pods_path(meta['namespace'])}/{meta['name']}")

    async def _send(self, method, path, body=None, **params):
        async with self._in_flight:
            return json.loads(await self._api.request(method, path, body, params=params))


def _pods_path(namespace):
    return f"/api/v1/namespaces/{namespace}/pods"


def disagreements(scenes, namespaces, verdicts, overlooking=None):
    """The probes on which Berth differs, with Berth's answer. `overlooking` is a field to hide from Berth."""
    for scene in scenes:
        for question in QUESTIONS:
            wanting = probe(scene, *question)
            manifests = [*namespaces, *scene.nodes, *scene.running, wanting]
            if overlooking:
                if f'"{overlooking}"' not in json.dumps(manifests):
                    continue
                manifests = _without(overlooking, manifests)
            (planned,) = plan(*manifests).values()
            if bool(planned.node) != verdicts[planned.name]:
                yield {"berth": planned.node or planned.reason, "manifests": manifests}


def _without(field, value):
    if isinstance(value, dict):
        return {key: _without(field, each) for key, each in value.items() if key != field}
    return [_without(field, each) for each in value] if isinstance(value, list) else value


FIELDS_THAT_MATTER = (
    "requests",
    "initContainers",
    "nodeSelector",
    "nodeAffinity",
    "taints",
    "tolerations",
    "ports",
    "podAffinity",
    "podAntiAffinity",
    "namespaces",
    "namespaceSelector",
    "matchLabelKeys",
    "mismatchLabelKeys",
    "topologySpreadConstraints",
    "minDomains",
    "nodeAffinityPolicy",
    "nodeTaintsPolicy",
)


@pytest.fixture
def own_sandbox(binaries, tmp_path):
    """Starting one is quicker than deleting the thousands of objects that this test leaves."""
    sandbox = Sandbox(tmp_path / "sandbox")
    sandbox.up(with_berth=False)
    yield sandbox
    sandbox.down()


@pytest.mark.timeout(900)
def test_berth_and_kube_scheduler_agree_on_every_node(own_sandbox, binaries, tmp_path):
    cluster = Cluster(own_sandbox.kubeconfig, binaries, tmp_path)
    names = [cluster.new_namespace() for _ in NAMESPACE_LABELS]
    # From here on these two would only add writes that no verdict depends on.
    for process in StateDirectory(own_sandbox.directory).read().processes:
        if process.name in ("kubelet", "kube-controller-manager"):
            process.kill()
    namespaces = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        for name, labels in zip(names, NAMESPACE_LABELS, strict=True)
    ]
    cluster.apply(*namespaces)
    scenes = [Author(number, names).scene() for number in range(CLUSTERS)]

    async def ask():
        async with connect(cluster.kubeconfig) as api:
            return await KubeScheduler(api, names).verdicts(scenes)

    verdicts = asyncio.run(ask())
    assert len(verdicts) == CLUSTERS * PODS * NODES >= 300 * NODES
    assert 0.2 < sum(verdicts.values()) / len(verdicts) < 0.8
    differing = list(disagreements(scenes, namespaces, verdicts))
    assert not differing, f"{len(differing)} differ, such as {json.dumps(differing[0])}"
    # The comparison can fail: a Berth that overlooked any one of these fields would be caught.
    assert [field for field in FIELDS_THAT_MATTER if not any(disagreements(scenes, namespaces, verdicts, field))] == []
