"""Ranks victims. The lowest priority goes first, then the least work lost, weighed by its tenant's share."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple

import numpy as np

from berth.engine.actions.plan import Plan
from berth.engine.arrays import Floats
from berth.engine.fairness.fair_share import FairShare
from berth.engine.guarantees.seat_map import SeatMap
from berth.engine.state.assignment import Assignment
from berth.model.gang import MILLI_GPU, SchedulingPolicy, milli_gpus

RESTART_SECONDS = 300
"""What an eviction is taken to cost a gang besides the time that it has run."""

_WITHOUT_DEVICES = 0.01
"""What a pod that has no device counts as, in devices."""

_GANGS_PER_ROW = 8
"""A row's summary lists this many gangs. The last entry adds up all the rest."""


class Cost(NamedTuple):
    """Less is better."""

    overspends_budget: bool
    priority: float
    """The highest among the victims, as it counts against other tenants."""
    work: float
    gangs: int
    waits: bool


class _Summary(NamedTuple):
    """Of one gang on one row."""

    devices_here: float = 0
    devices: float = 0
    started: float = 0
    tenant: float = 0
    priority: float = -inf
    nodes: float = 1


class _Victim(NamedTuple):
    tenant: str | None
    priority: float
    """As it counts against other tenants."""
    own_priority: float
    work: float


class EvictionCost:
    shortlist = 12
    """How many places for a one-node gang are costed exactly."""

    def __init__(self, seat_map: SeatMap, fair_share: FairShare) -> None:
        self._seat_map, self._cluster, self._fair_share = seat_map, seat_map.cluster, fair_share
        self._numbers: dict[str | None, int] = {}
        self._touched = self._cluster.changes.watch()
        self._discounts: Mapping[str | None, float] = {}
        self._known: dict[str, _Victim] = {}
        """A search weighs the same gangs many times over. These are kept until anything changes."""

    def cost(self, plan: Plan) -> Cost:
        victims = self._victims(gangs := plan.victims)
        return Cost(
            bool(self._cluster.overspent_budgets(gangs)),
            max((each.priority for each in victims), default=-inf),
            round(sum(each.work for each in victims), 6),
            len(victims),
            not plan.clear,
        )

    def ranked(self, plans: Iterable[Plan]) -> list[Plan]:
        """Cheapest first, and otherwise in the order given.

        Priorities above a tenant's cap have no say in which tenants pay. They do decide which of their gangs go.
        """
        if len(plans := list(plans)) < 2:
            return plans
        costs = sorted(((self.cost(plan), plan) for plan in plans), key=lambda entry: entry[0])
        least, losses = costs[0][0], self._losses(costs[0][1])

        def harms_nobody(plan: Plan) -> bool:
            """Each tenant that pays is spared a higher priority, or loses no more work."""
            return all(tenant in losses and loss <= losses[tenant] for tenant, loss in self._losses(plan).items())

        same = [plan for cost, plan in costs[1:] if cost[:2] == least[:2] and harms_nobody(plan)]
        best = min([costs[0][1], *same], key=self.own_priority)
        costs.sort(key=lambda entry: entry[1] is not best)
        return [plan for _, plan in costs]

    def dearest_first(self, gangs: Sequence[str]) -> list[str]:
        prices = {gang: (each.priority, each.work) for gang, each in zip(gangs, self._victims(gangs), strict=True)}
        return sorted(gangs, key=prices.__getitem__)[::-1]

    def own_priority(self, plan: Plan) -> float:
        """The highest among its victims, uncapped."""
        return max((each.own_priority for each in self._victims(plan.victims)), default=-inf)

    def tenants(self, plan: Plan) -> frozenset[str | None]:
        """Those that it evicts from."""
        return frozenset(assignment.policy.tenant for assignment in plan.blockers if assignment.running)

    def work(self, gang: str) -> float:
        """The device-seconds that evicting it would destroy, discounted for a tenant that borrows much."""
        return self._victims([gang])[0].work

    def sparing_orders(self, gangs: Sequence[list[Assignment]]) -> list[list[list[Assignment]]]:
        """Orders in which to try sparing these occupants: most work first, and most work for each device."""
        facts, keys = [], [pods[0].gang or "" for pods in gangs]
        for pods, gang, victim in zip(gangs, keys, self._victims(keys), strict=True):
            running = any(pod.running for pod in pods)
            protected = running and bool(self._cluster.overspent_budgets([gang]))
            first = (running, protected, victim.priority) if running else (False, pods[0].reserved)
            facts.append((first, victim.work, sum(map(self._devices, pods)), pods))
        by_work = [fact[-1] for fact in sorted(facts, key=lambda f: (f[0], f[1]), reverse=True)]
        by_density = [fact[-1] for fact in sorted(facts, key=lambda f: (f[0], f[1] / f[2], -f[2]), reverse=True)]
        return [by_work] if by_work == by_density else [by_work, by_density]

    def summarise(self, occupants: Iterable[Assignment]) -> list[float]:
        """What `estimates` needs of one row. It does not depend on the time, so it is kept until the row changes."""
        here: dict[str, float] = {}
        for assignment in occupants:
            if assignment.running and assignment.gang:
                here[assignment.gang] = here.get(assignment.gang, 0) + self._devices(assignment)
        gangs = sorted(map(self._summary, here, here.values()), key=lambda gang: (gang.priority, -gang.started))
        if rest := gangs[_GANGS_PER_ROW:]:
            last = [gangs[_GANGS_PER_ROW - 1], *rest]
            gangs[_GANGS_PER_ROW - 1 :] = [
                last[-1]._replace(devices_here=sum(g.devices_here for g in last), devices=sum(g.devices for g in last))
            ]
        return [number for gang in gangs + [_Summary()] * (_GANGS_PER_ROW - len(gangs)) for number in gang]

    def estimates(self, summaries: Floats, spare: Floats, nodes: int) -> list[tuple[Floats, ...]]:
        """For each row, about what it costs to empty it but for `spare` devices: the priority, then the work.

        A victim on several nodes frees them all at one price. For a gang that needs several `nodes`, a second
        estimate divides the price among them.
        """
        here, priority, spans, whole = self._read(summaries)
        needed = np.maximum(here.sum(axis=1) - spare, _WITHOUT_DEVICES / 2)[:, None]
        estimates = []
        for work in [whole, whole / np.minimum(spans, nodes)] if nodes > 1 and spans.max() > 1 else [whole]:
            order = np.lexsort((work / np.clip(here, 1e-9, needed), priority))
            freed, costs, priorities = (np.take_along_axis(each, order, 1) for each in (here, work, priority))
            goes = freed.cumsum(axis=1) - freed < needed - 1e-6
            estimates.append((np.where(goes, priorities, -inf).max(axis=1), (costs * goes).sum(axis=1)))
        return [*estimates]

    def work_by_row(self, summaries: Floats) -> Floats:
        """A gang's work is divided among its nodes."""
        _, _, spans, whole = self._read(summaries)
        by_row: Floats = (whole / spans).sum(axis=1)
        return by_row

    def _read(self, summaries: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """By row and gang: its devices there, its priority, its number of nodes, and all of its work."""
        columns = summaries.reshape(len(summaries), _GANGS_PER_ROW, len(_Summary._fields)).transpose(2, 0, 1)
        most = next((n for n in range(1, _GANGS_PER_ROW) if not columns[0, :, n].any()), _GANGS_PER_ROW)
        here, devices, started, tenant, priority, spans = columns[:, :, :most]  # The rest is padding.
        by_tenant = self._fair_share.discounts()
        discounts = np.array([*(by_tenant.get(each, 1) for each in self._numbers), 1.0])[tenant.astype(np.int64)]
        return (
            here,
            priority,
            spans,
            devices * (np.maximum(0, self._cluster.now - started) + RESTART_SECONDS) * discounts,
        )

    def _losses(self, plan: Plan) -> dict[str | None, tuple[float, float]]:
        """For each tenant that it evicts from, the highest priority that goes and the work lost."""
        losses: dict[str | None, tuple[float, float]] = {}
        for victim in self._victims(plan.victims):
            priority, work = losses.get(victim.tenant, (-inf, 0))
            losses[victim.tenant] = max(priority, victim.own_priority), work + victim.work
        return losses

    def _victims(self, gangs: Sequence[str]) -> list[_Victim]:
        if not gangs:
            return []
        discounts = self._fair_share.discounts()
        if self._touched.take() or discounts is not self._discounts:
            self._known, self._discounts = {}, discounts
        return [self._known.get(gang) or self._known.setdefault(gang, self._weigh(gang)) for gang in gangs]

    def _weigh(self, gang: str) -> _Victim:
        cluster, now = self._cluster, self._cluster.now
        policies = cluster.policies_of(gang) or [SchedulingPolicy()]
        pods = [pod for each in cluster.with_optional_members(gang) for pod in cluster.of_gang(each) if pod.running]
        seconds = sum([self._devices(pod) * (max(0, now - pod.started) + RESTART_SECONDS) for pod in pods])
        return _Victim(
            next((pod.policy.tenant for pod in cluster.of_gang(gang)), None),
            max([each.capped_priority(self._seat_map.tenants) for each in policies]),
            max([each.priority for each in policies]),
            seconds * self._discounts.get(pods[0].policy.tenant, 1) if pods else 0,
        )

    def _summary(self, gang: str, here: float) -> _Summary:
        pods: Collection[Assignment] = self._cluster.of_gang(gang)
        first = next(iter(pods))
        tenant = self._numbers.setdefault(first.policy.tenant, len(self._numbers))
        # A gang's members are nearly always alike, and to add them up for each of its nodes would be quadratic.
        devices = max(here, self._devices(first) * len(pods))
        priority = first.policy.capped_priority(self._seat_map.tenants)
        return _Summary(here, devices, first.started, tenant, priority, devices / here)

    def _devices(self, assignment: Assignment) -> float:
        request, node = assignment.requirements.gpus, self._cluster.nodes.get(assignment.node)
        in_part = node and (request.shares or node.devices.has_divisions)
        if node and in_part and assignment.gpus and max(assignment.gpus) < len(node.devices.gpus):
            gpus = (node.devices.gpus[gpu] for gpu in assignment.gpus)
            return sum(milli_gpus(request, gpu) * gpu.part for gpu in gpus) / MILLI_GPU
        return request.count or _WITHOUT_DEVICES
