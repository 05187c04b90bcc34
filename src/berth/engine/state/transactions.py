"""Undo for the engine's trials, and the news of which hosts have changed."""

from collections.abc import Callable

_LONGEST_LOG = 4096


class Journal:
    """Most trials are undone, and then they are news only to those who looked while the trial ran."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []
        self._depth = 0
        self._touched: list[str] = []
        self._watchers: list[Watcher] = []

    def record(self, undo: Callable[[], object]) -> None:
        if self._depth:
            self._undo.append(undo)

    def touch(self, host: str) -> None:
        """Say that something from which the host's rows are derived has changed."""
        self._touched.append(host)
        if not self._depth:
            self._trim()

    def watch(self) -> "Watcher":
        self._watchers.append(Watcher(self._touched))
        return self._watchers[-1]

    def unwatch(self, watcher: "Watcher") -> None:
        self._watchers.remove(watcher)

    def trial(self) -> "Trial":
        return Trial(self)

    def begin(self) -> tuple[int, int]:
        self._depth += 1
        return len(self._undo), len(self._touched)

    def end(self, mark: tuple[int, int], keep: bool) -> None:
        changes, touches = mark
        if not keep and len(self._undo) > changes:
            while len(self._undo) > changes:
                self._undo.pop()()
            for watcher in self._watchers:
                watcher.rewind(touches)
            del self._touched[touches:]
        self._depth -= 1
        if not self._depth:
            self._undo.clear()
            self._trim()

    def _trim(self) -> None:
        if len(self._touched) > _LONGEST_LOG:
            for watcher in self._watchers:
                watcher.restart()
            self._touched.clear()


class Watcher:
    """One reader's place in the log of touched hosts."""

    def __init__(self, log: list[str]) -> None:
        self._log, self._position = log, len(log)
        self._unread: set[str] = set()

    def peek(self) -> set[str]:
        """The hosts that may have changed since it last took them."""
        return self._unread.union(self._log[self._position :])

    def take(self) -> set[str]:
        hosts = self.peek()
        self._unread, self._position = set(), len(self._log)
        return hosts

    def rewind(self, length: int) -> None:
        """The log is about to be cut to this length, and what was read beyond it is no longer true."""
        if self._position > length:
            self._unread.update(self._log[length : self._position])
            self._position = length

    def restart(self) -> None:
        """The log is about to be emptied."""
        self._unread, self._position = self.peek(), 0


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
