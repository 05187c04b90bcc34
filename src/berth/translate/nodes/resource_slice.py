"""A machine's GPUs as the ResourceSlice that `reader.read_published` reads."""

from typing import Any

from berth.model.links import LinkGraph
from berth.model.machine import DiscoveredGpu, Machine
from berth.model.quantity import MIB, format_quantity
from berth.translate.objects import names

_LONGEST_ATTRIBUTE = 64


def resource_slice(node: str, machine: Machine) -> dict[str, Any]:
    """A faulty card is left out of the devices, and keeps its row in the link table."""
    annotations = {names.GPU_TOPOLOGY: _link_table(machine.links)} if machine.links else {}
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {"name": f"{node}-gpus", "annotations": annotations},
        "spec": {
            "driver": names.DRIVER,
            "nodeName": node,
            "pool": {"name": node, "generation": 1, "resourceSliceCount": 1},
            "devices": [_device(card) for card in machine.cards if not card.fault],
        },
    }


def _device(card: DiscoveredGpu) -> dict[str, Any]:
    numbers = {"index": card.index, "numa": card.numa}
    texts = {"uuid": card.uuid, "model": card.model, "clique": card.clique}
    return {
        "name": card.device,
        "attributes": {
            **{key: {"int": number} for key, number in numbers.items() if number is not None},
            **{key: {"string": text[:_LONGEST_ATTRIBUTE]} for key, text in texts.items() if text},
        },
        # Whole MiB come back from the API server as they were written, so the agent can compare the two.
        "capacity": {"memory": {"value": format_quantity("memory", card.memory // MIB * MIB)}},
    }


def _link_table(links: LinkGraph) -> str:
    """The matrix as `nvidia-smi topo -m` prints it."""
    gpus = [f"GPU{index}" for index in range(len(links))]
    rows = [["", *gpus], *([gpu, *row] for gpu, row in zip(gpus, links.names(), strict=True))]
    return "".join("\t".join(" X " if cell == "X" else cell for cell in row) + "\n" for row in rows)
