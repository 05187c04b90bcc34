"""Finds the pods of a job's ranks, and what they have printed."""

from collections.abc import AsyncIterator, Callable

from berth.client.jobs import NoSuchJob
from berth.client.lifetime import follow
from berth.kube.api import Api
from berth.model.errors import BadInput
from berth.translate.status.workload_report import Report, State, Worker

_SILENCE_SECONDS = 30
_FOR_EVER = 10**8


async def started(api: Api, report: Report, ranks: list[int], on_wait: Callable[[Report], None] | None) -> list[Worker]:
    """The pods of those ranks, or of all. With `on_wait`, this waits for them to start."""
    size = max(report.size, *(worker.rank + 1 for worker in report.pods), 1)
    if beyond := [rank for rank in ranks if rank >= size]:
        raise BadInput(f"--rank: {report.name} has no rank {beyond[0]}; choose from 0 to {size - 1}")
    async for now in follow(api, report):
        workers = [w for w in now.pods if w.node and w.phase != "Pending" and (w.rank in ranks or not ranks)]
        enough = len(workers) >= len(set(ranks)) if ranks else now.state is State.RUNNING
        if workers and (enough or now.ended or not on_wait):
            return workers
        if now.ended:
            raise NoSuchJob(f"{now.name} has ended, and its log has gone with its pods; see `berth explain {now.name}`")
        if not on_wait:
            raise NoSuchJob(f"{now.name} has not started; see `berth explain {now.name}`, or add -f to wait for it")
        on_wait(now)
    raise NoSuchJob(f"{report.name} has been deleted")


async def running_pod(api: Api, report: Report, rank: int, on_wait: Callable[[Report], None] | None) -> Worker:
    if not on_wait and not any(each.rank == rank and each.phase == "Running" for each in report.pods):
        raise NoSuchJob(f"rank {rank} of {report.name} is not running; see `berth explain {report.name}`")
    worker, *_ = await started(api, report, [rank], on_wait)
    if worker.phase != "Running":
        raise NoSuchJob(f"{report.name} has ended. {worker.reason}".rstrip())
    return worker


async def read_log(
    api: Api, namespace: str, worker: Worker, container: str | None, tail: int | None, *, following: bool
) -> AsyncIterator[bytes]:
    path, which = f"/api/v1/namespaces/{namespace}/pods/{worker.name}/log", {"container": container or worker.container}
    options = which | {"follow": str(following).lower()} | ({} if tail is None else {"tailLines": str(tail)})
    async for line in api.lines(path, options, _FOR_EVER if following else _SILENCE_SECONDS):
        yield line
    # A stream gives only whole lines, and a crash often ends in the middle of one.
    last = await api.request("GET", path, params=which | {"tailLines": "1"}) if tail != 0 else b""
    if unfinished := last.rpartition(b"\n")[2]:
        yield unfinished
