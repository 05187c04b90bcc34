"""The one fit test. Placing, preempting, seating and explaining all read it."""

from collections.abc import Iterator

import numpy as np

from berth.engine.devices.free_resources import FreeResources, Gpus
from berth.engine.devices.link_sets import Ints
from berth.engine.devices.selection import gpu_slots
from berth.engine.state.view import Floats, View
from berth.model.gang import DeviceRequest, PodRequirements

GPUS = "GPUs"
PORTS = "hostPort"

PLENTY = 1 << 20
"""More pods than any node holds, and few enough to add up safely."""


def slots(view: View, shape: PodRequirements) -> Ints:
    """How many pods of this shape each row could take at once."""
    result = view.eligibility.allowed(shape.rules) * PLENTY
    for _, limit in limits(view, shape):
        np.minimum(result, limit, out=result)
    return result


def limits(view: View, shape: PodRequirements) -> Iterator[tuple[str, Ints]]:
    """Each thing that runs out, and the number of pods that it allows on each row."""
    if shape.gpus.count:
        yield GPUS, card_slots(view, shape.gpus)
    for resource, amount in shape.requests:
        yield resource, view.free(resource) // amount
    if shape.ports:
        limit = np.ones(len(view), np.int64)
        for row in view.rows_with_ports:
            limit[row] = _ports_free(view.rooms[row], shape)
        yield PORTS, limit


def card_slots(view: View, ask: DeviceRequest) -> Ints:
    return view.measure(("slots", ask), lambda cards: gpu_slots(cards, ask)).astype(np.int64)


def card_counts(view: View) -> Floats:
    """Whether they are free or not."""
    return view.measure("gpus", lambda cards: len(cards.free))


def room_slots(room: FreeResources, shape: PodRequirements) -> int:
    """`limits` for a single room, where arrays would cost more than they save."""
    limit = gpu_slots(room.cards, shape.gpus) if shape.gpus.count else PLENTY
    for resource, amount in shape.requests:
        limit = min(limit, max(0, room.free.get(resource, 0)) // amount)
    return min(limit, _ports_free(room, shape)) if shape.ports else limit


def takes(room: FreeResources, shape: PodRequirements, gpus: Gpus) -> bool:
    """Whether one pod fits on exactly these GPUs."""
    enough = all(room.free.get(resource, 0) >= amount for resource, amount in shape.requests)
    return enough and room.cards.holds(shape.gpus, gpus) and _ports_free(room, shape)


def _ports_free(room: FreeResources, shape: PodRequirements) -> bool:
    return not any(port.clashes(used) for port in shape.ports for used in room.ports)
