"""A tenant's status: what it was promised, what it has, and what it lacks and why."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from berth.engine.guarantees.cell_reports import CellReport, unit_of
from berth.engine.guarantees.cells import Cell
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.model.gang import DeviceRequest
from berth.model.quantity import format_time
from berth.model.tenant import CellRecord, TenantStatus


def status_of(
    tenant: str, seat_map: SeatMap, reports: Mapping[Cell, CellReport], earmarked: Container[Cell], borrowed: int
) -> TenantStatus:
    status = TenantStatus(borrowed=borrowed, records=_records(reports, seat_map.booked.get(tenant, ()), earmarked))
    problems, of_bookings = Counter[str](), Counter[str]()
    for cell, report in reports.items():
        guarantee = cell.guarantee
        if cell.retiring:
            status.unseated -= guarantee.gpus
            problems[f"{guarantee.title} stays in force until what replaces it can be seated"] += 1
        else:
            status.guaranteed += guarantee.gpus
        short, causes = report.unseated + report.unusable, report.faults
        if report.unseated:
            causes = _why_unseated(cell, seat_map), *_bookings_in_its_way(cell, seat_map), *causes
        status.used += report.used
        status.unseated += short
        if causes:
            problems[shortfall := _shortfall(cell, short, causes)] += 1
            if guarantee.is_dated:
                of_bookings[shortfall] += 1
    for gpu_type, _ in seat_map.tenants[tenant].lending_limits if not status.unseated else ():
        seats = seat_map.seats(tenant)
        if not any(
            seat_map.cluster.nodes[s.node or ""].devices.gpus[g].is_type(gpu_type) for s in seats for g in s.gpus
        ):
            problems[
                f"lending.limits keeps nothing free for {gpu_type}, since no guaranteed device is of that type"
            ] += 1
    status.unseated = max(0, status.unseated)
    status.problems, status.booking_problems = _counted(problems), _counted(of_bookings)
    return status


def shortfalls_of(cells: Iterable[Cell], seat_map: SeatMap) -> list[str]:
    short = ((cell, gpus) for cell in cells if (gpus := cell.guarantee.gpus - cell.seated_gpus))
    return _counted(Counter(_shortfall(cell, gpus, [_why_unseated(cell, seat_map)]) for cell, gpus in short))


def _shortfall(cell: Cell, gpus: int, causes: Sequence[str]) -> str:
    amount = f" of {gpus} {unit_of(cell)}s" if gpus else ""
    return f"{cell.guarantee.title} is short{amount}: {'; '.join(causes[:3])}"


def _counted(problems: Counter[str]) -> list[str]:
    return [text if number == 1 else f"{number} x {text}" for text, number in problems.items()]


def _bookings_in_its_way(cell: Cell, seat_map: SeatMap) -> list[str]:
    nodes, request = seat_map.cluster.nodes, DeviceRequest.for_seat(cell.guarantee)
    seats = (seat for booked in seat_map.booked_cells() for seat in booked.seats if seat.node in nodes)
    suitable = (seat for seat in seats if request.accepts(nodes[seat.node or ""].devices.gpus[seat.gpus[0]]))
    start = min((seat.cell.guarantee.start for seat in suitable), default=None)
    return [] if start is None else [f"others are booked from {format_time(start)}"]


def _records(
    reports: Mapping[Cell, CellReport], booked: Iterable[Cell], earmarked: Container[Cell]
) -> list[CellRecord]:
    """What a restart needs. Idle cells are only counted, since their seats move often and can be found again."""
    records, idle = [], Counter[str]()
    for cell in (cell for cell in (*reports, *booked) if (cell.seats or cell in earmarked) and not cell.retiring):
        if cell.occupied or (cell.tenant and reports[cell].unseated):
            records.append(reports[cell].record)
        else:
            idle[cell.guarantee.key] += 1
    records += (CellRecord(key, (), (), number) for key, number in idle.items())
    # These come last, so that a restart gives the cells of the spec to the records above.
    return records + [report.record for cell, report in reports.items() if cell.retiring]


def _why_unseated(cell: Cell, seat_map: SeatMap) -> str:
    guarantee, view = cell.guarantee, seat_map.unreserved_view
    if cell.would_demote and not cell.seats:
        return "it waits for running work that is guaranteed in the cells that it replaces, and would not be in it"
    if cell.search_gave_up:
        return "it may fit if idle cells move, but the search for such moves gave up; it is tried again as jobs end"
    tier = view.tree.bound(guarantee.level)
    if tier is None:
        return f"no node has a label for {guarantee.level}"
    gpus = fit.card_slots(view, DeviceRequest.for_seat(guarantee)) * view.node_filter.allowed(guarantee.rules)
    if not gpus.any():
        return f"no suitable {unit_of(cell)} is left unpromised"
    if cell.seats:
        return "no whole replacement is unpromised" + (f" in its {guarantee.level}" if guarantee.level else "")
    most = int(view.tree.sums(tier, gpus * view.tree.labelled[tier]).max())
    where = f" in one {guarantee.level}" if guarantee.level else ""
    if most < guarantee.gpus:
        return f"at most {most} suitable {unit_of(cell)}s are unpromised{where}, {guarantee.gpus - most} too few"
    return f"the unpromised {unit_of(cell)}s{where} are not {'linked as asked' if guarantee.link else 'on whole nodes'}"
