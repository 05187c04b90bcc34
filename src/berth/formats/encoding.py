"""Bytes to text, however the editor or the shell saved them."""

import re
from collections.abc import Iterator
from io import TextIOWrapper
from typing import IO

from berth.model.errors import BadInput

PIECE_LENGTH = 2**20

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_UNSUPPORTED = "this is binary data, or text in an unsupported encoding; unpack it, or save it as UTF-8"

# In none of those encodings does a character go on after two ASCII bytes that end at an even offset.
_TO_END_OF_CHARACTER = re.compile(rb"(?:..)*?(?:[\0-\x7f]{2}|.?\Z)", re.DOTALL)


def decode(data: bytes) -> str:
    """The text of a file, with no byte order mark and with every line ending in a line feed."""
    if "\0" in (text := data.decode(_encoding_of(data))):
        raise BadInput(_UNSUPPORTED)
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")


def decode_pieces(file: IO[bytes]) -> Iterator[str]:
    """As `decode`, in pieces that end with a line unless it is very long. The file must be able to seek."""
    encoding = _encoding_of(_sample(file))
    file.seek(0)
    with TextIOWrapper(file, "utf-8-sig" if encoding == "utf_8" else encoding) as text:
        try:
            while piece := text.read(PIECE_LENGTH) + text.readline(PIECE_LENGTH):
                if "\0" in piece:
                    raise BadInput(_UNSUPPORTED)
                yield piece
        except UnicodeError:
            raise BadInput(_UNSUPPORTED) from None


def _sample(file: IO[bytes]) -> bytes:
    """The first block that is not plain ASCII, since only that tells the encodings apart."""
    while (block := file.read(PIECE_LENGTH)) and block.isascii():
        pass
    ending = _TO_END_OF_CHARACTER.match(file.read(PIECE_LENGTH))
    return block + (ending[0] if ending else b"")


def _encoding_of(data: bytes) -> str:
    from charset_normalizer import from_bytes  # Every command imports this module, and few read a file.

    # The library scores a sample as prose, and on that score would read the UTF-8 of `A=✓` as Windows-1252. With an
    # empty sample, it goes by the byte order mark and by which encoding is valid for the whole file.
    match = from_bytes(data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if match is None:
        raise BadInput(_UNSUPPORTED)
    return match.encoding
