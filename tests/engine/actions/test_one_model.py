"""Which models a gang's pods get."""

import pytest

from tests.build import cell, job, node, nodes_of, plan, pod, team
from tests.world import World

A100 = "NVIDIA-A100-SXM4-80GB"
CLIQUE = {"nvidia.com/gpu.clique": "c.1"}


def mixed(a100s, h100s):
    """All in one sub-block, with the A100s first."""
    return [node(f"a{n}", at="b/s", model=A100) for n in range(a100s)] + [node(f"h{n}", at="b/s") for n in range(h100s)]


def letters(planned):
    return "".join(sorted((name or "-")[0] for name in nodes_of(planned)))


@pytest.mark.parametrize("options", [{}, {"gpu_type": "A100,H100"}])
@pytest.mark.parametrize("teams", [[], [team("default", {"gpus": 16})], [team("default", {"gpus": 24})]])
def test_like_pods_get_one_model(teams, options):
    assert letters(plan(*mixed(1, 2), *teams, job("g", 2, 8, **options))) == "hh"


def test_a_gang_that_fits_only_across_models_waits_and_is_told_how_to_allow_that():
    planned = plan(*mixed(1, 2), job("g", 3, 8))
    assert letters(planned) == "---"
    assert "berth.dev/mixed-gpu-types" in str(planned["g-0"].reason)
    assert letters(plan(*mixed(1, 2), job("g", 3, 8, mixed_gpu_types="true"))) == "ahh"


def test_unlike_pods_may_differ():
    members = (pod(name, gpus, gang="g", gang_size=2) for name, gpus in (("learner", 8), ("actor", 4)))
    assert letters(plan(*mixed(1, 1), *members)) == "ah"


@pytest.mark.parametrize("other", ["nvidia-h100-80gb", "NVIDIA H100 80GB HBM3", ""])
def test_another_name_for_the_same_model_or_none_does_not_keep_pods_apart(other):
    nodes = [node("h0"), node("h1", model=other), node("small", 1, model=A100)]
    assert letters(plan(*nodes, job("g", 2, 8))) == "hh"


def test_a_preemptor_evicts_for_one_model():
    world = World(*mixed(1, 2))
    world.submit("low", 1, 8, gpu_type="H100")
    world.submit("urgent", 2, 8, priority=9)
    world.let_victims_go()
    assert sorted(world.nodes("urgent")) == ["h0", "h1"]


def test_a_replacement_keeps_to_its_gangs_model():
    world = World(*mixed(1, 2))
    world.submit("g", 2, 8)
    lost = world.objects["Pod", "g-1"]["spec"]["nodeName"]
    world.delete("Node", lost)
    world.delete("Pod", "g-1")
    world.apply(pod("g-1", 8, gang="g", gang_size=2))
    assert not world.runs("g")
    world.apply(node(lost, at="b/s"))
    assert world.runs("g")


@pytest.mark.parametrize(
    ("pods", "options", "expected"),
    [
        (1, {}, "h"),
        (2, {}, "hh"),
        (4, {}, "rrrr"),
        (1, {"gpu_type": "GB200"}, "r"),
        (2, {"prefer_topology": "nvlink-domain"}, "rr"),
    ],
)
def test_an_untyped_job_leaves_an_nvlink_rack_for_last(pods, options, expected):
    rack = [node(f"r{n}", 4, "b/r", model="NVIDIA-GB200", labels=CLIQUE) for n in range(18)]
    assert letters(plan(*rack, node("h0", 4, "b/0"), node("h1", 4, "b/1"), job("g", pods, 4, **options))) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "-hh"), ({"gpu_type": "A100"}, "--a"), ({"spec": {"nodeSelector": {"nvidia.com/gpu.product": A100}}}, "--a")],
)
def test_a_teams_types_are_for_its_pods_that_name_none(options, expected):
    owner = team("default", cell(8), jobs={"gpuTypes": ["H100", "B200"]})
    assert letters(plan(*mixed(1, 2), owner, job("g", 3, 8, indexed=False, **options))) == expected
