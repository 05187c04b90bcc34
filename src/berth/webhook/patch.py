"""Turns a change to a parsed object into a JSON patch for the original, which has more fields than Berth parses."""

from collections.abc import Iterator
from typing import Any

import msgspec

from berth.translate.objects.core import Object

Operation = dict[str, Any]


def json_patch(document: object, before: Object, after: Object) -> list[Operation]:
    """`before` was read from `document`."""
    return list(_changes("", document, msgspec.to_builtins(before), msgspec.to_builtins(after)))


def _changes(path: str, document: Any, before: Any, after: Any) -> Iterator[Operation]:
    if before == after:
        return
    match document, before, after:
        case dict(), dict(), dict():
            for key in before | after:
                inner = f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
                if key not in after:
                    yield {"op": "remove", "path": inner}
                elif key in document:
                    yield from _changes(inner, document[key], before.get(key), after[key])
                elif after[key] != before.get(key):
                    yield {"op": "add", "path": inner, "value": _without_blanks(after[key])}
        case list(), list(), list() if len(document) == len(before) <= len(after):
            for position, versions in enumerate(zip(document, before, after, strict=False)):
                yield from _changes(f"{path}/{position}", *versions)
            for item in after[len(before) :]:
                yield {"op": "add", "path": f"{path}/-", "value": _without_blanks(item)}
        case _:
            yield {"op": "replace", "path": path, "value": _without_blanks(after)}


def _without_blanks(value: Any) -> Any:
    """The schema has an empty default wherever Kubernetes leaves a field out."""
    match value:
        case dict():
            return {key: _without_blanks(item) for key, item in value.items() if item not in (None, "", [], {})}
        case list():
            return [_without_blanks(item) for item in value]
    return value
