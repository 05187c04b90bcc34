"""Chooses the idle gangs to end for one that waits."""

from collections.abc import Callable, Collection

from berth.engine.actions.plan import Plan
from berth.engine.guarantees.seat_map import SeatMap

_MOST_SPARED = 32
"""Each try at sparing a gang is a search."""


def idle_gangs_in_the_way(seat_map: SeatMap, idle: Collection[str], place: Callable[[], Plan | None]) -> list[str]:
    """None of them, if `place` would fail even so, or needs only the pods that are leaving to have left."""
    cluster = seat_map.cluster
    leaving = [each.uid for each in cluster.assignments.values() if each.leaving]

    def without(gangs: Collection[str]) -> Plan | None:
        with cluster.transaction():
            ended = [each for gang in gangs for each in cluster.with_optional_members(gang)]
            for gang in ended:
                seat_map.demote(gang)
            for uid in {*leaving, *(pod.uid for gang in ended for pod in cluster.of_gang(gang))}:
                seat_map.occupy(uid, None)
                cluster.release(uid)
            return place()

    going = sorted(gang for gang in idle if any(pod.running and pod.evictable for pod in cluster.of_gang(gang)))
    if not going or not (plan := without(going)) or (leaving and without(())):
        return []
    there = [gang for gang in going if any(pod.node in plan.nodes for pod in cluster.of_gang(gang))]
    if there != going and without(there):
        going = there
    for spared in going[:_MOST_SPARED]:
        if (others := [gang for gang in going if gang != spared]) and without(others):
            going = others
    return going
