"""The bookings that could not be kept when their date came, if nothing changed until then."""

from collections.abc import Generator
from math import inf

from berth.engine.engine import Engine
from berth.engine.forecast.snapshot import snapshot
from berth.model.quantity import format_time


def find_shortfalls(engine: Engine) -> Generator[None, None, dict[str, list[str]]]:
    """By tenant, a sentence for each. It copies the engine before its first pause, and does not look at it again."""
    cells = (cell for tenant in engine.dated_tenants.values() for cell in tenant.cells)
    if not (dates := sorted({cell.start for cell in cells if cell.start > engine.now})):
        return {}
    engine, found = snapshot(engine), dict[str, list[str]]()
    for name in list(engine.windows):  # A window ends by itself, and its nodes come back.
        engine.put_window(name, None)
    for date in dates:
        yield
        _end_work(engine, date)
        engine.settle(date)
        if not (short := engine.shortfalls_of_guarantees_from(date)):
            continue
        yield
        emptied = snapshot(engine)
        _end_work(emptied, inf)
        emptied.settle()
        for_good = emptied.shortfalls_of_guarantees_from(date)
        for tenant, problems in short.items():
            unless = [f"{each}, unless other teams' guaranteed work has ended by then" for each in problems]
            found.setdefault(tenant, []).extend(f"at {format_time(date)}, {p}" for p in for_good.get(tenant, unless))
    return found


def _end_work(engine: Engine, by: float) -> None:
    for key, pods in list(engine.running_gangs()):
        if all(pod.ends <= by or pod.leaving for pod in pods):
            engine.give_up_room(key)
            for pod in pods:
                engine.release(pod.uid)
