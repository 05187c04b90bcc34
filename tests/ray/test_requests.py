"""What needs no cluster."""

import subprocess
import sys

import pytest
import ray

import berth.ray
from berth.ray.choices import choice_of_any, choices_for
from berth.ray.nodes import SIZE_LABEL, Node, read_node_types
from berth.ray.request import STEPS, Request, read_request

MIB = 2**20


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gpu_memory": "1gb", "num_gpus": 0.5}, "whole number of GPUs"),
        ({"gpu_memory": "1gb", "num_gpus": 1.5}, "whole number of GPUs"),
        ({"gpu_memory": "1gb", "num_gpus": 0}, "whole number of GPUs"),
        *(({"gpu_memory": size}, "gpu_memory") for size in (0, -1, "-1gb", "lots", "", True, [1], float("nan"))),
    ],
)
def test_a_bad_request_is_a_value_error_wherever_it_is_made(options, words):
    with pytest.raises(ValueError, match=words):
        berth.ray.remote(**options)
    with pytest.raises(ValueError, match=words):
        berth.ray.remote(lambda: None).options(**options)
    with pytest.raises(ValueError, match=words):
        berth.ray.fraction_for(**options)
    with pytest.raises(ValueError, match=f"bundle 1.*{words}"):
        berth.ray.placement_group([{"CPU": 1}, {"gpu_memory": options["gpu_memory"], "GPU": options.get("num_gpus")}])
    assert not ray.is_initialized()


def test_without_ray_the_import_says_what_to_install():
    program = "import sys; sys.modules['ray'] = None; import berth.ray"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "berth.ray needs Ray; run: pip install" in done.stderr


def test_rays_own_options_are_checked_as_early_as_in_ray():
    with pytest.raises(ValueError, match="num_cups"):
        berth.ray.remote(gpu_memory="1gb")(lambda: None).options(num_cups=1)


def test_no_step_is_rounded_down_by_ray():
    def booked(steps):
        return int(steps / STEPS * 10_000)  # Ray's FixedPoint; test_tasks.py holds this against a real raylet.

    assert sum(booked(steps) < steps for steps in range(1, STEPS + 1)) == 573
    for mib in range(1, STEPS + 1):
        for memory in mib * MIB, (mib - 1) * MIB + 1:
            assert mib <= booked(Request(memory, 1, "").steps_on(STEPS)) <= min(mib + 1, STEPS)


def offered(node_types, *nodes, **options):
    choices = choices_for(read_request(options), [*nodes, *read_node_types(node_types)])
    return [(choice.address[1], choice.steps) for choice in choices]


def test_only_one_type_without_nodes_is_offered():
    live = Node(81920, {SIZE_LABEL: "81920"}, {"GPU": 1, "CPU": 1})
    assert offered("24576, 16384, 40960", live, gpu_memory="20gib") == [("81920", 2500), ("24576", 8334)]
    assert offered("24576:A10G,40960:A100", gpu_memory="20gib", accelerator_type="A100") == [("40960", 5000)]


def told(*nodes, **options):
    request = read_request(options)
    return choice_of_any(request, choices_for(request, nodes)).options(request, options)["runtime_env"]


def node(gib, card_gib=0):
    return Node(gib * 1024, {SIZE_LABEL: str(gib * 1024)}, {"GPU": 2, "CPU": 1}, card_mib=card_gib * 1024)


@pytest.mark.parametrize(
    ("nodes", "gpus", "fraction"),
    [
        ([node(40)], 1, "0.225"),  # 1 GiB is left for the CUDA context.
        ([node(40)], 2, "0.2"),  # And as much again for NCCL.
        ([node(40), node(80)], 1, "0.225"),
        ([node(20, 80)], 1, "0.1125"),
        ([node(20, 40), node(20, 80)], 1, "0.1125"),
        (read_node_types("20480/81920:H100"), 1, "0.1125"),
    ],
)
def test_the_fraction_is_of_the_whole_card_and_within_what_is_booked(nodes, gpus, fraction):
    variables = told(*nodes, gpu_memory="10gib", num_gpus=gpus)["env_vars"]
    assert variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] == variables["BERTH_GPU_FRACTION"] == fraction


@pytest.mark.parametrize("form", [dict, ray.runtime_env.RuntimeEnv])
@pytest.mark.parametrize("name", ["XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"])
def test_a_tasks_own_fraction_is_the_only_one_that_jax_sees(name, form):
    own = form(env_vars={name: "0.1"}, working_dir="file:///code.zip")
    merged = told(node(40), gpu_memory="10gib", runtime_env=own)
    assert {key: value for key, value in merged["env_vars"].items() if "XLA" in key and value} == {name: "0.1"}
    assert (merged["working_dir"], own["env_vars"]) == ("file:///code.zip", {name: "0.1"})


@pytest.mark.parametrize("text", ["80GB", "0", "85899345920", "10240/", "81920/10240"])
def test_a_node_type_that_is_not_in_mib_is_refused(text):
    with pytest.raises(ValueError, match=r"BERTH_RAY_NODE_TYPES.*not a size in MiB"):
        read_node_types(text)
