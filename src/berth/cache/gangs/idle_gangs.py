"""Finds the gangs whose GPUs have been idle for their virtual cluster's `jobs.idleAfter`, from the agents' reports."""

from math import inf

from berth.cache.pods import PodCache
from berth.cache.tenants import TenantCache
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment
from berth.translate.nodes.idle_pods import REPORT_SECONDS, IdlePods, read_idle_pods
from berth.translate.objects.core import Pod, ResourceSlice

_NOTICE_SECONDS = 300
"""From the warning until the gang may be ended, unless `idleAfter` is shorter."""

_STALE_AFTER = 3 * REPORT_SECONDS
"""An agent that has stopped reporting would not tell of a pod that has begun to work."""

_CHECK_SECONDS = 1


class IdleGangs:
    def __init__(self, engine: Engine, pods: PodCache, tenants: TenantCache) -> None:
        self._engine, self._pods, self._tenants = engine, pods, tenants
        self._reports: dict[str, IdlePods] = {}
        """By node."""
        self._ends_from: dict[str, float] = {}
        """The gangs that have been warned, and when each one's notice is up."""
        self._next_check = -inf
        self.warnings: list[tuple[Pod, str]] = []
        """For the caller to drain."""

    def put(self, inventory: ResourceSlice) -> None:
        self.drop(inventory)
        if report := read_idle_pods(inventory.metadata.annotations):
            self._reports[inventory.node_name] = report

    def drop(self, inventory: ResourceSlice) -> None:
        self._reports.pop(inventory.node_name, None)

    def idle_pods(self) -> set[str]:
        fresh = (each for each in self._reports.values() if self._engine.now <= each.observed + _STALE_AFTER)
        return {uid for report in fresh for uid in report.since}

    def check(self, now: float) -> None:
        """A gang that has been warned is looked at every time, since it may have woken."""
        gangs = set(self._ends_from)
        if now >= self._next_check:
            self._next_check = now + _CHECK_SECONDS
            listed = (self._engine.assignment(uid) for report in self._reports.values() for uid in report.since)
            gangs |= {self._engine.main_gang(each.gang) or each.gang for each in listed if each and each.gang}
        for gang in sorted(gangs):
            members = self._with_gpus(gang)
            limit = self._tenants.idle_after(members[0].policy.tenant) if members else None
            if limit is None or (idle := min(self._idle_for(each, now) for each in members)) < limit:
                self._ends_from.pop(gang, None)
            elif gang not in self._ends_from:
                self._warn(gang, members, idle, now, min(limit, _NOTICE_SECONDS))
        self._engine.set_idle({gang for gang, since in self._ends_from.items() if since <= now})

    def _with_gpus(self, gang: str) -> list[Assignment]:
        gangs = (gang, *self._engine.optional_members(gang))
        return [pod for each in gangs for pod in self._engine.assignments_of(each) if pod.running and pod.gpus]

    def _idle_for(self, pod: Assignment, now: float) -> float:
        report = self._reports.get(pod.node)
        if not report or now > report.observed + _STALE_AFTER:
            return 0
        return report.observed - report.since.get(pod.uid, report.observed)

    def _warn(self, gang: str, members: list[Assignment], idle: float, now: float, notice: float) -> None:
        self._ends_from[gang] = now + notice
        message = (
            f"Its gang's GPUs have been idle for {idle // 60:.0f} minutes. Unless it uses them within {notice:.0f} s, "
            "it will be ended as soon as another job waits for them."
        )
        pods = self._pods.by_uid
        self.warnings += [(pods[each.uid].pod, message) for each in members if each.uid in pods]
