"""The order in which waiting gangs of different tenants and users get room."""

from itertools import islice
from typing import Any

from berth.engine.fairness.departments import Departments
from berth.engine.fairness.fair_share import FairShare
from berth.engine.guarantees.seat_map import SeatMap
from berth.model.gang import Gang, Group, SchedulingPolicy

_SMALLER_OVERTAKE_FOR = 6 * 3600
"""A smaller gang that arrives this long after a hold began never overtakes it, or a stream of them could starve it."""


class Order:
    def __init__(self, seat_map: SeatMap, departments: Departments, fair_share: FairShare) -> None:
        self._tenants, self._cluster = seat_map.tenants, seat_map.cluster
        self._departments, self._fair_share = departments, fair_share

    @property
    def has_departments(self) -> bool:
        return bool(self._departments.tree.departments)

    def among_tenants(self, group: Group, policy: SchedulingPolicy) -> tuple[Any, ...]:
        """First a gang that its department is entitled to; then priority, up to each tenant's cap; then fair share."""
        entitled = len(self._departments.entitlements(policy.tenant, group))
        return -entitled, -policy.capped_priority(self._tenants), self._fair_share.shares(policy.tenant)

    def among_users(self, policy: SchedulingPolicy) -> float:
        """For gangs of one tenant and one priority."""
        return self._fair_share.of_user(policy)

    def overtakes(self, gang: Gang, holder: Gang, held_since: float) -> bool:
        """Whether it may take room that is held for the other.

        A long queue always has a gang that is old enough for a hold, and would get room whatever its share.
        """
        if gang.group.devices < holder.group.devices and gang.created >= held_since + _SMALLER_OVERTAKE_FOR:
            return False
        if holder.policy.outranks(gang.policy, self._tenants):
            return False
        is_first = self._fair_share.is_ahead(gang.policy, holder.policy) or self.came_first(gang, holder)
        return is_first and not self.is_shielded(holder, gang)

    def came_first(self, gang: Gang, other: Gang) -> bool:
        """And has no worse a share, so that it may have been promised a start before the other arrived."""
        is_older = gang.created < other.created and self._cluster.with_runtime_limit > 0
        return is_older and not self._fair_share.is_ahead(other.policy, gang.policy)

    def is_shielded(self, holder: Gang, against: Gang) -> bool:
        """Whether what it holds is within the sum of a department that the other gang is not in."""
        covers = self._departments.shield_against(against.policy.tenant).covers
        return any(map(covers, islice(self._cluster.of_gang(holder.key), 1)))
