from collections import Counter
from random import Random

import pytest

from berth.model.errors import BadInput
from berth.model.node_info import ATTACHABLE
from berth.translate.objects.storage import BIND_COMPLETED
from berth.translate.workloads.stand_in import for_a_pod
from tests.build import cell, job, loaded, node, nodes_of, plan, pod, team
from tests.volumes import DRIVER, ZONE, claim, mounting, scratch, storage_class, volume
from tests.world import World

NODES = [node("a", labels={ZONE: "east"}), node("b", labels={ZONE: "west"})]
OLD_ZONE = "failure-domain.beta.kubernetes.io/zone"
ONLY_WEST = {"allowedTopologies": [{"matchLabelExpressions": [{"key": ZONE, "values": ["west"]}]}]}
USER = pod("p", 1, spec=mounting("c"))


def bound_claim(name="c", mode="ReadWriteOnce", **options):
    return claim(name, mode, volumeName=f"pv-{name}"), volume(f"pv-{name}", mode, claimRef={"name": name}, **options)


def csi(kind, name, **spec):
    return {"apiVersion": "storage.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def limit(host, count):
    return csi("CSINode", host, drivers=[{"name": DRIVER, "allocatable": {"count": count}}])


def terminating(manifest):
    return manifest | {"metadata": manifest["metadata"] | {"deletionTimestamp": "2026-01-01T00:00:00Z"}}


def why(*manifests, name="p"):
    cluster = loaded(*manifests).cluster
    list(cluster.decide())
    return cluster.engine.why(cluster.pods.by_uid[f"default/{name}"].gang)


@pytest.mark.parametrize(
    ("storage", "words"),
    [
        ([], "PersistentVolumeClaim c, which is not in the input; add it"),
        ([claim("c", volumeName="v")], "PersistentVolume v for claim c, which is not in the input"),
        ([claim("c")], "StorageClass late for claim c, which is not in the input"),
        ([claim("c", of=None)], "a default StorageClass"),
        ([terminating(claim("c")), storage_class()], "is being deleted"),
        ([claim("c"), storage_class(volumeBindingMode="Immediate")], "must first be bound"),
        ([claim("c", of="")], "must first be bound"),
        ([claim("c"), storage_class(provisioner="kubernetes.io/no-provisioner")], "late has no provisioner"),
        ([claim("c", selector={"matchLabels": {"a": "b"}}), storage_class()], "it has a selector"),
        ([claim("c"), storage_class(), volume("spare")], "static volume (spare is available)"),
        ([claim("c"), storage_class(), csi("CSIDriver", DRIVER, storageCapacity=True)], "storageCapacity"),
    ],
)
def test_a_claim_that_cannot_be_used_is_named_and_asks_for_no_nodes(storage, words):
    reason = why(*NODES, *storage, USER)
    assert words in str(reason)
    assert not reason.more_nodes_would_help


@pytest.mark.parametrize(
    "storage",
    [
        bound_claim(at={ZONE: "west"}),
        bound_claim(labels={ZONE: "north__west"}),
        bound_claim(labels={OLD_ZONE: "west"}),
        [claim("c"), storage_class(**ONLY_WEST)],
        [claim("c"), storage_class(**ONLY_WEST), volume("small", capacity={"storage": "1Mi"})],
        [claim("c", selected="b"), storage_class()],
        [*bound_claim(), pod("first", on="b", spec=mounting("c"))],
        [*bound_claim(), limit("a", 0)],
        [*bound_claim(), limit("b", 1), csi("CSIDriver", DRIVER, preventPodSchedulingIfMissing=True)],
    ],
)
def test_storage_decides_the_node(storage):
    assert plan(*NODES, *storage, USER)["p"].node == "b"
    assert plan(NODES[0], *storage, USER)["p"].node is None


def test_zone_labels_do_not_bind_a_node_that_has_none():
    assert plan(node("n"), *bound_claim(labels={ZONE: "west"}), USER)["p"].node == "n"


def test_a_volume_that_is_not_understood_is_bad_input():
    terms = [{"matchExpressions": [{"key": ZONE, "operator": "in", "values": ["west"]}]}]
    with pytest.raises(BadInput, match=r"PersistentVolume v.*not an operator"):
        plan(volume("v", nodeAffinity={"required": {"nodeSelectorTerms": terms}}))


def test_an_inline_disk_is_refused_by_name():
    spec = {"volumes": [{"emptyDir": {}}, {"gcePersistentDisk": {"pdName": "d"}}]}
    assert "spec.volumes[1].gcePersistentDisk" in plan(*NODES, pod("p", spec=spec))["p"].reason


def test_an_ephemeral_claim_comes_from_its_template_and_the_default_class():
    default = storage_class(**ONLY_WEST)
    default["metadata"]["annotations"] = {"storageclass.kubernetes.io/is-default-class": "true"}
    assert nodes_of(plan(*NODES, default, job("j", 2, 1, spec=scratch(of=None)))) == ["b", "b"]


def test_an_ephemeral_volume_needs_a_template_and_a_claim_of_its_own():
    empty = pod("p", spec={"volumes": [{"name": "scratch", "ephemeral": {}}]})
    assert "spec.volumes[0].ephemeral: volumeClaimTemplate is missing" in plan(*NODES, empty)["p"].reason
    assert "not created for it" in plan(*NODES, claim("p-scratch"), pod("p", spec=scratch()))["p"].reason


def test_read_write_once_pod_has_one_user():
    storage = bound_claim(mode="ReadWriteOncePod")
    planned = plan(*NODES, *storage, USER, pod("q", 1, spec=mounting("c")))
    assert planned["p"].node
    assert "ReadWriteOncePod and is also named by pod p" in planned["q"].reason
    assert nodes_of(plan(*NODES, *storage, job("j", 2, spec=mounting("c")))) == [None, None]
    finished = pod("old", on="a", spec=mounting("c")) | {"status": {"phase": "Succeeded"}}
    assert plan(*NODES, *storage, finished, USER)["p"].node


def test_independent_pods_follow_a_read_write_once_claim_to_its_node():
    pods = [pod(name, 4, spec=mounting("c")) for name in "pqr"]
    assert nodes_of(plan(*NODES, *bound_claim(), *pods)) == ["a", "a", None]


def test_a_gang_shares_a_read_write_once_claim_only_on_one_node():
    spread = plan(*NODES, *bound_claim(), job("j", 2, 8, spec=mounting("c")))
    assert nodes_of(spread) == [None, None]
    assert "ReadWriteOnce and is shared" in spread["j-0"].reason
    together = job("j", 2, 4, spec=mounting("c"), require_topology="node")
    assert nodes_of(plan(*NODES, *bound_claim(), together)) == ["a", "a"]
    local = bound_claim(at={"kubernetes.io/hostname": "b"})
    assert nodes_of(plan(*NODES, *local, job("j", 2, 4, spec=mounting("c")))) == ["b", "b"]
    assert nodes_of(plan(*NODES, *bound_claim(mode="ReadWriteMany"), job("j", 2, 8, spec=mounting("c")))) == ["a", "b"]


def test_attach_limits_count_distinct_volumes():
    full = [NODES[0], limit("a", 1), *bound_claim(), *bound_claim("d"), pod("first", on="a", spec=mounting("c"))]
    planned = plan(*full, USER, pod("q", spec=mounting("d")))
    assert planned["p"].node == "a"
    assert f"the attach limit of {DRIVER}" in planned["q"].reason


def attachment(name, host, attacher=DRIVER):
    spec = {"attacher": attacher, "nodeName": host, "source": {"persistentVolumeName": f"pv-{name}"}}
    return csi("VolumeAttachment", name, **spec)


def test_a_volume_that_is_still_detaching_keeps_its_place():
    wanted, its_volume = bound_claim()
    wanted["metadata"]["annotations"][BIND_COMPLETED] = "yes"
    world = World(node("a"), limit("a", 1), wanted, its_volume, attachment("gone", "a"))
    world.submit("p", spec=mounting("c"))
    assert f"the attach limit of {DRIVER}" in world.why("p")
    world.delete("VolumeAttachment", "gone")
    assert world.nodes("p") == ["a"]


def test_an_attachment_is_counted_once_and_only_for_its_own_driver():
    cluster = [NODES[0], *bound_claim(), *bound_claim("d"), attachment("c", "a"), attachment("e", "a", "other")]
    assert plan(*cluster, limit("a", 1), USER)["p"].node == "a"
    running = pod("first", on="a", spec=mounting("c"))
    assert plan(*cluster, limit("a", 2), running, pod("q", spec=mounting("d")))["q"].node == "a"


def test_attach_limits_count_pods_that_have_just_been_placed():
    pods = [pod(f"p{n}", 1, spec=scratch()) for n in range(5)]
    planned = plan(*NODES, limit("a", 2), limit("b", 2), storage_class(), *pods)
    assert Counter(nodes_of(planned)) == {"a": 2, "b": 2, None: 1}


def test_a_gang_goes_only_where_it_cannot_pass_an_attach_limit():
    cluster = [*NODES, storage_class(), limit("a", 1)]
    assert nodes_of(plan(*cluster, limit("b", 1), job("j", 2, 8, spec=scratch()))) == ["a", "b"]
    assert nodes_of(plan(*cluster, limit("b", 2), job("j", 2, 1, spec=scratch()))) == ["b", "b"]


def test_a_gang_of_small_pods_spreads_to_keep_within_attach_limits():
    cluster = [*NODES, storage_class(), limit("a", 3), limit("b", 3)]
    assert Counter(nodes_of(plan(*cluster, job("j", 6, 1, spec=scratch())))) == {"a": 3, "b": 3}
    assert f"the attach limit of {DRIVER}" in plan(*cluster, job("j", 7, 1, spec=scratch()))["j-0"].reason


@pytest.mark.parametrize("guarantee", [cell(16), cell(1, "node", 16), cell(2, "node", 8), cell(8, "node", 2)])
def test_a_guaranteed_gang_keeps_within_attach_limits_across_its_seats(guarantee):
    cluster = [*NODES, storage_class(), limit("a", 3), limit("b", 3), team("default", guarantee)]
    assert Counter(nodes_of(plan(*cluster, job("j", 6, 1, spec=scratch())))) == {"a": 3, "b": 3}
    assert set(nodes_of(plan(*cluster, job("j", 7, 1, spec=scratch())))) == {None}


def live_claim(name, namespace, mode="ReadWriteOnce"):
    wanted, its_volume = bound_claim(name, mode)
    wanted["metadata"] |= {"namespace": namespace, "annotations": {BIND_COMPLETED: "yes"}}
    its_volume["spec"]["claimRef"]["namespace"] = namespace
    return wanted, its_volume


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("guarantee", [cell(8), cell(1)])
def test_an_owner_evicts_one_borrower_for_an_attach_limit_and_waits_for_its_volume_to_detach(guarantee, restart):
    world = World(node("a"), limit("a", 2), team("owner", guarantee), *live_claim("own", "owner"))
    world.submit("diskless", namespace="guest")
    for name in ("old", "young"):
        world.apply(*live_claim(name, "guest"))
        world.submit(name, namespace="guest", spec=mounting(name))
        world.apply(attachment(name, "a"))
        world.wait(600)
    if restart:
        world.restart()
    world.submit("p", namespace="owner", spec=mounting("own"))
    assert world.victims() == ["young"]
    world.let_victims_go()
    world.apply(*live_claim("next", "guest"))
    world.submit("next", namespace="guest", spec=mounting("next"))
    world.wait(60)
    assert (world.runs("p"), world.victims()) == (False, ["young"])
    world.delete("VolumeAttachment", "young")
    assert (world.guaranteed("p"), world.runs("next"), world.victims()) == (True, False, ["young"])
    world.finish("old")
    world.delete("VolumeAttachment", "old")
    assert world.runs("next")


def test_an_owner_whose_pods_share_a_volume_evicts_for_it():
    world = World(*NODES, limit("a", 1), limit("b", 1), team("owner", cell(16)))
    for name in ("x", "y"):
        world.apply(*live_claim(name, "guest"))
        world.submit(name, namespace="guest", spec=mounting(name))
    world.apply(*live_claim("data", "owner", "ReadOnlyMany"))
    world.submit("p", 2, 8, namespace="owner", spec=mounting("data"))
    world.let_victims_go()
    assert (world.guaranteed("p"), sorted(world.victims())) == (True, ["x", "y"])


def with_borrowers_at_the_limit(most, guarantee, *disks):
    """Each of the borrowers has one of these volumes, and the later ones have run for less."""
    world = World(node("a"), limit("a", most), team("owner", guarantee), *live_claim("data", "owner", "ReadOnlyMany"))
    for number, disk in enumerate(disks):
        world.apply(*live_claim(disk, "guest", "ReadOnlyMany"))
        world.submit(f"{disk}{number}", namespace="guest", spec=mounting(disk))
        world.apply(attachment(disk, "a"))
        world.wait(600)
    return world


@pytest.mark.parametrize("guarantee", [cell(8), cell(4), cell(1, "node", 4)])
def test_small_pods_that_share_a_volume_evict_for_one_place_and_wait_for_it(guarantee):
    world = with_borrowers_at_the_limit(2, guarantee, "old", "young")
    world.submit("p", 4, 1, namespace="owner", spec=mounting("data"))
    world.let_victims_go()
    assert (world.runs("p"), world.victims()) == (False, ["young1"])
    world.delete("VolumeAttachment", "young")
    assert (world.guaranteed("p"), world.victims()) == (True, ["young1"])


def test_an_owner_evicts_for_each_members_own_volume_and_once_for_the_one_that_they_share():
    world = with_borrowers_at_the_limit(4, cell(8), "w", "x", "y", "z")
    gang = [pod(f"p-{n}", 1, gang="p", gang_size=2, namespace="owner", spec=mounting("data")) for n in range(2)]
    for n, each in enumerate(gang):
        world.apply(*live_claim(f"own{n}", "owner"))
        each["spec"]["volumes"] += mounting(f"own{n}")["volumes"]
    world.apply(*gang)
    world.let_victims_go()
    world.delete("VolumeAttachment", "x", "y", "z")
    assert (world.guaranteed("p"), sorted(world.victims())) == (True, ["x1", "y2", "z3"])


def test_a_volume_that_borrowers_share_is_freed_only_by_evicting_them_all():
    world = with_borrowers_at_the_limit(1, cell(8), "x", "x")
    world.submit("p", namespace="owner", spec=mounting("data"))
    assert sorted(world.victims()) == ["x0", "x1"]
    world.let_victims_go()
    world.delete("VolumeAttachment", "x")
    assert world.guaranteed("p")


def test_an_owner_evicts_only_for_the_volume_that_its_node_lacks():
    world = with_borrowers_at_the_limit(3, cell(8), "old", "young")
    world.submit("first", namespace="owner", spec=mounting("data"))
    world.apply(*live_claim("own", "owner"))
    world.submit("p", namespace="owner", spec={"volumes": [*mounting("data")["volumes"], *mounting("own")["volumes"]]})
    world.let_victims_go()
    world.delete("VolumeAttachment", "young")
    assert (world.guaranteed("p"), world.victims()) == (True, ["young1"])


def test_small_pods_that_share_a_volume_count_it_once():
    cluster = [NODES[0], limit("a", 1), *bound_claim(mode="ReadOnlyMany")]
    assert nodes_of(plan(*cluster, job("j", 4, 1, spec=mounting("c")))) == ["a"] * 4


def test_no_attach_limit_is_passed_as_owners_and_borrowers_come_and_go():
    random, teams = Random(0), (team("a", cell(4, "node")), team("b", cell(2, "node", 3)))
    world = World(*NODES, limit("a", 3), limit("b", 4), *teams)
    for number in range(60):
        name, namespace = f"g{number}", random.choice(["a", "b", "guest"])
        gang = [pod(f"{name}-{n}", 1, gang=name, gang_size=1 + number % 3, namespace=namespace) for n in range(3)]
        for n, each in enumerate(gang := gang[: 1 + number % 3]):
            disk = f"{name}-{n * (number % 2)}"
            world.apply(*live_claim(disk, namespace, "ReadOnlyMany"))
            each["spec"] |= mounting(disk)
        world.apply(*gang)
        if len(world.pods()) > 9:
            world.finish(random.choice(world.pods())["metadata"]["annotations"]["berth.dev/gang"])
        used = {(each["spec"].get("nodeName"), each["spec"]["volumes"][0]["name"]) for each in world.pods()}
        attached = Counter(host for host, _ in used)
        assert (attached["a"] <= 3, attached["b"] <= 4) == (True, True), number
        world.let_victims_go()
    assert world.victims()


def test_a_volume_that_is_only_reserved_is_not_taken_for_attached():
    world = with_borrowers_at_the_limit(1, cell(8), "x")
    for name in ("first", "second"):
        world.submit(name, 2, 1, namespace="owner", spec=mounting("data"))
    assert not world.runs("second")
    world.let_victims_go()
    world.delete("VolumeAttachment", "x")
    assert (world.runs("first"), world.runs("second")) == (True, True)


def test_a_plan_takes_a_victims_volume_to_detach_at_once():
    victim = [pod("first", 1, on="a", spec=mounting("d")), *bound_claim("d"), attachment("d", "a")]
    urgent = pod("p", 1, spec=mounting("c") | {"priority": 10})
    assert plan(NODES[0], limit("a", 1), *victim, *bound_claim(), urgent)["p"].node == "a"


def test_an_autoscaler_is_not_asked_for_attachable_volumes():
    world = World(node("a"), limit("a", 1), *live_claim("c", "default"))
    world.submit("p", 1, 9, spec=mounting("c"))
    info = world.cluster.pods.by_uid["p-0"]
    (pod_set,) = world.cluster.pods.waiting[info.gang].group.pod_sets()
    assert pod_set.requirements.amount(ATTACHABLE + DRIVER) == 1
    assert ATTACHABLE not in str(for_a_pod(info.pod, pod_set.requirements, []).manifest("s"))
