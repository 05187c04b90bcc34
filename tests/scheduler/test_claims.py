"""The scheduler's half of the hand-over, on the real API server. tests/node has the agent's half."""

from collections import Counter

import pytest

from berth.translate.nodes.marks import QUARANTINED
from tests.agents import IN_POOL, POOL, agent_node, device_names
from tests.build import cell, job, node, pod
from tests.live import bound, reason_of, virtual_cluster


@pytest.fixture
def start(cluster):
    def start(*manifests):
        cluster.apply(*manifests)
        cluster.start_webhook()
        cluster.start_berth()

    return start


def all_bound(cluster, count):
    return cluster.wait(lambda: len(pods := bound(cluster)) == count and pods)


def allocations(cluster):
    """By the name of the pod that each claim is reserved for."""
    claims = [claim["status"] for claim in cluster.get("resourceclaims") if claim["status"]]
    return {status["reservedFor"][0]["name"]: status["allocation"].get("devices", {}) for status in claims}


def indices(item):
    return [int(index) for index in item["metadata"]["annotations"]["berth.dev/gpus"].split(",")]


def test_a_burst_of_half_cards_puts_exactly_two_on_each(cluster, start):
    start(*agent_node("n"))
    cluster.apply(job("half", 16, indexed=False, gpu_memory="40Gi", spec=IN_POOL))
    all_bound(cluster, 16)
    claims = allocations(cluster).values()
    assert list(Counter(claim["results"][0]["device"] for claim in claims).values()) == [2] * 8
    assert {claim["config"][0]["opaque"]["parameters"]["memory"] for claim in claims} == {"40Gi"}


def test_each_claim_names_its_own_pods_gpus_and_goes_with_the_pod(cluster, start):
    host, inventory = agent_node("n")
    start(host, inventory)
    cluster.apply(*(pod(f"p{gpus}", gpus, spec=IN_POOL) for gpus in (1, 2, 4)))
    pods, claims = all_bound(cluster, 3), allocations(cluster)
    for each in pods:
        handed = [result["device"] for result in claims[each["metadata"]["name"]]["results"]]
        assert handed == [device_names(inventory)[index] for index in indices(each)]
    assert len({index for each in pods for index in indices(each)}) == 7
    cluster.kubectl("delete", "pods", "--all")
    cluster.wait(lambda: not cluster.get("resourceclaims"))


def test_one_spec_serves_a_stock_node_too_with_an_empty_claim(cluster, start):
    start(*agent_node("agent", 2), node("stock", 2, labels=POOL))
    cluster.apply(job("both", 2, 2, spec=IN_POOL))
    by_node = {each["spec"]["nodeName"]: each["metadata"]["name"] for each in all_bound(cluster, 2)}
    claims = allocations(cluster)
    assert len(claims[by_node["agent"]]["results"]) == 2
    assert claims[by_node["stock"]] == {}


def test_no_member_is_bound_until_every_claim_is_written_and_a_second_try_can_go_elsewhere(cluster, start):
    quota = {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "claims"}}
    cluster.apply({**quota, "spec": {"hard": {"count/resourceclaims.resource.k8s.io": "1"}}})
    cluster.wait(lambda: cluster.get("resourcequota", "claims")["status"].get("used"))
    start(*agent_node("first", 2))
    cluster.apply(job("pair", 2, 1, spec=IN_POOL))
    cluster.wait(lambda: any("exceeded quota" in reason_of(each)[1] for each in cluster.pods()))
    assert not bound(cluster)
    assert len(allocations(cluster)) == 1
    cluster.kubectl("cordon", "first")
    cluster.kubectl("delete", "resourcequota", "claims")
    cluster.apply(*agent_node("second", 2))
    all_bound(cluster, 2)
    assert [claim["results"][0]["pool"] for claim in allocations(cluster).values()] == ["second"] * 2


def test_a_node_that_rejects_pods_is_quarantined_and_says_why(cluster, start):
    start(*agent_node("n"))
    doomed = job("doomed", 3, 1, indexed=False, spec=IN_POOL, job_spec={"backoffLimit": 1000})
    doomed["spec"]["template"]["metadata"]["annotations"]["sandbox.berth.dev/reject"] = "UnexpectedAdmissionError"
    cluster.apply(doomed)
    about = f"involvedObject.uid={cluster.get('node', 'n')['metadata']['uid']},reason=Quarantined"
    events = cluster.wait(lambda: cluster.kubectl("get", "events", "-A", "--field-selector", about))
    assert "for 60 s" in events
    assert "UnexpectedAdmissionError" in events
    assert "doomed" not in events
    cluster.apply(pod("next", 1, spec=IN_POOL))
    cluster.wait(lambda: "quarantine" in reason_of(cluster.get("pod", "next"))[1])
    cluster.wait(lambda: QUARANTINED in cluster.get("node", "n")["metadata"].get("annotations", {}))


def test_a_gang_is_planned_on_healthy_cards_and_its_cell_follows_them(cluster, start):
    guarantee = cell(2, "NVLINK", nodeSelector=POOL)
    start(*agent_node("n", 4, pairs=True), virtual_cluster("pairs", cluster.namespace, guarantee))

    def unseated():
        return cluster.get("virtualcluster", "pairs").get("status", {}).get("unseated")

    cluster.wait(lambda: unseated() == 0)
    cluster.apply(agent_node("n", 4, pairs=True, failed=[0])[1], pod("pair", 2, capacity="guaranteed", spec=IN_POOL))
    assert list(map(indices, all_bound(cluster, 1))) == [[2, 3]]
    cluster.kubectl("delete", "pod", "pair")
    cluster.apply(agent_node("n", 4, pairs=True, failed=[0, 3])[1])
    cluster.wait(unseated)
    cluster.apply(job("gang", 2, 1, spec=IN_POOL))
    assert sorted(map(indices, all_bound(cluster, 2))) == [[1], [2]]
