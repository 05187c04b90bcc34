import os
import stat
import subprocess
import sys
from dataclasses import replace

import pytest

from berth.sandbox import binaries as fetching
from berth.sandbox import lifecycle
from berth.sandbox.errors import SandboxError, SandboxUnavailable
from berth.sandbox.lifecycle import Sandbox
from berth.sandbox.processes import spawn
from berth.sandbox.state import StateDirectory


def berth_sandbox(action, directory, **environment):
    command = [sys.executable, "-m", "berth", "sandbox", action, "--dir", directory]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, env=os.environ | environment)


@pytest.mark.usefixtures("binaries")
def test_up_twice_and_down(tmp_path):
    directory = tmp_path / "my sandbox"
    try:
        first = berth_sandbox("up", directory)
        assert first.returncode == 0, first.stderr
        assert stat.S_IMODE(directory.stat().st_mode) == 0o700
        processes = StateDirectory(directory).read().processes

        second = berth_sandbox("up", directory)
        assert (second.returncode, second.stdout) == (0, first.stdout)
        assert "already up" in second.stderr
        assert StateDirectory(directory).read().processes == processes

        script = """
            kubectl run hello --image=none --overrides='{"spec": {"schedulerName": "berth"}}'
            kubectl wait --for=condition=Ready pod/hello
            kubectl get vc
            kubectl get lease berth -n kube-system --as=a-stranger 2>&1 | grep Forbidden
            kubectl run typo --image=none --overrides='{"spec": {"schedulerName": "berth"}}' \\
                --annotations=berth.dev/sku=none 2>&1 | grep 'needs a virtual cluster'
        """
        environment = os.environ | {"KUBECACHEDIR": str(tmp_path / "cache")}
        subprocess.run(["sh", "-ec", first.stdout + script], check=True, timeout=60, env=environment)
    finally:
        down = berth_sandbox("down", directory)
    assert down.returncode == 0, down.stderr
    assert not any(process.running() for process in processes)
    assert not directory.exists()


def test_a_failed_start_leaves_only_its_logs(binaries, tmp_path, monkeypatch):
    broken = tmp_path / "bin"
    broken.mkdir()
    (broken / "etcd").symlink_to(binaries / "etcd")
    (broken / "kube-apiserver").write_text("#!/bin/sh\necho no room at the port; exit 1\n")
    (broken / "kube-apiserver").chmod(0o700)
    started = []
    monkeypatch.setattr(lifecycle, "fetch_binaries", lambda: broken)
    monkeypatch.setattr(lifecycle, "spawn", lambda *args: started.append(spawn(*args)) or started[-1])

    sandbox = Sandbox(tmp_path / "sandbox")
    with pytest.raises(SandboxError) as caught:
        sandbox.up()
    log = sandbox.logs / "kube-apiserver.log"
    assert str(caught.value) == f"kube-apiserver exited: no room at the port; see {log}"
    assert [process.running() for process in started] == [False, False]
    assert {path.name for path in sandbox.directory.iterdir()} == {"berth-sandbox.json", "logs"}

    (sandbox.directory / "notes.txt").write_text("mine")
    assert sandbox.down()
    assert [path.name for path in sandbox.directory.iterdir()] == ["notes.txt"]


@pytest.mark.usefixtures("binaries")
def test_a_directory_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "kubeconfig").write_text("mine")
    up, down = berth_sandbox("up", tmp_path), berth_sandbox("down", tmp_path)
    assert (up.returncode, down.returncode) == (2, 0)
    assert "holds other files" in up.stderr
    assert "no sandbox" in down.stderr
    assert (tmp_path / "kubeconfig").read_text() == "mine"


def test_a_reused_process_id_is_not_killed(tmp_path):
    bystander = spawn("bystander", ["sleep", "60"], tmp_path / "log", os.environ)
    try:
        replace(bystander, birth="before the last reboot").kill()
        assert bystander.running()
    finally:
        bystander.kill()
    assert not bystander.running()


def test_a_failed_download_is_explained_and_not_taken_for_a_finished_one(tmp_path, monkeypatch):
    monkeypatch.setattr(fetching.platformdirs, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(fetching, "_CHANNEL", (tmp_path / "no-channel").as_uri())
    programs = tmp_path / "berth" / f"kubernetes-{fetching.KUBERNETES}" / "bin"
    programs.mkdir(parents=True)
    for name in fetching._PROGRAMS:
        (programs / name).touch()
    with pytest.raises(SandboxUnavailable, match=r"\Acannot fetch Kubernetes .*no-channel.*\Z"):
        fetching.fetch_binaries()
    assert not programs.exists()


@pytest.mark.skipif(sys.platform != "linux", reason="the cache is moved by an XDG variable")
def test_an_unavailable_control_plane_is_one_line_and_status_1(tmp_path):
    (tmp_path / "file").touch()
    up = berth_sandbox("up", tmp_path / "sandbox", XDG_CACHE_HOME=str(tmp_path / "file"))
    assert (up.returncode, up.stdout, up.stderr.count("\n")) == (1, "", 1)
    assert up.stderr.startswith("berth: cannot fetch Kubernetes")
    assert not (tmp_path / "sandbox").exists()
