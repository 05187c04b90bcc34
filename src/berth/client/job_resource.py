"""Which extended resource `--gpus` counts."""

import re
from dataclasses import replace

from berth.client.job_request import Order
from berth.model.gang import DeviceRequest
from berth.model.node_info import Device
from berth.translate.nodes.vendors import GPU_VENDORS, NVIDIA, vendor_of
from berth.translate.status.cluster_summary import DeviceType, Summary
from berth.translate.workloads.spec.annotations import parse_types


def with_resource(order: Order, summary: Summary | None) -> Order:
    """That of the cluster's devices which suit the job. If none is known, the name of the type decides."""
    devices = order.devices
    if not devices.gpus:
        return order
    types = parse_types(devices.gpu_type) if devices.gpu_type else ()
    request = DeviceRequest(devices.gpus, types=types, undivided=devices.gpus > 1 or bool(types))
    suitable = [kind for kind in (summary.types if summary else ()) if request.accepts(_device(kind))]
    suitable.sort(key=lambda kind: bool(kind.division))
    offered = (kind.resource for vendor in GPU_VENDORS for kind in suitable if vendor_of(kind.resource) is vendor)
    named = (
        vendor.resource
        for vendor in GPU_VENDORS
        if vendor.models and types and all(re.search(vendor.models, each, re.IGNORECASE) for each in types)
    )
    resource = next(offered, None) or next(named, NVIDIA.resource)
    return replace(order, devices=devices._replace(resource=resource))


def _device(kind: DeviceType) -> Device:
    return Device(kind.model, kind.memory // (kind.gpus or 1), division=kind.division)
