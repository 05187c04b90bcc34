"""The real engine, as a replay's scheduler. Binds and evictions take no time."""

from collections.abc import Iterator
from itertools import chain, count

from berth.engine.cycle.decisions import Start
from berth.model.gang import MILLI_GPU, Gang, Group, SchedulingPolicy, milli_gpus
from berth.simulate.fleet import Fleet
from berth.simulate.job import TraceJob
from berth.simulate.replay import Evicted, Started
from berth.simulate.sizing import Pods


class EngineDriver:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.engine = fleet.engine()
        self._gangs: dict[int, Gang] = {}

    def submit(self, index: int, job: TraceJob, pods: Pods) -> None:
        # Keys break some of the engine's ties, so they sort as the trace does, whichever part of it is replayed.
        key = f"{index:09}"
        ranks = count()
        members = tuple(tuple(f"{key}/{next(ranks)}" for _ in range(each.pods)) for each in pods.sets)
        tenant = job.tenant if job.tenant in self._fleet.tenants else None
        terms = SchedulingPolicy(tenant, job.priority, max_runtime=job.max_runtime, user=job.user)
        self._gangs[index] = gang = Gang(key, Group(pods.sets), members, terms, job.submit)
        self.engine.put_gang(gang)

    def finish(self, index: int) -> None:
        self._release(self._gangs.pop(index))

    def decide(self, now: float) -> Iterator[Started | Evicted]:
        while True:
            victims: dict[int, None] = {}
            for decision in self.engine.decide(now):
                if isinstance(decision, Start):
                    yield self._started(decision)
                else:
                    victims[int(decision.gang)] = None
            if not victims:
                return
            for index in victims:
                self._release(self._gangs[index])
                self.engine.put_gang(self._gangs[index])
                yield Evicted(index)

    def next_wake(self) -> float | None:
        return self.engine.next_wake()

    def _release(self, gang: Gang) -> None:
        for uid in chain.from_iterable(gang.members):
            self.engine.release(uid)

    def _started(self, start: Start) -> Started:
        held = sum(
            milli_gpus(assignment.requirements.gpus, self._fleet.nodes[assignment.node].devices.gpus[gpu])
            for assignment in start.assignments
            for gpu in assignment.gpus
        )
        largest_first = sorted(start.assignments, key=lambda assignment: -len(assignment.gpus))
        nodes, cards = zip(*((assignment.node, assignment.gpus) for assignment in largest_first), strict=True)
        return Started(int(start.gang), nodes, held / MILLI_GPU, cards)
