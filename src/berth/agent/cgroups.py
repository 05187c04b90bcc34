"""From the kernel's files: the host's memory, and the memory and processes of the pods' cgroups, v1 or v2.

Cgroups come and go with their pods, so a file that cannot be read is taken for one that has gone.
"""

import os
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from berth.agent.pressure import MemoryLimit
from berth.model.quantity import LARGEST

MEMINFO = Path("/proc/meminfo")

_KUBEPODS = ("kubepods", "kubepods.slice", "*/kubepods", "*/*-kubepods.slice")
"""The pods' root cgroup under the cgroupfs and systemd drivers, with or without a kubelet `cgroupRoot`."""

_POD = re.compile(r"(?:.*-)?pod([0-9a-f_-]{32,36})(?:\.slice)?")
_QOS_CLASS = re.compile(r"(?:.*-)?(?:burstable|besteffort)(?:\.slice)?")


class _Files(NamedTuple):
    limit: str
    usage: str
    reclaimable: tuple[str, ...]
    """Keys of memory.stat. Active cache is among them, or rereading a data set would look like a shortage."""


_V1 = _Files("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))
_V2 = _Files("memory.max", "memory.current", ("inactive_file", "active_file", "slab_reclaimable"))


def is_v2(root: Path) -> bool:
    return (root / "cgroup.controllers").exists()


def host_limit() -> MemoryLimit:
    kib = _table(MEMINFO)
    return MemoryLimit("the host", kib["MemTotal:"] * 1024, kib["MemAvailable:"] * 1024)


@dataclass(frozen=True, slots=True)
class PodCgroups:
    """The kubelet's part of the memory hierarchy."""

    _top: Path
    _kubepods: Path
    _files: _Files

    @classmethod
    def find(cls, root: Path) -> "PodCgroups | None":
        """`root` is the host's /sys/fs/cgroup, wherever that is mounted."""
        top, files = (root, _V2) if is_v2(root) else (root / "memory", _V1)
        try:
            found = [each for pattern in _KUBEPODS for each in top.glob(pattern)]
        except OSError:
            return None
        # After a change of cgroup driver, the old driver's cgroup stays until a reboot.
        in_use = (each for each in found if any(_pods(each)))
        return cls(top, next(in_use, found[0]), files) if found else None

    def limits(self) -> Iterator[MemoryLimit]:
        """The headroom under each cap that encloses all the pods."""
        inner = self._kubepods.relative_to(self._top)
        for path in (inner, *inner.parents):
            cgroup = self._top / path
            if (cap := self._cap(cgroup)) and (used := self._working_set(cgroup)) is not None:
                yield MemoryLimit(f"the cgroup {'/' / path}", cap, max(0, cap - used))

    def usage(self) -> dict[str, int]:
        """The working set of each pod, by UID."""
        return {uid: used for uid, cgroup in _pods(self._kubepods) if (used := self._working_set(cgroup)) is not None}

    def usage_of(self, uid: str) -> int:
        return sum(self._working_set(cgroup) or 0 for found, cgroup in _pods(self._kubepods) if found == uid)

    def processes(self, uids: Container[str]) -> dict[str, set[int]]:
        """The PIDs in each of those pods, by its UID. Those of other PID namespaces are left out."""
        return {uid: set(_processes(cgroup)) for uid, cgroup in _pods(self._kubepods) if uid in uids}

    def _cap(self, cgroup: Path) -> int | None:
        """For no cap, v1 writes a huge number and v2 writes `max`."""
        try:
            cap = int((cgroup / self._files.limit).read_bytes())
        except (OSError, ValueError):
            return None
        return cap if cap < LARGEST else None

    def _working_set(self, cgroup: Path) -> int | None:
        """What the kernel cannot take back without ending a process. That includes tmpfs, such as /dev/shm."""
        try:
            charged = int((cgroup / self._files.usage).read_bytes())
            stat = _table(cgroup / "memory.stat")
            return max(0, charged - sum(stat[key] for key in self._files.reclaimable))
        except (OSError, ValueError, KeyError):
            return None


def _pods(parent: Path) -> Iterator[tuple[str, Path]]:
    """Guaranteed pods lie directly in kubepods, and the others in a cgroup for their class."""
    try:
        children = list(parent.iterdir())
    except OSError:
        return
    for child in children:
        if pod := _POD.fullmatch(child.name):
            yield pod[1].replace("_", "-"), child
        elif _QOS_CLASS.fullmatch(child.name):
            yield from _pods(child)


def _processes(cgroup: Path) -> Iterator[int]:
    for directory, _, _ in os.walk(cgroup):
        with suppress(OSError):
            # cgroup v2 shows a process of another namespace as 0.
            yield from filter(None, map(int, Path(directory, "cgroup.procs").read_bytes().split()))


def _table(file: Path) -> dict[str, int]:
    return {key: int(value) for key, value, *_unit in map(str.split, file.read_text().splitlines())}
