"""`berth sandbox up --busy`."""

import asyncio
import json
import os
import subprocess
import sys
from collections import Counter, defaultdict
from itertools import accumulate
from types import SimpleNamespace

import pytest

from berth.sandbox.busy import flow
from berth.sandbox.busy.borrowed import borrowed_device_seconds
from berth.sandbox.busy.jobs import TEMPLATES
from berth.sandbox.busy.past import past_week
from berth.sandbox.busy.teams import DAY, GENERATED, USERS, virtual_clusters
from berth.sandbox.state import StateDirectory
from tests.sandbox.test_lifecycle import berth_sandbox

NOW = 1_800_000_000


@pytest.fixture(scope="module")
def week():
    return past_week(NOW)


def test_the_past_week_is_over_and_never_overfills_a_node(week):
    assert week == past_week(NOW)
    assert all(NOW - 7 * DAY <= pod.note.submitted <= pod.created <= pod.started <= pod.end.at <= NOW for pod in week)
    changes = defaultdict(list)
    for pod in week:
        (cards,) = pod.note.devices.values()
        changes[pod.node] += (pod.started, round(1000 * cards)), (pod.end.at, -round(1000 * cards))
    cards = {"h100": 8, "mi300x": 8, "a100": 4, "gb200": 4, "mig": 1}
    for node, amounts in changes.items():
        assert max(accumulate(amount for _, amount in sorted(amounts))) <= 1000 * cards[node.partition("-")[0]], node


def test_in_the_past_week_only_borrowers_were_evicted_and_for_a_job_that_ran(week):
    assert {pod.end.outcome for pod in week} == {"succeeded", "failed", "evicted", "deleted"}
    evicted = [pod for pod in week if pod.end.eviction]
    assert {pod.note.standing for pod in evicted} == {"borrowing"}
    assert {pod.end.eviction.series for pod in evicted} <= {pod.note.series for pod in week}


def test_the_past_weeks_borrowing_counts_towards_fair_share(week):
    counts = borrowed_device_seconds(week, virtual_clusters(NOW), NOW)
    for team in USERS:
        own = [pod for pod in week if (pod.note.team, pod.note.standing) == (team, "borrowing")]
        kept = ((pod, 0.5 ** ((NOW - (pod.started + pod.end.at) / 2) / (7 * DAY))) for pod in own)
        expected = sum(sum(pod.note.devices.values()) * (pod.end.at - pod.started) * part for pod, part in kept)
        assert counts[team] == pytest.approx(expected, rel=0.01)
    assert counts["demo-interns"] > 0
    assert counts["demo-research"] < sum(counts[f"demo-{team}"] for team in ("vision", "language", "speech"))


def test_the_flow_replaces_only_what_has_finished_and_only_after_a_pause(monkeypatch):
    clock, submitted = SimpleNamespace(monotonic=lambda: now), []

    async def request(*arguments):
        submitted.append(arguments)

    def submits(unfinished):
        submitted.clear()
        asyncio.run(jobs.submit_due(template, unfinished))
        return len(submitted)

    monkeypatch.setattr(flow, "time", clock)
    now, template = 0, next(each for each in TEMPLATES if each.at_once == 5)
    jobs = flow.Flow(None, defaultdict(lambda: SimpleNamespace(request=request)))
    assert [submits(0), submits(5), submits(3)] == [5, 0, 0]
    now += DAY
    assert [submits(3), submits(5), submits(9)] == [2, 0, 0]


@pytest.mark.usefixtures("binaries")
def test_a_running_sandbox_is_made_busy_once_and_down_ends_the_flow(tmp_path, binaries):
    directory = tmp_path / "sandbox"
    environment = os.environ | {"KUBECONFIG": str(directory / "kubeconfig"), "KUBECACHEDIR": str(tmp_path / "cache")}

    def run(*command):
        return subprocess.run(command, capture_output=True, text=True, timeout=60, env=environment)

    def berth(*arguments):
        return run(sys.executable, "-m", "berth", *arguments)

    def kubectl(*arguments):
        return run(binaries / "kubectl", *arguments)

    def read(done):
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    try:
        assert berth_sandbox("up", directory).returncode == 0
        kubectl("create", "configmap", "mine")
        assert "now has" in berth("sandbox", "up", "--busy", "--dir", directory).stderr
        processes = StateDirectory(directory).read().processes
        assert "already has" in berth("sandbox", "up", "--busy", "--dir", directory).stderr
        assert StateDirectory(directory).read().processes == processes
        assert kubectl("get", "configmap", "mine").returncode == 0

        objects = read(kubectl("get", "vc,maintenancewindows,jobs,pods", "-A", "-o", "json"))["items"]
        assert all(GENERATED.items() <= each["metadata"]["labels"].items() for each in objects)
        jobs = [each["metadata"] for each in objects if each["kind"] == "Job"]
        assert all(each["annotations"]["berth.dev/user"] in USERS[each["namespace"]] for each in jobs)

        for _ in range(20):
            status, totals = read(berth("status", "-o", "json")), Counter()
            for each in status["types"]:
                totals.update({key: each[key] for key in ("gpus", "idle", "failed")})
            if totals["idle"] <= 0.3 * totals["gpus"] and status["waiting"]:
                break
        assert 0.1 <= totals["idle"] / totals["gpus"] <= 0.3
        assert totals["failed"] == 1
        assert status["waiting"]
        interns = next(each for each in status["virtualClusters"] if each["name"] == "demo-interns")
        assert interns["borrowedDeviceHours"] > 100

        runs = read(berth("history", "-A", "-o", "json"))["runs"]
        assert {each["user"] for each in runs} == {user for users in USERS.values() for user in users}
        assert max(each["attempt"] for each in runs) > 1
        assert any(each["displacedBy"] for each in runs)
        past, present = ({each["type"] for each in runs if bool(each["ended"]) is ended} for ended in (True, False))
        assert past == present
        rows = read(berth("usage", "-A", "--since", "7d", "--step", "1d", "--by", "team", "-o", "json"))["rows"]
        assert len({row["start"] for row in rows if row["deviceHours"] > 100}) >= 7

        tenant = "--context=generated-user-3"
        pretrain = next(each["name"] for each in jobs if each["name"].startswith("pretrain"))
        assert berth("logs", pretrain, tenant).stdout.startswith("simulated container main of demo-language/pretrain")
        assert "Forbidden" in kubectl("get", "jobs", "-n", "demo-vision", tenant).stderr

        kubectl(
            "run",
            "brief",
            "--image=none",
            "--restart=Never",
            "--annotations=sandbox.berth.dev/exit-code=3",
            "--command",
            "sleep",
            "2",
        )
        kubectl("wait", "--for=jsonpath={.status.startTime}", "pod/brief")
        ending = "simulated container exited with status 3\n"
        assert kubectl("logs", "-f", "brief").stdout.endswith(ending)
        assert kubectl("logs", "--tail=1", "brief").stdout == ending
    finally:
        down = berth_sandbox("down", directory)
    assert down.returncode == 0, down.stderr
    assert processes[-1].name == "busy"
    assert not any(process.running() for process in processes)
    assert not directory.exists()
