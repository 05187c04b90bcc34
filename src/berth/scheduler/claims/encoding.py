"""Keeps a claim's opaque parameters the same, byte for byte.

The API server stores them as they were sent, and refuses a write that spells them differently, since a claim's spec and
allocation are immutable. A patch or an update in JSON spells them as Go does, which Python's clients do not.
Only Protocol Buffers carry them unchanged, so such a claim is edited in that form.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import msgspec

PROTOBUF = "application/vnd.kubernetes.protobuf"

_MAGIC = b"k8s\0"
_OBJECT = 2  # In the envelope.
_METADATA, _STATUS = 1, 3
_RESOURCE_VERSION, _FINALIZERS = 6, 14
_RESERVED_FOR = 2
_CONSUMER = {"apiGroup": 1, "resource": 3, "name": 4, "uid": 5}
_GO_ESCAPES = {ord(each): f"\\u{ord(each):04x}" for each in "<>&\u2028\u2029"}


def as_go_spells(value: Any) -> msgspec.Raw:
    """An allocation's copy must be spelt so, or its driver could not patch the claim's status."""
    return msgspec.Raw(msgspec.json.encode(_whole(value), order="sorted").decode().translate(_GO_ESCAPES))


def with_finalizer(claim: bytes, version: str, finalizer: str) -> bytes:
    added = _field(_FINALIZERS, finalizer.encode())
    return _edited(claim, version, _METADATA, lambda metadata: metadata if added in metadata else metadata + added)


def with_consumers(claim: bytes, version: str, consumers: Iterable[Mapping[str, str]]) -> bytes:
    def replace(status: bytes) -> bytes:
        kept = (_field(number, body) for number, body in _fields(status) if number != _RESERVED_FOR)
        encoded = (b"".join(_field(_CONSUMER[key], text.encode()) for key, text in each.items()) for each in consumers)
        return b"".join((*kept, *(_field(_RESERVED_FOR, each) for each in encoded)))

    return _edited(claim, version, _STATUS, replace)


def _edited(claim: bytes, version: str, part: int, edit: Callable[[bytes], bytes]) -> bytes:
    """The update will succeed only if the claim still has this version."""
    envelope = dict(_fields(claim.removeprefix(_MAGIC)))
    parts = dict(_fields(envelope[_OBJECT]))
    parts[part] = edit(parts.get(part, b""))
    parts[_METADATA] += _field(_RESOURCE_VERSION, version.encode())  # Of two values, the last counts.
    envelope[_OBJECT] = b"".join(_field(*each) for each in parts.items())
    return _MAGIC + b"".join(_field(*each) for each in envelope.items())


def _fields(message: bytes) -> Iterator[tuple[int, bytes]]:
    """For a message whose fields are all strings or messages."""
    position = 0
    while position < len(message):
        tag, position = _read_number(message, position)
        length, position = _read_number(message, position)
        yield tag >> 3, message[position : position + length]
        position += length


def _field(number: int, body: bytes) -> bytes:
    return _number(number << 3 | 2) + _number(len(body)) + body


def _number(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _number(value >> 7)


def _read_number(message: bytes, position: int) -> tuple[int, int]:
    if message[position] < 128:
        return message[position], position + 1
    rest, end = _read_number(message, position + 1)
    return message[position] & 127 | rest << 7, end


def _whole(value: Any) -> Any:
    """Go writes 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _whole(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_whole, value))
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value
