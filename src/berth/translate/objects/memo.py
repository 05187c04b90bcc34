"""A cache for functions of decoded objects, which cannot be hashed. The pods of one template all give the same."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, ParamSpec, TypeVar

import msgspec

_P = ParamSpec("_P")
_T = TypeVar("_T")

_LONGEST_KEY = 2**13
"""The cache outlives its objects, so it takes no large ones."""


def cached_by(key: Callable[..., object]) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]:
    """`key` takes the function's arguments, and gives all that it reads of them. Results are shared, so change none."""

    def decorate(function: Callable[_P, _T]) -> Callable[_P, _T]:
        slot_of: Callable[[bytes], list[Any]] = lru_cache(maxsize=1024)(lambda _: [])

        @wraps(function)
        def cached(*args: _P.args, **kwargs: _P.kwargs) -> _T:
            encoded = msgspec.json.encode(key(*args, **kwargs))
            slot: list[_T] = slot_of(encoded) if len(encoded) <= _LONGEST_KEY else []
            if not slot:
                slot.append(function(*args, **kwargs))
            return slot[0]

        return cached

    return decorate
