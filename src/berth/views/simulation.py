"""A replay in the terminal: its progress, then its table."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text


@contextmanager
def progress(jobs: int, screen: Console) -> Iterator[Callable[[], object]]:
    """Gives the function to call as each job is done. Only a terminal shows anything."""
    if not screen.file.isatty():
        yield lambda: None
        return
    columns = TextColumn("Replaying"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*columns, console=screen, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=jobs)
        yield lambda: bar.advance(task)


def draw_table(headline: str, rows: Sequence[Sequence[str]]) -> Iterator[Text]:
    """The first row is the header and the last is the total. No cell is cut short, however narrow the screen."""
    yield Text(headline + "\n")
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for number, (name, *figures) in enumerate(rows):
        cells = [name + " " * (widths[0] - cell_len(name)), *map(str.rjust, figures, widths[1:])]
        yield Text("  ".join(cells), "bold" if number in (0, len(rows) - 1) else "")
    yield Text("\nA job's excess is its wait less its wait on its tenant's private cluster.", "dim")
