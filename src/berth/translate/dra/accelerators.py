"""The GPUs and TPU chips among a node's published devices, as the devices that guarantees are made of."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from berth.formats.nvidia_smi import read_links
from berth.model.claims import DeviceId
from berth.model.errors import located
from berth.model.links import LinkGraph
from berth.model.node_info import Device
from berth.translate.dra.slices import SliceDevice
from berth.translate.nodes import tpu_shapes
from berth.translate.nodes.gpu_memory_sizes import card_size
from berth.translate.nodes.plugin_devices import mig_instance
from berth.translate.nodes.vendors import BY_DRIVER, TPU
from berth.translate.objects import names

_BUS = "resource.kubernetes.io/pciBusID"


def accelerators_among(devices: Iterable[SliceDevice]) -> dict[SliceDevice, Device]:
    """Each is one pod's at a time, and no part of another. So a shared card is none, nor is a part yet to be cut."""
    found = [each for each in devices if each.id.driver in BY_DRIVER and each.reach.node and not each.shared]
    found = [each for each in found if _text(each, "type") != "vfio" and not (each.counters and _division(each))]
    siblings = Counter(_text(each, "parentPciAddr") for each in found)
    return {each: _device(each, siblings) for each in sorted(found, key=lambda each: (each.id.driver, _numbers(each)))}


def link_table(annotations: Mapping[str, str]) -> LinkGraph | None:
    with located(f"metadata.annotations[{names.GPU_TOPOLOGY}]"):
        return read_links(text) if (text := annotations.get(names.GPU_TOPOLOGY, "")).strip() else None


def rows_in(links: LinkGraph, devices: Sequence[SliceDevice]) -> dict[DeviceId, int] | None:
    """Each card's row of the table, or None if that cannot be told."""
    if any(map(_division, devices)) or len(devices) > len(links):
        return None
    if len(devices) == len(links):  # nvidia-smi numbers cards by their PCI address, and the driver by their minor.
        by_bus = all(_BUS in each.attributes for each in devices)
        ordered = sorted(devices, key=lambda each: str(each.attributes[_BUS]).lower()) if by_bus else devices
        return {each.id: row for row, each in enumerate(ordered)}
    rows = {each.id: next(iter(_numbers(each)), len(links)) for each in devices}
    return rows if max(rows.values()) < len(links) and len({*rows.values()}) == len(rows) else None


def _device(device: SliceDevice, siblings: Mapping[str, int]) -> Device:
    vendor, division = BY_DRIVER[device.id.driver], _division(device)
    if vendor is TPU:
        return Device(tpu_shapes.model_of(_text(device, "accelerator")), device_class=vendor.driver_class)
    memory = device.capacity.get(f"{vendor.driver}/memory")
    model, part = _text(device, "productName"), 1.0
    if re.search(r"[1-7]g\.", division):
        model, part = f"{model} MIG {division}", mig_instance(Device(model, card_size(model)), division).part
    elif division:
        model, part = f"{model} {division}", 1 / siblings[_text(device, "parentPciAddr")]
    return Device(model, memory.value // 1000 if memory else 0, True, vendor.driver_class, division, part)


def _division(device: SliceDevice) -> str:
    if _text(device, "type") == "mig":
        return _text(device, "profile") or "MIG"
    return (_text(device, "partitionProfile") or "partition") if _text(device, "parentPciAddr") else ""


def _text(device: SliceDevice, name: str) -> str:
    value = device.attributes.get(f"{device.id.driver}/{name}")
    return value if isinstance(value, str) else ""


def _numbers(device: SliceDevice) -> list[int]:
    return [int(each) for each in re.findall(r"[0-9]{1,9}", device.id.name)]
