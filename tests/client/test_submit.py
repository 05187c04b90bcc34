"""`berth submit --dry-run`, which needs no cluster, and what `berth plan` makes of it."""

import base64
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from typer.testing import CliRunner

from berth.cache.status.summary import summarise
from berth.cli import app
from berth.client.job_fit import with_resource
from berth.client.job_request import Devices, Order
from berth.client.variables import read_env_file
from berth.model.errors import BadInput
from berth.sandbox.fleet import default_fleet, other_accelerators
from tests.build import loaded, node, tpu_slice
from tests.command import berth


def submit(line, *program, scheduler="berth"):
    words = ["submit", "--image", "busybox", "--scheduler", scheduler, "--dry-run", *shlex.split(line), "--", *program]
    return CliRunner().invoke(app, words, catch_exceptions=False)


def job_of(*args, **options):
    return next(yaml.safe_load_all(submit(*args, **options).stdout))


def pod_of(*args, **options):
    return job_of(*args, **options)["spec"]["template"]["spec"]


def env_of(pod):
    return {each["name"]: each.get("value", "the rank") for each in pod["containers"][0]["env"]}


def planned(line, *files, more=""):
    done = berth("plan", *files, "-", "-o", "json", stdin=f"{submit(line).stdout}---\n{more}")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["pods"]


def test_a_dry_run_needs_no_cluster_and_prints_only_the_manifests(monkeypatch, tmp_path):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "missing"))
    done = berth(
        *[
            "submit",
            "train",
            "--image",
            "x",
            "--gpus",
            "8",
            "--nodes",
            "4",
            "--scheduler",
            "berth",
            "--dry-run",
            "--",
            "torchrun",
            "--help",
        ]
    )

    assert (done.returncode, done.stderr) == (0, "")
    job, service = yaml.safe_load_all(done.stdout)
    pod = job["spec"]["template"]["spec"]
    assert (job["spec"]["completionMode"], job["spec"]["parallelism"]) == ("Indexed", 4)
    assert (service["spec"]["clusterIP"], service["metadata"]["name"]) == ("None", pod["subdomain"])
    assert pod["containers"][0]["command"] == ["torchrun", "--help"]
    assert pod["volumes"] == [{"name": "shm", "emptyDir": {"medium": "Memory"}}]
    wanted = {"PET_NNODES": "4", "PET_NPROC_PER_NODE": "8", "PET_NODE_RANK": "the rank", "MASTER_ADDR": "train-0.train"}
    wanted |= {"JAX_COORDINATOR_ADDRESS": "train-0.train:6002", "JAX_NUM_PROCESSES": "4", "JAX_PROCESS_ID": "the rank"}
    assert wanted.items() <= env_of(pod).items()


def test_gpus_are_for_each_node_and_the_plan_keeps_the_topology():
    line = "train --gpus 8 --nodes 4 --gpu-type H100 --require-topology subblock"
    pods = planned(line, more=yaml.safe_dump_all(default_fleet()))

    assert [(pod["rank"], len(pod["gpus"])) for pod in pods] == [(rank, 8) for rank in range(4)]
    assert len({pod["node"].rpartition("-")[0] for pod in pods}) == 1


@pytest.mark.parametrize(
    ("gpu_type", "resource"),
    [
        ("H100", "nvidia.com/gpu"),
        ("MI300X", "amd.com/gpu"),
        ("gaudi", "habana.ai/gaudi"),
        ("trn1", "aws.amazon.com/neuron"),
    ],
)
def test_the_type_says_whose_devices_to_ask_for(gpu_type, resource):
    pod = pod_of(f"train --gpus 8 --gpu-type {gpu_type}")
    assert pod["containers"][0]["resources"]["limits"] == {resource: "8"}
    assert [each["key"] for each in pod["tolerations"]] == [resource]


@pytest.mark.parametrize(("gpu_type", "resource"), [(None, "amd.com/gpu"), ("1g.10gb", "nvidia.com/mig-1g.10gb")])
def test_the_cluster_says_which_resource_has_such_devices(gpu_type, resource):
    summary = summarise(loaded(*other_accelerators()).cluster)
    order = with_resource(Order("train", "busybox", [], Devices(1, 2, gpu_type)), summary)
    assert order.devices.resource == resource


def test_each_host_of_each_tpu_slice_is_planned_with_its_identity():
    line = "--workload lm --tpu-type v5p-16 --num-slices 2"
    pods = planned(line, "examples/tpu-cluster.yaml")

    keys = "MEGASCALE_SLICE_ID", "TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", "MEGASCALE_COORDINATOR_ADDRESS"
    assert [(pod["node"], *map(pod["env"].get, keys)) for pod in pods] == [
        ("v5p-a-0", "0", "0", "lm-0.lm,lm-1.lm", "lm-0.lm"),
        ("v5p-a-1", "0", "1", "lm-0.lm,lm-1.lm", "lm-0.lm"),
        ("v5p-b-0", "1", "0", "lm-2.lm,lm-3.lm", "lm-0.lm"),
        ("v5p-b-1", "1", "1", "lm-2.lm,lm-3.lm", "lm-0.lm"),
    ]
    assert env_of(pod_of(line))["MEGASCALE_NUM_SLICES"] == "2"


@pytest.mark.parametrize(("flags", "hosts"), [("", ["four-0", "four-1"]), ("--nodes 1", ["eight-0"])])
def test_eight_flat_chips_are_two_hosts_or_one(flags, hosts):
    two, one = (tpu_slice(pool, "2x4", "tpu-v6e-slice", chips) for pool, chips in (("four", 4), ("eight", 8)))
    pods = planned(f"t --tpu-type v6e-8 {flags}", more=yaml.safe_dump_all([*two, *one]))

    assert [pod["node"] for pod in pods] == hosts


@pytest.mark.parametrize("gpus", ["h100-80gb", "h100-mega-80gb"])
def test_a_device_type_keeps_to_its_own_machines_on_gke_and_takes_the_card_elsewhere(gpus):
    on_gke = [
        node(each, labels={"cloud.google.com/gke-accelerator": f"nvidia-{each}"})
        for each in ("h100-80gb", "h100-mega-80gb")
    ]
    for nodes, wanted in ((on_gke, gpus), ([node("other")], "other")):
        assert [pod["node"] for pod in planned(f"t --device-type {gpus}-8", more=yaml.safe_dump_all(nodes))] == [wanted]


def test_a_sku_is_planned_as_its_virtual_cluster_defines_it():
    sku = {"name": "small", "gpus": 1, "cpu": 4, "memory": "40Gi"}
    team = {"apiVersion": "berth.dev/v1alpha1", "kind": "VirtualCluster", "metadata": {"name": "vision"}}
    team["spec"] = {"namespaces": ["vision"], "skus": [sku]}
    (pod,) = planned("t -n vision --sku small --sku-count 2", more=yaml.safe_dump_all([team, *default_fleet()]))

    assert (len(pod["gpus"]), pod["requests"]["memory"]) == (2, "80Gi")


def test_arguments_and_values_are_kept_from_the_kubelets_expansion():
    pod = pod_of("t --env 'MASTER_ADDR=$(RANK)'", "echo", "$(RANK)", "$$", "$HOME; rm x", "--", "")

    assert pod["containers"][0]["command"] == ["echo", "$$(RANK)", "$$$", "$HOME; rm x", "--", ""]
    assert env_of(pod)["MASTER_ADDR"] == "$$(RANK)"


def test_xpks_spellings_give_the_same_job():
    xpk = "--workload t --docker-image busybox --device-type h100-80gb-8 --num-nodes 2 --command 'a && b'"

    job = job_of(xpk)
    del job["spec"]["template"]["spec"]["affinity"]  # A device type also names GKE's machine.
    assert job == job_of("t --gpus 8 --gpu-type H100-80GB --nodes 2", "bash", "-c", "a && b")
    assert pod_of(xpk, scheduler="default-scheduler")["nodeSelector"] == {
        "cloud.google.com/gke-accelerator": "nvidia-h100-80gb"
    }


def test_another_scheduler_keeps_what_it_can_and_the_rest_is_named():
    done = submit("t --gpus 8 --nodes 2 --gpu-type H100 --max-runtime 90m", scheduler="default-scheduler")
    pod = next(yaml.safe_load_all(done.stdout))["spec"]["template"]["spec"]

    assert (pod["activeDeadlineSeconds"], pod.get("schedulerName")) == (5400, None)
    assert "starting all its pods together" in done.stderr
    assert "--gpu-type is lost" in done.stderr


def test_a_tpu_slice_without_berth_has_its_identity_and_one_node_pool():
    pod = pod_of("t --tpu-type v5p-16", scheduler="default-scheduler")

    assert {"TPU_WORKER_ID": "the rank", "TPU_WORKER_HOSTNAMES": "t-0.t,t-1.t"}.items() <= env_of(pod).items()
    assert "gke-nodepool" in str(pod["affinity"]["podAffinity"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--replace", "name is missing"),
        ("t --array 0-19", "20 or 20%5"),
        ("t --array 20%0", "20 or 20%5"),
        ("t --array 4 --nodes 2", "each run of --array is one pod"),
        ("t --array 4 --scheduler gke.io/topology-aware-auto", "--array will not do"),
        (f"{'a' * 61} --array 11", "at most 60"),
        ("t --after t", "cannot follow itself"),
        ("t --after ../x", "not an object's name"),
        ("t --after a --scheduler default-scheduler", "needs Berth for --after"),
        ("t --secret TOKEN=hunter2", "^--secret number 1 is not an object's name[^2]*$"),
        ("t --env A=hunter2\udcff", "^the value of A is not UTF-8"),
        ("t --toleration a:NoSchedule", "write it like spot"),
        ("t --resource rdma/ib", "write it like vpc"),
        ("t --resource cpu=1", "use --cpu"),
        ("t --gpus 1 --resource nvidia.com/gpu=2", "already asks for"),
        ("t --workdir absent", "--workdir: 'absent' is not a directory"),
        ("My_Job", "such as 'my-job'"),
        (f"{'a' * 61} --nodes 11", "at most 60"),
        (f"{'a' * 44} --scheduler gke.io/topology-aware-auto", "at most 43"),
        ("t --gpu-memory 20", "--gpu-memory: '20' is under 1 MiB"),
        ("t --memory 512m", "--memory: .* write 512Mi"),
        ("t --max-runtime 90", "--max-runtime: '90' is not a duration"),
        ("t --require-topology subblok", "--require-topology: .* did you mean 'subblock'"),
        ("t --tpu-type v5p-100", "the nearest is v5p-128"),
        ("t --tpu-type v5p-16 --gpus 1", "leave out --gpus"),
        ("t --tpu-type v5p-16 --nodes 3", "comes to 2"),
        ("t --device-type h100-8", "neither a TPU type"),
        ("t --gpus 8 --num-slices 2", "--num-slices is for TPUs"),
        ("t --sku small --gpus 1", "--sku sets"),
        ("t --gpu-type H100", "add --gpus"),
        ("t --command ls", "both a program"),
        ("t --env '=secret'", "--env number 1: this does not start with a variable's name"),
        ("t --volume data", "datasets:/data:ro"),
        ("t --restart-on-exit-codes 42", "needs --max-restarts"),
        ("t --cluster mine", "use --context"),
        ("t -n ../x", "not a namespace's name"),
        ("t --scheduler default", "--scheduler: 'default'"),
        ("t --gpu-memory 9GB --require-topology block --scheduler default-scheduler", "--gpu-memory and --require-t"),
        ("t --tpu-type v5p-16 --num-slices 2 --scheduler default-scheduler", "needs Berth for --num-slices"),
        ("t --sku small --scheduler gke.io/topology-aware-auto", "needs Berth for --sku"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_sent(line, message):
    with pytest.raises(BadInput, match=message):
        submit(line, "python", "train.py")


@pytest.mark.parametrize(
    ("flags", "local_rank"), [("--gpus 1 --nodes 2", "0"), ("--nodes 2", "0"), ("--gpus 8 --nodes 2", None), ("", None)]
)
def test_a_pod_with_one_process_among_several_has_a_local_rank(flags, local_rank):
    assert env_of(pod_of(f"t {flags}")).get("LOCAL_RANK") == local_rank


def test_a_script_that_would_use_one_of_its_gpus_gets_a_note():
    assert "put torchrun in place of python" in submit("t --gpus 8 --nodes 2", "python3", "train.py").stderr
    assert submit("t --gpus 8 --nodes 2", "python", "-m", "torch.distributed.run", "train.py").stderr == ""


@pytest.mark.parametrize("output", ["text", "json"])
def test_a_dry_run_shows_values_only_when_asked(output, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    line, encoded = f"t -e HF_TOKEN -e B=hunter2 -o {output}", base64.b64encode(b"hunter2").decode()

    hidden = submit(line)
    assert "hunter2" not in hidden.output
    assert encoded not in hidden.output
    assert "--show-secrets" in hidden.stderr
    assert submit(f"{line} --show-secrets").stdout.count(encoded) == 2


def test_a_job_with_no_name_is_named_after_its_script_or_image():
    first, second = (job_of("", "python", "src/Fine_Tune.py")["metadata"]["name"] for _ in range(2))
    assert re.fullmatch("fine-tune-[a-z0-9]{5}", first)
    assert first != second
    assert job_of("")["metadata"]["name"].startswith("busybox-")


def test_the_runs_of_a_sweep_start_one_by_one_and_each_is_rank_0():
    done = berth(
        "plan", "-", "-o", "json", stdin=f"{submit('t --gpus 8 --array 3').stdout}---\n{json.dumps(node('n'))}"
    )

    assert [pod["node"] for pod in json.loads(done.stdout)["pods"]] == ["n", None, None]
    assert {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "localhost"}.items() <= env_of(pod_of("t --array 3")).items()


def test_tolerations_exclusions_and_resources_choose_the_node():
    nodes = [node(name, more={"rdma/ib": "1"}) for name in "abcd"] + [node("plain")]
    for each, value in zip(nodes, ("yes", "yes", "no", "yes"), strict=False):
        each["spec"] = {"taints": [{"key": "spot", "value": value, "effect": "NoSchedule"}]}
    line = "t --device-type h100-80gb-8 --toleration spot=yes --exclude-node a,b --resource rdma/ib=1"

    assert [pod["node"] for pod in planned(line, more=yaml.safe_dump_all(nodes))] == ["d"]


def test_each_pod_gets_a_claim_from_the_template():
    kept = ("Node", "ResourceSlice", "DeviceClass", "ResourceClaimTemplate")
    cluster = [each for each in yaml.safe_load_all(Path("examples/claims.yaml").read_text()) if each["kind"] in kept]
    template = next(each["metadata"]["name"] for each in cluster if each["kind"] == "ResourceClaimTemplate")

    (pod,) = planned(f"t --claim {template}", more=yaml.safe_dump_all(cluster))
    assert {device["claim"] for device in pod["devices"]} == {"claim-0"}


def test_an_env_file_is_read_as_people_write_it():
    text = "# rates\n\nexport A=1\n B = two words \nC='x # y'  # why\nD=\nE=a=b#c$(F)\nOWN\n"

    wanted = {"A": "1", "B": "two words", "C": "x # y", "D": "", "E": "a=b#c$(F)", "OWN": "mine"}
    assert read_env_file(text, {"OWN": "mine"}) == wanted


@pytest.mark.parametrize("line", ["A: hunter2", "A='hunter2", "A=hunter2 # why", "hunter2"])
def test_a_line_that_is_unclear_is_named_and_not_quoted(line):
    with pytest.raises(BadInput, match="line 2") as refusal:
        read_env_file(f"B=1\n{line}", {})
    assert "hunter2" not in str(refusal.value)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "berth", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip() for line in lines}

    assert "berth.cli" in imported
    assert not imported & {"aiohttp", "asyncio", "cryptography", "msgspec", "numpy", "ray", "rich", "yaml"}


def test_the_shell_completes_options(monkeypatch):
    for name, value in {
        "_BERTH_COMPLETE": "complete_bash",
        "COMP_WORDS": "berth submit t --gpu-",
        "COMP_CWORD": "3",
    }.items():
        monkeypatch.setenv(name, value)

    assert berth().stdout.split() == ["--gpu-type", "--gpu-memory", "--gpu-link"]
