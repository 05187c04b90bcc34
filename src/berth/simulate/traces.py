"""Traces of jobs: Berth's own columns, and Philly, Helios and openb as they are published."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from itertools import repeat

from berth.model.errors import BadInput, quoted
from berth.model.quantity import GIB, MIB
from berth.simulate.columns import Column, name
from berth.simulate.job import TraceJob
from berth.simulate.openb import CARD
from berth.simulate.table import MAX_PREAMBLE, Table, find_header, read_table
from berth.translate.workloads.spec.annotations import parse_types

MAX_GPUS = 1_000_000
MAX_PRIORITY = 2**31 - 1
MAX_MILLICORES = 10**11
MAX_BYTES = 2**60

_TIMES = {
    **dict.fromkeys(("s", "sec", "secs", "seconds"), 1),
    **dict.fromkeys(("min", "mins", "minutes"), 60),
    **dict.fromkeys(("h", "hours"), 3600),
    "ms": 1e-3,
    "us": 1e-6,
}
_SIZES = {"bytes": 1, "mb": 10**6, "mib": MIB, "mi": MIB, "gb": 10**9, "gib": GIB, "gi": GIB}


def _spellings(words: str, plain: float | None = None, units: Mapping[str, float] = {}) -> dict[str, float | None]:
    """Headers without their underscores, and the unit that each implies."""
    return {word + suffix: unit for word in words.split() for suffix, unit in {"": plain, **units}.items()}


_FIELDS = {
    "id": _spellings("id jobid job jobname name"),
    "tenant": _spellings("tenant virtualcluster vc team cluster"),
    "submit": _spellings("submit submittime submitted submittedat submissiontime arrival timestamp", 1, _TIMES),
    "duration": _spellings("duration runtime elapsed", 1, _TIMES),
    "gpus": _spellings("gpus gpu numgpus numgpu ngpus gpucount gpunum numchips"),
    "priority": _spellings("priority"),
    "gpu_type": _spellings("gputype gputypes gpumodel gpuspec chiptype"),
    "gpu_memory": _spellings("gpumemory gpumem", None, _SIZES),
    "cpu": _spellings("cpu cpus numcpus cores", 1000, {"cores": 1000, "milli": 1}),
    "memory": _spellings("memory mem ram", None, _SIZES),
    "user": _spellings("user username"),
}
_REQUIRED = ("id", "tenant", "submit", "duration", "gpus")
_FIELD_OF = {spelling: field for field, spellings in _FIELDS.items() for spelling in spellings}

_PHILLY = {"timestamp", "duration", "num_gpus", "cluster"}
_HELIOS = {"job_id", "submit_time", "num_chips", "duration_s"}
_OPENB = {"name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli"}


def read_trace(text: str, card: int = CARD) -> list[TraceJob]:
    """The jobs, in the file's order. `card` is the size, in bytes, of which openb's shares are thousandths."""
    header = find_header(text, lambda column: _bare(column) in _FIELD_OF)
    if header is None:
        raise BadInput(f"there is no header in the first {MAX_PREAMBLE} lines; start with {','.join(_REQUIRED)}")
    table = read_table(text, header)
    if not table.rows:
        raise BadInput("there is a header but no job; add a row for each")
    columns = set(table.header)
    if columns >= _OPENB:
        return _openb(table, card)
    found = _find_fields(table)
    philly = columns >= _PHILLY and "id" not in found
    required = _REQUIRED[1:] if philly else _REQUIRED
    if missing := [field for field in required if field not in found]:
        raise BadInput(
            f"row {header.line}: the header has no column for {', '.join(missing)}; it needs {','.join(_REQUIRED)}"
        )
    submit, duration = found["submit"], found["duration"]
    return _jobs(
        found["id"].unique_names() if "id" in found else map(str, range(1, len(table.rows) + 1)),
        found["tenant"].read(name, ""),
        submit.dates() if philly else submit.moments(1e-6 if columns >= _HELIOS else _unit(submit) or 1),
        duration.seconds(_unit(duration) or 1),
        found["gpus"].counts(MAX_GPUS),
        found["priority"].counts(MAX_PRIORITY, 0, -MAX_PRIORITY - 1) if "priority" in found else repeat(0),
        _gpu_types(found.get("gpu_type")),
        _amounts(found.get("gpu_memory"), "memory"),
        _amounts(found.get("cpu"), "cpu"),
        _amounts(found.get("memory"), "memory"),
        found["user"].read(name, "") if "user" in found else repeat(""),
    )


def _openb(table: Table, card: int) -> list[TraceJob]:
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
        repeat(""),
    )


def _jobs(*fields: Iterable[object]) -> list[TraceJob]:
    jobs = map(TraceJob._make, zip(*fields, strict=False))
    # As on a pod, GPU memory alone asks for a share of one card.
    return [job._replace(gpus=1) if job.gpu_memory and not job.gpus else job for job in jobs]


def _find_fields(table: Table) -> dict[str, Column]:
    """Where a field has several columns, as with `id` and `name`, the earlier spelling counts."""
    by_spelling = {_bare(column): column for column in table.header}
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
    return column.replace("_", "")


def _unit(column: Column) -> float | None:
    return _FIELDS[_FIELD_OF[_bare(column.name)]][_bare(column.name)]


def _gpu_types(column: Column | None) -> Iterable[tuple[str, ...]]:
    def types(text: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(parse_types(re.sub(r"[|;]", ",", text))))

    return column.read(types, ()) if column else repeat(())


def _amounts(column: Column | None, resource: str) -> Iterable[int]:
    if column is None:
        return repeat(0)
    unit = _unit(column)
    return column.amounts(resource, int(unit) if unit else None, MAX_MILLICORES if resource == "cpu" else MAX_BYTES)
