"""One value in another scheduler's spelling, and the units in which it can be read."""

import math
import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import inspect

from berth.model.errors import BadInput, located, quoted
from berth.model.gang import PARTS_PER_GPU
from berth.model.quantity import MIB, parse_quantity, parse_size
from berth.translate.objects.core import Template
from berth.translate.workloads.spec.annotations import MAX_PODS, parse_types

_T = TypeVar("_T")
_MOST_MIB = 2**24
_DECIMAL = re.compile(r"[0-9]{0,12}\.?[0-9]{1,20}")


class Field(NamedTuple):
    where: str
    text: str

    def __bool__(self) -> bool:
        """An empty value is no value, which is what a template that was not filled in leaves."""
        return bool(self.text)

    def error(self, problem: str) -> BadInput:
        return BadInput(f"{self.where}: {quoted(self.text)} {problem}")

    def name(self) -> str:
        if len(self.text) > 253 or not self.text.isprintable():
            raise self.error("is not a name; use 1 to 253 printable characters")
        return self.text

    def number(self, least: int = 1, most: int = MAX_PODS) -> int:
        if not re.fullmatch(r"-?[0-9]{1,12}", self.text) or not least <= int(self.text) <= most:
            raise self.error(f"will not do; write a whole number from {least} to {most}")
        return int(self.text)

    def mib(self) -> int:
        """Bytes, from a field that counts MiB. A size with a unit of its own is converted."""
        with located(self.where):
            if _DECIMAL.fullmatch(self.text):
                size = math.ceil(Fraction(self.text) * MIB)
            elif re.fullmatch(r"[0-9.]+(k|Ki|[eE][0-9]+)", self.text):  # The API server stores 3000 as 3k.
                size = parse_quantity("count", self.text) * MIB
            elif re.search("[A-Za-z]$", self.text):
                return parse_size(self.text)
            else:
                size = 0
        if not MIB <= size <= _MOST_MIB * MIB:
            raise self.error(f"will not do; this counts MiB, from 1 to {_MOST_MIB}, or takes a unit, as in 16Gi")
        return size

    def part(self, whole: int) -> int:
        """In the engine's parts of a card, from a number that is `whole` for all of it."""
        part = math.floor(Fraction(self.text) * PARTS_PER_GPU / whole) if _DECIMAL.fullmatch(self.text) else 0
        if not PARTS_PER_GPU // 1000 <= part <= PARTS_PER_GPU:
            raise self.error(f"will not do; write a number from {whole / 1000:g} to {whole}")
        return part

    def json(self, kind: type[_T], example: str) -> _T:
        try:
            return msgspec.json.decode(self.text, type=kind, strict=False)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise self.error(f"is not JSON like {example}: {error}") from None

    def types(self) -> tuple[str, ...]:
        with located(self.where):
            return parse_types(self.text)


def group_fields(name: str) -> Callable[[str, object], Field]:
    """Makes the fields of one PodGroup's spec."""
    return lambda key, value: Field(f"PodGroup {name}: spec.{key}", str(value))


def unread_fields(document: Any, kind: type) -> Iterator[str]:
    """The paths of the fields that `kind` lacks. One that is very like a field that it has is a mistake."""
    return _unread(document, _layout(kind), "")


@cache
def _layout(kind: type) -> inspect.Type:
    return inspect.type_info(kind)


def _unread(value: Any, layout: inspect.Type, path: str) -> Iterator[str]:
    match layout, value:
        case inspect.UnionType(), _:
            for each in layout.types:
                yield from _unread(value, each, path)
        case inspect.ListType(), list():
            for position, item in enumerate(value):
                yield from _unread(item, layout.item_type, f"{path}[{position}]")
        case inspect.DictType(), dict():
            for key, item in value.items():
                yield from _unread(item, layout.value_type, f"{path}.{key}")
        case inspect.StructType(), dict() if layout.cls is not Template:  # That has checks of its own.
            known = {field.encode_name: field.type for field in layout.fields}
            for key, item in value.items():
                inner = f"{path}.{key}" if path else key
                if key in known:
                    yield from _unread(item, known[key], inner)
                elif meant := get_close_matches(key[:80], known, n=1, cutoff=0.88):
                    raise BadInput(f"{quoted(inner)} is not a field; did you mean {meant[0]!r}?")
                else:
                    yield inner
