"""Evicts gangs that are missing members and have waited too long for replacements.

Each bind writes on the pod how many of its gang's pods were placed, or the minimum of an elastic gang. From that, even
a new leader can tell a gang that has lost a member from one that works as it is and only waits to grow.
"""

from berth.cache.owners import is_placeholder
from berth.cache.pods import PodCache
from berth.engine.engine import Engine
from berth.translate.objects.core import seconds
from berth.translate.workloads.pod_info import PodInfo, needed_size, recorded_size

UNSTARTED_SECONDS = 30
"""The timeout of a gang that was never fully bound, and so has no work to lose. A new leader waits at least this."""


class PartialGangs:
    def __init__(self, engine: Engine, pod_cache: PodCache, timeout: float) -> None:
        self._engine, self._pods, self._timeout = engine, pod_cache, timeout
        self._deadlines: dict[str, float] = {}
        self._growing: set[str] = set()
        """Gangs that were seen to have all the pods that they need while extra pods were pending."""
        self.sizes: dict[str, int] = {}
        """By gang, the number of pods that its binds write in their annotation."""

    def placed(self, gang: str) -> None:
        if len(members := self._pods.gangs.get(gang, {})) > 1:
            size = sum(not assignment.leaving for assignment in self._engine.assignments_of(gang))
            self.sizes[gang] = needed_size(size, next(iter(members.values())))

    def check(self, now: float) -> None:
        pod_cache = self._pods
        while pod_cache.touched:
            key = pod_cache.touched.pop()
            if key not in pod_cache.gangs:
                self.sizes.pop(key, None)
                self._growing.discard(key)
            if key in pod_cache.waiting or key in self._deadlines:
                self._review(key, now)
        for key in sorted(key for key, deadline in self._deadlines.items() if now >= deadline):
            if key in pod_cache.waiting:
                self._engine.give_up_on(key)
                self._deadlines[key] = now + self._timeout

    def _review(self, key: str, now: float) -> None:
        """A deadline lasts until the missing pods are bound, not just placed, since a bind can be refused."""
        starts: list[tuple[float, int]] = []
        unbound: list[PodInfo] = []
        for uid, member in self._pods.gangs.get(key, {}).items():
            assignment = self._pods.assignment(uid)
            if assignment and not assignment.leaving and (member.pod.spec.node_name or is_placeholder(uid)):
                starts.append((assignment.started, recorded_size(member)))
            elif member.active and not member.pod.spec.node_name:
                unbound.append(member)
        recorded = [each for each in starts if each[1]]
        if not unbound or not recorded:
            self._deadlines.pop(key, None)
            self._growing.discard(key)
        elif len(starts) >= max(recorded)[1]:
            self._deadlines.pop(key, None)
            self._growing.add(key)
        elif key not in self._deadlines:
            created = (seconds(member.pod.metadata.creation_timestamp) or now for member in unbound)
            # The pods that were waiting already say nothing of when a member was lost.
            since = now if key in self._growing else max(created)
            never_whole = since <= min(starts)[0]
            left = 0 if never_whole else since + self._timeout - now
            self._deadlines[key] = now + min(self._timeout, max(left, UNSTARTED_SECONDS))
