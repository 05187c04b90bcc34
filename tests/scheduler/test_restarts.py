"""`berth.dev/restart: gang`, and what a drain costs, under the real Job controller and imitated operators."""

import json
import time

from berth.sandbox.kubelet import STOP_SECONDS
from berth.translate.objects import names
from tests.build import job
from tests.live import bound, exited, names_of
from tests.operators import holds, jobset, lws, mpi, pytorch
from tests.scheduler.test_comeback import anew, events, marks, running


def victims(cluster, prefix):
    uids = running(cluster, prefix)
    return [each for each in bound(cluster, prefix) if each["metadata"]["uid"] in uids]


def evict(cluster, pod):
    """As a drain does."""
    name = pod["metadata"]["name"]
    body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/{name}/eviction"
    cluster.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(body))


def report(cluster, pod, status):
    cluster.kubectl(
        "patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", json.dumps({"status": status})
    )


def crash_in_place(cluster, pod):
    report(
        cluster, pod, {"containerStatuses": [each | {"restartCount": 1} for each in pod["status"]["containerStatuses"]]}
    )


def test_a_crash_of_several_members_costs_one_retry_even_under_a_new_leader(cluster):
    cluster.start_webhook()
    cluster.start_berth()
    manifest = job("train", 3, 1, restart="gang", job_spec={"backoffLimit": 1}, spec={"restartPolicy": "OnFailure"})
    cluster.apply(manifest)
    cluster.apply(manifest)
    first = anew(cluster, "train", 3)
    cluster.stop_berth()
    for each in victims(cluster, "train")[:2]:
        report(cluster, each, exited(each, 1))
    cluster.start_berth()
    anew(cluster, "train", 3, first, timeout=90)
    assert marks(cluster, "job", "train")[names.RESTARTS] == "1"

    last = victims(cluster, "train")[0]
    report(cluster, last, exited(last, 1))
    cluster.wait(lambda: holds(cluster.get("job", "train"), "Failed"))
    why = f"Pod {last['metadata']['name']} has failed, and the backoffLimit of 1 allows no more restarts."
    assert marks(cluster, "job", "train")[names.ENDED] == why
    assert ("Job", why) in events(cluster, "BackoffLimitExceeded")


def test_a_drain_fails_no_gang(cluster, play):
    play("JobSet", "PyTorchJob", "MPIJob")
    cluster.start_webhook()
    cluster.start_berth()
    none_left = {"backoffLimit": 0}
    sets = jobset("set", 2, 1, gpus=1, spec={"restartPolicy": "OnFailure"})
    sets["spec"]["replicatedJobs"][0]["template"]["spec"] |= none_left
    cluster.apply(
        job("alone", 2, 1, job_spec=none_left),
        job("all", 2, 1, job_spec=none_left, restart="gang"),
        job("foreign", 2, job_spec=none_left, spec={"schedulerName": "default-scheduler"}),
        job("independent", 2, indexed=False),
        sets,
        mpi("mpi", 1, gpus=1),
        pytorch("torch", 1, gpus=1, restart="Never"),
    )
    first = {name: anew(cluster, name, 2) for name in ("alone", "all", "set", "mpi", "torch")}
    for name in first:
        evict(cluster, victims(cluster, name)[-1])

    second = {name: anew(cluster, name, 2, first[name]) for name in ("mpi", "torch", "set", "all")}
    cluster.wait(lambda: len(now := running(cluster, "alone")) == 2 and len(now & first["alone"]) == 1)
    assert not marks(cluster, "job", "all")
    time.sleep(3)  # Long enough for a needless second restart
    assert {name: running(cluster, name) for name in second} == second
    jobs = cluster.get("jobs")
    assert not any(each["status"].get("failed") for each in jobs)
    untouched = names_of(each for each in jobs if "podFailurePolicy" not in each["spec"])
    assert {"foreign", "independent"} <= set(untouched)
    assert not cluster.get("jobset", "set")["status"].get("restarts")


def test_an_operator_that_sees_a_drain_first_fails_only_the_job_that_crashed(cluster, play):
    play("PyTorchJob")
    cluster.start_webhook()
    cluster.start_berth()
    slow = {"annotations": {STOP_SECONDS: "2"}}
    cluster.apply(*(pytorch(name, 1, gpus=1, restart="Never", pod_options=slow) for name in ("drained", "crashed")))
    first = {name: anew(cluster, name, 2) for name in ("drained", "crashed")}
    cluster.wait(lambda: holds(cluster.get("pytorchjob", "drained"), "Running"))
    cluster.stop_berth()

    evict(cluster, victims(cluster, "drained")[-1])
    cluster.wait(lambda: cluster.get("pytorchjob", "drained")["status"]["replicaStatuses"]["Worker"]["failed"])
    cluster.end_pod("crashed-worker-0")
    cluster.wait(lambda: holds(cluster.get("pytorchjob", "crashed"), "Failed"))
    # The drained pod goes, and only then does its peer crash.
    cluster.wait(lambda: (cluster.get("pod", "drained-worker-0") or {}).get("status", {}).get("phase") == "Pending")
    cluster.end_pod("drained-master-0")
    cluster.wait(lambda: cluster.get("pytorchjob", "drained")["status"]["replicaStatuses"]["Master"].get("failed"))
    cluster.start_berth()
    anew(cluster, "drained", 2, first["drained"])
    assert not holds(cluster.get("pytorchjob", "drained"), "Failed")

    cluster.end_pod("drained-master-0")
    cluster.wait(lambda: holds(cluster.get("pytorchjob", "drained"), "Failed"))


def test_a_container_that_restarts_in_place_restarts_its_gang(cluster, play):
    play("PyTorchJob", "LeaderWorkerSet")
    cluster.start_berth()
    torch, serving = pytorch("torch", 1, gpus=1, runPolicy={"backoffLimit": 3}), lws("lws", 2, 2, gpus=1)
    serving["spec"]["leaderWorkerTemplate"]["restartPolicy"] = "None"
    for each in (torch, serving):
        each["metadata"]["annotations"][names.RESTART] = "gang"
    cluster.apply(torch, serving)
    first = {name: anew(cluster, name, 2) for name in ("torch", "lws-0", "lws-1")}
    for name in ("torch", "lws-0"):
        crash_in_place(cluster, victims(cluster, name)[-1])

    for name in ("torch", "lws-0"):
        anew(cluster, name, 2, first[name])
    assert running(cluster, "lws-1") == first["lws-1"]
    assert marks(cluster, "pytorchjob", "torch")[names.RESTARTS] == "1"
    assert ("PyTorchJob", "Pod torch-worker-0 has failed, so the whole gang starts again.") in events(
        cluster, "Restarting"
    )
