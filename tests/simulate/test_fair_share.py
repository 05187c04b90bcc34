"""Fair share and departments, over days of replayed work."""

import random
from collections import Counter

import pytest

from berth.simulate.policies import run
from tests.build import cell, racks, team
from tests.replays import BERTH, fleet, starts, trace

HOUR, DAY = 3600, 86400


def weighted(name, weight, *guarantees, **spec):
    return team(name, *guarantees, borrowing={"weight": weight}, **spec)


def backlog(tenants, sizes, gpus=32, days=6):
    """More than the cluster can run, for each tenant."""
    rng, rows = random.Random(1), []
    for tenant in tenants:
        work = 0
        while work < gpus * days * DAY:
            rows.append((tenant, 0, rng.randrange(2 * HOUR, 12 * HOUR), rng.choice(sizes)))
            work += rows[-1][2] * rows[-1][3]
    return trace(*rows)


def device_time(jobs, cluster, until=6 * DAY):
    totals = Counter()
    for job, outcome in zip(jobs, run(jobs, cluster, BERTH), strict=True):
        totals[job.tenant] += job.gpus * max(0, min(until, outcome.run.end) - outcome.run.start)
        assert not outcome.lost
    return totals


@pytest.mark.parametrize("sizes", [(2,), (8,), (1, 2, 4, 8, 16)], ids=str)
def test_teams_with_endless_demand_borrow_in_the_ratio_of_their_weights(sizes):
    totals = device_time(backlog("ab", sizes), fleet(*racks(4), weighted("a", 1), weighted("b", 3)))
    assert totals["b"] / totals["a"] == pytest.approx(3, rel=0.05)


def test_departments_share_by_their_own_weights_however_many_teams_they_have():
    teams = weighted("a", 1, parent="x"), weighted("b", 1, parent="x"), weighted("c", 1, parent="y")
    totals = device_time(backlog("abc", (4,)), fleet(*racks(4), weighted("x", 1), weighted("y", 1), *teams))
    assert [2 * totals["a"], 2 * totals["b"]] == pytest.approx([totals["c"]] * 2, rel=0.05)


def test_a_team_that_was_idle_last_week_goes_first():
    jobs = trace(("a", 0, 7 * DAY, 8), ("a", 1, HOUR, 8), ("b", 7 * DAY - 1, HOUR, 8))
    assert starts(jobs, fleet(*racks(1), team("a"), team("b")), BERTH) == [0, 7 * DAY + HOUR, 7 * DAY]


@pytest.mark.parametrize("guarantees", [(), (cell(8),)], ids=["borrowed", "guaranteed"])
@pytest.mark.parametrize("gpus", [1, 8])
def test_one_users_sweep_does_not_starve_another_user(guarantees, gpus):
    sweep = [job._replace(user="one") for job in trace(*[("a", 0, HOUR, 8)] * 20)]
    other = sweep[0]._replace(id="other", user="other", submit=HOUR / 2, gpus=gpus)
    assert starts([*sweep, other], fleet(*racks(1), team("a", *guarantees)), BERTH)[-1] == HOUR


DEPARTMENT = team("research"), team("idle", cell(8), parent="research"), team("vision", parent="research")


def test_a_departments_idle_devices_go_to_its_own_teams_first():
    jobs = trace(("vision", 0, DAY, 8), ("outsider", 1, HOUR, 8), ("vision", 2, HOUR, 8))
    outcomes = run(jobs, fleet(*racks(1), *DEPARTMENT, team("outsider")), BERTH)
    assert [(each.run.start, each.lost) for each in outcomes] == [(0, ()), (DAY + HOUR, ()), (DAY, ())]


def test_a_department_takes_back_from_outsiders_up_to_its_sum_and_no_more():
    jobs = trace(*[("outsider", 0, DAY, 8)] * 2, *[("vision", HOUR, HOUR, 8)] * 2)
    outcomes = run(jobs, fleet(*racks(2), *DEPARTMENT, team("outsider")), BERTH)
    assert [each.run.start for each in outcomes[2:]] == [HOUR, 2 * HOUR]
    assert sum(len(each.lost) for each in outcomes) == 1


def test_a_department_within_its_sum_loses_nothing_to_an_outsiders_priority_and_its_owners_still_come_first():
    urgent = team("outsider", borrowing={"maxPriority": 9})
    jobs = trace(("vision", 0, DAY, 8), ("outsider", 1, HOUR, 8, 9), ("idle", HOUR, HOUR, 8))
    outcomes = run(jobs, fleet(*racks(1), *DEPARTMENT, urgent), BERTH)
    assert [each.end for each in outcomes[0].lost] == [HOUR]
    assert [each.run.start for each in outcomes] == [2 * HOUR, 2 * HOUR + DAY, HOUR]


def test_a_parents_limit_bounds_what_its_subtree_borrows_beyond_its_sum():
    top = team("top", borrowing={"limits": {"H100": 4}})
    teams = (
        team("mid", parent="top"),
        team("idle", cell(8), parent="mid"),
        team("a", parent="mid"),
        team("b", parent="top"),
    )
    jobs = trace(("a", 0, HOUR, 8), ("b", 1, HOUR, 4), ("a", 2, HOUR, 1), ("b", 3, HOUR, 16))
    assert starts(jobs, fleet(*racks(4), top, *teams), BERTH) == [0, 1, HOUR, None]


@pytest.mark.parametrize("seed", [0, 5])
def test_departments_never_evict_each_other_for_ever(seed):
    rng = random.Random(seed)
    parents = {"x": None, "y": None, "z": "x", "a": "z", "b": "z", "c": "x", "d": "y", "e": "y", "f": None}
    teams = [
        team(name, *[cell(8)] * (name in "ace"), borrowing={"maxPriority": rng.choice((0, 5))}, parent=parent or "")
        for name, parent in parents.items()
    ]
    rows = [
        (
            rng.choice("abcdefy"),
            rng.randrange(DAY),
            rng.randrange(9 * HOUR),
            rng.choice((1, 2, 4, 8, 16)),
            rng.choice((0, 5)),
        )
        for _ in range(80)
    ]
    outcomes = run(trace(*rows), fleet(*racks(4), *teams), BERTH)
    assert all(each.run for each in outcomes)
    assert max(Counter((number, lost.end) for number, each in enumerate(outcomes) for lost in each.lost).values()) <= 2


def test_priority_spares_a_gang_that_its_department_would_at_once_take_back():
    urgent = team("outsider", borrowing={"maxPriority": 9})
    jobs = trace(*[("vision", 0, DAY, 8)] * 2, ("outsider", 1, HOUR, 16, 9))
    outcomes = run(jobs, fleet(*racks(2), *DEPARTMENT, urgent), BERTH)
    assert [(each.run.start, each.lost) for each in outcomes] == [(0, ()), (0, ()), (DAY, ())]


def test_a_stream_of_small_jobs_with_a_lower_share_delays_a_large_gang_by_hours_at_most():
    stream = [("b", 7 * DAY + start, 2 * HOUR, 1) for start in range(-HOUR, 3 * DAY, HOUR)]
    jobs = trace(("a", 0, 6 * DAY, 8), ("a", 7 * DAY, HOUR, 8), *stream)
    assert starts(jobs, fleet(*racks(1), team("a"), team("b")), BERTH)[1] < 8 * DAY
