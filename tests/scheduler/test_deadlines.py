"""`activeDeadlineSeconds` counts from a workload's first start, however often Berth requeues it."""

import asyncio
import time

import pytest

from berth.scheduler.restarts.requeue import Requeuer
from berth.translate.objects import names
from berth.translate.objects.core import seconds
from tests.build import job, pod
from tests.live import bound
from tests.operators import holds, jobset, mpi, pytorch, ray, ray_job
from tests.operators.manifests import workload
from tests.scheduler.test_comeback import ONE_NODE, anew, events
from tests.world import World

LIMIT = {"activeDeadlineSeconds": 100}
EXPIRED = {"activeDeadlineSeconds": 1}


def merge(document, patch):
    for key, value in patch.items():
        if value is None:
            document.pop(key, None)
        elif isinstance(value, dict):
            merge(document.setdefault(key, {}), value)
        else:
            document[key] = value


class Workloads:
    """A workload and its parts, the last of which has the deadline. This plays their API server and controller."""

    def __init__(self, monkeypatch, *manifests):
        self.world, self.outer, self.timed = World(*manifests), manifests[0], manifests[-1]
        self.requeuer = Requeuer(self, self.world.cluster)
        monkeypatch.setattr(time, "time", lambda: self.world.now)
        self.start()

    async def request(self, method, path, body, **_):
        plural, name = path.split("/")[-2:]
        for (kind, its), each in self.world.objects.items():
            if (f"{kind.lower()}s", its) == (plural, name):
                self.edit(each, body)

    def edit(self, manifest, patch):
        merge(manifest, patch)
        self.world.store(manifest)

    def start(self, **status):
        resumed = {"type": "Suspended", "status": "False", "lastTransitionTime": self.world.stamp()}
        self.edit(self.timed, {"status": {"startTime": self.world.stamp(), "conditions": [resumed], **status}})

    def typed(self):
        everything = self.world.cluster.pods.owners.workloads.values()
        return next(each for each in everything if self.outer["kind"] == each.KIND)

    def requeue(self):
        assert asyncio.run(self.requeuer.suspend(self.typed(), names.REQUEUED_FOR, "rival"))
        asyncio.run(self.requeuer.resume(self.typed()))
        self.start()

    def wait(self, length):
        self.world.now += length
        asyncio.run(self.requeuer.resume_due())


def part_of(owner, manifest):
    name = owner["metadata"]["name"]
    manifest["metadata"]["ownerReferences"] = [{"kind": owner["kind"], "name": name, "uid": name}]
    return manifest


def timed_job():
    return job("j", 1, job_spec=LIMIT)


def with_a_job(owner):
    return [owner, part_of(owner, timed_job())]


def in_a_trainjob():
    owner = workload("TrainJob", "t", {})
    return [owner, *with_a_job(part_of(owner, jobset("s", 1, 1)))]


def running_ray_job():
    return [ray_job(ray("r", 1), **LIMIT) | {"status": {"jobDeploymentStatus": "Running"}}]


@pytest.mark.parametrize(
    ("made", "is_ended"),
    [
        (lambda: [timed_job()], lambda spec: spec.items() >= EXPIRED.items()),
        (lambda: with_a_job(jobset("s", 1, 1)), lambda spec: spec.items() >= EXPIRED.items()),
        (lambda: with_a_job(mpi("m", 1, runPolicy=dict(LIMIT))), lambda spec: spec.items() >= EXPIRED.items()),
        (in_a_trainjob, lambda spec: spec.items() >= EXPIRED.items()),
        (running_ray_job, lambda spec: spec.items() >= EXPIRED.items()),
        (lambda: [pytorch("p", 1, runPolicy=dict(LIMIT))], lambda spec: spec["runPolicy"].items() >= EXPIRED.items()),
        (lambda: [workload("TrainJob", "t", dict(LIMIT))], lambda spec: spec == {**LIMIT, "suspend": True}),
    ],
    ids=["Job", "JobSet", "MPIJob", "TrainJob's-Job", "RayJob", "PyTorchJob", "TrainJob"],
)
def test_it_ends_on_time_after_two_requeues(monkeypatch, made, is_ended):
    workloads = Workloads(monkeypatch, *made())
    for _ in range(2):
        workloads.wait(40)
        workloads.requeue()
    workloads.wait(19)
    assert not is_ended(workloads.timed["spec"])
    workloads.wait(1)
    assert is_ended(workloads.timed["spec"])


def extend(workloads):
    workloads.edit(workloads.timed, {"spec": {"activeDeadlineSeconds": 200}})


def pause(workloads):
    workloads.edit(workloads.timed, {"spec": {"suspend": True}})
    workloads.wait(0)
    workloads.edit(workloads.timed, {"spec": {"suspend": False}})


def copy(workloads):
    workloads.edit(workloads.timed, {"metadata": {"creationTimestamp": workloads.world.stamp()}})


def retry(workloads):
    workloads.start(failed=1)


@pytest.mark.parametrize("change", [extend, pause, copy, retry])
def test_what_gives_more_time_without_berth_still_does(monkeypatch, change):
    workloads = Workloads(monkeypatch, *running_ray_job())
    workloads.wait(40)
    workloads.requeue()
    change(workloads)
    workloads.wait(70)
    assert workloads.timed["spec"]["activeDeadlineSeconds"] > 1


def test_the_job_controller_fails_a_requeued_job_at_its_first_deadline(cluster):
    cluster.start_berth(ONE_NODE)
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 9}
    cluster.apply(urgent, job("train", 2, 4, job_spec={"activeDeadlineSeconds": 3600}))
    anew(cluster, "train", 2)
    first = seconds(cluster.get("job", "train")["status"]["startTime"])
    cluster.wait(lambda: time.time() > first + 4)
    cluster.apply(pod("rival", 8, spec={"priorityClassName": "urgent"}))
    cluster.wait(lambda: bound(cluster, "rival"))
    cluster.wait(lambda: seconds(cluster.get("job", "train")["status"].get("startTime")) > first)
    assert cluster.get("job", "train")["spec"]["activeDeadlineSeconds"] == 3600
    # This is up at once when counted from the first start, and not yet from the second.
    limit = int(time.time() - first) + 1
    cluster.kubectl("patch", "job", "train", "-p", f'{{"spec": {{"activeDeadlineSeconds": {limit}}}}}')
    cluster.wait(lambda: holds(cluster.get("job", "train"), "Failed"))
    why = f"Its activeDeadlineSeconds of {limit} have passed since it first started."
    cluster.wait(lambda: ("Job", why) in events(cluster, "DeadlineExceeded"))
