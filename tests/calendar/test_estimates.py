"""Expected and latest starts."""

import gc
import random

import pytest

from berth.engine.forecast.lengths import Lengths
from berth.engine.forecast.snapshot import snapshot
from berth.engine.forecast.starts import finish
from berth.engine.state.view import View
from berth.model.gang import SchedulingPolicy
from berth.simulate.policies import Policy, run
from tests import replays
from tests.build import cell, node, racks, team, window
from tests.engine.test_promise import History
from tests.world import World, fleet

HOUR = 3600
ESTIMATING = Policy("berth", estimates=True)
CLUSTERS = {"no teams": racks(2, 1), "one team": (*racks(2, 1), team("a", cell(24))), "two teams": replays.TWO_TEAMS}


def estimate(world, gang):
    finish(world.cluster.forecast())
    found = world.cluster.estimates.starts[world.cluster.pods.by_uid[f"{gang}-0"].gang]
    return tuple(time and (time - world.now) / HOUR for time in found)


def random_trace(seed, tenants, arrivals, sizes=(1, 2, 4, 8, 16), slack=(1,)):
    rng = random.Random(seed)
    rows = (
        (rng.choice(tenants), rng.randint(0, arrivals), rng.randint(60, 3 * HOUR), rng.choice(sizes)) for _ in range(30)
    )
    return [job._replace(max_runtime=job.duration * rng.choice(slack)) for job in replays.trace(*rows)]


@pytest.mark.parametrize("cluster", CLUSTERS)
@pytest.mark.parametrize("seed", range(3))
def test_with_true_lengths_and_no_later_arrival_every_estimate_is_exact(cluster, seed):
    jobs = random_trace(seed, "ab" if cluster == "two teams" else "a", arrivals=0)
    outcomes = run(jobs, replays.fleet(*CLUSTERS[cluster]), ESTIMATING)
    assert [each.estimate.expected for each in outcomes] == [each.first_start for each in outcomes]
    assert sum(each.first_start > 0 for each in outcomes) > 15


@pytest.mark.parametrize("cluster", ["no teams", "one team"])
@pytest.mark.parametrize("seed", range(1))
def test_like_jobs_are_all_given_their_exact_start_as_the_latest_too(cluster, seed):
    jobs = random_trace(seed, "a", 4 * HOUR, sizes=[8])
    outcomes = run(jobs, replays.fleet(*CLUSTERS[cluster]), ESTIMATING)
    assert [each.estimate for each in outcomes] == [(each.first_start, each.first_start) for each in outcomes]


@pytest.mark.parametrize("slack", [(1,), (1, 2, 3)], ids=["true lengths", "loose limits"])
@pytest.mark.parametrize("cluster", ["no teams", "one team"])
@pytest.mark.parametrize("seed", range(3))
def test_no_later_job_makes_one_pass_its_latest(cluster, seed, slack):
    jobs = random_trace(seed, "a", 12 * HOUR, slack=slack)
    outcomes = run(jobs, replays.fleet(*CLUSTERS[cluster]), ESTIMATING)
    promised = [each for job, each in zip(jobs, outcomes, strict=True) if (each.estimate.latest or 0) > job.submit]
    assert promised
    assert [each for each in promised if each.first_start > each.estimate.latest] == []


@pytest.mark.parametrize("seed", range(2))
def test_estimates_change_no_decision(seed):
    jobs, cluster = replays.busy_trace(seed)[:35], replays.fleet(*replays.TWO_TEAMS)
    plain, estimated = (run(jobs, cluster, policy) for policy in (replays.BERTH, ESTIMATING))
    assert [(each.run, each.lost) for each in plain] == [(each.run, each.lost) for each in estimated]


@pytest.mark.parametrize("seed", range(6))
def test_a_snapshot_decides_as_the_engine_would_and_leaves_it_as_it_was(seed):
    history = History(seed)
    for _ in range(40):
        history.step()
        finish(history.world.cluster.forecast())
        history.world.cluster.engine.validate()
    engine = history.world.cluster.engine
    decisions = []
    with snapshot(engine) as copied:
        for each in (copied, engine):
            for _, pods in list(each.running_gangs())[::2]:
                for pod in pods:
                    each.release(pod.uid)
            decisions.append(each.decide(engine.now + HOUR))
            each.validate()
    assert decisions[0] == decisions[1]


def test_a_forecast_frees_its_copy_without_the_garbage_collector():
    world = World(*fleet(2), team("a", cell(8)))
    for number in range(4):
        world.submit(f"job{number}", gpus=8, namespace="a", max_runtime="1h")
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is View for each in gc.get_objects())
        finish(world.cluster.forecast())
        assert sum(type(each) is View for each in gc.get_objects()) == before
    finally:
        gc.enable()
    assert estimate(world, "job3") == (1, 1)


def test_a_start_that_has_been_promised_keeps_its_room_from_a_later_job():
    world = World(*fleet(1))
    world.submit("running", gpus=4, max_runtime="10h")
    world.submit("wide", gpus=8)
    assert estimate(world, "wide") == (10, 10)
    world.wait(2)
    world.submit("later")
    world.submit("brief", max_runtime="9h")
    assert (world.runs("later"), world.runs("brief")) == (False, True)
    world.wait(8 * HOUR)
    assert not world.runs("later")


def test_of_like_jobs_the_first_that_is_short_enough_fills_a_hold():
    world = World(*fleet(2))
    for name in ("left", "right"):
        world.submit(name, gpus=6, max_runtime="5h")
    world.submit("gone", gpus=2, max_runtime="1h")
    world.submit("gone-too", gpus=2, max_runtime="1h")
    for name, limit in (("wide", "1h"), ("also-wide", "2h")):
        world.submit(name, 2, 8, max_runtime=limit)
    world.wait(2)
    for name, limit in (("long", "9h"), ("longer", "10h"), ("short", "4h"), ("shorter", "3h")):
        world.submit(name, gpus=2, max_runtime=limit)
    world.finish("gone")
    assert [name for name in ("long", "longer", "short", "shorter") if world.runs(name)] == ["short"]


def test_room_is_not_kept_idle_for_a_distant_limit_and_so_nothing_is_promised():
    world = World(*fleet(1))
    world.submit("running", gpus=4, max_runtime="7d")
    world.submit("wide", gpus=8)
    assert estimate(world, "wide") == (7 * 24, None)
    world.wait(2)
    world.submit("later")
    assert world.runs("later")


def test_a_length_is_learnt_given_how_long_the_job_has_run_and_promises_nothing():
    world = World(*fleet(1))
    world.submit("unknown", gpus=8)
    world.submit("waiting", gpus=8)
    assert estimate(world, "waiting") == (None, None)
    world.finish("waiting")
    world.finish("unknown")
    for number, hours in enumerate([1] * 9 + [5] * 4):
        world.submit(f"past{number}", gpus=8)
        world.wait(hours * HOUR)
        world.finish(f"past{number}")
    world.submit("running", gpus=8)
    world.submit("waiting", gpus=8)
    assert estimate(world, "waiting") == (1, None)
    world.wait(2 * HOUR)
    assert estimate(world, "waiting") == (3, None)


def test_a_users_own_runs_count_before_the_teams():
    lengths, one, other = Lengths(), SchedulingPolicy("a", user="one"), SchedulingPolicy("a", user="other")
    for policy, seconds in [(one, 10)] * 4 + [(other, 500)] * 20:
        lengths.add(policy, 8, seconds)
    assert [lengths.guess(each, 8, 0, 0.5) for each in (one, SchedulingPolicy("a", user="new"))] == [10, 500]


def test_a_job_waits_for_a_window_to_end_or_for_its_booking():
    world = World(*fleet(1))
    world.apply(window("now", world.stamp(), "3h"), team("big", cell(8, **{"from": world.stamp(5 * HOUR)})))
    world.submit("any", gpus=8)
    world.submit("booked", gpus=8, namespace="big", capacity="guaranteed")
    assert (estimate(world, "any"), estimate(world, "booked")) == ((3, 3), (5, 5))


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (lambda world: world.apply(node("a0-0", at="a/0", unschedulable=True)), "a node has failed"),
        (lambda world: world.apply(window("new", world.stamp(HOUR))), "a maintenance window has been changed"),
        (lambda world: world.submit("urgent", gpus=8, priority=0, namespace="own", max_runtime="9h"), "a better right"),
    ],
)
def test_a_latest_that_moves_says_why(event, cause):
    world = World(*fleet(1), team("own", cell(8)))
    world.submit("running", gpus=8, max_runtime="2h")
    world.submit("waiting", gpus=8)
    assert estimate(world, "waiting") == (2, 2)
    event(world)
    estimate(world, "waiting")
    sentences = world.cluster.estimates.sentences(world.cluster.pods.by_uid["waiting-0"].gang)
    assert sentences.startswith(f"It was to start by {world.stamp(2 * HOUR)}, but")
    assert cause in sentences


def test_a_reason_names_who_is_in_the_way_and_no_pool_that_could_never_have_served():
    world = World(*fleet(1), node("cpu", 0), node("small", 4), node("old", model="V100"), team("speech"))
    world.submit("mine", gpus=2, gpu_type="H100", spec={"nodeSelector": {"kubernetes.io/hostname": "a0-0"}})
    for name in ("secret", "other-secret"):
        world.submit(name, gpus=1, namespace="speech", spec={"nodeSelector": {"kubernetes.io/hostname": "a0-0"}})
    world.submit("wide", gpus=8, gpu_type="H100")
    assert world.why("wide").endswith(": 1 node ruled out by free GPUs (needs 8, at most 4 free, on a0-0).")
    gang = world.cluster.pods.by_uid["wide-0"].gang
    assert world.cluster.pods.in_the_way(gang) == "In its way: 2 jobs of speech, default/mine."
    world.submit("never", 2, 8, gpu_type="H100")
    assert "gpu-type H100" in world.why("never")
    assert world.cluster.pods.in_the_way(world.cluster.pods.by_uid["never-0"].gang) == ""


def test_a_window_that_recurs_is_not_played_to_the_horizon_for_a_gang_that_never_starts():
    world = World(*fleet(1))
    world.apply(window("hourly", world.stamp(HOUR), "10m", "1h"))
    world.submit("too-wide", 2, 8)
    assert sum(1 for _ in world.cluster.forecast()) < 1000


def test_the_front_of_a_long_queue_has_its_estimate_before_the_forecast_ends():
    world = World(*fleet(1))
    for number in range(4):
        world.submit(f"j{number}", 1, 8, max_runtime="1h")
    starts = world.cluster.estimates.starts
    shown = [len(starts) for _ in world.cluster.forecast()]
    assert sorted(set(shown)) == [0, 1, 2, 3]
