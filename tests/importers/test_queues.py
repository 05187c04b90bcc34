"""Kueue's, KAI's and Volcano's queues are imported, and their jobs are then planned as they are."""

import json
import re
from pathlib import Path

import pytest
import yaml

from berth.importers.kai import import_kai
from berth.importers.kueue import import_kueue
from berth.importers.volcano import import_volcano
from berth.model.errors import BadInput
from tests.build import node, on_tpus, plan, pod, racks, tpu_slice
from tests.command import berth

ROOT = Path(__file__).parents[2]
KUEUE, KAI, VOLCANO = "kueue.x-k8s.io/v1beta2", "scheduling.run.ai/v2", "scheduling.volcano.sh/v1beta1"
GPU = "nvidia.com/gpu"
A100 = "NVIDIA-A100-SXM4-80GB"


def item(api, kind, name, **spec):
    namespace, _, name = name.rpartition("/")
    meta = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api, "kind": kind, "metadata": meta, "spec": spec}


def imported(importer, *items, namespaces=()):
    """The manifests, their specs by name, and the notes."""
    manifests, notes = importer(json.dumps({"kind": "List", "items": items}), namespaces)
    return manifests, {each["metadata"]["name"]: each["spec"] for each in manifests}, "\n".join(notes)


def standings(planned):
    return [each.node and ("guaranteed" if each.guaranteed else "borrowing") for each in planned.values()]


# Kueue.

FLAVORS = [
    item(KUEUE, "ResourceFlavor", "h100", nodeLabels={GPU + ".product": "NVIDIA-H100-80GB-HBM3"}),
    item(KUEUE, "ResourceFlavor", "a100", nodeLabels={GPU + ".product": A100}),
    item(KUEUE, "ResourceFlavor", "any"),
]


def quota(flavor, devices, resource=GPU, **limits):
    return {"name": flavor, "resources": [{"name": resource, "nominalQuota": devices, **limits}]}


def cluster_queue(name, *flavors, kind="ClusterQueue", **spec):
    selector = {"namespaceSelector": {}} if kind == "ClusterQueue" else {}
    return item(KUEUE, kind, name, resourceGroups=[{"flavors": flavors}], **selector | spec)


def local_queue(name, cluster):
    return item(KUEUE, "LocalQueue", name, clusterQueue=cluster)


def queued(namespace, count, queue="jobs", gpus=8):
    labels = {"kueue.x-k8s.io/queue-name": queue} if queue else {}
    return [pod(f"{namespace}-{queue}-{n}", gpus, namespace=namespace, labels=labels) for n in range(count)]


def kueue(*queues):
    """Each ClusterQueue NAME-cq has a LocalQueue `jobs` in the namespace NAME."""
    names = [each["metadata"]["name"] for each in queues if each["kind"] == "ClusterQueue"]
    local = [local_queue(name.removesuffix("-cq") + "/jobs", name) for name in names]
    return imported(import_kueue, *FLAVORS, *queues, *local)


def test_one_local_queue_name_leads_each_namespace_to_its_own_team():
    teams, _, _ = kueue(cluster_queue("a-cq", quota("h100", 8)), cluster_queue("b-cq", quota("a100", "8")))
    planned = plan(node("h"), node("a", model=A100), *teams, *queued("a", 1), *queued("b", 1))
    assert [(each.node, each.guaranteed) for each in planned.values()] == [("h", True), ("a", True)]


def test_a_namespace_with_several_local_queues_reaches_each_and_has_a_default():
    queues = cluster_queue("fast", quota("h100", 8)), cluster_queue("slow", quota("a100", 8))
    # Each namespace calls `slow` what the other calls `fast`.
    local = {"a/default": "fast", "a/fast": "slow", "b/default": "slow", "b/fast": "fast"}
    teams, _, _ = imported(import_kueue, *FLAVORS, *queues, *(local_queue(*each) for each in local.items()))

    def lands(namespace, queue):
        (planned,) = plan(node("fast"), node("slow", model=A100), *teams, *queued(namespace, 1, queue)).values()
        return planned.node

    assert {key: lands(*key.split("/")) for key in local} == local
    assert (lands("a", ""), lands("b", "")) == ("fast", "slow")
    with pytest.raises(BadInput, match="'fsat' is not a queue of namespace a; did you mean 'fast'"):
        lands("a", "fsat")


@pytest.mark.parametrize(
    ("own", "other", "cohort", "borrowed"),
    [
        ({}, {}, {}, 0),
        ({}, {}, {"cohortName": "lab"}, 2),
        ({}, {}, {"cohort": "lab"}, 2),
        ({"borrowingLimit": 8}, {}, {"cohortName": "lab"}, 1),
        ({"borrowingLimit": 0}, {}, {"cohortName": "lab"}, 0),
        ({}, {"lendingLimit": 8}, {"cohortName": "lab"}, 1),
    ],
)
def test_a_queue_borrows_what_kueue_would_let_it(own, other, cohort, borrowed):
    teams, _, _ = kueue(
        cluster_queue("a-cq", quota("h100", 8, **own), **cohort),
        cluster_queue("b-cq", quota("h100", 16, **other), **cohort),
        cluster_queue("c-cq", quota("a100", 8), **cohort),
        cluster_queue("outsider-cq", quota("h100", 8)),
    )
    result = standings(plan(*racks(4), node("a100", model=A100), *teams, *queued("a", 5)))
    assert (result.count("guaranteed"), result.count("borrowing")) == (1, borrowed)


def test_cohorts_are_departments_with_their_own_quotas_and_weights():
    _, specs, _ = kueue(
        cluster_queue("lab", quota("any", 4), kind="Cohort", parentName="all", fairSharing={"weight": "500m"}),
        cluster_queue("all", quota("any", 8, borrowingLimit="2"), cohortName="lab", fairSharing={"weight": 3}),
    )
    assert specs == {
        "all-cohort": {"borrowing": {"limits": {"*": 0}}},
        "lab": {"parent": "all-cohort", "guarantees": [{"gpus": 4}], "borrowing": {"weight": 0.5}},
        "all": {
            "parent": "lab",
            "namespaces": ["all"],
            "queues": ["all/jobs"],
            "guarantees": [{"gpus": 8}],
            "borrowing": {"limits": {"*": 2}, "weight": 3},
        },
    }


def test_a_flavors_labels_and_taints_place_the_guarantee():
    taint = {"key": "pool", "value": "ours", "effect": "NoSchedule"}
    flavor = item(KUEUE, "ResourceFlavor", "pool", nodeLabels={"pool": "ours"}, nodeTaints=[taint])
    teams, _, _ = kueue(flavor, cluster_queue("a-cq", quota("pool", 8)))
    tolerant = pod("p", 8, namespace="a", spec={"tolerations": [{"operator": "Exists"}]})
    planned = plan(node("other"), node("ours", labels={"pool": "ours"}, taints=[taint]), *teams, tolerant)["p"]
    assert (planned.node, planned.guaranteed) == ("ours", True)


def test_other_accelerators_keep_their_kind():
    tpus = item(KUEUE, "ResourceFlavor", "v4", nodeLabels=on_tpus()["nodeSelector"])
    flavors = (
        quota("a100", 7, "nvidia.com/mig-1g.10gb"),
        quota("any", 8, "amd.com/gpu"),
        quota("v4", 16, "google.com/tpu"),
    )
    _, specs, _ = kueue(tpus, cluster_queue("a-cq", *flavors))
    assert [
        {key: value for key, value in each.items() if key != "nodeSelector"} for each in specs["a-cq"]["guarantees"]
    ] == [
        {"gpuType": "1g.10gb", "gpus": 7},
        {"gpuType": "AMD", "gpus": 8},
        {"tpuType": "v4-2x2x2", "count": 2},
    ]
    teams, _, _ = kueue(tpus, cluster_queue("a-cq", flavors[-1]))
    slices = [*tpu_slice("one"), *tpu_slice("two")]
    done = berth("plan", "-", stdin=json.dumps([*slices, *teams]))
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("flavor", [quota("any", 8, "example.com/gpu"), quota("any", "9999999999")])
def test_a_quota_that_cannot_be_a_guarantee_leaves_its_team_free_to_borrow(flavor):
    teams, _, notes = kueue(cluster_queue("a-cq", flavor))
    assert standings(plan(node("n"), *teams, *queued("a", 1))) == ["borrowing"]
    assert "'a-cq': not carried over" in notes


@pytest.mark.parametrize(
    ("selector", "listed"),
    [
        (None, None),
        ({}, ["a", "b", "unseen"]),
        ({"matchLabels": {"team": "a"}}, ["a", "unseen"]),
        ({"matchLabels": {"kubernetes.io/metadata.name": "b"}}, ["b"]),
    ],
)
def test_a_local_queue_counts_only_where_the_selector_allows(selector, listed):
    namespaces = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": n, "labels": {"team": n}}} for n in "ab"
    ]
    local = [local_queue(f"{name}/jobs", "q") for name in ("a", "b", "unseen")]
    _, specs, _ = imported(import_kueue, cluster_queue("q", namespaceSelector=selector), *namespaces, *local)
    assert specs["q"].get("namespaces") == listed


def test_what_kueue_has_and_berth_lacks_is_named():
    policies = {"queueingStrategy": "StrictFIFO", "stopPolicy": "Hold", "admissionChecksStrategy": {}}
    _, _, notes = kueue(
        cluster_queue("a-cq", quota("any", 9, "cpu"), quota("gone", 1), cohortName="lab", **policies),
        item(KUEUE, "AdmissionCheck", "check"),
        local_queue("a/stray", "missing"),
    )
    for word in (*policies, "'cpu'", "'gone'", "AdmissionCheck", "a/stray", "reclaimWithinCohort"):
        assert word in notes


# KAI and Volcano.


def kai(name, parent="", **gpu):
    return item(KAI, "Queue", name, parentQueue=parent, resources={"gpu": {"overQuotaWeight": 1, **gpu}})


def volcano(name, **spec):
    return item(VOLCANO, "Queue", name, **spec)


DEPARTMENT = {
    "kai": (
        import_kai,
        [kai("lab", quota=24, limit=32), kai("a", "lab", quota=8, limit=-1), kai("b", "lab", quota=8, limit=16)],
        lambda queue: {"labels": {"kai.scheduler/queue": queue}},
    ),
    "volcano": (
        import_volcano,
        [
            volcano("root"),
            volcano("lab", parent="root", deserved={GPU: 24}, capability={GPU: "32"}),
            volcano("a", parent="lab", deserved={GPU: 8}),
            volcano("b", parent="lab", deserved={GPU: 8}, capability={GPU: 16}),
        ],
        lambda queue: {"annotations": {"scheduling.volcano.sh/queue-name": queue}},
    ),
}


@pytest.mark.parametrize(("importer", "queues", "naming"), DEPARTMENT.values(), ids=DEPARTMENT)
@pytest.mark.parametrize(("queue", "most"), [("a", 4), ("b", 2)])
def test_limits_cap_the_total_and_a_parents_quota_includes_its_childrens(importer, queues, naming, queue, most):
    pods = [pod(f"p{n}", 8, namespace="shared", **naming(queue)) for n in range(6)]
    teams, specs, _ = imported(importer, *queues, *pods)
    assert specs["lab"] == {"guarantees": [{"gpus": 8}], "borrowing": {"limits": {"*": 8}}}
    result = standings(plan(*racks(6), *teams, *pods))
    assert (result.count("guaranteed"), result.count("borrowing")) == (1, most - 1)


@pytest.mark.parametrize(("importer", "queues", "naming"), DEPARTMENT.values(), ids=DEPARTMENT)
def test_a_queue_lists_the_namespaces_given_or_else_its_namesake(importer, queues, naming):
    teams, specs, notes = imported(importer, *queues)
    assert (specs["a"]["namespaces"], "give --namespace" in notes) == (["a"], True)
    with pytest.raises(BadInput, match="'c' is not a queue of namespace a"):
        plan(node("n"), *teams, pod("p", 8, namespace="a", **naming("c")))
    assert imported(importer, *queues, namespaces=["x", "y"])[1]["a"]["namespaces"] == ["x", "y"]


def test_kais_absent_unlimited_and_fractional_amounts():
    _, specs, notes = imported(
        import_kai, kai("absent"), kai("any", quota=-1, limit=-1), kai("half", quota=2.5, limit=4)
    )
    assert [(each.get("guarantees"), each.get("borrowing")) for each in specs.values()] == [
        (None, {"limits": {"*": 0}}),
        (None, None),
        ([{"gpus": 2}], {"limits": {"*": 2}}),
    ]
    assert all(words in notes for words in ("allows no GPU", "an unlimited quota", "rounded down"))


def test_volcanos_guarantee_is_never_lent():
    teams, _, _ = imported(import_volcano, volcano("a", deserved={GPU: 16}, guarantee={"resource": {GPU: 8}}))
    assert standings(plan(*racks(2), *teams, pod("p", 8), pod("q", 8))) == ["borrowing", None]


def test_volcanos_hierarchy_node_groups_and_namespace_queues():
    rules = {f"{kind}DuringSchedulingIgnoredDuringExecution": ["fast"] for kind in ("required", "preferred")}
    prod = volcano("prod", deserved={GPU: 8}, affinity={"nodeGroupAffinity": rules}, reclaimable=False)
    prod["metadata"]["annotations"] = {"volcano.sh/hierarchy": "root/eng/prod", "volcano.sh/hierarchy-weights": "1/2/8"}
    local = item(VOLCANO, "NamespaceQueue", "a/train", parent="cluster/prod", deserved={GPU: 8})
    teams, specs, notes = imported(import_volcano, prod, local)
    assert specs["root-eng"] == {"borrowing": {"weight": 2}}
    assert specs["prod"] == {"parent": "root-eng", "borrowing": {"weight": 8}}
    assert all(words in notes for words in ("reclaimable", "preference"))
    job = pod("p", 8, namespace="a", annotations={"scheduling.volcano.sh/queue-name": "namespace/train"})
    planned = plan(node("a"), node("z", labels={"volcano.sh/nodegroup-name": "fast"}), *teams, job)["p"]
    assert (planned.node, planned.guaranteed) == ("z", True)


@pytest.mark.parametrize(
    ("importer", "items", "message"),
    [
        (import_kueue, FLAVORS, "give the output of `kubectl get clusterqueues"),
        (import_kai, [volcano("a")], "use `berth import volcano`"),
        (import_kai, [kai("a", "b"), kai("b", "a")], "a -> b -> a is a cycle"),
        (import_kueue, [cluster_queue("q"), item(KUEUE, "Cohort", "c", parentName="c")], "c -> c is a cycle"),
        (import_kai, [kai("a"), kai("a", quota=1)], "Queue 'a': it is here twice"),
        (import_kai, [kai("A b")], "'A b' is not a name"),
        (import_kai, [kai("a", quota=-2)], "0 or more, or -1"),
        (import_volcano, [volcano("a", deservd={})], "did you mean 'deserved'?"),
        (import_volcano, [volcano("a", deserved={GPU: "-1"})], "Queue 'a': nvidia.com/gpu: '-1' is not a quantity"),
        (import_kueue, [cluster_queue("q", quota("any", "lots"))], "ClusterQueue 'q': flavor 'any'"),
    ],
)
def test_bad_input_is_refused_with_its_place(importer, items, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        imported(importer, *items)


def test_the_guide_shows_the_real_import():
    done = berth("import", "kueue", ROOT / "examples/kueue.yaml")
    guide = (ROOT / "docs/guides/from-kueue.md").read_text()
    assert done.returncode == 0
    assert done.stdout.split("---\n")[1] in guide
    assert done.stderr.splitlines()[0] in guide
    assert len(list(yaml.safe_load_all(done.stdout))) == 3
