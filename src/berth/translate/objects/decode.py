"""From JSON, or from a parsed manifest, to a typed object."""

import re
from typing import Any, TypeVar

import msgspec

from berth.formats.documents import as_typed_text
from berth.model.errors import BadInput, quoted, suggestion
from berth.translate.objects.core import Part
from berth.translate.objects.virtual_cluster import BorrowingSpec, GuaranteeSpec, SkuSpec, VirtualClusterSpec

_T = TypeVar("_T", bound=Part)


def from_json(data: bytes, kind: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.ValidationError:
        return from_document(msgspec.json.decode(data), kind)


def trimmed(data: bytes, kind: type[Part]) -> bytes:
    """Without what Berth does not read, which is most of a real node or pod."""
    try:
        return compact(msgspec.json.decode(data, type=kind))
    except msgspec.ValidationError:
        return data


def compact(item: Part) -> bytes:
    # A copy, since the encoder's own result keeps its spare room.
    return memoryview(msgspec.json.encode(item)).tobytes()


def from_document(document: Any, kind: type[_T]) -> _T:
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError:
        pass
    try:  # People type numbers for strings, and leave fields empty.
        return msgspec.convert(as_typed_text(document), kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadInput(_reworded(str(error))) from None


class UnknownField(BadInput):
    def __init__(self, path: str) -> None:
        super().__init__(f"{path} is a field that Berth does not know")
        self.path = path


def every_field(document: Any, kind: type[_T], where: str) -> _T:
    """As `from_document`, for a type that forbids unknown fields. `where` is the document's own path."""
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError:
        pass
    try:
        return msgspec.convert(as_typed_text(document), kind, strict=False)
    except msgspec.ValidationError as error:
        if unknown := re.fullmatch(r"Object contains unknown field `(.*?)`(?: - at `\$(.*)`)?", str(error), re.DOTALL):
            raise UnknownField(f"{where}{unknown[2] or ''}.{unknown[1][:80]}") from None
        raise BadInput(f"{where}: {_reworded(str(error))}") from None


_TYPE_WORDS = {
    "str": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "array": "a list",
    "object": "a mapping",
}


def _reworded(error: str) -> str:
    problem, _, path = error.partition(" - at `$.")
    field = path.rstrip("`").removesuffix("[...]")
    if types := re.fullmatch(r"Expected `(\w+)[^`]*`, got `(\w+)`", problem):
        wanted, found = (_TYPE_WORDS.get(name, name) for name in types.groups())
        problem = f"found {found}; write {wanted}"
    elif missing := re.fullmatch(r"Object missing required field `(\w+)`", problem):
        problem = f"{missing[1]} is missing; add it"
    elif unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        parts = (VirtualClusterSpec, GuaranteeSpec, SkuSpec, BorrowingSpec)
        known = [name for part in parts for name in part.__struct_encode_fields__ if name != unknown[1]]
        problem = f"{quoted(unknown[1])} is not a field here; {suggestion(unknown[1], known)}"
    return f"{field}: {problem}" if field else problem
