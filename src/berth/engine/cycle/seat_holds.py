"""Keeps a tenant's seats for a gang of its own that has waited long for them.

The tenant's younger and smaller gangs borrow instead of taking those seats. Borrowers may use them, so nothing idles.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import inf

from berth.engine.actions.context import Context
from berth.engine.actions.guaranteed import GuaranteedAction
from berth.engine.actions.plan import Plan
from berth.engine.actions.wait_cost import WaitCost
from berth.engine.cycle.idle_budget import IdleBudget, SpentBudget, is_firm
from berth.engine.cycle.queue import Queue
from berth.engine.cycle.timers import Timers
from berth.engine.guarantees.cells import Cell, Seat, seats_at
from berth.engine.guarantees.reconciler import Reconciler
from berth.model.gang import Gang


@dataclass
class SeatHold:
    gang: Gang
    plan: Plan
    positions: set[tuple[Cell, int]]
    budget: IdleBudget
    """Counts the held seats' unused devices. While it is spent, a gang that cannot borrow may take them."""

    @property
    def seats(self) -> set[Seat]:
        return seats_at(self.positions)


class SeatHolds:
    def __init__(self, context: Context, action: GuaranteedAction, reconciler: Reconciler, queue: Queue) -> None:
        self._seat_map, self._cluster, self._action = context.seat_map, context.cluster, action
        self._reconciler, self._queue, self._order = reconciler, queue, context.order
        self._limits_hold = context.config.evicts
        self._holds: dict[str | None, dict[str, SeatHold]] = {}
        self._budgets: dict[str, IdleBudget] = {}
        self._tenants: dict[str, str | None] = {}
        self._touched = self._cluster.changes.watch()
        self.timers = Timers()
        """When each one lapses, or resumes."""

    def get(self, key: str) -> SeatHold | None:
        return self._holds.get(self._tenants.get(key), {}).get(key)

    def against(self, gang: Gang) -> list[SeatHold]:
        """The holds that the gang must heed. It need not if it will have ended before they are ready."""
        ends, turn = self._cluster.now + (gang.policy.max_runtime or inf), self._queue.turn
        return [
            hold
            for key, hold in self._holds.get(gang.policy.tenant, {}).items()
            if turn(key) < turn(gang.key) and gang.group.devices <= hold.gang.group.devices
            if not ends <= hold.plan.as_of(self._cluster.assignments).ready < inf
            if not self._order.overtakes(gang, hold.gang, hold.budget.first_held)
        ]

    def firm(self) -> dict[str, Plan]:
        firm = (hold for hold in self._all() if self._cluster.now < hold.budget.firm_until)
        return {hold.gang.key: hold.plan._replace(guaranteed=True) for hold in firm}

    def has_lapsed(self, hold: SeatHold) -> bool:
        return self._cluster.now < hold.budget.resumes

    def hold(self, gang: Gang, only_firm: bool) -> None:
        """Hold the seats that its tenant's work will leave soonest, or keep those that it has."""
        tenant, turn, before = gang.policy.tenant, self._queue.turn, self.get(gang.key)
        ahead = (hold for key, hold in self._holds.get(tenant, {}).items() if turn(key) < turn(gang.key))
        plan = self._action.reserve(gang, {seat for hold in ahead for seat in hold.seats})
        if plan is None or not plan.blockers:
            self.end(gang.key)
            return
        if only_firm and not before and not is_firm(plan.ready, self._cluster.now):
            return
        if before and not self.has_lapsed(before):
            price, held = WaitCost(self._cluster), before.plan.as_of(self._cluster.assignments)
            if held.blockers and not price.cost(plan).is_worth_leaving(price.cost(held)):
                return
        seats = {placement.seat for placement in plan.proposal if placement.seat}
        positions = {(seat.cell, seat.cell.seats.index(seat)) for seat in seats}
        budget = self._budgets.setdefault(
            gang.key, IdleBudget(gang.group.devices or 1, gang.created, self._cluster.now)
        )
        self._holds.setdefault(tenant, {})[gang.key] = hold = SeatHold(gang, plan, positions, budget)
        self._tenants[gang.key] = tenant
        self._count(hold)
        if not before or before.positions != positions:
            self._changed(tenant, frees=bool(before))

    def end(self, key: str) -> None:
        if hold := self.get(key):
            del self._holds[self._tenants.pop(key)][key]
            hold.budget.count(self._cluster.now, 0)
            self.timers.cancel(key)
            self._changed(hold.gang.policy.tenant, frees=True)

    def end_for_tenant(self, tenant: str) -> None:
        for key in list(self._holds.get(tenant, ())):
            self.end(key)

    def stored(self) -> dict[str, SpentBudget]:
        return {key: budget.stored(self._cluster.now) for key, budget in self._budgets.items()}

    def restore(self, budgets: Mapping[str, SpentBudget], now: float) -> None:
        self._budgets |= {key: budget.as_of(now) for key, budget in budgets.items()}

    def forget(self, key: str) -> None:
        self.end(key)
        self._budgets.pop(key, None)

    def expire(self) -> None:
        for key in self.timers.pop_due(now := self._cluster.now):
            if hold := self.get(key):
                if hold.budget.idle:
                    hold.budget.lapse(now)
                self._count(hold)
                self._queue.room_grew(hold.gang.policy.tenant)

    def count_idle_devices(self) -> None:
        touched = self._touched.take()
        for hold in self._all() if touched else ():
            if any(seat.node in touched for seat in hold.seats):
                self._count(hold)

    def _all(self) -> Iterator[SeatHold]:
        return (hold for holds in self._holds.values() for hold in holds.values())

    def _count(self, hold: SeatHold) -> None:
        now, budget = self._cluster.now, hold.budget
        if self.has_lapsed(hold):
            self.timers.set(hold.gang.key, budget.resumes)
        else:
            budget.expect(hold.plan.as_of(self._cluster.assignments).ready if self._limits_hold else inf, now)
            budget.count(now, sum(len(self._seat_map.unused(seat)) for seat in hold.seats))
            self.timers.set(hold.gang.key, max(now, budget.runs_out))

    def _changed(self, tenant: str | None, frees: bool) -> None:
        self._seat_map.held[tenant or ""] = {each for hold in self._holds[tenant].values() for each in hold.positions}
        if frees:
            self._queue.room_grew(tenant)
            self._reconciler.retry_promotions(tenant or "")
