"""Cells, borrowing and reclaim, case by case."""

import random
from itertools import product

import pytest

from benchmarks.engine_speed import cluster, gang_of, role
from berth.engine.cycle.decisions import Cause
from berth.model.tenant import Guarantee, Tenant
from tests.build import cell, node, pod, racks, team
from tests.world import World, fleet, on


def status(world, name):
    return world.cluster.tenants.status(name)


def test_scattered_borrowers_cannot_keep_an_owner_from_its_whole_nodes():
    world = World(*fleet(2, 2), team("a", cell(8)), team("b", cell(16, "subblock")))
    for number, host in enumerate(["a0-0", "a0-1", "a1-0", "a1-1"]):
        world.submit(f"a{number}", namespace="a", spec=on(host))
    world.submit("big", 2, 8, namespace="b", require_topology="subblock")
    assert "must first terminate" in world.why("big")
    world.let_victims_go()
    assert world.guaranteed("big")
    assert sorted(world.victims()) == ["a2", "a3"]
    assert world.guaranteed("a0")


def test_an_idle_cell_moves_rather_than_evict():
    for busy in ("a0-0", "a1-0"):
        world = World(*fleet(2, 2), team("a", cell(16, "subblock")), team("b", cell(16, "subblock")))
        world.submit("guest", namespace="other", spec=on(busy))
        world.submit("own", 2, 8, namespace="a")
        assert world.guaranteed("own")
        assert (world.victims(), status(world, "b").unseated) == ([], 0)


def test_a_seat_slides_along_its_node_rather_than_evict():
    world = World(*fleet(1), team("a", cell(4, "node")))
    world.submit("first", namespace="a")
    seat = next(world.cluster.engine._seat_map.seats("a"))
    taken = world.cluster.pods.assignment("first-0").gpus
    rest = ",".join(str(gpu) for gpu in seat.gpus if gpu not in taken)
    world.apply(pod("guest", 3, on="a0-0", devices=rest, namespace="other"))
    world.submit("second", 1, 3, namespace="a")
    assert world.guaranteed("second")
    assert world.victims() == []


def test_reclaim_goes_where_it_costs_the_fewest_pods():
    for cheap in ("a0-0", "a0-1", "a0-2"):
        world = World(*fleet(3), team("a", cell(8, "node")))
        for host in ("a0-0", "a0-1", "a0-2"):
            world.submit(host, 1 if host == cheap else 4, 2, namespace="other", spec=on(host))
        world.submit("own", 1, 8, namespace="a")
        assert world.victims() == [cheap]


def test_reclaim_takes_only_the_victims_it_needs_and_takes_them_whole():
    world = World(*fleet(1), team("a", cell(8)))
    world.submit("pair", 2, 3, namespace="other")
    world.submit("one", 1, 2, namespace="other")
    world.submit("own", 1, 5, namespace="a")
    assert [each.uids for each in world.evictions] == [("pair-0", "pair-1")]


def test_a_borrower_keeps_out_of_an_occupied_seat():
    world = World(*fleet(2), team("a", cell(8)))
    world.submit("own", namespace="a")
    world.submit("guest", namespace="other")
    assert world.nodes("guest") != world.nodes("own")


def test_small_jobs_spare_the_cell_that_has_a_shape():
    world = World(*fleet(2, 2), team("a", cell(16, "subblock"), cell(8, "node")))
    world.submit("small", namespace="a")
    world.submit("wide", 2, 8, namespace="a", require_topology="subblock")
    assert world.guaranteed("small")
    assert world.guaranteed("wide")


def test_a_gang_spans_cells_and_is_still_tight():
    world = World(*fleet(1, 1, 3), team("a", cell(8, "node", 3)))
    world.submit("g", 3, 8, namespace="a")
    assert world.guaranteed("g")
    assert world.nodes("g") == ["a2-0", "a2-1", "a2-2"]


def test_a_cell_follows_a_node_selector():
    world = World(*fleet(3), team("a", cell(8)))
    world.submit("g", namespace="a", spec=on("a0-2"), capacity="guaranteed")
    assert (world.nodes("g"), world.guaranteed("g")) == (["a0-2"], True)


def test_a_borrower_is_promoted_where_it_stands():
    world = World(*fleet(2), team("a", cell(8)))
    world.submit("first", 1, 8, namespace="a")
    world.submit("second", 1, 8, namespace="a")
    assert (world.runs("second"), world.guaranteed("second")) == (True, False)
    world.finish("first")
    assert world.guaranteed("second")


def test_capacity():
    world = World(*fleet(3), team("a", cell(8)))
    world.submit("modest", 1, 8, namespace="a", capacity="borrowed")
    world.submit("first", 1, 8, namespace="a")
    world.submit("proud", 1, 8, namespace="a", capacity="guaranteed")
    assert [world.guaranteed("modest"), world.guaranteed("first"), world.runs("proud")] == [False, True, False]
    assert "does not fit the free cells of a" in world.why("proud")


def test_a_borrowing_limit_counts_shares_too():
    world = World(*fleet(1), team("a", borrowing={"limits": {"H100": 1}}))
    for name in "pqr":
        world.submit(name, gpus=0, gpu_memory="40Gi", namespace="a")
    assert [world.runs(name) for name in "pqr"] == [True, True, False]
    assert "limit is 1 H100: 1 are borrowed and it needs 0.5" in world.why("r")


def test_idle_devices_are_lent_by_weight():
    teams = team("a", borrowing={"weight": 3}), team("b", borrowing={"weight": 1})
    world = World(*teams, *(pod(f"{name}{n}", 1, namespace=name) for name in "ab" for n in range(8)))
    world.apply(*fleet(1))
    assert (status(world, "a").borrowed, status(world, "b").borrowed) == (6, 2)


def test_no_mix_takes_the_cpu_of_anothers_cell():
    world = World(*fleet(1, cpu=64), team("a", cell(4)), team("b", cell(4)))
    world.submit("within", cpu=32, namespace="a")
    world.submit("greedy", cpu=30, namespace="a")
    assert (world.runs("greedy"), world.guaranteed("greedy")) == (True, False)
    world.submit("own", 1, 4, cpu=32, namespace="b")
    world.let_victims_go()
    assert (world.guaranteed("own"), world.victims()) == (True, ["greedy"])


def test_a_daemon_is_not_part_of_any_cell():
    daemon = pod("daemon", cpu=8, on="a0-0")
    daemon["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": "d"}]
    world = World(*fleet(1, cpu=64), daemon, team("a", cell(4)))
    world.submit("over", cpu=29, namespace="a", capacity="guaranteed")
    world.submit("exact", cpu=28, namespace="a")
    assert (world.runs("over"), world.guaranteed("exact"), status(world, "a").problems) == (False, True, [])


def test_a_launcher_on_a_cpu_node_needs_no_cell():
    world = World(*fleet(1, cpu=64), node("cpu", 0), team("a", cell(8)))
    gang = {"gang": "g", "gang_size": 2, "namespace": "a"}
    world.apply(pod("g-0", cpu=8, **gang), pod("g-1", 8, cpu=64, **gang))
    assert (world.nodes("g"), world.guaranteed("g")) == (["cpu", "a0-0"], True)


@pytest.mark.parametrize("use", [{"gpus": 8}, {"cpu": 40}])
def test_a_cell_moves_from_another_schedulers_pod_or_is_reported_short(use):
    world = World(*fleet(2), team("a", cell(8)))
    foreign = {"spec": {"schedulerName": "other"}, **use}
    world.apply(pod("x", on="a0-0", **foreign))
    assert ([seat.node for seat in world.cluster.engine._seat_map.seats("a")], status(world, "a").problems) == (
        ["a0-1"],
        [],
    )
    world.apply(pod("y", on="a0-1", **foreign))
    world.submit("own", 1, 8, cpu=64, namespace="a")
    assert (world.runs("own"), world.victims()) == (False, [])
    assert "8 H100 is short" in status(world, "a").message


def test_an_occupied_cell_is_mended_only_within_its_domain():
    world = World(*fleet(2, 2), team("a", cell(16, "subblock")))
    world.submit("own", 1, 8, namespace="a")
    (host,) = world.nodes("own")
    world.delete("Node", host[:-1] + ("1" if host.endswith("0") else "0"))
    assert (world.guaranteed("own"), status(world, "a").unseated) == (True, 8)
    world.finish("own")
    assert status(world, "a").unseated == 0


def test_a_terminating_pod_keeps_its_place_in_a_degraded_seat_that_is_still_in_use():
    host, inventory = fleet(1)
    world = World(host, inventory, team("a", cell(8)))
    world.submit("stays", namespace="a")
    world.submit("goes", namespace="a")
    world.objects["Pod", "goes-0"]["metadata"]["deletionTimestamp"] = world.stamp()
    world.apply(world.objects["Pod", "goes-0"])
    world.apply(inventory | {"spec": inventory["spec"] | {"devices": inventory["spec"]["devices"][1:]}})
    assert (status(world, "a").used, status(world, "a").unseated) == (2, 1)


def test_a_degraded_cell_has_first_claim_and_takes_from_nobody():
    world = World(*fleet(3), team("a", cell(16)), team("b", cell(8)))
    world.submit("own", 1, 8, namespace="a")
    lost = next(seat.node for seat in world.cluster.engine._seat_map.seats("a") if not seat.users)
    world.delete("Node", lost)
    world.apply(team("c", cell(8)))
    assert [status(world, name).unseated for name in "abc"] == [8, 0, 8]
    world.apply(node("new", at="a/0"))
    assert [status(world, name).unseated for name in "abc"] == [0, 0, 8]


def test_a_cordon_demotes_nobody_even_across_a_restart():
    world = World(*fleet(2), team("a", cell(8)))
    world.submit("own", 1, 2, namespace="a")
    world.apply(node(world.nodes("own")[0], at="a/0", unschedulable=True))
    world.restart()
    assert (world.guaranteed("own"), status(world, "a").unseated) == (True, 6)


def test_seats_avoid_spot_and_tainted_nodes_unless_allowed():
    gpu_taint = {"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}
    spot = node("spot", labels={"cloud.google.com/gke-spot": "true"})
    nodes = [spot, node("tainted", taints=[{"key": "k", "effect": "NoSchedule"}]), node("usual", taints=[gpu_taint])]
    assert status(World(*nodes, team("a", cell(8, count=3))), "a").unseated == 16
    allowing = cell(8), cell(8, tolerations=[{"key": "k"}]), cell(8, nodeSelector=spot["metadata"]["labels"])
    assert status(World(*nodes, team("a", *allowing)), "a").unseated == 0


def test_a_cell_is_made_of_nodes_of_mixed_sizes():
    assert status(World(node("p", 8), node("q", 4), node("r", 4), node("s", 2), team("a", cell(18))), "a").unseated == 0


def test_a_restart_keeps_standings_that_age_would_reverse():
    world = World(*fleet(2), team("a", cell(8)))
    world.submit("old", 1, 8, namespace="a")
    world.wait(60)
    world.submit("young", 1, 8, namespace="a")
    world.objects["Pod", "young-0"]["spec"]["priority"] = 9
    world.restart()
    assert (world.guaranteed("old"), world.guaranteed("young")) == (True, False)


def test_work_from_before_the_virtual_cluster_is_adopted_by_priority_then_age():
    world = World(*fleet(3))
    for name, priority in (("z-old", 0), ("young", 0), ("urgent", 1)):
        world.submit(name, 1, 8, priority, namespace="a")
        world.wait(60)
    world.apply(team("a", cell(8, "node", 2)))
    assert [world.guaranteed(name) for name in ("z-old", "young", "urgent")] == [True, False, True]


def test_seating_every_cell_outranks_adoption():
    world = World(*fleet(2, 1))
    world.submit("squatter", namespace="a", spec=on("a0-0"))
    world.apply(team("a", cell(8)), team("b", cell(16, "subblock")))
    assert (world.guaranteed("squatter"), status(world, "b").unseated) == (False, 0)


def test_edits_and_deletion_evict_nothing():
    world = World(*fleet(2), team("a", cell(16)))
    for name in "pq":
        world.submit(name, 1, 8, namespace="a")
    world.apply(team("a", cell(8, "node")))
    assert sorted(map(world.guaranteed, "pq")) == [False, True]
    world.delete("VirtualCluster", "a")
    assert (world.evictions, world.runs("p"), world.runs("q")) == ([], True, True)


def test_a_higher_priority_gets_the_cells_and_the_lower_runs_on_if_it_can():
    world = World(*fleet(2), team("a", cell(8)))
    world.submit("low", 1, 8, namespace="a")
    world.submit("high", 1, 8, 1, namespace="a")
    assert (world.guaranteed("high"), world.guaranteed("low"), world.victims()) == (True, False, [])
    world.submit("higher", 1, 8, 2, namespace="a")
    world.let_victims_go()
    assert world.guaranteed("higher")
    assert world.victims() == ["low"]


def test_priority_never_evicts_another_tenants_guaranteed_work():
    world = World(*fleet(1), team("a", cell(8)), team("b"))
    world.submit("own", 1, 8, namespace="a")
    world.submit("urgent", 1, 8, 1000, namespace="b")
    assert world.victims() == []


@pytest.mark.parametrize(("settings", "spec"), [({"evicts": False}, {}), ({}, {"preemptionPolicy": "Never"})])
def test_an_owner_that_may_not_evict_gets_its_devices_as_they_free(settings, spec):
    world = World(*fleet(1), team("a", cell(8)), **settings)
    world.submit("guest", namespace="other")
    world.submit("own", 1, 8, namespace="a", spec=spec)
    world.submit("late", namespace="other")
    assert "Borrowers are using its cells" in world.why("own")
    world.finish("guest")
    assert (world.guaranteed("own"), world.runs("late"), world.victims()) == (True, False, [])


def test_a_borrower_that_is_slow_to_terminate_is_hurried():
    world = World(*fleet(1), team("a", cell(8)))
    slow = pod("slow", 8, on="a0-0", namespace="other")
    slow["metadata"]["deletionTimestamp"] = world.stamp()
    world.apply(slow)
    world.submit("own", namespace="a")
    assert [(each.uids, each.cause) for each in world.evictions] == [(("slow",), Cause.HURRY)]


def test_a_resource_without_a_guarantee_blocks_nothing():
    world = World(node("n", more={"example.com/rdma": "1"}), team("a", cell(2)))
    asking = pod("g-0", 2, cpu=4, memory="16Gi", namespace="a")
    asking["spec"]["containers"][0]["resources"]["limits"] |= {"example.com/rdma": "1"}
    world.apply(asking)
    assert world.guaranteed("g")


@pytest.mark.parametrize("seed", range(150))
def test_cells_are_seated_on_an_irregular_tree_whenever_they_can_be(seed):
    rng = random.Random(seed)
    sizes, wanted = [rng.randint(2, 7) for _ in range(3)], []
    while sum(wanted) < sum(sizes) - 2 and len(wanted) < 7:
        wanted.append(rng.randint(2, 4))
    world = World(*racks(*sizes))
    for number, nodes in enumerate(wanted):
        world.apply(team(f"t{number}", cell(8 * nodes, "subblock")))
    possible = any(
        all(sum(n for n, rack in zip(wanted, choice, strict=True) if rack == r) <= size for r, size in enumerate(sizes))
        for choice in product(range(3), repeat=len(wanted))
    )
    assert all(status(world, name).unseated == 0 for name in world.cluster.tenants.items) == possible


@pytest.mark.parametrize("poorer", [[node("z", cpu=32)], [node("y", 4), node("z", 4)]])
def test_no_tenant_pushes_anothers_cell_onto_a_worse_seat(poorer):
    world = World(node("n"), team("a", cell(8)))
    world.apply(*poorer, team("b", cell(8)))
    world.submit("pinned", namespace="b", spec=on("n"))
    world.submit("own", 1, 8, cpu=64, namespace="a")
    world.let_victims_go()
    assert world.guaranteed("own")


def test_nor_onto_a_crowded_one():
    foreign = pod("x", cpu=40, on="z", spec={"schedulerName": "other"})
    world = World(node("n"), node("z"), foreign, team("a", cell(8)), team("b", cell(8)))
    world.submit("greedy", cpu=30, namespace="b")
    world.submit("own", 1, 8, cpu=64, namespace="a")
    world.let_victims_go()
    assert world.guaranteed("own")


@pytest.mark.parametrize("gpus", [8, 64])
def test_an_edited_cell_keeps_its_work_and_its_place_ahead_of_the_unseated(gpus):
    world = World(*fleet(2), team("old"), team("a", cell(16)))
    world.submit("own", 1, 8, namespace="a")
    world.apply(team("old", cell(16)), team("a", cell(gpus)))
    assert (world.guaranteed("own"), status(world, "old").unseated) == (True, 16)
    assert (status(world, "a").guaranteed, status(world, "a").unseated) == (gpus, max(0, gpus - 16))


def test_a_seated_cell_beats_an_unseated_one_across_a_restart():
    world = World(*fleet(1), team("old"))
    world.wait(60)
    world.apply(team("new", cell(8)))
    world.apply(team("old", cell(8)) | {"metadata": world.objects["VirtualCluster", "old"]["metadata"]})
    world.restart()
    assert (status(world, "new").unseated, status(world, "old").unseated) == (0, 8)


def test_a_cell_carries_its_part_of_the_network_cards():
    world = World(node("n", more={"example.com/rdma": "8"}), team("a", cell(4)))
    asking = pod("g-0", 1, namespace="a")
    asking["spec"]["containers"][0]["resources"]["limits"] |= {"example.com/rdma": "8"}
    world.apply(asking)
    assert not world.guaranteed("g")


def test_a_gang_is_tight_among_partly_used_seats():
    running = [
        pod(f"x{host}", 4 + 4 * (host in ("a0-1", "a0-2")), on=host, namespace="a")
        for host in ("a0-0", "a0-1", "a0-2", "a1-0", "a1-1", "a1-2")
    ]
    world = World(*fleet(3, 3), *running, team("a", cell(48, "block")))
    world.submit("g", 3, 4, namespace="a")
    assert (world.nodes("g"), world.guaranteed("g")) == (["a1-0", "a1-1", "a1-2"], True)


def test_an_owner_opens_its_cell_away_from_borrowers_that_it_would_evict_later():
    for busy in ("a0-0", "a0-1"):
        world = World(*fleet(2), team("a", cell(8)))
        world.submit("guest", namespace="other", spec=on(busy))
        for number in range(8):
            world.submit(f"own{number}", namespace="a")
        assert world.victims() == []


def test_a_borrower_that_shrinks_by_a_whole_node_is_promoted_once_it_fits():
    engine = cluster(3)
    engine.put_tenant(Tenant("a", (Guarantee("two", 16, ("H100",)),)))
    engine.put_gang(gang_of("three", role(3, 8), "a"))
    (start,) = engine.decide()
    assert engine.borrows(start.assignments[0])
    engine.release(start.assignments[-1].uid)
    engine.decide()
    assert not engine.borrows(start.assignments[0])
