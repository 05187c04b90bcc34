"""Keeps users' text from acting on a terminal: from moving its cursor, setting its title or reversing a line."""

import re
from typing import Any, TextIO

_BIDI = r"\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
_ABOVE_ASCII_CONTROLS = rf"\x7f-\x9f\u2028\u2029{_BIDI}"
_CONTROLS = re.compile(rf"[\x00-\x1f{_ABOVE_ASCII_CONTROLS}]")
_CONTROLS_BUT_LAYOUT = re.compile(rf"[\x00-\x08\x0b-\x1f{_ABOVE_ASCII_CONTROLS}]")
_LEFT_RAW_BY_JSON = re.compile(f"[{_ABOVE_ASCII_CONTROLS}]")


def escaped(text: str) -> str:
    """Newlines and tabs stay."""
    return _CONTROLS_BUT_LAYOUT.sub(_as_in_python, text)


def on_one_line(text: str) -> str:
    return _CONTROLS.sub(_as_in_python, text)


def escaped_json(document: bytes) -> bytes:
    """It parses to the same value."""
    if document.isascii() and b"\x7f" not in document:
        return document
    return _LEFT_RAW_BY_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", document.decode()).encode()


class EscapingStream:
    """Stands in for standard output or error. What is written to its `buffer`, or to `raw`, is left as it is."""

    def __init__(self, raw: TextIO) -> None:
        self.raw = raw

    def write(self, text: str) -> int:
        self.raw.write(escaped(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.raw, name)


def _as_in_python(found: re.Match[str]) -> str:
    return found[0].encode("unicode_escape").decode()
