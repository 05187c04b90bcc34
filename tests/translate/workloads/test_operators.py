"""Each kind of workload, in `berth plan`."""

import json

import pytest

from berth.model.errors import BadInput
from berth.plan.loader import load
from berth.plan.planner import make_plan
from berth.translate.objects.settings import Settings
from tests.build import loaded, node, nodes_of, plan, racks
from tests.operators import POOL, jobset, jobset_pod, kubeflow_pod, lws, mpi, pytorch, ray, template, workload


def published(data, name, *nodes):
    files = [("nodes", json.dumps(nodes)), (name, (data / "manifests" / name).read_text())]
    return make_plan(load(files, Settings(offline=True))).pods


def pools(*sizes, **options):
    return [
        node(f"p{pool}-{n}", labels={POOL: f"p{pool}"}, **options)
        for pool, size in enumerate(sizes)
        for n in range(size)
    ]


def test_the_published_jobset_takes_a_pool_for_each_job(data):
    planned = published(data, "jobset-exclusive-placement.yaml", *pools(2, 2, 2))
    assert [each.rank for each in planned] == list(range(9))
    assert len({(each.rank // 3, each.node[:2]) for each in planned}) == len({each.node[:2] for each in planned}) == 3
    assert not any(each.node for each in published(data, "jobset-exclusive-placement.yaml", *pools(2, 2)))


def test_the_published_leaderworkerset_is_a_gang_for_each_group(data):
    nodes = racks(3, cpu=192, memory="2Ti", more={"ephemeral-storage": "1Ti"})
    planned = published(data, "lws-vllm-gpu.yaml", *nodes)
    assert [(each.gang, each.rank, len(each.gpus)) for each in planned] == [
        ("vllm-0", 0, 8),
        ("vllm-0", 1, 8),
        ("vllm-1", 0, 0),
        ("vllm-1", 1, 0),
    ]


def test_the_published_pytorchjob(data):
    planned = published(data, "kai-pytorchjob.yaml", node("n"))
    assert [(each.rank, each.gpus) for each in planned] == [(0, (0,)), (1, (1,)), (2, (2,))]
    assert "master" in planned[0].name
    assert not any(each.node for each in published(data, "kai-pytorchjob.yaml", node("n", 2)))


def test_the_published_mpijob(data):
    more = {"vpc.amazonaws.com/efa": "32", "hugepages-2Mi": "10Gi"}
    nodes = racks(2, labels={"node.kubernetes.io/instance-type": "p5.48xlarge"}, more=more)
    planned = published(data, "eks-mpijob-nccl.yaml", *nodes)
    assert [(bool(each.node), len(each.gpus)) for each in planned] == [(True, 0), (True, 8), (True, 8)]


def gangs(planned):
    return [(each.gang, bool(each.node)) for each in planned.values()]


def test_ray_workers_above_the_minimum_are_independent():
    assert gangs(plan(*racks(2), ray("r", 3, least=1))) == [("r", True), ("r", True), (None, True), (None, False)]


def test_a_multi_host_replica_stays_whole():
    planned = plan(*racks(3), ray("r", 2, least=1, hosts=2))
    assert gangs(planned) == [("r", True)] * 3 + [("r-g-1", False)] * 2


def test_without_an_autoscaler_every_ray_worker_is_needed():
    assert not any(nodes_of(plan(*racks(2), ray("r", 3))))


@pytest.mark.parametrize(("kind", "field"), [("RayJob", "rayClusterSpec"), ("RayService", "rayClusterConfig")])
def test_a_raycluster_inside_another_kind(kind, field):
    assert gangs(plan(*racks(2), workload(kind, "r", {field: ray("", 2)["spec"]}))) == [("r", True)] * 3


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_replicas_are_independent_and_inherit_annotations(kind):
    manifest = workload(kind, "d", {"replicas": 3, "template": template()}, {"berth.dev/gpu-memory": "70Gi"})
    assert gangs(plan(node("n", 2), manifest)) == [(None, True), (None, True), (None, False)]


def test_a_deployments_running_pods_are_not_made_again():
    running = kubeflow_pod(pytorch("x", 1), "Worker") | {"metadata": {"name": "d-7f9c-abcde"}}
    running["metadata"]["ownerReferences"] = [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "d-7f9c"}]
    running["spec"]["nodeName"] = "a0-0"
    assert len(plan(*racks(2), running, workload("Deployment", "d", {"replicas": 2, "template": template(8)}))) == 1


def test_an_elastic_pytorchjob_needs_only_its_minimum():
    planned = plan(*racks(3), pytorch("t", 3, elasticPolicy={"minReplicas": 1}))
    assert gangs(planned) == [("t", True), ("t", True), (None, True), (None, False)]


def test_a_workloads_topology_rule_is_for_its_workers():
    manifest = mpi("m", 2)
    manifest["metadata"]["annotations"] = {"berth.dev/require-topology": "subblock"}
    tainted = racks(1, 2, taints=[{"key": "nvidia.com/gpu", "effect": "NoSchedule"}])
    assert nodes_of(plan(*tainted, node("cpu", 0), manifest)) == ["cpu", "a1-0", "a1-1"]


def test_gang_size_1_turns_ganging_off():
    manifest = jobset("s", 1, 3)
    manifest["metadata"]["annotations"] = {"berth.dev/gang-size": "1"}
    assert gangs(plan(*racks(2), manifest)) == [(None, True), (None, True), (None, False)]


def test_a_job_that_must_complete_first_is_a_gang_of_its_own():
    manifest = jobset("s", 1, 1)
    first = manifest["spec"]["replicatedJobs"][0]
    manifest["spec"]["replicatedJobs"].append(
        first | {"name": "then", "dependsOn": [{"name": "w", "status": "Complete"}]}
    )
    assert gangs(plan(node("n"), manifest)) == [("s-0", True), ("s-1", False)]


def test_pods_without_their_workload_are_still_a_gang():
    owner = jobset("s", 1, 2)
    assert gangs(plan(node("n"), jobset_pod(owner, 0, 0), jobset_pod(owner, 0, 1))) == [("s", False)] * 2


def test_a_workload_creates_only_the_pods_that_it_lacks():
    owner = jobset("s", 1, 2)
    assert list(plan(*racks(2), owner, jobset_pod(owner, 0, 0, nodeName="a0-0"))) == ["s-w-0-1"]


def test_workloads_are_planned_in_input_order():
    assert [each.gang for each in plan(*racks(2), pytorch("z", 1), lws("a", 1, 2)).values() if each.node] == ["z", "z"]


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (jobset("s", 1000, 1000), r"JobSet s: spec.replicatedJobs\[0\]: .* limit"),
        (lws("l", 10**9, 2), "spec.replicas"),
        (ray("r", 10**9), r"workerGroupSpecs\[0\].replicas"),
        (pytorch("t", -1), "Worker.replicas"),
        (jobset("s", 1, 1, gpu_memory="5"), r"replicatedJobs\[0\].template.spec.template: .*add a unit"),
        (jobset("s", 1, 1, spec={"nodeselector": {}}), "did you mean 'nodeSelector'"),
    ],
)
def test_bad_input(manifest, words):
    with pytest.raises(BadInput, match=words):
        loaded(node("n"), manifest)
