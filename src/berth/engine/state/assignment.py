"""A pod's use of a host, and the room that such uses leave."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from berth.engine.devices.free_resources import FreeDevices, FreeResources, Gpus
from berth.model.gang import DeviceRequest, PodRequirements, SchedulingPolicy
from berth.model.node_info import NodeInfo


class Assignment(NamedTuple):
    """It lasts from the decision to bind the pod until the pod has finished or gone."""

    uid: str
    host: str
    shape: PodRequirements
    gpus: Gpus = ()
    gang: str | None = None
    """None for another scheduler's pod, which is never evicted."""
    terms: SchedulingPolicy = SchedulingPolicy()
    started: float = 0
    system: bool = False
    """A DaemonSet's pod or a static one: part of the node, and of nobody's cell."""
    leaving: bool = False
    held: bool = False
    """Room kept for a pod that still waits. It lies on top of whoever is in the way."""
    recorded: Gpus | None = None
    """Set while `gpus` only stand in for its devices: to what the record says, which may be nothing."""

    @property
    def outsider(self) -> bool:
        """It takes from what the host has for seats."""
        return self.gang is None or self.system

    @property
    def ends(self) -> float:
        """When it will be gone at the latest."""
        return self.started + (self.terms.max_runtime or float("inf"))


def in_bytes(shape: PodRequirements, host: NodeInfo, gpus: Gpus) -> PodRequirements:
    """A fraction, once its cards are chosen. A pod is told one size for all of them, so the smallest decides."""
    ask, sizes = shape.gpus, host.board.sizes
    if not ask.fraction or not gpus or max(gpus) >= len(sizes):
        return shape
    return replace(shape, gpus=ask.of(ask.bytes_on(min(sizes[gpu] for gpu in gpus))))


def room_left(host: NodeInfo, bookings: Iterable[Assignment]) -> FreeResources:
    return charged(FreeResources(host.allocatable, FreeDevices.unused(host.board)), bookings)


def charged(room: FreeResources, bookings: Iterable[Assignment]) -> FreeResources:
    free, cards, ports = dict(room.free), list(room.cards.free), room.ports
    blind, sizes = room.cards.blind, room.cards.board.sizes
    for booking in bookings:
        shape, ask = booking.shape, booking.shape.gpus
        for resource, amount in shape.requests:
            free[resource] = free.get(resource, 0) - amount
        for gpu in booking.gpus:
            if gpu < len(cards):
                cards[gpu] = max(0, cards[gpu] - ask.bytes_on(sizes[gpu])) if ask.memory or ask.fraction else 0
        if shape.ports:
            ports = ports.union(shape.ports)
        blind |= booking.recorded is not None
    return FreeResources(free, FreeDevices(room.cards.board, tuple(cards), blind), ports)


def is_crowded_out(booking: Assignment, host: NodeInfo, bookings: Iterable[Assignment]) -> bool:
    """Whether the host's bookings, this one among them, add up to more than it has of something that this one needs."""
    real = [each for each in bookings if not each.held]
    free = room_left(host, real).free
    whole = sum(each.shape.gpus.count for each in real if not each.shape.gpus.shares)
    return any(free.get(name, 0) < 0 for name, _ in booking.shape.requests) or (
        bool(booking.gpus) and whole > len(host.board.gpus)
    )


def presume_devices(host: NodeInfo, bookings: Iterable[Assignment]) -> list[Assignment]:
    """Give stand-in devices to pods whose own are not on record, or cannot be what the record says.

    Returns the bookings that change. A record that was impossible is taken up again once the inventory allows it.
    """
    cards = FreeDevices(host.board, host.board.sizes)  # A pod on a failed card is still on that card.
    changed, unknown = [], []
    # Records come first, then stand-ins that are still possible, so that nobody moves without need.
    for booking in sorted(bookings, key=lambda booking: (booking.recorded is not None, not booking.recorded)):
        ask = booking.shape.gpus
        possible = (gpus for gpus in (booking.recorded, booking.gpus) if gpus is not None and len(gpus) == ask.count)
        gpus = next((gpus for gpus in possible if cards.holds(ask, gpus)), None)
        if gpus is None:
            unknown.append(booking)
            continue
        cards = cards.less(ask, gpus)
        if gpus is booking.recorded:
            changed.append(booking._replace(gpus=gpus, recorded=None))
    for booking in sorted(
        unknown, key=lambda booking: (booking.shape.gpus.shares, booking.shape.gpus.memory, booking.uid)
    ):
        gpus = _stand_ins(cards, booking.shape.gpus)
        cards = cards.less(booking.shape.gpus, gpus)
        changed.append(
            booking._replace(gpus=gpus, recorded=booking.gpus if booking.recorded is None else booking.recorded)
        )
    return changed


def _stand_ins(cards: FreeDevices, ask: DeviceRequest) -> Gpus:
    """Assume the worst: healthy cards, and the roomiest."""
    gpus = cards.board.gpus
    order = sorted(range(len(gpus)), key=lambda g: (not cards.holds(ask, (g,)), not gpus[g].healthy, -cards.free[g]))
    return tuple(sorted(order[: ask.count]))
