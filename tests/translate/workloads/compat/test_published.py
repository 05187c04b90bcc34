"""Every manifest that another project publishes, unchanged, on nodes that just fit it and on nodes that just do not."""

import json
from collections import Counter

from berth.plan.loader import load
from berth.plan.planner import make_plan
from berth.translate.objects.settings import Settings
from tests.build import node, racks, tpu_slice

DISK = {"ephemeral-storage": "1Ti"}


def grouped(key, groups, size, **options):
    return [node(f"g{g}-{n}", 0, labels={key: f"g{g}"}, **options) for g in range(groups) for n in range(size)]


def p5(count):
    more = {"vpc.amazonaws.com/efa": "32", "hugepages-2Mi": "10Gi"}
    return racks(count, labels={"node.kubernetes.io/instance-type": "p5.48xlarge"}, more=more)


def tpus(topology, accelerator="tpu-v4-podslice"):
    return [node("head", 0, more=DISK), *tpu_slice("slice", topology, accelerator)]


# The nodes that fit, those that do not, and how many pods get each number of devices.
CASES = {
    "eks-mpijob-nccl.yaml": (p5(2), p5(1), {0: 1, 8: 2}),
    "hami-gpumem.yaml": ([node("n", 1, mib=3000)], [node("n", 1, mib=2999)], {1: 1}),
    "jobset-exclusive-placement.yaml": (
        grouped("cloud.google.com/gke-nodepool", 3, 1),
        grouped("cloud.google.com/gke-nodepool", 2, 3),
        {0: 9},
    ),
    "kai-gpu-memory.yaml": ([node("n", 1, mib=2000)], [node("n", 1, mib=1999)], {1: 1}),
    "kai-pytorchjob.yaml": ([node("n", 3)], [node("n", 2)], {1: 3}),
    "kuberay-tpu-v4-multihost.yaml": (tpus("2x2x2"), tpus("2x2x2")[:-1], {0: 1, 4: 2}),
    "kuberay-tpu-v4-singlehost.yaml": (tpus("2x2x1"), tpus("2x2x2"), {0: 1, 4: 1}),
    "kuberay-tpu-v6e-16.yaml": (tpus("4x4", "tpu-v6e-slice"), tpus("4x4", "tpu-v6e-slice")[:-1], {0: 1, 4: 4}),
    "kueue-job-required.yaml": (
        grouped("cloud.provider.com/topology-rack", 1, 2, cpu=5),
        grouped("cloud.provider.com/topology-rack", 2, 3, cpu=3),
        {0: 10},
    ),
    "lws-vllm-gpu.yaml": (
        racks(4, cpu=125, memory="1124Gi", more=DISK),
        racks(1, cpu=125, memory="1124Gi", more=DISK),
        {8: 4},
    ),
    "volcano-deployment.yaml": ([node("n", 0, cpu="300m")], [node("n", 0, cpu="299m")], {0: 1}),
}


def planned(file, nodes):
    return make_plan(load([("nodes", json.dumps(nodes)), (file.name, file.read_text())], Settings(offline=True))).pods


def test_every_published_manifest(data):
    files = list((data / "manifests").glob("*.yaml"))
    assert {file.name for file in files} == CASES.keys()
    for file in files:
        fitting, short, devices = CASES[file.name]
        pods = planned(file, fitting)
        assert [each.reason for each in pods if not each.node] == [], file.name
        assert Counter(len(each.gpus) or int(each.limits.get("google.com/tpu", 0)) for each in pods) == devices, (
            file.name
        )
        assert not all(each.node for each in planned(file, short)), file.name
