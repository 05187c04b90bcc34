"""Creates a job and its Service, both or neither, and learns when it will start."""

import asyncio
from contextlib import suppress
from http import HTTPStatus

from berth.client.job_manifest import Manifest
from berth.client.job_request import Order
from berth.client.jobs import find_job
from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput
from berth.translate.objects import names
from berth.translate.objects.core import Object
from berth.translate.objects.decode import from_json
from berth.translate.status.cluster_summary import Summary
from berth.translate.status.workload_report import Report, State

_DRY_RUN = {"dryRun": "All"}
_ESTIMATE_SECONDS = 4
_POLL_SECONDS = 0.25


async def create(api: Api, namespace: str, job: Manifest, service: Manifest) -> list[str]:
    """Returns warnings for the user."""
    name = job["metadata"]["name"]
    jobs, services = f"/apis/batch/v1/namespaces/{namespace}/jobs", f"/api/v1/namespaces/{namespace}/services"
    # Dry runs first, since a Job that exists for only a moment can still evict another.
    await _dry_run(api, jobs, job, f"run `berth delete {name}`")
    await _dry_run(api, services, service, "delete that Service")
    notes = await _dry_run_pod(api, namespace, job)

    uid = from_json(await api.request("POST", jobs, job), Object).metadata.uid
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
    try:
        await api.request("POST", services, service | {"metadata": service["metadata"] | {"ownerReferences": [owner]}})
    except BaseException:  # Ctrl-C too.
        with suppress(ApiError):
            options = {"propagationPolicy": "Background", "preconditions": {"uid": uid}}
            await api.request("DELETE", f"{jobs}/{name}", options)
        raise
    return notes


async def first_estimate(api: Api, namespace: str, order: Order, summary: Summary | None) -> Report | None:
    """For a job that is likely to wait, on a cluster that can tell for how long. Any other costs the user no time."""
    if not summary or not summary.estimates_starts or not _is_likely_to_wait(order, summary):
        return None
    with suppress(TimeoutError, ApiError):
        async with asyncio.timeout(_ESTIMATE_SECONDS):
            while (report := await find_job(api, namespace, order.name)).state is State.WAITING:
                if report.start and report.start.expected:
                    return report
                await asyncio.sleep(_POLL_SECONDS)
    return None


def _is_likely_to_wait(order: Order, summary: Summary) -> bool:
    devices = order.devices
    each, resource = (devices.chips, names.TPU) if devices.tpu else (devices.gpus, devices.resource)
    gangs = (fit for kind in summary.types if kind.resource == resource for fit in kind.largest_gangs)
    return each > 0 and not any(fit.pods * (fit.gpus_each // each) >= devices.pods for fit in gangs)


async def _dry_run(api: Api, path: str, manifest: Manifest, to_free_the_name: str) -> None:
    try:
        await api.request("POST", path, manifest, params=_DRY_RUN)
    except ApiError as error:
        if error.status == HTTPStatus.CONFLICT:
            taken = f"{manifest['kind']} {manifest['metadata']['name']} exists already"
            raise BadInput(f"{taken}; choose another name, or {to_free_the_name}") from None
        if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
            raise BadInput(error.cause) from None
        raise


async def _dry_run_pod(api: Api, namespace: str, job: Manifest) -> list[str]:
    """A Job is accepted even if its pods will not be, and then waits with nothing to show."""
    template = job["spec"]["template"]
    metadata = template["metadata"] | {"generateName": f"{job['metadata']['name']}-"}
    try:
        await api.request(
            "POST", f"/api/v1/namespaces/{namespace}/pods", template | {"metadata": metadata}, params=_DRY_RUN
        )
    except ApiError as error:
        cause = error.cause.partition(" is forbidden: ")[2] or error.cause
        if cause.startswith("no PriorityClass"):
            raise BadInput(f"--priority: {cause}; ask an administrator which there are") from None
        # Not fatal: the Job controller creates the pods with its own rights, and a quota may have room later.
        return [] if "cannot create resource" in cause else [f"its pods would be refused just now: {cause}"]
    return []
