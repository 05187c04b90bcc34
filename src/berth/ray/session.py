"""What this process keeps for as long as it is connected to one Ray cluster."""

import inspect
import itertools
import time
import uuid
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import ray
from ray._private import worker
from ray.core.generated.gcs_pb2 import ActorTableData
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from berth.model.quantity import MIB, format_size
from berth.ray.choices import Choice, guess_for
from berth.ray.dispatcher import NAMESPACE, Dispatcher
from berth.ray.nodes import NODE_TYPES, SIZE_LABEL
from berth.ray.request import Request
from berth.ray.room import Ref, Room
from berth.ray.runner import DispatcherActor
from berth.ray.snapshot import Snapshot

_MAX_QUEUED = 10**6
_CLOSING_SECONDS = 5


class Session:
    def __init__(self, node: str) -> None:
        self._node = node
        self.snapshot = Snapshot()
        self._open = True
        self.room = Room(self.snapshot, lambda: self._open and ray.is_initialized() and session() is self)
        self.prepared: WeakKeyDictionary[object, dict[tuple[Request, Choice | None], Any]] = WeakKeyDictionary()
        """What is slow to work out for each function. Kept on the function, it would be pickled with it."""
        self.task_numbers = itertools.count()
        self._dispatcher: Any = None
        self._stored: dict[Callable[..., Any], Ref] = {}
        self._warned: set[Request] = set()
        _before_disconnecting(self._close)

    def _close(self) -> None:
        """Leave nothing to call Ray as it shuts down, which it answers by ending the process without a word.

        That goes for its own retries of unanswered tasks too, which it starts when the job's end kills the dispatcher.
        """
        with self.room.lock:
            self._open = False
        driver, dispatcher = worker.global_worker, self._dispatcher
        if driver.mode != ray.SCRIPT_MODE or not dispatcher or dispatcher._get_local_state() != ActorTableData.ALIVE:
            return
        dispatcher.close.remote()
        deadline = time.monotonic() + _CLOSING_SECONDS
        while time.monotonic() < deadline and any(
            task.actor_id() == dispatcher._actor_id
            for task in driver.core_worker.get_pending_children_task_ids(driver.current_task_id)
        ):
            time.sleep(0.01)

    def dispatcher(self) -> Any:
        """The dispatcher actor. Ray restarts it if it dies, but not after `ray.kill`, so then there is a new one."""
        if not self._dispatcher or self._dispatcher._get_local_state() == ActorTableData.DEAD:
            self._dispatcher = self._start_dispatcher(f"dispatcher-{uuid.uuid4().hex}")
        return self._dispatcher

    def _start_dispatcher(self, name: str) -> Any:
        """It runs on this process's node, which has Berth and outlives the task's refs."""
        actor: Any = ray.remote(DispatcherActor)
        return actor.options(
            name=name,
            namespace=NAMESPACE,
            num_cpus=0,
            max_concurrency=_MAX_QUEUED,
            max_restarts=-1,
            max_task_retries=-1,  # The dispatcher holds each task to its own `max_retries`.
            scheduling_strategy=NodeAffinitySchedulingStrategy(self._node, soft=False),
        ).remote(Dispatcher, name, self.snapshot.node_types)

    def stored(self, function: Callable[..., Any]) -> Ref:
        """The function in the object store. Like Ray, this pickles it once, at first use."""
        if function not in self._stored:
            self._stored[function] = ray.put(function)
        return self._stored[function]

    def guess(self, request: Request) -> tuple[Choice, int]:
        self.warn(request)
        return guess_for(request, self.snapshot.nodes)

    def warn(self, request: Request) -> None:
        """Warn, once for each request, that no node can hold it."""
        if request in self._warned:
            return
        self._warned.add(request)
        sizes = [node.mib for node in self.snapshot.nodes]
        largest = max(sizes, default=0) * MIB
        if largest >= request.memory:
            fact = f"the largest card has {format_size(largest)}, but no node with enough has all else that is asked"
        else:
            fact = f"the largest card has {format_size(largest)}" if largest else "there is no card of a known size"
        if unknown := sizes.count(0):
            fact += f"; {unknown} GPU node(s) have no valid label {SIZE_LABEL}, which `berth ray start` sets"
        hint = f"If an autoscaler can start one, declare its type in {NODE_TYPES}."
        warnings.warn(
            f"gpu_memory={request.text} waits for a fitting node: {fact}. {hint}", stacklevel=_caller_stacklevel()
        )


def _before_disconnecting(action: Callable[[], None]) -> None:
    """Ray has no hook for this. Both `ray.shutdown()` and the program's exit come this way."""
    disconnect = worker.disconnect

    def once(*args: Any, **kwargs: Any) -> None:
        worker.disconnect = disconnect
        try:
            action()
        finally:
            disconnect(*args, **kwargs)

    worker.disconnect = once


def _caller_stacklevel() -> int:
    ours = itertools.takewhile(lambda call: call.frame.f_globals.get("__package__") == __package__, inspect.stack(0))
    return len(list(ours))


def session() -> Session:
    context = ray.get_runtime_context()  # This connects, as Ray's own `.remote()` would.
    return _session(context.get_node_id(), context.get_job_id())


@cache
def _session(node: str, job: str) -> Session:
    """Old sessions are kept: a new cluster reuses the IDs of refs, so dropping an old ref could free a new object."""
    return Session(node)
