"""A short fault run, and proof that its checker can fail. docs/faults.md has the long one."""

import asyncio
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

from tests.faults.checker import BARRED, Checker
from tests.faults.faults import HEAVY, LIGHT
from tests.faults.replica import HOLD_AFTER
from tests.faults.rules import (
    ABANDONED,
    EVICTED,
    FAILED,
    IDLE,
    IN_VAIN,
    OVERBOOKED,
    PARTIAL,
    STARVED,
    STRAY,
)
from tests.faults.run import run, schedule, scheduling
from tests.faults.stage import staged
from tests.faults.workloads import draw, plain_job


@pytest.fixture(scope="module")
def stage(binaries, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the fault run reads /proc")
    with staged(tmp_path_factory.mktemp("faults")) as stage:
        yield stage


def broken(checker):
    return {rule for rule, _ in checker.violations}


async def until(holds):
    async with asyncio.timeout(120):
        while not holds():
            await asyncio.sleep(0.2)


@pytest.mark.timeout(600)
def test_no_rule_is_broken_through_a_kill_a_pause_a_restart_and_every_lesser_fault(stage):
    result = asyncio.run(run(stage, 1, schedule(1, 21, light_per_round=6)))
    assert result.violations == {}
    assert result.mid_gang
    assert result.faults["kill_recorder"]
    assert result.tally["device-seconds recorded"]
    assert result.tally["jobs that ran"] >= 20
    assert all(
        result.tally[f"finished: {kind}"]
        for kind in ("gang", "sweep", "elastic", "jobset", "torch", "tpu", "claims", "volumes")
    )
    assert any(name.startswith("members failed") for name in result.tally)


def on(host, priority="low"):
    return {"spec": {"nodeSelector": {"kubernetes.io/hostname": host}, "priorityClassName": priority}}


def owner(pods=2):
    return plain_job("gang", "vision", pods, 8, capacity="guaranteed")


@pytest.mark.parametrize(
    ("flaws", "workloads", "rules"),
    [
        (
            "forgets_where_pods_are",
            [plain_job("solo", "guests", 1, 8, **on("h100-a1-0")) for _ in range(2)],
            {OVERBOOKED},
        ),
        ("binds_one_member", [owner()], {PARTIAL}),
        ("ends_owners", [owner(1), plain_job("solo", "guests", 1, 8)], {EVICTED, FAILED}),
        (
            "ignores_gangs,binds_no_head",
            [draw("elastic", Random(1)), plain_job("gang", "guests", 2, 8)],
            {STARVED, STRAY},
        ),
    ],
)
def test_the_checker_fails_a_broken_scheduler(stage, flaws, workloads, rules):
    async def until_shown(checker):
        async with scheduling(stage, checker, [flaws]) as (_, flow, _):
            for workload in workloads:
                await until(lambda: all(checker.jobs[name].bound for name in flow.open))
                await flow.add(workload)
            await until(lambda: rules - {STARVED} <= broken(checker))
            if STARVED in rules:  # It is judged only at the end.
                await until(lambda: IDLE in broken(checker))
                checker.conclude(drained=True)

    asyncio.run(until_shown(checker := Checker(3)))
    assert rules <= broken(checker)
    assert STARVED not in rules or (STARVED, workloads[-1].name) in checker.violations


def test_the_checker_fails_vain_evictions_an_endless_hold_and_a_job_left_suspended(stage):
    victim, barred = (
        plain_job("victim", "lab", 1, 8, **on("agent-0")),
        plain_job(BARRED, "lab", 1, 8, **on("agent-0", "high")),
    )
    guest, urgent = (
        plain_job("guest", "guests", 1, 8, **on("agent-1")),
        plain_job("urgent", "guests", 1, 8, **on("agent-1", "high")),
    )
    endless, large, small = (plain_job("solo", "guests", 1, gpus, **on("a100-0")) for gpus in (1, 4, 2))

    async def until_shown(checker):
        flaws = "evicts_without_checking,holds_for_ever,resumes_no_guests"
        async with scheduling(stage, checker, [flaws]) as (_, flow, _):
            await asyncio.gather(*map(flow.add, (victim, guest, endless)))
            await until(lambda: checker.tally["jobs that ran"] == 3)
            await asyncio.gather(*map(flow.add, (barred, urgent, large)))
            await until(lambda: checker.jobs[large.name].pods)
            await asyncio.sleep(HOLD_AFTER + 1)
            await flow.add(small)
            await until(lambda: checker.evicted_in_vain() and {IDLE, ABANDONED} <= broken(checker))
            checker.conclude(drained=False)

    asyncio.run(until_shown(checker := Checker(10)))
    assert checker.violations.keys() == {(IN_VAIN, victim.name), (IDLE, small.name), (ABANDONED, guest.name)}


def test_the_checker_shares_no_code_with_berth():
    code = "import sys, tests.faults.checker, tests.faults.witness; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True).split()
    assert "tests.faults.checker" in modules
    assert [name for name in modules if name.startswith("berth")] == []


def test_a_seed_fixes_the_faults():
    assert schedule(1, 50) == schedule(1, 50) != schedule(2, 50)
    assert set(schedule(1, 105)) == {*HEAVY, *LIGHT}
