"""Keeps each workload's roster up to date, and stands in for the pods that its operator has yet to create."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from berth.manifests.operators import WorkloadKey, key_of, owner_key
from berth.manifests.operators.base import Workload
from berth.manifests.roster import Post, Roster, is_active, roster_of
from berth.manifests.schema import Job, Pod
from berth.model.errors import BadInput
from berth.model.reasons import Invalid, OwnerUnknown, Reason

_UNBORN = "unborn/"


def is_unborn(uid: str) -> bool:
    return uid.startswith(_UNBORN)


def unborn_uid(post: Post) -> str:
    return f"{_UNBORN}{post.gang}/{post.rank}"


class Posting(NamedTuple):
    pod: Pod
    post: Post | None
    """None takes away a pod that stood in for an unborn one."""
    blocked: Reason | None = None


class Staffing:
    def __init__(self, job_named: Callable[[str, str], Job | None], offline: bool) -> None:
        self._job_named, self._offline = job_named, offline
        self.workloads: dict[WorkloadKey, Workload] = {}
        self.missing: dict[WorkloadKey, Counter[str]] = {}
        """For each workload and each of its gangs, the pods that should exist by now and do not."""
        self._pods: dict[WorkloadKey, dict[str, Pod]] = {}
        self._posted: dict[WorkloadKey, dict[str, Posting]] = {}
        self._owners: dict[str, WorkloadKey] = {}
        self._changed: dict[WorkloadKey, None] = {}

    def put(self, item: Workload) -> None:
        self.workloads[key_of(item)] = item
        self.touch(key_of(item))

    def drop(self, item: Workload) -> None:
        self.workloads.pop(key_of(item), None)
        self.touch(key_of(item))

    def touch(self, key: WorkloadKey | None) -> None:
        if key and key in self._pods:
            self._changed[key] = None

    def take(self, pod: Pod) -> bool:
        """Whether the pod is part of a workload. If so, it comes back from `postings`."""
        key = owner_key(pod)
        if key != self._owners.get(pod.identity):
            self.forget(pod.identity)
        if key:
            self._owners[pod.identity] = key
            self._pods.setdefault(key, {})[pod.identity] = pod
            self.touch(key)
        return key is not None

    def forget(self, uid: str) -> None:
        if key := self._owners.pop(uid, None):
            del self._pods[key][uid]
            self._posted.get(key, {}).pop(uid, None)
            self.touch(key)

    def pods(self, key: WorkloadKey | None = None) -> list[Pod]:
        return [pod for each in ([key] if key else self._pods) for pod in self._pods.get(each, {}).values()]

    def owner(self, pod: Pod) -> WorkloadKey | None:
        return self._owners.get(pod.identity)

    def post(self, pod: Pod) -> Posting | None:
        key = self.owner(pod)
        return self._posted.get(key, {}).get(pod.identity) if key else None

    def roster(self, workload: Workload) -> Roster:
        namespace = workload.metadata.namespace
        return roster_of(workload, self.pods(key_of(workload)), lambda name: self._job_named(namespace, name))

    def postings(self) -> Iterator[tuple[list[Posting], set[str]]]:
        """For each workload that has changed: the pods whose posts have, and all its gangs."""
        changed, self._changed = self._changed, {}
        for key in changed:
            before, now = self._posted.pop(key, {}), self._post_all(key)
            if now:
                self._posted[key] = now
            else:
                del self._pods[key], self.missing[key]
            news = [each for uid, each in now.items() if each != before.get(uid)]
            # After the pods that take their places, so that they can hand their room over.
            news += [Posting(each.pod, None) for uid, each in before.items() if uid not in now]
            yield news, {each.post.gang for each in now.values() if each.post and each.post.gang}

    def _post_all(self, key: WorkloadKey) -> dict[str, Posting]:
        kind, namespace, name = key
        pods, self.missing[key] = self._pods[key], Counter()
        if key not in self.workloads:
            unknown = None if self._offline else OwnerUnknown(f"{kind.__name__} {name}")
            gangs = {uid: kind.gang_of(pod) for uid, pod in pods.items()}
            posts = {
                uid: Post({}, gang and f"{kind.__name__.lower()}/{namespace}/{gang}/", gang)
                for uid, gang in gangs.items()
            }
            return {uid: Posting(pod, posts[uid], unknown) for uid, pod in pods.items()}
        try:
            roster = self.roster(self.workloads[key])
        except BadInput as error:
            problem = f"its {kind.__name__} is at fault: {error}"
            return {uid: Posting(pod, Post(), Invalid(pod.metadata.name, problem)) for uid, pod in pods.items()}
        postings = {uid: Posting(pod, roster.posts.get(uid, Post())) for uid, pod in pods.items()}
        alive = {each.post.gang: each.pod for each in postings.values() if each.post and is_active(each.pod)}
        for vacancy in roster.vacancies:
            if (gang := vacancy.post.gang) and gang in alive:
                if vacancy.crew.template.spec.scheduler_name != alive[gang].spec.scheduler_name and not self._offline:
                    continue  # That role is another scheduler's, and Berth will never see its pods.
                if vacancy.late:
                    pod = vacancy.crew.pod(vacancy.position, namespace)
                    pod.metadata.uid = unborn_uid(vacancy.post)
                    postings[pod.identity] = Posting(pod, vacancy.post)
                else:
                    self.missing[key][gang] += 1
        return postings
