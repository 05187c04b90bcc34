"""How a tenant stands: what it was promised, what it has, and what it lacks and why."""

from collections import Counter
from dataclasses import dataclass, field

from berth.engine.guarantees.cells import Cell, Seat
from berth.engine.guarantees.checkpoint import CellRecord, record_of
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.usage import Usage, milli_gpus
from berth.engine.placement import fit
from berth.model.gang import DeviceRequest
from berth.model.node_info import TPU


@dataclass
class TenantStatus:
    guaranteed: int = 0
    unseated: int = 0
    used: int = 0
    """In thousandths of a GPU, as is `borrowed`."""
    borrowed: int = 0
    problems: list[str] = field(default_factory=list)
    records: list[CellRecord] = field(default_factory=list)


def status_of(tenant: str, seating: SeatMap, upkeep: Reconciler, usage: Usage) -> TenantStatus:
    standing = TenantStatus(borrowed=usage.borrowed(tenant).total())
    problems: Counter[str] = Counter()
    idle: Counter[str] = Counter()
    for cell in seating.cells[tenant]:
        guarantee = cell.guarantee
        if cell in upkeep.stand_ins(tenant):
            standing.unseated -= guarantee.gpus
            problems[f"{guarantee.title} stays in force until what replaces it can be seated"] += 1
        else:
            standing.guaranteed += guarantee.gpus
        short = guarantee.gpus - cell.seated_gpus
        causes = [_no_devices(cell, seating)] if short else []
        for seat in (seat for seat in cell.seats if seat.host):
            host = seating.ledger.hosts[seat.host or ""]
            running = [booking for booking in seating.users(seat) if not booking.held]
            standing.used += sum(milli_gpus(b.shape.gpus, host.board.gpus[g]) for b in running for g in b.gpus)
            if not upkeep.sound(seat):
                lost, cause = _unsound(seat, seating)
                short += lost
                causes.append(cause)
            elif seating.crowded(host):
                causes.append(f"other schedulers' pods use some of its CPU or memory on {host.name}")
        standing.unseated += short
        if causes:
            problems[
                f"{guarantee.title} is short{f' of {short} {_unit(cell)}s' if short else ''}: {'; '.join(causes[:3])}"
            ] += 1
        if cell.occupied or (cell.seats and short):
            standing.records.append(record_of(cell, seating))
        elif cell.seats:
            idle[guarantee.title] += 1
    standing.unseated = max(0, standing.unseated)
    standing.records += (CellRecord(title, (), (), cells) for title, cells in idle.items())
    standing.problems = [text if cells == 1 else f"{cells} x {text}" for text, cells in problems.items()]
    return standing


def _unsound(seat: Seat, seating: SeatMap) -> tuple[int, str]:
    if failed := seat.size.gpus - len(seating.carried(seat).cards.idle()):
        return failed, f"{_unit(seat.cell)}s on {seat.host} have failed or are in other schedulers' hands"
    return len(seating.room(seat).cards.idle()), f"{seat.host} is cordoned, tainted or no longer matches"


def _no_devices(cell: Cell, seating: SeatMap) -> str:
    guarantee, view = cell.guarantee, seating.open_view
    tier = view.tree.bound(guarantee.level)
    if tier is None:
        return f"no node has a label for {guarantee.level}"
    gpus = fit.card_slots(view, DeviceRequest(1, types=guarantee.types)) * view.eligibility.allowed(guarantee.rules)
    if not gpus.any():
        return f"no suitable {_unit(cell)} is left unpromised"
    if cell.seats:
        return "no whole replacement is unpromised" + (f" in its {guarantee.level}" if guarantee.level else "")
    most = int(view.tree.sums(tier, gpus * view.tree.labelled[tier]).max())
    where = f" in one {guarantee.level}" if guarantee.level else ""
    if most < guarantee.gpus:
        return f"at most {most} suitable {_unit(cell)}s are unpromised{where}, {guarantee.gpus - most} too few"
    return f"the unpromised {_unit(cell)}s{where} are not {'linked as asked' if guarantee.link else 'on whole nodes'}"


def _unit(cell: Cell) -> str:
    return "TPU chip" if cell.guarantee.types == (TPU,) else "GPU"
