"""Work to be placed: what pods require, sets of like pods, and the gangs that they form."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import NamedTuple

from berth.model.affinity import PodAffinityRules
from berth.model.claims import Claim
from berth.model.links import Link
from berth.model.node_info import Device, DeviceClass, NodeDevices, Volumes
from berth.model.node_rules import DerivedNodeRule, NodeRules, Port
from berth.model.quantity import MIB
from berth.model.reasons import Reason
from berth.model.tenant import Guarantee, Tenant

PARTS_PER_GPU = 1_000_000
"""A card, in the parts that a fraction counts."""

ABOVE_ANY_CLASS = 2**31
"""The priority of a team's pod that Berth does not schedule. It keeps the team's own borrowers from evicting the pod.
Against other teams it is capped."""

MILLI_GPU = 1000
"""Usage is counted in thousandths of a device, so that shares add up and compare exactly."""


class DeviceRequest(NamedTuple):
    count: int = 0  # type: ignore[assignment]  # It hides tuple.count, which means nothing here.
    memory: int = 0
    """Bytes on each of `count` distinct cards, or 0 for whole cards."""
    types: tuple[str, ...] = ()
    link: Link = 0
    """The worst link allowed between two of them."""
    fraction: int = 0
    """In place of `memory`: these parts of each card, whatever its size."""
    classes: tuple[DeviceClass, ...] = ()
    """Those that will do, or none for any."""
    undivided: bool = False
    """Whether a part of a card will do only if one of `types` names its division."""
    or_instance: bool = False
    """For a share: whether it can have, in place of that, all of a part of a card that is large enough."""
    cores: bool = False
    """Whether `count` is of cores, each of which is a share of a device."""
    stacks: bool = False
    """Whether several of its shares can be on one device."""
    per_class: tuple[tuple[DeviceClass, int], ...] = ()
    """If it needs whole devices of several classes: how many of each. They add up to `count`."""
    model: str = ""
    """Set while a gang's like pods are tried on one model."""

    @staticmethod
    def for_seat(guarantee: Guarantee, count: int = 1) -> "DeviceRequest":
        link = guarantee.link if count > 1 else 0
        return DeviceRequest(count, 0, guarantee.types, link, 0, guarantee.classes, undivided=True)

    @property
    def unit(self) -> str:
        return (self.classes[0] if self.classes else DeviceClass()).unit

    def split(self) -> list["DeviceRequest"]:
        """A request for each class that it needs."""
        parts = [DeviceRequest(count, types=self.types, classes=(each,)) for each, count in self.per_class]
        return parts or [self]

    def has_class(self, device: Device) -> bool:
        return not self.classes or device.device_class in self.classes

    def accepts(self, device: Device) -> bool:
        """The one rule for which devices a pod or a guarantee can have."""
        if not self.has_class(device):
            return False
        if self.model and not device.is_model(self.model):
            return False
        if self.undivided and device.division:
            return any(device.is_type(each) and device.has_division(each) for each in self.types)
        return not self.types or any(map(device.is_type, self.types))

    def one(self) -> "DeviceRequest":
        """For one whole device of those that it accepts."""
        return DeviceRequest(1, types=self.types, classes=self.classes, undivided=self.undivided, model=self.model)

    @property
    def shares(self) -> bool:
        return self.memory > 0 or self.fraction > 0 or self.cores

    def bytes_on(self, size: int) -> int:
        """What it takes of a card of this size. A fraction is rounded down, so that ten tenths fit any card."""
        if self.cores or (self.or_instance and size == 1):
            return 1
        return max(size * self.fraction // PARTS_PER_GPU, MIB) if self.fraction else self.memory or size

    def of(self, memory: int) -> "DeviceRequest":
        """The same cards, with these bytes on each, or whole for 0."""
        return self._replace(memory=memory, fraction=0, or_instance=self.or_instance and memory > 0)


@lru_cache(maxsize=4096)
def accepted(devices: NodeDevices, request: DeviceRequest) -> tuple[bool, ...]:
    """For each device, whether a pod with this request may be given it."""
    allowed = tuple(map(request.accepts, devices.gpus))
    if devices.scheduler_picks_devices:
        return allowed
    # A device plugin may hand out any of its devices.
    mixed = {gpu.device_class for gpu, ok in zip(devices.gpus, allowed, strict=True) if not ok}
    return tuple(gpu.device_class not in mixed for gpu in devices.gpus)


def milli_gpus(request: DeviceRequest, device: Device) -> int:
    """What a request takes of one device, in thousandths of that device."""
    if request.cores:
        return MILLI_GPU // (device.cores or 1)
    if not device.memory or device.division:
        return MILLI_GPU
    return min(MILLI_GPU, -(-MILLI_GPU * request.bytes_on(device.memory) // device.memory))


@dataclass(frozen=True)
class PodRequirements:
    """Everything about a pod that decides where it fits."""

    requests: tuple[tuple[str, int], ...]
    """Sorted, without zeros and without GPUs. The pod itself is one of `pods`."""
    gpus: DeviceRequest = field(default_factory=DeviceRequest)
    rules: NodeRules = field(default_factory=NodeRules)
    ports: tuple[Port, ...] = ()
    affinity: PodAffinityRules | None = None
    claims: tuple[Claim, ...] = ()
    """Where they are for a node's accelerators, `gpus` counts the fewest that they can get."""
    volumes: Volumes = frozenset()
    """Those that other pods may use too. The rest are counted in `requests`."""

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.requests, self.gpus, self.rules, self.ports, self.affinity, self.claims, self.volumes))

    def also(self, *demands: DerivedNodeRule) -> "PodRequirements":
        return replace(self, rules=replace(self.rules, demands=(*self.rules.demands, *demands)))

    def amount(self, resource: str) -> int:
        return next((amount for name, amount in self.requests if name == resource), 0)


class PodSet(NamedTuple):
    """Like pods that wait for a place."""

    requirements: PodRequirements
    pods: int
    order: int = 0
    """Numbers the pod sets of a gang from 0, by their lowest rank."""


class Group(NamedTuple):
    """Pod sets and smaller groups that are kept together."""

    parts: tuple["PodSet | Group", ...]
    require: str | None = None
    prefer: str | None = None
    peers: tuple[str, ...] = ()
    """Nodes on which members of this group already run."""

    def pod_sets(self) -> Iterator[PodSet]:
        for part in self.parts:
            if isinstance(part, PodSet):
                yield part
            else:
                yield from part.pod_sets()

    @property
    def devices(self) -> int:
        """How many its pods ask for. A share counts as a whole one."""
        return sum(pod_set.pods * pod_set.requirements.gpus.count for pod_set in self.pod_sets())

    def affinity(self) -> list[PodAffinityRules]:
        return [pod_set.requirements.affinity for pod_set in self.pod_sets() if pod_set.requirements.affinity]

    def only(self, orders: Container[int], placed: Mapping[int, Collection[str]]) -> "Group":
        """Just these pod sets. Those in `placed`, on the nodes given there, become peers."""
        parts = (part if isinstance(part, PodSet) else part.only(orders, placed) for part in self.parts)
        kept = tuple(part for part in parts if (part.order in orders if isinstance(part, PodSet) else part.parts))
        peers = {*self.peers, *(node for pod_set in self.pod_sets() for node in placed.get(pod_set.order, ()))}
        return self._replace(parts=kept, peers=tuple(sorted(peers)))

    def changed(self, change: Callable[[PodRequirements], PodRequirements]) -> "Group":
        parts = (
            part._replace(requirements=change(part.requirements)) if isinstance(part, PodSet) else part.changed(change)
            for part in self.parts
        )
        return self._replace(parts=tuple(parts))

    def groups(self) -> Iterator["Group"]:
        yield self
        for part in self.parts:
            if isinstance(part, Group):
                yield from part.groups()


class Capacity(StrEnum):
    ANY = "any"
    GUARANTEED = "guaranteed"
    """Wait rather than borrow."""
    BORROWED = "borrowed"
    """Leave the cells to others."""


class SchedulingPolicy(NamedTuple):
    """Whose gang it is, and what it may take from others."""

    tenant: str | None = None
    priority: int = 0
    capacity: Capacity = Capacity.ANY
    preempts: bool = True
    max_runtime: int = 0
    """Seconds, or 0 for no limit."""
    mixes_models: bool = False
    """Whether like pods may be on different models of device."""
    user: str = ""

    @property
    def is_foreign(self) -> bool:
        """Whether it is another scheduler's pod or a DaemonSet's, which counts as a gang only to be reclaimed."""
        return self.priority == ABOVE_ANY_CLASS

    def capped_priority(self, tenants: Mapping[str, Tenant]) -> int:
        """What its priority counts for against other tenants. Gangs without a tenant are one team."""
        return capped_priority(self.tenant, self.priority, tenants)

    def outranks(self, other: "SchedulingPolicy", tenants: Mapping[str, Tenant]) -> bool:
        if self.tenant == other.tenant:
            return self.priority > other.priority
        return self.capped_priority(tenants) > other.capped_priority(tenants)


def capped_priority(name: str | None, priority: int, tenants: Mapping[str, Tenant]) -> int:
    if not tenants:
        return priority
    tenant = tenants.get(name or "")
    return min(priority, tenant.max_priority if tenant else 0)


@dataclass(frozen=True, slots=True)
class Gang:
    """Pods that are placed all at once or not at all. An independent pod is a gang of one."""

    key: str
    group: Group
    """What waits. Members that run have assignments, and show here only as peers."""
    members: tuple[tuple[str, ...], ...]
    """The UIDs of those who wait, by pod set and then by rank."""
    policy: SchedulingPolicy = field(default_factory=SchedulingPolicy)
    created: float = 0
    blocked: Reason | None = None
    """Why it cannot start however much room there is."""
    whole: "Gang | None" = None
    """The same gang, with the members that it could start without."""
    title: str = ""
    """Its namespace and name, as in vision/train."""
    joins_another: bool = False
    """It is an optional member of another gang, and its peers are that gang's."""

    @property
    def has_started(self) -> bool:
        return bool(self.group.peers) and not self.joins_another

    @property
    def ask(self) -> tuple[Group, SchedulingPolicy]:
        """Gangs with the same ask fit the same places, for however long they want them."""
        return self.group, self.policy._replace(max_runtime=0) if self.policy.max_runtime else self.policy

    def also(self, *rules: DerivedNodeRule) -> "Gang":
        """With more rules for the nodes of all its pods."""
        group = self.group.changed(lambda each: each.also(*rules))
        return replace(self, group=group, whole=self.whole and self.whole.also(*rules))


def title_for(reader: str, title: str, tenant: str | None) -> str:
    """What a message for the gang titled `reader` may call another. A job's name stays in its namespace."""
    if reader.rpartition("/")[0] == title.rpartition("/")[0]:
        return title
    return f"a job of {tenant}" if tenant else "a job in another namespace"
