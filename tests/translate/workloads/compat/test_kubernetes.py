"""Kubernetes' own PodGroup and Workload, and a Job's spec.scheduling."""

import pytest

from berth.model.errors import BadInput
from berth.plan.planner import make_plan
from berth.translate.objects.decode import from_document
from berth.translate.workloads.compat import kubernetes
from tests.build import job, loaded, node, nodes_of, plan, pod, racks
from tests.translate.workloads.compat.test_compat import RACK, jobset, notes, own_racks, pod_group, racks_of

BASIC, IN_A_RACK = {"schedulingPolicy": {"basic": {}}}, {"schedulingConstraints": {"topology": [{"key": RACK}]}}
MEMBER = {"schedulingGroup": {"podGroupName": "g"}}


def gang(least=None):
    return {"schedulingPolicy": {"gang": {} if least is None else {"minCount": least}}}


def group(count, version="v1beta1", **spec):
    return [*(pod(f"p{n}", 8, spec=MEMBER) for n in range(count)), pod_group(f"scheduling.k8s.io/{version}", **spec)]


def started(*manifests):
    return sum(map(bool, nodes_of(plan(*manifests))))


def scheduled_job(pods, scheduling, indexed=False):
    return job("j", pods, 8, indexed=indexed, job_spec={"scheduling": scheduling})


@pytest.mark.parametrize(
    ("scheduling", "indexed", "expected"),
    [
        (gang(), False, [0, 0, 3]),
        (gang(2), False, [0, 2, 3]),
        (gang(2), True, [0, 2, 3]),
        (BASIC, False, [1, 2, 3]),
        (BASIC, True, [0, 0, 3]),
    ],
)
def test_a_jobs_policy(scheduling, indexed, expected):
    assert [started(*racks(size), scheduled_job(3, scheduling, indexed)) for size in (1, 2, 3)] == expected


@pytest.mark.parametrize(
    ("policy", "indexed", "placed"), [(gang(), False, 0), (gang(1), False, 2), (BASIC, False, 2), (BASIC, True, 0)]
)
def test_a_jobs_topology_is_required(policy, indexed, placed):
    found = [each for each in racks_of(plan(*own_racks(2, 2), scheduled_job(3, policy | IN_A_RACK, indexed))) if each]
    assert (len(found), len(set(found))) == (placed, bool(placed))


@pytest.mark.parametrize("version", ["v1alpha2", "v1alpha3", "v1beta1"])
def test_a_pod_group_starts_with_its_minimum(version):
    assert [started(*racks(size), *group(3, version, **gang(2))) for size in (1, 2, 3)] == [0, 2, 3]


def test_a_basic_group_is_no_gang_but_keeps_its_topology():
    assert started(*own_racks(2, 1), *group(4, **BASIC)) == 3
    assert started(*own_racks(1, 1), *group(2, **BASIC, **IN_A_RACK)) == 1


@pytest.mark.parametrize("kind", kubernetes.POD_GROUPS)
def test_pods_wait_for_their_group_in_whichever_version_it_is_served(kind):
    *pods, document = group(2, **gang(2))
    result = loaded(*racks(2), *pods)
    assert "PodGroup g" in make_plan(result).pods[0].reason
    result.cluster.put(from_document(document, kind))
    assert all(each.node for each in make_plan(result).pods)


def test_the_pods_of_a_job_need_not_wait_for_the_group_that_copies_its_policy():
    made = [pod(f"p{n}", 8, spec=MEMBER) for n in range(2)]
    for each in made:
        each["metadata"]["ownerReferences"] = [{"apiVersion": "batch/v1", "kind": "Job", "name": "j"}]
    assert [started(*racks(size), scheduled_job(2, gang()), *made) for size in (1, 2)] == [0, 2]


def test_a_basic_group_leaves_an_indexed_job_a_gang():
    manifests = job("j", 2, 8, spec=MEMBER), *group(0, **BASIC)
    assert [started(*racks(size), *manifests) for size in (1, 2)] == [0, 2]


def test_a_group_inside_a_workloads_gang_keeps_its_own_pods_together():
    workload = jobset((1, job("a", 2, 8, spec=MEMBER)), (1, job("b", 1, 8)))
    assert started(*own_racks(2, 1), workload) == 0
    assert started(*own_racks(1, 1, 1), workload, *group(0, **gang(2), **IN_A_RACK)) == 0
    assert racks_of(plan(*own_racks(2, 1), workload, *group(0, **gang(2), **IN_A_RACK))) == ["r0", "r0", "r1"]


@pytest.mark.parametrize(("mode", "gangs"), [({"all": {}}, 1), ("PodGroup", 1), ({"single": {}}, 2)])
def test_pods_that_are_disrupted_together_are_one_gang(mode, gangs):
    assert len(loaded(node("n"), *group(2, **gang(1), disruptionMode=mode)).cluster.pods.gangs) == gangs


def test_each_replica_of_a_workloads_group_is_a_gang():
    spec = {"podGroups": [{"name": "w", "policy": {"gang": {"minCount": 2}}}]}
    workload = {"apiVersion": "scheduling.k8s.io/v1alpha1", "kind": "Workload", "metadata": {"name": "t"}, "spec": spec}

    def member(name, key, group="w"):
        return pod(name, 8, spec={"workloadRef": {"name": "t", "podGroup": group, "podGroupReplicaKey": key}})

    pods = [member(f"p{n}", "ab"[n // 2]) for n in range(4)]
    assert [started(*racks(size), workload, *pods) for size in (1, 3, 4)] == [0, 2, 4]
    assert "Workload t" in plan(node("n"), member("p", "a"))["p"].reason
    assert "'x'" in plan(node("n"), workload, member("p", "a", "x"))["p"].reason


@pytest.mark.parametrize("field", ["parentCompositePodGroupName", "preemptionPolicy"])
def test_what_cannot_be_kept_is_refused(field):
    assert field in plan(node("n"), *group(1, **gang(1), **{field: "Never"}))["p0"].reason


def test_a_groups_own_priority_is_named():
    assert "spec.priorityClassName" in notes(node("n"), *group(1, **gang(1), priorityClassName="high"))


@pytest.mark.parametrize("scheduling", [gang(0), {"schedulingPolicy": {"gang": {}, "basic": {}}}])
def test_a_policy_that_kubernetes_would_refuse_is_an_error(scheduling):
    with pytest.raises(BadInput, match=r"spec\.scheduling\.schedulingPolicy"):
        plan(node("n"), scheduled_job(2, scheduling))
