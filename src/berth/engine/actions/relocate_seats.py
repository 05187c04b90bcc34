"""Other hosts for the idle seats that a gang is about to use: clear of borrowers, and close together.

An idle seat is a promise rather than a place, so the place is chosen as late as possible.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from berth.engine.actions.proposal import Proposal
from berth.engine.actions.victims import SHORTLIST, EvictionCost
from berth.engine.devices.link_sets import Ints
from berth.engine.guarantees.cells import Seat, seat_requirements
from berth.engine.guarantees.seat_allocator import SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter
from berth.engine.placement.domain_choice import DomainPacker
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.topology_tree import Mask
from berth.model.gang import DeviceRequest, Group, PodRequirements, PodSet


class Relocation:
    def __init__(
        self, seating: SeatMap, seater: SeatAllocator, packer: NodeScorer, group: Group, draft: Proposal
    ) -> None:
        self._seating, self._seater, self._packer, self._group = seating, seater, packer, group
        self._ledger, self._draft = seating.ledger, draft
        self._pods: dict[Seat, Counter[PodSet]] = {}
        for piece in draft:
            if piece.seat and not piece.seat.users:
                self._pods.setdefault(piece.seat, Counter())[piece.role] += 1
        # Seats that are alike, and free of one another or of one cell, are moved together.
        self._batches: dict[Hashable, list[Seat]] = {}
        for seat, pods in self._pods.items():
            kind = seat.cell if _tied(seat) else seat.cell.guarantee
            self._batches.setdefault((kind, seat.size, frozenset(pods.items())), []).append(seat)
        self._takers = {key: self._takers_of(seats[0]) for key, seats in self._batches.items()}

    def clear_drafts(self) -> Iterator[Proposal]:
        """With every seat where no borrower is in the way.

        Best is a place with no borrower at all, since the seat will stay there; and one that no other seat has.
        """
        seating, takers = self._seating, self._takers
        clear, empty, unseated = {}, {}, {}
        for key, (seat, *_) in self._batches.items():
            whole = seat_requirements(seat.cell.guarantee, seat.size._replace(whole=False))
            fits = (fit.slots(seating.spare_view, role.shape) >= n for role, n in self._pods[seat].items())
            clear[key] = np.logical_and.reduce([*fits, takers[key], self._welcoming(seat)])
            empty[key] = clear[key] & (fit.slots(seating.spare_view, whole) > 0)
            unseated[key] = empty[key] & (fit.slots(seating.open_view, whole) > 0)
        choices = [unseated]
        for wider in (empty, clear):
            if any((wider[key] != choices[-1][key]).any() for key in wider):
                choices.append(wider)
        return filter(None, map(self._moved, choices))

    def cheap_drafts(self, price: EvictionCost) -> Iterator[Proposal]:
        """With the seats where few borrowers would be evicted."""
        seating, ledger, takers = self._seating, self._ledger, self._takers
        weights = ledger.column_of(
            "borrowers", lambda host: price.weight(filter(seating.borrows, ledger.on(host.name)))
        )
        if len(self._pods) == 1:
            ((key, rows),) = takers.items()
            lightest = np.flatnonzero(rows)[np.argsort(weights[rows], kind="stable")[:SHORTLIST]]
            yield from (self._on({self._batches[key][0]: row}) for row in lightest.tolist())
            return
        for most in np.unique(weights[np.logical_or.reduce(list(takers.values()))]) if takers else ():
            if draft := self._moved({key: rows & (weights <= most) for key, rows in takers.items()}, weights < most):
                yield draft
                return

    def _takers_of(self, seat: Seat) -> Mask:
        """The hosts that suit both the seat and its pods."""
        view, cell = self._seating.movable_view, seat.cell
        rows = self._seater.rows_for(cell) & (fit.slots(view, seat_requirements(cell.guarantee, seat.size)) > 0)
        rows &= self._seating.meeting(view, self._seating.standard(seat))  # Its next pod may need all of it.
        for role, number in self._pods[seat].items():
            rows &= view.eligibility.allowed(role.shape.rules)
            if role.shape.gpus.count:
                rows &= fit.card_slots(view, role.shape.gpus) >= number
        for group in self._group.groups():
            if group.require and (tier := view.tree.tier(group.require)) is not None:
                rows &= view.tree.labelled[tier]
        if (tier := self._tier(seat)) is not None and not cell.occupied:
            gpus = fit.card_slots(view, DeviceRequest(1, types=cell.guarantee.types)) * self._seater.rows_for(cell)
            rows &= view.tree.holders(tier, gpus, cell.guarantee.gpus)[view.tree.domain_of[tier]]
        return rows

    def _welcoming(self, seat: Seat) -> Mask:
        """The hosts that the pods which already run leave open to the seat's own."""
        rows = np.ones(len(self._ledger.layout.hosts), bool)
        for ties in filter(None, (role.shape.ties for role in self._pods[seat])):
            company = AffinityFilter(self._ledger.census)
            nodes = company.allowed(ties) if company.has_leader(ties) else company.unrepelled(ties)
            rows &= nodes[: len(rows)]
        return rows

    def _tier(self, seat: Seat) -> int | None:
        return self._ledger.layout.tree.tier(seat.cell.guarantee.level or "") if _tied(seat) else None

    def _moved(self, allowed: dict[Hashable, Mask], lighter: Mask | None = None) -> Proposal | None:
        view = self._seating.spare_view
        tree = view.tree
        staying = {*self._group.peers, *(piece.host for piece in self._draft if piece.seat not in self._pods)}
        near = [row for host in sorted(staying) for row in view.rows_of.get(host, ())]
        targets: dict[Seat, int] = {}
        for key, seats in self._batches.items():
            slots = allowed[key].astype(np.int64)
            slots[list(targets.values())] = 0
            tier = self._tier(seats[0])
            if tier is not None:
                slots *= tree.holders(tier, slots, len(seats))[tree.domain_of[tier]]
                for row in {row for seat, row in targets.items() if seat.cell is seats[0].cell}:
                    slots *= tree.rows(tier, tree.domain_of[tier][row])
            if slots.sum() < len(seats):
                return None
            # Where seats may part, the lighter hosts are all taken before tightness chooses among the rest.
            rows = np.flatnonzero(slots * lighter).tolist() if lighter is not None and tier is None else []
            rows = rows if len(rows) < len(seats) else []
            slots[rows] = 0
            rows += self._tightest(slots, len(seats) - len(rows), [*near, *rows] if tier is None else [])
            targets.update(zip(seats, rows, strict=True))
            near += rows
        return self._on(targets) if targets else None

    def _tightest(self, slots: Ints, seats: int, near: Sequence[int]) -> list[int]:
        # With no request of its own, the shape leaves the choice to the tree and to how full each host is.
        return list(
            DomainPacker(self._seating.spare_view, self._packer, PodRequirements(())).spread(slots, seats, near)
        )

    def _on(self, targets: dict[Seat, int]) -> Proposal:
        hosts = self._ledger.layout.hosts
        return [
            piece._replace(host=hosts[targets[piece.seat]].name, gpus=()) if piece.seat in targets else piece
            for piece in self._draft
        ]


def _tied(seat: Seat) -> bool:
    return bool(seat.cell.guarantee.level) and len(seat.cell.seats) > 1
