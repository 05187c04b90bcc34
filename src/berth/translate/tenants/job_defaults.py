"""What a virtual cluster's `jobs` gives the pods that do not say for themselves."""

from collections.abc import Collection
from dataclasses import replace

from berth.model.errors import BadInput
from berth.model.gang import DeviceRequest, PodRequirements
from berth.model.node_info import Device
from berth.model.quantity import format_duration
from berth.model.tenant import Tenant
from berth.translate.nodes.vendors import VENDORS
from berth.translate.objects import names

_MODEL_LABELS = frozenset(label for vendor in VENDORS for label in vendor.model_labels)
_GPU_CLASSES = frozenset(each for vendor in VENDORS if vendor.unit == "GPU" for each in vendor.classes)


def with_gpu_types(
    requirements: PodRequirements, types: tuple[str, ...], devices: Collection[Device]
) -> PodRequirements:
    """`devices` are the cluster's. They show whether these types are all of another vendor than the pod asks for."""
    request, rules = requirements.gpus, requirements.rules
    keys = {each.key for term in (rules.selector, *(rules.affinity or ())) for each in term}
    if request.types or _GPU_CLASSES.isdisjoint(request.classes) or not _MODEL_LABELS.isdisjoint(keys):
        return requirements
    typed = request._replace(types=types, undivided=True)
    listed = [device for device in devices if DeviceRequest(1, types=types).accepts(device)]
    if listed and all(device.device_class not in request.classes for device in listed):
        return requirements
    return replace(requirements, gpus=typed)


def runtime_limit(tenant: Tenant, asked: int) -> int:
    """For a job that asks for this many seconds, or with 0 for none."""
    check_runtime(tenant, asked)
    return asked or tenant.default_runtime


def check_runtime(tenant: Tenant, asked: int) -> None:
    if asked > tenant.max_runtime > 0:
        longest = format_duration(tenant.max_runtime)
        raise BadInput(f"{names.MAX_RUNTIME}: virtual cluster {tenant.name} allows {longest} at most; ask for no more")
