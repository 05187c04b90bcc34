import pytest

from berth.model.quantity import GIB
from berth.simulate.idle import idle_while_waiting
from berth.simulate.policies import PRIVATE, Policy, run
from berth.simulate.replay import Outcome, Run
from berth.simulate.summary import summarise
from tests.build import cell, node, racks, team
from tests.replays import BERTH, QUOTA, TWO_TEAMS, WITHOUT_BORROWING, busy_trace, fleet, trace

HOUR = 3600


def idle(jobs, cluster, policy):
    return idle_while_waiting(jobs, cluster, run(jobs, cluster, policy))


def ran(start, end, **cards):
    return Run(start, end, tuple(cards), sum(map(len, cards.values())), tuple(map(tuple, cards.values())))


@pytest.mark.parametrize("policy", WITHOUT_BORROWING, ids=str)
def test_another_teams_node_counts_for_as_long_as_it_is_idle_and_a_job_waits(policy):
    jobs = trace(("a", 0, 100, 8), ("a", 10, 5, 8), ("b", 30, 20, 1))
    assert idle(jobs, fleet(*TWO_TEAMS), policy) == 8 * (20 + 50)


@pytest.mark.parametrize("policy", [BERTH, QUOTA], ids=str)
def test_nothing_counts_if_jobs_wait_only_for_want_of_room(policy):
    jobs = trace(("a", 0, 100, 5), ("b", 0, 100, 5), ("a", 10, 5, 4), ("a", 10, 5, 16), ("a", 10, 5, 99))
    assert idle(jobs, fleet(*racks(2)), policy) == 0


@pytest.mark.parametrize(("sizes", "gpus"), [([1], 11), ([8], 8), ([16], 0), ([8, 8], 8), ([16, 8, 2], 11), ([0], 0)])
def test_a_gpu_counts_once_if_any_waiting_job_could_use_it(sizes, gpus):
    jobs = trace(("", 0, 10, 5), *(("", 0, 0, size) for size in sizes))
    outcomes = [Outcome(ran(0, 10, m=range(5))), *(Outcome(ran(10, 10)) for _ in sizes)]
    assert idle_while_waiting(jobs, fleet(node("m"), node("n")), outcomes) == 10 * gpus


@pytest.mark.parametrize(
    ("ask", "gpus"),
    [
        ((0, ("T4",)), 2),
        ((0, (), 0, 10_000), 1),
        ((0, (), 20 * GIB), 1.25),
        ((0, (), 30 * GIB), 1),
    ],
    ids=["type", "cpu", "small share", "large share"],
)
def test_only_the_cards_that_suit_the_job_count(ask, gpus):
    cluster = fleet(node("h", 2, mib=81920), node("t", 2, cpu=4, model="T4", mib=15360))
    jobs = trace(("", 0, 10, 1, 0, (), 60 * GIB), ("", 0, 0, 1, *ask))
    assert idle_while_waiting(jobs, cluster, [Outcome(ran(0, 10, h=[1])), Outcome(ran(10, 10))]) == 10 * gpus


def test_an_evicted_job_waits_again_and_one_that_never_runs_does_not_wait():
    jobs = trace(("", 0, 50, 2), ("", 0, 50, 1))
    evicted = Outcome(ran(30, 80, n=[0, 1]), lost=(ran(1, 20, n=[0, 1]),))
    assert idle_while_waiting(jobs, fleet(node("n")), [evicted, Outcome()]) == 8 * (1 + 10)


@pytest.mark.parametrize("seed", range(3))
def test_private_clusters_that_share_a_node_idle_as_much_as_not_borrowing(seed):
    cluster = fleet(*racks(3), team("a", cell(12)), team("b", cell(12)))
    assert idle(busy_trace(seed), cluster, PRIVATE) == idle(busy_trace(seed), cluster, Policy("berth", False)) > 0


@pytest.mark.parametrize("teams", [(), (team("lab", cell(144)),)], ids=["no teams", "one team"])
def test_a_notebook_and_a_waiting_gang_do_not_keep_the_rest_of_the_cluster_idle(teams):
    """The gang needs all 144 GPUs, and one is taken for a month. Meanwhile a small job arrives every hour."""
    month, hours = 720 * HOUR, 72
    small = [("lab", hour * HOUR, HOUR, 8) for hour in range(1, hours)]
    jobs, cluster = trace(("lab", 0, month, 1), ("lab", 1, HOUR, 144), *small), fleet(*racks(18), *teams)
    outcomes = run(jobs, cluster, BERTH)
    assert outcomes[1].run.start == month
    assert max(outcome.wait(job) for job, outcome in zip(jobs[2:], outcomes[2:], strict=True)) < 12 * HOUR
    # A hold may idle the gang's size times an hour plus a tenth of its wait.
    assert idle_while_waiting(jobs, cluster, outcomes) <= 144 * (1 + hours / 10) * HOUR


@pytest.mark.parametrize("policy", [Policy("berth", False), Policy("quota", False)], ids=str)
def test_a_mig_instance_counts_as_its_part_of_a_card(policy):
    divided = node("mig", 7, labels={"nvidia.com/gpu.product": "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb"})
    cluster = fleet(divided, node("whole", 1), team("a", cell(2, gpuType="1g.10gb")))
    jobs = trace(*[("a", 0, 7 * HOUR, 1, 0, ("1g.10gb",))] * 3)
    outcomes = run(jobs, cluster, policy)
    summary = summarise(jobs, cluster, policy, outcomes, outcomes)
    assert (summary.overall.gpus, summary.tenants["a"].gpus) == (2, 0.286)
    assert (summary.overall.gpu_hours, summary.overall.allocation) == pytest.approx((3, 3 / (2 * 14)))
    assert summary.idle_while_waiting_gpu_hours == pytest.approx(5)
