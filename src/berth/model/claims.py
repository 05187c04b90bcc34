"""Dynamic Resource Allocation: the devices that drivers publish, what claims ask of them, and what is allocated.

Quantities are in thousandths, so that `500m` is whole.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from berth.model.node_rules import Taint, Toleration

Amounts: TypeAlias = tuple[tuple[str, int], ...]
"""By the name of a capacity, with its domain."""

CounterKey: TypeAlias = tuple[str, str, str, str]
"""Driver, pool, counter set and counter."""


class DeviceId(NamedTuple):
    driver: str
    pool: str
    name: str


class DeviceCapacity(NamedTuple):
    """The other fields are its `requestPolicy`, which only a shared device has."""

    value: int
    default: int | None = None
    valid: tuple[int, ...] = ()
    """In rising order."""
    least: int | None = None
    most: int | None = None
    step: int | None = None

    def charged_for(self, asked: int | None) -> int | None:
        """What a request takes of it, or None if the policy allows no such amount."""
        if asked is None:
            return self.value if self.default is None else self.default
        if self.valid:
            return next((each for each in self.valid if each >= asked), None)
        if self.least is not None:
            above = max(0, asked - self.least)
            asked = self.least + (-(-above // self.step) * self.step if self.step else above)
        return None if self.most is not None and asked > self.most else asked


@dataclass(frozen=True, eq=False)
class PublishedDevice:
    """Compared by identity, since what is worked out about a device is remembered by it."""

    id: DeviceId
    attributes: Mapping[str, Hashable] = field(default_factory=dict)
    """By name, with its domain. Values of different types are unequal."""
    capacity: Mapping[str, DeviceCapacity] = field(default_factory=dict)
    shared: bool = False
    """Whether several claims can each have a part of its capacity."""
    counters: Mapping[CounterKey, int] = field(default_factory=dict)
    """What it consumes of its pool's while it is allocated."""
    taints: tuple[Taint, ...] = ()
    """Those that keep claims off."""


Selector: TypeAlias = Callable[[PublishedDevice], bool]
"""It never raises. Equal expressions must be equal values, or like pods would not be seen to be alike."""


@dataclass(frozen=True, eq=False)
class ClaimableDevices:
    """The published devices that one node can reach. Compared by identity."""

    devices: tuple[PublishedDevice, ...]
    counters: Mapping[CounterKey, int] = field(default_factory=dict)
    accelerators: Mapping[DeviceId, int] = field(default_factory=dict)
    """For those that are among the node's GPUs, their index there."""
    resources: frozenset[str] = frozenset()
    """The extended resources that a device class serves here, since the node does not advertise them."""
    out_of_reach: tuple[PublishedDevice, ...] = ()
    """Other nodes' devices that consume the same counters."""
    incomplete: frozenset[str] = frozenset()
    """The drivers with a pool here that lacks a slice. Nobody can be given all of their devices."""
    _matching: dict[tuple[Selector, ...], tuple[PublishedDevice, ...]] = field(default_factory=dict, repr=False)

    def matching(self, selectors: tuple[Selector, ...]) -> tuple[PublishedDevice, ...]:
        if selectors not in self._matching:
            if len(self._matching) > _MOST_SELECTORS:
                self._matching.clear()
            self._matching[selectors] = tuple(each for each in self.devices if all(test(each) for test in selectors))
        return self._matching[selectors]


_MOST_SELECTORS = 64


class ClaimRequest(NamedTuple):
    name: str
    """As in an allocation: `request`, or `request/alternative`."""
    selectors: tuple[Selector, ...]
    """Its class's, and then its own."""
    number: int | None = 1
    """None for all that match."""
    capacity: Amounts = ()
    tolerations: tuple[Toleration, ...] = ()
    admin_access: bool = False

    def tolerates(self, device: PublishedDevice) -> bool:
        return all(any(each.tolerates(taint) for each in self.tolerations) for taint in device.taints)

    def asked_of(self, device: PublishedDevice) -> dict[str, int]:
        """A capacity that is named without a domain is in that of the device's driver."""
        return {name if "/" in name else f"{device.id.driver}/{name}": amount for name, amount in self.capacity}


class Constraint(NamedTuple):
    attribute: str
    distinct: bool = False
    """Whether the devices' values must all differ. Otherwise they must be equal."""
    requests: frozenset[str] = frozenset()
    """Empty for all."""

    def covers(self, request: ClaimRequest) -> bool:
        return not self.requests or not self.requests.isdisjoint((request.name, request.name.partition("/")[0]))


class Claim(NamedTuple):
    """One that is yet to be allocated."""

    name: str
    """In the pod's spec.resourceClaims, so that the pods of one template have equal claims."""
    requests: tuple[tuple[ClaimRequest, ...], ...]
    """For each request, its alternatives in order of preference."""
    constraints: tuple[Constraint, ...] = ()
    resource: str = ""
    """If set, the claim stands for this extended resource, and counts only on a node where a class serves it."""


class AllocatedDevice(NamedTuple):
    claim: str
    request: str
    device: DeviceId
    consumed: Amounts | None = None
    """Of a shared device. None for all of a device."""
    admin_access: bool = False


Allocation: TypeAlias = tuple[AllocatedDevice, ...]
