import json

import pytest

from berth.manifests.levels import parse_levels
from berth.model.host import Gpu
from berth.model.quantity import GIB, MIB
from berth.sandbox.fleet import gpu_node
from tests.build import SUBBLOCK, job, loaded, node, nodes_of, plan, pod, topo

EKS = "topology.k8s.aws/network-node-layer-"
CLIQUE = "nvidia.com/gpu.clique"
ZONE = "topology.kubernetes.io/zone"


@pytest.mark.parametrize(
    ("keys", "level"),
    [
        (["topology.gke.io/cluster", "topology.gke.io/rack"], "subblock"),
        ([f"{EKS}1", f"{EKS}2", f"{EKS}3"], "subblock"),
        ([f"{EKS}1", f"{EKS}2", f"{EKS}3", f"{EKS}4"], "subblock"),
        (
            ["fabric.topograph.run/tier-2", "fabric.topograph.run/tier-1", "fabric.topograph.run/tier-0"],
            "subblock",
        ),
        (["network.topology.nvidia.com/spine", "network.topology.nvidia.com/leaf"], "subblock"),
        (["topology.kubernetes.io/zone", "nvidia.com/gpu.clique"], "nvlink-domain"),
        (["topology.kubernetes.io/zone"], "zone"),
    ],
)
def test_levels_are_detected(keys, level):
    nearest = {"a": "1", "b": "2", "c": "3", "d": "2"}
    cluster = [node(name, labels={**dict.fromkeys(keys, "same"), keys[-1]: value}) for name, value in nearest.items()]
    for wishes in ({}, {"require_topology": level}, {"require_topology": keys[-1]}):
        assert nodes_of(plan(*cluster, job("j", 2, 8, **wishes))) == ["b", "d"]
    assert not any(nodes_of(plan(*cluster, job("j", 3, 8, require_topology=level))))


@pytest.mark.parametrize("places", ["a/0 a/0 a/1 a/1", "a/0 a/0 b/0 b/0"])
def test_an_nvlink_domain_may_span_subblocks(places):
    cluster = [node(f"n{n}", at=at, labels={CLIQUE: "u.1"}) for n, at in enumerate(places.split())]
    assert all(nodes_of(plan(*cluster, job("j", 4, 8, require_topology="nvlink-domain"))))
    assert not any(nodes_of(plan(*cluster, job("j", 3, 8, require_topology="subblock"))))


def test_a_subblock_may_hold_several_nvlink_domains():
    cluster = [node(f"n{n}", at="a/0", labels={CLIQUE: f"u.{n // 2}"}) for n in range(4)]
    assert all(nodes_of(plan(*cluster, job("j", 4, 8, require_topology="subblock"))))


def test_an_nvlink_domain_is_never_implied():
    cluster = [*(node(f"n{n}", at=f"a/{n}", labels={CLIQUE: "u.1"}) for n in range(2)), node("plain", at="a/0")]
    assert not any(nodes_of(plan(*cluster, job("j", 3, 8, require_topology="nvlink-domain"))))


@pytest.mark.parametrize("bare", [node("bare", at="a/0"), node("bare", labels={SUBBLOCK: "0"})])
def test_a_node_without_a_wider_label_stays_in_its_subblock(bare):
    cluster = [bare, node("n", at="a/0", labels={ZONE: "z"})]
    assert all(nodes_of(plan(*cluster, job("j", 2, 8, require_topology="subblock"))))
    assert not any(nodes_of(plan(*cluster, job("j", 2, 8, spec={"nodeSelector": {ZONE: "z"}}))))


def test_a_wider_label_is_not_guessed_from_names_that_repeat():
    cluster = [node("bare", at="a/0"), *(node(zone, at="a/0", labels={ZONE: zone}) for zone in "yz")]
    assert not any(nodes_of(plan(*cluster, job("j", 2, 8, require_topology="subblock"))))


def test_levels_can_be_configured():
    cluster = [node(name, labels={"example.com/rack": rack}) for name, rack in zip("abc", "121", strict=True)]
    levels = parse_levels("subblock=example.com/rack,kubernetes.io/hostname")
    assert nodes_of(plan(*cluster, job("j", 2, 8, require_topology="subblock"), levels=levels)) == ["a", "c"]


@pytest.mark.parametrize(
    ("wanted", "model", "matches"),
    [
        ("H100", "NVIDIA-H100-80GB-HBM3", True),
        ("H100", "nvidia-h100-80gb", True),
        ("A100-80GB", "NVIDIA-A100-SXM4-80GB", True),
        ("A100-80GB", "NVIDIA-A100-SXM4-40GB", False),
        ("A100-40GB", "nvidia-tesla-a100", True),
        ("A100-80GB", "nvidia-tesla-a100", False),
        ("A10", "NVIDIA-A100-SXM4-80GB", False),
        ("L4", "NVIDIA-L40S", False),
        ("rtx4090", "NVIDIA GeForce RTX 4090", True),
    ],
)
def test_gpu_types(wanted, model, matches):
    assert Gpu(model, 40 * GIB).is_type(wanted) == matches


def test_gpu_type_chooses_among_nodes():
    cluster = [node("a", model="NVIDIA-A100"), node("b", model="NVIDIA-A10")]
    planned = plan(*cluster, pod("p", 1, gpu_type="T4, A10"), pod("q", 1, gpu_type="H100"))
    assert nodes_of(planned) == ["b", None]
    assert "2 nodes ruled out by gpu-type H100" in planned["q"].reason


def gpus_of(labels, count=1):
    manifest = node("n", count)
    manifest["metadata"]["labels"] = labels
    return loaded(manifest).cluster.engine.ledger.hosts["n"].board.gpus


def test_a_clouds_own_label_gives_the_card_size():
    assert gpus_of({"cloud.google.com/gke-accelerator": "nvidia-l4"})[0].memory == 23034 * MIB


def test_a_size_label_in_bytes_is_understood():
    assert gpus_of({"nvidia.com/gpu.memory": str(15 * GIB)})[0].memory == 15 * GIB


@pytest.mark.parametrize(
    ("name", "mib"),
    [("a100-40gb", 40537), ("h100-mig-single", 81559), ("t4-time-sliced", 0), ("a10g-time-sliced", 0)],
)
def test_real_labels(data, name, mib):
    assert gpus_of(json.loads((data / "nodes" / f"{name}.labels.json").read_text()))[0].memory == mib * MIB


def test_a_lost_gpu_makes_the_link_table_unreliable():
    planned = plan(node("n", 3, links=topo(4, NV2="01 23")), pod("pair", 2, gpu_link="NVLINK"), pod("all", 3))
    assert nodes_of(planned) == [None, "n"]


def test_the_agents_inventory_gives_each_card_its_own_size_and_health():
    links = [["X" if a == b else "PHB" for b in range(3)] for a in range(3)]
    host, inventory = gpu_node("n", model="T4", memory_mib=15360, links=links)
    del inventory["spec"]["devices"][0]
    inventory["spec"]["devices"][1]["capacity"]["memory"]["value"] = "48Gi"
    planned = plan(host, inventory, pod("big", gpu_memory="40Gi"), pod("a", 1), pod("b", 1))
    assert [each.gpus for each in planned.values()] == [(2,), (1,), ()]
