"""Cells and their seats. A cell is one guarantee of a tenant, and its seats are the devices set aside for it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from berth.engine.arrays import Mask
from berth.engine.devices.free_resources import Gpus
from berth.engine.placement import fit
from berth.engine.state.view import Layout, View
from berth.model.gang import DeviceRequest, PodRequirements
from berth.model.tenant import Guarantee, SeatSize

UNCONTENDED = "GPUs whose part of the node is free of other schedulers' pods"
CPU_EACH = "CPU per GPU"
MEMORY_EACH = "memory per GPU"
"""With `whole_node`, these are the resources of the views in which seats are placed."""


def whole_node(gpus: int) -> str:
    return f"an unseated node of {gpus} GPUs"


@dataclass(eq=False)
class Cell:
    tenant: str
    """Empty until its guarantee starts."""
    guarantee: Guarantee
    seats: list["Seat"] = field(default_factory=list)
    """Empty until the cell is first seated. After that, a seat that loses its node stays, and waits for another."""
    committed: bool = False
    """Its tenant may rely on the CPU and memory of its seats. Only seating another guarantee can lower them."""
    restored: bool = False
    """It was seated before a restart, or had nodes earmarked until its date. It is seated before new cells."""
    retiring: bool = False
    """Its guarantee has been edited away, and it stays in force until the cells that replace it are seated."""
    would_demote: bool = False
    """It could replace retiring cells, but waits because work in them would lose its guarantee."""
    search_gave_up: bool = False
    """The last search for its missing seats stopped at a limit, so there may be room for them."""
    busy_seats: int = 0
    """How many of its seats have users."""
    barred: frozenset[str] = frozenset()
    """Nodes that are kept for a booking. A seat of its that is there may stay, but none may come."""

    @property
    def seated_gpus(self) -> int:
        return sum(len(seat.gpus) for seat in self.seats)

    @property
    def occupied(self) -> bool:
        return self.busy_seats > 0

    @property
    def shaped(self) -> bool:
        """Its seats must stay together in one domain."""
        return bool(self.guarantee.level) and len(self.seats) > 1

    @property
    def pinned(self) -> bool:
        """Work in it has fixed its domain."""
        return self.occupied and self.shaped


@dataclass(eq=False)
class Seat:
    """The part of a cell that lies on one node."""

    cell: Cell = field(repr=False)
    size: SeatSize
    node: str | None = None
    gpus: Gpus = ()
    users: set[str] = field(default_factory=set)
    """The guaranteed pods that it is used for. A seat without any can be moved."""
    overflow: dict[str, Gpus] = field(default_factory=dict)
    """The users that run on unpromised devices instead, each with the devices here that it counts as using."""

    @property
    def confined(self) -> bool:
        """It cannot leave its node, or its cell's domain."""
        return bool(self.users) or self.cell.pinned


def seats_at(positions: Iterable[tuple[Cell, int]]) -> set[Seat]:
    """A position that its cell no longer has is left out."""
    return {seat for cell, position in positions for seat in cell.seats[position : position + 1]}


class PerGpuResources(NamedTuple):
    """The CPU and memory that a seat's node has for each GPU."""

    cpu: int = 0
    memory: int = 0
    uncontended: bool = False
    """Whether other schedulers' pods leave all of that free."""

    @staticmethod
    def best_of(some: Iterable["PerGpuResources"]) -> "PerGpuResources":
        cpu, memory, uncontended = zip(PerGpuResources(), *some, strict=True)
        return PerGpuResources(max(cpu), max(memory), any(uncontended))


def seat_requirements(guarantee: Guarantee, size: SeatSize, uncontended: bool = False) -> PodRequirements:
    """The seat described as a pod, so that the search for pods can place it."""
    requests = [(whole_node(size.gpus), 1)] * size.whole + [(UNCONTENDED, size.gpus)] * uncontended
    return PodRequirements(tuple(requests), DeviceRequest.for_seat(guarantee, size.gpus), guarantee.rules)


def allowed_rows(layout: Layout, cell: Cell) -> Mask:
    """The nodes that the guarantee's rules allow. Once a seat is in use, they must also be in that seat's domain."""
    tier = layout.tree.bound(cell.guarantee.level)
    if tier is None:
        return np.zeros(len(layout.nodes), bool)
    rows = layout.node_filter.allowed(cell.guarantee.rules) & layout.tree.labelled[tier]
    if cell.barred:
        rows &= unbarred_rows(layout, cell)
    if (domain := _busy_domain(layout, cell, tier)) is not None:
        rows &= layout.tree.rows(tier, domain)
    return rows


def allows_node(layout: Layout, cell: Cell, node: str) -> bool:
    """`allowed_rows` for a single node, where arrays would cost more than they save."""
    tree, (row,) = layout.tree, layout.rows_of[node]
    tier = tree.bound(cell.guarantee.level)
    if tier is None or node in cell.barred:
        return False
    if _busy_domain(layout, cell, tier) not in (None, tree.domain_of[tier].item(row)):
        return False
    return bool(tree.labelled[tier][row] and layout.node_filter.allowed(cell.guarantee.rules)[row])


def _busy_domain(layout: Layout, cell: Cell, tier: int) -> int | None:
    for seat in cell.seats if cell.occupied and tier < layout.tree.top else ():
        if seat.users and seat.node:
            return layout.tree.domain_of[tier].item(layout.rows_of[seat.node][0])
    return None


def unbarred_rows(layout: Layout, cell: Cell) -> Mask:
    rows = np.ones(len(layout.nodes), bool)
    for node in cell.barred:
        rows[layout.rows_of.get(node, [])] = False
    return rows


def rows_of_type(view: View, guarantee: Guarantee) -> Mask:
    """The nodes that the guarantee's rules allow, and that have a free device of its type in this view."""
    has_type = fit.card_slots(view, DeviceRequest.for_seat(guarantee)) > 0
    return has_type & view.node_filter.allowed(guarantee.rules)


def is_one_seat(guarantee: Guarantee) -> bool:
    return bool(guarantee.link) or guarantee.level == "node"


def divisions(guarantee: Guarantee, nodes: Mapping[int, int], largest: int, limit: int) -> list[list[SeatSize]]:
    """Ways to make a cell of whole nodes and a remainder, fewest seats first.

    `nodes` counts the whole nodes on offer by size; `largest` is the size of the largest, whole or not.
    The list has the first `limit` ways, and those that use whole nodes of one size only.
    """
    if is_one_seat(guarantee):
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
    found = list(islice(divide(guarantee.gpus, sizes), limit))
    # A domain often has nodes of one size only.
    found += [each for size in sizes for each in divide(guarantee.gpus, [size]) if each not in found]
    return sorted(found, key=len)
