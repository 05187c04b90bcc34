"""Workloads as a dump of a running cluster has them, and the finer points of each operator."""

from tests.build import job, node, nodes_of, plan, pod, racks
from tests.operators import (
    JOBSET,
    KUBEFLOW,
    LWS,
    POOL,
    jobset,
    jobset_pod,
    kubeflow_pod,
    lws,
    lws_pod,
    mpi,
    pytorch,
    ray,
    ray_pod,
    template,
    workload,
)
from tests.world import World, fleet


def hosts(world):
    return {each["metadata"]["name"]: each["spec"].get("nodeName") for each in world.pods()}


def sized(made, size):
    made["metadata"]["annotations"][f"{LWS}size"] = str(size)
    return made


def test_an_old_group_keeps_its_size_through_a_resize():
    old, new = lws("l", 2, 2), lws("l", 2, 4)
    world = World(*fleet(6), old, *(sized(lws_pod(old, 0, index), 2) for index in range(2)))
    world.apply(new, sized(lws_pod(new, 1, 0), 4))
    assert all(hosts(world).values())


def test_a_leaders_size_counts_without_its_workload():
    assert nodes_of(plan(node("n"), sized(lws_pod(lws("l", 1, 4), 0, 0), 4))) == [None]


def test_subgroups_get_a_domain_each():
    owner = lws("l", 1, 4)
    owner["metadata"]["annotations"] = {f"{LWS}subgroup-exclusive-topology": POOL}
    owner["spec"]["leaderWorkerTemplate"]["subGroupPolicy"] = {"subGroupSize": 2}
    nodes = [
        node(f"{pool}{n}", labels={POOL: pool}) for pool, size in {"a": 1, "b": 3, "c": 3}.items() for n in range(size)
    ]
    assert "".join(name[0] for name in nodes_of(plan(*nodes, owner))) in ("bbcc", "ccbb")


def test_unborn_followers_have_their_leaders_priority():
    owner = lws("l", 1, 2)
    world = World(*fleet(2), owner)
    world.submit("other", 2, 8, -5)
    world.apply(lws_pod(owner, 0, 0, priority=-10))
    assert world.evictions == []


def test_a_jobsets_first_stage_does_not_wait_for_its_last():
    owner = jobset("s", 1, 1)
    (server,) = owner["spec"]["replicatedJobs"]
    init = server | {"name": "init", "dependsOn": [{"name": "w", "status": "Ready"}]}
    owner["spec"]["replicatedJobs"] += [
        init,
        server | {"name": "train", "dependsOn": [{"name": "init", "status": "Complete"}]},
    ]
    assert all(hosts(World(*fleet(2), owner, jobset_pod(owner, 0, 0))).values())


def test_a_restarting_jobset_waits_for_its_failed_job_to_be_replaced():
    owner = jobset("s", 2, 1)
    failed = job("s-w-1", 1, 8) | {"status": {"conditions": [{"type": "Failed", "status": "True"}]}}
    assert not any(hosts(World(*fleet(2), owner, failed, jobset_pod(owner, 0, 0))).values())


def test_a_jobsets_pods_have_their_jobs_labels():
    term = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"job-name": "s-w-0", f"{JOBSET}jobset-name": "s"}},
    }
    apart = {"affinity": {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}}
    assert len(set(nodes_of(plan(*racks(2), jobset("s", 1, 2, 1, spec=apart))))) == 2


def test_a_gang_is_whole_when_the_scheduler_name_is_injected():
    owner = pytorch("t", 3)
    pods = [kubeflow_pod(owner, "Master"), kubeflow_pod(owner, "Worker")]
    for role in owner["spec"]["pytorchReplicaSpecs"].values():
        del role["template"]["spec"]["schedulerName"]
    assert not any(hosts(World(*fleet(2), owner, *pods)).values())


def test_an_elastic_job_above_its_minimum_is_not_released():
    owner = pytorch("t", 3, elasticPolicy={"minReplicas": 2})
    world = World(
        *fleet(4), owner, kubeflow_pod(owner, "Master"), *(kubeflow_pod(owner, "Worker", n) for n in range(3))
    )
    world.delete("Node", hosts(world)["t-worker-0"])
    world.delete("Pod", "t-worker-0")
    world.apply(kubeflow_pod(owner, "Worker", 0))
    for _ in range(2):
        world.wait(600)
    assert world.evictions == []


def test_a_running_rayjob_is_not_planned_again():
    running = ray("r-abcde", 1)
    wrapper = workload("RayJob", "r", {"rayClusterSpec": running["spec"]}) | {"status": {"rayClusterName": "r-abcde"}}
    assert len(plan(*racks(2), wrapper, ray_pod(running), ray_pod(running, 0))) == 2
    assert plan(*racks(2), wrapper | {"status": {"jobDeploymentStatus": "Complete"}}) == {}


def test_another_projects_statefulset_is_not_waited_for():
    made = pod("k-0", 1)
    made["metadata"]["ownerReferences"] = [{"apiVersion": "apps.kruise.io/v1beta1", "kind": "StatefulSet", "name": "k"}]
    assert all(hosts(World(*fleet(1), made)).values())


def test_an_mpijobs_launcher_job_is_not_planned_twice():
    launcher = job("m-launcher", 1, labels={f"{KUBEFLOW}job-name": "m", f"{KUBEFLOW}operator-name": "mpi-operator"})
    assert [bool(name) for name in nodes_of(plan(*racks(2), mpi("m", 2), launcher))] == [True] * 3


def test_a_statefulsets_claims_place_its_pods():
    claim = {
        "metadata": {"name": "data"},
        "spec": {"storageClassName": "disk", "resources": {"requests": {"storage": "1Gi"}}},
    }
    owner = workload(
        "StatefulSet", "web", {"template": template(), "ordinals": {"start": 5}, "volumeClaimTemplates": [claim]}
    )
    where = [{"matchLabelExpressions": [{"key": "kubernetes.io/hostname", "values": ["a0-2"]}]}]
    disks = {
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": {"name": "disk"},
        "provisioner": "example.com/disk",
    }
    disks |= {"volumeBindingMode": "WaitForFirstConsumer", "allowedTopologies": where}
    assert plan(*racks(3), disks, owner)["web-5"].node == "a0-2"
