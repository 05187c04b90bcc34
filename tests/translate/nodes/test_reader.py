import json

import pytest

from berth.model.errors import BadInput
from berth.model.node_info import Device
from berth.model.quantity import GIB, MIB
from berth.sandbox.fleet import gpu_node
from berth.translate.nodes.topology_levels import parse_levels
from berth.translate.nodes.vendors import NVIDIA
from tests.build import H100, SUBBLOCK, container, job, loaded, node, nodes_of, plan, pod, topo
from tests.world import World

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
    for berth_annotations in ({}, {"require_topology": level}, {"require_topology": keys[-1]}):
        assert nodes_of(plan(*cluster, job("j", 2, 8, **berth_annotations))) == ["b", "d"]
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
    assert Device(model, 40 * GIB).is_type(wanted) == matches


def test_gpu_type_chooses_among_nodes():
    cluster = [node("a", model="NVIDIA-A100"), node("b", model="NVIDIA-A10")]
    planned = plan(*cluster, pod("p", 1, gpu_type="T4, A10"), pod("q", 1, gpu_type="H100"))
    assert nodes_of(planned) == ["b", None]
    assert "2 nodes ruled out by gpu-type H100" in planned["q"].reason


def gpus_of(labels, count=1):
    manifest = node("n", count)
    manifest["metadata"]["labels"] = labels
    return loaded(manifest).cluster.engine.nodes["n"].devices.gpus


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


def real_node(data, name, gpus, **options):
    manifest = node("n", gpus, **options)
    manifest["metadata"]["labels"] = json.loads((data / "nodes" / f"{name}.labels.json").read_text())
    return manifest


def test_a_real_time_sliced_node_has_slots_and_no_memory_to_share(data):
    manifest = real_node(data, "a10g-time-sliced", 0)
    manifest["status"] = {"capacity": json.loads((data / "nodes" / "a10g-time-sliced.capacity.json").read_text())}
    planned = plan(manifest, pod("share", gpu_memory="1Gi"), *(pod(name, 1, gpu_type="A10G-SHARED") for name in "abc"))
    assert [planned[name].node for name in ("a", "b", "c", "share")] == ["n", "n", None, None]


def test_a_real_size_in_bytes_counts_once_time_slicing_is_off(data):
    labels = real_node(data, "t4-time-sliced", 1)["metadata"]["labels"]
    labels |= {"nvidia.com/gpu.product": "Tesla-T4", "nvidia.com/gpu.replicas": "1"}
    assert gpus_of(labels) == (Device("Tesla-T4", 15 * GIB, True, NVIDIA.plugin_class),)


def test_a_real_mixed_mig_node_offers_its_profiles_and_not_the_card_that_they_divide(data):
    small = {"nvidia.com/mig-1g.10gb": "1"}
    manifest = real_node(data, "h100-mig-mixed", 0, more={"nvidia.com/gpu": "0", "nvidia.com/mig-1g.10gb": "2"})
    asking = [pod(name, spec={"containers": [container(resources={"limits": small})]}) for name in "abc"]
    planned = plan(manifest, pod("whole", 1), pod("share", gpu_memory="1Gi"), *asking)
    assert {name for name, each in planned.items() if each.node} == {"a", "b"}


@pytest.mark.parametrize(
    "labels",
    [
        {"nvidia.com/gpu.product": f"{H100}-MIG-1g.10gb", "nvidia.com/gpu.memory": "9984"},
        {"cloud.google.com/gke-gpu-partition-size": "1g.10gb"},
        {"cloud.google.com/gke-gpu-sharing-strategy": "time-sharing"},
    ],
)
def test_parts_of_cards_that_are_counted_as_gpus_are_neither_shared_nor_linked(labels):
    planned = plan(node("n", 14, labels=labels, links=topo(2)), pod("share", gpu_memory="1Gi"), job("j", 14, 1))
    assert [name for name, each in planned.items() if not each.node] == ["share"]


HAMI, VOLCANO = "hami.io/node-nvidia-register", "volcano.sh/node-vgpu-register"
REGISTERS = [
    (HAMI, "GPU-a,10,9000,100,NVIDIA-X1,0,true:GPU-b,10,9000,100,NVIDIA-X1,0,false:", "nvidia.com/gpu"),
    (HAMI, json.dumps([{"devmem": 9000, "type": "NVIDIA-X1", "health": ok} for ok in (True, False)]), "nvidia.com/gpu"),
    (
        VOLCANO,
        "GPU-a,10,9000,NVIDIA-X1,true,hami-core:GPU-b,10,9000,NVIDIA-X1,false,hami-core:",
        "volcano.sh/vgpu-number",
    ),
]


def registered(key, text, resource, slots=20, **options):
    manifest = node("n", 0, more={resource: str(slots)}, **options)
    manifest["metadata"]["annotations"][key] = text
    return manifest


def board_of(manifest):
    return loaded(manifest).cluster.engine.nodes["n"].devices


@pytest.mark.parametrize("register", REGISTERS)
@pytest.mark.parametrize("slots", [20, 2000])
def test_a_plugins_slots_are_not_taken_for_cards(register, slots):
    expected = tuple(Device("NVIDIA-X1", 9000 * MIB, healthy, NVIDIA.plugin_class) for healthy in (True, False))
    assert board_of(registered(*register, slots)).gpus == expected


@pytest.mark.parametrize("register", REGISTERS)
def test_no_pod_is_bound_where_the_plugin_would_reject_it(register):
    world = World(registered(*register))
    world.submit("p")
    assert "1 node ruled out by having a device plugin that serves only another scheduler" in world.why("p")


def test_a_size_label_counts_for_more_than_a_register_that_may_be_scaled():
    assert board_of(registered(*REGISTERS[0], labels={"nvidia.com/gpu.memory": "4500"})).sizes == (4500 * MIB,) * 2


def test_a_register_that_has_outlasted_its_plugin_is_passed_over():
    world = World(registered(*REGISTERS[0], slots=2))
    world.submit("p", gpus=2)
    assert world.runs("p")


@pytest.mark.parametrize("text", ["GPU-a,10", "GPU-a,10,much,100,X1:", '[{"devmem": "much"}]', "[{"])
def test_a_register_that_cannot_be_read_is_named(text):
    with pytest.raises(BadInput, match=r"node-nvidia-register\]: this is no list of cards"):
        plan(registered(HAMI, text, "nvidia.com/gpu"))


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
