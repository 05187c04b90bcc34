"""Places a gang on whatever is idle. With no virtual clusters, every gang is placed here."""

from collections.abc import Callable, Hashable

import numpy as np

from berth.engine.actions.base import Action, any_gpu_room
from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import Proposal, proposal_of, span_of
from berth.engine.actions.victims import EvictionCost, WaitCost, clear_way, keeping_ties, ways_in
from berth.engine.arrays import Floats, Mask
from berth.engine.devices.free_resources import FreeDevices
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.usage import Usage
from berth.engine.placement import fit
from berth.engine.placement.search import Search
from berth.engine.state.assignment import Assignment, room_left
from berth.engine.state.view import View
from berth.model.config import EngineConfig
from berth.model.gang import MILLI_GPU, DeviceRequest, Gang, SchedulingPolicy, milli_gpus
from berth.model.node_info import NodeInfo
from berth.model.reasons import OverLimit


class BorrowAction(Action):
    def __init__(self, seat_map: SeatMap, usage: Usage, config: EngineConfig) -> None:
        super().__init__(seat_map.cluster, config)
        self._seat_map, self._usage = seat_map, usage
        self._numbers: dict[str, int] = {}

    def place(self, gang: Gang) -> Plan | None:
        allowed = self._within_limits(gang)
        if allowed is not None and not allowed.any():
            return None
        proposal = self._search(gang, self._cluster.view, allowed)
        if proposal and self._seat_map.cells:
            proposal = self._safer(gang, proposal, allowed) or proposal
        return Plan(proposal) if proposal else self._by_priority(gang, allowed)

    def renew(self, gang: Gang, proposal: Proposal) -> Plan | None:
        """The way to a place that was held, as things now stand."""
        may_go = self._yields_to(gang.policy)
        plan = clear_way(self._candidates(proposal, may_go, {}), self.scorer(None), self._eviction)
        plan = keeping_ties(self._cluster, plan, may_go)
        return plan if plan and self.budgets_allow(plan.victims) else None

    def reserve(self, gang: Gang) -> Plan | None:
        """The place that frees soonest."""

        def will_end(assignment: Assignment) -> bool:
            # A hold that waits for an owner to stop using its own cells could idle the cluster for ever.
            return not assignment.reserved and (self._seat_map.borrows(assignment) or assignment.ends < float("inf"))

        return next(iter(self._plans(gang, "patience", will_end, WaitCost(), self._within_limits(gang))), None)

    def over_limit(self, gang: Gang) -> OverLimit | None:
        """The limit that keeps it from room which is free."""
        result = Search(self._cluster.view, self.scorer(None), gang.group).run()
        rows = [spot.row for spots in (result or {}).values() for spot in spots]
        for gpu_type, limit in self._usage.limits(gang.policy.tenant):
            borrowed, needed = (
                self._usage.borrowed_of_type(gang.policy.tenant, gpu_type),
                self._needed(gang, gpu_type)[rows],
            )
            if needed.any() and borrowed + needed.max() > limit * MILLI_GPU:
                return OverLimit(
                    gang.policy.tenant or "", gpu_type, limit, borrowed / MILLI_GPU, needed.max() / MILLI_GPU
                )
        return None

    def beyond_limits(self, gang: Gang) -> bool:
        """Whether a limit would stop it even if its tenant borrowed nothing else."""
        fits = [
            self._needed(gang, gpu_type) <= limit * MILLI_GPU
            for gpu_type, limit in self._usage.limits(gang.policy.tenant)
        ]
        return bool(fits) and not np.logical_and.reduce(fits).any()

    def has_free_gpu(self, gang: Gang) -> bool:
        return any_gpu_room(self._cluster.view)

    def _safer(self, gang: Gang, proposal: Proposal, allowed: Mask | None) -> Proposal | None:
        """As tight a place where it is less likely to be evicted.

        An occupied seat cannot move away, so its owner's next pod would evict whoever is in it. Another
        tenant's borrower is nearly as bad a neighbour: once it is promoted, a seat is fixed around it.
        """
        seat_map, cluster, tenant = self._seat_map, self._cluster, gang.policy.tenant

        def company(node: NodeInfo) -> float:
            """0 for none of a tenant's borrowers, the tenant's number if they are all one's, else -1."""
            tenants = {a.policy.tenant for a in cluster.on(node.name) if a.policy.tenant and seat_map.borrows(a)}
            return -1 if len(tenants) > 1 else sum(map(self._number, tenants))

        companies = cluster.column_of("company", company)
        friendly = (companies == 0) | (companies == (self._number(tenant) if tenant else 0))
        rows = [cluster.layout.rows_of[placement.node][0] for placement in proposal]
        in_a_seat = any(seat.users for placement in proposal for seat in seat_map.on(placement.node))
        if not in_a_seat and friendly[rows].all():
            return None
        for mask in [friendly if allowed is None else friendly & allowed] + [allowed] * in_a_seat:
            other = self._search(gang, seat_map.free_outside_busy_seats_view, mask)
            if other and span_of(cluster.layout, other) <= span_of(cluster.layout, proposal):
                return other
        return None

    def _number(self, tenant: str) -> int:
        return self._numbers.setdefault(tenant, len(self._numbers) + 1)

    def _search(self, gang: Gang, view: View, allowed: Mask | None) -> Proposal | None:
        result = Search(view, self.scorer(None), gang.group).run(allowed)
        return proposal_of(view, gang.group, result) if result else None

    def _by_priority(self, gang: Gang, allowed: Mask | None) -> Plan | None:
        policy = gang.policy
        if min(self._cluster.priorities, default=policy.priority) >= policy.priority:
            return None
        plans = self._plans(gang, (policy.priority, policy.preempts), self._yields_to(policy), self._eviction, allowed)
        return next((plan for plan in plans if self.budgets_allow(plan.victims)), None)

    def _yields_to(self, policy: SchedulingPolicy) -> Callable[[Assignment], bool]:
        return lambda assignment: (
            assignment.leaving or (self._seat_map.borrows(assignment) and self._outranks(policy, assignment))
        )

    def _plans(
        self,
        gang: Gang,
        key: Hashable,
        may_go: Callable[[Assignment], bool],
        price: EvictionCost | WaitCost,
        allowed: Mask | None,
    ) -> list[Plan]:
        cluster = self._cluster
        view = cluster.view_of(key, lambda node: room_left(node, (a for a in cluster.on(node.name) if not may_go(a))))
        weights = cluster.column_of(("weight", key), lambda node: price.weight(filter(may_go, cluster.on(node.name))))

        def occupants(row: int) -> list[Assignment]:
            return list(filter(may_go, cluster.on(view.nodes[row].name)))

        return ways_in(cluster, view, gang.group, self.scorer(None), price, weights, occupants, may_go, allowed=allowed)

    def _within_limits(self, gang: Gang) -> Mask | None:
        """The nodes whose type the tenant could borrow the whole gang's worth of."""
        allowed = None
        for gpu_type, limit in self._usage.limits(gang.policy.tenant):
            left = max(0, limit * MILLI_GPU - self._usage.borrowed_of_type(gang.policy.tenant, gpu_type))
            fits = self._needed(gang, gpu_type) <= left
            allowed = fits if allowed is None else allowed & fits
        return allowed

    def _needed(self, gang: Gang, gpu_type: str) -> Floats:
        """For each node, the thousandths of this type that the gang would take on nodes like it."""
        view = self._cluster.view
        needed = np.zeros(len(view))
        for pod_set in gang.group.pod_sets():
            request = pod_set.requirements.gpus

            def each(cards: FreeDevices, request: DeviceRequest = request) -> int:
                return max((milli_gpus(request, gpu) for gpu in cards.devices.gpus if gpu.is_type(gpu_type)), default=0)

            needed += (
                view.measure(("part", gpu_type, request.memory, request.fraction), each) * request.count * pod_set.pods
            )
        # A gang has one standing, so a member that borrows a GPU node makes borrowers of those that run.
        seated = (a for a in self._cluster.of_gang(gang.key) if a.uid in self._seat_map.seat_of and not a.reserved)
        cards = [(a.requirements.gpus, self._cluster.nodes[a.node].devices.gpus[gpu]) for a in seated for gpu in a.gpus]
        if demoted := sum(milli_gpus(request, gpu) for request, gpu in cards if gpu.is_type(gpu_type)):
            needed += demoted * (fit.card_counts(view) > 0)
        return needed
