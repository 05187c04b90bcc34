"""Run a command where Ray can reach nothing but loopback: `python -m tests.ray.isolation COMMAND...`.

Ray asks the clouds' metadata services where it is, even with its usage statistics off, and it leaves processes
behind. So the command gets a network namespace with only loopback, a PID namespace, whose end is the end of all
that it started, and a home of its own. Of the environment it keeps PATH and the variables that begin BERTH_.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]

_OUTSIDE = "RAY_TESTS_OUTER_NETWORK"
_PRIVATE = [
    *("setpriv", "--pdeathsig=KILL"),
    *("unshare", "--user", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    # The shell stays as process 1, which has to reap the orphans.
    *("sh", "-c", 'mount --bind "$HOME/resolv.conf" /etc/resolv.conf && ip link set lo up && "$@"; exit $?', "sh"),
]
_KEPT = "BERTH_", "TERM", "COLUMNS"


def run_isolated(command, *, environment=None, **options):
    """As `subprocess.run`. `environment` is added to the little that is kept."""
    with tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as home:  # The path of a socket must be short.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")  # With this, Ray does not look for a cloud.
        Path(home, "resolv.conf").write_text("nameserver 127.0.0.1\n")
        kept = {name: value for name, value in os.environ.items() if name.startswith(_KEPT)}
        own = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin", "/sbin"]),
            "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)]),
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this makes Ray listen on loopback.
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",  # With the next: no worker for each of a fake node's CPUs.
            "RAY_prestart_worker_first_driver": "0",
            _OUTSIDE: _network(),
        }
        return subprocess.run([*_PRIVATE, *command], env=kept | own | (environment or {}), **options)


def is_isolated():
    return _OUTSIDE in os.environ and os.environ[_OUTSIDE] != _network()


def what_the_machine_lacks():
    if sys.platform != "linux":
        return "Linux"
    if missing := [tool for tool in ("setpriv", "unshare") if not shutil.which(tool)]:
        return f"{' and '.join(missing)} (from util-linux)"
    trial = run_isolated(["true"], capture_output=True, text=True)
    return f"iproute2 and the right to make namespaces ({trial.stderr.strip()})" if trial.returncode else None


def main(command):
    """The command's exit status, or why it cannot run."""
    if lack := what_the_machine_lacks():
        return f"Ray cannot be isolated here: that needs {lack}."
    signal.signal(signal.SIGTERM, lambda number, _frame: sys.exit(128 + number))  # So that the home is removed.
    # A shell's background job inherits SIGINT as ignored, and it is by SIGINT's handler that Ray cancels a task.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return run_isolated(command).returncode


def _network():
    return os.readlink("/proc/self/ns/net")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
