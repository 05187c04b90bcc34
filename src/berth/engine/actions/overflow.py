"""Places an owner's gang outside its seats, on devices that no cell needs.

Its pods are guaranteed there. They count as using the seats that they would have had, so the tenant gains nothing.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal, proposal_of
from berth.engine.actions.reprieve import with_anti_affinity
from berth.engine.actions.rows import NodeRows
from berth.engine.actions.seating import Seating
from berth.engine.actions.victims import VictimSearch
from berth.engine.arrays import Mask
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.domains import rows_with_slack
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.model.gang import DeviceRequest, Group, PodSet, accepted
from berth.model.node_rules import Port


def overflows(seating: Seating, in_seats: Proposal) -> Iterator["Overflow"]:
    """Of the whole gang, and then of only those members whose host ports are taken on their seats' nodes."""
    yield Overflow(seating, in_seats)
    if seats := _seats_with_ports_taken(seating.context.seat_map, in_seats):
        staying = [placement for placement in in_seats if placement.seat not in seats]
        if staying and (plan := seating.plan(staying)):
            yield Overflow(seating, [placement for placement in in_seats if placement.seat in seats], plan)


class Overflow:
    def __init__(self, seating: Seating, in_seats: Proposal, staying: Plan | None = None) -> None:
        """`in_seats` has the members that go outside, and `staying` the others."""
        self._seating, self._context, self._in_seats, self._staying = seating, seating.context, in_seats, staying
        self._members = _without(seating.group, staying.proposal) if staying else seating.group
        self._seat_map, self._cluster = self._context.seat_map, self._context.cluster
        self._cells = {placement.seat.cell for placement in in_seats if placement.seat}
        self._unpromised = fit.card_slots(self._seat_map.unreserved_view, DeviceRequest(1))
        self._allowed = self._find_rows()
        # The gang keeps the shape that it would have had in its cell.
        self._group = _with_link(self._members, max(cell.guarantee.link for cell in self._cells))
        if len(self._cells) == 1 and (level := next(iter(self._cells)).guarantee.level):
            self._group = Group((self._group,), level, peers=self._group.peers)

    def free_place(self) -> Plan | None:
        seat_map, allowed, tried = self._seat_map, self._allowed, np.zeros_like(self._allowed)
        if not allowed.any() or (self._staying and not self._staying.clear):
            return None
        # A node with a pod that cannot be evicted is lost to seats of a whole node, so such nodes are used up first.
        split = self._cluster.column_of("split", lambda node: any(a.gpus for a in seat_map.outside_seats(node.name)))
        view = seat_map.free_outside_busy_seats_view
        for rows in (allowed & (split > 0), allowed & (self._unpromised > 0), allowed):
            result = Search(view, self._seating.scorer, self._group).run(rows) if (rows != tried).any() else None
            found = self._charged(Plan(proposal_of(view, self._group, result))) if result else None
            if found and found.clear and (plan := self._seating.complete(found)):
                return plan
            tried = rows
        return None

    def plans(self) -> list[Plan | None]:
        """Those that displace borrowers."""
        if not self._allowed.any():
            return []
        rows = NodeRows(self._cluster, "outside busy seats", self._seat_map.outside_busy_seats)
        search = VictimSearch(self._seat_map, rows, self._group, self._seating.scorer, self._allowed)
        return [*map(self._charged, search.cheapest(self._seating.reclaimable, self._context.eviction))]

    def _charged(self, plan: Plan) -> Plan | None:
        outside = sorted(plan.proposal, key=lambda placement: placement.pod_set.order)
        inside = sorted(self._in_seats, key=lambda placement: placement.pod_set.order)
        pairs = zip(inside, outside, strict=True)
        proposal = [old._replace(node=new.node, gpus=new.gpus, overflow=old.gpus) for old, new in pairs]
        if not self._staying:
            return plan._replace(proposal=proposal)
        whole = Plan([*self._staying.proposal, *proposal], [*self._staying.blockers, *plan.blockers])
        return with_anti_affinity(self._cluster, whole, self._seating.reclaimable.may_go)

    def _find_rows(self) -> Mask:
        view, group = self._seat_map.unreserved_or_idle_view, self._members
        requests = [pod_set.requirements.gpus for pod_set in group.pod_sets()]
        # A claim can take another number of devices on another node, and would be charged for the wrong one.
        varies = any(len(each.gpus) != each.pod_set.requirements.gpus.count for each in self._in_seats)
        # Devices that seem unpromised may be needed by a booking that is still to be seated.
        is_spare = self._unpromised.sum() >= group.devices and not self._seat_map.short_bookings()
        if varies or not is_spare or not all(request.count for request in requests):
            return np.zeros(len(view), bool)
        rows = rows_with_slack(self._seat_map, group.devices)
        seated = [*self._in_seats, *(self._staying.proposal if self._staying else ())]
        rows[[view.rows_of[placement.node][0] for placement in seated]] = False
        for guarantee in {cell.guarantee for cell in self._cells}:
            request = DeviceRequest.for_seat(guarantee)
            rows &= view.measure(("all of", request), partial(_all_of, request)) > 0
            rows &= view.node_filter.allowed(guarantee.rules)
        return rows


def _seats_with_ports_taken(seat_map: SeatMap, in_seats: Proposal) -> set[Seat]:
    """By a pod that cannot be evicted, or by a member in another seat of the same node."""
    seats: set[Seat] = set()
    taken: dict[str, set[Port]] = {}
    for placement in in_seats:
        if placement.seat and (ports := placement.pod_set.requirements.ports):
            used = taken.setdefault(placement.node, set(seat_map.room(placement.seat).ports))
            if any(port.clashes(other) for port in ports for other in used):
                seats.add(placement.seat)
            used.update(ports)
    return seats


def _without(group: Group, placed: Proposal) -> Group:
    """The rest of the group, with these members as its peers."""
    pods = Counter(placement.pod_set.order for placement in placed)
    parts = (
        part._replace(pods=part.pods - pods[part.order]) if isinstance(part, PodSet) else _without(part, placed)
        for part in group.parts
    )
    orders = {pod_set.order for pod_set in group.pod_sets()}
    peers = {*group.peers, *(placement.node for placement in placed if placement.pod_set.order in orders)}
    left = tuple(part for part in parts if (part.pods if isinstance(part, PodSet) else part.parts))
    return group._replace(parts=left, peers=tuple(sorted(peers)))


def _all_of(request: DeviceRequest, cards: FreeDevices) -> bool:
    return all(accepted(cards.devices, request))


def _with_link(group: Group, link: int) -> Group:
    def linked(pod_set: PodSet) -> PodSet:
        request = pod_set.requirements.gpus
        gpus = request._replace(link=max(link, request.link)) if request.count > 1 else request
        return pod_set._replace(requirements=replace(pod_set.requirements, gpus=gpus))

    parts = (linked(part) if isinstance(part, PodSet) else _with_link(part, link) for part in group.parts)
    return group._replace(parts=tuple(parts)) if link else group
