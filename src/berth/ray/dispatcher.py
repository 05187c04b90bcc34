"""The queue for tasks that no card has room for, so that each runs on whichever size frees first.

A Ray task cannot change what it asks for. So runners wait in Ray's own queue, some for each size, and a runner
that gets its GPU takes the task at the head of the queue. Nothing is booked here, so nothing can leak.
"""

import asyncio
import contextvars
import itertools
import pickle
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ray
from ray import cloudpickle

from berth.ray import runner
from berth.ray.choices import Choice
from berth.ray.request import Request
from berth.ray.room import Ref, finished
from berth.ray.snapshot import Snapshot

NAMESPACE = "berth-dispatchers"

_MAX_RUNNERS = 32
"""The most runners that wait for one queue and one card size. An autoscaler sees no more demand than this."""

_POLL_SECONDS = 0.05

cloudpickle.register_pickle_by_value(runner)


class Kind(NamedTuple):
    """What the tasks of one queue have in common."""

    function: Ref
    name: str
    request: Request
    options: bytes
    """Pickled, so that they can be compared."""
    max_calls: int
    returns: int | None
    """None for a generator."""


class Waiting(NamedTuple):
    name: str
    gpu_memory: str
    gpus: int
    tasks: int


@dataclass(eq=False)
class _Task:
    call: Ref
    inputs: list[Ref]
    ticket: int | None = None
    runner: asyncio.Future[Any] = field(default_factory=asyncio.Future)


@dataclass
class _Queue:
    blocked: dict[_Task, None] = field(default_factory=dict)
    """Tasks whose inputs are not ready. They must not hold a GPU meanwhile."""
    ready: dict[_Task, None] = field(default_factory=dict)
    tickets: dict[Choice, dict[int, None]] = field(default_factory=dict)


class _Ticket(NamedTuple):
    """A runner that has no task yet."""

    kind: Kind
    choice: Choice
    result: Any
    watcher: asyncio.Task[None]


class _Unsealing:
    """A wrapper that unpickles as the task's result itself."""

    def __init__(self, sealed: runner.Sealed) -> None:
        self._sealed = sealed

    def __reduce__(self) -> tuple[Any, ...]:
        payload, buffers, refs = self._sealed
        return runner.unseal, (payload, list(map(pickle.PickleBuffer, buffers)), refs)


class Dispatcher:
    """Runs inside a `runner.DispatcherActor`, which is owned by the process that submits the tasks."""

    def __init__(self, node_types: str) -> None:
        self._snapshot = Snapshot(node_types)
        self._queues: dict[Kind, _Queue] = {}
        self._tickets: dict[int, _Ticket] = {}
        self._claimed: dict[int, list[Ref]] = {}
        self._numbers = itertools.count()
        self._runners: dict[tuple[int, bool], Any] = {}
        self._changed = asyncio.Event()
        self._pump: asyncio.Task[None] | None = None

    async def run(self, kind: Kind, refs: list[Ref]) -> Any:
        """`refs` are the task's arguments as one object, and then its inputs."""
        with self._queued(kind, refs) as task:
            results = list(map(_Unsealing, await (await task.runner)))
        return results[0] if len(results) == 1 else tuple(results)

    async def stream(self, kind: Kind, refs: list[Ref]) -> AsyncIterator[Any]:
        with self._queued(kind, refs) as task:
            async for item in await task.runner:
                yield _Unsealing(await item)

    def claim(self, ticket: int) -> list[Ref] | None:
        """The task for a runner that has got its GPU. A runner that Ray retries gets the same task again."""
        self._assign(ticket)
        return self._claimed.get(ticket)

    def waiting(self) -> list[Waiting]:
        return [
            Waiting(kind.name, kind.request.text, kind.request.gpus, len(queue.ready) + len(queue.blocked))
            for kind, queue in self._queues.items()
            if queue.ready or queue.blocked
        ]

    @contextmanager
    def _queued(self, kind: Kind, refs: list[Ref]) -> Iterator[_Task]:
        queue, task = self._queues.setdefault(kind, _Queue()), _Task(refs[0], refs[1:])
        (queue.blocked if task.inputs else queue.ready)[task] = None
        # In a context of its own, or Ray would take every runner for a child of this task, and cancel them with it.
        self._pump = self._pump or asyncio.create_task(self._keep_runners(), context=contextvars.Context())
        self._changed.set()
        try:
            yield task
        except (asyncio.CancelledError, GeneratorExit):
            if task.ticket is not None:
                ray.cancel(task.runner.result())
            raise
        finally:
            queue.blocked.pop(task, None)
            queue.ready.pop(task, None)
            if task.ticket is not None:
                del self._claimed[task.ticket]
            self._changed.set()

    def _assign(self, number: int) -> None:
        if ticket := self._withdraw(number):
            ready = self._queues[ticket.kind].ready
            if task := next((task for task in ready if not task.runner.done()), None):
                del ready[task]
                task.ticket, self._claimed[number] = number, [ticket.kind.function, task.call]
                task.runner.set_result(ticket.result)
            self._changed.set()

    def _withdraw(self, number: int) -> _Ticket | None:
        if ticket := self._tickets.pop(number, None):
            del self._queues[ticket.kind].tickets[ticket.choice][number]
            ticket.watcher.cancel()
        return ticket

    async def _keep_runners(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS if self._queues else None):
                    await self._changed.wait()
            self._changed.clear()
            for kind, queue in list(self._queues.items()):
                try:
                    self._unblock(queue)
                    self._adjust_runners(kind, queue)
                except Exception as error:  # Pass on what Ray would have raised had the task not been queued.
                    for task in (*queue.ready, *queue.blocked):
                        if not task.runner.done():
                            task.runner.set_exception(error)
                if not (queue.ready or queue.blocked or any(queue.tickets.values())):
                    del self._queues[kind]

    def _unblock(self, queue: _Queue) -> None:
        done = set(finished(list({ref for task in queue.blocked for ref in task.inputs})))
        for task in [task for task in queue.blocked if done.issuperset(task.inputs)]:
            del queue.blocked[task]
            queue.ready[task] = None

    def _adjust_runners(self, kind: Kind, queue: _Queue) -> None:
        places = self._runners_wanted(kind.request, queue) if queue.ready else {}
        for choice in dict.fromkeys([*places, *queue.tickets]):
            tickets = queue.tickets.setdefault(choice, {})
            wanted = min(len(queue.ready), places.get(choice, 0), _MAX_RUNNERS)
            while len(tickets) > wanted:
                if surplus := self._withdraw(next(reversed(tickets))):
                    ray.cancel(surplus.result)
            while len(tickets) < wanted:
                tickets[self._send_runner(kind, choice)] = None

    def _runners_wanted(self, request: Request, queue: _Queue) -> dict[Choice, int]:
        """How many runners are worth keeping under each choice."""
        choices = self._snapshot.choices(request)
        places = dict.fromkeys(choices, _MAX_RUNNERS)
        for each in (each for choice in choices for each in choice.by_node):
            places[each] = each.nodes[0].room(request, certain=False)
        for each, tickets in queue.tickets.items():
            if each.node and replace(each, node=None) in places:  # These runners may be what filled the node.
                places[each] = max(places.get(each, 0), len(tickets))
        return places

    def _send_runner(self, kind: Kind, choice: Choice) -> int:
        number, streams = next(self._numbers), kind.returns is None
        if (key := (kind.max_calls, streams)) not in self._runners:
            self._runners[key] = ray.remote(max_calls=kind.max_calls)(runner.stream if streams else runner.run)
        options = choice.options(kind.request, pickle.loads(kind.options))
        options |= {"name": kind.name, "num_returns": "streaming" if streams else 1}
        myself = ray.get_runtime_context().current_actor
        result = self._runners[key].options(**options).remote(myself, number, kind.returns)
        watcher = asyncio.create_task(self._watch(number, result.completed() if streams else result))
        self._tickets[number] = _Ticket(kind, choice, result, watcher)
        return number

    async def _watch(self, number: int, ended: Ref) -> None:
        """If a runner fails before it claims a task, as on a bad runtime_env, give its error to the first task."""
        with suppress(Exception):
            await ended
        self._assign(number)
