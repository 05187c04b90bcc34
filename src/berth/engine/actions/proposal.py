"""A placement that is still being worked on, and its way into the ledger."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from berth.engine.devices.free_resources import Gpus
from berth.engine.guarantees.cells import Seat
from berth.engine.placement.search import SearchResult
from berth.engine.state.assignment import Assignment, in_bytes
from berth.engine.state.view import Layout, View
from berth.model.gang import Gang, Group, PodRequirements, PodSet


class PodPlacement(NamedTuple):
    """A place for one pod of a role. Which pod is settled last, when every host is known."""

    role: PodSet
    host: str
    gpus: Gpus
    seat: Seat | None = None


Proposal: TypeAlias = list[PodPlacement]


def proposal_of(view: View, group: Group, placement: SearchResult, seats: Sequence[Seat] = ()) -> Proposal:
    """`seats` are the rows of the view, if it is a tenant's."""
    return [
        PodPlacement(role, view.hosts[spot.row].name, spot.gpus, seats[spot.row] if seats else None)
        for role in group.roles()
        for spot in placement[role.order]
    ]


def span_of(layout: Layout, draft: Proposal) -> tuple[int, ...]:
    """Less is tighter."""
    return layout.tree.spread([layout.rows_of[piece.host][0] for piece in draft])


def assign(layout: Layout, gang: Gang, draft: Proposal) -> list[tuple[Assignment, PodPlacement]]:
    """A held booking for each waiting member."""
    uids = (uid for role in gang.members for uid in role)
    return [
        (Assignment(uid, piece.host, _shape_of(layout, piece), piece.gpus, gang.key, gang.terms, held=True), piece)
        for uid, piece in zip(uids, _in_rank_order(layout, draft), strict=True)
    ]


def _shape_of(layout: Layout, piece: PodPlacement) -> PodRequirements:
    return in_bytes(piece.role.shape, layout.hosts[layout.rows_of[piece.host][0]], piece.gpus)


def _in_rank_order(layout: Layout, draft: Proposal) -> Proposal:
    """Walk the tree so that each domain gets one unbroken run of ranks, across roles too."""
    if all(piece.role is draft[0].role for piece in draft):
        return sorted(draft, key=lambda piece: layout.rows_of[piece.host])
    tiers = list(enumerate(reversed(layout.tree.domain_of)))
    paths = {p.host: [(depth, domains[layout.rows_of[p.host][0]]) for depth, domains in tiers] for p in draft}
    orders: dict[tuple[int, int], set[int]] = {}
    for piece in draft:
        for domain in paths[piece.host]:
            orders.setdefault(domain, set()).add(piece.role.order)
    # A domain that an earlier role has begun comes first, and one that a later role will finish comes last.
    position = {domain: (min(roles), max(roles), domain) for domain, roles in orders.items()}
    return sorted(draft, key=lambda piece: (piece.role.order, [position[domain] for domain in paths[piece.host]]))
