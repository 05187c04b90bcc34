"""When a change on a borrower's node is worth another try at promoting it.

A try reads the whole gang. To make one at each of its pods' ends would be quadratic.
"""

from collections import Counter
from collections.abc import Mapping

from berth.engine.guarantees.seat_map import SeatMap

_PODS_FOR_A_CHANGE = 64
"""A gang is tried again once it has seen one change for every so many of its pods."""

_LONGEST_DELAY = 5
"""Seconds. By then it is tried anyway."""


class PromotionRetries:
    def __init__(self, seat_map: SeatMap) -> None:
        self._cluster, self._guaranteed = seat_map.cluster, seat_map.guaranteed
        self._changes: Counter[str] = Counter()
        self.put_off: dict[str, float] = {}
        """By gang, until when."""

    def worth_trying(self, changes: Mapping[str, int]) -> set[str]:
        """Of these gangs, each with how many of its nodes have changed, and of those that have been put off."""
        now = self._cluster.now
        gangs = {gang for gang, until in self.put_off.items() if until <= now}
        for gang, nodes in changes.items():
            needed = 0 if gang in self._guaranteed else len(self._cluster.of_gang(gang)) // _PODS_FOR_A_CHANGE
            if self._changes[gang] + nodes >= needed:
                gangs.add(gang)
            else:
                self._changes[gang] += nodes
                self.put_off.setdefault(gang, now + _LONGEST_DELAY)
        for gang in gangs.intersection(self.put_off):
            del self.put_off[gang], self._changes[gang]
        return gangs
