"""The one error that users are meant to see."""

from collections.abc import Iterable
from difflib import get_close_matches
from types import TracebackType


class BadInput(ValueError):
    """Input that cannot be used. The message gives the cause and the fix."""


class located:
    """Prefix any BadInput with where it arose. Nested, these spell out file, object and field."""

    def __init__(self, where: str) -> None:
        self._where = where

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, BadInput):
            raise BadInput(f"{self._where}: {error}") from None


def quoted(text: str) -> str:
    """A user's value, safe to print and short enough to read."""
    return repr(text if len(text) <= 80 else text[:77] + "...")


def suggestion(word: str, known: Iterable[str]) -> str:
    """The fix for an unknown word: the nearest known one, else all of them."""
    by_lower = {name.lower(): name for name in known}
    if close := get_close_matches(word[:320].lower(), by_lower, n=1, cutoff=0.7):
        return f"did you mean {by_lower[close[0]]!r}?"
    return "use one of " + ", ".join(by_lower.values())
