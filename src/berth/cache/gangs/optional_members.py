"""Which gangs are optional members of another, as a Ray worker above the minimum is of its head's gang.

Each is placed, and may be evicted, by itself. So an elastic workload can borrow to grow without risking its guarantee.
"""

from collections.abc import Collection

from berth.engine.engine import Engine
from berth.translate.workloads.pod_info import PodInfo


class OptionalMembers:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running: set[str] = set()
        """The gangs that have optional members, and that ran whole when those were last queued."""

    def main_gang(self, key: str, members: Collection[PodInfo]) -> str | None:
        """Record the gang that these members run with, if any, and return it."""
        before = self._engine.main_gang(key)
        # A pod that is terminating has no place in its workload, so it no longer says.
        main = next((member.optional_in for member in members if member.optional_in), before if members else None)
        if main != before:
            self._engine.set_main_gang(key, main)
        if before and not self._engine.optional_members(before):
            self._running.discard(before)
        return main

    def runs(self, main: str) -> bool:
        return main in self._running

    def set_running(self, main: str, runs: bool) -> Collection[str]:
        """Returns the optional members that this lets start, or holds back."""
        if runs == (main in self._running):
            return ()
        self._running ^= {main}
        return self._engine.optional_members(main)
