"""Simulated nodes as plain manifests, which serve the sandbox and `berth plan` alike."""

import uuid
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, TypeAlias

from berth.formats.nvidia_smi import read_links
from berth.model.links import LinkGraph
from berth.model.machine import DiscoveredGpu, Machine
from berth.model.quantity import MIB
from berth.translate.nodes.resource_slice import resource_slice

Manifest: TypeAlias = dict[str, Any]

_EIGHT_ON_NVSWITCH = [["X" if a == b else "NV18" for b in range(8)] for a in range(8)]
_TWO_BRIDGED_PAIRS = [
    ["X", "PHB", "NV12", "PHB"],
    ["PHB", "X", "PHB", "NV12"],
    ["NV12", "PHB", "X", "PHB"],
    ["PHB", "NV12", "PHB", "X"],
]


def default_fleet() -> list[Manifest]:
    """128 H100s in two blocks of two sub-blocks, four PCIe A100s, and a node with no GPU."""
    fleet = []
    for block, subblock, position in product("ab", "12", range(4)):
        fleet += gpu_node(
            f"h100-{block}{subblock}-{position}",
            model="NVIDIA-H100-80GB-HBM3",
            memory_mib=81559,
            links=_EIGHT_ON_NVSWITCH,
            labels={
                "cloud.google.com/gce-topology-block": block,
                "cloud.google.com/gce-topology-subblock": block + subblock,
            },
        )
    fleet += gpu_node("a100-0", model="NVIDIA-A100-PCIE-40GB", memory_mib=40960, links=_TWO_BRIDGED_PAIRS)
    fleet.append(cpu_node("cpu-0"))
    return fleet


def other_accelerators() -> list[Manifest]:
    """Eight AMD cards, and two H100s that are cut into MIG instances, as their device plugins offer them."""
    machine, h100 = {"cpu": "192", "memory": "1792Gi"}, "NVIDIA-H100-80GB-HBM3"
    amd = {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM", "amd.com/gpu.vram": "192G"}
    mig = {
        "nvidia.com/gpu.product": h100,
        "nvidia.com/mig.strategy": "mixed",
        "nvidia.com/mig-1g.10gb.memory": "9984",
        "nvidia.com/mig-3g.40gb.memory": "40320",
    }
    instances = {"nvidia.com/mig-1g.10gb": "7", "nvidia.com/mig-3g.40gb": "2"}
    return [_node("mi300x-0", amd, machine | {"amd.com/gpu": "8"}), _node("mig-0", mig, machine | instances)]


def cpu_node(name: str) -> Manifest:
    return _node(name, {}, {"cpu": "32", "memory": "128Gi"})


def gpu_node(
    name: str,
    *,
    model: str,
    memory_mib: int,
    links: Sequence[Sequence[str]],
    labels: Mapping[str, str] | None = None,
) -> list[Manifest]:
    """A Node and its ResourceSlice. `links` has a row for each GPU, in nvidia-smi's words."""
    gpus = len(links)
    gpu_labels = {"nvidia.com/gpu.product": model, "nvidia.com/gpu.memory": str(memory_mib)}
    resources = {"cpu": str(24 * gpus), "memory": f"{224 * gpus}Gi", "nvidia.com/gpu": str(gpus)}
    uuids = (f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'gpu-{index}.{name}')}" for index in range(gpus))
    cards = tuple(DiscoveredGpu(index, each, model, memory_mib * MIB) for index, each in enumerate(uuids))
    inventory = resource_slice(name, Machine(cards, _graph(links)))
    return [_node(name, {**gpu_labels, **(labels or {})}, resources), inventory]


def _node(name: str, labels: Mapping[str, str], resources: Mapping[str, str]) -> Manifest:
    resources = {**resources, "ephemeral-storage": "1Ti", "pods": "110"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {
            "name": name,
            "labels": {
                "kubernetes.io/hostname": name,
                "kubernetes.io/os": "linux",
                "topology.kubernetes.io/zone": "sandbox",
                **labels,
            },
        },
        # No addresses, so the API server has nothing to dial unless the sandbox adds its own kubelet's.
        "status": {
            "capacity": dict(resources),
            "allocatable": dict(resources),
            "conditions": [{"type": "Ready", "status": "True", "reason": "Simulated"}],
        },
    }


def _graph(links: Sequence[Sequence[str]]) -> LinkGraph:
    header = " ".join(f"GPU{index}" for index in range(len(links)))
    return read_links("\n".join([header, *(f"GPU{index} {' '.join(row)}" for index, row in enumerate(links))]))
