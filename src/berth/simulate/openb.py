"""Alibaba's openb node list. It counts GPUs in thousandths, so its cards are given one nominal size."""

from functools import cache

from berth.model.errors import BadInput
from berth.model.node_info import Device, NodeDevices, NodeInfo
from berth.model.quantity import MIB
from berth.simulate.columns import Column, name
from berth.simulate.table import Header, find_header, read_table
from berth.translate.nodes.plugin_devices import MAX_GPUS
from berth.translate.nodes.vendors import NVIDIA

CARD = 32_000 * MIB
PODS_PER_NODE = 1001

_COLUMNS = ("sn", "cpu_milli", "memory_mib", "gpu", "model")


def is_openb_nodes(text: str) -> bool:
    header = _header(text)
    return header is not None and "sn" in header.names


def read_openb_nodes(text: str) -> list[NodeInfo]:
    header = _header(text)
    if header is None or not set(_COLUMNS) <= set(header.names):
        raise BadInput(f"a node list needs the columns {', '.join(_COLUMNS)}")
    table = read_table(text, header)
    nodes = zip(
        Column(table, "sn").unique_names(),
        Column(table, "cpu_milli").counts(10**9),
        Column(table, "memory_mib").counts(10**9),
        Column(table, "gpu").counts(MAX_GPUS),
        Column(table, "model").read(name, ""),
        strict=True,
    )
    return [
        NodeInfo(node, {"cpu": cpu, "memory": mib * MIB, "pods": PODS_PER_NODE}, _board(model, gpus))
        for node, cpu, mib, gpus, model in nodes
    ]


def _header(text: str) -> Header | None:
    return find_header(text, _COLUMNS.__contains__)


@cache
def _board(model: str, gpus: int) -> NodeDevices:
    return NodeDevices((Device(model, CARD, device_class=NVIDIA.plugin_class),) * gpus)
