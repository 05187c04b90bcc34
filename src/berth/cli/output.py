"""Standard output, for people and for programs.

A reader that leaves early, as `head` does, is no error: the rest is dropped and the exit status is kept.
Control characters are escaped in all text, whether it goes through `print` or a console. Only `print_line` is raw.
"""

import io
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any, TextIO, cast

import typer

from berth.views.escaping import EscapingStream, escaped, escaped_json, on_one_line

if TYPE_CHECKING:
    from rich.console import Console, RenderableType

_UNLIMITED = 10_000


class Output(StrEnum):
    TEXT = "text"
    JSON = "json"


OutputOption = Annotated[
    Output, typer.Option("--output", "-o", case_sensitive=False, help="Text for people or JSON for programs.")
]


@contextmanager
def escaping_controls() -> Iterator[None]:
    out, errors = (cast(TextIO, EscapingStream(each)) for each in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(errors):
        yield


def print_json(value: object) -> None:
    """One line of JSON, in UTF-8 whatever the locale."""
    import msgspec

    print_line(escaped_json(msgspec.json.encode(value)))


def print_yaml(documents: Iterable[object]) -> None:
    import yaml

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: object) -> bool:
            return True

    # Also quote the words that only kubectl would take for a flag or a number, such as n and 1e3.
    Dumper.add_implicit_resolver("!typed", re.compile(r"[yYnN]$|[-+]?\.?[0-9][0-9a-fA-FoOxX_.+-]*$"), None)
    print_line(yaml.dump_all(documents, Dumper=Dumper, sort_keys=False, width=120).removesuffix("\n").encode())


def print_line(line: bytes) -> bool:
    """False if nobody is reading any more."""
    try:
        sys.stdout.flush()
        sys.stdout.buffer.write(line + b"\n")
        sys.stdout.buffer.flush()
    except BrokenPipeError:
        _discard_output()
        return False
    return True


def note(text: str) -> None:
    print(f"berth: note: {on_one_line(text)}", file=sys.stderr)


def show(parts: Iterable["RenderableType"]) -> None:
    """As with kubectl, a row stays on one line for grep and awk, however narrow the screen."""
    screen = console()
    screen.width = _UNLIMITED
    for part in parts:
        screen.print(part)


def console(stderr: bool = False) -> "Console":
    """A console that never reads a string such as `[red]` as markup. Style with `rich.text.Text`."""
    from rich.console import Console
    from rich.segment import Segment

    class SafeConsole(Console):
        def render(self, *args: Any, **kwargs: Any) -> Iterator[Segment]:
            """Styles are still apart from the text here, so the console's own escape sequences are spared."""
            for each in super().render(*args, **kwargs):
                yield each if each.control else Segment(escaped(each.text), each.style)

        def on_broken_pipe(self) -> None:
            self.quiet = True
            _discard_output()

    stream = sys.stderr if stderr else sys.stdout
    raw = stream.raw if isinstance(stream, EscapingStream) else stream
    if isinstance(raw, io.TextIOWrapper) and not stderr:
        raw.reconfigure(errors="replace")
    return SafeConsole(file=raw, markup=False, emoji=False, highlight=False)


def _discard_output() -> None:
    # Python flushes standard output once more as it exits, and would report the broken pipe then.
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
