"""The one fit test. Placing, preempting, seating and explaining all read it."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from berth.engine.arrays import Floats, Ints
from berth.engine.devices.claim_fit import claim_slots
from berth.engine.devices.free_resources import FreeDevices, FreeResources, Gpus
from berth.engine.devices.selection import gpu_slots, largest_share
from berth.engine.state.view import View
from berth.model.gang import DeviceRequest, Group, PodRequirements, accepted

GPUS = "GPUs"
PORTS = "hostPort"
CLAIMS = "resourceClaims"

PLENTY = 1 << 20
"""More pods than any node holds, and few enough to add up safely."""


def slots(view: View, requirements: PodRequirements) -> Ints:
    """How many pods of this shape each row could take at once."""

    def compute() -> Ints:
        result = view.node_filter.allowed(requirements.rules) * PLENTY
        for _, limit in limits(view, requirements):
            np.minimum(result, limit, out=result)
        return result

    return view.column(requirements, compute)


def has_slots(view: View, requirements: PodRequirements, pods: int) -> bool:
    """Whether the rows could take this many between them. To hear no again costs only the rows that have changed."""
    # Gangs that differ only in CPU or memory share the answer for their devices.
    if (request := requirements.gpus).count and not view.adds_up_to(
        pods, request, lambda: card_slots(view, request), lambda room: gpu_slots(room.cards, request)
    ):
        return False
    return view.adds_up_to(
        pods, requirements, lambda: slots(view, requirements), lambda room: room_slots(room, requirements)
    )


def may_hold(view: View, group: Group) -> bool:
    """False if a search is sure to fail."""
    return all(has_slots(view, pod_set.requirements, pod_set.pods) for pod_set in group.pod_sets())


def limits(view: View, requirements: PodRequirements) -> Iterator[tuple[str, Ints]]:
    """Each thing that runs out, and the number of pods that it allows on each row."""
    if requirements.gpus.count:
        yield GPUS, card_slots(view, requirements.gpus)
    drivers = _drivers(requirements) if requirements.volumes else ()
    for resource, amount in requirements.requests:
        if resource not in drivers:
            yield resource, view.free(resource) // amount
    for driver in drivers:
        slots_in = partial(_volume_slots, requirements=requirements, driver=driver)
        yield driver, view.count((driver, requirements), slots_in, np.ones(len(view), bool))
    if requirements.ports:
        limit = np.ones(len(view), np.int64)
        for row in view.rows_with_ports:
            limit[row] = _ports_free(view.rooms[row], requirements)
        yield PORTS, limit
    if requirements.claims:
        key, rows = (requirements.claims, requirements.gpus), view.node_filter.allowed(requirements.rules)
        yield CLAIMS, view.count(key, lambda room: claim_slots(room, requirements), rows)


def card_slots(view: View, request: DeviceRequest) -> Ints:
    key, slots_on = ("slots", request), partial(gpu_slots, request=request)

    def compute() -> Ints:
        if not request.memory and not request.fraction:
            return view.measure(key, slots_on).astype(np.int64)
        # Shares of many sizes leave each node in a state of its own, most of them too full to need measuring.
        most, part = view.measure_each("largest share", largest_share, 2)
        (rows,) = (part >= request.fraction if request.fraction else most >= request.memory).nonzero()
        result = np.zeros(len(view), np.int64)
        result[rows] = view.measure(key, slots_on, rows)
        return result

    return view.column(key, compute)


def card_counts(view: View) -> Floats:
    """Whether they are free or not."""
    return view.measure("gpus", lambda cards: len(cards.free))


def pool_sizes(view: View, request: DeviceRequest) -> Ints:
    """How many devices each row has, free or not, of the classes in which the request accepts any."""

    def size(cards: FreeDevices) -> int:
        allowed = accepted(cards.devices, request)
        return sum(len(pool) for pool in cards.devices.pools.values() if any(allowed[gpu] for gpu in pool))

    return view.measure(("pool", request), size).astype(np.int64)


def any_free_device(view: View) -> bool:
    """Whole, or in part."""
    return bool(view.measure("any room", lambda cards: any(cards.free)).any())


def room_slots(room: FreeResources, requirements: PodRequirements) -> int:
    """`limits` for a single room, where arrays would cost more than they save."""
    limit = gpu_slots(room.cards, requirements.gpus) if requirements.gpus.count else PLENTY
    for resource, amount in requirements.requests:
        limit = min(limit, max(0, room.free.get(resource, 0)) // amount)
    for driver in _drivers(requirements) if requirements.volumes else ():
        limit = min(limit, _volume_slots(room, requirements, driver))
    if limit and requirements.claims:
        limit = min(limit, claim_slots(room, requirements))
    return min(limit, _ports_free(room, requirements)) if requirements.ports else limit


def takes(room: FreeResources, requirements: PodRequirements, gpus: Gpus) -> bool:
    """Whether one pod fits on exactly these GPUs."""
    enough = all(room.free.get(resource, 0) >= amount for resource, amount in requirements.requests)
    if enough and requirements.volumes:
        enough = all(_volume_slots(room, requirements, driver) for driver in _drivers(requirements))
    enough = enough and (not requirements.claims or room.allocate(requirements.claims, gpus) is not None)
    return enough and room.cards.holds(requirements.gpus, gpus) and _ports_free(room, requirements)


def _drivers(requirements: PodRequirements) -> list[str]:
    return sorted({driver for driver, _ in requirements.volumes})


def _volume_slots(room: FreeResources, requirements: PodRequirements, driver: str) -> int:
    """The volumes that the pods share are attached once, unless they are already. Each pod's own come on top."""
    missing = sum(each == driver for each, _ in requirements.volumes - room.volumes)
    left, own = room.free.get(driver, 0) - missing, requirements.amount(driver)
    return 0 if left < 0 else min(left // own, PLENTY) if own else PLENTY


def _ports_free(room: FreeResources, requirements: PodRequirements) -> bool:
    return not any(port.clashes(used) for port in requirements.ports for used in room.ports)
