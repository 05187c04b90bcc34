"""The recorder's process, with only the chart's rights, and what it reports."""

import asyncio
import json
import subprocess
import sys

from berth.sandbox.extensions import configure_recorder


class Recorder:
    def __init__(self, stage):
        self._stage = stage
        self._turn = asyncio.Lock()

    def __enter__(self):
        stage = self._stage
        arguments = configure_recorder(stage.directory, stage.kubeconfig(stage.port, "recorder"))
        with (stage.directory / "recorder.log").open("ab") as log:
            self._process = subprocess.Popen([sys.executable, "-m", "berth", *arguments], stderr=log)
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    async def kill_for(self, seconds):
        async with self._turn:
            assert self._process.poll() is None, "the recorder exited by itself"
            self.__exit__()
            await asyncio.sleep(seconds)
            self.__enter__()

    async def report(self, since):
        """The device-hours and the runs, once none goes on and the journal is empty."""
        journal = "get", "configmaps", "-A", "--selector=scheduler.berth.dev/journal", "-oname"
        await asyncio.sleep(6)  # For the webhook to write the last ends.
        async with asyncio.timeout(120):
            while await asyncio.to_thread(self._stage.cluster.kubectl, *journal):
                await asyncio.sleep(1)
        (usage,) = (await self._berth("usage", "--by=", f"--since={since}"))["rows"]
        return usage["deviceHours"], (await self._berth("history", f"--since={since}"))["runs"]

    async def _berth(self, *arguments):
        flags = "-A", "-ojson", f"--kubeconfig={self._stage.cluster.kubeconfig}"
        return json.loads(
            await asyncio.to_thread(subprocess.check_output, [sys.executable, "-m", "berth", *arguments, *flags])
        )
