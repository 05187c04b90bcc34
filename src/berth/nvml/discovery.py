"""This machine's GPUs and their links."""

from berth.model.errors import BadInput
from berth.model.links import LinkGraph
from berth.model.machine import Machine
from berth.nvml.cards import read_card
from berth.nvml.library import NoNvml, Nvml, open_nvml
from berth.nvml.wiring import read_wiring

__all__ = ["NoNvml", "discover", "read_machine"]


def discover(links: LinkGraph | None = None) -> Machine:
    """Read the machine once. `links` stands in for the links that NVML reports."""
    with open_nvml() as nvml:
        return read_machine(nvml, links)


def read_machine(nvml: Nvml, links: LinkGraph | None) -> Machine:
    if links is None:
        links = read_wiring(nvml)
    elif len(links) != nvml.count:
        raise BadInput(
            f"the link table is for {len(links)} GPUs but this machine has {nvml.count}; "
            "give the output of `nvidia-smi topo -m` from this machine, or no table"
        )
    # Read the cards after the links, so that a card that fails in between is reported as faulty.
    return Machine(tuple(read_card(nvml, index) for index in range(nvml.count)), links, nvml.driver_version())
