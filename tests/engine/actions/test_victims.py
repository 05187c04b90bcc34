"""Who is evicted: the lowest priority, then the least work, and nobody who could be spared."""

import random
from itertools import combinations

import pytest

from tests.build import cell, pod, team
from tests.world import GRACE, World, budget, fleet, on

HOUR = 3600


def test_two_of_a_low_priority_go_before_one_of_a_higher():
    world = World(*fleet(2))
    world.submit("middle", 1, 8, 500)
    for name in ("low-a", "low-b"):
        world.submit(name, 1, 4)
    world.submit("urgent", 1, 8, 1000)
    assert sorted(world.victims()) == ["low-a", "low-b"]


@pytest.mark.parametrize("preemptor", [{"priority": 9}, {"namespace": "owner"}])
def test_two_young_gangs_go_before_one_that_has_run_for_a_week(preemptor):
    world = World(*fleet(2), *[team("owner", cell(8))] * ("namespace" in preemptor))
    world.submit("old", 1, 8)
    world.wait(168 * HOUR)
    for name in ("young-a", "young-b"):
        world.submit(name, 1, 4)
    world.wait(60)
    world.submit("urgent", 1, 8, **preemptor)
    assert sorted(world.victims()) == ["young-a", "young-b"]


def test_the_youngest_is_found_among_more_nodes_than_are_costed():
    world = World(*fleet(20, 20), team("owner", cell(8)))
    order = random.Random(1).sample(range(40), 40)
    for number in order:
        world.submit(f"job{number}", 1, 8, spec=on(f"a{number // 20}-{number % 20}"))
        world.wait(HOUR)
    world.submit("own", 1, 8, namespace="owner")
    assert world.victims() == [f"job{order[-1]}"]


@pytest.mark.parametrize("first", ["greedy", "modest"])
def test_the_team_furthest_over_its_share_pays_first(first):
    world = World(*fleet(4), team("owner", cell(8)), team("greedy"), team("modest"))
    for name in sorted(["greedy", "greedy", "greedy", "modest"], key=lambda name: name != first):
        world.submit(f"{name}{len(world.pods())}", 1, 8, namespace=name)
    world.submit("own", 1, 8, namespace="owner")
    assert [each.gang.split("/")[1] for each in world.evictions] == ["greedy"]


def test_priority_takes_nothing_from_another_team():
    world = World(*fleet(1), team("a"), team("b"))
    world.submit("theirs", 1, 8, namespace="a")
    world.submit("grab", 1, 1, 1000, namespace="b")
    assert (world.victims(), world.runs("grab")) == ([], False)


@pytest.mark.parametrize(("caps", "victims"), [((0, 10), ["theirs"]), ((10, 10), []), ((20, 10), [])])
def test_priority_counts_against_another_team_up_to_each_cap(caps, victims):
    world = World(
        *fleet(1), *(team(name, borrowing={"maxPriority": cap}) for name, cap in zip("ab", caps, strict=True))
    )
    world.submit("theirs", 1, 8, 50, namespace="a")
    world.submit("urgent", 1, 1, 1000, namespace="b")
    assert world.victims() == victims


def test_priority_does_not_jump_another_teams_place_in_the_queue():
    world = World(*fleet(1), team("a"), team("b"))
    world.submit("running", 1, 8, namespace="other")
    world.submit("older", 1, 8, namespace="a")
    world.wait(1)
    world.submit("pushy", 1, 8, 1000, namespace="b")
    world.finish("running")
    assert (world.runs("older"), world.runs("pushy")) == (True, False)


def test_priority_is_no_shield_against_a_reclaim_but_chooses_inside_the_team_that_pays():
    world = World(*fleet(4), team("owner", cell(8)), team("a"), team("b"))
    for name in ("b-old", "b-older"):
        world.submit(name, 1, 8, namespace="b")
    world.wait(10 * HOUR)
    world.submit("a-low", 1, 8, 5, namespace="a")
    world.wait(HOUR)
    world.submit("a-high", 1, 8, 1000, namespace="a")
    world.submit("own", 1, 8, namespace="owner")
    assert world.victims() == ["a-low"]


def test_priority_above_the_cap_does_not_move_an_eviction_to_another_team():
    world = World(*fleet(3), team("owner", cell(16)), team("a"), team("b"))
    world.submit("b-old", 1, 8, namespace="b")
    world.wait(168 * HOUR)
    world.submit("b-young", 1, 8, namespace="b")
    world.submit("a-young", 1, 8, 1000, namespace="a")
    world.submit("own", 2, 8, namespace="owner")
    assert sorted(world.victims()) == ["a-young", "b-young"]


def test_outranking_its_own_work_lets_a_team_evict_only_that():
    world = World(*fleet(2), team("a", cell(8)), team("b"))
    world.submit("low", 1, 8, namespace="a")
    world.wait(HOUR)
    world.submit("theirs", 1, 8, namespace="b")
    world.submit("high", 1, 8, 1, namespace="a")
    assert world.victims() == ["low"]


@pytest.mark.parametrize(("allowed", "victims"), [(0, []), (1, ["low"])])
def test_a_gang_that_loses_its_cell_and_may_not_borrow_goes_only_within_its_budget(allowed, victims):
    world = World(*fleet(2), budget("db", allowed), team("default", cell(8), borrowing={"limits": {"H100": 0}}))
    world.submit("low", 1, 8, labels={"app": "db"})
    world.submit("high", 1, 8, 1)
    assert (world.victims(), world.runs("high")) == (victims, bool(victims))


def test_an_owner_does_not_reclaim_from_its_own_higher_priority_that_would_take_the_cells_back():
    world = World(*fleet(2, 1), team("a", cell(16, "subblock")))
    world.submit("first", 1, 8, 1000, namespace="a")
    world.submit("high", 2, 8, 1000, namespace="a")
    world.finish("first")
    world.submit("low", 2, 8, namespace="a")
    assert (world.victims(), world.runs("low")) == ([], False)


def test_the_reason_says_what_keeps_priority_from_making_room():
    world = World(*fleet(1), budget("db", 0), team("a"))
    world.submit("db", 1, 8, labels={"app": "db"})
    world.submit("teammate", 1, 8, 5)
    world.submit("stranger", 1, 8, 5, namespace="a")
    assert world.why("teammate").endswith("Disruption budgets protect the lower priorities that it could evict.")
    assert world.why("stranger").endswith("its priority counts as 0, its team's borrowing.maxPriority.")


def test_a_budget_is_spent_on_the_victim_that_completes_a_place():
    world = World(*fleet(3), budget("x", 1))
    for node in ("a0-0", "a0-1"):
        world.submit(f"x-{node}", 1, 8, spec=on(node), labels={"app": "x"})
    world.submit("plain", 1, 8, 1)
    world.submit("urgent", 2, 8, 5)
    assert (len(world.victims()), "plain" in world.victims()) == (2, True)


def test_an_owner_prefers_a_victim_that_no_budget_protects():
    world = World(*fleet(2), budget("db", 0), team("a", cell(8)))
    world.submit("batch", 1, 8)
    world.wait(HOUR)
    world.submit("db", 1, 8, labels={"app": "db"})
    world.submit("own", 1, 8, namespace="a")
    assert world.victims() == ["batch"]


@pytest.mark.parametrize("preemptor", [{"priority": 9}, {"namespace": "owner"}])
def test_the_plan_is_made_again_when_a_victim_is_stuck(preemptor):
    world = World(*fleet(2), *[team("owner", cell(8))] * ("namespace" in preemptor))
    world.submit("older", 1, 8)
    world.wait(60)
    world.submit("stuck", 1, 8)
    world.submit("urgent", 1, 8, **preemptor)
    world.wait(GRACE)
    assert world.victims() == ["stuck"]
    world.wait(31)
    world.finish("older")
    assert (world.victims(), world.runs("urgent")) == (["stuck", "older"], True)


@pytest.mark.parametrize("seed", range(60))
def test_victims_against_brute_force(seed):
    rng = random.Random(seed)
    nodes = [f"a0-{n}" for n in range(rng.randint(2, 4))]
    free, gangs, allowed = dict.fromkeys(nodes, 8), {}, rng.choice([1, 2, 99])
    manifests = [*fleet(len(nodes)), budget("x", allowed)]
    for name in map("g{}".format, range(9)):
        gpus, priority, covered = rng.choice([1, 2, 2, 4, 4, 8]), rng.choice([0, 1, 2, 9]), rng.random() < 0.4
        if places := [node for node in rng.sample(nodes, rng.choice([1, 1, 2])) if free[node] >= gpus]:
            gangs[name] = priority, gpus, places, covered
            wishes = {"gang": name, "gang_size": len(places), "labels": {"app": "x" if covered else "y"}}
            for number, node in enumerate(places):
                free[node] -= gpus
                manifests.append(pod(f"{name}-{number}", gpus, spec={"priority": priority, **on(node)}, **wishes))
    world = World(*manifests)
    pods, gpus = rng.choice([(1, 4), (1, 8), (2, 4), (2, 8), (3, 2), (3, 4), (6, 1)])
    world.submit("urgent", pods, gpus, 5)

    def is_enough(victims):
        room = [free[node] + sum(gangs[g][1] for g in victims if node in gangs[g][2]) for node in nodes]
        within_budget = sum(len(gangs[g][2]) for g in victims if gangs[g][3]) <= allowed
        return within_budget and sum(each // gpus for each in room) >= pods

    def highest(victims):
        return max((gangs[name][0] for name in victims), default=-1)

    lower = [name for name in gangs if gangs[name][0] < 5]
    choices = [some for size in range(len(lower) + 1) for some in combinations(lower, size) if is_enough(some)]
    victims = world.victims()
    assert is_enough(victims) if choices else not victims
    assert highest(victims) == min(map(highest, choices), default=-1)
    assert not any(is_enough(set(victims) - {spared}) for spared in victims)
