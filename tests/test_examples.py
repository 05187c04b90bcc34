"""The examples do what their comments and the README say."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from berth.sandbox.fleet import default_fleet
from berth.sandbox.state import StateDirectory
from tests.build import plan
from tests.command import berth

ROOT = Path(__file__).parent.parent
CLUSTER, JOBS, DEMO = (ROOT / "examples" / name for name in ("cluster.yaml", "jobs.yaml", "demo.py"))
NVLINK_PAIRS = [(0, 2), (1, 3)]


@pytest.fixture
def scratch(tmp_path):
    """The demo's TMPDIR."""
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def run_demo(**environment):
    command = [sys.executable, DEMO]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize("nodes", [[yaml.safe_load(CLUSTER.read_text())], default_fleet()], ids=["example", "sandbox"])
def test_the_jobs_land_as_their_comments_say(nodes):
    pods = plan(*nodes, *yaml.safe_load_all(JOBS.read_text()))
    train = [pods[f"train-{rank}"].node for rank in range(4)]
    assert train == [f"{train[0][:-1]}{rank}" for rank in range(4)]
    assert {pods[name].node for name in ("pair-0", "share-0", "share-1")} == {"a100-0"}
    assert pods["pair-0"].gpus in NVLINK_PAIRS
    assert pods["share-0"].gpus == pods["share-1"].gpus
    assert [name for name, pod in pods.items() if not pod.node] == [f"too-wide-{rank}" for rank in range(5)]
    assert "in one subblock" in pods["too-wide-0"].reason


def test_the_manual_shows_the_real_plan_for_claims():
    done = berth("plan", ROOT / "examples" / "claims.yaml")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout in (ROOT / "docs" / "dra.md").read_text()


def test_the_readme_shows_the_real_plan():
    done = berth("plan", CLUSTER, JOBS)
    assert (done.returncode, done.stderr) == (1, "")
    assert done.stdout in (ROOT / "README.md").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="the cache is moved by an XDG variable")
def test_without_a_control_plane_the_demo_says_so_and_plans(tmp_path):
    (tmp_path / "file").touch()
    done = run_demo(XDG_CACHE_HOME=str(tmp_path / "file"))
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith("The sandbox is not available: cannot fetch Kubernetes")
    assert done.stdout.endswith(berth("plan", CLUSTER, JOBS).stdout)


@pytest.mark.usefixtures("binaries")
def test_the_demo_shows_what_was_bound_and_cleans_up(scratch):
    done = run_demo(TMPDIR=str(scratch))
    assert (done.returncode, done.stderr) == (0, "")
    train = re.findall(r"train-(\d)-\w+ +(h100-\w+)-(\d) +0,1,2,3,4,5,6,7\n", done.stdout)
    assert train == [(rank, train[0][1], rank) for rank in "0123"]
    assert re.search(r"pair-\w+ +a100-0 +(0,2|1,3)\n", done.stdout)
    first, second = re.findall(r"share-\w+ +a100-0 +(\d)\n", done.stdout)
    assert first == second
    assert "too-wide: Needs 5 pods of 8 GPUs in one subblock" in done.stdout
    assert not list(scratch.iterdir())


@pytest.mark.usefixtures("binaries")
def test_ctrl_c_leaves_nothing_behind(scratch):
    options = {"env": os.environ | {"TMPDIR": str(scratch)}, "start_new_session": True}
    with subprocess.Popen([sys.executable, DEMO], stdout=subprocess.PIPE, text=True, **options) as demo:
        try:
            assert any("kubectl apply" in line for line in demo.stdout)
            (directory,) = scratch.glob("*/sandbox")
            processes = StateDirectory(directory).read().processes
        finally:
            os.killpg(demo.pid, signal.SIGINT)  # As a terminal does, so that its kubectl ends too
        demo.communicate(timeout=60)
    assert demo.returncode == 130
    assert processes
    assert not any(process.running() for process in processes)
    assert not list(scratch.iterdir())


def test_the_teams_example_fits_its_cluster():
    done = berth("plan", CLUSTER, CLUSTER.with_name("teams.yaml"))
    assert (done.returncode, done.stderr) == (0, "")
    assert "vision: 10 guaranteed, 8 used, 4 borrowed, 0 unseated" in done.stdout
