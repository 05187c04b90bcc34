"""The driver's reports of errors on a GPU, which it numbers and calls Xids."""

import time
from collections.abc import Iterator
from contextlib import suppress
from ctypes import c_void_p, cast

from berth.nvml.library import Handle, Nvml
from berth.nvml.xid_catalog import XidRules


class Xids:
    def __init__(self, nvml: Nvml, rules: XidRules) -> None:
        self._nvml, self._rules = nvml, rules
        self._events: object = None
        # Keyed by the handle's address, because a card that has just failed may no longer report its index.
        self._indices: dict[int | None, int] = {}

    def listen(self) -> set[int]:
        """Register for the Xids of any card not yet registered, and return the indices of all registered cards."""
        api = self._nvml.api
        for index, handle in enumerate(self._nvml.handles()):
            if handle is not None and _address(handle) not in self._indices:
                with suppress(api.NVMLError):
                    self._events = self._events or api.nvmlEventSetCreate()
                    api.nvmlDeviceRegisterEvents(handle, api.nvmlEventTypeXidCriticalError, self._events)
                    self._indices[_address(handle)] = index
        return set(self._indices.values())

    def fatal(self, seconds: float) -> Iterator[tuple[int, int]]:
        """Each card's index and Xid. This always takes the whole time, so that a broken wait cannot spin a loop."""
        api = self._nvml.api
        end = time.monotonic() + seconds
        with suppress(api.NVMLError):  # NVML also reports a timeout as an error
            while self._indices and (left := end - time.monotonic()) > 0:
                event = api.nvmlEventSetWait_v2(self._events, int(left * 1000))
                index = self._indices.get(_address(event.device))
                if index is not None and self._is_fatal(event.device, event.eventData):
                    yield index, event.eventData
        time.sleep(max(0, end - time.monotonic()))

    def _is_fatal(self, handle: Handle, xid: int) -> bool:
        return self._rules.is_fatal(xid, driver_gives_action=self._nvml.recovery_action(handle) is not None)

    def close(self) -> None:
        if self._events:
            with suppress(self._nvml.api.NVMLError):
                self._nvml.api.nvmlEventSetFree(self._events)


def _address(handle: Handle) -> int | None:
    return cast(handle, c_void_p).value
