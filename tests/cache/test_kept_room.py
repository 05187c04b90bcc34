"""A gang that loses members keeps their room while its workload wants it, and moves if it cannot have it."""

import copy

import pytest

from berth.engine.cycle.decisions import Cause
from berth.translate.objects import names
from tests.build import cell, job, pod, team
from tests.operators import INDEX, POOL, jobset, jobset_pod, kubeflow_pod, lws, lws_pod, pytorch, ray, ray_pod, workload
from tests.world import World, fleet, on

FAILED, SUCCEEDED = {"status": {"phase": "Failed"}}, {"status": {"phase": "Succeeded"}}


def pods_of(owner, *indices, attempt=""):
    name, template = owner["metadata"]["name"], owner["spec"]["template"]
    for index in indices or range(owner["spec"]["parallelism"]):
        made = {"kind": "Pod", **copy.deepcopy(template)}
        made["metadata"]["labels"][INDEX] = str(index)
        reference = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name}
        made["metadata"] |= {"name": f"{name}-{index}{attempt}", "ownerReferences": [reference]}
        yield made


def host(world, name):
    return world.objects["Pod", name]["spec"].get("nodeName")


def change(world, name, fields):
    world.apply(world.objects["Pod", name] | fields)


def terminate(world, *pods, grace=30):
    for name in pods:
        world.objects["Pod", name]["metadata"]["deletionTimestamp"] = world.stamp(grace)
        change(world, name, {})


def standing(world, name):
    return world.cluster.capacity_class(world.cluster.pods.assignment(name))


def full_cluster(*more, **options):
    """A Job on all four nodes, and a notebook that waits."""
    owner = job("j", 4, 8, **options)
    world = World(*fleet(4), *more, owner, *pods_of(owner))
    world.submit("notebook", namespace=None if more else "other")
    return world, owner


@pytest.mark.parametrize("teams", [[], [team("default", cell(32))], [team("default", cell(32, "subblock"))]])
@pytest.mark.parametrize("ending", ["fails", "terminates", "vanishes"])
def test_a_replacement_gets_the_room_of_the_member_that_ended(teams, ending):
    world, owner = full_cluster(*copy.deepcopy(teams))
    was = host(world, "j-2")
    if ending == "fails":
        change(world, "j-2", FAILED)
    else:
        terminate(world, *["j-2"] * (ending == "terminates"))
        world.delete("Pod", "j-2")
    world.wait(300)
    assert world.cluster.engine.held_devices() == {was: set(range(8))}
    world.apply(*pods_of(owner, 2, attempt="b"))
    assert (host(world, "j-2b"), world.runs("notebook"), world.evictions) == (was, False, [])
    assert standing(world, "j-2b") == ("guaranteed" if teams else "borrowing")


@pytest.mark.parametrize("teams", [[], [team("default", cell(32, "subblock"))]])
@pytest.mark.parametrize("ending", ["fails", "fails unseen", "terminates", "vanishes", "all vanish"])
def test_a_new_leader_keeps_the_room_too(teams, ending):
    world, owner = full_cluster(*copy.deepcopy(teams))
    lost = range(4) if ending == "all vanish" else [2]
    were = {host(world, f"j-{n}") for n in lost}
    if ending.startswith("fails"):
        world.objects["Pod", "j-2"]["status"]["phase"] = "Failed"
        change(world, "j-2", {}) if ending == "fails" else None
    elif ending == "terminates":
        terminate(world, "j-2", grace=400)
    else:
        world.delete("Pod", *(f"j-{n}" for n in lost))
    for _ in range(2):
        world.now += 100
        world.restart()
    world.delete("Pod", *["j-2"] * (ending == "terminates"))
    assert world.cluster.engine.held_devices().keys() == were
    world.apply(*pods_of(owner, *lost, attempt="b"))
    assert ({host(world, f"j-{n}b") for n in lost}, world.runs("notebook"), world.evictions) == (were, False, [])
    assert standing(world, "j-2b") == ("guaranteed" if teams else "borrowing")


def test_a_new_leader_keeps_room_only_for_what_is_left_of_the_time():
    world, _ = full_cluster()
    world.delete("Pod", "j-2")
    world.now += 599
    world.restart()
    assert not world.runs("notebook")
    world.wait(1)
    assert world.runs("notebook")


def test_a_new_leader_keeps_no_room_for_a_member_that_was_replaced():
    owner = job("j", 2, 8)
    world = World(*fleet(3), owner, *pods_of(owner))
    world.objects["Pod", "j-0"]["status"]["phase"] = "Failed"
    change(world, "j-0", {})
    world.apply(*pods_of(owner, 0, attempt="b"))
    world.restart()
    world.submit("next", 1, 8)
    assert (world.runs("next"), world.cluster.engine.held_devices()) == (True, {})


def test_a_replacement_waits_for_the_pod_that_it_replaces_and_does_not_borrow():
    owner = job("j", 2, 8)
    world = World(*fleet(3), team("default", cell(16)), owner, *pods_of(owner))
    terminate(world, "j-0")
    world.apply(*pods_of(owner, 0, attempt="b"))
    assert "1 pod must first terminate" in str(world.cluster.engine.why("job/default/j/j"))
    world.delete("Pod", "j-0")
    assert (standing(world, "j-0b"), standing(world, "j-1")) == ("guaranteed", "guaranteed")


def test_a_replacement_does_not_wait_out_a_long_grace_period_beside_idle_nodes():
    owner = job("j", 2, 8)
    world = World(*fleet(3), owner, *pods_of(owner))
    terminate(world, "j-0", grace=3600)
    world.apply(*pods_of(owner, 0, attempt="b"))
    assert host(world, "j-0b") not in (None, host(world, "j-0"))


def test_a_replacement_does_not_wait_for_a_pod_that_is_stuck():
    owner = job("j", 2, 8)
    world = World(*fleet(3), owner, *pods_of(owner))
    world.wait(100)
    terminate(world, "j-0")
    world.apply(*pods_of(owner, 0, attempt="b"))
    world.wait(61)
    assert host(world, "j-0b") not in (None, host(world, "j-0"))


def test_a_gang_keeps_its_room_against_a_reservation():
    world, owner = full_cluster(max_runtime="1d")
    world.submit("large", 4, 8, namespace="other")
    world.wait(7200)
    world.delete("Pod", *(f"j-{index}" for index in range(4)))
    world.apply(*pods_of(owner, attempt="b"))
    assert all(host(world, f"j-{index}b") for index in range(4))


@pytest.mark.parametrize(
    "fields",
    [
        {"status": {"conditions": [{"type": "Failed", "status": "True"}]}},
        {"spec": {"suspend": True}},
        {"spec": {"parallelism": 3, "completions": 3}},
        {"status": {"failedIndexes": "2"}},
        {"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}},
    ],
)
def test_room_is_freed_once_the_job_wants_no_replacement(fields):
    world, owner = full_cluster()
    change(world, "j-2", FAILED)
    assert not world.runs("notebook")
    world.apply(owner | {key: owner.get(key, {}) | value for key, value in fields.items()})
    assert world.runs("notebook")


def test_room_is_kept_while_berth_itself_has_the_job_suspended():
    world, owner = full_cluster()
    owner["metadata"]["annotations"], owner["spec"]["suspend"] = {names.REQUEUED_FOR: "restart"}, True
    world.apply(owner)
    world.delete("Pod", *(f"j-{index}" for index in range(4)))
    assert not world.runs("notebook")
    world.delete("Job", "j")
    assert world.runs("notebook")


def test_room_is_freed_if_no_replacement_comes():
    world, _ = full_cluster()
    change(world, "j-2", FAILED)
    world.wait(599)
    assert not world.runs("notebook")
    world.wait(1)
    assert world.runs("notebook")


def test_the_room_of_a_member_that_succeeds_or_has_no_controller_is_free_at_once():
    world, _ = full_cluster()
    change(world, "j-2", SUCCEEDED)
    assert world.runs("notebook")
    world = World(*fleet(2))
    world.submit("bare", 2, 8)
    world.submit("notebook")
    world.delete("Pod", "bare-0")
    assert world.runs("notebook")


def test_an_unknown_controller_has_a_moment_to_replace_a_member():
    members = [pod(f"g-{index}", 8, gang="g", gang_size=2) for index in range(2)]
    for member in members:
        member["metadata"]["ownerReferences"] = [{"apiVersion": "example.com/v1", "kind": "Run", "name": "g"}]
    world = World(*fleet(2), *members)
    world.submit("notebook")
    world.delete("Pod", "g-0")
    assert not world.runs("notebook")
    world.wait(30)
    assert world.runs("notebook")


@pytest.mark.parametrize("survivors", [0, 1])
def test_an_owner_reclaims_the_room_that_a_borrower_keeps(survivors):
    owner = job("j", 2, 8)
    world = World(*fleet(2), team("vision", cell(16)), owner, *pods_of(owner))
    world.delete("Pod", *["j-0", "j-1"][survivors:])
    world.submit("own", 2, 8, namespace="vision")
    world.let_victims_go()
    assert world.guaranteed("own")
    assert [each.uids for each in world.evictions] == [("j-0",)] * survivors


@pytest.mark.parametrize("teams", [[], [team("default", cell(32))]])
def test_a_jobset_keeps_its_room_through_a_whole_restart(teams):
    owner = jobset("s", 2, 2)
    members = [(index, rank) for index in range(2) for rank in range(2)]
    world = World(*fleet(4), *copy.deepcopy(teams), owner, *(jobset_pod(owner, *each) for each in members))
    world.submit("notebook")
    old = [f"s-w-{index}-{rank}" for index, rank in members]
    change(world, old[0], FAILED)
    terminate(world, *old)
    world.delete("Pod", *old)
    for each in members:
        world.apply(jobset_pod(owner, *each))
    assert all(host(world, name) for name in old)
    assert not world.runs("notebook")


def test_a_leader_worker_set_keeps_a_groups_room_through_a_restart_but_not_a_scale_down():
    owner = lws("l", 1, 3)
    world = World(*fleet(3), owner, *(lws_pod(owner, 0, index) for index in range(3)))
    world.submit("notebook")
    for name in ("l-0-1", "l-0", "l-0-2"):
        terminate(world, name)
    world.delete("Pod", "l-0-1", "l-0-2", "l-0")
    for index in range(3):
        world.apply(lws_pod(owner, 0, index))
    assert all(host(world, name) for name in ("l-0", "l-0-1", "l-0-2"))
    world.apply(lws("l", 0, 3))
    world.delete("Pod", "l-0", "l-0-1", "l-0-2")
    assert world.runs("notebook")


def made_by(parent, child):
    name = parent["metadata"]["name"]
    reference = {"apiVersion": parent["apiVersion"], "kind": parent["kind"], "name": name, "uid": name}
    child["metadata"]["ownerReferences"] = [reference]
    return child


def requeued(parent, suspended=True):
    parent["metadata"]["annotations"] = {names.REQUEUED_FOR: "restart"} if suspended else {}
    return parent | {"spec": {"suspend": suspended}}


def test_a_train_job_keeps_its_room_while_berth_restarts_it():
    parent = workload("TrainJob", "s", {})
    owner = made_by(parent, jobset("s", 1, 2))
    world = World(*fleet(2), parent, owner, jobset_pod(owner, 0, 0), jobset_pod(owner, 0, 1))
    world.submit("notebook")
    world.apply(requeued(parent), owner | {"spec": owner["spec"] | {"suspend": True}})
    world.delete("Pod", "s-w-0-0", "s-w-0-1")
    world.apply(requeued(parent, False))
    assert not world.runs("notebook")
    world.apply(parent | {"spec": {"suspend": True}})
    assert world.runs("notebook")


@pytest.mark.parametrize("teams", [[], [team("default", cell(16))]])
def test_a_ray_jobs_next_cluster_has_the_room_and_the_age_of_the_last(teams):
    parent = workload("RayJob", "r", {})
    first, second = (made_by(parent, ray(name, 2)) for name in ("a", "b"))
    world = World(*fleet(2), *copy.deepcopy(teams), parent, first, ray_pod(first), ray_pod(first, 0), ray_pod(first, 1))
    began = world.now
    world.wait(5000)
    world.submit("notebook")
    world.apply(requeued(parent))
    world.delete("RayCluster", "a")
    world.delete("Pod", "a-head", "a-g-0-0", "a-g-1-0")
    world.apply(requeued(parent, False), second, ray_pod(second))
    assert world.cluster.pods.waiting["raycluster/default/b/b"].created == began
    world.apply(ray_pod(second, 0), ray_pod(second, 1))
    assert (standing(world, "b-g-1-0"), world.runs("notebook")) == ("guaranteed" if teams else "borrowing", False)


def test_a_gang_whose_replacement_never_comes_is_requeued():
    world, _ = full_cluster()
    change(world, "j-2", FAILED)
    world.wait(599)
    assert world.evictions == []
    world.wait(1)
    assert [(each.cause, len(each.uids)) for each in world.evictions] == [(Cause.BROKEN, 3)]


def test_a_gang_whose_member_is_stuck_on_a_dead_node_is_requeued_soon():
    owner = pytorch("t", 2)
    world = World(*fleet(3), owner, kubeflow_pod(owner, "Master"), *(kubeflow_pod(owner, "Worker", n) for n in (0, 1)))
    terminate(world, "t-worker-1")
    for _ in range(4):
        world.wait(30)
    assert [(each.cause, len(each.uids)) for each in world.evictions] == [(Cause.BROKEN, 2)]


def test_a_gang_that_outlives_a_member_which_succeeded_is_left_alone():
    world, owner = full_cluster()
    change(world, "j-2", SUCCEEDED)
    world.apply(owner | {"status": {"succeeded": 1, "completedIndexes": "2"}})
    world.wait(3600)
    assert world.evictions == []


def test_a_sweeps_pods_are_independent():
    owner = job("j", 4, 8, job_spec={"completions": 12})
    world = World(*fleet(4), owner, *pods_of(owner))
    world.submit("notebook")
    change(world, "j-0", SUCCEEDED)
    world.apply(*pods_of(owner, 4))
    world.wait(3600)
    assert (world.runs("notebook"), world.evictions) == (True, [])


def test_a_sweep_that_is_annotated_as_a_gang_keeps_room_for_its_next_index():
    world, owner = full_cluster(job_spec={"completions": 12}, require_topology="subblock")
    change(world, "j-0", SUCCEEDED)
    world.apply(owner | {"status": {"succeeded": 1, "completedIndexes": "0"}}, *pods_of(owner, 4))
    assert host(world, "j-4") == host(world, "j-0")


@pytest.mark.parametrize("teams", [[], [team("default", cell(16))]])
def test_the_next_attempt_avoids_only_the_node_that_failed_first(teams):
    owner = job("j", 2, 8)
    world = World(*fleet(3), *copy.deepcopy(teams), owner, *pods_of(owner))
    for name in ("j-0", "j-1"):
        change(world, name, FAILED)
    world.apply(*pods_of(owner, attempt="b"))
    assert {host(world, "j-0b"), host(world, "j-1b")} == {"a0-0", "a0-1", "a0-2"} - {host(world, "j-0")}
    assert standing(world, "j-0b") == ("guaranteed" if teams else "borrowing")


def lose_a_node(world, owner):
    world.wait(100)
    world.delete("Node", host(world, "j-0"))
    world.delete("Pod", "j-0")
    world.apply(*pods_of(owner, 0, attempt="b"))


def requeue(world, owner):
    world.delete("Pod", "j-0b")
    world.let_victims_go()
    world.apply(*pods_of(owner, attempt="c"))
    world.let_victims_go()


def test_a_gang_that_has_lost_a_node_moves_at_once_and_its_new_place_is_kept():
    owner = job("j", 3, 8, require_topology="subblock")
    world = World(*fleet(3, 3), owner, *pods_of(owner))
    lose_a_node(world, owner)
    assert [(each.cause, sorted(each.uids)) for each in world.evictions] == [(Cause.BROKEN, ["j-1", "j-2"])]
    world.submit("rival", 3, 8)
    requeue(world, owner)
    assert [host(world, f"j-{index}c") for index in range(3)] == ["a1-0", "a1-1", "a1-2"]


def test_an_owner_that_has_lost_a_node_moves_with_its_cell_though_borrowers_are_there():
    owner = job("j", 3, 8, require_topology="subblock")
    world = World(*fleet(3, 3), team("default", cell(24, "subblock")), owner, *pods_of(owner))
    world.submit("borrower", 3, 8, namespace="other")
    lose_a_node(world, owner)
    assert [each.cause for each in world.evictions] == [Cause.BROKEN]
    requeue(world, owner)
    assert standing(world, "j-0c") == "guaranteed"


def test_a_gang_moves_when_room_appears_and_not_before():
    owner = job("j", 3, 8, require_topology="subblock")
    world = World(*fleet(3, 3), owner, *pods_of(owner))
    world.submit("other", spec=on("a1-0"))
    lose_a_node(world, owner)
    assert world.evictions == []
    world.finish("other")
    assert [each.cause for each in world.evictions] == [Cause.BROKEN]


def test_a_gang_that_waits_to_grow_does_not_move():
    owner = job("j", 2, 8, require_topology="subblock")
    world = World(*fleet(2, 3), owner, *pods_of(owner))
    owner = job("j", 3, 8, require_topology="subblock")
    world.apply(owner, *pods_of(owner, 2))
    assert world.evictions == []


def test_a_follower_that_is_pinned_to_the_dead_pool_does_not_stop_a_move():
    nodes = [each for pool in "pq" for each in fleet(2, block=pool, labels={POOL: pool})]
    owner = jobset("s", 1, 2, exclusive=POOL)
    world = World(*nodes, owner, jobset_pod(owner, 0, 0))
    pinned = {"nodeSelector": {POOL: host(world, "s-w-0-0")[0]}}
    world.apply(jobset_pod(owner, 0, 1, **pinned))
    world.wait(100)
    world.delete("Node", host(world, "s-w-0-1"))
    world.delete("Pod", "s-w-0-1")
    world.apply(jobset_pod(owner, 0, 1, **pinned))
    assert [(each.cause, each.uids) for each in world.evictions] == [(Cause.BROKEN, ("s-w-0-0",))]


def test_the_first_of_several_jobs_in_one_gang_does_not_start_alone():
    first, second = job("a", 1, 8, gang="g"), job("b", 2, 8, gang="g")
    world = World(*fleet(3), first, *pods_of(first))
    assert "More Jobs of this gang may be coming" in str(world.cluster.engine.why("gang/default/g"))
    world.wait(2)
    world.apply(second)
    world.wait(60)
    assert str(world.cluster.engine.why("gang/default/g")) == "Only 1 of the gang's 3 pods exist."
    world.apply(*pods_of(second))
    assert world.runs("g")


def test_the_jobs_of_a_gang_do_not_go_on_without_one_that_has_failed():
    first, second = job("a", 1, 8, gang="g"), job("b", 1, 8, gang="g")
    world = World(*fleet(2), first, second, *pods_of(first), *pods_of(second))
    world.wait(10)
    world.wait(10)
    change(world, "a-0", FAILED)
    failed = {"type": "Failed", "status": "True", "lastTransitionTime": world.stamp()}
    world.apply(first | {"status": {"conditions": [failed]}})
    world.wait(600)
    assert [each.uids for each in world.evictions] == [("b-0",)]
    world.let_victims_go()
    world.apply(*pods_of(second, attempt="b"))
    assert "Job a of its gang has failed" in str(world.cluster.engine.why("gang/default/g"))


def test_a_borrower_that_has_preempted_starts_though_its_team_has_cells():
    world = World(*fleet(2), team("default", cell(8)))
    world.submit("own", 1, 8, priority=9)
    world.submit("low", 1, 8)
    world.submit("high", 1, 8, priority=5)
    world.let_victims_go()
    world.finish("own")
    assert (world.victims(), world.runs("high")) == (["low"], True)
