"""Reads ResourceSlices of any driver, and puts a pool together from its slices."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from sys import intern
from typing import NamedTuple, TypeAlias

from berth.model.claims import CounterKey, DeviceCapacity, DeviceId, PublishedDevice
from berth.model.errors import BadInput, located
from berth.model.node_rules import NODE_NAME, Requirement, Taint
from berth.model.quantity import parse_thousandths
from berth.translate.dra import fields
from berth.translate.objects import core
from berth.translate.objects.core import ResourceSlice
from berth.translate.objects.decode import UnknownField, every_field, from_document
from berth.translate.objects.resource_claims import DeviceTaintRule
from berth.translate.objects.selectors import read_node_term

PoolId: TypeAlias = tuple[str, str]
"""Driver and name."""

_KEEP_OFF = ("NoSchedule", "NoExecute")


class Flag(Enum):
    """A `bool` attribute. Python's own True would equal the number 1."""

    FALSE = False
    TRUE = True


class Version(NamedTuple):
    text: str


class Reach(NamedTuple):
    """The nodes that can use a device: the one that is named, or else all that meet the requirements."""

    node: str = ""
    requirements: tuple[Requirement, ...] = ()

    def covers(self, node: str, labels: Mapping[str, str]) -> bool:
        if self.node:
            return node == self.node
        return all(each.allows(node if each.key == NODE_NAME else labels.get(each.key)) for each in self.requirements)


@dataclass(frozen=True, eq=False)
class SliceDevice(PublishedDevice):
    reach: Reach = field(default_factory=Reach)
    binds_to_node: bool = False
    binding_conditions: tuple[str, ...] = ()
    binding_failure_conditions: tuple[str, ...] = ()
    spelt_in_full: tuple[str, ...] = ()
    """The capacities that its slice names with a domain."""

    def spelling(self, capacity: str) -> str:
        """As in its slice, which is how kube-scheduler matches what a claim has consumed."""
        return capacity if capacity in self.spelt_in_full else capacity.partition("/")[2]


class Slice(NamedTuple):
    pool: PoolId
    generation: int
    pool_size: int
    devices: tuple[SliceDevice, ...] = ()
    counters: Mapping[CounterKey, int] = {}
    passed_over: tuple[str, ...] = ()
    """Why some of its devices are left out."""


class Pool(NamedTuple):
    devices: tuple[SliceDevice, ...]
    counters: Mapping[CounterKey, int]
    usable: bool
    """Nothing is allocated from a pool that lacks a slice, or that names a device twice."""
    reaches: frozenset[Reach]

    def covers(self, node: str, labels: Mapping[str, str]) -> bool:
        return any(each.covers(node, labels) for each in self.reaches)


class TaintRule(NamedTuple):
    selector: tuple[str | None, str | None, str | None]
    taint: Taint

    def covers(self, device: DeviceId) -> bool:
        return all(wanted in (None, part) for wanted, part in zip(self.selector, device, strict=True))


def read_slice(resource_slice: ResourceSlice) -> Slice:
    try:
        spec = every_field(resource_slice.whole_spec, fields.Slice, "spec")
    except UnknownField as error:  # It still counts as one of its pool's slices.
        pool = from_document(resource_slice.whole_spec.get("pool") or {}, fields.Pool)
        return Slice(
            (resource_slice.driver, pool.name), pool.generation, pool.resource_slice_count, (), {}, (str(error),)
        )
    pool_id = intern(spec.driver), spec.pool.name
    devices, passed_over = [], []
    for position, document in enumerate(spec.devices):
        where = f"spec.devices[{position}]"
        try:
            device = every_field(document, fields.Device, where)
        except UnknownField as error:
            passed_over.append(str(error))
            continue
        with located(where):
            devices.append(_device(pool_id, device, _reach(device if spec.per_device_node_selection else spec)))
    with located("spec.sharedCounters"):
        counters = _counters(pool_id, ((each.name, each.counters) for each in spec.shared_counters))
    return Slice(
        pool_id, spec.pool.generation, spec.pool.resource_slice_count, tuple(devices), counters, tuple(passed_over)
    )


def pool_of(slices: Collection[Slice]) -> Pool:
    """Only the highest generation counts."""
    generation = max(each.generation for each in slices)
    current = [each for each in slices if each.generation == generation]
    devices = {device.id: device for each in current for device in each.devices}
    counters = {key: amount for each in current for key, amount in each.counters.items()}
    is_valid = len(devices) == sum(len(each.devices) for each in current)
    usable = is_valid and all(each.pool_size == len(current) for each in current)
    return Pool(tuple(devices.values()), counters, usable, frozenset(each.reach for each in devices.values()))


def read_taint_rule(rule: DeviceTaintRule) -> TaintRule | None:
    """None if it keeps nothing off any device."""
    spec = every_field(rule.spec, fields.TaintRule, "spec")
    if not (selector := spec.device_selector) or not (taints := read_taints([spec.taint])):
        return None
    return TaintRule((selector.driver, selector.pool, selector.device), taints[0])


def read_taints(taints: Iterable[fields.Taint | core.Taint]) -> tuple[Taint, ...]:
    return tuple(Taint(each.key, each.value, each.effect) for each in taints if each.effect in _KEEP_OFF)


def qualified(driver: str, name: str) -> str:
    """A name without a domain is in the driver's."""
    return intern(name if "/" in name else f"{driver}/{name}")


def _reach(place: fields.Slice | fields.Device) -> Reach:
    if place.node_name or place.all_nodes:
        return Reach(place.node_name)
    terms = place.node_selector.node_selector_terms if place.node_selector else []
    if len(terms) != 1 or not (requirements := read_node_term(terms[0])):
        raise BadInput("nothing says which nodes reach it; set nodeName, allNodes, or a nodeSelector with one term")
    return Reach("", requirements)


def _device(pool: PoolId, device: fields.Device, reach: Reach) -> SliceDevice:
    driver = pool[0]
    return SliceDevice(
        DeviceId(*pool, intern(device.name)),
        {qualified(driver, name): _value(name, each) for name, each in device.attributes.items()},
        {qualified(driver, name): _capacity(each) for name, each in device.capacity.items()},
        device.allow_multiple_allocations,
        _counters(pool, ((each.counter_set, each.counters) for each in device.consumes_counters)),
        read_taints(device.taints),
        reach,
        device.binds_to_node,
        tuple(device.binding_conditions),
        tuple(device.binding_failure_conditions),
        tuple(name for name in device.capacity if "/" in name),
    )


def _value(name: str, attribute: fields.Attribute) -> Hashable:
    if attribute.string is not None:
        return intern(attribute.string)
    if attribute.version is not None:
        return Version(intern(attribute.version))
    if attribute.flag is not None:
        return Flag(attribute.flag)
    if attribute.number is None or abs(attribute.number) >= 2**63:
        raise BadInput(f"attributes[{name}] needs a value; give it an int of 64 bits, a bool, a string or a version")
    return attribute.number


def _capacity(capacity: fields.Capacity) -> DeviceCapacity:
    def amount(text: str | None) -> int | None:
        return None if text is None else parse_thousandths(text)

    value = parse_thousandths(capacity.value)
    if not (policy := capacity.request_policy):
        return DeviceCapacity(value)
    limits = (span.min, span.max, span.step) if (span := policy.valid_range) else ()
    valid = tuple(sorted(map(parse_thousandths, policy.valid_values)))
    return DeviceCapacity(value, amount(policy.default), valid, *map(amount, limits))


def _counters(pool: PoolId, sets: Iterable[tuple[str, Mapping[str, fields.Counter]]]) -> dict[CounterKey, int]:
    return {(*pool, name, key): parse_thousandths(each.value) for name, some in sets for key, each in some.items()}
