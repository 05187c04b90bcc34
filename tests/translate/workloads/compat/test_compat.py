"""Manifests that were written for other schedulers, planned as they are."""

import json
from collections import Counter

import pytest
import yaml

from berth.model.errors import BadInput
from berth.plan.planner import make_plan
from tests.build import SUBBLOCK, cell, container, job, loaded, node, nodes_of, plan, pod, racks, team
from tests.operators import mpi, pytorch

KUEUE, KAI = "kueue.x-k8s.io/", "kai.scheduler/"
HIVED = "hivedscheduler.microsoft.com/"
RACK, ROW = "example.com/rack", "example.com/row"


def saying(manifest, annotations=(), labels=(), limits=()):
    """A pod, or a Job's template, with another scheduler's words."""
    template = manifest["spec"].get("template", manifest)
    template["metadata"]["annotations"].update(annotations)
    template["metadata"]["labels"].update(labels)
    template["spec"]["containers"][0]["resources"]["limits"].update(limits)
    return manifest


def own_racks(*sizes):
    """Nodes whose network labels Berth does not know. Two racks make a row."""
    return [
        node(f"r{rack}-{n}", labels={RACK: f"r{rack}", ROW: f"row{rack // 2}"})
        for rack, size in enumerate(sizes)
        for n in range(size)
    ]


def racks_of(planned):
    return [each.node and each.node.split("-")[0] for each in planned.values()]


def notes(*manifests):
    result = loaded(*manifests)
    make_plan(result)
    return "\n".join(result.notes)


def pod_group(api, name="g", **spec):
    return {"apiVersion": api, "kind": "PodGroup", "metadata": {"name": name}, "spec": spec}


def volcano(count, gpus=8, labels=lambda n: {}, **spec):
    named = {"scheduling.k8s.io/group-name": "g"}
    pods = [saying(pod(f"p{n}", gpus), named, labels(n)) for n in range(count)]
    return [*pods, pod_group("scheduling.volcano.sh/v1beta1", **spec)]


def coscheduling(count, **spec):
    pods = [pod(f"p{n}", 8, labels={"scheduling.x-k8s.io/pod-group": "g"}) for n in range(count)]
    return [*pods, pod_group("scheduling.x-k8s.io/v1alpha1", **spec)]


def kai_group(count, **spec):
    pods = [saying(pod(f"p{n}", 8), {"pod-group-name": "g"}) for n in range(count)]
    return [*pods, pod_group("scheduling.run.ai/v2alpha2", **spec)]


def hived(name, namespace=None, **spec):
    said = {HIVED + "pod-scheduling-spec": yaml.safe_dump({"virtualCluster": "vc", "leafCellNumber": 8, **spec})}
    return saying(pod(name, namespace=namespace), said, limits={HIVED + "pod-scheduling-enable": "1"})


def shares_that_fit(make, mib=10000):
    """How many such pods one card takes."""
    planned = plan(node("n", 1, mib=mib), *(make(pod(f"p{n}")) for n in range(12)))
    return sum(bool(each.node) for each in planned.values())


# Topology.


@pytest.mark.parametrize("key", [KUEUE + "podset-required-topology", KAI + "topology-required-placement"])
def test_a_required_level_can_be_any_label_of_the_clusters_own(key):
    def planned(pods):
        return plan(*own_racks(2, 3, 2), saying(job("j", pods, 8, indexed=False), {key: RACK}))

    assert racks_of(planned(3)) == ["r1"] * 3
    assert racks_of(planned(4)) == [None] * 4
    assert RACK in planned(4)["j-0"].reason


def test_a_label_that_crosses_the_network_changes_nobody_elses_level():
    nodes = [node(f"n{n}", at=f"a/{n // 2}", labels={RACK: f"r{n % 2}"}) for n in range(4)]
    theirs = saying(job("theirs", 1), {KUEUE + "podset-required-topology": RACK})
    planned = plan(*nodes, theirs, job("ours", 2, 8, require_topology="subblock"))
    assert all(nodes_of(planned))


@pytest.mark.parametrize("key", [KUEUE + "podset-preferred-topology", KAI + "topology-preferred-placement"])
def test_a_preferred_level_is_kept_if_it_can_be(key):
    assert racks_of(plan(*own_racks(2, 3), saying(job("j", 3, 8), {key: RACK}))) == ["r1"] * 3
    assert all(racks_of(plan(*own_racks(2, 3), saying(job("j", 5, 8), {key: RACK}))))


def test_a_node_without_the_label_is_named_and_serves_other_work():
    required = saying(job("j", 2, 8), {KUEUE + "podset-required-topology": RACK})
    planned = plan(*own_racks(1), node("bare"), required, job("free", 2, 8))
    assert f"missing {RACK} label (such as bare)" in planned["j-0"].reason
    assert {planned["free-0"].node, planned["free-1"].node} == {"r0-0", "bare"}


def jobset(*roles):
    replicated = [
        {"name": f"role{n}", "replicas": replicas, "template": {"spec": each["spec"]}}
        for n, (replicas, each) in enumerate(roles)
    ]
    kind = {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet"}
    return {**kind, "metadata": {"name": "s"}, "spec": {"replicatedJobs": replicated}}


@pytest.mark.parametrize(("grouped", "placed"), [({}, True), ({KUEUE + "podset-group-name": "both"}, False)])
def test_kueues_rule_is_for_one_template_unless_they_are_grouped(grouped, placed):
    role = saying(job("j", 2, 8), {KUEUE + "podset-required-topology": RACK, **grouped})
    assert [bool(each) for each in nodes_of(plan(*own_racks(2, 2), jobset((1, role), (1, role))))] == [placed] * 4


@pytest.mark.parametrize(
    "slices",
    [
        {KUEUE + "podset-slice-required-topology": RACK, KUEUE + "podset-slice-size": "2"},
        {KAI + "segment-topology-required-placement": RACK, KAI + "segment-size": "2"},
    ],
)
def test_each_slice_is_in_one_domain(slices):
    first, second, third, fourth = racks_of(plan(*own_racks(3, 3), saying(job("j", 4, 8), slices)))
    assert first == second != third == fourth
    assert not any(nodes_of(plan(*own_racks(3, 3), saying(job("j", 6, 8), slices))))


def test_in_a_jobset_each_job_is_a_slice_by_default():
    role = saying(job("j", 2, 8), {KUEUE + "podset-slice-required-topology": RACK})
    _, first, second, third, fourth = racks_of(plan(*own_racks(3, 3), jobset((1, job("lead", 1)), (2, role))))
    assert first == second != third == fourth


def test_slices_nest():
    nested = json.dumps([{"topology": ROW, "size": 4}, {"topology": RACK, "size": 2}])
    sliced = saying(job("j", 8, 8), {KUEUE + "podset-slice-required-topology-constraints": nested})
    where = [int(rack[1:]) for rack in racks_of(plan(*own_racks(3, 3, 3, 1, 3, 3), sliced))]
    assert where[0::2] == where[1::2]
    assert sorted([sorted({*where[:4]}), sorted({*where[4:]})]) == [[0, 1], [4, 5]]


def test_pods_that_do_not_divide_into_slices_are_refused_up_front():
    slices = {KUEUE + "podset-slice-required-topology": RACK, KUEUE + "podset-slice-size": "2"}
    with pytest.raises(BadInput, match="5 pods do not divide into slices of 2"):
        plan(*own_racks(8), saying(job("j", 5, 8), slices))


@pytest.mark.parametrize(
    ("topology", "placed"),
    [
        ({"mode": "hard", "highestTierAllowed": 1}, False),
        ({}, False),
        ({"highestTierName": "subblock"}, False),
        ({"highestTierAllowed": 2}, True),
        ({"highestTierAllowed": 9}, True),
        ({"mode": "soft"}, True),
    ],
)
def test_volcanos_tiers_count_up_from_the_subblock(topology, placed):
    planned = plan(*racks(2, 2), *volcano(3, minMember=3, networkTopology=topology))
    assert [bool(each) for each in nodes_of(planned)] == [placed] * 3


def test_volcanos_subgroups_go_by_their_labels():
    policy = [
        {"name": "s", "subGroupSize": 2, "matchLabelKeys": ["part"], "networkTopology": {"highestTierAllowed": 1}}
    ]
    group = volcano(4, labels=lambda n: {"part": str(n % 2)}, minMember=4, subGroupPolicy=policy)
    first, second, third, fourth = racks_of(plan(*racks(3, 3), *group))
    assert first == third != second == fourth


# Gangs.


@pytest.mark.parametrize("group", [volcano, coscheduling, kai_group])
def test_a_pod_group_starts_with_its_minimum_and_takes_more_as_they_fit(group):
    def placed(nodes, pods, least):
        return sum(map(bool, nodes_of(plan(*racks(nodes), *group(pods, minMember=least)))))

    assert placed(nodes=3, pods=4, least=4) == 0
    assert placed(nodes=4, pods=4, least=4) == 4
    assert placed(nodes=9, pods=3, least=4) == 0
    assert placed(nodes=3, pods=5, least=2) == 3
    assert placed(nodes=1, pods=3, least=1) == 1


@pytest.mark.parametrize("group", [volcano, coscheduling, kai_group])
def test_pods_wait_for_a_pod_group_that_has_not_been_seen(group):
    assert "PodGroup g" in plan(*racks(2), *group(2)[:-1])["p0"].reason


def test_pod_groups_of_two_schedulers_can_share_a_name():
    other = pod_group("scheduling.x-k8s.io/v1alpha1", minMember=9)
    assert all(nodes_of(plan(*racks(2), other, *volcano(2, minMember=2))))


def test_kueues_pod_group_has_a_size_and_ranks():
    def member(n):
        labels = {KUEUE + "pod-group-name": "g", KUEUE + "pod-group-pod-index": str(2 - n)}
        return saying(pod(f"p{n}", 8), {KUEUE + "pod-group-total-count": "3"}, labels)

    assert [each.rank for each in plan(*racks(3), *map(member, range(3))).values()] == [2, 1, 0]
    assert not any(nodes_of(plan(*racks(3), *map(member, range(2)))))


def test_a_deployment_with_volcanos_minimum_is_a_gang():
    template = pod("t", 8)
    deployment = {
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": "d", "annotations": {"scheduling.volcano.sh/group-min-member": "3"}},
        "spec": {"replicas": 4, "template": {"spec": template["spec"]}},
    }
    assert [sum(map(bool, nodes_of(plan(*racks(size), deployment)))) for size in (2, 3, 5)] == [0, 3, 4]


# Queues.

QUEUES = {
    "kueue": lambda item, name: saying(item, labels={KUEUE + "queue-name": name}),
    "kai": lambda item, name: saying(item, labels={KAI + "queue": name}),
    "volcano": lambda item, name: saying(item, {"scheduling.volcano.sh/queue-name": name}),
}
TEAMS = [team("owns", cell(8), namespaces=["default"]), team("borrows", namespaces=["default"])]


@pytest.mark.parametrize("queued", QUEUES.values(), ids=QUEUES)
def test_a_queue_selects_its_namesake_and_is_otherwise_ignored(queued):
    assert plan(node("n"), *TEAMS, queued(pod("p", 8), "owns"))["p"].guaranteed
    assert not plan(node("n"), *TEAMS, queued(pod("p", 8), "borrows"))["p"].guaranteed
    assert plan(node("n"), TEAMS[0], queued(pod("p", 8), "other"))["p"].guaranteed
    assert "no virtual cluster is named 'other'" in notes(node("n"), queued(pod("p", 8), "other"))


@pytest.mark.parametrize("queued", QUEUES.values(), ids=QUEUES)
def test_a_misspelt_queue_does_not_fall_back_to_another_team(queued):
    teams = team("vision", cell(8), namespaces=["default"]), team("speech")
    with pytest.raises(BadInput, match="'speach' names no virtual cluster; did you mean 'speech'"):
        plan(node("n"), *teams, queued(pod("p", 8), "speach"))
    assert plan(node("n"), *teams, queued(pod("p", 8), "visoin"))["p"].guaranteed


@pytest.mark.parametrize("queued", QUEUES.values(), ids=QUEUES)
def test_once_a_namespaces_queues_are_listed_any_other_is_refused(queued):
    teams = node("n"), team("vision", cell(8), namespaces=["default"], queues=["batch", "elsewhere/other"])
    for name in ("batch", "vision", "default"):
        assert plan(*teams, queued(pod("p", 8), name))["p"].guaranteed
    with pytest.raises(BadInput, match="'other' is not a queue of namespace default; use one of batch"):
        plan(*teams, queued(pod("p", 8), "other"))
    assert plan(*teams, queued(pod("p", 8, virtual_cluster="vision"), "other"))["p"].guaranteed
    assert not plan(*teams, queued(pod("running", 8, on="n"), "other"), pod("p", 8))["p"].node
    with pytest.raises(BadInput, match="twin and vision both have 'batch'"):
        plan(*teams, team("twin", namespaces=["default"], queues=["batch"]), queued(pod("p", 8), "batch"))


def test_a_queue_on_the_workload_counts_for_its_pods():
    for workload in (job("j", 1, 8), jobset((1, job("j", 1, 8)))):
        workload["metadata"]["labels"] = {KUEUE + "queue-name": "owns"}
        assert [each.guaranteed for each in plan(node("n"), *TEAMS, workload).values()] == [True]


def test_a_queue_does_not_open_another_teams_virtual_cluster():
    with pytest.raises(BadInput, match="does not list namespace default"):
        plan(node("n"), team("theirs", cell(8)), QUEUES["kueue"](pod("p", 8), "theirs"))


# GPU memory.

IN_MIB = {
    "kai": lambda text: lambda item: saying(item, {"gpu-memory": text}),
    "hami": lambda text: lambda item: saying(item, limits={"nvidia.com/gpu": "1", "nvidia.com/gpumem": text}),
    "volcano": lambda text: (
        lambda item: saying(item, limits={"volcano.sh/vgpu-number": 1, "volcano.sh/vgpu-memory": text})
    ),
}


@pytest.mark.parametrize("dialect", IN_MIB)
@pytest.mark.parametrize(
    ("text", "fit"), [("2500", 4), ("2501", 3), ("3k", 3), ("2Gi", 4), ("5000Mi", 2), ("2G", 5), ("16Gi", 0)]
)
def test_a_field_in_mib_is_read_in_mib_or_converted(dialect, text, fit):
    assert shares_that_fit(IN_MIB[dialect](text)) == fit


@pytest.mark.parametrize("dialect", IN_MIB)
@pytest.mark.parametrize("text", ["0", "-1", "500m", "17179869184", "lots", "0Gi"])
def test_a_bad_size_never_becomes_zero(dialect, text):
    with pytest.raises(BadInput, match="mem"):
        shares_that_fit(IN_MIB[dialect](text))


def test_a_share_on_several_cards_becomes_a_limit_on_the_named_container():
    said = {"gpu-memory": "1000", "gpu-fraction-num-devices": "2", "gpu-fraction-container-name": "b"}
    result = loaded(node("n"), saying(pod("p", spec={"containers": [container("a"), container("b")]}), said))
    assert [each.resources.limits for each in result.unbound[0].spec.containers] == [{}, {"nvidia.com/gpu": "2"}]
    assert len(make_plan(result).pods[0].gpus) == 2


def test_what_has_no_effect_is_noted_and_a_hard_rule_makes_the_pod_wait():
    cores = saying(pod("p", 1), limits={"nvidia.com/gpucores": "30"})
    assert plan(node("n"), cores)["p"].node
    assert "nvidia.com/gpucores" in notes(node("n"), cores)
    assert "use-gpuuuid" in plan(node("n"), saying(pod("p", 1), {"nvidia.com/use-gpuuuid": "GPU-1"}))["p"].reason


# HiveD.


def test_a_hived_group_is_a_gang_that_waits_for_its_own_cells():
    group = {"name": "default/g", "members": [{"podNumber": 2, "leafCellNumber": 8}]}
    pods = [hived(f"p{n}", affinityGroup=group, leafCellType="DGX-H100") for n in range(2)]
    planned = plan(*racks(2), team("vc", cell(16), namespaces=["default"]), *pods)
    assert [(len(each.gpus), each.guaranteed, each.limits["nvidia.com/gpu"]) for each in planned.values()] == [
        (8, True, "8")
    ] * 2
    assert not any(nodes_of(plan(*racks(2), team("vc", cell(8), namespaces=["default"]), *pods)))


def test_hiveds_priority_orders_a_teams_own_work_and_minus_one_borrows():
    pods = hived("spare", priority=-1), hived("low", priority=1), hived("high", priority=9)
    planned = plan(*racks(2), team("vc", cell(8), namespaces=["default"]), *pods)
    assert {name: each.guaranteed for name, each in planned.items() if each.node} == {"high": True, "spare": False}


def test_hiveds_priority_evicts_nobody_outside_a_virtual_cluster():
    assert not plan(node("n"), pod("running", 8, on="n"), hived("p", priority=1000))["p"].node


@pytest.mark.parametrize("spec", [{"leafCellNumber": 0}, {"priority": 1001}, {"leafCellNumbr": 1}, {"priority": [1]}])
def test_a_bad_hived_spec_is_named(spec):
    with pytest.raises(BadInput, match="pod-scheduling-spec"):
        plan(node("n"), hived("p", **spec))


# Disagreement.


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"gpu-memory": "2000"}, {"berth.dev/gpu-memory": "3Gi"}),
        ({"gpu-memory": "2000"}, {"gpu-fraction": "0.5"}),
        ({KUEUE + "podset-required-topology": SUBBLOCK}, {KAI + "topology-required-placement": RACK}),
        ({KUEUE + "queue-name": "owns"}, {"scheduling.volcano.sh/queue-name": "borrows"}),
        ({KUEUE + "queue-name": "owns"}, {"berth.dev/virtual-cluster": "borrows"}),
    ],
)
def test_two_dialects_that_disagree_are_both_named(one, other):
    with pytest.raises(BadInput, match="disagrees") as refusal:
        plan(node("n"), *TEAMS, saying(pod("p"), one | other))
    assert all(f"[{key}]" in str(refusal.value) for key in one | other)


def test_dialects_that_agree_are_no_error():
    def thrice(item):
        return saying(item, {"gpu-memory": "2048", "berth.dev/gpu-memory": "2Gi"}, limits={"nvidia.com/gpumem": "2048"})

    assert shares_that_fit(thrice) == 4


# As their projects publish them.


def published(data, name):
    return [each for each in yaml.safe_load_all((data / "manifests" / name).read_text()) if each]


@pytest.mark.parametrize(("name", "fit"), [("hami-gpumem.yaml", 3), ("kai-gpu-memory.yaml", 5)])
def test_published_shares(data, name, fit):
    (sample,) = published(data, name)
    assert (
        shares_that_fit(lambda item: {**sample, "metadata": sample["metadata"] | {"name": item["metadata"]["name"]}})
        == fit
    )


def test_published_kueue_job(data):
    def rack(name, cpus):
        return [node(f"{name}-{n}", 0, cpu=cpus, labels={"cloud.provider.com/topology-rack": name}) for n in range(2)]

    sample = published(data, "kueue-job-required.yaml")
    assert Counter(racks_of(plan(*rack("small", 4), *rack("large", 5), *sample))) == {"large": 10}
    assert not any(nodes_of(plan(*rack("small", 4), *rack("also", 4), *sample)))


def test_published_queues(data):
    queue = team("default-queue", cell(3), namespaces=["default"])
    assert [
        each.guaranteed for each in plan(node("n"), queue, TEAMS[1], *published(data, "kai-pytorchjob.yaml")).values()
    ] == [True] * 3
    deployment = published(data, "volcano-deployment.yaml")
    assert nodes_of(plan(node("n"), *deployment)) == ["n"]
    assert "no virtual cluster is named 'test'" in notes(node("n"), *deployment)


@pytest.mark.parametrize("spelling", ["A100-{}G", "a100_{}gb", "DGX-A100-{}Gi", "A100-{}GiB"])
@pytest.mark.parametrize("size", [40, 80])
def test_the_size_in_a_leaf_cell_type_is_kept(spelling, size):
    nodes = [node(f"n{each}", model=f"NVIDIA-A100-SXM4-{each}GB", mib=1024 * each) for each in (40, 80)]
    assert nodes_of(plan(*nodes, hived("p", leafCellType=spelling.format(size)))) == [f"n{size}"]


@pytest.mark.parametrize("share", [{"gpu-fraction": "0.25"}, {"berth.dev/gpu-memory": "2Gi"}])
def test_a_whole_card_disagrees_with_a_share(share):
    with pytest.raises(BadInput) as error:
        plan(node("n"), saying(pod("p", 1), share, limits={"nvidia.com/gpumem-percentage": "100"}))
    assert all(name in str(error.value) for name in (*share, "gpumem-percentage"))
    assert shares_that_fit(lambda each: saying(each, share, limits={"nvidia.com/gpucores": "10"})) == 4


@pytest.mark.parametrize("kind", [pytorch, mpi])
def test_a_kubeflow_job_names_its_queue_in_its_scheduling_policy(kind):
    teams = team("owns", cell(16), namespaces=["default"]), team("borrows", namespaces=["default"])
    for queue in ("owns", "borrows"):
        planned = plan(*racks(2), *teams, kind("j", 1, runPolicy={"schedulingPolicy": {"queue": queue}}))
        assert planned["j-worker-0"].guaranteed == (queue == "owns")


@pytest.mark.parametrize("kind", [pytorch, mpi])
@pytest.mark.parametrize(
    "policy",
    [{"priorityClass": "high"}, {"minAvailable": 2}, {"minResources": {"cpu": 2}}, {"scheduleTimeoutSeconds": 60}],
)
def test_the_rest_of_a_kubeflow_scheduling_policy_is_named(kind, policy):
    said = notes(*racks(4), kind("j", 3, runPolicy={"schedulingPolicy": policy}))
    assert f"ignored spec.runPolicy.schedulingPolicy.{next(iter(policy))}: " in said


@pytest.mark.parametrize("kind", [pytorch, mpi])
def test_a_kubeflow_minimum_of_all_its_pods_needs_no_note(kind):
    assert notes(*racks(4), kind("j", 3, runPolicy={"schedulingPolicy": {"minAvailable": 4}})) == ""


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("Deployment", KUEUE + "podset-required-topology"),
        ("Deployment", "berth.dev/require-topology"),
        ("StatefulSet", "berth.dev/require-topology"),
    ],
)
def test_a_topology_that_keeps_nothing_together_gets_a_note(kind, key):
    def replicated(**options):
        spec = {"replicas": 3, "template": saying(job("w", 3, 8, **options), {key: SUBBLOCK})["spec"]["template"]}
        spec |= {"podManagementPolicy": "Parallel"} if kind == "StatefulSet" else {}
        return {"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "w"}, "spec": spec}

    assert "is in no gang" in notes(*racks(2, 3), replicated())
    assert notes(*racks(2, 3), together := replicated(gang="w", gang_size=3)) == ""
    assert racks_of(plan(*racks(2, 3), together)) == ["a1"] * 3
