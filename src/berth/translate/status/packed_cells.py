"""A VirtualCluster's `status.cells`, packed into one entry when the list would bring it near etcd's limit of 1.5 MiB.

This is a storage format. It fits the schema of the plain list, since Helm never upgrades a CRD.
"""

import base64
import zlib
from functools import lru_cache

import msgspec
from msgspec.structs import replace

from berth.model.gang_digest import DIGEST_BYTES, gang_digest, nameless
from berth.translate.objects.virtual_cluster import CellStatus, SeatStatus, VirtualCluster, VirtualClusterStatus

PLAIN_BYTES = 256 * 1024
_MOST_UNPACKED_BYTES = 64 * 2**20
_PACKED = "packed"
"""In place of a guarantee's key, all of which have a number."""


class _Columns(msgspec.Struct, array_like=True):
    """Like values are kept together, where they compress best."""

    guarantees: list[str]
    idle: list[int]
    seats: list[list[tuple[int, bool, list[int]]]]
    nodes: list[str]
    """One for each seat."""
    gangs: list[int]
    """How many each cell has."""
    digests: bytes


def packed(status: VirtualClusterStatus) -> VirtualClusterStatus:
    """As it is stored, which names no job."""
    cells = status.cells
    plain = [replace(cell, gangs=sorted(map(nameless, cell.gangs))) for cell in cells]
    if len(msgspec.json.encode(plain)) <= PLAIN_BYTES:
        return replace(status, cells=plain)
    columns = _Columns(
        [cell.guarantee for cell in cells],
        [cell.idle for cell in cells],
        [[(seat.size, seat.whole, seat.gpus) for seat in cell.seats] for cell in cells],
        [seat.node for cell in cells for seat in cell.seats],
        [len(cell.gangs) for cell in cells],
        bytes.fromhex("".join(gang_digest(gang) for cell in cells for gang in cell.gangs)),
    )
    text = base64.b64encode(zlib.compress(msgspec.msgpack.encode(columns))).decode()
    return replace(status, cells=[CellStatus(_PACKED, gangs=[text])])


def unpacked(item: VirtualCluster) -> VirtualCluster:
    """With a plain list of cells. If they were packed, each gang is named by its digest."""
    match item.status:
        case VirtualClusterStatus(cells=[CellStatus(guarantee=key, gangs=[text])]) if key == _PACKED:
            return replace(item, status=replace(item.status, cells=_unpack(text)))
    return item


@lru_cache(maxsize=4)
def _unpack(text: str) -> list[CellStatus]:
    """What is damaged counts as no record, and the cells are then seated afresh under the work that runs."""
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(text), _MOST_UNPACKED_BYTES)
        columns = msgspec.msgpack.decode(data, type=_Columns)
        nodes, digests = iter(columns.nodes), iter(columns.digests.hex(" ", DIGEST_BYTES).split())
        return [
            CellStatus(
                key,
                [SeatStatus(size, whole, next(nodes), gpus) for size, whole, gpus in seats],
                [next(digests) for _ in range(gangs)],
                idle,
            )
            for key, idle, seats, gangs in zip(
                columns.guarantees, columns.idle, columns.seats, columns.gangs, strict=True
            )
        ]
    except (ValueError, StopIteration, zlib.error, msgspec.DecodeError):
        return []
