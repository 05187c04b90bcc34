"""Other nodes for the idle seats that a gang is about to use: clear of borrowers, and close together.

An idle seat is a promise rather than a place, so the place is chosen as late as possible.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from berth.engine.actions.proposal import Proposal
from berth.engine.actions.victims import SHORTLIST, EvictionCost
from berth.engine.arrays import Ints, Mask
from berth.engine.guarantees.cells import Seat, seat_requirements
from berth.engine.guarantees.seat_allocator import SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter
from berth.engine.placement.domain_choice import DomainPacker
from berth.engine.scoring.node_scorer import NodeScorer
from berth.model.gang import DeviceRequest, Group, PodRequirements, PodSet


class Relocation:
    def __init__(
        self, seat_map: SeatMap, allocator: SeatAllocator, scorer: NodeScorer, group: Group, proposal: Proposal
    ) -> None:
        self._seat_map, self._allocator, self._scorer, self._group = seat_map, allocator, scorer, group
        self._cluster, self._proposal = seat_map.cluster, proposal
        self._pods: dict[Seat, Counter[PodSet]] = {}
        for placement in proposal:
            if placement.seat and not placement.seat.users:
                self._pods.setdefault(placement.seat, Counter())[placement.pod_set] += 1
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
        seat_map, takers = self._seat_map, self._takers
        clear, empty, unseated = {}, {}, {}
        for key, (seat, *_) in self._batches.items():
            whole = seat_requirements(seat.cell.guarantee, seat.size._replace(whole=False))
            fits = (
                fit.slots(seat_map.free_outside_busy_seats_view, pod_set.requirements) >= n
                for pod_set, n in self._pods[seat].items()
            )
            clear[key] = np.logical_and.reduce([*fits, takers[key], self._welcoming(seat)])
            empty[key] = clear[key] & (fit.slots(seat_map.free_outside_busy_seats_view, whole) > 0)
            unseated[key] = empty[key] & (fit.slots(seat_map.unreserved_view, whole) > 0)
        choices = [unseated]
        for wider in (empty, clear):
            if any((wider[key] != choices[-1][key]).any() for key in wider):
                choices.append(wider)
        return filter(None, map(self._moved, choices))

    def cheap_drafts(self, price: EvictionCost) -> Iterator[Proposal]:
        """With the seats where few borrowers would be evicted."""
        seat_map, cluster, takers = self._seat_map, self._cluster, self._takers
        weights = cluster.column_of(
            "borrowers", lambda node: price.weight(filter(seat_map.borrows, cluster.on(node.name)))
        )
        if len(self._pods) == 1:
            ((key, rows),) = takers.items()
            lightest = np.flatnonzero(rows)[np.argsort(weights[rows], kind="stable")[:SHORTLIST]]
            yield from (self._on({self._batches[key][0]: row}) for row in lightest.tolist())
            return
        for most in np.unique(weights[np.logical_or.reduce(list(takers.values()))]) if takers else ():
            if proposal := self._moved({key: rows & (weights <= most) for key, rows in takers.items()}, weights < most):
                yield proposal
                return

    def _takers_of(self, seat: Seat) -> Mask:
        """The nodes that suit both the seat and its pods."""
        view, cell = self._seat_map.unreserved_or_idle_view, seat.cell
        rows = self._allocator.rows_for(cell) & (fit.slots(view, seat_requirements(cell.guarantee, seat.size)) > 0)
        rows &= self._seat_map.meeting(view, self._seat_map.standard(seat))  # Its next pod may need all of it.
        for pod_set, number in self._pods[seat].items():
            rows &= view.node_filter.allowed(pod_set.requirements.rules)
            if pod_set.requirements.gpus.count:
                rows &= fit.card_slots(view, pod_set.requirements.gpus) >= number
        for group in self._group.groups():
            if group.require and (tier := view.tree.tier(group.require)) is not None:
                rows &= view.tree.labelled[tier]
        if (tier := self._tier(seat)) is not None and not cell.occupied:
            gpus = fit.card_slots(view, DeviceRequest(1, types=cell.guarantee.types)) * self._allocator.rows_for(cell)
            rows &= view.tree.holders(tier, gpus, cell.guarantee.gpus)[view.tree.domain_of[tier]]
        return rows

    def _welcoming(self, seat: Seat) -> Mask:
        """The nodes that the pods which already run leave open to the seat's own."""
        rows = np.ones(len(self._cluster.layout.nodes), bool)
        for affinity in filter(None, (pod_set.requirements.affinity for pod_set in self._pods[seat])):
            affinity_filter = AffinityFilter(self._cluster.affinity_index)
            nodes = (
                affinity_filter.allowed(affinity)
                if affinity_filter.has_leader(affinity)
                else affinity_filter.unrepelled(affinity)
            )
            rows &= nodes[: len(rows)]
        return rows

    def _tier(self, seat: Seat) -> int | None:
        return self._cluster.layout.tree.tier(seat.cell.guarantee.level or "") if _tied(seat) else None

    def _moved(self, allowed: dict[Hashable, Mask], lighter: Mask | None = None) -> Proposal | None:
        view = self._seat_map.free_outside_busy_seats_view
        tree = view.tree
        staying = {
            *self._group.peers,
            *(placement.node for placement in self._proposal if placement.seat not in self._pods),
        }
        near = [row for node in sorted(staying) for row in view.rows_of.get(node, ())]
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
            # Where seats may part, the lighter nodes are all taken before tightness chooses among the rest.
            rows = np.flatnonzero(slots * lighter).tolist() if lighter is not None and tier is None else []
            rows = rows if len(rows) < len(seats) else []
            slots[rows] = 0
            rows += self._tightest(slots, len(seats) - len(rows), [*near, *rows] if tier is None else [])
            targets.update(zip(seats, rows, strict=True))
            near += rows
        return self._on(targets) if targets else None

    def _tightest(self, slots: Ints, seats: int, near: Sequence[int]) -> list[int]:
        # With no request of its own, the shape leaves the choice to the tree and to how full each node is.
        return list(
            DomainPacker(self._seat_map.free_outside_busy_seats_view, self._scorer, PodRequirements(())).spread(
                slots, seats, near
            )
        )

    def _on(self, targets: dict[Seat, int]) -> Proposal:
        nodes = self._cluster.layout.nodes
        return [
            placement._replace(node=nodes[targets[placement.seat]].name, gpus=())
            if placement.seat in targets
            else placement
            for placement in self._proposal
        ]


def _tied(seat: Seat) -> bool:
    return bool(seat.cell.guarantee.level) and len(seat.cell.seats) > 1
