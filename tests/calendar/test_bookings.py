"""Guarantees with `from` and `until`."""

import pytest

from berth.engine.forecast.starts import finish
from tests.build import cell, node, team, window
from tests.world import World, fleet, with_agent

HOUR, DAY = 3600, 86400


def booking(world, name, gpus, start=None, end=None, within=None):
    dates = {word: world.stamp(ahead) for word, ahead in (("from", start), ("until", end)) if ahead is not None}
    return team(name, cell(gpus, within, **dates))


def problems(world):
    finish(world.cluster.check_bookings())
    tenants = world.cluster.tenants
    return {name: found for name in tenants.items if (found := tenants.status(name).problems)}


@pytest.mark.parametrize("restart", [False, True])
def test_borrowers_use_the_devices_until_the_date_and_the_owners_work_borrows_after_it(restart):
    world = World(*fleet(2))
    world.apply(booking(world, "big", 16, DAY, 2 * DAY, "subblock"))
    world.submit("guest", 2, 8)
    world.submit("run", 2, 8, namespace="big")
    world.wait(DAY - 1)
    assert (world.runs("guest"), world.evictions, world.cluster.tenants.status("big").guaranteed) == (True, [], 0)
    world.now += 1
    world.restart() if restart else world.decide()
    world.let_victims_go()
    assert (world.victims(), world.guaranteed("run")) == (["guest"], True)
    world.now += DAY - 1
    world.restart() if restart else world.decide()
    assert world.guaranteed("run")
    world.now += 1
    world.restart() if restart else world.decide()
    assert (world.victims(), world.runs("run"), world.guaranteed("run"), problems(world)) == (
        ["guest"],
        True,
        False,
        {},
    )


def test_other_teams_guaranteed_work_keeps_out_of_a_bookings_way_from_the_start():
    world = World(*fleet(2, 2), team("own", cell(16)))
    world.apply(booking(world, "big", 16, 30 * DAY, within="subblock"))
    for host in ("a0-0", "a1-0"):  # One in each sub-block would leave neither whole.
        world.submit(host, gpus=8, namespace="own", spec={"nodeSelector": {"kubernetes.io/hostname": host}})
    world.wait(30 * DAY)
    world.submit("run", 2, 8, namespace="big", require_topology="subblock")
    world.let_victims_go()
    assert world.guaranteed("run")


@pytest.mark.parametrize("sizes", [(16, 16), (8, 16), (16, 8)])
def test_guarantees_that_do_not_overlap_share_devices(sizes):
    world = World(*fleet(2))
    world.apply(booking(world, "first", sizes[0], DAY, 2 * DAY), booking(world, "second", sizes[1], 2 * DAY, 3 * DAY))
    assert problems(world) == {}
    for name, gpus in zip(("first", "second"), sizes, strict=True):
        world.wait(DAY)
        world.submit(name, gpus // 8, 8, namespace=name)
        world.let_victims_go()
        assert (world.guaranteed(name), problems(world)) == (True, {})


def test_a_shaped_booking_is_kept_whole_while_an_unshaped_guarantee_still_has_its_devices():
    world = World(*fleet(2, 2), team("own", cell(16)))
    world.apply(booking(world, "early", 16, end=DAY), booking(world, "big", 16, DAY, within="subblock"))
    for host in ("a0-0", "a1-0"):
        world.submit(host, gpus=8, namespace="own", spec={"nodeSelector": {"kubernetes.io/hostname": host}})
    world.submit("early", 2, 8, namespace="early")
    world.let_victims_go()
    assert (world.guaranteed("early"), problems(world)) == (True, {})
    world.wait(DAY)
    world.submit("run", 2, 8, namespace="big", require_topology="subblock")
    world.let_victims_go()
    assert world.guaranteed("run")


def test_a_shortfall_is_reported_with_its_date():
    world = World(*fleet(2))
    world.apply(booking(world, "first", 16, DAY, 3 * DAY), booking(world, "second", 8, 2 * DAY))
    [(name, [problem])] = problems(world).items()
    assert (name, problem.startswith(f"at {world.stamp(2 * DAY)}, 8 H100 from")) == ("second", True)
    assert "is short of 8 GPUs" in problem


@pytest.mark.parametrize("restart", [False, True])
def test_a_new_guarantee_takes_nothing_that_is_booked_unless_it_ends_in_time(restart):
    world = World(*fleet(1))
    world.apply(booking(world, "big", 8, 2 * DAY))
    world.apply(team("late", cell(8)))
    world.restart() if restart else None
    assert f"others are booked from {world.stamp(2 * DAY)}" in problems(world)["late"][0]
    assert "big" not in problems(world)
    world.apply(booking(world, "late", 8, end=2 * DAY))
    assert problems(world) == {}


def test_a_booking_says_so_if_guaranteed_work_is_in_its_way():
    world = World(*fleet(2, 2), team("own", cell(16)))
    for host in ("a0-0", "a1-0"):
        world.submit(host, gpus=8, namespace="own", spec={"nodeSelector": {"kubernetes.io/hostname": host}})
    world.apply(booking(world, "big", 16, DAY, within="subblock"))
    assert problems(world)["big"][0].endswith("unless other teams' guaranteed work has ended by then")
    world.finish("a0-0")
    assert problems(world) == {}


def test_a_cell_that_loses_a_node_is_mended_from_a_bookings_devices():
    world = World(*fleet(2), team("own", cell(8)))
    world.apply(booking(world, "big", 8, DAY))
    world.submit("probe", gpus=8, namespace="own")
    [host] = world.nodes("probe")
    world.finish("probe")
    world.delete("Node", host)
    assert list(problems(world)) == ["big"]


def test_as_the_date_nears_work_that_would_overrun_goes_elsewhere():
    world = World(*fleet(1, 1))
    world.apply(team("big", cell(8, nodeSelector={"kubernetes.io/hostname": "a0-0"}, **{"from": world.stamp(HOUR)})))
    world.submit("long", gpus=8, max_runtime="2h")
    world.submit("also-long", gpus=8)
    assert (world.nodes("long"), world.nodes("also-long")) == (["a1-0"], ["a0-0"])


def test_a_booking_that_waits_for_an_earlier_guarantees_devices_gets_them_before_a_guarantee_that_came_later():
    world = World(*fleet(1), team("late"))
    world.apply(booking(world, "early", 8, end=DAY), booking(world, "big", 8, DAY))
    world.apply(team("late", cell(8)))
    assert list(problems(world)) == ["late"]
    world.wait(DAY)
    assert list(problems(world)) == ["late"]


def test_a_guarantee_that_is_extended_into_a_booking_still_ends_in_time_for_it():
    world = World(*fleet(1))
    world.apply(booking(world, "early", 8, end=DAY), booking(world, "big", 8, DAY))
    world.submit("early", gpus=8, namespace="early")
    world.apply(booking(world, "early", 8, end=2 * DAY))
    assert (world.guaranteed("early"), list(problems(world))) == (True, ["early"])
    world.wait(DAY)
    world.submit("run", gpus=8, namespace="big")
    world.let_victims_go()
    assert world.guaranteed("run")


def test_a_booking_keeps_its_devices_when_its_dates_are_edited_and_gains_none_that_way():
    world = World(*fleet(1))
    world.apply(booking(world, "big", 8, DAY, 2 * DAY))
    world.apply(team("late", cell(8)))
    world.apply(booking(world, "big", 8, DAY + HOUR, 2 * DAY))
    assert list(problems(world)) == ["late"]
    world.apply(booking(world, "next", 8, 2 * DAY))
    world.apply(booking(world, "big", 8, DAY, 3 * DAY))
    assert list(problems(world)) == ["big", "late"]


@pytest.mark.parametrize("within", [None, "subblock"])
@pytest.mark.parametrize("restart_at", [0, DAY])
def test_a_booking_that_waits_for_an_earlier_guarantees_devices_keeps_them_through_a_restart(restart_at, within):
    world = World(*fleet(2))
    world.apply(booking(world, "early", 16, end=DAY))
    world.apply(booking(world, "big", 16, DAY, 3 * DAY, within))
    world.wait(1)
    world.apply(team("late", cell(16)), booking(world, "rival", 16, DAY - 1, 3 * DAY, "subblock"))
    world.now += restart_at
    world.restart()
    world.wait(DAY)
    world.submit("run", 2, 8, namespace="big")
    assert world.guaranteed("run")


@pytest.mark.parametrize(
    ("opens", "every", "gpus", "short_at"),
    [
        (2 * DAY - HOUR, None, 16, 2 * DAY),
        (2 * DAY + HOUR, None, 16, 2 * DAY + HOUR),
        (5 * HOUR, "1d", 16, 2 * DAY + 5 * HOUR),
        (2 * DAY + HOUR, None, 8, None),  # Its cell moves to the other node.
        (DAY, None, 16, None),
        (3 * DAY, None, 16, None),
    ],
)
def test_a_booking_names_the_maintenance_window_that_leaves_it_short(opens, every, gpus, short_at):
    world = World(*with_agent(node("a", labels={"pool": "a"})), *with_agent(node("b")))
    world.apply(window("repairs", world.stamp(opens), pool="a", **({"every": every} if every else {})))
    world.apply(booking(world, "big", gpus, 2 * DAY, 3 * DAY))
    found = problems(world).get("big", ())
    assert len(found) == bool(short_at)
    for each in found:
        assert each.startswith(f"at {world.stamp(short_at)}, during the maintenance window repairs, ")
        assert "is short of" in each
