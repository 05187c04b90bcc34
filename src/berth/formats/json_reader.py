"""JSON text to plain values, quickly enough for a dump of a whole cluster."""

import re
from typing import Any

import msgspec

from berth.formats.limits import MAX_DEPTH, TOO_DEEP, place_of_byte
from berth.model.errors import BadInput

# YAML's flow style also opens with a bracket, but seldom quotes its first key.
_OPENING = re.compile(r'(?:\s|---|#.*|//.*)*+[\[{](?:[\s\[{]|//.*)*+["\]}]')
# A JSON string cannot span lines, so these can never be part of one.
_SEPARATOR_OR_COMMENT = re.compile(r"^(?:---|\.\.\.|[ \t]*(?:#|//).*)", re.MULTILINE)
_FAULT = re.compile(r"JSON is malformed: (?P<problem>.*) \(byte (?P<offset>\d+)\)")

_decoder = msgspec.json.Decoder()


def looks_like_json(text: str) -> bool:
    return _OPENING.match(text) is not None


def read_json(text: str) -> list[Any]:
    """Each top-level value, whether white space or `---` separates them."""
    try:
        values = _decode(text)
    except RecursionError:
        raise BadInput(TOO_DEEP) from None
    _check_depth(values)
    return values


def _decode(text: str) -> list[Any]:
    try:
        return _decoder.decode_lines(text)
    except msgspec.DecodeError:
        # Blanked rather than removed, so that a fault is still reported where it is.
        text = _SEPARATOR_OR_COMMENT.sub(lambda match: " " * len(match[0]), text)
    try:
        return _decoder.decode_lines(text)
    except msgspec.DecodeError as error:
        raise BadInput(_explain(str(error), text)) from None


def _explain(message: str, text: str) -> str:
    if fault := _FAULT.match(message):
        place = place_of_byte(text, int(fault["offset"]))
        return f"{place}: not valid JSON ({fault['problem']}); check the commas, quotes and brackets there"
    if "truncated" in message:
        place = place_of_byte(text, len(text.rstrip().encode()))
        return f"{place}: the JSON stops before its brackets are closed; close them, or export it again"
    return f"not valid JSON ({message}); correct that value"


def _check_depth(values: list[Any]) -> None:
    level: list[Any] = [values]
    for _ in range(MAX_DEPTH + 1):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) is dict or type(child) is list
        ]
        if not level:
            return
    raise BadInput(TOO_DEEP)
