"""Volcano's own Job, in `berth plan`."""

import pytest

from berth.model.errors import BadInput
from tests.build import cell, job, loaded, node, nodes_of, plan, pod, racks, team
from tests.translate.workloads.compat.test_compat import notes, pod_group, racks_of, saying

API = "batch.volcano.sh/v1alpha1"


def task(name, replicas, gpus=8, **fields):
    return {"name": name, "replicas": replicas, "template": {"spec": pod(name, gpus)["spec"]}, **fields}


def vcjob(*tasks, **spec):
    return {"apiVersion": API, "kind": "Job", "metadata": {"name": "j"}, "spec": {"tasks": list(tasks), **spec}}


def placed(*manifests):
    return [name for name, each in plan(*manifests).items() if each.node]


def test_all_its_tasks_are_one_gang():
    both = vcjob(task("master", 1), task("worker", 2))
    planned = plan(*racks(3), both)
    assert {name: (each.gang, each.rank) for name, each in planned.items() if each.node} == {
        "j-master-0": ("j", 0),
        "j-worker-0": ("j", 1),
        "j-worker-1": ("j", 2),
    }
    assert placed(*racks(2), both) == []


def test_it_starts_with_its_minimum_and_takes_more_as_they_fit():
    assert [len(placed(*racks(size), vcjob(task("w", 5), minAvailable=2))) for size in (1, 3, 6)] == [0, 3, 5]


def test_each_task_gets_its_own_minimum_first():
    tasks = task("a", 3, minAvailable=1), task("b", 3, minAvailable=1)
    assert placed(*racks(2), vcjob(*tasks)) == ["j-a-0", "j-b-0"]


def test_its_queue_and_priority_class_count():
    teams = team("owns", cell(8), namespaces=["default"]), team("borrows", namespaces=["default"])
    assert plan(node("n"), *teams, vcjob(task("w", 1), queue="owns"))["j-w-0"].guaranteed
    high = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "high"}, "value": 9}
    assert placed(node("n"), high, pod("first", 8), vcjob(task("w", 1), priorityClassName="high")) == ["j-w-0"]


def test_its_topology_binds_the_whole_gang():
    both = vcjob(task("a", 1), task("b", 2), networkTopology={"mode": "hard", "highestTierAllowed": 1})
    assert racks_of(plan(*racks(2, 3), both)) == ["a1"] * 3
    assert placed(*racks(2, 2), both) == []


def test_each_partition_is_in_one_domain():
    def partitioned(count):
        policy = {"totalPartitions": count, "partitionSize": 2, "networkTopology": {"highestTierAllowed": 1}}
        return vcjob(task("w", 2 * count, partitionPolicy=policy))

    first, second, third, fourth = racks_of(plan(*racks(3, 3), partitioned(2)))
    assert first == second != third == fourth
    assert placed(*racks(3, 3), partitioned(3)) == []


@pytest.mark.parametrize("with_group", [True, False])
def test_a_dump_gains_only_the_pods_that_it_lacks(with_group):
    def made(item):
        item["metadata"]["ownerReferences"] = [{"apiVersion": API, "kind": "Job", "name": "j", "uid": "u"}]
        return item

    def member(index, on):
        marks = {"volcano.sh/task-spec": "w", "volcano.sh/task-index": str(index)}
        return made(saying(pod(f"j-w-{index}", 8, on=on), {"scheduling.k8s.io/group-name": "j-u", **marks}, marks))

    group = [made(pod_group("scheduling.volcano.sh/v1beta1", "j-u", minMember=3, minTaskMember={"w": 3}))]
    planned = plan(*racks(3), vcjob(task("w", 3)), member(0, "a0-0"), member(2, None), *group[:with_group])
    assert {name: each.gang for name, each in planned.items() if each.node} == {"j-w-1": "j-u", "j-w-2": "j-u"}
    assert len(planned) == 2


def test_one_that_has_ended_makes_nothing():
    assert plan(node("n"), vcjob(task("w", 1)) | {"status": {"state": {"phase": "Completed"}}}) == {}


def test_a_batch_job_can_share_its_name():
    assert nodes_of(plan(node("n"), job("j", 1, 1), vcjob(task("w", 1, 1)))) == ["n", "n"]


def test_its_volumes_and_numa_policy_are_not_lost():
    assert "data" in plan(node("n"), vcjob(task("w", 1), volumes=[{"volumeClaimName": "data"}]))["j-w-0"].reason
    assert "numa-topology-policy" in notes(node("n"), vcjob(task("w", 1, topologyPolicy="best-effort")))


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (vcjob(), "spec.tasks: there are none"),
        (vcjob(task("w", 2), minAvailable=3), "spec.minAvailable: 3 will not do for 2 pods"),
        (vcjob(task("w", 1), task("w", 1)), "the same name"),
        (vcjob(task("w", 10**9)), "the limit"),
        (vcjob(task("a", 60_000), task("b", 60_000)), "the limit"),
        (vcjob(task("w", 5, partitionPolicy={"partitionSize": 2})), "5 pods do not divide"),
        (vcjob(task("w", 5, partitionPolicy={"partitionSize": 0})), "5 pods do not divide"),
        (vcjob({"name": "w", "replicas": 1}), r"spec.tasks\[0\].template: spec.containers"),
        (
            vcjob(task("w", 1)) | {"metadata": {"name": "j", "annotations": {"berth.dev/gpu-type": "H100"}}},
            "move it to the templates",
        ),
    ],
)
def test_a_mistake_is_named(manifest, message):
    with pytest.raises(BadInput, match=message):
        loaded(node("n"), manifest)


def test_a_misspelt_field_is_an_error_and_one_that_berth_does_not_read_is_not():
    with pytest.raises(BadInput, match="did you mean 'networkTopology'"):
        plan(*racks(1), vcjob(task("w", 1), networkTopolgy={"mode": "hard"}))
    unread = {"maxRetry": 3, "minSuccess": 1, "policies": [], "volumes": [{"mountPath": "/d", "volumeClaim": {}}]}
    assert placed(*racks(1), vcjob(task("w", 1, maxRetry=1), **unread)) == ["j-w-0"]


def test_the_default_queue_leaves_the_choice_to_a_namespace_that_it_does_not_list():
    teams = team("default", namespaces=["others"]), team("ours", cell(8), namespaces=["default"]), team("theirs")
    assert plan(node("n"), *teams, vcjob(task("w", 1)))["j-w-0"].guaranteed
    with pytest.raises(BadInput, match=r"spec\.queue: 'theirs' does not list namespace default"):
        plan(node("n"), *teams, vcjob(task("w", 1), queue="theirs"))
