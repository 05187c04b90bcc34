"""Nobody is evicted for a gang that cannot then be bound. A borrowing Job fills two nodes that have an owner."""

import asyncio
import json

import pytest

from berth.sandbox.nvl72 import device_classes, tray
from berth.scheduler.backoff import Backoff
from berth.scheduler.binder import Binder
from tests.agents import IN_POOL, POOL, agent_node
from tests.build import cell, job, pod, team
from tests.live import bound, reason_of, virtual_cluster
from tests.scheduler.test_storage import provision, selections, shown
from tests.volumes import SELECTED_NODE, claim, mounting, scratch, storage_class
from tests.world import World, fleet


@pytest.fixture
def borrowers(cluster):
    """Gives those of the Job's first pods that still run. The test's own namespace is the owner."""
    guest = cluster.new_namespace()
    cluster.apply(*agent_node("a"), *agent_node("b"))
    cluster.apply(virtual_cluster("owner", cluster.namespace, cell(8, "node", 2, nodeSelector=POOL)))
    cluster.start_webhook()
    cluster.start_berth()
    cluster.apply(job("sweep", 2, 8, namespace=guest, spec=IN_POOL))

    def running():
        metas = (each["metadata"] for each in bound(cluster, namespace=guest))
        return {meta["uid"] for meta in metas if "deletionTimestamp" not in meta}

    first = cluster.wait(lambda: len(found := running()) == 2 and found)
    return lambda: first & running()


def limit_claims(cluster, most):
    hard = {"count/resourceclaims.resource.k8s.io": str(most)}
    cluster.apply({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "claims"}, "spec": {"hard": hard}})
    cluster.wait(lambda: cluster.get("resourcequota", "claims")["status"].get("hard") == hard)


def bar_binds(cluster, expression):
    """Admission allows only the binds for which the expression holds. Returns once a pod named `barred` is refused."""
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods/binding"]}
    specs = {
        "ValidatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [rule]},
            "validations": [{"expression": f"object.metadata.name != 'barred' && ({expression})"}],
        },
        "ValidatingAdmissionPolicyBinding": {"policyName": "bar", "validationActions": ["Deny"]},
    }
    common = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": "bar"}}
    cluster.apply(*(common | {"kind": kind, "spec": spec} for kind, spec in specs.items()))
    trial = json.dumps({"metadata": {"name": "barred"}, "target": {"name": "a"}})
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/barred/binding?dryRun=All"
    cluster.wait(lambda: "denied" in cluster.try_kubectl("create", "--raw", path, "-f", "-", stdin=trial).stderr)


def evictions(cluster):
    return cluster.berth_log().count("It was borrowing")


def test_nobody_is_evicted_until_a_quota_has_room_for_every_claim(cluster, borrowers):
    limit_claims(cluster, 1)
    cluster.apply(job("own", 2, 8, spec=IN_POOL))
    assert "exceeded quota" in shown(cluster, "BindRefused", 2)
    assert (len(borrowers()), evictions(cluster)) == (2, 0)

    limit_claims(cluster, 2)
    cluster.wait(lambda: len(bound(cluster)) == 2)
    assert (len(borrowers()), evictions(cluster)) == (0, 1)


def test_a_claim_that_was_never_allocated_goes_with_its_pod(cluster, borrowers):
    limit_claims(cluster, 1)
    cluster.apply(*(pod(f"own-{n}", 8, gang="own", gang_size=2, spec=IN_POOL) for n in range(2)))
    shown(cluster, "BindRefused", 2)
    assert [each["status"] for each in cluster.get("resourceclaims")] == [{}]
    cluster.kubectl("delete", "pods", "--all")
    cluster.wait(lambda: not cluster.get("resourceclaims"))


def test_nobody_is_evicted_for_a_pod_whose_bind_admission_refuses(cluster, borrowers):
    bar_binds(cluster, "true")
    cluster.apply(pod("barred", 8, spec=IN_POOL))
    assert "denied" in shown(cluster, "BindRefused", 1)
    assert (len(borrowers()), evictions(cluster)) == (2, 0)


def test_nobody_is_evicted_until_the_volume_is_provisioned(cluster, borrowers):
    cluster.apply(storage_class(), claim("data"), pod("own", 8, spec=IN_POOL | mounting("data")))
    selections(cluster, 1)
    cluster.kubectl("annotate", "pvc", "data", f"{SELECTED_NODE}-")
    shown(cluster, "ProvisioningFailed", 1)
    host = selections(cluster, 1)["data"]
    shown(cluster, "Provisioning", 1)
    assert (len(borrowers()), evictions(cluster)) == (2, 0)

    provision(cluster, "data", host)
    assert cluster.wait(lambda: bound(cluster))[0]["spec"]["nodeName"] == host
    assert evictions(cluster) == 1


def test_a_gang_whose_volumes_failed_evicts_again_only_once_they_are_provisioned(cluster):
    guest = cluster.new_namespace()
    cluster.apply(*agent_node("a"), *agent_node("b"), storage_class())
    cluster.apply(virtual_cluster("owner", cluster.namespace, cell(8, "node", 2, nodeSelector=POOL)))
    cluster.start_webhook()
    cluster.start_berth()
    cluster.apply(job("own", 2, 8, spec=IN_POOL | scratch()))
    selections(cluster, 2)
    cluster.kubectl("annotate", "pvc", "--all", f"{SELECTED_NODE}-")
    shown(cluster, "ProvisioningFailed", 2)
    cluster.apply(job("sweep", 2, 8, namespace=guest, spec=IN_POOL))
    cluster.wait(lambda: len(bound(cluster, namespace=guest)) == 2)
    selected = selections(cluster, 2)
    assert evictions(cluster) == 0

    for name, host in selected.items():
        provision(cluster, name, host)
    cluster.wait(lambda: len(bound(cluster)) == 2)
    assert evictions(cluster) == 1


def test_a_refusal_that_no_dry_run_shows_lets_the_victim_back(cluster, borrowers):
    bar_binds(cluster, "object.metadata.name != 'own' || request.dryRun")
    cluster.apply(pod("own", 8, spec=IN_POOL))
    cluster.wait(lambda: reason_of(cluster.get("pod", "own"))[0] == "BindRefused")
    cluster.wait(lambda: cluster.berth_log().count("/sweep on") == 2)
    assert "will try again in 60 s" in cluster.berth_log()
    assert evictions(cluster) == 1

    cluster.wait(lambda: len(bound(cluster, namespace=cluster.namespaces[-1])) == 2)  # Or its nodes would be free.
    cluster.stop_berth()
    cluster.start_berth()
    cluster.wait(lambda: "under an earlier leader" in reason_of(cluster.get("pod", "own"))[1])
    assert evictions(cluster) == 1


def test_the_wait_doubles_with_each_eviction_that_was_for_nothing():
    backoff, now, pauses = Backoff(), 0, []
    for _ in range(8):
        backoff.evicted_for("g", now)
        pauses.append(backoff.failed("g", now))
        assert backoff.failed("g", now) == backoff.failed("other", now) == 10
        now += pauses[-1]
    assert pauses == [60, 120, 240, 480, 960, 1920, 3600, 3600]
    backoff.evicted_for("g", now + 86400)
    assert (backoff.failed("g", now + 86400), "other" in backoff) == (60, False)


def test_a_node_that_goes_during_the_check_costs_the_gang_no_wait():
    world = World(*device_classes(), *tray("rack", "t"), *fleet(2), team("a", cell(8, "node")))
    world.submit("guest", 2, 8, namespace="other")
    world.submit("own", 1, 8, namespace="a")
    info, host = world.cluster.pods.by_uid["own-0"], world.cluster.engine.nominated_node("own-0")

    class Api:
        async def request(self, *_, **__):
            world.delete("Node", host)

    async def check():
        binder = Binder(Api(), world.cluster, asyncio.Event(), 1, 1)
        return await binder.may_evict_for(info.gang), info.gang in binder.backoff

    assert asyncio.run(check()) == (False, False)
