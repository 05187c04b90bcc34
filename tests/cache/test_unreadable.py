"""While a kind of workload cannot be read, its pods wait or run on, and everything else is scheduled."""

import msgspec
import pytest

from berth.cache.cluster import Cluster
from berth.model.gang_digest import nameless
from berth.translate.objects import names
from berth.translate.status import packed_cells
from berth.translate.workloads.compat.coscheduling import PodGroup
from berth.translate.workloads.operators.kubeflow import PyTorchJob
from berth.translate.workloads.operators.ray import RayCluster
from tests.build import cell, pod, team
from tests.operators import kubeflow_pod, pytorch, ray, ray_pod
from tests.world import World, fleet

CAUSE = "the conversion webhook is down"


def torch(**options):
    owner = pytorch("w", 1, **options)
    return [owner, kubeflow_pod(owner, "Master"), kubeflow_pod(owner, "Worker")]


def elastic():
    return torch(elasticPolicy={"minReplicas": 2, "maxReplicas": 4})


def ray_cluster():
    owner = ray("w", 2)
    return [owner, ray_pod(owner), ray_pod(owner, 0), ray_pod(owner, 1)]


def grouped():
    group = {"kind": "PodGroup", "metadata": {"name": "w"}, "spec": {"minMember": 2}}
    return [group, *(pod(f"w-{n}", 8, labels={"scheduling.x-k8s.io/pod-group": "w"}) for n in range(2))]


def own(world):
    return [info for name, info in world.cluster.pods.by_uid.items() if name.startswith("w-")]


def cut_off(world, kind, cause=CAUSE):
    world.cluster.pods.set_unreadable(kind, cause)
    world.decide()


def restart_without(world, kind):
    """Returns what the new scheduler could not list."""
    for name in world.cluster.tenants.items:
        world.objects["VirtualCluster", name]["status"] = msgspec.to_builtins(world.cluster.tenants.status(name))
    hidden = world.objects.pop((kind.KIND, "w"))
    world.cluster = Cluster(world.settings)
    world.cluster.pods.set_unreadable(kind, CAUSE)
    world.apply(*sorted(world.objects.values(), key=lambda each: each["kind"] == "Pod"))
    return hidden


def recover(world, kind, *hidden):
    for each in hidden:
        world.store(each)
    cut_off(world, kind, None)


@pytest.mark.parametrize(("kind", "made"), [(PyTorchJob, torch), (RayCluster, ray_cluster), (PodGroup, grouped)])
def test_its_pods_wait_and_say_why_while_others_start(kind, made):
    world, (_, *pods) = World(*fleet(3)), made()
    cut_off(world, kind)
    world.apply(*pods)
    world.submit("other", 1, 8)
    assert world.runs("other")
    assert {str(world.cluster.engine.why(info.gang)) for info in own(world)} == {
        f"The gang's terms come from {kind.KIND} w, which Berth cannot read: {CAUSE}"
    }


def test_a_copy_from_before_the_outage_starts_nothing():
    owner, *pods = torch()
    world = World(*fleet(2), owner)
    cut_off(world, PyTorchJob)
    world.apply(*pods)
    assert not any(world.nodes(None))
    recover(world, PyTorchJob)
    assert all(world.nodes(None))


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize("rival", [{"namespace": "owner"}, {"priority": 9}])
def test_its_gangs_are_evicted_only_once_it_can_be_read_and_then_whole(restarted, rival):
    world = World(*fleet(2), *([team("owner", cell(16))] if "namespace" in rival else []), *torch())
    hidden = [restart_without(world, PyTorchJob)] if restarted else []
    cut_off(world, PyTorchJob)
    world.submit("rival", 1, 8, **rival)
    world.wait(3600)
    assert (world.evictions, world.runs("rival")) == ([], False)
    recover(world, PyTorchJob, *hidden)
    assert [(each.gang, len(each.uids)) for each in world.evictions] == [("pytorchjob/default/w/w", 2)]


def test_an_owner_evicts_another_borrower_instead():
    world = World(*fleet(3), team("owner", cell(24)))
    world.submit("older", 1, 8)
    world.wait(36_000)
    world.apply(*torch())
    cut_off(world, PyTorchJob)
    world.submit("rival", 1, 8, namespace="owner")
    assert world.victims() == ["older"]


def test_one_bad_object_does_not_keep_an_owner_from_its_cells():
    world = World(*fleet(2), team("owner", cell(16)), *torch())
    cut_off(world, (PyTorchJob, "default", "w"))
    world.submit("rival", 2, 8, namespace="owner")
    assert world.victims() == ["w"]


def test_neither_a_lost_member_nor_max_runtime_ends_its_gang_meanwhile():
    world = World(*fleet(2), *torch(pod_options={"max_runtime": "2h"}))
    cut_off(world, PyTorchJob)
    world.delete("Pod", "w-worker-0")
    for _ in range(3):
        world.wait(3600)
    assert world.evictions == []
    recover(world, PyTorchJob)
    assert world.victims() == ["w"]


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.parametrize(("kind", "made"), [(PyTorchJob, torch), (RayCluster, ray_cluster), (PyTorchJob, elastic)])
def test_a_gang_in_a_packed_status_keeps_its_cell_through_a_restart(kind, made, recorded, monkeypatch):
    monkeypatch.setattr(packed_cells, "PLAIN_BYTES", 10)
    owner, *pods = made()
    world = World(*fleet(5), team("default", cell(16)))
    world.apply(owner, *pods)
    world.submit("borrower", 2, 8)
    world.objects["Pod", "borrower-0"]["status"]["conditions"][0]["lastTransitionTime"] = world.stamp(-100)
    for each in () if recorded else pods:  # As the first release bound them.
        del each["metadata"]["annotations"][names.TERMS]
    before = world.cluster.tenants.status("default")
    hidden = restart_without(world, kind)
    assert (world.cluster.tenants.status("default"), world.guaranteed("borrower")) == (before, False)
    recover(world, kind, hidden)
    assert (world.cluster.tenants.status("default"), world.evictions) == (before, [])


@pytest.mark.parametrize(("kind", "made"), [(PyTorchJob, torch), (RayCluster, ray_cluster)])
def test_a_guaranteed_gang_keeps_its_cell_through_a_restart(kind, made):
    world = World(*fleet(4), team("default", cell(16)), *made())
    world.submit("borrower", 2, 8)
    before = world.cluster.tenants.status("default")
    assert [each.gangs for each in before.cells] == [[nameless(f"{kind.KIND.lower()}/default/w/w")]]
    hidden = restart_without(world, kind)
    assert world.cluster.tenants.status("default") == before
    recover(world, kind, hidden)
    assert (world.cluster.tenants.status("default"), world.evictions) == (before, [])
