"""What the restarter writes when a pod ends, over a cluster in memory and an API that only records."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from berth.scheduler.restarts import ended_pods, stuck_pods
from berth.scheduler.restarts.requeue import Requeuer
from berth.scheduler.restarts.restarter import Restarter
from berth.translate.objects import names
from tests.build import job
from tests.operators import INDEX, from_template, jobset, jobset_pod, kubeflow_pod, lws, lws_pod, mpi, pytorch
from tests.operators.manifests import ray, ray_pod, template, workload
from tests.world import World, _typed, fleet

ELASTIC = {"elasticPolicy": {"minReplicas": 2, "maxReplicas": 4}}


class Scheduler:
    """A restarter, and the API server that it talks to."""

    term = None

    def __init__(self, *manifests, **settings):
        self.world, self.writes, self.tasks = World(*fleet(8), *manifests, **settings), [], []
        assert all(self.world.nodes(None))
        self.restarter = Restarter(self, self.world.cluster, lambda: True, self.tasks.append)

    async def request(self, method, path, body=None, params=None, **_):
        if method != "GET":
            self.writes.append((method, path.rpartition("/")[2], body))
            return b"{}"
        name, plural = params["fieldSelector"].partition("=")[2], path.rpartition("/")[2]
        found = [
            each for (kind, its), each in self.world.objects.items() if (f"{kind.lower()}s", its) == (plural, name)
        ]
        return json.dumps({"items": found}).encode()

    def delete(self, *pods, drained=False):
        for name in pods:
            pod = self.world.objects["Pod", name]
            pod["metadata"] |= {"deletionTimestamp": self.world.stamp(30), "deletionGracePeriodSeconds": 30}
            if drained:
                pod["status"]["conditions"].append({"type": names.DISRUPTION_TARGET, "status": "True"})
            self.world.cluster.put(_typed(pod))
            self.restarter.observe(_typed(pod), False)
        self.world.decide()

    def run(self, seconds=0.01, meanwhile=lambda: None):
        """This API never delays, so all that is due is written in the first turns of the event loop."""

        async def turns():
            for _ in range(100):
                await asyncio.sleep(0)

        async def main():
            self.restarter.review()
            running = [asyncio.create_task(each) for each in self.tasks]
            self.tasks.clear()
            await turns()
            meanwhile()
            await asyncio.sleep(seconds)
            await turns()
            for task in filter(asyncio.Task.done, running):
                task.result()

        asyncio.run(main())
        for each in self.tasks:
            each.close()

    @property
    def stopped(self):
        """The workloads that were suspended, and the pods that were deleted."""
        return {name for method, name, body in self.writes if method == "DELETE" or "spec" in body}


def owned(owner, pods):
    meta = owner["metadata"]
    reference = {"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": meta["name"], "uid": meta["name"]}
    for pod in (pods := list(pods)):
        pod["metadata"]["ownerReferences"] = [reference]
    return [owner, *pods]


def together(owner):
    owner["metadata"].setdefault("annotations", {})[names.RESTART] = "gang"
    return owner


def kubeflow(owner, first, key):
    pods = [kubeflow_pod(owner, first), *(kubeflow_pod(owner, "Worker", n) for n in range(4))]
    return owned(owner, pods), owner["spec"][key]["Worker"], "replicas", ["w-worker-3"]


def torch(restart, **spec):
    owner = pytorch("w", 4, restart=restart, pod_options={"spec": {"restartPolicy": restart}}, **spec)
    return kubeflow(owner if restart == "Never" else together(owner), "Master", "pytorchReplicaSpecs")


def ray_cluster(least):
    owner = together(ray("w", 4, least=least))
    pods = [ray_pod(owner), *(ray_pod(owner, n) for n in range(4))]
    return owned(owner, pods), owner["spec"]["workerGroupSpecs"][0], "replicas", ["w-g-0-0"]


def job_pod(owner, index):
    return from_template(f"w-{index}", owner["spec"]["template"], {INDEX: str(index)})


def indexed_job():
    owner = together(job("w", 4, 8))
    return owned(owner, (job_pod(owner, n) for n in range(4))), owner["spec"], "parallelism", ["w-3"]


def replica_set():
    spec = {"replicas": 4, "template": template(8, gang="g", gang_size=4, restart="gang")}
    owner = workload("Deployment", "w", spec) | {"kind": "ReplicaSet"}
    return owned(owner, (job_pod(owner, n) for n in range(4))), spec, "replicas", ["w-1"]


def serving():
    owner = together(lws("w", 4, 2))
    return owned(owner, (lws_pod(owner, g, n) for g in range(4) for n in range(2))), owner["spec"], "replicas", ["w-3"]


NEEDS_ALL = {
    "MPIJob": lambda: kubeflow(mpi("w", 4), "Launcher", "mpiReplicaSpecs"),
    "PyTorchJob": lambda: torch("OnFailure"),
    "elastic PyTorchJob that never restarts": lambda: torch("Never", **ELASTIC),
    "RayCluster": lambda: ray_cluster(None),
    "Job": indexed_job,
    "ReplicaSet": replica_set,
    "LeaderWorkerSet": serving,
}
KINDS = NEEDS_ALL | {
    "elastic PyTorchJob": lambda: torch("OnFailure", **ELASTIC),
    "Ray autoscaler": lambda: ray_cluster(2),
}


@pytest.mark.parametrize("edit_seen", ["first", "last"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_scale_down_restarts_nothing(kind, edit_seen):
    manifests, spec, field, pods = KINDS[kind]()
    scheduler = Scheduler(*manifests)
    spec[field], manifests[0]["metadata"]["generation"] = 3, 2
    if edit_seen == "first":
        scheduler.world.apply(manifests[0])
    scheduler.delete(*pods)
    scheduler.run(0.7 if edit_seen == "last" else 0.01, lambda: scheduler.world.apply(manifests[0]))
    assert not scheduler.stopped


@pytest.mark.parametrize("replaced", [False, True])
@pytest.mark.parametrize("kind", NEEDS_ALL)
def test_a_deleted_pod_that_the_spec_still_asks_for_is_a_loss(kind, replaced):
    manifests, _, _, (name,) = NEEDS_ALL[kind]()
    replacement = json.loads(json.dumps(next(each for each in manifests if each["metadata"]["name"] == name)))
    replacement["metadata"]["name"] = "new"
    scheduler = Scheduler(*manifests)
    scheduler.delete(name)
    if replaced:
        scheduler.world.wait(1)
        scheduler.world.apply(replacement)
    scheduler.run()
    assert scheduler.stopped


def test_a_drain_during_a_scale_down_is_a_loss():
    manifests, spec, field, pods = NEEDS_ALL["MPIJob"]()
    scheduler = Scheduler(*manifests)
    spec[field] = 3
    scheduler.world.apply(manifests[0])
    scheduler.delete(*pods)
    scheduler.delete("w-worker-0", drained=True)
    scheduler.run()
    assert scheduler.stopped == {"w"}


@pytest.mark.parametrize("seen_before", [True, False])
@pytest.mark.parametrize(("finished", "restarts"), [(0, True), (5, True), (-5, False)])
@pytest.mark.parametrize("kind", ["Job", "PyTorchJob", "MPIJob"])
def test_a_drained_member_that_exits_with_0_is_a_loss_unless_it_had_finished(kind, finished, restarts, seen_before):
    manifests, _, _, (name,) = NEEDS_ALL[kind]()
    scheduler = Scheduler(*manifests)
    scheduler.delete(name, drained=True)
    if not seen_before:
        scheduler.tasks.pop().close()
        scheduler.restarter = Restarter(scheduler, scheduler.world.cluster, lambda: True, scheduler.tasks.append)
    pod = scheduler.world.objects["Pod", name]
    state = {"terminated": {"exitCode": 0, "finishedAt": scheduler.world.stamp(finished)}}
    pod["status"] |= {"phase": "Succeeded", "containerStatuses": [{"state": state}]}
    scheduler.world.apply(pod)
    scheduler.restarter.observe(_typed(pod), False)
    scheduler.run()
    assert bool(scheduler.stopped) == restarts


@pytest.mark.parametrize(
    ("kind", "unreachable", "overdue", "evicts", "removed"),
    [
        ("PyTorchJob", True, 31, True, True),
        ("MPIJob", True, 31, True, True),
        ("PyTorchJob", True, 29, True, False),
        ("PyTorchJob", False, 3600, True, False),
        ("PyTorchJob", True, 3600, False, False),
        ("LeaderWorkerSet", True, 3600, True, False),
    ],
)
def test_a_kubeflow_pod_on_a_lost_node_makes_way(kind, unreachable, overdue, evicts, removed, monkeypatch):
    manifests, _, _, (name,) = NEEDS_ALL[kind]()
    scheduler = Scheduler(*manifests, evicts=evicts)
    world = scheduler.world
    node = world.objects["Node", world.objects["Pod", name]["spec"]["nodeName"]]
    node["spec"] = {"taints": [{"key": "node.kubernetes.io/unreachable", "effect": "NoExecute"}] * unreachable}
    if kind != "LeaderWorkerSet":
        manifests[0]["spec"].setdefault("runPolicy", {})["suspend"] = True
    world.apply(node, manifests[0])
    scheduler.delete(name, drained=True)
    monkeypatch.setattr(stuck_pods, "time", SimpleNamespace(time=lambda: world.now + 30 + overdue))
    scheduler.run()
    forced = [pod for _, pod, body in scheduler.writes if body.get("gracePeriodSeconds") == 0]
    assert forced == [name] * removed


def test_a_deleted_worker_whose_place_an_optional_one_takes_is_no_loss():
    manifests, _, _, pods = ray_cluster(2)
    scheduler = Scheduler(*manifests)
    scheduler.delete(*pods)
    scheduler.run()
    assert not scheduler.stopped


def test_a_gang_that_has_shrunk_grows_again_without_a_restart():
    manifests, spec, field, pods = indexed_job()
    scheduler = Scheduler(*manifests)
    world, spec[field] = scheduler.world, 3
    world.apply(manifests[0])
    scheduler.delete(*pods)
    scheduler.run()
    for _, name, patch in scheduler.writes:
        world.objects["Pod", name]["metadata"]["annotations"] |= patch["metadata"]["annotations"]
    world.apply(*world.pods())
    world.delete("Pod", *pods)
    world.wait(60)
    spec[field] = 4
    world.apply(*owned(manifests[0], [job_pod(manifests[0], 3)]))
    assert all(world.nodes(None))


def test_the_pod_by_which_a_gang_has_grown_is_needed_like_the_others():
    manifests, spec, field, _ = indexed_job()
    scheduler = Scheduler(*manifests)
    spec[field] = spec["completions"] = 5
    scheduler.world.apply(*owned(manifests[0], [job_pod(manifests[0], 4)]))
    scheduler.delete("w-4")
    scheduler.run()
    assert scheduler.stopped


def no_retries(completions):
    owner = jobset("s", 1, 4)
    spec = owner["spec"]["replicatedJobs"][0]["template"]["spec"]
    spec |= {"completions": completions, "backoffLimit": 0, "completionMode": "Indexed"}
    child = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "s-w-0"}, "spec": spec}
    return Scheduler(owner, *owned(child, (jobset_pod(owner, 0, n) for n in range(4))))


def test_a_drained_pod_of_a_sweep_is_excused_alone():
    sweep, gang = no_retries(12), no_retries(4)
    for scheduler in (sweep, gang):
        scheduler.delete("s-w-0-1", drained=True)
        scheduler.run()
    ((_, name, patch),) = sweep.writes
    assert name == "s-w-0-1"
    assert "$deleteFromPrimitiveList/finalizers" in patch["metadata"]
    assert gang.stopped == {"s"}


@pytest.mark.parametrize(("completions", "stopped"), [(12, set()), (4, {"s"})])
def test_a_jobset_is_requeued_for_one_reclaimed_pod_only_if_that_is_in_a_gang(completions, stopped):
    scheduler = no_retries(completions)
    cluster = scheduler.world.cluster
    asyncio.run(Requeuer(scheduler, cluster).requeue([cluster.pods.by_uid["s-w-0-1"].pod], "winner"))
    assert scheduler.stopped == stopped


def test_a_new_leader_matches_a_workload_once_for_all_its_failed_pods(monkeypatch):
    owner = together(jobset("s", 1, 50, gpus=0))
    pods = [jobset_pod(owner, 0, n, nodeName="a0-0") | {"status": {"phase": "Failed"}} for n in range(50)]
    scheduler, matched, match = Scheduler(owner, *pods), [], ended_pods.match_pods
    monkeypatch.setattr(ended_pods, "match_pods", lambda *args: matched.append(args) or match(*args))
    for pod in pods:
        scheduler.restarter.observe(_typed(pod), False)
    scheduler.restarter.review()
    (one_gang,) = scheduler.tasks
    one_gang.close()
    assert len(matched) == 1


def job_with_pods(name, pods, **options):
    owner = job(name, pods, 8, **options)
    reference = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name}
    made = [from_template(f"{name}-{n}", owner["spec"]["template"], {INDEX: str(n)}) for n in range(pods)]
    for each in made:
        each["metadata"]["ownerReferences"] = [reference]
    return owner, *made


@pytest.mark.parametrize(("completions", "stopped"), [(1, {"j"}), (40, set())])
def test_max_runtime_ends_a_job_with_its_last_pod_but_not_a_sweep(completions, stopped):
    scheduler = Scheduler(*job_with_pods("j", 1, indexed=False, job_spec={"completions": completions}))
    cluster = scheduler.world.cluster
    asyncio.run(Requeuer(scheduler, cluster).end([cluster.pods.by_uid["j-0"].pod], "Time is up."))
    assert scheduler.stopped == stopped


@pytest.mark.parametrize(("code", "restarts"), [(42, True), (1, False)])
def test_a_gang_does_not_restart_for_a_failure_that_is_to_fail_its_job(code, restarts):
    policy = {"rules": [{"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": [42]}}]}
    spec = {"backoffLimit": 2, "podFailurePolicy": policy}
    scheduler = Scheduler(*job_with_pods("j", 2, restart="gang", job_spec=spec))
    failed = scheduler.world.objects["Pod", "j-0"]
    statuses = [{"name": "main", "state": {"terminated": {"exitCode": code}}}]
    failed["status"] |= {"phase": "Failed", "containerStatuses": statuses}
    scheduler.world.apply(failed)
    scheduler.restarter.observe(_typed(failed), False)
    scheduler.run()
    assert bool(scheduler.stopped) == restarts


def ended_by_agent(scheduler, name, reason):
    condition = {"type": names.ENDED_BY_AGENT, "status": "True", "reason": reason}
    scheduler.world.objects["Pod", name]["status"]["conditions"].append(condition)
    scheduler.delete(name, drained=reason != names.OVER_SHARE)
    scheduler.run()


AGENTS_REASONS = [(names.OVER_SHARE, True), (names.HOST_MEMORY, False), (names.DRIVER_UPGRADE, False)]


@pytest.mark.parametrize(("reason", "own_fault"), AGENTS_REASONS)
def test_of_the_agents_evictions_only_that_for_a_share_costs_a_gang_a_retry(reason, own_fault):
    scheduler = Scheduler(*job_with_pods("j", 2, restart="gang", job_spec={"backoffLimit": 2}))
    ended_by_agent(scheduler, "j-0", reason)
    assert scheduler.stopped
    assert (names.RESTARTS in json.dumps(scheduler.writes)) == own_fault


@pytest.mark.parametrize(("reason", "own_fault"), AGENTS_REASONS)
def test_a_workload_with_no_retries_is_not_requeued_for_exceeding_its_share(reason, own_fault):
    scheduler = Scheduler(*torch("Never")[0])
    ended_by_agent(scheduler, "w-worker-0", reason)
    assert scheduler.stopped == (set() if own_fault else {"w"})
