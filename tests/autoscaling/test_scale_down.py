"""What is protected, what is nominated, and when each ends."""

import pytest

from berth.cache.autoscaling.protected import outdated_nodes, outdated_pods
from berth.translate.nodes.protection import ON_NODES, ON_PODS, SET_BY_BERTH, node_changes, pod_changes, pod_release
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from berth.translate.workloads.spec.gpu_claim import new_claim
from tests.agents import agent_node
from tests.build import cell, node, pod, team
from tests.scheduler.test_recovery import Script, condition_writer
from tests.world import World, fleet

SCALE_DOWN, DISRUPT = ON_NODES


def merged(annotations, change):
    return {key: value for key, value in (annotations | change).items() if value is not None}


def protected(world):
    for item, change in outdated_nodes(world.cluster):
        manifest = world.objects["Node", item.metadata.name]
        manifest["metadata"]["annotations"] = merged(manifest["metadata"]["annotations"], change)
        world.apply(manifest)
    assert outdated_nodes(world.cluster) == []
    nodes = {name: each["metadata"] for (kind, name), each in world.objects.items() if kind == "Node"}
    return {name for name, meta in nodes.items() if all(meta["annotations"].get(key) == "true" for key in ON_NODES)}


@pytest.mark.parametrize("theirs", [{}, {DISRUPT: "true"}, {SCALE_DOWN: "false"}, dict.fromkeys(ON_NODES, "true")])
def test_a_release_leaves_what_someone_else_had_set(theirs):
    kept = merged(theirs, node_changes(theirs, protect=True))
    assert {key: kept[key] for key in ON_NODES} == dict.fromkeys(ON_NODES, "true") | theirs
    assert merged(kept, node_changes(kept, protect=False)) == theirs


def test_whoever_changes_a_value_takes_it_over():
    edited = merged({}, node_changes({}, protect=True)) | {DISRUPT: "false"}
    kept = merged(edited, node_changes(edited, protect=True))
    assert kept == {SCALE_DOWN: "true", DISRUPT: "false", SET_BY_BERTH: SCALE_DOWN}
    assert merged(kept, node_changes(kept, protect=False)) == {DISRUPT: "false"}


def test_protection_follows_a_seat_and_ends_with_its_guarantee():
    world = World(*fleet(2), team("t", cell(8)))
    (seat,) = protected(world)
    world.objects["Node", seat]["spec"] = {"unschedulable": True}
    world.apply(world.objects["Node", seat])
    assert protected(world) == {"a0-0", "a0-1"} - {seat}
    world.objects.pop(("VirtualCluster", "t"))
    world.cluster.tenants.items.clear()
    world.restart()
    assert protected(world) == set()


def test_a_seat_on_a_node_that_is_down_does_not_keep_it():
    world = World(node("n"), team("t", cell(8), namespaces=["default"]), pod("own", 8))
    assert protected(world) == {"n"}
    world.objects["Node", "n"]["spec"] = {"taints": [{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}]}
    world.apply(world.objects["Node", "n"])
    assert protected(world) == set()


def test_held_nodes_are_protected_until_the_gang_starts_and_then_its_members_are():
    world = World(*fleet(2), hold_after=60)
    world.submit("small", 1, 8)
    world.submit("large", 2, 8, annotations={DISRUPT: "1h"})
    assert protected(world) == set()
    world.wait(61)
    assert protected(world) == {"a0-0", "a0-1"}
    assert not ON_PODS.keys() & world.pods("small")[0]["metadata"]["annotations"].keys()
    world.finish("small")
    assert protected(world) == set()
    for each in world.pods("large"):
        assert each["metadata"]["annotations"].items() >= (ON_PODS | {DISRUPT: "1h"}).items()


def test_members_that_run_unprotected_are_found():
    members = [pod(f"g-{n}", 8, gang="g", gang_size=2, on=f"a0-{n}") for n in range(2)]
    world = World(*fleet(3), *members, pod("single", 8, on="a0-2"))
    assert [(each.metadata.name, change) for each, change in outdated_pods(world.cluster)] == [
        ("g-0", ON_PODS | {SET_BY_BERTH: ",".join(ON_PODS)}),
        ("g-1", ON_PODS | {SET_BY_BERTH: ",".join(ON_PODS)}),
    ]


def nominee(world, writer):
    for item, change in writer.outdated():
        manifest = world.objects["Pod", item.metadata.name]
        world.apply(manifest | {"status": merged(manifest.get("status", {}), change)})
    return world.objects["Pod", "urgent"]["status"].get("nominatedNodeName")


@pytest.mark.parametrize("end", ["bound", "bound under the next leader", "node lost", "claim deleted"])
def test_a_pod_is_nominated_only_while_room_is_made_and_its_claim_exists(end):
    world = World(*agent_node("n"))
    claims = [{"name": "berth-gpus", "resourceClaimName": "berth-urgent"}]
    world.apply(pod("first", 8, on="n"))
    world.apply(urgent := pod("urgent", 8, spec={"priority": 9, "resourceClaims": claims}))
    writer = condition_writer(Script(), world)
    assert (world.cluster.engine.nominated_node("urgent"), nominee(world, writer)) == ("n", None)
    world.apply(new_claim(from_document(urgent, Pod)))
    assert nominee(world, writer) == "n"

    if end == "node lost":
        world.delete("Node", "n")
    elif end == "claim deleted":
        world.delete("ResourceClaim", "berth-urgent")
    else:
        world.let_victims_go()
        assert world.objects["Pod", "urgent"]["spec"]["nodeName"] == "n"
    if end == "bound under the next leader":
        world.restart()
        writer = condition_writer(Script(), world)
    assert nominee(world, writer) is None
    assert writer.outdated() == []


def test_a_pod_keeps_the_protection_that_its_author_gave_it():
    own = {DISRUPT: "true"}
    released = pod_release(own | pod_changes(own))
    assert released.keys() == {SET_BY_BERTH, "cluster-autoscaler.kubernetes.io/safe-to-evict"}
    assert pod_release(dict(ON_PODS)) == {}
