"""A trace with a column for each field: Berth's own, and Philly, Helios and openb as they are published."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from itertools import repeat
from math import ceil
from typing import Any

from berth.model.errors import BadInput, quoted
from berth.model.quantity import GIB, MIB
from berth.simulate.columns import DAY, Column, name
from berth.simulate.job import MAX_BYTES, MAX_GPUS, MAX_MILLICORES, MAX_PRIORITY, TraceJob, from_first_submit
from berth.simulate.table import Table
from berth.translate.workloads.spec.annotations import parse_types

_TIMES = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1),
    **dict.fromkeys(("min", "mins", "minutes"), 60),
    **dict.fromkeys(("h", "hours"), 3600),
    **dict.fromkeys(("d", "days"), DAY),
    "ms": 1e-3,
    "us": 1e-6,
}
_SIZES = {"bytes": 1, "mb": 10**6, "mib": MIB, "mi": MIB, "gb": 10**9, "gib": GIB, "gi": GIB}


def _spellings(words: str, plain: float | None = None, units: Mapping[str, float] = {}) -> dict[str, float | None]:
    """Headers without their underscores, and the unit that each implies."""
    return {word + suffix: unit for word in words.split() for suffix, unit in {"": plain, **units}.items()}


_FIELDS = {
    "id": _spellings("id jobid job jobname name"),
    "tenant": _spellings("tenant virtualcluster vc team cluster account"),
    "submit": _spellings("submit submittime submitted submittedat submissiontime arrival timestamp", None, _TIMES),
    "duration": _spellings("duration runtime elapsed", None, _TIMES),
    "gpus": _spellings("gpus gpu numgpus numgpu ngpus gpucount gpunum numchips"),
    "priority": _spellings("priority"),
    "gpu_type": _spellings("gputype gputypes gpumodel gpuspec chiptype"),
    "gpu_memory": _spellings("gpumemory gpumem", None, _SIZES),
    "cpu": _spellings("cpu cpus numcpus cores ncpus vcpu vcpus cpucount cpunum", 1000, {"cores": 1000, "milli": 1}),
    "memory": _spellings("memory mem ram", None, _SIZES),
    "user": _spellings("user username"),
    "max_runtime": _spellings("maxruntime timelimit", None, _TIMES),
}
REQUIRED = ("id", "submit", "duration", "gpus")
_FIELD_OF = {spelling: field for field, spellings in _FIELDS.items() for spelling in spellings}

_FILLERS = frozenset({"req", "request", "requests", "requested", "alloc", "allocated", "total", "nvidia", "com"})
"""Words that leave a resource's column the same, as in `requested_cpus`."""
_RESOURCE = re.compile(
    r"[gct]pu|mem(?!ber|o\b)|(?:\b|_|v)ram|(?<!s)core|chip|device|accel|[gt]res(?:\b|_)|node|disk|storage"
)

_PHILLY = {"timestamp", "duration", "num_gpus", "cluster"}
_HELIOS = {"job_id", "submit_time", "num_chips", "duration_s"}
_OPENB = {"name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"}


def is_known(column: str) -> bool:
    return _bare(column) in _FIELD_OF


def is_openb(table: Table) -> bool:
    return set(table.header) >= _OPENB


def read_fields(table: Table, header_line: int, notes: list[str]) -> list[TraceJob]:
    columns = set(table.header)
    found = _find_fields(table)
    philly = columns >= _PHILLY and "id" not in found
    required = REQUIRED[1:] if philly else REQUIRED
    if missing := [field for field in required if field not in found]:
        is_slurms = table.delimiter == "|" and "jobid" in columns
        fix = (
            "give sacct --format=JobID,Account,Submit,Elapsed,AllocTRES"
            if is_slurms
            else f"it needs {','.join(REQUIRED)}"
        )
        raise BadInput(f"row {header_line}: the header has no column for {', '.join(missing)}; {fix}")
    submit, duration = found["submit"], found["duration"]
    if _unit(submit) == DAY and not _unit(duration):
        duration.refuse_days()
    note_unread(columns - {column.name for column in found.values()} - ({"gpu_time"} if philly else set()), notes)
    jobs = _jobs(
        found["id"].unique_names() if "id" in found else map(str, range(1, len(table.rows) + 1)),
        found["tenant"].read(name, "") if "tenant" in found else repeat(""),
        submit.dates() if philly else submit.moments(1e-6 if columns >= _HELIOS else _unit(submit)),
        duration.seconds(_unit(duration) or 1),
        found["gpus"].counts(MAX_GPUS),
        found["priority"].counts(MAX_PRIORITY, 0, -MAX_PRIORITY - 1) if "priority" in found else repeat(0),
        _gpu_types(found.get("gpu_type")),
        _amounts(found.get("gpu_memory"), "memory"),
        _amounts(found.get("cpu"), "cpu"),
        _amounts(found.get("memory"), "memory"),
        found["user"].read(name, "") if "user" in found else repeat(""),
        _time_limits(found.get("max_runtime")),
    )
    return from_first_submit(jobs) if philly or submit.has_dates else jobs


def note_unread(columns: Iterable[str], notes: list[str]) -> None:
    """Of the columns that were not read, those that look like resources."""
    if resources := sorted(filter(_RESOURCE.search, columns)):
        notes.append(
            f"these columns are not read, though they look like resources: {', '.join(map(quoted, resources))}"
        )


def read_openb(table: Table, card: int) -> list[TraceJob]:
    """Some of its lists have no times. A pod that never started is taken to last from its creation to its deletion."""
    columns = {column: Column(table, column) for column in table.header if column}
    submits = durations = [0.0] * len(table.rows)
    if {"creation_time", "deletion_time", "scheduled_time"} <= columns.keys():
        submits = columns["creation_time"].seconds()
        starts = map(max, submits, columns["scheduled_time"].seconds(default=0.0))
        durations = [
            max(0.0, end - start) for start, end in zip(starts, columns["deletion_time"].seconds(), strict=True)
        ]
    return _jobs(
        columns["name"].unique_names(),
        repeat(""),
        submits,
        durations,
        columns["num_gpu"].counts(MAX_GPUS),
        repeat(0),
        _gpu_types(columns.get("gpu_spec")),
        [card * milli // 1000 if milli < 1000 else 0 for milli in columns["gpu_milli"].counts(1000)],
        _amounts(columns["cpu_milli"], "cpu"),
        _amounts(columns["memory_mib"], "memory"),
    )


def _jobs(*fields: Iterable[Any]) -> list[TraceJob]:
    jobs = (TraceJob(*row) for row in zip(*fields, strict=False))
    # As on a pod, GPU memory alone asks for a share of one card.
    return [job._replace(gpus=1) if job.gpu_memory and not job.gpus else job for job in jobs]


def _find_fields(table: Table) -> dict[str, Column]:
    """Where a field has several columns, as with `id` and `name`, the earlier spelling counts."""
    by_spelling = {_bare(column): column for column in sorted(table.header, key=len, reverse=True)}
    found = {}
    for field, spellings in _FIELDS.items():
        if column := next((by_spelling[each] for each in spellings if each in by_spelling), None):
            found[field] = Column(table, column)
    for column in table.header:  # Other columns are ignored, and a misspelt one would be ignored with them.
        meant = get_close_matches(column[:80], _FIELDS.keys() - found.keys(), n=1, cutoff=0.85)
        if meant and _bare(column) not in _FIELD_OF:
            raise BadInput(f"the column {quoted(column)} is unknown; did you mean {meant[0]!r}? If not, rename it")
    return found


def _bare(column: str) -> str:
    return "".join(word for word in column.split("_") if word not in _FILLERS)


def _unit(column: Column) -> float | None:
    return _FIELDS[_FIELD_OF[_bare(column.name)]][_bare(column.name)]


def _time_limits(column: Column | None) -> Iterable[int]:
    return map(ceil, column.seconds(_unit(column) or 1, default=0.0)) if column else repeat(0)


def _gpu_types(column: Column | None) -> Iterable[tuple[str, ...]]:
    def types(text: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(parse_types(re.sub(r"[|;]", ",", text))))

    return column.read(types, ()) if column else repeat(())


def _amounts(column: Column | None, resource: str) -> Iterable[int]:
    if column is None:
        return repeat(0)
    unit = _unit(column)
    return column.amounts(resource, int(unit) if unit else None, MAX_MILLICORES if resource == "cpu" else MAX_BYTES)
