"""`ray.remote`, with `gpu_memory`."""

import functools
import inspect
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray import cloudpickle

from berth.ray.choices import Choice, choice_of_any, is_only_choice
from berth.ray.dispatcher import Kind, sealed_call
from berth.ray.environment import without_parents_size
from berth.ray.request import InGroup, Options, Request, read_request
from berth.ray.room import Ref, finished
from berth.ray.session import Session, session
from berth.ray.snapshot import REPORT_SECONDS

_DECORATOR_ONLY = "max_calls", "concurrency_groups"
_RAY_MAX_RETRIES = 3


def remote(target: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """As `ray.remote`, for a function or a class. `gpu_memory` is bytes, or text such as "20GB", on each GPU."""
    if options.get("gpu_memory") is not None:
        read_request(options)  # Check the options now, rather than at the first call.

    def decorate(target: Callable[..., Any]) -> Any:
        kind = ActorClass if inspect.isclass(target) else RemoteFunction
        each_call = {name: value for name, value in options.items() if name not in _DECORATOR_ONLY}
        return kind(_Target(target, options), each_call)

    return decorate(target) if target else decorate


def fraction_for(gpu_memory: int | float | str, **options: Any) -> dict[str, Any]:
    """Ray options for a library that takes only `num_gpus`. They are safe on every card that holds `gpu_memory` now."""
    options["gpu_memory"] = gpu_memory
    request, here = read_request(options), session()
    with here.room.lock:
        choices = here.snapshot.choices(request)
        return (choice_of_any(request, choices) if choices else here.guess(request)[0]).options(request, options)


class _Target:
    """A function or a class, as Ray knows it."""

    def __init__(self, code: Any, options: Options) -> None:
        self.code = code
        # A worker that lives on keeps its GPU memory, and Ray ends it only if the decorator itself asked for GPUs.
        self.max_calls: int = 1 if options.get("max_calls") is None else options["max_calls"]
        own = {name: value for name, value in options.items() if name != "gpu_memory"}
        self.plain: Any = ray.remote(**own)(code) if own else ray.remote(code)
        self.on_gpus = self.plain
        if not inspect.isclass(code):
            self.on_gpus = ray.remote(**own | {"max_calls": self.max_calls})(code)


class _Remote:
    def __init__(self, target: _Target, options: Options) -> None:
        self._target, self._options = target, options
        self._request = None if options.get("gpu_memory") is None else read_request(options)
        functools.update_wrapper(self, target.code, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._target.plain(*args, **kwargs)  # Let Ray raise its own error, which advises `.remote()`.

    def options(self, **options: Any) -> Any:
        changed = type(self)(self._target, {**self._options, **options})
        changed._plain()  # Ray checks options at this point too.
        return changed

    def bind(self, *args: Any, **kwargs: Any) -> Any:
        """A node of a DAG is made long before it runs, so it takes the share that is safe on any card."""
        if not self._request:
            return self._plain().bind(*args, **kwargs)
        return self._target.on_gpus.options(**fraction_for(**self._options)).bind(*args, **kwargs)

    def _plain(self) -> Any:
        options = {key: value for key, value in self._options.items() if key != "gpu_memory"}
        if options.get("num_gpus") and (runtime_env := without_parents_size(options.get("runtime_env"))):
            options["runtime_env"] = runtime_env
        return self._target.plain.options(**options)

    def _with_inherited_group(self, request: Request) -> Request:
        """Add the caller's placement group to the request, if that group captures child tasks."""
        if request.within or self._options.get("scheduling_strategy"):
            return request
        if not ray.get_runtime_context().should_capture_child_tasks_in_placement_group:
            return request
        group = ray.util.get_current_placement_group()
        return replace(request, within=InGroup(group, -1, True)) if group else request


class ActorClass(_Remote):
    def __getattr__(self, name: str) -> Any:
        """The class's own attributes, as in Ray."""
        if name == "_target" or name.startswith("__"):  # Pickle asks for these before there is a target.
            raise AttributeError(name)
        return getattr(self._target.code, name)

    def remote(self, *args: Any, **kwargs: Any) -> Any:
        if not self._request:
            return self._plain().remote(*args, **kwargs)
        here = session()
        request = self._with_inherited_group(self._request)
        while True:
            with here.room.lock:
                if choice := self._choose(here, request):
                    break
            time.sleep(REPORT_SECONDS)
        return self._target.on_gpus.options(**choice.options(request, self._options)).remote(*args, **kwargs)

    def _choose(self, here: Session, request: Request) -> Choice | None:
        """None if the actor's placement group is still waiting for cards of an unknown size."""
        choices = here.snapshot.choices(request)
        if request.within:
            return here.room.for_actor_in_group(request, choices) if len(choices) > 1 else next(iter(choices), None)
        if not choices:
            return here.guess(request)[0]
        if not is_only_choice(choices):
            return here.room.for_actor(request)
        here.room.sent(choices[0])
        return choices[0]


class RemoteFunction(_Remote):
    def remote(self, *args: Any, **kwargs: Any) -> Any:
        if not self._request:
            return self._plain().remote(*args, **kwargs)
        here = session()
        request, room = self._with_inherited_group(self._request), here.room
        with room.lock:
            choices = room.choices(request)
            if is_only_choice(choices):
                room.sent(choices[0])
                return self._with_choice(here, request, choices[0]).remote(*args, **kwargs)
            inputs = list({each for each in (*args, *kwargs.values()) if isinstance(each, ray.ObjectRef)})
            # A task whose inputs are not ready is queued, since what is free now may be taken by then.
            can_start = choices and not request.within and len(finished(inputs)) == len(inputs)
            if can_start and (choice := room.for_task(request)):
                result = self._with_choice(here, request, choice).remote(*args, **kwargs)
                if end := _end_of(result):
                    room.started(request, choice, end)
                return result
            if not choices and not request.within:
                here.warn(request)
            node_gone = request.is_pinned and not choices  # Ray fails a task whose node has gone.
            if node_gone or not self._can_queue():
                choice = choices[0] if choices else here.guess(request)[0]
                return self._with_choice(here, request, choice).remote(*args, **kwargs)
            result = self._queue(here, request, (args, kwargs), inputs)
            if can_start and (end := _end_of(result)):
                room.queued(request, end)
            return result

    def _can_queue(self) -> bool:
        """False for generators that the dispatcher cannot serve: it only streams items, and has no backpressure."""
        returns = self._options.get("num_returns")
        streams_or_returns = returns in (None, "streaming") or not inspect.isgeneratorfunction(self._target.code)
        held_back = self._options.get("_generator_backpressure_num_objects") not in (None, -1)
        return streams_or_returns and returns != "dynamic" and not held_back

    def _name(self, request: Request) -> str:
        own = getattr(self._target.code, "__name__", "task")
        return self._options.get("name") or f"{own}[gpu_memory={request.text}]"

    def _with_choice(self, here: Session, request: Request, choice: Choice) -> Any:
        """The function as stock Ray takes it."""
        prepared = here.prepared.setdefault(self, {})
        if not (function := prepared.get((request, choice))):
            options = choice.options(request, self._options) | {"name": self._name(request)}
            function = prepared[request, choice] = self._target.on_gpus.options(**options)
        return function

    def _queue(self, here: Session, request: Request, call: tuple[Any, Any], inputs: list[Ref]) -> Any:
        function, prepared = here.stored(self._target.code), here.prepared.setdefault(self, {})
        if (request, None) not in prepared:
            kind = self._kind(request, function)
            prepared[request, None] = kind, cloudpickle.dumps(kind), inspect.signature(self._target.code)
        kind, pickled, signature = prepared[request, None]
        signature.bind(*call[0], **call[1])  # Ray raises this TypeError to the caller too.
        if kind.returns is None:
            method = here.dispatcher().stream.options(name=kind.name, num_returns="streaming")
        else:
            method = here.dispatcher().run.options(name=kind.name, num_returns=kind.returns)
        return method.remote(pickled, next(here.task_numbers), [sealed_call(*call)], [function, *inputs])

    def _kind(self, request: Request, function: Ref) -> Kind:
        returns: Any = self._options.get("num_returns")
        retries = self._options.get("max_retries")
        if returns is None:
            returns = "streaming" if inspect.isgeneratorfunction(self._target.code) else 1
        return Kind(
            function.hex(),
            self._name(request),
            request,
            cloudpickle.dumps(dict(self._options)),
            self._target.max_calls,
            int(os.environ.get("RAY_TASK_MAX_RETRIES", _RAY_MAX_RETRIES)) if retries is None else retries,
            None if returns == "streaming" else returns,
        )


def _end_of(result: Any) -> "Ref | None":
    """A ref that is ready once the task has ended."""
    if isinstance(result, ray.ObjectRefGenerator):
        return result.completed()
    return result[0] if isinstance(result, list) else result
