"""GKE's gate on the sandbox: Berth pins the pods, and the real kube-scheduler binds them."""

from berth.translate.objects.core import REQUIRED
from tests.agents import IN_POOL, POOL, agent_node
from tests.build import BLOCK, cell, job, node, pod
from tests.cache.test_gated_pods import gated, on_nodes
from tests.live import bound, names_of, standings, virtual_cluster
from tests.operators import jobset, jobset_pod
from tests.scheduler.test_operators import hosts, install

ONE_NODE = "--node-selector=kubernetes.io/hostname=h100-a1-0"


def events(cluster, reason):
    return [each for each in cluster.get("events") if each["reason"] == reason]


def told(cluster, reason):
    return [each["message"] for each in events(cluster, reason) if each["source"].get("component") == "berth"]


def is_pinned(item):
    return item and not item["spec"].get("schedulingGates")


def test_jobs_on_one_node_and_on_four_are_bound_by_kube_scheduler_and_repaired_in_place(cluster):
    install(cluster, "JobSet")
    cluster.start_berth("--gke-gate")
    one = jobset("one", 1, 1, spec=gated("one"))
    cluster.apply(one, jobset_pod(one, 0, 0))
    hosts(cluster, "one", 1)
    cluster.apply(job("four", 4, 8, spec=gated("four")))
    placed = hosts(cluster, "four", 4)
    assert placed == [placed[0][:-1] + str(rank) for rank in range(4)]
    assert {each["metadata"]["annotations"]["berth.dev/gpus"] for each in cluster.pods()} == {"0,1,2,3,4,5,6,7"}
    cluster.wait(lambda: len(events(cluster, "Scheduled")) == 5)
    assert {each["reportingComponent"] for each in events(cluster, "Scheduled")} == {"default-scheduler"}

    cluster.stop_berth()
    lost = names_of(bound(cluster, "four"))[2]
    cluster.kubectl("delete", "pod", lost)
    cluster.start_berth("--gke-gate")
    assert hosts(cluster, "four", 4) == placed


def test_a_pod_keeps_its_own_affinity_and_waits_for_its_other_gate(cluster):
    cluster.apply(node("named-otherwise", labels={"kubernetes.io/hostname": "other", BLOCK: "z"}))
    cluster.start_berth("--gke-gate")
    in_block = {"matchExpressions": [{"key": BLOCK, "operator": "In", "values": ["z"]}]}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": in_block}]}
    affinity = {"nodeAffinity": on_nodes({}, in_block)["nodeAffinity"] | preferred}
    cluster.apply(pod("p", 1, gang_size=1, spec=gated("p", "example.com/quota", affinity=affinity)))
    cluster.apply(pod("names-berth", 1, gang_size=1, spec=gated("q", schedulerName="berth")))
    hosts(cluster, "names-berth", 1)
    cluster.wait(lambda: told(cluster, "FailedScheduling"))
    assert told(cluster, "FailedScheduling") == ["Pod p is held by example.com/quota in spec.schedulingGates."]

    cluster.kubectl("patch", "pod", "p", "--type=json", "-p", '[{"op": "remove", "path": "/spec/schedulingGates/0"}]')
    assert hosts(cluster, "p", 1) == ["named-otherwise"]
    after = cluster.get("pod", "p")["spec"]["affinity"]["nodeAffinity"]
    empty, own = after.pop(REQUIRED)["nodeSelectorTerms"]
    assert (after, empty, own["matchExpressions"][:1]) == (preferred, {}, in_block["matchExpressions"])


def test_a_pin_holds_its_room_across_a_restart_until_it_is_given_up(cluster):
    cluster.start_berth("--gke-gate", ONE_NODE)
    cluster.apply(pod("slow", 8, gang_size=1, spec=gated("slow", schedulerName="never-answers")))
    cluster.wait(lambda: is_pinned(cluster.get("pod", "slow")))
    cluster.stop_berth()
    cluster.apply(job("next", 1, 8, spec=gated("next")))
    cluster.start_berth("--gke-gate", ONE_NODE, "--pin-timeout=4s")
    assert hosts(cluster, "next", 1) == ["h100-a1-0"]
    assert cluster.get("pod", "slow") is None
    assert "never-answers did not bind it to node h100-a1-0 within 4 s" in told(cluster, "Stranded")[0]
    assert len(told(cluster, "FailedScheduling")) == 1


def test_a_job_loses_no_retry_when_the_node_of_a_pin_goes(cluster):
    cluster.apply(node("doomed", labels=POOL))
    cluster.start_berth("--gke-gate")
    spec = gated("train", schedulerName="never-answers", **IN_POOL)
    cluster.apply(job("train", 1, 8, spec=spec, job_spec={"backoffLimit": 0}))
    (first,) = cluster.wait(lambda: names_of(filter(is_pinned, cluster.pods())))
    cluster.kubectl("delete", "node", "doomed")
    cluster.wait(lambda: (now := names_of(cluster.pods())) and first not in now)
    assert "pinned to node doomed, which has gone" in told(cluster, "Stranded")[0]
    assert not cluster.get("job", "train")["status"].get("failed")


def test_a_gated_borrower_is_evicted_for_a_gated_owner(cluster):
    owners = cluster.new_namespace()
    cluster.apply(virtual_cluster("vision", owners, cell(8, "node")))
    cluster.start_berth("--gke-gate", ONE_NODE)
    cluster.apply(job("guest", 2, 4, spec=gated("guest")))
    cluster.wait(lambda: list(standings(cluster).values()) == ["borrowing"] * 2)
    cluster.apply(job("owner", 1, 8, namespace=owners, spec=gated("owner")))
    (owner,) = cluster.wait(lambda: bound(cluster, namespace=owners))
    assert owner["metadata"]["annotations"]["berth.dev/standing"] == "guaranteed"
    assert all(guest["status"]["phase"] == "Failed" for guest in bound(cluster))


def test_a_pod_without_a_claim_stays_off_the_agents_nodes(cluster):
    cluster.apply(*agent_node("agent"))
    cluster.start_berth("--gke-gate")
    cluster.apply(job("train", 1, 8, spec=gated("train", **IN_POOL)))
    assert "having Berth's agent" in cluster.wait(lambda: told(cluster, "FailedScheduling"))[-1]
    cluster.apply(node("stock", labels=POOL))
    assert hosts(cluster, "train", 1) == ["stock"]
