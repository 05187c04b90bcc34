"""Gangs whose members come late, finish, go missing or change in number."""

from berth.engine.cycle.decisions import Cause
from tests.build import cell, container, job, node, pod, team
from tests.operators import INDEX, POOL, jobset, jobset_pod, kubeflow_pod, lws, lws_pod, mpi, pytorch, ray, ray_pod
from tests.world import World, fleet, with_agent


def hosts(world):
    return {each["metadata"]["name"]: each["spec"].get("nodeName") for each in world.pods()}


def job_pod(index, name=None):
    made = pod(name or f"j-{index}", 8, labels={INDEX: str(index)})
    made["metadata"]["ownerReferences"] = [{"apiVersion": "batch/v1", "kind": "Job", "name": "j", "uid": "j"}]
    return made


def test_a_leader_is_bound_with_room_held_for_its_followers():
    owner = lws("l", 1, 3)
    world = World(*fleet(2, 3), team("default", cell(24)), owner, lws_pod(owner, 0, 0))
    world.submit("rival", 3, 8, namespace="other")
    assert (hosts(world)["l-0"], world.runs("rival")) == ("a1-0", False)
    world.restart()
    for index in (2, 1):
        world.apply(lws_pod(owner, 0, index))
    assert [hosts(world)[name] for name in ("l-0-1", "l-0-2")] == ["a1-1", "a1-2"]
    assert world.cluster.tenants.status("default").used == 24


def test_a_leader_waits_if_its_followers_would_not_fit():
    owner = lws("l", 1, 3)
    assert hosts(World(*fleet(2), owner, lws_pod(owner, 0, 0))) == {"l-0": None}


def test_held_room_goes_with_the_workload():
    owner = lws("l", 1, 2)
    world = World(*fleet(2), owner, lws_pod(owner, 0, 0))
    world.delete("LeaderWorkerSet", "l")
    world.delete("Pod", "l-0")
    assert not world.cluster.engine._cluster.assignments


def test_a_follower_that_outgrows_its_template_is_placed_afresh():
    owner = lws("l", 1, 2)
    world = World(*fleet(2, cpu=8), *with_agent(node("big", at="b/0")), owner, lws_pod(owner, 0, 0))
    world.apply(lws_pod(owner, 0, 1, containers=[container(gpus=8, cpu=32)]))
    assert hosts(world)["l-0-1"] == "big"


def test_exclusive_jobs_get_a_pool_each_before_their_followers_exist():
    sizes = {"small": 1, "p": 2, "q": 3}
    nodes = [node(f"{pool}{n}", labels={POOL: pool}) for pool, size in sizes.items() for n in range(size)]
    owner = jobset("s", 2, 2, exclusive=POOL)
    world = World(*nodes, owner, jobset_pod(owner, 0, 0))
    assert hosts(world) == {"s-w-0-0": None}
    world.apply(jobset_pod(owner, 1, 0))
    pools = [hosts(world)[f"s-w-{index}-0"][0] for index in range(2)]
    assert sorted(pools) == ["p", "q"]
    world.apply(*(jobset_pod(owner, index, 1, nodeSelector={POOL: pool}) for index, pool in enumerate(pools)))
    assert [hosts(world)[f"s-w-{index}-1"][0] for index in range(2)] == pools


def test_a_late_launcher_does_not_hold_up_its_workers():
    owner = mpi("m", 2, launcherCreationPolicy="WaitForWorkersReady")
    world = World(*fleet(2), owner, kubeflow_pod(owner, "Worker", 0))
    assert not any(hosts(world).values())
    world.apply(kubeflow_pod(owner, "Worker", 1))
    assert all(hosts(world).values())
    world.apply(kubeflow_pod(owner, "Launcher"))
    assert all(hosts(world).values())


def test_pods_wait_for_a_workload_that_has_not_been_seen():
    owner = pytorch("t", 1)
    world = World(*fleet(2), kubeflow_pod(owner, "Master"), kubeflow_pod(owner, "Worker"))
    assert not any(hosts(world).values())
    world.apply(owner)
    assert all(hosts(world).values())


def test_pods_that_arrive_before_the_new_size_wait():
    world = World(*fleet(3), job("j", 2, 8), job_pod(0), job_pod(1))
    world.apply(job_pod(2))
    world.apply(job("j", 4, 8))
    world.apply(job_pod(3))
    assert [hosts(world)[name] for name in ("j-2", "j-3")] == [None, None]


def test_an_operators_pods_that_arrive_before_the_new_size_wait():
    owner = pytorch("t", 1)
    world = World(*fleet(3), owner, kubeflow_pod(owner, "Master"), kubeflow_pod(owner, "Worker"))
    for index in (1, 2):
        world.apply(kubeflow_pod(owner, "Worker", index))
    world.apply(pytorch("t", 3))
    assert sum(map(bool, hosts(world).values())) == 2


def test_a_gang_is_repaired_first_and_released_past_the_deadline():
    world = World(*fleet(4), job("j", 4, 8), *map(job_pod, range(4)))
    host, _ = fleet(4)[:2]
    world.wait(60)
    world.apply(host | {"spec": {"unschedulable": True}})
    world.submit("unrelated", 1, 8)
    world.delete("Pod", "j-0")
    world.apply(job_pod(0, "again"))
    world.apply(host)
    assert (hosts(world)["again"], world.runs("unrelated")) == ("a0-0", False)

    world.delete("Node", "a0-0")
    world.delete("Pod", "again")
    world.apply(job_pod(0, "once-more"))
    world.wait(599)
    assert world.evictions == []
    world.wait(1)
    assert [(each.cause, sorted(each.uids)) for each in world.evictions] == [(Cause.BROKEN, ["j-1", "j-2", "j-3"])]


def test_a_gang_that_only_waits_to_grow_is_not_released():
    world = World(*fleet(2), job("j", 2, 8), job_pod(0), job_pod(1))
    world.apply(job("j", 3, 8), job_pod(2))
    for _ in range(3):
        world.wait(600)
    assert world.evictions == []


def test_a_finished_index_counts_even_once_its_pod_is_gone():
    world = World(*fleet(3), job("j", 3, 8), *map(job_pod, range(3)))
    world.apply(job("j", 3, 8) | {"status": {"succeeded": 1, "completedIndexes": "0"}})
    world.delete("Pod", "j-0", "j-1")
    world.apply(job_pod(1, "again"))
    assert hosts(world)["again"]


def test_a_ray_clusters_size_follows_scaling():
    owner = ray("r", 4)
    world = World(*fleet(4), owner, ray_pod(owner), *(ray_pod(owner, n) for n in range(4)))
    world.apply(ray("r", 2))
    world.delete("Pod", "r-g-0-0", "r-g-2-0", "r-head")
    world.apply(ray_pod(owner))
    assert all(hosts(world).values())


def test_a_replacement_avoids_a_node_that_has_gained_a_taint():
    world = World(*fleet(3), job("j", 2, 8, require_topology="subblock"), job_pod(0), job_pod(1))
    tainted = hosts(world)["j-1"]
    world.apply(node(tainted, at="a/0", taints=[{"key": "broken", "effect": "NoExecute"}]))
    world.delete("Pod", "j-1")
    world.apply(job_pod(1, "again"))
    assert hosts(world)["again"] not in (None, tainted)


def test_a_rolling_update_can_change_the_gangs_size():
    def replica(name, revision, size):
        made = pod(name, 8, gang="d", gang_size=size)
        made["metadata"]["ownerReferences"] = [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": revision}]
        return made

    revisions = ({"kind": "ReplicaSet", "metadata": {"name": name}, "spec": {"replicas": 3}} for name in ("old", "new"))
    world = World(*fleet(4), *revisions, *(replica(f"old-{index}", "old", 3) for index in range(3)))
    world.wait(60)
    world.apply(replica("new-0", "new", 2))
    assert all(hosts(world).values())
