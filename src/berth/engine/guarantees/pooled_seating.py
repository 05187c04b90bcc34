"""Seats the cells of the lowest level on a cluster that has too many domains to give each its own variables.

Like nodes are pooled across those domains, and a cell is given to a pool. What remains is to show that a pool's cells
can be shared out among its domains. That is bin packing, and is written as a flow: each domain starts at its number
of GPUs, and steps down by the size of each cell that it takes. So the program does not grow with the number of domains.

It can miss a solution: a cell keeps to one kind of node, and its remainder is rounded up to a divisor of the node.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from berth.engine.arrays import Ints
from berth.engine.devices.selection import extend_gpus
from berth.engine.guarantees.cells import Cell, seat_requirements
from berth.engine.guarantees.seat_solver import Demand, Seating
from berth.engine.placement import fit
from berth.engine.state.topology_tree import Tree
from berth.engine.state.view import View
from berth.model.gang import DeviceRequest
from berth.model.tenant import SeatRecord, SeatSize


class _Step(NamedTuple):
    """A domain that has so many GPUs left takes a cell."""

    left: int
    gpus: int


_Divided = tuple[Cell, Sequence[SeatSize]]


class PooledSeating(Seating):
    """`solve` gives seats only to the cells of the lowest level. It leaves room for the rest, to be solved next."""

    def __init__(self, view: View, demands: Sequence[Demand], max_variables: int) -> None:
        super().__init__(view, demands, max_variables)
        tree = view.tree
        self._tier = lowest_tier(tree, demands) or tree.top
        above = tree.domain_of[lowest_tier(tree, [each for each in demands if not self._is_pooled(each)]) or tree.top]
        facts = np.vstack([above, *(each.allowed for each in demands), *(each.good for each in demands)]).T
        numbers: dict[Hashable, int] = {}
        kinds = ((room.cards, its.tobytes()) for room, its in zip(view.rooms, facts, strict=True))
        self._pool_of = np.array([numbers.setdefault(kind, len(numbers)) for kind in kinds])
        self._steps: dict[int, dict[_Step, int]] = defaultdict(dict)
        """By pool, the variable that counts the domains which take each step."""

    def _is_pooled(self, demand: Demand) -> bool:
        return lowest_tier(self._view.tree, [demand]) == self._tier

    def _domains_for(self, demand: Demand) -> Ints:
        return self._pool_of if self._is_pooled(demand) else super()._domains_for(demand)

    def _add_nodes(self) -> bool:
        cells: dict[int, dict[int, int]] = defaultdict(dict)
        for variable, (demand, pool, sizes) in self._divisions.items():
            if self._is_pooled(self._demands[demand]):
                cells[pool][variable] = sum(self._rounded(pool, sizes))
        if not (all(map(self._add_steps, cells, cells.values())) and super()._add_nodes()):
            return False
        for pool in cells:
            self._leave_whole_nodes(pool)
        return True

    def _leave_whole_nodes(self, pool: int) -> None:
        """For the other cells' seats. Remainders in different domains cannot share a node."""
        size = self._node_size(pool)
        opened = {var: left // size - (left - gpus) // size for (left, gpus), var in self._steps[pool].items()}
        for nodes in (nodes for nodes in self._nodes if self._pool_of[nodes.rows[0]] == pool):
            for kind, variable in chain(*nodes.seats.values()):
                opened[variable] = kind.size.gpus == size and not self._is_pooled(self._demands[kind.demand])
        factors = {variable: int(nodes) for variable, nodes in opened.items() if nodes}
        self._program.at_most(factors, int(np.count_nonzero(self._pool_of == pool)))

    def _add_steps(self, pool: int, gpus_by_variable: dict[int, int]) -> bool:
        program, steps = self._program, self._steps[pool]
        starts = Counter(len(rows) * self._node_size(pool) for rows in self._domains_of(pool))
        sizes = sorted(set(gpus_by_variable.values()))
        # A domain can take its cells largest first, so no step need be larger than one that leads to it.
        largest = {left: left for left in starts}
        for left in range(max(starts), 0, -1):
            if left in largest and not self.too_large:
                next_sizes = (gpus for gpus in sizes if gpus <= min(left, largest[left]))
                leaving = {_Step(left, gpus): program.variable(starts.total()) for gpus in next_sizes}
                arriving = (steps[step] for gpus in sizes if (step := _Step(left + gpus, gpus)) in steps)
                program.at_most(dict.fromkeys(leaving.values(), 1) | dict.fromkeys(arriving, -1), starts[left])
                largest |= {left - gpus: max(gpus, largest.get(left - gpus, 0)) for _, gpus in leaving}
                steps |= leaving
        for size in sizes:
            cells = {variable: 1 for variable, gpus in gpus_by_variable.items() if gpus == size}
            program.at_most(cells | {variable: -1 for step, variable in steps.items() if step.gpus == size}, 0)
        return not self.too_large

    def _read_seats(self, values: Sequence[int]) -> dict[Cell, list[SeatRecord]] | None:
        unread = [iter(demand.cells) for demand in self._demands]
        waiting: dict[tuple[int, int], list[_Divided]] = defaultdict(list)
        for variable, (demand, pool, sizes) in self._divisions.items():
            for cell in islice(unread[demand], values[variable]) if self._is_pooled(self._demands[demand]) else ():
                waiting[pool, sum(self._rounded(pool, sizes))].append((cell, sizes))
        result: dict[Cell, list[SeatRecord]] = defaultdict(list)
        for pool, steps in self._steps.items():
            flow = Counter({step: values[variable] for step, variable in steps.items()})
            for rows in self._domains_of(pool):
                taken = _walk(flow, len(rows) * self._node_size(pool))
                cells = [waiting[pool, gpus].pop() for gpus in taken if waiting[pool, gpus]]
                if not self._fill(pool, rows, cells, result):
                    return None
        return result

    def _fill(self, pool: int, rows: list[int], cells: list[_Divided], result: dict[Cell, list[SeatRecord]]) -> bool:
        """Put the cells' seats on one domain's nodes, largest first, each on the first node that has room."""
        view, left = self._view, dict.fromkeys(rows, self._node_size(pool))
        cards = {row: view.rooms[row].cards for row in rows}
        for cell, size in sorted(((cell, size) for cell, sizes in cells for size in sizes), key=lambda e: -e[1].gpus):
            (rounded,), request = self._rounded(pool, [size]), seat_requirements(cell.guarantee, size).gpus
            row = next((row for row in rows if left[row] >= rounded), None)
            if row is None or not (gpus := extend_gpus(cards[row], request, set())):
                return False
            left[row], cards[row] = left[row] - rounded, cards[row].less(DeviceRequest(1), gpus)
            result[cell].append(SeatRecord(size, view.nodes[row].name, gpus))
        return True

    def _domains_of(self, pool: int) -> Iterable[list[int]]:
        """The pool's rows in each."""
        rows: dict[int, list[int]] = defaultdict(list)
        for row in np.flatnonzero(self._pool_of == pool).tolist():
            rows[self._view.tree.domain_of[self._tier][row]].append(row)
        return rows.values()

    def _node_size(self, pool: int) -> int:
        return len(self._view.rooms[int((self._pool_of == pool).argmax())].cards.idle())

    def _rounded(self, pool: int, sizes: Sequence[SeatSize]) -> list[int]:
        """Seats whose sizes divide a node's leave no gaps, so that their sum tells whether they fit."""
        node = self._node_size(pool)
        return [next((n for n in range(size.gpus, node + 1) if not node % n), size.gpus) for size in sizes]


def lowest_tier(tree: Tree, demands: Iterable[Demand]) -> int | None:
    """Of those whose domains must each hold several seats of a cell."""
    tiers = (tree.tier(each.guarantee.level or "") for each in demands if each.spans_nodes)
    return min(filter(None, tiers), default=None)


def on_one_node_where_possible(view: View, demands: Iterable[Demand]) -> Iterator[Demand]:
    """A cell of one seat needs no variables for its level's domains."""
    for each in demands:
        request = DeviceRequest.for_seat(each.guarantee, each.guarantee.gpus)
        will_do = each.divisible and len(each.sizes) <= 1 and fit.card_slots(view, request)[each.allowed].any()
        yield each._replace(sizes=(SeatSize(request.count, False),), divisible=False) if will_do else each


def _walk(flow: Counter[_Step], left: int) -> Iterator[int]:
    """The sizes of the cells that one domain takes. Its steps are removed from the flow."""
    while step := next((step for step, domains in flow.items() if domains and step.left == left), None):
        flow[step] -= 1
        left -= step.gpus
        yield step.gpus
