"""Which evictions a disruption budget refuses: as the real API server answers, and as `berth plan` works it out."""

import json

import pytest

from berth.cache.cluster import Cluster
from berth.model.errors import BadInput
from berth.plan.planner import make_plan
from berth.translate.objects.core import Pod, PodDisruptionBudget
from berth.translate.objects.decode import from_document
from berth.translate.objects.settings import Settings
from tests.build import loaded, node, pod

READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
UNREADY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "False"}]}
PENDING = {"phase": "Pending"}
ALWAYS = {"unhealthyPodEvictionPolicy": "AlwaysAllow"}

# The pods' statuses, the budgets' specs, and whether the first pod can be evicted.
CASES = {
    "spare": ([READY, READY], [{"minAvailable": 1}], True),
    "needed": ([READY, READY], [{"minAvailable": 2}], False),
    "peer-unready": ([READY, UNREADY], [{"minAvailable": 1}], False),
    "peer-pending": ([READY, PENDING], [{"minAvailable": 1}], False),
    "unready-in-a-healthy-budget": ([UNREADY, READY], [{"minAvailable": 1}], True),
    "unready-in-a-broken-budget": ([UNREADY, READY], [{"minAvailable": 2}], False),
    "unready-with-none-desired": ([UNREADY], [{"minAvailable": 0}], False),
    "unready-always-allowed": ([UNREADY, READY], [{"minAvailable": 2, **ALWAYS}], True),
    "ready-though-always-allowed": ([READY, READY], [{"minAvailable": 2, **ALWAYS}], False),
    "pending": ([PENDING], [{"minAvailable": 1}], True),
    "two-budgets": ([READY, READY], [{"minAvailable": 1}] * 2, False),
    "unready-under-two-budgets": ([UNREADY, READY], [{"minAvailable": 1, **ALWAYS}] * 2, False),
    "pending-under-two-budgets": ([PENDING], [{"minAvailable": 1}] * 2, True),
    "no-owner-to-give-a-scale": ([READY, READY], [{"maxUnavailable": 1}], False),
    "no-limit": ([READY], [{}], False),
}


def budget(name, app, spec, **fields):
    spec = {"selector": {"matchLabels": {"app": app}}, **spec}
    return {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": name}, "spec": spec} | fields


def member(name, app, status, **metadata):
    manifest = pod(name, 1, on="n", labels={"app": app}) | {"status": status}
    manifest["metadata"] |= metadata
    return manifest


def evicted(*manifests):
    """For a pod that needs the GPUs of all the others."""
    gpus = sum(each["kind"] == "Pod" and each["spec"]["nodeName"] == "n" for each in manifests)
    plan = make_plan(loaded(node("n", gpus), *manifests, pod("urgent", gpus, spec={"priority": 1})))
    return [each["name"] for each in plan.evictions]


def elsewhere(manifest):
    manifest["spec"]["nodeName"] = "other"
    return manifest


def test_the_cache_allows_just_what_the_api_server_does(cluster):
    for case, (statuses, specs, _) in CASES.items():
        for n, status in enumerate(statuses):
            # With no node, no kubelet changes its status.
            cluster.apply(pod(f"{case}-{n}", labels={"app": case}))
            cluster.kubectl("patch", "pod", f"{case}-{n}", "--subresource=status", "-p", json.dumps({"status": status}))
        cluster.apply(*(budget(f"{case}-{n}", case, spec) for n, spec in enumerate(specs)))

    def counted(item):
        healthy = CASES[item["spec"]["selector"]["matchLabels"]["app"]][0].count(READY)
        return item["status"].get("observedGeneration") and item["status"]["currentHealthy"] == healthy

    cluster.wait(lambda: all(map(counted, cluster.get("pdb"))))
    cache = Cluster(Settings())
    for item in cluster.get("pdb"):
        cache.put(from_document(item, PodDisruptionBudget))
    by_cache, by_server = {}, {}
    for case in CASES:
        by_cache[case] = cache.budgets.allow([from_document(cluster.get("pod", f"{case}-0"), Pod)])
        trial = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": f"{case}-0"}})
        path = f"/api/v1/namespaces/{cluster.namespace}/pods/{case}-0/eviction?dryRun=All"
        by_server[case] = cluster.try_kubectl("create", "--raw", path, "-f", "-", stdin=trial).returncode == 0
    assert by_cache == by_server == {case: allowed for case, (_, _, allowed) in CASES.items()}


@pytest.mark.parametrize("case", CASES)
def test_a_plan_from_files_works_out_the_same(case):
    statuses, specs, allowed = CASES[case]
    victim, *peers = (member(f"p{n}", case, status, uid=f"uid-{n}") for n, status in enumerate(statuses))
    budgets = (budget(f"b{n}", case, spec) for n, spec in enumerate(specs))
    assert evicted(victim, *map(elsewhere, peers), *budgets) == ["p0"] * allowed


@pytest.mark.parametrize(
    ("status", "allowed"),
    [
        ({"observedGeneration": 2}, True),
        ({"observedGeneration": 1}, False),
        ({"observedGeneration": 2, "disruptedPods": {f"p{n}": "2027-01-01T00:00:00Z" for n in range(2001)}}, False),
    ],
    ids=["current", "stale", "too many unconfirmed"],
)
def test_a_status_counts_only_once_the_controller_has_caught_up(status, allowed):
    stored = budget("b", "x", {"minAvailable": 0}, status={"disruptionsAllowed": 1, **status})
    stored["metadata"]["generation"] = 2
    assert evicted(member("p", "x", READY), stored) == ["p"] * allowed


@pytest.mark.parametrize(
    ("kind", "replicas", "allowed"),
    [("StatefulSet", 2, True), ("StatefulSet", 3, False), ("StatefulSet", None, True), ("Job", None, False)],
    ids=["all there", "one missing", "owner not in the input", "owner without a scale"],
)
def test_max_unavailable_counts_from_the_owners_scale(kind, replicas, allowed):
    owners = [{"apiVersion": "batch/v1" if kind == "Job" else "apps/v1", "kind": kind, "name": "set"}]
    victim, peer = (member(f"set-{n}", "x", READY, ownerReferences=owners) for n in range(2))
    spec = {"replicas": replicas, "template": {"spec": pod("")["spec"]}}
    workloads = [{"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": "set"}, "spec": spec}] * bool(replicas)
    assert evicted(victim, elsewhere(peer), *workloads, budget("b", "x", {"maxUnavailable": 1})) == ["set-0"] * allowed


def test_an_unready_victim_leaves_the_budget_to_a_ready_one():
    pods = member("unready", "x", UNREADY), member("ready", "x", READY), elsewhere(member("peer", "x", READY))
    assert sorted(evicted(*pods, budget("b", "x", {"minAvailable": 1}))) == ["ready", "unready"]


def test_an_assignment_follows_its_pods_readiness_and_its_budgets_health():
    cache = Cluster(Settings())

    def charged(manifest, kind):
        cache.put(from_document(manifest, kind))
        return (assignment := cache.pods.assignment("p")) and assignment.budgets

    healthy, broken = ({"disruptionsAllowed": 0, "currentHealthy": n, "desiredHealthy": 1} for n in (1, 0))
    charged(budget("b", "x", {}, status=healthy), PodDisruptionBudget)
    assert charged(member("p", "x", PENDING, uid="p"), Pod) == ()
    assert charged(member("p", "x", READY, uid="p"), Pod) == ("default/b",)
    assert charged(member("p", "x", UNREADY, uid="p"), Pod) == ()
    assert charged(budget("b", "x", {}, status=broken), PodDisruptionBudget) == ("default/b",)


@pytest.mark.parametrize(
    ("spec", "message"),
    [({"minAvailable": "half"}, "like 2 or 50%"), ({"unhealthyPodEvictionPolicy": "AlwaysAlow"}, "'AlwaysAllow'")],
)
def test_a_bad_budget_is_explained(spec, message):
    with pytest.raises(BadInput, match=message):
        loaded(budget("b", "x", spec))
