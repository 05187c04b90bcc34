"""Runs and usage, as tables for people and as CSV for spreadsheets."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from datetime import datetime

import msgspec
from rich.table import Table

from berth.translate.history.reports import Displacer, Run, Usage
from berth.views.tables import age, table

RUN_COLUMNS = [name for name in Run.__struct_encode_fields__ if name not in ("standings", "completions")]
MEASURES = "deviceHours", "evictedDeviceHours", "runs", "meanWaitSeconds"

_FORMULA = re.compile(r"\s*[=+\-@']")


def draw_runs(runs: Iterable[Run], now: float, *, namespaces: bool) -> Table:
    def row(run: Run) -> list[str]:
        return [
            *[run.namespace] * namespaces,
            run.gang or run.name,
            str(run.attempt),
            run.user or "-",
            f"{run.devices:g} x {run.type or 'unknown'}" if run.devices else "-",
            _time(run.started),
            age((run.started - run.queued).total_seconds()),
            age((run.ended.timestamp() if run.ended else now) - run.started.timestamp()),
            outcome_of(run),
        ]

    headings = ["NAME", "ATTEMPT", "USER", "DEVICES", "STARTED", "WAITED", "RAN", "OUTCOME"]
    return table(["NAMESPACE"] * namespaces + headings, map(row, runs))


def draw_usage(rows: Sequence[Usage], keys: Sequence[str]) -> Table:
    def key(value: datetime | str | None) -> str:
        return _time(value) if isinstance(value, datetime) else value or "-"

    def row(usage: Usage) -> list[str]:
        wait = "-" if usage.mean_wait_seconds is None else age(usage.mean_wait_seconds)
        amounts = f"{usage.device_hours:,.2f}", f"{usage.evicted_device_hours:,.2f}", f"{usage.runs:,}", wait
        return [*(key(getattr(usage, name)) for name in keys), *amounts]

    return table([*map(str.upper, keys), "DEVICE-HOURS", "EVICTED", "RUNS", "MEAN WAIT"], map(row, rows))


def csv_lines(items: Iterable[Run | Usage], columns: Sequence[str]) -> bytes:
    """With no newline at the end."""
    text = io.StringIO()
    rows = (msgspec.to_builtins(item) for item in items)
    csv.writer(text, lineterminator="\n").writerows([_cell(row[name]) for name in columns] for row in rows)
    return text.getvalue().removesuffix("\n").encode()


def _cell(value: object) -> object:
    if isinstance(value, dict):
        value = _who(Displacer(**value))
    elif isinstance(value, list):
        value = " ".join(value)
    # A spreadsheet would run a name such as =A1 as a formula. The apostrophe keeps it text.
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def outcome_of(run: Run) -> str:
    details = run.cause, f"for {_who(run.displaced_by)}" if run.displaced_by else None
    return f"{run.outcome}: {', '.join(filter(None, details))}".removesuffix(": ")


def _who(other: Displacer) -> str:
    if other.name:
        return f"{other.namespace}/{other.name}"
    return f"team {other.team}" if other.team else "another job"


def _time(moment: datetime) -> str:
    return f"{moment:%Y-%m-%dT%H:%M:%SZ}"
