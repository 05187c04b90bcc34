"""JSON text to plain values, an item at a time, so that a dump of a whole cluster is never in memory.

msgspec parses each item and each field. Only the punctuation between those is read here.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from berth.formats.limits import ITEMS, MAX_DEPTH, TOO_DEEP, OnItem
from berth.formats.window import Window
from berth.model.errors import BadInput

# YAML's flow style also opens with a bracket, but seldom quotes its first key.
_OPENING = re.compile(r'(?:\s|---|#.*|//.*)*+[\[{](?:[\s\[{]|//.*)*+["\]}]')
_SPACE = re.compile(rb"(?:\s++|(?:#|//).*+)*+")
_SPACE_OR_SEPARATOR = re.compile(rb"(?:\s++|(?:#|//).*+|^---|^\.\.\.)*+", re.MULTILINE)
# A JSON string cannot span lines, so this can never be part of one.
_COMMENT_LINE = re.compile(rb"(?<=\n)[ \t]*(?:#|//).*")
_FAULT = re.compile(r"JSON is malformed: (?P<problem>.*) \(byte (?P<offset>\d+)\)")
_TRAILING = "trailing characters"

_HAND_WRITTEN_BYTES = 2**20
"""This much of a document stays in the window, so that it can be tried as YAML. A damaged dump would take minutes."""

_LONGEST_TOKEN = 16
"""A fault this near the end of the window may only be a number, a word or an escape that continues beyond it."""

_skipper, _decoder = msgspec.json.Decoder(msgspec.Raw), msgspec.json.Decoder()


class NotJson(BadInput):
    """A fault in the text, rather than in reading it."""


def looks_like_json(text: str) -> bool:
    return _OPENING.match(text) is not None


class JsonReader:
    def __init__(self, window: Window, on_item: OnItem) -> None:
        self._window, self._on_item = window, on_item
        self._at = self._document_start = 0
        self._blanked: list[tuple[int, bytes]] = []
        """The offsets and text of the lines that were taken for comments. As YAML, they may be part of a value."""

    def documents(self) -> Iterator[Any]:
        """Each top-level value, whether white space or `---` separates them."""
        while opening := self._peek(_SPACE_OR_SEPARATOR):
            yield self._items({}, 0) if opening == b"[" else self._fields()
            self._document_start = self._at

    def unread(self) -> Iterator[str] | None:
        """After a fault, the text from the start of its document on. None if that is too far back."""
        window = self._window
        if not self._is_near_start():
            return None
        data = bytearray(window.data)
        for offset, line in self._blanked:
            if (at := offset - window.start) >= 0:
                data[at : at + len(line)] = line
        window.data = bytes(data)
        return window.rest(self._document_start)

    def _fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for _ in self._members(b"{", b"}"):
            if self._peek() != b'"':
                raise self._fault("expected a key in double quotes", self._at)
            key = self._value(1)
            self._take(b":")
            fields[key] = self._items(fields, 1) if key == ITEMS and self._peek() == b"[" else self._value(1)
        return fields

    def _items(self, fields: dict[str, Any], depth: int) -> list[Any]:
        return [self._on_item(self._value(depth + 1), fields) for _ in self._members(b"[", b"]")]

    def _members(self, opening: bytes, closing: bytes) -> Iterator[None]:
        """Pauses before each member of an object or an array, for the caller to read it."""
        self._take(opening)
        if self._peek() == closing:
            self._take(closing)
            return
        yield
        while self._take(b",", closing) == b",":
            yield

    def _value(self, depth: int) -> Any:
        """The next value, which is inside `depth` collections."""
        self._peek()
        try:
            data = self._extent()
            value = _decoder.decode(data)
        except RecursionError:
            raise NotJson(TOO_DEEP) from None
        except msgspec.DecodeError as error:
            raise self._explain(str(error)) from None
        _check_depth(value, depth)
        self._at += len(data)
        return value

    def _extent(self) -> memoryview:
        """The text of the next value. msgspec tells where it ends by objecting to what follows it."""
        while True:
            data = self._window.since(self._at)
            problem, offset = _first_fault(data)
            if problem not in ("", _TRAILING) and self._blank_comments():
                continue
            if offset + _LONGEST_TOKEN < len(data) or not self._advance():
                return data[:offset] if problem == _TRAILING else data

    def _blank_comments(self) -> bool:
        """Blanked rather than removed, so that a fault is still reported where it is. Returns whether there was one."""
        window = self._window
        # YAML documents may follow, and in those such a line can be part of a value.
        own, separator, later = bytes(window.since(self._at)).partition(b"\n---")

        def blank(comment: re.Match[bytes]) -> bytes:
            self._blanked.append((self._at + comment.start(), comment[0]))
            return b" " * len(comment[0])

        blanked, count = _COMMENT_LINE.subn(blank, own)
        window.data = window.data[: self._at - window.start] + blanked + separator + later
        return count > 0

    def _peek(self, skipped: re.Pattern[bytes] = _SPACE) -> bytes:
        """Move to the next character that counts, and return it. It is empty at the end of the text."""
        window = self._window
        while True:
            found = skipped.match(window.data, self._at - window.start)
            position = found.end() if found else 0
            if position < len(window.data) or not self._advance():
                self._at = window.start + position
                return window.data[position : position + 1]

    def _take(self, *expected: bytes) -> bytes:
        if (found := self._peek()) not in expected:
            raise self._fault("expected " + " or ".join(repr(each.decode()) for each in expected), self._at)
        self._at += 1
        return found

    def _advance(self) -> bool:
        keep_from = self._document_start if self._is_near_start() else self._at
        self._blanked = [each for each in self._blanked if each[0] >= keep_from]
        return self._window.advance(keep_from)

    def _is_near_start(self) -> bool:
        return self._at <= self._document_start + _HAND_WRITTEN_BYTES

    def _explain(self, message: str) -> NotJson:
        if fault := _FAULT.match(message):
            return self._fault(fault["problem"], self._at + int(fault["offset"]))
        if "truncated" in message:
            return self._cut_short()
        return NotJson(f"{self._window.place(self._at)}: not valid JSON ({message}); correct that value")

    def _fault(self, problem: str, offset: int) -> NotJson:
        if offset >= self._window.end:
            return self._cut_short()
        place = self._window.place(offset)
        return NotJson(f"{place}: not valid JSON ({problem}); check the commas, quotes and brackets there")

    def _cut_short(self) -> NotJson:
        place = self._window.place(self._window.start + len(self._window.data.rstrip()))
        return NotJson(f"{place}: the JSON stops before its brackets are closed; close them, or export it again")


def _first_fault(data: memoryview) -> tuple[str, int]:
    """What stops `data` from being one value, and where. If it is one, or is cut short, that is at its end."""
    try:
        _skipper.decode(data)
    except msgspec.DecodeError as error:
        if fault := _FAULT.match(str(error)):
            # It counts the first of the trailing characters as read.
            return fault["problem"], int(fault["offset"]) - (fault["problem"] == _TRAILING)
    return "", len(data)


def _check_depth(value: Any, depth: int) -> None:
    level: list[Any] = [[value]]
    for _ in range(depth, MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise NotJson(TOO_DEEP)
