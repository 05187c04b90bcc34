"""Real torchrun on the CPU, with gloo on loopback. Run these with `make test-torchrun`.

The scheduler, the webhook and the Job controller are real. The sandbox runs no containers, so each pod's program runs
here, with the pod's variables. Only rank 0's hostname is changed, since there is no cluster DNS.
"""

import base64
import os
import re
import signal
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from berth.sandbox.kubelet import STOP_SECONDS
from berth.translate.objects.names import COMPLETION_INDEX
from tests.command import berth

EXAMPLE = Path(__file__).parents[2] / "examples" / "checkpoint.py"
OPTIONS = "--steps=700", "--save-every=150"


class Kubelet:
    def __init__(self, cluster, directory):
        self._cluster, self._directory = cluster, directory
        self.running, self.logs = {}, {}

    def submit(self, *words):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        options = "--image=x", "--nodes=2", "--gpus=1", f"--env=PET_MASTER_PORT={port}", f"--env=MASTER_PORT={port}"
        where = "--kubeconfig", self._cluster.kubeconfig, "-n", self._cluster.namespace
        done = berth("submit", "t", "--scheduler=berth", *options, *where, *words)
        assert done.returncode == 0, done.stderr

    def until(self, condition):
        def holds():
            self._sync()
            return condition()

        try:
            return self._cluster.wait(holds, timeout=240)
        except BaseException:
            print(*(f"{name}:\n{log.read_text()[-3000:]}" for name, log in self.logs.items()), sep="\n")
            raise

    def output(self, rank):
        """Of each of its attempts."""
        return [log.read_text() for name, log in self.logs.items() if name.startswith(f"t-{rank}-")]

    def pod_of(self, rank):
        return next(name for name in self.running if name.startswith(f"t-{rank}-"))

    def kill(self, name):
        """With its workers, which torchrun puts in sessions of their own."""
        pid = self.running[name].pid
        with suppress(FileNotFoundError, ProcessLookupError):
            for each in (pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())):
                os.kill(each, signal.SIGKILL)

    def _sync(self):
        pods = {pod["metadata"]["name"]: pod for pod in self._cluster.pods()}
        for name, process in list(self.running.items()):
            is_deleted = name not in pods or "deletionTimestamp" in pods[name]["metadata"]
            if (status := process.poll()) is not None:
                del self.running[name]
                with suppress(AssertionError, TypeError):  # It can be deleted meanwhile.
                    self._cluster.end_pod(name, status if status >= 0 else 128 - status)
            elif is_deleted and not hasattr(process, "warned"):
                process.warned = True
                process.terminate()
        for name, pod in pods.items():
            if name not in self.logs and pod["status"]["phase"] == "Running":
                self._start(name, pod)

    def _start(self, name, pod):
        self._cluster.kubectl("annotate", "pod", name, f"{STOP_SECONDS}=30")
        (container,) = pod["spec"]["containers"]
        variables = {each["name"]: self._value(each, pod).replace("t-0.t", "127.0.0.1") for each in container["env"]}
        variables |= {"PATH": os.environ["BERTH_TORCH_BIN"], "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        self.logs[name] = self._directory / f"{name}.out"
        with self.logs[name].open("w") as log:
            self.running[name] = subprocess.Popen(container["command"], env=variables, stdout=log, stderr=log)

    def _value(self, variable, pod):
        match variable:
            case {"valueFrom": {"secretKeyRef": {"name": name, "key": key}}}:
                return base64.b64decode(self._cluster.get("secret", name)["data"][key]).decode()
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}} if COMPLETION_INDEX in path:
                return pod["metadata"]["annotations"].get(COMPLETION_INDEX)
        return variable["value"]


@pytest.fixture
def kubelet(cluster, tmp_path):
    if "BERTH_TORCH_BIN" not in os.environ:
        pytest.exit("These tests need PyTorch; run them with `make test-torchrun`", returncode=2)
    cluster.start_webhook()
    cluster.start_berth()
    yield (kubelet := Kubelet(cluster, tmp_path))
    for name in kubelet.running:
        kubelet.kill(name)


def has_succeeded(cluster):
    return cluster.get("job", "t")["status"].get("succeeded") == 2


@pytest.mark.timeout(900)
def test_a_gang_resumes_after_a_crash_and_after_a_drain_and_ends_as_an_undisturbed_one(cluster, kubelet, tmp_path):
    kubelet.submit("--", "python", EXAMPLE, tmp_path / "plain.pt", *OPTIONS)  # One process in each pod.
    kubelet.until(lambda: has_succeeded(cluster))
    (weights,) = re.findall("finished with .*", kubelet.output(0)[0])
    assert "rank 1 of 2 starts at step 0" in kubelet.output(1)[0]
    kubelet.logs.clear()

    kubelet.submit("--replace", "--max-restarts=1", "--", "torchrun", EXAMPLE, tmp_path / "t.pt", *OPTIONS)
    kubelet.until(lambda: "saved step" in "".join(kubelet.output(0)))
    kubelet.kill(kubelet.pod_of(1))
    kubelet.until(lambda: "saved step" in "".join(kubelet.output(0)[1:]))
    eviction = f'{{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {{"name": "{kubelet.pod_of(1)}"}}}}'
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/{kubelet.pod_of(1)}/eviction"
    cluster.kubectl("create", "--raw", path, "-f", "-", stdin=eviction)
    kubelet.until(lambda: has_succeeded(cluster))

    crashed, drained, last = kubelet.output(0)
    saved = [re.findall(r"saved step (\d+)", each)[-1] for each in (crashed, drained)]
    for rank in (0, 1):
        assert re.findall(rf"rank {rank} of 2 starts at step (\d+)", "".join(kubelet.output(rank))) == ["0", *saved]
    assert int(saved[1]) % 150, "the drained attempt saved only on its usual schedule"
    assert weights in last
