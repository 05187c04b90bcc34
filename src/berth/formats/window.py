"""A text that arrives in pieces, of which only the part being parsed is in memory."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import TypeAlias

Text: TypeAlias = str | Iterable[str]
"""Whole, or in pieces. A piece ends with a line, unless that line is very long."""


def peek(text: Text) -> tuple[str, Iterator[str]]:
    """The first piece, and all of them."""
    pieces = iter([text] if isinstance(text, str) else text)
    first = next(pieces, "")
    return first, chain([first], pieces)


class Window:
    """It holds UTF-8, and offsets are in bytes from the start of the text, which is how parsers count."""

    def __init__(self, text: Text) -> None:
        _, self._pieces = peek(text)
        self.data = b""
        self.start = 0
        """The offset of `data`."""
        self._lines = self._columns = 0
        """How many come before `data`."""

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def advance(self, keep_from: int) -> bool:
        """Forget what is before an offset, and read on. At the end of the text, returns False and forgets nothing."""
        kept, more, size = self.data[max(0, keep_from - self.start) :], [], 0
        # At least doubling keeps the time linear for a parser that starts a long value again after each advance.
        while size <= len(kept) and (piece := next(self._pieces, None)) is not None:
            more.append(piece.encode())
            size += len(more[-1])
        if size:
            start = self.end - len(kept)
            self._lines, self._columns = self._before(start)
            self.data, self.start = b"".join([kept, *more]), start
        return size > 0

    def since(self, offset: int) -> memoryview:
        return memoryview(self.data)[offset - self.start :]

    def rest(self, offset: int) -> Iterator[str]:
        """The text from an offset on. Empty lines stand for those before it, so that lines keep their numbers."""
        return chain(["\n" * self._before(offset)[0], str(self.since(offset), "utf-8")], self._pieces)

    def place(self, offset: int) -> str:
        lines, columns = self._before(offset)
        return f"line {lines + 1}, column {columns + 1}"

    def line(self, number: int) -> str:
        """Counting from 0. It is empty if it has been forgotten."""
        lines = self.data.split(b"\n")
        return lines[number - self._lines].decode(errors="ignore") if 0 <= number - self._lines < len(lines) else ""

    def _before(self, offset: int) -> tuple[int, int]:
        stop = max(0, offset - self.start)
        lines, last = self.data.count(b"\n", 0, stop), self.data[self.data.rfind(b"\n", 0, stop) + 1 : stop]
        return self._lines + lines, (0 if lines else self._columns) + len(last.decode(errors="ignore"))
