"""What every action reads."""

from collections.abc import Callable, Hashable

import numpy as np

from berth.engine.actions.eviction_cost import EvictionCost
from berth.engine.actions.plan import Plan
from berth.engine.actions.proposal import span_of
from berth.engine.actions.rows import Candidates
from berth.engine.fairness.departments import Departments
from berth.engine.fairness.fair_share import FairShare
from berth.engine.fairness.limits import Limits
from berth.engine.fairness.order import Order
from berth.engine.guarantees.promotion import Promoter
from berth.engine.guarantees.seat_allocator import SeatAllocator
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.tally import Tally
from berth.engine.guarantees.tenant_views import TenantViews
from berth.engine.scoring.node_scorer import NodeScorer
from berth.engine.state.assignment import Assignment
from berth.model.config import EngineConfig
from berth.model.gang import Capacity, SchedulingPolicy, capped_priority
from berth.model.node_info import NodeInfo

_BITS = 52
"""As many as a float holds exactly."""


class Context:
    def __init__(self, seat_map: SeatMap, config: EngineConfig) -> None:
        self.seat_map, self.cluster, self.config = seat_map, seat_map.cluster, config
        self.borrowed = Tally(self.cluster, seat_map.borrows, lambda assignment: assignment.policy.tenant)
        self.departments = Departments(seat_map)
        self.limits = Limits(seat_map, self.borrowed, self.departments)
        self.fair_share = FairShare(seat_map, self.borrowed, self.departments)
        self.order = Order(seat_map, self.departments, self.fair_share)
        self.allocator = SeatAllocator(seat_map)
        self.promoter = Promoter(seat_map, self.allocator)
        self.views = TenantViews(seat_map)
        self.eviction = EvictionCost(seat_map, self.fair_share)
        self.borrowers = Candidates("borrowers", self._gives_way_to_owners)
        self._scorers: dict[str | None, NodeScorer] = {}
        self._numbers: dict[str | None, int] = {}

    def scorer(self, tenant: str | None) -> NodeScorer:
        """Each tenant's has seen only its own arrivals. That of None has seen them all."""
        if tenant not in self._scorers:
            self._scorers[tenant] = NodeScorer()
        return self._scorers[tenant]

    def cost(self, plan: Plan) -> tuple[object, ...]:
        """Ranks whole plans for one gang: by whom they evict, and then by how tight they are."""
        return self.eviction.cost(plan), span_of(self.cluster.layout, plan.proposal)

    def outranks(self, policy: SchedulingPolicy, assignment: Assignment) -> bool:
        """Whether priority lets a gang take this assignment's room."""
        return self._gives_way(assignment, policy.preempts, lambda other: policy.outranks(other, self.seat_map.tenants))

    def outranked_by(self, policy: SchedulingPolicy) -> Candidates:
        """The borrowers that priority lets a gang displace, and the pods that are leaving anyway."""
        shield, tenants = self.departments.shield_against(policy.tenant), self.seat_map.tenants

        def below(rank: Hashable, is_lower: Callable[[SchedulingPolicy], bool]) -> Candidates:
            def may_go(pod: Assignment) -> bool:
                outranked = self.seat_map.borrows(pod) and self._gives_way(pod, policy.preempts, is_lower)
                return pod.leaving or (outranked and not shield.covers(pod))

            return Candidates(("below", rank, policy.preempts, shield.key), may_go)

        def in_other_tenants() -> tuple[Candidates, list[int]]:
            cap = policy.capped_priority(tenants)
            return below(cap, lambda other: other.capped_priority(tenants) < cap), self._rows_borrowed_by(policy.tenant)

        candidates = below((policy.tenant, policy.priority), lambda other: policy.outranks(other, tenants))
        return candidates._replace(like=in_other_tenants) if tenants else candidates

    def outside(self, department: str, policy: SchedulingPolicy) -> Candidates:
        """The borrowers from whom a gang may take back what its department is entitled to."""
        shield, inside = self.departments.shield_against(policy.tenant), self.departments.tree.departments[department]
        return Candidates(
            ("outside", *inside, shield.key),
            lambda a: (
                a.leaving or (self._gives_way_to_owners(a) and a.policy.tenant not in inside and not shield.covers(a))
            ),
        )

    def reclaimable_by(self, policy: SchedulingPolicy) -> Candidates:
        """Every borrower, but for the tenant's own higher priorities that would at once take the cells back."""
        if not any(tenant == policy.tenant and each > policy.priority for tenant, each in self.cluster.priorities):
            return self.borrowers
        promised = sum(cell.gpus for cell in self.seat_map.tenants[policy.tenant or ""].cells)

        def would_return(assignment: Assignment) -> bool:
            other = assignment.policy
            outranks = other.tenant == policy.tenant and other.priority > policy.priority and other.preempts
            if not outranks or other.capacity is Capacity.BORROWED:
                return False
            return sum(len(set(pod.gpus)) for pod in self.cluster.of_gang(assignment.gang)) <= promised

        fewer = self.borrowers.only((policy.tenant, policy.priority), lambda assignment: not would_return(assignment))
        return fewer._replace(like=lambda: (self.borrowers, self._rows_borrowed_by(policy.tenant)))

    def outranks_anyone(self, policy: SchedulingPolicy) -> bool:
        tenants = self.seat_map.tenants
        capped = policy.capped_priority(tenants)
        return any(
            priority < policy.priority
            if tenant == policy.tenant
            else capped_priority(tenant, priority, tenants) < capped
            for tenant, priority in self.cluster.priorities
        )

    def _gives_way(self, assignment: Assignment, preempts: bool, is_lower: Callable[[SchedulingPolicy], bool]) -> bool:
        if not (policies := self.cluster.policies_of(assignment.gang)) or not all(map(is_lower, policies)):
            return False
        return assignment.reserved or (preempts and self.config.evicts and assignment.evictable)

    def _rows_borrowed_by(self, tenant: str | None) -> list[int]:
        """And perhaps a few more, since tenants share the bits of one number."""
        cluster = self.cluster

        def bit(name: str | None) -> int:
            return 1 << self._numbers.setdefault(name, len(self._numbers)) % _BITS

        def borrowers(node: NodeInfo) -> float:
            gangs = (pod.gang for pod in cluster.on(node.name) if self.seat_map.borrows(pod))
            return sum({bit(policy.tenant) for gang in gangs for policy in cluster.policies_of(gang)})

        return np.flatnonzero(cluster.column_of("borrowers", borrowers).astype(np.int64) & bit(tenant)).tolist()

    def _gives_way_to_owners(self, assignment: Assignment) -> bool:
        if assignment.gang is None:
            return False
        return assignment.leaving or (assignment.evictable and self.seat_map.borrows(assignment))
