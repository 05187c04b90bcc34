"""Seats many cells at once, exactly, as an integer program. It is for when seating them one at a time has failed.

Cells with the same needs are counted together, and so are nodes that offer the same. The variables count:

1. the cells of each kind that go to each domain, divided into seats in each way;
2. the seats of each kind of cell, and each size, that go to each kind of node;
3. the nodes of each kind that are packed with seats in each way.

So the program grows with the variety of the cluster and the number of its domains, rather than with its nodes.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple, TypeAlias

import numpy as np

from berth.engine.arrays import Ints, Mask
from berth.engine.devices.free_resources import Gpus
from berth.engine.guarantees.cells import Cell, divisions, seat_requirements
from berth.engine.guarantees.integer_program import IntegerProgram
from berth.engine.guarantees.node_packings import Packing, packings, simplest
from berth.engine.placement import fit
from berth.engine.state.view import View
from berth.model.gang import DeviceRequest
from berth.model.tenant import Guarantee, SeatRecord, SeatSize
from berth.model.topology import NODE

_MAX_DIVISIONS = 256
"""For one kind of cell in one domain. Only a very large cell on nodes of several sizes has more."""

_EXTRA_SEAT_COST = 1
_WORSE_SEAT_COST = 100


class Demand(NamedTuple):
    """Seats to be found for cells that are interchangeable."""

    cells: list[Cell]
    allowed: Mask
    """The nodes that their seats may be on."""
    good: Mask
    """The nodes on which they would be no worse off than now. Others are a last resort."""
    sizes: tuple[SeatSize, ...]
    """The seats that each has, or has lost. A division into more seats than these is a last resort."""
    divisible: bool
    """Whether any division of the whole guarantee will do, or only `sizes`."""

    @property
    def guarantee(self) -> Guarantee:
        return self.cells[0].guarantee

    @property
    def spans_nodes(self) -> bool:
        """Whether each may have several seats."""
        on_one_node = self.guarantee.link or NODE.answers_to(self.guarantee.level or "")
        return not on_one_node and (self.divisible or len(self.sizes) != 1)

    @property
    def gpus(self) -> int:
        """Of each cell."""
        return self.guarantee.gpus if self.divisible else sum(size.gpus for size in self.sizes)


class _SeatKind(NamedTuple):
    demand: int
    size: SeatSize


class _Division(NamedTuple):
    demand: int
    domain: int
    sizes: Sequence[SeatSize]


@dataclass
class _NodeKind:
    rows: list[int] = field(default_factory=list)
    seats: dict[DeviceRequest, list[tuple[_SeatKind, int]]] = field(default_factory=dict)
    """The seats that can go here, each with its variable, by the cards that they need."""
    packings: dict[int, Packing] = field(default_factory=dict)
    """By variable."""


_Pool: TypeAlias = tuple[_SeatKind, int]
"""A kind of seat, and a domain."""


class Seating:
    def __init__(self, view: View, demands: Sequence[Demand], max_variables: int) -> None:
        self._view, self._demands, self._max_variables = view, demands, max_variables
        self._program = IntegerProgram()
        self._domains: list[Ints] = []
        """For each demand, the domain of each node. All the seats of a cell lie in one."""
        self._divisions: dict[int, _Division] = {}
        """By variable."""
        self._nodes: list[_NodeKind] = []
        self._balance: dict[_Pool, dict[int, int]] = defaultdict(dict)
        """The seats that cells need less those that nodes supply, as a factor for each variable."""
        self.gave_up = False
        """Whether a failure is down to a limit on the work, so that there may be seats for all."""

    @property
    def variables(self) -> int:
        """The size of the program, as a measure of the work that `solve` has done."""
        return len(self._program)

    @property
    def too_large(self) -> bool:
        return len(self._program) >= self._max_variables

    def solve(self) -> dict[Cell, list[SeatRecord]] | None:
        """Seats in the view for every cell. None if there are none, or if finding them would take too much work."""
        if not (all(map(self._add_demand, count(), self._demands)) and self._add_nodes()):
            self.gave_up = self.too_large
            return None
        for factors in self._balance.values():
            self._program.exactly(factors, 0)
        values, self.gave_up = self._program.solve()
        return None if values is None else self._read_seats(values)

    def _add_demand(self, number: int, demand: Demand) -> bool:
        domains = self._domains_for(demand)
        # Nodes that it cannot have need not be told apart for its sake.
        self._domains.append(np.where(demand.allowed, domains, -1))
        chosen: dict[int, int] = {}
        options = list(islice(self._ways_to_divide(demand, domains), self._max_variables))
        fewest = min((len(sizes) for _, sizes in options), default=0)
        for domain, sizes in options:
            worse = bool(demand.sizes) and len(sizes) > len(demand.sizes)
            cost = _WORSE_SEAT_COST * worse + _EXTRA_SEAT_COST * (len(sizes) - fewest)
            variable = self._program.variable(len(demand.cells), cost)
            chosen[variable], self._divisions[variable] = 1, _Division(number, domain, sizes)
            for size, seats in Counter(sizes).items():
                self._balance[_SeatKind(number, size), domain][variable] = seats
        self._program.exactly(chosen, len(demand.cells))
        return bool(chosen) and not self.too_large

    def _domains_for(self, demand: Demand) -> Ints:
        tree = self._view.tree
        tier = tree.bound(demand.guarantee.level)
        return tree.domain_of[tier if tier and demand.spans_nodes else tree.top]

    def _ways_to_divide(self, demand: Demand, domains: Ints) -> Iterator[tuple[int, Sequence[SeatSize]]]:
        """Each domain that has enough GPUs for one cell, with each list of seats that the cell could have there."""
        free = fit.card_slots(self._view, DeviceRequest.for_seat(demand.guarantee)) * demand.allowed
        size = fit.pool_sizes(self._view, DeviceRequest.for_seat(demand.guarantee))
        largest = int(size[free > 0].max(initial=0))
        for domain in np.flatnonzero(np.bincount(domains, free) >= demand.gpus).tolist():
            if demand.divisible:
                whole = Counter(size[(domains == domain) & (free == size) & (free > 0)].tolist())
                yield from ((domain, each) for each in divisions(demand.guarantee, whole, largest, _MAX_DIVISIONS))
            else:
                yield domain, demand.sizes

    def _add_nodes(self) -> bool:
        view = self._view
        seat_kinds = list(dict.fromkeys(kind for kind, _ in self._balance))
        fits = np.array([self._fits(kind) for kind in seat_kinds])
        facts = np.vstack([fits, *(demand.good for demand in self._demands), *self._domains]).T
        kinds: dict[Hashable, _NodeKind] = defaultdict(_NodeKind)
        for row in np.flatnonzero(fits.any(axis=0)).tolist():
            kinds[view.rooms[row].cards, facts[row].tobytes()].rows.append(row)
        self._nodes = list(kinds.values())
        for nodes in self._nodes:
            self._add_node_kind(nodes, [seat_kinds[each] for each in np.flatnonzero(fits[:, nodes.rows[0]])])
            if self.too_large:
                return False
        return True

    def _fits(self, kind: _SeatKind) -> Mask:
        demand = self._demands[kind.demand]
        return demand.allowed & (fit.slots(self._view, seat_requirements(demand.guarantee, kind.size)) > 0)

    def _add_node_kind(self, nodes: _NodeKind, seat_kinds: Sequence[_SeatKind]) -> None:
        program, row = self._program, nodes.rows[0]
        cards = self._view.rooms[row].cards
        for kind in seat_kinds:
            demand, pool = self._demands[kind.demand], self._pool(kind, row)
            if pool in self._balance:
                most = len(nodes.rows) * (len(cards.free) // kind.size.gpus)
                variable = program.variable(most, 0 if demand.good[row] else _WORSE_SEAT_COST)
                self._balance[pool][variable] = -1
                request = simplest(cards, seat_requirements(demand.guarantee, kind.size).gpus)
                nodes.seats.setdefault(request, []).append((kind, variable))
        nodes.packings = {program.variable(len(nodes.rows)): each for each in packings(cards, tuple(nodes.seats))}
        program.at_most(dict.fromkeys(nodes.packings, 1), len(nodes.rows))
        for index, seats in enumerate(nodes.seats.values()):
            supplied = {variable: -len(each[index]) for variable, each in nodes.packings.items() if each[index]}
            program.at_most({variable: 1 for _, variable in seats} | supplied, 0)

    def _pool(self, kind: _SeatKind, row: int) -> _Pool:
        return kind, int(self._domains[kind.demand][row])

    def _read_seats(self, values: Sequence[int]) -> dict[Cell, list[SeatRecord]] | None:
        pools: dict[_Pool, list[tuple[int, Gpus]]] = defaultdict(list)
        for nodes in self._nodes:
            packed = [each for variable, each in nodes.packings.items() for _ in range(values[variable])]
            for index, seats in enumerate(nodes.seats.values()):
                places = ((row, gpus) for row, each in zip(nodes.rows, packed, strict=False) for gpus in each[index])
                for kind, variable in seats:
                    pools[self._pool(kind, nodes.rows[0])] += islice(places, values[variable])
        # In the order of the network, so that the seats of a cell are as close as this solution allows.
        left = {pool: iter(sorted(places)) for pool, places in pools.items()}
        cells = [iter(demand.cells) for demand in self._demands]
        result: dict[Cell, list[SeatRecord]] = {}
        for variable, (demand, domain, sizes) in self._divisions.items():
            for cell in islice(cells[demand], values[variable]):
                taken = ((size, *next(left[_SeatKind(demand, size), domain])) for size in sizes)
                result[cell] = [SeatRecord(size, self._view.nodes[row].name, gpus) for size, row, gpus in taken]
        return result
