"""Reading the files that a command is given."""

import os
import sys
from typing import BinaryIO

from berth.formats.encoding import decode
from berth.model.errors import BadInput, located

STANDARD_INPUT = "-"
MAX_FILE_BYTES = 512 * 2**20

_CHUNK_BYTES = 2**20


def display_name(name: str) -> str:
    """How messages refer to a file."""
    if name == STANDARD_INPUT:
        return "standard input"
    return name if name and name.isprintable() else repr(name)


def read_text(name: str, limit: int = MAX_FILE_BYTES) -> str:
    """The text of a file, or of standard input for `-`. Errors already name the file."""
    with located(display_name(name)):
        try:
            return decode(_read_bytes(name, limit))
        except FileNotFoundError:
            raise BadInput("there is no such file; check the path") from None
        except IsADirectoryError:
            raise BadInput("this is a directory; name the files in it instead") from None
        except PermissionError:
            raise BadInput("you have no permission to read this; change its mode or its owner") from None
        except OSError as error:
            raise BadInput(f"this cannot be read ({error.strerror}); check the path") from None


def _read_bytes(name: str, limit: int) -> bytes:
    if name == STANDARD_INPUT:
        if sys.stdin is None:
            raise BadInput("it is closed; pipe the text in, or name a file")
        return _read_stream(sys.stdin.buffer, limit)
    with open(name, "rb") as file:
        _check_size(os.fstat(file.fileno()).st_size, limit)
        return _read_stream(file, limit)


def _read_stream(stream: BinaryIO, limit: int) -> bytes:
    # A pipe does not tell its size in advance.
    chunks = []
    size = 0
    while chunk := stream.read(_CHUNK_BYTES):
        chunks.append(chunk)
        size += len(chunk)
        _check_size(size, limit)
    return b"".join(chunks)


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BadInput(
            f"this is larger than the limit of {limit / 2**20:g} MiB; "
            "check that it is the right file, or give less at a time"
        )
