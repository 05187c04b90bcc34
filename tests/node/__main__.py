"""Run the tests that need a real kubelet: `python -m tests.node [PYTEST ARGUMENTS]`, as root.

pytest runs in a network namespace that has only loopback, so runs can go side by side, and in a PID namespace,
so the kernel ends whatever it started. `--check` only prints what this machine lacks for them, if anything.
See conftest.py for the fixtures.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests import debian
from tests.node import cgroups, programs
from tests.node.machine import ADDRESS

_PRIVATE = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
# The shell stays as process 1, which has to reap the orphans.
_WITH_LOOPBACK = ["sh", "-c", f'ip link set lo up && ip address add {ADDRESS}/32 dev lo && "$@"; exit $?', "sh"]
_ENDINGS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP


def main(arguments):
    lack = what_the_machine_lacks()
    obstacle = f"The tests on a real kubelet cannot run here: they need {lack}." if lack else ""
    if arguments == ["--check"]:
        print(obstacle, end="")
        return 0
    if obstacle:
        return obstacle
    path = os.pathsep.join([*map(str, programs.fetch_all()), os.environ["PATH"]])
    for ending in _ENDINGS:
        signal.signal(ending, _interrupt)
    with ExitStack() as undo:
        directory = Path(undo.enter_context(tempfile.TemporaryDirectory(prefix="berth-node-")))
        undo.callback(cgroups.remove, directory.name)
        cgroups.create(directory.name)

        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        environment |= {"PATH": path, "BERTH_NODE_RUN": str(directory)}
        pytest = [sys.executable, "-m", "pytest", "-o", "testpaths=tests/node", f"--basetemp={directory / 'tests'}"]
        command = ["setpriv", "--pdeathsig=KILL", *_PRIVATE, *_WITH_LOOPBACK, *pytest, *arguments]
        run = subprocess.Popen(command, env=environment)
        undo.callback(run.wait)
        undo.callback(run.kill)
        return run.wait()


def what_the_machine_lacks():
    if sys.platform != "linux" or os.geteuid() != 0:
        return "root on Linux"
    if not debian.is_available():
        return "Debian, whose containerd they use"
    if missing := [tool for tool in ("ip", "nsenter", "setpriv", "unshare") if not shutil.which(tool)]:
        return f"{' and '.join(missing)} (from iproute2 and util-linux)"
    if not (cgroups.ROOT / "memory/memory.limit_in_bytes").exists():
        return "cgroup v1"
    ours = cgroups.named("any")
    if "memory" not in ours or not all(os.access(cgroup.parent, os.W_OK) for cgroup in ours.values()):
        return "the right to make cgroups"
    trial = subprocess.run([*_PRIVATE, "--cgroup", "--ipc", "--uts", *_WITH_LOOPBACK, "true"], capture_output=True)
    if trial.returncode != 0:
        return f"the right to make namespaces ({trial.stderr.decode().strip()})"
    return None


def _interrupt(number, _frame):
    for ending in _ENDINGS:  # A second Ctrl-C must not cut the cleaning short.
        signal.signal(ending, signal.SIG_IGN)
    sys.exit(128 + number)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
