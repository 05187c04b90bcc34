"""A run, worked out from its pods."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from math import inf
from typing import NamedTuple

from berth.translate.history.notes import RunNote
from berth.translate.history.pod_runs import UNSEEN, End, Outcome, PodRun
from berth.translate.history.reports import Displacer, Run, Standing, moment

_CLEAN_UP_SECONDS = 60
"""An operator deletes the other pods this soon after the one that decides, such as a launcher, has succeeded."""


class Span(NamedTuple):
    """Devices of one type that a pod held with one standing."""

    type: str
    standing: str
    devices: float
    start: float
    end: float
    evicted: bool


class GangRun:
    """From the binding of a gang until none of its pods is left. A pod that replaces a lost one joins the run."""

    def __init__(self, pods: Sequence[PodRun]) -> None:
        self.pods = pods = sorted(pods, key=lambda pod: (pod.note.optional, pod.started, pod.uid))
        self.namespace, self.note = pods[0].namespace, pods[0].note
        self.queued = min(pod.created for pod in pods)
        self.started = min(pod.started for pod in pods)
        last = max(pod.end.at if pod.end else inf for pod in pods)
        self.ended = last if last < inf else None

    @cached_property
    def type(self) -> str:
        """That of most of its devices."""
        counts: Counter[str] = Counter()
        for pod in self.pods:
            counts.update(pod.note.devices)
        return max(counts, key=lambda each: (counts[each], each), default="")

    @cached_property
    def end(self) -> End | None:
        """The end of the pod that decided the run's. When one member goes, the others soon do."""
        if self.ended is None:
            return None
        needed = [pod for pod in self.pods if not pod.note.optional] or self.pods
        whole_since = max(pod.started for pod in needed)
        ends = [pod.end for pod in needed if pod.end and pod.end.stopped >= whole_since]
        losses = [end for end in ends if end.outcome is not Outcome.SUCCEEDED]
        first = min(losses or ends, key=lambda end: (end.cause == UNSEEN, *_blame(end)))
        if first.outcome is Outcome.DELETED and self.note.kind not in ("Job", "Gang"):
            recent = (
                end for end in ends if 0 <= first.at - end.stopped <= first.at - first.stopped + _CLEAN_UP_SECONDS
            )
            return next((end for end in recent if end.outcome is Outcome.SUCCEEDED), first)
        return first

    @property
    def outcome(self) -> Outcome:
        return self.end.outcome if self.end else Outcome.RUNNING

    def spans(self, now: float) -> Iterator[Span]:
        """In whole seconds, so that they do not depend on which watcher heard first."""
        for pod in self.pods:
            start, standing, last = pod.started // 1, pod.note.standing, (pod.end.at if pod.end else now) // 1
            evicted = bool(pod.end and pod.end.outcome is Outcome.EVICTED)
            for change, following in (*pod.standings, (last, "")):
                if (end := min(change, last)) > start:
                    for kind, devices in pod.note.devices.items():
                        yield Span(kind, standing, devices, start, end, evicted)
                    start = end
                standing = following

    def report(self, attempt: int, displaced_by: Displacer | None, now: float) -> Run:
        note, standings = self.note, self._standings()
        return Run(
            self.namespace,
            note.name,
            attempt,
            note.team or None,
            note.user or None,
            self.type or None,
            devices=self._peak(lambda each: sum(each.devices.values())),
            submitted=moment(note.submitted),
            started=moment(self.started),
            ended=None if self.ended is None else moment(self.ended),
            outcome=self.outcome,
            cause=(self.end.cause or None) if self.end else None,
            nodes=sorted({pod.node for pod in self.pods}),
            kind=note.kind,
            uid=note.uid,
            gang=note.gang or None,
            pods=int(self._peak(lambda _: 1)),
            priority=note.priority,
            cpu=self._peak(lambda each: each.cpu),
            memory=int(self._peak(lambda each: each.memory)),
            max_runtime=note.max_runtime or None,
            standing=standings[-1].standing if standings else None,
            queued=moment(self.queued),
            device_hours=hours(sum(each.devices * (each.end - each.start) for each in self.spans(now))),
            displaced_by=displaced_by,
            standings=standings,
            completions=note.completions or None,
        )

    def _standings(self) -> list[Standing]:
        needed = (pod for pod in self.pods if not pod.note.optional)
        result: list[Standing] = []
        for since, standing in [(0, self.note.standing), *sorted({each for pod in needed for each in pod.standings})]:
            if standing and (not result or result[-1].standing != standing):
                result.append(Standing(moment(max(since, self.started)), standing))
        return result

    def _peak(self, amount: Callable[[RunNote], float]) -> int | float:
        """A pod counts from its creation, since a member can finish before the last of its gang is bound."""
        changes: list[tuple[float, float]] = []
        for pod in self.pods:
            since = max(pod.created, self.started)
            until = max(pod.end.stopped, since + 0.001) if pod.end else inf
            changes += (since, amount(pod.note)), (until, -amount(pod.note))
        peak = round(max(accumulate(change for _, change in sorted(changes))), 3)
        return int(peak) if peak == int(peak) else peak


def hours(seconds: float) -> float:
    return round(seconds / 3600, 6)


def _blame(end: End) -> tuple[int, int, float]:
    """Kubernetes' times are whole seconds. Within one, an eviction causes failures, and a failure causes deletions."""
    cause_first = Outcome.EVICTED, Outcome.FAILED, Outcome.DELETED, Outcome.SUCCEEDED
    return int(end.stopped), cause_first.index(end.outcome), end.at
