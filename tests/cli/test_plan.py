import json

import pytest
import yaml

from tests.build import cell, job, node, pod, racks, team, topo
from tests.command import berth


def run(*manifests, flags=()):
    return berth("plan", "-", *flags, stdin=yaml.safe_dump_all(manifests))


def test_json_has_the_documented_shape():
    done = run(node("n1", 4, links=topo(4, NV2="03")), job("train", 1, 2, cpu=4), flags=["-o", "json"])
    planned = {
        "namespace": "default",
        "name": "train-0",
        "gang": "train",
        "rank": 0,
        "node": "n1",
        "gpus": [0, 3],
        "guaranteed": False,
        "reason": None,
        "env": {},
        "requests": {"cpu": "4", "nvidia.com/gpu": "2"},
        "limits": {"nvidia.com/gpu": "2"},
        "devices": [],
        "start": None,
    }
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout) == {"pods": [planned], "evictions": [], "problems": []}


@pytest.mark.parametrize(("gpus", "pods", "status"), [(16, [], 1), (8, [], 0), (16, [pod("p", 1)], 0)])
def test_guarantees_that_cannot_be_kept_are_listed_and_fail_a_plan_with_no_pods(gpus, pods, status):
    done = run(node("n"), team("a", cell(gpus)), *pods, flags=["-o", "json"])
    message = "16 H100 is short of 16 GPUs: at most 8 suitable GPUs are unpromised, 8 too few"
    assert json.loads(done.stdout)["problems"] == [{"virtualCluster": "a", "message": message}] * (gpus > 8)
    assert done.returncode == status


def test_the_map_marks_gangs_and_says_why_one_waits():
    shares = [pod(name, gpu_memory="9Gi") for name in ("s", "[red]t")]
    done = run(
        *racks(2, 1, gpus=4, model="H"),
        pod("x", 1, on="a1-0", devices=0),
        job("j", 2, 4),
        *shares,
        pod("big", 4),
    )
    assert done.returncode == 1
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert {"a0-0 A A A A H", "a1-0 # + . . H", "A j 2 pods on 2 nodes in subblock a/0"} <= set(lines)
    assert "C [red]t node a1-0, GPU 1" in lines
    assert any(line.startswith("big: Needs 1 pod of 4 GPUs") for line in lines)


def test_a_big_cluster_is_summarised():
    done = run(*racks(*[8] * 30), *(pod(f"p{n}", 8) for n in range(200)))
    assert len(done.stdout.splitlines()) < 90
    assert "8 nodes, 0 of 64 GPUs idle, 8 pods placed" in done.stdout


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(tmp_path, encoding):
    manifests = [
        node("n"),
        None,
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "s"}},
        job("j", 2, 1, gang_size=2),
    ]
    text = yaml.safe_dump_all(manifests).replace("'", "").replace("\n", "\r\n")
    (tmp_path / "in.yaml").write_bytes(text.encode(encoding))
    done = berth("plan", tmp_path / "in.yaml")
    assert (done.returncode, done.stdout) == (0, run(node("n"), job("j", 2, 1)).stdout)
    assert "skipped 1 'Service'" in done.stderr


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (pod("p", gpu_memroy="1Gi"), ["Pod p", "gpu-memroy", "did you mean 'berth.dev/gpu-memory'?"]),
        (job("j", 1, require_topology="sub-block"), ["Job j", "spec.template", "did you mean 'subblock'?"]),
        (pod("p", gpu_memory=20), ["berth.dev/gpu-memory", "add a unit"]),
        (pod("p", gpu_link="fast"), ["use one of NVLINK"]),
        (pod("p", gang="g"), ["needs berth.dev/gang-size"]),
        (pod("p", memory="1GB"), ["spec.containers[0].resources", "memory", "16Gi"]),
        (pod("p", 0.5), ["whole number", "gpu-memory"]),
        (pod("p", spec={"tolerations": "all"}), ["spec.tolerations", "write a list"]),
        (pod("p", labels={"berth.dev/gpu-type": "T4"}), ["move it to metadata.annotations"]),
        (job("j", 10**9), ["Job j", "spec.parallelism", "limit of 100000"]),
        (node("m", links="GPU0 GPU1\nGPU0 X NV1"), ["Node m", "berth.dev/gpu-topology"]),
        (pod("p", spec={"nodeselector": {"a": "b"}}), ["did you mean 'nodeSelector'?"]),
        (pod("p", spec={"containers": [{"resources": {"limit": {"cpu": 1}}}]}), ["did you mean 'limits'?"]),
        (node("n", 4), ["Node n", "rename or remove"]),
        (pod("p") | {"kind": "pod"}, ["did you mean 'Pod'?"]),
    ],
)
def test_bad_input_gets_one_message(manifest, words):
    done = run(node("n"), manifest)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert [word for word in ["standard input", *words] if word not in done.stderr] == []
