"""What pinned cells still need of their domains, and so where other seats and borrowers can go.

A pinned cell's idle seats can move inside its domain, but not out of it.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from berth.engine.arrays import Floats, Ints, Mask
from berth.engine.guarantees.cells import Cell, Seat, allowed_rows, seat_requirements
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.model.gang import DeviceRequest


def rows_for_seat(seat_map: SeatMap, seat: Seat) -> Mask:
    """The nodes that an idle seat could move to, if idle seats there made way."""
    view, cell = seat_map.unreserved_or_idle_view, seat.cell
    allowed = allowed_rows(view.layout, cell)
    rows = allowed & (fit.slots(view, seat_requirements(cell.guarantee, seat.size)) > 0)
    tier = view.tree.tier(cell.guarantee.level or "")
    if cell.shaped and not cell.occupied and tier is not None:
        gpus = fit.card_slots(view, DeviceRequest(1, types=cell.guarantee.types)) * allowed
        rows &= view.tree.holders(tier, gpus, cell.guarantee.gpus)[view.tree.domain_of[tier]]
        rows &= rows_with_slack(seat_map, cell.guarantee.gpus, cell, tier)
    return rows & rows_with_slack(seat_map, seat.size.gpus, cell)


def rows_with_slack(seat_map: SeatMap, gpus: int, besides: Cell | None = None, from_tier: int = 1) -> Mask:
    """The nodes whose domains have this many devices that neither a busy seat nor a pinned cell needs."""
    view = seat_map.unreserved_or_idle_view
    needs = _needs(seat_map, (cell for cell in seat_map.all_cells() if cell.shaped and cell is not besides))
    spare, rows = fit.card_slots(view, DeviceRequest(1)), np.ones(len(view), bool)
    for tier in range(1, view.tree.top) if needs else ():
        spare = spare - needs.get(tier, 0)
        if tier >= from_tier:
            rows &= (view.tree.sums(tier, spare) >= gpus)[view.tree.domain_of[tier]]
    return rows


def safety(seat_map: SeatMap, gpus: int) -> Floats:
    """For each node, how many clear devices the owners that could come there would use up before they evicted.

    More is safer. It is infinite where a borrower of this size leaves them all that they could need.
    """
    clear = _clear_devices(seat_map)
    safest = _safety_from_pinned(seat_map, gpus, clear)
    # Every other idle seat can only be brought to what the pinned cells leave.
    left = clear[safest == np.inf].sum()
    movable = sum(
        len(seat.gpus) for cell in seat_map.all_cells() if not cell.pinned for seat in cell.seats if not seat.users
    )
    return safest if left - movable >= gpus else np.where(safest == np.inf, left, safest)


def needed_by_pinned_cells(seat_map: SeatMap, gpus: int) -> Mask:
    """The nodes on which a borrower of this size would leave some pinned cell short of clear devices."""
    return _safety_from_pinned(seat_map, gpus, _clear_devices(seat_map)) < np.inf


def pinned_cells_around(seat_map: SeatMap, rows: Sequence[int]) -> int:
    """How many pinned cells with idle seats have any of these nodes in their domain."""
    layout = seat_map.cluster.layout
    cells = (cell for cell in seat_map.pinned if cell.busy_seats < len(cell.seats))
    return sum(bool(allowed_rows(layout, cell)[rows].any()) for cell in cells)


def _clear_devices(seat_map: SeatMap) -> Ints:
    """Those of nodes on which nothing runs."""
    view = seat_map.free_outside_busy_seats_view
    return view.measure("clear", lambda cards: len(cards.free) * (len(cards.idle()) == len(cards.free))).astype(
        np.int64
    )


def _safety_from_pinned(seat_map: SeatMap, gpus: int, clear: Ints) -> Floats:
    tree, needs = seat_map.cluster.layout.tree, _needs(seat_map, seat_map.pinned)
    needed, safest = np.zeros(len(clear), np.int64), np.full(len(clear), np.inf)
    for tier in sorted(needs):
        needed += needs[tier]
        have = tree.sums(tier, clear)
        at_risk = (tree.sums(tier, needs[tier]) > 0) & (have - tree.sums(tier, needed) < gpus)
        safest = np.minimum(safest, np.where(at_risk, have, np.inf)[tree.domain_of[tier]])
    return safest


def _needs(seat_map: SeatMap, cells: Iterable[Cell]) -> dict[int, Ints]:
    """By the tier to which they are confined, the devices of these cells' idle seats on each node.

    An idle shaped cell is as confined as a pinned one if no other domain could take it.
    """
    view = seat_map.unreserved_or_idle_view
    tree, spare = view.tree, fit.card_slots(view, DeviceRequest(1))
    needs: dict[int, Ints] = {}
    for cell in sorted(cells, key=lambda cell: (not cell.occupied, -cell.guarantee.gpus)):
        if not (tier := tree.tier(cell.guarantee.level or "")):
            continue
        own = np.zeros(len(view), np.int64)
        for seat in cell.seats:
            if not seat.users:
                own[view.rows_of.get(seat.node or "", [])] += len(seat.gpus)
        spare -= own
        if (
            cell.occupied
            or not tree.holders(
                tier, spare * ~np.isin(tree.domain_of[tier], tree.domain_of[tier][own > 0]), cell.guarantee.gpus
            ).any()
        ):
            needs[tier] = needs.get(tier, 0) + own
        else:
            spare += own
    return needs
