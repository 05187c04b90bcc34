"""Plays the kubelet for every node: pods start, finish and go away, and nothing is run.

Started as `python -m berth.sandbox.kubelet KUBECONFIG [PORT KEYS]`. With a port, it serves pods' logs there.
"""

import asyncio
import logging
import re
import sys
import time
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import msgspec

from berth.kube.api import JSON, STRATEGIC_PATCH, Api, ApiError, connect
from berth.kube.events import timestamp
from berth.kube.watch import Changed, Deleted, Interrupted, Listed, watch
from berth.sandbox.pod_logs import last_line, serve_logs

STOP_SECONDS = "sandbox.berth.dev/stop-seconds"
REJECT = "sandbox.berth.dev/reject"
EXIT_CODE = "sandbox.berth.dev/exit-code"

_WRITES_IN_FLIGHT = 16
_KILLED_BY_SIGTERM = 143

log = logging.getLogger("kubelet")


class Metadata(msgspec.Struct, rename="camel"):
    namespace: str
    name: str
    uid: str
    annotations: dict[str, str] = {}
    deletion_grace_period_seconds: int | None = None


class Container(msgspec.Struct, rename="camel"):
    name: str
    image: str = ""
    command: list[str] = []
    args: list[str] = []
    termination_message_policy: str = "File"


class Spec(msgspec.Struct):
    containers: list[Container]


class Status(msgspec.Struct):
    phase: str = "Pending"


class Pod(msgspec.Struct):
    metadata: Metadata
    spec: Spec
    status: Status

    @property
    def path(self) -> str:
        return f"/api/v1/namespaces/{self.metadata.namespace}/pods/{self.metadata.name}"

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def run_seconds(self) -> float | None:
        """None for a pod that runs until it is deleted."""
        first = self.spec.containers[0]
        match [*first.command, *first.args]:
            case ["sleep", duration]:
                return _seconds(duration)
            case _:
                return None

    @property
    def exit_code(self) -> int:
        wanted = self.metadata.annotations.get(EXIT_CODE, "")
        return int(wanted) if re.fullmatch(r"[0-9]{1,3}", wanted) else 0

    @property
    def stop_seconds(self) -> float:
        wanted = _seconds(self.metadata.annotations.get(STOP_SECONDS, "")) or 0
        return min(wanted, self.metadata.deletion_grace_period_seconds or 0)


@dataclass(slots=True)
class _Worker:
    """The task that simulates one pod."""

    task: asyncio.Task[None]
    grace_seconds: int | None
    stopping_since: float | None


class Kubelet:
    def __init__(self, api: Api, tasks: asyncio.TaskGroup) -> None:
        self._api = api
        self._tasks = tasks
        self._workers: dict[str, _Worker] = {}
        self._writing = asyncio.Semaphore(_WRITES_IN_FLIGHT)

    async def serve(self) -> None:
        decode = msgspec.json.Decoder(Pod).decode
        async for event in watch(self._api, "/api/v1/pods", {"fieldSelector": "spec.nodeName!="}):
            match event:
                case Listed(items):
                    pods = [decode(item) for item in items]
                    for uid in self._workers.keys() - {pod.metadata.uid for pod in pods}:
                        self._forget(uid)
                    for pod in pods:
                        self._observe(pod)
                    log.info("ready, with %d pods", len(pods))
                case Changed(item):
                    self._observe(decode(item))
                case Deleted(item):
                    self._forget(decode(item).metadata.uid)
                case Interrupted(error):
                    log.warning("%s", error)

    def _observe(self, pod: Pod) -> None:
        """Start a pod's task anew only when the pod finishes, is deleted, or is deleted again with less grace."""
        uid, grace = pod.metadata.uid, pod.metadata.deletion_grace_period_seconds
        worker = self._workers.get(uid)
        if worker and worker.grace_seconds == grace and not pod.finished:
            return
        self._forget(uid)
        if grace is None:
            since, course = None, self._run(pod)
        else:
            since = (worker and worker.stopping_since) or time.monotonic()
            course = self._stop(pod, since)
        self._workers[uid] = _Worker(self._tasks.create_task(course), grace, since)

    def _forget(self, uid: str) -> None:
        if worker := self._workers.pop(uid, None):
            worker.task.cancel()

    async def _run(self, pod: Pod) -> None:
        if not pod.finished and (reason := pod.metadata.annotations.get(REJECT)):
            await self._report(pod, {"phase": "Failed", "reason": reason, "message": "Pod was rejected: as it asked"})
            return
        if pod.status.phase == "Pending":
            await self._report(pod, _running(pod))
        if not pod.finished and pod.run_seconds is not None:
            await asyncio.sleep(pod.run_seconds)
            await self._report(pod, _exited(pod, pod.exit_code))

    async def _stop(self, pod: Pod, since: float) -> None:
        if not pod.finished:
            await asyncio.sleep(since + pod.stop_seconds - time.monotonic())
            await self._report(pod, _exited(pod, _KILLED_BY_SIGTERM))
        options = {"gracePeriodSeconds": 0, "preconditions": {"uid": pod.metadata.uid}}
        await self._write("DELETE", pod.path, options, JSON)

    async def _report(self, pod: Pod, status: dict[str, object]) -> None:
        # With the UID, the patch fails rather than land on a newer pod of the same name.
        patch = {"metadata": {"uid": pod.metadata.uid}, "status": status}
        await self._write("PATCH", f"{pod.path}/status", patch, STRATEGIC_PATCH)

    async def _write(self, method: str, path: str, body: object, content_type: str) -> None:
        """Retry while the API server fails. The task is cancelled when the pod is deleted."""
        while True:
            try:
                async with self._writing:
                    await self._api.request(method, path, body, content_type=content_type)
                return
            except ApiError as error:
                if error.status != HTTPStatus.NOT_FOUND:
                    log.warning("%s", error)
                if 400 <= error.status < 500 and error.status != HTTPStatus.TOO_MANY_REQUESTS:
                    return
            await asyncio.sleep(1)


def _running(pod: Pod) -> dict[str, object]:
    now = timestamp()
    return {"phase": "Running", "startTime": now, **_containers(pod, True, {"running": {"startedAt": now}})}


def _exited(pod: Pod, code: int) -> dict[str, object]:
    phase, reason = ("Failed", "Error") if code else ("Succeeded", "Completed")
    ended = {"exitCode": code, "reason": reason, "finishedAt": timestamp()}
    if code and pod.spec.containers[0].termination_message_policy == "FallbackToLogsOnError":
        ended["message"] = f"{last_line(code)}\n"  # This is where `berth logs --previous` gets its lines.
    return {"phase": phase, **_containers(pod, False, {"terminated": ended})}


def _containers(pod: Pod, ready: bool, state: object) -> dict[str, object]:
    conditions = {"Initialized": True, "ContainersReady": ready, "Ready": ready}
    return {
        "conditions": [
            {"type": kind, "status": str(holds), "lastTransitionTime": timestamp()}
            for kind, holds in conditions.items()
        ],
        "containerStatuses": [
            {"name": each.name, "image": each.image, "ready": ready, "started": ready, "state": state}
            for each in pod.spec.containers
        ],
    }


def _seconds(text: str) -> float | None:
    return float(text) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text) else None


async def _main(kubeconfig: Path, log_server: list[str]) -> None:
    async with connect(kubeconfig) as api, asyncio.TaskGroup() as tasks:
        if log_server:
            port, keys = log_server
            await serve_logs(api, int(port), Path(keys))
        await Kubelet(api, tasks).serve()


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    asyncio.run(_main(Path(sys.argv[1]), sys.argv[2:]))
