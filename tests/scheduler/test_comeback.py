"""Evicted workloads come back, and those past their max-runtime do not, under imitations of their operators."""

from berth.sandbox.kubelet import STOP_SECONDS
from berth.translate.objects import names
from tests.build import SUBBLOCK, cell, pod, team
from tests.live import bound, reason_of
from tests.operators import holds, jobset, lws, mpi, pytorch, ray, ray_job
from tests.operators.manifests import train_job

ONE_NODE = "--node-selector=kubernetes.io/hostname=h100-a1-0"
SLOW = {"annotations": {STOP_SECONDS: "2"}}


def running(cluster, prefix=""):
    """The UIDs of those that are not on their way out. A RayJob's submitter is for another scheduler."""
    pods = (each for each in bound(cluster, prefix) if "deletionTimestamp" not in each["metadata"])
    ours = (each for each in pods if each["spec"]["schedulerName"] == "berth")
    return {each["metadata"]["uid"] for each in ours if each["status"]["phase"] == "Running"}


def anew(cluster, prefix, count, before=frozenset(), timeout=60):
    """Wait until so many run, and none of those from `before`."""
    return cluster.wait(lambda: len(now := running(cluster, prefix)) == count and not now & before and now, timeout)


def marks(cluster, kind, name):
    annotations = cluster.get(kind, name)["metadata"].get("annotations", {})
    return {key: text for key, text in annotations.items() if key == names.REQUEUED_FOR or key.startswith("scheduler.")}


def events(cluster, reason):
    return {(e["involvedObject"]["kind"], e["message"]) for e in cluster.get("events") if e["reason"] == reason}


def test_reclaimed_workloads_come_back(cluster, play):
    play("PyTorchJob", "RayJob", "TrainJob")
    cluster.start_berth(ONE_NODE)
    owner = cluster.new_namespace()
    rules = {"deletionRules": [{"policy": "DeleteCluster", "condition": {"jobStatus": "FAILED"}}]}
    cluster.apply(
        team("owner", cell(8), namespaces=[owner]),
        pytorch("torch", 1, gpus=1, restart="Never", pod_options=SLOW),
        ray_job(ray("kept", 1, gpus=1), deletionStrategy=rules),
        ray_job(ray("brief", 1, gpus=1), shutdownAfterJobFinishes=True),
        *train_job("train", 2, gpus=1),
    )
    workloads = {"torch": "pytorchjob", "kept": "rayjob", "brief": "rayjob", "train": "trainjob"}
    first = {name: anew(cluster, name, 2) for name in workloads}
    cluster.apply(pod("own", 8, namespace=owner, sleep=1))

    for name, kind in workloads.items():
        anew(cluster, name, 2, first[name])
        assert not marks(cluster, kind, name)
    assert {kind for kind, _ in events(cluster, "Evicted")} == {"Pod", "PyTorchJob", "RayJob", "TrainJob"}
    assert not holds(cluster.get("pytorchjob", "torch"), "Failed")
    kept = cluster.wait(
        lambda: (job := cluster.get("rayjob", "kept"))["status"]["jobDeploymentStatus"] == "Running" and job
    )
    assert (kept["spec"]["shutdownAfterJobFinishes"], kept["spec"]["deletionStrategy"]) == (False, rules)


def test_a_follower_pinned_to_a_dead_pool_does_not_stop_the_requeue(cluster, play):
    play("JobSet")
    cluster.start_berth()
    cluster.apply(jobset("set", 1, 4, exclusive=SUBBLOCK))
    first = anew(cluster, "set", 4)
    follower = bound(cluster, "set-w-0-3")[0]
    others = f"{SUBBLOCK},{SUBBLOCK}!={follower['spec']['nodeSelector'][SUBBLOCK]}"
    cluster.kubectl("cordon", "-l", others)
    cluster.kubectl("cordon", follower["spec"]["nodeName"])
    cluster.kubectl("delete", "pod", follower["metadata"]["name"])
    cluster.wait(lambda: any(reason_of(each)[0] == "Unschedulable" for each in cluster.pods()))
    cluster.kubectl("uncordon", "-l", others)
    anew(cluster, "set", 4, first, timeout=90)
    assert "JobSet" in {kind for kind, _ in events(cluster, "Evicted")}


def test_max_runtime_ends_every_kind_until_its_user_resumes_it(cluster, play):
    play("PyTorchJob", "MPIJob", "RayJob", "TrainJob", "LeaderWorkerSet")
    cluster.start_berth()
    runtime, train = train_job("train", 2, gpus=1, max_runtime="3s")
    workloads = [
        pytorch("torch", 1, gpus=1),
        mpi("mpi", 1, gpus=1),
        ray("ray", 1, gpus=1),
        ray_job(ray("job", 1, gpus=1)),
        jobset("set", 2, 1, gpus=1),
        lws("lws", 1, 2, gpus=1),
    ]
    for each in workloads:
        each["metadata"]["annotations"][names.MAX_RUNTIME] = "3s"
    cluster.apply(runtime, train, *workloads)

    why = "It has reached its max-runtime."
    for kind, name in ((each["kind"], each["metadata"]["name"]) for each in (train, *workloads)):
        cluster.wait(lambda: marks(cluster, kind, name).get(names.ENDED) == why, timeout=60)  # noqa: B023
        cluster.wait(lambda: (kind, why) in events(cluster, "Evicted"))  # noqa: B023
    cluster.wait(lambda: not cluster.pods())

    cluster.kubectl("annotate", "leaderworkerset", "lws", f"{names.MAX_RUNTIME}-")
    cluster.kubectl("patch", "leaderworkerset", "lws", "--type=merge", "-p", '{"spec": {"replicas": 2}}')
    assert anew(cluster, "lws", 4) == {each["metadata"]["uid"] for each in cluster.pods()}
    cluster.wait(lambda: not marks(cluster, "leaderworkerset", "lws"))
