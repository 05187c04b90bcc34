"""A pod's use of a node, and the room that such uses leave."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from enum import Enum, auto
from math import inf
from typing import NamedTuple

from berth.engine.devices.free_resources import FreeClaimable, FreeDevices, FreeResources, Gpus
from berth.model.claims import Allocation
from berth.model.gang import DeviceRequest, PodRequirements, SchedulingPolicy
from berth.model.node_info import NodeInfo


class State(Enum):
    RESERVED = auto()
    """Room is kept for a pod that still waits. It overlaps whoever has yet to leave that room."""
    ASSUMED = auto()
    """The pod is bound, or its bind has been decided. No later decision waits for that bind."""
    EVICTING = auto()
    """Its eviction has been decided, and the API server does not show it yet."""
    VACATING = auto()
    """The pod is terminating, though not by eviction. Its gang keeps the room for a replacement."""
    VACANT = auto()
    """There is no pod. The gang keeps the room for one that its workload has yet to create."""
    TERMINATING = auto()
    STUCK = auto()
    """Still there well after its grace period. It has left its gang, and no plan counts on its room."""


# Looking a member up on its class is slow enough to show in a profile.
_RESERVED, _ASSUMED, _EVICTING, _TERMINATING = State.RESERVED, State.ASSUMED, State.EVICTING, State.TERMINATING
_VACATING, _VACANT = State.VACATING, State.VACANT

TRANSITIONS: Mapping[State | None, Set[State]] = {
    None: {State.RESERVED, State.ASSUMED, State.VACANT, State.TERMINATING},
    State.RESERVED: {State.ASSUMED},
    State.ASSUMED: {State.EVICTING, State.VACATING, State.TERMINATING},
    State.VACATING: {State.TERMINATING},
    State.VACANT: set(),
    State.EVICTING: {State.ASSUMED, State.TERMINATING},
    State.TERMINATING: {State.STUCK},
    State.STUCK: set(),
}
"""The states that may follow each. None is having no assignment, which may follow any state."""


class Assignment(NamedTuple):
    """A pod's use of a node, from the decision to keep room for it until it has finished or gone."""

    uid: str
    node: str
    requirements: PodRequirements
    gpus: Gpus = ()
    gang: str | None = None
    """None for a pod that is never evicted, as most of other schedulers' are not."""
    policy: SchedulingPolicy = SchedulingPolicy()
    started: float = 0
    system: bool = False
    """A DaemonSet's pod or a static one: part of the node, and of nobody's cell."""
    state: State = State.ASSUMED
    recorded: Gpus | None = None
    """Set while `gpus` are only assumed: to the devices that the pod's record names, which may be none."""
    budgets: tuple[str, ...] = ()
    """The disruption budgets that its eviction would count against."""
    grace_ends: float = inf
    """Of a terminating pod: its `deletionTimestamp`."""
    allocation: Allocation | None = ()
    """The devices of its claims. None until they are chosen, which is when its gang starts."""
    evictable: bool = True
    """False while its workload cannot be read, since it could be neither judged nor requeued."""

    @property
    def reserved(self) -> bool:
        return self.state is _RESERVED

    @property
    def running(self) -> bool:
        """Whether it takes an eviction to get this room. That is so of room which a gang keeps, too."""
        return self.state is _ASSUMED or self.state is _VACANT or self.state is _VACATING

    @property
    def kept(self) -> bool:
        return self.state is _VACANT or self.state is _VACATING

    @property
    def has_pod(self) -> bool:
        return self.state is not _RESERVED and self.state is not _VACANT

    @property
    def leaving(self) -> bool:
        return self.state is _EVICTING or self.state is _TERMINATING

    @property
    def outsider(self) -> bool:
        """It takes from what the node has for seats."""
        return self.gang is None or self.system

    @property
    def ends(self) -> float:
        """When it will be gone at the latest."""
        return self.started + (self.policy.max_runtime or inf)


def in_bytes(requirements: PodRequirements, node: NodeInfo, gpus: Gpus) -> PodRequirements:
    """A fraction, once its cards are chosen. A pod is told one size for all of them, so the smallest decides."""
    request, sizes = requirements.gpus, node.devices.sizes
    if not (request.fraction or request.or_instance) or not gpus or max(gpus) >= len(sizes):
        return requirements
    if node.devices.gpus[gpus[0]].division:
        return replace(requirements, gpus=request.of(0))
    if not request.fraction:
        return requirements
    return replace(requirements, gpus=request.of(request.bytes_on(min(sizes[gpu] for gpu in gpus))))


def room_left(node: NodeInfo, assignments: Iterable[Assignment]) -> FreeResources:
    empty = FreeResources(node.allocatable, FreeDevices.unused(node.devices), claimable=FreeClaimable.unused(node))
    return charged(empty, assignments)


def charged(room: FreeResources, assignments: Iterable[Assignment]) -> FreeResources:
    free, cards, ports = dict(room.free), list(room.cards.free), room.ports
    used_devices_unknown, sizes = room.cards.used_devices_unknown, room.cards.devices.sizes
    claimable, unallocated, volumes = room.claimable, [], room.volumes
    for assignment in assignments:
        requirements, request = assignment.requirements, assignment.requirements.gpus
        if claimable and assignment.allocation is None:
            unallocated.append(assignment)
        elif claimable and assignment.allocation:
            claimable = claimable.less(assignment.allocation)
        for resource, amount in requirements.requests:
            free[resource] = free.get(resource, 0) - amount
        for gpu in assignment.gpus:
            if gpu < len(cards):
                cards[gpu] = max(0, cards[gpu] - request.bytes_on(sizes[gpu])) if request.shares else 0
        if requirements.ports:
            ports = ports.union(requirements.ports)
        if requirements.volumes:
            volumes |= requirements.volumes
        used_devices_unknown |= assignment.recorded is not None
    # What each takes depends on those before it, and undoing a transaction can change the order on a node.
    for assignment in sorted(unallocated, key=lambda each: each.uid) if unallocated else ():
        claimable = claimable and claimable.less_a_pod(assignment.requirements.claims, assignment.gpus)
    devices = FreeDevices(room.cards.devices, tuple(cards), used_devices_unknown)
    left = FreeResources(free, devices, ports, claimable, room.volumes)
    return left if volumes is room.volumes else left.attaching(volumes)


def is_crowded_out(assignment: Assignment, node: NodeInfo, assignments: Iterable[Assignment]) -> bool:
    """Whether the node is overcommitted in something that this assignment needs. `assignments` include it."""
    real = [each for each in assignments if not each.reserved]
    free = room_left(node, real).free
    whole = sum(each.requirements.gpus.count for each in real if not each.requirements.gpus.shares)
    needs = (*assignment.requirements.requests, *assignment.requirements.volumes)
    return any(free.get(name, 0) < 0 for name, _ in needs) or (bool(assignment.gpus) and whole > len(node.devices.gpus))


def presume_devices(node: NodeInfo, assignments: Iterable[Assignment]) -> list[Assignment]:
    """Give placeholder devices to pods whose own are not on record, or cannot be what the record says.

    Returns the assignments that change. A record that was impossible is taken up again once the inventory allows it.
    """
    cards = FreeDevices(node.devices, node.devices.sizes)  # A pod on a failed card is still on that card.
    changed, unknown = [], []
    # Records come first, then placeholders that are still possible, so that nobody moves without need.
    for assignment in sorted(
        assignments, key=lambda assignment: (assignment.recorded is not None, not assignment.recorded)
    ):
        request = assignment.requirements.gpus
        possible = (
            gpus for gpus in (assignment.recorded, assignment.gpus) if gpus is not None and len(gpus) == request.count
        )
        gpus = next((gpus for gpus in possible if _could_be(cards, request, gpus)), None)
        if gpus is None:
            unknown.append(assignment)
            continue
        cards = cards.less(request, gpus)
        if gpus is assignment.recorded:
            changed.append(assignment._replace(gpus=gpus, recorded=None))
    for assignment in sorted(
        unknown,
        key=lambda assignment: (
            assignment.requirements.gpus.shares,
            assignment.requirements.gpus.memory,
            assignment.uid,
        ),
    ):
        gpus = _assumed_devices(cards, assignment.requirements.gpus)
        cards = cards.less(assignment.requirements.gpus, gpus)
        changed.append(
            assignment._replace(
                gpus=gpus, recorded=assignment.gpus if assignment.recorded is None else assignment.recorded
            )
        )
    return changed


def _could_be(cards: FreeDevices, request: DeviceRequest, gpus: Gpus) -> bool:
    if not cards.holds(request, gpus) or (not request.stacks and len(set(gpus)) < len(gpus)):
        return False
    devices = [cards.devices.gpus[gpu] for gpu in gpus]
    return all(sum(map(each.has_class, devices)) == each.count for each in request.split())


def _assumed_devices(cards: FreeDevices, request: DeviceRequest) -> Gpus:
    """Assume the worst: healthy cards, and the roomiest. Cores are only counted, so they fill one device at a time."""
    if request.per_class:
        return tuple(sorted(gpu for each in request.split() for gpu in _assumed_devices(cards, each)))
    gpus = cards.devices.gpus
    own = [index for index, gpu in enumerate(gpus) if request.has_class(gpu)]
    if request.cores:
        order = [gpu for gpu in sorted(own, key=cards.free.__getitem__) for _ in range(cards.free[gpu])]
    else:
        order = sorted(own, key=lambda g: (not cards.holds(request, (g,)), not gpus[g].healthy, -cards.free[g]))
    return tuple(sorted(order[: request.count]))
