"""Kubernetes' additions to CEL: quantities, semantic versions, addresses, and its list and regex functions.

CEL has no way to add a type from Python, so each such value is tagged bytes. They are equal where the values
are, and have no NUL, at which the library would cut them.
"""

import ipaddress
import math
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from berth.model.quantity import exact_quantity

_EXTENSIONS = ("bindings", "optional", "strings", "lists", "sets", "regex", "two-var-comprehensions")

_NANO = 10**9
_ZERO = 10**60
"""Added to a quantity, so that a negative one needs no sign."""

_NUMBER = r"(0|[1-9][0-9]{0,18})"
_WORDS = r"[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*"
_SEMVER = re.compile(rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}(?:-({_WORDS}))?(?:\+{_WORDS})?")


def from_thousandths(amount: int) -> bytes:
    return _from_nanos(amount * 10**6)


def semver(text: str, normalise: bool = False) -> bytes:
    """Its bytes sort as versions do."""
    if normalise and (loose := re.fullmatch(r"v?([0-9]+(?:\.[0-9]+){0,2})([-+].*)?", text)):
        text = ".".join([*(str(int(part)) for part in loose[1].split(".")), "0", "0"][:3]) + (loose[2] or "")
    if not (match := _SEMVER.fullmatch(text)):
        raise ValueError(f"{text[:64]!r} is not a semantic version")
    words = (f"0{word:0>20}" if word.isdecimal() else f"1{word}" for word in (match[4] or "").split("."))
    return " ".join(("v", *(f"{part:0>19}" for part in match.groups()[:3]), *(words if match[4] else "2"))).encode()


@cache
def environment() -> Any:
    from cel_expr_python import cel  # It takes 15 MiB, which only a cluster with claims needs.

    overloads: dict[str, list[Any]] = {}
    for signature, function in _functions():
        receiver, name, arguments, result = re.findall(r"(?:(\w+)\.)?(\w+)\((.*)\) (\w+)", signature)[0]
        types = [getattr(cel.Type, each.upper()) for each in f"{receiver} {arguments}".split()]
        overload = cel.Overload(signature, getattr(cel.Type, result.upper()), types, bool(receiver), function)
        overloads.setdefault(name, []).append(overload)
    extensions = ", ".join(f"{{name: {name}}}" for name in _EXTENSIONS)
    return cel.NewEnv(
        config=cel.NewEnvConfigFromYaml(f"extensions: [{extensions}]"),
        variables={"device": cel.Type.Map(cel.Type.STRING, cel.Type.DYN)},
        extensions=[cel.CelExtension("kubernetes", [cel.FunctionDecl(name, some) for name, some in overloads.items()])],
    )


def _functions() -> Iterator[tuple[str, Callable[..., Any]]]:
    yield "quantity(string) bytes", _quantity
    yield "isQuantity(string) bool", lambda text: _succeeds(_quantity, text)
    yield "bytes.sign() int", lambda a: _compare(a, _from_nanos(0))
    yield "bytes.isInteger() bool", lambda a: _succeeds(_integer, a)
    yield "bytes.asInteger() int", _integer
    yield "bytes.asApproximateFloat() double", lambda a: _nanos(a) / _NANO
    yield "bytes.add(bytes) bytes", lambda a, b: _from_nanos(_nanos(a) + _nanos(b))
    yield "bytes.add(int) bytes", lambda a, b: _from_nanos(_nanos(a) + b * _NANO)
    yield "bytes.sub(bytes) bytes", lambda a, b: _from_nanos(_nanos(a) - _nanos(b))
    yield "bytes.sub(int) bytes", lambda a, b: _from_nanos(_nanos(a) - b * _NANO)
    yield "semver(string) bytes", semver
    yield "semver(string bool) bytes", semver
    yield "isSemver(string) bool", lambda text: _succeeds(semver, text)
    yield "isSemver(string bool) bool", lambda text, normalise: _succeeds(semver, text, normalise)
    yield "bytes.major() int", lambda a: _part(a, 1)
    yield "bytes.minor() int", lambda a: _part(a, 2)
    yield "bytes.patch() int", lambda a: _part(a, 3)
    yield "bytes.compareTo(bytes) int", _compare
    yield "bytes.isGreaterThan(bytes) bool", lambda a, b: _compare(a, b) > 0
    yield "bytes.isLessThan(bytes) bool", lambda a, b: _compare(a, b) < 0
    yield "list.isSorted() bool", lambda items: list(items) == sorted(items)
    yield "list.sum() dyn", sum
    yield "list.min() dyn", min
    yield "list.max() dyn", max
    yield "list.indexOf(dyn) int", lambda items, item: items.index(item) if item in items else -1
    yield "list.lastIndexOf(dyn) int", lambda items, item: max((-1, *(i for i, x in enumerate(items) if x == item)))
    yield "string.find(string) string", lambda text, pattern: next(iter(_find_all(text, pattern)), "")
    yield "string.findAll(string) list", _find_all
    yield "string.findAll(string int) list", lambda text, pattern, n: _find_all(text, pattern)[: n if n >= 0 else None]
    yield "ip(string) bytes", _ip
    yield "isIP(string) bool", lambda text: _succeeds(_ip, text)
    yield "cidr(string) bytes", _cidr
    yield "isCIDR(string) bool", lambda text: _succeeds(_cidr, text)
    yield "bytes.family() int", lambda a: _address(a).version
    yield "bytes.isLoopback() bool", lambda a: _address(a).ip.is_loopback
    yield "bytes.ip() bytes", lambda a: _ip(str(_address(a).ip))
    yield "bytes.prefixLength() int", lambda a: _address(a).network.prefixlen
    yield "bytes.masked() bytes", lambda a: _cidr(str(_address(a).network))
    yield "bytes.containsIP(bytes) bool", _contains
    yield "bytes.containsIP(string) bool", lambda a, text: _contains(a, _ip(text))
    yield "bytes.containsCIDR(bytes) bool", _contains
    yield "bytes.containsCIDR(string) bool", lambda a, text: _contains(a, _cidr(text))


def _find_all(text: str, pattern: str) -> list[str]:
    """By CEL's own engine, since Python's can take for ever. That would give a group, so no group may capture."""
    parts = r"(\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^]\\])*+\])|\((?:\?P?<\w+>|(?!\?))"
    plain = re.sub(parts, lambda match: match[1] or "(?:", pattern)
    found = _extract_all().eval(data={"device": {"text": text, "pattern": plain}})
    if found.type().name() == "ERROR":
        raise ValueError(f"{pattern[:64]!r} is not a regular expression")
    return list(found.plain_value())


@cache
def _extract_all() -> Any:
    return environment().compile("regex.extractAll(device.text, device.pattern)")


def _ip(text: str) -> bytes:
    return f"a{ipaddress.ip_address(text)}".encode()


def _cidr(text: str) -> bytes:
    if not text.partition("/")[2].isdecimal():
        raise ValueError(f"{text[:64]!r} has no prefix length")
    return f"a{ipaddress.ip_interface(text)}".encode()


def _address(value: bytes) -> ipaddress.IPv4Interface | ipaddress.IPv6Interface:
    if value[:1] != b"a":
        raise ValueError("that is not an address")
    return ipaddress.ip_interface(value[1:].decode())


def _contains(outer: bytes, inner: bytes) -> bool:
    a, b = _address(outer).network, _address(inner).network
    return b.network_address in a and b.prefixlen >= a.prefixlen


def _quantity(text: str) -> bytes:
    return _from_nanos(math.ceil(exact_quantity(text.removeprefix("-")) * _NANO) * (-1 if text[:1] == "-" else 1))


def _from_nanos(nanos: int) -> bytes:
    return b"q%061d" % (max(-_ZERO, min(nanos, _ZERO)) + _ZERO)


def _nanos(value: bytes) -> int:
    if value[:1] != b"q":
        raise ValueError("that is not a quantity")
    return int(value[1:]) - _ZERO


def _integer(value: bytes) -> int:
    whole, rest = divmod(_nanos(value), _NANO)
    if rest or abs(whole) >= 2**63:
        raise ValueError("the quantity is not an integer")
    return whole


def _part(value: bytes, position: int) -> int:
    if value[:1] != b"v":
        raise ValueError("that is not a version")
    return int(value.split()[position])


def _compare(a: bytes, b: bytes) -> int:
    if a[:1] != b[:1]:
        raise ValueError("a quantity cannot be compared with a version")
    return (a > b) - (a < b)


def _succeeds(function: Callable[..., object], *arguments: object) -> bool:
    try:
        function(*arguments)
    except ValueError:
        return False
    return True
