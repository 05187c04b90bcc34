"""The links between a machine's GPUs, as `nvidia-smi topo -m` would name them."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import combinations

from berth.model.links import MAX_LINKED_GPUS, NODE, PHB, PIX, PXB, SYS, Link, LinkGraph, nvlink
from berth.nvml.library import Handle, Nvml

# NVML's levels of common ancestor. The first is two GPUs on one board.
_PCIE = {0: PIX, 10: PIX, 20: PXB, 30: PHB, 40: NODE, 50: SYS}
_P2P_OVER_NVLINK = 2


@dataclass
class _Gpu:
    handle: Handle
    bus: str | None
    to_buses: Counter[str | None] = field(default_factory=Counter)
    to_switches: int = 0


def read_wiring(nvml: Nvml) -> LinkGraph | None:
    """The link between each pair of GPUs. A pair about which NVML says nothing gets the slowest link."""
    if not 0 < nvml.count <= MAX_LINKED_GPUS:
        return None
    gpus = {index: _read_gpu(nvml, handle) for index, handle in enumerate(nvml.handles()) if handle is not None}
    rows = [[0 if a == b else SYS for b in range(nvml.count)] for a in range(nvml.count)]
    for a, b in combinations(gpus, 2):
        rows[a][b] = rows[b][a] = _link(nvml, gpus[a], gpus[b])
    return LinkGraph(tuple(map(tuple, rows)))


def _read_gpu(nvml: Nvml, handle: Handle) -> _Gpu:
    gpu = _Gpu(handle, _bus(nvml, "PciInfo", handle))
    # The bound covers all models. Asking past a card's last link gives an error, as on a card with no NVLink.
    for port in range(nvml.api.NVML_NVLINK_MAX_LINKS):
        if not nvml.ask("NvLinkState", handle, port):
            continue
        if bus := _bus(nvml, "NvLinkRemotePciInfo", handle, port):
            gpu.to_buses[bus] += 1
        # An old driver does not say what is at the far end, so it may be a switch.
        if nvml.ask("NvLinkRemoteDeviceType", handle, port) in (nvml.api.NVML_NVLINK_DEVICE_TYPE_SWITCH, None):
            gpu.to_switches += 1
    return gpu


def _bus(nvml: Nvml, question: str, *arguments: object) -> str | None:
    pci = nvml.ask(question, *arguments)
    return None if pci is None else str(pci.busId).upper()


def _link(nvml: Nvml, a: _Gpu, b: _Gpu) -> Link:
    if bonded := min(a.to_buses[b.bus], b.to_buses[a.bus]) or _through_switches(nvml, a, b):
        return nvlink(bonded)
    return _PCIE.get(nvml.ask("TopologyCommonAncestor", a.handle, b.handle), SYS)


def _through_switches(nvml: Nvml, a: _Gpu, b: _Gpu) -> int:
    """Two GPUs can each reach a switch and still not each other, as when the fabric is partitioned or not yet up."""
    bonded = min(a.to_switches, b.to_switches)
    if bonded and nvml.ask("P2PStatus", a.handle, b.handle, _P2P_OVER_NVLINK) == nvml.api.NVML_P2P_STATUS_OK:
        return bonded
    return 0
