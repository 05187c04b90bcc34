"""Reads runs and usage. An empty namespace means all namespaces, and any other sees nothing but its own."""

from collections.abc import Iterator
from math import ceil, floor, inf, isfinite
from operator import add
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, Table, func, literal, select, tuple_, union_all

from berth.model.errors import BadInput, quoted
from berth.recorder.schema import LENGTHS, OPEN, RECORDER, RUNS, USAGE
from berth.recorder.store import read_pods
from berth.recorder.totals import DAY, HOUR, Amounts, Totals
from berth.translate.history.reports import (
    DIMENSIONS,
    MOST_RUNS,
    Dimension,
    Displacer,
    Run,
    RunQuery,
    Usage,
    UsageQuery,
    moment,
)
from berth.translate.history.runs import GangRun, hours

MOST_ROWS = 100_000
"""Of usage, in one answer."""

_PAGE_BYTES = 8 * 2**20
_FOR_EVER = 10**5 * DAY


def find_runs(connection: Connection, namespace: str, query: RunQuery, now: float) -> tuple[list[Run], str]:
    """One page, and the token for the next."""
    _check_team(connection, namespace, query)
    where = _owned(RUNS, namespace, query)
    where += (RUNS.c[name] == value for name in ("name", "uid") if (value := getattr(query, name)) is not None)
    if query.kind:
        where.append(func.lower(RUNS.c.kind) == query.kind.lower())
    if query.until:
        where.append(RUNS.c.started < query.until.timestamp())
    if query.since:
        since = query.since.timestamp()
        earliest = min(connection.scalars(_overlapping(RUNS.c.started, since, since, open_too=True)), default=since)
        where += RUNS.c.started >= earliest, func.coalesce(RUNS.c.ended, since) >= since
    if query.next_page:
        position, last = tuple_(RUNS.c.started, RUNS.c.id), tuple_(*map(literal, _read_token(query.next_page)))
        where.append(position < last if query.newest_first else position > last)
    order = (each.desc() if query.newest_first else each for each in (RUNS.c.started, RUNS.c.id))
    limit = min(query.limit, MOST_RUNS)
    statement = select(RUNS.c.id, RUNS.c.attempt, RUNS.c.pods).where(*where).order_by(*order).limit(limit + 1)
    runs: list[Run] = []
    size, token = 0, ""
    with connection.execute(statement.execution_options(yield_per=100)) as rows:
        for key, attempt, pods in rows:
            if len(runs) == limit or size > _PAGE_BYTES:
                return runs, token
            run = GangRun(read_pods(pods))
            runs.append(run.report(attempt, _displacer(connection, run, namespace), now))
            size, token = size + len(pods), f"{run.started!r}/{key}"
    return runs, ""


def find_usage(connection: Connection, namespace: str, query: UsageQuery, now: float) -> list[Usage]:
    """Whole days and hours come from the totals. Only the rest, and the runs that go on, are read one by one."""
    _check_team(connection, namespace, query)
    dimensions = query.dimensions
    sums: dict[tuple[int, tuple[str, ...]], tuple[int, ...]] = {}
    kept_since = connection.execute(select(RECORDER.c.kept_since)).scalar_one() // DAY * DAY
    since = max(kept_since, query.since.timestamp() if query.since else 0)
    until = query.until.timestamp() if query.until else inf
    step, origin = query.step or _FOR_EVER, _origin(query)

    def count(start: int, key: tuple[str, ...], amounts: tuple[int, ...]) -> None:
        row = start - (start - origin) % step, key
        sums[row] = tuple(map(add, sums[row], amounts)) if row in sums else amounts
        if len(sums) > MOST_ROWS:
            raise BadInput(f"that is over {MOST_ROWS:,} rows; ask for a longer step, less time or fewer columns")

    owned = _owned(RUNS, namespace, query)
    reads = [(select(RUNS.c.pods).where(RUNS.c.length_class == OPEN, *owned), since, until)]
    periods = (DAY, HOUR) if step % DAY == 0 and origin % DAY == 0 else (HOUR,)
    for period, start, end in _divided(since, min(until, _FOR_EVER), periods):
        if not period:
            reads.append((_overlapping(RUNS.c.pods, start, end, *owned), start, end))
            continue
        keys = [USAGE.c[name] for name in dimensions]
        bucket = (USAGE.c.start - origin) // step
        totals = select(func.min(USAGE.c.start), *keys, *(func.sum(USAGE.c[name]) for name in Amounts._fields))
        within = USAGE.c.period == period, USAGE.c.start >= start, USAGE.c.start < end
        totals = totals.where(*within, *_owned(USAGE, namespace, query)).group_by(bucket, *keys).limit(MOST_ROWS + 1)
        for first, *values in connection.execute(totals):
            count(first, tuple(values[: len(keys)]), tuple(map(int, values[len(keys) :])))
    positions = [DIMENSIONS.index(name) for name in dimensions]
    for statement, start, end in reads:
        runs = Totals(step, start, end, origin)
        for pods in connection.scalars(statement.execution_options(yield_per=100)):
            runs.add(GangRun(read_pods(pods)), now)
        for first, key, amounts in runs:
            count(first, tuple(key[position] for position in positions), amounts)
    rows = (row for row in sorted(sums.items()) if any(row[1]))
    return [
        _usage(start if query.step else None, dict(zip(dimensions, key, strict=True)), Amounts(*amounts))
        for (start, key), amounts in rows
    ]


def _owned(table: Table, namespace: str, query: RunQuery | UsageQuery) -> list[ColumnElement[bool]]:
    wanted = {"namespace": namespace or None, "user": query.user}
    where = [table.c[name] == value for name, value in wanted.items() if value is not None]
    if query.team is not None:
        where.append(table.c.team.in_(query.subtree.split(",") if query.subtree else [query.team]))
    return where


def _check_team(connection: Connection, namespace: str, query: RunQuery | UsageQuery) -> None:
    """A misspelt team must not look like one that used nothing. A deleted one is still known by its runs."""
    if not query.team or query.subtree != "":
        return
    ever = select(RUNS.c.id).where(*_owned(RUNS, namespace, RunQuery(team=query.team))).limit(1)
    if not connection.scalar(ever):
        runs = f"no run in namespace {namespace}" if namespace else "no run in history"
        raise BadInput(f"{quoted(query.team)} is not a virtual cluster, and {runs} has that team; see `berth status`")


def _overlapping(
    column: ColumnElement[Any], since: float, until: float, *where: ColumnElement[bool], open_too: bool = False
) -> Select[Any]:
    """Of the runs that have ended and reach into the period. Each length is one short range of an index."""
    before = select(RUNS.c.id).where(RUNS.c.started < until)
    ranges = [
        before.where(RUNS.c.length_class == number, RUNS.c.started >= since - longest, RUNS.c.ended >= since)
        for number, longest in enumerate(LENGTHS)
    ]
    if open_too:
        ranges.append(before.where(RUNS.c.length_class == OPEN))
    return select(column).where(RUNS.c.id.in_(union_all(*ranges)), *where)


def _divided(since: float, until: float, periods: tuple[int, ...]) -> Iterator[tuple[int, float, float]]:
    """The time in stretches of whole periods, the longest that fit. What is left over has the period 0."""
    if since >= until:
        return
    if not periods:
        yield 0, since, until
        return
    period, shorter = periods[0], periods[1:]
    start, end = ceil(since / period) * period, floor(until / period) * period
    if start >= end:
        yield from _divided(since, until, shorter)
    else:
        yield period, start, end
        yield from _divided(since, start, shorter)
        yield from _divided(end, until, shorter)


def _origin(query: UsageQuery) -> int:
    """Steps are counted from the hour in which `since` lies, so that days can begin at a local midnight."""
    return int(query.since.timestamp() // HOUR * HOUR) if query.step and query.since else 0


def _usage(start: int | None, key: dict[Dimension, str], amounts: Amounts) -> Usage:
    usage = Usage(
        device_hours=hours(amounts.device_ms / 1000),
        evicted_device_hours=hours(amounts.evicted_device_ms / 1000),
        runs=amounts.runs,
        mean_wait_seconds=round(amounts.wait_ms / 1000 / amounts.runs, 1) if amounts.runs else None,
    )
    for name, value in key.items():
        setattr(usage, name, value or None)
    if start is not None:
        usage.start = moment(start)
    return usage


def _displacer(connection: Connection, run: GangRun, namespace: str) -> Displacer | None:
    if not (run.end and (eviction := run.end.eviction) and eviction.series):
        return None
    named = select(RUNS.c.namespace, RUNS.c.name).where(RUNS.c.series == eviction.series).limit(1)
    found = connection.execute(named).first()
    return Displacer(eviction.team or None, *(found if found and namespace in ("", found.namespace) else ()))


def _read_token(token: str) -> tuple[float, str]:
    started, _, key = token.partition("/")
    try:
        if isfinite(float(started)):
            return float(started), key
    except ValueError:
        pass
    raise BadInput(f"{quoted(token)} is not from an earlier answer; list again without `continue`")
