"""Matches pods to their workloads, and makes placeholders for the pods that an operator has yet to create."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from berth.cache.pauses import Pauses
from berth.cache.source import Source
from berth.model.errors import BadInput
from berth.model.reasons import Invalid, Reason
from berth.translate.objects import names
from berth.translate.objects.core import Pod
from berth.translate.workloads.gang_keys import workload_gang
from berth.translate.workloads.operators import WorkloadKey, job_key, key_of, owner_key
from berth.translate.workloads.operators.base import PodSetSpec, Workload
from berth.translate.workloads.operators.job import Job, owning_job
from berth.translate.workloads.operators.jobset import JobSet
from berth.translate.workloads.operators.membership import Membership, Vacancies, WorkloadPods, match_pods
from berth.translate.workloads.operators.ray import RayJob
from berth.translate.workloads.operators.trainer import TrainJob

_PLACEHOLDER = "placeholder/"
_PARENTS = TrainJob, RayJob


def is_placeholder(uid: str) -> bool:
    return uid.startswith(_PLACEHOLDER)


def placeholder_uid(membership: Membership) -> str:
    return f"{_PLACEHOLDER}{membership.gang}/{membership.rank}"


class PodWithMembership(NamedTuple):
    pod: Pod
    membership: Membership | None
    """None for a pod of no operator's workload. From `memberships`, None means: remove this placeholder."""
    blocked: Reason | None = None


class OwnerCache:
    """A pod is filed under its Job and under its operator's workload. It can have either, or both."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.workloads: dict[WorkloadKey, Workload] = {}
        self.missing: dict[WorkloadKey, Counter[str]] = {}
        """For each workload and each of its gangs, the pods that should exist by now and do not."""
        self._pods: dict[WorkloadKey, dict[str, Pod]] = {}
        self._memberships: dict[WorkloadKey, dict[str, PodWithMembership]] = {}
        self._owners: dict[str, WorkloadKey] = {}
        self._jobs: dict[str, WorkloadKey] = {}
        self._parents: dict[WorkloadKey, WorkloadKey] = {}
        self._vacancies: dict[WorkloadKey, Vacancies] = {}
        """The places of the pods that are missing."""
        self._changed: dict[WorkloadKey, None] = {}
        self._pauses: Pauses[WorkloadKey] = Pauses()
        self._now: float | None = None
        """Nothing is put off until the time has been told, since a pause would never end."""

    def check(self, now: float) -> None:
        self._now = now
        self._changed |= dict.fromkeys(self._pauses.due(now))

    def put(self, item: Workload) -> Workload | None:
        """Returns the version that it replaces."""
        key = key_of(item)
        if isinstance(item, Job):
            self._resize(key, item)
        before, self.workloads[key] = self.workloads.get(key), item
        if parent := _parent_key(item):
            self._parents[key] = parent
        if not (before and before.reads_as(item)):
            self._touch_owners_of(key)
        return before

    def drop(self, item: Workload) -> None:
        if isinstance(item, Job):
            self._resize(key_of(item), None)
        self.workloads.pop(key_of(item), None)
        self._touch_owners_of(key_of(item))
        self._forget_if_gone(key_of(item))

    def add_pod(self, pod: Pod) -> bool:
        """Whether an operator's workload owns it. If so it has a `membership`, or else `memberships` will yield it."""
        uid, key, job = pod.identity, owner_key(pod), job_key(pod)
        if job != self._jobs.get(uid):
            self._leave_job(uid)
        if job:
            self._jobs[uid] = job
            self._pods.setdefault(job, {})[uid] = pod
        if key != self._owners.get(uid):
            self._leave_owner(uid)
        if key:
            self._owners[uid] = key
            before = self._pods.setdefault(key, {}).get(uid)
            self._pods[key][uid] = pod
            if not before:
                self._fill_vacancy(key, pod)
            differs = before and _fields_matched(key, before) != _fields_matched(key, pod)
            if (differs or not self.membership(pod)) and not self._put_off(key, before, pod):
                self._changed[key] = None
        return key is not None

    def remove_pod(self, uid: str) -> None:
        self._leave_job(uid)
        self._leave_owner(uid)

    def pods(self, key: WorkloadKey | None = None) -> list[Pod]:
        """Of one workload, or of all."""
        return [pod for each in ([key] if key else self._pods) for pod in self._pods.get(each, {}).values()]

    def owner(self, pod: Pod) -> WorkloadKey | None:
        return self._owners.get(pod.identity)

    def workload_of(self, pod: Pod) -> Workload | None:
        """The operator's workload that the pod is part of."""
        return self.workloads.get(key) if (key := self.owner(pod)) else None

    def named_by(self, pod: Pod) -> Workload | None:
        """As `workload_of`, for a pod that may have gone."""
        return self.workloads.get(key) if (key := owner_key(pod)) else None

    def parent_of(self, workload: Workload) -> Workload | None:
        """The TrainJob or RayJob that it stands for."""
        return self.workloads.get(key) if (key := _parent_key(workload)) else None

    def parent_key(self, pod: Pod) -> WorkloadKey | None:
        """The same for a pod's workload, which may have been deleted."""
        return self._parents.get(key) if (key := owner_key(pod)) else None

    def job_of(self, pod: Pod) -> Job | None:
        owner = owning_job(pod)
        job = self.job_named(pod.metadata.namespace, owner.name) if owner else None
        # A Job that was deleted and made again has the name of the old one, whose pods may linger.
        return job if job and owner and job.metadata.uid == owner.uid else None

    def job_named(self, namespace: str, name: str) -> Job | None:
        job = self.workloads.get((Job, namespace, name))
        return job if isinstance(job, Job) else None

    def membership(self, pod: Pod) -> PodWithMembership | None:
        key = self.owner(pod)
        return self._memberships.get(key, {}).get(pod.identity) if key else None

    def workload_pods(self, workload: Workload) -> WorkloadPods:
        if isinstance(parent := self.parent_of(workload), TrainJob):
            workload = parent.passed_on(workload)
        elif parent:  # A RayJob gets a new cluster for each attempt, and must keep its place in the queue.
            workload = replace(
                workload, metadata=replace(workload.metadata, creation_timestamp=parent.metadata.creation_timestamp)
            )
        return match_pods(workload, self.pods(key_of(workload)), partial(self.job_named, workload.metadata.namespace))

    def memberships(self) -> Iterator[tuple[list[PodWithMembership], set[str]]]:
        """For each workload that has changed: the pods whose membership changed, and the keys of all its gangs."""
        changed, self._changed = self._changed, {}
        for key in changed:
            self._pauses.end(key)
            before, now = self._memberships.pop(key, {}), self._match_all(key)
            if now:
                self._memberships[key] = now
            else:
                del self._pods[key], self.missing[key]
                self._forget_if_gone(key)
            updates = [each for uid, each in now.items() if each != before.get(uid)]
            updates += [PodWithMembership(each.pod, None) for uid, each in before.items() if uid not in now]
            yield updates, {each.membership.gang for each in now.values() if each.membership and each.membership.gang}

    def _put_off(self, key: WorkloadKey, before: Pod | None, pod: Pod) -> bool:
        """Whether the workload's pods need not be matched again at once, after this pod has come or changed."""
        pods = len(self._pods[key])
        if not before or not self.membership(pod):
            return _is_pending(pod) and self._pauses.put_off_arrival(key, pods)
        if before.metadata.labels != pod.metadata.labels:
            return False
        return self._pauses.put_off(key) if pod.active else self._pauses.put_off_ending(key, pods)

    def _fill_vacancy(self, key: WorkloadKey, pod: Pod) -> None:
        """To match all of a workload's pods again as each one is created would be quadratic."""
        vacancies = None if key in self._changed or key in self._pauses.behind else self._vacancies.get(key)
        if vacancies and (membership := vacancies.fill(pod)):
            self._memberships[key][pod.identity] = PodWithMembership(pod, membership)
            self.missing[key][membership.gang or ""] -= 1
            self._pauses.end(key)  # It rests on the pods that there were when it began.

    def _resize(self, key: WorkloadKey, job: Job | None) -> None:
        """A Job with no pods yet has a say in how many its JobSet lacks."""
        _, namespace, name = key
        for owner, vacancies in self._vacancies.items():
            if owner[1] == namespace and vacancies.outdated_by(name, self.job_named(namespace, name), job):
                self._changed[owner] = None

    def _touch_owners_of(self, key: WorkloadKey) -> None:
        """Have the memberships of this workload's pods worked out again. A Job's status affects its JobSet's."""
        key = (JobSet, *key[1:]) if key[0] is TrainJob else key
        self._changed |= {self._owners[uid]: None for uid in self._pods.get(key, ()) if uid in self._owners}

    def _forget_if_gone(self, key: WorkloadKey) -> None:
        if key not in self.workloads and key not in self._pods:
            self._parents.pop(key, None)

    def _leave_job(self, uid: str) -> None:
        if key := self._jobs.pop(uid, None):
            del self._pods[key][uid]
            if not self._pods[key]:
                del self._pods[key]

    def _leave_owner(self, uid: str) -> None:
        if key := self._owners.pop(uid, None):
            del self._pods[key][uid]
            self._memberships.get(key, {}).pop(uid, None)
            if not self._pauses.put_off_ending(key, len(self._pods[key])):
                self._changed[key] = None

    def _match_all(self, key: WorkloadKey) -> dict[str, PodWithMembership]:
        kind, _, name = key
        pods, self.missing[key] = self._pods[key], Counter()
        self._vacancies.pop(key, None)
        if key not in self.workloads:
            unknown = self._source.owner_missing(f"{kind.KIND} {name}")
            return {uid: PodWithMembership(pod, _membership_by_labels(kind, pod), unknown) for uid, pod in pods.items()}
        try:
            workload_pods = self.workload_pods(self.workloads[key])
        except BadInput as error:
            problem = f"its {kind.KIND} is at fault: {error}"
            return {
                uid: PodWithMembership(pod, Membership(), Invalid(pod.metadata.name, problem))
                for uid, pod in pods.items()
            }
        maker = None if self.parent_of(self.workloads[key]) else TrainJob.maker_of(self.workloads[key])
        unknown = self._source.owner_missing(f"{TrainJob.KIND} {maker}") if maker else None
        memberships = {
            uid: PodWithMembership(pod, workload_pods.memberships.get(uid, Membership()), unknown)
            for uid, pod in pods.items()
        }
        alive = {each.membership.gang: each.pod for each in memberships.values() if each.membership and each.pod.active}
        pod_sets = self.workloads[key].pod_sets() if workload_pods.placeholders else ()
        names_berth = any(self._source.schedules(pod_set.template.spec) for pod_set in pod_sets)
        missing = []
        for placeholder in workload_pods.placeholders:
            pod_set, position, membership = placeholder
            # The pods of a template for another scheduler never reach this cache, so the gang must not wait for them.
            elsewhere = names_berth and not self._source.schedules(pod_set.template.spec)
            unganged = {**membership.annotations, **pod_set.template.metadata.annotations}.get(names.GANG_SIZE) == "1"
            if not membership.gang or membership.gang not in alive or unganged or elsewhere:
                continue
            if position >= pod_set.late_from:
                memberships[placeholder_uid(membership)] = PodWithMembership(
                    _placeholder_pod(pod_set, position, membership, alive[membership.gang]), membership
                )
            else:
                self.missing[key][membership.gang] += 1
                missing.append(placeholder)
        if missing and not unknown and kind.POD_SET_LABELS:
            self._vacancies[key] = Vacancies(self.workloads[key], missing)
        if self._now is not None and not self._source.is_complete:
            awaited = min(self.missing[key].values(), default=len(workload_pods.placeholders))
            all_placed = not any(_is_pending(each.pod) for each in memberships.values())
            self._pauses.begin(key, self._now, len(pods), awaited, all_placed)
        return memberships


def _parent_key(workload: Workload) -> WorkloadKey | None:
    meta = workload.metadata
    keys = ((kind, meta.namespace, o.name) for o in meta.owner_references for kind in _PARENTS if o.kind == kind.KIND)
    return next(keys, None)


def _placeholder_pod(pod_set: PodSetSpec, position: int, membership: Membership, peer: Pod) -> Pod:
    pod = pod_set.pod(position, peer.metadata.namespace)
    pod.metadata.uid = placeholder_uid(membership)
    # Only the API server can resolve a priority class.
    return Pod(
        pod.metadata, replace(pod.spec, priority=peer.spec.priority, preemption_policy=peer.spec.preemption_policy)
    )


def _membership_by_labels(kind: type[Workload], pod: Pod) -> Membership:
    gang, size = kind.gang_of(pod), kind.size_of(pod)
    key = gang and workload_gang(kind.KIND, pod.metadata.namespace, gang, uid="")
    return Membership({names.GANG_SIZE: str(size)} if size else {}, key, gang)


def _is_pending(pod: Pod) -> bool:
    return pod.active and not pod.spec.node_name


def _fields_matched(key: WorkloadKey, pod: Pod) -> object:
    """The mutable fields that `match_pods` reads. Most updates are to the status, and change none of them."""
    node = None if key[0].POD_SET_LABELS else pod.spec.node_name  # Some kinds give bound pods the first places.
    return pod.metadata.labels, node, pod.active, pod.status.phase == "Succeeded"
