"""Given the nodes that a gang is to have, the fewest of their occupants that must go."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import NamedTuple, TypeAlias

from berth.engine.actions.eviction_cost import EvictionCost
from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal, by_node
from berth.engine.actions.wait_cost import WaitCost
from berth.engine.devices.free_resources import FreeDevices, FreeResources
from berth.engine.guarantees.cells import Seat
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter, MayGo
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.assignment import Assignment, charged, room_left
from berth.engine.state.cluster_state import ClusterState
from berth.model.affinity import PodAffinityRules

Price: TypeAlias = EvictionCost | WaitCost


class NodeCandidate(NamedTuple):
    """A node or a seat."""

    room: FreeResources
    """With all of `occupants` gone."""
    occupants: list[Assignment]
    placements: Proposal
    limits: Mapping[Seat | None, FreeDevices] = {}
    """The cards to which each seat's pods are confined."""


def candidates_for(
    cluster: ClusterState, proposal: Proposal, may_go: MayGo, limits: Mapping[Seat | None, FreeDevices]
) -> list[NodeCandidate]:
    """The proposal's nodes. `may_go` gives None for an assignment that does not count at all."""
    candidates = []
    for node, placements in by_node(proposal).items():
        verdicts = [(assignment, may_go(assignment)) for assignment in cluster.on(node)]
        room = room_left(cluster.nodes[node], (assignment for assignment, goes in verdicts if goes is False))
        occupants = [assignment for assignment, goes in verdicts if goes]
        candidates.append(NodeCandidate(room, occupants, placements, limits))
    return candidates


def fewest_blockers(candidates: Sequence[NodeCandidate], scorer: NodeScorer, price: Price) -> Plan | None:
    """The pods' GPUs are chosen again if that spares anyone."""
    if all(map(fits_as_proposed, candidates)):
        return Plan([placement for candidate in candidates for placement in candidate.placements], [])
    if not all(_has_room(candidate, candidate.room, scorer) for candidate in candidates):
        return None
    gangs: dict[str | None, list[Assignment]] = {}
    for candidate in candidates:
        for assignment in candidate.occupants:
            gangs.setdefault(assignment.gang or assignment.uid, []).append(assignment)
    plans = [_reprieve(candidates, order, scorer) for order in price.sparing_orders(list(gangs.values()))]
    return min(plans, key=price.cost) if plans[1:] else plans[0]


def with_anti_affinity(cluster: ClusterState, plan: Plan | None, may_go: MayGo) -> Plan | None:
    """The plan, with the pods that anti-affinity adds to its blockers; or None if it breaks a rule even so."""
    if plan is None or not (nodes := nodes_by_affinity(plan.proposal)):
        return plan
    index, victims = cluster.layout.affinity_index, set(plan.victims)
    affinity_filter = AffinityFilter(index, may_go, going=lambda assignment: assignment.gang in victims)
    pods = {affinity: affinity_filter.named(names) for affinity, names in nodes.items()}
    rivals = (assignment for affinity, some in pods.items() for assignment in affinity_filter.rivals(affinity, some))
    plan = plan._replace(blockers=list({each.uid: each for each in (*plan.blockers, *rivals)}.values()))
    # A pod must not evict the one that it wants to be near.
    gone = {a.uid for a in plan.blockers} | {a.uid for gang in plan.victims for a in cluster.of_gang(gang)}
    if AffinityFilter(index, may_go, gone, going=lambda assignment: assignment.uid in gone).accepts(pods):
        return plan
    index.wake_on_pod_change(pods)
    return None


def nodes_by_affinity(proposal: Proposal) -> dict[PodAffinityRules, list[str]]:
    nodes: dict[PodAffinityRules, list[str]] = {}
    for placement in proposal:
        if placement.pod_set.requirements.affinity:
            nodes.setdefault(placement.pod_set.requirements.affinity, []).append(placement.node)
    return nodes


def _reprieve(candidates: Sequence[NodeCandidate], gangs: list[list[Assignment]], scorer: NodeScorer) -> Plan:
    """With everyone gone, put back each gang that leaves the pods their room."""
    number_of = {
        assignment.uid: number for number, candidate in enumerate(candidates) for assignment in candidate.occupants
    }
    rooms = [candidate.room for candidate in candidates]
    blockers = []
    for gang in gangs:
        trying: dict[int, FreeResources] = {}
        for assignment in gang:
            number = number_of[assignment.uid]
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


def fits_as_proposed(candidate: NodeCandidate) -> bool:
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
    """The candidate's pods, on GPUs that are free in this room; or nothing."""
    limits = dict(candidate.limits)
    arranged: Proposal = []
    for (pod_set, seat), like in groupby(candidate.placements, lambda placement: (placement.pod_set, placement.seat)):
        placements, request = list(like), pod_set.requirements.gpus
        cards = room.cards.within(limits[seat]) if seat in limits else room.cards
        own = room._replace(cards=cards)
        if fit.room_slots(own, pod_set.requirements) < len(placements):
            return []
        chosen = scorer.choose_in(own, pod_set.requirements, len(placements))
        arranged += (placement._replace(gpus=gpus) for placement, gpus in zip(placements, chosen, strict=True))
        room = room.less(pod_set.requirements, chosen)
        if seat in limits:
            limits[seat] = limits[seat].less(request, (gpu for gpus in chosen for gpu in gpus))
    return arranged
