"""A short fault run, and proof that its checker can fail. docs/faults.md has the long one."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest

from tests.faults.checker import EVICTED, LOST, MISCOUNTED, OVERBOOKED, PARTIAL, STARVED, STRAY, Checker
from tests.faults.faults import HEAVY, LIGHT
from tests.faults.run import run, schedule
from tests.faults.stage import staged


@pytest.fixture(scope="module")
def stage(binaries, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the fault run reads /proc")
    with staged(tmp_path_factory.mktemp("faults")) as stage:
        yield stage


@pytest.mark.timeout(600)
def test_no_rule_is_broken_through_a_kill_a_pause_a_restart_and_every_lesser_fault(stage):
    result = asyncio.run(run(stage, seed=1, faults=21))
    assert result.violations == {}
    assert result.mid_gang
    assert result.faults["kill_recorder"]
    assert result.tally["GPU-seconds recorded"]
    assert result.tally["jobs that ran"] >= 20
    assert all(result.tally[f"finished: {kind}"] for kind in ("gang", "sweep", "elastic"))
    assert any(name.startswith("members failed") for name in result.tally)


@pytest.mark.parametrize(
    ("flaws", "rules"),
    [
        ("forgets_bound_pods", {OVERBOOKED}),
        ("binds_one_member", {PARTIAL}),
        ("ends_owners", {EVICTED, LOST}),
        ("ignores_gangs,binds_no_head", {STARVED, STRAY}),
    ],
)
def test_the_checker_fails_a_broken_scheduler(stage, flaws, rules):
    def has_shown(checker):
        """Starvation is judged only at the end, by when a gang must have come."""
        found = {broken for broken, _ in checker.violations}
        found |= {STARVED for name in checker.jobs if name.startswith("gang")}
        return rules <= found and checker.tally["jobs that ran"] >= 3

    programs = [("tests.faults.broken", flaws)]
    options = {"programs": programs, "patience": 3, "calm_until": has_shown, "drain": STARVED in rules}
    result = asyncio.run(run(stage, seed=1, faults=0, **options))
    assert rules <= {broken for broken, _ in result.violations}


def test_the_checker_fails_a_history_of_what_never_ran():
    checker = Checker(1)
    checker.judge_history(0.01, [{"name": "ghost", "ended": "2027-01-01T00:00:00Z"}])
    assert checker.violations.keys() == {(MISCOUNTED, "usage"), (MISCOUNTED, "ghost")}


def test_the_checker_shares_no_code_with_berth():
    code = "import sys, tests.faults.checker, tests.faults.client; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[1], text=True).split()
    assert "tests.faults.checker" in modules
    assert [name for name in modules if name.startswith("berth")] == []


def test_a_seed_fixes_the_faults():
    assert schedule(1, 50) == schedule(1, 50) != schedule(2, 50)
    assert set(schedule(1, 50)) == {*HEAVY, *LIGHT}
