"""Reclaim, preemption and max-runtime under the real `berth scheduler`, on one node of eight GPUs."""

import json
import time

import pytest

from berth.sandbox.kubelet import STOP_SECONDS
from berth.translate.objects.names import REQUEUED_FOR
from tests.build import job, pod
from tests.live import bound, names_of, reason_of, virtual_cluster

ONE_NODE = "--node-selector=kubernetes.io/hostname=h100-a1-0"
NO_RETRIES = {"backoffLimit": 0}
NOTICE = 3
URGENT = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}


@pytest.fixture
def owner(cluster):
    """The namespace that is guaranteed the node. Pods in the test's own namespace borrow it."""
    namespace = cluster.new_namespace()
    cluster.apply(virtual_cluster("owner", namespace, {"gpus": 8, "within": "node"}))
    return namespace


def running(cluster):
    return [each for each in cluster.pods() if each["status"]["phase"] == "Running"]


def job_is(cluster, name, state):
    conditions = cluster.get("job", name)["status"].get("conditions", [])
    return any((each["type"], each["status"]) == (state, "True") for each in conditions)


def events(cluster, kind, reason):
    return [e["message"] for e in cluster.get("events") if (e["involvedObject"]["kind"], e["reason"]) == (kind, reason)]


def protect(cluster, pods):
    """Put every pod of the test's namespace under a budget that allows no disruption."""
    spec = {"selector": {}, "minAvailable": pods}
    cluster.apply({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "all"}, "spec": spec})
    cluster.wait(lambda: cluster.get("pdb", "all")["status"]["currentHealthy"] == pods)


def slow_to_stop(name):
    manifest = pod(name, 8, spec={"terminationGracePeriodSeconds": 600})
    manifest["metadata"]["annotations"][STOP_SECONDS] = "600"
    return manifest


def seconds_to_reclaim(cluster, owner):
    """The wait fails long before the default notice, or the borrower's own grace, would have run."""
    began = time.monotonic()
    cluster.apply(pod("claim", 8, namespace=owner))
    cluster.wait(lambda: bound(cluster, namespace=owner))
    return time.monotonic() - began


def test_a_reclaimed_job_with_no_retries_completes_later(cluster, owner):
    cluster.start_berth(ONE_NODE)
    cluster.apply(job("sweep", 2, 4, sleep=8, job_spec=NO_RETRIES))
    first = cluster.wait(lambda: len(found := running(cluster)) == 2 and found)
    cluster.apply(pod("claim", 8, namespace=owner, sleep=1))
    cluster.wait(lambda: job_is(cluster, "sweep", "Complete"), timeout=60)

    sweep = cluster.get("job", "sweep")
    assert not sweep["status"].get("failed")
    assert REQUEUED_FOR not in sweep["metadata"]["annotations"]
    assert not set(names_of(first)) & set(names_of(cluster.pods()))
    assert events(cluster, "Job", "Suspended")
    told = "It was borrowing, and a job of owner is guaranteed its devices."
    assert (events(cluster, "Job", "Evicted"), events(cluster, "Pod", "Evicted")) == ([told], [told] * 2)


def test_one_independent_pod_is_reclaimed_and_its_job_runs_on(cluster, owner):
    cluster.start_berth(ONE_NODE)
    cluster.apply(job("sweep", 4, 2, indexed=False, job_spec=NO_RETRIES))
    first = set(names_of(cluster.wait(lambda: len(found := running(cluster)) == 4 and found)))
    cluster.apply(pod("claim", 2, namespace=owner))
    cluster.wait(lambda: bound(cluster, namespace=owner))
    cluster.kubectl("delete", "pod", "claim", "-n", owner)

    after = set(names_of(cluster.wait(lambda: len(found := running(cluster)) == 4 and found)))
    assert len(first & after) == 3
    assert not cluster.get("job", "sweep")["status"].get("failed")
    assert not events(cluster, "Job", "Suspended")


@pytest.mark.parametrize("obstacle", ["budget and grace", "grace", "terminating already"])
def test_a_borrower_delays_its_owner_only_by_the_notice(cluster, owner, obstacle):
    cluster.start_berth(ONE_NODE, f"--reclaim-notice={NOTICE}s")
    cluster.apply(slow_to_stop("stubborn"))
    cluster.wait(lambda: running(cluster))
    least = NOTICE
    if obstacle == "budget and grace":
        protect(cluster, 1)
    if obstacle == "terminating already":
        cluster.kubectl("delete", "pod", "stubborn", "--wait=false")
        least = 0  # A grace period runs from the first deletion.
    assert seconds_to_reclaim(cluster, owner) >= least
    assert not running(cluster)


def test_a_job_under_a_budget_is_requeued_once_the_notice_has_run(cluster, owner):
    cluster.start_berth(ONE_NODE, f"--reclaim-notice={NOTICE}s")
    sweep = job("sweep", 1, 8, job_spec=NO_RETRIES, spec={"terminationGracePeriodSeconds": 600})
    sweep["spec"]["template"]["metadata"]["annotations"][STOP_SECONDS] = "600"
    cluster.apply(sweep)
    cluster.wait(lambda: running(cluster))
    protect(cluster, 1)
    assert seconds_to_reclaim(cluster, owner) >= NOTICE
    cluster.wait(lambda: [each["status"]["phase"] for each in cluster.pods()] == ["Pending"])
    assert not cluster.get("job", "sweep")["status"].get("failed")


def test_a_higher_priority_waits_for_a_budget(cluster):
    cluster.start_berth(ONE_NODE, "--reclaim-notice=1s")
    cluster.apply(URGENT, *(pod(f"replica-{n}", 2) for n in range(3)))
    cluster.wait(lambda: len(running(cluster)) == 3)
    protect(cluster, 3)
    cluster.apply(pod("urgent", 4, spec={"priorityClassName": "urgent"}))
    cluster.wait(lambda: reason_of(cluster.get("pod", "urgent"))[1])
    time.sleep(1.5)  # Past the notice, which overrides a budget only for an owner
    assert names_of(running(cluster)) == ["replica-0", "replica-1", "replica-2"]

    cluster.kubectl("patch", "pdb", "all", "-p", '{"spec": {"minAvailable": 2}}')
    cluster.wait(lambda: bound(cluster, "urgent"))
    cluster.wait(lambda: len(bound(cluster, "replica")) == 2)
    assert events(cluster, "Pod", "Evicted") == [
        f"Its room is needed by {cluster.namespace}/urgent, which has a higher priority."
    ]


def test_two_preemptions_at_once_cannot_both_spend_a_budgets_last_disruption(cluster):
    cluster.start_berth(ONE_NODE)
    cluster.apply(URGENT, *(job(f"replica-{n}", 1, 2) for n in range(4)))
    cluster.wait(lambda: len(running(cluster)) == 4)
    protect(cluster, 4)
    cluster.kubectl("patch", "pdb", "all", "-p", '{"spec": {"minAvailable": 3}}')
    cluster.wait(lambda: cluster.get("pdb", "all")["status"]["disruptionsAllowed"] == 1)
    cluster.stop_berth()

    other = cluster.new_namespace()
    cluster.apply(*(pod(f"urgent-{n}", 2, namespace=other, spec={"priorityClassName": "urgent"}) for n in range(4)))
    cluster.start_berth(ONE_NODE)
    cluster.wait(lambda: bound(cluster, namespace=other))
    time.sleep(3)  # Long enough for the other evictions to have gone through
    assert (len(running(cluster)), len(bound(cluster, namespace=other))) == (3, 1)


def test_a_restart_resumes_the_jobs_that_berth_suspended_and_no_others(cluster):
    cluster.start_berth(ONE_NODE)
    cluster.apply(job("sweep", 2, 4, job_spec=NO_RETRIES), job("paused", 1, job_spec={"suspend": True}))
    cluster.wait(lambda: len(running(cluster)) == 2)
    cluster.stop_berth()
    # The write that a scheduler makes, had it died straight afterwards.
    requeue = {"metadata": {"annotations": {REQUEUED_FOR: "owner/claim"}}, "spec": {"suspend": True}}
    cluster.kubectl("patch", "job", "sweep", "--type=merge", "-p", json.dumps(requeue))
    cluster.wait(lambda: not cluster.pods())

    cluster.start_berth(ONE_NODE)
    cluster.wait(lambda: len(running(cluster)) == 2)
    assert REQUEUED_FOR not in cluster.get("job", "sweep")["metadata"]["annotations"]
    assert cluster.get("job", "paused")["spec"]["suspend"]


def test_with_no_evict_the_owner_waits_for_the_borrower(cluster, owner):
    cluster.start_berth(ONE_NODE, "--no-evict")
    cluster.apply(pod("borrower", 8, sleep=4, max_runtime="1s"))
    cluster.wait(lambda: running(cluster))
    seconds_to_reclaim(cluster, owner)
    assert cluster.get("pod", "borrower")["status"]["phase"] == "Succeeded"
    assert "evicting" not in cluster.berth_log()


def test_max_runtime_ends_a_pod_and_fails_a_job(cluster):
    cluster.start_berth(ONE_NODE)
    cluster.apply(
        pod("bare", 1, max_runtime="2s"), job("long", 2, 1, max_runtime="2s"), pod("in-time", 1, max_runtime="1h")
    )
    cluster.wait(lambda: job_is(cluster, "long", "Failed"))
    cluster.wait(lambda: names_of(cluster.pods()) == ["in-time"])
    assert events(cluster, "Job", "Evicted") == ["It has reached its max-runtime."]


def test_room_that_kube_scheduler_clears_by_preemption_is_left_to_it(cluster):
    here = {"nodeSelector": {"kubernetes.io/hostname": "cpu-0"}}
    theirs = here | {"schedulerName": "default-scheduler", "priorityClassName": "urgent"}
    victim = pod("victim", cpu=20, spec=here)
    victim["metadata"]["annotations"][STOP_SECONDS] = "3"
    cluster.start_berth()
    cluster.apply(URGENT, victim)
    cluster.wait(lambda: bound(cluster, "victim"))
    cluster.apply(pod("next", cpu=20, spec=here), pod("theirs", cpu=20, spec=theirs))
    cluster.wait(lambda: bound(cluster, "theirs"))
    assert not bound(cluster, "next")
    assert ("/victim on" in cluster.berth_log(), "/next on" in cluster.berth_log()) == (True, False)
