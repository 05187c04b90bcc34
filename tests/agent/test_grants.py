import msgspec
import pytest

from berth.agent.grants import grants_of
from berth.model.errors import BadInput
from berth.model.machine import DiscoveredGpu, Machine
from berth.model.quantity import GIB
from berth.translate.objects.resource_claims import ResourceClaim

MACHINE = Machine(
    (
        DiscoveredGpu(0, "GPU-A", "", 24 * GIB),
        DiscoveredGpu(1, "GPU-B", "", 48 * GIB),
        DiscoveredGpu(2, "GPU-C", "", 48 * GIB, fault="reported Xid 79"),
    )
)


def result(device, request="gpus", **fields):
    return {"request": request, "driver": "gpu.berth.dev", "pool": "node", "device": device, **fields}


def share(memory, driver="gpu.berth.dev", **fields):
    return {"opaque": {"driver": driver, "parameters": {"memory": memory}}, **fields}


def grants(results, config=()):
    claim = msgspec.convert(
        {"status": {"allocation": {"devices": {"results": results, "config": config}}}}, ResourceClaim
    )
    return {grant.request: grant.variables() for grant in grants_of(claim, "node", MACHINE)}


def test_each_request_gets_its_own_cards_and_other_drivers_are_ignored():
    results = [result("gpu-b"), result("gpu-a"), result("gpu-b", "init"), result("nic", "net", driver="example.com")]
    assert grants(results, [share("1Gi", driver="example.com")]) == {
        "gpus": {"NVIDIA_VISIBLE_DEVICES": "void", "BERTH_GPU_UUIDS": "GPU-A,GPU-B"},
        "init": {"NVIDIA_VISIBLE_DEVICES": "void", "BERTH_GPU_UUIDS": "GPU-B"},
    }


def test_a_share_is_a_fraction_of_the_largest_card_rounded_down():
    assert grants([result("gpu-a"), result("gpu-b")], [share("8Gi")])["gpus"] == {
        "NVIDIA_VISIBLE_DEVICES": "void",
        "BERTH_GPU_UUIDS": "GPU-A,GPU-B",
        "BERTH_GPU_MEMORY": "8589934592",
        "BERTH_GPU_FRACTION": "0.166666",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.166666",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=8192M,1=8192M",
    }


@pytest.mark.parametrize(("memory", "fraction"), [("24Gi", "1"), ("1Mi", "0.00004"), (3000000000, "0.116415")])
def test_a_fraction_is_a_plain_decimal(memory, fraction):
    assert grants([result("gpu-a")], [share(memory)])["gpus"]["BERTH_GPU_FRACTION"] == fraction


def test_another_allocators_alternatives_and_configuration_by_request():
    results = [result("gpu-a", "first/small"), result("gpu-b", "second")]
    found = grants(results, [share("1Gi", source="FromClass"), share("2Gi", requests=["first"])])
    assert {name: int(each["BERTH_GPU_MEMORY"]) for name, each in found.items()} == {"first": 2 * GIB, "second": GIB}


@pytest.mark.parametrize(
    ("bad", "config", "cause"),
    [
        (result("gpu-z"), [], "node has no device gpu-z"),
        (result("gpu-a", pool="other"), [], "is in the pool other"),
        (result("gpu-c"), [], r"GPU 2 \(GPU-C\) reported Xid 79"),
        (result("gpu-a"), [share("lots")], "parameters.memory: 'lots' is not a quantity"),
        (result("gpu-a"), [share("0")], "give from 1Mi"),
        (result("gpu-a"), [share("25Gi")], "the card's 24Gi"),
    ],
)
def test_what_cannot_be_honoured_names_its_cause(bad, config, cause):
    with pytest.raises(BadInput, match=cause):
        grants([result("gpu-b"), bad], config)
