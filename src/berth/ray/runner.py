"""What runs in a GPU worker for a task that had to queue. It is pickled by value, so workers need only Ray."""

from __future__ import annotations  # A name that only an annotation uses is then not pickled.

import io
import pickle
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias

import ray
from ray.actor import ActorHandle
from ray.cloudpickle import CloudPickler
from ray.exceptions import RayError

Sealed: TypeAlias = tuple[bytes, list[Any], list[Any]]
"""A value that the dispatcher can pass on without a GPU or the task's packages: its pickle, buffers and refs."""

_COUNTED = ray.ObjectRef, ActorHandle

_functions: dict[str, Callable[..., Any]] = {}
"""As in Ray, a worker loads a function once, so that what it keeps in its globals is there for the next task."""


class DispatcherActor:
    """The dispatcher as an async actor. It is defined here because workers that hold its handle must load its class."""

    def __init__(self, dispatcher: Any, *args: Any) -> None:
        self._dispatcher = dispatcher(*args)

    async def run(self, *task: Any) -> Any:
        return await self._dispatcher.run(*task)

    async def stream(self, *task: Any) -> AsyncIterator[Any]:
        async with aclosing(self._dispatcher.stream(*task)) as items:
            async for item in items:
                yield item

    async def claim(self, ticket: int, results: list[Sealed] | None) -> Any:
        return self._dispatcher.claim(ticket, results)

    async def child(self, task: int) -> None:
        await self._dispatcher.child(task)

    async def close(self) -> None:
        self._dispatcher.close()

    async def waiting(self) -> Any:
        return self._dispatcher.waiting()


def run(dispatcher: Any, ticket: int, code: list[Any], returns: int, seconds: float) -> list[Sealed] | RayError | None:
    """Run tasks from the head of the queue, starting none after `seconds`. What this gives or raises is the last's."""
    deadline, results = time.monotonic() + seconds, None
    while callable(call := _claim(dispatcher, ticket, code[0], results)):
        results = _sealed_results(call(), returns)
        if time.monotonic() >= deadline or _has_children():
            return results
    return call


def stream(dispatcher: Any, ticket: int, code: list[Any]) -> Iterator[Sealed | RayError]:
    if callable(call := _claim(dispatcher, ticket, code[0], None)):
        yield from (seal(item) for item in call())  # Ray calls `send`, which a `map` lacks.
    elif call:
        yield call


def _claim(dispatcher: Any, ticket: int, code: Any, results: Any) -> Callable[[], Any] | RayError | None:
    """A failed input's error is returned. Ray raises that to the reader all the same, but does not retry it."""
    if not (call := _get(dispatcher.claim.options(enable_task_events=False).remote(ticket, results))):
        return None
    if code.hex() not in _functions:
        _functions[code.hex()] = _get(code)
    args, kwargs = unseal(*_resolved(call[0]))
    try:
        args, kwargs = list(map(_resolved, args)), {name: _resolved(value) for name, value in kwargs.items()}
    except RayError as error:
        return error
    return partial(_functions[code.hex()], *args, **kwargs)


def _sealed_results(result: Any, returns: int) -> list[Sealed]:
    results = [result] if returns <= 1 else list(result)
    if len(results) != max(returns, 1):
        raise ValueError(f"Task returned {len(results)} objects, but num_returns={returns}.")
    return list(map(seal, results))


def _has_children() -> bool:
    """Whether a task has left others running. Ray takes them for the runner's, and would cancel them with the next."""
    worker = ray.get_runtime_context().worker
    return bool(worker.core_worker.get_pending_children_task_ids(worker.current_task_id))


def _resolved(argument: Any) -> Any:
    return _get(argument) if isinstance(argument, ray.ObjectRef) else argument


def _get(ref: Any) -> Any:
    """`ray.get` would lend out the task's CPUs meanwhile, and more tasks would start than the node has CPUs for."""
    return ref.future().result()


def seal(value: object) -> Sealed:
    payload, buffers, refs = io.BytesIO(), list[Any](), list[Any]()

    class Pickler(CloudPickler):  # type: ignore[misc]
        def persistent_id(self, item: object) -> int | None:
            # Ray counts only the refs that it can see.
            if isinstance(item, _COUNTED):
                refs.append(item)
                return len(refs) - 1
            return None

    Pickler(payload, protocol=5, buffer_callback=buffers.append).dump(value)
    return payload.getvalue(), buffers, refs


def unseal(payload: bytes, buffers: list[Any], refs: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, position: int) -> Any:
            return refs[position]

    return Unpickler(io.BytesIO(payload), buffers=buffers).load()
