"""The accelerators that Berth knows. Everything that differs between vendors is a column of this table."""

import re
from functools import lru_cache
from typing import NamedTuple

from berth.model.node_info import DeviceClass
from berth.translate.objects import names


class Vendor(NamedTuple):
    name: str
    resource: str
    """Its device plugin's extended resource. By custom, that is also the key of the taint on its nodes."""
    driver: str = ""
    """Its DRA driver."""
    unit: str = "GPU"
    model_labels: tuple[str, ...] = ()
    memory_labels: tuple[str, ...] = ()
    division_resources: str = ""
    """A pattern for the resources that each count one division of a card. Its group is the division's name."""
    core_resource: str = ""
    """A second resource, which counts the cores of the same devices."""
    aliases: tuple[str, ...] = ()
    """Other names for `resource`."""
    models: str = ""
    """A pattern that tells its types by their names, for when there is no cluster to ask."""

    @property
    def resources(self) -> tuple[str, ...]:
        """Those that count the devices of `plugin_class`."""
        return tuple(filter(None, (self.resource, self.core_resource, *self.aliases)))

    @property
    def plugin_class(self) -> DeviceClass:
        """That of the devices that a pod gets by asking for `resource`."""
        return DeviceClass(self.resource, self.unit)

    @property
    def driver_class(self) -> DeviceClass:
        """That of the devices that a pod gets through a claim for `driver`."""
        return DeviceClass(self.driver, self.unit)

    @property
    def classes(self) -> tuple[DeviceClass, ...]:
        """Those that its undivided devices can have."""
        return (self.plugin_class, self.driver_class) if self.driver else (self.plugin_class,)


NVIDIA = Vendor(
    "NVIDIA",
    names.GPU,
    "gpu.nvidia.com",
    model_labels=("nvidia.com/gpu.product", "cloud.google.com/gke-accelerator", "karpenter.k8s.aws/instance-gpu-name"),
    memory_labels=("nvidia.com/gpu.memory", "karpenter.k8s.aws/instance-gpu-memory"),
    division_resources=r"nvidia\.com/(?:mig-|gpu\.(?=shared$))(.+)",
)
AMD = Vendor(
    "AMD",
    "amd.com/gpu",
    "gpu.amd.com",
    model_labels=("amd.com/gpu.product-name", "karpenter.k8s.aws/instance-gpu-name"),
    memory_labels=("amd.com/gpu.vram",),
    division_resources=r"amd\.com/([a-z]px_nps[0-9])",
    models=r"amd|instinct|radeon|\bmi[0-9]|px_nps",
)
GAUDI = Vendor("Gaudi", "habana.ai/gaudi", unit="Gaudi card", models="gaudi")
NEURON = Vendor(
    "Neuron",
    "aws.amazon.com/neuron",
    unit="Neuron device",
    core_resource="aws.amazon.com/neuroncore",
    aliases=("aws.amazon.com/neurondevice",),
    models=r"neuron|trainium|inferentia|\b(trn|inf)[0-9]",
)
TPU = Vendor("TPU", names.TPU, "tpu.google.com", unit="TPU chip")

VENDORS = (NVIDIA, AMD, GAUDI, NEURON, TPU)
BY_DRIVER = {vendor.driver: vendor for vendor in VENDORS if vendor.driver}
GPU_VENDORS = tuple(vendor for vendor in VENDORS if vendor is not TPU)
"""Those whose devices are counted one by one, as `gpus`. TPUs come in slices."""


@lru_cache(maxsize=1024)
def vendor_of(name: str) -> Vendor | None:
    """Of an extended resource, or of a DRA driver."""
    own = (each for each in VENDORS if name in each.resources or re.fullmatch(each.division_resources, name))
    return BY_DRIVER.get(name) or next(own, None) if name else None


def class_of(resource: str) -> DeviceClass:
    """That of the devices which this resource of a vendor counts."""
    vendor = vendor_of(resource)
    assert vendor
    return vendor.plugin_class if resource in vendor.resources else DeviceClass(resource, vendor.unit)


def division_in(resource: str) -> str:
    """The division that a resource's name gives, if it gives one."""
    found = (vendor := vendor_of(resource)) and re.fullmatch(vendor.division_resources, resource)
    return found[1] if found else ""
