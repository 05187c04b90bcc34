"""Finds devices for cells, moving idle seats out of one another's way where it must."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from berth.engine.arrays import Mask
from berth.engine.devices.selection import extend_gpus
from berth.engine.guarantees.cells import Cell, PerGpuResources, Seat, divisions, seat_requirements, whole_node
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.view import View
from berth.model.gang import DeviceRequest, Group, PodSet
from berth.model.tenant import SeatSize

_SEARCHES_TO_SEAT = 1024
"""The budget for rearranging idle seats to make room for a cell."""

_SEARCHES_TO_MOVE = 256
"""The same, shared by all the moves that one round makes for the sake of running or waiting pods."""

_REPACK_ROUNDS = 12
_ALL = slice(None)


class Displaced(NamedTuple):
    gpus: int
    standard: PerGpuResources | None = None
    """Unless it is None, the cell keeps the sizes of its seats, and gets hosts that are this good."""


DisplacedCells: TypeAlias = dict[Cell, Displaced]
"""What cells had before seats were taken from them. No move stands until they have as much again."""


class SeatAllocator:
    def __init__(self, seat_map: SeatMap) -> None:
        self._seat_map, self._cluster = seat_map, seat_map.cluster
        self._scorer = NodeScorer()
        self._searches = 0

    def begin_round(self) -> None:
        self._searches = _SEARCHES_TO_MOVE

    def seat(self, cell: Cell) -> bool:
        """Give a cell all that it lacks, at no other cell's cost."""
        seat_map, guarantee = self._seat_map, cell.guarantee
        if fit.card_slots(seat_map.unreserved_view, DeviceRequest(1)).sum() < guarantee.gpus - cell.seated_gpus:
            return False
        if self._complete(cell):
            return True
        with self._cluster.transaction() as transaction:
            displaced: DisplacedCells = {}
            if not self._complete(cell, displaced):
                return False
            if self._restore_all(displaced):
                transaction.commit()
                return True
        self._searches = _SEARCHES_TO_SEAT
        return self._repack({cell: Displaced(guarantee.gpus)})

    def mend(self, cell: Cell) -> None:
        """Give a cell that has lost devices as many as can be found."""
        if not self.seat(cell):
            self._restore(cell, Displaced(cell.guarantee.gpus))

    def uncrowd(self, seat: Seat) -> None:
        """Move an idle seat to where its whole part of the host is to be had, if there is such a place."""
        with self._cluster.transaction() as transaction:
            self._seat_map.place(seat, None)
            if self._fill(seat.cell, [seat], standard=PerGpuResources(uncontended=True)):
                transaction.commit()

    def may_sit_on(self, seat: Seat, node: str) -> bool:
        (row,) = self._cluster.layout.rows_of[node]
        return seat.node == node or (not seat.users and self.rows_for(seat.cell, slice(row, row + 1))[0])

    def move(self, seat: Seat, host_name: str, needed: set[int], displaced: DisplacedCells) -> bool:
        """Put a seat on a host, over the `needed` devices. Call inside a transaction, and `repay` before keeping it."""
        seat_map, cell, layout = self._seat_map, seat.cell, self._cluster.layout
        node, (row,) = self._cluster.nodes[host_name], layout.rows_of[host_name]
        if not self.may_sit_on(seat, host_name):
            return False
        self._lift(seat, displaced)
        for room in (seat_map.unreserved(node), seat_map.unreserved_or_idle(node)):
            if seat.size.whole and not room.free.get(whole_node(seat.size.gpus)):
                continue
            if gpus := extend_gpus(room.cards, seat_requirements(cell.guarantee, seat.size).gpus, needed):
                break
        else:
            return False
        self._take(seat, host_name, gpus, displaced)
        if (tier := self._tier(cell)) is not None and tier < layout.tree.top:
            domains = layout.tree.domain_of[tier]
            for other in cell.seats:
                if other.node and not other.users and domains[layout.rows_of[other.node][0]] != domains[row]:
                    self._lift(other, displaced)
        return True

    def repay(self, displaced: DisplacedCells) -> bool:
        with self._cluster.transaction() as transaction:
            if self._restore_all(displaced):
                transaction.commit()
                return True
        return self._repack(displaced)

    def rows_for(self, cell: Cell, among: slice = _ALL) -> Mask:
        """The hosts that the cell's rules, and its seats that cannot move, allow."""
        layout, tier = self._cluster.layout, self._tier(cell)
        if tier is None:
            return np.zeros(len(layout.nodes), bool)[among]
        rows = layout.node_filter.allowed(cell.guarantee.rules)[among] & layout.tree.labelled[tier][among]
        if anchor := tier < layout.tree.top and next((seat.node for seat in cell.seats if seat.users), None):
            domains = layout.tree.domain_of[tier]
            rows &= domains[among] == domains[layout.rows_of[anchor][0]]
        return rows

    def _tier(self, cell: Cell) -> int | None:
        return self._cluster.layout.tree.bound(cell.guarantee.level)

    def _lift(self, seat: Seat, displaced: DisplacedCells) -> None:
        self._owe(seat, displaced)
        self._seat_map.place(seat, None)

    def _owe(self, seat: Seat, displaced: DisplacedCells) -> None:
        gpus, standard = displaced.get(seat.cell) or Displaced(seat.cell.seated_gpus)
        if seat.node and seat.cell.committed:
            cpu, memory, uncontended = zip(self._seat_map.standard(seat), standard or PerGpuResources(), strict=True)
            standard = PerGpuResources(max(cpu), max(memory), any(uncontended))
        displaced[seat.cell] = Displaced(gpus, standard)

    def _take(self, seat: Seat, node: str, gpus: tuple[int, ...], displaced: DisplacedCells) -> None:
        for other in [other for other in self._seat_map.on(node) if not set(gpus).isdisjoint(other.gpus)]:
            self._lift(other, displaced)
        self._seat_map.place(seat, node, gpus)

    def _restore_all(self, displaced: DisplacedCells) -> bool:
        return all(self._restore(cell, displaced[cell]) for cell in sorted(displaced, key=self.hardness, reverse=True))

    def _restore(self, cell: Cell, debt: Displaced) -> bool:
        """Bring a cell back to what it had from open devices, and to all of its size if possible."""
        if cell.seated_gpus >= debt.gpus or self._complete(cell, standard=debt.standard):
            return True
        hopeless: set[SeatSize] = set()
        for seat in cell.seats:
            wanted = not seat.node and seat.size not in hopeless and cell.seated_gpus < debt.gpus
            if wanted and not self._fill(cell, [seat], standard=debt.standard):
                hopeless.add(seat.size)
        return cell.seated_gpus >= debt.gpus

    def _complete(
        self, cell: Cell, displaced: DisplacedCells | None = None, standard: PerGpuResources | None = None
    ) -> bool:
        """Seat what is missing; or, if the cell is idle, all of it afresh. Given `displaced`, displace idle seats."""
        seat_map = self._seat_map
        missing = [seat for seat in cell.seats if not seat.node]
        if missing and self._fill(cell, missing, displaced, standard):
            return True
        if cell.occupied:
            return False
        with self._cluster.transaction() as transaction:
            owed = {cell: Displaced(0, standard)}
            for seat in cell.seats:
                self._lift(seat, owed)
            view = seat_map.unreserved_view if displaced is None else seat_map.unreserved_or_idle_view
            for sizes in [[seat.size for seat in cell.seats]] if standard else self._divisions(cell, view):
                seat_map.divide(cell, [Seat(cell, size) for size in sizes])
                if self._fill(cell, cell.seats, displaced, standard and owed[cell].standard):
                    transaction.commit()
                    return True
        return False

    def _divisions(self, cell: Cell, view: View) -> list[list[SeatSize]]:
        idle = fit.card_slots(view, DeviceRequest(1, types=cell.guarantee.types)) * self.rows_for(cell)
        if idle.sum() < cell.guarantee.gpus:
            return []
        size = fit.card_counts(view)
        sizes, numbers = np.unique(idle[(idle == size) & (idle > 0)], return_counts=True)
        return divisions(
            cell.guarantee, dict(zip(sizes.tolist(), numbers.tolist(), strict=True)), int(size[idle > 0].max())
        )

    def _fill(
        self,
        cell: Cell,
        seats: Sequence[Seat],
        displaced: DisplacedCells | None = None,
        standard: PerGpuResources | None = None,
    ) -> bool:
        """Place these seats of a cell, all or none, in the domain of its others."""
        guarantee = cell.guarantee
        others = sorted({seat.node for seat in cell.seats if seat.node})
        view = self._seat_map.unreserved_view if displaced is None else self._seat_map.unreserved_or_idle_view
        allowed = self._seat_map.meeting(view, standard or PerGpuResources())
        if displaced is not None:  # A cell gains nothing by displacing itself.
            allowed[[view.rows_of[node][0] for node in others]] = False
        by_size: dict[SeatSize, list[Seat]] = {}
        for seat in seats:
            by_size.setdefault(seat.size, []).append(seat)
        for uncontended in (True,) if standard and standard.uncontended else (True, False):
            pod_sets = (
                PodSet(seat_requirements(guarantee, size, uncontended), len(some), n)
                for n, (size, some) in enumerate(by_size.items())
            )
            group = Group(tuple(pod_sets), guarantee.level, peers=tuple(others) if guarantee.level else ())
            if result := Search(view, self._scorer, group).run(allowed):
                for order, some in enumerate(by_size.values()):
                    for seat, spot in zip(some, result[order], strict=True):
                        self._take(seat, view.nodes[spot.row].name, spot.gpus, {} if displaced is None else displaced)
                return True
        return False

    def _repack(self, wanted: DisplacedCells) -> bool:
        """Lift every idle seat and place them all again. A cell that is left out goes first in the next round."""
        if self._searches <= 0:
            return False
        self._searches -= _REPACK_ROUNDS
        # Only the cells that sit where a wanted one could are in its way.
        layout = self._cluster.layout
        rows = np.logical_or.reduce([self._rows_of_its_type(cell) for cell in wanted])
        idle = [
            seat
            for row in np.flatnonzero(rows).tolist()
            for seat in self._seat_map.on(layout.nodes[row].name)
            if not seat.users
        ]
        if len({seat.cell for seat in idle}) > self._searches:
            return False
        displaced = dict(wanted)
        for seat in idle:
            if seat.cell not in wanted or wanted[seat.cell].standard:
                self._owe(seat, displaced)
        order = sorted(displaced, key=self.hardness, reverse=True)
        tried: list[list[Cell]] = []
        while order not in tried and len(tried) < _REPACK_ROUNDS and self._searches > 0:
            self._searches -= len(order)
            tried.append(order)
            with self._cluster.transaction() as transaction:
                for seat in idle:
                    self._seat_map.place(seat, None)
                left_out = next((cell for cell in order if not self._restore(cell, displaced[cell])), None)
                if left_out is None:
                    transaction.commit()
                    return True
            order = [left_out, *(cell for cell in order if cell is not left_out)]
        return False

    def _rows_of_its_type(self, cell: Cell) -> Mask:
        view, guarantee = self._seat_map.unreserved_or_idle_view, cell.guarantee
        return (fit.card_slots(view, DeviceRequest(1, types=guarantee.types)) > 0) & view.node_filter.allowed(
            guarantee.rules
        )

    def hardness(self, cell: Cell) -> tuple[bool, bool, int, bool, bool]:
        """Tied to a domain first, then tied to a level, and the larger before the smaller."""
        guarantee = cell.guarantee
        tied = bool(guarantee.level or guarantee.link)
        selective = any(requirement.operator == "In" for requirement in guarantee.rules.selector)
        return tied and cell.occupied, tied, guarantee.gpus, selective, bool(guarantee.types)
