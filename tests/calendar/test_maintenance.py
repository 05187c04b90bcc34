"""Maintenance windows, before, at and after their start."""

import asyncio
from unittest.mock import AsyncMock

import pytest

from berth.engine.cycle.decisions import Cause
from berth.scheduler.status_writer import StatusWriter
from berth.simulate.policies import run
from tests import replays
from tests.build import cell, node, pod, team, window
from tests.world import World, with_agent

HOUR, DAY = 3600, 86400


def pools(*names):
    return [each for name in names for each in with_agent(node(name, labels={"pool": name[0]}))]


def lab(*manifests, opens_in=2 * HOUR, nodes=("a0", "b0"), **options):
    world = World(*pools(*nodes), *manifests)
    world.apply(window("thursdays", world.stamp(opens_in), pool="a", **options))
    return world


def test_a_job_that_would_overrun_it_is_not_started_there_and_one_that_ends_in_time_is():
    world = lab(nodes=["a0"])
    world.submit("long", max_runtime="3h")
    world.submit("short", max_runtime="2h")
    assert (world.runs("long"), world.runs("short")) == (False, True)
    assert "maintenance window thursdays, which its max-runtime would overrun" in world.why("long")
    world.finish("short")
    world.wait(6 * HOUR - 1)
    assert not world.runs("long")
    world.wait(1)
    assert world.runs("long")


def test_a_job_that_waits_stops_being_able_to_use_the_nodes_once_it_would_overrun():
    world = lab(nodes=["a0"])
    world.submit("first", gpus=8)
    world.submit("second", max_runtime="1h")
    world.wait(HOUR + 1)
    world.finish("first")
    assert not world.runs("second")


@pytest.mark.parametrize("teams", [(), (team("default", cell(8)),)], ids=["borrowing", "guaranteed"])
@pytest.mark.parametrize("nodes", [("a0", "b0"), ("b0", "a0")])
def test_a_job_with_no_limit_prefers_other_nodes_and_is_told_if_it_has_none(teams, nodes):
    world = lab(*teams, nodes=nodes)
    world.submit("first", gpus=8)
    world.submit("second", gpus=8)
    assert (world.nodes("first"), world.nodes("second"), world.guaranteed("first")) == (["b0"], ["a0"], bool(teams))
    [(gang, notice)] = world.cluster.windows.interruptions().items()
    assert gang.endswith("second")
    assert f"Node a0 is in the maintenance window thursdays from {world.stamp(2 * HOUR)}" in str(notice)


def test_a_limit_that_no_gap_between_windows_could_hold_does_not_keep_a_job_waiting_for_ever():
    world = lab(nodes=["a0"], every="7d")
    world.submit("week", max_runtime="7d")
    assert world.runs("week")


@pytest.mark.parametrize("restart", [False, True])
def test_at_its_start_gangs_go_whole_and_cells_move_and_afterwards_the_nodes_come_back(restart):
    world = World(*pools("a0", "b0"), team("default", cell(16)))
    world.submit("train", 2, 8)
    world.apply(*pools("b1"), window("thursdays", world.stamp(HOUR), pool="a"))
    world.wait(HOUR - 1)
    assert not world.evictions
    world.now += 1
    world.restart() if restart else world.decide()
    [eviction] = world.evictions
    assert (eviction.cause, len(eviction.uids), eviction.cause.is_final) == (Cause.MAINTENANCE, 2, False)
    world.let_victims_go()
    world.submit("again", 2, 8)
    world.submit("more", gpus=8)
    assert (sorted(world.nodes("again")), world.guaranteed("again")) == (["b0", "b1"], True)
    assert "a maintenance window that is open" in world.why("more")
    world.wait(4 * HOUR)
    assert world.nodes("more") == ["a0"]


def test_it_recurs_and_deleting_it_opens_the_nodes():
    world = lab(nodes=["a0"], opens_in=-7 * DAY - HOUR, every="7d")
    world.submit("job", spec={"tolerations": [{"operator": "Exists"}]})
    assert not world.runs("job")
    world.wait(3 * HOUR)
    assert world.runs("job")
    world.wait(7 * DAY - 4 * HOUR)
    world.let_victims_go()
    world.submit("next")
    assert (world.victims(), world.runs("next")) == (["job"], False)
    world.delete("MaintenanceWindow", "thursdays")
    assert world.runs("next")


def test_a_node_that_is_labelled_into_an_open_window_is_emptied():
    world = lab(nodes=["b0"], opens_in=0)
    world.submit("job")
    world.apply(node("b0", labels={"pool": "a"}))
    assert world.victims() == ["job"]


def test_nothing_is_evicted_with_no_evict():
    world = World(*pools("a0"), evicts=False)
    world.submit("job")
    world.apply(window("now", world.stamp()))
    assert (world.evictions, world.cluster.windows.interruptions()) == ([], {})


def test_a_replay_requeues_at_a_window_and_gives_up_on_a_job_that_outlasts_every_gap():
    cluster = replays.fleet(node("a0"), window("daily", "1970-01-01T10:00:00Z", "2h", "1d"))
    fits, never = run(replays.trace(("", 0, 12 * HOUR, 1), ("", 0, 2 * DAY, 1)), cluster, replays.BERTH)
    assert ([each.end for each in fits.lost], fits.run.start, never.run) == ([10 * HOUR], 12 * HOUR, None)


@pytest.mark.parametrize(("pool", "limit", "runs"), [("a", "5d", True), ("a", "3d", False), ("b", "5d", False)])
def test_the_gaps_that_count_are_those_between_all_of_a_nodes_windows(pool, limit, runs):
    world = lab(every="7d")
    world.apply(window("mondays", world.stamp(4 * DAY), every="7d", pool=pool))
    world.submit("job", max_runtime=limit, spec={"nodeSelector": {"pool": "a"}})
    assert world.runs("job") == runs


def test_a_limit_as_long_as_the_gap_does_not_wait_for_an_instant_that_it_would_miss():
    world = lab(nodes=["a0"], every="1d")
    world.submit("job", max_runtime="20h")
    assert world.runs("job")


def test_a_teams_pod_of_another_scheduler_is_neither_told_nor_evicted():
    world = lab(team("default", cell(8)))
    world.apply(pod("foreign-0", 0, cpu=1, on="a0", spec={"schedulerName": "other"}))
    assert world.cluster.engine.assignment("foreign-0").gang
    assert world.cluster.windows.interruptions() == {}
    world.wait(2 * HOUR)
    assert world.evictions == []


def test_a_gang_gets_one_event_even_if_its_first_member_has_finished():
    world, api = World(*pools("a0")), AsyncMock()
    world.submit("job", 3)
    first = world.objects["Pod", "job-0"]
    world.apply(first | {"status": first["status"] | {"phase": "Succeeded"}}, window("soon", world.stamp(HOUR)))
    writer = StatusWriter(api, world.cluster)
    asyncio.run(writer.write(writer.outdated()))
    events = [call.args[2] for call in api.request.call_args_list if call.args[0] == "POST"]
    assert [(each["reason"], each["involvedObject"]["name"]) for each in events] == [("Maintenance", "job-1")]
