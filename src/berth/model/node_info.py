"""A node, as far as placement is concerned."""

import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias

from berth.model.claims import ClaimableDevices
from berth.model.links import LinkGraph
from berth.model.node_rules import Taint
from berth.model.quantity import GIB

ATTACHABLE = "attachable-volumes-csi-"
"""With a CSI driver's name after it, the resource that counts its volumes against a node's attach limit."""

Volumes: TypeAlias = frozenset[tuple[str, Hashable]]
"""Each has its driver's resource and a name. It takes one of that resource, however many pods on the node use it."""


class DeviceClass(NamedTuple):
    """Devices that a pod asks for in one way: by one extended resource, or through one DRA driver."""

    name: str = ""
    unit: str = "GPU"
    """What messages call one of them."""


@dataclass(frozen=True, slots=True)
class Device:
    model: str = ""
    memory: int = 0
    """Bytes, or 0 where the size is unknown or the device has no memory of its own."""
    healthy: bool = True
    device_class: DeviceClass = field(default_factory=DeviceClass)
    division: str = ""
    """For a part of a card, how the card was divided: `1g.10gb`, `SHARED`. The model has these words too."""
    part: float = 1
    """How much of its card it is."""
    card: "Device | None" = None
    """The card that it is a part of, where that is known."""
    cores: int = 0
    """How many it has, if pods can ask for them one by one."""

    def is_type(self, wanted: str) -> bool:
        if self.card and not self.has_division(wanted):
            return self.card.is_type(wanted)
        return _is_type(self.model, self.memory, wanted)

    def is_model(self, model: str) -> bool:
        """Labels name one model in more or fewer words. A device whose model is not known could be any."""
        return not self.model or (self.is_type(model) and (not self.division or self.has_division(model)))

    def has_division(self, wanted: str) -> bool:
        """Whether this type names the device's division, and not just its card."""
        return bool(self.division) and _is_type(wanted, 0, self.division)

    def counts_as(self, limit_type: str) -> float:
        """Against a limit on this type: as its part of a card, unless the limit is on such parts."""
        if not self.is_type(limit_type):
            return 0
        return 1 if self.has_division(limit_type) else self.part


@dataclass(frozen=True)
class NodeDevices:
    """The GPUs of one node, by index."""

    gpus: tuple[Device, ...] = ()
    links: LinkGraph | None = None
    scheduler_picks_devices: bool = True
    """Whether Berth chooses the devices. Otherwise the device plugin does, and only their number counts."""
    plugin_classes: frozenset[DeviceClass] = frozenset()
    """Those that a device plugin hands out even so. Their devices come last, and are not in `links`."""

    def picks(self, gpu: int) -> bool:
        """Whether Berth chooses this device."""
        return self.scheduler_picks_devices and not (
            gpu < len(self.gpus) and self.gpus[gpu].device_class in self.plugin_classes
        )

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        # These key the engine's caches, and hashing a link matrix would cost more than most lookups save.
        return hash((self.gpus, self.links, self.scheduler_picks_devices))

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """What each card has free when idle. An unsized card counts one byte, which no share fits.

        So does a part of a card, since it is never divided further.
        """
        return tuple(gpu.cores or (0 if gpu.division else gpu.memory) or 1 for gpu in self.gpus)

    @cached_property
    def weights(self) -> tuple[int, ...]:
        """Each device's part of a card, in millionths."""
        return tuple(max(1, round(gpu.part * 10**6)) for gpu in self.gpus)

    @cached_property
    def has_divisions(self) -> bool:
        return any(gpu.division for gpu in self.gpus)

    @cached_property
    def pools(self) -> dict[DeviceClass, tuple[int, ...]]:
        """The indices of each class's devices."""
        classes = [gpu.device_class for gpu in self.gpus]
        return {kind: tuple(n for n, each in enumerate(classes) if each == kind) for kind in dict.fromkeys(classes)}


@dataclass(frozen=True, slots=True)
class NodeInfo:
    name: str
    allocatable: Mapping[str, int]
    """Everything but GPUs: millicores for `cpu`, whole units for the rest."""
    devices: NodeDevices = field(default_factory=NodeDevices)
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: tuple[Taint, ...] = ()
    """Those that keep pods off. A cordon is one of them."""
    claimable: ClaimableDevices | None = None
    """What other DRA drivers publish for it."""


@lru_cache(maxsize=4096)
def _is_type(model: str, memory: int, wanted: str) -> bool:
    """Match whole words, so that A10 is not A100 but RTX4090 is `RTX-4090`."""
    words = _words(model)
    runs = {"".join(words[i:j]) for i in range(len(words)) for j in range(i + 1, len(words) + 1)}
    names_size = any(_gigabytes(word) for word in words)

    def matches(word: str) -> bool:
        # Cards have up to a tenth less to give than they are sold with, and some names leave the size out.
        sold = _gigabytes(word)
        return word in runs or bool(sold and not names_size and 0.9 <= memory / (sold * GIB) <= 1.02)

    return all(map(matches, _words(wanted)))


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[a-z0-9]+", name.lower()) if word not in ("nvidia", "tesla")][:16]


def _gigabytes(word: str) -> int:
    return int(word[:-2]) if re.fullmatch(r"[0-9]{1,4}gb", word) else 0
