"""The queue for tasks that no card has room for, so that each runs on whichever size frees first.

A Ray task cannot change what it asks for. So runners wait in Ray's own queue, some for each size, and a runner
that gets its GPU claims the task at the head of the queue. Where workers are reused, it hands in the result and
claims the next in one call. Nothing is booked here, so nothing can leak.

If the dispatcher dies, Ray ends its runners, restarts it, and sends it every unanswered task again. All that it
has to remember is how often each was started.
"""

import asyncio
import contextvars
import itertools
import pickle
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray import cloudpickle
from ray.exceptions import WorkerCrashedError

from berth.ray import runner
from berth.ray.attempts import Attempts
from berth.ray.choices import Choice
from berth.ray.request import Request
from berth.ray.room import Ref, finished
from berth.ray.snapshot import Snapshot

NAMESPACE = "berth-dispatchers"

_MAX_RUNNERS = 32
"""The most runners that wait for one queue and one card size. An autoscaler sees no more demand than this."""

_FEW_RUNNERS = 2
"""As many as are sent for a queue that will soon be empty. To send and cancel the rest costs more than its tasks."""

_YOUNG_SECONDS, _SOON_SECONDS = 0.5, 10

_LEASE_SECONDS = 2
"""How long a runner goes on claiming tasks before others get a turn at its GPU. A new one costs several tasks."""

_POLL_SECONDS = 0.05

_MAX_INLINE_BYTES = 10_000

cloudpickle.register_pickle_by_value(runner)


class Kind(NamedTuple):
    """What the tasks of one queue have in common."""

    function: str
    """The ID of its object."""
    name: str
    request: Request
    options: bytes
    """Pickled, so that they can be compared."""
    max_calls: int
    max_retries: int
    returns: int | None
    """None for a generator."""


_read_kind = lru_cache(pickle.loads)


class Waiting(NamedTuple):
    name: str
    gpu_memory: str
    gpus: int
    tasks: int


@dataclass(eq=False)
class _Task:
    number: int
    call: "runner.Sealed | Ref"
    inputs: list[Ref]
    outcome: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    """Its sealed results, or a generator of them."""
    context: contextvars.Context = field(default_factory=contextvars.copy_context)
    """Ray counts what is submitted in this as the task's children."""
    ticket: int | None = None
    child: asyncio.Future[None] | None = None


@dataclass
class _Queue:
    function: Ref
    since: float = field(default_factory=time.monotonic)
    blocked: dict[_Task, None] = field(default_factory=dict)
    """Tasks whose inputs are not ready. They must not hold a GPU meanwhile."""
    ready: OrderedDict[_Task, None] = field(default_factory=OrderedDict)
    tickets: dict[Choice, dict[int, None]] = field(default_factory=dict)
    """The runners that still wait for a GPU."""
    senders: dict[Choice, Callable[..., Any]] = field(default_factory=dict)
    """Kept, since Ray is slow to check options."""
    handed_in: int = 0
    """Its tasks that were short enough for their runner to come for the next."""

    def may_soon_be_empty(self) -> bool:
        age = time.monotonic() - self.since
        return age < _YOUNG_SECONDS or len(self.ready) * age < self.handed_in * _SOON_SECONDS


@dataclass
class _Runner:
    kind: Kind
    choice: Choice
    result: Any
    task: _Task | None = None
    retried: bool = False
    """If so it takes no other task, which would be short of retries."""


class _Unsealing:
    """A wrapper that unpickles as the task's result itself."""

    def __init__(self, sealed: runner.Sealed) -> None:
        self._sealed = sealed

    def __reduce__(self) -> tuple[Any, ...]:
        payload, buffers, refs = self._sealed
        if not (buffers or refs):  # `unseal` is pickled by value, which is slow.
            return pickle.loads, (payload,)
        return runner.unseal, (payload, list(map(pickle.PickleBuffer, buffers)), refs)


def sealed_call(args: Any, kwargs: Any) -> "runner.Sealed | Ref":
    """A task's arguments as the dispatcher takes them. As in Ray, large ones go by way of the object store."""
    payload, buffers, refs = sealed = runner.seal((args, kwargs))
    if len(payload) + sum(each.raw().nbytes for each in buffers) > _MAX_INLINE_BYTES:
        return ray.put(sealed)
    return payload, [each.raw().tobytes() for each in buffers], refs


class Dispatcher:
    """Runs inside a `runner.DispatcherActor`, which is owned by the process that submits the tasks."""

    def __init__(self, name: str, node_types: str) -> None:
        context = ray.get_runtime_context()
        self._myself = context.current_actor
        self._attempts = Attempts(Path(context.worker.node.get_session_dir_path(), f"berth-{name}"))
        self._snapshot = Snapshot(node_types)
        self._queues: dict[Kind, _Queue] = {}
        self._runners: dict[int, _Runner] = {}
        self._tickets = itertools.count(time.time_ns())  # A runner from before a restart may still call.
        self._functions: dict[tuple[int, bool], Any] = {}
        self._children: dict[int, asyncio.Event] = {}
        self._changed = asyncio.Event()
        self._background: set[asyncio.Task[None]] = set()
        self._calls: dict[_Task, Any] = {}
        """The asyncio task that answers for each."""
        self._closed = False

    async def run(self, *submitted: Any) -> Any:
        with self._queued(*submitted) as task:
            results = list(map(_Unsealing, await task.outcome))
        return results[0] if len(results) == 1 else tuple(results)

    async def stream(self, *submitted: Any) -> AsyncIterator[Any]:
        with self._queued(*submitted) as task:
            async for item in await task.outcome:
                yield _Unsealing(await item)

    def claim(self, ticket: int, results: list[runner.Sealed] | None) -> "list[runner.Sealed | Ref] | None":
        """The arguments of the next task for a runner that has its GPU. One that Ray retries gets the same again."""
        if not (caller := self._runners.get(ticket)):
            return None
        if caller.task and results is None:
            caller.retried = True
        elif caller.task:
            _settle(caller.task, results)
            caller.task.ticket, caller.task = None, None
            if queue := self._queues.get(caller.kind):
                queue.handed_in += 1
        if not (task := caller.task or self._assign(ticket)):
            return None
        self._attempts.add(task.number)
        if not task.child:  # Before the task can have children of its own.
            task.context.run(self._start_child, task)
        return [task.call]

    async def child(self, task: int) -> None:
        """Lasts as long as the task. Only by cancelling this too does Ray show that a cancellation is recursive.

        Word of that comes late, if at all. So when the task is cancelled this fails once: Ray then retries it, and it
        succeeds, unless Ray has marked it as cancelled.
        """
        if ended := self._children.get(task):
            await ended.wait()
            if self._children.pop(task, None):
                raise InterruptedError

    def close(self) -> None:
        """Cancel every task, and those that are still on their way."""
        self._closed = True
        for call in self._calls.values():
            call.cancel()

    def waiting(self) -> list[Waiting]:
        return [
            Waiting(kind.name, kind.request.text, kind.request.gpus, len(queue.ready) + len(queue.blocked))
            for kind, queue in self._queues.items()
            if queue.ready or queue.blocked
        ]

    @contextmanager
    def _queued(self, pickled_kind: bytes, number: int, call: list[Any], refs: list[Ref]) -> Iterator[_Task]:
        """`call` has the arguments, in a list so that Ray does not fetch them. `refs` are the function and inputs."""
        if self._closed:
            raise asyncio.CancelledError
        kind = _less_retries(_read_kind(pickled_kind), self._attempts.of(number))
        task = _Task(number, call[0], refs[1:])
        queue = self._queues.get(kind) or self._queues.setdefault(kind, _Queue(refs[0]))
        (queue.blocked if task.inputs else queue.ready)[task] = None
        if not self._background:
            self._in_background(self._keep_runners())
        self._changed.set()
        self._calls[task], cancelled = asyncio.current_task(), False
        try:
            yield task
        except (asyncio.CancelledError, GeneratorExit):
            cancelled = True
            raise
        finally:
            del self._calls[task]
            queue.blocked.pop(task, None)
            queue.ready.pop(task, None)
            if (its := self._runners.pop(task.ticket or 0, None)) and cancelled:
                self._in_background(self._cancel(task, its))
            else:
                self._end_child(task)

    def _in_background(self, work: Any) -> None:
        # In a context of its own, or Ray would take every runner for a child of one task, and cancel them with it.
        started = asyncio.create_task(work, context=contextvars.Context())
        self._background.add(started)
        started.add_done_callback(self._background.discard)

    def _start_child(self, task: _Task) -> None:
        self._children[task.number] = asyncio.Event()
        child = self._myself.child.options(retry_exceptions=True, enable_task_events=False)
        task.child = _as_future(child.remote(task.number))

    def _end_child(self, task: _Task) -> None:
        if ended := self._children.pop(task.number, None):
            ended.set()

    async def _cancel(self, task: _Task, its: _Runner) -> None:
        if task.child:
            self._children[task.number].set()
            await asyncio.wait([task.child])
        ray.cancel(its.result, recursive=not task.child or task.child.exception() is not None)
        self._end_child(task)

    def _assign(self, ticket: int) -> _Task | None:
        """Give the runner the task at the head of its queue, or else forget the runner."""
        taker = self._runners[ticket]
        self._changed.set()
        if queue := self._queues.get(taker.kind):
            queue.tickets.get(taker.choice, {}).pop(ticket, None)
            if not taker.retried and (task := next((task for task in queue.ready if not task.outcome.done()), None)):
                del queue.ready[task]
                task.ticket, taker.task = ticket, task
                if taker.kind.returns is None:
                    _settle(task, taker.result)
                return task
        del self._runners[ticket]
        return None

    def _runner_ended(self, ticket: int, end: asyncio.Future[Any]) -> None:
        """If a runner fails before it claims a task, as on a bad runtime_env, its error goes to the first task."""
        if (ended := self._runners.get(ticket)) and (task := ended.task or self._assign(ticket)):
            _settle(task, end.exception() or end.result())

    async def _keep_runners(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS if self._queues else None):
                    await self._changed.wait()
            self._changed.clear()
            for kind in list(self._queues):
                self._tend(kind, self._queues[kind])

    def _tend(self, kind: Kind, queue: _Queue) -> None:
        try:
            self._unblock(queue)
            self._adjust_runners(kind, queue)
        except Exception as error:  # Pass on what Ray would have raised had the task not been queued.
            for task in (*queue.ready, *queue.blocked):
                _settle(task, error)
        if not (queue.ready or queue.blocked or any(queue.tickets.values())):
            del self._queues[kind]

    def _unblock(self, queue: _Queue) -> None:
        done = set(finished(list({ref for task in queue.blocked for ref in task.inputs})))
        for task in [task for task in queue.blocked if done.issuperset(task.inputs)]:
            del queue.blocked[task]
            queue.ready[task] = None

    def _adjust_runners(self, kind: Kind, queue: _Queue) -> None:
        places = self._runners_wanted(kind.request, queue) if queue.ready else {}
        most = _FEW_RUNNERS if queue.may_soon_be_empty() else _MAX_RUNNERS
        for choice in dict.fromkeys([*places, *queue.tickets]):
            tickets = queue.tickets.setdefault(choice, {})
            wanted = min(len(queue.ready), places.get(choice, 0))
            while len(tickets) > wanted:
                ray.cancel(self._runners.pop(tickets.popitem()[0]).result)
            while len(tickets) < min(wanted, most):
                tickets[self._send_runner(kind, choice, queue)] = None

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

    def _sender(self, kind: Kind, choice: Choice) -> Any:
        streams = kind.returns is None
        if (key := (kind.max_calls, streams)) not in self._functions:
            self._functions[key] = ray.remote(max_calls=kind.max_calls)(runner.stream if streams else runner.run)
        options = choice.options(kind.request, pickle.loads(kind.options))
        options |= {"name": kind.name, "num_returns": "streaming" if streams else 1, "max_retries": kind.max_retries}
        return self._functions[key].options(**options).remote

    def _send_runner(self, kind: Kind, choice: Choice, queue: _Queue) -> int:
        ticket, streams = next(self._tickets), kind.returns is None
        if choice not in queue.senders:
            queue.senders[choice] = self._sender(kind, choice)
        terms = () if streams else (kind.returns, 0 if kind.max_calls else _LEASE_SECONDS)
        result = queue.senders[choice](self._myself, ticket, [queue.function], *terms)
        self._runners[ticket] = _Runner(kind, choice, result)
        _as_future(result.completed() if streams else result).add_done_callback(partial(self._runner_ended, ticket))
        return ticket


def _less_retries(kind: Kind, attempts: int) -> Kind:
    """A task that was running when the dispatcher died has used up an attempt. One that was waiting has not."""
    if not attempts or kind.max_retries < 0:
        return kind
    if attempts > kind.max_retries:
        raise WorkerCrashedError
    return kind._replace(max_retries=kind.max_retries - attempts)


def _settle(task: _Task, outcome: Any) -> None:
    if task.outcome.done():
        return
    if isinstance(outcome, BaseException):
        task.outcome.set_exception(outcome)
    else:
        task.outcome.set_result(outcome)


def _as_future(ref: Ref) -> asyncio.Future[Any]:
    future = asyncio.wrap_future(ref.future())
    future.add_done_callback(asyncio.Future.exception)  # Or asyncio would log the error of each cancelled runner.
    return future
