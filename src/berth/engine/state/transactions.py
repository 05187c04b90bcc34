"""Changes to the engine's state that are undone unless they are committed."""

from collections.abc import Callable

from berth.engine.state.change_log import ChangeLog


class UndoLog:
    def __init__(self, changes: ChangeLog) -> None:
        self._changes = changes
        self._steps: list[Callable[[], object]] = []
        self._depth = 0

    def record(self, undo: Callable[[], object]) -> None:
        """Say how to undo a change that is about to be made."""
        if self._depth:
            self._steps.append(undo)
        else:
            self._changes.trim()

    def begin(self) -> tuple[int, int]:
        self._depth += 1
        return len(self._steps), len(self._changes)

    def end(self, mark: tuple[int, int], commit: bool) -> None:
        steps, changes = mark
        if not commit and len(self._steps) > steps:
            while len(self._steps) > steps:
                self._steps.pop()()
            self._changes.rewind(changes)
        self._depth -= 1
        if not self._depth:
            self._steps.clear()
            self._changes.trim()


class Transaction:
    """A context whose changes are undone at its end, unless `commit` was called. Transactions nest."""

    def __init__(self, log: UndoLog) -> None:
        self._log = log
        self._committed = False

    def commit(self) -> None:
        self._committed = True

    def __enter__(self) -> "Transaction":
        self._mark = self._log.begin()
        return self

    def __exit__(self, *_: object) -> None:
        self._log.end(self._mark, self._committed)
