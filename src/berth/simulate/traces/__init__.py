"""Traces of jobs: Berth's own columns, its history, Slurm's accounting, and Philly, Helios and openb as published."""

import re

from berth.model.errors import BadInput
from berth.simulate.job import TraceJob
from berth.simulate.openb import CARD
from berth.simulate.table import MAX_PREAMBLE, find_header, read_table
from berth.simulate.traces import fields, history, sacct

_RULER = re.compile(r"^-{3,}(?: -{3,})+ *\r?$", re.MULTILINE)


def read_trace(text: str, card: int = CARD, notes: list[str] | None = None) -> list[TraceJob]:
    """The jobs, in the file's order. `card` is the size, in bytes, of which a share without one is a part."""
    notes = [] if notes is None else notes
    header = find_header(text, lambda column: fields.is_known(column) or _joined(column) in sacct.COLUMNS)
    if header is None:
        if _RULER.search(text, endpos=10_000):
            raise BadInput("sacct cuts values short in columns of fixed width; run it again with -P")
        raise BadInput(f"there is no header in the first {MAX_PREAMBLE} lines; start with {','.join(fields.REQUIRED)}")
    table = read_table(text, header)
    if not table.rows:
        raise BadInput("there is a header but no job; add a row for each")
    record = table._replace(header=list(map(_joined, table.header)))
    if sacct.is_sacct(record):
        return sacct.read_sacct(record, notes)
    if history.is_history(record):
        return history.read_history(record, card, notes)
    if fields.is_openb(table):
        return fields.read_openb(table, card)
    return fields.read_fields(table, header.line, notes)


def _joined(column: str) -> str:
    """So that `Alloc TRES` is `AllocTRES`."""
    return column.replace("_", "")
