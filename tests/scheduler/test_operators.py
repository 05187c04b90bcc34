"""Each kind of workload on the sandbox. `tests.operators` imitates their operators."""

from tests.build import SUBBLOCK, cell, job, pod, team
from tests.live import bound, names_of, reason_of
from tests.operators import (
    JOBSET,
    holds,
    job_key,
    jobset,
    jobset_pod,
    lws,
    lws_pod,
    mpi,
    pytorch,
    ray,
    template,
    workload,
)
from tests.operators.objects import condition
from tests.operators.playing import install

REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


def hosts(cluster, prefix, count):
    pods = cluster.wait(lambda: len(found := bound(cluster, prefix)) == count and found)
    return [each["spec"]["nodeName"] for each in pods]


def test_kubeflow_and_ray_gangs_with_definitions_that_come_later(cluster, play):
    cluster.start_berth()
    play("PyTorchJob", "MPIJob", "RayCluster")
    cluster.apply(pytorch("torch", 2), mpi("mpi", 2), ray("ray", 2, least=1, hosts=2))
    torch_hosts = hosts(cluster, "torch", 3)
    assert torch_hosts == sorted(torch_hosts)
    assert len({host[:-2] for host in torch_hosts}) == 1
    hosts(cluster, "ray", 5)
    hosts(cluster, "mpi", 3)
    cluster.end_pod(*names_of(bound(cluster, "mpi-launcher")), 0)
    cluster.wait(lambda: holds(cluster.get("mpijob", "mpi"), "Succeeded"))


def test_followers_that_come_after_their_leader_is_bound(cluster):
    """The pods are made by hand, so that a rival is sure to come between a leader and its followers."""
    install(cluster, "JobSet", "LeaderWorkerSet")
    cluster.start_berth()
    sliced, serving = jobset("set", 2, 3, exclusive=SUBBLOCK), lws("lws", 1, 4)

    def exclusion(index):
        key = f"{JOBSET}job-key"
        own = {"key": key, "operator": "In", "values": [job_key(sliced, index)]}
        others = [{"key": key, "operator": "Exists"}, own | {"operator": "NotIn"}]
        terms = [
            {
                REQUIRED: [
                    {"topologyKey": SUBBLOCK, "namespaceSelector": {}, "labelSelector": {"matchExpressions": each}}
                ]
            }
            for each in ([own], others)
        ]
        return dict(zip(("podAffinity", "podAntiAffinity"), terms, strict=True))

    leaders = [jobset_pod(sliced, index, 0, affinity=exclusion(index)) for index in range(2)]
    cluster.apply(sliced, serving, *leaders, lws_pod(serving, 0, 0))
    subblocks = [host[5:7] for host in hosts(cluster, "set", 2)]
    (leader,) = hosts(cluster, "lws", 1)
    cluster.apply(job("rival", 7, 8))
    cluster.wait(lambda: sum("room for 6" in reason_of(each)[1] for each in cluster.pods()) == 7)

    for index, subblock in enumerate(subblocks):
        cluster.apply(*(jobset_pod(sliced, index, host, nodeSelector={SUBBLOCK: subblock}) for host in (1, 2)))
    cluster.apply(*(lws_pod(serving, 0, index) for index in (1, 2, 3)))
    assert [host[5:7] for host in hosts(cluster, "set", 6)] == [subblocks[0]] * 3 + [subblocks[1]] * 3
    assert subblocks[0] != subblocks[1]
    assert hosts(cluster, "lws", 4) == [f"{leader[:-1]}{index}" for index in range(4)]


def test_deployments_and_statefulsets_through_their_real_controllers(cluster):
    cluster.start_berth()
    for kind in ("Deployment", "StatefulSet"):
        name = kind.lower()
        pods = template(labels={"app": name}, spec={"restartPolicy": "Always"})
        spec = {"replicas": 2, "selector": {"matchLabels": {"app": name}}, "template": pods}
        cluster.apply(workload(kind, name, spec, {"berth.dev/gpu-memory": "30Gi"}))
        hosts(cluster, name, 2)
    assert {each["metadata"]["annotations"]["berth.dev/gpu-memory"] for each in cluster.pods()} == {"30Gi"}
    cluster.kubectl("delete", "deployments,statefulsets", "--all")


def test_a_reclaimed_workload_is_suspended_and_resumed(cluster, play):
    play("PyTorchJob")
    cluster.start_berth("--node-selector", "kubernetes.io/hostname=h100-a1-0")
    owner = cluster.new_namespace()
    cluster.apply(team("owner", cell(8), namespaces=[owner]), pytorch("torch", 1, gpus=4))
    hosts(cluster, "torch", 2)
    cluster.apply(pod("own", 8, namespace=owner))
    cluster.wait(lambda: bound(cluster, "own", owner))
    cluster.wait(lambda: condition(cluster.get("pytorchjob", "torch")["status"], "Suspended").get("status") == "False")
    cluster.end_pod("own", 0, owner)
    hosts(cluster, "torch", 2)


def test_an_exclusive_jobset_restarts_whole_and_completes(cluster, play):
    play("JobSet")
    cluster.start_berth()
    sliced = jobset("set", 2, 3, exclusive=SUBBLOCK)
    sliced["spec"]["failurePolicy"] = {"maxRestarts": 1}
    sliced["spec"]["replicatedJobs"][0]["template"]["spec"]["backoffLimit"] = 0
    cluster.apply(sliced)
    hosts(cluster, "set", 6)
    first = names_of(cluster.pods())
    cluster.end_pod(first[-1])
    cluster.wait(lambda: not set(first) & set(names_of(cluster.pods())))
    subblocks = [host[5:7] for host in hosts(cluster, "set", 6)]
    assert subblocks == [subblocks[0]] * 3 + [subblocks[3]] * 3
    assert subblocks[0] != subblocks[3]
    pins = [each["spec"].get("nodeSelector", {}).get(SUBBLOCK) for each in cluster.pods()]
    assert pins == [None, *subblocks[1:3], None, *subblocks[4:]]
    for name in names_of(cluster.pods()):
        cluster.end_pod(name, 0)
    cluster.wait(lambda: holds(cluster.get("jobset", "set"), "Completed"))


def test_a_job_that_cannot_be_repaired_is_requeued(cluster):
    cluster.start_berth("--repair-within", "2s", "--node-selector", f"{SUBBLOCK}=a1")
    cluster.apply(job("train", 4, 8, job_spec={"backoffLimit": 1}))
    first = hosts(cluster, "train", 4)
    cluster.kubectl("cordon", first[0])
    cluster.kubectl("delete", "pod", bound(cluster)[0]["metadata"]["name"])
    cluster.wait(lambda: not bound(cluster) and len(cluster.pods()) == 4, timeout=60)
    cluster.kubectl("uncordon", first[0])
    hosts(cluster, "train", 4)


def test_only_a_lack_of_nodes_is_unschedulable(cluster):
    cluster.start_berth("--node-selector", f"{SUBBLOCK}=a1")
    cluster.apply(job("big", 5, 8), pod("proud", 1, capacity="guaranteed"), pod("early", 1, gang="g", gang_size=2))
    in_order_of_name = [*["Unschedulable"] * 5, "Incomplete", "NoCell"]
    cluster.wait(lambda: [reason_of(each)[0] for each in cluster.pods()] == in_order_of_name)
