"""Holds room for a gang that has waited long, so that a stream of smaller ones cannot starve it."""

from collections.abc import Iterable, Mapping
from math import inf
from typing import NamedTuple

from berth.engine.actions.borrow import BorrowAction
from berth.engine.actions.context import Context
from berth.engine.actions.plan import Plan
from berth.engine.actions.wait_cost import WaitCost
from berth.engine.cycle.commit import Committer
from berth.engine.cycle.holds import Holds, Reservation
from berth.engine.cycle.idle_budget import IdleBudget, SpentBudget, is_firm
from berth.engine.cycle.queue import Queue
from berth.engine.cycle.timers import Timers
from berth.engine.placement import fit
from berth.engine.state.assignment import room_left
from berth.model.gang import Gang

_SEARCH_EVERY = 3600
"""Seconds between searches for a better place to reserve, while no node has room for any of the gang's pods."""


class Outlasted(NamedTuple):
    """A pod that a hold waited for in vain. Younger gangs wait as long before they try, or they would take turns."""

    uid: str
    holder_created: float
    until: float


class Reservations:
    def __init__(
        self, context: Context, borrow: BorrowAction, queue: Queue, holds: Holds, committer: Committer
    ) -> None:
        self._seat_map, self._cluster, self._borrow = context.seat_map, context.cluster, borrow
        self._queue, self._holds, self._committer, self._order = queue, holds, committer, context.order
        self._context, self._limits_hold = context, context.config.evicts
        self._budgets: dict[str, IdleBudget] = {}
        self._outlasted: list[Outlasted] = []
        self._searched: dict[str, float] = {}
        self._touched = self._cluster.changes.watch()
        self.timers = Timers()
        """When each one lapses, or may resume."""

    def reserve(self, gang: Gang, only_firm: bool) -> Plan | None:
        """Reserve the place that frees soonest, or keep the one that it has. Returns a plan if it can start now."""
        held = self._holds.get(gang.key)
        if self.has_lapsed(gang.key) or (held and (not isinstance(held, Reservation) or held.plan.guaranteed)):
            return None
        if held and self._is_sound(held.plan) and not self._may_find_better(gang):
            return None
        if self._holds.asks[gang.ask] > bool(held):
            return None  # Otherwise a long queue of like gangs would hold the whole cluster.
        # Or a stream of small gangs' holds could starve it, as the gangs themselves would.
        younger = [hold for hold in self._holds.reservations.values() if gang.created < hold.gang.created]
        smaller = [hold.gang.key for hold in younger if not hold.plan.guaranteed and self._goes_before(gang, hold.gang)]
        avoid = self._nodes_to_avoid(gang)
        with self._cluster.transaction():
            for key in (gang.key, *smaller):
                self._holds.hide(key)
            plan = self._borrow.reserve(gang, avoid)
        self._searched[gang.key] = self._cluster.now
        if only_firm and not held and not (plan and is_firm(plan.ready, self._cluster.now)):
            return None
        if plan and held and self._is_sound(held.plan):
            price = WaitCost(self._cluster)
            if not price.cost(plan).is_worth_leaving(price.cost(held.plan.as_of(self._cluster.assignments))):
                return None
        if plan is None:
            self._holds.end(gang.key)
            self.timers.set(gang.key, min(avoid.values(), default=inf))
            return None
        nodes = set(plan.nodes)
        in_the_way = [each for key in smaller for each in self._holds.reserved(key) if each.node in nodes]
        plan = plan._replace(blockers=[*plan.blockers, *in_the_way])
        if plan.clear:
            return plan
        self._committer.commit(gang, plan, waits=True)
        return None

    def can_only_wait(self, hold: Reservation) -> bool:
        """Whether the gang is sure to find nothing to borrow. To take its hold away and look costs far more."""
        cluster, changed = self._cluster, self._holds.take_changed_nodes(hold)
        outranked = self._context.outranked_by(hold.gang.policy)
        if hold.counted_for != (terms := (outranked.key, *self._seat_map.tenants.values())):
            hold.counted_for, changed = terms, set(hold.plan.nodes)
        for name in changed:
            staying = (each for each in cluster.on(name) if not (each.reserved or outranked.may_go(each)))
            hold.count_slots(name, room_left(cluster.nodes[name], staying))
        return self._borrow.is_hopeless(hold.gang, evicts=True, besides=hold.slots)

    def may_reserve(self, gang: Gang, plan: Plan) -> bool:
        """For a place that was found by other means. An owner's claim to its seats does not depend on other gangs."""
        if self.has_lapsed(gang.key):
            return False
        return plan.guaranteed or self._nodes_to_avoid(gang).keys().isdisjoint(plan.nodes)

    def has_lapsed(self, key: str) -> bool:
        return key in self._budgets and self._cluster.now < self._budgets[key].resumes

    def first_held(self, key: str) -> float:
        return self._budgets[key].first_held if key in self._budgets else self._cluster.now

    def firm(self) -> dict[str, Plan]:
        return {hold.gang.key: hold.plan for hold in self._active() if self._is_firm(hold.gang.key)}

    def end_overtaken(self, gang: Gang, plan: Plan) -> None:
        """The holds in whose room a gang is about to start, and will still be when they are ready."""
        ends, taken = self._cluster.now + (gang.policy.max_runtime or inf), _devices(plan)
        for hold in self._active():
            if hold.gang.key != gang.key and hold.plan.ready < ends and not taken.isdisjoint(_devices(hold.plan)):
                self._holds.end(hold.gang.key)
                self._queue.start_over()

    def lapses(self, key: str) -> float | None:
        budget = self._budgets.get(key)
        return budget.runs_out if budget and budget.runs_out < inf else None

    def stored(self) -> tuple[dict[str, SpentBudget], list[Outlasted]]:
        now = self._cluster.now
        budgets = {key: budget.stored(now) for key, budget in self._budgets.items()}
        return budgets, [each for each in self._outlasted if each.until > now]

    def restore(self, budgets: Mapping[str, SpentBudget], outlasted: Iterable[Outlasted], now: float) -> None:
        self._outlasted += outlasted
        for key, budget in budgets.items():
            self._budgets[key] = budget.as_of(now)
            if budget.resumes > now:
                self.timers.set(key, budget.resumes)

    def forget(self, key: str) -> None:
        self._budgets.pop(key, None)
        self._searched.pop(key, None)
        self.timers.cancel(key)

    def expire(self) -> None:
        now = self._cluster.now
        for key in self.timers.pop_due(now):
            if isinstance(hold := self._holds.get(key), Reservation):
                budget = self._budgets[key]
                budget.lapse(now)
                self._outlasted += (Outlasted(each.uid, budget.created, budget.resumes) for each in hold.plan.blockers)
                self._holds.end(key)
                self.timers.set(key, budget.resumes)
            else:
                self._queue.retry(key)

    def count_idle_devices(self) -> None:
        """Call whenever decisions or facts may have changed what stands idle."""
        now, touched = self._cluster.now, self._touched.take()
        active = {hold.gang.key: hold for hold in self._active()} if touched else {}
        for key, budget in self._budgets.items() if touched else ():
            if budget.idle and key not in active:
                budget.count(now, 0)
                self.timers.cancel(key)
        for key, hold in active.items():
            if not touched.isdisjoint(hold.plan.nodes):
                size = hold.gang.group.devices or len(hold.plan.proposal)
                budget = self._budgets.setdefault(key, IdleBudget(size, hold.gang.created, now))
                budget.expect(hold.plan.as_of(self._cluster.assignments).ready if self._limits_hold else inf, now)
                budget.count(now, self.idle_devices(key) if hold.gang.group.devices else size)
                self.timers.set(key, max(now, budget.runs_out))

    def idle_devices(self, key: str) -> int:
        """Those that the gang's hold keeps from others, and that no pod fills."""
        cluster, held = self._cluster, {(each.node, gpu) for each in self._holds.reserved(key) for gpu in each.gpus}
        free = {
            node: room_left(cluster.nodes[node], (each for each in cluster.on(node) if not each.reserved)).cards.free
            for node in {node for node, _ in held}
        }
        return sum(free[node][gpu] > 0 for node, gpu in held)

    def _nodes_to_avoid(self, gang: Gang) -> dict[str, float]:
        """And until when."""
        pods = self._cluster.assignments
        self._outlasted = [each for each in self._outlasted if each.uid in pods and each.until > self._cluster.now]
        return {pods[each.uid].node: each.until for each in self._outlasted if each.holder_created <= gang.created}

    def _is_firm(self, key: str) -> bool:
        return key in self._budgets and self._cluster.now < self._budgets[key].firm_until

    def _active(self) -> list[Reservation]:
        return list(self._holds.reservations.values())

    def _goes_before(self, gang: Gang, younger: Gang) -> bool:
        if younger.policy.outranks(gang.policy, self._seat_map.tenants):
            return False
        was_promised = self._is_firm(younger.key) and self._order.came_first(gang, younger)
        return (was_promised or gang.group.devices > younger.group.devices) and not self._order.is_shielded(
            younger, gang
        )

    def _may_find_better(self, gang: Gang) -> bool:
        """A search at every change would take most of a busy scheduler's time."""
        if self._cluster.now >= self._searched.get(gang.key, -inf) + _SEARCH_EVERY:
            return True
        return any(fit.has_slots(self._cluster.view, each.requirements, 1) for each in gang.group.pod_sets())

    def _is_sound(self, held: Plan) -> bool:
        """Whether the place still waits for borrowers alone, and no pinned cell needs it."""
        seat_map, blockers = self._seat_map, held.as_of(self._cluster.assignments).blockers
        for each in held.proposal:
            if any(seat.confined and not set(each.gpus).isdisjoint(seat.gpus) for seat in seat_map.on(each.node)):
                return False
        return bool(blockers) and all(each.leaving or (each.running and seat_map.borrows(each)) for each in blockers)


def _devices(plan: Plan) -> set[tuple[str, int]]:
    return {(each.node, gpu) for each in plan.proposal for gpu in each.gpus}
