"""The Kubernetes objects in a text, whether it is YAML or JSON and however they are bundled."""

import re
from collections.abc import Iterator
from typing import Any

from berth.formats.json_reader import looks_like_json, read_json
from berth.formats.yaml_reader import read_yaml
from berth.model.errors import BadInput, quoted

# Invalid JSON is retried as YAML only up to this size. A damaged dump of a cluster would take minutes.
_HAND_WRITTEN_LENGTH = 2**20

_MARKDOWN_FENCE = re.compile(r"^```\w*[ \t]*$", re.MULTILINE)
_SIGNIFICANT_SPACE = re.compile(r"^[- \xa0]+|:[ \xa0]+", re.MULTILINE)

# In these an empty value means the empty string: `node-role.kubernetes.io/worker:` is a label.
_TEXT_MAPS = frozenset({"labels", "annotations", "nodeSelector", "matchLabels"})

# kubectl reads YAML 1.1, which has more words for true and false.
_FLAGS = frozenset({"hostNetwork", "unschedulable", "globalDefault", "suspend"})
_FLAG_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def read_documents(text: str) -> Iterator[dict[str, Any]]:
    """Each object in order, with lists unpacked. Every one has a `kind` that is text.

    YAML scalars arrive as text and JSON keeps its types. Objects may share parts, so change none.
    """
    for where, value in _top_level_values(without_paste_marks(text)):
        yield from _objects(value, where, {})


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


def _top_level_values(text: str) -> list[tuple[str, Any]]:
    if not looks_like_json(text):
        return _yaml_documents(text)
    try:
        return [(f"document {number}", value) for number, value in enumerate(read_json(text), 1)]
    except BadInput as json_error:
        if "\n---" in text:  # YAML documents may follow the JSON ones
            return _yaml_documents(text)
        if len(text) > _HAND_WRITTEN_LENGTH:
            raise
        try:
            return _yaml_documents(text)
        except BadInput:
            raise json_error from None


def _yaml_documents(text: str) -> list[tuple[str, Any]]:
    documents = enumerate(read_yaml(text), 1)
    return [(f"document {number} (line {line})", value) for number, (line, value) in documents]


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
    if missing := {field: default for field, default in implied.items() if not value.get(field)}:
        value = value | missing
    kind = _kind(value, where)
    if kind == "List" or (kind.endswith("List") and "items" in value):
        items = value.get("items")
        if not isinstance(items, list | None):
            raise BadInput(f"{where}: items must be a list; start each item with '- '")
        yield from _objects(items, where, _implied_by(kind, value.get("apiVersion")))
    else:
        yield value


def _kind(value: dict[str, Any], where: str) -> str:
    kind = value.get("kind")
    if kind and isinstance(kind, str):
        return kind
    if "items" in value:
        # kubectl prints a List's kind after its items.
        raise BadInput(f"{where} has items but no kind; if it was not cut short, add `kind: List`")
    raise BadInput(f"{where} has no kind; add one, such as `kind: Pod`, or leave the document out")


def _implied_by(list_kind: str, api_version: Any) -> dict[str, Any]:
    if list_kind == "List":
        return {}
    implied = {"kind": list_kind.removesuffix("List")}
    return implied | {"apiVersion": api_version} if api_version else implied
