"""What is free in one place."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from berth.engine.devices.allocator import allocate
from berth.model.claims import AllocatedDevice, Allocation, Claim, ClaimableDevices, DeviceId
from berth.model.gang import DeviceRequest, PodRequirements
from berth.model.node_info import NodeDevices, NodeInfo, Volumes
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
        free, sizes = self.free, self.devices.sizes
        return all(gpu < len(free) and free[gpu] >= gpus.count(gpu) * request.bytes_on(sizes[gpu]) for gpu in gpus)

    def within(self, limit: "FreeDevices") -> "FreeDevices":
        return self._replace(free=tuple(map(min, self.free, limit.free)))

    def less(self, request: DeviceRequest, gpus: Iterable[int]) -> "FreeDevices":
        free, shares = list(self.free), request.shares
        for gpu in gpus:
            free[gpu] = max(0, free[gpu] - request.bytes_on(self.devices.sizes[gpu])) if shares else 0
        return FreeDevices(self.devices, tuple(free), self.used_devices_unknown)


class FreeClaimable(NamedTuple):
    """What is left of the devices that DRA drivers publish for a node."""

    devices: ClaimableDevices
    in_use: Allocation = ()

    @staticmethod
    def unused(node: NodeInfo) -> "FreeClaimable | None":
        return FreeClaimable(node.claimable) if node.claimable else None

    def counting(self, claims: Iterable[Claim]) -> tuple[Claim, ...]:
        """Without those for an extended resource that the node has from a device plugin, or not at all."""
        return tuple(claim for claim in claims if not claim.resource or claim.resource in self.devices.resources)

    def gpus_selected_by(self, claims: Iterable[Claim]) -> set[int]:
        accelerators = self.devices.accelerators
        return (
            {accelerators[each] for each in self._selected_by(claims) if each in accelerators}
            if accelerators
            else set()
        )

    def allocate(self, claims: Iterable[Claim], gpus: Gpus) -> Allocation | None:
        """For a pod that is on these GPUs."""
        claims = self.counting(claims)
        wanted = tuple(sorted(gpus)) if self.gpus_selected_by(claims) else ()
        return allocate(self.devices, self.in_use, claims, set(wanted), wanted.__eq__ if wanted else None)

    def less(self, allocation: Allocation) -> "FreeClaimable":
        return FreeClaimable(self.devices, self.in_use + allocation) if allocation else self

    def less_a_pod(self, claims: Sequence[Claim], gpus: Gpus) -> "FreeClaimable":
        """A pod whose devices others have yet to leave keeps all the rest that it could use, but for other GPUs."""
        if (allocation := self.allocate(claims, gpus)) is None:
            others = (each for each in self._selected_by(claims) if each not in self.devices.accelerators)
            allocation = tuple(AllocatedDevice("", "", device) for device in others)
        return self.less(allocation)

    def _selected_by(self, claims: Iterable[Claim]) -> Iterator[DeviceId]:
        requests = (each for claim in self.counting(claims) for some in claim.requests for each in some)
        return (
            device.id for each in requests if not each.admin_access for device in self.devices.matching(each.selectors)
        )


class FreeResources(NamedTuple):
    free: Mapping[str, int]
    """Negative where others have overbooked the node."""
    cards: FreeDevices
    ports: frozenset[Port] = frozenset()
    """Those in use."""
    claimable: FreeClaimable | None = None
    volumes: Volumes = frozenset()
    """Those that have been taken from `free`."""

    def less(self, requirements: PodRequirements, pods: Sequence[Gpus]) -> "FreeResources":
        """What is left once pods of this shape are here, one on each set of GPUs."""
        free = dict(self.free)
        for resource, amount in requirements.requests:
            free[resource] = free.get(resource, 0) - amount * len(pods)
        cards = self.cards.less(requirements.gpus, (gpu for gpus in pods for gpu in gpus))
        claimable = self.claimable
        for gpus in pods if requirements.claims else ():
            claimable = claimable and claimable.less_a_pod(requirements.claims, gpus)
        room = FreeResources(free, cards, self.ports.union(requirements.ports), claimable, self.volumes)
        return room.attaching(requirements.volumes) if pods and requirements.volumes else room

    def attaching(self, volumes: Volumes) -> "FreeResources":
        free = dict(self.free)
        for resource, _ in volumes - self.volumes:
            free[resource] = free.get(resource, 0) - 1
        return self._replace(free=free, volumes=self.volumes | volumes)

    def allocate(self, claims: Sequence[Claim], gpus: Gpus) -> Allocation | None:
        """The devices for the claims of one pod that is on these GPUs, or None if it does not fit."""
        if self.claimable and claims:
            return self.claimable.allocate(claims, gpus)
        return () if all(claim.resource for claim in claims) else None

    def without(self, gpus: Iterable[int]) -> "FreeResources":
        return self._replace(
            cards=self.cards.less(DeviceRequest(1), (gpu for gpu in gpus if gpu < len(self.cards.free)))
        )
