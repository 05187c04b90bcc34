"""The time and memory that `berth plan` takes on a large cluster, beside merely parsing the same file."""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from statistics import median
from typing import IO

from benchmarks.harness import GPUS_PER_NODE, node_manifest, pod_manifest, print_table

NODES, PODS, RUNS = 5_000, 10_000, 3
NODES_PER_SUBBLOCK, NODES_PER_BLOCK = 20, 500

_NVSWITCH = [["X" if a == b else "NV18" for b in range(GPUS_PER_NODE)] for a in range(GPUS_PER_NODE)]
_PARSE = "import json, sys; json.load(open(sys.argv[1]))"
_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


def nodes() -> Iterator[dict]:
    for number in range(NODES):
        name = f"n{number:04}"
        path = f"b{number // NODES_PER_BLOCK}", f"s{number // NODES_PER_SUBBLOCK}", name
        yield node_manifest(name, path, _NVSWITCH)


def single_pod(rng: random.Random, number: int) -> dict:
    gpus = rng.choice((1, 1, 2, 4))
    return pod_manifest(f"pod-{number}", gpus, {}, cpu=gpus * rng.randint(2, 16))


def single_pods(rng: random.Random) -> Iterator[dict]:
    return (single_pod(rng, number) for number in range(PODS))


def mixed_pods(rng: random.Random) -> Iterator[dict]:
    """About 30% of the pods are in gangs of whole nodes, 40% are single and 30% are shares."""
    number = 0
    while number < PODS:
        (kind,) = rng.choices(("gang", "single", "share"), (2.5, 40, 30))
        size = min(rng.choice((2, 4, 8, 16, 32)), PODS - number) if kind == "gang" else 1
        if kind == "gang":
            gang = {"gang": f"gang-{number}", "gang-size": str(size)}
            yield from (pod_manifest(f"pod-{number + rank}", GPUS_PER_NODE, gang, cpu=96) for rank in range(size))
        elif kind == "single":
            yield single_pod(rng, number)
        else:
            share = {"gpu-memory": f"{rng.choice((5, 10, 20, 40))}Gi"}
            yield pod_manifest(f"pod-{number}", 0, share, cpu=rng.randint(1, 4))
        number += size


def write_list(path: Path, items: Iterable[dict]) -> None:
    # One item at a time, because Linux counts a parent's peak memory towards its child's.
    with path.open("w") as file:
        file.write('{"apiVersion": "v1", "kind": "List", "items": [')
        for position, item in enumerate(items):
            file.write(("," if position else "") + json.dumps(item))
        file.write("]}")


def measure(*arguments: object, stdin: IO[bytes] | None = None) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MiB of one Python process."""
    began = time.perf_counter()
    with subprocess.Popen([sys.executable, *map(str, arguments)], stdin=stdin, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:  # For `berth plan`, 0 means that every pod was placed.
        raise subprocess.CalledProcessError(child.returncode, child.args)
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * _MAXRSS_BYTES / 2**20


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "input.json")
        commands = {"berth plan": ("-m", "berth", "plan", path, "-o", "json"), "json.load": ("-c", _PARSE, path)}
        for name, pods in (("mixed", mixed_pods), ("single pods", single_pods)):
            write_list(path, chain(nodes(), pods(random.Random(0))))
            size = f"{path.stat().st_size / 2**20:.1f} MiB"
            for program, arguments in commands.items():
                wall, cpu, peak = map(median, zip(*(measure(*arguments) for _ in range(RUNS)), strict=True))
                rows.append([name, size, program, f"{wall:.2f} s", f"{cpu:.2f} s", f"{peak:.0f} MiB"])
    print_table(
        f"{PODS:,} pods on {NODES:,} nodes, median of {RUNS} runs",
        ["Input", "File", "Program", "Wall", "CPU", "Peak memory"],
        rows,
    )


if __name__ == "__main__":
    main()
