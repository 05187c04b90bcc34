"""`berth plan --live`, always with the right to read and no other."""

import json

import pytest

from berth.plan.drain import drain
from berth.plan.files import read_entries
from berth.plan.live_overlay import overlay
from berth.plan.planner import make_plan
from berth.sandbox.chart import manifests, render
from berth.translate.objects.settings import Settings
from tests.accounts import reader
from tests.agents import IN_POOL, agent_node
from tests.build import cell, job, node, pod, team
from tests.claims import device_class, devices, published, request, taint_rule, template, using
from tests.command import berth
from tests.live import bound, reason_of, virtual_cluster

ON_A100 = {"nodeSelector": {"kubernetes.io/hostname": "a100-0"}}
ELSEWHERE = {**ON_A100, "schedulerName": "elsewhere"}


@pytest.fixture
def plan(cluster, tmp_path):
    def run(*items, flags=("-o", "json"), may_read=("*",)):
        kubeconfig = reader(cluster, tmp_path, may_read)
        return berth("plan", "--live", "--kubeconfig", kubeconfig, *flags, "-", stdin=json.dumps(items))

    return run


def pods_of(done):
    assert done.returncode in (0, 1), done.stderr
    return {each["name"]: each for each in json.loads(done.stdout)["pods"]}


def test_before_berth_is_installed_nodes_and_pods_are_enough(cluster, plan):
    cluster.apply(pod("running", 3, on="a100-0", spec=ELSEWHERE), pod("not-berths", 1, spec=ELSEWHERE))
    files = pod("fits", 1, spec=ELSEWHERE), pod("too-late", 1, spec=ON_A100), job("train", 4, 8)
    done = plan(*files, may_read=["nodes", "pods"])
    planned = pods_of(done)
    assert done.returncode == 1
    assert list(planned) == ["fits", "too-late", *(f"train-{rank}" for rank in range(4))]
    assert [planned[name]["node"] for name in ("fits", "too-late")] == ["a100-0", None]
    assert len({planned[f"train-{rank}"]["node"][:7] for rank in range(4)}) == 1
    assert {each["namespace"] for each in planned.values()} == {cluster.namespace}
    assert "you may not list" in done.stderr
    assert "'elsewhere' are planned as if they named Berth" in done.stderr

    refused = plan(*files, may_read=["nodes"])
    assert refused.returncode == 2
    assert refused.stderr.count("\n") == 1
    assert 'cannot list resource "pods"' in refused.stderr


def test_nodes_are_taken_as_they_are(cluster, plan):
    cluster.apply(node("stock", labels={"pool": "stock"}), *agent_node("agent-0"))
    stock = {"nodeSelector": {"pool": "stock"}}
    done = plan(
        pod("share-on-stock", gpu_memory="10Gi", spec=stock),
        pod("card-on-stock", 1, spec=stock),
        pod("share-on-agent", gpu_memory="10Gi", spec=IN_POOL),
        flags=("-o", "json", "-n", "vision"),
    )
    assert [(each["namespace"], each["node"]) for each in pods_of(done).values()] == [
        ("vision", None),
        ("vision", "stock"),
        ("vision", "agent-0"),
    ]
    assert "the device plugin chooses" in done.stderr


def test_claims_are_planned_on_the_clusters_devices_and_taint_rules(cluster, plan):
    driver = f"{cluster.namespace}.example.com"
    rule = taint_rule(driver, driver=driver, device="d0")  # In a version older than the one that Berth asks for first.
    cluster.apply(
        published("a100-0", devices(2), driver),
        device_class(driver),
        template("t", request(of=driver), namespace=cluster.namespace),
        rule,
    )
    try:
        planned = pods_of(plan(pod("p", spec=using("t", **ON_A100)), pod("q", spec=using("t", **ON_A100))))
    finally:
        cluster.kubectl(
            "delete", f"devicetaintrule/{driver}", f"deviceclass/{driver}", f"resourceslice/a100-0-{driver}"
        )
    assert [[each["device"] for each in planned[name]["devices"]] for name in "pq"] == [["d1"], []]


def test_pods_that_wait_keep_their_turn_and_their_names(cluster, plan):
    cluster.apply(job("earlier", 1, 3, spec=ON_A100))
    cluster.wait(cluster.pods)
    planned = pods_of(plan(pod("large", 3, spec=ON_A100), pod("small", 1, spec=ON_A100)))
    assert {name: each["node"] for name, each in planned.items()} == {"large": None, "small": "a100-0"}

    taken = plan(job("earlier", 1, 1))
    assert taken.returncode == 2
    assert "Job earlier: it exists in the cluster already" in taken.stderr


def test_it_foretells_the_place_and_the_victims(cluster, plan):
    guests = cluster.new_namespace()
    cluster.apply(virtual_cluster("vision", cluster.namespace, cell(4, gpuType="A100")))
    cluster.start_berth("--scheduler-name", "volcano")
    cluster.apply(
        pod("borrower", 4, namespace=guests, spec={**ON_A100, "schedulerName": "volcano"}),
        pod("stuck", 64, namespace=guests),
    )
    cluster.wait(
        lambda: bound(cluster, namespace=guests) and reason_of(cluster.get("pod", "stuck", namespace=guests))[0]
    )
    cluster.wait(lambda: "volcano" in berth("status", "-o", "json", "--kubeconfig", cluster.kubeconfig).stdout)
    owner = pod("owner", 2, gpu_type="A100")

    done = plan(owner)
    (planned,) = pods_of(done).values()
    assert done.returncode == 0
    assert planned["guaranteed"]
    assert json.loads(done.stdout)["evictions"] == [{"namespace": guests, "name": "borrower", "for": "owner"}]
    assert f"{guests}/borrower, for owner" in plan(owner, flags=()).stdout
    assert not cluster.pods()

    cluster.apply(owner)
    (placed,) = cluster.wait(lambda: bound(cluster))
    assert placed["spec"]["nodeName"] == planned["node"]
    assert placed["metadata"]["annotations"]["berth.dev/gpus"] == ",".join(map(str, planned["gpus"]))
    cluster.wait(lambda: not bound(cluster, namespace=guests))


def test_it_takes_the_installed_schedulers_flags(cluster, plan):
    values = {"image": "example", "levels": "rack=example.com/rack", "managedNodes": "example.com/rack"}
    chart = manifests(render(values, namespace=cluster.namespace))
    (scheduler,) = (
        each for each in chart if (each["kind"], each["metadata"]["name"]) == ("Deployment", "berth-scheduler")
    )
    scheduler["spec"]["replicas"] = 0
    racks = (node(f"n{n}", labels={"example.com/rack": rack}) for n, rack in enumerate("aba"))
    cluster.apply(scheduler, *racks)
    try:
        planned = pods_of(plan(job("train", 2, 8, require_topology="rack"), job("rest", 2, 8)))
    finally:
        cluster.kubectl("delete", "deployment", "berth-scheduler")
    assert [each["node"] for each in planned.values()] == ["n0", "n2", None, None]


def test_a_cluster_is_not_named_in_vain():
    done = berth("plan", "--context", "production", "-", stdin="[]")
    assert done.returncode == 2
    assert "add --live" in done.stderr


def laid_over(stored, *files, **settings):
    """With no API server, and a clock that is far behind the cluster's."""

    def entries(items):
        return read_entries([("input.json", json.dumps(items))], [], "default")

    for item in stored:
        item["metadata"] |= {"uid": item["metadata"]["name"], "creationTimestamp": "2026-01-31T08:00:00Z"}
    return overlay(entries(files), [item for _, item in entries(stored)], Settings(**settings), now=0)


def test_evictions_for_others_are_made_but_not_reported():
    stored = [node("n"), pod("low", 8, on="n"), pod("urgent", 4, spec={"priority": 10})]
    result = make_plan(laid_over(stored, pod("mine", 4), pod("more", 1)))
    assert [(each.name, each.node) for each in result.pods] == [("mine", "n"), ("more", None)]
    assert result.evictions == []


def test_a_virtual_cluster_in_the_files_replaces_its_namesake():
    loaded = laid_over([node("n"), team("default", cell(2))], team("default", cell(8)), pod("mine", 8))
    assert make_plan(loaded).pods[0].guaranteed
    assert "exists in the cluster already" in loaded.notes[0]


def test_an_edit_that_cannot_be_seated_leaves_the_stored_cell_in_force():
    plan = make_plan(laid_over([node("n"), team("default", cell(8))], team("default", cell(16)), pod("mine", 8)))
    assert plan.pods[0].guaranteed
    assert "8 H100 stays in force" in plan.problems[-1]["message"]


def test_a_gated_gang_does_not_pause_for_more_pods():
    gated = {"schedulerName": "default-scheduler", "schedulingGates": [{"name": "gke.io/topology-aware-auto-g"}]}
    loaded = laid_over([node("n")], pod("a", 1, spec=gated), pod("b", 1, spec=gated), gke_gate=True)
    assert [(each.gang, each.node) for each in make_plan(loaded).pods] == [("g", "n"), ("g", "n")]


def test_a_drain_moves_other_schedulers_pods_too():
    loaded = laid_over([node("a"), node("b"), pod("theirs", 8, on="a", spec={"schedulerName": "elsewhere"})])
    drain(loaded, ["a"])
    assert [(each.name, each.node) for each in make_plan(loaded).pods] == [("theirs", "b")]
