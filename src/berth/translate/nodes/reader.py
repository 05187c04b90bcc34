"""Reads a Node, with the agent's ResourceSlice, as a NodeInfo."""

from collections.abc import Mapping
from functools import lru_cache, partial

from msgspec.structs import replace

from berth.formats.nvidia_smi import read_links
from berth.model.errors import BadInput, located, quoted
from berth.model.links import LinkGraph
from berth.model.node_info import Device, NodeDevices, NodeInfo
from berth.model.node_rules import CORDON, Taint, is_integer
from berth.model.quantity import parse_quantity
from berth.translate.nodes import neuron, tpu_shapes
from berth.translate.nodes.declared_features import feature_labels
from berth.translate.nodes.plugin_devices import MAX_GPUS, card_memory, describe, plugin_devices
from berth.translate.nodes.vendors import NEURON, NVIDIA, vendor_of
from berth.translate.nodes.vgpu_annotations import has_register, read_register
from berth.translate.objects import names
from berth.translate.objects.core import Attribute, Node, ResourceSlice, SliceSpec
from berth.translate.objects.pod_resources import parse_amounts

MODEL_LABELS = NVIDIA.model_labels

_VOLCANO_SLOTS = "volcano.sh/vgpu-number"
_EFFECTS = ("NoSchedule", "NoExecute", "PreferNoSchedule")
_DEFAULT_PODS = 110
_CARD_CLASS = NVIDIA.plugin_class
_card = partial(Device, device_class=_CARD_CLASS)


def read_node(node: Node, published: NodeDevices | None, assume_agent: bool) -> NodeInfo:
    """`published` is the agent's inventory of the node, which overrides its labels."""
    field, amounts = (
        ("allocatable", node.status.allocatable) if node.status.allocatable else ("capacity", node.status.capacity)
    )
    with located(f"status.{field}"):
        allocatable = parse_amounts(amounts)
    counts = {name: allocatable.pop(name) for name in list(allocatable) if vendor_of(name)}
    count = counts.get(names.GPU, 0)
    published = published or _registered_devices(node, count or allocatable.get(_VOLCANO_SLOTS, 0), assume_agent)
    if count > MAX_GPUS and not published:
        raise BadInput(
            f"status.{field}: {names.GPU}: {count} is past the limit of {MAX_GPUS} on a node; check the number"
        )
    if allocatable:
        allocatable.setdefault("pods", _DEFAULT_PODS)
    devices = _all_devices(node, counts, published, assume_agent)
    return NodeInfo(node.metadata.name, allocatable, devices, node.metadata.labels, _taints(node))


def with_derived_labels(node: Node) -> Node:
    """Labels are added for the features that it declares, a TPU node's slice, and the sizes that a Neuron node runs."""
    meta, amounts = node.metadata, node.status.allocatable or node.status.capacity
    counts = {name: int(text) for name, text in amounts.items() if vendor_of(name) and is_integer(text)}
    added = feature_labels(node)
    if counts.keys() & NEURON.resources:
        added |= neuron.size_labels(meta.labels, counts)
    if counts.get(names.TPU, 0) > 0:
        added |= tpu_shapes.slice_labels(meta.name, meta.labels, counts[names.TPU])
    return replace(node, metadata=replace(meta, labels={**meta.labels, **added})) if added else node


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


def read_devices(spec: SliceSpec) -> dict[int, str]:
    """The devices' names, by index."""
    numbers = ((device.attributes.get("index", Attribute()).number, device.name) for device in spec.devices)
    return {number: name for number, name in numbers if number is not None}


def read_clique(spec: SliceSpec) -> str | None:
    """The NVLink domain that all of the node's cards are in."""
    cliques = {device.attributes.get("clique", Attribute()).string for device in spec.devices}
    return cliques.pop() if len(cliques) == 1 else None


def has_agent(node: Node, published: bool) -> bool:
    """The sandbox's nodes have an inventory too, but no agent: they offer their GPUs as a device plugin would."""
    if names.GPU in node.status.allocatable or names.GPU in node.status.capacity:
        return False
    return published or any(condition.status == "True" for condition in node.status.conditions)


def _is_divided(labels: Mapping[str, str]) -> bool:
    """Whether what NVIDIA's device plugin counts are time slices or MIG instances."""
    return bool(describe(NVIDIA, names.GPU, labels, {}).division)


def _registered_devices(node: Node, slots: int, assume_agent: bool) -> NodeDevices | None:
    """The GPUs that HAMi's or Volcano's plugin lists. It admits only its scheduler's pods, so Berth needs its agent."""
    if not slots or not has_register(node.metadata.annotations) or _is_divided(node.metadata.labels):
        return None
    cards = read_register(node.metadata.annotations)
    if not 0 < len(cards) < min(slots, MAX_GPUS + 1):  # The annotation outlives the plugin; its resource does not.
        return None
    labels = node.metadata.labels if len({card.model for card in cards}) == 1 else {}
    # The register's own size comes last, since the plugin can be told to scale it.
    gpus = (
        _card(model, card_memory(NVIDIA, labels, model) or size, healthy and assume_agent)
        for model, size, healthy in cards
    )
    links = _links(node.metadata.annotations, len(cards))
    return _devices(tuple(gpus), links if links and len(links) == len(cards) else None, assume_agent)


def _all_devices(node: Node, counts: Mapping[str, int], published: NodeDevices | None, exact: bool) -> NodeDevices:
    """Those that are listed one by one, or else NVIDIA's whole cards, and then those of every other resource."""
    listed = {vendor_of(each.name) for each in published.pools} | {NVIDIA} if published else set()
    replaced = {vendor.resource for vendor in listed if vendor}
    counted = plugin_devices(node.metadata.labels, {name: n for name, n in counts.items() if name not in replaced})
    cards = tuple(gpu for gpu in counted if gpu.device_class == _CARD_CLASS and not gpu.division)
    first, others = published or _labelled_cards(node, cards, exact), tuple(counted[len(cards) :])
    if not others:
        return first
    if not first.gpus or not first.scheduler_picks_devices:
        return _devices(first.gpus + others, first.links, False)
    return _devices(first.gpus + others, first.links, True, frozenset(gpu.device_class for gpu in others))


def _labelled_cards(node: Node, cards: tuple[Device, ...], exact: bool) -> NodeDevices:
    count = len(cards)
    links = _links(node.metadata.annotations, count) if count else None
    if links and count < len(links):
        # Some card is lost, and nothing says which. Only the worst link is certain.
        worst = links.weakest(tuple(range(len(links)))) or 0
        links = LinkGraph(tuple(tuple(worst * (a != b) for b in range(count)) for a in range(count)))
    return _devices(cards, links, exact)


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
