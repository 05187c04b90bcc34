"""TPU slices as topology, and in guarantees."""

import pytest

from berth.model.errors import BadInput
from berth.translate.nodes.tpu_shapes import check_topology, parse_slice_type
from tests.build import cell, job, node, nodes_of, on_tpus, plan, pod, team, tpu_slice
from tests.operators import POOL, jobset, ray
from tests.world import World


def pools(planned):
    return [name and name.partition("-")[0] for name in nodes_of(planned)]


@pytest.mark.parametrize(
    ("name", "accelerator", "topology", "chips"),
    [
        ("v4-8", "tpu-v4-podslice", "2x2x1", 4),
        ("v5p-128", "tpu-v5p-slice", "4x4x4", 64),
        ("v5p-512", "tpu-v5p-slice", "4x8x8", 256),
        ("v5p-4x4x16", "tpu-v5p-slice", "4x4x16", 256),
        ("v5litepod-16", "tpu-v5-lite-podslice", "4x4", 16),
        ("V6e-16", "tpu-v6e-slice", "4x4", 16),
        ("tpu7x-128", "tpu7x", "4x4x4", 64),
        ("v5p-2048", "tpu-v5p-slice", "8x8x16", 1024),
        ("v5p-16384", "tpu-v5p-slice", "4x8x256", 8192),
        ("v5p-17920", "tpu-v5p-slice", "16x20x28", 8960),
        ("tpu7x-16384", "tpu7x", "16x16x32", 8192),
        ("v4-768", "tpu-v4-podslice", "4x4x24", 384),
        ("v4-4096", "tpu-v4-podslice", "8x16x16", 2048),
        ("tpu7-2", "tpu7", "1x1x1", 1),
        ("tpu7-512", "tpu7", "4x8x8", 256),
        ("v7x-2", "tpu7x", "1x1x1", 1),
    ],
)
def test_names(name, accelerator, topology, chips):
    kind = parse_slice_type(name)
    assert (kind.accelerator, kind.topologies[0], kind.chips) == (accelerator, topology, chips)


@pytest.mark.parametrize(
    ("name", "fix"), [("v5p-100", "v5p-128"), ("v6e-15", "v6e-16"), ("v5q-8", "v5"), ("v5p-4x3x4", "nearest")]
)
def test_a_wrong_name_gets_one_that_works(name, fix):
    with pytest.raises(BadInput, match=fix):
        parse_slice_type(name)


def test_only_v4_takes_its_axes_in_any_order():
    assert check_topology("tpu-v4-podslice", "8x4x4") == (8, 4, 4)
    with pytest.raises(BadInput, match="4x4x8"):
        check_topology("tpu-v5p-slice", "8x4x4")


def test_a_job_takes_one_whole_slice_and_passes_over_broken_ones():
    nodes = [*tpu_slice("a")[:1], *tpu_slice("b")[:1], *tpu_slice("c")]
    planned = plan(*nodes, job("j", 2, spec=on_tpus()), job("k", 2, spec=on_tpus()))
    assert pools(planned) == ["c", "c", None, None]
    assert "2 pods of 4 TPU chips in one tpu-slice" in planned["k-0"].reason
    assert planned["j-0"].gpus == ()


def test_a_slice_may_span_subblocks():
    nodes = tpu_slice("a")
    for number, each in enumerate(nodes):
        each["metadata"]["labels"]["cloud.google.com/gce-topology-subblock"] = str(number)
    assert pools(plan(*nodes, job("j", 2, spec=on_tpus()))) == ["a", "a"]


@pytest.mark.parametrize("exclusive", [None, POOL])
def test_each_job_of_a_jobset_takes_its_own_slice(exclusive):
    nodes = [*tpu_slice("a")[:1], *tpu_slice("b"), *tpu_slice("c")]
    assert pools(plan(*nodes, jobset("s", 2, 2, 0, exclusive, spec=on_tpus()))) == ["b", "b", "c", "c"]


def test_each_ray_replica_takes_its_own_slice():
    owner = ray("r", 3, least=2, hosts=2, gpus=0)
    owner["spec"]["workerGroupSpecs"][0]["template"]["spec"] |= on_tpus()
    nodes = [node("head", 0), *tpu_slice("a")[:1], *tpu_slice("b"), *tpu_slice("c"), *tpu_slice("d")[:1]]
    assert pools(plan(*nodes, owner)) == ["head", "b", "b", "c", "c", None, None]


def test_gpus_and_tpus_are_not_mistaken_for_each_other():
    anywhere = {"tolerations": [{"operator": "Exists"}]}
    assert pools(plan(*tpu_slice("a"), pod("p", 1, spec=anywhere))) == [None]
    assert pools(plan(node("n"), pod("p", spec=on_tpus() | {"nodeSelector": {}}))) == [None]
    assert (
        World(*tpu_slice("a"), team("t", cell(4, gpuType="", tolerations=anywhere["tolerations"])))
        .cluster.tenants.status("t")
        .unseated
        == 4
    )


def test_a_guaranteed_slice_is_reclaimed_whole():
    nodes = [*tpu_slice("a"), *tpu_slice("b", "2x2x4")]
    world = World(*nodes, team("t", {"tpuType": "v4-16"}))
    world.submit("guest", 2, 0, namespace="other", spec=on_tpus())
    world.submit("own", 2, 0, namespace="t", spec=on_tpus())
    world.let_victims_go()
    assert (world.nodes("own"), world.guaranteed("own"), world.victims()) == (["a-0", "a-1"], True, ["guest"])


def test_a_guaranteed_slice_moves_off_a_broken_pool():
    world = World(*tpu_slice("a"), *tpu_slice("b"), team("t", {"tpuType": "v4-16"}))
    world.delete("Node", "a-0")
    world.submit("own", 2, 0, namespace="t", spec=on_tpus())
    assert (world.nodes("own"), world.guaranteed("own")) == (["b-0", "b-1"], True)


def test_single_host_slices_share_a_pool():
    nodes = [
        each | {"metadata": each["metadata"] | {"name": f"n{n}"}} for n in range(2) for each in tpu_slice("a", "2x2x1")
    ]
    planned = plan(*nodes, team("default", {"tpuType": "v4-8", "count": 2}), job("j", 2, spec=on_tpus("2x2x1")))
    assert [(each.node, each.guaranteed) for each in planned.values()] == [("n0", True), ("n1", True)]


@pytest.mark.parametrize("as_jobs", [True, False])
def test_a_launcher_does_not_shift_the_slices_of_its_gang(as_jobs):
    if as_jobs:
        members = [job("boss", 1, gang="g", gang_size=5), job("j", 4, gang="g", gang_size=5, spec=on_tpus())]
    else:
        members = [pod(f"p{n}", gang="g", gang_size=5, rank=n, spec=on_tpus() if n else {}) for n in range(5)]
    planned = plan(node("cpu", 0), *tpu_slice("a"), *tpu_slice("b"), *members)
    assert pools(planned) in (["cpu", *"aabb"], ["cpu", *"bbaa"])


def test_jobs_of_one_gang_take_slices_of_different_sizes():
    sizes = {"small": (2, "2x2x2"), "wide": (4, "2x2x4")}
    jobs = [job(name, pods, gang="g", gang_size=6, spec=on_tpus(shape)) for name, (pods, shape) in sizes.items()]
    assert pools(plan(*tpu_slice("a"), *tpu_slice("b", "2x2x4"), *jobs)) == [*"aabbbb"]


def test_a_job_without_indexes_takes_a_whole_slice_too():
    broken, unindexed = [tpu_slice("a")[0], tpu_slice("b")[0]], job("j", 2, indexed=False, spec=on_tpus())
    assert pools(plan(*broken, unindexed)) == [None, None]
    assert pools(plan(*broken, *tpu_slice("c"), unindexed)) == ["c", "c"]


@pytest.mark.parametrize(("hosts", "chips", "where"), [(2, 4, ["pair", "pair"]), (1, 8, ["lone"])])
def test_two_by_four_is_one_host_or_two(hosts, chips, where):
    kind = "2x4", "tpu-v6e-slice"
    nodes = [*tpu_slice("lone", *kind, chips=8), *tpu_slice("pair", *kind)]
    assert pools(plan(*nodes, job("j", hosts, spec=on_tpus(*kind, chips)))) == where
