"""The devices that device plugins count on a node, described from its labels."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

from berth.model.errors import BadInput, quoted
from berth.model.node_info import Device
from berth.model.node_rules import is_integer
from berth.model.quantity import GIB, MIB
from berth.translate.nodes import neuron, tpu_shapes
from berth.translate.nodes.gpu_memory_sizes import card_size
from berth.translate.nodes.vendors import AMD, NEURON, NVIDIA, TPU, Vendor, class_of, division_in, vendor_of

MAX_GPUS = 1024
"""Of one resource on one node. Time-slicing can make far more than there are cards."""

SHARED = "SHARED"
"""NVIDIA's word for a time slice."""

_GKE_SHARING = "cloud.google.com/gke-gpu-sharing-strategy"
_GKE_CLIENTS = "cloud.google.com/gke-max-shared-clients-per-gpu"
_GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
_AMD_PARTITION = "amd.com/compute-memory-partition"
_AMD_PARTITIONS_PER_CARD = {"dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
_FOUR_MIG_SLICES = ("A30", "RTX-PRO-6000")
"""Other cards have seven."""

_USABLE = 0.88
"""The least that a MIG instance has of the memory in its name."""

_known_size = lru_cache(maxsize=256)(card_size)


def plugin_devices(labels: Mapping[str, str], counts: Mapping[str, int]) -> list[Device]:
    """`counts` has extended resources of the vendors. Each vendor's main resource comes before its others."""
    devices: list[Device] = []
    for resource in sorted(counts, key=lambda name: (name != NVIDIA.resource, bool(division_in(name)), name)):
        vendor = vendor_of(resource)
        if vendor and vendor is not NEURON and counts[resource] > 0:
            devices += [describe(vendor, resource, labels, counts)] * min(counts[resource], MAX_GPUS)
    return devices + neuron.devices(labels, counts)[:MAX_GPUS]


def describe(vendor: Vendor, resource: str, labels: Mapping[str, str], counts: Mapping[str, int]) -> Device:
    """One of the devices that this resource counts."""
    if vendor is TPU:
        return Device(tpu_shapes.model_of(labels.get(tpu_shapes.ACCELERATOR, "")), device_class=vendor.plugin_class)
    model = next((labels[key] for key in vendor.model_labels if key in labels), "" if vendor is NVIDIA else vendor.name)
    if vendor is NVIDIA:
        return _nvidia(model, resource, labels, counts)
    card = Device(model, card_memory(vendor, labels, model), device_class=class_of(resource))
    style = division_in(resource) or labels.get(_AMD_PARTITION, "") if vendor is AMD else ""
    if parts := _AMD_PARTITIONS_PER_CARD.get(style[:3].lower()):
        parts = 6 if parts == 8 and card.is_type("MI300A") else parts
        return _divided(card, f"{model}-{style}", style, 1 / parts)
    return card


def card_memory(vendor: Vendor, labels: Mapping[str, str], model: str) -> int:
    key = next((key for key in vendor.memory_labels if key in labels), None)
    return _known_size(model) if key is None else _size(labels, key)


def mig_instance(card: Device, profile: str, memory: int = 0) -> Device:
    """Its part of the card is its part of the compute or of the memory, whichever is larger."""
    found = re.search(r"([1-9])g\.([0-9]{1,4})gb", profile)
    slices, gigabytes = map(int, found.groups()) if found else (1, 0)
    sold = re.search(r"([0-9]{1,4})GB", card.model, re.IGNORECASE)
    whole = int(sold[1]) if sold else card.memory / GIB
    eighths = round(8 * gigabytes / whole) if whole else 0
    part = max(slices / (4 if any(map(card.is_type, _FOUR_MIG_SLICES)) else 7), eighths / 8)
    instance = _divided(card, f"{card.model}-MIG-{profile}", profile, min(part, 1))
    return replace(instance, memory=memory or int(gigabytes * _USABLE * 1024) * MIB)


def _nvidia(product: str, resource: str, labels: Mapping[str, str], counts: Mapping[str, int]) -> Device:
    # A renamed resource's labels keep the name that it had.
    prefix = resource.removesuffix(".shared")
    product = labels.get(f"{prefix}.product", product)
    model, single, profile = product.removesuffix(f"-{SHARED}").partition("-MIG-")
    if prefix != NVIDIA.resource:
        profile = division_in(prefix)
    profile = profile or labels.get(_GKE_PARTITION, "")
    # Under the single strategy, the label for a card's memory gives an instance's.
    memory = _known_size(model) if single and prefix == NVIDIA.resource else card_memory(NVIDIA, labels, model)
    device = Device(model, memory, device_class=class_of(resource))
    if profile:
        own = f"{prefix}.memory"
        has_own = own in labels and (single or prefix != NVIDIA.resource)
        device = mig_instance(device, profile, _size(labels, own) if has_own else 0)
    replicas = _number(labels, f"{prefix}.replicas") or _number(labels, _GKE_CLIENTS)
    if counts.get(f"{resource}.shared") or not (
        replicas > 1 or resource != prefix or product.endswith(f"-{SHARED}") or labels.get(_GKE_SHARING)
    ):
        return device
    replicas = replicas or counts.get(resource, 0) // (_number(labels, f"{prefix}.count") or MAX_GPUS) or 1
    return _divided(device, f"{device.model}-{SHARED}", f"{profile} {SHARED}".strip(), device.part / replicas)


def _divided(card: Device, model: str, division: str, part: float) -> Device:
    return Device(model.lstrip("-"), 0, True, card.device_class, division, part, card=card.card or card)


def _number(labels: Mapping[str, str], key: str) -> int:
    return max(0, int(labels[key])) if is_integer(labels.get(key, "")) else 0


def _size(labels: Mapping[str, str], key: str) -> int:
    if gigabytes := re.fullmatch(r"([0-9]{1,6})G", labels[key]) if key in AMD.memory_labels else None:
        return int(gigabytes[1]) * GIB
    if not is_integer(labels[key]) or int(labels[key]) < 0:
        raise BadInput(f"metadata.labels[{key}]: {quoted(labels[key])} is not a size; write MiB, as in 81559")
    number = int(labels[key])
    # Some releases of NVIDIA's feature discovery wrote bytes. No card has that many MiB.
    return min(number, 2**50) if number >= 64 * MIB else number * MIB
