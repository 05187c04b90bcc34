"""`gpu_memory` beside plain fractions, on a real Ray whose GPUs are only numbers."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import ray

import berth.ray
from benchmarks.harness import print_table
from tests.ray import isolation
from tests.ray.clusters import connected, until_booked, was_queued

ASKED = "10GB"
ONE_SIZE, MIXED = (40, 40, 40), (16, 40, 80)


class Load(NamedTuple):
    name: str
    in_flight: int
    tasks: int
    rounds: int
    max_calls: int = 0
    """Workers are reused. By Ray's default of 1 each GPU task starts a process, which hides the cost of dispatch."""


LOADS = (
    Load("4 in flight", 4, 300, 15),
    Load("100 at once", 100, 100, 21),
    Load("1,000 at once", 1000, 1000, 7),
    Load("20 at once, a process each", 20, 20, 3, max_calls=1),
)
"""Both clusters have room for at least 12."""


class Turn(NamedTuple):
    rate: float
    cpu_ms: float
    """For each task, in all of Ray's processes. Other load on the machine moves this less than the rate."""
    queued: float


def nothing() -> None:
    pass


def cpu_seconds() -> dict[int, float]:
    """By process. The isolation shows no process but the cluster's."""
    times = {each.pid: each.info["cpu_times"] for each in psutil.process_iter(["cpu_times"])}
    return {pid: each.user + each.system for pid, each in times.items() if each}


def turn(function: Any, load: Load) -> Turn:
    until_booked(0)
    refs, running, before, start = [], [], cpu_seconds(), time.perf_counter()
    for _ in range(load.tasks):
        if len(running) == load.in_flight:
            running = ray.wait(running)[1]
        refs.append(function.remote())
        running.append(refs[-1])
    ray.get(refs)
    seconds = time.perf_counter() - start
    cpu = sum(used - before.get(pid, 0) for pid, used in cpu_seconds().items())
    return Turn(load.tasks / seconds, 1000 * cpu / load.tasks, statistics.mean(map(was_queued, refs)))


def rates(load: Load) -> list[str]:
    plain = ray.remote(num_gpus=0.25, max_calls=load.max_calls)(nothing)
    ours = berth.ray.remote(gpu_memory=ASKED, max_calls=load.max_calls)(nothing)
    turns: dict[Any, list[Turn]] = {plain: [], ours: []}
    for number in range(1 + load.rounds):
        for function in (plain, ours) if number % 2 else (ours, plain):
            turns[function].append(turn(function, load))
    theirs, mine = turns[plain][1:], turns[ours][1:]  # The first starts workers.
    low, middle, high = statistics.quantiles(a.rate / b.rate for a, b in zip(mine, theirs, strict=True))
    return [
        *(f"{statistics.median(each.rate for each in some):,.1f}" for some in (theirs, mine)),
        f"{middle:.2f}",
        f"{low:.2f} to {high:.2f}",
        " / ".join(f"{statistics.median(each.cpu_ms for each in some):.2f}" for some in (theirs, mine)),
        f"{statistics.mean(each.queued for each in mine):.0%}",
    ]


def stay(directory: Path, number: int) -> None:
    gib = int(ray.get_runtime_context().get_node_labels()["berth.dev/gpu-memory-mib"]) // 1024
    (directory / f"{gib}-{number}").touch()
    while not (directory / "open").exists():
        time.sleep(0.2)


def at_once(function: Any) -> list[int]:
    """How many of a crowd of tasks are inside their function together, on each size of card."""
    until_booked(0)
    with tempfile.TemporaryDirectory() as name:
        directory, inside = Path(name), None
        refs = [function.remote(directory, number) for number in range(20)]
        while inside != (inside := set(directory.iterdir())) or not inside:
            time.sleep(4)  # Long enough for a worker to start.
        (directory / "open").touch()
        ray.get(refs)
    counts = [sum(path.name.startswith(f"{gib}-") for path in inside) for gib in MIXED]
    return [*counts, sum(counts)]


def crowds() -> Iterator[list[object]]:
    safe = berth.ray.fraction_for(ASKED)["num_gpus"]
    yield [f"num_gpus={safe}", *at_once(ray.remote(num_gpus=safe, max_calls=0)(stay))]
    yield [f"gpu_memory={ASKED}", *at_once(berth.ray.remote(gpu_memory=ASKED, max_calls=0)(stay))]


def main() -> None:
    # The two sides differ in `runtime_env`, so Ray would end the idle workers of each during the other's turn.
    os.environ["RAY_kill_idle_workers_interval_ms"] = "0"  # noqa: SIM112
    rows, together = [], []
    for name, sizes in (("one size", ONE_SIZE), ("mixed", MIXED)):
        # CPUs to spare, but few, since Ray starts a worker for each.
        with connected(*({"gib": gib, "num_cpus": gib // 10 + 1} for gib in sizes)):
            rows += [[name, load.name, *rates(load)] for load in LOADS]
            if sizes == MIXED:
                together = list(crowds())
    print_table(
        "Empty tasks a second: medians of the rounds, and the middle half of the rounds' ratios",
        ["Cards", "Load", "Plain", "Berth", "Ratio", "Spread", "CPU ms a task", "Queued in Berth"],
        rows,
    )
    header = ["Request", *(f"{gib} GiB" for gib in MIXED), "All"]
    print_table(f"Tasks of {ASKED} that run at once", header, together)


if __name__ == "__main__":
    sys.exit(main() if isolation.is_isolated() else isolation.main([sys.executable, __file__]))
