"""A researcher's day with no YAML, in real containers."""

import fcntl
import json
import os
import pty
import random
import select
import shlex
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager
from hashlib import sha256

import pytest

from tests.command import berth
from tests.live import bound
from tests.node.image import IMAGE


@pytest.fixture
def run(node, tmp_path, monkeypatch):
    config = json.loads(node.kubectl("config", "view", "--flatten", "-o", "json"))
    config["contexts"][0]["context"]["namespace"] = node.namespace
    (tmp_path / "own").write_text(json.dumps(config))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "own"))
    monkeypatch.setenv("BERTH_IMAGE", IMAGE)

    def run(line, *program, status=0):
        done = berth(*shlex.split(line), *(["--", *program] if program else []))
        assert done.returncode == status, done.stdout + done.stderr + node.kubectl("get", "events")
        return done.stdout

    return run


@pytest.fixture
def shared(node):
    """A directory of the node's, which the claim `shared` mounts."""
    storage = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    path, size = f"/var/lib/{node.namespace}", {"storage": "1Mi"}
    volume = storage | {"capacity": size, "hostPath": {"path": path}}
    claim = storage | {"resources": {"requests": size}, "volumeName": node.namespace}
    node.machine.path(path).mkdir()
    node.apply(
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": node.namespace}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "shared"}, "spec": claim},
    )
    return node.machine.path(path)


def test_local_code_runs_with_its_secrets_in_a_restricted_namespace(node, run, tmp_path, monkeypatch):
    node.kubectl("label", "namespace", node.namespace, "pod-security.kubernetes.io/enforce=restricted")
    node.kubectl("create", "secret", "generic", "wandb", "--from-literal=WANDB_KEY=swordfish")
    monkeypatch.setenv("HF_TOKEN", "hunter2 $(RANK)")
    (code := tmp_path / "code" / "lib").mkdir(parents=True)
    (code / "table").write_bytes(table := random.Random(1).randbytes(1_200_000))  # More than one Secret holds.
    script = '#!/bin/sh\necho "$HF_TOKEN $WANDB_KEY $(id -u)"; touch lib/new; ls . lib | xargs; sha256sum lib/table'
    for name, text in {"main.sh": script, ".gitignore": "private", "private": ""}.items():
        (code.parent / name).write_text(text)
    (code.parent / "main.sh").chmod(0o700)
    node.start_berth()

    run(f"submit t --workdir {code.parent} -e HF_TOKEN --secret wandb", "./main.sh")

    node.wait(lambda: node.get("job", "t")["status"].get("succeeded"), timeout=60)
    assert run("logs t").splitlines() == [
        "hunter2 $(RANK) swordfish 1000",
        ".: lib main.sh lib: new table",
        f"{sha256(table).hexdigest()}  lib/table",
    ]
    assert "hunter2" not in node.kubectl("get", "jobs,pods", "-o", "json")
    run("delete t")
    node.wait(lambda: [each["metadata"]["name"] for each in node.get("secrets")] == ["wandb"])


def test_a_sweep_runs_five_at_a_time_and_the_job_after_it_only_then(node, run, shared):
    def events():
        return (shared / "events").read_text().split() if (shared / "events").exists() else []

    node.start_berth()
    each = "cd /s; echo +$JOB_COMPLETION_INDEX >>events; until [ -e go ]; do sleep 0.2; done; echo - >>events"
    run("submit sweep --array 20%5 --volume shared:/s", "sh", "-c", each)
    run("submit report --after sweep --volume shared:/s", "sh", "-c", "echo report >>/s/events")

    node.wait(lambda: len(events()) == 5, timeout=90)
    _, *rows = sorted(run("list").splitlines())
    assert "after sweep" in rows[0]
    assert "0 done, 5 running, 15 waiting" in rows[1]
    (shared / "go").touch()
    run("wait report --timeout 150")

    *sweep, last = events()
    assert (last, sorted(int(each) for each in sweep if each != "-")) == ("report", list(range(20)))
    assert max(end - 2 * sweep[:end].count("-") for end in range(41)) == 5
    assert "20 done" in run("list")


# Rank 0 counts and saves. Each rank dies when the other does, as they would in a collective.
TRAIN = """
cd /s; step=$(cat checkpoint || echo 0); echo "rank $RANK starts at $step" | tee -a starts
trap 'echo "told to stop"; rm -f alive-$RANK; exit 143' TERM
touch alive-$RANK; until [ -e alive-$((1 - RANK)) ]; do sleep 0.1; done
until [ -e finish ]; do
    if [ $RANK = 1 ] && rm crash 2>/dev/null; then echo "out of luck"; rm alive-1; exit 7; fi
    [ -e alive-$((1 - RANK)) ] || { echo "lost my peer"; rm alive-$RANK; exit 1; }
    if [ $RANK = 0 ]; then step=$((step + 1)); echo $step >part; mv part checkpoint; fi
    sleep 0.5
done
"""


def test_two_ranks_resume_together_after_a_crash_and_a_drain_and_their_last_lines_are_kept(node, run, shared):
    def wait_for_progress(attempt):
        def steps():
            return [int(line.split()[-1]) for line in (shared / "starts").read_text().splitlines()]

        node.wait(lambda: (shared / "checkpoint").exists() and len(steps()) == 2 * attempt, timeout=90)
        node.wait(lambda: int((shared / "checkpoint").read_text()) > steps()[-1])
        return steps()[-1]

    node.start_webhook()
    node.start_berth()
    run("submit t --nodes 2 --max-restarts 1 --volume shared:/s", "sh", "-c", TRAIN)
    assert wait_for_progress(1) == 0
    (shared / "crash").touch()
    assert (resumed := wait_for_progress(2)) > 0
    node.kubectl(
        "drain", node.name, "--delete-emptydir-data", "--pod-selector=batch.kubernetes.io/job-completion-index=1"
    )
    node.kubectl("uncordon", node.name)
    assert wait_for_progress(3) > resumed
    (shared / "finish").touch()
    run("wait t --timeout 60")

    node.kubectl("delete", "pods", "--all")
    lines = run("logs t --previous --rank 1").splitlines()
    assert [line for line in lines if line in ("out of luck", "told to stop")] == ["out of luck", "told to stop"]


@contextmanager
def terminal(node, line):
    """Yields the process, and a function that types a line and waits for a text."""
    keyboard, device = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "berth", *shlex.split(line)],
        stdin=device,
        stdout=device,
        stderr=device,
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )

    def converse(typed, expected):
        os.write(keyboard, typed.encode())
        screen = ""
        while expected not in screen:
            assert select.select([keyboard], [], [], 45)[0], f"{expected!r} is not in {screen!r}"
            screen += os.read(keyboard, 4096).decode(errors="replace")

    try:
        yield process, converse
    finally:
        process.kill()
        process.wait()
        os.close(keyboard)
        os.close(device)


def test_a_shell_and_exec_work_through_a_terminal_and_the_gpu_is_given_back(node, gpus, run):
    with terminal(node, "shell --gpus 1") as (shell, converse):
        converse("", " # ")
        converse("tty >/tmp-file; echo $(ls /dev/nvidia* | wc -l) card\n", "1 card")
        name = bound(node)[0]["metadata"]["labels"]["job-name"]
        assert run(f"exec {name}", "sh", "-c", "cat /tmp-file; exit 3", status=3).startswith("/dev/pts/")
        with terminal(node, f"exec {name}") as (other, talk):
            talk("", " # ")
            talk("echo $(tty | cut -c 1-8)-$((6 * 7)); exit\n", "/dev/pts-42")
            assert other.wait(timeout=30) == 0
        converse("exit 5\n", "exit")
        assert shell.wait(timeout=30) == 5
    assert node.get("jobs") == []

    with terminal(node, "shell --gpus 8") as (shell, converse):  # It needs that card too.
        converse("", " # ")
        shell.send_signal(signal.SIGHUP)  # As when its window is closed.
        shell.wait(timeout=30)
    assert node.get("jobs") == []
    node.wait(lambda: not node.pods())
