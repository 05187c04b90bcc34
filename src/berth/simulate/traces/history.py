"""What `berth history -o csv` prints."""

from math import ceil, nan

from berth.simulate.columns import MAX_SECONDS, Column, name
from berth.simulate.job import MAX_BYTES, MAX_GPUS, MAX_MILLICORES, MAX_PRIORITY, TraceJob
from berth.simulate.table import Table
from berth.simulate.traces.fields import note_unread
from berth.simulate.traces.runs import RecordedRun, jobs_of, lengths, without
from berth.translate.history.pod_runs import OWN_FAULTS
from berth.translate.nodes.vendors import TPU

_REQUIRED = {"name", "devices", "submitted", "started", "ended"}
_KNOWN = {*_REQUIRED, "cpu", "memory", "nodes", "devicehours"}


def is_history(table: Table) -> bool:
    return set(table.header) >= _REQUIRED


def read_history(table: Table, card: int, notes: list[str]) -> list[TraceJob]:
    def texts(column: str) -> list[str]:
        return Column(table, column).read(_text, "") if column in table.header else [""] * len(table.rows)

    def counts(column: str, most: int, least: int = 0) -> list[int]:
        return Column(table, column).counts(most, 0, least) if column in table.header else [0] * len(table.rows)

    def amounts(column: str, unit: int, most: int) -> list[int]:
        return Column(table, column).amounts(column, unit, most) if column in table.header else [0] * len(table.rows)

    table = without(table, [each.startswith(TPU.name) for each in texts("type")], "runs on TPUs", notes)
    # A retry, or a sweep's later index, could not have started before its pods were created.
    submits = Column(table, "queued" if "queued" in table.header else "submitted").timestamps()
    starts, ends = Column(table, "started").timestamps(), Column(table, "ended").timestamps(default=nan)
    durations, devices = lengths(table, starts, ends, notes), Column(table, "devices").numbers(MAX_GPUS)
    ids = ["/".join(filter(None, parts)) for parts in zip(texts("namespace"), texts("name"), strict=True)]
    keys = zip(ids, texts("uid"), texts("gang"), strict=True)
    teams, users, types, outcomes, causes = map(texts, ("team", "user", "type", "outcome", "cause"))
    cpu, memory = amounts("cpu", 1000, MAX_MILLICORES), amounts("memory", 1, MAX_BYTES)
    pods, limits = counts("pods", MAX_GPUS), counts("maxruntime", MAX_SECONDS)
    priorities = counts("priority", MAX_PRIORITY, -MAX_PRIORITY - 1)
    runs = []
    for row, key in enumerate(keys):
        shares = not devices[row].is_integer()
        gpus = max(ceil(devices[row]), pods[row]) if shares else int(devices[row])
        job = TraceJob(
            ids[row],
            teams[row],
            submits[row],
            durations[row],
            gpus,
            priorities[row],
            tuple(filter(None, map(str.strip, types[row].split(",")))),
            int(card * devices[row] / gpus) if shares else 0,
            cpu[row],
            memory[row],
            users[row],
            limits[row],
            pods[row],
            recorded=True,
        )
        runs.append(RecordedRun(job, key, outcomes[row] == "evicted" and causes[row] not in OWN_FAULTS))
    note_unread(set(table.header) - _KNOWN, notes)
    return jobs_of(runs, notes)


def _text(cell: str) -> str:
    """The export puts an apostrophe before whatever a spreadsheet would take for a formula."""
    return name(cell.removeprefix("'"))
