"""What "Would it fit?" answers, held against what the engine then does."""

import random

import pytest

from berth.cache.status.detail import detail_of
from berth.cache.status.summary import summarise
from berth.dashboard.room import Ask, Verdict, find_room
from berth.engine.forecast.starts import finish
from tests.build import H100, cell, team
from tests.world import World, fleet

HOUR = 3600


def room(world, pods, each, within="", team=""):
    finish(world.cluster.forecast())
    ask = Ask(pods, each, H100, within, team)
    return find_room(summarise(world.cluster), detail_of(world.cluster), ask, world.now)


@pytest.mark.parametrize("seed", range(30))
def test_it_says_now_exactly_when_the_engine_starts_the_job(seed):
    rng, world = random.Random(seed), World(*fleet(3, 2, 3))
    for number in range(rng.randint(2, 7)):
        world.submit(f"j{number}", rng.choice((1, 1, 2)), rng.choice((1, 2, 4, 8)))
    pods, each, within = rng.randint(1, 5), rng.choice((2, 4, 8)), rng.choice(("", "subblock", "node"))
    answer = room(world, pods, each, within)
    world.submit("new", pods, each, **{"require_topology": within} if within else {})
    assert world.runs("new") == (answer.verdict is Verdict.BORROWING)


@pytest.mark.parametrize("seed", range(60))
def test_the_engine_keeps_what_it_promises_an_owner(seed):
    rng = random.Random(seed)
    cells = rng.sample([cell(4, "node", 2), cell(8, "node", 2), cell(16, "subblock"), cell(12)], 2)
    world = World(*fleet(3, 3), team("a", *cells), team("b"))
    for number in range(rng.randint(0, 7)):
        world.submit(f"j{number}", 1, rng.choice((2, 4, 8)), namespace=rng.choice("abbb"))
        world.let_victims_go()
    pods, each, within = rng.randint(1, 3), rng.choice((2, 4, 8)), rng.choice(("", "subblock", "node"))
    verdict = room(world, pods, each, within, "a").verdict
    world.submit("new", pods, each, namespace="a", **{"require_topology": within} if within else {})
    world.let_victims_go()
    assert world.runs("new") == (verdict in (Verdict.GUARANTEED, Verdict.RECLAIMING, Verdict.BORROWING))
    assert world.guaranteed("new") or verdict not in (Verdict.GUARANTEED, Verdict.RECLAIMING)


def test_a_team_waits_for_a_sibling_under_their_departments_limit():
    department = team("d", borrowing={"limits": {"H100": 8}})
    world = World(*fleet(2), department, team("a", parent="d"), team("b", parent="d"))
    world.submit("sibling", 1, 8, namespace="a", max_runtime="1h")
    assert room(world, 1, 8, team="b")[:2] == (Verdict.LATER, pytest.approx(world.now + HOUR, abs=60))


def test_a_time_allows_for_the_jobs_that_wait_already():
    world = World(*fleet(2))
    world.submit("short", 1, 8, max_runtime="1h")
    world.submit("long", 1, 8, max_runtime="9h")
    assert room(world, 1, 8).at == pytest.approx(world.now + HOUR, abs=60)
    world.submit("queued", 1, 8, max_runtime="2h")
    assert room(world, 1, 8).at == pytest.approx(world.now + 3 * HOUR, abs=60)
    assert room(world, 2, 8).at == pytest.approx(world.now + 9 * HOUR, abs=60)
    assert room(world, 3, 8).verdict is room(world, 1, 9).verdict is Verdict.NEVER


def test_no_time_is_made_up():
    world = World(*fleet(1))
    world.submit("endless", 1, 8)
    assert room(world, 1, 1).verdict is Verdict.NO_ESTIMATE


def test_an_owner_takes_its_devices_back_and_a_limit_stops_a_borrower():
    world = World(*fleet(2), team("a", cell(8)), team("b", borrowing={"limits": {"H100": 12}}))
    assert room(world, 1, 8, team="a").verdict is Verdict.GUARANTEED
    assert room(world, 2, 8, team="b").verdict is Verdict.OVER_LIMIT
    world.submit("borrower", 2, 6, namespace="b", max_runtime="1h")
    assert room(world, 1, 8, team="a").verdict is Verdict.RECLAIMING
    assert room(world, 2, 8, team="a").verdict is Verdict.LATER
    # Its own work ends, and then it may borrow again.
    assert room(world, 1, 8, team="b")[:2] == (Verdict.LATER, pytest.approx(world.now + HOUR, abs=60))


def test_a_cordoned_node_has_no_room():
    world = World(*fleet(1, unschedulable=True))
    assert room(world, 1, 1).verdict is Verdict.TAINTED
