"""What a program with part of a GPU's memory is told, and how much the driver may then count against it.

The driver counts a process's CUDA context, with the kernels that it has loaded, as well as what it allocates. A
framework's fraction covers only the allocations, so the context's allowance comes off the share first.
"""

from collections.abc import Sequence
from enum import StrEnum

from berth.model.quantity import GIB, MIB

SIZE = "BERTH_GPU_MEMORY"
FRACTION = "BERTH_GPU_FRACTION"
DRIVER_LIMIT = "NVIDIA_GPU_MEMORY_LIMIT"
"""In MiB. Where a container has it, CUDA reports it as each card's size."""

_CONTEXT = GIB
"""A bare context takes about half of this on recent cards. cuBLAS and cuDNN add to it as they load kernels."""

_COLLECTIVES = GIB
"""NCCL keeps its buffers outside the framework's pool too."""


class Enforcement(StrEnum):
    """What keeps a pod to its share on a node."""

    LIMITED = "limited"
    """The driver refuses an allocation past it."""
    WATCHED = "watched"
    """The agent evicts a pod that stays over it."""
    COUNTED = "counted"
    """Nothing does, though the scheduler promises no more than a card has."""


class OverShare(StrEnum):
    """What the agent is told to do about a pod that stays over its share."""

    EVICT = "evict"
    WARN = "warn"
    IGNORE = "ignore"


def allowance(cards: int = 1) -> int:
    """Bytes on each card that a process with this many cards holds outside its framework's pool."""
    return _CONTEXT + (_COLLECTIVES if cards > 1 else 0)


def pool(share: int, cards: int = 1) -> int:
    """Bytes on each card that a framework may allocate. A small share keeps half, or it could do nothing."""
    return max(share - allowance(cards), share // 2)


def limit(share: int, cards: int = 1) -> int:
    """The most that a process which keeps to its pool holds on a card: the share, unless that is small."""
    return pool(share, cards) + allowance(cards)


def fraction(part: int, whole: int) -> str:
    """As a plain decimal, rounded down to six places."""
    millionths = min(part, whole) * 10**6 // whole
    return f"{millionths / 10**6:.6f}".rstrip("0").rstrip(".")


def share_variables(share: int, totals: Sequence[int]) -> dict[str, str]:
    """The environment of a program that has `share` bytes on each of its cards.

    `totals` has each card's size as CUDA reports it to that program, which is what frameworks take a fraction of.
    """
    part = fraction(pool(share, len(totals)), max(totals))
    return {
        SIZE: str(share),
        FRACTION: part,
        # Every release of JAX reads this name. It fails if the newer XLA_CLIENT_MEM_FRACTION is set as well.
        "XLA_PYTHON_CLIENT_MEM_FRACTION": part,
        # TensorFlow has no variable for a size, and by default takes the whole card as it starts.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": ",".join(f"{ordinal}={share // MIB}M" for ordinal in range(len(totals))),
    }
