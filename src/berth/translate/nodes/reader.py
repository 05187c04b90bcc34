"""Reads a Node, with the agent's ResourceSlice, as a NodeInfo."""

from collections.abc import Mapping
from functools import lru_cache, partial

from msgspec.structs import replace

from berth.formats.nvidia_smi import read_links
from berth.model.errors import BadInput, located, quoted
from berth.model.links import LinkGraph
from berth.model.node_info import Device, NodeDevices, NodeInfo
from berth.model.node_rules import CORDON, Taint, is_integer
from berth.model.quantity import MIB, parse_quantity
from berth.translate.nodes import tpu_shapes
from berth.translate.nodes.gpu_memory_sizes import card_size
from berth.translate.nodes.vendors import NVIDIA, TPU
from berth.translate.nodes.vgpu_annotations import read_register
from berth.translate.objects import names
from berth.translate.objects.core import Attribute, Node, ResourceSlice
from berth.translate.objects.pod_resources import parse_amounts

MAX_GPUS = 1024
"""On one node. Time-slicing can make far more than there are cards."""

MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
)

_MEMORY_LABELS = ("nvidia.com/gpu.memory", "karpenter.k8s.aws/instance-gpu-memory")
_DIVIDED_LABELS = ("cloud.google.com/gke-gpu-sharing-strategy", "cloud.google.com/gke-gpu-partition-size")
_VOLCANO_SLOTS = "volcano.sh/vgpu-number"
_EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")
_DEFAULT_PODS = 110
_card = partial(Device, device_class=NVIDIA.plugin_class)


def read_node(node: Node, published: NodeDevices | None, assume_agent: bool) -> NodeInfo:
    """`published` is the agent's inventory of the node, which overrides its labels."""
    field, amounts = (
        ("allocatable", node.status.allocatable) if node.status.allocatable else ("capacity", node.status.capacity)
    )
    with located(f"status.{field}"):
        allocatable = parse_amounts(amounts)
    count = allocatable.pop(names.GPU, 0)
    published = published or _registered_devices(node, count or allocatable.get(_VOLCANO_SLOTS, 0), assume_agent)
    if count > MAX_GPUS and not published:
        raise BadInput(
            f"status.{field}: {names.GPU}: {count} is past the limit of {MAX_GPUS} on a node; check the number"
        )
    if allocatable:
        allocatable.setdefault("pods", _DEFAULT_PODS)
    if chips := min(allocatable.pop(names.TPU, 0), MAX_GPUS):
        # Chips are counted like GPUs that a device plugin hands out.
        published = _devices(
            (
                Device(
                    tpu_shapes.model_of(node.metadata.labels.get(tpu_shapes.ACCELERATOR, "")),
                    device_class=TPU.plugin_class,
                ),
            )
            * chips,
            None,
            False,
        )
    devices = published or _labelled_devices(node, count, assume_agent)
    return NodeInfo(node.metadata.name, allocatable, devices, node.metadata.labels, _taints(node))


def with_slice(node: Node) -> Node:
    """A TPU node, labelled with the slice that it is part of."""
    meta, chips = node.metadata, (node.status.allocatable or node.status.capacity).get(names.TPU, "0")
    if not is_integer(chips) or int(chips) <= 0:
        return node
    labels = {**meta.labels, **tpu_shapes.slice_labels(meta.name, meta.labels, int(chips))}
    return replace(node, metadata=replace(meta, labels=labels))


def read_published(resource_slice: ResourceSlice) -> NodeDevices:
    """A device that the agent leaves out has failed."""
    gpus: dict[int, Device] = {}
    for position, device in enumerate(resource_slice.spec.devices):
        with located(f"spec.devices[{position}]"):
            index, model, memory = (
                device.attributes.get("index"),
                device.attributes.get("model"),
                device.capacity.get("memory"),
            )
            if index is None or index.number is None or not 0 <= index.number < MAX_GPUS or index.number in gpus:
                raise BadInput("attributes.index must be the GPU's own number, from 0")
            gpus[index.number] = _card(
                model.string if model else "", parse_quantity("memory", memory.value) if memory else 0
            )
    count = max(gpus, default=-1) + 1
    links = _links(resource_slice.metadata.annotations, count)
    failed = _card(healthy=False)
    return _devices(tuple(gpus.get(index, failed) for index in range(len(links or ()) or count)), links, True)


def read_devices(resource_slice: ResourceSlice) -> dict[int, str]:
    """The devices' names, by index."""
    numbers = (
        (device.attributes.get("index", Attribute()).number, device.name) for device in resource_slice.spec.devices
    )
    return {number: name for number, name in numbers if number is not None}


def read_clique(resource_slice: ResourceSlice) -> str | None:
    """The NVLink domain that all of the node's cards are in."""
    cliques = {device.attributes.get("clique", Attribute()).string for device in resource_slice.spec.devices}
    return cliques.pop() if len(cliques) == 1 else None


def has_agent(node: Node, published: bool) -> bool:
    """The sandbox's nodes have an inventory too, but no agent: they offer their GPUs as a device plugin would."""
    if names.GPU in node.status.allocatable or names.GPU in node.status.capacity:
        return False
    return published or any(condition.status == "True" for condition in node.status.conditions)


def _model(labels: Mapping[str, str]) -> str:
    return next((labels[key] for key in MODEL_LABELS if key in labels), "")


def is_divided(labels: Mapping[str, str]) -> bool:
    """Whether what the device plugin counts are time slices or MIG instances."""
    model, replicas = _model(labels), labels.get("nvidia.com/gpu.replicas", "1")
    if is_integer(replicas) and int(replicas) > 1:
        return True
    return model.endswith("-SHARED") or "-MIG-" in model or any(map(labels.get, _DIVIDED_LABELS))


def _registered_devices(node: Node, slots: int, assume_agent: bool) -> NodeDevices | None:
    """The GPUs that HAMi's or Volcano's plugin lists. It admits only its scheduler's pods, so Berth needs its agent."""
    cards = read_register(node.metadata.annotations) if slots and not is_divided(node.metadata.labels) else []
    if not 0 < len(cards) < min(slots, MAX_GPUS + 1):  # The annotation outlives the plugin; its resource does not.
        return None
    labels = node.metadata.labels if len({card.model for card in cards}) == 1 else {}
    # The register's own size comes last, since the plugin can be told to scale it.
    gpus = (_card(model, _memory(labels, model) or size, healthy and assume_agent) for model, size, healthy in cards)
    links = _links(node.metadata.annotations, len(cards))
    return _devices(tuple(gpus), links if links and len(links) == len(cards) else None, assume_agent)


def _labelled_devices(node: Node, count: int, exact: bool) -> NodeDevices:
    labels = node.metadata.labels
    model = _model(labels)
    if is_divided(labels):
        # A device is not a card, so it has neither memory to share nor links of its own.
        return _devices((_card(model),) * count, None, exact)
    links = _links(node.metadata.annotations, count) if count else None
    if links and count < len(links):
        # Some card is lost, and nothing says which. Only the worst link is certain.
        worst = links.weakest(tuple(range(len(links)))) or 0
        links = LinkGraph(tuple(tuple(worst * (a != b) for b in range(count)) for a in range(count)))
    return _devices((_card(model, _memory(labels, model) if count else 0),) * count, links, exact)


def _memory(labels: Mapping[str, str], model: str) -> int:
    key = next((key for key in _MEMORY_LABELS if key in labels), None)
    if key is None:
        return _known_size(model)
    if not is_integer(labels[key]) or int(labels[key]) < 0:
        raise BadInput(f"metadata.labels[{key}]: {quoted(labels[key])} is not a size; write MiB, as in 81559")
    number = int(labels[key])
    # Some releases of NVIDIA's feature discovery wrote bytes. No card has that many MiB.
    return min(number, 2**50) if number >= 64 * MIB else number * MIB


def _links(annotations: Mapping[str, str], count: int) -> LinkGraph | None:
    if not annotations.get(names.GPU_TOPOLOGY, "").strip():
        return None
    with located(f"metadata.annotations[{names.GPU_TOPOLOGY}]"):
        links = read_links(annotations[names.GPU_TOPOLOGY])
        if len(links) < count:
            raise BadInput(f"it shows {len(links)} GPUs, but the node has {count}; paste this node's own table")
    return links


def _taints(node: Node) -> tuple[Taint, ...]:
    taints = [CORDON] if node.spec.unschedulable else []
    for position, taint in enumerate(node.spec.taints):
        if taint.effect not in _EFFECTS:
            raise BadInput(
                f"spec.taints[{position}].effect: {quoted(taint.effect)} is unknown; use one of {', '.join(_EFFECTS)}"
            )
        if taint.effect != "PreferNoSchedule":
            taints.append(Taint(taint.key, taint.value, taint.effect))
    return tuple(dict.fromkeys(taints))


# Identical nodes share one NodeDevices, which makes comparing them quick.
_devices = lru_cache(maxsize=1024)(NodeDevices)
_known_size = lru_cache(maxsize=256)(card_size)
