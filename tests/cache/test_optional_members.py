"""Workers above an elastic workload's minimum run only while its gang does."""

import pytest

from berth.engine.cycle.decisions import Cause
from berth.translate.objects.decode import from_document
from berth.translate.workloads.compat.volcano import PodGroup
from tests.build import cell, plan, racks, team
from tests.operators import kubeflow_pod, pytorch, ray, ray_pod
from tests.world import World, fleet, on


def elastic_ray(name, workers, least, hosts=1):
    owner = ray(name, workers, least=least, hosts=hosts)
    return [owner, ray_pod(owner), *(ray_pod(owner, n, host) for n in range(workers) for host in range(hosts))]


def elastic_torch(name, workers, least, restart="OnFailure"):
    """Its master takes a node too."""
    owner = pytorch(name, workers - 1, elasticPolicy={"minReplicas": least - 1}, restart=restart)
    return [owner, kubeflow_pod(owner, "Master"), *(kubeflow_pod(owner, "Worker", n) for n in range(workers - 1))]


def bound(world, prefix=""):
    names = (each["metadata"]["name"] for each in world.pods() if "nodeName" in each["spec"])
    return [name for name in names if name.startswith(prefix)]


def with_pod_group(owner, least):
    spec = owner["spec"]
    for part in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        part["template"]["metadata"]["annotations"]["scheduling.k8s.io/group-name"] = "pg"
    group = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup", "metadata": {"name": "pg"}}
    return owner, group | {"spec": {"minMember": least}}


@pytest.mark.parametrize("make", [elastic_ray, elastic_torch])
def test_no_worker_starts_while_the_gang_waits(make):
    world = World(*fleet(3))
    world.submit("first", 1, 8)
    world.apply(*make("e", 4, 3))
    assert bound(world, "e") == []
    reasons = {world.cluster.engine.why(key).code for key in world.cluster.pods.waiting}
    assert reasons - {"NoRoom", "RolesClash"} == {"WaitingForGang"}
    world.finish("first")
    assert sum(len(world.cluster.pods.assignment(name).gpus) for name in bound(world, "e")) == 24


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_worker_that_comes_before_the_head_waits_for_it(hosts):
    owner, head, *workers = elastic_ray("e", 2, 0, hosts)
    world = World(*fleet(4), owner, *workers)
    assert bound(world) == []
    world.apply(head)
    assert len(bound(world)) == 1 + 2 * hosts


@pytest.mark.parametrize(("nodes", "least", "placed"), [(6, 5, 5), (2, 5, 0), (2, 3, 3), (3, 3, 4), (6, 9, 5)])
def test_a_pod_group_raises_the_minimum(nodes, least, placed):
    planned = plan(*racks(nodes), *with_pod_group(ray("e", 4, least=1), least))
    assert sum(bool(each.node) for each in planned.values()) == placed


@pytest.mark.parametrize("least", [0, 1])
def test_optional_members_keep_to_the_required_domain(least):
    owner = ray("e", 4, least=least)
    owner["metadata"]["annotations"]["berth.dev/require-topology"] = "subblock"
    workers = [each.node for name, each in plan(*racks(3, 3), owner).items() if "head" not in name]
    assert sorted(node[:2] for node in workers if node) in (["a0"] * 3, ["a1"] * 3)


def test_a_gang_waits_for_the_pods_that_its_pod_group_asks_for():
    owner, group = with_pod_group(ray("e", 3, least=1), 4)
    world = World(*fleet(4))
    world.cluster.put(from_document(group, PodGroup))
    world.apply(owner, ray_pod(owner), ray_pod(owner, 0), ray_pod(owner, 1))
    assert bound(world) == []
    world.apply(ray_pod(owner, 2))
    assert len(bound(world)) == 4


def test_optional_members_go_with_the_gang_in_one_eviction():
    world = World(*fleet(3), *elastic_ray("e", 3, 1))
    needed = world.objects["Pod", "e-g-0-0"]["spec"]["nodeName"]
    world.submit("urgent", 1, 8, priority=10, spec=on(needed))
    assert [sorted(each.uids) for each in world.evictions] == [sorted(bound(world, "e"))]


def test_an_optional_member_is_evicted_alone_and_first():
    world = World(*fleet(3), *elastic_ray("e", 3, 1))
    world.submit("urgent", 1, 8, priority=10)
    assert [each.uids for each in world.evictions] in ([("e-g-1-0",)], [("e-g-2-0",)])


def test_growing_by_borrowing_keeps_the_guarantee():
    world = World(*fleet(3), team("default", cell(16)), *elastic_torch("e", 3, 2))
    standings = [world.cluster.capacity_class(world.cluster.pods.assignment(name)) for name in bound(world)]
    assert standings == ["guaranteed", "guaranteed", "borrowing"]


def test_workers_whose_loss_would_fail_the_job_join_its_gang_and_do_not_cost_it_its_guarantee():
    world = World(*fleet(4), team("default", cell(24)), *elastic_torch("e", 4, 2, restart="Never"))
    assert (len(bound(world)), world.cluster.tenants.status("default").used) == (3, 24)
    world = World(*fleet(4), *elastic_torch("e", 4, 2, restart="Never"))
    world.submit("urgent", 1, 8, priority=10)
    assert [len(each.uids) for each in world.evictions] == [4]


def test_an_optional_member_of_a_borrower_is_not_guaranteed():
    world = World(*fleet(3), team("default", cell(8)), *elastic_torch("e", 3, 2))
    assert {world.cluster.capacity_class(world.cluster.pods.assignment(name)) for name in bound(world)} == {"borrowing"}
    world.apply(team("default", cell(24)))
    assert world.cluster.tenants.status("default").used == 24


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("least", [0, 1])
def test_workers_are_evicted_when_the_head_cannot_come_back(least, restarts):
    owner, *_ = members = elastic_ray("e", 2, least)
    world = World(*fleet(2), *members)
    world.wait(100)
    world.delete("Pod", "e-head")
    head = ray_pod(owner)
    head["spec"] |= on("gone")
    world.apply(head)
    if restarts:
        world.restart()
    world.wait(600)
    assert [(each.cause, sorted(each.uids)) for each in world.evictions] == [(Cause.BROKEN, ["e-g-0-0", "e-g-1-0"])]
