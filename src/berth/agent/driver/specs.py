"""The CDI specs that bring a card and its driver into a container, and whether they still describe this node."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from berth.agent.cdi import CLAIM_PREFIX
from berth.agent.driver.host import Host
from berth.model.machine import DiscoveredGpu, Machine
from berth.translate.objects import names

TOOLKIT_KIND = "nvidia.com/gpu"
OWN_KIND = f"{names.DRIVER}/card"
"""Not the toolkit's kind: the runtime refuses a device that two files of one directory define."""

_LIMITS_HOOK = "apply-cuda-memory-limits"
_CARD_FILE = re.compile(r"/dev/nvidia([0-9]{1,9})")
_CUDA_LIBRARY = re.compile(r".*/libcuda\.so\.([0-9]+\.[0-9.]+)")


class _Part(msgspec.Struct, rename="camel", frozen=True):
    pass


class _DeviceNode(_Part, frozen=True):
    path: str
    host_path: str = ""
    major: int = 0

    @property
    def source(self) -> str:
        return self.host_path or self.path


class _Mount(_Part, frozen=True):
    host_path: str


class _Hook(_Part, frozen=True):
    path: str
    args: tuple[str, ...] = ()


class _Edits(_Part, frozen=True):
    device_nodes: tuple[_DeviceNode, ...] = ()
    mounts: tuple[_Mount, ...] = ()
    hooks: tuple[_Hook, ...] = ()


class _Device(_Part, frozen=True):
    name: str | int
    container_edits: _Edits = _Edits()


class Spec(_Part, frozen=True):
    kind: str
    devices: tuple[_Device, ...]
    container_edits: _Edits = _Edits()


class CardDevice(NamedTuple):
    id: str
    sets_limits: bool
    """Whether it has the toolkit's hook that gives the driver a container's memory limit."""


class CardDevices(NamedTuple):
    usable: dict[str, CardDevice]
    """By the card's UUID."""
    problem: str
    """Why a sound card has none, or empty if each has one."""


def read_specs(directories: Iterable[Path]) -> dict[Path, Spec]:
    """An unusable file is skipped, as the container runtime skips it."""
    specs = {}
    for path in (path for directory in directories for path in sorted(directory.glob("*"))):
        if path.suffix in (".yaml", ".json") and not path.name.startswith(CLAIM_PREFIX):
            with suppress(OSError):
                if spec := parse_spec(path.read_bytes()):
                    specs[path] = spec
    return specs


@lru_cache(maxsize=16)  # Cached, because the same long files are read every few seconds.
def parse_spec(text: bytes) -> Spec | None:
    decode = msgspec.json.decode if text.lstrip().startswith(b"{") else msgspec.yaml.decode
    try:
        return decode(text, type=Spec)
    except (msgspec.DecodeError, ValueError):
        return None


def card_devices(specs: dict[Path, Spec], machine: Machine, host: Host) -> CardDevices:
    """The agent's own spec comes first, since it exists only where the toolkit's did not serve."""
    relevant = {path: spec for path, spec in specs.items() if spec.kind in (OWN_KIND, TOOLKIT_KIND)}
    outdated = {path: next(_outdated(spec.container_edits, machine, host), "") for path, spec in relevant.items()}
    usable, problems = {}, []
    for card in (card for card in machine.cards if not card.fault):
        problem = ""
        for kind in (OWN_KIND, TOOLKIT_KIND):
            match _definitions(relevant, kind, card.uuid):
                case [(path, edits)]:
                    if stale := outdated[path] or _wrong_card(edits, card) or next(_outdated(edits, machine, host), ""):
                        problem = problem or f"{path} is stale, as {stale}"
                        continue
                    limits = any(_LIMITS_HOOK in hook.args for hook in edits.hooks)
                    usable[card.uuid] = CardDevice(f"{kind}={card.uuid}", limits)
                    break
                case [(one, _), (other, _), *_]:
                    problem = f"{one} and {other} define the same devices, which the runtime then refuses"
        else:
            problems.append(problem or "no CDI spec names it by UUID")
    return CardDevices(usable, next(iter(problems), ""))


def _definitions(specs: dict[Path, Spec], kind: str, name: str) -> Sequence[tuple[Path, _Edits]]:
    """Those in the last directory that has any, which is the one that the runtime uses."""
    found = [
        (path, device.container_edits)
        for path, spec in specs.items()
        for device in spec.devices
        if (spec.kind, device.name) == (kind, name)
    ]
    return [(path, edits) for path, edits in found if path.parent == found[-1][0].parent]


def _wrong_card(edits: _Edits, card: DiscoveredGpu) -> str:
    """The numbers of device files can pass to other cards at a reboot."""
    files = (_CARD_FILE.fullmatch(node.path) for node in edits.device_nodes)
    if card.minor is not None and any(file and int(file[1]) != card.minor for file in files):
        return f"GPU {card.index} is now /dev/nvidia{card.minor}"
    return ""


def _outdated(edits: _Edits, machine: Machine, host: Host) -> Iterator[str]:
    mounts, devices = [mount.host_path for mount in edits.mounts], {node.source for node in edits.device_nodes}
    for library in filter(None, map(_CUDA_LIBRARY.fullmatch, mounts)):
        if machine.driver not in ("", library[1]):
            yield f"it is for driver {library[1]} and the node has {machine.driver}"
    for name in (*mounts, *sorted(devices), *(hook.path for hook in edits.hooks)):
        if not host.has(name):
            yield f"the node has no {name}"
    for node in edits.device_nodes:
        # The kernel gives nvidia-uvm a new major number whenever the module is loaded.
        if node.major and node.major != os.major(host.path(node.source).stat().st_rdev):
            yield f"{node.source} has another major number now"
        # CUDA needs this file, which may not have been there yet when the spec was made.
        uvm = os.path.join(os.path.dirname(node.source), "nvidia-uvm")
        if node.path == "/dev/nvidiactl" and uvm not in devices and host.has(uvm):
            yield f"it lacks {uvm}"
