"""Priority, holds and backfill."""

import pytest

from berth.engine.actions.victims import VictimSearch
from berth.engine.cycle.decisions import Cause
from berth.engine.placement import search
from tests.build import cell, pod, team
from tests.world import World, budget, fleet, on


@pytest.mark.parametrize("teams", [[], [team("default", cell(32))]])
def test_freed_room_accumulates_for_a_big_gang(teams):
    world = World(*fleet(4), *teams)
    small = [f"s{n}" for n in range(32)]
    for name in small:
        world.submit(name)
    world.submit("big", 4, 8)
    world.wait(601)
    assert "Room is held for it" in world.why("big")
    for name in small:
        world.submit(f"after-{name}")
        world.finish(name)
    world.let_victims_go()
    assert world.runs("big")
    assert not any(world.runs(f"after-{name}") for name in small)


def test_no_room_is_held_before_the_threshold_or_for_the_hopeless():
    world = World(*fleet(1))
    world.submit("first")
    world.submit("vast", 2, 8)
    world.wait(500)
    world.submit("whole", 1, 8)
    world.wait(500)
    world.submit("small")
    assert world.runs("small")


@pytest.mark.parametrize("teams", [[], [team("default", cell(8), borrowing={"limits": {"H100": 0}})]])
def test_only_work_that_ends_in_time_backfills(teams):
    world = World(*fleet(1), *teams)
    world.submit("running", max_runtime="1h")
    world.submit("big", 1, 8)
    world.wait(601)
    assert world.why("big").endswith("until 1970-01-12T14:46:40Z at most, and may end sooner.")
    for name, wishes in {"open": {}, "long": {"max_runtime": "50m"}, "short": {"max_runtime": "49m"}}.items():
        world.submit(name, **wishes)
    assert [world.runs(name) for name in ("open", "long", "short")] == [False, False, True]
    assert "held for a gang that is ahead" in world.why("open")
    world.wait(3000)
    assert [each.cause for each in world.evictions] == [Cause.OVERTIME] * 2
    world.let_victims_go()
    assert world.runs("big")


def test_a_hold_is_on_the_place_that_frees_soonest():
    world = World(*fleet(3))
    for host, hours in (("a0-0", 5), ("a0-1", 2), ("a0-2", 9)):
        world.submit(host, spec=on(host), max_runtime=f"{hours}h")
    world.submit("big", 1, 8)
    world.wait(601)
    assert "held for it on a0-1 " in world.why("big")


def test_a_hold_moves_to_a_node_that_frees_first():
    world = World(*fleet(3))
    for host in ("a0-0", "a0-1", "a0-2"):
        world.submit(host, spec=on(host))
    world.submit("big", 2, 8)
    world.wait(601)
    for host in ("a0-2", "a0-0"):
        world.finish(host)
        world.submit(f"after-{host}", spec=on(host))
    assert world.nodes("big") == ["a0-0", "a0-2"]


def test_a_hold_never_delays_another_tenants_guaranteed_gang():
    world = World(*fleet(1), team("a", cell(4)))
    world.submit("guest", namespace="other")
    world.submit("big", 1, 8, namespace="other")
    world.wait(601)
    world.submit("own", 1, 4, namespace="a")
    assert (world.guaranteed("own"), world.victims()) == (True, [])


def test_no_room_is_held_for_a_borrower_that_needs_an_owners_devices():
    world = World(*fleet(2), team("a", cell(8)))
    world.submit("own", namespace="a")
    world.submit("big", 2, 8, namespace="other")
    world.wait(601)
    world.submit("small", namespace="other")
    assert world.runs("small")


def test_a_started_gang_is_repaired_before_new_work():
    world = World(*fleet(2))
    world.submit("g", 2, 8)
    world.submit("new", 1, 8)
    world.apply(pod("g-2", 8, gang="g", gang_size=2))
    world.delete("Pod", "g-1")
    assert (world.runs("g"), world.runs("new")) == (True, False)


def test_only_the_victims_on_the_chosen_node_go():
    world = World(*fleet(2))
    world.submit("stays", 1, 4, 9, spec=on("a0-0"))
    world.submit("tried", 1, 4, spec=on("a0-0"))
    world.submit("goes", 2, 4, spec=on("a0-1"))
    world.submit("urgent", 1, 8, 5)
    assert world.victims() == ["goes"]


def test_nobody_is_evicted_unless_the_whole_gang_then_fits():
    world = World(*fleet(2))
    world.submit("stays", 1, 1, 9)
    world.submit("low", 1, 8)
    world.submit("urgent", 2, 8, 5)
    assert world.victims() == []


def test_among_equals_the_lowest_priority_goes():
    world = World(*fleet(2))
    world.submit("middle", 1, 8, 2)
    world.submit("low", 1, 8, 1)
    world.submit("urgent", 1, 8, 5)
    assert world.victims() == ["low"]


def test_freed_room_is_held_for_the_preemptor():
    world = World(*fleet(1))
    for name in ("left", "right"):
        world.submit(name, 1, 4)
    world.submit("urgent", 1, 8, 5)
    world.delete("Pod", "left-0")
    world.submit("left-again", 1, 4)
    world.let_victims_go()
    assert (world.runs("urgent"), world.runs("left-again"), len(world.evictions)) == (True, False, 2)


@pytest.mark.parametrize("weight", [0, 10**7])
def test_extreme_weights_evict_nobody(weight):
    world = World(*fleet(1), *(team(name, borrowing={"weight": weight}) for name in "ab"))
    for number in range(8):
        world.submit(f"a{number}", namespace="a")
    world.submit("a-more", namespace="a")
    world.submit("b0", namespace="b")
    world.finish("a0")
    assert (world.runs("b0"), world.evictions) == (True, [])


def test_priority_plans_around_a_disruption_budget():
    world = World(*fleet(2), budget("db", 1))
    for name in ("db0", "db1"):
        world.submit(name, 1, 4, spec=on("a0-0"), labels={"app": "db"})
    world.submit("web", 4, 2, spec=on("a0-1"))
    world.submit("urgent", 1, 8, 5)
    assert world.victims() == ["web"]
    world.submit("more", 1, 8, 5)
    assert world.victims() == ["web"]
    world.apply(budget("db", 2))
    assert sorted(world.victims()) == ["db0", "db1", "web"]


def test_a_budget_does_not_stop_a_reclaim():
    world = World(*fleet(1), budget("db", 0), team("a", cell(8)))
    world.submit("db", labels={"app": "db"})
    world.submit("own", 1, 8, namespace="a")
    assert [each.cause for each in world.evictions] == [Cause.RECLAIM]


def test_a_terminating_pods_room_is_promised_but_not_bound():
    world = World(*fleet(1))
    world.submit("slow", 1, 8)
    world.submit("urgent", 1, 8, 5)
    world.wait(300)
    assert not world.runs("urgent")
    assert world.why("urgent") == "Room is held on a0-0, where 1 pod must first terminate."
    world.let_victims_go()
    assert (world.runs("urgent"), len(world.evictions)) == (True, 1)


def test_a_preemptor_whose_victim_never_leaves_takes_other_room():
    world = World(*fleet(2))
    world.submit("stuck", 1, 8)
    world.submit("peer", 1, 8, 5)
    world.submit("urgent", 1, 8, 5)
    world.finish("peer")
    assert world.runs("urgent")


def count_searches(monkeypatch):
    searches, run = [], search.Search.run
    monkeypatch.setattr(search.Search, "run", lambda *arguments: searches.append(1) or run(*arguments))
    return searches


def test_a_nominated_owner_does_not_search_for_victims_again(monkeypatch):
    world = World(*fleet(2), team("a", cell(8)))
    world.submit("guest", 1, 8, namespace="other")
    world.submit("neighbour", 2, 4, namespace="other")
    world.submit("own", 1, 8, namespace="a")
    monkeypatch.delattr(VictimSearch, "cheapest")
    world.delete("Pod", "neighbour-0")
    world.let_victims_go()
    assert (world.victims(), world.guaranteed("own")) == (["guest"], True)


def test_a_hopeless_gang_costs_a_few_searches(monkeypatch):
    world = World(*fleet(*[10] * 5), *(pod(f"p{n}", 1) for n in range(400)))
    searches = count_searches(monkeypatch)
    for name, sizes, most in (("too-wide", [8] * 40 + [9], 0), ("too-many", [8] * 40 + [7] * 12, 4)):
        gang = {"gang": name, "gang_size": len(sizes), "spec": {"priority": 9}}
        world.apply(*(pod(f"{name}-{n}", gpus, **gang) for n, gpus in enumerate(sizes)))
        assert (world.evictions, world.runs(name)) == ([], False)
        assert len(searches) <= most
    assert searches
