"""Why a job waits, or where it runs."""

from collections.abc import Awaitable, Callable
from functools import partial

import msgspec

from berth.client.history import past_job, runs_if_kept
from berth.client.jobs import Listing, NoSuchJob, find_job, list_workloads, split_name
from berth.client.overview import find_berth
from berth.client.schedulers import Presence
from berth.kube.api import Api
from berth.model.errors import quoted
from berth.translate.history.pod_runs import Outcome
from berth.translate.history.reports import RunQuery
from berth.translate.objects import names
from berth.translate.objects.core import Part
from berth.translate.status.suspension import kueue_queue, why_suspended
from berth.translate.status.workload_report import GANG, POD, Explanation, Report, State
from berth.translate.status.workload_state import reports_of, tightest_domain, weakest_link
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job

_MOST_ATTEMPTS = 20


class _Event(Part):
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None


async def explain_job(api: Api, namespace: str, name: str) -> Explanation:
    try:
        report = await find_job(api, namespace, name)
    except NoSuchJob:
        if left := await _left_by_kueue(api, namespace, name):
            return left
        kind, bare = split_name(name)
        if past := await explain_past_job(api, namespace, kind, bare):
            return past
        raise
    return await explain_report(api, report, partial(find_berth, api, namespace))


async def explain_past_job(api: Api, namespace: str, kind: str, name: str) -> Explanation | None:
    if past := await past_job(api, namespace, RunQuery(name=name, kind=kind or None)):
        return Explanation(**msgspec.structs.asdict(past[0]), notes=[], attempts=past[1][-_MOST_ATTEMPTS:])
    return None


async def explain_report(api: Api, report: Report, find_scheduler: Callable[[], Awaitable[Presence]]) -> Explanation:
    """Adds the job's Events and attempts. It looks for the scheduler only if the job waits."""
    namespace = report.namespace
    own = RunQuery(name=report.name, kind=report.kind, uid=report.own_uid, limit=_MOST_ATTEMPTS)
    result = Explanation(**msgspec.structs.asdict(report), notes=[], attempts=await runs_if_kept(api, namespace, own))
    if placed := [worker for worker in report.pods if worker.node]:
        result.within, result.weakest_link = tightest_domain(placed), weakest_link(placed)
    events = await _events(api, namespace, report.uid)
    if "Evicted" in events:
        result.notes.append(eviction_note(result, events["Evicted"]))
    if report.state is State.WAITING:
        berth = await find_scheduler()
        result.queue_length = berth.summary.waiting if berth.summary else 0
        result.place = report.place if berth.running else None
        if gated := next((worker for worker in report.pods if worker.gated), None):
            result.reason = (await _events(api, namespace, gated.uid)).get("FailedScheduling", report.reason)
        if sum(worker.phase != "Failed" for worker in report.pods) < report.size and "FailedCreate" in events:
            result.notes.append(events["FailedCreate"])
        result.notes += _no_scheduler_notes(report, berth)
    return result


def eviction_note(job: Explanation, why: str) -> str:
    """The Event stays on a workload through its later attempts. A bare pod has only one, and is told before it ends."""
    has_restarted = job.state in (State.STARTING, State.RUNNING, State.SUCCEEDED) or (
        job.ended and job.attempts and job.attempts[-1].outcome is Outcome.FAILED
    )
    if has_restarted and job.kind not in (POD, GANG):
        return f"An earlier attempt was evicted: {why[:1].lower()}{why[1:]}"
    return f"It has been evicted. {why}"


async def _left_by_kueue(api: Api, namespace: str, name: str) -> Explanation | None:
    """What was written for Kueue usually names no scheduler, and has no pods yet, so it is not among Berth's jobs."""
    wanted, bare = split_name(name)
    kinds = [each.type for each in KINDS.values() if wanted in ("", each.type.KIND.lower())]
    suspendable = [kind for kind in kinds if issubclass(kind, Workload) and kind.SUSPEND]
    for workload in await list_workloads(api, namespace, suspendable):
        if workload.metadata.name != bare or not workload.suspended or not kueue_queue(workload):
            continue
        if not isinstance(workload, Job):
            raise NoSuchJob(f"{workload.KIND} {bare} has no pods for Berth. {why_suspended(workload)}")
        scheduler = workload.spec.template.spec.scheduler_name
        (report,) = reports_of([workload], [], {}, [scheduler])
        note = (
            f"Its pods are for {quoted(scheduler)}. For Berth to place them, give it schedulerName: {names.SCHEDULER}."
        )
        return Explanation(**msgspec.structs.asdict(report), notes=[note])
    return None


def _no_scheduler_notes(report: Report, berth: Presence) -> list[str]:
    if report.scheduler == names.SCHEDULER and not berth.running:
        return ["Berth is not running in this cluster, and nothing else will place this."]
    if any(worker.gated for worker in report.pods) and not (berth.summary and berth.summary.serves_gke_gate):
        return ["Berth does not serve GKE's gate here, so only GKE's topology scheduler can lift it."]
    return []


async def _events(api: Api, namespace: str, uid: str) -> dict[str, str]:
    """The latest message for each reason."""
    if not uid:
        return {}
    about = {"fieldSelector": f"involvedObject.uid={uid}"}
    answer = await api.request("GET", f"/api/v1/namespaces/{namespace}/events", params=about)
    events = msgspec.json.decode(answer, type=Listing[_Event]).items
    return {event.reason: event.message for event in sorted(events, key=lambda event: event.last_timestamp or "")}
