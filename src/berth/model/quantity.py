"""Amounts as people write them, and the integers that the engine counts in."""

import math
import re
from datetime import UTC, datetime
from fractions import Fraction
from functools import lru_cache

from berth.model.errors import BadInput, quoted

MIB = 2**20
GIB = 2**30

LARGEST = 1 << 62
"""Kubernetes caps a quantity instead of refusing it, and so does Berth."""

_DECIMAL = {prefix: 1000 ** (power + 1) for power, prefix in enumerate("kMGTPE")}
_BINARY = {f"{prefix}i": 1024 ** (power + 1) for power, prefix in enumerate("KMGTPE")}
_SUFFIXES: dict[str, int | Fraction] = {
    "n": Fraction(1, 10**9),
    "u": Fraction(1, 10**6),
    "m": Fraction(1, 1000),
    "": 1,
    **_DECIMAL,
    **_BINARY,
}
_SIZE_UNITS = {
    unit.lower() + ending: scale for unit, scale in {"": 1, **_DECIMAL, **_BINARY}.items() for ending in ("", "b")
}
_NUMBER = r"(\+?(?:[0-9]{1,30}\.?[0-9]{0,30}|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?)"
_QUANTITY = re.compile(_NUMBER + r"([a-zA-Z]*)")
_SIZE = re.compile(_NUMBER + r"\s*([a-zA-Z]*)")
_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]{1,6})?)([smhd])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@lru_cache(maxsize=4096)
def parse_quantity(resource: str, text: str) -> int:
    """A Kubernetes quantity, rounded up: CPU to millicores, the rest to whole units."""
    match = _QUANTITY.fullmatch(text.strip())
    if not match or match[2] not in _SUFFIXES:
        example = "500m or 4" if resource == "cpu" else "8, 512Mi or 16Gi"
        raise BadInput(f"{quoted(text)} is not a quantity of zero or more; write it like {example}")
    amount: int = math.ceil(Fraction(match[1]) * _SUFFIXES[match[2]] * (1000 if resource == "cpu" else 1))
    return min(amount, LARGEST)


@lru_cache(maxsize=4096)
def exact_quantity(text: str) -> Fraction:
    match = _QUANTITY.fullmatch(text)
    if not match or match[2] not in _SUFFIXES:
        raise BadInput(f"{quoted(text)} is not a quantity of zero or more; write it like 8, 500m or 16Gi")
    return Fraction(match[1]) * _SUFFIXES[match[2]]


@lru_cache(maxsize=4096)
def parse_thousandths(text: str) -> int:
    """A device's capacity or counter, rounded up."""
    return min(math.ceil(exact_quantity(text) * 1000), LARGEST * 1000)


def parse_size(text: str) -> int:
    """A memory size in bytes: `20Gi`, `3gb`, `1.5 GiB`."""
    match = _SIZE.fullmatch(text.strip())
    if not match or match[2].lower() not in _SIZE_UNITS:
        raise BadInput(f"{quoted(text)} is not a size; write it like 20Gi or 10GB")
    number, unit = match.groups()
    if unit == "m":
        raise BadInput(f"{quoted(text)} means thousandths of a byte to Kubernetes; write {number}Mi")
    size: int = math.ceil(Fraction(number) * _SIZE_UNITS[unit.lower()])
    if size > LARGEST:
        raise BadInput(f"{quoted(text)} is too large; check its unit")
    if size < MIB:
        raise BadInput(f"{quoted(text)} is under 1 MiB (a bare number is bytes); add a unit, as in 20Gi")
    return size


def parse_duration(text: str) -> int:
    """Seconds, from `90m`, `12h` or `1d12h`."""
    if not re.fullmatch(rf"(?:{_DURATION.pattern}){{1,4}}", text.lower()):
        raise BadInput(f"{quoted(text)} is not a duration; give it a unit, as in 45s, 90m, 12h or 2d")
    seconds = math.ceil(sum(Fraction(number) * _SECONDS[unit] for number, unit in _DURATION.findall(text.lower())))
    if not 0 < seconds <= 3650 * _SECONDS["d"]:
        raise BadInput(f"{quoted(text)} will not do; give from 1s to 3650d")
    return seconds


def format_duration(seconds: int) -> str:
    """In the largest unit that gives a whole number."""
    unit = max((unit for unit, size in _SECONDS.items() if seconds % size == 0), key=_SECONDS.__getitem__)
    return f"{seconds // _SECONDS[unit]}{unit}"


def format_quantity(resource: str, amount: int) -> str:
    """The exact amount, as Kubernetes would write it."""
    if resource == "cpu":
        return f"{amount}m" if amount % 1000 else str(amount // 1000)
    if amount and _is_bytes(resource):
        for suffix, scale in [*reversed(_BINARY.items()), *reversed(_DECIMAL.items())]:
            if amount % scale == 0 and amount // scale < 10**6:
                return f"{amount // scale}{suffix}"
    return str(amount)


def format_amount(resource: str, amount: int) -> str:
    """An amount for a sentence: odd byte counts are rounded down to whole MiB."""
    text = format_quantity(resource, amount)
    return f"{amount // MIB}Mi" if _is_bytes(resource) and amount > MIB and not text[-1].isalpha() else text


def format_size(size: int) -> str:
    return format_amount("memory", size)


def _is_bytes(resource: str) -> bool:
    return resource in ("memory", "ephemeral-storage") or resource.startswith("hugepages-")


def format_time(seconds: float) -> str:
    """As Kubernetes writes one."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"
