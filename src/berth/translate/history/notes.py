"""What the scheduler writes on a pod, so that the pod alone tells its part of history to whoever sees it."""

from functools import lru_cache
from hashlib import blake2b
from typing import Annotated, TypeAlias, TypeVar

import msgspec
from msgspec import Meta

_LONGEST_TEXT = 253

_Text: TypeAlias = Annotated[str, Meta(max_length=_LONGEST_TEXT, pattern=r"^[^\x00-\x1f\x7f-\x9f]*\Z")]
_Amount: TypeAlias = Annotated[float, Meta(ge=0, le=1e6)]
_Time: TypeAlias = Annotated[float, Meta(ge=0, le=1e10)]
_Count: TypeAlias = Annotated[int, Meta(ge=-(2**31), lt=2**31)]


class Stored(msgspec.Struct, rename="camel", omit_defaults=True, frozen=True, gc=False):
    """Pods, the journal and the database keep these as JSON, so a field can be added but never changed."""


class RunNote(Stored, frozen=True):
    """The annotation `scheduler.berth.dev/run`, written with the binding."""

    run: _Text
    """The same on all the pods of one run."""
    series: _Text
    """The same in all the attempts of one gang."""
    kind: _Text
    name: _Text
    submitted: _Time
    uid: _Text = ""
    gang: _Text = ""
    """Which part of the workload this is: a gang's name, a sweep's index or a pod's name. Empty for all of it."""
    completions: _Count = 0
    """How many pods must succeed for a Job to."""
    optional: bool = False
    team: _Text = ""
    user: _Text = ""
    standing: _Text = ""
    priority: _Count = 0
    max_runtime: _Count = 0
    devices: dict[_Text, _Amount] = {}
    """This pod's, by type. A share counts as its part of the card."""
    cpu: _Amount = 0
    memory: Annotated[float, Meta(ge=0, le=1e19)] = 0


class EvictionNote(Stored, frozen=True):
    """The annotation `scheduler.berth.dev/evicted`. The victim's owner can read it, so it names no other job."""

    at: _Time
    cause: _Text
    team: _Text = ""
    series: _Text = ""
    """Of the gang that takes its place."""


_Note = TypeVar("_Note", RunNote, EvictionNote)


def write_note(note: Stored) -> str:
    return msgspec.json.encode(note).decode()


def read_note(text: str | None, kind: type[_Note]) -> _Note | None:
    """None if there is none, or if the scheduler cannot have written it."""
    note = _decoded(text, kind) if text and len(text) < 4096 else None
    return note if isinstance(note, kind) else None


@lru_cache(maxsize=1024)
def _decoded(text: str, kind: type[Stored]) -> Stored | None:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError):
        return None


def digest(*parts: object) -> str:
    return blake2b("\n".join(map(str, parts)).encode(), digest_size=12).hexdigest()


def plain(text: str) -> str:
    """A user's text, fit for a terminal and for PostgreSQL, which refuses a NUL."""
    text = text[:_LONGEST_TEXT]
    return text if text.isprintable() else "".join(each if each.isprintable() else " " for each in text)
