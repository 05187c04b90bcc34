"""Koordinator's and YuniKorn's gangs and queues."""

import json

import pytest

from berth.model.errors import BadInput
from berth.plan.planner import make_plan
from berth.translate.objects.core import REQUIRED
from berth.translate.objects.decode import from_document
from berth.translate.workloads.compat import koordinator
from tests.build import cell, job, loaded, node, nodes_of, plan, pod, racks, team
from tests.translate.workloads.compat.test_compat import notes, pod_group, saying
from tests.translate.workloads.compat.test_kubernetes import started

GANG, SCHEDULING, YUNIKORN = "gang.scheduling.koordinator.sh/", "scheduling.koordinator.sh/", "yunikorn.apache.org/"


def koordinated(count, least=2, gpus=8, **said):
    words = {GANG + "name": "g", GANG + "min-available": str(least)}
    words |= {GANG + key.replace("_", "-"): json.dumps(value) for key, value in said.items()}
    return [saying(pod(f"p{n}", gpus), words) for n in range(count)]


def gathered(layer, strategy="MustGather", **more):
    return {"gatherStrategy": [{"layer": layer, "strategy": strategy, **more}]}


def test_koordinators_gang_starts_with_its_minimum():
    assert [started(*racks(size), *koordinated(3)) for size in (1, 2, 3)] == [0, 2, 3]


def test_koordinators_pod_group_and_a_later_change_to_its_annotations():
    pods = [pod(f"p{n}", 8, labels={"pod-group.scheduling.sigs.k8s.io": "g"}) for n in range(2)]
    group = pod_group("scheduling.sigs.k8s.io/v1alpha1", minMember=2)
    assert [started(*racks(size), *pods, group) for size in (1, 2)] == [0, 2]
    assert "PodGroup g" in plan(*racks(2), *pods)["p0"].reason

    result = loaded(*racks(2), *pods, group)
    group["metadata"]["annotations"] = {GANG + "groups": '["default/g", "default/other"]'}
    result.cluster.put(from_document(group, koordinator.PodGroup))
    assert GANG + "groups" in make_plan(result).pods[0].reason


def test_koordinators_bundle_of_one_gang_is_that_gang():
    assert started(*racks(2), *koordinated(2, groups=["default/g"])) == 2
    assert GANG + "groups" in plan(*racks(2), *koordinated(2, groups=["default/g", "default/h"]))["p0"].reason


def test_koordinators_network_topology():
    def planned(spec):
        return plan(node("a", 4), node("b", 4), *koordinated(2, gpus=4, network_topology_spec=spec))

    assert nodes_of(planned(gathered("NodeTopologyLayer"))) == [None, None]
    assert nodes_of(planned(gathered("spineLayer", "PreferGather"))) == ["a", "b"]
    for spec in (gathered("spineLayer"), gathered("spineLayer", "PreferGather", podCountMultiple=2)):
        assert "network-topology-spec" in planned(spec)["p0"].reason


@pytest.mark.parametrize(
    ("key", "hard", "soft"),
    [
        ("reservation-affinity", {"name": "r"}, {}),
        ("numa-topology-spec", {"numaTopologyPolicy": "SingleNUMANode"}, {"numaTopologyPolicy": "BestEffort"}),
        ("resource-spec", {"requiredCPUBindPolicy": "FullPCPUs"}, {"preferredCPUBindPolicy": "FullPCPUs"}),
        ("device-joint-allocate", {"requiredScope": "SamePCIe"}, {"deviceTypes": ["gpu", "rdma"]}),
        ("gpu-partition-spec", {"allocatePolicy": "Restricted"}, {"allocatePolicy": "BestEffort"}),
    ],
)
def test_koordinators_hard_rules_are_refused_and_its_preferences_named(key, hard, soft):
    assert key in plan(node("n"), saying(pod("p", 1), {SCHEDULING + key: json.dumps(hard)}))["p"].reason
    lenient = saying(pod("p", 1), {SCHEDULING + key: json.dumps(soft)})
    assert (plan(node("n"), lenient)["p"].node, key in notes(node("n"), lenient)) == ("n", True)


def test_koordinators_gpus_are_refused_even_where_a_node_offers_them():
    share = {"koordinator.sh/gpu-memory-ratio": "50"}
    assert "gpu-memory-ratio" in plan(node("n", more=share), saying(pod("p"), limits=share))["p"].reason


@pytest.mark.parametrize(
    "labels",
    [
        {"quota.scheduling.koordinator.sh/name": "vision"},
        {YUNIKORN + "queue": "root.vision"},
        {"applicationId": "a", "queue": "root.research.vision"},
    ],
)
def test_a_queue_names_a_virtual_cluster(labels):
    teams = [team(name, cell(8), namespaces=["default"]) for name in ("speech", "vision")]
    assert loaded(*racks(2), *teams, pod("p", 8, labels=labels)).cluster.pods.by_uid["default/p"].tenant == "vision"


def test_a_label_named_queue_is_not_yunikorns_by_itself():
    assert notes(node("n"), pod("p", labels={"queue": "emails"})) == ""


def tasked(manifest, own, *groups, app="a", **said):
    words = {YUNIKORN + "task-group-name": own} | {YUNIKORN + key: value for key, value in said.items()}
    words |= {YUNIKORN + "task-groups": json.dumps(groups)} if groups else {}
    return saying(manifest, words, {"applicationId": app} if app else {})


def task(name, least, **more):
    return {"name": name, "minMember": least, "minResource": {"cpu": 1}, **more}


@pytest.mark.parametrize("app", ["a", "", "yunikorn-default-autogen"])
def test_a_task_group_starts_with_its_minimum(app):
    made = tasked(job("j", 3, 8, indexed=False), "w", task("w", 2), app=app)
    assert [started(*racks(size), made) for size in (1, 2, 3)] == [0, 2, 3]


@pytest.mark.parametrize("app", ["a", ""])
def test_an_applications_task_groups_start_together(app):
    groups = task("master", 1), task("worker", 2)
    pods = [tasked(pod(f"p{n}", 8), own, *groups, app=app) for n, own in enumerate(["worker", "worker", "master"])]
    assert [started(*racks(size), *pods) for size in (2, 3)] == [0, 3]


def test_a_task_groups_own_constraints():
    nodes = node("a"), node("b", labels={"pool": "x"})
    assert plan(*nodes, tasked(pod("p", 8), "w", task("w", 1, nodeSelector={"pool": "x"})))["p"].node == "b"
    apart = {"podAntiAffinity": {REQUIRED: [{"topologyKey": "pool", "labelSelector": {}}]}}
    assert "podAntiAffinity" in plan(*nodes, tasked(pod("p", 8), "w", task("w", 1, affinity=apart)))["p"].reason
    assert started(*nodes, tasked(pod("p", 8, spec={"affinity": apart}), "w", task("w", 1, affinity=apart))) == 1


def test_a_member_that_does_not_say_how_large_its_gang_is_waits():
    assert "task-groups" in plan(node("n"), tasked(pod("p", 8), "w"))["p"].reason


def test_pods_that_come_only_after_others_run_are_not_waited_for():
    groups = task("driver", 1), task("executor", 4)
    driver = tasked(pod("d", labels={"spark-role": "driver"}), "driver", *groups)
    executor = tasked(pod("e", 1, labels={"spark-role": "executor"}), "executor")
    assert started(node("n"), driver, executor) == 2
    assert "Spark" in notes(node("n"), driver)
    hard = tasked(driver, "driver", *groups, schedulingPolicyParameters="gangSchedulingStyle=Hard")
    assert "schedulingPolicyParameters" in plan(node("n"), hard)["d"].reason
    submitter = tasked(job("s", 1, indexed=False), "submittergroup", task("headgroup", 1), task("submittergroup", 1))
    assert started(node("n"), submitter) == 1


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (saying(pod("p"), {YUNIKORN + "task-groups": "[{"}), "task-groups.*is not JSON like"),
        (tasked(pod("p"), "w", task("w", -1)), "minMember"),
        (tasked(pod("p"), "x", task("w", 1)), "'x' is not one of its task-groups"),
        (koordinated(1, least="many")[0], "min-available.*whole number"),
        (koordinated(1, network_topology_spec=gathered("x", "Must"))[0], "network-topology-spec"),
    ],
)
def test_bad_input_names_its_field(manifest, message):
    with pytest.raises(BadInput, match=message):
        plan(node("n"), manifest)
