"""What pinned cells still need of their domains, and so where other seats and borrowers can go.

A pinned cell's idle seats can move inside its domain, but not out of it.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from berth.engine.arrays import Floats, Ints, Mask
from berth.engine.guarantees.cells import Cell, Seat, allowed_rows, seat_requirements
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.model.gang import DeviceRequest
from berth.model.node_info import NodeInfo


def rows_for_seat(seat_map: SeatMap, seat: Seat) -> Mask:
    """The nodes that an idle seat could move to, if idle seats there made way."""
    view, cell = seat_map.unreserved_or_idle_view, seat.cell
    allowed = allowed_rows(view.layout, cell)
    rows = allowed & (fit.slots(view, seat_requirements(cell.guarantee, seat.size)) > 0)
    tier = view.tree.tier(cell.guarantee.level or "")
    if cell.shaped and not cell.occupied and tier is not None:
        gpus = fit.card_slots(view, DeviceRequest.for_seat(cell.guarantee)) * allowed
        rows &= view.tree.holders(tier, gpus, cell.guarantee.gpus)[view.tree.domain_of[tier]]
        rows &= rows_with_slack(seat_map, cell.guarantee.gpus, cell, tier)
    return rows & rows_with_slack(seat_map, seat.size.gpus, cell)


def rows_with_slack(seat_map: SeatMap, gpus: int, besides: Cell | None = None, from_tier: int = 1) -> Mask:
    """The nodes whose domains have this many devices that no busy seat has, and no other cell needs just there."""
    view = seat_map.unreserved_or_idle_view
    tree, (pinned, idle, sizes, _) = view.tree, _idle_seats(seat_map, besides)
    spare, rows = fit.card_slots(view, DeviceRequest(1)), np.ones(len(view), bool)
    for tier in range(1, tree.top) if pinned.any() or idle.any() else ():
        spare = spare - pinned[tier]
        # Idle cells are as confined as pinned ones if the domains have room for no more of their size.
        for size in np.unique(sizes[tier][idle[tier] > 0])[::-1].tolist():
            alike = idle[tier] * (sizes[tier] == size)
            if (np.maximum(tree.sums(tier, spare), 0) // size).sum() * size <= alike.sum():
                spare = spare - alike
        if tier >= from_tier:
            rows &= (tree.sums(tier, spare) >= gpus)[tree.domain_of[tier]]
    return rows


class Risk:
    """Of eviction, for a borrower of some size. It is true of the cluster as it is when it is first asked."""

    def __init__(self, seat_map: SeatMap, gpus: int) -> None:
        self._seat_map, self._gpus = seat_map, gpus

    @property
    def safety(self) -> Floats:
        """For each node, how many clear devices the owners that could come there would use up before they evicted.

        More is safer. It is infinite where the borrower leaves them all that they could need.
        """
        return self._safeties[1]

    def owners(self, rows: Sequence[int]) -> Iterator[str]:
        """The tenants that the borrower, on these nodes, could leave without clear devices."""
        layout, (from_pinned, from_all) = self._seat_map.cluster.layout, self._safeties
        needed = [row for row in rows if from_pinned[row] < np.inf]
        takes_from_others = any(from_all[row] < np.inf and from_pinned[row] == np.inf for row in rows)

        def is_at_risk(cell: Cell) -> bool:
            if cell.busy_seats == len(cell.seats):
                return False
            return bool(needed and allowed_rows(layout, cell)[needed].any()) if cell.pinned else takes_from_others

        for tenant, cells in self._seat_map.cells.items() if needed or takes_from_others else ():
            if any(map(is_at_risk, cells)):
                yield tenant

    @cached_property
    def _safeties(self) -> tuple[Floats, Floats]:
        """From the owners of pinned cells, and from all owners."""
        clear, seats = _clear_devices(self._seat_map), _idle_seats(self._seat_map)
        safest = _safety_from_pinned(self._seat_map, self._gpus, clear, seats.pinned)
        # Every other idle seat can only be brought to what the pinned cells leave.
        left = clear[safest == np.inf].sum()
        movable = seats.of_idle_cells.sum() + seats.unshaped.sum()
        return safest, safest if left - movable >= self._gpus else np.where(safest == np.inf, left, safest)


def _clear_devices(seat_map: SeatMap) -> Ints:
    """Those of nodes on which nothing runs."""
    view = seat_map.free_outside_busy_seats_view
    return view.measure("clear", lambda cards: len(cards.free) * (len(cards.idle()) == len(cards.free))).astype(
        np.int64
    )


def _safety_from_pinned(seat_map: SeatMap, gpus: int, clear: Ints, pinned: Ints) -> Floats:
    tree = seat_map.cluster.layout.tree
    needed, safest = np.zeros_like(clear), np.full(len(clear), np.inf)
    for tier in (tier for tier, here in enumerate(pinned) if here.any()):
        have, needed = tree.sums(tier, clear), needed + pinned[tier]
        at_risk = (tree.sums(tier, pinned[tier]) > 0) & (have - tree.sums(tier, needed) < gpus)
        safest = np.minimum(safest, np.where(at_risk, have, np.inf)[tree.domain_of[tier]])
    return safest


class _IdleSeats(NamedTuple):
    """The devices of idle seats, by the tier of their cell's level and then by node."""

    pinned: Ints
    of_idle_cells: Ints
    """Shaped ones."""
    cell_sizes: Ints
    """The size of the largest of those cells."""
    unshaped: Ints


def _idle_seats(seat_map: SeatMap, besides: Cell | None = None) -> _IdleSeats:
    layout = seat_map.cluster.layout
    tiers = layout.tree.top

    def count(node: NodeInfo, besides: Cell | None = None) -> list[int]:
        pinned, idle, sizes, unshaped = counts = [[0] * tiers for _ in _IdleSeats._fields]
        for seat in seat_map.on(node.name):
            if not seat.users and (cell := seat.cell) is not besides:
                tier = (cell.shaped and layout.tree.tier(cell.guarantee.level or "")) or 0
                (unshaped if not tier else pinned if cell.occupied else idle)[tier] += len(seat.gpus)
                sizes[tier] = max(sizes[tier], 0 if cell.occupied else cell.guarantee.gpus)
        return [number for by_tier in counts for number in by_tier]

    table = seat_map.cluster.column_of("idle seats", count).astype(np.int64, order="F")  # It is read by column.
    for seat in besides.seats if besides else ():
        for row in layout.rows_of.get(seat.node or "", ()):
            table[row] = count(layout.nodes[row], besides)
    return _IdleSeats(*table.T.reshape(len(_IdleSeats._fields), tiers, len(table)))
