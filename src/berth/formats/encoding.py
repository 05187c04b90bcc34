"""Bytes to text, however the editor or the shell saved them."""

from berth.model.errors import BadInput

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


def decode(data: bytes) -> str:
    """The text of a file, with no byte order mark and with every line ending in a line feed."""
    from charset_normalizer import from_bytes  # Every command imports this module, and few read a file.

    # The library scores a sample as prose, and on that score would read the UTF-8 of `A=✓` as Windows-1252. With an
    # empty sample, it goes by the byte order mark and by which encoding is valid for the whole file.
    match = from_bytes(data, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False).best()
    if match is None or "\0" in (text := str(match)):
        raise BadInput("this is binary data, or text in an unsupported encoding; unpack it, or save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff")
