"""The imitations are as harsh as the operators, in the ways that have lost work. kube-scheduler places the pods."""

import json

from tests.live import bound, names_of
from tests.operators import holds, lws, pytorch, ray, ray_job, train_job

PLAIN = {"spec": {"schedulerName": "default-scheduler"}}
SLOW_TO_STOP = PLAIN | {"annotations": {"sandbox.berth.dev/stop-seconds": "30"}}


def change(cluster, kind, name, **spec):
    cluster.kubectl("patch", kind, name, "--type=merge", "-p", json.dumps({"spec": spec}))


def test_a_pytorchjob_fails_if_it_is_resumed_while_its_pods_terminate(cluster, play):
    play("PyTorchJob")
    cluster.apply(pytorch("torch", 1, restart="Never", pod_options=SLOW_TO_STOP))
    cluster.wait(lambda: holds(cluster.get("pytorchjob", "torch"), "Running") and len(bound(cluster)) == 2)
    change(cluster, "pytorchjob", "torch", runPolicy={"suspend": True})
    cluster.wait(lambda: holds(cluster.get("pytorchjob", "torch"), "Suspended"))
    change(cluster, "pytorchjob", "torch", runPolicy={"suspend": False})
    cluster.wait(lambda: holds(cluster.get("pytorchjob", "torch"), "Failed"))


def test_a_rayjob_survives_its_own_suspension_and_not_its_clusters(cluster, play):
    def cluster_when(state):
        status = cluster.wait(
            lambda: (now := cluster.get("rayjob", "ray").get("status", {})).get("jobDeploymentStatus") == state and now
        )
        return status.get("rayClusterName")

    play("RayJob")
    cluster.apply(ray_job(ray("ray", 1, hosts=2, **PLAIN), shutdownAfterJobFinishes=True))
    first = cluster_when("Running")
    change(cluster, "rayjob", "ray", suspend=True)
    assert cluster_when("Suspended") is None
    change(cluster, "rayjob", "ray", suspend=False)
    second = cluster_when("Running")
    assert second != first
    change(cluster, "raycluster", second, suspend=True)
    cluster_when("Failed")
    change(cluster, "rayjob", "ray", suspend=True, shutdownAfterJobFinishes=False)
    cluster_when("ValidationFailed")


def test_a_group_and_a_replica_of_several_hosts_are_replaced_whole(cluster, play):
    def uids():
        return {each["metadata"]["uid"] for each in bound(cluster)}

    play("LeaderWorkerSet", "RayCluster")
    cluster.apply(lws("lws", 1, 3, **PLAIN), ray("ray", 1, hosts=2, **PLAIN))
    before = cluster.wait(lambda: len(now := uids()) == 6 and now)
    cluster.kubectl("delete", "pod", "lws-0-2", names_of(bound(cluster, "ray-g"))[0], "--wait=false")
    (head,) = bound(cluster, "ray-head")
    cluster.wait(lambda: len(now := uids()) == 6 and now & before == {head["metadata"]["uid"]})


def test_a_trainjob_resumes_its_jobset_and_ends_at_its_deadline(cluster, play):
    play("TrainJob")
    cluster.apply(*train_job("train", 2, **PLAIN))
    cluster.wait(lambda: len(bound(cluster)) == 2)
    change(cluster, "jobset", "train", suspend=True)
    cluster.wait(lambda: not cluster.get("jobset", "train")["spec"]["suspend"])
    change(cluster, "trainjob", "train", activeDeadlineSeconds=1)
    cluster.wait(lambda: not cluster.pods() and holds(cluster.get("trainjob", "train"), "Failed"))
