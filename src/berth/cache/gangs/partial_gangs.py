"""Evicts gangs that are missing members and have waited too long for replacements.

Each bind writes on the pod how many of its gang's pods were placed, or the minimum of an elastic gang. From that, even
a new leader can tell a gang that has lost a member from one that works as it is and only waits to grow.
"""

from collections.abc import Mapping, Set
from math import inf

from berth.cache.owners import is_placeholder
from berth.cache.pods import PodCache
from berth.engine.engine import Engine
from berth.engine.state.assignment import State
from berth.model.gang import Gang
from berth.translate.objects.core import seconds
from berth.translate.workloads.pod_info import PodInfo, needed_size, recorded_size

UNSTARTED_SECONDS = 30
"""The timeout of a gang that was never fully bound, and so has no work to lose."""

_LAST_TRY_SECONDS = 5
"""For a new leader to complete a gang whose deadline an earlier leader set."""

_STUCK_SECONDS = 90
"""Beyond a pod's grace period. That leaves time for a Job's pod to be failed and replaced."""


class PartialGangs:
    def __init__(self, engine: Engine, pod_cache: PodCache, timeout: float) -> None:
        self._engine, self._pods, self._timeout = engine, pod_cache, timeout
        self._deadlines: dict[str, float] = {}
        self._inherited: Mapping[str, float] = {}
        self._growing: set[str] = set()
        """Gangs that were seen to have all the pods that they need while extra pods were pending."""
        self._unreplaced: dict[str, dict[str, float]] = {}
        """Gangs whose deadline runs although no pod of theirs waits: when each terminating member counts as stuck."""
        self.sizes: dict[str, int] = {}
        """By gang, the number of pods that its binds write in their annotation."""

    def deadlines(self) -> dict[str, float]:
        return dict(self._deadlines)

    def inherit(self, deadlines: Mapping[str, float]) -> None:
        """The last leader's. Otherwise leaders that changed quickly would each start the wait again."""
        self._inherited = deadlines

    def placed(self, gang: str) -> None:
        members, main = self._pods.gangs.get(gang, {}), self._engine.main_gang(gang)
        # An optional member records its main gang's size, since a new leader may find it standing in that gang.
        if (size := max(map(self._size, (gang, main or gang)))) > 1:
            self.sizes[gang] = needed_size(size, next(iter(members.values())))

    def check(self, now: float, touched: Set[str]) -> None:
        """`touched` has the gangs whose pods have changed."""
        pod_cache = self._pods
        for key in sorted(touched):
            if key not in pod_cache.gangs:
                self.sizes.pop(key, None)
                self._growing.discard(key)
            if self._is_short(key) or key in self._deadlines:
                self._review(key, now)
                self._engine.allow_move(key, self._as_a_whole(key))
        self._inherited = {}
        # Most operators replace a pod only once it has gone, and one on a dead node never goes.
        for key, stuck_at in self._unreplaced.items():
            if any(now >= time and self._pods.assignment(uid) for uid, time in stuck_at.items()):
                self._deadlines[key] = now
                stuck_at.clear()
        for key in sorted(key for key, deadline in self._deadlines.items() if now >= deadline):
            if self._is_short(key):
                self._engine.give_up_on(key)
                self._deadlines[key] = now + self._timeout

    def _is_short(self, key: str) -> bool:
        return key in self._pods.waiting or key in self._pods.gang_cache.lacking

    def _size(self, gang: str) -> int:
        return sum(assignment.state is State.ASSUMED for assignment in self._engine.assignments_of(gang))

    def _as_a_whole(self, key: str) -> Gang | None:
        """For a gang that is short, and whose pods would be made again if they were evicted."""
        waiting = self._pods.waiting.get(key)
        if key not in self._deadlines or not waiting or waiting.blocked:
            return None
        if not all(member.has_controller for member in self._pods.gangs[key].values()):
            return None
        whole = self._pods.gang_cache.as_a_whole(key)
        return whole if whole and not whole.blocked else None

    def _review(self, key: str, now: float) -> None:
        """A deadline lasts until the missing pods are bound, not just placed, since a bind can be refused."""
        starts: list[tuple[float, int]] = []
        unbound: list[PodInfo] = []
        for uid, member in self._pods.gangs.get(key, {}).items():
            assignment = self._pods.assignment(uid)
            if assignment and assignment.state is State.ASSUMED and (member.pod.spec.node_name or is_placeholder(uid)):
                starts.append((assignment.started, recorded_size(member)))
            elif member.active and not member.pod.spec.node_name:
                unbound.append(member)
        recorded = [each for each in starts if each[1]]
        is_whole = bool(recorded) and len(starts) >= max(recorded)[1]
        is_whole &= not any(member.leads_elastic_gang for member in unbound)
        if not starts:  # Its optional members can do nothing without it, however many of them run.
            optional = map(self._engine.assignments_of, self._engine.optional_members(key))
            starts = recorded = [(each.started, 0) for some in optional for each in some if each.state is State.ASSUMED]
        stuck_at = self._unreplaced.pop(key, None)
        if stuck_at is not None and unbound:  # The replacement has its own time to find room.
            self._deadlines.pop(key, None)
        if not recorded or not (unbound or key in self._pods.gang_cache.lacking):
            self._deadlines.pop(key, None)
            self._growing.discard(key)
        elif is_whole:
            self._deadlines.pop(key, None)
            self._growing.add(key)
        elif not unbound:
            leaving = (each for each in self._engine.assignments_of(key) if each.grace_ends < inf)
            self._unreplaced[key] = (stuck_at or {}) | {each.uid: each.grace_ends + _STUCK_SECONDS for each in leaving}
            self._deadlines.setdefault(key, now + self._wait(key, now, self._timeout))
        elif key not in self._deadlines:
            created = (seconds(member.pod.metadata.creation_timestamp) or now for member in unbound)
            # The pods that were waiting already say nothing of when a member was lost.
            since = now if key in self._growing else max(created)
            never_whole = since <= min(starts)[0]
            left = 0 if never_whole else since + self._timeout - now
            self._deadlines[key] = now + min(self._timeout, max(left, self._wait(key, now, UNSTARTED_SECONDS)))

    def _wait(self, key: str, now: float, seconds: float) -> float:
        """What is left of a wait that begins when a leader first finds the gang short."""
        return min(seconds, max(self._inherited.get(key, inf) - now, _LAST_TRY_SECONDS))
