"""Signs of NVIDIA's device plugin. While the kubelet remembers it, GPU pods that use a claim fail for good."""

from collections.abc import Collection
from pathlib import Path

from berth.agent.offer import Refusal
from berth.translate.objects import names

_SOCKETS = ("nvidia-gpu*.sock", "nvidia.sock", "nvidiaGPU*.sock")
"""The sockets of NVIDIA's plugin, old and new, and of GKE's. MIG sockets are left out: the agent skips those cards."""


def check_stock_plugin(capacity: Collection[str], directory: Path) -> Refusal | None:
    """`capacity` is the Node's, and `directory` is the kubelet's for device plugins."""
    checkpoint = directory / "kubelet_internal_checkpoint"
    signs = [f"its socket {path.name}" for pattern in _SOCKETS for path in sorted(directory.glob(pattern))]
    if names.GPU in capacity:
        signs.append(f"{names.GPU} in the Node's capacity")
    if _mentions_gpus(checkpoint):
        signs.append("its entries in the kubelet's checkpoint")
    if not signs:
        return None
    return Refusal(
        "StockDevicePlugin",
        f"NVIDIA's device plugin serves this node or has left its state ({', '.join(signs)}); to use the agent, "
        f"stop the plugin and end the pods that it gave GPUs, delete {checkpoint}, restart the kubelet, "
        f"and remove {names.GPU} from the Node's status.capacity and status.allocatable",
    )


def _mentions_gpus(checkpoint: Path) -> bool:
    # The kubelet's checkpoint format is private, but every version has the resource's name in quotes.
    try:
        return f'"{names.GPU}"'.encode() in checkpoint.read_bytes()
    except FileNotFoundError:
        return False
