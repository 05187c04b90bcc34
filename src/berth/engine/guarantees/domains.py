"""What pinned cells still need of their domains, and so where other seats and borrowers can go.

A pinned cell's idle seats can move inside its domain, but not out of it.
"""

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
    view, needs = seat_map.unreserved_or_idle_view, _needs(seat_map, besides)
    spare, rows = fit.card_slots(view, DeviceRequest(1)), np.ones(len(view), bool)
    for tier in range(1, view.tree.top) if needs else ():
        spare = spare - needs.get(tier, 0)
        if tier >= from_tier:
            rows &= (view.tree.sums(tier, spare) >= gpus)[view.tree.domain_of[tier]]
    return rows


def safety(seat_map: SeatMap, gpus: int) -> Floats:
    """For each node, how many clear devices the pinned cells around it would use up before they evicted there.

    It is infinite where a borrower of this size leaves them all that they could need.
    """
    view, needs = seat_map.free_outside_busy_seats_view, _needs(seat_map, None, idle_too=False)
    clear = view.measure("clear", lambda cards: len(cards.free) * (len(cards.idle()) == len(cards.free)))
    tree, needed, safest = view.tree, np.zeros(len(view), np.int64), np.full(len(view), np.inf)
    for tier in sorted(needs):
        needed += needs[tier]
        have, wanted = tree.sums(tier, clear.astype(np.int64)), tree.sums(tier, needed)
        at_risk = (tree.sums(tier, needs[tier]) > 0) & (have - wanted < gpus)
        safest = np.minimum(safest, np.where(at_risk, have, np.inf)[tree.domain_of[tier]])
    return safest


def _needs(seat_map: SeatMap, besides: Cell | None, idle_too: bool = True) -> dict[int, Ints]:
    """By the tier to which they are confined, the devices of idle seats on each node.

    An idle shaped cell is as confined as a pinned one if no other domain could take it.
    """
    view = seat_map.unreserved_or_idle_view
    tree, spare = view.tree, fit.card_slots(view, DeviceRequest(1))
    needs: dict[int, Ints] = {}
    cells = [cell for cell in seat_map.all_cells() if cell.shaped] if idle_too else list(seat_map.pinned)
    for cell in sorted(cells, key=lambda cell: (not cell.occupied, -cell.guarantee.gpus)):
        if cell is besides or not (tier := tree.tier(cell.guarantee.level or "")):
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
