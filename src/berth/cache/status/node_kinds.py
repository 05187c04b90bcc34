"""What the nodes of each device type have beside their devices. `berth submit` sizes and checks a job by it."""

from collections.abc import Hashable, Iterator

from berth.engine.engine import Engine
from berth.model.node_info import NodeInfo
from berth.model.quantity import GIB
from berth.translate.dra.slices import Flag
from berth.translate.nodes.fast_networks import NVLINK_CHANNEL_DRIVER, RDMA_ATTRIBUTE, is_fast_network
from berth.translate.status.cluster_summary import NodeKind

_SAMPLE = 8
"""Like nodes run the same DaemonSets, so a few of them tell what those take."""


def node_kinds(engine: Engine) -> Iterator[tuple[str, NodeKind]]:
    """Each with a model that such nodes have. Failed devices count, since they may come back."""
    alike: dict[Hashable, list[NodeInfo]] = {}
    for node in engine.nodes.values():
        if node.devices.gpus:
            amounts = node.allocatable
            size = amounts.get("cpu", 0), amounts.get("memory", 0) // (16 * GIB)
            alike.setdefault((node.devices, size, *filter(is_fast_network, amounts)), []).append(node)
    for nodes in alike.values():
        first, devices = nodes[0], nodes[0].devices
        cpu, memory = (min(_spare(engine, node, each) for node in nodes[:_SAMPLE]) for each in ("cpu", "memory"))
        networks = {name: count for name, count in first.allocatable.items() if count and is_fast_network(name)}
        largest = {each: max(node.allocatable.get(each, 0) for node in nodes) for each in ("cpu", "memory")}
        for model, index in {gpu.model: index for index, gpu in enumerate(devices.gpus)}.items():
            weight, total = devices.weights[index], sum(devices.weights)
            width = len(devices.pools[devices.gpus[index].device_class])
            each = cpu * weight // total, memory * weight // total
            yield model, NodeKind(len(nodes), width, *each, networks, sorted(set(_claimable_networks(first))), largest)


def _spare(engine: Engine, node: NodeInfo, resource: str) -> int:
    taken = sum(pod.requirements.amount(resource) for pod in engine.assignments_on(node.name) if pod.system)
    return max(0, node.allocatable.get(resource, 0) - taken)


def _claimable_networks(node: NodeInfo) -> Iterator[str]:
    for device in node.claimable.devices if node.claimable else ():
        if device.id.driver == NVLINK_CHANNEL_DRIVER:
            yield "an NVLink channel"
        elif device.attributes.get(RDMA_ATTRIBUTE) is Flag.TRUE:
            yield "RDMA"
