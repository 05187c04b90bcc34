"""Berth and kube-scheduler on the same backlog of pods with templated claims, in a real API server.

The nodes' GPUs are those of NVIDIA's DRA driver. The real controller makes the claims before either program starts.
"""

import argparse
import asyncio
import compileall
import json
from collections.abc import Iterator
from pathlib import Path

import berth
from benchmarks.harness import pod_manifest
from benchmarks.live_plane import PODS, Plane, empty_plane
from benchmarks.live_speed import BACKLOG, GANG, drain, print_runs
from berth.sandbox import nvl72
from berth.sandbox.binaries import fetch_binaries

PROGRAMS = ("kube-scheduler", "berth")


def fleet(nodes: int) -> Iterator[dict]:
    yield from nvl72.device_classes()
    for number in range(nodes):
        yield from nvl72.tray(f"r{number // nvl72.NODES}", f"n{number}")


def template() -> dict:
    request = {"name": "gpu", "exactly": {"deviceClassName": "gpu.nvidia.com"}}
    kind = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate"}
    return {**kind, "metadata": {"name": "gpu"}, "spec": {"spec": {"devices": {"requests": [request]}}}}


def gang_member(number: int) -> dict:
    pod = pod_manifest(f"pod-{number:06}", 1, {"gang": f"gang-{number // GANG}", "gang-size": str(GANG)})
    resources = pod["spec"]["containers"][0]["resources"]
    for amounts in resources.values():
        amounts.pop("nvidia.com/gpu", None)
    resources["claims"] = [{"name": "gpu"}]
    pod["spec"]["resourceClaims"] = [{"name": "gpu", "resourceClaimTemplateName": "gpu"}]
    pod["spec"]["tolerations"] = [{"key": "nvidia.com/gpu", "operator": "Exists"}]
    return pod


async def make_claims(plane: Plane) -> None:
    async def are_made() -> bool:
        pods = json.loads(await plane.api.request("GET", PODS))["items"]
        return all("resourceClaimStatuses" in pod["status"] for pod in pods)

    command = [each for each in plane.commands["kube-controller-manager"] if not each.startswith("--controllers=")]
    with plane.running([*command, "--controllers=resourceclaim-controller"]):
        await plane.until(are_made, every=3)


async def check_devices(plane: Plane, pods: int) -> None:
    claims = json.loads(await plane.api.request("GET", "/apis/resource.k8s.io/v1/resourceclaims"))["items"]
    results = [each for claim in claims for each in claim["status"]["allocation"]["devices"]["results"]]
    if len({(each["pool"], each["device"]) for each in results}) != pods:
        raise RuntimeError("the pods did not get a GPU each")


async def measure(binaries: Path, nodes: int, pods: int, programs: list[str]) -> None:
    async with empty_plane(binaries) as plane:
        await plane.create([*fleet(nodes), template()])
        await plane.create(map(gang_member, range(pods)))
        await make_claims(plane)
        backlog, runs = plane.save(), {}
        for program in programs:
            await plane.restart(backlog)
            runs[program] = await drain(plane, program, pods)
            await check_devices(plane, pods)
        print_runs(nodes, runs, pods)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1_000)
    parser.add_argument("--pods", type=int, default=BACKLOG)
    parser.add_argument("--programs", choices=PROGRAMS, nargs="+", default=PROGRAMS)
    options = parser.parse_args()
    if options.pods % GANG or not 0 < options.pods <= options.nodes * nvl72.GPUS:
        parser.error(f"--pods: give a multiple of {GANG}, and at most {nvl72.GPUS} for each node")
    compileall.compile_dir(Path(berth.__file__).parent, quiet=1)  # As installing it would.
    asyncio.run(measure(fetch_binaries(), options.nodes, options.pods, options.programs))


if __name__ == "__main__":
    main()
