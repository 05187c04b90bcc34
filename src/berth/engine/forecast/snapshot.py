"""A copy of the engine that shares nothing with it but immutable values.

`copy.deepcopy` will not do. It would leave closures bound to the original, and would copy every value too, which on
a large cluster stops the scheduler for seconds.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from fractions import Fraction
from functools import lru_cache, partial
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, NoneType
from typing import Any

import numpy as np

from berth.engine.devices.free_resources import FreeDevices, FreeResources
from berth.engine.engine import Engine
from berth.engine.scoring.fragmentation import FragmentationScore
from berth.engine.state.assignment import Assignment
from berth.engine.state.node_filter import NodeFilter
from berth.engine.state.topology_tree import Tree

_PLAIN = str, int, float, bool, bytes, NoneType, Fraction, frozenset, type, BuiltinFunctionType
_VALUES = Assignment, FreeResources, FreeDevices
_MEMOS = FragmentationScore, NodeFilter, Tree
"""They change only by remembering the results of pure functions."""


@contextmanager
def snapshot(engine: Engine) -> Iterator[Engine]:
    """The copy is taken apart at the end.

    Its parts refer to one another, so it would otherwise stay until a full garbage collection. In a large process
    those are so rare that copies pile up.
    """
    parts: list[object] = []
    copied = _Copier(parts).copy(engine)
    try:
        yield copied
    finally:
        for part in parts:
            vars(part).clear()


class _Copier:
    def __init__(self, parts: list[object]) -> None:
        self._shared: set[type] = {*_PLAIN, *_VALUES, *_MEMOS}
        self._copies: dict[int, Any] = {}
        self._parts = parts
        """Gains each of the engine's own objects that is made."""

    def copy(self, item: Any) -> Any:
        kind, shared, copy = type(item), self._shared, self.copy
        new: Any
        if kind in shared:
            return item
        if (known := self._copies.get(id(item))) is not None:
            return known
        # Whatever is mutable is noted before it is filled, since it may lead back to itself.
        if kind is dict or kind is Counter or kind is defaultdict:
            new = self._copies[id(item)] = defaultdict(item.default_factory) if kind is defaultdict else kind()
            for key, value in item.items():
                new[key if type(key) in shared else copy(key)] = value if type(value) in shared else copy(value)
        elif kind is list or kind is deque or kind is set:
            new = self._copies[id(item)] = kind()
            (new.update if kind is set else new.extend)([e if type(e) in shared else copy(e) for e in item])
        elif kind.__module__.startswith("berth.model") or isinstance(item, Enum | np.generic):
            shared.add(kind)
            return item
        elif isinstance(item, tuple):
            if shared.issuperset(map(type, item)):
                return item
            new = self._copies[id(item)] = tuple.__new__(kind, map(copy, item))
        elif kind.__module__.startswith("berth.engine"):
            new = self._copies[id(item)] = object.__new__(kind)
            self._parts.append(new)
            vars(new).update({name: copy(value) for name, value in vars(item).items()})
        else:
            new = self._copies[id(item)] = self._other(item)
        return new

    def _other(self, item: Any) -> Any:
        match item:
            case np.ndarray():
                return item.copy()
            case MethodType():
                return MethodType(item.__func__, self.copy(item.__self__))
            case partial():
                return partial(self.copy(item.func), *self.copy(item.args), **self.copy(item.keywords))
            case FunctionType():
                cells = tuple(CellType(self.copy(each.cell_contents)) for each in item.__closure__ or ())
                return FunctionType(item.__code__, item.__globals__, None, self.copy(item.__defaults__), cells)
        if hasattr(item, "cache_parameters"):
            return lru_cache(**item.cache_parameters())(self.copy(item.__wrapped__))
        raise TypeError(f"the engine's state has a {type(item).__name__}, which a snapshot cannot copy")
