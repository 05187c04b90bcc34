"""Pods that a team runs without Berth, on CPU and memory that another team is promised."""

import pytest

from berth.scheduler.status_writer import StatusWriter
from tests.build import cell, node, pod, team
from tests.world import World, fleet

OTHER = {"schedulerName": "default-scheduler"}
DAEMON = [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "d", "uid": "d"}]


def teams():
    return team("vision", cell(8)), team("speech")


def hog(namespace="speech", host="a0-0", spec=OTHER, owners=(), gpus=0, **options):
    manifest = pod("hog", gpus, namespace=namespace, on=host, spec=spec, **({"cpu": 60} | options))
    manifest["metadata"]["ownerReferences"] = list(owners)
    return manifest


def is_evicted_for_the_owner(world):
    world.submit("train", 1, 8, cpu=32, memory="128Gi", namespace="vision")
    evicted = [uid for each in world.evictions for uid in each.uids]
    world.let_victims_go()
    assert not evicted or world.guaranteed("train")
    return "hog" in evicted


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cpu": 0, "memory": "500Gi"},
        {"owners": DAEMON},
        {"owners": DAEMON, "spec": {}},
        {"spec": {**OTHER, "priority": 10**9}},
        {"gpu_memory": "1Gi", "cpu": 1},
        {"spec": {**OTHER, "resourceClaims": [{"name": "empty", "resourceClaimName": "empty"}]}},
    ],
)
def test_the_owner_of_a_seat_evicts_a_teams_pod_that_passed_berth(options, restart):
    world = World(hog(**options), *teams(), *fleet(1))
    if restart:
        world.restart()
    assert world.cluster.tenants.status("vision").problems == []
    assert is_evicted_for_the_owner(world)


@pytest.mark.parametrize(
    "options",
    [
        {"namespace": "monitoring"},
        {"gpus": 1},
        {"annotations": {"kubernetes.io/config.mirror": "1"}},
        {"spec": {**OTHER, "priority": 2 * 10**9}},
    ],
)
def test_pods_outside_every_team_and_those_with_gpus_static_or_critical_are_never_evicted(options):
    assert not is_evicted_for_the_owner(World(*fleet(1), *teams(), hog(**options)))


def test_it_is_left_alone_while_the_owner_has_room_elsewhere():
    world = World(*fleet(2), *teams(), hog())
    assert not is_evicted_for_the_owner(world)
    assert world.nodes("train") == ["a0-1"]


def test_it_follows_its_namespace_into_a_team_and_out_again():
    world = World(*fleet(1), team("vision", cell(8)), hog())
    assert world.cluster.pods.assignment("hog").gang is None
    world.apply(team("speech"))
    assert world.cluster.pods.assignment("hog").gang
    world.delete("VirtualCluster", "speech")
    assert not is_evicted_for_the_owner(world)


def test_priority_evicts_it_neither_for_its_own_team_nor_from_a_node_without_accelerators():
    world = World(*fleet(1), team("speech"), hog())
    world.submit("urgent", 1, 1, priority=1000, cpu=32, namespace="speech")
    assert world.evictions == []

    world = World(node("plain", 0), team("vision", borrowing={"maxPriority": 9}), team("speech"), hog(host="plain"))
    world.submit("urgent", 1, 0, priority=9, cpu=32, namespace="vision")
    assert (world.evictions, world.runs("urgent")) == ([], False)


@pytest.mark.parametrize("options", [{}, {"owners": DAEMON}, {"owners": DAEMON, "spec": {}}])
def test_it_is_not_annotated_as_berths_own_and_so_stays_out_of_history(options):
    world = World(*fleet(1), *teams(), hog(**options), pod("own", 1, namespace="speech", on="a0-0"))
    assert world.cluster.pods.assignment("hog").gang
    paths = [path for path, _ in StatusWriter(None, world.cluster).outdated() if "/pods/" in path]
    assert paths == ["/api/v1/namespaces/speech/pods/own"]
