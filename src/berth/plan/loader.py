"""Files of manifests, loaded into a cluster as if they had just been applied."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any

from msgspec.structs import replace

from berth.cache.cluster import Cluster
from berth.formats.window import Text
from berth.model.errors import BadInput, located, quoted
from berth.plan import volcano_job
from berth.plan.budget_status import status_of
from berth.plan.claim_controller import with_claims
from berth.plan.files import TOO_MANY_PODS, Entry, Unplanned, read_entries
from berth.plan.limit_ranges import check_bounds
from berth.plan.pod_defaults import PodDefaults
from berth.translate.admission.rules import check_start_order, check_workload
from berth.translate.admission.tpu.mutate import TpuFacts
from berth.translate.admission.tpu.validate import check_tpu_workload
from berth.translate.admission.tpu.worker_ids import RayGroup, WorkerId, held_ids, next_id, stated_id, tpu_group_of
from berth.translate.nodes.tpu_shapes import hosts_per_slice
from berth.translate.objects import names
from berth.translate.objects.core import Node, Object, Pod
from berth.translate.objects.maintenance_window import MaintenanceWindow
from berth.translate.objects.pod_defaults import LimitRange
from berth.translate.objects.settings import Settings
from berth.translate.objects.storage import PersistentVolumeClaim
from berth.translate.objects.virtual_cluster import VirtualCluster
from berth.translate.tenants.dates import PastDate, past_dates
from berth.translate.workloads.operators import key_of, owner_key
from berth.translate.workloads.operators.apps import Deployment, ReplicaSet, StatefulSet
from berth.translate.workloads.operators.base import Workload
from berth.translate.workloads.operators.grove import PodGang
from berth.translate.workloads.operators.job import Job, first_pod, owning_job, pods_to_create, pods_wanted
from berth.translate.workloads.operators.membership import Membership
from berth.translate.workloads.operators.ray import RayCluster
from berth.translate.workloads.pod_info import placed_at
from berth.translate.workloads.spec.annotations import MAX_PODS, check_labels, read_annotations
from berth.translate.workloads.stand_in import is_stand_in

_MOST_NOTES = 10


@dataclass
class Loaded:
    cluster: Cluster
    unbound: list[Pod] = field(default_factory=list)
    """In input order, with those that Jobs would create."""
    notes: list[str] = field(default_factory=list)
    env: dict[str, dict[str, str]] = field(default_factory=dict)
    """What admission added, by the pod's UID."""
    now: float = 0
    unplanned: list[str] = field(default_factory=list)
    """Each workload whose pods could not be worked out, with why."""
    past_dates: list[PastDate] = field(default_factory=list)
    interrupted: list[dict[str, Any]] | None = None
    """The gangs that a drain has taken a pod from."""

    def check_dates(self, entry: Entry, stored: Object | None) -> None:
        where, item = entry
        if isinstance(item, VirtualCluster | MaintenanceWindow):
            with located(where):
                dates = past_dates(item, stored, self.now)
                self.past_dates += (each._replace(message=f"{where}: {each.message}") for each in dates)

    def take_over(self, pod: Pod) -> None:
        """Make an unbound pod name Berth as its scheduler, if the cluster would otherwise leave it out of the plan."""
        if not (pod.spec.node_name or self.cluster.source.schedules(pod.spec)):
            self.notes.append(f"pods for {quoted(pod.spec.scheduler_name)} are planned as if they named Berth")
            pod.spec = replace(pod.spec, scheduler_name=names.SCHEDULER)


def load(files: Iterable[tuple[str, Text]], settings: Settings, namespace: str = "default", now: float = 0) -> Loaded:
    """`files` are pairs of name and text."""
    loaded = Loaded(Cluster(settings), now=now)
    entries = read_entries(files, loaded.notes, namespace)
    if not any(isinstance(item, Node) for _, item in entries):
        loaded.notes.append("the input has no nodes; add the output of `kubectl get nodes -o yaml`")
    for entry in entries:
        loaded.check_dates(entry, entry.item if entry.item.metadata.uid else None)  # With a UID, it is from a cluster.
    add_entries(loaded, entries)
    return loaded


def add_entries(loaded: Loaded, entries: list[Entry], existing: Sequence[Object] = (), created: str = "") -> None:
    """`existing` is what the cluster holds already, and `created` the time at which the new pods join it."""
    cluster, notes = loaded.cluster, loaded.notes
    loaded.unplanned += (f"{where}: {item.why}" for where, item in entries if isinstance(item, Unplanned))
    entries = [each for each in entries if not (isinstance(each.item, Unplanned) or is_stand_in(each.item))]
    entries = _unwrapped(_without_volcano_jobs(entries))
    for where, item in entries:
        if not isinstance(item, Pod):
            with located(where):
                cluster.put(item)
    for where, item in entries:
        if isinstance(item, VirtualCluster) and (cycle := cluster.tenants.cycle_through(item.metadata.name)):
            raise BadInput(f"{where}: {cycle}")
    everything = [*existing, *(item for _, item in entries)]
    defaults = PodDefaults(everything, notes)
    ranges = list(
        {(e.metadata.namespace, e.metadata.name): e for e in everything if isinstance(e, LimitRange)}.values()
    )
    for where, item in entries if ranges else ():
        if not isinstance(item, Pod):
            with located(where):
                check_bounds(item, ranges)
    pods = _PodCreator(cluster, entries, existing, notes).all_pods()
    owners = cluster.pods.owners
    for where, pod in pods:
        with located(where):
            defaults.apply(pod)
        pod.metadata.creation_timestamp = created or pod.metadata.creation_timestamp
        loaded.take_over(pod)
        owners.add_pod(pod)
    memberships: dict[str, Membership] = {}
    for where, item in entries:
        if isinstance(item, Workload) and not isinstance(item, Job):
            with located(where):
                memberships |= owners.workload_pods(item).memberships
        if isinstance(item, PodGang) and not owners.pods(key_of(item)):
            loaded.unplanned.append(f"{where}: it has no templates; give its pods too, or only its PodCliqueSet")
    for budget in cluster.budgets.objects():
        if budget.status.disruptions_allowed is None:
            cluster.put(replace(budget, status=status_of(budget, everything, cluster.source.is_ready)))
    workers = _number_workers(pods)
    for where, pod in pods:
        with located(where):
            if pod.active and not pod.spec.node_name:
                if cluster.source.admits(pod.spec):
                    pod = _admitted(loaded, pod, memberships.get(pod.identity), workers.get(pod.identity))
                check_bounds(pod, ranges)
                loaded.unbound.append(pod := with_claims(cluster, pod))
            elif not placed_at(pod):  # Otherwise it would have run since 1970, and be past any max-runtime.
                pod.status = replace(pod.status, start_time=datetime.fromtimestamp(loaded.now, UTC).isoformat())
            cluster.put(pod)
    cluster.pods.sync_memberships()
    cluster.nodes.sync_devices()
    notes += islice(chain(cluster.nodes.inventory.passed_over(), cluster.nodes.claimable.passed_over()), _MOST_NOTES)
    cluster.pods.order_by([pod.identity for _, pod in pods])


def _admitted(loaded: Loaded, pod: Pod, membership: Membership | None, worker: WorkerId | None) -> Pod:
    cluster, owners = loaded.cluster, loaded.cluster.pods.owners
    tpu = TpuFacts(owners.workload_of(pod), worker)
    admitted = cluster.source.admit(pod, owners.job_of(pod), cluster.admission_facts(), membership, tpu, pod.identity)
    loaded.notes += (warning for warning in admitted.warnings if warning not in loaded.notes)
    loaded.env[pod.identity] = admitted.env
    return admitted.pod


def _number_workers(pods: list[tuple[str, Pod]]) -> dict[str, WorkerId | None]:
    """By UID, what the webhook would reserve for the Ray TPU pods that state no ID."""
    groups: dict[RayGroup, list[Pod]] = {}
    for where, pod in pods:
        with located(where):
            if group := tpu_group_of(pod):
                groups.setdefault(group, []).append(pod)
    workers = {}
    for members in groups.values():
        taken = held_ids(members)
        for pod in members:
            if pod.active and not pod.spec.node_name and not stated_id(pod):
                worker = workers[pod.identity] = next_id(taken, hosts_per_slice(pod.spec))
                taken |= {worker} if worker else set()
    return workers


def _without_volcano_jobs(entries: list[Entry]) -> list[Entry]:
    """Each becomes those of its pods, and its PodGroup, that are not in the input already."""
    made: dict[str, list[Object]] = {}
    for _, item in entries:
        if owner := volcano_job.job_of(item):
            made.setdefault(f"{item.metadata.namespace}/{owner}", []).append(item)
    taken = {(type(item), _name(item)) for _, item in entries}
    result, pods = [], 0
    for where, item in entries:
        if not isinstance(item, volcano_job.Job):
            result.append(Entry(where, item))
            continue
        if (pods := pods + item.size) > MAX_PODS:
            raise BadInput(f"{where}: {TOO_MANY_PODS}")
        for source, part in item.missing(made.get(_name(item), ())):
            if (key := (type(part), _name(part))) in taken:
                raise BadInput(f"{where}: it would create {_name(part)}, and that name is taken; rename one of them")
            taken.add(key)
            result.append(Entry(f"{where}: {source}", part))
    return result


def _unwrapped(entries: list[Entry]) -> list[Entry]:
    """A Deployment, RayJob or RayService becomes what it would create, unless that is in the input already."""
    made = {
        (owner.kind, item.metadata.namespace, owner.name)
        for _, item in entries
        for owner in item.metadata.owner_references
    }
    # A Deployment's pods name only its ReplicaSet, which a dump may leave out. They are taken to be its own.
    deployments = {_name(item) for _, item in entries if isinstance(item, Deployment)}
    sets = {_name(item) for _, item in entries if isinstance(item, ReplicaSet)}
    for _, item in entries:
        for owner in item.metadata.owner_references:
            stem, namespace = owner.name.rpartition("-")[0], item.metadata.namespace
            if (
                owner.kind == "ReplicaSet"
                and f"{namespace}/{owner.name}" not in sets
                and f"{namespace}/{stem}" in deployments
            ):
                owner.name = stem
    result = []
    for where, item in entries:
        inner = item.unwrapped() if isinstance(item, Workload) else item
        if inner is item or (inner and (item.KIND, item.metadata.namespace, item.metadata.name) not in made):
            result.append(Entry(where, inner))
    return result


class _PodCreator:
    """Creates the pods that the controllers and operators would."""

    def __init__(self, cluster: Cluster, entries: list[Entry], existing: Sequence[Object], notes: list[str]) -> None:
        self._cluster, self._entries, self._notes = cluster, entries, notes
        self._names = {_name(item) for item in existing if isinstance(item, Pod)}
        self._created = 0
        everything = (*existing, *(item for _, item in entries))
        self._claims = {_name(item) for item in everything if isinstance(item, PersistentVolumeClaim)}
        for _, pod in entries:
            if isinstance(pod, Pod):
                self._names.add(_name(pod))
                cluster.pods.owners.add_pod(pod)
                if owner := owning_job(pod):  # In a file, a name is enough to tell a pod's Job.
                    job = cluster.pods.owners.job_named(pod.metadata.namespace, owner.name)
                    owner.uid = job.metadata.uid if job else owner.uid

    def all_pods(self) -> list[tuple[str, Pod]]:
        """The pods of the input, and in each workload's place those that it would still create."""
        pods = []
        for where, item in self._entries:
            if isinstance(item, Pod):
                pods.append((where, item))
            elif isinstance(item, Workload) and not self._has_parent(item):
                with located(where):
                    made = self._from_job(item) if isinstance(item, Job) else self._from_workload(item)
                pods += [(f"{where}: {field}", self._named(pod)) for field, pod in made]
                if made and item.suspended:
                    self._notes.append(f"{item.KIND} {_name(item)} is suspended, and is planned as if resumed")
        return pods

    def _has_parent(self, item: Workload) -> bool:
        """Whether a larger workload in the input already accounts for its pods, as a JobSet does for its Jobs."""
        marked = [item.metadata, first_pod(item).metadata] if isinstance(item, Job) else [item.metadata]
        keys = filter(None, (owner_key(Pod(replace(meta, owner_references=[]))) for meta in marked))
        return any(key in self._cluster.pods.owners.workloads and key[0] is not type(item) for key in keys)

    def _from_job(self, job: Job) -> list[tuple[str, Pod]]:
        owners = self._cluster.pods.owners
        own = [pod for pod in owners.pods(key_of(job)) if owners.job_of(pod)]
        self._count(pods_wanted(job), "spec.parallelism")
        if pods_wanted(job) and not own:
            check_workload(job, self._cluster.admission_facts(), self._cluster.source.admit)
        return [("spec.template", pod) for pod in pods_to_create(job, [pod for pod in own if pod.active])]

    def _from_workload(self, workload: Workload) -> list[tuple[str, Pod]]:
        check_labels(workload.metadata.labels)
        read_annotations(workload.metadata.annotations, self._cluster.settings.levels)
        check_tpu_workload(workload)
        self._count(sum(pod_set.size for pod_set in workload.pod_sets()), "spec")
        if isinstance(workload, PodGang):
            return []
        owners = self._cluster.pods.owners
        placeholders = owners.workload_pods(workload).placeholders
        made = [
            (pod_set.where, pod_set.pod(position, workload.metadata.namespace)) for pod_set, position, _ in placeholders
        ]
        if isinstance(workload, RayCluster):
            workload.renumber([pod for _, pod in made], [pod for pod in owners.pods(key_of(workload)) if pod.active])
        elif isinstance(workload, StatefulSet):
            if made and not any(pod.spec.node_name for pod in owners.pods(key_of(workload))):
                check_start_order(workload, made[0][1], self._cluster.admission_facts())
            for claim in workload.claims_for(pod for _, pod in made):
                if _name(claim) not in self._claims:
                    self._cluster.put(claim)
        return made

    def _count(self, pods: int, field: str) -> None:
        self._created += pods
        if self._created > MAX_PODS:
            raise BadInput(f"{field}: {TOO_MANY_PODS}")

    def _named(self, pod: Pod) -> Pod:
        while _name(pod) in self._names:
            pod.metadata.name += "x"
        self._names.add(_name(pod))
        return pod


def _name(item: Object) -> str:
    return f"{item.metadata.namespace}/{item.metadata.name}"
