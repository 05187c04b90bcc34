"""GPUs allocated on Alibaba's openb traces: Berth beside FGD and best fit, and their published means.

python -m benchmarks.openb [--seeds N] [--policies berth,fgd,best-fit] [TRACE...]
"""

import argparse
import csv
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.harness import print_table
from berth.simulate.fill import FIRST_SEED, fill
from berth.simulate.fill_baselines import POLICIES
from berth.simulate.openb import read_openb_nodes
from berth.simulate.traces import read_trace

PUBLISHED_AS = {"fgd": "FGD", "best-fit": "BestFit"}


def run(folder, trace, policy, seed):
    hosts = read_openb_nodes((folder / "openb_node_list_gpu_node.csv").read_text())
    return fill(hosts, read_trace((folder / f"openb_pod_list_{trace}.csv").read_text()), POLICIES[policy], seed)


def main():
    folder = Path(os.environ["BERTH_TEST_DATA"]) / "openb"
    parser = argparse.ArgumentParser(description=__doc__)
    every_trace = sorted(path.stem.removeprefix("openb_pod_list_") for path in folder.glob("openb_pod_list_*.csv"))
    parser.add_argument("traces", nargs="*", default=every_trace)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--policies", default=",".join(POLICIES))
    options = parser.parse_args()
    policies, seeds = options.policies.split(","), range(FIRST_SEED, FIRST_SEED + options.seeds)
    published = read_published(folder)
    rows = []
    with ProcessPoolExecutor() as pool:
        for trace in options.traces:
            rows.append([trace])
            for policy in policies:
                runs = list(pool.map(partial(run, folder, trace, policy), seeds))
                rows[-1].append(" / ".join(f"{statistics.mean(load):.2f}" for load in zip(*runs, strict=True)))
            rows[-1] += [published[trace, name] for name in PUBLISHED_AS.values()]
    header = ["Trace", *policies, *(f"{name}, published" for name in PUBLISHED_AS)]
    print_table(f"GPUs allocated (%) at 100% / 130% load, mean of {options.seeds} seeds", header, rows)


def read_published(folder):
    means = {}
    with (folder / "published_allocation_summary.csv").open() as file:
        for row in sorted(csv.DictReader(file), key=lambda row: int(row["arrived_pct"])):
            key = row["workload"].removeprefix("openb_pod_list_"), row["policy"]
            means.setdefault(key, []).append(f"{float(row['mean']):.2f}")
    return {key: " / ".join(loads) for key, loads in means.items()}


if __name__ == "__main__":
    main()
