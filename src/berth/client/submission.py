"""Creates a job with all that it owns, or nothing, and learns when it will start."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import suppress
from http import HTTPStatus

from berth.client.job_manifest import Manifest, manifests_of
from berth.client.job_request import Order
from berth.client.job_trials import DRY_RUN, Prepared, in_order, metadata_of
from berth.client.jobs import find_job
from berth.client.lifetime import delete_by_uid, until_gone
from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput
from berth.translate.objects import names
from berth.translate.objects.core import Metadata, Object
from berth.translate.objects.decode import from_json
from berth.translate.status.cluster_summary import Summary
from berth.translate.status.workload_report import SUBMITTED, Report, State
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.job import Job

_ESTIMATE_SECONDS = 4
_POLL_SECONDS = 0.25
_COLLECTOR_SECONDS = 60


async def create(
    api: Api, namespace: str, prepared: Prepared, note: Callable[[str], None], *, replace: bool = False
) -> str:
    """Returns the Job's UID."""
    name, (job, *owned) = prepared.order.name, manifests_of(prepared.order, prepared.choice, namespace)
    # Dry runs first, since a Job that exists for only a moment can still evict another.
    old, *left = await in_order(*(_dry_run(api, each, name, replace) for each in (job, *owned)))
    if old and prepared.refusal and not prepared.refusal.startswith("exceeded quota"):  # The old one may hold that.
        raise BadInput(f"its pods would be refused, so {name} is left as it is: {prepared.refusal}")
    for each in prepared.warnings():
        note(each)
    if old:
        note(f"deleting the earlier {name}, and waiting for its pods to end")
        await withdraw(api, namespace, name, old.uid, "Foreground")
        await until_gone(api, f"{_collection(job)}/{name}", old.uid)
    with suppress(TimeoutError):
        async with asyncio.timeout(_COLLECTOR_SECONDS):
            for manifest, earlier in zip(owned, left, strict=True):
                if earlier:
                    await until_gone(api, f"{_collection(manifest)}/{earlier.name}", earlier.uid)

    # The Job comes first, so that no Secret is ever without an owner, however this command ends.
    uid = from_json(await api.request("POST", _collection(job), job), Object).metadata.uid
    owner = {"ownerReferences": [{"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}]}
    try:
        await in_order(
            *(api.request("POST", _collection(each), each | {"metadata": each["metadata"] | owner}) for each in owned)
        )
    except BaseException:  # Ctrl-C too.
        with suppress(ApiError):
            await withdraw(api, namespace, name, uid)
        raise
    return uid


async def withdraw(api: Api, namespace: str, name: str, uid: str, propagation: str = "Background") -> None:
    await delete_by_uid(api, f"{KINDS[Job].path(namespace)}/{name}", uid, propagation)


def port_sentences(namespace: str, order: Order) -> Iterator[str]:
    if ports := " ".join(map(str, order.ports)):
        yield f"To reach it from here while it runs: kubectl port-forward -n {namespace} job/{order.name} {ports}"


async def first_estimate(api: Api, namespace: str, order: Order, summary: Summary | None) -> Report | None:
    """For a job that is likely to wait, on a cluster that can tell for how long. Any other costs the user no time."""
    if order.after or not summary or not summary.estimates_starts or not _is_likely_to_wait(order, summary):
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


async def _dry_run(api: Api, manifest: Manifest, job: str, replace: bool) -> Metadata | None:
    """Returns the object that has its name, if that is to go. The server looks at the name last."""
    kind, name = manifest["kind"], manifest["metadata"]["name"]
    try:
        await api.request("POST", _collection(manifest), manifest, params=DRY_RUN)
        return None
    except ApiError as error:
        if error.status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
            raise BadInput(error.cause) from None
        if error.status != HTTPStatus.CONFLICT:
            raise
    if not (other := await metadata_of(api, f"{_collection(manifest)}/{name}")):
        return None
    is_submitted = SUBMITTED.items() <= other.labels.items()
    goes = replace if kind == Job.KIND else any((o.kind, o.name) == (Job.KIND, job) for o in other.owner_references)
    if is_submitted and goes:
        return other
    fix = "add --replace" if is_submitted and kind == Job.KIND else f"delete that {kind}"
    raise BadInput(f"{kind} {name} exists already; choose another name, or {fix}")


def _collection(manifest: Manifest) -> str:
    root = "apis" if "/" in manifest["apiVersion"] else "api"
    return (
        f"/{root}/{manifest['apiVersion']}/namespaces/{manifest['metadata']['namespace']}/{manifest['kind'].lower()}s"
    )
