"""Replays weeks of a shared research cluster: does Berth lose less work than plain quotas do, and at what wait?

The cluster and its weeks are generated from seeds. A folder given instead holds nodes.yaml, one other YAML file
for each set of VirtualClusters, and one CSV trace for each week.
"""

import argparse
import json
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.harness import GPUS_PER_NODE, node_manifest, print_table
from berth.model.errors import BadInput, located
from berth.simulate.fleet import Fleet, load_fleet
from berth.simulate.job import TraceJob
from berth.simulate.policies import Policy, run
from berth.simulate.replay import Outcome
from berth.simulate.summary import HOUR, Summary, summarise
from berth.simulate.traces import read_trace
from berth.translate.objects.settings import Settings

DAY = 24 * HOUR
WEEK = 7 * DAY
BLOCKS, SUBBLOCKS, NODES = 3, 4, 8
GPUS = BLOCKS * SUBBLOCKS * NODES * GPUS_PER_NODE
POLICIES = Policy("berth"), Policy("quota")
COLUMNS = "Guarantees", "Week", "Policy", "Lost GPU-hours", "Mean wait (h)", "Idle while waiting (GPU-h)", "Tight gangs"


class Team(NamedTuple):
    name: str
    gpus: int
    """In each cell."""
    within: str | None = None
    cells: int = 1


TEAMS = (
    Team("foundation", 256, "block"),
    Team("tuning", 64, "subblock", cells=2),
    Team("video", 64, "subblock"),
    Team("audio", 32, "subblock"),
    Team("control", 32, "subblock"),
    Team("inference", 96),
    Team("ranking", 32),
    Team("safety", 32),
    Team("tools", 32),
)
GUESTS = "guests"
"""A team with no guarantee."""

SIZES = {1: 45, 2: 12, 4: 10, 8: 17, 16: 9, 32: 5, 64: 2}
"""The weight of each number of GPUs. Any team submits any of these."""


class Load(NamedTuple):
    share: float
    """Of the cluster's GPU time in a week."""
    jobs: int
    block_jobs: int
    """Those of them that take the first team's whole guarantee."""
    longest: float
    """Roughly, in seconds."""


LOADS = Load(0.4, 1300, 5, DAY), Load(0.5, 1300, 8, DAY), Load(0.9, 1500, 14, 2 * WEEK)


def generated_fleet(shaped: bool) -> Fleet:
    nodes = [
        node_manifest(f"n{block}-{subblock}-{node}", (f"b{block}", f"b{block}-{subblock}"))
        for block in range(BLOCKS)
        for subblock in range(SUBBLOCKS)
        for node in range(NODES)
    ]
    teams = [_virtual_cluster(team, shaped) for team in TEAMS]
    return load_fleet([("cluster.json", json.dumps(nodes + teams))], Settings(offline=True), [])


def generated_week(load: Load, seed: int) -> list[TraceJob]:
    """Lengths are log-normal, and then scaled so that every seed gives the same load."""
    rng = random.Random(f"{load.share}/{seed}")
    tenants = [*(team.name for team in TEAMS), GUESTS]
    sizes = rng.choices(list(SIZES), list(SIZES.values()), k=load.jobs - load.block_jobs)
    asks = [(rng.choice(tenants), gpus) for gpus in sizes] + [(TEAMS[0].name, TEAMS[0].gpus)] * load.block_jobs
    drawn = sorted(
        (rng.randrange(WEEK), tenant, min(4 * HOUR * rng.lognormvariate(0, 1.2), load.longest), gpus)
        for tenant, gpus in asks
    )
    scale = load.share * GPUS * WEEK / sum(length * gpus for _, _, length, gpus in drawn)
    return [
        TraceJob(str(number), tenant, submit, round(length * scale), gpus)
        for number, (submit, tenant, length, gpus) in enumerate(drawn)
    ]


def read_folder(folder: Path) -> tuple[dict[str, Fleet], dict[str, list[list[TraceJob]]]]:
    nodes = folder / "nodes.yaml"
    teams, traces = sorted(set(folder.glob("*.yaml")) - {nodes}), sorted(folder.glob("*.csv"))
    if not (nodes.is_file() and teams and traces):
        raise BadInput(f"{folder} must hold nodes.yaml, a YAML file of VirtualClusters and a CSV trace")
    fleets = {
        path.stem: load_fleet([(each.name, each.read_text()) for each in (nodes, path)], Settings(offline=True), [])
        for path in teams
    }
    weeks = {}
    for path in traces:
        with located(path.name):
            weeks[path.stem] = [read_trace(path.read_text())]
    return fleets, weeks


def compare(
    fleets: Mapping[str, Fleet], weeks: Mapping[str, Sequence[Sequence[TraceJob]]], most_jobs: int | None
) -> list[list[str]]:
    """A row for each fleet, kind of week and policy."""
    return [
        [guarantees, kind, str(policy), *_figures([_replay(jobs, fleet, policy, most_jobs) for jobs in alike])]
        for guarantees, fleet in fleets.items()
        for kind, alike in weeks.items()
        for policy in POLICIES
    ]


def _virtual_cluster(team: Team, shaped: bool) -> dict:
    in_shape = {"gpus": team.gpus, "within": team.within, "count": team.cells}
    guarantee = in_shape if shaped and team.within else {"gpus": team.gpus * team.cells}
    return {
        "apiVersion": "berth.dev/v1alpha1",
        "kind": "VirtualCluster",
        "metadata": {"name": team.name},
        "spec": {"namespaces": [team.name], "guarantees": [guarantee]},
    }


def _replay(week: Sequence[TraceJob], fleet: Fleet, policy: Policy, most_jobs: int | None) -> Summary:
    jobs = sorted(week, key=lambda job: job.submit)[:most_jobs]
    # The excess wait is not shown, so the private clusters need no replay.
    return summarise(jobs, fleet, policy, run(jobs, fleet, policy), private=[Outcome() for _ in jobs])


def _figures(summaries: Sequence[Summary]) -> list[str]:
    overall = [summary.overall for summary in summaries]
    return [
        _mean_and_worst([each.lost_gpu_hours for each in overall], ",.0f"),
        _mean_and_worst([each.wait.mean / HOUR if each.wait else 0 for each in overall], ".2f"),
        _mean_and_worst([summary.idle_while_waiting_gpu_hours for summary in summaries], ",.0f"),
        f"{sum(each.gangs.tight for each in overall):,} of {sum(each.gangs.jobs for each in overall):,}",
    ]


def _mean_and_worst(values: Sequence[float], form: str) -> str:
    return f"{fmean(values):{form}}" + (f" ({max(values):{form}})" if len(values) > 1 else "")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--seeds", type=int, default=3, help="weeks to generate at each load; default: 3")
    source.add_argument("--folder", type=Path, help="replay this folder's cluster and weeks instead")
    parser.add_argument("--jobs", type=int, help="replay only the earliest so many of each week")
    options = parser.parse_args(arguments)
    if options.seeds < 1 or (options.jobs is not None and options.jobs < 1):
        parser.error("--seeds and --jobs must be at least 1")
    if options.folder:
        title = f"The weeks in {options.folder}"
        try:
            fleets, weeks = read_folder(options.folder)
        except BadInput as error:
            parser.error(str(error))
    else:
        title = f"Generated weeks, {options.seeds} at each load: the mean, and in brackets the worst"
        fleets = {"shaped": generated_fleet(shaped=True), "unshaped": generated_fleet(shaped=False)}
        weeks = {f"{load.share:.0%}": [generated_week(load, seed) for seed in range(options.seeds)] for load in LOADS}
    print_table(title, COLUMNS, compare(fleets, weeks, options.jobs))


if __name__ == "__main__":
    main()
