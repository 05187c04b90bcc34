"""Undo for the engine's trials."""

from collections.abc import Callable


class Journal:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._depth = 0

    def record(self, undo: Callable[[], object]) -> None:
        if self._depth:
            self._undo.append(undo)

    def trial(self) -> "Trial":
        return Trial(self)

    def begin(self) -> int:
        self._depth += 1
        return len(self._undo)

    def end(self, mark: int, keep: bool) -> None:
        while not keep and len(self._undo) > mark:
            self._undo.pop()()
        self._depth -= 1
        if not self._depth:
            self._undo.clear()


class Trial:
    """Whatever is changed inside is undone at the end, unless it is kept. Trials nest."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._kept = False

    def keep(self) -> None:
        self._kept = True

    def __enter__(self) -> "Trial":
        self._mark = self._journal.begin()
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.end(self._mark, self._kept)
