"""Places an owner's gang by searching the nodes, and brings whichever of its seats will go there.

This finds what the seats' own order does not: a seat that no borrower is in, or a node that a selector asks for.
"""

from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np

from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import proposal_of
from berth.engine.actions.relocate_seats import least_borrowed_first
from berth.engine.actions.rows import Candidates, NodeRows
from berth.engine.actions.seating import Seating
from berth.engine.actions.victims import VictimSearch
from berth.engine.arrays import Mask
from berth.engine.devices.free_resources import FreeResources
from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.domains import rows_for_seat
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.model.gang import Group

_ATTEMPTS = 3
"""In each region, for a place that seats can be brought to."""


class AnySeat:
    def __init__(self, seating: Seating) -> None:
        self._seating, self._context = seating, seating.context
        self._seat_map, self._cluster = seat_map, cluster = seating.context.seat_map, seating.context.cluster
        own = seating.context.views.promised(seating.tenant)
        has_room = np.logical_or.reduce([fit.slots(own.view, each.requirements) for each in seating.group.pod_sets()])
        usable = (seat for seat, room in zip(own.seats, has_room, strict=True) if room or not seat.users)
        self._seats = [seat for seat in usable if seat not in seating.held]
        self._busy = {seat for seat in self._seats if seat.users}
        rows = NodeRows(cluster, "outside busy seats", seat_map.outside_busy_seats)
        self._rows = rows.except_on(
            {seat.node or "": partial(self._usable, seat.node or "") for seat in self._seats if seat.users}
        )
        self._regions = list(self._find_regions())

    def free_place(self) -> Plan | None:
        seating, view = self._seating, self._rows.view(Candidates("nobody", lambda _: False))
        for group, region, opened in self._regions:
            for allowed in least_borrowed_first(self._context, opened, region):
                for _ in range(_ATTEMPTS):
                    if not (result := Search(view, seating.scorer, group).run(allowed)):
                        break
                    if plan := seating.complete(Plan(proposal_of(view, group, result))):
                        return plan
                    allowed = allowed.copy()
                    allowed[[placement.row for placements in result.values() for placement in placements]] = False
        return None

    def plans(self, candidates: Candidates) -> Iterator[Plan]:
        """Those that displace borrowers. They have no seats yet."""
        for group, region, _ in self._regions:
            search = VictimSearch(self._seat_map, self._rows, group, self._seating.scorer, region)
            yield from search.cheapest(candidates, self._context.eviction)

    def _usable(self, node: str, room: FreeResources) -> FreeResources:
        """On a node with a busy seat of its own, the gang may also use what that seat has left."""
        seats = [seat for seat in self._seat_map.on(node) if seat.users]
        charged = {gpu for seat in seats for gpus in seat.overflow.values() for gpu in gpus}
        return self._seat_map.outside(room, [seat for seat in seats if seat not in self._busy]).without(charged)

    def _find_regions(self) -> Iterator[tuple[Group, Mask, list[Seat]]]:
        """Nodes that the seats can reach, each with the group to place there and the idle seats that would move."""
        layout, group = self._cluster.layout, self._seating.group
        plain = fit.card_counts(self._cluster.view) == 0
        kinds: dict[Hashable, list[Seat]] = {}
        for seat in self._seats:
            cell = seat.cell
            kinds.setdefault(cell if cell.pinned else (cell.guarantee, cell.shaped), []).append(seat)
        everywhere, single = plain, sum(pod_set.pods for pod_set in group.pod_sets()) == 1
        # A cell that is in use comes before one that would be opened.
        for seats in sorted(kinds.values(), key=lambda seats: not any(seat.cell.occupied for seat in seats)):
            region = plain.copy()
            region[[layout.rows_of[seat.node or ""][0] for seat in seats]] = True
            idle = list({seat.size: seat for seat in seats if not seat.users}.values())
            for seat in idle:
                region |= rows_for_seat(self._seat_map, seat)
            everywhere = everywhere | region
            cell = seats[0].cell
            if single or not cell.shaped or cell.pinned:
                yield group, region, idle
            elif group.devices <= cell.guarantee.gpus:
                yield Group((group,), cell.guarantee.level, peers=group.peers), region, idle
        if len(kinds) > 1 and not single:
            yield group, everywhere, []
