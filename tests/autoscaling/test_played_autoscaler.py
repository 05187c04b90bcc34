"""Berth beside a played autoscaler, on the real API server, and with only the rights that the chart gives it."""

import json

import pytest

from berth.sandbox.chart import manifests, render
from berth.sandbox.kubelet import STOP_SECONDS
from berth.translate.nodes.protection import SET_BY_BERTH
from tests.accounts import account
from tests.agents import agent_node
from tests.autoscaling.played import CLUSTER_AUTOSCALER, KARPENTER, MANAGED, Autoscaler
from tests.build import H100, cell, job, node, pod
from tests.live import bound, names_of, reason_of, virtual_cluster

BOTH = CLUSTER_AUTOSCALER, KARPENTER
POOL = "cloud.google.com/gke-nodepool"


def stock(pool, model=H100):
    return lambda name: [node(name, 2, model=model, labels={"pool": pool, POOL: pool})]


def with_agent(name):
    host, inventory = agent_node(name, 2)
    host["metadata"]["labels"][POOL] = "agents"
    return [host, inventory]


@pytest.fixture
def home(cluster):
    """Berth's own namespace."""
    return cluster.new_namespace()


@pytest.fixture
def start(cluster, home, tmp_path):
    rights = [
        each
        for each in manifests(render({"image": "berth"}, namespace=home))
        if each["metadata"]["name"] in ("berth-scheduler", "berth-leader", "berth-summary", "berth-stand-ins")
        and each["kind"].endswith(("Role", "Binding", "Policy"))
    ]
    cluster.apply(*rights)
    kubeconfig = account(cluster, tmp_path, "berth-scheduler", namespace=home)
    flags = "--node-selector", MANAGED, f"--agent-nodes={POOL}=agents"
    cluster.start_webhook(*flags)

    def start():
        cluster.start_berth(*flags, "--kubeconfig", kubeconfig, f"--namespace={home}")
        return kubeconfig

    yield start
    cluster.stop_berth()
    for namespace in (home, "kube-system"):
        own = [each for each in rights if each["metadata"].get("namespace", home) == namespace]
        cluster.kubectl("delete", "-n", namespace, "-f", "-", stdin="\n".join(map(json.dumps, own)))


@pytest.fixture
def autoscaler(cluster):
    autoscaler = Autoscaler(cluster, {"l4": stock("l4", "NVIDIA-L4"), "h100": stock("h100")})
    yield autoscaler
    autoscaler.close()


def events(cluster, reason):
    found = (each["involvedObject"] for each in cluster.get("events") if each["reason"] == reason)
    return sorted(f"{each['kind']}/{each['name']}" for each in found)


def test_nodes_are_added_for_pods_that_have_a_claim(cluster, home, start, autoscaler):
    def stand_ins():
        return [each for each in autoscaler.pending() if each["metadata"]["namespace"] == home]

    cluster.apply(*with_agent("agent"))
    scheduler = start()
    cluster.wait(lambda: "resourceClaims" in json.loads(dry_run(cluster, pod("probe", 1)))["spec"])
    small = pod("small", 2, spec={"nodeSelector": {POOL: "l4"}})
    cluster.apply(pod("first", 2), job("train", 2, 2, gpu_type="H100"), small)
    cluster.wait(lambda: len(autoscaler.pending()) == 5 and len(stand_ins()) == 2)
    waiting = [each for each in cluster.pods() if not each["spec"].get("nodeName")]
    assert ["resourceClaims" in each["spec"] for each in waiting] == [False, True, True]
    cluster.wait(lambda: {f"Pod/{name}" for name in names_of(waiting)} <= set(events(cluster, "FailedScheduling")))

    assert sorted(autoscaler.scale_up(KARPENTER, buy=False)) == ["h100", "h100", "l4"]
    assert sorted(autoscaler.scale_up(CLUSTER_AUTOSCALER)) == ["h100", "h100", "l4"]
    cluster.wait(lambda: len(bound(cluster)) == 4 and not cluster.pods(home))
    cluster.wait(lambda: events(cluster, "Scheduled") == ["Job/train", "Pod/first", "Pod/small"])
    gang = {each["spec"]["nodeName"] for each in bound(cluster, "train")}
    others = {each["spec"]["nodeName"] for each in bound(cluster)} - gang
    assert [autoscaler.removable(rules) for rules in BOTH] == [others, others]

    # Only the agent's pool can grow now. A refusal makes Berth ask for that, and the shares go two to a card.
    autoscaler.pools = {"l4": autoscaler.pools["l4"], "agents": with_agent}
    cluster.apply(pod("whole", 1, gpu_type="H100"))
    (refused,) = names_of(cluster.wait(stand_ins))
    assert autoscaler.scale_up(CLUSTER_AUTOSCALER) == []
    cluster.apply(job("halves", 5, indexed=False, gpu_memory="40Gi"))
    cluster.wait(lambda: len(names := names_of(stand_ins())) == 2 and refused not in names)
    assert autoscaler.scale_up(KARPENTER) == ["agents", "agents"]
    cluster.wait(lambda: len(bound(cluster)) == 10 and not cluster.pods(home))

    runnable = json.dumps(pod("runnable", spec={"schedulerName": "berth-stand-in"}))
    done = cluster.try_kubectl("create", "-n", home, f"--kubeconfig={scheduler}", "-f", "-", stdin=runnable)
    assert "may create only stand-ins" in done.stderr
    assert "WARNING" not in cluster.berth_log().upper()


def dry_run(cluster, manifest):
    return cluster.kubectl("create", "--dry-run=server", "-o", "json", "-f", "-", stdin=json.dumps(manifest))


def test_a_guarantee_gets_its_nodes_back_and_keeps_them_until_it_ends(cluster, home, start, autoscaler):
    def removable(*names):
        return [autoscaler.removable(rules) for rules in BOTH] == [set(names)] * 2

    # Another team's idle seat looks free to an autoscaler.
    (theirs,) = stock("h100")("theirs")
    theirs["metadata"]["annotations"][KARPENTER.keeps_node] = "true"
    cluster.apply(theirs, virtual_cluster("other", "elsewhere", cell(2)))
    start()
    cluster.wait(removable)
    cluster.apply(virtual_cluster("vision", cluster.namespace, cell(4)), pod("own", 2, capacity="guaranteed"))
    cluster.wait(lambda: len(autoscaler.pending()) == 3)
    assert reason_of(cluster.get("pod", "own"))[0] == "NoCell"
    assert autoscaler.scale_up(CLUSTER_AUTOSCALER) == ["h100", "h100"]
    cluster.wait(lambda: bound(cluster) and not cluster.pods(home) and removable())

    # A borrower is in the way of the second seat.
    cluster.apply(pod("slow", 2, capacity="borrowed", annotations={STOP_SECONDS: "30"}))
    cluster.apply(pod("slower", 2, capacity="borrowed", annotations={STOP_SECONDS: "30"}))
    cluster.wait(lambda: len(bound(cluster)) == 3)
    cluster.apply(pod("next", 2, capacity="guaranteed"))
    host = cluster.wait(lambda: cluster.get("pod", "next")["status"].get("nominatedNodeName"))
    (victim,) = names_of(each for each in bound(cluster) if each["spec"]["nodeName"] == host)
    cluster.kubectl("delete", "pod", victim, "--force")
    assert cluster.wait(lambda: bound(cluster, "next"))[0]["spec"]["nodeName"] == host
    cluster.kubectl("delete", "pod", "slow", "slower", "--force", "--ignore-not-found")
    cluster.wait(lambda: "nominatedNodeName" not in cluster.get("pod", "next")["status"])

    ours = {each["spec"]["nodeName"] for each in bound(cluster)}
    cluster.stop_berth()
    cluster.kubectl("delete", "virtualclusters", "--all")
    start()
    cluster.wait(
        lambda: not any(SET_BY_BERTH in each["metadata"].get("annotations", {}) for each in cluster.get("nodes"))
    )
    (left,) = {each["metadata"]["name"] for each in cluster.get("nodes") if "pool" in each["metadata"]["labels"]} - ours
    assert autoscaler.removable(CLUSTER_AUTOSCALER) == ours | {left}
    assert autoscaler.removable(KARPENTER) == (ours | {left}) - {"theirs"}
