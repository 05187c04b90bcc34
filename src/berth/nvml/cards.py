"""Reads one GPU's identity, memory and health from NVML."""

import re
from uuid import UUID

from berth.model.machine import DiscoveredGpu
from berth.nvml.library import Handle, Nvml

IN_MIG_MODE = "is in MIG mode"
LOST = "is lost"
NEEDS_RESET = "needs a reset"
NEEDS_REBOOT = "needs the node to reboot"

# By NVML's recovery action. 5 is left out: it is about the IMEX domain, and the card itself is sound.
_RECOVERY = {
    **dict.fromkeys((1, 4, 6), NEEDS_RESET),
    **dict.fromkeys((2, 7), NEEDS_REBOOT),
    3: "needs its peer-to-peer traffic to end",
}

_NUMA_MASK_WORDS = 16  # Linux has at most 1,024 NUMA nodes


def read_card(nvml: Nvml, index: int) -> DiscoveredGpu:
    handle = nvml.ask("HandleByIndex", index)
    if handle is None:
        return DiscoveredGpu(index, uuid="", model="", memory=0, fault=read_fault(nvml, index) or LOST)
    uuid, name, memory = nvml.ask("UUID", handle), nvml.ask("Name", handle), nvml.memory(handle)
    return DiscoveredGpu(
        index,
        uuid=uuid or "",
        model=_as_label(name or ""),
        memory=memory.total - memory.reserved if memory else 0,
        reserved=memory.reserved if memory else 0,
        minor=nvml.ask("MinorNumber", handle),
        numa=_numa(nvml, handle),
        clique=_clique(nvml, handle),
        # Read the fault last, or a card that fails halfway through would look healthy with no memory.
        fault=read_fault(nvml, index) or (None if uuid else LOST),
    )


def read_fault(nvml: Nvml, index: int) -> str | None:
    """Why the card cannot be used, or None. Cheap enough to call every second."""
    api = nvml.api
    try:
        handle = api.nvmlDeviceGetHandleByIndex(index)
        api.nvmlDeviceGetUUID(handle)
        if action := _RECOVERY.get(nvml.recovery_action(handle) or 0):
            return action
        mig_now, _after_reset = nvml.ask("MigMode", handle) or (0, 0)
        if mig_now:  # before memory, which such a card shows only to root
            return IN_MIG_MODE
        api.nvmlDeviceGetMemoryInfo(handle)  # unlike a name, this cannot be answered from a cache
    except api.NVMLError_NotSupported:  # it shares the host's memory
        return None
    except api.NVMLError_GpuIsLost:
        return LOST
    except api.NVMLError as error:
        return f"does not answer ({error})"
    return None


def _as_label(name: str) -> str:
    """As in nvidia.com/gpu.product."""
    return "-".join(re.sub(r"[^A-Za-z0-9_. -]", "", name).split())


def _numa(nvml: Nvml, handle: Handle) -> int | None:
    # Not NumaNodeId, which is for a GPU that is itself a node. Such nodes are numbered after those of the CPUs.
    words = nvml.ask("MemoryAffinity", handle, _NUMA_MASK_WORDS, nvml.api.NVML_AFFINITY_SCOPE_NODE) or ()
    nodes = (64 * place + bit for place, word in enumerate(words) for bit in range(64) if word >> bit & 1)
    return next(nodes, None)


def _clique(nvml: Nvml, handle: Handle) -> str | None:
    """As in nvidia.com/gpu.clique."""
    fabric = nvml.fabric(handle)
    if fabric is None or fabric.state != nvml.api.NVML_GPU_FABRIC_STATE_COMPLETED or fabric.status:
        return None
    cluster = UUID(bytes=bytes(fabric.clusterUuid))
    return f"{cluster}.{fabric.cliqueId}" if cluster.int else None
