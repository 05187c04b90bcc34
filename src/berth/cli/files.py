"""Reading the files that a command is given."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from tempfile import SpooledTemporaryFile
from typing import IO

from berth.formats.encoding import decode, decode_pieces
from berth.model.errors import BadInput, located

STANDARD_INPUT = "-"
MAX_FILE_BYTES = 512 * 2**20
MAX_STREAMED_BYTES = 1024 * 2**20

_CHUNK_BYTES = 2**20
_PIPED_IN_MEMORY_BYTES = 32 * 2**20


def display_name(name: str) -> str:
    """How messages refer to a file."""
    if name == STANDARD_INPUT:
        return "standard input"
    return name if name and name.isprintable() else repr(name)


def read_text(name: str, limit: int = MAX_FILE_BYTES) -> str:
    """The text of a file, or of standard input for `-`. Errors already name the file."""
    with located(display_name(name)), _opened(name, limit) as file:
        return decode(b"".join(_chunks(file, limit)))


def stream_text(name: str) -> Iterator[str]:
    """As `read_text`, in pieces. An error that arises only as they are taken does not name the file."""
    pieces = _pieces(name)
    with located(display_name(name)):
        # Reading ahead refuses a wrong file before any other is parsed, and closes a small one at once.
        return chain([*islice(pieces, 2)], pieces)


def _pieces(name: str) -> Iterator[str]:
    with _opened(name, MAX_STREAMED_BYTES) as file, SpooledTemporaryFile(_PIPED_IN_MEMORY_BYTES) as copy:
        if name != STANDARD_INPUT and os.path.isfile(name):
            yield from decode_pieces(file)
            return
        # A pipe tells its size and its encoding only by being read. Copying it is far quicker than parsing it.
        for chunk in _chunks(file, MAX_STREAMED_BYTES):
            try:
                copy.write(chunk)
            except OSError as error:
                raise BadInput(
                    f"no temporary file can hold it ({error.strerror}); set TMPDIR, or name a file"
                ) from None
        copy.seek(0)
        yield from decode_pieces(copy)


@contextmanager
def _opened(name: str, limit: int) -> Iterator[IO[bytes]]:
    try:
        if name != STANDARD_INPUT:
            with open(name, "rb") as file:
                _check_size(os.fstat(file.fileno()).st_size, limit)
                yield file
        elif sys.stdin is None:
            raise BadInput("it is closed; pipe the text in, or name a file")
        else:
            yield sys.stdin.buffer
    except FileNotFoundError:
        raise BadInput("there is no such file; check the path") from None
    except IsADirectoryError:
        raise BadInput("this is a directory; name the files in it instead") from None
    except PermissionError:
        raise BadInput("you have no permission to read this; change its mode or its owner") from None
    except OSError as error:
        raise BadInput(f"this cannot be read ({error.strerror}); check the path") from None


def _chunks(stream: IO[bytes], limit: int) -> Iterator[bytes]:
    # A pipe does not tell its size in advance.
    size = 0
    while chunk := stream.read(_CHUNK_BYTES):
        _check_size(size := size + len(chunk), limit)
        yield chunk


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise BadInput(
            f"this is larger than the limit of {limit / 2**20:g} MiB; "
            "check that it is the right file, or give less at a time"
        )
