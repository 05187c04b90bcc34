"""Keeps the engine's bookings and gangs in step with Pods and Jobs."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from berth.cache.affinity import AffinityCache
from berth.cache.assignments import assignment_of
from berth.cache.disruption_budgets import Budgets
from berth.cache.nodes import NodeCache
from berth.cache.owners import OwnerCache, PodWithMembership, is_placeholder, placeholder_uid
from berth.cache.pod_groups import PodGroups
from berth.cache.read_pod import read_posting
from berth.cache.tenants import TenantCache
from berth.cache.volumes import Storage
from berth.engine.cycle.decisions import Start
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment
from berth.model.errors import BadInput
from berth.model.gang import PodRequirements
from berth.model.reasons import Reason
from berth.translate.objects.core import Job, Object, Pod
from berth.translate.objects.settings import Settings
from berth.translate.workloads.compat.context import ClusterFacts
from berth.translate.workloads.gangs import assemble
from berth.translate.workloads.operators.membership import Membership
from berth.translate.workloads.pod_info import PodInfo, on_nominated_node
from berth.translate.workloads.spec.batch_job import owning_job
from berth.translate.workloads.spec.gke_gate import is_for_berth

_JobKey = tuple[str, str]


class PodCache:
    def __init__(
        self,
        engine: Engine,
        inventory: NodeCache,
        teams: TenantCache,
        settings: Settings,
        admit: Callable[[Pod, Membership], Pod],
    ) -> None:
        self._engine, self._inventory, self._teams, self._settings = engine, inventory, teams, settings
        self.members: dict[str, PodInfo] = {}
        """Every pod that uses a node or is Berth's to place, by UID."""
        self.jobs: dict[_JobKey, Job] = {}
        self.pod_groups = PodGroups()
        self.budgets = Budgets()
        self._known = ClusterFacts(settings, teams.namespaces, self.pod_groups.items)
        self.gangs: dict[str, dict[str, PodInfo]] = {}
        self.waiting: set[str] = set()
        """The gangs that have a member without a place."""
        self.touched: set[str] = set()
        """The gangs that have changed, for the caller to drain."""
        self._owned: dict[_JobKey, set[str]] = {}
        self._changed: dict[str, None] = {}
        self._refused: dict[str, Reason] = {}
        self.relations, self.storage = AffinityCache(engine, inventory), Storage(engine, inventory, settings)
        self.staffing = OwnerCache(lambda namespace, name: self.jobs.get((namespace, name)), settings)
        self._admit = admit
        self.handed_over: list[Start] = []
        """Binds for pods that have arrived to find their room waiting."""

    def put_pod(self, pod: Pod) -> None:
        if not self._is_placed_here(pod):
            pod, known = on_nominated_node(pod), self.members.get(pod.identity)
            was_ours = self.staffing.owner(pod) or (known and self.is_ours(known.pod))  # Someone has lifted its gate.
            if was_ours or (known and known.pod.spec.node_name != pod.spec.node_name):
                self.drop_pod(pod)
            if pod.spec.node_name:
                self._take(PodWithMembership(pod, None))
        elif not self.staffing.take(pod):
            self._take(PodWithMembership(pod, None))
        elif posting := self.staffing.post(pod):
            self._take(posting._replace(pod=pod))  # Its post may be about to change, but its room cannot wait.

    def _take(self, posting: PodWithMembership) -> None:
        pod, uid = posting.pod, posting.pod.identity
        before = self.assignment(uid)
        member = read_posting(posting, self.job_of(pod), before, self._known, self._teams)
        member.blocked = member.blocked or self._refused.get(uid)
        if uid in self.members and self.members[uid].gang != member.gang:
            self._leave_gang(self.members[uid])
        self.pod_groups.note(uid, member.pod_groups)
        self.members[uid] = member
        if self._is_placed_here(pod):
            for level in member.wishes.levels():
                self._inventory.want_level(level)
            self.gangs.setdefault(member.gang, {})[uid] = member
            if before and member.gang not in self.waiting:
                self.touched.add(member.gang)  # To assemble it again at each member's bind would be quadratic.
            else:
                self._changed[member.gang] = None
            if key := _job_key(pod):
                self._owned.setdefault(key, set()).add(uid)
        if member.finished:
            self._release(uid)
        elif pod.spec.node_name:
            before = before if before and before.node == pod.spec.node_name else None
            assignment = assignment_of(member, before, self.is_ours(pod), self.budgets.covering(pod))
            self._engine.put_assignment(
                assignment._replace(requirements=self.relations.dress(member.pod, assignment.requirements))
            )
            self.placed(member.pod, assignment.node)

    def placed(self, pod: Pod, host: str) -> None:
        self.relations.add(pod)
        self.storage.add(pod, host)

    def drop_pod(self, pod: Pod) -> None:
        self.staffing.forget(pod.identity)
        if member := self.members.pop(pod.identity, None):
            self._release(pod.identity)
            self.pod_groups.note(pod.identity, ())
            self._leave_gang(member)

    def put_job(self, job: Job) -> None:
        key = job.metadata.namespace, job.metadata.name
        before, self.jobs[key] = self.jobs.get(key), job
        same = before and _as_read(before) == _as_read(job)
        for member in self.pods_of(job):
            self.staffing.touch(self.staffing.owner(member.pod))
            if same:
                self._changed[member.gang] = None
            else:
                self.put_pod(member.pod)

    def drop_job(self, job: Job) -> None:
        """Its pods outlive it for a moment, and must not be placed as if they had never had a Job."""
        self.jobs.pop((job.metadata.namespace, job.metadata.name), None)
        for member in self.pods_of(job):
            self.put_pod(member.pod)

    def read_again(self, namespaces: Container[str]) -> None:
        for member in [member for member in self.members.values() if member.pod.metadata.namespace in namespaces]:
            if not is_placeholder(member.pod.identity):
                self.put_pod(member.pod)

    def put_pod_group(self, group: Object) -> None:
        self._read_users(self.pod_groups.put(group))

    def drop_pod_group(self, group: Object) -> None:
        self._read_users(self.pod_groups.drop(group))

    def _read_users(self, uids: Iterable[str]) -> None:
        for uid in uids:
            if not is_placeholder(uid):
                self.put_pod(self.members[uid].pod)

    def started(self, gang: str) -> None:
        self.waiting.discard(gang)
        if any(member.wishes.elastic for member in self.unplaced(gang)):
            self._changed[gang] = None

    def is_ours(self, pod: Pod) -> bool:
        return is_for_berth(pod.spec, self._settings)

    def job_of(self, pod: Pod) -> Job | None:
        owner = owning_job(pod)
        job = self.jobs.get((pod.metadata.namespace, owner.name)) if owner else None
        # A Job that was deleted and made again has the name of the old one, whose pods may linger.
        return job if job and owner and job.metadata.uid == owner.uid else None

    def pods_of(self, job: Job) -> list[PodInfo]:
        return [self.members[uid] for uid in sorted(self._owned.get((job.metadata.namespace, job.metadata.name), ()))]

    def assignment(self, uid: str) -> Assignment | None:
        """Of a pod that is bound, or is being bound."""
        return self._engine.assignment(uid)

    def unplaced(self, gang: str) -> Iterator[PodInfo]:
        members = self.gangs.get(gang, {})
        return (member for uid, member in members.items() if member.active and not self.assignment(uid))

    def title(self, gang: str) -> str:
        return next((member.title for member in self.gangs.get(gang, {}).values()), gang)

    def take_back(self, uid: str, reason: Reason) -> None:
        """Undo a decision that could not be carried out. The pod waits until `lift_refusal`."""
        member = self.members.get(uid)
        if member and not member.pod.spec.node_name:
            self._release(uid)
            for other in list(self.gangs.get(member.gang, ())):  # Its followers' room is no use without it.
                if is_placeholder(other):
                    self._release(other)
            self._refused[uid] = reason
            self.put_pod(member.pod)

    def lift_refusal(self, uid: str) -> None:
        if self._refused.pop(uid, None) and uid in self.members:
            self.put_pod(self.members[uid].pod)

    def sync_posts(self) -> None:
        for postings, gangs in self.staffing.postings():
            for posting in postings:
                self._post(posting)
            self._changed.update(dict.fromkeys(sorted(gangs)))

    def order_by(self, uids: Iterable[str]) -> None:
        """Let the gangs that the engine has yet to hear of arrive in the order of these pods."""
        self._changed = dict.fromkeys(self.members[uid].gang for uid in uids) | self._changed

    def sync(self) -> bool:
        """Tell the engine of the gangs that have changed: once each, however many of their pods did."""
        self.sync_posts()
        if self.relations.refresh() | self.storage.refresh():
            self._changed.update(dict.fromkeys(sorted(self.waiting)))
        for key in self._changed:
            members = self.gangs.get(key, {})
            jobs = {job.identity: job for member in members.values() if (job := self.job_of(member.pod))}
            owners = {owner for member in members.values() if (owner := self.staffing.owner(member.pod))}
            missing = sum(self.staffing.missing[owner][key] for owner in owners)
            if gang := assemble(members, list(jobs.values()), missing, self._host_of, self._shape_of):
                # In a file, everything has just arrived.
                self._engine.put_gang(replace(gang, created=0) if self._settings.offline else gang)
                self.waiting.add(key)
            else:
                self._engine.drop_gang(key)
                self.waiting.discard(key)
        changed = bool(self._changed)
        self.touched.update(self._changed)
        self._changed.clear()
        return changed

    def _post(self, posting: PodWithMembership) -> None:
        pod, post, _ = posting
        if post is None:
            self.drop_pod(pod)
        elif is_placeholder(pod.identity):
            with suppress(BadInput):  # Then reading it finds the same fault, and the gang waits on that.
                pod = self._admit(pod, post)
            self._take(PodWithMembership(pod, post))
        else:
            self._take(posting)
            if (room := self.assignment(placeholder_uid(post))) and not self.assignment(pod.identity):
                self._hand_over(room, self.members[pod.identity])

    def _hand_over(self, room: Assignment, member: PodInfo) -> None:
        """Give a pod the room that was booked for it, if it has turned out as its template said."""
        self.relations.remove(room.uid)
        self.storage.remove(room.uid)
        planned = self.members[room.uid]
        same_company = member.pod.spec.affinity == planned.pod.spec.affinity and member.gang == planned.gang
        requirements = self._shape_of(
            member, [each.pod for each in self.gangs[member.gang].values() if each is not planned]
        )
        if not member.active or member.blocked or not same_company or isinstance(requirements, Reason):
            return
        if assignment := self._engine.replace_placeholder(room.uid, member.pod.identity, requirements):
            self.placed(member.pod, assignment.node)
            self.handed_over.append(Start(member.gang, (assignment,)))

    def _is_placed_here(self, pod: Pod) -> bool:
        return self._settings.offline or self.is_ours(pod) or is_placeholder(pod.identity)

    def _leave_gang(self, member: PodInfo) -> None:
        uid = member.pod.identity
        if self.gangs.get(member.gang, {}).pop(uid, None):
            self._changed[member.gang] = None
            if not self.gangs[member.gang]:
                del self.gangs[member.gang]
        if (key := _job_key(member.pod)) and key in self._owned:
            self._owned[key].discard(uid)
            if not self._owned[key]:
                del self._owned[key]

    def _release(self, uid: str) -> None:
        self._engine.release(uid)
        self.relations.remove(uid)
        self.storage.remove(uid)

    def _host_of(self, member: PodInfo) -> str:
        assignment = self.assignment(member.pod.identity)
        return assignment.node if assignment else ""

    def _shape_of(self, member: PodInfo, gang: Sequence[Pod]) -> PodRequirements | Reason:
        requirements = self.relations.confine(member.pod, member.requirements, gang)
        return (
            self.storage.confine(member.pod, requirements, gang)
            if isinstance(requirements, PodRequirements)
            else requirements
        )


def _job_key(pod: Pod) -> _JobKey | None:
    owner = owning_job(pod)
    return (pod.metadata.namespace, owner.name) if owner else None


def _as_read(job: Job) -> object:
    """What reading one of its pods takes from it."""
    return job.identity, job.metadata.annotations, job.metadata.labels, job.spec.parallelism
