import pytest

from berth.translate.objects import names
from tests.build import BLOCK, job, node, nodes_of, plan, pod, racks


def placed(planned):
    return sum(map(bool, nodes_of(planned)))


def pod_of(owner, index, **options):
    manifest = pod(f"{owner}-{index}-abcde", 8, **options)
    manifest["metadata"]["annotations"][names.COMPLETION_INDEX] = str(index)
    manifest["metadata"]["ownerReferences"] = [{"apiVersion": "batch/v1", "kind": "Job", "name": owner, "uid": "1"}]
    return manifest


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ({}, 0),
        ({"gang_size": 1}, 2),
        ({"indexed": False}, 2),
        ({"indexed": False, "prefer_topology": "block"}, 0),
        ({"indexed": False, "gang": "g"}, 0),
    ],
)
def test_which_jobs_are_gangs(options, count):
    assert placed(plan(*racks(2), job("j", 3, 8, **options))) == count


def test_annotations_on_the_job_count_unless_its_template_differs():
    manifest = job("j", 2, gpu_memory="70Gi")
    manifest["metadata"]["annotations"] = {"berth.dev/gpu-type": "T4", "berth.dev/gpu-memory": "1Gi"}
    planned = plan(node("h"), node("t", model="T4"), manifest)
    assert [(each.node, each.gpus) for each in planned.values()] == [("t", (0,)), ("t", (1,))]


def test_completions_cap_the_gang():
    assert list(plan(*racks(2), job("j", 5, 8, job_spec={"completions": 2}))) == ["j-0", "j-1"]


def test_a_job_creates_only_the_pods_that_it_lacks():
    manifest = job("j", 3, 8) | {"status": {"succeeded": 1, "completedIndexes": "0"}}
    planned = plan(*racks(2), manifest, pod_of("j", 1, on="a0-0"))
    assert [(each.name, each.rank, each.node) for each in planned.values()] == [("j-2", 2, "a0-1")]


def test_a_jobs_pods_are_a_gang_without_the_job():
    assert placed(plan(*racks(1), pod_of("j", 0), pod_of("j", 1))) == 0


def test_jobs_can_share_a_gang():
    planned = plan(*racks(3), job("head", 1, 8, gang="g"), job("work", 2, 8, gang="g"))
    assert [(each.gang, each.rank) for each in planned.values()] == [("g", 0), ("g", 1), ("g", 2)]
    assert placed(planned) == 3


def test_an_incomplete_gang_waits():
    assert plan(node("n"), pod("p", gang="g", gang_size=2))["p"].reason == "Only 1 of the gang's 2 pods exist."


def test_gangs_do_not_cross_namespaces():
    assert placed(plan(node("n"), *(pod(name, namespace=name, gang="g", gang_size=2) for name in "ab"))) == 0


def test_members_that_disagree_on_the_size_wait():
    planned = plan(node("n"), pod("a", gang="g", gang_size=2), pod("b", gang="g", gang_size=3))
    assert "gang-size is 3, but that of a is 2" in planned["a"].reason


def test_stated_ranks_order_the_nodes():
    gang = [pod(f"r{rank}", 8, gang="g", gang_size=3, rank=rank) for rank in (2, 0, 1)]
    assert nodes_of(plan(*racks(3), *gang)) == ["a0-2", "a0-0", "a0-1"]


def test_a_jobs_pod_does_not_take_a_name_in_use():
    assert len(plan(node("n"), job("j", 1), pod("j-0"))) == 2


@pytest.mark.parametrize(
    "second", [{"require_topology": BLOCK}, {"require_topology": "block", "prefer_topology": "subblock"}]
)
def test_members_that_require_one_level_in_different_words_stay_together(second):
    gang = {"gang": "g", "gang_size": 2}
    members = pod("p", 8, require_topology="block", **gang), pod("q", 8, **second, **gang)
    assert placed(plan(*racks(1, block="a"), *racks(1, block="b"), *members)) == 0
