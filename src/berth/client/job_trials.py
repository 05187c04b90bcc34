"""Asks the cluster about a job before any of it is created. Nothing here changes anything."""

import asyncio
from collections.abc import Awaitable
from dataclasses import replace
from http import HTTPStatus
from typing import NamedTuple, TypeVar

from berth.client.job_fit import (
    advice,
    check_possible,
    guarantee_advice,
    launcher_advice,
    with_default_requests,
    with_resource,
)
from berth.client.job_manifest import RESTRICTED_USER, job_of
from berth.client.job_request import Order
from berth.client.overview import visible_overview
from berth.client.schedulers import Choice, Presence, choose
from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput, quoted
from berth.translate.objects import names
from berth.translate.objects.core import Metadata, Object
from berth.translate.objects.decode import from_json
from berth.translate.status.dependencies import Dependency, Fate, fate_of
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators.job import Job

DRY_RUN = {"dryRun": "All"}

_ONLY_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"

_T = TypeVar("_T")


class Prepared(NamedTuple):
    order: Order
    choice: Choice
    notes: list[str]
    refusal: str = ""
    """Why its pods would be refused just now."""

    def warnings(self) -> list[str]:
        return [*self.notes, *([f"its pods would be refused just now: {self.refusal}"] if self.refusal else [])]


def prepare_offline(order: Order, scheduler: str) -> Prepared:
    choice = choose(order := with_resource(order, None), scheduler, None)
    return Prepared(order, choice, [*choice.notes, *launcher_advice(order)])


async def prepare(api: Api, namespace: str, order: Order, scheduler: str, berth: Presence) -> Prepared:
    """The order as this cluster and namespace need it. Raises BadInput for one that cannot work."""
    choice = choose(order := with_resource(order, berth.summary), scheduler, berth)
    notes = [*choice.notes, *launcher_advice(order)]
    if berth.summary and choice.by_berth:
        if not order.waits_for_nodes:
            check_possible(order, berth.summary)
        order = with_default_requests(order, berth.summary)
        notes += advice(order, berth.summary)
        if order.annotations.get(names.CAPACITY, "").lower() == "guaranteed":
            notes += guarantee_advice(order, namespace, await visible_overview(api, namespace, with_detail=True))
    secrets, templates = (
        f"/api/v1/namespaces/{namespace}/secrets",
        f"/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaimtemplates",
    )
    await in_order(
        *(_check_exists(api, secrets, name, "--secret: there is no Secret") for name in order.secrets),
        *(_check_exists(api, templates, name, "--claim: there is no ResourceClaimTemplate") for name in order.claims),
    )
    unfinished = await in_order(*(_if_unfinished(api, namespace, each) for each in order.after))
    return await _admissible(api, namespace, Prepared(replace(order, after=[*filter(None, unfinished)]), choice, notes))


async def in_order(*requests: Awaitable[_T]) -> list[_T]:
    """They run at once, but which error is raised does not depend on which comes first."""
    results: list[_T] = []
    for result in await asyncio.gather(*requests, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        results.append(result)
    return results


async def metadata_of(api: Api, path: str) -> Metadata | None:
    """None if there is no such object. A Secret's values are not fetched."""
    try:
        return from_json(await api.request("GET", path, accept=_ONLY_METADATA), Object).metadata
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        return None


async def _check_exists(api: Api, collection: str, name: str, missing: str) -> None:
    try:
        if not await metadata_of(api, f"{collection}/{name}"):
            raise BadInput(f"{missing} {quoted(name)} in this namespace; create it first")
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:  # A pod can use what its user may not read.
            raise


async def _if_unfinished(api: Api, namespace: str, earlier: Dependency) -> Dependency | None:
    """With its UID, so that a later Job of the same name is not taken for it."""
    try:
        job = from_json(await api.request("GET", f"{KINDS[Job].path(namespace)}/{earlier.name}"), Job)
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        raise BadInput(f"--after: there is no Job {quoted(earlier.name)} in this namespace; see `berth list`") from None
    if (fate := fate_of(earlier, job)) is Fate.FAILED:
        raise BadInput(f"--after: {earlier.name} has failed, so this would never run; submit that again first")
    return None if fate is Fate.SUCCEEDED else Dependency(earlier.name, job.metadata.uid)


async def _admissible(api: Api, namespace: str, asked: Prepared) -> Prepared:
    """A Job is accepted even if its pods will not be, and then waits with nothing to show. So a pod is tried."""
    tried = await _with_pod_security(api, namespace, asked)
    if tried.refusal and asked.order.default_requests:  # As by a LimitRange.
        note = (
            f"it gets no default CPU or memory, which this namespace refuses: {tried.refusal}; see --cpu and --memory"
        )
        modest = Prepared(replace(asked.order, default_requests={}), asked.choice, [*asked.notes, note])
        if not (retried := await _with_pod_security(api, namespace, modest)).refusal:
            return retried
    return tried


async def _with_pod_security(api: Api, namespace: str, asked: Prepared) -> Prepared:
    refusal = await _refusal_of_pod(api, namespace, asked)
    if 'violates PodSecurity "restricted' in refusal:
        note = f"this namespace enforces Pod Security `restricted`, so the job runs as user {RESTRICTED_USER}"
        asked = Prepared(replace(asked.order, restricted=True), asked.choice, [*asked.notes, note])
        refusal = await _refusal_of_pod(api, namespace, asked)
    return asked._replace(refusal=refusal)


async def _refusal_of_pod(api: Api, namespace: str, asked: Prepared) -> str:
    template = job_of(asked.order, asked.choice, namespace)["spec"]["template"]
    pod = template | {"metadata": template["metadata"] | {"generateName": f"{asked.order.name}-"}}
    try:
        await api.request("POST", f"/api/v1/namespaces/{namespace}/pods", pod, params=DRY_RUN)
    except ApiError as error:
        cause = error.cause.partition(" is forbidden: ")[2] or error.cause
        if cause.startswith("no PriorityClass"):
            raise BadInput(f"--priority: {cause}; ask an administrator which there are") from None
        return "" if "cannot create resource" in cause else cause  # The Job controller has its own rights.
    return ""
