"""Who has to go before a proposal fits, and where that costs least.

Reclaim, priority and holds all come here. They differ in who may be counted as gone, and in what is cheap.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal, proposal_of
from berth.engine.arrays import Floats, Ints, Mask
from berth.engine.devices.free_resources import FreeDevices, FreeResources
from berth.engine.guarantees.cells import Seat
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter, MayGo
from berth.engine.placement.search import Search, SearchResult
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.assignment import Assignment, charged
from berth.engine.state.cluster_state import ClusterState
from berth.engine.state.view import View
from berth.model.affinity import PodAffinityRules
from berth.model.gang import Group

SHORTLIST = 12
"""How many places for a one-node gang are costed exactly."""

_UNKNOWN_END = 1e11
"""Later than any time that a max-runtime gives."""


class NodeCandidate(NamedTuple):
    """A node or a seat."""

    room: FreeResources
    """With all of `occupants` gone."""
    occupants: list[Assignment]
    placements: Proposal
    limits: Mapping[Seat | None, FreeDevices] = {}
    """The cards to which each seat's pods are confined."""


class EvictionCost:
    """The cost of a way whose blockers are evicted, each with its whole gang."""

    shortlist = SHORTLIST

    def __init__(self, cluster: ClusterState) -> None:
        self._cluster = cluster

    def cost(self, plan: Plan) -> tuple[float, ...]:
        pods = [assignment for gang in plan.victims for assignment in self._cluster.of_gang(gang)]
        priority = max((assignment.policy.priority for assignment in pods), default=0)
        # Last, the youngest: it has the least work to lose.
        return len(pods), priority, _gpus(pods), not plan.clear, len(plan.blockers), -sum(a.started for a in pods)

    def dearness(self, gang: list[Assignment]) -> tuple[float, ...]:
        """The dearest are spared first."""
        pods = self._cluster.of_gang(gang[0].gang)
        return (
            not all(assignment.leaving or assignment.reserved for assignment in gang),
            len(pods),
            gang[0].policy.priority,
        )

    def weight(self, occupants: Iterable[Assignment]) -> float:
        """A rough cost of emptying a place, by which places are shortlisted."""
        gangs = {assignment.gang for assignment in occupants if assignment.running}
        pods = [assignment for gang in gangs for assignment in self._cluster.of_gang(gang)]
        return len(pods) + float(np.tanh(max((a.policy.priority for a in pods), default=0) / 1e4)) / 4


class WaitCost:
    """The cost of a way whose blockers are left to finish."""

    shortlist = 1
    """A hold is looked at again after every change, so it need not be the best at once."""

    def cost(self, plan: Plan) -> tuple[float, ...]:
        return plan.ready, len(plan.blockers), _gpus(plan.blockers)

    def dearness(self, gang: list[Assignment]) -> tuple[float, ...]:
        return (Plan([], gang).ready,)

    def weight(self, occupants: Iterable[Assignment]) -> float:
        plan = Plan([], list(occupants))
        return min(plan.ready, _UNKNOWN_END + len(plan.blockers) + _gpus(plan.blockers) / 64)


def clear_way(candidates: Sequence[NodeCandidate], scorer: NodeScorer, price: EvictionCost | WaitCost) -> Plan | None:
    """The fewest occupants without whom the pods fit. Their GPUs are chosen again if that spares anyone."""
    if all(map(_fits_as_drafted, candidates)):
        return Plan([placement for candidate in candidates for placement in candidate.placements], [])
    if not all(_has_room(candidate, candidate.room, scorer) for candidate in candidates):
        return None
    gangs: dict[str | None, list[Assignment]] = {}
    for candidate in candidates:
        for assignment in candidate.occupants:
            gangs.setdefault(assignment.gang or assignment.uid, []).append(assignment)
    # Sparing the small first evicts few gangs; sparing the large first evicts no more GPUs than are needed.
    facts = [(price.dearness(gang), _gpus(gang), -gang[0].started, gang) for gang in gangs.values()]
    signs = (-1, 1) if len({gpus for _, gpus, _, _ in facts}) > 1 else (1,)
    orders = ([f[-1] for f in sorted(facts, key=lambda f: (f[0], sign * f[1], f[2]), reverse=True)] for sign in signs)
    return min((_reprieve(candidates, order, scorer) for order in orders), key=price.cost)


def keeping_ties(cluster: ClusterState, plan: Plan | None, may_go: MayGo) -> Plan | None:
    """The way, with the pods that anti-affinity adds to its blockers; or None if it breaks a rule even so."""
    if plan is None or not (hosts := hosts_by_ties(plan.proposal)):
        return plan
    affinity_index = cluster.layout.affinity_index
    affinity_filter = AffinityFilter(affinity_index, may_go)
    pods = {affinity: affinity_filter.named(names) for affinity, names in hosts.items()}
    rivals = (assignment for affinity, nodes in pods.items() for assignment in affinity_filter.rivals(affinity, nodes))
    plan = plan._replace(blockers=list({each.uid: each for each in (*plan.blockers, *rivals)}.values()))
    # A pod must not evict the one that it wants to be near.
    gone = {a.uid for a in plan.blockers} | {a.uid for gang in plan.victims for a in cluster.of_gang(gang)}
    if AffinityFilter(affinity_index, may_go, gone).accepts(pods):
        return plan
    affinity_index.wake_on_pod_change(pods)
    return None


def hosts_by_ties(proposal: Proposal) -> dict[PodAffinityRules, list[str]]:
    nodes: dict[PodAffinityRules, list[str]] = {}
    for placement in proposal:
        if placement.pod_set.requirements.affinity:
            nodes.setdefault(placement.pod_set.requirements.affinity, []).append(placement.node)
    return nodes


def ways_in(
    cluster: ClusterState,
    view: View,
    group: Group,
    scorer: NodeScorer,
    price: EvictionCost | WaitCost,
    weights: Floats,
    occupants: Callable[[int], list[Assignment]],
    may_go: MayGo,
    seats: Sequence[Seat] = (),
    allowed: Mask | None = None,
) -> list[Plan]:
    """Ways through a view that counts each row's `occupants` as gone, cheapest first."""
    plans = []
    seen: list[SearchResult] = []
    affinity_filter = AffinityFilter(view.layout.affinity_index, may_go) if group.affinity() else None
    for result in _shortlist(view, group, scorer, affinity_filter, weights, allowed, price.shortlist):
        if result in seen:
            continue
        seen.append(result)
        by_row: dict[int, Proposal] = {}
        rows = (spot.row for pod_set in group.pod_sets() for spot in result[pod_set.order])
        for row, placement in zip(rows, proposal_of(view, group, result, seats), strict=True):
            by_row.setdefault(row, []).append(placement)
        candidates = [NodeCandidate(view.rooms[row], occupants(row), placements) for row, placements in by_row.items()]
        if plan := keeping_ties(cluster, clear_way(candidates, scorer, price), may_go):
            plans.append(((price.cost(plan), view.tree.span(list(by_row))), plan))
    return [plan for _, plan in sorted(plans, key=lambda entry: entry[0])]


def _shortlist(
    view: View,
    group: Group,
    scorer: NodeScorer,
    affinity_filter: AffinityFilter | None,
    weights: Floats,
    allowed: Mask | None,
    most: int,
) -> Iterator[SearchResult]:
    """The tightest placement, and those on the lightest rows. A hopeless gang costs one search."""

    def search(rows: Ints) -> SearchResult | None:
        mask = np.zeros(len(view), bool)
        mask[rows] = True
        return Search(view, scorer, group, affinity_filter).run(mask)

    best = Search(view, scorer, group, affinity_filter).run(allowed)
    if best is None:
        return
    yield best
    useful = np.logical_or.reduce([fit.slots(view, pod_set.requirements) > 0 for pod_set in group.pod_sets()])
    rows = np.flatnonzero(useful if allowed is None else useful & allowed)
    rows = rows[np.argsort(weights[rows], kind="stable")]
    used = len({spot.row for spots in best.values() for spot in spots})
    if used == 1:
        yield from filter(None, (search(rows[n : n + 1]) for n in range(min(len(rows), most))))
        if sum(pod_set.pods for pod_set in group.pod_sets()) == 1:
            return
    # The shortest run of lightest rows that holds the gang: most often just as many as it needs.
    low, high, size = 0, len(rows), used
    while low + 1 < high:
        if found := search(rows[:size]):
            best, high = found, size
        else:
            low = size
        size = high - 1 if high == used else min(2 * max(low, 1), (low + high) // 2)
    yield best
    yield from filter(None, [search(rows[weights[rows] <= weights[rows[high - 1]]])])


def _reprieve(candidates: Sequence[NodeCandidate], gangs: list[list[Assignment]], scorer: NodeScorer) -> Plan:
    """With everyone gone, put back each gang that leaves the pods their room."""
    site_of = {
        assignment.uid: number for number, candidate in enumerate(candidates) for assignment in candidate.occupants
    }
    rooms = [candidate.room for candidate in candidates]
    blockers = []
    for gang in gangs:
        trying: dict[int, FreeResources] = {}
        for assignment in gang:
            number = site_of[assignment.uid]
            trying[number] = charged(trying.get(number) or rooms[number], [assignment])
        if all(_has_room(candidates[number], room, scorer) for number, room in trying.items()):
            for number, room in trying.items():
                rooms[number] = room
        else:
            blockers += gang
    return Plan(
        [
            placement
            for candidate, room in zip(candidates, rooms, strict=True)
            for placement in _arrange(candidate, room, scorer)
        ],
        blockers,
    )


def _has_room(candidate: NodeCandidate, room: FreeResources, scorer: NodeScorer) -> bool:
    first = candidate.placements[0]
    if any(
        placement.pod_set is not first.pod_set or placement.seat is not first.seat for placement in candidate.placements
    ):
        return bool(_arrange(candidate, room, scorer))
    if first.seat in candidate.limits:  # Like pods need only be counted.
        room = room._replace(cards=room.cards.within(candidate.limits[first.seat]))
    return fit.room_slots(room, first.pod_set.requirements) >= len(candidate.placements)


def _fits_as_drafted(candidate: NodeCandidate) -> bool:
    room = charged(candidate.room, candidate.occupants)
    for placement in candidate.placements:
        requirements, limit = placement.pod_set.requirements, candidate.limits.get(placement.seat)
        if len(placement.gpus) < requirements.gpus.count or not fit.takes(room, requirements, placement.gpus):
            return False
        if limit and not limit.holds(requirements.gpus, placement.gpus):
            return False
        room = room.less(requirements, [placement.gpus])
    return True


def _arrange(candidate: NodeCandidate, room: FreeResources, scorer: NodeScorer) -> Proposal:
    """The site's pods, on GPUs that are free in this room; or nothing."""
    limits = dict(candidate.limits)
    arranged: Proposal = []
    for (pod_set, seat), like in groupby(candidate.placements, lambda placement: (placement.pod_set, placement.seat)):
        placements, request = list(like), pod_set.requirements.gpus
        cards = room.cards.within(limits[seat]) if seat in limits else room.cards
        if fit.room_slots(room._replace(cards=cards), pod_set.requirements) < len(placements):
            return []
        chosen = scorer.choose(cards, request, len(placements))
        arranged += (placement._replace(gpus=gpus) for placement, gpus in zip(placements, chosen, strict=True))
        room = room.less(pod_set.requirements, chosen)
        if seat in limits:
            limits[seat] = limits[seat].less(request, (gpu for gpus in chosen for gpu in gpus))
    return arranged


def _gpus(assignments: Iterable[Assignment]) -> int:
    return sum(len(assignment.gpus) for assignment in assignments)
