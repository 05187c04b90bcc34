"""How often each queued task has been started, kept in a file so that it outlives the dispatcher."""

import os
from pathlib import Path

_WIDTH = 2
_MOST = 256**_WIDTH - 1


class Attempts:
    """A count for each task, at the offset of its number. Nothing is synced: if the node dies, so do the tasks."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)

    def of(self, task: int) -> int:
        return int.from_bytes(os.pread(self._file, _WIDTH, task * _WIDTH))

    def add(self, task: int) -> None:
        os.pwrite(self._file, min(self.of(task) + 1, _MOST).to_bytes(_WIDTH), task * _WIDTH)
