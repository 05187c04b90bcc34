"""Virtual clusters in `berth plan`."""

import json

import pytest
import yaml

from berth.model.errors import BadInput
from tests.build import cell, job, loaded, node, nodes_of, plan, pod, racks, team
from tests.command import berth

SKUS = [
    {"name": "small", "gpus": 1, "cpu": 4, "memory": "40Gi"},
    {"name": "wide", "gpus": 1, "cpu": 8, "memory": "40Gi", "memoryLimit": "120Gi"},
    {"name": "notebook", "gpuMemory": "10Gi", "cpu": 2, "memory": "8Gi", "memoryLimit": "host"},
    {"name": "loader", "cpu": 6, "memory": "1Gi"},
]
TEAM = team("default", cell(8), skus=SKUS)


def run(*manifests, flags=()):
    done = berth("plan", "-", "-o", "json", *flags, stdin=yaml.safe_dump_all(manifests))
    return done, json.loads(done.stdout or "null")


def test_skus_become_resources_side_by_side():
    pods = [pod("s", sku="small"), pod("w", sku="wide", sku_count=2), pod("n", sku="notebook"), pod("l", sku="loader")]
    planned = plan(node("n", memory="512Gi"), node("large", 0, cpu=1, memory="4Ti"), TEAM, *pods, pod("plain", 1))
    assert all(each.guaranteed for each in planned.values())
    assert [len(each.gpus) for each in planned.values()] == [1, 2, 1, 0, 1]
    assert planned["w"].requests == {"cpu": "16", "memory": "80Gi", "nvidia.com/gpu": "2"}
    assert [planned[name].limits["memory"] for name in "swn"] == ["40Gi", "240Gi", "508Gi"]


def test_only_the_request_is_counted():
    assert all(nodes_of(plan(node("n", memory="320Gi"), TEAM, job("j", 8, sku="wide"))))


def test_an_odd_sku_strands_only_its_own_cells():
    teams = team("default", cell(4), skus=[{"name": "fat", "gpus": 1, "cpu": 16}]), team("b", cell(4))
    planned = plan(
        node("n", cpu=64), *teams, *(pod(f"p{n}", sku="fat") for n in range(4)), pod("q", 4, cpu=32, namespace="b")
    )
    assert [each.guaranteed for each in planned.values()] == [True, True, False, False, True]


def test_admission_tolerates_the_accelerators_taint():
    tainted = node("n", taints=[{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}])
    assert nodes_of(plan(tainted, pod("whole", 1), pod("share", gpu_memory="1Gi"), pod("cpu"))) == ["n", "n", None]


@pytest.mark.parametrize(
    ("manifests", "words"),
    [
        ([TEAM, pod("p", sku="huge")], "use one of small, wide, notebook, loader"),
        ([pod("p", sku="small")], "needs a virtual cluster"),
        ([TEAM, pod("p", sku_count=2)], "needs berth.dev/sku"),
        ([TEAM, pod("p", namespace="other", virtual_cluster="default")], "does not list namespace other"),
        ([TEAM, team("b", namespaces=["default"]), pod("p")], "one of b, default"),
        ([pod("p", max_runtime=90)], "give it a unit"),
        ([pod("p", capacity="guarenteed")], "did you mean 'guaranteed'"),
        ([team("a", cell(8, "sublock"))], r"guarantees\[0\]: within: .* did you mean 'subblock'"),
        ([team("a", {"gpuTyp": "H100", "gpus": 8})], "did you mean 'gpuType'"),
        ([team("a", namespaces=["*"])], "list each one"),
        ([team("a", cell(0))], "gpus: 0 will not do"),
        ([team("a", cell(8, count=10**9))], "limit is 20000 cells"),
        ([team("a", skus=[{"name": "s", "memory": "8Gi", "memoryLimit": "4Gi"}])], "below memory"),
        ([team("a", skus=[{"name": "s"}, {"name": "s"}])], "is taken"),
        ([team("a", borrowing={"weight": -1})], "write 0 or more"),
        ([team("a", borrowing={"maxPriority": 2**31})], "maxPriority: 2147483648 will not do"),
        ([team("a", borrowing={"maxPriority": "high"})], "borrowing.maxPriority"),
        ([team("a", lending={"limits": {"H100": -1}})], "lending.limits: 'H100': give one type and 0 to"),
        ([team("a", lending={"limits": {"H100,A100": 1}})], "lending.limits: .* give one type"),
        ([team("a", lending={"limit": {"H100": 1}})], "did you mean 'limits'"),
    ],
)
def test_bad_input(manifests, words):
    with pytest.raises(BadInput, match=words):
        loaded(node("n"), *manifests)


def test_a_guarantee_beyond_the_hardware_names_the_cell_and_the_shortfall():
    done, _ = run(*racks(3, 3), team("a", cell(32, "subblock")))
    assert "VirtualCluster a: 32 H100 within subblock is short of 32 GPUs: at most 24" in done.stderr
    assert "8 too few" in done.stderr


def test_a_plan_lists_evictions():
    running = [pod(f"sweep-{n}", 4, on="n", namespace="nlp", gang="s", gang_size=2) for n in range(2)]
    manifests = node("n"), TEAM, *running, job("train", 1, 1)
    done, result = run(*manifests)
    assert (done.returncode, result["pods"][0]["node"], result["pods"][0]["guaranteed"]) == (0, "n", True)
    assert result["evictions"] == [{"namespace": "nlp", "name": f"sweep-{n}", "for": "train"} for n in range(2)]
    done, result = run(*manifests, flags=["--no-evict"])
    assert (done.returncode, result["evictions"]) == (1, [])


def test_a_budget_from_a_file_is_worked_out_and_spent():
    spec = {"minAvailable": "50%", "selector": {}}
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "b"}, "spec": spec}
    running = [pod(f"x{n}", 4, on="n") for n in range(2)]
    urgent = [pod(name, 4, namespace="other", spec={"priority": 1}) for name in "pq"]
    _, result = run(node("n"), budget, *running, *urgent)
    assert ([each["node"] for each in result["pods"]], len(result["evictions"])) == (["n", None], 1)


def test_a_drain_can_be_previewed():
    manifests = *racks(2), team("default", cell(16, "subblock")), pod("x", 2, on="a0-1")
    done, result = run(*manifests, flags=["--without-node", "a0-1"])
    assert [(each["name"], each["node"], each["guaranteed"]) for each in result["pods"]] == [("x", "a0-0", True)]
    assert "16 H100 within subblock is short of 8 GPUs" in done.stderr
    done, _ = run(*manifests, flags=["--without-node", "a01"])
    assert (done.returncode, "did you mean 'a0-1'" in done.stderr) == (2, True)
