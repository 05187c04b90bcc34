"""What a VirtualCluster's parent, its past and its limits on time do to a running cluster."""

import pytest

from berth.cache.status.summary import summarise
from berth.engine.cycle.decisions import Cause
from berth.model.errors import BadInput
from tests.build import H100, cell, plan, team
from tests.world import World, fleet

HOUR, WEEK = 3600, 7 * 86400


def test_what_a_team_has_borrowed_outlives_a_restart_and_halves_in_a_week():
    world = World(*fleet(1), team("a"), team("b"))
    world.submit("past", gpus=8, namespace="a")
    world.wait(HOUR)
    world.finish("past")
    world.restart()
    world.wait(WEEK)
    assert world.cluster.tenants.status("a").fair_share.borrowed_device_hours == pytest.approx(4, rel=0.01)
    world.submit("first", gpus=8)
    for name in "ab":
        world.submit(name, gpus=8, namespace=name)
        world.wait(1)
    world.restart()
    world.finish("first")
    assert (world.runs("a"), world.runs("b")) == (False, True)


def test_a_cycle_is_refused_in_a_plan_and_costs_a_live_team_nothing_but_its_parent():
    teams = team("a", cell(8), parent="b"), team("b", parent="a")
    with pytest.raises(BadInput, match="a -> b -> a is a cycle"):
        plan(*fleet(1), *teams)
    world = World(*fleet(1), *teams, team("c", parent="gone"))
    world.submit("job", gpus=8, namespace="a")
    assert world.guaranteed("job")
    assert "b -> a -> b is a cycle" in world.cluster.tenants.status("b").message
    assert "'gone' does not exist" in world.cluster.tenants.status("c").message
    world.apply(team("a", cell(8)))
    assert not world.cluster.tenants.status("b").problems


def test_the_summary_has_the_tree_by_type_with_what_is_unpromised():
    world = World(*fleet(3), team("top"), team("b", cell(8), parent="top"), team("a", cell(4), parent="top"), team("c"))
    world.submit("own", gpus=4, namespace="a")
    world.submit("more", gpus=2, namespace="a")
    summary = summarise(world.cluster)
    rows = [
        (t.name, t.parent, [(k.model, k.guaranteed, k.used, k.borrowed) for k in t.types])
        for t in summary.virtual_clusters
    ]
    assert rows == [
        ("c", None, []),
        ("top", None, [(H100, 12, 4, 2)]),
        ("a", "top", [(H100, 4, 4, 2)]),
        ("b", "top", [(H100, 8, 0, 0)]),
    ]
    assert [each.unpromised for each in summary.types] == [12]


def test_room_that_is_held_for_a_waiting_gang_is_not_shown_as_borrowed():
    world = World(*fleet(3), team("a", cell(4)), team("b"))
    world.submit("own", gpus=4, namespace="a")
    world.submit("other", 2, 8, namespace="b")
    world.submit("wide", 2, 8, namespace="a")
    world.wait(world.settings.hold_after)
    summary = summarise(world.cluster)
    assert [each.reason for each in summary.queue] == ["Holding"]
    assert [(k.guaranteed, k.used, k.borrowed) for k in summary.virtual_clusters[0].types] == [(4, 4, 0)]


def test_an_eviction_for_a_department_says_so():
    world = World(*fleet(1), team("top", cell(8)), team("a", parent="top"))
    world.submit("outsider", gpus=8)
    world.submit("own", gpus=8, namespace="a")
    world.let_victims_go()
    assert ([each.cause for each in world.evictions], world.runs("own")) == ([Cause.DEPARTMENT], True)


@pytest.mark.parametrize(
    ("jobs", "asked", "ends"),
    [
        ({"defaultRuntime": "1h"}, {}, 1),
        ({"maxRuntime": "2h"}, {}, 2),
        ({"defaultRuntime": "1h"}, {"max_runtime": "3h"}, 3),
    ],
)
def test_a_job_gets_its_teams_runtime_unless_it_states_one(jobs, asked, ends):
    world = World(*fleet(1), team("a", jobs=jobs))
    world.submit("job", namespace="a", **asked)
    world.restart()
    world.wait(ends * HOUR - 1)
    assert world.victims() == []
    world.wait(1)
    assert world.victims() == ["job"]


def test_a_new_limit_on_time_refuses_longer_jobs_and_ends_none_that_runs():
    world = World(*fleet(1), team("a"))
    world.submit("old", namespace="a")
    world.apply(team("a", jobs={"maxRuntime": "1d"}))
    world.submit("long", namespace="a", max_runtime="2d")
    world.restart()
    world.wait(WEEK)
    assert (world.victims(), "allows 1d at most" in world.why("long")) == ([], True)


@pytest.mark.parametrize(("namespace", "named"), [("a", "a/large"), ("b", "a job of a")])
def test_a_reason_names_a_job_only_in_its_own_namespace(namespace, named):
    world = World(*fleet(1), team("a"), team("b"))
    world.submit("past", gpus=4, namespace=namespace)
    world.submit("large", gpus=8, namespace="a")
    world.wait(HOUR / 2)
    world.submit("small", gpus=1, namespace=namespace)
    assert f"ahead of it: {named}," in world.why("small")


def test_a_fair_share_that_is_restored_after_its_virtual_cluster_counts():
    world = World(*fleet(1), team("a"))
    assert world.cluster.tenants.status("a").fair_share is None
    for hours in (100, 5):
        world.apply(team("a") | {"status": {"fairShare": {"borrowedDeviceHours": hours, "at": world.stamp()}}})
        assert world.cluster.tenants.status("a").fair_share.borrowed_device_hours == 100


def test_a_new_leader_knows_which_user_has_had_more():
    world = World(*fleet(1), team("default", cell(8)))
    world.submit("past", 1, 8, user="greedy")
    world.wait(3600)
    world.finish("past")
    world.submit("blocker", 1, 8)
    for user in ("greedy", "modest"):
        world.wait(1)
        world.submit(user, 1, 8, user=user)
    world.restart()
    world.finish("blocker")
    assert (world.runs("greedy"), world.runs("modest")) == (False, True)
