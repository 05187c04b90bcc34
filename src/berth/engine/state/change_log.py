"""Which nodes have changed, so that whatever is derived from them is recomputed for those nodes alone."""

_LONGEST_LOG = 4096


class ChangeLog:
    def __init__(self) -> None:
        self._nodes: list[str] = []
        self._watchers: list[Watcher] = []

    def __len__(self) -> int:
        return len(self._nodes)

    def touch(self, node: str) -> None:
        self._nodes.append(node)

    def watch(self) -> "Watcher":
        self._watchers.append(Watcher(self._nodes))
        return self._watchers[-1]

    def unwatch(self, watcher: "Watcher") -> None:
        self._watchers.remove(watcher)

    def rewind(self, length: int) -> None:
        """Drop the entries of changes that were undone. Only watchers that read them have anything to recompute."""
        for watcher in self._watchers:
            watcher.rewind(length)
        del self._nodes[length:]

    def trim(self) -> None:
        """Bound the log's size. Positions in it are lost, so no transaction may be open."""
        if len(self._nodes) > _LONGEST_LOG:
            for watcher in self._watchers:
                watcher.restart()
            self._nodes.clear()


class Watcher:
    """One reader's place in the log of touched nodes."""

    def __init__(self, log: list[str]) -> None:
        self._log, self._position = log, len(log)
        self._unread: set[str] = set()

    def peek(self) -> set[str]:
        """The nodes that may have changed since it last took them."""
        return self._unread.union(self._log[self._position :])

    def take(self) -> set[str]:
        if self._position == len(self._log) and not self._unread:
            return set()
        nodes = self.peek()
        self._unread, self._position = set(), len(self._log)
        return nodes

    def rewind(self, length: int) -> None:
        """The log is about to be cut to this length, and what was read beyond it is no longer true."""
        if self._position > length:
            self._unread.update(self._log[length : self._position])
            self._position = length

    def restart(self) -> None:
        """The log is about to be emptied."""
        self._unread, self._position = self.peek(), 0
