"""Finds the NVIDIA driver among the host's files, wherever the node's image or an installer has put it."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import NamedTuple

GKE_DRIVER = "/home/kubernetes/bin/nvidia"

_OPERATOR_DRIVER = "/run/nvidia/driver"
_OPERATOR_STATUS = "/run/nvidia/validations/driver-ready"
"""The GPU Operator's validator writes here where it found the driver."""

_LIBRARY_DIRECTORIES = ("usr/lib64", "usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "lib64", "usr/lib")
_MOST_LINKS = 40


class Installation(NamedTuple):
    root: str
    dev_root: str
    """The directory that holds the `dev` with its device files."""
    nvml: Path
    """As the agent reaches it. The file's name ends in the driver's version."""


@dataclass(frozen=True, slots=True)
class Host:
    root: Path
    """Where the host's `/` is mounted."""

    def path(self, name: str) -> Path:
        """Where the agent reaches a file of the host's. An absolute link starts at the host's root, not the agent's."""
        reached, ahead, links = PurePosixPath("/"), list(PurePosixPath(name).parts), 0
        while ahead and links < _MOST_LINKS:
            part = ahead.pop(0)
            step = reached.parent if part == ".." else reached / part
            try:
                ahead[:0] = PurePosixPath(os.readlink(self._mounted(step))).parts
                links += 1
            except (OSError, ValueError):
                reached = step
        return self._mounted(reached.joinpath(*ahead))

    def has(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    def find_driver(self) -> Installation | None:
        for root in (*self._validated_root(), "/", _OPERATOR_DRIVER, GKE_DRIVER):
            for directory in _LIBRARY_DIRECTORIES:
                if self.has(library := os.path.join(root, directory, "libnvidia-ml.so.1")):
                    return Installation(root, root if self.has(os.path.join(root, "dev")) else "/", self.path(library))
        return None

    def _validated_root(self) -> list[str]:
        with suppress(OSError, ValueError):
            settings = (line.partition("=") for line in self.path(_OPERATOR_STATUS).read_text().splitlines())
            return [value for key, _, value in settings if key == "NVIDIA_DRIVER_ROOT"]
        return []

    def _mounted(self, path: PurePosixPath) -> Path:
        return self.root / str(path).lstrip("/")
