"""Processes that outlive the command that started them, and that a later command can safely end."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from berth.sandbox.errors import SandboxError

_EXIT_SECONDS = 20


@dataclass(frozen=True, slots=True)
class Process:
    name: str
    pid: int
    birth: str | None
    """When it started. Process IDs are reused, but never with the same start time."""

    def running(self) -> bool:
        return self.birth is not None and _birth(self.pid) == self.birth

    def kill(self) -> None:
        """Send SIGKILL at once: the data is about to be deleted, and an API server shuts down slowly."""
        if self.running():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        deadline = time.monotonic() + _EXIT_SECONDS
        while self.running():
            if time.monotonic() > deadline:
                raise SandboxError(f"{self.name} (process {self.pid}) does not exit")
            time.sleep(0.02)
        if child := _children.pop(self, None):
            child.wait()


_children: dict[Process, subprocess.Popen[bytes]] = {}
"""The processes that this interpreter started, and so must reap."""


def spawn(name: str, command: Sequence[str], log: Path, environment: Mapping[str, str]) -> Process:
    """Start a program in a session of its own, out of reach of the terminal's signals."""
    with log.open("wb") as output:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            cwd=log.parent,
            env=environment,
            start_new_session=True,
        )
    process = Process(name, child.pid, _birth(child.pid))
    _children[process] = child
    return process


def _birth(pid: int) -> str | None:
    """The process's start time, or None if it does not exist or is a zombie."""
    if sys.platform == "linux":  # Slim containers have no ps.
        try:
            status = Path(f"/proc/{pid}/stat").read_bytes()
        except (FileNotFoundError, ProcessLookupError):
            return None
        # The fields follow the program's name, which may itself hold spaces and brackets.
        state, *fields = status.rpartition(b")")[2].decode().split()
        ticks_since_boot = fields[18]
        birth = f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()}+{ticks_since_boot}"
    else:
        command = ["/bin/ps", "-o", "state=", "-o", "lstart=", "-p", str(pid)]
        answer = subprocess.run(command, capture_output=True, text=True, env={"TZ": "UTC"}).stdout
        state, _, birth = " ".join(answer.split()).partition(" ")
    return birth if birth and not state.startswith("Z") else None
