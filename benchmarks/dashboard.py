"""How soon each view of the dashboard appears in a real browser, on a large cluster in a real API server."""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

from playwright.async_api import Page, async_playwright

from benchmarks.harness import pod_manifest, print_table
from benchmarks.history import fill, serving
from benchmarks.live_plane import Plane, cpu_seconds, empty_plane, mebibytes
from benchmarks.live_speed import command, fleet
from berth.client.overview import visible_summary
from berth.recorder.database import Database
from berth.sandbox.binaries import fetch_binaries
from berth.sandbox.creating import create
from berth.sandbox.extensions import definitions
from tests.browser import LAUNCH

TEAMS, ROUNDS, RUNNING_ON_A_NODE = 50, 5, 4

VIEWS = {
    "Cluster": ("/", ".tile, .node"),
    "One block": ("/?in=sandbox&in=b0", ".node"),
    "A node": ("/nodes/n1", ".links"),
    "Teams": ("/teams", ".tree"),
    "Jobs": ("/jobs", ".jobs"),
    "A search": ("/jobs?q=job-1&sort=name", ".jobs"),
    "A job": ("/jobs/team-0/job/job-0", "#pods"),
    "Calendar": ("/calendar", ".track"),
    "Usage": ("/usage?period=30d&by=user", ".bars"),
    "Would it fit?": ("/fit?pods=64&within=block&team=team-1", "#answer"),
}
"""The path of each, and what shows that it has its data."""


def teams(nodes: int) -> Iterator[dict]:
    """They are promised half of the nodes."""
    for name in (f"team-{number}" for number in range(TEAMS)):
        yield {"kind": "Namespace", "metadata": {"name": name}}
        yield {"kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}}
        spec = {"namespaces": [name], "guarantees": [{"gpus": 8, "within": "node", "count": nodes // 2 // TEAMS}]}
        yield {"apiVersion": "berth.dev/v1alpha1", "kind": "VirtualCluster", "metadata": {"name": name}, "spec": spec}


async def add_job(plane: Plane, number: int, nodes: int) -> None:
    """The first fill the cluster, and the rest wait. No Job controller runs, so this makes each one's pod."""
    name, (node, place) = f"job-{number}", divmod(number, RUNNING_ON_A_NODE)
    namespace, wishes = f"team-{node % TEAMS}", {"max-runtime": f"{60 + number % 997}m"}
    pod = pod_manifest(f"{name}-0", 2, wishes)
    pod["spec"]["restartPolicy"] = "Never"
    template = {"metadata": {"annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]}
    job = {"metadata": {"name": name}, "spec": {"template": template}}
    made = json.loads(await plane.api.request("POST", f"/apis/batch/v1/namespaces/{namespace}/jobs", job))
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": made["metadata"]["uid"], "controller": True}
    pod["metadata"] |= {"ownerReferences": [owner], "labels": made["spec"]["template"]["metadata"]["labels"]}
    if node < nodes:
        pod["spec"]["nodeName"] = f"n{node}"
        pod["metadata"]["annotations"]["berth.dev/gpus"] = f"{2 * place},{2 * place + 1}"
    await plane.api.request("POST", f"/api/v1/namespaces/{namespace}/pods", pod)


async def fill_cluster(plane: Plane, nodes: int, jobs: int) -> None:
    async def work(numbers: Iterator[int]) -> None:
        for number in numbers:
            await add_job(plane, number, nodes)

    await create(plane.api, definitions())
    await plane.create([*fleet(range(nodes)), *fleet(range(nodes), "ResourceSlice")])
    await create(plane.api, teams(nodes))
    await asyncio.gather(*map(work, [iter(range(jobs))] * 16))


async def load(page: Page, url: str, shown: str) -> tuple[float, int]:
    """The seconds until it is drawn, and the bytes of the page and all that it loads."""
    began = time.monotonic()
    await page.goto(url)
    await page.wait_for_selector(shown, timeout=600_000)
    await page.evaluate("new Promise(requestAnimationFrame)")
    sizes = "performance.getEntries().filter(e => e.initiatorType != 'fetch').map(e => e.decodedBodySize || 0)"
    return time.monotonic() - began, sum(await page.evaluate(sizes))


async def measure(plane: Plane, title: str, screenshots: Path | None) -> None:
    began = time.monotonic()
    kubectl = [fetch_binaries() / "kubectl", f"--kubeconfig={plane.kubeconfig}", f"--cache-dir={plane.directory}"]
    await (
        await asyncio.create_subprocess_exec(*kubectl, "get", "jobs", "-A", stdout=asyncio.subprocess.DEVNULL)
    ).wait()
    peer, rows = time.monotonic() - began, []
    dashboard = [sys.executable, "-m", "berth", "dashboard", "--no-open", "--kubeconfig", plane.kubeconfig]
    async with async_playwright() as playwright:
        page = await (await playwright.chromium.launch(**LAUNCH)).new_page(viewport={"width": 1400, "height": 900})
        with plane.running(dashboard, "dashboard") as pid:
            await plane.until(lambda: asyncio.to_thread(plane.log("dashboard").read_text))
            began, address = time.monotonic(), plane.log("dashboard").read_text().splitlines()[0]
            root = address.partition("/?")[0]
            first, _ = await load(page, address, VIEWS["Cluster"][1])
            await load(page, f"{root}/jobs", "main:has(.jobs):not(:has([role=status]))")
            read, cpu = time.monotonic() - began, cpu_seconds(pid)
            for name, (path, shown) in VIEWS.items():
                loads = []
                for _ in range(ROUNDS):
                    await page.goto("about:blank")
                    await asyncio.sleep(2)  # So that each load has to read the scheduler's summary again.
                    loads.append(await load(page, root + path, shown))
                times, size = [each for each, _ in loads], f"{max(each for _, each in loads) / 1000:.0f} kB"
                rows.append(
                    [name, f"{median(times):.2f} s", f"{max(times):.2f} s", f"{median(times) / peer:.2f}x", size]
                )
                if screenshots:
                    await page.screenshot(path=screenshots / f"{name}.png")
            peak = mebibytes(pid)
    print_table(
        f"{title}. The first page takes {first:.1f} s, and every job is read after {read:.0f} s,"
        f" in {cpu:.0f} s of CPU and {peak:.0f} MiB. `kubectl get jobs -A` takes {peer:.1f} s",
        ["View", "Median", "Slowest", "Of kubectl's", "Size"],
        rows,
    )


async def run(nodes: int, jobs: int, screenshots: Path | None) -> None:
    async def has_estimates() -> bool:
        summary = await visible_summary(plane.api, "team-0")
        return bool(summary and any(each.start.expected for each in summary.queue))

    async with empty_plane(fetch_binaries()) as plane:
        await fill_cluster(plane, nodes, jobs)
        with tempfile.TemporaryDirectory() as directory, plane.running(command(plane, "berth")):
            fill(Database(f"{directory}/history.db"), jobs, time.time())
            async with serving(plane, Path(directory), with_history=True):
                await plane.until(has_estimates, every=5)
                await measure(plane, f"{nodes:,} nodes and {jobs:,} jobs", screenshots)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5_000)
    parser.add_argument("--jobs", type=int, default=30_000)
    parser.add_argument("--screenshots", type=Path, help="a directory for one of each view")
    options = parser.parse_args()
    asyncio.run(run(options.nodes, options.jobs, options.screenshots))


if __name__ == "__main__":
    main()
