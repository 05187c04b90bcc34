"""How a tenant stands: what it was promised, what it has, and what it lacks and why."""

from collections import Counter

from berth.engine.guarantees.cells import Cell, Seat
from berth.engine.guarantees.checkpoint import record_of
from berth.engine.guarantees.reconciler import Reconciler
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.usage import Usage
from berth.engine.placement import fit
from berth.model.gang import DeviceRequest, milli_gpus
from berth.model.node_info import TPU
from berth.model.tenant import CellRecord, TenantStatus


def status_of(tenant: str, seat_map: SeatMap, reconciler: Reconciler, usage: Usage) -> TenantStatus:
    standing = TenantStatus(borrowed=usage.borrowed(tenant).total())
    problems: Counter[str] = Counter()
    idle: Counter[str] = Counter()
    for cell in seat_map.cells[tenant]:
        guarantee = cell.guarantee
        if cell in reconciler.retiring(tenant):
            standing.unseated -= guarantee.gpus
            problems[f"{guarantee.title} stays in force until what replaces it can be seated"] += 1
        else:
            standing.guaranteed += guarantee.gpus
        short = guarantee.gpus - cell.seated_gpus
        causes = [_no_devices(cell, seat_map)] if short else []
        for seat in (seat for seat in cell.seats if seat.node):
            node = seat_map.cluster.nodes[seat.node or ""]
            running = [assignment for assignment in seat_map.users(seat) if not assignment.reserved]
            standing.used += sum(milli_gpus(a.requirements.gpus, node.devices.gpus[g]) for a in running for g in a.gpus)
            if not reconciler.sound(seat):
                lost, cause = _unsound(seat, seat_map)
                short += lost
                causes.append(cause)
            elif seat_map.crowded(node):
                causes.append(f"other schedulers' pods use some of its CPU or memory on {node.name}")
        standing.unseated += short
        if causes:
            problems[
                f"{guarantee.title} is short{f' of {short} {_unit(cell)}s' if short else ''}: {'; '.join(causes[:3])}"
            ] += 1
        if cell.occupied or (cell.seats and short):
            standing.records.append(record_of(cell, seat_map))
        elif cell.seats:
            idle[guarantee.key] += 1
    standing.unseated = max(0, standing.unseated)
    standing.records += (CellRecord(key, (), (), cells) for key, cells in idle.items())
    standing.problems = [text if cells == 1 else f"{cells} x {text}" for text, cells in problems.items()]
    return standing


def _unsound(seat: Seat, seat_map: SeatMap) -> tuple[int, str]:
    if failed := seat.size.gpus - len(seat_map.carried(seat).cards.idle()):
        return failed, f"{_unit(seat.cell)}s on {seat.node} have failed or are in other schedulers' hands"
    return len(seat_map.room(seat).cards.idle()), f"{seat.node} is cordoned, tainted or no longer matches"


def _no_devices(cell: Cell, seat_map: SeatMap) -> str:
    guarantee, view = cell.guarantee, seat_map.unreserved_view
    tier = view.tree.bound(guarantee.level)
    if tier is None:
        return f"no node has a label for {guarantee.level}"
    gpus = fit.card_slots(view, DeviceRequest(1, types=guarantee.types)) * view.node_filter.allowed(guarantee.rules)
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
