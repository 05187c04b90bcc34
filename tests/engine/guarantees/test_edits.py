"""An edit replaces cells. Until it can, the old ones stay, whether or not the scheduler restarts."""

import pytest

from tests.build import cell, node, team
from tests.world import World, fleet, on


def status(world, name):
    return world.cluster.tenants.status(name)


def edit_while_stopped(world, manifest):
    name = manifest["metadata"]["name"]
    world.objects["VirtualCluster", name]["spec"] = manifest["spec"]
    world.restart()


def blocked_edit():
    """`a` has work on a lone node, and its new cell needs the sub-block in which `b` runs."""
    world = World(*fleet(2, 1, 1), team("a", cell(8)), team("b", cell(8)))
    world.submit("own", namespace="a", spec=on("a1-0"))
    world.submit("other", namespace="b", spec=on("a0-0"))
    world.apply(team("a", cell(16, "subblock")))
    return world


def test_a_replacement_that_was_delayed_waits_for_the_work_that_it_would_demote():
    world = blocked_edit()
    world.finish("other")
    world.restart()
    assert (world.guaranteed("own"), status(world, "a").unseated) == (True, 8)
    assert "waits for running work" in status(world, "a").message
    world.finish("own")
    assert (status(world, "a").unseated, status(world, "a").problems) == (0, [])


def test_new_nodes_bring_a_delayed_replacement_into_force():
    world = blocked_edit()
    world.apply(node("b0-0", at="b/0"), node("b0-1", at="b/0"))
    assert (world.guaranteed("own"), status(world, "a").unseated, world.victims()) == (False, 0, [])


def test_an_idle_cell_that_waits_to_be_replaced_outlasts_a_restart():
    world = World(*fleet(2), team("a", cell(8, "node", 2)), team("b", cell(8)))
    world.apply(team("a", cell(8, "node"), cell(64)))
    before = status(world, "a").unseated, status(world, "b").unseated
    world.restart()
    assert (status(world, "a").unseated, status(world, "b").unseated) == before == (56, 8)


@pytest.mark.parametrize(("gpus", "guaranteed"), [(24, [True, True]), (8, [False, True])])
def test_an_edit_made_while_the_scheduler_is_stopped_takes_effect(gpus, guaranteed):
    world = World(*fleet(3), team("a", cell(16)))
    for name in "pq":
        world.submit(name, 1, 8, namespace="a")
    edit_while_stopped(world, team("a", cell(gpus)))
    assert sorted(map(world.guaranteed, "pq")) == guaranteed
    assert (status(world, "a").guaranteed, status(world, "a").problems) == (gpus, [])


def test_work_in_the_old_cell_has_the_new_one_before_an_older_borrower():
    world = World(*fleet(2), team("a", cell(8)))
    world.submit("first", 1, 8, namespace="a")
    world.submit("old", 1, 8, namespace="a")
    world.wait(60)
    world.objects["Pod", "old-0"]["spec"]["priority"] = 9
    world.restart()
    world.apply(team("a", cell(8, "node")))
    assert (world.guaranteed("first"), world.guaranteed("old")) == (True, False)


def test_two_teams_can_swap_their_hardware():
    world = World(node("h"), node("l", model="L4"), team("a", cell(8)), team("b", cell(8, gpuType="L4")))
    world.apply(team("a", cell(8, gpuType="L4")))
    world.apply(team("b", cell(8)))
    assert status(world, "a").problems == status(world, "b").problems == []


def test_devices_that_one_replacement_frees_serve_another_at_once():
    nodes = node("h"), node("t", model="T4")
    world = World(*nodes, team("a", cell(8, gpuType="T4")), team("b", cell(8)))
    world.apply(team("a", cell(8)))
    world.apply(node("v", model="V100"), team("b", cell(8, gpuType="V100")))
    assert status(world, "a").problems == status(world, "b").problems == []


def test_a_cell_that_fits_is_seated_while_another_edit_of_its_team_waits():
    world = World(*fleet(3), team("a", cell(16)))
    world.apply(team("a", cell(64), cell(4, "node")))
    assert status(world, "a").unseated == 64 - 16


def test_undoing_an_edit_keeps_the_old_cell():
    world = blocked_edit()
    world.apply(team("a", cell(8)))
    assert (world.guaranteed("own"), status(world, "a").guaranteed, status(world, "a").problems) == (True, 8, [])
