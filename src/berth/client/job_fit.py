"""Fits a job to the nodes: which resource `--gpus` counts, its part of a node, and whether any could hold it."""

import re
from collections.abc import Iterator
from dataclasses import replace

from berth.client.job_request import Order
from berth.model.errors import BadInput, quoted
from berth.model.gang import DeviceRequest
from berth.model.node_info import Device
from berth.model.quantity import GIB, MIB, format_amount, format_quantity, format_size, parse_quantity, parse_size
from berth.translate.nodes.vendors import GPU_VENDORS, NVIDIA, vendor_of
from berth.translate.objects import names
from berth.translate.status.cluster_summary import DeviceType, NodeKind, Overview, Summary
from berth.translate.workloads.spec.annotations import parse_types

_USABLE = 0.9
"""The rest of a node is left for the small pods that come and go there, so that they keep no GPU idle."""

_ANYWAY = "If such nodes may be added, --wait-for-nodes submits it anyway"


def with_resource(order: Order, summary: Summary | None) -> Order:
    """That of the cluster's devices which suit the job. If none is known, the name of the type decides."""
    devices, types = order.devices, _request(order).types
    if not devices.gpus:
        return order
    suitable = sorted(_suitable(order, summary) if summary else (), key=lambda kind: bool(kind.division))
    wide = [kind for kind in suitable if any(each.gpus >= devices.gpus for each in kind.node_kinds)] or suitable
    offered = (kind.resource for vendor in GPU_VENDORS for kind in wide if vendor_of(kind.resource) is vendor)
    named = (
        vendor.resource
        for vendor in GPU_VENDORS
        if vendor.models and types and all(re.search(vendor.models, each, re.IGNORECASE) for each in types)
    )
    resource = next(offered, None) or next(named, NVIDIA.resource)
    return replace(order, devices=devices._replace(resource=resource))


def check_possible(order: Order, summary: Summary) -> None:
    """Refuses a pod that no node could hold, however idle."""
    request, gpu_types = _request(order), [kind for kind in summary.types if kind.resource != names.TPU]
    if not request.count or not all(kind.node_kinds for kind in summary.types):  # An older scheduler does not say.
        return
    if not (suitable := _suitable(order, summary)):
        models = ", ".join(quoted(kind.model) for kind in gpu_types if kind.model)
        if request.types and models:
            wanted = quoted(",".join(request.types))
            raise BadInput(f"--gpu-type: no GPU here is {wanted}; use words from one of {models}. {_ANYWAY}")
        if request.types and gpu_types:
            raise BadInput(f"--gpu-type: no node here says which GPUs it has; leave it out. {_ANYWAY}")
        raise BadInput(f"--gpus: no node here has {'whole ' * bool(gpu_types)}GPUs. {_ANYWAY}")
    if request.count > (widest := max(each.gpus for kind in suitable for each in kind.node_kinds)):
        total = request.count * order.devices.pods
        each = next(count for count in range(widest, 0, -1) if total % count == 0)
        raise BadInput(
            f"--gpus is for each node, and none has more than {widest} that suit; "
            f"for {total} in all, use --gpus {each} --nodes {total // each}. {_ANYWAY}"
        )
    if all(cards := [_device(kind).memory for kind in suitable]) and request.memory > max(cards):
        raise BadInput(f"--gpu-memory: the largest card that suits has {format_size(max(cards))}. {_ANYWAY}")
    for name, text in order.requests.items():
        most = max(each.largest.get(name, 0) for kind in suitable for each in kind.node_kinds)
        if 0 < most < parse_quantity(name, text):
            raise BadInput(f"--{name}: the largest node that suits has {format_amount(name, most)}. {_ANYWAY}")


def with_default_requests(order: Order, summary: Summary) -> Order:
    """Its devices' part of the smallest node that suits, so that the defaults rule no node out."""
    share, count = _request(order).memory, order.devices.chips or _request(order).count
    hosts = [
        (count * _USABLE * (share / card if share else 1), nodes)
        for kind, nodes in _hosts(order, summary)
        if share <= (card := _device(kind).memory)
    ]
    cpu = int(min((part * nodes.cpu_each for part, nodes in hosts), default=0))
    memory = int(min((part * nodes.memory_each for part, nodes in hosts), default=0))
    amounts = {
        "cpu": cpu - cpu % (1000 if cpu > 8000 else 10),
        "memory": memory - memory % (GIB if memory > 8 * GIB else MIB),
    }
    requests = {name: format_quantity(name, n) for name, n in amounts.items() if n and name not in order.requests}
    return replace(order, default_requests=requests)


def advice(order: Order, summary: Summary) -> Iterator[str]:
    devices, hosts = order.devices, [nodes for _, nodes in _hosts(order, summary)]
    if devices.pods == 1 or not devices.gpus or not hosts:
        return
    room = sum(nodes.nodes * (nodes.gpus // devices.gpus) for nodes in hosts)
    if room < devices.pods and names.GPU_MEMORY not in order.annotations:
        yield f"the nodes that suit could hold {room} of its {devices.pods} pods, so it will wait for more"
    counts = {
        name: count * devices.gpus // nodes.gpus for nodes in hosts for name, count in nodes.network_resources.items()
    }
    offers = [f"add --resource {name}={max(1, count)}" for name, count in counts.items()]
    if claimed := sorted({name for nodes in hosts for name in nodes.network_claims}):
        offers.append(f"for {' or '.join(claimed)}, name a ResourceClaimTemplate in --claim")
    if offers and not order.claims and counts.keys().isdisjoint(order.resources):
        yield f"nodes that suit have a fast network, which this job will not use; {'; or '.join(offers)}"


def guarantee_advice(order: Order, namespace: str, overview: Overview) -> Iterator[str]:
    """For a job that may not borrow. Only the overview's detail says which teams a namespace is in."""
    if not overview.summary or not overview.detail:
        return
    named = order.annotations.get(names.VIRTUAL_CLUSTER)
    teams = [named] if named else overview.detail.teams_of.get(namespace, [])
    if any(each.name in teams and each.guaranteed > each.unseated for each in overview.summary.virtual_clusters):
        return
    lack = (
        f"no devices are guaranteed to {' or '.join(teams)} now" if teams else f"{namespace} is in no virtual cluster"
    )
    yield f"{lack}, so this will wait; to borrow idle devices, leave out --capacity guaranteed"


def launcher_advice(order: Order) -> Iterator[str]:
    is_script = re.fullmatch(r"(\S*/)?python[0-9.]* (-u )?\S+\.py( .*)?", " ".join(order.command), re.DOTALL)
    if is_script and order.devices.pods > 1 and (order.devices.gpus > 1 or names.SKU in order.annotations):
        yield "this is one process in each pod; for PyTorch, put torchrun in place of python, or each may train alone"


def _request(order: Order) -> DeviceRequest:
    devices, share = order.devices, order.annotations.get(names.GPU_MEMORY)
    types = parse_types(devices.gpu_type) if devices.gpu_type else ()
    count, undivided = devices.gpus or int(bool(share)), not share and (devices.gpus > 1 or bool(types))
    return DeviceRequest(count, parse_size(share) if share else 0, types, undivided=undivided)


def _suitable(order: Order, summary: Summary) -> list[DeviceType]:
    request = _request(order)
    return [kind for kind in summary.types if kind.resource != names.TPU and request.accepts(_device(kind))]


def _hosts(order: Order, summary: Summary) -> list[tuple[DeviceType, NodeKind]]:
    devices = order.devices
    count, resource = (devices.chips, names.TPU) if devices.tpu else (_request(order).count, devices.resource)
    kinds = (
        kind for kind in (summary.types if devices.tpu else _suitable(order, summary)) if kind.resource == resource
    )
    return [(kind, nodes) for kind in kinds for nodes in kind.node_kinds if 0 < count <= nodes.gpus]


def _device(kind: DeviceType) -> Device:
    return Device(kind.model, kind.memory // (kind.gpus or 1), division=kind.division)
