"""Replays Microsoft's Philly trace: does sharing cost any tenant anything, and what does borrowing gain?

The trace is by Jeon et al. (USENIX ATC 2019; CC-BY-4.0), as flattened by Qiao et al. (Pollux, OSDI 2021).
The sizes of its virtual clusters are those that Hu et al. (Helios, SC 2021) simulated with.
BERTH_TEST_DATA names a folder that holds philly/philly.csv and philly/philly_vc.csv.
"""

import argparse
import csv
import json
import os
import resource
import sys
import time
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from benchmarks.harness import GPUS_PER_NODE, node_manifest
from berth.simulate.fleet import Fleet, load_fleet
from berth.simulate.job import TraceJob
from berth.simulate.policies import PRIVATE, Policy, run
from berth.simulate.summary import Excess, Summary, summarise
from berth.simulate.traces import read_trace
from berth.translate.objects.settings import Settings

NODES_PER_SUBBLOCK = 16
POLICIES = (PRIVATE, Policy("berth", borrows=False), Policy("berth"), Policy("quota", borrows=False), Policy("quota"))
COLUMNS = (
    "policy",
    "jobs in both",
    "mean wait (s)",
    "of private",
    "worst tenant, of private",
    "worst excess (s)",
    "evictions",
    "lost GPU-hours",
    "tight gangs",
    "replay (s)",
)


def philly_jobs(data: Path, limit: int | None = None) -> list[TraceJob]:
    """In the order of their arrival."""
    return sorted(read_trace((data / "philly/philly.csv").read_text()), key=lambda job: job.submit)[:limit]


def philly_manifests(data: Path, scale: Fraction = Fraction(1)) -> list[dict]:
    """Each virtual cluster has one guarantee, and the cluster is exactly their sum."""
    rows = csv.DictReader((data / "philly/philly_vc.csv").read_text().splitlines())
    sizes = {row["vc"]: max(1, int(int(row["node num"]) * scale)) for row in rows}
    nodes = [node_manifest(f"n{n:03}", ("a", f"a{n // NODES_PER_SUBBLOCK:02}")) for n in range(sum(sizes.values()))]
    return nodes + [
        {
            "apiVersion": "berth.dev/v1alpha1",
            "kind": "VirtualCluster",
            "metadata": {"name": name},
            "spec": {"namespaces": [name], "guarantees": [{"gpus": size * GPUS_PER_NODE}]},
        }
        for name, size in sizes.items()
    ]


def philly_fleet(data: Path, scale: Fraction = Fraction(1)) -> Fleet:
    return load_fleet([("philly.json", json.dumps(philly_manifests(data, scale)))], Settings(offline=True), [])


def compare(jobs: Sequence[TraceJob], fleet: Fleet) -> None:
    print(_line(COLUMNS), _line(["---"] * len(COLUMNS)), sep="\n")
    outcomes = {}
    for policy in POLICIES:
        began = time.perf_counter()
        outcomes[policy] = run(jobs, fleet, policy)
        took = time.perf_counter() - began
        summary = summarise(jobs, fleet, policy, outcomes[policy], outcomes[PRIVATE])
        print(_line([str(policy), *_figures(summary), f"{took:.1f}"]), flush=True)


def scaling(jobs: Sequence[TraceJob], fleet: Fleet) -> None:
    took = []
    for some in (jobs[: max(1, len(jobs) // 10)], jobs):
        began = time.perf_counter()
        run(some, fleet, Policy("berth"))
        took.append(time.perf_counter() - began)
        print(f"{len(some):,} jobs: {took[-1]:.1f} s", flush=True)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"Ten times the jobs cost {took[1] / took[0]:.1f} times as much. Peak memory: {peak / 2**20:.0f} MiB.")


def _figures(summary: Summary) -> list[str]:
    overall, excess = summary.overall, summary.overall.excess_wait
    ratios = {name: _of_private(each.excess_wait) for name, each in summary.tenants.items() if each.excess_wait}
    worst = max(ratios, key=ratios.get)
    return [
        f"{excess.jobs:,}",
        f"{excess.private_mean_wait + excess.mean:,.0f}",
        f"{_of_private(excess):.1%}",
        f"{ratios[worst]:.1%} ({worst})",
        f"{excess.worst:,.0f}",
        f"{overall.evictions:,}",
        f"{overall.lost_gpu_hours:,.0f}",
        f"{overall.gangs.tight} of {overall.gangs.jobs}",
    ]


def _of_private(excess: Excess) -> float:
    if not excess.private_mean_wait:
        return float("inf") if excess.mean else 1.0
    return 1 + excess.mean / excess.private_mean_wait


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_scales = [Fraction(1), Fraction(1, 2), Fraction(1, 4)]
    parser.add_argument("--scales", nargs="*", type=Fraction, default=default_scales, help="default: 1 1/2 1/4")
    parser.add_argument("--jobs", type=int, help="replay only the earliest so many")
    parser.add_argument("--no-scaling", action="store_true", help="do not time a tenth of the jobs against all")
    options = parser.parse_args()
    if not os.environ.get("BERTH_TEST_DATA"):
        parser.error("set BERTH_TEST_DATA to the folder that holds philly/")
    data = Path(os.environ["BERTH_TEST_DATA"])
    jobs = philly_jobs(data, options.jobs)
    if not options.no_scaling:  # First, so that the peak of memory is one replay's.
        scaling(jobs, philly_fleet(data))
    for scale in options.scales:
        fleet = philly_fleet(data, scale)
        print(f"\nScale {scale}: {len(jobs):,} jobs on {fleet.gpus:,} GPUs\n")
        compare(jobs, fleet)


if __name__ == "__main__":
    main()
