"""What a turn costs must not grow with all that waits. These count work, and time nothing."""

from collections import Counter

import pytest

from benchmarks.engine_speed import cluster, gang_of, role
from berth.engine.actions.guaranteed import GuaranteedAction
from berth.engine.actions.rows import NodeRows
from berth.engine.cycle.holds import Holds
from berth.engine.guarantees.promotion import Promoter
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.model.gang import SchedulingPolicy
from berth.model.tenant import Guarantee, Tenant
from tests.build import cell, pod, team
from tests.world import World, fleet, on


@pytest.fixture
def count(monkeypatch):
    calls = Counter()

    def begin(owner, *names):
        for name in names:

            def counted(*arguments, name=name, real=getattr(owner, name), **options):  # noqa: B008
                calls[name] += 1
                return real(*arguments, **options)

            monkeypatch.setattr(owner, name, counted)
        return calls

    return begin


def test_gangs_that_a_departure_cannot_help_read_no_other_node(count):
    world = World(*fleet(4), *(pod(f"p{n}", 4, spec={"priority": 5 * (n > 0)}) for n in range(8)))
    for n in range(4):
        world.submit(f"g{n}", 2, 8, priority=1 + n, cpu=1 + n)
    count(Search, "run")
    calls = count(fit, "card_slots")
    world.cluster.engine.release("p7")
    assert (world.cluster.engine.decide(world.now), calls) == ([], {})
    world.delete("Pod", "p5", "p6", "p7")
    world.let_victims_go()
    assert (world.victims(), world.runs("g3")) == (["p0"], True)


def test_a_gang_is_not_planned_again_as_each_victim_leaves(count):
    world = World(*fleet(3), team("a", cell(24)), *(pod(f"p{n}", 2, namespace="other") for n in range(12)))
    world.submit("own", 3, 8, namespace="a")
    calls = count(GuaranteedAction, "renew", "place")
    for n in range(12):
        world.delete("Pod", f"p{n}")
    assert (world.runs("own"), calls) == (True, {"renew": 1})


def test_a_nominated_gang_starts_in_room_that_is_freed_elsewhere(count):
    world = World(*fleet(8), team("a", cell(64)))
    for n in range(8):
        world.submit(f"guest{n}", 1, 4, namespace="other", spec=on(f"a0-{n}"))
        world.submit(f"other{n}", 1, 4, namespace="other", spec=on(f"a0-{n}"))
    for n in range(6):
        world.submit(f"own{n}", 1, 8, namespace="a")
    spared = [n for n in range(8) if f"guest{n}" not in world.victims()]
    calls = count(GuaranteedAction, "place")
    for n in spared:
        world.finish(f"guest{n}")
        world.finish(f"other{n}")
    assert (sum(world.runs(f"own{n}") for n in range(6)), calls) == (2, {"place": 2})


def test_nominated_gangs_take_turns_to_search_room_that_is_of_no_use_to_them(count, monkeypatch):
    world = World(*fleet(*[2] * 8), team("a", cell(96)), *(pod(f"p{n}", 8, namespace="other") for n in range(16)))
    for n in range(6):
        world.submit(f"own{n}", 2, 8, namespace="a", require_topology="subblock")
    spared = {each["spec"]["nodeName"][:2]: each["metadata"] for each in world.pods()[:16]}
    first, second = (each["name"] for each in spared.values() if "deletionTimestamp" not in each)
    world.delete("Pod", first)
    calls = count(GuaranteedAction, "place")
    world.delete("Pod", second)
    assert calls == {"place": 4}
    searched, place = set(), GuaranteedAction.place
    monkeypatch.setattr(GuaranteedAction, "place", lambda *each: searched.add(each[1].key[-4:]) or place(*each))
    world.wait(1)
    assert searched == {"own4", "own5"}
    world.let_victims_go()
    assert all(world.runs(f"own{n}") for n in range(6))


def test_a_priority_that_is_new_to_a_team_reads_only_the_nodes_where_it_borrows(count, monkeypatch):
    world = World(*fleet(8), team("a"), team("b"))
    world.submit("low", 1, 8, namespace="a")
    world.submit("rest", 7, 8, namespace="b")
    world.submit("first", 2, 8, priority=1, namespace="a")
    calls = count(NodeRows, "_room")
    with monkeypatch.context() as patch:
        patch.setattr(world.cluster.engine, "validate", lambda: None)  # It reads every node.
        world.submit("second", 2, 8, priority=2, namespace="a")
    assert (world.victims(), calls) == ([], {"_room": 1})
    world.submit("third", 1, 8, priority=3, namespace="a")
    assert world.victims() == ["low"]


def test_each_pod_of_a_large_victim_does_not_read_all_the_others(count):
    world = World(*fleet(5))
    world.submit("low", 40, 1)
    calls = count(SchedulingPolicy, "outranks")
    world.submit("high", 5, 8, priority=1)
    assert world.victims() == ["low"]
    assert 0 < calls["outranks"] < 10 * 40


def test_a_gang_that_holds_room_keeps_it_in_place_while_it_has_nowhere_to_start(count):
    world = World(*fleet(3), *(pod(f"p{n}", 4, spec={"priority": 5 * (n > 0)}) for n in range(6)))
    world.submit("wide", 3, 8, priority=1)
    world.wait(3600)
    assert len(world.cluster.engine._holds) == 1
    calls = count(Holds, "hide")
    world.delete("Pod", "p1", "p2", "p3", "p4")
    assert (world.victims(), calls) == ([], {})
    world.delete("Pod", "p5")
    world.let_victims_go()
    assert (world.victims(), world.runs("wide")) == (["p0"], True)


def test_a_large_borrower_is_not_tried_for_promotion_at_each_pods_end(count):
    engine = cluster(40)
    engine.put_tenant(Tenant("a", (Guarantee("node", 8, ("H100",), "node"),) * 39))
    engine.put_gang(gang_of("all", role(320, 1), "a"))
    (start,) = engine.decide()
    calls = count(Promoter, "promote")
    for number in (*range(7), 8, 7):
        engine.release(start.assignments[number].uid)
        engine.decide()
    assert calls == {"promote": 2}
    assert engine.next_wake() == 5
    engine.decide(5)
    assert (engine.borrows(start.assignments[-1]), engine.next_wake()) == (False, None)
