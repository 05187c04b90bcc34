"""Tables in the manner of kubectl's."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

from rich.table import Column, Table
from rich.text import Text

from berth.translate.objects.core import seconds as seconds_of
from berth.views.escaping import on_one_line


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    columns = (Column(heading, overflow="fold") for heading in headings)
    result = Table(*columns, box=None, pad_edge=False, padding=(0, 3, 0, 0), header_style="bold")
    for row in rows:
        result.add_row(*(Text(on_one_line(cell)) for cell in row))
    return result


def age(seconds: float) -> str:
    """A small number gets a second unit, as from kubectl, since 2h is far from 2h58m."""
    for (unit, length), (next_unit, next_length) in pairwise((("d", 86400), ("h", 3600), ("m", 60), ("s", 1))):
        whole, rest = divmod(int(seconds), length)
        if whole >= 2:
            more = rest // next_length if whole < 10 else 0
            return f"{whole}{unit}{more}{next_unit}" if more else f"{whole}{unit}"
    return f"{max(0, seconds):.0f}s"


def from_now(time: str, now: float) -> str:
    """`time` is in RFC 3339."""
    left = seconds_of(time) - now
    return f"in {age(left)}" if left > 0 else "any moment"
