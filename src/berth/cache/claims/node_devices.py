"""Gives each node the devices that other DRA drivers publish for it. Their GPUs become the node's own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from berth.cache.claims.inventory import Inventory
from berth.model.claims import Allocation, ClaimableDevices, DeviceId
from berth.model.gang import DeviceRequest
from berth.model.links import LinkGraph
from berth.model.node_info import Device, DeviceClass, NodeDevices, NodeInfo
from berth.model.quantity import parse_quantity
from berth.translate.dra.accelerators import accelerators_among, link_table, rows_in
from berth.translate.dra.slices import SliceDevice
from berth.translate.nodes.vendors import BY_DRIVER, NVIDIA, VENDORS, vendor_of
from berth.translate.objects.core import Node

_PLENTY = 1 << 20
"""Of an extended resource that a class serves. Only its claim limits it."""

_VENDORS_RESOURCES = frozenset(vendor.resource for vendor in VENDORS)


class _Cards(NamedTuple):
    indices: Mapping[DeviceId, int]
    devices: NodeDevices


class ClaimableCache:
    def __init__(self, inventory: Inventory) -> None:
        self._inventory = inventory
        self.vanished_at: dict[str, float | None] = {}
        """The nodes whose GPUs are no longer published, and are kept until `forget`. None until a time is given."""
        self.renumbered: set[str] = set()
        """The nodes whose GPUs have other indices than before. The reader clears it."""
        self.version = 0
        self._withheld: dict[str, set[str]] = {}
        """By node, the drivers whose cards a device plugin or the agent gives out too."""
        self._cards: dict[str, _Cards] = {}
        self._claimable: dict[str, ClaimableDevices] = {}

    def has_gpus(self, node: str) -> bool:
        return node in self._cards

    def indices(self, node: str, allocation: Allocation) -> tuple[int, ...]:
        known = self._cards[node].indices if node in self._cards else {}
        return tuple(sorted({known[a.device] for a in allocation if a.device in known and not a.admin_access}))

    def request_for(self, node: str, gpus: tuple[int, ...], request: DeviceRequest) -> DeviceRequest:
        """That of a pod which is on these GPUs."""
        classes = {self._cards[node].devices.gpus[gpu].device_class for gpu in gpus}.union(request.classes)
        return request._replace(count=len(gpus), classes=tuple(sorted(classes)))

    def class_of(self, device: SliceDevice) -> DeviceClass | None:
        """None unless it is one of its node's GPUs."""
        claimable = self._claimable.get(device.reach.node)
        return BY_DRIVER[device.id.driver].driver_class if claimable and device.id in claimable.accelerators else None

    def withholds(self, device: SliceDevice) -> bool:
        return device.id.driver in self._withheld.get(device.reach.node, ())

    def passed_over(self) -> Iterator[str]:
        for node, drivers in self._withheld.items():
            names = " and ".join(sorted(drivers))
            yield f"node {node}: the cards of {names} are passed over, since a device plugin or the agent has them too"

    def forget(self, node: str) -> None:
        self._withhold(node, set())
        self.vanished_at.pop(node, None)
        self._set_cards(node, None)
        self.version += self._claimable.pop(node, None) is not None

    def added_to(self, info: NodeInfo, node: Node, has_agent: bool) -> NodeInfo:
        name, claimable = info.name, self._inventory.claimable_on(info.name, node.metadata.labels)
        if not claimable and name not in self._claimable and name not in self._cards:
            return info
        # Where a device plugin or the agent gives out a vendor's cards, a claim would get one that is in use.
        others = {vendor_of(gpu.device_class.name) for gpu in info.devices.gpus} | ({NVIDIA} if has_agent else set())
        published = [each for each in claimable.devices if isinstance(each, SliceDevice)] if claimable else []
        self._withhold(name, {each.id.driver for each in published} & {each.driver for each in others if each})
        has_others = bool(others)
        found = {} if has_others else accelerators_among(published)
        if found or has_others:
            self.vanished_at.pop(name, None)
            self._set_cards(name, self._numbered(name, found, link_table(node.metadata.annotations)) if found else None)
        elif name in self._cards:
            self.vanished_at.setdefault(name, None)
        if cards := self._cards.get(name):
            info = replace(info, devices=cards.devices)
        if not claimable:
            self.version += self._claimable.pop(name, None) is not None
            return info
        advertised = node.status.allocatable or node.status.capacity
        served = {each for each in self._inventory.served if not parse_quantity(each, advertised.get(each, "0"))}
        claimable = replace(
            claimable,
            devices=tuple(each for each in published if not self.withholds(each)),
            # A tainted one counts as failed. A claim that tolerates the taint can have it like any other device.
            accelerators={each.id: cards.indices[each.id] for each in found if cards and not each.taints},
            resources=frozenset(served - _VENDORS_RESOURCES if has_others else served),
        )
        if name not in self._claimable or _contents(self._claimable[name]) != _contents(claimable):
            self._claimable[name] = claimable
            self.version += 1
        allocatable = {**info.allocatable, **dict.fromkeys(served - _VENDORS_RESOURCES, _PLENTY)}
        return replace(info, allocatable=allocatable, claimable=self._claimable[name])

    def _withhold(self, node: str, drivers: set[str]) -> None:
        self.version += self._withheld.pop(node, set()) != drivers
        if drivers:
            self._withheld[node] = drivers

    def _numbered(self, node: str, found: Mapping[SliceDevice, Device], links: LinkGraph | None) -> _Cards:
        """One that is no longer published has failed, and the others keep their indices."""
        indices: Mapping[DeviceId, int] | None
        known = self._cards.get(node)
        if known and all(each.id in known.indices for each in found) and known.devices.links == links:
            indices, gpus = known.indices, [replace(each, healthy=False) for each in known.devices.gpus]
        else:
            if not links or not (indices := rows_in(links, list(found))):
                indices, links = {each.id: index for index, each in enumerate(found)}, None
            gpus = [replace(next(iter(found.values())), healthy=False)] * len(links or found)
        for each, gpu in found.items():
            gpus[indices[each.id]] = replace(gpu, healthy=not each.taints)
        return _Cards(indices, _shared_devices(tuple(gpus), links))

    def _set_cards(self, node: str, cards: _Cards | None) -> None:
        before = self._cards.pop(node, None)
        if (before and before.indices) != (cards and cards.indices):
            self.renumbered.add(node)
        if cards:
            self._cards[node] = cards


def _contents(each: ClaimableDevices) -> object:
    return each.devices, each.counters, each.accelerators, each.resources, each.out_of_reach, each.incomplete


_shared_devices = lru_cache(maxsize=1024)(NodeDevices)
