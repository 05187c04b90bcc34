"""Gangs that split a ResourceQuota take turns."""

from collections import Counter

from berth.scheduler.quotas.demands import Demand, take_turns
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from berth.translate.objects.resource_quota import ResourceQuota
from tests.build import job, pod
from tests.live import reason_of
from tests.operators import holds, pytorch
from tests.scheduler.test_comeback import events

GPUS = "requests.nvidia.com/gpu"


def quota(gpus):
    return {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "q"}, "spec": {"hard": {GPUS: str(gpus)}}}


def demand(name, held, missing, **fields):
    return Demand(name, ord(name), held=+Counter(q=held), missing=Counter(q=missing), **fields)


def turns(left, *demands):
    suspended = [each for each in demands if each.suspended]
    found = take_turns([each for each in demands if not each.suspended], suspended, {"q": left})
    return tuple("".join(each.key for each in some) for some in found)


def test_nothing_is_suspended_unless_that_lets_a_gang_start():
    assert turns(0, demand("a", 5, 3)) == ("", "")
    assert turns(0, demand("a", 2, 6), demand("b", 2, 6)) == ("", "")
    assert turns(0, demand("a", 5, 3), demand("b", 3, 5)) == ("ab", "")
    assert turns(0, demand("a", 8, 2), demand("b", 0, 4)) == ("ab", "")


def test_a_gang_that_is_placed_keeps_its_pods():
    assert turns(0, demand("a", 1, 7), demand("b", 7, 1, placed=True)) == ("a", "")


def test_gangs_are_resumed_by_priority_and_age_as_far_as_they_fit():
    a, b, c = (demand(name, 0, size, suspended=True) for name, size in zip("abc", (6, 6, 2), strict=True))
    assert turns(8, c, b, a) == ("", "ac")
    b.priority = 1
    assert turns(7, c, b, a) == ("", "b")


def test_a_quota_charges_only_the_pods_in_its_scope():
    scope = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["high"]}]}
    hard = {GPUS: "8", "cpu": "10", "limits.cpu": "10", "pods": "3", "services": "1"}
    scoped = from_document({"spec": {"scopeSelector": scope}, "status": {"hard": hard}}, ResourceQuota)
    high, low = (from_document(pod("p", 2, cpu=1, spec={"priorityClassName": name}), Pod) for name in ("high", "low"))
    assert (scoped.charge(high), scoped.charge(low)) == ({GPUS: 2, "cpu": 1000, "pods": 1}, {})


def test_three_gangs_that_split_a_quota_run_one_after_another(cluster, play):
    play("PyTorchJob")

    def allow(gpus):
        cluster.apply(quota(gpus))
        cluster.wait(lambda: cluster.get("quota", "q").get("status", {}).get("hard") == {GPUS: str(gpus)})

    # The quota grows with each, so that it is split whichever controller is the quicker.
    gangs = [job("a", 4, 1, sleep=1), job("b", 4, 1, sleep=1), pytorch("c", 3, gpus=1, pod_options={"sleep": 1})]
    for pods, gang in enumerate(gangs, 1):
        allow(pods)
        cluster.apply(gang)
        cluster.wait(lambda: len(cluster.pods()) == pods)  # noqa: B023
    cluster.start_berth()
    lack = f"ResourceQuota q has too little {GPUS} left for the rest of its pods."
    cluster.wait(lambda: all(reason_of(each)[1].endswith(lack) for each in cluster.pods()))
    assert not events(cluster, "Suspended")

    allow(4)
    cluster.wait(lambda: all(holds(each, "Complete") for each in cluster.get("jobs")), timeout=90)
    cluster.wait(lambda: holds(cluster.get("pytorchjob", "c"), "Succeeded"), timeout=60)
    assert {kind for kind, _ in events(cluster, "OverQuota")} == {"Job", "PyTorchJob"}
