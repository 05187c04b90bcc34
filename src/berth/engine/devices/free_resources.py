"""What is free in one place."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from berth.model.gang import DeviceRequest, PodRequirements
from berth.model.node_info import NodeDevices
from berth.model.node_rules import Port

Gpus: TypeAlias = tuple[int, ...]
"""Device indices."""


class FreeDevices(NamedTuple):
    """What is free on a node's cards. Nodes for which this is equal are measured once."""

    devices: NodeDevices
    free: tuple[int, ...]
    """Bytes on each card."""
    used_devices_unknown: bool = False
    """The number of idle cards is known, but not which they are."""

    @staticmethod
    @lru_cache(maxsize=1024)
    def unused(devices: NodeDevices) -> "FreeDevices":
        free = tuple(size if gpu.healthy else 0 for gpu, size in zip(devices.gpus, devices.sizes, strict=True))
        return FreeDevices(devices, free, not devices.scheduler_picks_devices)

    def idle(self) -> Gpus:
        return tuple(gpu for gpu, size in enumerate(self.devices.sizes) if self.free[gpu] == size)

    def holds(self, request: DeviceRequest, gpus: Gpus) -> bool:
        return all(gpu < len(self.free) and self.free[gpu] >= request.bytes_on(self.devices.sizes[gpu]) for gpu in gpus)

    def within(self, limit: "FreeDevices") -> "FreeDevices":
        return self._replace(free=tuple(map(min, self.free, limit.free)))

    def less(self, request: DeviceRequest, gpus: Iterable[int]) -> "FreeDevices":
        free, shares = list(self.free), request.shares
        for gpu in gpus:
            free[gpu] = max(0, free[gpu] - request.bytes_on(self.devices.sizes[gpu])) if shares else 0
        return FreeDevices(self.devices, tuple(free), self.used_devices_unknown)


class FreeResources(NamedTuple):
    free: Mapping[str, int]
    """Negative where others have overbooked the node."""
    cards: FreeDevices
    ports: frozenset[Port] = frozenset()
    """Those in use."""

    def less(self, requirements: PodRequirements, pods: Sequence[Gpus]) -> "FreeResources":
        """What is left once pods of this shape are here, one on each set of GPUs."""
        free = dict(self.free)
        for resource, amount in requirements.requests:
            free[resource] = free.get(resource, 0) - amount * len(pods)
        cards = self.cards.less(requirements.gpus, (gpu for gpus in pods for gpu in gpus))
        return FreeResources(free, cards, self.ports.union(requirements.ports))

    def without(self, gpus: Iterable[int]) -> "FreeResources":
        return self._replace(
            cards=self.cards.less(DeviceRequest(1), (gpu for gpu in gpus if gpu < len(self.cards.free)))
        )
