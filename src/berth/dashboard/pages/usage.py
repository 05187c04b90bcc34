"""Device-hours over time, from history."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from math import ceil, floor, log10
from typing import NamedTuple

from berth.client.history import read_usage
from berth.dashboard.legend import Key, Legend
from berth.dashboard.rendering import date
from berth.dashboard.timeline import Timeline
from berth.dashboard.visit import Visit, attempt
from berth.kube.api import ApiError
from berth.model.quantity import format_duration, format_time
from berth.translate.history.reports import Usage, UsageQuery, moment
from berth.views.history import MEASURES, csv_lines

_HOUR, _DAY = 3600, 86400
_PERIODS = {"7d": (28, 6 * _HOUR), "24h": (24, _HOUR), "30d": (30, _DAY), "90d": (90, _DAY)}
"""The number of bars, and the seconds in each. The last bar is the one that has not ended."""

_LAST_MONTH = "last-month"

_DIMENSIONS = "team", "user", "type", "standing", "namespace"
_MEASURES = {"used": "device_hours", "lost": "evicted_device_hours"}
_MOST_SERIES = 8
_REST = Key("other", "…")


class Bar(NamedTuple):
    """In percent of the chart."""

    x: float
    y: float
    width: float
    height: float
    key: Key
    title: str


async def show(visit: Visit) -> dict[str, object]:
    query, measure = _query(visit), visit.choice("show", _MEASURES)
    assert query.since
    assert query.until
    axis = Timeline(query.since.timestamp(), query.until.timestamp())
    dates = "--since", format_time(axis.start), "--until", format_time(axis.end)
    flags = "--by", query.by, *dates, "--step", format_duration(query.step), *visit.scope_flags
    values = {
        "by": query.by,
        "dimensions": _DIMENSIONS,
        "period": _period(visit),
        "measure": measure,
        "step": format_duration(query.step),
        "command": visit.command("berth", "usage", *flags),
        "error": None,
    }
    if isinstance(answer := await attempt(read_usage(visit.api, visit.namespace, query), "the recorder"), ApiError):
        return values | {"error": answer}
    groups: dict[str, list[Usage]] = defaultdict(list)
    for row in answer.items:
        groups[getattr(row, query.by) or ""].append(row)
    totals = sorted(((name, _sum(rows)) for name, rows in groups.items()), key=lambda each: -each[1].device_hours)
    drawn = sorted(name for name, _ in totals[:_MOST_SERIES])
    legend = visit.legend if query.by == "team" else Legend()
    keys = {name: legend.key(name) for name in drawn}
    stacks = _stacks(groups, keys, _MEASURES[measure])
    scale = _scale(max((sum(stack.values()) for stack in stacks.values()), default=0))
    return values | {
        "problem": answer.problem,
        "total": _sum(answer.items),
        "page": visit.page(totals, 100),
        "keys": defaultdict(lambda: _REST, keys),
        "axis": axis,
        "scale": scale,
        "bars": list(_bars(axis, query.step, stacks, keys, scale[-1])),
    }


async def csv(visit: Visit) -> bytes:
    query = _query(visit)
    columns, answer = ["start", query.by, *MEASURES], await read_usage(visit.api, visit.namespace, query)
    return b"\n".join(filter(None, (",".join(columns).encode(), csv_lines(answer.items, columns)))) + b"\n"


def _period(visit: Visit) -> str:
    return visit.choice("period", (*_PERIODS, _LAST_MONTH))


def _query(visit: Visit) -> UsageQuery:
    by = visit.choice("by", _DIMENSIONS)
    if (period := _period(visit)) == _LAST_MONTH:
        until = moment(visit.now // _DAY * _DAY).replace(day=1)
        return UsageQuery((until - timedelta(days=1)).replace(day=1), until, by=by, step=_DAY)
    count, step = _PERIODS[period]
    end = (visit.now // step + 1) * step
    return UsageQuery(moment(end - count * step), moment(end), by=by, step=step)


def _sum(rows: Sequence[Usage]) -> Usage:
    runs, waited = sum(row.runs for row in rows), sum(row.runs * (row.mean_wait_seconds or 0) for row in rows)
    return Usage(
        device_hours=sum(row.device_hours for row in rows),
        evicted_device_hours=sum(row.evicted_device_hours for row in rows),
        runs=runs,
        mean_wait_seconds=waited / runs if runs else None,
    )


def _stacks(groups: dict[str, list[Usage]], keys: dict[str, Key], field: str) -> dict[float, dict[str | None, float]]:
    """By the start of each bar, its parts. Those that are not drawn on their own are None."""
    stacks: dict[float, dict[str | None, float]] = defaultdict(lambda: dict.fromkeys((*keys, None), 0))
    for name, rows in groups.items():
        for row in rows:
            assert isinstance(row.start, datetime)
            stacks[row.start.timestamp()][name if name in keys else None] += getattr(row, field)
    return stacks


def _scale(most: float) -> list[float]:
    """Round numbers, from 0 until past `most`."""
    least_step = max(most, 0.06) / 6
    unit = 10.0 ** floor(log10(least_step))
    step = next(unit * each for each in (1, 2, 5, 10) if unit * each >= least_step)
    return [step * number for number in range(max(1, ceil(most / step)) + 1)]


def _bars(
    axis: Timeline, step: int, stacks: dict[float, dict[str | None, float]], keys: dict[str, Key], top: float
) -> Iterator[Bar]:
    for start, stack in stacks.items():
        x, right, y = axis.x(start + 0.08 * step), axis.x(start + 0.92 * step), 100.0
        for name, hours in (each for each in stack.items() if each[1]):
            y -= (height := 100 * hours / top)
            title = f"{'the rest' if name is None else name or 'none'}: {hours:,.1f} hours from {date(start)}"
            key = _REST if name is None else keys[name]
            yield Bar(x, round(y, 2), round(right - x, 2), round(height, 2), key, title)
