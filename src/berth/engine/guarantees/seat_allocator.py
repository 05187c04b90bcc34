"""Finds devices for cells, moving idle seats out of one another's way where it must."""

from collections.abc import Sequence
from itertools import dropwhile
from typing import NamedTuple, TypeAlias

import numpy as np

from berth.engine.devices.selection import extend_gpus
from berth.engine.guarantees.cells import (
    UNCONTENDED,
    Cell,
    PerGpuResources,
    Seat,
    allowed_rows,
    allows_node,
    divisions,
    is_one_seat,
    rows_of_type,
    seat_requirements,
    unbarred_rows,
    whole_node,
)
from berth.engine.guarantees.reseating import Outcome, Reseater
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.view import View
from berth.model.gang import DeviceRequest, Group, PodSet
from berth.model.tenant import Guarantee, SeatSize

_SEARCHES_TO_SEAT = 1024
"""The budget for rearranging idle seats to make room for a cell."""

_SEARCHES_TO_MOVE = 256
"""The same, shared by all the moves that one round makes for the sake of running or waiting pods."""

_REPACK_ROUNDS = 12
_MAX_DIVISIONS = 16


class Displaced(NamedTuple):
    """What a cell had before seats were taken from it."""

    gpus: int
    standard: PerGpuResources | None = None
    """Unless it is None, the cell keeps the sizes of its seats, and gets nodes with at least these resources."""


DisplacedCells: TypeAlias = dict[Cell, Displaced]
"""The cells that a move has taken seats from. The move is committed only once they have as much again."""


class SeatAllocator:
    def __init__(self, seat_map: SeatMap) -> None:
        self._seat_map, self._cluster = seat_map, seat_map.cluster
        self._scorer = NodeScorer()
        self._reseater = Reseater(seat_map)
        self._searches = 0

    def begin_round(self, reshaped: bool) -> None:
        """Renew the budgets for searching. `reshaped` says that the nodes or the tenants have changed."""
        self._searches = _SEARCHES_TO_MOVE
        self._reseater.begin_round(reshaped)

    @property
    def retry_at(self) -> float:
        """When a search that was put off can be made."""
        return self._reseater.retry_at

    def seat(self, cells: Sequence[Cell]) -> bool:
        """Seat all these cells in full, or change nothing. No other cell loses a GPU."""
        with self._cluster.transaction() as transaction:
            left = list(dropwhile(self._seat_quickly, cells))
            outcome = self._seat_exactly(left) if left else Outcome.SEATED
            if outcome is Outcome.SEATED:
                transaction.commit()
        for cell in cells:
            cell.search_gave_up = outcome is Outcome.GAVE_UP
        return outcome is Outcome.SEATED

    def seat_in_order(self, cells: Sequence[Cell]) -> None:
        """Seat all these cells, or else each that fits beside those before it."""
        if len(cells) > 1 and self.seat(sorted(cells, key=self.difficulty, reverse=True)):
            return
        failed: dict[Guarantee, Cell] = {}
        for cell in cells:
            if alike := failed.get(cell.guarantee):
                cell.search_gave_up = alike.search_gave_up
            elif not self.seat([cell]):
                failed[cell.guarantee] = cell

    def repair(self, cell: Cell) -> None:
        """Give a cell that has lost devices as many as can be found."""
        if not self.seat([cell]):
            self._restore(cell, Displaced(cell.guarantee.gpus))

    def move_off_crowded_node(self, seat: Seat) -> None:
        """Move an idle seat to a node where other schedulers' pods leave its CPU and memory free, if there is one."""
        with self._cluster.transaction() as transaction:
            self._seat_map.place(seat, None)
            if self._fill(seat.cell, [seat], standard=PerGpuResources(uncontended=True)):
                transaction.commit()

    def may_sit_on(self, seat: Seat, node: str) -> bool:
        return seat.node == node or (not seat.users and allows_node(self._cluster.layout, seat.cell, node))

    def move(self, seat: Seat, node_name: str, needed: set[int], displaced: DisplacedCells) -> bool:
        """Put a seat on a node, over the `needed` devices. Call inside a transaction, and `repay` before keeping it."""
        seat_map, cell, layout = self._seat_map, seat.cell, self._cluster.layout
        node, (row,) = self._cluster.nodes[node_name], layout.rows_of[node_name]
        if not self.may_sit_on(seat, node_name):
            return False
        self._displace(seat, displaced)
        for room in (seat_map.unreserved(node), seat_map.unreserved_or_idle(node)):
            if seat.size.whole and not room.free.get(whole_node(seat.size.gpus)):
                continue
            if gpus := extend_gpus(room.cards, seat_requirements(cell.guarantee, seat.size).gpus, needed):
                break
        else:
            return False
        self._take(seat, node_name, gpus, displaced)
        if (tier := self._tier(cell)) is not None and tier < layout.tree.top:
            domains = layout.tree.domain_of[tier]
            for other in cell.seats:
                if other.node and not other.users and domains[layout.rows_of[other.node][0]] != domains[row]:
                    self._displace(other, displaced)
        return True

    def vacate(self, node: str, gpus: Sequence[int], displaced: DisplacedCells) -> bool:
        """Take idle seats off these devices. Call inside a transaction, and `repay` before keeping it."""
        seats = [seat for seat in self._seat_map.on(node) if not set(gpus).isdisjoint(seat.gpus)]
        if any(seat.users for seat in seats):
            return False
        for seat in seats:
            self._displace(seat, displaced)
        return True

    def move_off_borrowers(self, seat: Seat) -> None:
        """Move an idle seat to devices that are free and unpromised, if there are any."""
        seat_map = self._seat_map
        requirements = seat_requirements(seat.cell.guarantee, seat.size._replace(whole=False))
        free = seat_map.free_outside_busy_seats_view
        rows = (fit.slots(free, requirements) > 0) & (fit.slots(seat_map.unreserved_view, requirements) > 0)
        rows &= allowed_rows(self._cluster.layout, seat.cell)
        rows &= seat_map.meeting(seat_map.unreserved_view, seat_map.standard(seat))
        for node in [free.nodes[row] for row in np.flatnonzero(rows)[:_REPACK_ROUNDS]]:
            cards = seat_map.cluster.free_room(node).cards.within(seat_map.unreserved(node).cards)
            with self._cluster.transaction() as transaction:
                displaced: DisplacedCells = {}
                gpus = extend_gpus(cards, requirements.gpus, set())
                if gpus and self.move(seat, node.name, set(gpus), displaced) and self.repay(displaced):
                    transaction.commit()
                    return

    def repay(self, displaced: DisplacedCells) -> bool:
        """Give each displaced cell as many GPUs as it had, or change nothing."""
        with self._cluster.transaction() as transaction:
            if self._restore_all(displaced):
                transaction.commit()
                return True
        return self._repack(displaced)

    def _seat_quickly(self, cell: Cell) -> bool:
        """Try unpromised devices, then moving the idle seats that are in the way, then moving all idle seats."""
        if self._unpromised() < cell.guarantee.gpus - cell.seated_gpus:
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
        return self._repack({cell: Displaced(cell.guarantee.gpus)})

    def _seat_exactly(self, cells: Sequence[Cell]) -> Outcome:
        if self._unpromised() < sum(cell.guarantee.gpus - cell.seated_gpus for cell in cells):
            return Outcome.NO_ROOM
        return self._reseater.seat(cells)

    def _unpromised(self) -> int:
        return int(fit.card_slots(self._seat_map.unreserved_view, DeviceRequest(1)).sum())

    def _tier(self, cell: Cell) -> int | None:
        return self._cluster.layout.tree.bound(cell.guarantee.level)

    def _displace(self, seat: Seat, displaced: DisplacedCells) -> None:
        self._note_displaced(seat, displaced)
        self._seat_map.place(seat, None)

    def _note_displaced(self, seat: Seat, displaced: DisplacedCells) -> None:
        gpus, standard = displaced.get(seat.cell) or Displaced(seat.cell.seated_gpus)
        if seat.node and seat.cell.committed:
            standard = PerGpuResources.best_of([self._seat_map.standard(seat), standard or PerGpuResources()])
        displaced[seat.cell] = Displaced(gpus, standard)

    def _take(self, seat: Seat, node: str, gpus: tuple[int, ...], displaced: DisplacedCells) -> None:
        for other in [other for other in self._seat_map.on(node) if not set(gpus).isdisjoint(other.gpus)]:
            self._displace(other, displaced)
        self._seat_map.place(seat, node, gpus)

    def _restore_all(self, displaced: DisplacedCells) -> bool:
        return all(
            self._restore(cell, displaced[cell]) for cell in sorted(displaced, key=self.difficulty, reverse=True)
        )

    def _restore(self, cell: Cell, before: Displaced) -> bool:
        """Bring a cell back to what it had from unpromised devices, and to all of its size if possible."""
        if cell.seated_gpus >= before.gpus or self._complete(cell, standard=before.standard):
            return True
        failed: set[SeatSize] = set()
        for seat in cell.seats:
            wanted = not seat.node and seat.size not in failed and cell.seated_gpus < before.gpus
            if wanted and not self._fill(cell, [seat], standard=before.standard):
                failed.add(seat.size)
        return cell.seated_gpus >= before.gpus

    def _complete(
        self, cell: Cell, displaced: DisplacedCells | None = None, standard: PerGpuResources | None = None
    ) -> bool:
        """Place the missing seats, or else an idle cell's anew. With `displaced`, other idle seats may be taken."""
        seat_map = self._seat_map
        missing = [seat for seat in cell.seats if not seat.node]
        if missing and self._fill(cell, missing, displaced, standard):
            return True
        if cell.occupied:
            return False
        with self._cluster.transaction() as transaction:
            own = {cell: Displaced(0, standard)}
            for seat in cell.seats:
                self._displace(seat, own)
            view = seat_map.unreserved_view if displaced is None else seat_map.unreserved_or_idle_view
            for sizes in [[seat.size for seat in cell.seats]] if standard else self._divisions(cell, view):
                seat_map.divide(cell, [Seat(cell, size) for size in sizes])
                if self._fill(cell, cell.seats, displaced, standard and own[cell].standard):
                    transaction.commit()
                    return True
        return False

    def _divisions(self, cell: Cell, view: View) -> list[list[SeatSize]]:
        if is_one_seat(cell.guarantee):
            return [[SeatSize(cell.guarantee.gpus, False)]]
        idle = fit.card_slots(view, DeviceRequest.for_seat(cell.guarantee)) * allowed_rows(self._cluster.layout, cell)
        if idle.sum() < cell.guarantee.gpus:
            return []
        size = fit.pool_sizes(view, DeviceRequest.for_seat(cell.guarantee))
        whole = {gpus: nodes for gpus, nodes in enumerate(np.bincount(idle[idle == size]).tolist()) if gpus and nodes}
        return divisions(cell.guarantee, whole, int(size[idle > 0].max()), _MAX_DIVISIONS)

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
        allowed = unbarred_rows(view.layout, cell)
        if standard:
            allowed &= self._seat_map.meeting(view, standard)
        if displaced is not None:  # A cell gains nothing by displacing itself.
            allowed[[view.rows_of[node][0] for node in others]] = False
        by_size: dict[SeatSize, list[Seat]] = {}
        for seat in seats:
            by_size.setdefault(seat.size, []).append(seat)
        for uncontended in (True,) if standard and standard.uncontended else (True, False):
            if not uncontended and (view.free(UNCONTENDED) >= fit.card_slots(view, DeviceRequest(1))).all():
                break  # No node is contended, so the search would fail again.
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
        """Place every idle seat again, hardest cell first. A cell that is left out goes first in the next round."""
        if self._searches <= 0:
            return False
        self._searches -= _REPACK_ROUNDS
        # Only the cells that sit where a wanted one could are in its way.
        layout, view = self._cluster.layout, self._seat_map.unreserved_or_idle_view
        rows = np.logical_or.reduce([rows_of_type(view, cell.guarantee) for cell in wanted])
        idle, cells = [], set()
        for row in np.flatnonzero(rows).tolist():
            for seat in self._seat_map.on(layout.nodes[row].name):
                if not seat.users:
                    idle.append(seat)
                    cells.add(seat.cell)
            if len(cells) > self._searches:
                return False
        displaced = dict(wanted)
        for seat in idle:
            if seat.cell not in wanted or wanted[seat.cell].standard:
                self._note_displaced(seat, displaced)
        order = sorted(displaced, key=self.difficulty, reverse=True)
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

    def difficulty(self, cell: Cell) -> tuple[bool, bool, int, bool, bool]:
        """A sort key for how hard a cell is to seat: fixed in a domain, then shaped, then large, then selective."""
        guarantee = cell.guarantee
        shaped = bool(guarantee.level or guarantee.link)
        selective = any(requirement.operator == "In" for requirement in guarantee.rules.selector)
        return shaped and cell.occupied, shaped, guarantee.gpus, selective, bool(guarantee.types)
