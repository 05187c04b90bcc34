"""A gang keeps its room while its workload still wants it, and never runs in part. Controllers make the pods."""

import pytest

from tests.build import SUBBLOCK, cell, job, pod
from tests.live import bound, names_of, reason_of, standings, virtual_cluster
from tests.operators import jobset, lws, ray

FOUR_NODES = f"--node-selector={SUBBLOCK}=a1"


def running(cluster, prefix, count, but=()):
    """Wait until that many run, none of which is in `but`."""
    old = uids(but)

    def found():
        pods = [each for each in bound(cluster, prefix) if each["status"]["phase"] == "Running"]
        pods = [each for each in pods if "deletionTimestamp" not in each["metadata"]]
        return len(pods) == count and not uids(pods) & old and pods

    return cluster.wait(found, timeout=60)


def uids(pods):
    return {each["metadata"]["uid"] for each in pods}


def hosts(pods):
    return {each["spec"]["nodeName"] for each in pods}


def wait_until_told_why(cluster, prefix, count, namespace=None):
    """Berth has then decided on that many pods, and must have bound none."""

    def decided():
        pods = [each for each in cluster.pods(namespace) if each["metadata"]["name"].startswith(prefix)]
        return sum(bool(reason_of(each)[0] or each["spec"].get("nodeName")) for each in pods) == count

    cluster.wait(decided)
    assert names_of(bound(cluster, prefix, namespace)) == []


def queue_a_notebook(cluster, namespace):
    cluster.apply(pod("notebook", 1, namespace=namespace))
    wait_until_told_why(cluster, "notebook", 1, namespace)


def test_a_failed_member_gets_its_gpus_back_from_under_a_waiting_notebook(cluster):
    cluster.apply(virtual_cluster("vision", cluster.namespace, cell(32, "subblock")))
    cluster.start_berth(FOUR_NODES)
    cluster.apply(job("train", 4, 8))
    failed, *survivors = running(cluster, "train", 4)
    # Of the same team, so it could not be evicted again. The Job waits 10 s before it replaces a pod.
    queue_a_notebook(cluster, cluster.namespace)
    cluster.end_pod(failed["metadata"]["name"])
    cluster.wait(lambda: len(bound(cluster)) > 4, timeout=60)
    assert names_of(bound(cluster, "notebook")) == []
    after = running(cluster, "train", 4, but=[failed])
    assert uids(survivors) < uids(after)
    assert {standings(cluster)[name] for name in names_of(after)} == {"guaranteed"}


def test_the_next_leader_keeps_the_room_of_a_member_that_has_gone(cluster):
    cluster.start_berth(FOUR_NODES)
    cluster.apply(job("train", 4, 8))
    lost, *survivors = running(cluster, "train", 4)
    queue_a_notebook(cluster, cluster.namespace)
    # The Job waits 10 s before it replaces a pod.
    cluster.kubectl("delete", "pod", lost["metadata"]["name"])
    cluster.wait(lambda: (cluster.get("configmap", "berth-handover", namespace="kube-system") or {}).get("binaryData"))
    cluster.stop_berth()
    cluster.start_berth(FOUR_NODES)
    assert uids(survivors) < uids(running(cluster, "train", 4, but=[lost]))
    assert names_of(bound(cluster, "notebook")) == []


def restarting_jobset():
    made = jobset("train", 2, 2)
    made["spec"]["failurePolicy"] = {"maxRestarts": 1}
    made["spec"]["replicatedJobs"][0]["template"]["spec"]["backoffLimit"] = 0
    return made


@pytest.mark.parametrize("workload", [restarting_jobset(), lws("train", 1, 4)], ids=lambda each: each["kind"])
def test_a_whole_restart_keeps_its_room(cluster, play, workload):
    play(workload["kind"])
    cluster.start_berth(FOUR_NODES)
    cluster.apply(workload)
    before = running(cluster, "train", 4)
    queue_a_notebook(cluster, cluster.namespace)
    cluster.kubectl("delete", "pod", names_of(before)[-1], "--wait=false")
    cluster.wait(lambda: bound(cluster, "notebook") or len(uids(bound(cluster)) - uids(before)) == 4, timeout=60)
    assert names_of(bound(cluster, "notebook")) == []
    running(cluster, "train", 4, but=before)


def test_a_sweep_loses_no_healthy_pod_when_its_next_one_must_wait(cluster):
    cluster.start_berth(FOUR_NODES, "--repair-within=1s")
    cluster.apply(job("sweep", 4, 8, job_spec={"completions": 12}))
    done, *healthy = running(cluster, "sweep", 4)
    cluster.kubectl("cordon", done["spec"]["nodeName"])
    cluster.end_pod(done["metadata"]["name"], 0)
    wait_until_told_why(cluster, "sweep-4", 1)
    # It takes longer than a repair may.
    cluster.apply(pod("timer", sleep=3))
    cluster.wait(lambda: cluster.get("pod", "timer")["status"]["phase"] == "Succeeded")
    assert uids(running(cluster, "sweep", 3)) == uids(healthy)


def test_a_gang_that_lost_a_node_moves_at_once_if_it_fits_whole_elsewhere(cluster):
    cluster.start_berth()
    cluster.apply(job("train", 4, 8, require_topology="subblock"))
    before = running(cluster, "train", 4)
    cluster.kubectl("cordon", before[0]["spec"]["nodeName"])
    cluster.kubectl("delete", "pod", names_of(before)[0], "--wait=false")
    after = running(cluster, "train", 4, but=before)
    assert not hosts(before) & hosts(after)


def test_the_next_attempt_avoids_the_node_where_it_has_just_failed(cluster, play):
    play("JobSet")
    cluster.start_berth()
    cluster.apply(restarting_jobset())
    before = running(cluster, "train", 4)
    cluster.end_pod(names_of(before)[1])
    assert before[1]["spec"]["nodeName"] not in hosts(running(cluster, "train", 4, but=before))


def test_optional_workers_wait_for_the_head_and_go_with_it(cluster, play):
    play("RayCluster")
    owner = cluster.new_namespace()
    cluster.apply(virtual_cluster("owner", owner, cell(8, "node")))
    cluster.start_berth(FOUR_NODES)
    elastic = ray("ray", 3, least=1)
    # The head takes the only node that the owner's pod will accept.
    pinned = {"nodeSelector": {"kubernetes.io/hostname": "h100-a1-0"}}
    elastic["spec"]["headGroupSpec"]["template"] = {"spec": pod("", 8, spec=pinned)["spec"]}
    cluster.apply(pod("first", 8, namespace=owner, spec=pinned))
    cluster.wait(lambda: bound(cluster, "first", owner))
    cluster.apply(elastic)
    wait_until_told_why(cluster, "ray", 4)

    cluster.end_pod("first", 0, owner)
    before = running(cluster, "ray", 4)
    cluster.apply(pod("second", 8, namespace=owner, spec=pinned))
    cluster.wait(lambda: bound(cluster, "second", owner))
    cluster.wait(lambda: not uids(cluster.pods()) & uids(before))
    wait_until_told_why(cluster, "ray", 4)


def test_the_first_of_several_jobs_in_one_gang_does_not_start_alone(cluster):
    cluster.start_berth()
    # The learner's pod is refused until its account exists.
    cluster.apply(job("train-learner", 1, 8, gang="train", spec={"serviceAccountName": "learner"}))
    cluster.apply(job("train-actors", 2, 8, gang="train"))
    wait_until_told_why(cluster, "train", 2)
    cluster.wait(lambda: {reason_of(each)[1] for each in cluster.pods()} == {"Only 2 of the gang's 3 pods exist."})
    cluster.kubectl("create", "serviceaccount", "learner")
    running(cluster, "train", 3)
