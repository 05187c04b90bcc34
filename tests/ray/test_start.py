"""`berth ray start` on machines that a fake NVML describes, and the examples."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from itertools import islice

import psutil
import pytest
import ray
import yaml
from ray.scripts.scripts import start as ray_start

import berth.ray
from berth.agent.grants import Grant
from berth.model.errors import BadInput
from berth.nvml.discovery import discover
from berth.ray.launch import plan_starts
from berth.ray.machine import local_sizes
from berth.ray.nodes import CARD_LABEL, TYPE_LABEL
from tests.build import plan as plan_pods
from tests.command import berth as run_berth
from tests.fake_nvml.machines import GIB, FakeNvml, gpu, hgx_h100
from tests.ray.clusters import SIZE_LABEL, get
from tests.ray.isolation import ROOT

BERTH_START = sys.executable, "-m", "berth", "ray", "start"
SMALL_HEAD = "--head", "--port=6390", "--include-dashboard=false", "--object-store-memory=600000000", "--num-cpus=3"


def mixed():
    a100, t4 = ("NVIDIA A100-SXM4-40GB", 40 * GIB), ("Tesla T4", 15 * GIB)
    return [gpu(0, *a100), gpu(1, *t4), gpu(2, *a100)]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    return lambda gpus, **more: FakeNvml(tmp_path / "nvml.json", gpus, **more).install(monkeypatch)


def plan(*words, **environment):
    """Each node's options as Ray's own parser reads them, with its variables; and what the user is told."""
    said, nodes = [], []
    for start in plan_starts(words, environment, said.append):
        node = ray_start.make_context("start", list(start.words)).params | start.variables
        node["labels"] = dict(pair.split("=") for pair in node["labels"].split(",") if pair)
        nodes.append(node | {"resources": json.loads(node["resources"])})
    return nodes, "\n".join(said)


def column(nodes, name):
    return [node[name] for node in nodes]


def test_the_label_joins_the_users_and_arguments_stay_arguments(machine, tmp_path):
    machine(hgx_h100(2))
    (file := tmp_path / "labels.yaml").write_text("rack: r1")
    name = "a b; $(touch x) 'c'"
    (node,), _ = plan("--head", "--labels", "zone=a", "--node-name", name, f"--labels-file={file}", "-v")
    assert node["labels"] == {SIZE_LABEL: "81920", TYPE_LABEL: "H100", "zone": "a"}
    assert (node["node_name"], node["labels_file"], node["verbose"]) == (name, str(file), 1)
    assert (node["num_gpus"], node["num_cpus"], node["head"]) == (2, None, True)


@pytest.mark.parametrize(
    ("visible", "words", "expected"),
    [
        ("2,0", [], ["2,0"]),
        ("1,2,0", ["--num-gpus=2"], ["1", "2"]),
        ("0,-1,2", [], ["0"]),
        (mixed()[1]["uuid"][:12], [], ["1"]),
    ],
)
def test_only_the_cards_that_are_given_are_used(machine, visible, words, expected):
    machine(mixed())
    assert column(plan(*words, CUDA_VISIBLE_DEVICES=visible)[0], "CUDA_VISIBLE_DEVICES") == expected


def test_a_mixed_machine_is_shared_out(machine):
    machine(mixed())
    amounts = "--num-cpus=8", "--memory=900", '--resources={"licence": 1, "disk": 1.5}'
    ports = "--port=7000", "--object-manager-port=8076", "--node-manager-port=8077", "--worker-port-list=9001,9002,9003"
    nodes, said = plan("--head", "--node-ip-address=127.0.0.1", "--system-config={}", *amounts, *ports)
    assert column(nodes, "CUDA_VISIBLE_DEVICES") == ["0,2", "1"]
    assert column(nodes, "CUDA_DEVICE_ORDER") == ["PCI_BUS_ID"] * 2
    assert (column(nodes, "num_cpus"), column(nodes, "memory")) == ([6, 2], [600, 300])
    assert column(nodes, "resources") == [
        {"licence": 1, "disk": 1.0, "accelerator_type:A100": 1},
        {"disk": 0.5, "accelerator_type:T4": 1},
    ]
    assert [(node["head"], node["address"], node["port"], node["system_config"]) for node in nodes] == [
        (True, None, 7000, {}),
        (False, "127.0.0.1:7000", None, None),
    ]
    assert (column(nodes, "node_manager_port"), column(nodes, "object_manager_port")) == ([8077, 8078], [8076, 8079])
    assert column(nodes, "worker_port_list") == ["9001", "9002,9003"]
    assert "GPU 0,2, with 40960 MiB each" in said


def test_nodes_do_not_each_take_the_whole_machine(machine):
    machine(mixed())
    (first, second), _ = plan("--address=127.0.0.1:6379", "--num-cpus=1")
    assert first["address"] == second["address"] == "127.0.0.1:6379"
    assert first["max_worker_port"] < second["min_worker_port"]
    assert first["num_cpus"] == second["num_cpus"] == 1
    taken = sum(node["memory"] + node["object_store_memory"] for node in (first, second))
    assert taken <= psutil.virtual_memory().total


@pytest.mark.parametrize(
    ("words", "environment", "mib"),
    [([f"--labels={SIZE_LABEL}=14000"], {}, "14000"), ([], {"RAY_CLOUD_INSTANCE_ID": "pod"}, "15360")],
)
def test_a_given_size_or_an_autoscaler_keeps_the_machine_whole(machine, words, environment, mib):
    machine(mixed())
    (node,), _ = plan(*words, **environment)
    assert (node["num_gpus"], node["labels"]) == (3, {SIZE_LABEL: mib})


def test_faulty_and_mig_cards_are_left_out_and_named(machine):
    nvml = machine(hgx_h100(3))
    nvml.lose(0)
    nvml.change(1, mig=[1, 1])
    (node,), said = plan("--num-gpus=3")
    assert (node["num_gpus"], node["CUDA_VISIBLE_DEVICES"]) == (1, nvml.uuids[2])
    assert "GPU 0 is left out: it is lost\nGPU 1 is left out: it is in MIG mode" in said
    nvml.lose(2)
    assert column(plan()[0], "num_gpus") == [0]


@pytest.mark.parametrize(("gpus", "installed"), [([], True), (mixed(), False)])
def test_without_gpus_or_nvml_ray_starts_plainly(machine, gpus, installed):
    machine(gpus, installed=installed)
    said = []
    assert plan_starts(["--head", "--num-gpus", "4"], {}, said.append) == [(["--head", "--num-gpus", "4"], {})]
    assert "starting Ray as it is" in said[0]


@pytest.mark.parametrize(
    ("share", "driver_limits", "card"), [(20, False, "81920"), (20, True, None), (1, True, "1536"), (0, False, None)]
)
def test_a_worker_reports_its_share_and_the_size_that_cuda_gives_its_card(machine, share, driver_limits, card):
    machine([gpu(0, "NVIDIA H100 80GB HBM3", 80 * GIB)])
    (node,), _ = plan(**Grant("gpus", tuple(discover().cards), share * GIB).variables(driver_limits))
    assert (node["labels"][SIZE_LABEL], node["labels"].get(CARD_LABEL)) == (str((share or 80) * 1024), card)


@pytest.mark.parametrize(
    ("of_node", "sizes"), [({}, (81920, 0)), ({"BERTH_GPU_MEMORY": str(20 * GIB)}, (20480, 81920))]
)
def test_a_task_does_not_take_its_own_size_for_its_nodes(machine, monkeypatch, of_node, sizes):
    machine([gpu(0, "NVIDIA H100 80GB HBM3", 80 * GIB)])
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | of_node) as raylet:
        os.write(raylet.stdin.fileno(), b"up")
        assert raylet.stdout.read(2) == b"up"
        monkeypatch.setenv("RAY_RAYLET_PID", str(raylet.pid))
        monkeypatch.setenv("BERTH_GPU_MEMORY", str(2 * GIB))
        assert local_sizes.__wrapped__() == sizes


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("--num-gpus=4", "can see 3 here"),
        ("--num-gpus=two", "invalid int value"),
        ("--labels=zone", "not a list of labels"),
        (f"--labels={SIZE_LABEL}=40960", "at most the smallest card's 15360"),
        ("--labels-file=/no/such/file", "cannot read"),
        ("--resources={a: 1}", "not a JSON object"),
        ('--resources={"a": "1"}', "give a number"),
        ("--worker-port-list=9001", "at least 2 worker ports"),
        ("--port=0", "give a port"),
    ],
)
def test_bad_arguments_start_nothing(machine, word, message):
    machine(mixed())
    with pytest.raises(BadInput, match=message):
        plan("--head", word)


@pytest.mark.parametrize("command", ["start", "status"])
def test_without_ray_the_commands_say_what_to_install(command):
    code = "import sys; sys.modules['ray'] = None; from berth.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", code, "ray", command], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr == "berth: this command needs Ray; run `pip install 'berth-scheduler[ray]'`\n"


@pytest.fixture
def _startable(monkeypatch):
    monkeypatch.setenv("RAY_START_HOOK", "tests.ray.joining.allow_on_loopback")
    subprocess.run(["ray", "get-auth-token", "--generate"], capture_output=True, check=True)


@contextmanager
def own_processes():
    """An environment, and a way to list what was started with it. Ray's daemons outlive their parent."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as directory:

        def running():
            processes = psutil.process_iter(["environ"])
            return [each for each in processes if (each.info["environ"] or {}).get("RAY_TMPDIR") == directory]

        try:
            yield os.environ | {"RAY_TMPDIR": directory}, running
        finally:
            ray.shutdown()
            for process in running():
                with suppress(psutil.NoSuchProcess):
                    process.kill()


@pytest.mark.usefixtures("_startable")
def test_tasks_get_the_right_cards_of_a_mixed_machine(machine):
    machine(mixed())
    with own_processes() as (environment, _):
        subprocess.run([*BERTH_START, *SMALL_HEAD], env=environment, check=True, timeout=120)
        ray.init("127.0.0.1:6390")
        nodes = {node["Labels"][TYPE_LABEL]: node["Resources"] for node in ray.nodes()}
        assert {name: (each["GPU"], each["CPU"], each["object_store_memory"]) for name, each in nodes.items()} == {
            "A100": (2, 2, 4e8),
            "T4": (1, 1, 2e8),
        }

        @berth.ray.remote(gpu_memory="10gib")
        def cards():
            return sorted(os.environ["CUDA_VISIBLE_DEVICES"].split(",")), os.environ["CUDA_DEVICE_ORDER"]

        refs = [cards.options(num_gpus=2).remote(), cards.options(accelerator_type="T4").remote()]
        assert get(refs) == [(["0", "2"], "PCI_BUS_ID"), (["1"], "PCI_BUS_ID")]


@pytest.mark.parametrize("ending", ["signal", "crash"])
@pytest.mark.usefixtures("_startable")
def test_blocked_nodes_end_together(machine, ending):
    machine(mixed())
    with own_processes() as (environment, running):

        def servers():
            return [process for process in running() if process.name() in ("raylet", "gcs_server")]

        command = subprocess.Popen([*BERTH_START, *SMALL_HEAD, "--block"], env=environment, stdout=subprocess.PIPE)
        started = (line for line in command.stdout if b"Ray runtime started" in line)
        assert len(list(islice(started, 2))) == 2
        assert len(servers()) == 3
        if ending == "signal":
            command.terminate()
        else:
            max(servers(), key=lambda process: process.create_time()).kill()
        assert command.wait(90) == (128 + signal.SIGTERM if ending == "signal" else 1)
        assert not servers()


def test_rays_own_refusal_is_passed_on(machine):
    machine(hgx_h100(1))
    done = run_berth("ray", "start", "--no-such-option")
    assert (done.returncode, "No such option" in done.stderr) == (2, True)


def test_the_example_runs_after_a_plain_init(machine):
    machine([gpu(0, "Tesla T4", 15 * GIB)])
    with own_processes() as (environment, _):
        # Ray has a copy of NVML's bindings, which the fake does not reach.
        environment["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 1}'
        command = [sys.executable, ROOT / "examples" / "ray_gpu_memory.py"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("asked for 3GB and booked 0.1863 of GPU 0") == 6


def test_the_first_example_of_the_readme_and_of_the_manual_runs(machine):
    machine(hgx_h100(1))
    pages = ((ROOT / name).read_text() for name in ("README.md", "docs/ray.md"))
    script = "".join(page.split("```python\n")[1].split("```")[0] for page in pages)
    with own_processes() as (environment, _):
        environment["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 1}'
        command = [sys.executable, "-c", script]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


def test_the_kuberay_example_is_placed_and_its_command_reaches_berth(machine):
    paths = (ROOT / "examples" / name for name in ("cluster.yaml", "kuberay.yaml"))
    nodes, cluster = (yaml.safe_load(path.read_text()) for path in paths)
    assert sorted(len(pod.gpus) for pod in plan_pods(nodes, cluster).values() if pod.node) == [0, 1, 1, 2]

    machine(hgx_h100(1))
    (script,) = cluster["spec"]["workerGroupSpecs"][1]["template"]["spec"]["containers"][0]["args"]
    generated = """ray start  --resources='{"a": 1}'  --no-such-option"""
    environment = os.environ | {"KUBERAY_GEN_RAY_START_CMD": generated, "BERTH_GPU_MEMORY": str(20 * GIB)}
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    assert "a Ray node for GPU 0, with 20480 MiB each" in done.stderr
