"""YAML text to plain values, with every scalar kept as it was typed.

PyYAML's own loaders would read the name `007` as 7 and the label `no` as false, drop the first of two equal
keys in silence, and overflow the C stack on deep nesting. So values are built here from the parser's events.
"""

from collections.abc import Iterator
from sys import intern
from typing import Any, NamedTuple

import yaml
from yaml import (
    AliasEvent,
    DocumentStartEvent,
    MappingEndEvent,
    MappingStartEvent,
    ScalarEvent,
    SequenceEndEvent,
    SequenceStartEvent,
)
from yaml.reader import ReaderError

from berth.formats.limits import ITEMS, MAX_DEPTH, TOO_DEEP, OnItem, whole_item
from berth.formats.window import Text, Window
from berth.model.errors import BadInput, quoted

MAX_ALIASED_VALUES = 5_000_000
"""What all the aliases of one text may expand to: enough for 5,000 nodes that share 1,000 values each."""

_CHARACTERS_A_VALUE = 100
"""A long text counts as many values, since what reads it may copy it for each alias."""

_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_NULL_TAG = "tag:yaml.org,2002:null"
_MERGE_KEY = "<<"

_LOOKAHEAD_BYTES = 2**17
"""The parser reads less than this beyond a fault that it reports."""


def read_yaml(text: Text, on_item: OnItem = whole_item) -> Iterator[tuple[int, Any]]:
    """Each document with the line it starts on. An alias shares its anchor's value, so change none."""
    window = Window(text)
    try:
        yield from _Builder(iter(yaml.CSafeLoader(_Stream(window)).get_event, None), on_item).documents()
    except yaml.MarkedYAMLError as error:
        raise BadInput(_explain(error, window)) from None
    except ReaderError as error:
        place = window.place(error.position)
        raise BadInput(f"{place}: YAML does not allow this control character; delete it") from None


class _Stream:
    """A window, as the file that the parser reads."""

    def __init__(self, window: Window) -> None:
        self._window, self._at = window, 0

    def read(self, size: int = 2**14) -> bytes:
        if self._at == self._window.end:
            self._window.advance(self._at - _LOOKAHEAD_BYTES)
        data = bytes(self._window.since(self._at)[:size])
        self._at += len(data)
        return data


class _Anchored(NamedTuple):
    value: Any
    size: int
    height: int


class _Builder:
    def __init__(self, events: Iterator[Any], on_item: OnItem) -> None:
        self._events, self._on_item = events, on_item
        self._anchors: dict[str, _Anchored] = {}
        # These three count as if every alias had been written out in full.
        self._values = 0
        self._aliased_values = 0
        self._deepest = 0

    def documents(self) -> Iterator[tuple[int, Any]]:
        for event in self._events:
            if type(event) is DocumentStartEvent:
                self._anchors.clear()
                root = next(self._events)
                yield root.start_mark.line + 1, self._value_or_items(root, 0, {})

    def _value_or_items(self, event: Any, depth: int, fields: dict[str, Any]) -> Any:
        """As `_value`, but a list's items go through the hook. Not if it has an anchor: an alias needs them whole."""
        if type(event) is not SequenceStartEvent or event.anchor is not None:
            return self._value(event, depth)
        return [self._on_item(item, fields) for item in self._sequence(depth + 1)]

    def _value(self, event: Any, depth: int) -> Any:
        """The value that starts with this event, inside `depth` collections."""
        if type(event) is AliasEvent:
            return self._alias(event, depth)
        if event.anchor is None:
            return self._written(event, depth)
        values_before, deepest_before = self._values, self._deepest
        self._deepest = depth
        value = self._written(event, depth)
        self._anchors[event.anchor] = _Anchored(value, self._values - values_before, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _written(self, event: Any, depth: int) -> Any:
        self._values += 1
        if type(event) is ScalarEvent:
            self._values += len(event.value) // _CHARACTERS_A_VALUE
            is_plain = event.implicit[0]
            return None if event.value in _NULLS and (is_plain or event.tag == _NULL_TAG) else event.value
        self._reach(depth + 1, event)
        return self._mapping(depth + 1) if type(event) is MappingStartEvent else [*self._sequence(depth + 1)]

    def _alias(self, event: Any, depth: int) -> Any:
        # An anchor is known only once its value is complete, which rules out cycles.
        if (anchored := self._anchors.get(event.anchor)) is None:
            raise _refusal(
                event,
                f"the alias {quoted('*' + event.anchor)} has no anchor before it, or is inside its own; "
                "define the anchor earlier in the same document, or quote the value",
            )
        self._values += anchored.size
        self._aliased_values += anchored.size
        if self._aliased_values > MAX_ALIASED_VALUES:
            raise _refusal(
                event,
                f"aliases expand to more than {MAX_ALIASED_VALUES:,} values, which is the limit; "
                "use fewer aliases, or split the file",
            )
        self._reach(depth + anchored.height, event)
        return anchored.value

    def _reach(self, depth: int, event: Any) -> None:
        if depth > self._deepest:
            if depth > MAX_DEPTH:
                raise _refusal(event, TOO_DEEP)
            self._deepest = depth

    def _sequence(self, depth: int) -> Iterator[Any]:
        while type(event := next(self._events)) is not SequenceEndEvent:
            yield self._value(event, depth)

    def _mapping(self, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        while type(event := next(self._events)) is not MappingEndEvent:
            key = self._key(event, depth)
            if key in mapping:
                raise _refusal(
                    event,
                    f"the key {quoted(key)} appears twice in one mapping; "
                    "remove one, or put a line with --- between two objects",
                )
            if depth == 1 and key == ITEMS:
                value = self._value_or_items(next(self._events), depth, mapping)
            else:
                value = self._value(next(self._events), depth)
            if key == _MERGE_KEY and type(event) is ScalarEvent and event.implicit[0]:
                merged |= _merge(value, event)
            else:
                mapping[key] = value
        return merged | mapping if merged else mapping

    def _key(self, event: Any, depth: int) -> str:
        if type(event) is ScalarEvent and event.anchor is None:  # nearly every key, so it is worth a short cut
            self._values += 1
            return intern(event.value)
        key = self._value(event, depth)
        if type(event) is ScalarEvent:
            key = event.value  # as a key, even `null` is text
        if not isinstance(key, str):
            raise _refusal(event, "a key must be text; if this is a {{ template }}, render it first")
        return key


def _merge(sources: Any, event: Any) -> dict[str, Any]:
    """What a `<<` key brings in. Of several mappings, the earlier wins."""
    merged: dict[str, Any] = {}
    for source in reversed(sources) if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise _refusal(event, "<< merges only mappings; give it the alias of one, or a list of those")
        merged |= source
    return merged


def _place(mark: Any) -> str:
    return f"line {mark.line + 1}, column {mark.column + 1}"


def _refusal(event: Any, message: str) -> BadInput:
    return BadInput(f"{_place(event.start_mark)}: {message}")


def _explain(error: Any, window: Window) -> str:
    mark = error.problem_mark
    if "nesting depth" in error.problem:  # the parser looks ahead, and can meet a limit of its own first
        return f"{_place(mark)}: {TOO_DEEP}"
    if window.line(mark.line)[mark.column : mark.column + 1] == "\t":
        return f"{_place(mark)}: YAML does not allow a tab here; indent with spaces"
    start = f", in what starts on line {error.context_mark.line + 1}" if error.context_mark else ""
    return f"{_place(mark)}: not valid YAML ({error.problem}{start}); check the indentation and the quotes"
