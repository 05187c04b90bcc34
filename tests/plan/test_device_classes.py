"""Other vendors' devices, and parts of cards, in everything that Berth does for a GPU."""

import json

import pytest

from berth.cache.status.summary import summarise
from berth.plan.planner import make_plan
from tests.build import cell, container, job, loaded, node, plan, pod, team, topo
from tests.command import berth

AMD, GAUDI, GPU = "amd.com/gpu", "habana.ai/gaudi", "nvidia.com/gpu"
NEURON, CORES = "aws.amazon.com/neuron", "aws.amazon.com/neuroncore"
SMALL, LARGE = "nvidia.com/mig-1g.10gb", "nvidia.com/mig-3g.40gb"
H100 = "NVIDIA-H100-80GB-HBM3"


def offering(name, amounts, labels=(), gpus=0, **options):
    return node(name, gpus, more={key: str(n) for key, n in amounts.items()}, labels=labels, **options)


def amd(name, count=8, labels=(), **options):
    own = {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM", "amd.com/gpu.vram": "192G", **dict(labels)}
    return offering(name, {AMD: count}, own, **options)


def gaudi(name, **options):
    return offering(name, {GAUDI: 8}, **options)


def neuron(name, kind="trn1.32xlarge", devices=16, **options):
    labels = {"node.kubernetes.io/instance-type": kind}
    return offering(name, {NEURON: devices, CORES: 2 * devices}, labels, **options)


def mixed(name, gpus=0, small=7, large=2, **options):
    return offering(name, {SMALL: small, LARGE: large}, {"nvidia.com/gpu.product": H100}, gpus, **options)


def single(name, count=7, profile="1g.10gb", mib=9984):
    return node(name, count, model=f"{H100}-MIG-{profile}", mib=mib)


def sliced(name, count=4):
    return node(name, count, model=f"{H100}-SHARED", labels={"nvidia.com/gpu.replicas": "4"})


def limits(*amounts):
    """A container for each mapping."""
    each = ({"limits": {key: str(n) for key, n in some.items()}} for some in amounts)
    return {"containers": [container(f"c{n}", resources=resources) for n, resources in enumerate(each)]}


def asking(name, resource, count=1, spec=(), **options):
    return pod(name, spec={**limits({resource: count}), **dict(spec)}, **options)


def placed(*manifests):
    return {name: each.node for name, each in plan(*manifests).items() if each.node}


def outcome(*manifests):
    result = loaded(*manifests)
    made = make_plan(result)
    result.cluster.engine.validate()
    return made, result


def status(*manifests):
    return outcome(*manifests)[1].cluster.tenants.status("t")


VENDORS = [
    (amd, AMD, "MI300X", 8),
    (gaudi, GAUDI, "Gaudi", 8),
    (neuron, NEURON, "trn1", 16),
    (neuron, CORES, "trn1", 16),
]


@pytest.mark.parametrize("typed", [True, False])
@pytest.mark.parametrize(("make", "resource", "gpu_type", "size"), VENDORS)
def test_an_owner_takes_its_guarantee_back_from_one_borrower(make, resource, gpu_type, size, typed):
    count, taints = (
        size * (2 if resource == CORES else 1),
        [{"key": resource.removesuffix("core"), "effect": "NoSchedule"}],
    )
    made, result = outcome(
        team("t", {"gpus": size, "within": "node", **({"gpuType": gpu_type} if typed else {})}),
        *(make(name, taints=taints) for name in "ab"),
        *(asking(f"guest-{name}", resource, count, on=name) for name in "ab"),
        asking("owner", resource, count, namespace="t"),
    )
    assert (len(made.evictions), made.pods[0].guaranteed, made.problems) == (1, True, [])
    assert result.cluster.tenants.status("t").used == size


@pytest.mark.parametrize(("make", "resource", "gpu_type", "size"), VENDORS[:3])
def test_a_gang_starts_whole_and_within_its_limit(make, resource, gpu_type, size):
    def started(pods, limit):
        owner = team("t", borrowing={"limits": {gpu_type: limit}})
        return len(placed(make("a"), make("b"), owner, job("j", pods, namespace="t", spec=limits({resource: size}))))

    assert [started(2, 2 * size), started(2, 2 * size - 1), started(3, 99)] == [2, 0, 0]


def test_each_pod_keeps_to_its_vendor_and_a_plain_pod_to_plain_nodes():
    pods = asking("on-amd", AMD), pod("on-nvidia", 1), pod("plain", cpu=60), asking("lost", GAUDI)
    planned = plan(amd("a"), node("n"), node("z", 0), *pods)
    assert {name: each.node for name, each in planned.items()} == {
        "on-amd": "a",
        "on-nvidia": "n",
        "plain": "z",
        "lost": None,
    }
    assert f"having no {GAUDI}" in planned["lost"].reason


def test_an_untyped_guarantee_is_for_one_vendor():
    fleet = amd("a", labels={"pool": "red"}), node("n")
    assert status(*fleet, team("t", {"gpus": 16})).unseated == 16
    for guarantee, owned in [({"gpus": 8}, "nvidia"), ({"gpus": 8, "nodeSelector": {"pool": "red"}}, "amd")]:
        planned = plan(*fleet, team("t", guarantee), asking("amd", AMD, namespace="t"), pod("nvidia", 1, namespace="t"))
        assert [name for name, each in planned.items() if each.guaranteed] == [owned]


def test_an_untyped_guarantee_stays_with_the_vendor_on_which_its_work_runs():
    owner = team("t", {"gpus": 8})
    seats = [{"size": 8, "whole": False, "node": "a", "gpus": list(range(8))}]
    running = asking("p", AMD, 8, namespace="t", on="a")
    gang = loaded(amd("a"), running).cluster.pods.by_uid.popitem()[1].gang
    owner["status"] = {"cells": [{"guarantee": "8 GPUs", "seats": seats, "gangs": [gang]}]}
    assert status(owner, amd("a"), node("n"), running).used == 8


def test_a_limit_on_every_type_counts_every_vendor():
    owner = team("t", borrowing={"limits": {"NVIDIA": 8}})
    assert len(placed(amd("a"), node("n"), owner, asking("x", AMD, 8, namespace="t"), pod("y", 8, namespace="t"))) == 1


def test_neuron_cores_and_devices_are_one_account():
    assert len(placed(neuron("n"), asking("devices", NEURON, 16), asking("cores", CORES, 32))) == 1
    half = asking("half", CORES, 16, on="n", spec={"schedulerName": "other"})
    assert len(placed(neuron("n"), half, *(asking(f"p{n}", NEURON, 4) for n in range(3)))) == 2
    singles = (asking(f"core{n}", CORES) for n in range(5))
    assert len(placed(neuron("n", "inf2.24xlarge", 6), *singles, *(asking(f"d{n}", NEURON) for n in range(4)))) == 8


@pytest.mark.parametrize(
    ("kind", "resource", "sizes"),
    [
        ("trn1.32xlarge", NEURON, [1, 4, 8, 16]),
        ("trn1.32xlarge", CORES, [1, 2, 8, 16]),
        ("inf2.48xlarge", NEURON, [1, 2, 3, 4, 7, 8, 16]),
    ],
)
def test_neuron_places_only_sizes_that_its_runtime_accepts(kind, resource, sizes):
    planned = {n: plan(neuron("n", kind), asking("p", resource, n))["p"] for n in (1, 2, 3, 4, 7, 8, 16)}
    assert [n for n, each in planned.items() if each.node] == sizes
    assert all(f"not running {n} {resource}" in each.reason for n, each in planned.items() if not each.node)


@pytest.mark.parametrize(
    ("divided", "resource", "division"),
    [
        (sliced("d"), GPU, "SHARED"),
        (single("d"), GPU, "1g.10gb"),
        (node("d", labels={"cloud.google.com/gke-gpu-partition-size": "1g.10gb"}), GPU, "H100-1g.10gb"),
        (amd("d", 64, {"amd.com/compute-memory-partition": "cpx_nps4"}), AMD, "cpx_nps4"),
    ],
)
def test_a_part_of_a_card_goes_only_to_a_pod_that_names_it_or_takes_any_one(divided, resource, division):
    assert placed(divided, asking("p", resource))
    assert placed(divided, asking("p", resource, 4, gpu_type=division))
    assert not placed(divided, asking("p", resource, gpu_type="H100,MI300X"))
    assert "only divided GPUs" in plan(divided, asking("p", resource, 4))["p"].reason
    for guarantee, unseated in [({}, 4), ({"gpuType": "H100,MI300X"}, 4), ({"gpuType": division}, 0)]:
        assert status(divided, team("t", {"gpus": 4, **guarantee})).unseated == unseated


def test_a_guarantee_of_cards_is_kept_on_cards_beside_idle_slices():
    owners = (pod(f"own{n}", 1, namespace="t") for n in range(4))
    made, _ = outcome(sliced("s"), node("w"), team("t", cell(4)), pod("guest", 8, on="w"), *owners)
    assert {(each.node, each.guaranteed) for each in made.pods} == {("w", True)}
    assert [each["name"] for each in made.evictions] == ["guest"]


@pytest.mark.parametrize(
    ("host", "resource", "limit", "fitting"),
    [
        (mixed("n", small=14), SMALL, {"H100": 1}, 7),
        (mixed("n", small=14), SMALL, {"H100-80GB": 0}, 0),
        (mixed("n", small=14), SMALL, {"1g.10gb": 3}, 3),
        (mixed("n", large=6), LARGE, {"H100": 2}, 4),
        (mixed("n", gpus=2), GPU, {"1g.10gb": 0}, 2),
        (single("n", 14), GPU, {"H100": 1}, 7),
        (sliced("n", 8), GPU, {"H100": 1}, 4),
    ],
)
def test_a_part_counts_as_its_part_of_a_card_against_a_borrowing_limit(host, resource, limit, fitting):
    pods = (asking(f"p{n}", resource, namespace="t") for n in range(9))
    assert len(placed(host, team("t", borrowing={"limits": limit}), *pods)) == fitting


def test_a_lending_limit_counts_parts_too():
    owner = team("t", cell(14, gpuType="1g.10gb"), lending={"limits": {"H100": 1}})
    assert len(placed(mixed("n", small=14), owner, *(asking(f"p{n}", SMALL) for n in range(9)))) == 7


def test_a_guarantee_of_instances_counts_instances_and_borrowing_counts_cards():
    pods = asking("own", SMALL, 7, namespace="t"), asking("more", LARGE, namespace="t")
    found = status(mixed("n", gpus=1), team("t", cell(7, gpuType="1g.10gb")), *pods)
    assert (found.guaranteed, found.unseated, found.used, found.borrowed) == (7, 0, 7, 0.5)


def test_a_guarantee_spans_the_whole_cards_of_nodes_that_have_instances_too():
    fleet = (mixed(name, gpus=4, links=topo(4, NV2="01 23")) for name in "ab")
    pods = job("j", 4, 2, namespace="t", gpu_link="NVLINK"), asking("parts", SMALL, 3)
    planned = plan(*fleet, team("t", cell(8)), *pods)
    assert [(each.guaranteed, bool(each.node)) for each in planned.values()] == [(True, True)] * 4 + [(False, True)]


def test_a_gang_does_not_take_slices_for_the_cards_of_its_other_members():
    assert not placed(sliced("s"), node("w", 4), job("j", 6, 1))


def test_the_smaller_part_of_a_card_is_evicted():
    fleet = single("a", 1, "3g.40gb", 40320), single("b", 1), single("c", 1, "3g.40gb", 40320)
    guests = (pod(f"on-{name}", 1, on=name) for name in "abc")
    made, _ = outcome(*fleet, *guests, pod("urgent", 1, spec={"priority": 10}))
    assert [each["name"] for each in made.evictions] == ["on-b"]


def test_a_share_takes_the_smallest_instance_that_holds_it():
    fleet = (
        single("a-large", 2, "3g.40gb", 40320),
        single("b-small"),
        single("c-medium", 3, "2g.20gb", 20096),
        sliced("d"),
    )
    found = [plan(*fleet, pod("p", 1, gpu_memory=size))["p"].node for size in ("8Gi", "12Gi", "30Gi", "50Gi")]
    assert found == ["b-small", "c-medium", "a-large", None]
    assert len(placed(single("n", 2), *(pod(f"p{n}", 1, gpu_memory="1Gi") for n in range(3)))) == 2
    assert "beside a resource limit" in plan(single("n"), pod("p", gpu_memory="1Gi"))["p"].reason


@pytest.mark.parametrize("where", [{}, {"nodeName": "n", "schedulerName": "other"}])
def test_a_pod_with_several_classes_is_counted_in_full(where):
    both = pod("both", spec={**limits({GPU: 1, SMALL: 6}, {LARGE: 1}), **where})
    others = (
        asking(f"{kind}{n}", each) for kind, each in zip("gsl", (GPU, SMALL, LARGE), strict=True) for n in range(2)
    )
    assert placed(mixed("n", gpus=2), both, *others).keys() - {"both"} == {"g0", "s0", "l0"}


def test_two_containers_shares_can_be_on_one_card():
    def two(percent):
        return pod("p", spec=limits(*[{GPU: 1, "nvidia.com/gpumem-percentage": percent}] * 2))

    assert plan(node("n", 1), two(40))["p"].gpus == (0, 0)
    assert plan(node("n", 2), two(60))["p"].gpus == (0, 1)
    assert "2 shares of 60%" in plan(node("n", 1), two(60))["p"].reason
    assert not placed(node("n", 1), pod("one-container", 2, gpu_memory="1Gi"))
    running = pod("p", on="n", gpu_memory="30Gi", devices="0,0", spec=limits({GPU: 1}, {GPU: 1}))
    assert placed(node("n", 1), running, pod("a", gpu_memory="30Gi"), pod("b", gpu_memory="15Gi")).keys() == {"b"}


def test_a_plan_says_when_it_counts_on_an_agent_that_the_node_lacks():
    def notes(links, *pods):
        return [note for note in outcome(node("n", 4, links=links), *pods)[1].notes if "needs Berth's agent" in note]

    pairs, linked = topo(4, NV2="01 23"), pod("p", 2, gpu_link="NVLINK")
    assert "a share of a GPU" in notes(pairs, pod("p", gpu_memory="1Gi"))[0]
    assert "linked GPUs" in notes(pairs, linked)[0]
    assert notes(topo(4, "NV2"), linked) == notes(pairs, pod("p", 2)) == []


def test_status_lists_each_type(data):
    real = offering("m", {SMALL: 2, LARGE: 1}, json.loads((data / "nodes/h100-mig-mixed.labels.json").read_text()))
    cluster = outcome(amd("a"), neuron("n"), real, asking("p", SMALL), asking("q", AMD, 3))[1].cluster
    assert {kind.model: (kind.idle, kind.gpus, kind.free_memory // 2**20) for kind in summarise(cluster).types} == {
        "AMD_Instinct_MI300X_OAM": (5, 8, 5 * 192 * 1024),
        f"{H100}-MIG-1g.10gb": (1, 2, 9984),
        f"{H100}-MIG-3g.40gb": (1, 1, 40320),
        "Neuron Trainium trn1": (16, 16, 0),
    }


def test_a_replay_runs_on_amd_cards_and_takes_no_slices_for_cards(tmp_path):
    fleet = [amd("a"), sliced("s", 8), team("t", {"gpus": 8})]
    (tmp_path / "cluster.json").write_text(json.dumps(fleet))
    (tmp_path / "trace.csv").write_text("id,tenant,submit,duration,gpus\nfirst,t,0,100,8\nsecond,t,0,100,8\n")
    done = berth("simulate", tmp_path / "trace.csv", "--cluster", tmp_path / "cluster.json", "-o", "json")
    assert (done.returncode, done.stderr) == (0, "")
    assert [each["start"] for each in json.loads(done.stdout)["jobs"]] == [0, 100]
