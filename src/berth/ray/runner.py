"""What runs in a GPU worker for a task that had to queue. It is pickled by value, so workers need only Ray."""

from __future__ import annotations  # A name that only an annotation uses is then not pickled.

import io
import pickle
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias

import ray
from ray.actor import ActorHandle
from ray.cloudpickle import CloudPickler
from ray.exceptions import RayError

Sealed: TypeAlias = tuple[bytes, list[Any], list[Any]]
"""A result that the dispatcher can pass on without a GPU or the task's packages: its pickle, buffers and refs."""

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

    async def claim(self, ticket: int) -> Any:
        return self._dispatcher.claim(ticket)

    async def waiting(self) -> Any:
        return self._dispatcher.waiting()


def run(dispatcher: Any, ticket: int, returns: int) -> list[Sealed] | RayError | None:
    """Run the first task in the queue, if any is left."""
    if not callable(call := _claim(dispatcher, ticket)):
        return call
    result = call()
    results = [result] if returns <= 1 else list(result)
    if len(results) != max(returns, 1):
        raise ValueError(f"Task returned {len(results)} objects, but num_returns={returns}.")
    return list(map(seal, results))


def stream(dispatcher: Any, ticket: int, returns: int) -> Iterator[Sealed | RayError]:
    if callable(call := _claim(dispatcher, ticket)):
        yield from (seal(item) for item in call())  # Ray calls `send`, which a `map` lacks.
    elif call:
        yield call


def _claim(dispatcher: Any, ticket: int) -> Callable[[], Any] | RayError | None:
    """A failed input's error is returned. Ray raises that to the reader all the same, but does not retry it."""
    if not (refs := _get(dispatcher.claim.remote(ticket))):
        return None
    code, (args, kwargs) = refs[0], _get(refs[1])
    if code.hex() not in _functions:
        _functions[code.hex()] = _get(code)
    try:
        args, kwargs = list(map(_resolved, args)), {name: _resolved(value) for name, value in kwargs.items()}
    except RayError as error:
        return error
    return partial(_functions[code.hex()], *args, **kwargs)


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
