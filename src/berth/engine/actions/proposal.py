"""A place for each pod of a gang, and the assignments that follow from it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from berth.engine.devices.free_resources import Gpus
from berth.engine.guarantees.cells import Seat
from berth.engine.placement.search import SearchResult
from berth.engine.state.assignment import Assignment, State, in_bytes
from berth.engine.state.view import Layout, View
from berth.model.gang import Gang, Group, PodSet


class PodPlacement(NamedTuple):
    """A place for one pod of a pod set. Which pod it is, is settled once every node is known."""

    pod_set: PodSet
    node: str
    gpus: Gpus
    seat: Seat | None = None
    overflow: Gpus | None = None
    """If the pod runs outside its seat: the devices there that it counts as using."""


Proposal: TypeAlias = list[PodPlacement]


def proposal_of(view: View, group: Group, result: SearchResult, seats: Sequence[Seat] = ()) -> Proposal:
    """`seats` are the rows of the view, if it is a tenant's."""
    return [
        PodPlacement(pod_set, view.nodes[each.row].name, each.gpus, seats[each.row] if seats else None)
        for pod_set in group.pod_sets()
        for each in result[pod_set.order]
    ]


def by_node(proposal: Proposal) -> dict[str, Proposal]:
    placements: dict[str, Proposal] = {}
    for placement in proposal:
        placements.setdefault(placement.node, []).append(placement)
    return placements


def span_of(layout: Layout, proposal: Proposal) -> tuple[int, ...]:
    """Less is tighter."""
    return layout.tree.span([layout.rows_of[placement.node][0] for placement in proposal])


def assign(
    layout: Layout, gang: Gang, proposal: Proposal, state: State = State.RESERVED, started: float = 0
) -> list[tuple[Assignment, PodPlacement]]:
    """An assignment for each waiting member."""
    uids = (uid for pod_set in gang.members for uid in pod_set)
    assigned = []
    for uid, placement in zip(uids, _in_rank_order(layout, proposal), strict=True):
        node, gpus = layout.nodes[layout.rows_of[placement.node][0]], placement.gpus
        requirements = in_bytes(placement.pod_set.requirements, node, gpus)
        if requirements.claims and len(gpus) != requirements.gpus.count:  # As with a claim for all of a node's.
            requirements = replace(requirements, gpus=requirements.gpus._replace(count=len(gpus)))
        allocation = None if requirements.claims else ()
        assignment = Assignment(
            uid, node.name, requirements, gpus, gang.key, gang.policy, started, state=state, allocation=allocation
        )
        assigned.append((assignment, placement))
    return assigned


def _in_rank_order(layout: Layout, proposal: Proposal) -> Proposal:
    """Walk the tree so that each domain gets one unbroken run of ranks, across pod sets too."""
    if all(placement.pod_set is proposal[0].pod_set for placement in proposal):
        return sorted(proposal, key=lambda placement: layout.rows_of[placement.node])
    tiers = list(enumerate(reversed(layout.tree.domain_of)))
    paths = {p.node: [(depth, domains[layout.rows_of[p.node][0]]) for depth, domains in tiers] for p in proposal}
    orders: dict[tuple[int, int], set[int]] = {}
    for placement in proposal:
        for domain in paths[placement.node]:
            orders.setdefault(domain, set()).add(placement.pod_set.order)
    # A domain that an earlier pod set has begun comes first, and one that a later pod set will finish comes last.
    position = {domain: (min(pod_sets), max(pod_sets), domain) for domain, pod_sets in orders.items()}
    return sorted(
        proposal,
        key=lambda placement: (placement.pod_set.order, [position[domain] for domain in paths[placement.node]]),
    )
