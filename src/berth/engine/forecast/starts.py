"""When each waiting gang is expected to start, and when at the latest."""

from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import count
from math import inf
from typing import NamedTuple, TypeVar

from berth.engine.cycle.decisions import Start
from berth.engine.engine import Engine
from berth.engine.forecast.latest import LatestStarts
from berth.engine.forecast.lengths import Lengths
from berth.engine.forecast.play import Ending, Play, Step
from berth.engine.forecast.snapshot import snapshot
from berth.engine.state.assignment import Assignment
from berth.model.calendar import StartEstimate
from berth.model.gang import Gang, SchedulingPolicy

_T = TypeVar("_T")

_GOLDEN_RATIO = 0.6180339887
"""Its multiples spread evenly between 0 and 1."""


class Forecast(NamedTuple):
    """By gang."""

    estimates: dict[str, StartEstimate]
    starts: dict[str, Start]
    """The first that each gang had in a play, which says where it is expected to go."""


def estimate_starts(
    engine: Engine,
    lengths: Lengths,
    notice: float = 0,
    only: Collection[str] | None = None,
    queued_as: Mapping[str, Gang] = {},
    on_found: Callable[[Start], None] = lambda _: None,
) -> Generator[None, None, Forecast]:
    """It copies the engine before its first pause, and does not look at it again. See `Play` for the arguments.

    `on_found` is told of each expected start as the play reaches it, since the end of a long queue takes minutes.
    """
    waiting = [gang for gang in engine.waiting_gangs() if not gang.blocked]
    wanted = [gang.key for gang in waiting] if only is None else only
    policies = {pod.policy for _, pods in engine.running_gangs() for pod in pods} | {gang.policy for gang in waiting}
    guesses = bool(lengths) and not all(_states_its_length(engine, policy) for policy in policies)
    has_known_ends = engine.has_known_ends or any(policy.max_runtime for policy in policies)
    expected: dict[str, Start] = {}

    def note(step: Step | None) -> None:
        for start in step.starts if step else ():
            if expected.setdefault(start.gang, start) is start:
                on_found(start)

    with snapshot(engine) as copied:
        yield
        if guesses:
            with snapshot(copied) if has_known_ends else nullcontext(copied) as played:
                for step in Play(played, _likely_end(played, lengths), notice, queued_as).steps(wanted):
                    note(step)
                    yield
            if not has_known_ends:
                return _forecast(wanted, expected, {})

        def last_end(pods: Sequence[Assignment], _: float) -> float:
            return max(pod.ends for pod in pods) + notice if copied.config.evicts else inf

        latest = LatestStarts(copied, notice)
        for step in Play(copied, last_end, notice, queued_as).steps(wanted):
            note(step)
            if step and step.is_exact:
                latest.add(step)
            elif step and guesses:
                break
            yield
        return _forecast(wanted, expected, latest.times)


def expected_end(
    engine: Engine, lengths: Lengths, pods: Sequence[Assignment], now: float, quantiles: Iterator[float]
) -> float:
    """Of one gang. Infinite if it has no limit, and no run has been seen to end."""
    policy, started, limit = pods[0].policy, min(pod.started for pod in pods), max(pod.ends for pod in pods)
    if _states_its_length(engine, policy):
        return limit
    length = lengths.guess(policy, sum(len(pod.gpus) for pod in pods), now - started, next(quantiles))
    return min(started + length, limit)


def finish(steps: Generator[None, None, _T]) -> _T:
    """For a caller that has no reason to pause."""
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: _T = stop.value
        return result


def _likely_end(engine: Engine, lengths: Lengths) -> Ending:
    """The first of many gangs ends long before the median of each, so they are given lengths from the whole range."""
    quantiles = ((0.5 + number * _GOLDEN_RATIO) % 1 for number in count())
    return lambda pods, now: expected_end(engine, lengths, pods, now, quantiles)


def _states_its_length(engine: Engine, policy: SchedulingPolicy) -> bool:
    """A team's default limit bounds a gang's length, but says little of it."""
    tenant = engine.tenants.get(policy.tenant or "")
    return policy.max_runtime not in (0, tenant.default_runtime if tenant else 0)


def _forecast(wanted: Collection[str], starts: dict[str, Start], latest: Mapping[str, float]) -> Forecast:
    estimates = {key: _estimate(starts[key].at if key in starts else inf, latest.get(key, inf)) for key in wanted}
    return Forecast(estimates, starts)


def _estimate(expected: float, latest: float) -> StartEstimate:
    return StartEstimate(*(time if time < inf else None for time in (min(expected, latest), latest)))
