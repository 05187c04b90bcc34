"""Submit jobs.yaml to a throwaway sandbox, and show what Berth did with it. `make demo` runs this."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from berth.sandbox.binaries import fetch_binaries
from berth.sandbox.errors import SandboxError, SandboxUnavailable
from berth.sandbox.lifecycle import Sandbox

CLUSTER = Path(__file__).with_name("cluster.yaml")
JOBS = Path(__file__).with_name("jobs.yaml")

_WAIT_SECONDS = 60
_STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


def main() -> int:
    # The sandbox's programs outlive whoever started them, so every way of being stopped has to unwind.
    on_stop_signals(signal.default_int_handler)
    sys.stdout.reconfigure(line_buffering=True)
    try:
        run_live(fetch_binaries())
    except SandboxUnavailable as error:
        print(f"The sandbox is not available: {error}")
        return run_offline()
    except SandboxError as error:
        print(f"demo: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def run_offline() -> int:
    print("Here are the same jobs through `berth plan examples/cluster.yaml examples/jobs.yaml`.\n")
    status = subprocess.run([sys.executable, "-m", "berth", "plan", CLUSTER, JOBS]).returncode
    return 0 if status == 1 else status  # 1 says that something waits, as one of these jobs is meant to.


def run_live(binaries: Path) -> None:
    print("Starting a Kubernetes control plane with simulated GPU nodes...")
    with temporary_sandbox() as sandbox:
        kubectl = partial(run_kubectl, binaries, sandbox)
        print("\n$ kubectl apply -f examples/jobs.yaml")
        print(kubectl("apply", "-f", str(JOBS)))
        show(settled_pods(kubectl))


@contextmanager
def temporary_sandbox() -> Iterator[Sandbox]:
    with tempfile.TemporaryDirectory(prefix="berth-demo-") as directory:
        sandbox = Sandbox(Path(directory, "sandbox"))
        try:
            sandbox.up()
            yield sandbox
        finally:
            on_stop_signals(signal.SIG_IGN)  # A second Ctrl-C must not cut the cleaning short.
            sandbox.down()
            print("\nThe sandbox is down. `berth sandbox up` starts one that stays.")


def on_stop_signals(handler: Callable | int) -> None:
    for number in _STOP_SIGNALS:
        signal.signal(number, handler)


def run_kubectl(binaries: Path, sandbox: Sandbox, *arguments: str) -> str:
    cache = sandbox.directory.parent / "kubectl"
    command = [binaries / "kubectl", f"--kubeconfig={sandbox.kubeconfig}", f"--cache-dir={cache}"]
    done = subprocess.run([*command, f"--request-timeout={_WAIT_SECONDS}s", *arguments], capture_output=True, text=True)
    if done.returncode:
        raise SandboxError(f"kubectl {' '.join(arguments)}: {done.stderr.strip()}")
    return done.stdout


def settled_pods(kubectl: Callable[..., str]) -> list[dict]:
    """Every Job's pods, once each is bound or has been told that there is no room."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while time.monotonic() < deadline:
        items = json.loads(kubectl("get", "jobs,pods", "-o", "json"))["items"]
        wanted = sum(item["spec"]["parallelism"] for item in items if item["kind"] == "Job")
        pods = [item for item in items if item["kind"] == "Pod"]
        if len(pods) == wanted and all(node_of(pod) or why_no_room(pod) for pod in pods):
            return pods
        time.sleep(0.3)
    raise SandboxError(f"the pods were not scheduled within {_WAIT_SECONDS} s:\n{kubectl('get', 'pods', '-o', 'wide')}")


def node_of(pod: dict) -> str:
    return pod["spec"].get("nodeName", "")


def why_no_room(pod: dict) -> str:
    conditions = pod["status"].get("conditions", [])
    return next((each["message"] for each in conditions if each.get("reason") == "Unschedulable"), "")


def show(pods: list[dict]) -> None:
    waiting: dict[str, str] = {}
    print(f"Bound\n  {'POD':16}{'NODE':12}GPUS")
    for pod in pods:
        meta = pod["metadata"]
        if node_of(pod):
            print(f"  {meta['name']:16}{node_of(pod):12}{meta['annotations']['berth.dev/gpus']}")
        else:
            waiting[meta["labels"]["job-name"]] = why_no_room(pod)
    print("\nWaiting")
    for job, reason in waiting.items():
        print(f"  {job}: {reason}")


if __name__ == "__main__":
    sys.exit(main())
