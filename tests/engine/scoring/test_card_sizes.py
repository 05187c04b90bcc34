"""A small share takes the smaller card, and leaves the larger to a share that fits nowhere else."""

import pytest

from tests.build import node, plan, pod, team


def mixed(name, *mebibytes):
    cards = "".join(f"GPU-{n},10,{size},NVIDIA-M{size},true:" for n, size in enumerate(mebibytes))
    manifest = node(name, 0, more={"volcano.sh/vgpu-number": str(10 * len(mebibytes))})
    manifest["metadata"]["annotations"] = {"volcano.sh/node-vgpu-register": cards}
    return manifest


def share(name, mebibytes, **options):
    return pod(name, gpu_memory=f"{mebibytes}Mi", **options)


def place(planned):
    return planned.node, planned.gpus


@pytest.mark.parametrize(
    "teams",
    [(), (team("default", {"gpus": 2}),), (team("other", {"gpus": 2}),)],
    ids=["no teams", "in its cells", "borrowing"],
)
@pytest.mark.parametrize("size", [1000, 9000, 12_000, 15_000])
@pytest.mark.parametrize("later", [(), (23_500,), (8000, 3000)], ids=str)
@pytest.mark.parametrize(
    ("nodes", "smaller"),
    [([mixed("a", 24_000, 16_000)], ("a", (1,))), ([mixed("a", 24_000), mixed("b", 16_000)], ("b", (0,)))],
    ids=["one node", "two nodes"],
)
def test_a_share_takes_the_smallest_idle_card_that_holds_it(nodes, smaller, later, size, teams):
    planned = plan(*nodes, *teams, share("first", size), *(share(f"later{each}", each) for each in later))
    assert place(planned["first"]) == smaller
    assert all(each.node for each in planned.values())


def test_a_small_card_is_found_on_a_node_that_also_has_large_ones():
    planned = plan(
        mixed("a", 24_000), mixed("b", 24_000, 8000), share("small", 7500), *(share(n, 23_000) for n in "xy")
    )
    assert place(planned["small"]) == ("b", (1,))
    assert all(each.node for each in planned.values())


@pytest.mark.parametrize("nodes", [[mixed("a", 24_000, 8000)], [mixed("a", 24_000), mixed("b", 8000)]])
@pytest.mark.parametrize(("used", "on_the_large_card"), [(500, False), (17_000, True)])
def test_a_large_card_in_use_is_taken_only_if_it_is_the_snugger_fit(nodes, used, on_the_large_card):
    planned = plan(*nodes, share("running", used, on="a", devices=0), share("new", 7000))
    assert (place(planned["new"]) == ("a", (0,))) == on_the_large_card


def test_a_share_leaves_a_small_card_to_the_pods_that_need_its_type():
    planned = plan(
        mixed("a", 24_000), mixed("b", 20_000), share("any", 11_000), share("picky", 11_000, gpu_type="M20000")
    )
    assert [planned[name].node for name in ("any", "picky")] == ["a", "b"]
