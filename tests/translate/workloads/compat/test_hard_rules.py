"""Another scheduler's hard rule is kept or refused, and a gang that Berth cannot see is warned of."""

import pytest

from berth.plan.planner import make_plan
from berth.translate.objects.core import Pod
from berth.translate.objects.decode import from_document
from tests.build import SUBBLOCK, cell, container, job, loaded, node, nodes_of, plan, pod, racks, team
from tests.translate.workloads.compat.test_compat import (
    KAI,
    KUEUE,
    RACK,
    kai_group,
    notes,
    own_racks,
    racks_of,
    saying,
    volcano,
)
from tests.translate.workloads.compat.test_kubernetes import started

SEGMENT = {KAI + "segment-topology-required-placement": RACK}
TIER_1 = {"volcano.sh/network-topology-mode": "hard", "volcano.sh/network-topology-highest-tier": "1"}


def template(said=()):
    return saying(job("w", 1, 8), said)["spec"]["template"]


def leader_and_workers(size, said, **more):
    spec = {"leaderWorkerTemplate": {"size": size, "workerTemplate": template(said), **more}}
    kind = {"apiVersion": "leaderworkerset.x-k8s.io/v1", "kind": "LeaderWorkerSet"}
    return {**kind, "metadata": {"name": "l"}, "spec": spec}


@pytest.mark.parametrize("leader", [{}, {"leaderTemplate": template()}], ids=["one template", "two"])
@pytest.mark.parametrize(
    ("said", "policy"), [({}, {"subGroupPolicy": {"subGroupSize": 2}}), ({KAI + "segment-size": "2"}, {})]
)
def test_kais_segments_of_a_leader_and_its_workers(said, policy, leader):
    def planned(size, *sizes):
        return racks_of(plan(*own_racks(*sizes), leader_and_workers(size, SEGMENT | said, **policy, **leader)))

    assert not any([*planned(4, 1, 1, 1, 1), *planned(4, 2, 1, 1), *planned(5, 2, 2, 1)])
    first, second, third, fourth = planned(4, 2, 2)
    assert first == second != third == fourth
    assert planned(5, 2, 3) == ["r1"] * 3 + ["r0"] * 2


def test_an_excluded_leader_is_in_no_segment():
    policy = {"subGroupSize": 2, "subGroupPolicyType": "LeaderExcluded"}
    assert racks_of(plan(*own_racks(1, 2), leader_and_workers(3, SEGMENT, subGroupPolicy=policy))) == ["r0", "r1", "r1"]


def test_a_segment_of_no_size_is_refused():
    assert "segment-size" in plan(*own_racks(2), saying(job("j", 2, 8), SEGMENT))["j-0"].reason


def test_a_minimum_of_one_does_not_undo_a_required_level():
    said = {KAI + "batch-min-member": "1", KAI + "topology-required-placement": RACK}
    assert started(*own_racks(1, 1), saying(job("j", 2, 8, indexed=False), said)) == 1
    assert started(*own_racks(1, 1), saying(job("j", 2, 8), said)) == 0


@pytest.mark.parametrize(
    ("kind", "said", "placed"),
    [
        ("StatefulSet", {KUEUE + "podset-required-topology": SUBBLOCK}, 0),
        ("StatefulSet", {KAI + "topology-required-placement": SUBBLOCK}, 2),
        ("StatefulSet", TIER_1, 2),
        ("Deployment", TIER_1, 2),
        ("Deployment", {KAI + "topology-required-placement": SUBBLOCK}, 3),
    ],
)
def test_a_required_level_covers_the_replicas_that_its_scheduler_groups(kind, said, placed):
    spec = {"replicas": 3, "template": template(said)}
    spec |= {"podManagementPolicy": "Parallel"} if kind == "StatefulSet" else {}
    assert (
        started(*racks(2, 2), {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "w"}, "spec": spec})
        == placed
    )


def test_volcanos_annotations_hold_where_its_group_has_no_topology():
    *pods, group = volcano(2, minMember=2)
    assert started(*racks(1, 1), *(saying(each, TIER_1) for each in pods), group) == 0


def test_a_gang_needs_all_the_pods_that_its_subgroups_do():
    policy = [{"name": "s", "subGroupSize": 2, "minSubGroups": 2}]
    assert [started(*racks(4), *volcano(count, minMember=1, subGroupPolicy=policy)) for count in (3, 4)] == [0, 4]
    leaves = [{"name": name, "minMember": 2} for name in "ab"]
    assert [started(*racks(4), *kai_group(count, minMember=2, subGroups=leaves)) for count in (3, 4)] == [0, 4]


def test_kais_node_pool_is_a_selector():
    pool = {KAI + "node-pool": "x"}
    assert nodes_of(plan(node("a"), node("b", labels=pool), *(pod(name, 8, labels=pool) for name in "pq"))) == [
        "b",
        None,
    ]


@pytest.mark.parametrize(
    "label", [{KAI + "preemptibility": "non-preemptible"}, {"quota.scheduling.koordinator.sh/preemptible": "false"}]
)
def test_a_pod_that_must_not_be_preempted_does_not_borrow(label):
    pods = [pod(name, 8, labels=label) for name in "pq"]
    assert started(*racks(2), team("default", cell(8)), *pods) == 1
    assert started(*racks(2), *pods) == 2
    running = [pod(f"old{n}", 8, labels=label, on=f"a0-{n}") for n in range(2)]
    assert not make_plan(loaded(*racks(2), team("default", cell(8)), *running)).evictions
    assert "guarantee" in notes(*racks(2), *pods)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("nvidia.com/numa-bind", "true"),
        ("volcano.sh/numa-topology-policy", "single-numa-node"),
        ("volcano.sh/numa-topology-policy", "restricted"),
        ("volcano.sh/vgpu-use-gpuuuid", "GPU-1"),
        ("volcano.sh/vgpu-nouse-gpuuuid", "GPU-1"),
        ("volcano.sh/vgpu-podgroup-policy", "spread"),
        (KUEUE + "admission-gated-by", "example.com/approval"),
    ],
)
def test_what_cannot_be_kept_is_refused(key, value):
    assert key in plan(node("n"), saying(pod("p", 2), {key: value}))["p"].reason


@pytest.mark.parametrize("said", [{"nvidia.com/numa-bind": "true"}, {"volcano.sh/numa-topology-policy": "best-effort"}])
def test_one_gpu_is_on_one_numa_node_and_best_effort_is_a_preference(said):
    assert started(node("n"), saying(pod("p", 1), said)) == 1


def owned(env=(), kind="Trainer", api="example.com/v1", **options):
    variables = [{"name": name, "value": value} for name, value in dict(env).items()]
    made = pod("p", spec={"containers": [container(gpus=1, env=variables)]}, **options)
    made["metadata"]["ownerReferences"] = [{"apiVersion": api, "kind": kind, "name": "t"}]
    return made


@pytest.mark.parametrize(
    ("manifest", "sign"),
    [
        (owned({"WORLD_SIZE": "4"}), "WORLD_SIZE"),
        (owned({"PET_MASTER_ADDR": "t-0"}), "PET_MASTER_ADDR"),
        (owned({"RANK": "0"}, kind="Job"), "RANK"),
        (owned(labels={"example.com/replica-index": "0"}), "example.com/replica-index"),
    ],
)
def test_pods_of_an_unknown_controller_that_look_like_a_gang_get_a_warning(manifest, sign):
    result = loaded(node("n"), manifest)
    (note,) = result.cluster.pods.by_uid["default/p"].ignored
    assert (sign in note, "berth.dev/gang-size" in note, result.notes) == (True, True, [f"ignored {note}"])


@pytest.mark.parametrize(
    "manifest",
    [
        owned({"HOME": "/"}),
        owned({"WORLD_SIZE": "1", "RANK": "0"}),
        owned({"WORLD_SIZE": "4"}, gang="g", gang_size=4),
        owned({"WORLD_SIZE": "4"}, gang_size=1),
        owned({"WORLD_SIZE": "4"}, kind="ReplicaSet", api="apps/v1"),
    ],
)
def test_other_pods_do_not(manifest):
    assert notes(node("n"), manifest) == ""


def test_a_list_of_peers_is_not_kept_in_memory():
    (kept,) = from_document(owned({"TF_CONFIG": "x" * 1000}), Pod).spec.containers[0].env
    assert (kept.name, kept.value) == ("TF_CONFIG", "")
