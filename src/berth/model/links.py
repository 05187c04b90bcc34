"""The links between the GPUs of one node."""

from dataclasses import dataclass
from itertools import combinations
from typing import TypeAlias

MAX_LINKED_GPUS = 16
"""GPU choice looks at every subset of a node's GPUs, so the size of a graph is limited."""

Link: TypeAlias = int
"""Higher is closer: the PCIe paths below, then NVLINK for one NVLink and one more for each bonded to it."""

SYS, NODE, PHB, PXB, PIX, NVLINK = range(1, 7)

PCIE_LINKS = {"SYS": SYS, "NODE": NODE, "PHB": PHB, "PXB": PXB, "PIX": PIX}
LINK_FLOORS = {"NVLINK": NVLINK, "PIX": PIX, "PXB": PXB, "PHB": PHB, "NODE": NODE}
"""The links that a pod can ask for as its worst."""

_PCIE_NAMES = {link: name for name, link in PCIE_LINKS.items()}
_PCIE_BANDWIDTH = {SYS: 6, NODE: 8, PHB: 10, PXB: 11, PIX: 12}


def nvlink(bonded: int) -> Link:
    return NVLINK + bonded - 1


def link_name(link: Link) -> str:
    """The name that nvidia-smi prints."""
    return _PCIE_NAMES.get(link) or f"NV{link - NVLINK + 1}"


def bandwidth(link: Link) -> int:
    """A nominal figure in GB/s. It ranks sets of GPUs and predicts nothing."""
    return _PCIE_BANDWIDTH.get(link) or 25 * (link - NVLINK + 1)


@dataclass(frozen=True, slots=True)
class LinkGraph:
    """A symmetric matrix of links, with 0 on the diagonal."""

    rows: tuple[tuple[Link, ...], ...]

    def __len__(self) -> int:
        return len(self.rows)

    def weakest(self, gpus: tuple[int, ...]) -> Link | None:
        """The worst link between two of these GPUs, if there are two."""
        return min((self.rows[a][b] for a, b in combinations(gpus, 2)), default=None)

    def names(self) -> list[list[str]]:
        return [[link_name(link) if link else "X" for link in row] for row in self.rows]
