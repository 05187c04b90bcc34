import ctypes
import subprocess
import sys
from itertools import combinations

import pynvml
import pytest

from berth.model.errors import BadInput
from berth.model.links import PIX, LinkGraph
from berth.model.machine import DiscoveredGpu, Machine
from berth.nvml.discovery import NoNvml, discover
from tests.fake_nvml.machines import GIB, consumer_pair, dgx1, gpu, hgx_h100

CLUSTER = "7b968a6d-c8aa-45e1-9e07-e1e51be99c31"
ONE_SWITCH = LinkGraph(((0, PIX), (PIX, 0)))


def pairs_by_link(machine):
    names = machine.links.names()
    pairs = {}
    for a, b in combinations(range(len(names)), 2):
        assert names[a][b] == names[b][a]
        pairs.setdefault(names[a][b], []).append(f"{a}{b}")
    return {name: " ".join(members) for name, members in pairs.items()}


def test_cards_behind_nvswitch(nvml):
    uuids = nvml(hgx_h100()).uuids
    machine = discover()
    assert machine.cards == tuple(
        DiscoveredGpu(n, uuids[n], "NVIDIA-H100-80GB-HBM3", 80 * GIB, n // 4, minor=n) for n in range(8)
    )
    assert set(pairs_by_link(machine)) == {"NV18"}


@pytest.mark.parametrize("missing", [[], ["NvLinkRemoteDeviceType", "GpuFabricInfoV", "MigMode", "MemoryAffinity"]])
def test_direct_links_on_a_new_or_old_driver(nvml, missing):
    nvml(dgx1(), missing=missing)
    machine = discover()
    pairs = pairs_by_link(machine)
    assert set(pairs) == {"NV2", "NV1", "SYS"}
    assert (pairs["NV2"], pairs["NV1"]) == ("03 04 12 15 23 47 56 67", "01 02 13 26 37 45 46 57")
    assert not any(card.fault for card in machine.cards)


@pytest.mark.parametrize("machine", [{"missing": ["NvLinkRemoteDeviceType"]}, {"errors": {"NvLinkRemotePciInfo": 3}}])
def test_a_switch_is_found_when_the_driver_says_little_of_the_far_end(nvml, machine):
    nvml(hgx_h100(2), **machine)
    assert pairs_by_link(discover()) == {"NV18": "01"}


def test_a_switch_joins_only_the_gpus_that_reach_each_other(nvml):
    fake = nvml(hgx_h100(4))
    fake.change(3, partition="other")
    fake.change(2, nvlinks=[None, None] + ["switch"] * 16)
    assert pairs_by_link(discover()) == {"NV18": "01", "NV16": "02 12", "NODE": "03 13 23"}


def test_nvlinks_to_the_cpu_join_no_gpus(nvml):
    nvml(consumer_pair(nvlinks=["cpu"] * 3))
    assert pairs_by_link(discover()) == {"PHB": "01"}


@pytest.mark.parametrize(("shared", "name"), list(enumerate(["SYS", "NODE", "PHB", "PXB", "PIX", "PIX"])))
def test_pcie_ancestors(nvml, shared, name):
    nvml([gpu(n, "Tesla T4", 15 * GIB, pcie=[0] * shared + [n] * (5 - shared)) for n in range(2)])
    assert pairs_by_link(discover()) == {name: "01"}


def test_cards_that_support_almost_nothing(nvml):
    uuids = nvml([gpu(n, "NVIDIA GB10 (rev. A)", None) for n in range(2)]).uuids
    machine = discover()
    assert machine.cards[1] == DiscoveredGpu(1, uuids[1], "NVIDIA-GB10-rev.-A", 0, minor=1)
    assert pairs_by_link(machine) == {"SYS": "01"}


@pytest.mark.parametrize(("nodes", "numa"), [([], None), ([1, 2, 17], 1), ([70], 70)])
def test_numa_is_the_first_node_in_the_mask(nvml, nodes, numa):
    nvml([gpu(0, "NVIDIA GB200", GIB, numa=nodes)])
    assert discover().cards[0].numa == numa


@pytest.mark.parametrize(
    ("change", "clique"),
    [({}, f"{CLUSTER}.32766"), ({"state": 2}, None), ({"status": 999}, None), ({"cluster": "0" * 32}, None)],
)
def test_a_clique_counts_only_once_it_is_complete(nvml, change, clique):
    nvml(hgx_h100(1, fabric={"cluster": CLUSTER, "clique": 32766} | change))
    assert discover().cards[0].clique == clique


def test_bindings_from_before_cliques(nvml, monkeypatch):
    nvml(hgx_h100(1, fabric={"cluster": CLUSTER, "clique": 1}))
    monkeypatch.delattr(pynvml, "c_nvmlGpuFabricInfoV_t")
    assert discover().cards[0].clique is None


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"lost": True}, "is lost"),
        ({"errors": {"HandleByIndex": 999}}, "does not answer (Unknown Error)"),
        ({"errors": {"UUID": 4}}, "does not answer (Insufficient Permissions)"),
        ({"errors": dict.fromkeys(["MemoryInfo", "NvLinkState", "TopologyCommonAncestor"], 15)}, "is lost"),
        ({"mig": [1, 0], "errors": {"MemoryInfo": 4}}, "is in MIG mode"),
        ({"mig": [0, 1]}, None),
    ],
    ids=["lost", "no handle", "no uuid", "lost midway", "mig", "mig pending"],
)
def test_a_faulty_card_keeps_its_index_and_harms_no_other(nvml, change, fault):
    fake = nvml(hgx_h100(3))
    fake.change(1, **change)
    machine = discover()
    assert [(card.index, card.fault) for card in machine.cards] == [(0, None), (1, fault), (2, None)]
    assert machine.cards[2].uuid == fake.uuids[2]
    assert machine.links.names()[0][2] == "NV18"


def test_only_up_to_sixteen_gpus_have_a_graph(nvml):
    fake = nvml(hgx_h100(17))
    machine = discover()
    assert (len(machine.cards), machine.links) == (17, None)
    fake.change_machine(gpus=hgx_h100(16))
    assert len(discover().links) == 16
    fake.change_machine(gpus=[])
    assert discover() == Machine(driver="580.82.07")


def test_given_links_replace_those_of_the_driver(nvml):
    nvml(hgx_h100(2))
    assert discover(ONE_SWITCH).links == ONE_SWITCH


def test_given_links_must_fit_the_machine(nvml):
    nvml(hgx_h100())
    with pytest.raises(BadInput, match="is for 2 GPUs but this machine has 8"):
        discover(ONE_SWITCH)
    with pytest.raises(pynvml.NVMLError_Uninitialized):
        pynvml.nvmlDeviceGetCount()


@pytest.mark.parametrize(
    ("machine", "advice"),
    [
        ({"installed": False}, "install the NVIDIA driver"),
        ({"errors": {"InitWithFlags": 9}}, "driver is not loaded"),
        ({"errors": {"InitWithFlags": 4}}, "/dev/nvidiactl"),
        ({"errors": {"InitWithFlags": 18}}, "reboot"),
        ({"errors": {"Count": 999}}, "Unknown Error.*nvidia-smi"),
    ],
)
def test_no_nvml_says_what_to_check(nvml, machine, advice):
    nvml([], **machine)
    with pytest.raises(NoNvml, match=advice):
        discover()


def test_no_bindings_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(NoNvml, match="needs nvidia-ml-py; run `pip install"):
        discover()


def test_discovery_loads_neither_numpy_nor_the_engine(nvml):
    nvml(hgx_h100())
    script = "import sys, berth.nvml.health, berth.nvml.discovery as d; d.discover(); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"numpy", "berth.engine"} & set(modules)


def test_the_fake_has_the_traps_of_the_real_library(nvml):
    nvml(hgx_h100(1))
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(0)
    with pytest.raises(pynvml.NVMLError_InvalidArgument):
        pynvml.nvmlDeviceGetNvLinkState(handle, 18)
    with pytest.raises(ctypes.ArgumentError):
        pynvml.nvmlDeviceGetP2PStatus(handle, handle, (0,))


def test_a_name_that_is_no_text_costs_only_the_name(nvml):
    nvml(hgx_h100(1)).change(0, name="\udcf8\udc95")
    (card,) = discover().cards
    assert (card.model, card.fault, card.memory > 0) == ("", None, True)
