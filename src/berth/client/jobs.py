"""Finds a namespace's workloads, and their positions in the queue."""

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from typing import Generic, TypeVar

import msgspec

from berth.client.overview import visible_summary
from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput, quoted, suggestion
from berth.translate.objects.core import Part, Pod
from berth.translate.objects.decode import from_json
from berth.translate.status.cluster_summary import Summary
from berth.translate.status.workload_report import GANG, JOB, POD, Report, State
from berth.translate.status.workload_state import reports_of
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators import owner_key
from berth.translate.workloads.operators.apps import ReplicaSet
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, first_pod
from berth.translate.workloads.operators.lws import LeaderWorkerSet

POLL_SECONDS = 1

_T = TypeVar("_T")
_SUSPENDABLE: set[type[Workload]] = {kind for kind in KINDS if issubclass(kind, Workload) and kind.SUSPEND}
SUSPENDED_WITHOUT_PODS = (_SUSPENDABLE - {Job}).union([LeaderWorkerSet])


class NoSuchJob(ApiError):
    def __init__(self, message: str) -> None:
        super().__init__(HTTPStatus.NOT_FOUND, message)


class Listing(msgspec.Struct, Generic[_T]):
    items: list[_T]


class _ContainerState(Part):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class _Container(Part):
    state: dict[str, _ContainerState | None] = msgspec.field(default_factory=dict)


class _Containers(Part):
    init_container_statuses: list[_Container] = msgspec.field(default_factory=list)
    container_statuses: list[_Container] = msgspec.field(default_factory=list)


class _PodContainers(Part):
    """The part of a pod that the scheduler has no use for."""

    status: _Containers = msgspec.field(default_factory=_Containers)


async def list_jobs(api: Api, namespace: str) -> list[Report]:
    """An empty namespace means all namespaces."""
    summary = await visible_summary(api, namespace)
    return with_queue_positions(await _read(api, namespace, summary), summary)


async def find_job(api: Api, namespace: str, name: str) -> Report:
    """`name` is a workload's, with `KIND/` before it if need be."""
    summary = await visible_summary(api, namespace)
    kind, bare = split_name(name)
    # Most are Jobs, which can be had without reading the whole namespace.
    could_be_job = could_name_a_job(kind, bare)
    found = [each for each in await _read(api, namespace, summary, bare) if each.kind == JOB] if could_be_job else []
    if not found:
        found = [_pick(await _read(api, namespace, summary), namespace, kind, bare)]
    return with_queue_positions(found, summary)[0]


async def own_name(api: Api) -> str:
    """The caller, as the webhook records a workload's user."""
    answer = await api.request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {})
    return str(msgspec.json.decode(answer)["status"]["userInfo"]["username"])


def split_name(name: str) -> tuple[str, str]:
    """The kind, in lower case and empty if none is given, and the rest."""
    kind, bare = name.split("/", 1) if "/" in name else ("", name)  # A gang's own name can have a slash.
    return kind.lower().partition(".")[0].removesuffix("s"), bare  # As kubectl also has it: jobs, or job.batch.


def could_name_a_job(kind: str, name: str) -> bool:
    return kind in ("", "job") and bool(re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,61}[a-z0-9])?", name))


def check_own_kind(report: Report, verb: str) -> None:
    if report.kind not in (JOB, GANG, POD):
        kind = report.kind.lower()
        raise BadInput(f"{report.name} is a {report.kind}; use `kubectl {verb} {kind}/{report.name}`")


def _pick(reports: list[Report], namespace: str, kind: str, name: str) -> Report:
    of_kind = [each for each in reports if kind in ("", each.kind.lower())]
    found = [each for each in of_kind if each.name == name]
    if len(found) == 1:
        return found[0]
    if found := found or [each for each in reports if name in (*each.gangs, *(pod.name for pod in each.pods))]:
        choices = " or ".join(f"{each.kind.lower()}/{each.name}" for each in found[:5])
        raise BadInput(f"{quoted(name)} does not name one whole job; write {choices}")
    fix = suggestion(name, (each.name for each in of_kind))
    fix = fix if fix.endswith("?") else "see `berth list`"
    raise NoSuchJob(f"Berth has no job {quoted(name)} in namespace {namespace}; {fix}")


async def _read(api: Api, namespace: str, summary: Summary | None, job: str = "") -> list[Report]:
    jobs, pods = await asyncio.gather(
        api.request("GET", KINDS[Job].path(namespace), params={"fieldSelector": f"metadata.name={job}"} if job else {}),
        api.request("GET", KINDS[Pod].path(namespace), params={"labelSelector": f"job-name={job}"} if job else {}),
    )
    items = list(_items(pods))
    parsed = [from_json(each, Pod) for each in items]
    parsed_jobs = [from_json(each, Job) for each in _items(jobs)]
    return reports_of(
        parsed_jobs,
        parsed,
        {pod.metadata.uid: container_problem(item) for pod, item in zip(parsed, items, strict=True)},
        summary.scheduler_names if summary else (),
        await _read_workloads(
            api, namespace, [*parsed, *(first_pod(each) for each in parsed_jobs if each.suspended)], not job
        ),
    )


async def _read_workloads(api: Api, namespace: str, pods: Iterable[Pod], suspended_too: bool) -> list[Workload]:
    """The kinds that made these pods, since only a workload's spec gives the order of its roles."""
    kinds = {key[0] for pod in pods if (key := owner_key(pod))} - {ReplicaSet}  # A ReplicaSet's pods have no order.
    return await list_workloads(api, namespace, kinds | SUSPENDED_WITHOUT_PODS if suspended_too else kinds)


async def list_workloads(api: Api, namespace: str, kinds: Iterable[type[Workload]]) -> list[Workload]:
    """A kind that the cluster does not serve, or the user may not list, has none."""

    async def of_kind(kind: type[Workload]) -> list[Workload]:
        try:
            listing = await api.request("GET", KINDS[kind].path(namespace))
        except ApiError as error:
            if error.status not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                raise
            return []
        found = []
        for item in _items(listing):
            with suppress(BadInput):
                found.append(from_json(item, kind))
        return found

    return [workload for some in await asyncio.gather(*map(of_kind, kinds)) for workload in some]


def _items(listing: bytes) -> Iterable[bytes]:
    return map(bytes, msgspec.json.decode(listing, type=Listing[msgspec.Raw]).items)


def container_problem(pod: bytes) -> str:
    """Why its containers are not running, from its JSON."""
    status = msgspec.json.decode(pod, type=_PodContainers).status
    for container in (*status.init_container_statuses, *status.container_statuses):
        if (ended := container.state.get("terminated")) and ended.exit_code:
            return f"exit status {ended.exit_code}" + (
                f" ({ended.reason})" if ended.reason not in ("", "Error") else ""
            )
        if waiting := container.state.get("waiting"):
            return ": ".join(filter(None, (waiting.reason, waiting.message)))
    return ""


def with_queue_positions(reports: list[Report], summary: Summary | None) -> list[Report]:
    queue = {(each.namespace, each.pod): each for each in summary.queue} if summary else {}
    for report in reports:
        if report.state is State.WAITING:
            entries = list(filter(None, (queue.get((report.namespace, worker.name)) for worker in report.pods)))
            report.place = min(filter(None, (each.place for each in entries)), default=None)
            report.virtual_cluster = report.virtual_cluster or next((each.virtual_cluster for each in entries), None)
    return reports
