"""The real engine, as a replay's scheduler. Binds and evictions take no time."""

from collections.abc import Iterator
from itertools import chain, count
from math import fsum

from berth.engine.cycle.decisions import Start
from berth.engine.forecast.lengths import Lengths
from berth.engine.forecast.starts import estimate_starts, finish
from berth.model.calendar import StartEstimate
from berth.model.gang import Gang, Group, SchedulingPolicy
from berth.simulate.fleet import Fleet
from berth.simulate.job import TraceJob
from berth.simulate.replay import Estimated, Evicted, Started
from berth.simulate.sizing import Pods


class EngineDriver:
    def __init__(self, fleet: Fleet, estimates: bool = False) -> None:
        self._fleet, self._estimates = fleet, estimates
        self.engine = fleet.engine()
        self._gangs: dict[str, Gang] = {}
        self._ended: list[tuple[Gang, float]] = []
        self._lengths = Lengths()
        self._arrivals: list[str] = []

    def submit(self, index: int, job: TraceJob, pods: Pods) -> None:
        key, ranks = _key(index), count()
        members = tuple(tuple(f"{key}/{next(ranks)}" for _ in range(each.pods)) for each in pods.sets)
        tenant = job.tenant if job.tenant in self._fleet.tenants else None
        terms = SchedulingPolicy(tenant, job.priority, max_runtime=job.max_runtime, user=job.user)
        self._gangs[key] = gang = Gang(key, Group(pods.sets), members, terms, job.submit)
        self.engine.put_gang(gang)
        self._arrivals += [key] * self._estimates

    def finish(self, index: int) -> None:
        gang = self._gangs.pop(_key(index))
        self._ended.append((gang, self.engine.assignments_of(gang.key)[0].started))
        self._release(gang)

    def decide(self, now: float) -> Iterator[Started | Evicted | Estimated]:
        while self._ended:
            gang, started = self._ended.pop()
            self._lengths.add(gang.policy, gang.group.devices, now - started)
        while True:
            victims: dict[str, None] = {}
            for decision in self.engine.decide(now):
                if isinstance(decision, Start):
                    yield self._started(decision)
                else:
                    victims[decision.gang] = None
            if not victims:
                break
            for key in victims:
                self._release(self._gangs[key])
                self.engine.put_gang(self._gangs[key])
                yield Evicted(int(key))
        yield from self._estimate_arrivals(now)

    def next_wake(self) -> float | None:
        return self.engine.next_wake()

    def _estimate_arrivals(self, now: float) -> Iterator[Estimated]:
        arrivals, self._arrivals = self._arrivals, []
        waiting = list(filter(self.engine.is_waiting, arrivals))
        found = (
            finish(estimate_starts(self.engine, self._lengths, 0, waiting, self._gangs)).estimates if waiting else {}
        )
        return (Estimated(int(key), found.get(key, StartEstimate(now, now))) for key in arrivals)

    def _release(self, gang: Gang) -> None:
        for uid in chain.from_iterable(gang.members):
            self.engine.release(uid)

    def _started(self, start: Start) -> Started:
        held = fsum(self._fleet.held(each.requirements.gpus, [(each.node, each.gpus)]) for each in start.assignments)
        largest_first = sorted(start.assignments, key=lambda assignment: -len(assignment.gpus))
        nodes, cards = zip(*((assignment.node, assignment.gpus) for assignment in largest_first), strict=True)
        return Started(int(start.gang), nodes, held, cards)


def _key(index: int) -> str:
    """Keys break some of the engine's ties, so they sort as the trace does, whichever part of it is replayed."""
    return f"{index:09}"
