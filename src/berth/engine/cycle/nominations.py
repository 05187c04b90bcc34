"""Whether a nominated gang needs a turn. Each pod that ends offers it one, and a turn costs as much as a new plan."""

from collections import Counter
from math import inf

from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal
from berth.engine.actions.reprieve import NodeCandidate, fits_as_proposed
from berth.engine.cycle.holds import Holds, Nomination
from berth.engine.devices.free_resources import FreeResources
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.engine.state.assignment import Assignment, room_left
from berth.engine.state.view import View
from berth.model.node_info import NodeInfo

_LONG_GRACE = 3600
"""Seconds. Room behind a pod that may take longer than this to terminate is held only within a budget."""

_MOST_LOOKING = 4
"""How many nominated gangs may look in vain for a free place in one cycle. Others have their chance in the next."""


def is_slow_to_leave(pod: Assignment, plan: Plan, now: float) -> bool:
    """Only an owner may cut a long grace period short."""
    return not plan.guaranteed and now + _LONG_GRACE < pod.grace_ends < inf


class Nominations:
    def __init__(self, seat_map: SeatMap, holds: Holds) -> None:
        self._seat_map, self._cluster, self._holds = seat_map, seat_map.cluster, holds
        self._looking: set[str] = set()
        """Those that may look for a free place in this cycle."""
        self._passed_over: dict[str, None] = {}
        """Those that would have looked but for the limit, in the order in which they will."""

    def begin_cycle(self) -> list[str]:
        """Returns the gangs that were passed over, and are now owed a turn."""
        waiting = [key for key in self._passed_over if isinstance(self._holds.get(key), Nomination)]
        self._looking, self._passed_over = set(waiting[:_MOST_LOOKING]), dict.fromkeys(waiting[_MOST_LOOKING:])
        return waiting[:_MOST_LOOKING]

    def forget(self, key: str) -> None:
        self._looking.discard(key)
        self._passed_over.pop(key, None)

    def needs_turn(self, hold: Nomination) -> bool:
        """It does if its place is ready or has been spoilt, or if there may be a free place for it."""
        for node in self._holds.take_changed_nodes(hold):
            self._review(hold, node)
        if hold.spoilt or not hold.blocked:
            return True
        key, view, pod_sets = hold.gang.key, self._elsewhere(hold.plan), hold.gang.group.pod_sets()
        if not all(fit.has_slots(view, each.requirements, each.pods - hold.slots[each.order]) for each in pod_sets):
            self.forget(key)
        elif key in self._looking or len(self._looking) < _MOST_LOOKING:
            self._looking.add(key)
            self._passed_over.pop(key, None)
        else:
            self._passed_over.setdefault(key)
        return key in self._looking

    def _review(self, hold: Nomination, name: str) -> None:
        node, placements, pods = self._cluster.nodes[name], hold.placements[name], self._cluster.on(name)
        slots = hold.count_slots(name, room_left(node, (each for each in pods if not each.reserved)))
        is_blocked = any(slots[order] < n for order, n in Counter(each.pod_set.order for each in placements).items())
        (hold.blocked.add if is_blocked else hold.blocked.discard)(name)
        (hold.spoilt.discard if self._will_fit(hold, node, placements) else hold.spoilt.add)(name)

    def _will_fit(self, hold: Nomination, node: NodeInfo, placements: Proposal) -> bool:
        """Once the pods that are leaving have left."""

        def stays(pod: Assignment) -> bool:
            if pod.reserved:
                return pod.gang != hold.gang.key
            return not pod.leaving or is_slow_to_leave(pod, hold.plan, self._cluster.now)

        return fits_as_proposed(
            NodeCandidate(room_left(node, filter(stays, self._cluster.on(node.name))), [], placements)
        )

    def _elsewhere(self, plan: Plan) -> View:
        cluster, seat_map = self._cluster, self._seat_map

        def room_for_owners(node: NodeInfo) -> FreeResources:
            """An owner may take what is held for a borrower."""
            pods = cluster.on(node.name)
            held = (
                gpu
                for a in pods
                if a.reserved and not seat_map.borrows(a) and not a.requirements.gpus.shares
                for gpu in a.gpus
            )
            return room_left(node, (each for each in pods if not each.reserved)).without(held)

        return cluster.view_of("for owners", room_for_owners) if plan.guaranteed else cluster.view
