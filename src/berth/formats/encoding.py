"""Bytes to text, however the editor or the shell saved them."""

import codecs
import re

from berth.model.errors import BadInput

# UTF-32 comes first because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
# With no mark, the zero bytes beside the first two characters give the encoding away.
_UNMARKED: dict[tuple[bool, ...], str] = {
    (False, True, False, True): "utf-16-le",
    (True, False, True, False): "utf-16-be",
}
_ESCAPED_BYTES_AS_WINDOWS_1252 = {
    0xDC00 + byte: bytes([byte]).decode("cp1252", "replace") for byte in range(0x80, 0x100)
}
_CONTROL_CHARACTER = re.compile(r"[\x01-\x06\x10-\x19]")
_SAMPLE = 4096


def decode(data: bytes) -> str:
    """The text of a file, with no byte order mark and with every line ending in a line feed."""
    encoding = _wide_encoding(data)
    text = _decode_wide(data, encoding) if encoding else _decode_utf8(data)
    if "\0" in text or _CONTROL_CHARACTER.search(text, 0, _SAMPLE):
        raise BadInput("this is binary data, not text; unpack it if it is compressed, or save it as UTF-8")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text.lstrip("\ufeff")


def _wide_encoding(data: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    return _UNMARKED.get(tuple(byte == 0 for byte in data[:4]))


def _decode_wide(data: bytes, encoding: str) -> str:
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        raise BadInput(
            f"this starts as {encoding.upper()} text but is damaged or binary at byte {error.start}; "
            "save it again as UTF-8"
        ) from None


def _decode_utf8(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        # Only the stray bytes are read as Windows-1252, so the UTF-8 around them stays as it is.
        return data.decode(errors="surrogateescape").translate(_ESCAPED_BYTES_AS_WINDOWS_1252)
