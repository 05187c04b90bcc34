"""Applies the admission rules to one request, with the facts that they need."""

import time
from base64 import b64encode
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from berth.cache.cluster import Cluster
from berth.cache.tenants import TenantCache
from berth.engine.engine import Engine
from berth.informer.watching import VIRTUAL_CLUSTERS
from berth.kube.api import Api, ApiError
from berth.model.errors import BadInput
from berth.translate.admission.facts import AdmissionFacts
from berth.translate.admission.pod_failure_policy import acts_on_failures, spec_changes
from berth.translate.admission.rules import Admitted, admit, admit_for_another_scheduler, check_workload
from berth.translate.admission.tpu.mutate import TpuFacts
from berth.translate.admission.tpu.worker_ids import stated_id, tpu_group_of
from berth.translate.nodes.tpu_shapes import workers_per_slice
from berth.translate.objects import names
from berth.translate.objects.core import Object, Part, Pod
from berth.translate.objects.decode import from_document, from_json
from berth.translate.objects.maintenance_window import MaintenanceWindow
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.translate.tenants.dates import past_dates, read_window, selection_notes
from berth.translate.workloads.operators import owner_key
from berth.translate.workloads.operators.apps import StatefulSet
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import Job, first_pod, owning_job
from berth.translate.workloads.operators.jobset import JobSet
from berth.translate.workloads.operators.membership import membership_of
from berth.translate.workloads.operators.ray import HEADLESS_SERVICE, RayCluster
from berth.translate.workloads.operators.trainer import TrainJob
from berth.translate.workloads.pod_info import salvage_pod_info
from berth.translate.workloads.restarts import was_interrupted
from berth.webhook.creator import names_a_scheduler, stamp, user_of
from berth.webhook.hidden_gpus import hide_gpus
from berth.webhook.job_status import without_false_failure
from berth.webhook.lookup import Listing, Lookup
from berth.webhook.patch import Operation, json_patch
from berth.webhook.tpu_worker_ids import Reservations
from berth.webhook.virtual_clusters import VirtualClusterChecker

_T = TypeVar("_T")
_O = TypeVar("_O", bound=Object)
_VALIDATED: dict[str, type[Workload]] = {kind.KIND: kind for kind in (Job, JobSet, RayCluster, StatefulSet, TrainJob)}


class _UserInfo(Part):
    username: str = ""


class Request(Part):
    uid: str
    object: dict[str, Any]
    old_object: dict[str, Any] | None = None
    user_info: _UserInfo = msgspec.field(default_factory=_UserInfo)
    namespace: str = "default"
    dry_run: bool = False

    def read(self, kind: type[_O]) -> _O:
        if self.object.get("kind") != kind.KIND:
            raise BadInput(f"this path reviews only a {kind.KIND}; check the webhook's configuration")
        item = from_document(self.object, kind)
        item.metadata.namespace = self.namespace
        return item


class Reviewer:
    """Each method returns what the response has to add to "allowed", or raises BadInput to refuse."""

    def __init__(self, api: Api, cluster: Cluster, reservations: Reservations, checker: VirtualClusterChecker) -> None:
        self._api, self._cluster, self._reservations = api, cluster, reservations
        self._checker, self._lookup = checker, Lookup(api)

    async def set_scheduler_name(self, request: Request) -> dict[str, object]:
        """The API server chooses the pods, by their namespace's label. It sends each to `mutate` next."""
        request.read(Pod)
        return _patched([{"op": "add", "path": "/spec/schedulerName", "value": names.SCHEDULER}])

    async def mutate(self, request: Request) -> dict[str, object]:
        pod = request.read(Pod)
        ours = self._cluster.pods.is_ours(pod) or not tpu_group_of(pod)
        facts = TpuFacts(await self._workload_of(pod) if ours else None, service=await self._service_of(pod))
        admitted = await self._admit(pod, facts, ours, request)
        # Only now, so that a pod that is refused above holds no ID.
        if (group := tpu_group_of(pod)) and not stated_id(pod):
            choose = self._reservations.preview if request.dry_run else self._reservations.reserve
            worker = await choose(group, workers_per_slice(pod))
            admitted = await self._admit(pod, facts._replace(worker=worker), ours, request)
        patch = json_patch(request.object, pod, admitted.pod)
        if self._cluster.pods.is_ours(pod):
            patch += hide_gpus(request.object, admitted.pod)
        return {"warnings": admitted.warnings, **_patched(patch)}

    async def mutate_job(self, request: Request) -> dict[str, object]:
        """It never refuses. A Job that is at fault is left for `validate`."""
        with suppress(BadInput, ApiError):
            job = request.read(Job)
            pod = first_pod(job)
            workload = await self._workload_of(pod)
            membership = membership_of(pod, workload) if workload else None
            member = salvage_pod_info(pod, job, self._cluster.admission_facts().cluster, membership)
            if (member.gang_name or acts_on_failures(job)) and self._cluster.pods.is_ours(pod):
                changes = spec_changes(job, bool(member.gang_name) and member.annotations.restarts_together)
                return _patched([{"op": "add", "path": f"/spec/{path}", "value": new} for path, new in changes.items()])
        return {}

    async def mutate_status(self, request: Request) -> dict[str, object]:
        """A status that cannot be judged is let through, or its operator could never end the job."""
        with suppress(BadInput):
            ours = self._cluster.settings.scheduler_names
            return _patched(await without_false_failure(self._lookup, request.object, request.old_object or {}, ours))
        return {}

    async def mutate_pod_status(self, request: Request) -> dict[str, object]:
        """A controller never runs a `Succeeded` pod again, so one that was stopped short must end as `Failed`.

        The kubelet does the same for the pods that it evicts itself, and keeps to a final phase that it reads back.
        """
        with suppress(BadInput):
            if was_interrupted(request.read(Pod)):
                return _patched([{"op": "add", "path": "/status/phase", "value": "Failed"}])
        return {}

    async def record_user(self, request: Request) -> dict[str, object]:
        """For a workload of any kind. An edit can neither change its user nor give it one."""
        document, before = request.object, request.old_object
        item = from_document(before or document, Object)
        if before:
            return _patched(list(stamp(document, item.metadata.annotations.get(names.USER, ""))))
        is_ours = (
            names_a_scheduler(document.get("spec"), self._cluster.settings.scheduler_names)
            or any(key.startswith(names.PREFIX) for key in item.metadata.annotations)
            or any(request.namespace in each for each in self._cluster.tenants.namespaces.values())
        )
        user = user_of(item, request.user_info.username)
        return _patched(list(stamp(document, user))) if is_ours and user else {}

    async def validate(self, request: Request) -> dict[str, object]:
        workload = await self._with_train_job(request.read(_VALIDATED.get(str(request.object.get("kind")), Job)))
        parent = await self._workload_of(first_pod(workload)) if isinstance(workload, Job) else None
        return {"warnings": await self._run_rule(lambda facts: check_workload(workload, facts, parent=parent))}

    async def warn(self, request: Request) -> dict[str, object]:
        if request.object.get("kind") == MaintenanceWindow.KIND:
            return {"warnings": self._check_window(request)}
        try:
            edited = request.read(VirtualCluster)
        except BadInput as error:
            return {"warnings": [f"Berth cannot read this: {error}"]}
        warnings = _check_dates(edited, request)
        if edited.spec.parent:
            others = (each for each in await self._virtual_clusters() if each.metadata.name != edited.metadata.name)
            if cycle := self._tenants([*others, edited]).cycle_through(edited.metadata.name):
                raise BadInput(cycle)
        return {"warnings": warnings + await self._checker.warnings(edited)}

    def _check_window(self, request: Request) -> list[str]:
        item = request.read(MaintenanceWindow)
        return _check_dates(item, request) + selection_notes(read_window(item), self._cluster.engine.nodes.values())

    async def _admit(self, pod: Pod, facts: TpuFacts, ours: bool, request: Request) -> Admitted:
        if not ours:
            return admit_for_another_scheduler(pod, facts)
        job, workload = await self._job_of(pod), facts.workload
        membership = membership_of(pod, workload) if workload else None
        if user := user_of(pod, request.user_info.username, (workload, job)):
            pod = replace(
                pod, metadata=replace(pod.metadata, annotations=pod.metadata.annotations | {names.USER: user})
            )
        return await self._run_rule(lambda cluster: admit(pod, job, cluster, membership, facts, request.uid))

    async def _job_of(self, pod: Pod) -> Job | None:
        """Read from the API server, because a Job's first pods can arrive before a watch would deliver the Job."""
        if not (owner := owning_job(pod)):
            return None
        job = await self._lookup.named(Job, pod.metadata.namespace, owner.name)
        return job if job and job.metadata.uid == owner.uid else None

    async def _workload_of(self, pod: Pod) -> Workload | None:
        workload = await self._lookup.named(*key) if (key := owner_key(pod)) else None
        return await self._with_train_job(workload) if workload else None

    async def _with_train_job(self, workload: Workload) -> Workload:
        name = TrainJob.maker_of(workload)
        maker = await self._lookup.named(TrainJob, workload.metadata.namespace, name) if name else None
        return maker.passed_on(workload) if maker else workload

    async def _service_of(self, pod: Pod) -> str:
        """KubeRay has changed how it names a cluster's headless Service, but not how it labels it."""
        if not (group := tpu_group_of(pod)) or workers_per_slice(pod) == 1:
            return ""
        services = await self._lookup.labelled("services", Object, group.namespace, {HEADLESS_SERVICE: group.cluster})
        # An upgrade of KubeRay can leave two, and either works, as long as all of a slice's hosts use the same.
        return min((each.metadata.name for each in services), default="")

    async def _run_rule(self, rule: Callable[[AdmissionFacts], _T]) -> _T:
        """Before refusing, try again with freshly listed VirtualClusters, in case the watch is behind."""
        self._cluster.nodes.sync()
        with suppress(BadInput):
            return rule(self._cluster.admission_facts())
        return rule(self._cluster.admission_facts(self._tenants(await self._virtual_clusters())))

    async def _virtual_clusters(self) -> list[VirtualCluster]:
        try:
            listing = from_json(await self._api.request("GET", VIRTUAL_CLUSTERS), Listing)
        except ApiError as error:
            if error.status == HTTPStatus.NOT_FOUND:
                return []
            raise
        items = []
        for item in listing.items:
            with suppress(BadInput):  # The informer logs it.
                items.append(from_json(bytes(item), VirtualCluster))
        return items

    def _tenants(self, items: list[VirtualCluster]) -> TenantCache:
        """Builds a cache apart from the cluster's own, whose watch may by now be ahead of this list."""
        cached = self._cluster.tenants
        if {item.metadata.name: item.spec for item in items} == {
            name: item.spec for name, item in cached.items.items()
        }:
            return cached
        tenants = TenantCache(Engine(), self._cluster.settings)
        for item in items:
            with suppress(BadInput):
                tenants.put(item)
        return tenants


def _check_dates(item: VirtualCluster | MaintenanceWindow, request: Request) -> list[str]:
    before = None
    with suppress(BadInput):
        before = request.old_object and from_document(request.old_object, type(item))
    dates = list(past_dates(item, before, time.time()))
    if over := next((each for each in dates if each.is_over), None):
        raise BadInput(over.message)
    return [each.message for each in dates]


def _patched(patch: list[Operation]) -> dict[str, object]:
    return {"patchType": "JSONPatch", "patch": b64encode(msgspec.json.encode(patch)).decode()} if patch else {}
