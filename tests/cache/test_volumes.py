from collections import Counter

import pytest

from berth.model.errors import BadInput
from berth.translate.objects.storage import BIND_COMPLETED
from tests.build import job, loaded, node, nodes_of, plan, pod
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
