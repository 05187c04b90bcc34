"""The scheduler's memory while pods come and go.

A real API server would take a quarter of an hour over this, so the whole scheduler runs against a stand-in in the
same process. It reads the same JSON, through the same watches.
"""

import argparse
import asyncio
import json
import os
import random
import time
import uuid
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping

import msgspec

from benchmarks.harness import pod_manifest, print_table
from benchmarks.live_plane import mebibytes
from benchmarks.live_speed import GANG, fleet
from berth.kube.events import timestamp
from berth.scheduler.loop import Scheduler
from berth.translate.objects.settings import Settings

WAVE = 25 * GANG

_FLEET = {"/api/v1/nodes": "Node", "/apis/resource.k8s.io/v1/resourceslices": "ResourceSlice"}


class StandIn:
    """It lists nodes and their slices, streams what happens to pods, and carries out binds. Other lists are empty."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._events: asyncio.Queue[bytes] = asyncio.Queue()
        self._unbound: dict[str, dict] = {}
        self._all_bound = asyncio.Event()

    def with_own_queue(self) -> "StandIn":
        return self

    async def request(self, method: str, path: str, body: dict | None = None, **options: dict) -> bytes:
        if path in _FLEET:
            start = int(options["params"].get("continue", 0))
            stop = min(start + int(options["params"]["limit"]), self._nodes)
            more = {"continue": str(stop)} if stop < self._nodes else {}
            items = list(map(_stored, fleet(range(start, stop), _FLEET[path])))
            return msgspec.json.encode({"metadata": more, "items": items})
        if path.endswith("/binding"):
            pod = self._unbound.pop(body["metadata"]["name"])
            pod["metadata"]["annotations"] |= body["metadata"]["annotations"]
            pod["spec"]["nodeName"] = body["target"]["name"]
            self._tell("MODIFIED", pod)
            if not self._unbound:
                self._all_bound.set()
        return b'{"metadata": {}}'

    async def lines(self, path: str, params: Mapping[str, str], silence: float) -> AsyncIterator[bytes]:
        events = self._events if path == "/api/v1/pods" else asyncio.Queue()
        while True:
            yield await events.get()

    async def start(self, pods: Iterable[dict]) -> list[bytes]:
        """Returns them running, and encoded so that they add little to this process."""
        pods = list(map(_stored, pods))
        self._all_bound.clear()
        for pod in pods:
            self._unbound[pod["metadata"]["name"]] = pod
            self._tell("ADDED", pod)
        await asyncio.wait_for(self._all_bound.wait(), 300)
        for pod in pods:
            pod["status"] = {"phase": "Running"}
            self._tell("MODIFIED", pod)
        return list(map(msgspec.json.encode, pods))

    def queue(self, pods: Iterable[dict]) -> None:
        """For pods that will not be bound."""
        for pod in map(_stored, pods):
            self._tell("ADDED", pod)

    def end(self, pods: list[bytes]) -> None:
        for pod in map(json.loads, pods):
            pod["status"] = {"phase": "Succeeded"}
            self._tell("MODIFIED", pod)
            self._tell("DELETED", pod)

    def _tell(self, what: str, pod: dict) -> None:
        self._events.put_nowait(msgspec.json.encode({"type": what, "object": pod}))


def _stored(manifest: dict) -> dict:
    manifest["metadata"] |= {"uid": str(uuid.uuid4()), "creationTimestamp": timestamp()}
    return manifest


def wave(first: int) -> Iterator[dict]:
    """Gangs of whole GPUs and of shares. No name comes twice."""
    rng = random.Random(first)
    for gang in range(first, first + WAVE, GANG):
        gpus, cpu = rng.choice((0, 1, 1, 2, 4)), rng.randint(1, 16)
        wishes = {"gang": f"gang-{gang}", "gang-size": str(GANG)}
        wishes |= {"max-runtime": "7d"} if gpus else {"gpu-memory": f"{rng.choice((5, 10, 20, 40))}Gi"}
        yield from (pod_manifest(f"pod-{gang + rank}", gpus, wishes, cpu=cpu) for rank in range(GANG))


async def churn(nodes: int, pods: int, at_once: int) -> None:
    server, stop, running, rows = StandIn(nodes), asyncio.Event(), deque(), []
    async with asyncio.TaskGroup() as group:
        group.create_task(
            Scheduler(server, Settings(), notice=120, volume_timeout=120, term=1, namespace="berth-system").run(stop)
        )
        for done in range(WAVE, pods + 1, WAVE):
            running.append(await server.start(wave(done - WAVE)))
            if len(running) * WAVE > at_once:
                server.end(running.popleft())
            if done * 10 % pods < WAVE * 10:
                now, peak = mebibytes(os.getpid(), "VmRSS"), mebibytes(os.getpid())
                rows.append([f"{done:,}", f"{now:.1f} MiB", f"{peak:.1f} MiB", f"{time.process_time():.0f} s"])
        stop.set()
    print_table(
        f"Churn on {nodes:,} nodes, with {at_once:,} pods running", ["Pods so far", "Memory", "Peak", "CPU"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5_000)
    parser.add_argument("--pods", type=int, default=100_000)
    parser.add_argument("--running", type=int, default=10_000)
    options = parser.parse_args()
    asyncio.run(churn(options.nodes, options.pods, options.running))


if __name__ == "__main__":
    main()
