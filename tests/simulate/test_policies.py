from collections import Counter

import pytest

from berth.model.quantity import GIB
from berth.simulate import policies
from berth.simulate.job import TraceJob
from berth.simulate.policies import PRIVATE, Policy, run, run_all
from berth.simulate.summary import Excess, Gangs, Waits, summarise
from tests.build import cell, node, racks, team
from tests.replays import ALL, BERTH, QUOTA, TWO_TEAMS, busy_trace, fleet, starts, trace


@pytest.mark.parametrize("policy", [BERTH, QUOTA], ids=str)
def test_a_borrower_is_evicted_for_the_owner_and_starts_again(policy):
    jobs = trace(("a", 0, 9000, 8), ("a", 0, 7200, 8), ("b", 1800, 100, 8))
    cluster = fleet(*TWO_TEAMS)
    outcomes = run(jobs, cluster, policy)
    assert [each.run[:2] for each in outcomes] == [(0, 9000), (1900, 9100), (1800, 1900)]
    summary = summarise(jobs, cluster, policy, outcomes, run(jobs, cluster, PRIVATE))
    a = summary.tenants["a"]
    assert (a.evictions, a.lost_gpu_hours, a.gpu_hours) == (1, 4, 40)
    assert (a.wait, a.excess_wait) == (Waits(950, 1900, 1900), Excess(2, -3550, 0, 4500))
    assert a.allocation == pytest.approx(40 * 3600 / (16 * 9100))


@pytest.mark.parametrize("policy", [BERTH, QUOTA], ids=str)
@pytest.mark.parametrize(("every", "saved"), [(700, 1400 + 700), (900, 1800 + 900), (1000, 1000), (5000, 0)])
def test_an_evicted_job_keeps_its_work_up_to_the_last_checkpoint(policy, every, saved):
    """The borrower runs for 1800 seconds, waits 100, runs for 900, waits 100, and then runs to its end."""
    jobs = trace(("a", 0, 20_000, 8), ("nobody", 0, 7200, 8), ("b", 1800, 100, 8), ("b", 2800, 100, 8))
    cluster = fleet(*TWO_TEAMS)
    outcomes = run(jobs, cluster, policy, checkpoint_every=every)
    assert outcomes[1].run[:2] == (2900, 2900 + 7200 - saved)
    figures = summarise(jobs, cluster, policy, outcomes, outcomes).tenants["nobody"]
    lost = 2700 - saved
    assert (figures.evictions, figures.wait.mean) == (2, lost + 200)
    assert (figures.lost_gpu_hours, figures.gpu_hours) == pytest.approx((8 * lost / 3600, 8 * (7200 + lost) / 3600))


def test_a_private_cluster_has_the_same_checkpoints_and_tuning():
    jobs = trace(("a", 0, 1000, 8), ("a", 250, 10, 8, 5))
    assert run(jobs, fleet(*TWO_TEAMS), PRIVATE, checkpoint_every=100)[0].run[:2] == (260, 1060)
    assert starts(jobs, fleet(*TWO_TEAMS, evicts=False), PRIVATE) == [0, 1000]


@pytest.mark.parametrize("policy", [BERTH, QUOTA], ids=str)
def test_a_borrower_becomes_safe_once_its_tenant_has_room(policy):
    jobs = trace(("a", 0, 10, 8), ("a", 1, 1000, 8), ("nobody", 20, 1000, 8), ("b", 30, 10, 8))
    assert [len(each.lost) for each in run(jobs, fleet(*TWO_TEAMS), policy)] == [0, 0, 1, 0]


@pytest.mark.parametrize("policy", ALL, ids=str)
def test_a_job_that_can_never_run_blocks_nobody(policy):
    jobs = trace(("a", 0, 10, 24), ("a", 0, 10, 1, 0, ("T4",)), ("a", 0, 5000, 4), ("a", 4000, 0, 4))
    assert starts(jobs, fleet(*TWO_TEAMS), policy) == [None, None, 0, 4000]


@pytest.mark.parametrize("policy", ALL, ids=str)
def test_what_only_borrowing_can_run(policy):
    jobs = trace(("a", 0, 10, 16), ("nobody", 20, 10, 1))
    assert starts(jobs, fleet(*TWO_TEAMS), policy) == ([0, 20] if policy.borrows else [None, None])


@pytest.mark.parametrize("policy", [BERTH, QUOTA], ids=str)
def test_a_borrowing_limit_holds(policy):
    cluster = fleet(*racks(2), team("a", cell(8), borrowing={"limits": {"H100": 4}}))
    assert starts(trace(("a", 0, 99, 8), ("a", 1, 50, 4), ("a", 2, 5, 4)), cluster, policy) == [0, 1, 51]


@pytest.mark.parametrize("policy", ALL, ids=str)
def test_a_large_job_is_whole_nodes_of_the_size_that_its_tenant_has(policy):
    small = [node(f"t{n}", 4, model="T4") for n in range(2)]
    cluster = fleet(*racks(2), *small, team("a", cell(16)), team("b", cell(8, gpuType="T4")))
    first, second = run(trace(("a", 0, 10, 12), ("b", 0, 10, 8, 0, ("T4",))), cluster, policy)
    assert (sorted(first.run.nodes), first.run.gpus) == (["a0-0", "a0-1"], 12)
    assert sorted(second.run.nodes) == ["t0", "t1"]


@pytest.mark.parametrize("policy", ALL, ids=str)
def test_an_uneven_job_holds_only_the_gpus_that_it_asks_for(policy):
    cluster = fleet(*racks(2), team("a", cell(12)), team("b", cell(4)))
    jobs = trace(("a", 0, 3600, 12, 0, (), 0, 96_000), ("b", 1, 3600, 4))
    outcomes = run(jobs, cluster, policy)
    assert [(each.run.start, each.lost) for each in outcomes] == [(0, ()), (1, ())]
    assert summarise(jobs, cluster, policy, outcomes, outcomes).overall.gpu_hours == 16


@pytest.mark.parametrize("policy", [BERTH, QUOTA], ids=str)
def test_an_uneven_job_evicts_only_for_the_gpus_that_it_needs(policy):
    jobs = trace(*[("", 0, 9000, 4)] * 4, ("a", 10, 100, 12))
    outcomes = run(jobs, fleet(*racks(2), team("a", cell(12))), policy)
    assert (outcomes[-1].run.start, sum(len(each.lost) for each in outcomes)) == (10, 3)


@pytest.mark.parametrize("policy", ALL, ids=str)
def test_a_job_keeps_the_division_that_its_trace_gives(policy):
    wide, cpus = trace(("a", 0, 10, 8), ("a", 20, 10, 0, 0, (), 0, 128_000))
    outcomes = run([wide._replace(pods=2), cpus._replace(pods=2)], fleet(*racks(2), team("a", cell(16))), policy)
    assert [list(map(len, each.run.cards)) for each in outcomes] == [[4, 4], [0, 0]]


@pytest.mark.parametrize("policy", ALL, ids=str)
def test_time_limits_end_jobs_and_the_tenants_apply(policy):
    cluster = fleet(*racks(1), team("a", cell(8), jobs={"defaultRuntime": "100s", "maxRuntime": "200s"}))
    asked = [(500, 0), (500, 150), (100, 0), (10, 201)]
    jobs = [TraceJob(str(n), "a", 0, duration, 1, max_runtime=limit) for n, (duration, limit) in enumerate(asked)]
    outcomes = run(jobs, cluster, policy)
    assert [each.run and each.run.end for each in outcomes] == [100, 150, 100, None]
    overall = summarise(jobs, cluster, policy, outcomes, outcomes).overall
    assert (overall.timed_out, overall.never_ran, overall.evictions) == (2, 1, 0)


def test_no_evict_turns_time_limits_off():
    (outcome,) = run([TraceJob("j", "", 0, 500, 1, max_runtime=10)], fleet(*racks(1), evicts=False), BERTH)
    assert (outcome.run.end, outcome.timed_out) == (500, False)


def test_a_job_whose_limit_is_short_backfills_a_hold():
    def short_start(limit):
        running, large = TraceJob("r", "", 0, 3000, 4, max_runtime=3000), TraceJob("l", "", 1, 10, 8)
        return starts([running, large, TraceJob("s", "", 700, 50, 4, max_runtime=limit)], fleet(*racks(1)), BERTH)[1:]

    assert (short_start(100), short_start(0)) == ([3000, 700], [3000, 3010])


@pytest.mark.parametrize("policy", ALL, ids=str)
def test_shares_cpu_and_priority_count(policy):
    cluster = fleet(node("n", 1, cpu=4, mib=40960), team("a", cell(1)))
    assert starts(trace(*[("a", 0, 10, 1, 0, (), 20 * GIB)] * 3), cluster, policy) == [0, 0, 10]
    assert starts(trace(*[("a", 0, 10, 0, 0, (), 0, 3000)] * 2), cluster, policy) == [0, 10]
    assert starts(trace(("a", 0, 10, 1), ("a", 0, 10, 1, 5)), cluster, policy) == [10, 0]


@pytest.mark.parametrize("policy", [BERTH, QUOTA], ids=str)
def test_gangs_are_tight_where_they_can_be(policy):
    jobs, cluster = trace(("", 0, 10, 16), ("", 1, 10, 24), ("", 50, 10, 32)), fleet(*racks(3, 2))
    outcomes = run(jobs, cluster, policy)
    assert summarise(jobs, cluster, policy, outcomes, outcomes).overall.gangs == Gangs(
        3, 3, {"subblock": 2, "block": 1}
    )


def test_a_guarantee_that_cannot_be_seated_is_left_out():
    notes = []
    cluster = fleet(*racks(1), team("a", cell(8)), team("b", cell(8)), notes=notes)
    assert notes == ["8 of the GPUs guaranteed to b cannot be seated, and are left out"]
    assert starts(trace(("a", 0, 1, 8), ("b", 0, 1, 8)), cluster, PRIVATE) == [0, None]


@pytest.mark.parametrize("seed", range(3))
def test_without_borrowing_each_tenant_fares_as_it_would_alone(seed):
    cluster = fleet(*racks(2, 2), team("a", cell(16, "subblock")), team("b", cell(8), cell(4, "node", 2)))
    assert starts(busy_trace(seed), cluster, Policy("berth", False)) == starts(busy_trace(seed), cluster, PRIVATE)


@pytest.mark.parametrize("policy", ALL, ids=str)
def test_every_job_runs_in_full_and_no_node_is_overbooked(policy):
    jobs = busy_trace(7)
    outcomes = run(jobs, fleet(*racks(2, 2), team("a", cell(16)), team("b", cell(16))), policy)
    assert all(
        o.run.start >= j.submit and o.run.end - o.run.start == j.duration for j, o in zip(jobs, outcomes, strict=True)
    )
    runs = [each for outcome in outcomes for each in (*outcome.lost, outcome.run)]
    for now in {each.start for each in runs}:
        used = Counter()
        for each in runs:
            for host in each.nodes if each.start <= now < each.end else ():
                used[host] += each.gpus / len(each.nodes)
        assert max(used.values(), default=0) <= 8


def test_a_second_process_gives_the_same_outcomes(monkeypatch):
    jobs, cluster = busy_trace(0), fleet(*TWO_TEAMS)
    alone = run_all(jobs, cluster, ALL, checkpoint_every=60)
    monkeypatch.setattr(policies, "_WORTH_A_PROCESS", 0)
    assert run_all(jobs, cluster, ALL, checkpoint_every=60) == alone
