"""The `runtime_env` that tells a task or an actor its size, with the variables that a pod with a share has.

Frameworks read them once, often before the task's first line: to unpickle a JAX array is enough. Ray sets a
`runtime_env` before the worker starts, and reuses the worker only for the same one, so no task meets a pool of
another size.
"""

from collections.abc import Mapping
from typing import Any

from berth.model.quantity import MIB
from berth.model.shares import share_variables
from berth.ray.request import Request

_JAX_NAMES = "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"
"""JAX will not start if both have a value."""


def runtime_env_for(request: Request, card_mib: int, own: Mapping[str, Any] | None) -> dict[str, Any]:
    """Variables in the task's `own` stay as they are. Those of its job, its parent and its node are overridden."""
    given = (own or {}).get("env_vars") or {}
    if not isinstance(given, Mapping):
        return dict(own or {})  # For Ray to refuse.
    unset = dict.fromkeys(_JAX_NAMES, "")
    variables = unset | share_variables(request.memory, [card_mib * MIB] * request.gpus)
    if any(name in given for name in _JAX_NAMES):
        variables |= unset
    return {**(own or {}), "env_vars": {**variables, **given}}
