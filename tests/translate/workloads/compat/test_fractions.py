"""A fraction of a card, as KAI, HAMi and Volcano ask for one."""

from dataclasses import replace

import pytest

from berth.model.quantity import GIB, MIB, parse_size
from tests.agents import IN_POOL, agent_node
from tests.build import cell, job, node, nodes_of, plan, pod, team
from tests.live import bound
from tests.world import World, fleet


def part(name, fraction, gpus=0, **options):
    manifest = pod(name, gpus, **options)
    manifest["metadata"]["annotations"]["gpu-fraction"] = str(fraction)
    return manifest


def mixed(*gibs):
    """A node with an agent, and a card of each size."""
    host, inventory = fleet(1, gpus=len(gibs))
    for device, gib in zip(inventory["spec"]["devices"], gibs, strict=True):
        device["capacity"]["memory"]["value"] = f"{gib}Gi"
    return host, inventory


def shares(world):
    annotations = [each["metadata"]["annotations"] for each in world.pods() if "nodeName" in each["spec"]]
    return sorted((each["berth.dev/gpus"], parse_size(each["berth.dev/gpu-memory"]) / GIB) for each in annotations)


def free(world):
    return [room.cards.free for room in world.cluster.engine.free_view.rooms]


@pytest.mark.parametrize("mib", [81559, 15109, 8192, 23028])
@pytest.mark.parametrize(("fraction", "fit"), [(0.5, 2), (0.33, 3), (0.1, 10), (0.34, 2), (0.01, 100)])
def test_fractions_fill_any_card_and_one_more_waits(mib, fraction, fit):
    planned = plan(node("n", 1, mib=mib), *(part(f"p{n}", fraction) for n in range(fit + 1)))
    assert nodes_of(planned).count("n") == fit


@pytest.mark.parametrize(
    "limits",
    [
        {"nvidia.com/gpu": "1", "nvidia.com/gpumem-percentage": "25"},
        {"volcano.sh/vgpu-number": "1", "volcano.sh/vgpu-memory-percentage": "25"},
    ],
)
def test_a_percentage_is_a_fraction(limits):
    request = job("j", 5, indexed=False)
    request["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] = limits
    assert nodes_of(plan(node("n", 1), request)).count("n") == 4


@pytest.mark.parametrize(("size", "fits"), [("40779Mi", True), ("40780Mi", False)])
def test_fractions_and_bytes_share_a_card(size, fits):
    assert all(nodes_of(plan(node("n", 1), part("a", 0.5), pod("b", gpu_memory=size)))) == fits


def test_a_fraction_is_of_whichever_card_it_gets_and_a_restart_changes_nothing():
    world = World(*mixed(16, 80))
    for name in "abcde":
        world.submit(name, gpus=0, fraction=0.5)
    for _ in range(2):
        assert shares(world) == [("0", 8), ("0", 8), ("1", 40), ("1", 40)]
        assert free(world) == [(0, 0)]
        world.restart()


def test_on_several_unlike_cards_it_is_of_the_smallest():
    world = World(*mixed(16, 80))
    world.submit("a", gpus=2, fraction=0.5)
    for _ in range(2):
        assert shares(world) == [("0,1", 8)]
        assert free(world) == [(8 * GIB, 72 * GIB)]
        world.restart()


def test_another_schedulers_fraction_leaves_the_rest_of_its_card():
    theirs = part("theirs", 0.75, on="n", spec={"schedulerName": "kai-scheduler"})
    planned = plan(node("n", 1), theirs, part("a", 0.25), part("b", 0.25))
    assert [planned[name].node for name in "ab"] == ["n", None]


def test_a_gpu_limit_without_berths_record_is_a_whole_card():
    assert not plan(node("n", 1), part("theirs", 0.5, 1, on="n"), part("a", 0.25))["a"].node


def test_the_reason_is_in_parts_of_a_card():
    reason = plan(node("n", 1), part("a", 0.75), part("b", 0.5))["b"].reason
    assert "Needs 1 pod of 50% of 1 GPU" in reason
    assert "1 node ruled out by GPU memory (needs 50%, at most 25% free, on n)" in reason


@pytest.mark.parametrize("options", [{"model": "X1", "mib": 0}, {"labels": {"nvidia.com/gpu.replicas": "4"}}])
def test_a_card_without_a_size_takes_none(options):
    reason = plan(node("n", **options), part("a", 0.001))["a"].reason
    assert "ruled out by not stating a card size, which a GPU fraction needs" in reason


def test_a_stock_plugin_takes_none():
    world = World(node("n"))
    world.submit("a", fraction=0.5)
    assert "ruled out by having no Berth agent, which a GPU fraction needs" in world.why("a")


def test_fractions_are_packed_onto_one_card():
    planned = plan(node("a", 2), node("b", 2), *(part(f"p{n}", 0.25) for n in range(4)))
    assert len({(each.node, each.gpus) for each in planned.values()}) == 1


def test_a_cell_holds_its_worth_of_fractions_and_a_limit_counts_the_rest():
    world = World(*fleet(1), team("a", cell(1), borrowing={"limits": {"H100": 1}}))
    for name in "pqrst":
        world.submit(name, gpus=0, fraction=0.5, namespace="a")
    assert [world.guaranteed(name) for name in "pqrs"] == [True, True, False, False]
    assert "limit is 1 H100: 1 are borrowed and it needs 0.5" in world.why("t")


def test_a_fraction_evicts_no_more_than_it_needs():
    world = World(*mixed(80))
    for name in "abcd":
        world.submit(name, gpus=0, fraction=0.25)
    world.submit("urgent", gpus=0, fraction=0.5, priority=5)
    world.let_victims_go()
    assert len(world.victims()) == 2
    assert world.runs("urgent")


def test_a_pod_takes_over_the_fraction_that_was_booked_for_it():
    world = World(*mixed(80), part("a", 0.5))
    [assignment] = world.cluster.engine._cluster.assignments.values()
    asked = assignment.requirements.gpus._replace(memory=0, fraction=500_000)
    passed = world.cluster.engine.replace_placeholder("a", "b", replace(assignment.requirements, gpus=asked))
    assert passed.requirements == assignment.requirements


def test_the_pod_and_its_claim_carry_the_bytes(cluster):
    host, inventory = agent_node("n", 1)
    inventory["spec"]["devices"][0]["capacity"]["memory"]["value"] = "81559Mi"
    cluster.apply(host, inventory)
    cluster.start_webhook()
    cluster.start_berth()
    cluster.apply(*(part(name, 0.5, spec=IN_POOL) for name in "ab"))
    pods = cluster.wait(lambda: len(pods := bound(cluster)) == 2 and pods)
    configs = [claim["status"]["allocation"]["devices"]["config"][0] for claim in cluster.get("resourceclaims")]
    sizes = [each["metadata"]["annotations"]["berth.dev/gpu-memory"] for each in pods]
    sizes += [each["opaque"]["parameters"]["memory"] for each in configs]
    assert list(map(parse_size, sizes)) == [81559 * MIB // 2] * 4
