"""A node has one of each port, however many teams' cells are on it."""

import pytest

from tests.build import cell, container, team
from tests.world import World, fleet, on

TEAMS = team("a", cell(4, "node")), team("b", cell(4, "node"))


def serve(world, name, tenant, gpus=2, pods=1, spec=(), **options):
    main = container("main", gpus, ports=[{"containerPort": 80, "hostPort": 8080}])
    world.submit(name, pods, gpus, namespace=tenant, spec={"containers": [main], **dict(spec)}, **options)


def neighbours(spare_nodes=0):
    """Both cells are in use on one node, where team a has the port."""
    first, second, *spare = fleet(1 + spare_nodes)
    world = World(first, second, *TEAMS)
    serve(world, "first", "a")
    world.submit("busy", gpus=2, namespace="b")
    world.apply(*spare)
    return world


def test_an_idle_cell_leaves_the_node_where_another_team_has_its_port():
    first, second, *spare = fleet(2)
    world = World(first, second, *TEAMS)
    serve(world, "first", "a")
    world.apply(*spare)
    world.submit("borrower", gpus=8, namespace="none")
    serve(world, "second", "b")
    world.let_victims_go()
    assert (world.nodes("second"), world.guaranteed("second")) == (["a0-1"], True)


def test_a_cell_in_use_gets_the_port_on_unpromised_devices():
    world = neighbours(spare_nodes=1)
    serve(world, "second", "b")
    assert (world.nodes("second"), world.guaranteed("second")) == (["a0-1"], True)
    world.submit("beyond", gpus=1, namespace="b")
    assert not world.guaranteed("beyond")


def test_borrowers_on_those_devices_make_way():
    world = neighbours(spare_nodes=1)
    world.submit("borrower", gpus=8, namespace="none")
    serve(world, "second", "b")
    world.let_victims_go()
    assert world.victims() == ["borrower"]
    assert (world.nodes("second"), world.guaranteed("second")) == (["a0-1"], True)


def test_with_no_other_node_the_second_waits_for_the_port_and_evicts_nobody():
    world = neighbours()
    serve(world, "second", "b")
    assert "hostPort 8080" in world.why("second")
    assert not world.evictions
    world.finish("first")
    assert world.guaranteed("second")


def test_an_idle_cell_changes_places_with_another_teams_on_a_fully_promised_cluster():
    first, second, *other = fleet(2)
    world = World(first, second, *TEAMS)
    serve(world, "first", "a")
    world.apply(*other, team("c", cell(4, "node", 2)))
    serve(world, "second", "b")
    assert (world.nodes("second"), world.guaranteed("second")) == (["a0-1"], True)
    world.submit("third", 2, 4, namespace="c")
    assert (world.guaranteed("third"), world.evictions) == (True, [])


def beside_a_whole_node(*others):
    """Team b has all of a0-1, and a seat in use on a0-0, where team a has the port. Two GPUs there are unpromised."""
    nodes = fleet(3)
    world = World(*nodes[:4], team("a", cell(2, "node")), team("b", cell(12, "subblock")))
    serve(world, "first", "a", spec=on("a0-0"))
    world.submit("busy", gpus=2, namespace="b", spec=on("a0-0"))
    assert (world.guaranteed("first"), world.guaranteed("busy")) == (True, True)
    world.apply(*nodes[4:], *others)
    return world


@pytest.mark.parametrize("borrowers", [0, 2])
def test_only_the_member_whose_port_is_taken_leaves_its_seat_and_an_idle_cell_makes_way(borrowers):
    world = beside_a_whole_node(team("c", cell(2, "node", 4)))
    for number in range(borrowers):
        world.submit(f"borrower{number}", gpus=8, namespace="none")
    serve(world, "second", "b", pods=2, capacity="guaranteed")
    world.let_victims_go()
    assert (sorted(world.nodes("second")), len(world.victims())) == (["a0-1", "a0-2"], borrowers)
    world.restart()
    world.submit("third", 4, 2, namespace="c")
    assert all(map(world.guaranteed, ("first", "busy", "second", "third")))


def test_a_member_that_leaves_its_seat_keeps_to_the_domain_that_its_gang_requires():
    world = beside_a_whole_node()
    world.delete("Node", "a0-2")
    world.apply(*fleet(1, block="b"))
    serve(world, "second", "b", pods=2, capacity="guaranteed", require_topology="subblock")
    assert not world.runs("second")


def test_two_teams_that_reclaim_at_once_are_not_both_given_the_port():
    world = World(*fleet(1), *TEAMS)
    world.submit("borrower", gpus=8, namespace="none")
    serve(world, "first", "a")
    serve(world, "second", "b")
    world.let_victims_go()
    assert (world.nodes("first"), world.nodes("second")) == (["a0-0"], [None])
