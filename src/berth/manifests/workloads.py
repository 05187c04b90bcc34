"""Keeps the engine's bookings and gangs in step with Pods and Jobs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from berth.engine.core import Engine, Start
from berth.engine.ledger import Booking
from berth.manifests import names
from berth.manifests.annotations import recorded_gpus
from berth.manifests.constraints import Repulsion, repulsions
from berth.manifests.gangs import assemble
from berth.manifests.inventory import Inventory
from berth.manifests.jobs import owning_job
from berth.manifests.pods import Member, read_member, salvage_member
from berth.manifests.schema import Job, Pod
from berth.manifests.settings import Settings
from berth.model.errors import BadInput
from berth.model.gang import Shape
from berth.model.reasons import Invalid, OwnerUnknown, Reason
from berth.model.rules import Requirement

_JobKey = tuple[str, str]


class Workloads:
    def __init__(self, engine: Engine, inventory: Inventory, settings: Settings) -> None:
        self._engine, self._inventory, self._settings = engine, inventory, settings
        self.members: dict[str, Member] = {}
        """Every pod that uses a node or is Berth's to place, by UID."""
        self.jobs: dict[_JobKey, Job] = {}
        self.gangs: dict[str, dict[str, Member]] = {}
        self.waiting: set[str] = set()
        """The gangs that have a member without a place."""
        self._owned: dict[_JobKey, set[str]] = {}
        self._changed: dict[str, None] = {}
        self._repelling: dict[str, tuple[str, tuple[Repulsion, ...]]] = {}
        self._repelled: Counter[tuple[Repulsion, str]] = Counter()
        self._refused: dict[str, Reason] = {}
        self._synced_labels = 0

    def put_pod(self, pod: Pod) -> None:
        uid = pod.identity
        if not pod.spec.node_name and not self._is_ours(pod):
            return
        member = self._read(pod)
        if uid in self.members and self.members[uid].gang != member.gang:
            self._leave_gang(self.members[uid])
        self.members[uid] = member
        if self._is_ours(pod):
            self.gangs.setdefault(member.gang, {})[uid] = member
            self._changed[member.gang] = None
            if key := _job_key(pod):
                self._owned.setdefault(key, set()).add(uid)
        if member.finished:
            self._release(uid)
        elif pod.spec.node_name:
            self._book(member)

    def drop_pod(self, pod: Pod) -> None:
        if member := self.members.pop(pod.identity, None):
            self._release(pod.identity)
            self._leave_gang(member)

    def put_job(self, job: Job) -> None:
        key = job.metadata.namespace, job.metadata.name
        before, self.jobs[key] = self.jobs.get(key), job
        same = before and (before.identity, before.metadata.annotations) == (
            job.identity,
            job.metadata.annotations,
        )
        for member in [self.members[uid] for uid in self._owned.get(key, ())]:
            if same:
                self._changed[member.gang] = None
            else:
                self.put_pod(member.pod)

    def drop_job(self, job: Job) -> None:
        self.jobs.pop((job.metadata.namespace, job.metadata.name), None)

    def job_of(self, pod: Pod) -> Job | None:
        owner = owning_job(pod)
        job = self.jobs.get((pod.metadata.namespace, owner.name)) if owner else None
        # A Job that was deleted and made again has the name of the old one, whose pods may linger.
        return job if job and owner and (job.metadata.uid == owner.uid or self._settings.offline) else None

    def host_of(self, member: Member) -> str:
        """Where it is bound, or is being bound."""
        booking = self._engine.ledger.bookings.get(member.pod.identity)
        return booking.host if booking else ""

    def started(self, start: Start) -> None:
        self.waiting.discard(start.gang)

    def take_back(self, uid: str, reason: Reason) -> None:
        """Undo a decision that could not be carried out. The pod waits until `lift_refusal`."""
        member = self.members.get(uid)
        if member and not member.pod.spec.node_name:
            self._release(uid)
            self._refused[uid] = reason
            self.put_pod(member.pod)

    def lift_refusal(self, uid: str) -> None:
        if self._refused.pop(uid, None) and uid in self.members:
            self.put_pod(self.members[uid].pod)

    def sync(self) -> None:
        """Tell the engine of the gangs that have changed: once each, however many of their pods did."""
        if self._repelled and self._synced_labels != self._inventory.relabelled:
            self._changed.update(dict.fromkeys(self.waiting))
        self._synced_labels = self._inventory.relabelled
        for key in self._changed:
            members = self.gangs.get(key, {})
            jobs = {job.identity: job for member in members.values() if (job := self.job_of(member.pod))}
            if gang := assemble(members, list(jobs.values()), self.host_of, self._shape_of):
                self._engine.put_gang(gang)
                self.waiting.add(key)
            else:
                self._engine.drop_gang(key)
                self.waiting.discard(key)
        self._changed.clear()

    def unplaced(self, gang: str) -> Iterator[Member]:
        return (member for member in self.gangs.get(gang, {}).values() if member.active and not self.host_of(member))

    def _is_ours(self, pod: Pod) -> bool:
        return self._settings.offline or pod.spec.scheduler_name == names.SCHEDULER

    def _read(self, pod: Pod) -> Member:
        job, levels = self.job_of(pod), self._settings.levels
        try:
            member = read_member(pod, job, levels)
        except BadInput as error:
            if self._settings.offline and not pod.spec.node_name and pod.status.phase in ("", "Pending"):
                raise
            member = salvage_member(pod, job, levels)
            member.blocked = Invalid(pod.metadata.name, str(error))
        if not job and not self._settings.offline and (owner := owning_job(pod)):
            member.blocked = OwnerUnknown(f"Job {owner.name}")
        member.blocked = member.blocked or self._refused.get(pod.identity)
        return member

    def _leave_gang(self, member: Member) -> None:
        uid = member.pod.identity
        if self.gangs.get(member.gang, {}).pop(uid, None):
            self._changed[member.gang] = None
            if not self.gangs[member.gang]:
                del self.gangs[member.gang]
        if (key := _job_key(member.pod)) and key in self._owned:
            self._owned[key].discard(uid)
            if not self._owned[key]:
                del self._owned[key]

    def _book(self, member: Member) -> None:
        pod, shape = member.pod, member.shape
        before = self._engine.ledger.bookings.get(pod.identity)
        if before and before.host == pod.spec.node_name:
            # A pod's devices never change, whatever its owner does to its annotations.
            booking = replace(before, shape=replace(before.shape, requests=shape.requests))
        else:
            gpus = recorded_gpus(pod.metadata.annotations) if shape.gpus.count else ()
            booking = Booking(pod.identity, pod.spec.node_name, shape, gpus)
        self._engine.book(booking)
        if pod.identity not in self._repelling and (terms := repulsions(pod)):
            self._repelling[pod.identity] = booking.host, terms
            self._repelled.update((term, booking.host) for term in terms)
            self._changed.update(dict.fromkeys(self.waiting))

    def _release(self, uid: str) -> None:
        self._engine.release(uid)
        if uid in self._repelling:
            host, terms = self._repelling.pop(uid)
            self._repelled -= Counter((term, host) for term in terms)
            self._changed.update(dict.fromkeys(self.waiting))

    def _shape_of(self, member: Member) -> Shape:
        """Its own shape, kept out of the domains from which running pods repel it."""
        meta = member.pod.metadata
        domains: dict[str, set[str]] = {}
        for term, host in self._repelled:
            value = self._inventory.labels_of(host).get(term.topology_key)
            if value is not None and term.repels(meta.namespace, meta.labels):
                domains.setdefault(term.topology_key, set()).add(value)
        if not domains:
            return member.shape
        repelled = tuple(Requirement(key, "NotIn", tuple(sorted(values))) for key, values in sorted(domains.items()))
        return replace(member.shape, rules=replace(member.shape.rules, repelled=repelled))


def _job_key(pod: Pod) -> _JobKey | None:
    owner = owning_job(pod)
    return (pod.metadata.namespace, owner.name) if owner else None
