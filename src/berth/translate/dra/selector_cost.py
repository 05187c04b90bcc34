"""Estimates from a selector's text what evaluating it takes. The CEL library limits loops, but not sizes or time."""

import math
import re

_MOST_PASSES = 10_000
"""The library's own limit on the loops of one evaluation."""

_CALL = 30
"""A call in Python takes about as long as this many of the library's own steps."""

_STRINGS = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
_LOOP = r"\.\s*(?:all|exists|exists_one|existsOne|map|filter|sortBy|transform\w+)\s*\("


def steps_for(expression: str, attributes: int) -> int:
    """A high guess for one device with so many attributes."""
    code = re.sub(_STRINGS, "s", expression)
    longest_string = max(map(len, re.findall(_STRINGS, expression)), default=0)
    longest_list = max(attributes, _longest_list(code), longest_string if re.search(r"split|All\b", code) else 0)
    copies = _copies(code)
    passes = min(_MOST_PASSES, (longest_list * copies) ** _loop_depth(code))
    # Each of these can repeat one value once for each part of another.
    rewrites = len(re.findall(r"\.\s*(?:replace|join|format)\s*\(", code))
    largest_value = copies * max(2, longest_string, longest_list) ** (rewrites + 1)
    comparisons = largest_value if re.search(r"\b(?:sets|distinct|matches|find\w*)\b", code) else 1
    each_pass = len(re.findall(r"\w+", code)) + _CALL * code.count("(") + largest_value * comparisons // _CALL
    return int(passes * each_pass + 2 * longest_list)


def _longest_list(code: str) -> int:
    """A range whose size is worked out could have any."""
    ranges = (int(each) if each else _MOST_PASSES for each in re.findall(r"\brange\s*\((?:\s*(\d{1,19})\s*\))?", code))
    return max((code.count(",") + 1, *ranges))


def _copies(code: str) -> int:
    """How many times a value can be doubled and redoubled, by naming it and using the name several times."""
    names = set(re.findall(r"(?:bind|map)\s*\(\s*(\w+)\s*,", code))
    scopes = re.split(r"(?:bind|map)\s*\(\s*\w+\s*,", code)[1:]
    uses = (sum(word in names for word in re.findall(r"\b(\w+)\b(?!\s*[.\[])", scope)) for scope in scopes)
    return math.prod(max(1, each) for each in uses)


def _loop_depth(code: str) -> int:
    is_loop: list[bool] = []
    deepest = 0
    for token in re.findall(rf"{_LOOP}|[()]", code):
        is_loop = is_loop[:-1] if token == ")" else [*is_loop, token != "("]
        deepest = max(deepest, sum(is_loop))
    return deepest
