"""The accelerators that Berth knows. Everything that differs between vendors is a column of this table."""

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
)
GAUDI = Vendor("Gaudi", "habana.ai/gaudi", unit="Gaudi card", model_labels=("habana.ai/product.name",))
NEURON = Vendor("Neuron", "aws.amazon.com/neuron", unit="Neuron device", core_resource="aws.amazon.com/neuroncore")
TPU = Vendor("TPU", names.TPU, "tpu.google.com", unit="TPU chip")

VENDORS = (NVIDIA, AMD, GAUDI, NEURON, TPU)
BY_DRIVER = {vendor.driver: vendor for vendor in VENDORS if vendor.driver}
