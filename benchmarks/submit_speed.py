"""How long `berth submit` takes for a job that fits, beside kubectl creating the same objects, in a sandbox."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.harness import print_table
from berth.sandbox.binaries import fetch_binaries
from berth.sandbox.lifecycle import Sandbox


def timed(command: list[str], given: bytes = b"") -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""

    def now() -> tuple[float, float]:
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.monotonic(), used.ru_utime + used.ru_stime

    wall, cpu = now()
    subprocess.run(command, input=given, check=True, stdout=subprocess.DEVNULL)
    return now()[0] - wall, now()[1] - cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=9)
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory(prefix="berth-bench-") as directory:
        sandbox = Sandbox(Path(directory))
        sandbox.up()
        try:
            cluster = f"--kubeconfig={sandbox.kubeconfig}"
            submit = [sys.executable, "-m", "berth", "submit", cluster, "--image=x", "--gpus=1", "-eA=b"]
            kubectl = [
                str(fetch_binaries() / "kubectl"),
                cluster,
                f"--cache-dir={directory}/cache",
                "create",
                "-f",
                "-",
            ]
            ours, theirs = [], []
            for _ in range(runs):
                ours.append(timed(submit))
                theirs.append(timed(kubectl, subprocess.check_output([*submit, "--dry-run", "--show-secrets"])))
        finally:
            sandbox.down()
    peer = median(wall for wall, _ in theirs)
    rows = []
    for name, times in (("berth submit", ours), ("kubectl create", theirs)):
        wall, cpu = map(median, zip(*times, strict=True))
        rows.append([name, f"{wall:.2f} s ({wall / peer:.1f}x)", f"{cpu:.2f} s"])
    print_table(f"A Job, its Service and its Secret: the median of {runs} runs", ["Command", "Time", "CPU"], rows)


if __name__ == "__main__":
    main()
