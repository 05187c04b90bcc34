"""A node has one of each port, however many teams' cells are on it."""

from tests.build import cell, container, team
from tests.world import World, fleet

TEAMS = team("a", cell(4, "node")), team("b", cell(4, "node"))


def serve(world, name, tenant, gpus=2):
    main = container("main", gpus, ports=[{"containerPort": 80, "hostPort": 8080}])
    world.submit(name, gpus=gpus, namespace=tenant, spec={"containers": [main]})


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


def test_two_teams_that_reclaim_at_once_are_not_both_given_the_port():
    world = World(*fleet(1), *TEAMS)
    world.submit("borrower", gpus=8, namespace="none")
    serve(world, "first", "a")
    serve(world, "second", "b")
    world.let_victims_go()
    assert (world.nodes("first"), world.nodes("second")) == (["a0-0"], [None])
