"""libnvidia-ml in Python, for the machine described in the file that $FAKE_NVML names. It is read on each call."""

import ctypes
import json
import os
import threading
import time
from functools import lru_cache
from itertools import takewhile
from operator import eq
from uuid import UUID

UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, INSUFFICIENT_SIZE = 1, 2, 3, 6, 7
TIMEOUT, GPU_IS_LOST, VERSION_MISMATCH = 10, 15, 25
MEMORY_V2, RECOVERY_ACTION_FIELD, UNSIGNED_INT, NOT_AVAILABLE = 0x02000028, 230, 1, 2**64 - 1
XID_EVENT = 8
FAR_ENDS = {"cpu": 1, "switch": 2}

_USERS_LOCK = threading.Lock()
_parse = lru_cache(maxsize=1)(json.loads)


class Refusal(Exception):
    """Carries NVML's return code."""


def described():
    with open(os.environ["FAKE_NVML"], "rb") as file:
        return _parse(file.read())


def load(name):
    """In place of `ctypes.CDLL`."""
    if not described().get("installed", True):
        raise OSError(f"{name}: cannot open shared object file")
    return Library()


class Library:
    """Finds functions as a CDLL does, and turns their outcome into a return code."""

    def __init__(self):
        self.driver = Driver()

    def __getattr__(self, symbol):
        name = symbol.removeprefix("nvml").removeprefix("DeviceGet").split("_v")[0]
        if {name, symbol} & {*described().get("missing", ())}:
            raise AttributeError(symbol)
        function = getattr(self.driver, name)

        def call(*arguments):
            if any(isinstance(argument, tuple | list | float) for argument in arguments):
                raise ctypes.ArgumentError("Don't know how to convert parameter")
            try:
                self.driver.enter(name)
                function(*(getattr(argument, "_obj", argument) for argument in arguments))
            except Refusal as refusal:
                return refusal.args[0]
            return 0

        return call


def _address(pointer):
    return ctypes.cast(pointer, ctypes.c_void_p).value


def _point(pointer, address):
    ctypes.c_void_p.from_buffer(pointer).value = address


def _bus(index):
    return f"00000000:{0x1A + index:02X}:00.0"


def _supported(value):
    if value is None:
        raise Refusal(NOT_SUPPORTED)
    return value


def _processes(gpu):
    """As the kernel module does, this leaves out a process that has ended or is in another PID namespace."""
    return [each for each in gpu.get("processes", ()) if _exists(each["pid"])]


def _exists(pid):
    return os.path.exists(f"/proc/{pid}")


def _fill(array, count, entries):
    """NVML's way with a list: the caller gives an array and its length, and is told the length that it needs."""
    room, count.value = count.value if array is not None else 0, len(entries)
    if room < len(entries):
        raise Refusal(INSUFFICIENT_SIZE)
    for position, entry in enumerate(entries):
        for name, value in entry.items():
            setattr(array[position], name, value)


class Driver:
    """NVML's functions, less their prefix. A handle's address is its card's index plus one."""

    def __init__(self):
        self.users = 0
        self._call = threading.local()
        self.event_sets = []
        """For each card that is registered in a set, how many of its Xids are past."""

    @property
    def machine(self):
        return self._call.machine

    def enter(self, name):
        while name in described().get("hanging", ()):
            time.sleep(0.02)
        self._call.name, self._call.machine = name, described()
        if code := self.machine.get("errors", {}).get(name):
            raise Refusal(code)
        if not self.users and name != "InitWithFlags":
            raise Refusal(UNINITIALIZED)

    def gpu(self, index):
        if index >= len(self.machine["gpus"]):
            raise Refusal(INVALID_ARGUMENT)
        gpu = self.machine["gpus"][index]
        if code := GPU_IS_LOST if gpu.get("lost") else gpu.get("errors", {}).get(self._call.name):
            raise Refusal(code)
        return gpu

    def behind(self, handle):
        return self.gpu(_address(handle) - 1)

    def far_end(self, handle, port):
        ports = _supported(self.behind(handle).get("nvlinks"))
        if port >= len(ports):
            raise Refusal(INVALID_ARGUMENT)
        return ports[port]

    def InitWithFlags(self, _flags):
        self._count_users(1)

    def Shutdown(self):
        self._count_users(-1)

    def _count_users(self, change):
        with _USERS_LOCK, open(f"{os.environ['FAKE_NVML']}.users", "w") as file:
            self.users += change
            file.write(str(self.users))

    def SystemGetDriverVersion(self, text, _size):
        text.value = self.machine.get("driver", "580.82.07").encode()

    def Count(self, count):
        count.value = len(self.machine["gpus"])

    def HandleByIndex(self, index, handle):
        self.gpu(index.value)
        _point(handle, index.value + 1)

    def UUID(self, handle, text, _size):
        text.value = self.behind(handle)["uuid"].encode()

    def Name(self, handle, text, _size):
        text.value = self.behind(handle)["name"].encode(errors="surrogateescape")

    def MinorNumber(self, handle, minor):
        minor.value = self.behind(handle).get("minor", _address(handle) - 1)

    def MemoryInfo(self, handle, memory):
        gpu = self.behind(handle)
        memory.total, reserved = _supported(gpu.get("memory")), gpu.get("reserved", 0)
        used = gpu.get("unlisted", 0) + sum(each.get("memory") or 0 for each in _processes(gpu))
        memory.free = max(0, memory.total - reserved - used)
        if not hasattr(memory, "version"):
            memory.used = used + reserved
        elif memory.version == MEMORY_V2:
            memory.used, memory.reserved = used, reserved
        else:
            raise Refusal(VERSION_MISMATCH)

    def ComputeRunningProcesses(self, handle, count, infos, kind="C"):
        listed = [each for each in _processes(self.behind(handle)) if kind in each.get("type", "C")]
        sizes = ((each["pid"], each.get("memory", 0)) for each in listed)
        _fill(infos, count, [{"pid": pid, "usedGpuMemory": NOT_AVAILABLE if n is None else n} for pid, n in sizes])

    def GraphicsRunningProcesses(self, handle, count, infos):
        self.ComputeRunningProcesses(handle, count, infos, "G")

    def UtilizationRates(self, handle, rates):
        rates.gpu = min(100, sum(each.get("sm", 0) for each in _processes(self.behind(handle))))

    def ProcessUtilization(self, handle, samples, count, last_seen):
        now = time.time_ns() // 1000
        working = [each for each in _processes(self.behind(handle)) if each.get("sm") and now > last_seen.value]
        if not working:
            raise Refusal(NOT_FOUND)
        _fill(samples, count, [{"pid": each["pid"], "timeStamp": now, "smUtil": each["sm"]} for each in working])

    def FieldValues(self, handle, count, values):
        action = self.behind(handle).get("recovery")
        for value in values[: count.value]:
            if value.fieldId == RECOVERY_ACTION_FIELD and action is not None:
                value.valueType, value.value.uiVal = UNSIGNED_INT, action
            else:
                value.nvmlReturn = NOT_SUPPORTED

    def MigMode(self, handle, current, pending):
        current.value, pending.value = _supported(self.behind(handle).get("mig"))

    def MemoryAffinity(self, handle, _size, words, _scope):
        for node in _supported(self.behind(handle).get("numa")):
            words[node // 64] |= 1 << node % 64

    def GpuFabricInfoV(self, handle, info):
        fabric = _supported(self.behind(handle).get("fabric"))
        info.clusterUuid[:] = UUID(fabric["cluster"]).bytes
        info.cliqueId, info.state, info.status = fabric["clique"], fabric.get("state", 3), fabric.get("status", 0)

    def PciInfo(self, handle, pci):
        self.behind(handle)
        pci.busId = _bus(_address(handle) - 1)

    def TopologyCommonAncestor(self, first, second, level):
        a, b = (_supported(self.behind(handle).get("pcie")) for handle in (first, second))
        shared = len(list(takewhile(bool, map(eq, a, b))))
        level.value = 50 - 10 * shared

    def NvLinkState(self, handle, port, active):
        active.value = self.far_end(handle, port) is not None

    def NvLinkRemotePciInfo(self, handle, port, pci):
        end = _supported(self.far_end(handle, port))
        pci.busId = "FFFFFFFF:FF:FF.0" if end in FAR_ENDS else _bus(end)

    def NvLinkRemoteDeviceType(self, handle, port, kind):
        kind.value = FAR_ENDS.get(_supported(self.far_end(handle, port)), 0)

    def P2PStatus(self, first, second, capability, status):
        a, b = self.behind(first), self.behind(second)
        switched = all("switch" in (gpu.get("nvlinks") or ()) for gpu in (a, b))
        direct = _address(second) - 1 in (a.get("nvlinks") or ())
        linked = direct or (switched and a.get("partition") == b.get("partition"))
        status.value = 0 if linked or capability != 2 else 5

    def EventSetCreate(self, events):
        self.event_sets.append({})
        _point(events, len(self.event_sets))

    def EventSetFree(self, events):
        self.event_sets[_address(events) - 1] = None

    def DeviceRegisterEvents(self, handle, kinds, events):
        past = len(self.behind(handle).get("xids", ()))
        if kinds.value & XID_EVENT:
            self.event_sets[_address(events) - 1].setdefault(_address(handle) - 1, past)

    def EventSetWait(self, events, event, milliseconds):
        seen = self.event_sets[_address(events) - 1]
        for index, gpu in enumerate(self.machine["gpus"]):
            if index in seen and (news := gpu.get("xids", ())[seen[index] :]):
                seen[index] += 1
                _point(event.device, index + 1)
                event.eventType, event.eventData = XID_EVENT, news[0]
                return
        time.sleep(milliseconds.value / 1000)
        raise Refusal(TIMEOUT)
