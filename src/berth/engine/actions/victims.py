"""Who has to go before a draft fits, and where that costs least.

Reclaim, priority and holds all come here. They differ in who may be counted as gone, and in what is cheap.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from berth.engine.actions.proposal import Proposal, proposal_of
from berth.engine.devices.free_resources import FreeDevices, FreeResources
from berth.engine.devices.link_sets import Ints
from berth.engine.guarantees.cells import Seat
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter, MayGo
from berth.engine.placement.search import Search, SearchResult
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.assignment import Assignment, charged
from berth.engine.state.cluster_state import ClusterState
from berth.engine.state.topology_tree import Mask
from berth.engine.state.view import Floats, View
from berth.model.affinity import PodAffinityRules
from berth.model.gang import Group

SHORTLIST = 12
"""How many places for a one-node gang are costed exactly."""

_UNKNOWN_END = 1e11
"""Later than any time that a max-runtime gives."""


class NodeCandidate(NamedTuple):
    """A host or a seat."""

    room: FreeResources
    """With all of `occupants` gone."""
    occupants: list[Assignment]
    pieces: Proposal
    limits: Mapping[Seat | None, FreeDevices] = {}
    """The cards to which each seat's pods are confined."""


@dataclass
class Plan:
    draft: Proposal
    blockers: list[Assignment]
    demoted: Sequence[str] = ()
    """Gangs of the same tenant that lose their cells to it."""

    @property
    def clear(self) -> bool:
        """Only other gangs' holds are in it, and those are cancelled at once."""
        return all(booking.held for booking in self.blockers)

    @property
    def victims(self) -> list[str]:
        return list(dict.fromkeys(b.gang for b in self.blockers if b.gang and not b.held and not b.leaving))

    @property
    def ready(self) -> float:
        return max((booking.ends for booking in self.blockers if not booking.leaving), default=0)


class EvictionCost:
    """The cost of a way whose blockers are evicted, each with its whole gang."""

    shortlist = SHORTLIST

    def __init__(self, ledger: ClusterState) -> None:
        self._ledger = ledger

    def cost(self, way: Plan) -> tuple[float, ...]:
        pods = [booking for gang in way.victims for booking in self._ledger.of_gang(gang)]
        priority = max((booking.terms.priority for booking in pods), default=0)
        # Last, the youngest: it has the least work to lose.
        return len(pods), priority, _gpus(pods), not way.clear, len(way.blockers), -sum(b.started for b in pods)

    def dearness(self, gang: list[Assignment]) -> tuple[float, ...]:
        """The dearest are spared first."""
        pods = self._ledger.of_gang(gang[0].gang)
        return not all(booking.leaving or booking.held for booking in gang), len(pods), gang[0].terms.priority

    def weight(self, occupants: Iterable[Assignment]) -> float:
        """A rough cost of emptying a place, by which places are shortlisted."""
        gangs = {booking.gang for booking in occupants if not booking.leaving and not booking.held}
        pods = [booking for gang in gangs for booking in self._ledger.of_gang(gang)]
        return len(pods) + float(np.tanh(max((b.terms.priority for b in pods), default=0) / 1e4)) / 4


class WaitCost:
    """The cost of a way whose blockers are left to finish."""

    shortlist = 1
    """A hold is looked at again after every change, so it need not be the best at once."""

    def cost(self, way: Plan) -> tuple[float, ...]:
        return way.ready, len(way.blockers), _gpus(way.blockers)

    def dearness(self, gang: list[Assignment]) -> tuple[float, ...]:
        return (Plan([], gang).ready,)

    def weight(self, occupants: Iterable[Assignment]) -> float:
        way = Plan([], list(occupants))
        return min(way.ready, _UNKNOWN_END + len(way.blockers) + _gpus(way.blockers) / 64)


def clear_way(sites: Sequence[NodeCandidate], packer: NodeScorer, price: EvictionCost | WaitCost) -> Plan | None:
    """The fewest occupants without whom the pieces fit. Their GPUs are chosen again if that spares anyone."""
    if all(map(_fits_as_drafted, sites)):
        return Plan([piece for site in sites for piece in site.pieces], [])
    if not all(_has_room(site, site.room, packer) for site in sites):
        return None
    gangs: dict[str | None, list[Assignment]] = {}
    for site in sites:
        for booking in site.occupants:
            gangs.setdefault(booking.gang or booking.uid, []).append(booking)
    # Sparing the small first evicts few gangs; sparing the large first evicts no more GPUs than are needed.
    facts = [(price.dearness(gang), _gpus(gang), -gang[0].started, gang) for gang in gangs.values()]
    signs = (-1, 1) if len({gpus for _, gpus, _, _ in facts}) > 1 else (1,)
    orders = ([f[-1] for f in sorted(facts, key=lambda f: (f[0], sign * f[1], f[2]), reverse=True)] for sign in signs)
    return min((_reprieve(sites, order, packer) for order in orders), key=price.cost)


def keeping_ties(ledger: ClusterState, way: Plan | None, may_go: MayGo) -> Plan | None:
    """The way, with the pods that anti-affinity adds to its blockers; or None if it breaks a rule even so."""
    if way is None or not (hosts := hosts_by_ties(way.draft)):
        return way
    census = ledger.layout.census
    company = AffinityFilter(census, may_go)
    pods = {ties: company.named(names) for ties, names in hosts.items()}
    rivals = (booking for ties, nodes in pods.items() for booking in company.rivals(ties, nodes))
    way.blockers = list({booking.uid: booking for booking in (*way.blockers, *rivals)}.values())
    # A pod must not evict the one that it wants to be near.
    gone = {b.uid for b in way.blockers} | {b.uid for gang in way.victims for b in ledger.of_gang(gang)}
    if AffinityFilter(census, may_go, gone).accepts(pods):
        return way
    census.disappoint(pods)
    return None


def hosts_by_ties(draft: Proposal) -> dict[PodAffinityRules, list[str]]:
    hosts: dict[PodAffinityRules, list[str]] = {}
    for piece in draft:
        if piece.role.shape.ties:
            hosts.setdefault(piece.role.shape.ties, []).append(piece.host)
    return hosts


def ways_in(
    ledger: ClusterState,
    view: View,
    group: Group,
    packer: NodeScorer,
    price: EvictionCost | WaitCost,
    weights: Floats,
    occupants: Callable[[int], list[Assignment]],
    may_go: MayGo,
    seats: Sequence[Seat] = (),
    allowed: Mask | None = None,
) -> list[Plan]:
    """Ways through a view that counts each row's `occupants` as gone, cheapest first."""
    ways = []
    seen: list[SearchResult] = []
    company = AffinityFilter(view.layout.census, may_go) if group.ties() else None
    for placement in _shortlist(view, group, packer, company, weights, allowed, price.shortlist):
        if placement in seen:
            continue
        seen.append(placement)
        by_row: dict[int, Proposal] = {}
        rows = (spot.row for role in group.roles() for spot in placement[role.order])
        for row, piece in zip(rows, proposal_of(view, group, placement, seats), strict=True):
            by_row.setdefault(row, []).append(piece)
        sites = [NodeCandidate(view.rooms[row], occupants(row), pieces) for row, pieces in by_row.items()]
        if way := keeping_ties(ledger, clear_way(sites, packer, price), may_go):
            ways.append(((price.cost(way), view.tree.spread(list(by_row))), way))
    return [way for _, way in sorted(ways, key=lambda entry: entry[0])]


def _shortlist(
    view: View,
    group: Group,
    packer: NodeScorer,
    company: AffinityFilter | None,
    weights: Floats,
    allowed: Mask | None,
    most: int,
) -> Iterator[SearchResult]:
    """The tightest placement, and those on the lightest rows. A hopeless gang costs one search."""

    def search(rows: Ints) -> SearchResult | None:
        mask = np.zeros(len(view), bool)
        mask[rows] = True
        return Search(view, packer, group, company).run(mask)

    best = Search(view, packer, group, company).run(allowed)
    if best is None:
        return
    yield best
    useful = np.logical_or.reduce([fit.slots(view, role.shape) > 0 for role in group.roles()])
    rows = np.flatnonzero(useful if allowed is None else useful & allowed)
    rows = rows[np.argsort(weights[rows], kind="stable")]
    used = len({spot.row for spots in best.values() for spot in spots})
    if used == 1:
        yield from filter(None, (search(rows[n : n + 1]) for n in range(min(len(rows), most))))
        if sum(role.pods for role in group.roles()) == 1:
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


def _reprieve(sites: Sequence[NodeCandidate], gangs: list[list[Assignment]], packer: NodeScorer) -> Plan:
    """With everyone gone, put back each gang that leaves the pieces their room."""
    site_of = {booking.uid: number for number, site in enumerate(sites) for booking in site.occupants}
    rooms = [site.room for site in sites]
    blockers = []
    for gang in gangs:
        trying: dict[int, FreeResources] = {}
        for booking in gang:
            number = site_of[booking.uid]
            trying[number] = charged(trying.get(number) or rooms[number], [booking])
        if all(_has_room(sites[number], room, packer) for number, room in trying.items()):
            for number, room in trying.items():
                rooms[number] = room
        else:
            blockers += gang
    return Plan(
        [piece for site, room in zip(sites, rooms, strict=True) for piece in _arrange(site, room, packer)], blockers
    )


def _has_room(site: NodeCandidate, room: FreeResources, packer: NodeScorer) -> bool:
    first = site.pieces[0]
    if any(piece.role is not first.role or piece.seat is not first.seat for piece in site.pieces):
        return bool(_arrange(site, room, packer))
    if first.seat in site.limits:  # Like pods need only be counted.
        room = room._replace(cards=room.cards.within(site.limits[first.seat]))
    return fit.room_slots(room, first.role.shape) >= len(site.pieces)


def _fits_as_drafted(site: NodeCandidate) -> bool:
    room = charged(site.room, site.occupants)
    for piece in site.pieces:
        shape, limit = piece.role.shape, site.limits.get(piece.seat)
        if len(piece.gpus) < shape.gpus.count or not fit.takes(room, shape, piece.gpus):
            return False
        if limit and not limit.holds(shape.gpus, piece.gpus):
            return False
        room = room.less(shape, [piece.gpus])
    return True


def _arrange(site: NodeCandidate, room: FreeResources, packer: NodeScorer) -> Proposal:
    """The site's pieces, on GPUs that are free in this room; or nothing."""
    limits = dict(site.limits)
    arranged: Proposal = []
    for (role, seat), like in groupby(site.pieces, lambda piece: (piece.role, piece.seat)):
        pieces, ask = list(like), role.shape.gpus
        cards = room.cards.within(limits[seat]) if seat in limits else room.cards
        if fit.room_slots(room._replace(cards=cards), role.shape) < len(pieces):
            return []
        chosen = packer.choose(cards, ask, len(pieces))
        arranged += (piece._replace(gpus=gpus) for piece, gpus in zip(pieces, chosen, strict=True))
        room = room.less(role.shape, chosen)
        if seat in limits:
            limits[seat] = limits[seat].less(ask, (gpu for gpus in chosen for gpu in gpus))
    return arranged


def _gpus(bookings: Iterable[Assignment]) -> int:
    return sum(len(booking.gpus) for booking in bookings)
