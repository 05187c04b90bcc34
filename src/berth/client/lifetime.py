"""Waits for a job to end, or ends it."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from http import HTTPStatus

from berth.client.deleted_jobs import deleted_job
from berth.client.history import past_job
from berth.client.jobs import POLL_SECONDS, NoSuchJob, could_name_a_job, find_job, split_name
from berth.kube.api import Api, ApiError
from berth.kube.watch import Changed, Deleted, Listed, watch
from berth.translate.history.reports import RunQuery, moment
from berth.translate.objects.core import Object, Pod
from berth.translate.objects.decode import from_json
from berth.translate.status.workload_report import JOB, Report, State
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.job import Job

_OUTAGE_SECONDS = 300
"""A wait of days must outlast an upgrade of the control plane."""

_RECENT_SECONDS = 3600
"""A job that ended longer ago than this is taken for an earlier one of the name, and not the one to wait for."""

_LAST_WORD_SECONDS = 3


async def find_job_or_its_end(api: Api, namespace: str, name: str) -> Report:
    """A job can be deleted, as when it has finished, before anyone begins to wait for it."""
    try:
        return await find_job(api, namespace, name)
    except NoSuchJob:
        kind, bare = split_name(name)
        recent = RunQuery(moment(time.time() - _RECENT_SECONDS), name=bare, kind=kind or None)
        by_history = past[0] if (past := await past_job(api, namespace, recent)) else None
        by_events = await deleted_job(api, namespace, bare) if could_name_a_job(kind, bare) else None
        # History is some seconds behind, and has no job that never ran.
        if by_events and not (by_history and by_history.ended and by_history.uid == by_events.uid):
            return by_events
        if not by_history:
            raise
        if not by_history.ended:
            by_history.state = State.DELETING
        return by_history


async def until_ended(api: Api, report: Report) -> AsyncIterator[Report]:
    """As `follow`, but the last report is always of its end, even if it was deleted between two polls."""
    watching = asyncio.create_task(_end_of_job(api, report))
    try:
        async for latest in follow(api, report):
            yield (report := latest)
            if report.ended:
                return
        report.state, report.reason = State.DELETING, ""
        with suppress(TimeoutError):
            if state := await asyncio.wait_for(watching, _LAST_WORD_SECONDS):
                report.state = state
    finally:
        watching.cancel()
    own = RunQuery(moment(report.created), name=report.name, kind=report.kind, uid=report.own_uid)
    if not report.ended and (past := await past_job(api, report.namespace, own)) and past[0].ended:
        report.state, report.reason = past[0].state, past[0].reason
    yield report


async def _end_of_job(api: Api, report: Report) -> State | None:
    """A watch is told a Job's last status, however soon it is deleted."""
    if report.kind != JOB:
        return None
    only = {"fieldSelector": f"metadata.name={report.name}"}
    async with aclosing(watch(api, KINDS[Job].path(report.namespace), only)) as events:
        async for event in events:
            items = (
                [event.item]
                if isinstance(event, Changed | Deleted)
                else event.items
                if isinstance(event, Listed)
                else []
            )
            for job in (job for item in items if (job := from_json(item, Job)).metadata.uid == report.uid):
                if job.finished:
                    return State.SUCCEEDED if job.has_condition("Complete") else State.FAILED
                if job.metadata.deletion_timestamp or isinstance(event, Deleted):
                    return None
    return None


async def follow(api: Api, report: Report) -> AsyncIterator[Report]:
    """Polls the job, and yields each report until it is deleted."""
    uid, heard = report.uid, time.monotonic()
    while report.uid == uid and report.state is not State.DELETING:
        yield report
        await asyncio.sleep(POLL_SECONDS)
        try:
            report = await find_job(api, report.namespace, f"{report.kind}/{report.name}")
            heard = time.monotonic()
        except NoSuchJob:
            return
        except ApiError as error:
            if 0 < error.status < HTTPStatus.INTERNAL_SERVER_ERROR or time.monotonic() > heard + _OUTAGE_SECONDS:
                raise
            report.reason = f"Or so it was when the cluster last answered: {error.cause}"


async def delete_job(api: Api, report: Report) -> list[tuple[str, str]]:
    """Returns the path and UID of each object that is being deleted."""
    namespace = report.namespace
    if report.kind == JOB:
        targets = [(f"{KINDS[Job].path(namespace)}/{report.name}", report.uid)]
    else:
        pods = report.replaced | {pod.name: pod.uid for pod in report.pods}
        targets = [(f"{KINDS[Pod].path(namespace)}/{name}", uid) for name, uid in pods.items()]
    # In the foreground, so that a Job's name stays taken until its pods have let go of their hostnames.
    policy = "Foreground" if report.kind == JOB else "Background"
    for path, uid in targets:
        await delete_by_uid(api, path, uid, policy)
    return targets


async def delete_by_uid(api: Api, path: str, uid: str, propagation: str) -> None:
    try:
        await api.request("DELETE", path, {"propagationPolicy": propagation, "preconditions": {"uid": uid}})
    except ApiError as error:
        if not error.outdated:
            raise


async def until_gone(api: Api, path: str, uid: str) -> None:
    try:
        while from_json(await api.request("GET", path), Object).metadata.uid == uid:
            await asyncio.sleep(POLL_SECONDS / 4)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
