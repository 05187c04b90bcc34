"""Standard output, for people and for programs.

A reader that leaves early, as `head` does, is no error: the rest is dropped and the exit status is kept.
"""

import io
import os
import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from rich.console import Console


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


OutputOption = Annotated[
    Output, typer.Option("--output", "-o", case_sensitive=False, help="Text for people or JSON for programs.")
]


def print_json(value: object) -> None:
    """One line of JSON, in UTF-8 whatever the locale."""
    import msgspec

    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(msgspec.json.encode(value) + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        _discard_output()


def console() -> "Console":
    """A console that never reads a string such as `[red]` as markup. Style with `rich.text.Text`."""
    from rich.console import Console

    class PipeSafeConsole(Console):
        def on_broken_pipe(self) -> None:
            self.quiet = True
            _discard_output()

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    return PipeSafeConsole(markup=False, emoji=False, highlight=False)


def _discard_output() -> None:
    # Python flushes standard output once more as it exits, and would report the broken pipe then.
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
