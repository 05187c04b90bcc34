"""The real `berth scheduler`, on the sandbox."""

import json
import time

from berth.translate.objects.names import COMPLETION_INDEX, GPUS, GPUS_CHOSEN_BY
from tests.build import SUBBLOCK, job, node, pod, topo
from tests.command import berth
from tests.live import bound, reason_of


def test_an_indexed_job_lands_in_one_subblock_in_rank_order(cluster):
    cluster.apply(pod("in-the-way", 1, on="h100-a1-1", spec={"schedulerName": "other"}))
    cluster.start_berth()
    cluster.apply(job("train", 4, 8))
    pods = cluster.wait(lambda: len(found := bound(cluster, "train")) == 4 and found)

    pods.sort(key=lambda each: int(each["metadata"]["annotations"][COMPLETION_INDEX]))
    hosts = [each["spec"]["nodeName"] for each in pods]
    assert len({cluster.get("node", host)["metadata"]["labels"][SUBBLOCK] for host in hosts}) == 1
    assert hosts == sorted(set(hosts))
    assert {each["metadata"]["annotations"][GPUS] for each in pods} == {"0,1,2,3,4,5,6,7"}


def test_of_two_whole_cluster_gangs_one_runs_and_the_other_holds_nothing(cluster):
    cluster.start_berth()
    cluster.apply(job("one", 16, 8), job("two", 16, 8))
    cluster.wait(lambda: sum("room for none" in reason_of(each)[1] for each in cluster.pods()) == 16)
    cluster.wait(lambda: len(bound(cluster)) >= 16)
    counts = {name: len(bound(cluster, name)) for name in ("one", "two")}
    assert sorted(counts.values()) == [0, 16]

    cluster.kubectl("delete", "job", max(counts, key=counts.get))
    cluster.wait(lambda: len(bound(cluster, min(counts, key=counts.get))) == 16)


def test_a_reason_is_written_once_and_follows_the_facts(cluster):
    cluster.start_berth()
    cluster.apply(pod("huge", gpu_memory="200Gi"))
    code, message = cluster.wait(lambda: all(found := reason_of(cluster.get("pod", "huge"))) and found)
    assert code == "Unschedulable"
    assert "81559Mi" in message
    version = cluster.get("pod", "huge")["metadata"]["resourceVersion"]
    cluster.apply(pod("other", 1))
    cluster.wait(lambda: bound(cluster, "other"))
    time.sleep(1.5)  # Three rounds of reports
    assert cluster.get("pod", "huge")["metadata"]["resourceVersion"] == version


def test_bad_pods_stop_nobody(cluster):
    cluster.start_berth()
    claim = {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "c"}}]}
    vast = pod("vast", memory="8Ei")
    cluster.apply(pod("typo", gpu_memroy="1Gi"), pod("claim", spec=claim), vast, pod("good", 1))
    cluster.wait(lambda: bound(cluster, "good"))
    cluster.wait(lambda: "did you mean" in reason_of(cluster.get("pod", "typo"))[1])
    cluster.wait(lambda: "ruled out by memory" in reason_of(cluster.get("pod", "vast"))[1])
    cluster.wait(lambda: reason_of(cluster.get("pod", "claim"))[0] == "StorageMissing")


def test_shares_survive_a_restart_and_an_edited_annotation(cluster):
    cluster.start_berth("--node-selector", "kubernetes.io/hostname=a100-0")
    cluster.apply(job("half", 7, gpu_memory="20Gi", indexed=False))
    cluster.wait(lambda: len(bound(cluster, "half")) == 7)
    cluster.stop_berth()
    cluster.apply(pod("whole", 1), pod("last", gpu_memory="20Gi"))
    cluster.start_berth("--node-selector", "kubernetes.io/hostname=a100-0")
    cluster.wait(lambda: bound(cluster, "last"))
    assert sorted(each["metadata"]["annotations"][GPUS] for each in bound(cluster)) == list("00112233")

    cluster.kubectl("annotate", "pods", "--all", "--overwrite", f"{GPUS}=0", "berth.dev/gpu-memory=1Gi")
    cluster.apply(pod("over", gpu_memory="1Gi"))
    cluster.wait(lambda: "at most 0 free" in reason_of(cluster.get("pod", "over"))[1])


def test_a_node_without_the_agent_gets_whole_gpus_only(cluster):
    cluster.apply(node("stock", 4, links=topo(4, NV2="01 23"), labels={"pool": "stock"}))
    cluster.kubectl("patch", "node", "stock", "-p", '{"spec": {"taints": null}}')
    cluster.start_berth("--node-selector", "pool=stock")
    cluster.apply(pod("share", gpu_memory="1Gi"), pod("pair", 2, gpu_link="NVLINK"), pod("whole", 2))
    annotations = cluster.wait(lambda: bound(cluster, "whole"))[0]["metadata"]["annotations"]
    assert (annotations.get(GPUS), annotations[GPUS_CHOSEN_BY]) == (None, "device-plugin")
    cluster.wait(lambda: "no Berth agent" in reason_of(cluster.get("pod", "share"))[1])
    cluster.wait(lambda: "gpu-link" in reason_of(cluster.get("pod", "pair"))[1])


def test_a_deleted_member_is_replaced_beside_its_peers(cluster):
    cluster.start_berth()
    cluster.apply(job("train", 3, 8, require_topology="subblock"))
    first = cluster.wait(lambda: len(found := bound(cluster)) == 3 and found)
    cluster.kubectl("delete", "pod", first[1]["metadata"]["name"])
    after = cluster.wait(lambda: len(found := bound(cluster)) == 3 and found, timeout=60)
    assert len({each["spec"]["nodeName"][:-2] for each in first + after}) == 1


def test_plan_reads_what_kubectl_prints_and_agrees_with_the_scheduler(cluster):
    cluster.apply(job("train", 5, 8), pod("running", 3, on="h100-b1-0"))
    cluster.wait(lambda: len(cluster.pods()) == 6)
    done = berth("plan", "-", "-o", "json", stdin=cluster.kubectl("get", "nodes,pods", "-A", "-o", "yaml"))
    assert done.returncode == 0
    cluster.start_berth()
    pods = cluster.wait(lambda: len(found := bound(cluster, "train")) == 5 and found)
    planned = {each["name"]: each["node"] for each in json.loads(done.stdout)["pods"]}
    assert planned == {each["metadata"]["name"]: each["spec"]["nodeName"] for each in pods}
