"""The borrowing limits that bind a tenant: its own, and those of the departments above it."""

from collections import Counter
from typing import NamedTuple

from berth.engine.fairness.departments import Departments
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.tally import Tally
from berth.model.gang import MILLI_GPU
from berth.model.node_info import Device


class Limit(NamedTuple):
    owner: str
    gpu_type: str
    devices: int
    borrowed: int
    """In thousandths. A department borrows only beyond its sum, so while it uses less this is negative."""
    least_borrowed: int = 0
    """What that would be with nothing running."""

    @property
    def left(self) -> int:
        return self.devices * MILLI_GPU - self.borrowed

    @property
    def most_left(self) -> int:
        return self.devices * MILLI_GPU - self.least_borrowed


class Limits:
    def __init__(self, seat_map: SeatMap, borrowed: Tally[str | None], departments: Departments) -> None:
        self._tenants, self._borrowed, self._departments = seat_map.tenants, borrowed, departments

    def on(self, tenant: str | None) -> list[Limit]:
        path = reversed(self._departments.tree.path(tenant))
        return [self._limit(owner, *each) for owner in path for each in self._tenants[owner].limits]

    def are_passed(self, tenant: str | None) -> bool:
        return any(limit.left < 0 for limit in self.on(tenant))

    def _limit(self, owner: str, gpu_type: str, devices: int) -> Limit:
        def of_type(amounts: Counter[Device]) -> int:
            return round(sum(amount * gpu.counts_as(gpu_type) for gpu, amount in amounts.items()))

        if not (subtree := self._departments.tree.departments.get(owner)):
            return Limit(owner, gpu_type, devices, of_type(self._borrowed.devices(owner)))
        entitled = sum(of_type(self._departments.seated(each)) for each in subtree)
        held = sum(of_type(self._departments.held(each)) for each in subtree)
        return Limit(owner, gpu_type, devices, held - of_type(self._departments.spare(owner)), -entitled)
