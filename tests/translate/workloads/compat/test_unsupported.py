"""What Berth cannot do for another scheduler's pod is named, and the finer points of what it can."""

import pytest

from berth.model.errors import BadInput
from tests.build import container, job, loaded, node, nodes_of, plan, pod, racks
from tests.translate.workloads.compat.test_compat import (
    HIVED,
    KAI,
    KUEUE,
    RACK,
    coscheduling,
    hived,
    jobset,
    kai_group,
    notes,
    own_racks,
    racks_of,
    saying,
    shares_that_fit,
    volcano,
)


@pytest.mark.parametrize(
    "key",
    [
        KUEUE + "elastic-job",
        KUEUE + "job-min-parallelism",
        KUEUE + "podset-unconstrained-topology",
        KUEUE + "pod-group-total-count",
        KUEUE + "podset-requried-topology",
        KAI + "topology",
        KAI + "segment-topology-required-placement",
        "volcano.sh/task-priority",
        "volcano.sh/vgpu-mode",
        "hami.io/gpu-scheduler-policy",
    ],
)
def test_an_annotation_without_effect_is_named(key):
    assert f"ignored metadata.annotations[{key}]" in notes(node("n"), saying(pod("p", 1), {key: "2"}))


@pytest.mark.parametrize(
    "key",
    [
        KUEUE + "priority-class",
        KUEUE + "podset-required-topology",
        KAI + "preemptibility",
        "ray.io/priority-class-name",
    ],
)
def test_a_label_without_effect_is_named(key):
    assert f"ignored metadata.labels[{key}]" in notes(node("n"), pod("p", 1, labels={key: "x"}))


def test_the_schedulers_own_records_are_not():
    records = {"volcano.sh/job-name": "j", "volcano.sh/task-spec": "w", KUEUE + "managed": "true"}
    assert "ignored" not in notes(node("n"), saying(pod("p", 1), records, records))


@pytest.mark.parametrize(
    ("group", "field", "value"),
    [
        (coscheduling, "minResources", {"cpu": 1}),
        (coscheduling, "scheduleTimeoutSeconds", 10),
        (volcano, "minResources", {"cpu": "1"}),
        (volcano, "minTaskMember", {"w": 1}),
        (volcano, "subGroupPolicy", [{"name": "s", "minSubGroups": 1}]),
        (kai_group, "minSubGroup", 1),
        (kai_group, "preemptibility", "preemptible"),
        (kai_group, "priorityClassName", "train"),
    ],
)
def test_a_pod_groups_field_without_effect_is_named(group, field, value):
    assert f"ignored PodGroup g: spec.{field}" in notes(node("n"), *group(1, minMember=1, **{field: value}))


@pytest.mark.parametrize("field", ["gangReleaseEnable", "ignoreK8sSuggestedNodes", "lazyPreemptionEnable", "quota"])
def test_hiveds_fields_without_effect_are_named(field):
    assert field in notes(node("n"), hived("p", **{field: True}))


def test_hiveds_switch_alone_is_named_and_a_misspelling_gets_hiveds_own_word():
    assert "no pod-scheduling-spec" in notes(node("n"), saying(pod("p"), limits={HIVED + "pod-scheduling-enable": "1"}))
    with pytest.raises(BadInput, match="did you mean 'leafCellType'"):
        plan(node("n"), hived("p", leafCelType="H100"))


def test_a_minimum_that_a_workloads_gang_overrides_is_named():
    assert "batch-min-member" in notes(node("n"), jobset((1, saying(job("j", 2), {KAI + "batch-min-member": "1"}))))


@pytest.mark.parametrize("key", ["nvidia.com/vgpu-mode", "volcano.sh/vgpu-mode"])
def test_a_pod_that_insists_on_mig_waits(key):
    assert key in plan(node("n"), saying(pod("p", 1), {key: "mig"}))["p"].reason


def test_hamis_size_comes_before_its_percentage():
    both = {"nvidia.com/gpu": "1", "nvidia.com/gpumem": "2500", "nvidia.com/gpumem-percentage": "90"}
    assert shares_that_fit(lambda item: saying(item, limits=both)) == 4


def test_hamis_cores_alone_ask_for_a_whole_card():
    assert shares_that_fit(lambda item: saying(item, limits={"nvidia.com/gpucores": "30"})) == 1


def two_containers(name, first, second):
    containers = [container(key, resources={"limits": limits}) for key, limits in (("a", first), ("b", second))]
    return pod(name, spec={"containers": containers})


def test_a_container_that_wants_a_whole_card_does_not_get_its_neighbours_share():
    share, whole = {"nvidia.com/gpu": "1", "nvidia.com/gpumem": "1000"}, {"nvidia.com/gpu": "1"}
    assert nodes_of(plan(node("n", 2), *(two_containers(name, share, whole) for name in "pq"))) == ["n", None]


def test_hamis_share_goes_to_the_container_that_asks():
    (admitted,) = loaded(node("n"), two_containers("p", {}, {"nvidia.com/gpumem": "1000"})).unbound
    assert ["nvidia.com/gpu" in each.resources.limits for each in admitted.spec.containers] == [False, True]


def test_kais_subgroups_keep_their_own_rules_and_their_parents():
    def planned(nodes, *subgroups):
        *pods, group = kai_group(4, subGroups=subgroups)
        named = [saying(each, labels={KAI + "subgroup-name": "ab"[n % 2]}) for n, each in enumerate(pods)]
        return racks_of(plan(*nodes, *named, group))

    rule = {"topologyConstraint": {"requiredTopologyLevel": RACK}}
    first, second, third, fourth = planned(own_racks(3, 3), *({"name": n, "minMember": 2, **rule} for n in "ab"))
    assert first == third != second == fourth
    children = [{"name": name, "minMember": 2, "parent": "both"} for name in "ab"]
    assert planned(own_racks(3, 3), {"name": "both", **rule}, *children) == [None] * 4


def test_kuberays_labels_for_volcanos_topology():
    labels = {"volcano.sh/network-topology-mode": "hard", "volcano.sh/network-topology-highest-tier-allowed": "1"}
    assert racks_of(plan(*racks(2, 2), job("j", 3, 8, labels=labels))) == [None] * 3


def test_coschedulings_older_labels_make_a_gang():
    labels = {"pod-group.scheduling.sigs.k8s.io/name": "g", "pod-group.scheduling.sigs.k8s.io/min-available": "2"}
    pods = [pod(name, 8, labels=labels) for name in "pq"]
    assert [sum(map(bool, nodes_of(plan(*racks(size), *pods)))) for size in (1, 2)] == [0, 2]


@pytest.mark.parametrize("word", ["request", "limit"])
def test_kais_share_for_a_container_is_a_quantity(word):
    assert shares_that_fit(lambda item: saying(item, {f"nvidia.com/container.main.gpu-memory.{word}": "2Gi"})) == 4


def test_kais_shares_for_two_containers_are_refused():
    shares = {f"nvidia.com/container.{name}.gpu-memory.request": "2Gi" for name in "ab"}
    assert "container.b.gpu-memory" in plan(node("n"), saying(two_containers("p", {}, {}), shares))["p"].reason


@pytest.mark.parametrize("label", ["runai-gpu-group", "runai-gpu-group/g"])
def test_a_share_that_kai_has_placed_is_counted_once(label):
    holder, share = pod("holder", 1, on="n"), saying(pod("share", on="n", labels={label: "g"}), {"gpu-memory": "1000"})
    assert plan(node("n", 2), holder, share, pod("p", 1))["p"].node
