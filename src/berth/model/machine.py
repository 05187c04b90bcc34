"""A machine's GPUs, as its driver shows them."""

from dataclasses import dataclass

from berth.model.links import LinkGraph


@dataclass(frozen=True, slots=True)
class DiscoveredGpu:
    index: int
    uuid: str
    """Empty if the card failed before it was ever read. It then has a fault, and cannot be named to Kubernetes."""
    model: str
    memory: int
    """The bytes that programs can have, which CUDA reports as the total. 0 for a GPU that shares the host's memory."""
    numa: int | None = None
    clique: str | None = None
    """The NVLink domain, where that reaches beyond the machine."""
    fault: str | None = None
    """Why it is not offered, as in "is in MIG mode"."""
    reserved: int = 0
    """The bytes that the driver keeps for itself. nvidia-smi's total includes them."""
    minor: int | None = None
    """The N of /dev/nvidiaN, which need not be the index."""

    @property
    def device(self) -> str:
        """Its name in Kubernetes. An index can pass to another card after a reboot, and a UUID cannot."""
        return self.uuid.lower()


@dataclass(frozen=True, slots=True)
class Machine:
    cards: tuple[DiscoveredGpu, ...] = ()
    links: LinkGraph | None = None
    """By the cards' indices, faulty ones included. A machine with none, or too many for a graph, has none."""
    driver: str = ""
    """Its version, as in 580.82.07."""
