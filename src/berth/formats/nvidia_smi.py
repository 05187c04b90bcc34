"""The link graph in the text of `nvidia-smi topo -m`.

That text reaches us through terminals, chat and editors, so its columns cannot be trusted to line up. It is
read as words instead. GPUs come first in the header and in each row, and whatever follows them is ignored.
"""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations

from berth.model.errors import BadInput, located, quoted
from berth.model.links import MAX_LINKED_GPUS, PCIE_LINKS, SYS, Link, LinkGraph, link_name, nvlink

# The ESC byte is often lost, or spelt out, on the way.
_ANSI_STYLE = re.compile(r"(?:[\x1b\u241b\ufffd]|\^\[|\\(?:e|033|x1[bB]|u001[bB]))?\[[0-9;]*m")
# Markdown's tables, quotes and code marks, and invisible characters that str.split does not know.
_DECORATION = re.compile(r"[|>`*\u200b\ufeff]")
_GPU_NAME = re.compile(r"GPU(\d{1,4})")
# Names in the header can run together, as in `GPU9GPU10` or `GPU7NIC0`.
_HEADER = re.compile(r"GPU0\s*+(?:GPU\d|NIC\d|CPU\s+Affinity|[a-z]\w{1,20}\d|$)")
_ROW = re.compile(r"[\s#]*+GPU(\d{1,4})(?:\s|$)")
_NVLINK = re.compile(r"NV([1-9]\d?)")

_SELF = 0
_CELLS = PCIE_LINKS | {"SOC": SYS, "X": _SELF}  # old drivers print SOC for SYS

_COPY_AGAIN = "copy the whole output of `nvidia-smi topo -m` again, with its lines unbroken"


@dataclass
class _Table:
    size: int
    rows: list[tuple[Link, ...]] = field(default_factory=list)


@lru_cache(maxsize=256)  # thousands of nodes carry the same text
def read_links(text: str) -> LinkGraph:
    graphs = {_graph(table) for table in _tables(text)}
    if not graphs:
        raise BadInput(f"there is no table with a header of GPU0, GPU1 and so on; {_COPY_AGAIN}")
    if len(graphs) > 1:
        raise BadInput(f"there are {len(graphs)} different tables; keep only the one for this node")
    return graphs.pop()


def _tables(text: str) -> list[_Table]:
    tables: list[_Table] = []
    plain = _DECORATION.sub(" ", _ANSI_STYLE.sub("", text))
    for number, line in enumerate(plain.splitlines(), 1):
        with located(f"line {number}"):
            if header := _HEADER.search(line):
                tables.append(_Table(_count_gpus(line[header.start() :])))
            elif row := _ROW.match(line):
                if not tables:
                    raise BadInput(f"row GPU{row[1]} has no header above it; {_COPY_AGAIN}")
                _add_row(tables[-1], int(row[1]), line[row.end() :].split())
    return tables


def _count_gpus(header: str) -> int:
    gpus = [int(number) for number in _GPU_NAME.findall(header)]
    for expected, gpu in enumerate(gpus):
        if gpu != expected:
            raise BadInput(f"the header has GPU{gpu} where GPU{expected} should be; {_COPY_AGAIN}")
    if len(gpus) > MAX_LINKED_GPUS:
        raise BadInput(
            f"the header names {len(gpus)} GPUs and the limit is {MAX_LINKED_GPUS}; "
            "a larger node can be used without a link table"
        )
    return len(gpus)


def _add_row(table: _Table, gpu: int, words: list[str]) -> None:
    if gpu >= table.size:
        raise BadInput(f"row GPU{gpu} has no column in the header; {_COPY_AGAIN}")
    if gpu < len(table.rows):
        raise BadInput(f"row GPU{gpu} appears twice; keep one table, with one row for each GPU")
    if gpu > len(table.rows):
        raise BadInput(f"row GPU{len(table.rows)} is missing before row GPU{gpu}; {_COPY_AGAIN}")
    if len(words) < table.size:
        raise BadInput(f"row GPU{gpu} ends before column GPU{len(words)}; {_COPY_AGAIN}")
    table.rows.append(tuple(_link(words[column], gpu, column) for column in range(table.size)))


def _link(word: str, row: int, column: int) -> Link:
    bonded = _NVLINK.fullmatch(word.upper())
    link = nvlink(int(bonded[1])) if bonded else _CELLS.get(word.upper())
    cell = f"row GPU{row}, column GPU{column} is {quoted(word)}"
    if link is None:
        raise BadInput(f"{cell}, which is not a link (NV#, PIX, PXB, PHB, NODE or SYS); {_COPY_AGAIN}")
    if (link == _SELF) != (row == column):
        raise BadInput(f"{cell}, but X belongs exactly where a GPU meets itself; {_COPY_AGAIN}")
    return link


def _graph(table: _Table) -> LinkGraph:
    rows = table.rows
    if len(rows) < table.size:
        raise BadInput(f"the header goes up to GPU{table.size - 1} but row GPU{len(rows)} is missing; {_COPY_AGAIN}")
    for a, b in combinations(range(table.size), 2):
        if rows[a][b] != rows[b][a]:
            raise BadInput(
                f"row GPU{a}, column GPU{b} is {link_name(rows[a][b])} but row GPU{b}, column GPU{a} is "
                f"{link_name(rows[b][a])}; a link is the same both ways, so {_COPY_AGAIN}"
            )
    return LinkGraph(tuple(rows))
