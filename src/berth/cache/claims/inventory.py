"""The devices that other DRA drivers publish, and the nodes that reach them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec

from berth.model.claims import ClaimableDevices, DeviceId
from berth.model.node_rules import Taint
from berth.translate.dra.extended_resources import served_resources
from berth.translate.dra.slices import Pool, PoolId, Slice, SliceDevice, TaintRule, pool_of, read_slice, read_taint_rule
from berth.translate.objects.core import ResourceSlice
from berth.translate.objects.decode import compact, from_json
from berth.translate.objects.resource_claims import DeviceClass, DeviceTaintRule


class _Stored(NamedTuple):
    encoded: bytes
    """The whole object, in a fraction of its memory."""
    digest: int
    """Of its spec, but for the pool's generation. While that is the same, so are the objects for its devices."""
    slice: Slice


class Inventory:
    """Pools are put together in `take_changed_nodes`, once however many of their slices have changed."""

    def __init__(self) -> None:
        self.classes: dict[str, DeviceClass] = {}
        self.served: dict[str, str] = {}
        """For each extended resource that a class serves, that class."""
        self.rules: dict[str, DeviceTaintRule] = {}
        self.pools: dict[PoolId, Pool] = {}
        self.devices: dict[DeviceId, SliceDevice] = {}
        self.spanning: set[PoolId] = set()
        """The pools in which a claim on one node can use up what another node would have."""
        self.changed_pools: set[PoolId] = set()
        """Those that `take_changed_nodes` has changed. The reader clears it."""
        self.version = 0
        """Counts the changes to devices and classes."""
        self._slices: dict[str, _Stored] = {}
        self._slices_of: dict[PoolId, set[str]] = {}
        self._taint_rules: dict[str, TaintRule] = {}
        self._local: dict[str, set[PoolId]] = {}
        self._outdated: set[PoolId] = set()
        self._every_node = False

    def put_slice(self, resource_slice: ResourceSlice) -> None:
        name = resource_slice.metadata.name
        known = self._slices.get(name)
        self.drop_slice(resource_slice)
        read = read_slice(resource_slice)
        digest = hash((read.pool, msgspec.json.encode(resource_slice.whole_spec | {"pool": None})))
        if known and known.digest == digest:
            read = read._replace(devices=known.slice.devices)
        self._slices[name] = _Stored(compact(resource_slice), digest, read)
        self._slices_of.setdefault(read.pool, set()).add(name)
        self._outdated.add(read.pool)

    def drop_slice(self, resource_slice: ResourceSlice) -> None:
        if known := self._slices.pop(resource_slice.metadata.name, None):
            self._slices_of[known.slice.pool].remove(resource_slice.metadata.name)
            self._outdated.add(known.slice.pool)

    def slices(self) -> Iterator[ResourceSlice]:
        return (from_json(each.encoded, ResourceSlice) for each in list(self._slices.values()))

    def passed_over(self) -> Iterator[str]:
        """Why devices that are published cannot be allocated."""
        for name, stored in self._slices.items():
            if reasons := stored.slice.passed_over:
                yield f"ResourceSlice {name}: devices are passed over, since {reasons[0]}"
        for (driver, name), pool in self.pools.items():
            if not pool.usable:
                yield f"pool {name} of {driver} is passed over: it lacks a slice, or has two devices of one name"

    def put_class(self, device_class: DeviceClass) -> None:
        self.classes[device_class.metadata.name] = device_class
        self._classes_changed()

    def drop_class(self, device_class: DeviceClass) -> None:
        self.classes.pop(device_class.metadata.name, None)
        self._classes_changed()

    def put_rule(self, rule: DeviceTaintRule) -> None:
        name = rule.metadata.name
        if name not in self.rules or self.rules[name].spec != rule.spec:
            self.drop_rule(rule)
            if read := read_taint_rule(rule):
                self._taint_rules[name] = read
                self._rule_changed(read)
        self.rules[name] = rule

    def drop_rule(self, rule: DeviceTaintRule) -> None:
        self.rules.pop(rule.metadata.name, None)
        if read := self._taint_rules.pop(rule.metadata.name, None):
            self._rule_changed(read)

    def taints_on(self, device: DeviceId) -> tuple[Taint, ...]:
        """Those from DeviceTaintRules."""
        return tuple(rule.taint for rule in self._taint_rules.values() if rule.covers(device))

    @property
    def has_changed(self) -> bool:
        return bool(self._outdated) or self._every_node

    def take_changed_nodes(self, every_node: Collection[str]) -> list[str]:
        nodes: set[str] = set()
        for pool_id in sorted(self._outdated):
            nodes |= self._put_together(pool_id)
        self._outdated.clear()
        everywhere, self._every_node = self._every_node or "" in nodes, False
        return sorted(every_node if everywhere else nodes)

    def claimable_on(self, node: str, labels: Mapping[str, str]) -> ClaimableDevices | None:
        """In kube-scheduler's order: by pool, and last those that a pod would have to wait for."""
        near = self._local.get(node, set()).union(p for p in self.spanning if self.pools[p].covers(node, labels))
        pools = [self.pools[each] for each in sorted(near) if self.pools[each].usable]
        reached = {each: None for pool in pools for each in pool.devices if each.reach.covers(node, labels)}
        if not reached:
            return None
        return ClaimableDevices(
            tuple(sorted(reached, key=lambda each: bool(each.binding_conditions))),
            {key: amount for pool in pools for key, amount in pool.counters.items()},
            incomplete=frozenset(driver for driver, name in near if not self.pools[driver, name].usable),
            out_of_reach=tuple(
                each for pool in pools for each in pool.devices if each.counters and each not in reached
            ),
        )

    def allocatable_devices(self, driver: str | None) -> Iterator[SliceDevice]:
        """Those of one driver, or with None those of all."""
        pools = (pool for (its_driver, _), pool in self.pools.items() if driver in (None, its_driver))
        return (device for pool in pools if pool.usable for device in pool.devices)

    def _classes_changed(self) -> None:
        before, self.served = self.served, served_resources(self.classes.values())
        self._every_node |= bool(self.pools) and before != self.served
        self.version += 1

    def _rule_changed(self, rule: TaintRule) -> None:
        driver, name, _ = rule.selector
        self._outdated.update(each for each in self.pools if driver in (None, each[0]) and name in (None, each[1]))
        self._every_node = True  # The agent's cards are in no pool here.

    def _put_together(self, pool_id: PoolId) -> set[str]:
        """Returns the nodes whose devices have changed, with an empty name if they could be any."""
        before, pool = self.pools.get(pool_id), None
        if names := sorted(self._slices_of[pool_id]):
            pool = pool_of([self._slices[name].slice for name in names])
            pool = pool._replace(devices=tuple(map(self._tainted, pool.devices)))
        else:
            del self._slices_of[pool_id]
        if pool == before:
            return set()
        old, new = _nodes(before.devices if before else ()), _nodes(pool.devices if pool else ())
        for device in self.pools.pop(pool_id).devices if before else ():
            del self.devices[device.id]
        for node in old - {""}:
            self._local[node].remove(pool_id)
            if not self._local[node]:
                del self._local[node]
        self.spanning.discard(pool_id)
        if pool:
            self.pools[pool_id] = pool
            self.devices.update((device.id, device) for device in pool.devices)
            for node in new - {""}:
                self._local.setdefault(node, set()).add(pool_id)
            if "" in new or (len(new) > 1 and pool.counters):
                self.spanning.add(pool_id)
        self.changed_pools.add(pool_id)
        self.version += 1
        return old | new

    def _tainted(self, device: SliceDevice) -> SliceDevice:
        taints = self.taints_on(device.id)
        return replace(device, taints=(*device.taints, *taints)) if taints else device


def _nodes(devices: Iterable[SliceDevice]) -> set[str]:
    return {device.reach.node for device in devices}
