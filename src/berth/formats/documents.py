"""The Kubernetes objects in a text, whether it is YAML or JSON and however they are bundled."""

import re
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from berth.formats.json_reader import JsonReader, NotJson, looks_like_json
from berth.formats.limits import OnItem
from berth.formats.window import Text, Window, peek
from berth.formats.yaml_reader import read_yaml
from berth.model.errors import BadInput, quoted

Trim: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]

_MARKDOWN_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
_SIGNIFICANT_SPACE = re.compile(r"^[- \xa0]+|:[ \xa0]+", re.MULTILINE)

# In these an empty value means the empty string: `node-role.kubernetes.io/worker:` is a label.
_TEXT_MAPS = frozenset({"labels", "annotations", "nodeSelector", "matchLabels"})

# kubectl reads YAML 1.1, which has more words for true and false.
_FLAGS = frozenset({"hostNetwork", "unschedulable", "globalDefault", "suspend"})
_FLAG_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def read_documents(text: Text, trim: Trim = lambda document: document) -> Iterator[dict[str, Any]]:
    """Each object in order, with lists unpacked. Every one has a `kind` that is text.

    YAML scalars arrive as text and JSON keeps its types. Objects may share parts, so change none.
    `trim` gives what to keep of an object as soon as it is parsed. Those in a list within a list are kept whole.
    """

    def on_item(value: Any, fields: dict[str, Any]) -> Any:
        if not isinstance(value, dict):
            return value
        value = _with_implied(value, _implied_by(str(fields.get("kind")), fields.get("apiVersion")))
        return trim(value) if isinstance(value.get("kind"), str) and not _is_list(value) else value

    _, pieces = peek(text)
    for number, (line, value) in enumerate(_top_level_values(map(without_paste_marks, pieces), on_item), 1):
        yield from _objects(on_item(value, {}), f"document {number}" + (f" (line {line})" if line else ""), {})


def as_typed_text(value: Any) -> Any:
    """A copy with numbers and booleans as text and without nulls, which Kubernetes reads as absent."""
    match value:
        case str():
            return value
        case dict():
            return {key: _field_as_text(key, item) for key, item in value.items() if item is not None}
        case list():
            return [as_typed_text(item) for item in value if item is not None]
        case bool():
            return "true" if value else "false"
        case float() if value.is_integer():
            return str(int(value))
        case int() | float():
            return str(value)
    return value


def _field_as_text(key: str, value: Any) -> Any:
    if key in _TEXT_MAPS and isinstance(value, dict):
        return {name: "" if item is None else as_typed_text(item) for name, item in value.items()}
    if key in _FLAGS and isinstance(value, str):
        return _FLAG_WORDS.get(value.lower(), value)
    return as_typed_text(value)


def without_paste_marks(text: str) -> str:
    """The text without what `cat` and copying from a web page leave in it. Lines keep their numbers."""
    text = text.replace("\ufeff", "")
    if "```" in text:
        text = _MARKDOWN_FENCE.sub("---", text)
    if "\xa0" in text:
        # YAML would take an indent of non-breaking spaces for part of the key, and move the field.
        text = _SIGNIFICANT_SPACE.sub(lambda space: space[0].replace("\xa0", " "), text)
    return text


def _top_level_values(text: Text, on_item: OnItem) -> Iterator[tuple[int | None, Any]]:
    """Each with its line, if it is YAML."""
    first, pieces = peek(text)
    if not looks_like_json(first):
        yield from read_yaml(pieces, on_item)
        return
    reader = JsonReader(window := Window(pieces), on_item)
    try:
        yield from ((None, value) for value in reader.documents())
    except NotJson as json_error:
        # It may be YAML's flow style, which allows more than JSON, or YAML documents may follow the JSON ones.
        if (rest := reader.unread()) is None:
            raise
        try:
            yield from read_yaml(rest, on_item)
        except BadInput as yaml_error:
            raise (yaml_error if b"\n---" in window.data else json_error) from None


def _objects(value: Any, where: str, implied: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The objects in a value. `implied` has the fields that the items of a typed list may leave out."""
    if value is None:
        return
    if isinstance(value, list):
        for number, item in enumerate(value, 1):
            yield from _objects(item, f"{where}, item {number}", implied)
        return
    if not isinstance(value, dict):
        raise BadInput(
            f"{where} is just {quoted(str(value))}, not a Kubernetes object; "
            "give YAML or JSON with apiVersion, kind and metadata, as `kubectl get -o yaml` prints"
        )
    value = _with_implied(value, implied)
    kind = _kind(value, where)
    if _is_list(value):
        items = value.get("items")
        if not isinstance(items, list | None):
            raise BadInput(f"{where}: items must be a list; start each item with '- '")
        yield from _objects(items, where, _implied_by(kind, value.get("apiVersion")))
    else:
        yield value


def _is_list(value: dict[str, Any]) -> bool:
    return bool(value["kind"] == "List" or (value["kind"].endswith("List") and "items" in value))


def _with_implied(value: dict[str, Any], implied: dict[str, Any]) -> dict[str, Any]:
    missing = {field: default for field, default in implied.items() if not value.get(field)}
    return value | missing if missing else value


def _kind(value: dict[str, Any], where: str) -> str:
    kind = value.get("kind")
    if kind and isinstance(kind, str):
        return kind
    if "items" in value:
        # kubectl prints a List's kind after its items.
        raise BadInput(f"{where} has items but no kind; if it was not cut short, add `kind: List`")
    raise BadInput(f"{where} has no kind; add one, such as `kind: Pod`, or leave the document out")


def _implied_by(list_kind: str, api_version: Any) -> dict[str, Any]:
    if list_kind == "List" or not list_kind.endswith("List"):
        return {}
    implied = {"kind": list_kind.removesuffix("List")}
    return implied | {"apiVersion": api_version} if api_version else implied
