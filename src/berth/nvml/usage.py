"""What the processes on each card hold, and which of them do any work."""

import time
from collections import deque
from collections.abc import AsyncGenerator, Generator, Mapping
from contextlib import aclosing
from dataclasses import dataclass

from berth.model.quantity import MIB
from berth.nvml.library import Handle, Nvml, open_nvml
from berth.nvml.threads import in_a_thread

SAMPLE_SECONDS = 1.0
STALE_SECONDS = 10.0

_RECENT_SAMPLES = 3
"""The driver samples processes at its own pace, so one look can find nothing new on a busy card."""

_OWNERLESS = 256 * MIB
"""A card with no process uses less than this, and a CUDA context takes more."""


@dataclass(frozen=True, slots=True)
class CardUsage:
    """Processes are named by their PID in the reader's namespace. None is "the driver cannot say"."""

    memory: Mapping[int, int] | None = None
    """Bytes, by process."""
    working: Mapping[int, int] | None = None
    """The processes that did any work in the last few seconds, with the percentage of the time that they ran."""
    utilization: int | None = None
    """The percentage of the time that the card ran a kernel or moved memory."""


async def follow_usage() -> AsyncGenerator[dict[str, CardUsage], None]:
    """The usage by each card's UUID, once a second. It is empty while the driver hangs."""
    async with aclosing(in_a_thread(_samples(), lambda: STALE_SECONDS)) as samples:
        async for sample in samples:
            yield sample or {}


def _samples() -> Generator[dict[str, CardUsage], None, None]:
    with open_nvml() as nvml:
        meters = [_Meter(nvml) for _ in range(nvml.count)]
        while True:
            cards = ((meter, handle) for meter, handle in zip(meters, nvml.handles(), strict=True) if handle)
            yield {uuid: meter.read(handle) for meter, handle in cards if (uuid := nvml.ask("UUID", handle))}
            time.sleep(SAMPLE_SECONDS)


class _Meter:
    """Reads one card."""

    def __init__(self, nvml: Nvml) -> None:
        self._nvml = nvml
        self._last_seen = 0
        self._recent: deque[list[tuple[int, int]]] = deque(maxlen=_RECENT_SAMPLES)

    def read(self, handle: Handle) -> CardUsage:
        rates = self._nvml.ask("UtilizationRates", handle)
        return CardUsage(self._memory(handle), self._working(handle), max(rates.gpu, rates.memory) if rates else None)

    def _memory(self, handle: Handle) -> dict[int, int] | None:
        ask = self._nvml.ask
        if (compute := ask("ComputeRunningProcesses", handle)) is None:
            return None
        # A process that both computes and draws is in both lists, each time with all its memory.
        held = {each.pid: each.usedGpuMemory for each in (*(ask("GraphicsRunningProcesses", handle) or ()), *compute)}
        if not held and (memory := self._nvml.memory(handle)) and memory.used > _OWNERLESS:
            return None  # The driver silently leaves out the processes of other PID namespaces.
        return None if None in held.values() else held

    def _working(self, handle: Handle) -> dict[int, int] | None:
        api = self._nvml.api
        try:
            samples = api.nvmlDeviceGetProcessUtilization(handle, self._last_seen)
        except api.NVMLError_NotFound:  # No process has worked since.
            samples = []
        except api.NVMLError:
            return None
        self._last_seen = max([self._last_seen, *(each.timeStamp for each in samples)])
        worked = (each for each in samples if each.smUtil or each.memUtil or each.encUtil or each.decUtil)
        self._recent.append([(each.pid, min(each.smUtil, 100)) for each in worked])
        return {pid: percent for sample in self._recent for pid, percent in sample}
