"""A table of text, however a spreadsheet or a person saved it."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from berth.model.errors import BadInput, quoted

MAX_ROWS = 2_000_000
MAX_PREAMBLE = 100
"""Lines of titles and comments above the header."""

_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 10_000


class Row(NamedTuple):
    number: int
    """Its line in the file."""
    cells: list[str]


class Table(NamedTuple):
    header: list[str]
    """In lower case, with words joined by underscores."""
    rows: list[Row]
    """Each is as wide as the header."""
    delimiter: str


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str


def find_header(text: str, is_known: Callable[[str], bool]) -> Header | None:
    """The early line, and the delimiter, that give the most known columns."""
    best, most = None, 1.0
    for number, line in enumerate(islice(_lines(text), MAX_PREAMBLE), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True), [])
            names = list(map(_column_name, cells))
            # A comment may describe the columns, so it counts only if nothing else does as well.
            known = len(set(filter(is_known, names))) - 0.5 * line.startswith("#")
            if known > most:
                best, most = Header(number, names, delimiter), known
    return best


def read_table(text: str, header: Header) -> Table:
    width = len(header.names)
    rows: list[Row] = []
    for row in _rows(text, header):
        cells = row.cells
        if not any(cells) or _is_comment(cells, width) or _repeats(cells, header.names):
            continue
        if _column_name(cells[0]) in ("total", "totals", "sum", "grand_total") and "" in cells[1:width]:
            raise BadInput(f"row {row.number}: this looks like a row of totals; remove it, or fill in every cell")
        if any(cells[width:]):
            raise BadInput(
                f"row {row.number}: it has {len(cells)} cells, but the header has {width}; "
                f"put quotes round any value that holds {quoted(header.delimiter)}"
            )
        if len(rows) == MAX_ROWS:
            raise BadInput(f"row {row.number}: this is past the limit of {MAX_ROWS:,} rows; give fewer at a time")
        cells += [""] * (width - len(cells))
        rows.append(row)
    return Table(header.names, rows, header.delimiter)


def _lines(text: str) -> Iterator[str]:
    return io.StringIO(text.lstrip("\ufeff"), newline=None)


def _rows(text: str, header: Header) -> Iterator[Row]:
    # Comments may hold stray quotes. They are blanked, not dropped, to keep the line numbers.
    lines = ("" if line.startswith(("# ", "```")) else line for line in islice(_lines(text), header.line, None))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    number = header.line + 1
    try:
        for cells in reader:
            yield Row(number, [cell.strip() for cell in cells])
            number = header.line + reader.line_num + 1
    except csv.Error:
        raise BadInput(f"row {number}: a quoted cell does not end where it should; check its quotes") from None


def _column_name(cell: str) -> str:
    return "_".join(re.findall(r"[^\W_]+", cell.lower()))


def _is_comment(cells: list[str], width: int) -> bool:
    """`#12` at the start of a full row is a name."""
    return cells[0].startswith("#") and (len(cells) < width or not cells[0][1:2].isalnum())


def _repeats(cells: list[str], names: list[str]) -> bool:
    """Files that were joined end to end bring their headers along."""
    return _column_name(cells[0]) == names[0] and list(map(_column_name, cells)) == names
