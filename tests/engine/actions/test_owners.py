"""An owner evicts only when nothing else will do, and then wherever its gang can run."""

import pytest

from berth.engine.actions.borrow import BorrowAction
from tests.build import cell, node, pod, team
from tests.world import World, fleet, on, with_agent

HOUR = 3600


def beside_a_guest(*manifests):
    """Team a runs on half of a node, and a guest borrows the other half."""
    world = World(*manifests)
    world.submit("first", 1, 4, namespace="a")
    world.submit("guest", 1, 4, spec=on(world.nodes("first")[0]))
    assert (world.guaranteed("first"), world.runs("guest")) == (True, True)
    return world


@pytest.mark.parametrize("promised", [8, 16])
def test_an_owner_takes_an_idle_node_whether_it_is_a_seat_or_unpromised(promised):
    world = beside_a_guest(*fleet(2), team("a", cell(promised)))
    world.submit("second", 1, 4, namespace="a")
    assert (world.guaranteed("second"), world.victims()) == (True, [])


def test_shares_take_an_unpromised_node_too_and_keep_it_through_a_restart():
    world = beside_a_guest(*fleet(2), team("a", cell(8)))
    world.submit("shares", 8, 1, namespace="a", gpu_memory="40Gi")
    world.restart()
    assert (world.guaranteed("shares"), world.victims()) == (True, [])


def test_a_pod_without_gpus_borrows_idle_cpu_before_it_evicts():
    world = World(node("one", 8, cpu=16), node("two", 8, cpu=16), team("a", cell(8)))
    world.submit("first", 1, 4, cpu=1, namespace="a")
    world.submit("guest", 1, 4, cpu=15, spec=on(world.nodes("first")[0]))
    world.submit("prep", 1, 0, cpu=8, namespace="a")
    assert (world.runs("prep"), world.victims()) == (True, [])


def test_work_on_unpromised_devices_counts_against_the_teams_number():
    world = beside_a_guest(*fleet(2), team("a", cell(8)))
    world.submit("second", 1, 4, namespace="a")
    world.submit("third", namespace="a")
    assert (world.runs("third"), world.guaranteed("third")) == (True, False)
    assert world.cluster.tenants.status("a").used == 8


@pytest.mark.parametrize("agent", [True, False])
def test_work_on_unpromised_devices_stays_guaranteed_through_a_restart(agent):
    nodes = [each for each in fleet(2) if agent or each["kind"] == "Node"]
    world = beside_a_guest(*nodes, team("a", cell(8)))
    world.submit("second", 1, 4, namespace="a")
    world.restart()
    assert (world.guaranteed("first"), world.guaranteed("second"), world.victims()) == (True, True, [])


def test_a_later_guarantee_does_not_evict_work_on_unpromised_devices():
    world = beside_a_guest(*fleet(2), team("a", cell(8)))
    world.submit("second", 1, 4, namespace="a")
    world.apply(team("b", cell(8, "node")))
    world.submit("theirs", 1, 8, namespace="b")
    assert (world.guaranteed("second"), world.victims()) == (True, [])
    world.finish("first")
    world.let_victims_go()
    assert (world.guaranteed("second"), world.guaranteed("theirs")) == (True, True)


def test_an_owner_takes_neither_another_teams_devices_nor_another_type():
    other_type = node("v100", 8, model="Tesla-V100-SXM2-16GB")
    world = beside_a_guest(*fleet(2), other_type, team("a", cell(8)), team("b", cell(8)))
    world.submit("second", 1, 4, namespace="a")
    assert world.victims() == ["guest"]


def test_an_owner_evicts_young_work_on_unpromised_devices_before_old_work_in_its_seat():
    world = beside_a_guest(*fleet(2), team("a", cell(8)))
    world.wait(24 * HOUR)
    world.submit("young", 1, 8)
    world.submit("second", 1, 4, namespace="a")
    world.let_victims_go()
    assert (world.guaranteed("second"), world.victims()) == (True, ["young"])


@pytest.mark.parametrize("busy", ["a0-1", "a1-1"])
def test_a_shaped_cell_is_opened_where_least_is_borrowed(busy):
    world = World(*fleet(2, 2), team("a", cell(16, "subblock")))
    world.submit("guest", 1, 8, spec=on(busy))
    for name in ("first", "second"):
        world.submit(name, 1, 8, namespace="a")
    assert (world.guaranteed("second"), world.victims()) == (True, [])


def test_a_borrower_keeps_out_of_a_pinned_cells_domain():
    world = World(*fleet(2, 4), team("a", cell(16, "subblock")))
    world.submit("first", 1, 8, namespace="a", spec=on("a0-0"))
    world.submit("guest", 1, 8)
    assert world.nodes("guest")[0].startswith("a1")


def test_a_borrower_goes_to_the_owner_with_the_most_clear_seats():
    world = World(*fleet(2, 4), team("a", cell(16, "subblock")), team("b", cell(32, "subblock")))
    for name in "ab":
        world.submit(name, 1, 8, namespace=name)
    world.submit("guest", 1, 8)
    assert world.nodes("guest")[0].startswith("a1")


def waiting_for_its_cells(**options):
    world = World(
        *fleet(32, 8, 8, 8), team("a", cell(256, "subblock")), *(team(name, cell(64, "subblock")) for name in "bcd")
    )
    for name in "abcd":
        world.submit(f"notebook-{name}", namespace=name)
    world.submit("large", 32, 8, namespace="a", **options)
    assert world.why("large").startswith("It waits for its team's cells")
    return world


@pytest.mark.parametrize("owner", ["DaemonSet", "ReplicaSet"])
def test_a_gang_borrows_once_another_schedulers_pod_leaves_its_cells_too_small(owner):
    world = waiting_for_its_cells(cpu=60)
    other = pod("other", cpu=8, on=world.nodes("notebook-a")[0], spec={"schedulerName": "default-scheduler"})
    other["metadata"]["ownerReferences"] = [{"kind": owner, "name": "d"}]
    world.apply(other)
    assert (world.runs("large"), world.guaranteed("large")) == (True, False)


def test_nothing_is_remembered_of_a_deleted_teams_cells():
    world = waiting_for_its_cells()
    world.delete("VirtualCluster", "a")
    borrow = world.cluster.engine._scheduler.borrow
    assert (world.runs("large"), borrow.exposure._empty_cells, borrow.waiting_for_cells({"a"})) == (True, {}, [])


def test_a_gang_that_waits_for_its_cells_searches_again_only_when_other_nodes_have_room(monkeypatch):
    world = waiting_for_its_cells()
    world.submit("alone", 1, 8, namespace="b")
    world.submit("beside", namespace="b")
    world.finish("beside")
    world.submit("beside", namespace="b")
    searches, search = [], BorrowAction._free_places
    monkeypatch.setattr(BorrowAction, "_free_places", lambda *each: searches.append(each) or search(*each))
    world.finish("beside")
    assert not searches
    world.finish("alone")
    assert len(searches) == 1


def test_a_large_gang_waits_a_day_for_its_cells_before_it_borrows_from_several_pinned_ones():
    world = waiting_for_its_cells()
    world.wait(23 * HOUR)
    assert not world.runs("large")
    world.wait(HOUR)
    assert world.runs("large")


@pytest.mark.parametrize("wanted", ["a0-0", "a0-1"])
def test_an_idle_cell_is_reclaimed_behind_a_node_selector(wanted):
    world = World(*fleet(2), team("a", cell(8)))
    world.submit("guest", 1, 8, spec=on(wanted))
    world.submit("own", 1, 8, namespace="a", spec=on(wanted))
    world.let_victims_go()
    assert (world.guaranteed("own"), world.victims()) == (True, ["guest"])


def with_launcher(name, namespace, launcher_spec=()):
    gang = {"gang": name, "gang_size": 2, "namespace": namespace}
    return pod(f"{name}-0", 8, cpu=16, **gang), pod(f"{name}-1", cpu=4, spec=launcher_spec, **gang)


@pytest.mark.parametrize("launcher_spec", [(), on("cpu")])
def test_a_member_without_gpus_takes_the_room_that_a_victim_leaves(launcher_spec):
    world = World(*with_agent(node("gpu", 8, cpu=16)), node("cpu", 0, cpu=4), team("a", cell(8)))
    world.apply(*with_launcher("guest", "other"))
    world.apply(*with_launcher("own", "a", launcher_spec))
    world.let_victims_go()
    assert (world.guaranteed("own"), world.victims()) == (True, ["guest"])


def test_a_member_without_gpus_may_run_on_a_node_that_is_promised_to_nobody():
    world = World(node("one", 8, cpu=16), node("two", 8, cpu=16), team("a", cell(8)))
    world.submit("guest", 2, 8, cpu=1)
    world.apply(*with_launcher("own", "a"))
    world.let_victims_go()
    world.restart()
    assert (world.guaranteed("own"), sorted(world.nodes("own"))) == (True, ["one", "two"])


@pytest.mark.parametrize("guest_is_exclusive", [True, False])
@pytest.mark.parametrize("preemptor", [{"priority": 9}, {"namespace": "owner"}])
def test_a_gang_that_wants_a_domain_to_itself_can_evict(preemptor, guest_is_exclusive):
    nodes = fleet(2)
    key = next(label for label in nodes[0]["metadata"]["labels"] if label.endswith("subblock"))

    def exclusive(name):
        others = [{"key": "job", "operator": "Exists"}, {"key": "job", "operator": "NotIn", "values": [name]}]
        term = {"topologyKey": key, "labelSelector": {"matchExpressions": others}, "namespaceSelector": {}}
        return {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}

    world = World(*nodes, *[team("owner", cell(16, "subblock"))] * ("namespace" in preemptor))
    world.submit("guest", 2, 8, labels={"job": "guest"}, spec=exclusive("guest") if guest_is_exclusive else ())
    world.submit("own", 2, 8, labels={"job": "own"}, spec=exclusive("own"), **preemptor)
    world.let_victims_go()
    assert (world.runs("own"), world.victims()) == (True, ["guest"])


def lender(gpus, limit):
    return team("serve", cell(gpus), lending={"limits": {"H100": limit}})


def test_others_borrow_only_up_to_the_lending_limit():
    world = World(*fleet(3), lender(24, 10))
    for number in range(12):
        world.submit(f"guest{number}")
    assert sum(world.runs(f"guest{number}") for number in range(12)) == 10
    assert world.why("guest11").endswith("kept back by the lending limit of serve.")
    world.submit("own", 14, 1, namespace="serve")
    assert (world.guaranteed("own"), world.victims()) == (True, [])


def test_a_lending_limit_on_a_type_that_the_team_lacks_is_reported():
    world = World(*fleet(1), team("serve", cell(8), lending={"limits": {"H10O": 0}}))
    assert "keeps nothing free for H10O" in world.cluster.tenants.status("serve").message


def test_a_lending_limit_binds_neither_its_own_team_nor_unpromised_devices():
    world = World(*fleet(3), lender(8, 0))
    world.submit("guest", 1, 8)
    world.submit("own", 2, 8, namespace="serve")
    assert (world.runs("guest"), world.runs("own")) == (True, True)


@pytest.mark.parametrize("taken", ["a0-0", "a0-1", "a0-2"])
def test_headroom_moves_off_work_that_was_there_first(taken):
    world = World(*fleet(3), pod("early-0", 8, on=taken, gang="early"), lender(8, 0))
    for name in ("second", "third"):
        world.submit(name, 1, 8)
    assert (world.runs("second"), world.runs("third")) == (True, False)


def test_another_owner_does_not_trade_its_borrowed_seat_for_the_headroom():
    world = World(*fleet(2), lender(8, 0), team("train", cell(8)))
    world.submit("guest", 1, 8)
    world.submit("own", 1, 8, namespace="train")
    assert world.victims() == ["guest"]


def test_unlike_pods_without_gpus_keep_off_a_gpu_node_though_it_would_hold_them_all():
    world = World(node("gpu", 8, cpu=64), node("one", 0, cpu=20), node("two", 0, cpu=20))
    world.apply(*(pod(f"prep-{n}", cpu=cpu, gang="prep", gang_size=2) for n, cpu in enumerate((15, 12))))
    assert sorted(world.nodes("prep")) == ["one", "two"]


def test_teams_that_borrow_only_cpu_share_one_gpu_node():
    world = World(*fleet(3), team("a"), team("b"))
    for name in "ab":
        world.submit(name, 1, 0, cpu=4, namespace=name)
    assert world.nodes("a") == world.nodes("b")
