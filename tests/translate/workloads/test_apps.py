"""Gangs of a Deployment's or a StatefulSet's pods."""

import pytest

from berth.model.errors import BadInput
from tests.build import node, nodes_of, plan, pod
from tests.operators import template, workload
from tests.world import World, fleet

MINIMUMS = [
    {"scheduling.volcano.sh/group-min-member": "2"},
    {"kai.scheduler/batch-min-member": "2"},
    {"berth.dev/gang": "d", "berth.dev/gang-size": "2"},
]


def revision(deployment, digest, pods, annotations):
    """A ReplicaSet and its pods."""
    name = f"{deployment}-{digest}"
    made = [pod(f"{name}-{n}", 1, labels={"pod-template-hash": digest}) for n in range(pods)]
    for each in made:
        each["metadata"]["annotations"] |= annotations
        each["metadata"]["ownerReferences"] = [
            {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": name}
        ]
    return [
        {"kind": "ReplicaSet", "metadata": {"name": name}, "spec": {"replicas": pods, "template": template(1)}},
        *made,
    ]


def bound(world):
    return [bool(each["spec"].get("nodeName")) for each in world.pods()]


@pytest.mark.parametrize("minimum", MINIMUMS)
def test_the_first_pod_of_a_rolling_update_joins_the_old_ones(minimum):
    world = World(*fleet(1), *revision("d", "old", 2, minimum))
    world.apply(*revision("d", "new", 1, minimum))
    assert bound(world) == [True] * 3


def test_another_deployments_pods_do_not_count_towards_a_minimum():
    world = World(*fleet(1), *revision("d", "old", 2, MINIMUMS[0]))
    world.apply(*revision("d-old", "new", 1, MINIMUMS[0]))
    assert bound(world) == [True, True, False]


def stateful_set(annotations, replicas=2, name="s", **spec):
    made = workload("StatefulSet", name, {"replicas": replicas, "template": template(1), **spec})
    made["spec"]["template"]["metadata"]["annotations"] |= annotations
    return made


@pytest.mark.parametrize("minimum", MINIMUMS)
def test_a_stateful_sets_gang_must_be_created_in_parallel(minimum):
    with pytest.raises(BadInput, match=r"StatefulSet s: spec\.podManagementPolicy must be Parallel"):
        plan(node("a"), stateful_set(minimum))
    assert nodes_of(plan(node("a"), stateful_set(minimum, podManagementPolicy="Parallel"))) == ["a", "a"]


def test_order_does_not_matter_to_independent_pods_or_to_a_stateful_set_of_one():
    singles = [stateful_set(MINIMUMS[2], 1, name) for name in "xy"]
    assert nodes_of(plan(node("a"), stateful_set({}), *singles)) == ["a"] * 4


@pytest.mark.parametrize("minimum", MINIMUMS)
def test_without_the_webhook_the_first_pod_says_why_no_second_comes(minimum):
    first = pod("s-0", 1)
    first["metadata"]["annotations"] |= minimum
    first["metadata"]["ownerReferences"] = [{"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "s", "uid": "s"}]
    assert "podManagementPolicy must be Parallel" in World(*fleet(1), stateful_set(minimum), first).why("s")
