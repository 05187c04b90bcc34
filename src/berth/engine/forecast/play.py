"""Plays an engine forward: gangs end when they are expected to, and nothing new arrives."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from math import inf
from typing import NamedTuple, TypeAlias

from berth.engine.cycle.decisions import Cause, Evict, Start
from berth.engine.cycle.timers import Timers
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment
from berth.model.gang import Gang, Group, PodSet

_EXACT_TURNS = 4000
"""After this much work, events that are close in time are taken together, ever more of them, so that the play ends."""

_NODES_THAT_DOUBLE_A_TURN = 500

_FIRST_STRIDE = 0.02
"""As a part of the time that has been played."""

_MOST_TURNS = 10 * _EXACT_TURNS
_HORIZON = 90 * 24 * 3600

_MOST_DATES_IN_VAIN = 64
"""With no start between them. Every cell is checked again at each, and a window may recur for ever."""

Ending: TypeAlias = Callable[[Sequence[Assignment], float], float]
"""Given a gang's pods and the time, when the gang will end."""


class Step(NamedTuple):
    """What happened at one time."""

    time: float
    ended: list[Assignment]
    starts: list[Start]
    is_date: bool
    """Whether a guarantee began or ended, or a maintenance window did."""
    is_exact: bool


class Play:
    def __init__(self, engine: Engine, ending: Ending, notice: float, gangs: Mapping[str, Gang]) -> None:
        """`engine` is changed. `notice` is how long an evicted pod takes to go.

        `gangs` are those that run, as they were queued. The rest are made up from their pods if they are evicted.
        """
        self._engine, self._ending, self._notice, self._queued_as = engine, ending, notice, gangs
        self._waiting = {gang.key: gang for gang in engine.waiting_gangs()}
        self._began = self._now = engine.now
        self._ends = Timers()
        self._requeued: set[str] = set()
        self._turns = 0.0
        self._weight = 1 + len(engine.nodes) / _NODES_THAT_DOUBLE_A_TURN

    def steps(self, wanted: Collection[str]) -> Iterator[Step | None]:
        """Until all of `wanted` have started. A None is a point at which the caller can pause."""
        for number, (key, pods) in enumerate(self._engine.running_gangs()):
            leaves = max(min(each.grace_ends, self._now + self._notice) for each in pods)
            self._ends.set(key, self._ending(pods, self._now) if any(each.running for each in pods) else leaves)
            if not number % 256:
                yield None
        left, time, dates = set(wanted), self._now, 0
        while left and self._turns < _MOST_TURNS and time < self._began + _HORIZON and dates < _MOST_DATES_IN_VAIN:
            self._now = time
            step = Step(time, self._end_gangs(), [], self._engine.next_date <= time, self._turns < _EXACT_TURNS)
            for decisions in self._engine.every_turn(time):
                self._turns += self._weight
                for decision in decisions:
                    self._started(decision, step) if isinstance(decision, Start) else self._evicted(decision)
                yield None
            self._turns += self._weight
            started = left.intersection(start.gang for start in step.starts)
            left -= started
            dates = 0 if started else dates + step.is_date
            yield step
            time = self._next_time()

    def _next_time(self) -> float:
        wake = self._engine.next_wake()
        time = max(self._now, min(self._ends.next(), inf if wake is None else wake))
        if self._turns < _EXACT_TURNS:
            return time
        stride = _FIRST_STRIDE * 1.3 ** (self._turns / _EXACT_TURNS - 1)
        return max(time, self._now + stride * (self._now - self._began))

    def _end_gangs(self) -> list[Assignment]:
        engine, ended = self._engine, []
        for key in self._ends.pop_due(self._now):
            pods = engine.assignments_of(key)
            if pods:
                engine.drop_gang(key)  # It may have been waiting for a member.
            for pod in pods:
                engine.release(pod.uid)
            engine.give_up_room(key)
            ended += pods
            if key in self._requeued and pods:
                engine.put_gang(self._as_queued(key, pods))
            self._requeued.discard(key)
        return ended

    def _started(self, start: Start, step: Step) -> None:
        step.starts.append(start)
        self._ends.set(start.gang, self._ending(self._engine.assignments_of(start.gang), self._now))

    def _evicted(self, eviction: Evict) -> None:
        for key in (eviction.gang, *self._engine.optional_members(eviction.gang)):
            self._ends.set(key, self._now + self._notice)
            if not eviction.cause.is_final and eviction.cause is not Cause.HURRY:
                self._requeued.add(key)

    def _as_queued(self, key: str, pods: Sequence[Assignment]) -> Gang:
        known = self._waiting.get(key) or self._queued_as.get(key)
        if known and not known.has_started:
            return known
        sizes = Counter(pod.requirements for pod in pods)
        group = Group(tuple(PodSet(each, number, order) for order, (each, number) in enumerate(sizes.items())))
        members = tuple(tuple(pod.uid for pod in pods if pod.requirements == each) for each in sizes)
        return Gang(key, group, members, pods[0].policy, min(pod.started for pod in pods))
