"""A simulated GB200 NVL72 rack, with what NVIDIA's DRA driver and dra.net would publish for it."""

import uuid
from collections.abc import Iterator, Mapping

from berth.sandbox.fleet import Manifest, cpu_node

NODES, GPUS = 18, 4

_API = "resource.k8s.io/v1"
_GPU, _DOMAIN, _NET = "gpu.nvidia.com", "compute-domain.nvidia.com", "dra.net"
_PCIE_ROOT, _NUMA_NODE = "resource.kubernetes.io/pcieRoot", "resource.kubernetes.io/numaNode"
_MEMORY_MIB = 189_471


def rack(name: str = "gb200") -> list[Manifest]:
    """Its nodes and their slices. No device plugin runs there, so the nodes advertise no GPUs."""
    return [manifest for number in range(NODES) for manifest in tray(name, f"{name}-{number:02}")]


def device_classes() -> list[Manifest]:
    def of_type(driver: str, kind: str) -> str:
        return f"device.driver == '{driver}' && device.attributes['{driver}'].type == '{kind}'"

    first_channel = f"{of_type(_DOMAIN, 'channel')} && device.attributes['{_DOMAIN}'].id == 0"
    return [
        _device_class(_GPU, of_type(_GPU, "gpu"), extendedResourceName="nvidia.com/gpu"),
        _device_class("compute-domain-default-channel.nvidia.com", first_channel),
        _device_class("compute-domain-daemon.nvidia.com", of_type(_DOMAIN, "daemon")),
        _device_class(_NET, f"device.driver == '{_NET}'"),
    ]


def _device_class(name: str, selector: str, **fields: str) -> Manifest:
    spec = {"selectors": [{"cel": {"expression": selector}}], **fields}
    return {"apiVersion": _API, "kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}


def tray(rack: str, name: str) -> Iterator[Manifest]:
    node = cpu_node(name)
    node["metadata"]["labels"] |= {
        "kubernetes.io/arch": "arm64",
        "nvidia.com/gpu.clique": f"{uuid.uuid5(uuid.NAMESPACE_DNS, rack)}.32766",
        "cloud.google.com/gce-topology-block": rack,
        "cloud.google.com/gce-topology-subblock": rack,
    }
    node["spec"] = {"taints": [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]}
    for resources in (node["status"]["capacity"], node["status"]["allocatable"]):
        resources |= {"cpu": "140", "memory": "884Gi"}
    yield node
    yield _slice(name, _GPU, [_gpu(name, minor) for minor in range(GPUS)])
    yield _slice(name, _DOMAIN, [_device(f"{kind}-0", {"type": kind, "id": 0}) for kind in ("channel", "daemon")])
    yield _slice(name, _NET, [_nic(number) for number in range(GPUS)])


def _gpu(node: str, minor: int) -> Manifest:
    attributes = {
        "type": "gpu",
        "uuid": f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'gpu-{minor}.{node}')}",
        "productName": "NVIDIA GB200",
        "brand": "Nvidia",
        "architecture": "Blackwell",
        "addressingMode": "ATS",
        "resource.kubernetes.io/pciBusID": f"{minor:04}:06:00.0",
    }
    device = _device(f"gpu-{minor}", attributes | _locality(minor))
    versions = {"cudaComputeCapability": "10.0.0", "driverVersion": "580.82.7", "cudaDriverVersion": "13.0.0"}
    device["attributes"] |= {key: {"version": value} for key, value in versions.items()}
    return device | {"capacity": {"memory": {"value": f"{_MEMORY_MIB}Mi"}}}


def _nic(number: int) -> Manifest:
    attributes: dict[str, str | int] = {
        "ifName": f"gpu{number}rdma0",
        "pciAddress": f"{number:04}:03:00.0",
        "pciVendor": "Mellanox Technologies",
        "pciDevice": "MT2910 Family [ConnectX-7]",
        "state": "up",
        "type": "device",
        "rdma": True,
        "rdmaDevice": f"mlx5_{number}",
        "sriov": False,
        "virtual": False,
        "mtu": 8896,
        "numaNode": number // 2,
    }
    qualified = {f"{_NET}/{key}": value for key, value in attributes.items()}
    return _device(f"pci-{number:04}-03-00-0", qualified | _locality(number))


def _locality(number: int) -> dict[str, str | int]:
    """Each GPU shares a PCIe root with one NIC, and a Grace CPU with one other GPU."""
    return {_PCIE_ROOT: f"pci{number:04}:00", _NUMA_NODE: number // 2}


def _device(name: str, attributes: Mapping[str, str | int]) -> Manifest:
    kinds = {str: "string", int: "int", bool: "bool"}
    return {"name": name, "attributes": {key: {kinds[type(value)]: value} for key, value in attributes.items()}}


def _slice(node: str, driver: str, devices: list[Manifest]) -> Manifest:
    pool = {"name": node, "generation": 1, "resourceSliceCount": 1}
    spec = {"driver": driver, "nodeName": node, "pool": pool, "devices": devices}
    return {"apiVersion": _API, "kind": "ResourceSlice", "metadata": {"name": f"{node}-{driver}"}, "spec": spec}
