"""What the JSON and YAML readers share: the nesting limit, and the hook that bounds the memory of a long list."""

from collections.abc import Callable
from typing import Any, TypeAlias

MAX_DEPTH = 100
"""Code that walks a document recursively is safe at this depth, and real objects stay far below it."""

TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep, which is the limit; flatten them"

ITEMS = "items"

OnItem: TypeAlias = Callable[[Any, dict[str, Any]], Any]
"""Gives what to keep of an item as soon as it is read, in a document that is a list or that has `items`.

It is also given those of the document's fields that came before its items.
"""


def whole_item(item: Any, fields: dict[str, Any]) -> Any:
    return item
