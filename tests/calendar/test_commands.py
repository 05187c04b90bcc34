"""Dates in `berth plan` and `berth simulate`."""

import json

import pytest
import yaml

from tests.build import cell, node, pod, racks, team, window
from tests.command import berth

NOW, IN_AN_HOUR, TOMORROW = "2040-01-05T08:00:00Z", "2040-01-05T09:00:00Z", "2040-01-06T08:00:00Z"


def plan(*manifests, flags=("--now", NOW, "-o", "json")):
    return berth("plan", "-", *flags, stdin=yaml.safe_dump_all(manifests))


def dated(gpus=8, start=None, until=None):
    return cell(gpus, **{word: date for word, date in (("from", start), ("until", until)) if date})


def test_a_plan_gives_a_start_to_each_pod_that_waits():
    manifests = node("n"), pod("running", 8, on="n", max_runtime="1h"), pod("next", 8), pod("last", 8), pod("cpu")
    assert [each["start"] for each in json.loads(plan(*manifests).stdout)["pods"]] == [
        {"expected": IN_AN_HOUR, "latest": IN_AN_HOUR},
        {"expected": None, "latest": None},
        None,
    ]
    expected = f"In its way: default/running. Expected to start at {IN_AN_HOUR}, and by {IN_AN_HOUR} at the latest."
    assert expected in plan(*manifests, flags=("--now", NOW)).stdout


def test_a_shortfall_at_a_later_date_fails_a_check_of_the_guarantees():
    done = plan(node("n"), team("a", cell(8)), team("b", dated(start=TOMORROW)))
    [problem] = json.loads(done.stdout)["problems"]
    assert (done.returncode, problem["virtualCluster"], problem["message"][:23]) == (1, "b", f"at {TOMORROW}")
    assert plan(node("n"), team("a", dated(until=TOMORROW)), team("b", dated(start=TOMORROW))).returncode == 0


def test_a_plan_shows_what_a_window_does():
    manifests = (
        node("n", labels={"pool": "a"}),
        window("w", IN_AN_HOUR, pool="a"),
        pod("running", 1, on="n"),
        pod("p", 1),
    )
    assert "default/p: Node n is in the maintenance window w" in plan(*manifests).stderr
    result = json.loads(plan(*manifests, flags=("--now", IN_AN_HOUR, "-o", "json")).stdout)
    assert result["evictions"] == [{"namespace": "default", "name": "running", "for": "maintenance"}]
    assert result["pods"][0]["start"]["latest"] == "2040-01-05T13:00:00Z"


def test_a_drain_lists_every_gang_that_it_interrupts():
    wide = [pod(f"wide-{n}", 4, on=f"a0-{n}", gang="wide", gang_size=2) for n in range(2)]
    manifests = *racks(3), *wide, pod("one", 1, on="a0-0"), pod("safe", 1, on="a0-2")
    assert json.loads(plan(*manifests, flags=("--without-node", "a0-0", "-o", "json")).stdout)["interrupted"] == [
        {"namespace": "default", "name": "one", "pods": 1, "devices": 1, "nodes": ["a0-0"]},
        {"namespace": "default", "name": "wide", "pods": 2, "devices": 8, "nodes": ["a0-0"]},
    ]


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (team("a", dated(start="2040-01-05T08:00:00")), "from: '2040-01-05T08:00:00' has no time zone; write 2040-"),
        (team("a", dated(until="2040-01-05")), "has no time zone; write 2040-01-05T00:00:00Z"),
        (team("a", dated(start="Tuesday")), "'Tuesday' is not a time; write it like"),
        (team("a", dated(start=TOMORROW, until=NOW)), f"until: {NOW} is not after from"),
        (team("a", dated(until="2020-01-01T00:00:00Z")), "until: 2020-01-01T00:00:00Z is in the past; give a later"),
        (window("w", "2020-01-01T00:00:00Z"), "is in the past, so it ended at 2020-01-01T04:00:00Z; give a later"),
        (window("w", NOW, "4"), "spec.duration: '4' is not a duration"),
        (window("w", NOW, "4h", "2h"), "the nodes would never return"),
        (window("w", ""), "spec.start is missing"),
    ],
)
def test_a_bad_date_is_named_with_its_fix(manifest, message):
    done = plan(node("n"), manifest, flags=())
    assert (done.returncode, message in done.stderr) == (2, True), done.stderr


def test_a_date_that_has_passed_since_it_was_applied_is_no_mistake():
    stored = team("a", dated(until="2020-01-01T00:00:00Z"))
    stored["metadata"]["uid"] = "1"
    done = plan(node("n"), stored, window("weekly", "2020-01-01T00:00:00Z", every="7d"), flags=())
    assert (done.returncode, "past" in done.stderr) == (0, False)


@pytest.mark.parametrize("dates", [True, False], ids=["dates", "Unix time"])
def test_a_replay_keeps_a_booking_and_foresees_its_start(tmp_path, dates):
    (tmp_path / "cluster.json").write_text(json.dumps([*racks(2), team("big", dated(16, IN_AN_HOUR, TOMORROW))]))
    submit, start = (NOW, 0) if dates else (2209363200, 2209363200)
    trace = f"id,tenant,submit,duration,gpus\nguest,,{submit},9000,8\nrun,big,{submit},7200,16\n"
    done = berth("simulate", "-", "--cluster", tmp_path / "cluster.json", "--estimates", "-o", "json", stdin=trace)
    result = json.loads(done.stdout)
    assert [result["jobs"][1][key] - start for key in ("start", "expected", "latest")] == [3600] * 3
    assert [result["summary"]["estimates"][key] for key in ("jobs", "exact", "past_latest")] == [1, 1, 0]
