"""Runs the real `berth` command, as a user would."""

import subprocess
import sys


def berth(*args: object, stdin: str | bytes | None = None) -> subprocess.CompletedProcess[str]:
    data = stdin.encode() if isinstance(stdin, str) else stdin
    command = [sys.executable, "-m", "berth", *map(str, args)]
    done = subprocess.run(command, input=data or b"", capture_output=True, check=False)
    return subprocess.CompletedProcess(command, done.returncode, done.stdout.decode(), done.stderr.decode())
