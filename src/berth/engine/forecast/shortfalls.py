"""The bookings that could not be kept when their date came, if nothing changed until then."""

from collections.abc import Generator, Iterator, Sequence, Set
from math import inf

from berth.engine.cycle.maintenance import is_interruptible
from berth.engine.engine import Engine
from berth.engine.forecast.snapshot import snapshot
from berth.model.calendar import Window
from berth.model.quantity import format_time


def find_shortfalls(engine: Engine) -> Generator[None, None, dict[str, list[str]]]:
    """By tenant, a sentence for each. It copies the engine before its first pause, and does not look at it again."""
    cells = (cell for tenant in engine.dated_tenants.values() for cell in tenant.cells)
    if not (periods := {(cell.start, cell.end) for cell in cells if cell.start > engine.now}):
        return {}
    with snapshot(engine) as copied:
        return (yield from _play(copied, periods))


def _play(engine: Engine, periods: Set[tuple[float, float]]) -> Generator[None, None, dict[str, list[str]]]:
    windows, starts = list(engine.windows.values()), {start for start, _ in periods}
    closures = {moment for period in periods for moment in _first_closures(windows, *period)}
    found: dict[str, list[str]] = {}
    for name in list(engine.windows):  # Each is tried in a copy, since it ends by itself and its nodes come back.
        engine.put_window(name, None)
    for date in sorted(starts | closures):
        yield
        _end_work(engine, date)
        engine.settle(date)
        if date in starts and (short := engine.shortfalls_of_guarantees_from(date)):
            yield
            for tenant, problem in _at_the_start(engine, date, short):
                found.setdefault(tenant, []).append(f"at {format_time(date)}, {problem}")
        if date in closures:
            yield
            begun = sorted({start for start, end in periods if date in _first_closures(windows, start, end)})
            for tenant, problem in _in_maintenance(engine, [w for w in windows if w.opens(date) <= date], begun):
                found.setdefault(tenant, []).append(f"at {format_time(date)}, {problem}")
    return found


def _first_closures(windows: Sequence[Window], start: float, end: float) -> Iterator[float]:
    """When each window is first open in a booking. For one that never ends, only its start is checked."""
    moments = (max(start, window.opens(start)) for window in windows)
    return (moment for moment in moments if moment == start or moment < end < inf)


def _at_the_start(engine: Engine, date: float, short: dict[str, list[str]]) -> Iterator[tuple[str, str]]:
    with snapshot(engine) as emptied:
        _end_work(emptied, inf)
        emptied.settle()
        for_good = emptied.shortfalls_of_guarantees_from(date)
    for tenant, problems in short.items():
        unless = [f"{each}, unless other teams' guaranteed work has ended by then" for each in problems]
        yield from ((tenant, each) for each in for_good.get(tenant, unless))


def _in_maintenance(engine: Engine, windows: Sequence[Window], starts: Sequence[float]) -> Iterator[tuple[str, str]]:
    """What these open windows take from the bookings that began at those times."""
    nodes = (node for node in engine.nodes.values() if any(window.selects(node) for window in windows))
    pods = (pod for node in nodes for pod in engine.assignments_on(node.name) if is_interruptible(pod))
    with snapshot(engine) as closed:
        for window in windows:
            closed.put_window(window.name, window)
        for gang in sorted({pod.gang or "" for pod in pods}):
            _end_gang(closed, gang)
        closed.settle(engine.now)
        short = {start: closed.shortfalls_of_guarantees_from(start) for start in starts}
    during = f"during the maintenance window {' and '.join(sorted(window.name for window in windows))}"
    for start in starts:
        anyway = engine.shortfalls_of_guarantees_from(start)
        for tenant, problems in short[start].items():
            yield from ((tenant, f"{during}, {each}") for each in problems if tenant not in anyway)


def _end_work(engine: Engine, by: float) -> None:
    for key, pods in list(engine.running_gangs()):
        if all(pod.ends <= by or pod.leaving for pod in pods):
            _end_gang(engine, key)


def _end_gang(engine: Engine, key: str) -> None:
    engine.give_up_room(key)
    for pod in engine.assignments_of(key):
        engine.release(pod.uid)
