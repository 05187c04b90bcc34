"""What every action reads."""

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
from berth.model.gang import Capacity, SchedulingPolicy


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
        gang, tenants = self.cluster.of_gang(assignment.gang), self.seat_map.tenants
        if not gang or not all(policy.outranks(member.policy, tenants) for member in gang):
            return False
        return assignment.reserved or (policy.preempts and self.config.evicts and assignment.evictable)

    def outranked_by(self, policy: SchedulingPolicy) -> Candidates:
        """The borrowers that priority lets a gang displace, and the pods that are leaving anyway."""
        shield = self.departments.shield_against(policy.tenant)
        return Candidates(
            ("below", policy.tenant, policy.priority, policy.preempts, shield.key),
            lambda a: a.leaving or (self.seat_map.borrows(a) and self.outranks(policy, a) and not shield.covers(a)),
        )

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

        return self.borrowers.only((policy.tenant, policy.priority), lambda assignment: not would_return(assignment))

    def outranks_anyone(self, policy: SchedulingPolicy) -> bool:
        return any(policy.outranks(SchedulingPolicy(*each), self.seat_map.tenants) for each in self.cluster.priorities)

    def _gives_way_to_owners(self, assignment: Assignment) -> bool:
        if assignment.gang is None:
            return False
        return assignment.leaving or (assignment.evictable and self.seat_map.borrows(assignment))
