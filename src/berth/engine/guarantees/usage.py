"""How much each tenant borrows."""

from collections import Counter, defaultdict
from fractions import Fraction
from typing import NamedTuple

from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.state.assignment import Assignment
from berth.model.gang import MILLI_GPU, milli_gpus
from berth.model.node_info import Device

_WEIGHTLESS = 1e-3
"""The discount for a tenant of weight 0, whose share has no bound."""


class _Use(NamedTuple):
    """A node's cards, and its borrowers."""

    gpus: tuple[Device, ...] = ()
    assignments: tuple[Assignment, ...] = ()

    def besides(self, other: "_Use") -> "_Use":
        same = set(map(id, other.assignments)) if self.gpus is other.gpus else ()
        return _Use(self.gpus, tuple(assignment for assignment in self.assignments if id(assignment) not in same))


class Usage:
    def __init__(self, seat_map: SeatMap) -> None:
        self._seat_map, self._cluster = seat_map, seat_map.cluster
        self._touched = self._cluster.changes.watch()
        self._on: dict[str, _Use] = {}
        self._devices: dict[str | None, Counter[Device]] = defaultdict(Counter)
        self._gangs: dict[str | None, Counter[str]] = defaultdict(Counter)
        self._discounts: dict[str | None, float] | None = None

    def borrowed(self, tenant: str | None) -> Counter[Device]:
        """In thousandths of each device. Holds count, or two of them could pass a limit together."""
        self.catch_up()
        return self._devices.get(tenant, Counter())

    def borrowed_in_use(self, tenant: str) -> int:
        """In thousandths of a card, without the holds."""
        nodes, gangs = self._cluster.nodes, map(self._cluster.of_gang, self.borrowers(tenant))
        held = (a for pods in gangs for a in pods if a.reserved and self._seat_map.borrows(a))
        kept = ((a.requirements.gpus, nodes[a.node].devices.gpus[gpu]) for a in held for gpu in a.gpus)
        return _in_cards(self.borrowed(tenant)) - round(sum(milli_gpus(ask, gpu) * gpu.part for ask, gpu in kept))

    def borrowers(self, tenant: str) -> set[str]:
        self.catch_up()
        return set(self._gangs.get(tenant, ()))

    def limits(self, tenant: str | None) -> tuple[tuple[str, int], ...]:
        return self._seat_map.tenants[tenant].limits if tenant in self._seat_map.tenants else ()

    def borrowed_of_type(self, tenant: str | None, gpu_type: str) -> int:
        return round(sum(amount * gpu.counts_as(gpu_type) for gpu, amount in self.borrowed(tenant).items()))

    def past_limits(self, tenant: str | None) -> bool:
        return any(self.borrowed_of_type(tenant, each) > limit * MILLI_GPU for each, limit in self.limits(tenant))

    def share(self, tenant: str | None) -> tuple[bool, Fraction]:
        """What it borrows, over its weight. A weight of 0 comes after all others."""
        weight = self._seat_map.tenants[tenant].weight if tenant in self._seat_map.tenants else 1
        return not weight, Fraction(_in_cards(self.borrowed(tenant))) / (weight or 1)

    def discount(self, tenant: str | None) -> float:
        """What its lost work counts for, from 1 down to nearly 0 as its share grows beyond the other borrowers'."""
        self.catch_up()
        if self._discounts is None:
            weights = {name: float(tenant.weight) for name, tenant in self._seat_map.tenants.items()}
            borrowed = {each: _in_cards(devices) or 1 for each, devices in self._devices.items() if devices}
            shares = {each: n / weight for each, n in borrowed.items() if (weight := weights.get(each or "", 1))}
            mean = sum(shares.values()) / (len(shares) or 1)
            self._discounts = dict.fromkeys(borrowed, _WEIGHTLESS) | {t: 1 / (1 + n / mean) for t, n in shares.items()}
        return self._discounts.get(tenant, 1)

    def weights_changed(self) -> None:
        self._discounts = None

    def catch_up(self) -> None:
        for node in self._touched.take():
            before, now = self._on.pop(node, _Use()), self._use_of(node)
            if now.assignments:
                self._on[node] = now
            if now.assignments or before.assignments:
                self._discounts = None
                self._count(now.besides(before), 1)
                self._count(before.besides(now), -1)

    def validate(self) -> None:
        self.catch_up()
        devices: dict[str | None, Counter[Device]] = {}
        for gpus, assignments in map(self._use_of, self._cluster.nodes):
            for assignment in assignments:
                for gpu in (gpus[g] for g in assignment.gpus if g < len(gpus)):
                    devices.setdefault(assignment.policy.tenant, Counter())[gpu] += milli_gpus(
                        assignment.requirements.gpus, gpu
                    )
        assert devices == {tenant: counts for tenant, counts in self._devices.items() if counts}

    def _use_of(self, name: str) -> _Use:
        node = self._cluster.nodes.get(name)
        if node is None or not node.devices.gpus:
            return _Use()
        return _Use(node.devices.gpus, tuple(filter(self._seat_map.borrows, self._cluster.on(name))))

    def _count(self, use: _Use, sign: int) -> None:
        for assignment in use.assignments:
            tenant = assignment.policy.tenant
            _add(self._gangs[tenant], assignment.gang or "", sign)
            for gpu in (use.gpus[g] for g in assignment.gpus if g < len(use.gpus)):
                _add(self._devices[tenant], gpu, sign * milli_gpus(assignment.requirements.gpus, gpu))


def _in_cards(devices: Counter[Device]) -> int:
    return round(sum(amount * gpu.part for gpu, amount in devices.items()))


def _add(counts: Counter[Device] | Counter[str], key: Device | str, amount: int) -> None:
    counts[key] += amount  # type: ignore[index]
    if not counts[key]:  # type: ignore[index]
        del counts[key]
