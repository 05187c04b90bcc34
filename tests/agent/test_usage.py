"""From the driver's samples, the claims' files and the cgroups to evictions, idle pods and metrics."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from berth.agent.cdi import ClaimFiles, ClaimName
from berth.agent.grants import Grant
from berth.agent.pods import NodePods
from berth.agent.usage import monitor
from berth.agent.usage.monitor import Monitor
from berth.kube.api import ApiError
from berth.model.machine import DiscoveredGpu
from berth.model.quantity import GIB, MIB
from berth.model.shares import OverShare
from berth.nvml.usage import CardUsage
from berth.translate.nodes.idle_pods import IdlePods
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_json
from tests.agent.cgroup_trees import Tree

CARDS = {uuid: DiscoveredGpu(index, uuid, "", 81008 * MIB, reserved=551 * MIB) for index, uuid in enumerate("AB")}
QUIET = CardUsage({}, {}, 0)


class Node:
    """It stands in for the API server too, and keeps what is asked of that."""

    def __init__(self, directory, action):
        self.directory, self.now, self.requests, self.refusing = directory, 1000.0, [], False
        self._tree, self.files = Tree(directory / "cgroup"), ClaimFiles(directory / "cdi")
        self.pods = NodePods(self, "node")
        self.pods.listed = True
        self.monitor = Monitor(self.pods, self.files, action, self._tree.root, directory / "dcgm", lambda: None)
        self.monitor.cards = CARDS

    async def request(self, method, path, body=None, **_):
        if self.refusing:
            raise ApiError(503, "unavailable")
        self.requests.append((method, path, body))

    def run(self, name, *pids, cards="A", share=0, variables=None):
        """Each PID is in a container of its own."""
        uid = name.encode().hex().rjust(32, "0")
        variables = variables or Grant("gpus", tuple(CARDS[card] for card in cards), share).variables()
        self.files.write(ClaimName("team", f"claim-{name}", uid), {uid: variables})
        pod = {
            "metadata": {"name": name, "namespace": "team", "uid": uid},
            "spec": {"resourceClaims": [{"name": "gpus", "resourceClaimName": f"claim-{name}"}]},
            "status": {"phase": "Running"},
        }
        self.pods.by_uid[uid] = from_json(json.dumps(pod).encode(), Pod)
        for pid in pids:
            (container := self._tree.pod(uid) / f"container-{pid}").mkdir(parents=True)
            (container / "cgroup.procs").write_text(f"{pid}\n")
        return SimpleNamespace(uid=uid, variables=variables)

    def see(self, seconds, **cards):
        async def observe():
            task = asyncio.create_task(self.monitor.run())
            for _ in range(seconds):
                self.now += 1
                self.monitor.observe(cards)
                for _ in range(20):
                    await asyncio.sleep(0)
            task.cancel()

        self.runner.run(observe())

    def deleted(self):
        return [path.rpartition("/")[2] for method, path, _ in self.requests if method == "DELETE"]

    def events(self):
        return [(body["reason"], body["message"]) for _, path, body in self.requests if path.endswith("/events")]

    def metrics(self):
        samples = (sample for family in self.monitor.collect() for sample in family.samples)
        return {(each.name.removeprefix("berth_pod_gpu_"), each.labels["pod"]): each.value for each in samples}


@pytest.fixture
def node(tmp_path, monkeypatch, request):
    node = Node(tmp_path, getattr(request, "param", OverShare.EVICT))
    monkeypatch.setattr(monitor, "time", SimpleNamespace(time=lambda: node.now))
    with asyncio.Runner() as node.runner:
        yield node


def test_the_pod_whose_processes_together_stay_over_its_share_is_evicted_once(node, caplog):
    node.run("over", 1, 2, share=10 * GIB)
    node.run("within", 3, share=10 * GIB)
    node.run("whole", 4, cards="B")
    over = {"A": CardUsage({1: 6 * GIB, 2: 6 * GIB, 3: 10 * GIB, 99: 20 * GIB}), "B": CardUsage({4: 79 * GIB})}
    for _ in range(3):
        node.see(2, **over)
        node.see(1, A=CardUsage({1: 6 * GIB}))
    assert not node.requests, "a brief peak is let pass"

    node.refusing = True
    node.see(5, **over)
    node.refusing = False
    node.see(5, **over)
    assert node.deleted() == ["over"]
    (marks,) = (body["status"]["conditions"] for method, _, body in node.requests if method == "PATCH")
    assert [(each["type"], each["reason"]) for each in marks] == [("BerthAgentEndsPod", "OverGPUShare")]
    ((reason, message),) = node.events()
    assert (reason, message.partition(". ")[0]) == (
        "Evicted",
        "This pod uses 12Gi of A on node, over its share of 10Gi",
    )
    assert caplog.text.count("cannot evict") == 1
    assert "process 99 uses A, but belongs to no pod" in caplog.text


@pytest.mark.parametrize("share", [256 * MIB, GIB, 10 * GIB, 81008 * MIB])
def test_a_framework_that_fills_the_fraction_it_was_given_stays(node, share):
    told = node.run("jax", 1, share=share).variables
    node.see(5, A=CardUsage({1: int(float(told["XLA_PYTHON_CLIENT_MEM_FRACTION"]) * 81008 * MIB) + 1000 * MIB}))
    assert not node.requests


def test_a_pod_that_was_told_no_limit_is_only_warned(node):
    """These are the variables of the release before shares were enforced, whose fraction was the whole share."""
    told = {"BERTH_GPU_UUIDS": "A", "BERTH_GPU_MEMORY": str(10 * GIB), "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.125"}
    node.run("old", 1, 2, variables=told)
    node.see(5, A=CardUsage({1: 10 * GIB + 600 * MIB}))
    assert not node.requests
    node.see(9, A=CardUsage(dict.fromkeys((1, 2), 10 * GIB + 600 * MIB)))
    assert (node.deleted(), [reason for reason, _ in node.events()]) == ([], ["OverGPUShare"])


@pytest.mark.parametrize(
    ("node", "reasons"), [(OverShare.WARN, ["OverGPUShare"]), (OverShare.IGNORE, [])], indirect=["node"]
)
def test_evictions_can_be_turned_off(node, reasons):
    node.run("over", 1, share=10 * GIB)
    node.see(9, A=CardUsage({1: 20 * GIB}))
    assert (node.deleted(), [reason for reason, _ in node.events()]) == ([], reasons)


@pytest.mark.parametrize(("pid", "card"), [(0, QUIET), (1, CardUsage(None, {}, 0))])
def test_a_node_that_cannot_see_processes_says_so_and_reports_no_zero(node, pid, card):
    node.run("hidden", pid, share=10 * GIB)
    node.see(2, A=card)
    assert not node.monitor.blind
    node.see(10, A=card)
    assert "hostPID" in node.monitor.blind
    assert ("memory_used_bytes", "hidden") not in node.metrics()


def test_a_pod_between_restarts_does_not_make_the_node_look_blind(node):
    node.run("crashing", share=10 * GIB)
    node.run("running", 1, share=10 * GIB)
    node.see(12, A=CardUsage({1: GIB}))
    assert not node.monitor.blind


@pytest.mark.parametrize(
    ("card", "idle"),
    [
        (QUIET, True),
        (CardUsage(None, None, 0), True),
        (CardUsage({}, {2: 90}, 90), True),
        (CardUsage({}, {1: 0}, 0), False),
        (CardUsage({}, {2: 90, 77: 5}, 95), False),
        (CardUsage({}, {}, 90), False),
        (CardUsage({}, None, 90), False),
        (CardUsage({}, {}, None), False),
    ],
)
def test_a_pod_is_idle_only_if_no_work_on_its_card_could_be_its_own(node, card, idle):
    pod = node.run("pod", 1, share=GIB)
    node.run("neighbour", 2, share=GIB)
    node.see(1, A=card)
    assert (pod.uid in node.monitor.idle.since) is idle


def test_idle_pods_are_reported_each_minute_and_withdrawn_at_once(node):
    both, late = node.run("both", 1, cards="AB").uid, node.run("late", 2).uid
    node.see(10, A=CardUsage({}, {2: 50}, 50), B=QUIET)
    node.see(50, A=QUIET, B=QUIET)
    assert node.monitor.idle.report is None
    node.see(60, A=QUIET, B=QUIET)
    assert node.monitor.idle.report == IdlePods(1061, {both: 1001})
    node.see(1, A=QUIET, B=QUIET)
    assert node.monitor.idle.report == IdlePods(1121, {both: 1001, late: 1011})
    node.see(1, A=QUIET)
    assert node.monitor.idle.report == IdlePods(1122, {late: 1011}), "one of its cards is unknown"
    node.now += 30
    node.see(1, A=QUIET, B=QUIET)
    assert node.monitor.idle.report is None, "nothing is known of a gap"


def test_usage_is_exported_by_pod_and_the_pods_are_named_for_dcgm(node):
    node.run("busy", 1, share=10 * GIB)
    quiet = node.run("quiet", 2, share=20 * GIB)
    node.see(5, A=CardUsage({1: GIB}, {1: 40}, 40))
    assert node.metrics() == {
        ("memory_allocated_bytes", "busy"): 10 * GIB,
        ("memory_allocated_bytes", "quiet"): 20 * GIB,
        ("memory_used_bytes", "busy"): GIB,
        ("memory_used_bytes", "quiet"): 0,
        ("utilization_ratio", "busy"): 0.4,
        ("utilization_ratio", "quiet"): 0,
        ("idle_seconds", "busy"): 0,
        ("idle_seconds", "quiet"): 4,
    }
    assert (node.directory / "dcgm/0").read_text() == "team/busy\nteam/quiet\n"
    node.files.remove(quiet.uid)
    node.see(1, A=QUIET)
    assert {path.name: path.read_text() for path in (node.directory / "dcgm").iterdir()} == {
        "0": "team/busy\n",
        "1": "",
    }
    assert {pod for _, pod in node.metrics()} == {"busy"}
