import json
from itertools import permutations

import pytest

from berth.plan.loader import load
from berth.plan.planner import make_plan
from berth.translate.objects.settings import Settings
from tests.build import BLOCK, SUBBLOCK, job, node, nodes_of, plan, pod, racks, topo

PAIRS = topo(4, "PHB", NV4="02 13")


def test_a_gang_takes_the_subblock_with_the_least_to_spare():
    assert nodes_of(plan(*racks(4, 2, 3), job("j", 2, 8))) == ["a1-0", "a1-1"]


def test_a_gang_too_big_for_a_subblock_spans_the_fewest():
    assert {name[:2] for name in nodes_of(plan(*racks(3, 1, 3), job("j", 6, 8)))} == {"a0", "a2"}


def test_fewest_subblocks_are_chosen_from_all_the_blocks_that_are_needed():
    cluster = [*racks(4, 1, 1, block="a"), *racks(4, block="b")]
    assert {name[:2] for name in nodes_of(plan(*cluster, job("j", 8, 8)))} == {"a0", "b0"}


def test_blocks_are_chosen_for_the_fewest_subblocks():
    cluster = [*racks(2, block="a"), *racks(1, block="b"), *racks(1, 3, block="c")]
    assert {name[:2] for name in nodes_of(plan(*cluster, job("j", 5, 8)))} == {"a0", "c1"}


def test_fewest_subblocks_break_only_a_tie_in_spare_room():
    divided = racks(2, 2, 2, block="a")
    assert nodes_of(plan(*divided, *racks(3, 3, block="b"), job("j", 5, 8)))[0] == "b0-0"
    assert nodes_of(plan(*divided, *racks(4, 3, block="b"), job("j", 5, 8)))[0] == "a0-0"


def test_a_subblock_name_is_unique_only_within_its_block():
    cluster = [*racks(1, block="a"), *racks(1, block="b")]
    reason = plan(*cluster, job("j", 2, 8, require_topology="subblock"))["j-0"].reason
    assert reason == "Needs 2 pods of 8 GPUs in one subblock; the best, a/0, has room for 1."


def test_a_preference_does_not_make_a_gang_wait():
    assert all(nodes_of(plan(*racks(1, 1), job("j", 2, 8, prefer_topology="subblock"))))


def test_a_preference_favours_nodes_that_have_the_level():
    cluster = [node("bare", 8), *racks(2, gpus=4)]
    assert nodes_of(plan(*cluster, job("j", 2, 4))) == ["bare", "bare"]
    assert nodes_of(plan(*cluster, job("j", 2, 4, prefer_topology="subblock"))) == ["a0-0", "a0-1"]


def test_a_node_without_the_label_serves_only_work_that_does_not_need_it():
    planned = plan(*racks(1), node("bare", at="a"), job("strict", 2, 8, require_topology="subblock"), job("any", 2, 8))
    assert f"a missing {SUBBLOCK} label (such as bare)" in planned["strict-0"].reason
    assert {planned["any-0"].node, planned["any-1"].node} == {"a0-0", "bare"}


def test_a_level_that_no_node_has_waits():
    assert "no node has a label" in plan(*racks(2), pod("p", 1, require_topology="nvlink-domain"))["p"].reason


@pytest.mark.parametrize("order", list(permutations(range(4))))
def test_unlike_pods_find_the_only_fit_in_any_order(order):
    gang = {"gang": "g", "gang_size": 2}
    objects = [node("a", 0, cpu=53), node("b", 0, cpu=31), pod("x", cpu=30, **gang), pod("y", cpu=50, **gang)]
    planned = plan(*(objects[index] for index in order))
    assert (planned["x"].node, planned["y"].node) == ("b", "a")


def test_a_launcher_elsewhere_does_not_loosen_its_workers():
    gang = {"gang": "g", "gang_size": 3}
    workers = [pod(f"w{n}", 8, cpu=64, rank=n + 1, require_topology="subblock", **gang) for n in range(2)]
    planned = plan(*racks(1, 2), node("cpu", 0, cpu=128), pod("launcher", cpu=100, rank=0, **gang), *workers)
    assert nodes_of(planned) == ["cpu", "a1-0", "a1-1"]


def test_a_launcher_that_cannot_fit_holds_back_its_workers():
    gang = {"gang": "g", "gang_size": 2}
    planned = plan(node("n"), pod("launcher", cpu=65, **gang), pod("worker", 8, **gang), pod("other", 8))
    assert nodes_of(planned) == [None, None, "n"]
    assert "needs 65, at most 64 free, on n" in planned["worker"].reason


def test_ranks_run_unbroken_across_roles():
    gang = {"gang": "g", "gang_size": 8}
    members = [pod(f"m{rank}", 8, cpu=2 if rank else 4, rank=rank, **gang) for rank in range(8)]
    subblocks = [name[:2] for name in nodes_of(plan(*racks(4, 4, 4), *members))]
    assert subblocks == [subblocks[0]] * 4 + [subblocks[4]] * 4


def gang_of(*roles):
    """Each role is a number of pods and their options."""
    members = [options for pods, options in roles for _ in range(pods)]
    return [pod(f"m{n}", gang="g", gang_size=len(members), rank=n, **options) for n, options in enumerate(members)]


def test_a_master_takes_the_one_node_among_its_workers_that_holds_it():
    cluster = [*racks(3, 4, 3), node("a2-big", at="a/2", cpu=128)]
    used = nodes_of(plan(*cluster, *gang_of((1, {"gpus": 8, "cpu": 100}), (7, {"gpus": 8}))))
    assert used[0] == "a2-big"
    assert {name[:2] for name in used} == {"a1", "a2"}


@pytest.mark.parametrize("nodes", [8, 500])
@pytest.mark.parametrize("others", [[60], [35, 25]])
def test_roles_that_fit_only_side_by_side(nodes, others):
    gang = gang_of((nodes, {"gpus": 4, "cpu": 30}), *((nodes, {"cpu": cpu}) for cpu in others))
    assert all(nodes_of(plan(*racks(nodes, cpu=96), *gang)))


@pytest.mark.parametrize("nodes", [1, 40])
def test_shares_that_fit_only_side_by_side(nodes):
    gang = gang_of((2 * nodes, {"gpu_memory": "32Gi"}), (4 * nodes, {"gpu_memory": "24Gi"}))
    assert all(nodes_of(plan(*racks(nodes, gpus=2, mib=81920), *gang)))


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"gpus": 8}, "together: they need 24 GPUs, with at most 16 free."),
        ({"gpus": 4, "require_topology": "node"}, "together in one node: they need 12 GPUs, with at most 8 free."),
        ({"cpu": 60}, "together: they need 180 cpu, with at most 128 free."),
        ({"gpus": 5}, "they do not fit together."),
    ],
)
def test_roles_that_clash_are_told_the_total(options, ending):
    gang = gang_of((1, {**options, "memory": "1Gi"}), (2, options))
    assert plan(*racks(2), *gang)["m0"].reason.endswith(ending)


def test_a_search_that_was_cut_short_says_so():
    gang = gang_of((10, {"gpus": 5, "cpu": 1}), (11, {"gpus": 5}))
    assert "the search reached its limit" in plan(*racks(20), *gang)["m0"].reason


def test_a_replacement_joins_its_peers():
    gang = {"gang": "g", "gang_size": 2}
    assert plan(*racks(1, 4), pod("old", 8, on="a1-2", **gang), pod("new", 8, **gang))["new"].node == "a1-0"


def test_a_replacement_keeps_the_gangs_rule():
    gang = {"gang": "g", "gang_size": 2, "require_topology": "subblock"}
    reason = plan(*racks(1, 4), pod("old", 8, on="a0-0", **gang), pod("new", 8, **gang))["new"].reason
    assert "4 nodes ruled out by where the rest of the gang runs" in reason


def test_links_choose_the_node():
    cluster = [
        node("fuller", 4, links=PAIRS),
        pod("x", 2, on="fuller", devices="0,1"),
        node("paired", 4, links=PAIRS),
    ]
    planned = plan(*cluster, pod("p", 2))["p"]
    assert (planned.node, planned.gpus) == ("paired", (0, 2))


def test_links_choose_among_the_nodes_of_a_gang():
    slow = [node(name, 2, "a/0", links=topo(2)) for name in ("a", "b")]
    fast = [node(name, 2, "a/0", links=topo(2, "NV2")) for name in ("c", "d")]
    assert nodes_of(plan(*slow, *fast, job("j", 2, 2))) == ["c", "d"]


def test_one_gpu_pods_of_a_gang_get_a_linked_pair():
    assert [each.gpus for each in plan(node("n", 4, links=PAIRS), job("j", 2, 1)).values()] == [(0,), (2,)]


def test_a_one_gpu_pod_spares_a_good_pair():
    assert plan(node("n", 4, links=PAIRS), pod("x", 1, on="n", devices=1), pod("p", 1))["p"].gpus == (3,)


def test_a_one_gpu_pod_spares_a_good_pair_on_another_node():
    cluster = [node("a", 4, links=PAIRS), node("b", 4, links=PAIRS)]
    running = [pod("x", 2, on="a", devices="1,3"), pod("y", 2, on="b", devices="2,3")]
    assert plan(*cluster, *running, pod("p", 1))["p"].node == "b"


def test_sixteen_gpus_in_two_islands():
    islands = " ".join(f"{a:x}{b:x}" for a in range(16) for b in range(a) if a % 2 == b % 2)
    planned = plan(node("n", 16, links=topo(16, NV6=islands)), job("j", 2, 8, gpu_link="NVLINK"))
    assert [each.gpus for each in planned.values()] == [tuple(range(0, 16, 2)), tuple(range(1, 16, 2))]


def test_a_link_is_not_promised_where_it_is_not_known():
    unknown_indices = [node("mesh", 4, links=PAIRS), pod("x", 1, on="mesh")]
    slow = node("slow", 2, links=topo(2))
    reason = plan(node("no-table"), *unknown_indices, slow, pod("p", 2, gpu_link="NVLINK"))["p"].reason
    assert "gpu-link NVLINK, as the links there are unknown (such as no-table)" in reason
    assert "gpu-link NVLINK, as Berth does not know which GPUs are in use there (such as mesh)" in reason
    assert "gpu-link NVLINK (such as slow)" in reason


def test_a_link_is_not_promised_where_the_device_plugin_chooses():
    manifests = json.dumps([node("stock", 4, links=PAIRS), pod("p", 2, gpu_link="NVLINK")])
    [planned] = make_plan(load([("input.json", manifests)], Settings(offline=False))).pods
    assert "gpu-link NVLINK, as the device plugin chooses the GPUs there, not Berth" in planned.reason


def test_small_pods_fill_one_node_first():
    assert set(nodes_of(plan(*racks(3), *(pod(f"p{n}", 1) for n in range(8))))) == {"a0-0"}


def test_a_tie_between_nodes_goes_to_the_fuller_subblock():
    assert plan(*racks(2, 2), pod("x", 8, on="a1-0"), pod("p", 1))["p"].node == "a1-1"


def test_a_cpu_pod_keeps_off_gpu_nodes():
    assert plan(node("a"), node("z", 0), pod("p", cpu=1))["p"].node == "z"


def test_a_share_takes_its_card_from_whole_gpu_pods():
    planned = plan(node("n", 1, mib=40960), pod("a", gpu_memory="20Gi"), pod("whole", 1), pod("b", gpu_memory="20Gi"))
    assert nodes_of(planned) == ["n", None, "n"]


def test_shares_do_not_pool_across_cards():
    planned = plan(node("n", 2, mib=40960), *(pod(name, gpu_memory="25Gi") for name in "abc"))
    assert [each.gpus for each in planned.values()] == [(0,), (1,), ()]
    assert "needs 25Gi, at most 15Gi free, on n" in planned["c"].reason


def test_a_share_goes_to_the_card_that_is_already_shared():
    planned = plan(*racks(2), pod("x", on="a0-1", gpu_memory="10Gi", devices=5), pod("p", gpu_memory="10Gi"))["p"]
    assert (planned.node, planned.gpus) == ("a0-1", (5,))


def test_a_small_share_leaves_the_large_card():
    cluster = [node("a-large", 1), node("small", 1, model="T4", mib=15360)]
    assert nodes_of(plan(*cluster, pod("p", gpu_memory="8Gi"), pod("q", gpu_memory="80GB"))) == [
        "small",
        "a-large",
    ]


def test_a_share_too_big_for_any_card_is_told_the_largest():
    reason = plan(node("n", 1), node("t", 1, model="T4", mib=15360), pod("p", gpu_memory="80Gi"))["p"].reason
    assert reason == "No card can hold gpu-memory 80Gi: the largest is NVIDIA-H100-80GB-HBM3 with 81559Mi, on n."


@pytest.mark.parametrize("record", [{}, {"devices": "0,0"}, {"devices": "7,9"}, {"devices": "1"}, {"devices": "x"}])
def test_gpus_at_unknown_indices_are_still_counted(record):
    planned = plan(node("n", 4), pod("x", 2, on="n", **record), pod("three", 3), pod("two", 2))
    assert nodes_of(planned) == [None, "n"]


def test_two_pods_that_claim_one_gpu_count_twice():
    running = [pod(name, 1, on="n", devices=0) for name in "xy"]
    assert plan(node("n", 2), *running, pod("p", 1))["p"].node is None


def test_priority_comes_before_input_order():
    urgent = {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": "urgent"},
        "value": 9,
    }
    planned = plan(node("n"), pod("first", 8), pod("second", 8, spec={"priorityClassName": "urgent"}), urgent)
    assert nodes_of(planned) == [None, "n"]


def test_a_level_can_be_named_by_its_label():
    assert not any(nodes_of(plan(*racks(1, block="a"), *racks(1, block="b"), job("j", 2, 8, require_topology=BLOCK))))
