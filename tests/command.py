"""Runs the real `berth` command in a process of its own, as a user would.

Its imports take over a second, and the tests run it hundreds of times. So the process is usually forked from a
server that has done the slow imports. Set a variable such as PYTHONHASHSEED for a new interpreter.
"""

import multiprocessing
import os
import runpy
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

_COMMAND = sys.executable, "-m", "berth"

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.preloaded"])


def _startup_variables():
    """Python reads these only as it starts, so a fork would ignore a change to them."""
    names = os.environ.keys() - {"PYTHONPATH"}
    return {name: os.environ[name] for name in names if name.startswith(("PYTHON", "LANG", "LC_", "TZ"))}


_USUAL_VARIABLES = _startup_variables()


def berth(*args: object, stdin: str | bytes | None = None) -> subprocess.CompletedProcess[str]:
    command = [*_COMMAND, *map(str, args)]
    with TemporaryDirectory() as directory:
        streams = Path(directory, "stdout"), Path(directory, "stderr")
        process = start(args, *streams, stdin.encode() if isinstance(stdin, str) else stdin or b"")
        try:
            status = process.wait()
        finally:
            process.kill()
        return subprocess.CompletedProcess(command, status, *(path.read_bytes().decode() for path in streams))


def start(args, stdout, stderr, stdin=b""):
    """Starts the command, with its output appended to those two paths, and returns a Popen or the like."""
    args = list(map(str, args))
    reading, writing = _FORKS.Pipe(duplex=False)  # Unlike a bare descriptor, its end can be handed to a fork.
    with reading, stdout.open("ab") as out, stderr.open("ab") as err:
        if _startup_variables() == _USUAL_VARIABLES:
            process = _Fork(args, reading, stdout, stderr)
        else:
            process = subprocess.Popen([*_COMMAND, *args], stdin=reading, stdout=out, stderr=err)
    with writing, suppress(BrokenPipeError), open(writing.fileno(), "wb", closefd=False) as pipe:
        pipe.write(stdin)
    return process


class _Fork:
    """The part of Popen that the tests use."""

    def __init__(self, args, *streams):
        self.args = args
        # As a daemon it is ended with the tests, which would otherwise wait for it.
        self._process = _FORKS.Process(target=_run, args=(args, *streams, dict(os.environ)), daemon=True)
        self._process.start()
        self.pid, self.terminate, self.kill = self._process.pid, self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            os.kill(self.pid, number)


def _run(args, stdin, stdout, stderr, environment):
    import tests.preloaded  # noqa: F401  The server hides an ImportError, and every fork would then be slow.

    multiprocessing.current_process().daemon = False  # A daemon may not start workers, and `berth simulate` does.
    multiprocessing.set_start_method(None, force=True)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    os.dup2(stdin.fileno(), 0)
    for number, path in enumerate((stdout, stderr), 1):
        with path.open("ab") as file:
            os.dup2(file.fileno(), number)
    # The server's streams were set up for whatever the tests themselves write to.
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    sys.argv = ["berth", *args]
    runpy.run_module("berth", run_name="__main__")
