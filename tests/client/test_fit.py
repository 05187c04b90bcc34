"""What `berth submit` makes of the scheduler's summary of the nodes."""

from dataclasses import replace

import pytest

from berth.cache.status.summary import summarise
from berth.client.job_fit import advice, check_possible, with_default_requests, with_resource
from berth.client.job_request import Devices, Order, read_devices
from berth.model.errors import BadInput
from berth.sandbox.fleet import cpu_node, default_fleet, other_accelerators
from berth.sandbox.nvl72 import device_classes, rack
from berth.translate.objects import names
from tests.build import loaded, node, pod, tpu_slice


def summary_of(*manifests):
    return summarise(loaded(*manifests).cluster)


@pytest.fixture(scope="module")
def fleet():
    return summary_of(*default_fleet(), *other_accelerators())


def order(summary, gpus=0, nodes=1, gpu_type=None, share=None, **fields):
    annotations = {names.GPU_MEMORY: share} if share else {}
    return with_resource(Order("t", "x", [], Devices(nodes, gpus, gpu_type), annotations, **fields), summary)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"gpus": 16}, "none has more than 8 .* use --gpus 8 --nodes 2"),
        ({"gpus": 6, "nodes": 2, "gpu_type": "A100"}, "for 12 in all, use --gpus 4 --nodes 3"),
        ({"gpus": 1, "gpu_type": "H1OO"}, "no GPU here is 'H1OO'; .*'NVIDIA-H100-80GB-HBM3'"),
        ({"share": "50GB", "gpu_type": "A100"}, "largest card that suits has 40"),
    ],
)
def test_what_no_node_could_hold_is_refused_with_what_would_work(fleet, asked, message):
    with pytest.raises(BadInput, match=f"{message}.*--wait-for-nodes"):
        check_possible(order(fleet, **asked), fleet)


def test_a_cluster_with_no_gpus_refuses_only_jobs_that_want_them():
    summary = summary_of(cpu_node("n"))
    check_possible(order(summary), summary)
    with pytest.raises(BadInput, match="no node here has GPUs"):
        check_possible(order(summary, 1), summary)


@pytest.mark.parametrize(
    ("asked", "requests"),
    [
        ({"gpus": 8, "gpu_type": "H100"}, {"cpu": "172", "memory": "1612Gi"}),
        ({"gpus": 1}, {"cpu": "21", "memory": "201Gi"}),
        ({"gpus": 1, "gpu_type": "MI300X", "requests": {"cpu": "1"}}, {"memory": "201Gi"}),
        ({"share": "10Gi", "gpu_type": "A100"}, {"cpu": "5400m", "memory": "50Gi"}),
        ({}, {}),
    ],
)
def test_a_pod_gets_its_gpus_part_of_the_node(fleet, asked, requests):
    check_possible(wanted := order(fleet, **asked), fleet)
    assert with_default_requests(wanted, fleet).default_requests == requests


def test_the_part_is_of_the_smallest_node_and_leaves_out_its_daemon_sets():
    daemon = pod("daemon", cpu=20, on="small")
    daemon["metadata"]["ownerReferences"] = [{"kind": "DaemonSet", "name": "d"}]
    summary = summary_of(node("large", cpu=200), node("small", cpu=100), daemon)

    assert with_default_requests(order(summary, 4), summary).default_requests["cpu"] == "36"


def test_a_tpu_pod_gets_its_part_too():
    summary = summary_of(*tpu_slice("a", cpu=100))
    devices = read_devices(gpus=None, nodes=None, gpu_type=None, device_type="v4-16", slices=None)

    assert with_default_requests(Order("t", "x", [], devices), summary).default_requests["cpu"] == "90"


def test_a_job_on_several_nodes_is_told_of_a_fast_network_that_it_will_not_use():
    efa = "vpc.amazonaws.com/efa"
    summary = summary_of(*(node(name, more={efa: "32", "example.com/dongle": "1"}) for name in "ab"))

    (said,) = advice(order(summary, 4, 2), summary)
    assert said.endswith(f"add --resource {efa}=16")
    assert not [*advice(order(summary, 4, 2, resources={efa: "16"}), summary), *advice(order(summary, 8), summary)]
    assert "could hold 2 of its 3 pods" in next(advice(order(summary, 8, 3), summary))


def test_networks_that_take_a_claim_are_named_too():
    summary = summary_of(*device_classes(), *rack())

    (said,) = advice(order(summary, 4, 2), summary)
    assert said.endswith("for RDMA or an NVLink channel, name a ResourceClaimTemplate in --claim")
    assert not list(advice(order(summary, 4, 2, claims=["channel"]), summary))


@pytest.mark.parametrize(("name", "amount"), [("cpu", "5000"), ("memory", "9Ti")])
def test_more_cpu_or_memory_than_any_node_has_is_refused(fleet, name, amount):
    check_possible(replace(order(fleet, 1), requests={name: "1"}), fleet)
    with pytest.raises(BadInput, match=f"--{name}: the largest node that suits has"):
        check_possible(replace(order(fleet, 1), requests={name: amount}), fleet)
