"""Pods with no accelerator keep off accelerator nodes where they can, and are packed where they cannot."""

import pytest

from tests.build import cell, job, node, nodes_of, on_tpus, plan, pod, racks, team, tpu_slice

STANDINGS = pytest.mark.parametrize(
    "teams",
    [(), (team("default", cell(32)),), (team("default", cell(8)),), (team("other", cell(32)),)],
    ids=["no teams", "in its cells", "partly borrowing", "borrowing"],
)
TOLERANT = {"tolerations": [{"operator": "Exists"}]}


def loaders(number, cpu=10, **options):
    return [pod(f"loader{n}", cpu=cpu, **options) for n in range(number)]


def hosts(planned, prefix="loader"):
    return {each.node for name, each in planned.items() if name.startswith(prefix)}


@STANDINGS
@pytest.mark.parametrize(("small", "large"), [({"cpu": 10}, {"cpu": 58}), ({"memory": "90Gi"}, {"memory": "480Gi"})])
def test_they_share_a_node_and_leave_the_others_to_a_gang(teams, small, large):
    planned = plan(*racks(4), *teams, *(pod(f"loader{n}", **small) for n in range(5)), job("train", 3, 8, **large))
    assert len(hosts(planned)) == 1
    assert all(nodes_of(planned))


@STANDINGS
@pytest.mark.parametrize("mix", [[], [(1, 2)], [(1, 8)], [(1, 2), (1, 14), (2, 9)], [(4, 30), (8, 20)]], ids=str)
def test_they_are_packed_whatever_else_has_arrived(teams, mix):
    others = [pod(f"gpu{n}", gpus, cpu=cpu) for n, (gpus, cpu) in enumerate(mix)]
    assert len(hosts(plan(*racks(4), *teams, *loaders(5), *others))) == 1


@STANDINGS
def test_they_join_a_node_in_use_rather_than_spoil_one_that_a_gang_needs(teams):
    planned = plan(*racks(4), *teams, pod("notebook", 1, cpu=8), *loaders(4), job("train", 3, 8, cpu=58))
    assert hosts(planned) == {planned["notebook"].node}
    assert all(nodes_of(planned))


def test_they_take_a_node_with_cpu_to_spare_before_one_without():
    planned = plan(node("lean", cpu=64), node("rich", cpu=128), *loaders(3), job("train", 2, 8, cpu=58))
    assert hosts(planned) == {"rich"}
    assert all(nodes_of(planned))


def test_they_spoil_one_tpu_slice_and_no_more():
    train = job("train", 2, spec=on_tpus())
    train["spec"]["template"]["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "58"}
    planned = plan(*tpu_slice("s"), *tpu_slice("t"), *loaders(9, spec=TOLERANT), train)
    assert sorted(hosts(planned)) in (["s-0", "s-1"], ["t-0", "t-1"])
    assert all(nodes_of(planned))


@pytest.mark.parametrize("accelerators", [racks(2), tpu_slice("s")], ids=["GPU", "TPU"])
@pytest.mark.parametrize("work", [loaders(4, spec=TOLERANT), [job("loader", 4, cpu=10, spec=TOLERANT)]])
def test_they_spread_over_small_plain_nodes_rather_than_fit_on_one_with_accelerators(accelerators, work):
    plain = [node(f"plain{n}", 0, cpu=20) for n in range(2)]
    assert hosts(plan(*accelerators, *plain, *work)) == {"plain0", "plain1"}


def test_only_the_members_that_plain_nodes_cannot_hold_go_beside_accelerators():
    planned = plan(*racks(2), node("plain", 0, cpu=30), job("loader", 5, cpu=10))
    assert sorted(nodes_of(planned)) == ["a0-0"] * 2 + ["plain"] * 3


def test_a_gang_takes_nodes_whose_accelerators_are_in_use_before_an_idle_one():
    running = [pod(f"train{n}", 8, cpu=40, on=f"a0-{n}") for n in range(2)]
    assert hosts(plan(*racks(3), *running, job("loader", 4, cpu=10))) == {"a0-0", "a0-1"}
