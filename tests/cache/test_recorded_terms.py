"""A running gang keeps its terms through a restart, whatever has been done to its Job or its PodGroup."""

import pytest

from berth.translate.objects import names
from tests.build import cell, job, pod, team
from tests.world import World, fleet


def running_job(**annotations):
    workload = job("train", 2, 4, namespace="vision")
    workload["metadata"]["annotations"] = annotations
    pods = [pod(f"train-{n}", 4, namespace="vision", annotations={names.COMPLETION_INDEX: str(n)}) for n in range(2)]
    for each in pods:
        each["metadata"]["ownerReferences"] = [
            {"apiVersion": "batch/v1", "kind": "Job", "name": "train", "uid": "train"}
        ]
    return World(*fleet(1), team("vision", cell(8)), workload, *pods), workload


def terms(world):
    assignments = [world.cluster.pods.assignment(f"train-{n}") for n in range(2)]
    return [(each.gang, each.policy, world.cluster.capacity_class(each)) for each in assignments]


@pytest.mark.parametrize(
    "edit",
    [
        {},
        {names.CAPACITY: "guaranteed"},
        {names.CAPACITY: "borrowed", names.GANG_SIZE: "1"},
        {names.CAPACITY: "borrowed", names.GANG: "another"},
        {names.CAPACITY: "borrowed", names.MAX_RUNTIME: "1s"},
        {names.CAPACITY: "borrowed", "kueue.x-k8s.io/pod-group-name": "a", "kueue.x-k8s.io/pod-group-total-count": "9"},
    ],
)
def test_an_edit_of_a_job_changes_nothing_for_its_running_pods(edit):
    world, workload = running_job(**{names.CAPACITY: "borrowed"})
    before = terms(world)
    workload["metadata"]["annotations"] = edit
    world.apply(workload)
    assert terms(world) == before
    world.restart()
    assert terms(world) == before


def test_nor_does_replacing_a_pod_group():
    def group(**spec):
        return {"kind": "PodGroup", "metadata": {"name": "g", "namespace": "vision"}, "spec": spec}

    pods = [pod(f"train-{n}", 4, namespace="vision", annotations={"pod-group-name": "g"}) for n in range(2)]
    world = World(*fleet(1), team("vision", cell(8)), group(minMember=2, preemptibility="non-preemptible"), *pods)
    before = terms(world)
    world.delete("PodGroup", "g")
    world.apply(group(minMember=1))
    world.restart()
    assert terms(world) == before


@pytest.mark.parametrize(
    "text",
    ["{", "[]", '{"gang": 1}', '{"gang": "job/vision/a/b", "capacity": "all"}', '{"gang": "gang/speech/theirs"}'],
)
def test_a_record_that_is_unreadable_or_names_another_namespaces_gang_is_passed_over(text):
    world, _ = running_job()
    before = terms(world)
    world.objects["Pod", "train-0"]["metadata"]["annotations"][names.TERMS] = text
    world.restart()
    assert terms(world) == before
