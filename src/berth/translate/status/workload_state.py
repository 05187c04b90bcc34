"""Works out each workload's state from its own Jobs and pods."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache

from berth.model.errors import BadInput
from berth.model.gang import DeviceRequest
from berth.model.links import PCIE_LINKS, nvlink
from berth.model.quantity import format_time
from berth.translate.history.notes import RunNote, plain, read_note
from berth.translate.nodes.vendors import TPU
from berth.translate.objects import names
from berth.translate.objects.core import Object, Pod, PodSpec, seconds
from berth.translate.objects.settings import Settings
from berth.translate.status.attempts import latest_tries
from berth.translate.status.cluster_summary import start_of
from berth.translate.status.dependencies import dependencies_of
from berth.translate.status.last_lines import kept_lines
from berth.translate.status.report_ranks import report_ranks
from berth.translate.status.start_estimate import split_estimate
from berth.translate.status.suspension import is_marked, suspended_state
from berth.translate.status.workload_report import GANG, JOB, POD, SUBMITTED, Report, State, Sweep, Worker
from berth.translate.workloads.compat.context import ClusterFacts
from berth.translate.workloads.compat.queues import Queues
from berth.translate.workloads.operators import owner_key
from berth.translate.workloads.operators.apps import Deployment, ReplicaSet
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.job import (
    Job,
    failed_indexes,
    first_pod,
    is_indexed,
    is_sweep,
    owning_job,
    pods_at_once,
)
from berth.translate.workloads.operators.trainer import TrainJob
from berth.translate.workloads.pod_info import PodInfo, placed_at, recorded_size, salvage_pod_info
from berth.translate.workloads.spec.annotations import recorded_gpus
from berth.translate.workloads.spec.gke_gate import gate_name, is_gated


def reports_of(
    jobs: Iterable[Job],
    pods: Iterable[Pod],
    troubles: Mapping[str, str],
    scheduler_names: Iterable[str] = (),
    workloads: Iterable[Workload] = (),
) -> list[Report]:
    """A report for each of Berth's workloads, oldest first.

    `troubles` says why each pod's containers are not running, by its UID. `workloads` give their pods' ranks,
    and say why they are suspended. For a JobSet that a TrainJob made, that takes the TrainJob.
    """
    owners = {(each.metadata.namespace, each.KIND, each.metadata.name): each for each in workloads}
    facts, by_uid = _facts(frozenset(scheduler_names)), {job.identity: job for job in jobs}
    settings = facts.settings
    groups: dict[tuple[str, str, str], tuple[dict[str, Job], list[PodInfo]]] = defaultdict(lambda: ({}, []))

    def is_ours(pod: Pod) -> bool:
        submitted = SUBMITTED.items() <= pod.metadata.labels.items()
        return submitted or pod.spec.scheduler_name in settings.scheduler_names or bool(gate_name(pod.spec))

    for job in by_uid.values():
        if is_ours(pod := first_pod(job)):
            groups[workload_of(pod, None)][0][job.identity] = job
    for pod in filter(is_ours, pods):
        owner = owning_job(pod)
        job_of_pod = by_uid.get(owner.uid) if owner else None
        if job_of_pod or not owner:  # The pods of a deleted Job are on their way out.
            member = salvage_pod_info(pod, job_of_pod, facts, None)
            its_jobs, members = groups[workload_of(pod, member.gang_name)]
            members.append(member)
            if job_of_pod:
                its_jobs[job_of_pod.identity] = job_of_pod
    reports = [
        _report(key, owners, [*each.values()], members, troubles, facts) for key, (each, members) in groups.items()
    ]
    for key, workload in owners.items():
        if key not in groups and workload.suspended and not isinstance(workload, TrainJob):
            planned = _planned_pods(workload)
            if is_marked(workload) or any(is_ours(pod) for pod, _ in planned):
                reports.append(_report_without_pods(workload, planned, facts))
    return sorted(reports, key=lambda report: (report.namespace, report.created, report.name))


def listed_name(pod: Pod) -> str:
    """The name of the report that the pod belongs in, if it is Berth's."""
    if owning_job(pod) or owner_key(pod):
        return workload_of(pod, None)[2]
    return workload_of(pod, salvage_pod_info(pod, None, _facts(frozenset()), None).gang_name)[2]


@lru_cache(maxsize=4)
def _facts(scheduler_names: frozenset[str]) -> ClusterFacts:
    return ClusterFacts(Settings(scheduler_names=scheduler_names | {names.SCHEDULER}), Queues({}, {}), {})


def tightest_domain(workers: list[Worker]) -> str | None:
    if len({worker.node for worker in workers}) == 1:
        return f"node {workers[0].node}"
    shared = [level for level, name in workers[0].domains.items() if all(w.domains.get(level) == name for w in workers)]
    return f"{shared[-1]} {workers[0].domains[shared[-1]]}" if shared else None


def weakest_link(workers: list[Worker]) -> str | None:
    links = (worker.weakest_link for worker in workers if worker.weakest_link)
    return min(links, key=lambda name: PCIE_LINKS.get(name) or nvlink(int(name[2:])), default=None)


def workload_of(pod: Pod, gang: str | None) -> tuple[str, str, str]:
    """The namespace, kind and name under which `berth list` shows the pod."""
    namespace = pod.metadata.namespace
    if operated := owner_key(pod):
        kind, _, name = operated
        stem, _, version = name.rpartition("-")
        if kind is ReplicaSet and version == pod.metadata.labels.get("pod-template-hash"):
            kind, name = Deployment, stem
        return namespace, kind.KIND, name
    if job := owning_job(pod):
        return namespace, JOB, job.name
    return (namespace, GANG, gang) if gang else (namespace, POD, pod.metadata.name)


def _report(
    key: tuple[str, str, str],
    owners: Mapping[tuple[str, str, str], Workload],
    jobs: list[Job],
    members: list[PodInfo],
    troubles: Mapping[str, str],
    facts: ClusterFacts,
) -> Report:
    (namespace, kind, name), workload = key, owners.get(key)
    parent = owners.get((namespace, TrainJob.KIND, TrainJob.maker_of(workload) or "")) if workload else None
    every_try, members = [member.pod.metadata for member in members], latest_tries(members)
    latest = {member.pod.metadata.name for member in members}
    pods = {member.pod.identity: member.pod for member in members}
    workers = [_worker(pods[uid], rank, troubles) for uid, rank in report_ranks(members, workload, jobs).items()]
    bare = [member for member in members if not owning_job(member.pod)]
    if kind == JOB and members:  # Only a pod shows what a SKU came to.
        asks = [(members[0], pods_at_once(jobs[0]))]
    else:  # A Job tells what it asks for even while it has no pods.
        asks = [(salvage_pod_info(first_pod(job), job, facts, None), pods_at_once(job)) for job in jobs]
        asks += [(member, 1) for member in bare]
    size = sum(job.spec.completions or job.spec.parallelism for job in jobs) + len(bare)
    if kind == GANG:
        size = max(size, asks[0][0].annotations.gang_size or 0, *map(recorded_size, members))
    first, largest = asks[0][0], max((member.requirements.gpus for member, _ in asks), key=lambda ask: ask.count)
    notes = next((member.pod.metadata.annotations for member in members if member.pod.spec.node_name), {})
    # A TrainJob is suspended and marked in its JobSet's place, and would undo a change to the JobSet.
    state, reason = _state(parent if parent and parent.suspended else workload, jobs, members, workers, size)
    objects: list[Object] = [*jobs, *(member.pod for member in members)]
    reason, estimate = split_estimate(reason)
    running = [member for member in members if member.pod.spec.node_name and member.pod.active]
    return Report(
        namespace,
        name,
        kind,
        uid=jobs[0].metadata.uid if kind == JOB else "",
        gangs=sorted({member.annotations.gang for member, _ in asks if member.annotations.gang}),
        state=state,
        reason=reason,
        scheduler="gke-gate" if gate_name(first.pod.spec) else first.pod.spec.scheduler_name,
        created=min(seconds(each.metadata.creation_timestamp) for each in objects),
        size=size,
        devices=sum(member.requirements.gpus.count * count for member, count in asks),
        device=_unit(largest),
        gpu_memory=largest.memory,
        priority=first.pod.spec.priority_class_name or None,
        virtual_cluster=notes.get(names.VIRTUAL_CLUSTER) or first.annotations.virtual_cluster,
        standing=notes.get(names.STANDING),
        ignored=notes.get(names.IGNORED, "").splitlines(),
        pods=workers,
        replaced={meta.name: meta.uid for meta in every_try if meta.name not in latest},
        start=start_of(estimate) if state is State.WAITING else None,
        ends=_time_is_up(running),
        maintenance=_maintenance(running),
        user=plain(first.annotations.user) or None,
        device_types=_given_models(members) or list(largest.types),
        sweep=_sweep(jobs[0], first, workers) if kind == JOB else None,
        after=[each.name for job in jobs if job.suspended for each in dependencies_of(job)],
        last_lines=kept_lines(jobs[0]) if kind == JOB else [],
    )


def _given_models(members: list[PodInfo]) -> list[str]:
    notes = (read_note(member.pod.metadata.annotations.get(names.RUN), RunNote) for member in members)
    return sorted({model for note in notes if note for model in note.devices if model})


def _sweep(job: Job, sample: PodInfo, workers: list[Worker]) -> Sweep | None:
    if sample.gang_name or not (is_sweep(job) or (is_indexed(job) and sample.annotations.gang_size == 1)):
        return None
    done, failed = job.status.succeeded, failed_indexes(job)
    running = sum(bool(worker.node) and worker.phase in ("Pending", "Running") for worker in workers)
    left = max(0, (job.spec.completions or 0) - done - failed - running)
    return Sweep(done, failed + left, running, 0) if job.finished else Sweep(done, failed, running, left)


def _time_is_up(running: list[PodInfo]) -> str | None:
    ends = [placed_at(each.pod) + limit for each in running if (limit := each.annotations.max_runtime)]
    return format_time(min(ends)) if ends else None


def _maintenance(running: list[PodInfo]) -> str | None:
    with suppress(BadInput, ValueError, OverflowError):  # A pod's owner can edit it.
        times = (seconds(each.pod.metadata.annotations.get(names.MAINTENANCE_AT)) for each in running)
        return format_time(min(filter(None, times)))
    return None


def _planned_pods(workload: Workload) -> list[tuple[Pod, int]]:
    """A pod of each of its sets, and how many there would be."""
    with suppress(BadInput):
        if child := workload.unwrapped():
            return [(each.pod(0, workload.metadata.namespace), each.size) for each in child.pod_sets()]
    return []


def _report_without_pods(workload: Workload, planned: list[tuple[Pod, int]], facts: ClusterFacts) -> Report:
    """For a suspended workload that makes its pods itself, and so has nothing else left to show for it."""
    meta, (state, reason) = workload.metadata, suspended_state(workload)
    asks = [(salvage_pod_info(pod, None, facts, None).requirements.gpus, count) for pod, count in planned]
    largest = max((ask for ask, _ in asks), key=lambda ask: ask.count, default=DeviceRequest())
    spec = planned[0][0].spec if planned else PodSpec(scheduler_name=names.SCHEDULER)
    return Report(
        meta.namespace,
        meta.name,
        workload.KIND,
        uid="",
        gangs=[],
        state=state,
        reason=reason,
        scheduler=spec.scheduler_name,
        created=seconds(meta.creation_timestamp),
        size=sum(count for _, count in planned),
        devices=sum(ask.count * count for ask, count in asks),
        device=_unit(largest),
        gpu_memory=largest.memory,
        priority=spec.priority_class_name or None,
        virtual_cluster=meta.annotations.get(names.VIRTUAL_CLUSTER),
        standing=None,
        ignored=[],
        pods=[],
        replaced={},
        user=plain(meta.annotations.get(names.USER, "")) or None,
        device_types=list(largest.types),
    )


def _unit(request: DeviceRequest) -> str:
    return TPU.name if request.unit == TPU.unit else "GPU"


def _worker(pod: Pod, rank: int, troubles: Mapping[str, str]) -> Worker:
    meta = pod.metadata
    # A pod's owner can edit these.
    link = re.fullmatch(rf"NV[0-9]{{1,2}}|{'|'.join(PCIE_LINKS)}", meta.annotations.get(names.WEAKEST_LINK, ""))
    unscheduled = next(
        (c.message for c in pod.status.conditions if (c.type, c.status) == ("PodScheduled", "False")), ""
    )
    return Worker(
        meta.name,
        meta.uid,
        rank,
        phase="Terminating" if meta.deletion_timestamp and not pod.finished else pod.status.phase,
        gated=is_gated(pod.spec),
        node=pod.spec.node_name or None,
        gpus=list(recorded_gpus(meta.annotations)),
        weakest_link=link[0] if link else None,
        domains=dict(re.findall(r"([^,=]+)=([^,]*)", meta.annotations.get(names.DOMAINS, ""))),
        reason=unscheduled or pod.status.message or troubles.get(meta.uid, ""),
        container=meta.annotations.get("kubectl.kubernetes.io/default-container") or pod.spec.containers[0].name,
    )


def _state(
    workload: Workload | None, jobs: list[Job], members: list[PodInfo], workers: list[Worker], size: int
) -> tuple[State, str]:
    def why(some: list[Worker]) -> str:
        return next((f"Rank {w.rank}: {w.reason}" if w.node else w.reason for w in some if w.reason), "")

    pods = [member.pod for member in members]
    holding = [{c.type: c for c in job.status.conditions if c.status == "True"} for job in jobs]
    failed = [worker for worker in workers if worker.phase == "Failed"]
    live = [worker for worker in workers if worker.phase in ("Pending", "Running")]
    owners: list[Object] = [*(jobs or pods)]
    if failure := next((each["Failed"] for each in holding if "Failed" in each), None):
        ended = next(filter(None, (job.metadata.annotations.get(names.ENDED) for job in jobs)), None)
        if ended and not any(job.spec.parallelism for job in jobs):  # Its deadline was only the means to fail it.
            return State.FAILED, ended
        return State.FAILED, " ".join(filter(None, (ended, f"{failure.message.rstrip('.')}.", why(failed))))
    if all("Complete" in each for each in holding) if jobs else all(w.phase == "Succeeded" for w in workers):
        if not jobs and len(workers) < size:
            return State.FAILED, f"Only {len(workers)} of its {size} pods succeeded. The rest were evicted or deleted."
        return State.SUCCEEDED, ""
    if all(each.metadata.deletion_timestamp for each in owners):
        return State.DELETING, ""
    if failed and not jobs and not (live and owner_key(pods[0])):  # An operator may replace a pod.
        return State.FAILED, why(failed)
    if jobs and all(job.spec.suspend for job in jobs):
        suspended = workload if workload and workload.suspended else jobs[0]
        # An operator would only suspend its Job again.
        is_operators = suspended is jobs[0] and owner_key(first_pod(jobs[0])) and not is_marked(suspended)
        return (State.SUSPENDED, "") if is_operators else suspended_state(suspended)
    if waiting := [worker for worker in live if not worker.node]:
        if any(worker.phase == "Running" for worker in live) and _can_work(members, size):
            verb = "wait" if waiting[1:] else "waits"
            return State.RUNNING, f"{len(waiting)} of its pods {verb}. {why(waiting)}".strip()
        return State.WAITING, why(waiting)
    if starting := [worker for worker in live if worker.phase == "Pending"]:
        return State.STARTING, why(starting)
    if live or (workers and all(worker.phase == "Succeeded" for worker in workers)):
        return State.RUNNING, ""
    return State.WAITING, why(failed)


def _can_work(members: list[PodInfo], size: int) -> bool:
    """Whether those that are placed are all that it needs, as for a gang with a minimum or for independent pods."""
    placed = [each for each in members if each.pod.spec.node_name and each.pod.status.phase != "Failed"]
    # PodGroups are not read here. If their pods have no recorded size, the group's minimum is one.
    is_whole_or_nothing = any(each.gang_name and not each.pod_groups for each in placed)
    needed = max(map(recorded_size, placed)) or (size if is_whole_or_nothing else 1)
    return len(placed) >= needed
