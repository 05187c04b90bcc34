"""Berth, kube-scheduler and a binder that decides nothing, on the same backlog in a real API server."""

import argparse
import asyncio
import compileall
import json
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing
from pathlib import Path
from statistics import median
from typing import NamedTuple

import msgspec

import berth
from benchmarks.harness import GPUS_PER_NODE, NETWORK_LABELS, pod_manifest, print_table
from benchmarks.live_plane import PODS, Plane, cpu_seconds, empty_plane, mebibytes
from berth.kube.watch import Changed, Listed, watch
from berth.sandbox.binaries import fetch_binaries
from berth.sandbox.control_plane import FEATURE_GATES
from berth.sandbox.fleet import gpu_node
from berth.sandbox.lifecycle import says_ready
from berth.translate.objects import names

BACKLOG, GANG = 3_000, 8
NODES_PER_SUBBLOCK, NODES_PER_BLOCK = 16, 256
CROWD, PROBES = 5_000, 10
PARTS = ("kube-scheduler", "ceiling", "berth", "claims", "crowd")

_NVSWITCH = [["X" if a == b else "NV18" for b in range(GPUS_PER_NODE)] for a in range(GPUS_PER_NODE)]


class Run(NamedTuple):
    seconds: float
    cpu: float
    peak: float
    plane_cpu: float
    start_up: float
    """Its CPU until its first bind is seen, which `cpu` includes."""


class _Pod(msgspec.Struct):
    """As little as will do, since the watcher takes its CPU from the programs that are measured."""

    class Metadata(msgspec.Struct):
        uid: str

    class Spec(msgspec.Struct, rename="camel"):
        node_name: str = ""

    metadata: Metadata
    spec: Spec


def fleet(numbers: range, kind: str = "Node") -> Iterator[dict]:
    """The nodes, or their ResourceSlices."""
    for number in numbers:
        path = f"b{number // NODES_PER_BLOCK}", f"s{number // NODES_PER_SUBBLOCK}"
        labels = dict(zip(NETWORK_LABELS, path, strict=False))
        both = gpu_node(f"n{number}", model="NVIDIA-H100-80GB-HBM3", memory_mib=81559, links=_NVSWITCH, labels=labels)
        yield from (each for each in both if each["kind"] == kind)


def gang_member(number: int) -> dict:
    return pod_manifest(f"pod-{number:06}", 1, {"gang": f"gang-{number // GANG}", "gang-size": str(GANG)})


def claiming(pod: dict) -> dict:
    """As the webhook would leave it."""
    pod["spec"]["resourceClaims"] = [{"name": names.CLAIM, "resourceClaimName": f"berth-{pod['metadata']['name']}"}]
    pod["spec"]["containers"][0]["resources"]["claims"] = [{"name": names.CLAIM, "request": "gpus-0-to-0"}]
    return pod


def crowd(nodes: int) -> Iterator[dict]:
    """A pod on every node, and jobs that each need a whole one. No two of them ask for the same."""
    for number in range(nodes):
        yield pod_manifest(f"running-{number}", 1 + number % 4, {}, node=f"n{number}")
    for number in range(CROWD):
        pod = pod_manifest(f"waiting-{number}", GPUS_PER_NODE, {}, cpu=1 + number % 100)
        pod["spec"]["containers"][0]["resources"]["requests"]["memory"] = f"{8 + 8 * (number // 100)}Gi"
        yield pod


def command(plane: Plane, program: str) -> list[object]:
    if program == "ceiling":
        return [sys.executable, "-m", "benchmarks.live_ceiling", plane.kubeconfig]
    if program != "kube-scheduler":
        return [sys.executable, "-m", "berth", "scheduler", "--kubeconfig", plane.kubeconfig]
    configuration = {
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "clientConnection": {"kubeconfig": str(plane.kubeconfig), "qps": 5000, "burst": 5000},
        "leaderElection": {"leaderElect": False},
        "profiles": [{"schedulerName": names.SCHEDULER}],
    }
    (path := plane.directory / "kube-scheduler.json").write_text(json.dumps(configuration))
    return [plane.commands[program][0], f"--config={path}", "--secure-port=0", f"--feature-gates={FEATURE_GATES}"]


async def until_bound(plane: Plane, name: str) -> None:
    async def is_bound() -> bool:
        return "nodeName" in json.loads(await plane.api.request("GET", f"{PODS}/{name}"))["spec"]

    await plane.until(is_bound, every=0.05)


async def bound_counts(plane: Plane) -> AsyncIterator[int]:
    """How many pods have a node, at first and after each change. It watches all pods, as controllers do."""
    bound: set[str] = set()
    async for event in watch(plane.api, "/api/v1/pods"):
        items = event.items if isinstance(event, Listed) else [event.item] if isinstance(event, Changed) else []
        pods = (msgspec.json.decode(item, type=_Pod) for item in items)
        bound.update(pod.metadata.uid for pod in pods if pod.spec.node_name)
        yield len(bound)


async def drain(plane: Plane, program: str, pods: int = BACKLOG) -> Run:
    """From the program's start until a watcher of all pods has seen that many more get a node."""

    async def follow() -> Run:
        start_up = None
        while (bound := await anext(counts) - at_first) < pods:
            start_up = start_up or (cpu_seconds(pid) if bound else None)
        cpu = cpu_seconds(pid)
        return Run(time.monotonic() - began, cpu, mebibytes(pid), plane.cpu_seconds - plane_cpu, start_up or cpu)

    async def is_over() -> bool:
        return following.done()

    async with aclosing(bound_counts(plane)) as counts:
        at_first = await anext(counts)
        began, plane_cpu = time.monotonic(), plane.cpu_seconds
        with plane.running(command(plane, program)) as pid:
            async with asyncio.TaskGroup() as group:
                following = group.create_task(follow())
                await plane.until(is_over)
    print(f"{program}: {following.result().seconds:.1f} s", file=sys.stderr)
    return following.result()


async def time_to_bind(plane: Plane, name: str) -> float:
    began = time.monotonic()
    await plane.create([pod_manifest(name, 1, {})])
    await until_bound(plane, name)
    return time.monotonic() - began


async def behind_a_crowd(plane: Plane, nodes: int) -> None:
    await plane.create(crowd(nodes))
    with plane.running(command(plane, "berth")) as pid:
        await plane.until(lambda: asyncio.to_thread(says_ready, plane.log("scheduler")))
        waits = {"as the scheduler starts": [await time_to_bind(plane, "first")], "later": [], "as a pod ends": []}
        for number in range(PROBES):
            await asyncio.sleep(0.3)
            waits["later"].append(await time_to_bind(plane, f"later-{number}"))
        for number in range(PROBES):
            await asyncio.sleep(0.3)
            await plane.api.request("DELETE", f"{PODS}/later-{number}", {"gracePeriodSeconds": 0})
            waits["as a pod ends"].append(await time_to_bind(plane, f"next-{number}"))
        peak = mebibytes(pid)
    print_table(
        f"From creation to bind, behind {CROWD:,} jobs that cannot fit on {nodes:,} nodes (peak {peak:.0f} MiB)",
        ["The job arrives", "Jobs", "Median", "Worst"],
        ([when, len(each), f"{median(each):.2f} s", f"{max(each):.2f} s"] for when, each in waits.items()),
    )


def print_runs(nodes: int, runs: dict[str, Run], pods: int = BACKLOG) -> None:
    def cells(run: Run) -> Iterator[str]:
        yield f"{pods / run.seconds:.0f}" + (f" ({peer.seconds / run.seconds:.2f}x)" if peer else "")
        yield f"{1000 * run.cpu / pods:.2f} ms" + (f" ({run.cpu / peer.cpu:.2f}x)" if peer else "")
        yield f"{run.start_up:.2f} s"
        yield f"{run.peak:.0f} MiB" + (f" ({run.peak / peer.peak:.2f}x)" if peer else "")
        yield f"{1000 * run.plane_cpu / pods:.2f} ms"

    peer = runs.get("kube-scheduler")
    print_table(
        f"{pods:,} pods on {nodes:,} nodes",
        [
            "Program",
            "Pods a second",
            "Its CPU a pod",
            "To its first bind",
            "Its peak memory",
            "API server and etcd CPU a pod",
        ],
        ([program, *cells(run)] for program, run in runs.items()),
    )


async def compare(plane: Plane, nodes: int, pods: int, bare: Path, parts: list[str]) -> None:
    runs = {}
    if programs := [part for part in PARTS[:3] if part in parts]:
        await plane.create(map(gang_member, range(pods)))
        backlog = plane.save()
        for program in programs:
            await plane.restart(backlog)
            runs[program] = await drain(plane, program, pods)
        await plane.restart(bare)
    if "claims" in parts:
        await plane.create(fleet(range(nodes), "ResourceSlice"))
        await plane.create(claiming(gang_member(number)) for number in range(pods))
        runs["berth, with claims"] = await drain(plane, "berth", pods)
        await plane.restart(bare)
    if runs:
        print_runs(nodes, runs, pods)


async def measure(binaries: Path, sizes: list[int], pods: int, parts: list[str]) -> None:
    async with empty_plane(binaries) as plane:
        for before, nodes in zip([0, *sizes], sizes, strict=False):
            await plane.create(fleet(range(before, nodes)))
            await compare(plane, nodes, pods, plane.save(), parts)
        if "crowd" in parts:
            await behind_a_crowd(plane, sizes[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1_000, 5_000])
    parser.add_argument("--pods", type=int, default=BACKLOG)
    parser.add_argument("--parts", choices=PARTS, nargs="+", default=PARTS)
    options = parser.parse_args()
    if options.pods % GANG or not 0 < options.pods <= min(options.nodes) * GPUS_PER_NODE:
        parser.error(f"--pods: give a multiple of {GANG}, and at most {GPUS_PER_NODE} for each node")
    compileall.compile_dir(Path(berth.__file__).parent, quiet=1)  # As installing it would.
    asyncio.run(measure(fetch_binaries(), sorted(options.nodes), options.pods, options.parts))


if __name__ == "__main__":
    main()
