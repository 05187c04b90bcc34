"""`--without-node` plans again what the scheduler would start again."""

import pytest

from berth.plan.drain import drain
from berth.plan.planner import make_plan
from tests.build import job, loaded, pod, racks
from tests.operators.manifests import INDEX, jobset, jobset_pod, kubeflow_pod, pytorch


def without(node, *manifests, **settings):
    result = loaded(*manifests, **settings)
    drain(result, [node])
    plan = make_plan(result)
    result.cluster.engine.validate()
    return plan


def places(plan):
    return {each.name: each.node for each in plan.pods}


def running_job(**options):
    """With a pod on each node of the first rack."""
    pods = [pod(f"train-{n}", 8, on=f"a0-{n}", annotations={INDEX: str(n)}, **options) for n in range(2)]
    for each in pods:
        each["metadata"]["ownerReferences"] = [{"apiVersion": "batch/v1", "kind": "Job", "name": "train"}]
    return job("train", 2, 8, **options), *pods


def test_a_gang_that_restarts_together_moves_whole():
    plan = without("a0-0", *racks(2, 2), *running_job(restart="gang", require_topology="subblock"))
    assert places(plan) == {"train-0": "a1-0", "train-1": "a1-1"}
    assert plan.interrupted == [{"namespace": "default", "name": "train", "pods": 2, "devices": 16, "nodes": ["a0-0"]}]


def test_it_may_have_the_room_that_its_own_pods_leave():
    assert set(places(without("a0-0", *racks(3), *running_job(restart="gang"))).values()) == {"a0-1", "a0-2"}


def test_all_of_it_waits_if_it_no_longer_fits():
    assert places(without("a0-0", *racks(2), *running_job(restart="gang"))) == {"train-0": None, "train-1": None}


@pytest.mark.parametrize(("restart", "evicts"), [("pod", True), ("gang", False)])
def test_otherwise_only_the_lost_pod_is_replaced(restart, evicts):
    assert places(without("a0-0", *racks(3), *running_job(restart=restart), evicts=evicts)) == {"train-0": "a0-2"}


@pytest.mark.parametrize(("policy", "planned"), [("Never", 2), ("OnFailure", 1)])
def test_a_workload_that_cannot_do_without_the_pod_starts_again(policy, planned):
    owner = pytorch("train", 1)
    pods = [kubeflow_pod(owner, role) for role in ("Master", "Worker")]
    for number, each in enumerate(pods):
        each["spec"] |= {"nodeName": f"a0-{number}", "restartPolicy": policy}
    plan = without("a0-0", *racks(3), owner, *pods)
    assert (len(plan.pods), plan.succeeds) == (planned, True)


def test_so_do_its_other_gangs():
    owner = jobset("train", 2, 1)
    owner["spec"]["replicatedJobs"][0]["template"]["spec"]["backoffLimit"] = 0
    pods = [jobset_pod(owner, number, 0, nodeName=f"a0-{number}") for number in range(2)]
    for number, each in enumerate(pods):
        each["metadata"]["annotations"] |= {"berth.dev/gang": f"part-{number}", "berth.dev/gang-size": "1"}
    plan = without("a0-0", *racks(3), owner, *pods)
    assert set(places(plan).values()) == {"a0-1", "a0-2"}
    assert [(each["name"], each["nodes"]) for each in plan.interrupted] == [("part-0", ["a0-0"]), ("part-1", [])]
