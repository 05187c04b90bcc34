"""Whether a size of card has room now, given what this process has just sent there."""

import itertools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import ray

from berth.ray.choices import Choice
from berth.ray.request import STEPS, Request
from berth.ray.snapshot import REPORT_SECONDS, Snapshot

Ref: TypeAlias = "ray.ObjectRef[Any]"

LAG_SECONDS = 0.3
"""After this long, a request that was sent to Ray shows in the nodes' reports."""

_REUSE_SECONDS = 0.2
"""How long the slot of a finished task is assumed to be still free."""

_PAUSE_SECONDS = 3
"""Wait for fresh reports only after a pause this long, so that such waits take at most 5% of the time."""


@dataclass
class _Tasks:
    """This process's tasks that have the same request."""

    running: dict[Ref, Choice] = field(default_factory=dict)
    vacated: deque[tuple[float, Choice]] = field(default_factory=deque)
    last_queued: "Ref | None" = None

    def update(self) -> None:
        now = time.monotonic()
        for ref in finished(list(self.running)):
            self.vacated.append((now, self.running.pop(ref)))
        while self.vacated and self.vacated[0][0] < now - _REUSE_SECONDS:
            self.vacated.popleft()
        if self.last_queued and finished([self.last_queued]):
            self.last_queued = None


class Room:
    """Hold `lock` from asking for a choice until the task that uses it has been recorded."""

    def __init__(self, snapshot: Snapshot, connected: Callable[[], bool]) -> None:
        self.lock = threading.RLock()
        self._snapshot, self._connected = snapshot, connected
        self._tasks: dict[Request, _Tasks] = {}
        self._sent: deque[tuple[float, Choice]] = deque()
        self._unseen: Counter[Choice] = Counter()
        self._cleaner: threading.Thread | None = None
        self._last_asked = -math.inf
        self._turns = itertools.count()

    def choices(self, request: Request) -> list[Choice]:
        """The request's choices. While such tasks are running, an older snapshot will do, so that they never stall."""
        streams = request in self._tasks and self._tasks[request].running
        return self._snapshot.choices(request, _PAUSE_SECONDS if streams else REPORT_SECONDS)

    def for_task(self, request: Request) -> Choice | None:
        """A choice under which the task is sure to start at once."""
        if not self._tasks and time.monotonic() > self._last_asked + _PAUSE_SECONDS:
            self._catch_up()
        self._last_asked = time.monotonic()
        tasks = self._tasks_of(request)
        if tasks.last_queued:
            tasks.update()
            if tasks.last_queued:  # Any free room belongs to the tasks that are already queued.
                return None
        # At a high rate no snapshot is recent enough, so a task takes the slot of one that has just ended.
        if not tasks.vacated:
            tasks.update()
        if tasks.vacated:
            return tasks.vacated.pop()[1]
        return self._first_with_room(request, certain=True, running=tasks.running.values())

    def for_actor(self, request: Request) -> Choice | None:
        """The choice most likely to start soon, since an actor cannot wait for several sizes at once."""
        if not self._sent:
            self._catch_up()
        choice = self._first_with_room(request, certain=True) or self._first_with_room(request, certain=False)
        if not choice and self._sent:  # A recent request may be counted both here and in the snapshot.
            self.settle()
            choice = self._first_with_room(request, certain=False)
        if choice:
            return choice
        return max(self._snapshot.choices(request), key=_likely_to_start, default=None)

    def for_actor_in_group(self, request: Request, choices: Sequence[Choice]) -> Choice:
        """For an actor in a placement group with several card sizes: round-robin over the bundles that have room."""
        first = next(self._turns) % len(choices)
        in_turn, has_room = [*choices[first:], *choices[:first]], partial(self._has_room_in_bundle, request)
        self._forget_seen()
        if not self._sent or not any(map(has_room, in_turn)):  # Recent requests may be counted twice.
            self.settle()
        choice = next(filter(has_room, in_turn), in_turn[0])
        self.sent(choice)
        return choice

    def settle(self) -> None:
        """Wait until the snapshot shows all that this process has sent."""
        time.sleep(max(0, self._sent[-1][0] + LAG_SECONDS - time.monotonic()) if self._sent else 0)
        self._catch_up()

    def sent(self, choice: Choice) -> None:
        """Record a request that has gone to Ray but is not in the snapshot yet."""
        self._forget_seen()
        self._sent.append((time.monotonic(), choice))
        self._unseen[choice] += 1

    def started(self, request: Request, choice: Choice, ref: Ref) -> None:
        self._tasks_of(request).running[ref] = choice

    def queued(self, request: Request, ref: Ref) -> None:
        tasks = self._tasks_of(request)
        tasks.last_queued = ref
        tasks.running.clear()  # Their slots will go to the queued tasks.
        tasks.vacated.clear()

    def _first_with_room(self, request: Request, certain: bool, running: Iterable[Choice] = ()) -> Choice | None:
        """The first choice with room. `running` counts too, since a snapshot taken between two tasks shows a gap."""
        choices, own = self._snapshot.choices(request), Counter(running)
        self._forget_seen()
        if certain:
            choices = [each for choice in choices for each in choice.by_node or [choice]]
        if request.spreads:
            choices = sorted(choices, key=lambda choice: self._load(request, choice))
        for choice in choices:
            room = sum(node.room(request, certain=certain) for node in choice.nodes)
            if room and room > self._taken(choice) and own[choice] < _capacity(request, choice):
                self.sent(choice)
                return choice
        return None

    def _load(self, request: Request, choice: Choice) -> float:
        """The choice's slots in use, per node."""
        free = sum(node.room(request, certain=False) for node in choice.nodes)
        return (_capacity(request, choice) - free + self._taken(choice)) / len(choice.nodes)

    def _has_room_in_bundle(self, request: Request, choice: Choice) -> bool:
        def free(resource: str) -> float:  # Ray shows what a bundle has as resources of its node.
            name = f"{resource}_group_{within.bundle}_{within.group.id.hex()}"
            return sum(node.free.get(name, 0) for node in self._snapshot.nodes)

        assert choice.within
        within, cpus = choice.within, dict(request.needs).get("CPU", 0)
        sent = [choice, *(other for _, other in self._sent if other.within == within)]
        return round(STEPS * free("GPU")) >= sum(each.steps for each in sent) and free("CPU") >= cpus * len(sent)

    def _taken(self, choice: Choice) -> int:
        """How many of the choice's slots may have gone to requests that are not in the snapshot yet."""
        return sum(
            count * math.ceil(other.steps / choice.steps)
            for other, count in self._unseen.items()
            if other.address == choice.address and (other.node == choice.node or not (other.node and choice.node))
        )

    def _forget_seen(self) -> None:
        while self._sent and self._sent[0][0] < self._snapshot.taken - LAG_SECONDS:
            self._unseen -= Counter([self._sent.popleft()[1]])

    def _catch_up(self) -> None:
        """Wait for fresh reports, in case the program has just filled the cards through plain Ray."""
        time.sleep(1.5 * REPORT_SECONDS)
        self._snapshot.refresh()
        self._forget_seen()

    def _tasks_of(self, request: Request) -> _Tasks:
        if request not in self._tasks:
            self._tasks[request] = _Tasks()
            if not self._cleaner:
                self._cleaner = threading.Thread(target=self._drop_finished, name="berth-room", daemon=True)
                self._cleaner.start()
        return self._tasks[request]

    def _drop_finished(self) -> None:
        """Drop the refs of finished tasks, which would otherwise keep their results in memory until the next task."""
        while True:
            time.sleep(REPORT_SECONDS)
            with self.lock:
                if not self._connected():  # After `ray.shutdown()`, to ask Ray anything would start a new cluster.
                    return
                for request, tasks in list(self._tasks.items()):
                    tasks.update()
                    if not (tasks.running or tasks.vacated or tasks.last_queued):
                        del self._tasks[request]
                if not self._tasks:
                    self._cleaner = None
                    return


def finished(refs: Sequence[Ref]) -> list[Ref]:
    return ray.wait(list(refs), num_returns=len(refs), timeout=0, fetch_local=False)[0] if refs else []


def _capacity(request: Request, choice: Choice) -> int:
    return sum(node.idle().room(request, certain=False) for node in choice.nodes)


def _likely_to_start(choice: Choice) -> tuple[bool, float]:
    """A sort key that prefers node types an autoscaler can add: that is likely sooner than an actor's end."""
    gpus = sum(node.total.get("GPU", 0) for node in choice.nodes)
    return any(node.declared for node in choice.nodes), gpus / choice.steps
