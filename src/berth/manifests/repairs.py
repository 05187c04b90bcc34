"""Notices gangs that have lost members and have waited too long for room to replace them."""

from berth.engine.core import Engine
from berth.manifests.workloads import Workloads


class Repairs:
    def __init__(self, engine: Engine, workloads: Workloads, patience: float) -> None:
        self._engine, self._workloads, self._patience = engine, workloads, patience
        self._broken_since: dict[str, float] = {}

    def check(self, now: float) -> None:
        """A gang that merely waits to grow is left alone: it can work as it is."""
        workloads = self._workloads
        broken = [key for key in workloads.waiting & workloads.bereaved if self._engine.ledger.of_gang(key)]
        self._broken_since = {key: self._broken_since.get(key, now) for key in sorted(broken)}
        for key, since in self._broken_since.items():
            if now >= since + self._patience:
                self._engine.give_up_on(key)
                self._broken_since[key] = now
