"""Completes a plan for an owner: who is in the way, where members without GPUs go, and which seats move."""

from collections.abc import Iterable, Set
from itertools import islice

import numpy as np

from berth.engine.actions.context import Context
from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal, assign, proposal_of, span_of
from berth.engine.actions.reprieve import candidates_for, fewest_blockers, with_anti_affinity
from berth.engine.actions.rows import NodeRows
from berth.engine.actions.victims import VictimSearch
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.guarantees import lending
from berth.engine.guarantees.cells import Seat
from berth.engine.guarantees.seat_allocator import DisplacedCells
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.engine.state.assignment import Assignment
from berth.model.gang import Gang, Group

_MOST_TRIED = 6
"""How many plans of one list may fail for want of somewhere to put the idle seats that they displace."""


class Seating:
    """One attempt for one gang. `group` has the pod sets that go in seats, and `held` the seats that it may not use."""

    def __init__(self, context: Context, gang: Gang, group: Group, held: Set[Seat], anywhere: bool = False) -> None:
        """The other pod sets go on nodes without GPUs. With `anywhere` they may evict, and use unpromised nodes."""
        self.context, self.gang, self.group, self.held, self._anywhere = context, gang, group, held, anywhere
        self.tenant = gang.policy.tenant or ""
        self.reclaimable = context.reclaimable_by(gang.policy)
        self.scorer = context.scorer(self.tenant)
        self._seat_map, self._cluster = context.seat_map, context.cluster

    def plan(self, proposal: Proposal | None, sliding: bool = False) -> Plan | None:
        """Who is in the way of these seats. With `sliding`, a seat may take other devices of its node."""
        if proposal is None:
            return None
        seat_map, gives_way = self._seat_map, self.reclaimable.may_go
        limits: dict[Seat | None, FreeDevices] = {}
        for seat, node in {each.seat: each.node for each in proposal if each.overflow is None}.items():
            if seat:
                cards = [seat_map.room(seat).cards] if seat.node == node else []
                cards += [seat_map.unreserved_or_idle(self._cluster.nodes[node]).cards] if sliding else []
                limits[seat] = cards[0]._replace(free=tuple(map(max, cards[0].free, cards[-1].free)))

        def may_go(assignment: Assignment) -> bool | None:
            if assignment.reserved and not seat_map.borrows(assignment) and not seat_map.overflows(assignment.uid):
                return None  # It is in other seats, which have their own part of the node.
            return gives_way(assignment)

        candidates = candidates_for(self._cluster, proposal, may_go, limits)
        return with_anti_affinity(
            self._cluster, fewest_blockers(candidates, self.scorer, self.context.eviction), gives_way
        )

    def best(self, plans: Iterable[Plan | None]) -> Plan | None:
        """The cheapest that can be completed; then the tightest; then the one beside the fewest borrowers."""
        some = list(filter(None, plans))
        if len(some) > 1:
            some.sort(key=lambda plan: (span_of(self._cluster.layout, plan.proposal), self._borrowers_beside(plan)))
            some = self.context.eviction.ranked(some)
        return next(filter(None, map(self.complete, islice(some, _MOST_TRIED))), None)

    def complete(self, partial: Plan) -> Plan | None:
        plan = self._with_other_members(partial._replace(guaranteed=True))
        if plan is None or not self._within_required_domains(plan.proposal):
            return None
        assigned = assign(self._cluster.layout, self.gang, plan.proposal)
        by_seat: dict[Seat, list[Assignment]] = {}
        for assignment, placement in assigned:
            if placement.seat and placement.overflow is None:
                by_seat.setdefault(placement.seat, []).append(assignment)
        seat_map, promoter = self._seat_map, self.context.promoter
        has_seats = any(placement.seat for placement in partial.proposal)
        overflows = any(placement.overflow is not None for placement in plan.proposal)
        if has_seats and not overflows and all(promoter.holds(seat, pods) for seat, pods in by_seat.items()):
            return plan
        excess = lending.excess(seat_map)
        with seat_map.dry_run() as moves:
            displaced: DisplacedCells = {}
            if not self._make_way(plan.proposal, displaced):
                return None
            for assignment, placement in assigned:
                self._cluster.put(assignment)
                if placement.overflow is not None:
                    seat_map.occupy(assignment.uid, placement.seat, placement.overflow)
            if has_seats:
                seat_map.set_guaranteed(self.gang.key, True)
                seated = all(promoter.claim(seat, pods, displaced) for seat, pods in by_seat.items())
                seated = seated and self.context.allocator.repay(displaced)
            else:
                seated = promoter.promote(self.gang.key, self.held)
            if not seated or lending.excess(seat_map) > excess or self._crowds_a_seat(plan.proposal):
                return None
            proposal = [placement._replace(seat=seat_map.seat_of.get(a.uid)) for a, placement in assigned]
            return plan._replace(proposal=proposal, seat_moves=tuple(moves))

    def _make_way(self, proposal: Proposal, displaced: DisplacedCells) -> bool:
        """Take idle seats off the devices that pods overflow on to."""
        return all(
            self.context.allocator.vacate(placement.node, placement.gpus, displaced)
            for placement in proposal
            if placement.overflow is not None
        )

    def _crowds_a_seat(self, proposal: Proposal) -> bool:
        nodes = {placement.node for placement in proposal if placement.overflow is not None}
        return any(self._seat_map.on(node) and self._seat_map.crowded(self._cluster.nodes[node]) for node in nodes)

    def _within_required_domains(self, proposal: Proposal) -> bool:
        """A search among seats cannot see the members that run outside them."""
        layout = self._cluster.layout
        for group in self.gang.group.groups():
            if group.peers and (tier := layout.tree.tier(group.require or "")) is not None:
                orders = {pod_set.order for pod_set in group.pod_sets()}
                nodes = {*group.peers, *(each.node for each in proposal if each.pod_set.order in orders)}
                if (
                    len({layout.tree.domain_of[tier][row] for node in nodes for row in layout.rows_of.get(node, ())})
                    > 1
                ):
                    return False
        return True

    def _with_other_members(self, plan: Plan) -> Plan | None:
        cluster, seat_map, gang = self._cluster, self._seat_map, self.gang
        placed: dict[int, set[str]] = {}
        for placement in plan.proposal:
            placed.setdefault(placement.pod_set.order, set()).add(placement.node)
        if len(placed) == len(gang.members):
            return plan
        rest = gang.group.only(set(range(len(gang.members))) - placed.keys(), placed)
        seat = next((placement.seat for placement in plan.proposal if placement.seat), None)
        allowed = fit.card_counts(cluster.view) == 0
        if self._anywhere and seat:
            allowed |= np.array([not seat_map.on(node.name) for node in cluster.layout.nodes])
        with cluster.transaction():
            # They see the room that the gang's victims leave, and the members that have been placed.
            gone = [pod for victim in plan.victims for pod in cluster.of_gang(victim)]
            for pod in gone:
                cluster.release(pod.uid)
            for n, each in enumerate(plan.proposal):
                cluster.put(Assignment(f"{gang.key}/{n}", each.node, each.pod_set.requirements, each.gpus))
            result = Search(cluster.view, self.scorer, rest).run(allowed)
            found = [Plan(proposal_of(cluster.view, rest, result))] if result else []
            if not found and self._anywhere:
                search = VictimSearch(seat_map, NodeRows(cluster), rest, self.scorer, allowed)
                found = search.cheapest(self.reclaimable, self.context.eviction)
        if not found:
            return None
        others = [
            each._replace(seat=seat, overflow=()) if cluster.nodes[each.node].devices.gpus else each
            for each in found[0].proposal
        ]
        blockers = [*plan.blockers, *found[0].blockers, *(pod for pod in gone if pod.node in found[0].nodes)]
        return plan._replace(proposal=[*plan.proposal, *others], blockers=[*{a.uid: a for a in blockers}.values()])

    def _borrowers_beside(self, plan: Plan) -> int:
        """The tenant's next pods will go on these nodes."""
        gone = {assignment.uid for assignment in plan.blockers}
        return sum(
            self._seat_map.borrows(a) and a.uid not in gone for node in plan.nodes for a in self._cluster.on(node)
        )
