"""Reports from a million runs through a real API server, and what recording costs the rate of binds."""

import argparse
import asyncio
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import islice
from pathlib import Path
from random import Random
from statistics import median

from sqlalchemy import func, select

from benchmarks.harness import print_table
from benchmarks.live_plane import Plane, cpu_seconds, empty_plane, mebibytes
from benchmarks.live_speed import BACKLOG, drain, fleet, gang_member
from berth.client.history import read_runs, read_usage, runs_if_kept
from berth.recorder.database import Database
from berth.recorder.schema import RUNS
from berth.recorder.store import Store
from berth.sandbox.binaries import fetch_binaries
from berth.sandbox.creating import create
from berth.sandbox.extensions import configure_recorder, configure_webhook
from berth.sandbox.lifecycle import says_ready
from berth.translate.history.notes import RunNote, digest
from berth.translate.history.pod_runs import End, Outcome, PodRun
from berth.translate.history.reports import RunQuery, UsageQuery, moment

DAY = 86400
DAYS, TEAMS, USERS = 31, 20, 200
NODES, ROUNDS = 1000, 5


def month(runs: int, now: float) -> Iterator[list[PodRun]]:
    """Runs of two hours on average, and of 1 to 16 pods. A few go on for days."""
    random = Random(1)
    for number in range(runs):
        start = round(now - DAYS * DAY * (1 - number / runs), 3)
        end = round(min(now - 1, start + random.lognormvariate(7.6, 1.6)), 3)
        user, pods = random.randrange(USERS), random.choices([1, 2, 4, 16], [85, 8, 5, 2])[0]
        team, key = f"team-{user % TEAMS}", digest(number)
        note = RunNote(
            *(key, key, "Job", f"job-{number}", int(start) - 60, key),
            team=team,
            user=f"user-{user}@example.com",
            standing=random.choice(["guaranteed", "borrowing"]),
            devices={random.choice(["NVIDIA-H100-80GB-HBM3", "NVIDIA-A100-SXM4-80GB"]): random.choice([1, 8])},
        )
        ended = End(end, end, random.choice([Outcome.SUCCEEDED, Outcome.FAILED, Outcome.EVICTED]))
        yield [
            PodRun(digest(number, rank), team, f"node-{random.randrange(NODES)}", note, start - 60, start, (), ended)
            for rank in range(pods)
        ]


def fill(database: Database, runs: int, now: float) -> float:
    """Returns the seconds that the peer takes: one SQL statement that adds up the runs themselves."""
    database.migrate()
    store, left, began = Store(database), month(runs, now), time.process_time()
    while batch := list(islice(left, 5000)):
        store.record(pod for pods in batch for pod in pods)
    print(f"stored {runs / (time.process_time() - began):,.0f} runs for each CPU second", file=sys.stderr)
    with database.reading() as connection:
        began = time.monotonic()
        connection.execute(select(RUNS.c.team, func.sum(RUNS.c.ended - RUNS.c.started)).group_by(RUNS.c.team)).all()
    database.close()
    return time.monotonic() - began


@asynccontextmanager
async def serving(plane: Plane, directory: Path, *, with_history: bool) -> AsyncIterator[list[int]]:
    """Runs the webhook, and the recorder too if there is to be history. Yields their process IDs."""
    webhook = configure_webhook(directory, plane.kubeconfig, with_reports=with_history)
    programs = [webhook.arguments, *[configure_recorder(directory, plane.kubeconfig)] * with_history]
    await create(plane.api, webhook.history)
    async with AsyncExitStack() as stack:
        pids = []
        for name, *flags in programs:
            pids.append(stack.enter_context(plane.running([sys.executable, "-m", "berth", name, *flags], name)))
            await plane.until(lambda name=name: asyncio.to_thread(says_ready, plane.log(name)))
        await create(plane.api, webhook.api_service)
        yield pids


async def timed(work: Callable[[], Awaitable[object]]) -> float:
    async def once() -> float:
        began = time.monotonic()
        await work()
        return time.monotonic() - began

    return median([await once() for _ in range(ROUNDS)])


async def reports(plane: Plane, directory: Path, runs: int) -> None:
    now, api = time.time(), plane.api
    peer = fill(Database(str(directory / "history.db")), runs, now)
    since, job = moment(now - 30 * DAY), RunQuery(name=f"job-{runs // 2}")
    cases = {
        "30 days by team and type": lambda: read_usage(api, "", UsageQuery(since)),
        "By team, user, type and standing": lambda: read_usage(
            api, "", UsageQuery(since, by="team,user,type,standing")
        ),
        "By team, for each hour": lambda: read_usage(api, "", UsageQuery(since, by="team", step=3600)),
        "One namespace, by user": lambda: read_usage(api, "team-1", UsageQuery(since, by="user")),
        "One job's history": lambda: read_runs(api, "", job),
        "A namespace's latest 100 runs": lambda: read_runs(api, "team-1", RunQuery(newest_first=True, limit=100)),
        "A page of 2,000 runs, from a date": lambda: read_runs(api, "", RunQuery(moment(now - 15 * DAY))),
    }
    async with serving(plane, directory, with_history=True) as (_, recorder):
        await plane.until(lambda: runs_if_kept(api, "", job))
        times = {name: await timed(work) for name, work in cases.items()}
        peak, size = mebibytes(recorder), (directory / "history.db").stat().st_size / 2**20
    print_table(
        f"{runs:,} runs in {size:,.0f} MiB of SQLite. The recorder peaks at {peak:.0f} MiB. A scan takes {peer:.2f} s",
        ["Query", "Median", "Of the scan"],
        ([name, f"{1000 * each:.0f} ms", f"{each / peer:.3f}x"] for name, each in times.items()),
    )


async def bind_rates(plane: Plane) -> None:
    await plane.create(fleet(range(NODES)))
    await plane.create(map(gang_member, range(BACKLOG)))
    backlog, results = plane.save(), {False: [], True: []}
    for with_history in [False, True] * ROUNDS:
        await plane.restart(backlog)
        with tempfile.TemporaryDirectory() as directory:
            async with serving(plane, Path(directory), with_history=with_history) as pids:
                before = sum(map(cpu_seconds, pids))
                run = await drain(plane, "berth")
                results[with_history].append(
                    (run.seconds, sum(map(cpu_seconds, pids)) - before, run.cpu + run.plane_cpu)
                )
    off, on = ([median(column) for column in zip(*results[each], strict=True)] for each in (False, True))
    print_table(
        f"{BACKLOG:,} pods on {NODES:,} nodes, median of {ROUNDS}",
        ["History", "Pods a second", "Webhook and recorder CPU a pod", "Scheduler and control plane CPU a pod"],
        (
            [
                name,
                f"{BACKLOG / seconds:.0f} ({off[0] / seconds:.2f}x)",
                *(f"{1000 * cpu / BACKLOG:.2f} ms" for cpu in cpus),
            ]
            for name, (seconds, *cpus) in {"Off": off, "On": on}.items()
        ),
    )


async def measure(binaries: Path, runs: int, parts: list[str]) -> None:
    if "reports" in parts:
        with tempfile.TemporaryDirectory() as directory:
            async with empty_plane(binaries) as plane:
                await reports(plane, Path(directory), runs)
    if "binds" in parts:
        async with empty_plane(binaries) as plane:
            await bind_rates(plane)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--parts", choices=["reports", "binds"], nargs="+", default=["reports", "binds"])
    options = parser.parse_args()
    asyncio.run(measure(fetch_binaries(), options.runs, options.parts))


if __name__ == "__main__":
    main()
