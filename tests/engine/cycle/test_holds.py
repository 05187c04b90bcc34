"""Holds end starvation, at a bounded price in idle devices."""

import pytest

from tests.build import cell, node, team
from tests.world import World, fleet, on, with_agent

HOUR = 3600
NO_BORROWING = {"borrowing": {"limits": {"H100": 0}}}


def pass_time(world, seconds):
    end = world.now + seconds
    while (wake := world.cluster.engine.next_wake()) is not None and wake < end:
        world.wait(wake - world.now)
    world.wait(end - world.now)


@pytest.mark.parametrize("teams", [[], [team("default", cell(16), **NO_BORROWING)]])
def test_a_hold_behind_a_pod_that_never_ends_lapses(teams):
    world = World(*fleet(2), *teams)
    world.submit("notebook")
    world.submit("big", 2, 8)
    pass_time(world, 601)
    world.submit("small")
    assert "default/big, which waits for 1 pod on" in world.why("small")
    pass_time(world, HOUR)
    assert not world.runs("small")
    pass_time(world, HOUR / 2)
    assert world.runs("small")


@pytest.mark.parametrize("teams", [[], [team("default", cell(16), **NO_BORROWING)]])
def test_a_new_leader_goes_on_from_what_a_hold_has_spent(teams):
    world = World(*fleet(2), *teams)
    world.submit("notebook")
    world.submit("big", 2, 8)
    pass_time(world, 601)
    world.submit("small")
    pass_time(world, HOUR)
    world.restart()
    assert not world.runs("small")
    pass_time(world, HOUR / 2)
    assert world.runs("small")
    world.restart()
    world.submit("later")
    assert world.runs("later")


@pytest.mark.parametrize("gangs", [1, 12])
@pytest.mark.parametrize("terminating", [False, True])
def test_holds_keep_devices_idle_for_about_a_tenth_of_a_long_wait(gangs, terminating):
    world = World(*fleet(2))
    world.submit("notebook")
    if terminating:
        world.pods()[0]["metadata"]["deletionTimestamp"] = world.stamp(2000 * HOUR)
        world.apply(*world.pods())
    for number in range(gangs):
        world.submit(f"big{number}", 2, 8, priority=int(terminating), cpu=1 + number)
    held = 0
    for _ in range(1000):
        pass_time(world, HOUR)
        held += sum(map(len, world.cluster.engine.held_devices().values()))
    assert 0.03 < held / 16 / 1000 < 0.12


@pytest.mark.parametrize("teams", [[], [team("default", cell(16))], [team("default", cell(16), **NO_BORROWING)]])
@pytest.mark.parametrize("notebook", [False, True])
def test_a_large_gang_starts_despite_an_endless_stream_of_small_jobs(teams, notebook):
    world = World(*fleet(2), *teams)
    if notebook:
        world.submit("notebook")
    for name in range(4):
        world.submit(f"first{name}", 1, 2)
    ends = {f"first{name}": name for name in range(4)}
    for hour in range(400):
        if hour == 12:
            world.submit("big", *((1, 8) if notebook else (2, 8)))
        for name in [name for name, end in ends.items() if end <= hour]:
            world.finish(name)
            del ends[name]
        if sum("nodeName" not in each["spec"] for each in world.pods()) < 6:
            world.submit(f"s{hour}", 1, 2)
        world.let_victims_go()
        running = {
            each["metadata"]["annotations"]["berth.dev/gang"] for each in world.pods() if "nodeName" in each["spec"]
        }
        ends = {name: hour + 9 for name in running if name.startswith("s")} | ends
        if "big" in running:
            assert hour > 12
            return
        pass_time(world, HOUR)
    pytest.fail(world.why("big"))


@pytest.mark.parametrize("teams", [[], [team("default", cell(1), **NO_BORROWING)]])
def test_a_pod_that_needs_a_whole_card_starts_despite_a_stream_of_shares(teams):
    world = World(*with_agent(node("one", 1)), *teams)
    world.submit("s0", gpu_memory="30Gi")
    world.submit("whole")
    for number in range(1, 4):
        pass_time(world, 900)
        world.submit(f"s{number}", gpu_memory="30Gi")
        world.finish(f"s{number - 1}")
    assert world.runs("whole")


def test_holds_on_separate_nodes_do_not_exclude_each_other():
    world = World(*fleet(2))
    for name in ("a0-0", "a0-1"):
        world.submit(f"notebook-{name}", spec=on(name))
        world.submit(f"big-{name}", 1, 8, spec=on(name))
    pass_time(world, 601)
    assert {name: len(gpus) for name, gpus in world.cluster.engine.held_devices().items()} == {"a0-0": 7, "a0-1": 7}


def test_a_hold_is_not_reported_as_borrowed():
    world = World(*fleet(1), team("a"))
    world.submit("notebook", namespace="a")
    world.submit("big", 1, 8, namespace="a")
    pass_time(world, 601)
    assert ("Room is held" in world.why("big"), world.cluster.tenants.status("a").borrowed) == (True, 1)


def test_only_the_first_of_like_gangs_has_a_hold():
    world = World(*fleet(2))
    for name in ("a0-0", "a0-1"):
        world.submit(f"notebook-{name}", spec=on(name))
    for name in ("big", "another"):
        world.submit(name, 1, 8)
    pass_time(world, 601)
    assert len(world.cluster.engine.held_devices()) == 1


def test_a_teams_younger_jobs_borrow_the_seats_that_are_held_for_its_large_gang():
    world = World(*fleet(1), team("default", cell(8)))
    world.submit("first")
    world.submit("big", 1, 8)
    pass_time(world, 601)
    world.submit("younger")
    assert (world.runs("younger"), world.guaranteed("younger")) == (True, False)
    world.finish("first")
    world.let_victims_go()
    assert (world.guaranteed("big"), world.victims()) == (True, ["younger"])


def test_no_room_is_held_on_devices_that_a_pinned_cell_needs():
    world = World(*fleet(2, 1), team("a", cell(16, "subblock")))
    world.submit("own", namespace="a")
    world.submit("guest", spec=on("a1-0"))
    world.submit("big", 2, 8)
    pass_time(world, 601)
    assert world.cluster.engine.held_devices() == {}
