"""Slurm's accounting, as `sacct -P` prints it."""

import re
from collections.abc import Sequence
from itertools import repeat
from math import ceil, nan
from typing import NamedTuple

from berth.model.errors import BadInput, quoted
from berth.simulate.columns import MAX_SECONDS, Column, name
from berth.simulate.job import MAX_BYTES, MAX_GPUS, MAX_MILLICORES, TraceJob
from berth.simulate.table import Row, Table
from berth.simulate.traces.fields import note_unread
from berth.simulate.traces.runs import RecordedRun, jobs_of, lengths, without

_IDS, _RESOURCES = ("jobid", "jobidraw"), ("alloctres", "reqtres")
_TIMES = ("submit", "eligible", "start", "end")
COLUMNS = frozenset({*_IDS, *_RESOURCES, *_TIMES, "account", "user", "elapsed", "elapsedraw", "state", "nnodes"})

_NO_TIME = ("Unknown", "None")
_NO_LIMIT = ("UNLIMITED", "PARTITION_LIMIT", "INVALID")
_INTERRUPTED = ("PREEMPTED", "REQUEUED", "NODE_FAIL")
_NOT_REQUESTS = ("billing", "energy", "vmem", "pages", "fs/disk", "gres/gpumem", "gres/gpuutil")
"""Slurm measures or prices these."""
_CLOCK = re.compile(r"(?:([0-9]{1,5})-)?(?:([0-9]{1,6}):)?([0-5]?[0-9]):([0-5][0-9])(?:\.[0-9]+)?")
_TRES = re.compile(r"([^=]+)=([0-9]{1,20}(?:\.[0-9]+)?)([KMGTP]?)")


class _Tres(NamedTuple):
    """Slurm's trackable resources, for a whole job."""

    gpus: int = 0
    gpu_types: tuple[str, ...] = ()
    cpu: int = 0
    memory: int = 0
    nodes: int = 0
    others: tuple[str, ...] = ()


def is_sacct(table: Table) -> bool:
    return not set(_RESOURCES).isdisjoint(table.header)


def read_sacct(table: Table, notes: list[str]) -> list[TraceJob]:
    header = set(table.header)
    needs = {"JobID": _IDS, "Submit": ("submit", "eligible"), "Elapsed": ("elapsed", "elapsedraw", "end")}
    if missing := [field for field, columns in needs.items() if header.isdisjoint(columns)]:
        raise BadInput(f"the header has no column for {', '.join(missing)}; add that to sacct's --format")
    table = _jobs_that_ran(table, notes)

    def column(*names: str) -> Column | None:
        return next((Column(table, each) for each in names if each in header), None)

    def texts(*names: str) -> list[str]:
        return found.read(name, "") if (found := column(*names)) else [""] * len(table.rows)

    allocated, asked = (
        found.read(_tres, _Tres()) if (found := column(each)) else None for each in ("alloctres", "reqtres")
    )
    held = [
        got if any(got) else ask for got, ask in zip(allocated or asked or (), asked or allocated or (), strict=True)
    ]
    nodes = found.counts(MAX_GPUS, 0) if (found := column("nnodes")) and not any(t.nodes for t in held) else repeat(0)
    # Where both are given, only the request says whether the job needed that type.
    types = [tres.gpu_types for tres in asked or held]
    submits = Column(table, "eligible" if "eligible" in header else "submit").timestamps()
    ids, accounts, users = texts(*_IDS), texts("account"), texts("user")
    durations, limits, states = _durations(table, notes), _limits(table), texts("state")
    runs = []
    for row, (tres, count) in enumerate(zip(held, nodes, strict=False)):
        job = TraceJob(
            ids[row],
            accounts[row],
            submits[row],
            durations[row],
            tres.gpus,
            gpu_types=types[row],
            cpu=tres.cpu,
            memory=tres.memory,
            user=users[row],
            max_runtime=limits[row],
            pods=tres.nodes or count,
            recorded=True,
        )
        runs.append(RecordedRun(job, job.id, states[row].startswith(_INTERRUPTED)))
    _note_omissions(table, held, states, notes)
    return jobs_of(runs, notes)


def _jobs_that_ran(table: Table, notes: list[str]) -> Table:
    """With Slurm's words for no time and no limit as empty cells."""
    rows = []
    id_column = next(each for each in _IDS if each in table.header)
    for number, cells in table.rows:
        job = dict(zip(table.header, cells, strict=False))
        if "." not in job[id_column]:  # A step, such as 123.batch, is a part of its job.
            job |= {each: "" for each in _TIMES if job.get(each) in _NO_TIME}
            job |= {each: "" for each in ("timelimit", "timelimitraw") if job.get(each, "").upper() in _NO_LIMIT}
            if job.get("eligible") == "":
                job["eligible"] = job.get("submit", "")
            rows.append((Row(number, [job[each] for each in table.header]), _never_started(job)))
    if not rows:
        raise BadInput("this has only steps of jobs; run sacct again with -X")
    jobs = table._replace(rows=[row for row, _ in rows])
    return without(jobs, [waited for _, waited in rows], "jobs that never started", notes)


def _never_started(job: dict[str, str]) -> bool:
    if job.get("start") == "" or job.get("state", "").startswith("PENDING"):
        return True
    return job.get("alloctres") == "" and not job.get("elapsed", job.get("elapsedraw", "")).strip("0:")


def _durations(table: Table, notes: list[str]) -> list[float]:
    if "elapsedraw" in table.header:
        return Column(table, "elapsedraw").seconds()
    if "elapsed" in table.header:
        return Column(table, "elapsed").read(_length)
    if "start" not in table.header:
        raise BadInput("the header has End but no Start; add Elapsed to sacct's --format")
    return lengths(table, Column(table, "start").timestamps(), Column(table, "end").timestamps(default=nan), notes)


def _limits(table: Table) -> list[int]:
    if "timelimitraw" in table.header:
        return [60 * minutes for minutes in Column(table, "timelimitraw").counts(MAX_SECONDS // 60, 0)]
    if "timelimit" in table.header:
        return list(map(ceil, Column(table, "timelimit").read(_length, 0.0)))
    return [0] * len(table.rows)


def _length(text: str) -> float:
    if not (clock := _CLOCK.fullmatch(text)):
        raise BadInput(f"{quoted(text)} is not a time as sacct prints it; write it like 1-02:30:00")
    days, hours, minutes, seconds = (int(part or 0) for part in clock.groups())
    return min(((days * 24 + hours) * 60 + minutes) * 60 + seconds, MAX_SECONDS)


def _tres(text: str) -> _Tres:
    amounts = {}
    for part in text.split(","):
        if not (found := _TRES.fullmatch(part.strip())):
            raise BadInput(f"{quoted(part)} is not a resource as sacct prints it; write it like gres/gpu=8")
        key, number, unit = found.groups()
        amounts[name(key)] = round(float(number) * 1024 ** " KMGTP".index(unit or ("M" if key == "mem" else " ")))
    typed = {key.removeprefix("gres/gpu:"): count for key, count in amounts.items() if key.startswith("gres/gpu:")}
    # The untyped count includes the typed ones.
    gpus, cpus, memory, nodes = (amounts.pop(key, 0) for key in ("gres/gpu", "cpu", "mem", "node"))
    others = (key for key in amounts if key not in _NOT_REQUESTS and not key.startswith("gres/gpu:"))
    tres = _Tres(gpus or sum(typed.values()), tuple(filter(None, typed)), 1000 * cpus, memory, nodes, tuple(others))
    if max(tres.gpus, nodes) > MAX_GPUS or tres.cpu > MAX_MILLICORES or memory > MAX_BYTES:
        raise BadInput(f"{quoted(text)} is more than any cluster has; check its units")
    return tres


def _note_omissions(table: Table, held: Sequence[_Tres], states: Sequence[str], notes: list[str]) -> None:
    if not any(tres.gpus for tres in held):
        notes.append("no job has a GPU; Slurm records them only if AccountingStorageTRES names gres/gpu")
    if others := sorted({key for tres in held for key in tres.others}):
        notes.append(f"these resources are not replayed: {', '.join(map(quoted, others[:10]))}")
    if (running := states.count("RUNNING")) and not {"elapsed", "elapsedraw"}.isdisjoint(table.header):
        notes.append(f"jobs that were still running are replayed for as long as they had run: {running:,}")
    if unused := [column for column in ("partition", "qos", "priority") if column in table.header]:
        notes.append(f"every job has one priority and may use any node, whatever its {' or '.join(unused)}")
    note_unread(set(table.header) - COLUMNS, notes)
