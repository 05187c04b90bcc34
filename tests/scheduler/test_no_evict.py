"""With --no-evict, no path deletes a pod, or has a controller do so."""

import asyncio

import pytest

from berth.scheduler.restarts.requeue import Requeuer
from berth.scheduler.stranded_pods import StrandedPodDeleter
from berth.translate.objects import names
from tests.build import pod
from tests.scheduler.test_losses import Scheduler, indexed_job, job_pod, owned, torch
from tests.world import _typed


@pytest.mark.parametrize("evicts", [True, False])
@pytest.mark.parametrize("made", [indexed_job, lambda: torch("Never")], ids=["restart-gang", "fatal-loss"])
def test_a_drained_member_takes_no_other_with_it(made, evicts):
    manifests = made()[0]
    scheduler = Scheduler(*manifests, evicts=evicts)
    scheduler.delete(manifests[-1]["metadata"]["name"], drained=True)
    scheduler.run()
    assert bool(scheduler.stopped) == evicts


def test_a_gang_that_would_restart_together_gets_its_replacement_instead():
    owner, *pods = indexed_job()[0]
    world = Scheduler(owner, *pods, evicts=False).world
    world.wait(60)
    world.delete("Pod", "w-3")
    world.apply(owned(owner, [job_pod(owner, 3)])[1])
    assert all(world.nodes(None))
    assert "under --no-evict" in world.objects["Pod", "w-3"]["metadata"]["annotations"][names.IGNORED]


def test_nothing_is_suspended_for_a_quota_or_ended_or_cleared_away():
    scheduler = Scheduler(*indexed_job()[0], evicts=False)
    cluster = scheduler.world.cluster
    requeuer, (job,) = Requeuer(scheduler, cluster), cluster.pods.owners.workloads.values()

    async def everything():
        await requeuer.suspend(job, names.WAITS_FOR_QUOTA, "")
        await requeuer.end_workload(job, "")
        await requeuer.delete(cluster.pods.by_uid["w-0"].pod)

    asyncio.run(everything())
    assert scheduler.writes == []


@pytest.mark.parametrize("evicts", [True, False])
def test_a_stranded_pod_is_only_told(evicts):
    scheduler = Scheduler(pod("other"), evicts=evicts, gke_gate=True)
    term = {
        "matchFields": [{"key": "metadata.name", "operator": "In", "values": ["gone"]}],
        "matchExpressions": [{"key": names.PINNED, "operator": "NotIn", "values": ["gate-a"]}],
    }
    affinity = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}
    pinned = pod("p", spec={"schedulerName": "default-scheduler", "affinity": affinity})
    pinned["metadata"]["uid"] = "p"
    scheduler.world.cluster.put(_typed(pinned))
    asyncio.run(StrandedPodDeleter(scheduler, scheduler.world.cluster).clear())
    assert [(method, name) for method, name, _ in scheduler.writes] == [("POST", "events"), *[("DELETE", "p")] * evicts]
