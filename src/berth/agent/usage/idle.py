"""How long each pod's GPUs have been idle, and when the cluster must be told. Pure: the caller gives the time."""

from collections.abc import Iterable

from berth.agent.usage.holdings import Usage
from berth.nvml.usage import STALE_SECONDS
from berth.translate.nodes.idle_pods import REPORT_SECONDS, IdlePods


class IdleTracker:
    def __init__(self) -> None:
        self.since: dict[str, float] = {}
        """By UID, for the pods whose cards are all idle now."""
        self.report: IdlePods | None = None
        self._last_seen = 0.0

    def observe(self, usages: Iterable[Usage], now: float) -> None:
        idle: dict[str, bool] = {}
        for usage in usages:
            uid = usage.holding.pod.identity
            idle[uid] = idle.get(uid, True) and usage.idle
        # Anything may have happened in a gap between samples, and a clock that was set looks like one.
        before = self.since if 0 <= now - self._last_seen < STALE_SECONDS else {}
        self.since, self._last_seen = {uid: before.get(uid, now) for uid in idle if idle[uid]}, now

        listed = {uid: since for uid, since in self.since.items() if now - since >= REPORT_SECONDS}
        last = self.report
        if last is None or not last.since.items() <= listed.items() or now - last.observed >= REPORT_SECONDS:
            self.report = IdlePods(now, listed) if listed else None
