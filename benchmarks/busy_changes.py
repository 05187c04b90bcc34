"""What one change costs on a busy cluster, from `Cluster.put` to the last decision, at full size and at a tenth of it.

Times are the CPU's. Name rows to run only those: `python -m benchmarks.busy_changes cordon label`.
"""

import argparse
import gc
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from statistics import median

from msgspec.structs import replace

from benchmarks.harness import GPUS_PER_NODE, node_manifest, pod_manifest, print_table
from berth.cache.cluster import Cluster
from berth.cache.status.detail import detail_of
from berth.cache.status.summary import summarise
from berth.engine.cycle.decisions import Start
from berth.translate.objects import names
from berth.translate.objects.core import Object, Pod
from berth.translate.objects.decode import from_document
from berth.translate.objects.settings import Settings
from berth.translate.workloads.kinds import KINDS
from berth.translate.workloads.operators import jobset, kubeflow, ray

NODES, TEAMS, REPEATS = 5000, 50, 9
PODS_A_NODE, ARRIVALS_A_NODE = 2.94, 2
NODES_PER_SUBBLOCK, NODES_PER_BLOCK = 16, 512
NOW = 1_800_000_000

_TYPES = {kind.KIND: kind for kind in KINDS}
_NVSWITCH = [["X" if a == b else "NV18" for b in range(GPUS_PER_NODE)] for a in range(GPUS_PER_NODE)]
_SPLITS = (4, 4), (4, 2, 1), (4, 2, 1, 1), (2, 2, 2, 1), (2, 2, 1, 1, 1), (2, 1, 1, 1, 1, 1)
"""The GPUs of each pod on a node that runs no gang."""


def typed(manifest: dict, namespace: str = "") -> Object:
    meta = manifest["metadata"]
    meta |= {"uid": meta["name"], "namespace": namespace, "creationTimestamp": "2027-01-15T00:00:00Z"}
    return from_document(manifest, _TYPES[manifest["kind"]])


def node(number: int, cordoned: bool = False, **labels: str) -> Object:
    path = f"b{number // NODES_PER_BLOCK}", f"s{number // NODES_PER_SUBBLOCK}"
    manifest = node_manifest(f"n{number}", path, _NVSWITCH) | {"spec": {"unschedulable": cordoned}}
    manifest["metadata"]["labels"] |= labels
    return typed(manifest)


def teams(nodes: int) -> Iterator[Object]:
    """They are guaranteed four fifths of the cluster: half as four nodes in a sub-block, and half as single nodes."""
    half = nodes * 2 // 5 // TEAMS
    cells = [{"gpus": 32, "within": "subblock", "count": half // 4}, {"gpus": 8, "within": "node", "count": half}]
    for name in (f"team-{number}" for number in range(TEAMS)):
        spec = {"namespaces": [name], "guarantees": cells}
        yield typed({"kind": "VirtualCluster", "metadata": {"name": name}, "spec": spec})


def running_pods(nodes: int) -> Iterator[Object]:
    """Each four nodes run a gang, or one team's small pods. A tenth of those are another team's. The last are idle."""
    rng, left = random.Random(0), round(nodes * PODS_A_NODE)
    for number in range(nodes):
        if number % 4 == 0:
            team, gang = rng.randrange(TEAMS), rng.random() < 0.28 and {"gang": f"g{number}", "gang-size": "4"}
        first = 0
        for gpus in ((GPUS_PER_NODE,) if gang else rng.choice(_SPLITS))[:left]:
            wishes = {"gpus": ",".join(map(str, range(first, first + gpus))), **(gang or {})}
            pod = pod_manifest(f"p{number}-{first}", gpus, wishes, cpu=12 * gpus, node=f"n{number}")
            yield typed(pod, f"team-{team if gang or rng.random() < 0.9 else rng.randrange(TEAMS)}")
            first, left = first + gpus, left - 1


def seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def apply(cluster: Cluster, items: Iterable[Object]) -> int:
    """Returns how many pods start. Time passes as if a controller made 50 changes a second."""
    for item in items:
        cluster.put(item)
    decisions = cluster.decide(max(NOW, cluster.engine.now + 0.02))
    return sum(len(each.assignments) for each in decisions if isinstance(each, Start))


@cache
def started(nodes: int) -> tuple[Cluster, float]:
    """The cluster, and what it took to read it all and adopt its pods, with no seats on record."""
    cluster, items = Cluster(Settings()), [*map(node, range(nodes)), *teams(nodes), *running_pods(nodes)]
    return cluster, seconds(partial(apply, cluster, items))


def first_start(nodes: int) -> float:
    return started(nodes)[1]


def node_edit(nodes: int, undone: bool = False, **edit) -> float:
    """The median over some nodes of making the edit, or of undoing it."""
    (cluster, _), times = started(nodes), []
    for number in random.Random(0).sample(range(nodes), REPEATS):
        times += (seconds(partial(apply, cluster, [each])) for each in (node(number, **edit), node(number)))
    return median(times[undone::2])


def node_joins(nodes: int) -> float:
    (cluster, _), new, times = started(nodes), node(nodes), []
    for _ in range(3):
        times.append(seconds(partial(apply, cluster, [new])))
        cluster.drop(new)
        apply(cluster, ())
    return median(times)


def idle_decision(nodes: int) -> float:
    return median(seconds(partial(apply, started(nodes)[0], ())) for _ in range(REPEATS))


def report(nodes: int, make: Callable[[Cluster], object]) -> float:
    """After one pod has started, as between any two reports of a busy cluster."""
    (cluster, _), times = started(nodes), []
    for number in range(REPEATS):
        pod = typed(pod_manifest(f"new-{number}", 1, {}), f"team-{number}")
        apply(cluster, [pod])
        times.append(seconds(partial(make, cluster)))
        cluster.drop(pod)
    return median(times)


def statuses(cluster: Cluster) -> object:
    return [cluster.tenants.status(name) for name in cluster.tenants.items]


def _job(name: str, pods: int) -> dict:
    template = {"spec": pod_manifest(name, 0, {})["spec"]}
    spec = {"parallelism": pods, "completions": pods, "completionMode": "Indexed", "template": template}
    return {"kind": "Job", "metadata": {"name": name}, "spec": spec}


def _job_and_pods(name: str, pods: int, labels: dict[str, str]) -> Iterator[dict]:
    yield _job(name, pods)
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": name, "controller": True}
    for index in range(pods):
        pod = pod_manifest(f"{name}-{index}", 0, {})
        pod["metadata"] |= {"ownerReferences": [owner], "labels": labels | {names.COMPLETION_INDEX: str(index)}}
        yield pod


def bare_pods(size: int) -> Iterator[dict]:
    return (pod_manifest(f"bare-{rank}", 0, {"gang": "bare", "gang-size": str(size)}) for rank in range(size))


def job_pods(size: int) -> Iterator[dict]:
    return _job_and_pods("job", size, {})


def jobset_pods(size: int, jobs: int = 10) -> Iterator[dict]:
    role = {"name": "w", "replicas": jobs, "template": _job("", size // jobs)}
    yield {"kind": "JobSet", "metadata": {"name": "set"}, "spec": {"replicatedJobs": [role]}}
    for index in range(jobs):
        labels = {jobset.NAME: "set", jobset.ROLE: "w", jobset.JOB_INDEX: str(index)}
        yield from _job_and_pods(f"set-w-{index}", size // jobs, labels)


def _template() -> dict:
    return {"spec": pod_manifest("", 0, {})["spec"]}


def _labelled(name: str, labels: dict[str, str], **metadata: object) -> dict:
    pod = pod_manifest(name, 0, {})
    pod["metadata"] |= {"labels": labels, **metadata}
    return pod


def pytorch_pods(size: int) -> Iterator[dict]:
    spec = {"pytorchReplicaSpecs": {"Worker": {"replicas": size, "template": _template()}}}
    yield {"kind": "PyTorchJob", "metadata": {"name": "torch"}, "spec": spec}
    owner = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "name": "torch", "uid": "torch", "controller": True}
    labels = {kubeflow.JOB_NAME: "torch", "training.kubeflow.org/replica-type": "worker"}
    for index in range(size):
        yield _labelled(f"torch-{index}", labels | {names.REPLICA_INDEX: str(index)}, ownerReferences=[owner])


def ray_pods(size: int) -> Iterator[dict]:
    workers = {"groupName": "w", "replicas": size - 1, "template": _template()}
    spec = {"headGroupSpec": {"template": _template()}, "workerGroupSpecs": [workers]}
    yield {"kind": "RayCluster", "metadata": {"name": "ray"}, "spec": spec}
    owner = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "name": "ray", "uid": "ray", "controller": True}
    for index in range(size):
        labels = {ray.CLUSTER: "ray", ray.NODE_TYPE: "worker" if index else "head", ray.GROUP: "w"}
        yield _labelled(f"ray-{index}", labels, ownerReferences=[owner])


def lws_pods(size: int) -> Iterator[dict]:
    spec = {"leaderWorkerTemplate": {"size": size, "workerTemplate": _template()}}
    yield {"kind": "LeaderWorkerSet", "metadata": {"name": "lws"}, "spec": spec}
    for index in range(size):
        labels = {"name": "lws", "group-index": "0", "worker-index": str(index)}
        yield _labelled(f"lws-{index}", {f"leaderworkerset.sigs.k8s.io/{key}": text for key, text in labels.items()})


def bound(cluster: Cluster, items: Sequence[Object]) -> list[Pod]:
    """The pods among them, as the API server reports them once they are where Berth has put them."""
    nodes = {item.identity: each.node for item in items if (each := cluster.engine.assignment(item.identity))}
    pods = (item for item in items if isinstance(item, Pod))
    return [replace(pod, spec=replace(pod.spec, node_name=nodes[pod.identity])) for pod in pods]


def arrival(nodes: int, manifests: Callable[[int], Iterable[dict]]) -> float:
    """With a decision after each object, and after each bind. Its pods need no GPU, since too few are idle."""
    (cluster, _), size = started(nodes), nodes * ARRIVALS_A_NODE
    items, placed = [typed(each, "default") for each in manifests(size)], []
    took = seconds(lambda: placed.extend(apply(cluster, [item]) for item in items))
    assert sum(placed) == size
    pods = bound(cluster, items)
    took += seconds(lambda: [apply(cluster, [pod]) for pod in pods])
    for item in items:
        cluster.drop(item)
    apply(cluster, ())
    return took


def end(cluster: Cluster, pod: Pod, how: str) -> None:
    """`how` is the phase that it ends in, or "Deleted"."""
    if how == "Deleted":
        apply(cluster, [replace(pod, metadata=replace(pod.metadata, deletion_timestamp="2027-01-15T08:00:30Z"))])
        cluster.drop(pod)
    apply(cluster, [] if how == "Deleted" else [replace(pod, status=replace(pod.status, phase=how))])


def ending(nodes: int, manifests: Callable[[int], Iterable[dict]], how: str) -> float:
    """With a decision after each change."""
    cluster, items = started(nodes)[0], [typed(each, "default") for each in manifests(nodes * ARRIVALS_A_NODE)]
    apply(cluster, items)
    pods = bound(cluster, items)
    apply(cluster, pods)
    took = seconds(lambda: [end(cluster, pod, how) for pod in pods])
    for item in items:
        cluster.drop(item)
    apply(cluster, ())
    return took


ROWS: dict[str, tuple[str, Callable[[int], float]]] = {
    "start": (f"First start, adopting {PODS_A_NODE} pods a node", first_start),
    "idle": ("A decision when nothing has changed", idle_decision),
    "cordon": ("One node cordoned", partial(node_edit, cordoned=True)),
    "uncordon": ("One node uncordoned", partial(node_edit, undone=True, cordoned=True)),
    "label": ("One node labelled", partial(node_edit, firmware="new")),
    "join": ("One node joins", node_joins),
    "statuses": ("Every team's status", partial(report, make=statuses)),
    "summary": ("The summary", partial(report, make=summarise)),
    "detail": ("The dashboard's detail", partial(report, make=detail_of)),
    "pods": (f"A gang of {ARRIVALS_A_NODE} pods a node, pod by pod", partial(arrival, manifests=bare_pods)),
    "job": ("The same as a Job", partial(arrival, manifests=job_pods)),
    "jobset": ("The same as a JobSet", partial(arrival, manifests=jobset_pods)),
    "pytorch": ("The same as a PyTorchJob", partial(arrival, manifests=pytorch_pods)),
    "ray": ("The same as a RayCluster", partial(arrival, manifests=ray_pods)),
    "lws": ("The same as a LeaderWorkerSet", partial(arrival, manifests=lws_pods)),
    "succeed": ("Such a Job's pods succeed, one by one", partial(ending, manifests=job_pods, how="Succeeded")),
    "fail": ("Such a JobSet's pods fail", partial(ending, manifests=jobset_pods, how="Failed")),
    "delete": ("Such a PyTorchJob's pods are deleted", partial(ending, manifests=pytorch_pods, how="Deleted")),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    wanted = parser.parse_args().rows or list(ROWS)
    if unknown := set(wanted) - set(ROWS):
        parser.error(f"there is no row {min(unknown)}")
    gc.set_threshold(20_000)  # As the scheduler does.
    rows = []
    for title, measure in map(ROWS.__getitem__, wanted):
        small, large = measure(NODES // 10), measure(NODES)
        rows.append([title, f"{1000 * large:,.2f} ms", f"{1000 * small:,.2f} ms", f"{large / small:.1f}"])
    header = ["Change", f"{NODES:,} nodes", f"{NODES // 10:,} nodes", "Ratio"]
    print_table(f"A busy cluster with {TEAMS} teams", header, rows)


if __name__ == "__main__":
    main()
