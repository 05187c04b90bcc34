"""Cells and their seats."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from berth.engine.devices.free_resources import Gpus
from berth.model.gang import DeviceRequest, PodRequirements
from berth.model.tenant import Guarantee, SeatSize

UNCONTENDED = "GPUs whose part of the host is free of other schedulers' pods"
CPU_EACH = "CPU per GPU"
MEMORY_EACH = "memory per GPU"
"""With `whole_node`, these are the resources of the views in which seats are placed."""

_MOST_DIVISIONS = 16


def whole_node(gpus: int) -> str:
    return f"an unseated node of {gpus} GPUs"


@dataclass(eq=False)
class Cell:
    tenant: str
    guarantee: Guarantee
    seats: list["Seat"] = field(default_factory=list)
    """Empty until the cell is first seated. After that, a seat that loses its host stays, and waits for another."""
    committed: bool = False
    """Its tenant can have relied on its seats, so no other cell's move may make them worse."""
    restored: bool = False
    """It was seated before a restart, and is seated again before cells that were not."""
    busy_seats: int = 0
    """How many have users."""

    @property
    def seated_gpus(self) -> int:
        return sum(len(seat.gpus) for seat in self.seats)

    @property
    def occupied(self) -> bool:
        return self.busy_seats > 0


@dataclass(eq=False)
class Seat:
    """The part of a cell that lies on one node."""

    cell: Cell = field(repr=False)
    size: SeatSize
    node: str | None = None
    gpus: Gpus = ()
    users: set[str] = field(default_factory=set)
    """The guaranteed pods in it. A seat without any can be moved."""


class PerGpuResources(NamedTuple):
    """What a seat's host gives each of its GPUs."""

    cpu: int = 0
    memory: int = 0
    uncontended: bool = False


def seat_requirements(guarantee: Guarantee, size: SeatSize, uncontended: bool = False) -> PodRequirements:
    """A seat is placed like a pod."""
    requests = [(whole_node(size.gpus), 1)] * size.whole + [(UNCONTENDED, size.gpus)] * uncontended
    return PodRequirements(
        tuple(requests), DeviceRequest(size.gpus, 0, guarantee.types, guarantee.link), guarantee.rules
    )


def divisions(guarantee: Guarantee, nodes: Mapping[int, int], largest: int) -> list[list[SeatSize]]:
    """Ways to make a cell of whole nodes and a remainder, fewest seats first.

    `nodes` counts the whole nodes on offer by size; `largest` is the size of the largest, whole or not.
    """
    if guarantee.link or guarantee.level == "node":
        return [[SeatSize(guarantee.gpus, False)]]

    def divide(gpus: int, sizes: list[int]) -> Iterator[list[SeatSize]]:
        if gpus <= largest:
            yield [SeatSize(gpus, False)]
        for position, size in enumerate(sizes):
            smaller = sizes[position + 1 :]
            for number in range(min(nodes[size], (gpus - 1) // size), 0, -1):
                if gpus - number * size > largest + sum(nodes[each] * each for each in smaller):
                    break
                for rest in divide(gpus - number * size, smaller):
                    yield [SeatSize(size, size < largest)] * number + rest

    sizes = sorted(nodes, reverse=True)
    found = list(islice(divide(guarantee.gpus, sizes), _MOST_DIVISIONS))
    # A domain often has nodes of one size only.
    found += [each for size in sizes for each in divide(guarantee.gpus, [size]) if each not in found]
    return sorted(found, key=len)
