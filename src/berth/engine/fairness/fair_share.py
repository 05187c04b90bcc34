"""Fair share: borrowed device time, halved each week, over weight. It orders the queue and weighs victims."""

from collections.abc import Hashable, Iterable, Mapping
from math import inf, log, prod
from typing import NamedTuple

from berth.engine.fairness.departments import Departments
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.guarantees.tally import Tally
from berth.model.gang import MILLI_GPU, SchedulingPolicy
from berth.model.tenant import PastUse

HALF_LIFE = 7 * 24 * 3600

_IN_ADVANCE = 12 * 3600
"""What runs is charged this many seconds at once. Otherwise whoever is a little behind would take all that is free."""

_WEIGHTLESS = 1e-3
"""The discount for a tenant of weight 0, whose share is beyond any other's."""

_BEYOND_ANY = 1e30


class _Account(NamedTuple):
    device_seconds: float = 0
    at: float = 0
    devices: float = 0
    """In use since then."""

    def as_of(self, now: float) -> float:
        kept = 0.5 ** (max(0, now - self.at) / HALF_LIFE)
        return float(self.device_seconds * kept + self.devices * HALF_LIFE / log(2) * (1 - kept))


class _Own(NamedTuple):
    """Names the account of a department's own jobs, which compete with its children as one more of them."""

    department: str


class FairShare:
    def __init__(self, seat_map: SeatMap, borrowed: Tally[str | None], departments: Departments) -> None:
        self._tenants, self._cluster = seat_map.tenants, seat_map.cluster
        self._borrowed, self._departments = borrowed, departments
        self._by_user = Tally(self._cluster, lambda a: bool(a.policy.user), lambda a: (a.policy.tenant, a.policy.user))
        self.has_users = False
        self._accounts: dict[Hashable, _Account] = {}
        self._shares: tuple[float, dict[str | None, list[float]]] = (-inf, {})
        """As of one time, like the discounts. A gang's turn compares its own with that of every hold."""
        self._discounts: tuple[float, dict[str | None, float]] = (-inf, {})

    def restore(self, tenant: str, past: PastUse) -> None:
        self._raise_to(tenant, past)

    def restore_user(self, tenant: str | None, user: str, past: PastUse) -> None:
        self._raise_to((tenant, user), past)

    def users(self) -> list[tuple[str | None, str, PastUse]]:
        """An idle user's entry stays the same, and is left out once it has decayed to nothing."""
        now = self._cluster.now
        return [
            (key[0], key[1], PastUse(account.as_of(now), now) if account.devices else PastUse(*account[:2]))
            for key, account in self._accounts.items()
            if type(key) is tuple and account.as_of(now) >= 1
        ]

    def past_use(self, tenant: str) -> PastUse:
        account = self._accounts.get(tenant, _Account())
        return PastUse(account.as_of(self._cluster.now), max(account.at, self._cluster.now))

    def measure_again(self, everyone: bool) -> None:
        """Guarantees have been seated, which changes departments' sums. With `everyone`, the tree may have changed."""
        self._measure([*self._tenants, None] if everyone else (), self._departments.tree.departments)

    def forget(self, tenant: str) -> None:
        self._accounts.pop(tenant, None)

    def catch_up(self) -> None:
        """Charge from now on for what is in use now. Call before time moves on."""
        self._measure(self._borrowed.take_changed(), self._departments.take_changed())
        for user in self._by_user.take_changed() if self.has_users else ():
            self._charge(user, self._by_user.in_use(user))

    def shares(self, tenant: str | None) -> list[float]:
        """Its own and its departments', from the root down. Two tenants compare where their paths part."""
        self.catch_up()
        if self._shares[0] != self._cluster.now:
            self._shares = self._cluster.now, {}
        if tenant not in (known := self._shares[1]):
            shares = [self._share(account, weight) for account, weight in self._path(tenant)]
            known[tenant] = shares + [0] * (self._departments.tree.depth + 1 - len(shares))
        return known[tenant]

    def of_user(self, policy: SchedulingPolicy) -> float:
        """Inside a team all device time counts, since a guarantee is the whole team's."""
        self.catch_up()
        return self._share((policy.tenant, policy.user), 1) if policy.user else 0

    def is_ahead(self, policy: SchedulingPolicy, other: SchedulingPolicy) -> bool:
        if policy.tenant == other.tenant:
            return policy.user != other.user and self.of_user(policy) < self.of_user(other)
        return self.shares(policy.tenant) < self.shares(other.tenant)

    def discounts(self) -> Mapping[str | None, float]:
        """What each borrower's lost work counts for, from 1 down to nearly 0 as its share grows beyond its siblings'.

        It is the same object until one of them may have changed.
        """
        self.catch_up()
        if self._discounts[0] != self._cluster.now:
            self._discounts = self._cluster.now, self._all_discounts()
        return self._discounts[1]

    def _all_discounts(self) -> dict[str | None, float]:
        borrowers = [each for each in (*self._tenants, None) if self._borrowed.devices(each)]
        paths = {each: self._path(each) for each in borrowers}
        siblings: dict[Hashable, dict[Hashable, float]] = {}
        for path in paths.values():
            for depth, (account, weight) in enumerate(path):
                siblings.setdefault(path[depth - 1][0] if depth else (), {})[account] = self._share(account, weight)
        factors: dict[Hashable, float] = {}
        for shares in siblings.values():
            bounded = [share for share in shares.values() if share < _BEYOND_ANY]
            mean = sum(bounded) / (len(bounded) or 1) or 1
            # One with the mean share gets 1, so that a deep tree costs its teams nothing.
            factors |= {each: 2 * max(_WEIGHTLESS, 1 / (1 + share / mean)) for each, share in shares.items()}
        return {tenant: prod(factors[account] for account, _ in path) / 2 for tenant, path in paths.items()}

    def _path(self, tenant: str | None) -> list[tuple[Hashable, float]]:
        """Each account, with its weight."""
        tree = self._departments.tree
        path: list[tuple[Hashable, float]] = [(each, float(self._tenants[each].weight)) for each in tree.path(tenant)]
        return [*path, (_Own(tenant), 1)] if tenant and tenant in tree.departments else path or [(tenant, 1)]

    def _share(self, key: Hashable, weight: float) -> float:
        account = self._accounts.get(key, _Account())
        used = account.as_of(self._cluster.now) + account.devices * _IN_ADVANCE
        return used / weight if weight else (1 + used) * _BEYOND_ANY

    def _measure(self, tenants: Iterable[str | None], departments: Iterable[str]) -> None:
        for tenant in tenants:
            own = _Own(tenant) if tenant and tenant in self._departments.tree.departments else tenant
            self._charge(own, self._borrowed.in_use(tenant))
        for department in departments:
            self._charge(department, self._departments.beyond_its_sum(department))

    def _raise_to(self, key: Hashable, past: PastUse) -> None:
        account = self._accounts.get(key, _Account())
        at = max(account.at, past.at)
        stored = _Account(*past).as_of(at)
        if stored > account.as_of(at):
            self._accounts[key] = _Account(stored, at, account.devices)
            self._shares, self._discounts = (-inf, {}), (-inf, {})

    def _charge(self, key: Hashable, thousandths: float) -> None:
        account, now = self._accounts.get(key, _Account()), self._cluster.now
        self._shares, self._discounts = (-inf, {}), (-inf, {})
        if (devices := thousandths / MILLI_GPU) != account.devices:
            self._accounts[key] = _Account(account.as_of(now), max(account.at, now), devices)
