"""Virtual clusters under the real `berth scheduler`: what they are given, and what they show."""

import time

from berth.sandbox.extensions import definitions
from berth.sandbox.fleet import other_accelerators
from berth.translate.objects.names import STANDING
from tests.build import SUBBLOCK, container, job, pod
from tests.live import bound, reason_of, standings, virtual_cluster

ONE_NODE = "--node-selector=kubernetes.io/hostname=h100-a1-0"
WHOLE_NODE = {"gpuType": "H100", "gpus": 8, "within": "node"}


def status(cluster, name):
    return cluster.get("vc", name).get("status", {})


def test_a_team_gets_its_whole_nodes_however_another_scatters(cluster):
    a, b = cluster.namespace, cluster.new_namespace()
    cluster.apply(
        virtual_cluster("a", a, {"gpuType": "H100", "gpus": 32}),
        virtual_cluster("b", b, {"gpuType": "H100", "gpus": 32, "within": "subblock"}),
    )
    cluster.start_berth()
    hosts = {each["metadata"]["name"]: each["metadata"]["labels"].get(SUBBLOCK) for each in cluster.get("nodes")}
    cluster.apply(*(pod(h, 1, spec={"nodeSelector": {"kubernetes.io/hostname": h}}) for h in hosts if hosts[h]))
    cluster.wait(lambda: len(bound(cluster)) == 16)
    promised = {name for name, standing in standings(cluster).items() if standing == "guaranteed"}
    assert promised

    cluster.apply(job("train", 4, 8, namespace=b, require_topology="subblock"))
    train = cluster.wait(lambda: len(found := bound(cluster, namespace=b)) == 4 and found)
    assert len({hosts[each["spec"]["nodeName"]] for each in train}) == 1
    assert {each["metadata"]["annotations"][STANDING] for each in train} == {"guaranteed"}
    # A victim frees its room when it ends, which is a moment before it is gone.
    left = cluster.wait(lambda: len(found := standings(cluster)) == 12 and found)
    assert promised <= left.keys()


def test_a_teams_amd_guarantee_holds(cluster):
    def on_amd(name, count):
        return pod(name, spec={"containers": [container(resources={"limits": {"amd.com/gpu": str(count)}})]})

    guests = cluster.new_namespace()
    cluster.apply(*other_accelerators(), virtual_cluster("a", cluster.namespace, {"gpuType": "MI300X", "gpus": 8}))
    cluster.start_berth()
    first, second = (on_amd(name, 8) for name in ("first", "second"))
    for guest in (first, second):
        guest["metadata"]["namespace"] = guests
    cluster.apply(first)
    cluster.wait(lambda: bound(cluster, "first", guests))

    cluster.apply(on_amd("owner", 2))
    cluster.wait(lambda: standings(cluster) == {"owner": "guaranteed"})
    cluster.wait(lambda: not bound(cluster, namespace=guests))
    cluster.wait(lambda: status(cluster, "a").get("used") == 2)
    cluster.apply(second)
    cluster.wait(lambda: "free GPUs" in reason_of(cluster.get("pod", "second", namespace=guests))[1])
    assert [each["spec"]["nodeName"] for each in bound(cluster)] == ["mi300x-0"]


def test_two_skus_run_side_by_side(cluster):
    skus = [
        {"name": "small", "gpus": 1, "cpu": 4, "memory": "40Gi"},
        {"name": "wide", "gpus": 1, "cpu": 8, "memory": "40Gi", "memoryLimit": "120Gi"},
    ]
    cluster.start_webhook()
    cluster.start_berth()
    cluster.apply(virtual_cluster("vision", cluster.namespace, WHOLE_NODE, skus=skus))
    cluster.apply(*(job(sku, 4, indexed=False, sku=sku) for sku in ("small", "wide")))
    cluster.wait(lambda: list(standings(cluster).values()) == ["guaranteed"] * 8)

    pods = cluster.pods()
    assert len({each["spec"]["nodeName"] for each in pods}) == 1
    sizes = [each["spec"]["containers"][0]["resources"] for each in pods]
    shown = [(each["requests"]["cpu"], each["requests"]["memory"], each["limits"]["memory"]) for each in sizes]
    assert shown == [("4", "40Gi", "40Gi")] * 4 + [("8", "40Gi", "120Gi")] * 4


def test_status_shows_how_a_team_stands_and_then_rests(cluster):
    beyond = {"gpuType": "H100", "gpus": 40, "within": "subblock"}
    skus = [{"name": "half", "cpu": 0.5}]
    cluster.apply(virtual_cluster("vision", cluster.namespace, WHOLE_NODE, beyond, skus=skus))
    cluster.start_berth()
    cluster.apply(pod("own", 3), pod("share", gpu_memory="20Gi", gpu_type="A100"))
    cluster.wait(lambda: (status(cluster, "vision").get("used"), status(cluster, "vision").get("borrowed")) == (3, 0.5))

    header, row = cluster.kubectl("get", "vc").splitlines()
    assert header.split() == ["NAME", "GUARANTEED", "USED", "BORROWED", "UNSEATED", "MESSAGE", "AGE"]
    assert row.split()[:5] == ["vision", "48", "3", "0.5", "40"]
    assert "40 H100 within subblock is short of 40 GPUs" in row

    def status_writes():
        lines = cluster.kubectl("get", "--raw", "/metrics").splitlines()
        marks = ("apiserver_request_total", 'resource="virtualclusters"', 'verb="PATCH"')
        return [line for line in lines if all(mark in line for mark in marks)]

    assert (before := status_writes())
    time.sleep(1.5)  # Three rounds of reports
    assert status_writes() == before


def test_a_borrower_is_promoted_where_it_stands(cluster):
    cluster.apply(virtual_cluster("vision", cluster.namespace, WHOLE_NODE))
    cluster.start_berth()
    cluster.apply(pod("first", 8), pod("second", 8))
    cluster.wait(lambda: standings(cluster) == {"first": "guaranteed", "second": "borrowing"})
    cluster.kubectl("delete", "pod", "first")
    cluster.wait(lambda: standings(cluster) == {"second": "guaranteed"})


def test_a_restart_keeps_standings_that_age_would_reverse(cluster):
    cluster.apply(virtual_cluster("vision", cluster.namespace, WHOLE_NODE))
    cluster.start_berth()
    cluster.apply(pod("a-old", 8, capacity="borrowed"))
    cluster.wait(lambda: bound(cluster))
    time.sleep(1)  # Kubernetes keeps times to the second.
    cluster.apply(pod("b-young", 8))
    cluster.wait(lambda: status(cluster, "vision").get("used") == 8)
    cluster.stop_berth()

    # With the annotations gone, only the status tells the two apart, and the scheduler must write them again.
    cluster.kubectl("annotate", "pods", "--all", "berth.dev/capacity-", f"{STANDING}-")
    cluster.start_berth()
    cluster.wait(lambda: all(standings(cluster).values()))
    assert standings(cluster) == {"a-old": "borrowing", "b-young": "guaranteed"}


def test_deleting_a_virtual_cluster_evicts_nothing(cluster):
    cluster.apply(virtual_cluster("vision", cluster.namespace, WHOLE_NODE))
    cluster.start_berth(ONE_NODE)
    cluster.apply(pod("running", 8))
    cluster.wait(lambda: standings(cluster) == {"running": "guaranteed"})
    cluster.kubectl("delete", "vc", "vision")
    cluster.apply(pod("next", 8))
    cluster.wait(lambda: reason_of(cluster.get("pod", "next"))[1])
    cluster.wait(lambda: standings(cluster) == {"running": "borrowing"})
    assert "evicting" not in cluster.berth_log()


def test_the_scheduler_needs_no_definition_and_notices_one(cluster):
    cluster.kubectl("delete", "crd", "virtualclusters.berth.dev")
    try:
        cluster.start_berth()
        cluster.apply(pod("early", 1, gpu_type="H100"))
        cluster.wait(lambda: standings(cluster) == {"early": None})
    finally:
        cluster.apply(*definitions())
        cluster.wait(lambda: cluster.try_kubectl("get", "vc").returncode == 0)
    cluster.apply(virtual_cluster("vision", cluster.namespace, WHOLE_NODE))
    cluster.wait(lambda: standings(cluster) == {"early": "guaranteed"})
