"""Places an owner's gang outside its seats, on devices that no cell needs.

Its pods are guaranteed there. They count as using the seats that they would have had, so the tenant gains nothing.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal, proposal_of
from berth.engine.actions.rows import NodeRows
from berth.engine.actions.seating import Seating
from berth.engine.actions.victims import VictimSearch
from berth.engine.arrays import Mask
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.guarantees.domains import rows_with_slack
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.model.gang import DeviceRequest, Group, PodSet, accepted


class Overflow:
    def __init__(self, seating: Seating, in_seats: Proposal) -> None:
        self._seating, self._context, self._in_seats = seating, seating.context, in_seats
        self._seat_map, self._cluster = self._context.seat_map, self._context.cluster
        self._cells = {placement.seat.cell for placement in in_seats if placement.seat}
        self._unpromised = fit.card_slots(self._seat_map.unreserved_view, DeviceRequest(1))
        self._allowed = self._find_rows()
        # The gang keeps the shape that it would have had in its cell.
        self._group = _with_link(seating.group, max(cell.guarantee.link for cell in self._cells))
        if len(self._cells) == 1 and (level := next(iter(self._cells)).guarantee.level):
            self._group = Group((self._group,), level, peers=self._group.peers)

    def free_place(self) -> Plan | None:
        seat_map, allowed, tried = self._seat_map, self._allowed, np.zeros_like(self._allowed)
        if not allowed.any():
            return None
        # A node with a pod that cannot be evicted is lost to seats of a whole node, so such nodes are used up first.
        split = self._cluster.column_of("split", lambda node: any(a.gpus for a in seat_map.outside_seats(node.name)))
        view = seat_map.free_outside_busy_seats_view
        for rows in (allowed & (split > 0), allowed & (self._unpromised > 0), allowed):
            result = Search(view, self._seating.scorer, self._group).run(rows) if (rows != tried).any() else None
            if result and (plan := self._seating.complete(self._charged(Plan(proposal_of(view, self._group, result))))):
                return plan
            tried = rows
        return None

    def plans(self) -> list[Plan]:
        """Those that displace borrowers."""
        if not self._allowed.any():
            return []
        rows = NodeRows(self._cluster, "outside busy seats", self._seat_map.outside_busy_seats)
        search = VictimSearch(self._seat_map, rows, self._group, self._seating.scorer, self._allowed)
        return [*map(self._charged, search.cheapest(self._seating.reclaimable, self._context.eviction))]

    def _charged(self, plan: Plan) -> Plan:
        outside = sorted(plan.proposal, key=lambda placement: placement.pod_set.order)
        inside = sorted(self._in_seats, key=lambda placement: placement.pod_set.order)
        pairs = zip(inside, outside, strict=True)
        return plan._replace(
            proposal=[old._replace(node=new.node, gpus=new.gpus, overflow=old.gpus) for old, new in pairs]
        )

    def _find_rows(self) -> Mask:
        view, group = self._seat_map.unreserved_or_idle_view, self._seating.group
        requests = [pod_set.requirements.gpus for pod_set in group.pod_sets()]
        # A claim can take another number of devices on another node, and would be charged for the wrong one.
        varies = any(len(each.gpus) != each.pod_set.requirements.gpus.count for each in self._in_seats)
        # Devices that seem unpromised may be needed by a booking that is still to be seated.
        is_spare = self._unpromised.sum() >= group.devices and not self._seat_map.short_bookings()
        if varies or not is_spare or not all(request.count for request in requests):
            return np.zeros(len(view), bool)
        rows = rows_with_slack(self._seat_map, group.devices)
        rows[[view.rows_of[placement.node][0] for placement in self._in_seats]] = False
        for guarantee in {cell.guarantee for cell in self._cells}:
            request = DeviceRequest.for_seat(guarantee)
            rows &= view.measure(("all of", request), partial(_all_of, request)) > 0
            rows &= view.node_filter.allowed(guarantee.rules)
        return rows


def _all_of(request: DeviceRequest, cards: FreeDevices) -> bool:
    return all(accepted(cards.devices, request))


def _with_link(group: Group, link: int) -> Group:
    def linked(pod_set: PodSet) -> PodSet:
        request = pod_set.requirements.gpus
        gpus = request._replace(link=max(link, request.link)) if request.count > 1 else request
        return pod_set._replace(requirements=replace(pod_set.requirements, gpus=gpus))

    parts = (linked(part) if isinstance(part, PodSet) else _with_link(part, link) for part in group.parts)
    return group._replace(parts=tuple(parts)) if link else group
