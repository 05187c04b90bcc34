"""One scheduler process, behind its proxy."""

import asyncio
import signal
import subprocess
import sys

import aiohttp

from berth.sandbox.chart import NAMESPACE
from berth.sandbox.control_plane import free_ports
from tests.faults.proxy import Proxy

# Short, so that holds, repairs and notices run out between one fault and the next.
HOLD_AFTER = 3
_FLAGS = f"--hold-after={HOLD_AFTER}s", "--repair-within=6s", "--reclaim-notice=3s"


class Replica:
    def __init__(self, stage, name, flaws):
        self._stage, self._flaws = stage, flaws
        self.log = stage.directory / f"{name}.log"
        self.proxy = Proxy(stage.port, stage.keys)

    async def __aenter__(self):
        await self.proxy.start()
        self.start()
        return self

    async def __aexit__(self, *_):
        self.proxy.resume()
        self.process.send_signal(signal.SIGCONT)
        try:
            await self.end(signal.SIGTERM)
        finally:
            self.process.kill()
            self.proxy.close()

    def start(self):
        (self._port,) = free_ports(1)
        flags = f"--kubeconfig={self._stage.kubeconfig(self.proxy.port)}", f"--http=127.0.0.1:{self._port}", *_FLAGS
        command = [
            sys.executable,
            "-m",
            "tests.faults.scheduler",
            self._flaws,
            "scheduler",
            f"--namespace={NAMESPACE}",
            *flags,
        ]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(command, stderr=log, start_new_session=True)

    async def end(self, number):
        self.process.send_signal(number)
        return await asyncio.to_thread(self.process.wait, 60)

    async def replace(self):
        """Its log gets the stack of each of its threads first."""
        self.proxy.resume()
        for number in signal.SIGCONT, signal.SIGUSR1:
            self.process.send_signal(number)
        await asyncio.sleep(2)
        await self.end(signal.SIGKILL)
        self.start()

    async def leads(self):
        assert self.process.poll() is None, f"a replica exited by itself:\n{self.log.read_text()[-4000:]}"
        try:
            async with asyncio.timeout(5), aiohttp.request("GET", f"http://127.0.0.1:{self._port}/metrics") as answer:
                return {"berth_leader 1.0", "berth_view_current 1.0"} <= set((await answer.text()).splitlines())
        except (aiohttp.ClientError, TimeoutError):
            return False
