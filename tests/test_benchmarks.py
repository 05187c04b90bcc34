"""The baselines give their originals' answers, and the harness compares like with like."""

import json
import random

import pytest

from benchmarks import plan_speed, weeks
from benchmarks.baselines import best_effort, chain_cost, pair_score, sliding_window
from benchmarks.harness import Fleet, Job, Spot, churn, replay
from benchmarks.links import DGX1
from tests.build import cell, racks, team


def one_block(subblocks):
    return [("block", subblock, f"host-{number}") for number, subblock in enumerate(subblocks)]


@pytest.mark.parametrize(("subblocks", "pods", "cost"), [("1112333", 6, 20_300), ("111122", 2, 100)])
def test_the_window_takes_the_earliest_cheapest_run(subblocks, pods, cost):
    keys = one_block(subblocks)
    chosen = sliding_window(keys[::-1], pods)
    assert chosen == keys[:pods]
    assert chain_cost(chosen) == cost


def test_the_best_chain_is_one_that_the_window_cannot_see():
    keys = one_block("1112333")
    assert chain_cost(keys[:3] + keys[4:]) == 10_400


def test_the_window_needs_a_node_for_each_pod():
    assert sliding_window(one_block("11"), 3) == []


@pytest.mark.parametrize(
    ("available", "size", "required", "expected"),
    [
        ([0, 2, 4, 5], 2, [], (4, 5)),
        ([0, 4, 5, 6], 2, [], (5, 6)),
        ([0, 3, 1], 2, [], (0, 3)),
        ([0, 1, 4], 2, [], (0, 4)),
        (range(8), 2, [4], (4, 7)),
        (range(8), 4, [4], (4, 5, 6, 7)),
        ([5, 2], 1, [], (5,)),
        ([5, 2], 1, [2], (2,)),
        ([0, 1], 3, [], ()),
        ([0, 1], 0, [], ()),
    ],
)
def test_best_effort_on_a_dgx1(available, size, required, expected):
    assert best_effort(DGX1.scores, available, size, required) == expected


@pytest.mark.parametrize("sets", [[(0, 3), (1, 2), (4, 7), (5, 6)], [(0, 1, 2, 3), (4, 5, 6, 7)]])
def test_best_effort_fills_a_dgx1(sets):
    free = list(range(8))
    for expected in sets:
        assert best_effort(DGX1.scores, free, len(expected)) == expected
        free = [gpu for gpu in free if gpu not in expected]


def test_best_effort_never_answers_with_too_few_gpus():
    scores = [
        [pair_score("PIX" if (a < 3) == (b < 3) else "SYS", 4 * ({a, b} == {3, 4})) for b in range(5)] for a in range(5)
    ]
    assert best_effort(scores, range(5), 3) == (0, 1, 2)


def test_berth_sees_what_a_peer_has_placed_and_asking_changes_nothing():
    fleet = Fleet(DGX1.nodes(1))
    fleet.start(Job("peer", 1, 6), [Spot("n00", (0, 1, 2, 4, 5, 7))])
    assert fleet.ask_berth(Job("first", 1, 2)) == fleet.ask_berth(Job("second", 1, 2)) == [Spot("n00", (3, 6))]
    assert fleet.ask_berth(Job("large", 1, 8)) == []
    fleet.finish("peer")
    assert fleet.ask_berth(Job("large", 1, 8)) == [Spot("n00", tuple(range(8)))]


def test_a_stream_repeats_and_stays_within_its_load():
    jobs, again = (churn(1, {(1, 1): 1, (1, 4): 1}, 8, 40) for _ in range(2))
    assert jobs == again
    placements = [placement for _, (placement,) in replay(DGX1.nodes(1), jobs, Fleet.ask_berth)]
    assert placements
    assert all(placements)


@pytest.mark.parametrize("pods", [plan_speed.mixed_pods, plan_speed.single_pods])
def test_the_timed_inputs_have_as_many_pods_as_they_claim(pods):
    assert len({pod["metadata"]["name"] for pod in pods(random.Random(0))}) == plan_speed.PODS


@pytest.mark.parametrize("load", weeks.LOADS, ids=lambda load: str(load.share))
def test_a_generated_week_repeats_and_has_the_load_that_it_claims(load):
    jobs = weeks.generated_week(load, 0)
    assert jobs == weeks.generated_week(load, 0) != weeks.generated_week(load, 1)
    assert (len(jobs), sum(job.gpus == 256 for job in jobs)) == (load.jobs, load.block_jobs)
    assert sum(job.gpus * job.duration for job in jobs) / (768 * weeks.WEEK) == pytest.approx(load.share, abs=1e-3)


@pytest.mark.parametrize("shaped", [True, False])
def test_every_guarantee_of_the_generated_cluster_is_seated(shaped):
    fleet = weeks.generated_fleet(shaped)
    assert (fleet.gpus, sum(map(fleet.guaranteed, fleet.tenants))) == (768, 704)


def test_a_folder_of_weeks_is_replayed_under_both_policies(tmp_path, capsys):
    (tmp_path / "nodes.yaml").write_text(json.dumps(racks(1)))
    with pytest.raises(SystemExit):
        weeks.main(["--folder", str(tmp_path)])
    assert "must hold nodes.yaml, a YAML file of VirtualClusters and a CSV trace" in capsys.readouterr().err
    (tmp_path / "teams.yaml").write_text(json.dumps(team("a", cell(8))))
    (tmp_path / "may.csv").write_text("id,tenant,submit,duration,gpus\n0,guest,0,7200,8\n1,a,3600,3600,8\n")
    weeks.main(["--folder", str(tmp_path)])
    rows = [[text.strip() for text in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()[4:6]]
    assert rows == [["teams", "may", policy, "8", "1.00", "0", "0 of 0"] for policy in ("berth", "quota")]
