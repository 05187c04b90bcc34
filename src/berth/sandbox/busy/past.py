"""A generated week of history.

Jobs take turns on the sandbox's nodes by a rule much simpler than Berth's: first fit, and an owner evicts the youngest
borrowers. That is enough for the waits, evictions and totals to agree with each other and with the hardware.
"""

from collections import Counter
from dataclasses import dataclass, field
from random import Random

from berth.sandbox.busy.jobs import (
    A100,
    CPU_PER_DEVICE,
    GB200,
    H100,
    MEMORY_PER_DEVICE,
    MI300X,
    MIG,
    TEMPLATES,
    Template,
)
from berth.sandbox.busy.teams import DAY, HOUR
from berth.sandbox.fleet import default_fleet
from berth.sandbox.nvl72 import GPUS, NODES
from berth.translate.history.notes import EvictionNote, RunNote, digest
from berth.translate.history.pod_runs import End, Outcome, PodRun
from berth.translate.status.workload_report import JOB

_STEP_SECONDS = 120
_SLOWER = 24
"""The flow is hurried, so that there is something to watch. In the past, each of its minutes lasts this many."""

_LONGEST_SECONDS = 2 * DAY
_STOP_SECONDS = 20
_DELETION_RATE = 0.04


def past_week(until: float) -> list[PodRun]:
    """Pods that had all ended by then. The same time gives the same pods, so storing them twice changes nothing."""
    week = _Week(until - 7 * DAY)
    while week.now + 2 * _STEP_SECONDS < until:
        week.step()
    return week.finish()


@dataclass(eq=False, slots=True)
class _Job:
    template: Template
    name: str
    user: str
    submitted: float
    seconds: float
    queued: float
    retried: bool = False
    started: float = 0
    nodes: list[str] = field(default_factory=list)
    outcome: Outcome = Outcome.SUCCEEDED
    ends: float = 0

    @property
    def series(self) -> str:
        return digest("generated", self.name, self.submitted)

    @property
    def cards_per_pod(self) -> float:
        return self.template.devices_per_pod * self.template.device.part_of_card


class _Week:
    def __init__(self, start: float) -> None:
        self.now = start
        self._random = Random(0)
        h100_nodes = (each["metadata"]["name"] for each in default_fleet() if each["kind"] == "Node")
        self._cards: dict[str, dict[str, int]] = {
            H100.model: {name: 8 for name in h100_nodes if name.startswith("h100-")},
            A100.model: {"a100-0": 4},
            GB200.model: {f"gb200-{number:02}": GPUS for number in range(NODES)},
            MI300X.model: {"mi300x-0": 8},
            MIG.model: {"mig-0": 1},
        }
        self._waiting = [self._next(each, start) for each in TEMPLATES for _ in range(each.at_once)]
        self._running: list[_Job] = []
        self._pods: list[PodRun] = []

    def step(self) -> None:
        self.now += _STEP_SECONDS
        for job in [each for each in self._running if each.ends <= self.now]:
            self._end(job, End(job.ends, job.ends, job.outcome, "exit status 1" * (job.outcome is Outcome.FAILED)))
            if job.outcome is Outcome.FAILED and not job.retried:
                job.retried, job.queued = True, job.ends
                self._waiting.append(job)
            else:
                self._waiting.append(self._next(job.template, job.ends))
        for job in sorted(self._waiting, key=lambda each: (each.template.borrows, each.queued)):
            if job.queued <= self.now:
                self._try(job)

    def finish(self) -> list[PodRun]:
        end = self.now + _STEP_SECONDS
        for job in list(self._running):
            self._end(job, End(end, end, Outcome.SUCCEEDED))
        return self._pods

    def _next(self, template: Template, after: float) -> _Job:
        random = self._random
        # People submit less at night, and less again at weekends. 1 January 1970 was a Thursday.
        lull = (1 if 8 * HOUR <= after % DAY < 19 * HOUR else 5) * (4 if after // DAY % 7 in (2, 3) else 1)
        submitted = round(after + template.pause_seconds * _SLOWER * lull * random.uniform(0.2, 1.8))
        seconds = round(_limit(template) * random.uniform(0.3, 0.9))
        return _Job(template, template.draw_name(random), template.draw_user(random), submitted, seconds, submitted)

    def _try(self, job: _Job) -> None:
        template = job.template
        rivals = [each for each in self._running if each.template.device.model == template.device.model]
        if template.cells_hold and sum(each.template is template for each in rivals) >= template.cells_hold:
            return
        borrowers = [] if template.borrows else [each for each in rivals if each.template.borrows]
        while not (nodes := self._place(job, rivals)):
            if not borrowers:
                return
            rivals.remove(borrowers.pop())
        victims = [each for each in self._running if each not in rivals and set(each.nodes) & set(nodes)]
        for victim in victims:
            note = EvictionNote(self.now, "reclaim", template.team, job.series)
            self._end(victim, End(self.now, self.now + _STOP_SECONDS, Outcome.EVICTED, note.cause, note))
            victim.queued = self.now + _STOP_SECONDS
            self._waiting.append(victim)
        self._start(job, nodes)

    def _place(self, job: _Job, rivals: list[_Job]) -> list[str]:
        """A node for each pod, or none."""
        used: Counter[str] = Counter()
        for rival in rivals:
            for node in rival.nodes:
                used[node] += round(1000 * rival.cards_per_pod)
        cards, need = self._cards[job.template.device.model], round(1000 * job.cards_per_pod)
        free = [node for node in cards if 1000 * cards[node] - used[node] >= need]
        return sorted(free, key=lambda node: -used[node])[: job.template.pods] if len(free) >= job.template.pods else []

    def _start(self, job: _Job, nodes: list[str]) -> None:
        random = self._random
        # After those that it evicts have stopped.
        job.started, job.nodes, job.outcome = self.now + _STOP_SECONDS, nodes, Outcome.SUCCEEDED
        if job.template.draw_failure(random):
            job.outcome = Outcome.FAILED
        elif random.random() < _DELETION_RATE:
            job.outcome = Outcome.DELETED
        job.ends = job.started + round(
            job.seconds * (1 if job.outcome is Outcome.SUCCEEDED else random.uniform(0.1, 1))
        )
        self._waiting.remove(job)
        self._running.append(job)

    def _end(self, job: _Job, end: End) -> None:
        self._running.remove(job)
        template, cards = job.template, job.cards_per_pod
        note = RunNote(
            digest(job.series, job.started),
            job.series,
            JOB,
            job.name,
            job.submitted,
            uid=f"generated-{job.series}",
            completions=template.pods,
            team=template.team,
            user=job.user,
            standing="borrowing" if template.borrows else "guaranteed",
            max_runtime=_limit(template) if template.minutes and template.states_limit else 0,
            devices={template.device.model: cards},
            cpu=round(cards * CPU_PER_DEVICE),
            memory=cards * MEMORY_PER_DEVICE,
        )
        for node in job.nodes:
            self._pods.append(
                PodRun(digest(note.run, node), template.team, node, note, job.queued, job.started, end=end)
            )


def _limit(template: Template) -> int:
    return min(template.minutes * 60 * _SLOWER, _LONGEST_SECONDS) if template.minutes else _LONGEST_SECONDS
