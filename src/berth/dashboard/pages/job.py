"""One job: why it waits or where it runs, its attempts, and the end of a log."""

import re
from collections.abc import Sequence

import msgspec

from berth.client.explain import explain_past_job, explain_report
from berth.client.history import read_runs
from berth.client.jobs import with_queue_positions
from berth.client.schedulers import Presence
from berth.dashboard.domains import domain_of
from berth.dashboard.timeline import Timeline
from berth.dashboard.visit import NotFound, Visit, attempt
from berth.kube.api import ApiError
from berth.translate.history.reports import Run, RunQuery
from berth.translate.status.workload_report import Explanation, Worker
from berth.views.history import outcome_of
from berth.views.jobs import timing_sentences

_MOST_NODES = 128
_LOG_LINES, _LOG_BYTES = 200, 64_000
_ESCAPES = re.compile(r"(?m)^.*\r(?!$)|\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")
"""The earlier states of a progress bar, colours, and other control characters."""


async def show(visit: Visit, namespace: str, kind: str, name: str) -> dict[str, object]:
    if visit.namespace not in ("", namespace):
        raise NotFound(f"This dashboard shows namespace {visit.namespace}. Start one with -n {namespace} for that.")
    job = await _explain(visit, namespace, kind, name)
    history_error = None if job and job.attempts else await _history_error(visit, namespace)
    if not job:
        if visit.jobs.is_complete and not (visit.jobs.error or history_error):
            raise NotFound(f"Namespace {namespace} has no {kind} {name}, and history knows of none.")
        return {"job": None, "name": name, "history_error": history_error}
    placed = [pod for pod in job.pods if pod.node]
    rank = visit.number("rank", placed[0].rank if placed else 0, 0, 10**6)
    logged = next((pod for pod in placed if pod.rank == rank), None)
    own: dict[str, list[int]] = {}
    for pod in (pod for pod in placed if pod.phase not in ("Succeeded", "Failed")):
        own.setdefault(pod.node or "", []).extend(pod.gpus)
    nodes = [node for node in visit.detail.nodes if node.name in own]
    return {
        "job": job,
        "name": name,
        "history_error": history_error,
        "sentences": list(timing_sentences(job, visit.now)),
        "root": domain_of(visit.detail.levels, nodes[:_MOST_NODES]) if nodes else None,
        "own": own,
        "looks": [visit.legend.look(state) for state in visit.detail.states],
        "timeline": _timeline(job.attempts, visit.now) if job.attempts else None,
        "outcome_of": outcome_of,
        "page": visit.page(job.pods, 32),
        "logged": logged,
        "log": await _log(visit, namespace, logged) if logged else None,
    }


async def _explain(visit: Visit, namespace: str, kind: str, name: str) -> Explanation | None:
    async def find_scheduler() -> Presence:
        return Presence(bool(visit.overview.leader), visit.overview.summary)

    if report := visit.jobs.find(namespace, kind, name):
        with_queue_positions([report], visit.summary)
        if isinstance(job := await attempt(explain_report(visit.api, report, find_scheduler), "it"), Explanation):
            return job
        return Explanation(**msgspec.structs.asdict(report), notes=["Its Events and attempts cannot be read now."])
    if visit.jobs.error or not visit.jobs.is_complete:
        return None
    return await explain_past_job(visit.api, namespace, kind, name)


async def _history_error(visit: Visit, namespace: str) -> ApiError | None:
    """An explanation has no attempts both where there were none and where history cannot be read."""
    answer = await attempt(read_runs(visit.api, namespace, RunQuery(limit=1)), "the recorder")
    return answer if isinstance(answer, ApiError) else None


def _timeline(runs: Sequence[Run], now: float) -> Timeline:
    start = min(run.queued.timestamp() for run in runs)
    return Timeline(start, max(start + 1, *(run.ended.timestamp() if run.ended else now for run in runs)))


async def _log(visit: Visit, namespace: str, pod: Worker) -> str | ApiError:
    path = f"/api/v1/namespaces/{namespace}/pods/{pod.name}/log"
    query = {"container": pod.container, "tailLines": str(_LOG_LINES), "limitBytes": str(64 * _LOG_BYTES)}
    answer = await attempt(visit.api.request("GET", path, params=query), "its node")
    return answer if isinstance(answer, ApiError) else _ESCAPES.sub("", answer[-_LOG_BYTES:].decode(errors="replace"))
