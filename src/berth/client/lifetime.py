"""Waits for a job to end, or ends it."""

import asyncio
import time
from collections.abc import AsyncIterator
from http import HTTPStatus

from berth.client.jobs import POLL_SECONDS, NoSuchJob, find_job
from berth.kube.api import Api, ApiError
from berth.translate.objects.core import Object, Pod
from berth.translate.objects.decode import from_json
from berth.translate.status.workload_report import JOB, Report, State
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.job import Job

_OUTAGE_SECONDS = 300
"""A wait of days must outlast an upgrade of the control plane."""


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
        try:
            await api.request("DELETE", path, {"propagationPolicy": policy, "preconditions": {"uid": uid}})
        except ApiError as error:
            if not error.outdated:
                raise
    return targets


async def until_gone(api: Api, path: str, uid: str) -> None:
    try:
        while from_json(await api.request("GET", path), Object).metadata.uid == uid:
            await asyncio.sleep(POLL_SECONDS / 4)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
