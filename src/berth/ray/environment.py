"""The `runtime_env` that tells a task or an actor its size, with the variables that a pod with a share has.

Frameworks read them once, often before the task's first line: to unpickle a JAX array is enough. Ray sets a
`runtime_env` before the worker starts, and reuses the worker only for the same one, so no task meets a pool of
another size.
"""

import json
import os
from collections.abc import Mapping
from typing import Any

import ray

from berth.model.quantity import MIB
from berth.model.shares import SIZE, share_variables
from berth.ray.request import Request

_JAX_UNSET = {"XLA_PYTHON_CLIENT_MEM_FRACTION": "", "XLA_CLIENT_MEM_FRACTION": ""}
"""JAX will not start if both have a value."""


def runtime_env_for(request: Request, card_mib: int, own: Mapping[str, Any] | None) -> dict[str, Any]:
    """Variables in the task's `own` stay as they are. Those of its job, its parent and its node are overridden."""
    return _with_defaults(own, _JAX_UNSET | share_variables(request.memory, [card_mib * MIB] * request.gpus))


def without_parents_size(own: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """For a task that has no `gpu_memory`. Ray hands a `runtime_env` down, and a variable in it cannot be unset."""
    if not (os.environ.get(SIZE) and ray.is_initialized()):
        return own
    context = ray.get_runtime_context()
    if not (context.runtime_env.get("env_vars") or {}).get(SIZE):
        return own
    of_job = context.worker.core_worker.get_job_config().runtime_env_info.serialized_runtime_env
    jobs = json.loads(of_job or "{}").get("env_vars") or {}
    # Ray replaces ${NAME} with the node's own value, or with nothing.
    variables = {name: jobs.get(name, f"${{{name}}}") for name in (*_JAX_UNSET, *share_variables(MIB, [MIB]))}
    return _with_defaults(own, variables)


def _with_defaults(own: Mapping[str, Any] | None, variables: dict[str, str]) -> dict[str, Any]:
    given = (own or {}).get("env_vars") or {}
    if not isinstance(given, Mapping):
        return dict(own or {})  # For Ray to refuse.
    if any(name in given for name in _JAX_UNSET):
        variables = variables | _JAX_UNSET
    return {**(own or {}), "env_vars": {**variables, **given}}
