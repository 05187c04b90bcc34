"""Runs a program in a job's pod, through kubectl."""

import asyncio
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import NamedTuple

from berth.model.errors import BadInput
from berth.translate.status.workload_report import Worker

SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]

_SIGN_OF_LIFE = "/dev/shm/.berth-shell"
_TOUCH_SECONDS = 60


def watchdog(seconds: int = 5 * _TOUCH_SECONDS, file: str = _SIGN_OF_LIFE) -> list[str]:
    """The program of a shell's pod. It ends once the file is no longer made anew, as when a laptop is shut."""
    return ["sh", "-c", 'trap "exit 0" TERM; while sleep "$0" & wait; rm "$1"; do :; done', str(seconds), file]


class Kubectl(NamedTuple):
    command: list[str]

    @staticmethod
    def find(kubeconfig: Path | None, context: str | None) -> "Kubectl":
        if not (program := shutil.which("kubectl")):
            raise BadInput("this needs kubectl; install it, and put it on PATH")
        options = {"kubeconfig": kubeconfig, "context": context}
        return Kubectl([program, *(f"--{name}={value}" for name, value in options.items() if value)])

    def exec(self, namespace: str, worker: Worker, program: list[str], *, with_input: bool = True) -> list[str]:
        streams = ["--stdin", *["--tty"] * (sys.stdin.isatty() and sys.stdout.isatty())] * with_input
        where = f"--namespace={namespace}", f"--container={worker.container}", worker.name
        return [*self.command, "exec", *streams, *where, "--", *program]


async def attend(kubectl: Kubectl, namespace: str, worker: Worker, program: list[str]) -> int:
    """Runs the program on the user's terminal, keeps the pod's watchdog at bay meanwhile, and returns its status."""
    touch = kubectl.exec(namespace, worker, ["touch", _SIGN_OF_LIFE], with_input=False)

    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(_TOUCH_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(_run(touch, DEVNULL), _TOUCH_SECONDS)

    touching = asyncio.create_task(keep_alive())
    try:
        return await _run(kubectl.exec(namespace, worker, program), None)
    finally:
        touching.cancel()


async def _run(command: list[str], streams: int | None) -> int:
    process = await asyncio.create_subprocess_exec(*command, stdin=streams, stdout=streams, stderr=streams)
    try:
        status = await process.wait()
        return status if status >= 0 else 128 - status
    finally:
        if process.returncode is None:
            process.terminate()
            await process.wait()
