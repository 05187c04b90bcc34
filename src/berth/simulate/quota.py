"""The baseline: a guarantee is a number of GPUs, with no shape. It shares no decision with the engine."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from math import inf
from typing import NamedTuple, TypeAlias

from berth.model.gang import MILLI_GPU, milli_gpus
from berth.model.node_info import Device
from berth.simulate.bins import Bins, Spot
from berth.simulate.fleet import Fleet
from berth.simulate.job import TraceJob
from berth.simulate.replay import Evicted, Started
from berth.simulate.sizing import Pods


class _Turn(NamedTuple):
    urgency: int
    submit: float
    job: int


@dataclass(eq=False)
class _Job:
    turn: _Turn
    tenant: str
    pods: Pods
    charge: int
    """Thousandths of a GPU."""
    spots: list[Spot] = field(default_factory=list)


_Line: TypeAlias = tuple[str, Pods]
"""A tenant's jobs of one size. If the first cannot start, neither can the rest."""


class QuotaScheduler:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._card = fleet, Device(memory=fleet.card)
        self._bins = Bins(fleet)
        self._firm = Bins(fleet)
        """As if there were no borrowers."""
        self._jobs: dict[int, _Job] = {}
        self._lines: dict[_Line, list[_Turn]] = {}
        self._worth_trying: set[_Line] = set()
        self._unused = Counter({tenant: fleet.guaranteed(tenant) * MILLI_GPU for tenant in fleet.tenants})
        self._borrowed: Counter[str] = Counter()
        self._borrowers: dict[_Job, None] = {}
        """Oldest first, as are those of each tenant."""
        self._borrowers_of: defaultdict[str, dict[_Job, None]] = defaultdict(dict)
        self._victims: list[_Job] = []
        self._events: list[Started | Evicted] = []

    def submit(self, index: int, job: TraceJob, pods: Pods) -> None:
        charge = milli_gpus(pods.sets[0].requirements.gpus, self._card) * pods.gpus
        self._jobs[index] = _Job(_Turn(-job.priority, job.submit, index), job.tenant, pods, charge)
        self._enqueue(self._jobs[index])

    def finish(self, index: int) -> None:
        job = self._jobs.pop(index)
        self._stop(job)
        for borrower in list(self._borrowers_of[job.tenant]):
            if self._within_quota(borrower):
                self._count_borrower(borrower, -1)
                self._count_owner(borrower, 1)

    def decide(self, now: float) -> Iterator[Started | Evicted]:
        while self._worth_trying:
            lines, self._worth_trying = self._worth_trying, set()
            self._round(lines, self._own)
            if self._victims:  # They queue again, and the owners have another round before anyone borrows.
                self._worth_trying |= lines
                while self._victims:
                    self._enqueue(self._victims.pop())
            else:
                self._round(lines, self._borrow)
        events, self._events = self._events, []
        return iter(events)

    def next_wake(self) -> None:
        return None

    def _round(self, lines: set[_Line], start: Callable[[_Job], bool]) -> None:
        heads = [self._lines[line][0] for line in lines if line in self._lines]
        heapify(heads)
        while heads:
            job = self._jobs[heappop(heads).job]
            turns = self._lines[job.tenant, job.pods]
            if start(job):
                heappop(turns)
                if turns:
                    heappush(heads, turns[0])
                else:
                    del self._lines[job.tenant, job.pods]

    def _own(self, job: _Job) -> bool:
        if not self._within_quota(job) or not (rows := self._best_fit(job) or self._reclaim(job)):
            return False
        self._start(job, rows)
        self._count_owner(job, 1)
        return True

    def _borrow(self, job: _Job) -> bool:
        if self._borrowed[job.tenant] + job.charge > self._limit(job.tenant) or not (rows := self._best_fit(job)):
            return False
        self._start(job, rows)
        self._count_borrower(job, 1)
        return True

    def _within_quota(self, job: _Job) -> bool:
        return job.tenant in self._fleet.tenants and job.charge <= self._unused[job.tenant]

    def _limit(self, name: str) -> float:
        tenant = self._fleet.tenants.get(name)
        return sum(limit for _, limit in tenant.limits) * MILLI_GPU if tenant and tenant.limits else inf

    def _best_fit(self, job: _Job) -> list[int] | None:
        return self._bins.choose(job.pods, cost=self._bins.free_gpus)

    def _reclaim(self, job: _Job) -> list[int] | None:
        """Take the nodes that are nearest to having room, and evict the borrowers there, newest first."""
        if not self._borrowers or not (rows := self._firm.choose(job.pods, cost=-self._bins.free_gpus)):
            return None
        taken = []
        for requirements, row in zip(job.pods.each(), rows, strict=True):
            there = [each for each in self._borrowers if any(spot.row == row for spot in each.spots)]
            while not self._bins.slots(requirements)[row]:
                victim = there.pop()
                self._stop(victim)
                self._victims.append(victim)
                self._events.append(Evicted(victim.turn.job))
            taken.append(self._bins.take(requirements, row))
        _charge(self._bins, job.pods, taken, -1)
        return rows

    def _enqueue(self, job: _Job) -> None:
        heappush(self._lines.setdefault((job.tenant, job.pods), []), job.turn)
        self._worth_trying.add((job.tenant, job.pods))

    def _start(self, job: _Job, rows: list[int]) -> None:
        request, hosts = job.pods.sets[0].requirements.gpus, self._bins.nodes
        job.spots = list(map(self._bins.take, job.pods.each(), rows))
        nodes, cards = zip(*((hosts[row].name, tuple(gpus)) for row, gpus in job.spots), strict=True)
        held = self._fleet.held(request, zip(nodes, cards, strict=True))
        self._events.append(Started(job.turn.job, nodes, held, cards))

    def _stop(self, job: _Job) -> None:
        (self._count_borrower if job in self._borrowers else self._count_owner)(job, -1)
        _charge(self._bins, job.pods, job.spots, -1)
        self._worth_trying.update(self._lines)

    def _count_owner(self, job: _Job, sign: int) -> None:
        self._unused[job.tenant] -= sign * job.charge
        _charge(self._firm, job.pods, job.spots, sign)

    def _count_borrower(self, job: _Job, sign: int) -> None:
        self._borrowed[job.tenant] += sign * job.charge
        for borrowers in (self._borrowers, self._borrowers_of[job.tenant]):
            if sign > 0:
                borrowers[job] = None
            else:
                del borrowers[job]


def _charge(bins: Bins, pods: Pods, spots: list[Spot], sign: int) -> None:
    for requirements, spot in zip(pods.each(), spots, strict=True):
        bins.charge(requirements, spot, sign)
