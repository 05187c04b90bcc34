import msgspec
import pytest

from berth.agent.grants import Booking, bookings_of, grants_of
from berth.model.errors import BadInput
from berth.model.machine import DiscoveredGpu, Machine
from berth.model.quantity import GIB, MIB
from berth.translate.objects.resource_claims import ResourceClaim

MACHINE = Machine(
    (
        DiscoveredGpu(0, "GPU-A", "", 24 * GIB, reserved=400 * MIB),
        DiscoveredGpu(1, "GPU-B", "", 48 * GIB),
        DiscoveredGpu(2, "GPU-C", "", 48 * GIB, fault="reported Xid 79"),
    )
)


def result(device, request="gpus", **fields):
    return {"request": request, "driver": "gpu.berth.dev", "pool": "node", "device": device, **fields}


def share(memory, driver="gpu.berth.dev", **fields):
    return {"opaque": {"driver": driver, "parameters": {"memory": memory}}, **fields}


def grants(results, config=(), driver_limits=False):
    claim = msgspec.convert(
        {"status": {"allocation": {"devices": {"results": results, "config": config}}}}, ResourceClaim
    )
    return {grant.request: grant.variables(driver_limits) for grant in grants_of(claim, "node", MACHINE)}


def test_each_request_gets_its_own_cards_and_other_drivers_are_ignored():
    results = [result("gpu-b"), result("gpu-a"), result("gpu-b", "init"), result("nic", "net", driver="example.com")]
    assert grants(results, [share("1Gi", driver="example.com")]) == {
        "gpus": {"NVIDIA_VISIBLE_DEVICES": "void", "BERTH_GPU_UUIDS": "GPU-A,GPU-B"},
        "init": {"NVIDIA_VISIBLE_DEVICES": "void", "BERTH_GPU_UUIDS": "GPU-B"},
    }


def test_a_shares_fraction_is_of_the_largest_card_and_leaves_room_for_the_context():
    assert grants([result("gpu-a"), result("gpu-b")], [share("8Gi")])["gpus"] == {
        "NVIDIA_VISIBLE_DEVICES": "void",
        "BERTH_GPU_UUIDS": "GPU-A,GPU-B",
        "BERTH_GPU_MEMORY": "8589934592",
        "BERTH_GPU_MEMORY_LIMIT": "8589934592",
        "BERTH_GPU_FRACTION": "0.125",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.125",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=8192M,1=8192M",
    }


def test_under_the_drivers_limit_the_fraction_is_of_that_limit():
    variables = grants([result("gpu-b")], [share("10Gi")], driver_limits=True)["gpus"]
    told = {"NVIDIA_GPU_MEMORY_REQUEST": "0", "NVIDIA_GPU_MEMORY_LIMIT": "10240", "BERTH_GPU_FRACTION": "0.9"}
    assert told.items() <= variables.items()
    assert "NVIDIA_GPU_MEMORY_LIMIT" not in grants([result("gpu-b")], driver_limits=True)["gpus"]


def test_a_share_that_was_sized_by_the_cards_total_still_starts():
    assert 0.9 < float(grants([result("gpu-a")], [share("24976Mi")])["gpus"]["BERTH_GPU_FRACTION"]) < 1


def test_an_init_containers_turn_on_a_card_adds_nothing_to_its_booking():
    requests = grants([result("gpu-a"), result("gpu-a", "init")], [share("4Gi")])
    assert bookings_of(requests.values()) == {"GPU-A": Booking(4 * GIB, 4 * GIB, enforced=True)}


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
        (result("gpu-a"), [share("25Gi")], "the card's 24976Mi"),
    ],
)
def test_what_cannot_be_honoured_names_its_cause(bad, config, cause):
    with pytest.raises(BadInput, match=cause):
        grants([result("gpu-b"), bad], config)
