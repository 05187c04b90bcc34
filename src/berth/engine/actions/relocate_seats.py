"""Other nodes for the idle seats that a gang is about to use: clear of borrowers, and close together.

An idle seat is a promise rather than a place, so the place is chosen as late as possible.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from berth.engine.actions.context import Context
from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal
from berth.engine.actions.rows import NodeRows
from berth.engine.actions.seating import Seating
from berth.engine.arrays import Floats, Ints, Mask
from berth.engine.guarantees.cells import Seat, seat_requirements
from berth.engine.guarantees.domains import rows_for_seat
from berth.engine.placement import fit
from berth.engine.placement.affinity_filter import AffinityFilter
from berth.engine.placement.domain_choice import DomainPacker
from berth.model.gang import PodRequirements, PodSet

_MOST_DOMAINS = 4
"""How many of the least borrowed domains are tried in turn for a cell that is opened, before all at once."""


class Relocation:
    def __init__(self, seating: Seating, proposal: Proposal) -> None:
        self._seating, self._context, self._group, self._proposal = seating, seating.context, seating.group, proposal
        self._seat_map, self._cluster, self._scorer = self._context.seat_map, self._context.cluster, seating.scorer
        self._seats = {placement.seat for placement in proposal if placement.seat}
        self._pods: dict[Seat, Counter[PodSet]] = {}
        """Of the idle seats."""
        for placement in proposal:
            if placement.seat and not placement.seat.users:
                self._pods.setdefault(placement.seat, Counter())[placement.pod_set] += 1
        # Seats that are alike, and free of one another or of one cell, are moved together.
        self._batches: dict[Hashable, list[Seat]] = {}
        for seat, pods in self._pods.items():
            kind = seat.cell if seat.cell.shaped else seat.cell.guarantee
            self._batches.setdefault((kind, seat.size, frozenset(pods.items())), []).append(seat)
        self.here = seating.plan(proposal)
        """With no seat moved."""

    def free_place(self) -> Plan | None:
        seating, here = self._seating, self.here
        if here and here.clear and not any(map(self._may_do_better, self._pods)):
            return seating.complete(here)
        opened = [seats[0] for seats in self._batches.values()]
        everywhere = np.ones(len(self._cluster.layout.nodes), bool)
        for allowed in least_borrowed_first(self._context, opened, everywhere):
            proposals = chain(self._on_same_nodes(), self._clear_proposals(allowed))
            plans = filter(None, [here, *(seating.plan(each, sliding=True) for each in proposals)])
            rows_of = self._cluster.layout.rows_of
            inside = (
                p
                for p in plans
                if all(allowed[rows_of[each.node][0]] for each in p.proposal if each.seat in self._pods)
            )
            if plan := seating.best(plan for plan in inside if plan.clear):
                return plan
        return seating.complete(here) if here and here.clear else None

    def plans(self) -> list[Plan | None]:
        """Those that displace borrowers."""
        return [
            self._seating.plan(each, sliding=True) for each in chain(self._on_same_nodes(), self._cheap_proposals())
        ]

    def _may_do_better(self, idle: Seat) -> bool:
        """Whether another node may be closer to the gang's others, or leave the tenant's next pods more room."""
        if len(self._seats) > 1 or self._group.peers:
            return True
        return any(map(self._seat_map.lent, [idle] if idle.cell.occupied else idle.cell.seats))

    def _on_same_nodes(self) -> list[Proposal]:
        """A seat that is part of a node can slide over to other GPUs of that node."""
        nodes = self._cluster.nodes
        return [self._proposal] * any(len(seat.gpus) < len(nodes[seat.node or ""].devices.gpus) for seat in self._seats)

    def _clear_proposals(self, allowed: Mask) -> Iterator[Proposal]:
        """With every seat where no borrower is in the way.

        Best is a place with no borrower at all, since the seat will stay there; and one that no other seat has.
        """
        seat_map, view = self._seat_map, self._seat_map.free_outside_busy_seats_view
        clear, empty, unseated = {}, {}, {}
        for key, (seat, *_) in self._batches.items():
            whole = seat_requirements(seat.cell.guarantee, seat.size._replace(whole=False))
            fits = (fit.slots(view, pod_set.requirements) >= n for pod_set, n in self._pods[seat].items())
            clear[key] = np.logical_and.reduce([*fits, allowed, self._suitable[key], self._allowed_by_affinity(seat)])
            empty[key] = clear[key] & (fit.slots(view, whole) > 0)
            unseated[key] = empty[key] & (fit.slots(seat_map.unreserved_view, whole) > 0)
        choices = [unseated]
        for wider in (empty, clear):
            if any((wider[key] != choices[-1][key]).any() for key in wider):
                choices.append(wider)
        return filter(None, map(self._moved, choices))

    def _cheap_proposals(self) -> Iterator[Proposal]:
        """With the seats on the nodes that have the least borrowed work."""
        suitable, work = self._suitable, _borrowed_work(self._context)
        levels: list[float] = (
            np.unique(work[np.logical_or.reduce(list(suitable.values()))]).tolist() if suitable else []
        )

        def moved(most: float) -> Proposal | None:
            return self._moved({key: rows & (work <= most) for key, rows in suitable.items()}, work < most)

        least = bisect_left(range(len(levels)), True, key=lambda level: bool(moved(levels[level])))
        return filter(None, map(moved, levels[least : least + 1]))

    @cached_property
    def _suitable(self) -> dict[Hashable, Mask]:
        return {key: self._suitable_for(seats[0]) for key, seats in self._batches.items()}

    def _suitable_for(self, seat: Seat) -> Mask:
        """The nodes that suit both the seat and its pods."""
        view, rows = self._seat_map.unreserved_or_idle_view, rows_for_seat(self._seat_map, seat)
        rows &= self._seat_map.meeting(view, self._seat_map.standard(seat))  # Its next pod may need all of it.
        for pod_set, number in self._pods[seat].items():
            rows &= view.node_filter.allowed(pod_set.requirements.rules)
            if pod_set.requirements.gpus.count:
                rows &= fit.card_slots(view, pod_set.requirements.gpus) >= number
        for group in self._group.groups():
            if group.require and (tier := view.tree.tier(group.require)) is not None:
                rows &= view.tree.labelled[tier]
        return rows

    def _allowed_by_affinity(self, seat: Seat) -> Mask:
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
        return self._cluster.layout.tree.tier(seat.cell.guarantee.level or "") if seat.cell.shaped else None

    def _moved(self, allowed: dict[Hashable, Mask], cheaper: Mask | None = None) -> Proposal | None:
        """The proposal with each batch of idle seats on its allowed nodes: `cheaper` ones, then the tightest."""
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
            # Where seats may part, the cheaper nodes are all taken before tightness chooses among the rest.
            rows = np.flatnonzero(slots * cheaper).tolist() if cheaper is not None and tier is None else []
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


def least_borrowed_first(context: Context, idle: Sequence[Seat], rows: Mask) -> Iterator[Mask]:
    """Growing parts of `rows`, so that a shaped cell is opened in the domain with the least borrowed work."""
    seat = next((seat for seat in idle if seat.cell.shaped and not seat.cell.occupied), None)
    tree = context.cluster.layout.tree
    if seat and (tier := tree.tier(seat.cell.guarantee.level or "")):
        work, domain_of = _borrowed_work(context), tree.domain_of[tier]
        suitable = np.flatnonzero(rows_for_seat(context.seat_map, seat))
        # The cell would take the cheapest nodes of its domain, one for each seat.
        cheapest = suitable[np.lexsort((work[suitable], domain_of[suitable]))]
        domains = domain_of[cheapest]
        taken = np.arange(len(domains)) - np.searchsorted(domains, domains) < len(seat.cell.seats)
        costs = np.bincount(domains[taken], work[cheapest[taken]], len(tree.starts[tier]))[domain_of]
        for most in np.unique(costs[suitable[rows[suitable]]])[:-1][:_MOST_DOMAINS]:
            yield rows & (costs <= most)
    yield rows


def _borrowed_work(context: Context) -> Floats:
    """On each node."""
    summaries = NodeRows(context.cluster).summaries(context.borrowers, context.eviction)
    return context.eviction.work_by_row(summaries)
