"""What the JSON and YAML readers share: the nesting limit, and how a place in the text is named."""

MAX_DEPTH = 100
"""Code that walks a document recursively is safe at this depth, and real objects stay far below it."""

TOO_DEEP = f"values are nested more than {MAX_DEPTH} deep, which is the limit; flatten them"


def place_of_byte(text: str, offset: int) -> str:
    """The line and column of an offset into the UTF-8 form of the text, which is how parsers count."""
    before = text.encode()[:offset]
    line = before.count(b"\n") + 1
    column = len(before.rpartition(b"\n")[2].decode(errors="ignore")) + 1
    return f"line {line}, column {column}"
