"""What the benchmarks share: manifests, a stream of jobs, and a fleet on which policies are compared."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from berth.cache.cluster import Cluster
from berth.engine.cycle.decisions import Start
from berth.translate.objects.core import Node, Pod
from berth.translate.objects.decode import from_document
from berth.translate.objects.settings import Settings

GPUS_PER_NODE = 8
SEEDS = range(5)
NETWORK_LABELS = [f"cloud.google.com/gce-topology-{level}" for level in ("block", "subblock", "host")]


class Job(NamedTuple):
    name: str
    pods: int
    gpus: int
    """For each pod."""
    after: tuple[str, ...] = ()
    """The jobs that finish just before this one arrives."""


class Spot(NamedTuple):
    node: str
    gpus: tuple[int, ...]


Placement = list[Spot]
"""A spot for each pod, and none for a job that does not fit."""


def node_manifest(name: str, path: Sequence[str] = (), links: Sequence[Sequence[str]] = ()) -> dict:
    labels = {"kubernetes.io/hostname": name, "nvidia.com/gpu.memory": "81559"}
    labels |= dict(zip(NETWORK_LABELS, path, strict=False))
    gpus = [f"GPU{gpu}" for gpu in range(len(links))]
    table = [["", *gpus], *([gpu, *row] for gpu, row in zip(gpus, links, strict=True))]
    annotations = {"berth.dev/gpu-topology": "\n".join("\t".join(row) for row in table)} if links else {}
    allocatable = {"cpu": "192", "memory": "1792Gi", "pods": "110", "nvidia.com/gpu": str(GPUS_PER_NODE)}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels, "annotations": annotations},
        "status": {"allocatable": allocatable},
    }


def pod_manifest(name: str, gpus: int, wishes: dict[str, str], *, cpu: int = 1, node: str = "") -> dict:
    """`wishes` are annotations, without their `berth.dev/`."""
    resources = {
        "requests": {"cpu": str(cpu), "memory": f"{8 * cpu}Gi"},
        "limits": {"nvidia.com/gpu": str(gpus)} if gpus else {},
    }
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "annotations": {f"berth.dev/{key}": value for key, value in wishes.items()}},
        "spec": {
            "schedulerName": "berth",
            "containers": [{"name": "main", "image": "example", "resources": resources}],
            **({"nodeName": node} if node else {}),
        },
    }


class Fleet:
    """Nodes and the jobs on them. Berth sees every job as bound pods, whichever policy placed it."""

    def __init__(self, nodes: Sequence[dict]) -> None:
        self.free = {node["metadata"]["name"]: set(range(GPUS_PER_NODE)) for node in nodes}
        self._running: dict[str, list[tuple[Spot, Pod]]] = {}
        self._cluster = Cluster(Settings(offline=True))
        for node in nodes:
            self._cluster.put(from_document(node, Node))

    def ask_berth(self, job: Job) -> Placement:
        """Where Berth would put the job. The fleet is left as it was, so that a peer can be asked too."""
        gang = {"gang": job.name, "gang-size": str(job.pods)}
        pods = [from_document(pod_manifest(f"{job.name}-{rank}", job.gpus, gang), Pod) for rank in range(job.pods)]
        for pod in pods:
            self._cluster.put(pod)
        starts = [decision for decision in self._cluster.decide() if isinstance(decision, Start)]
        for pod in pods:
            self._cluster.drop(pod)
        return [Spot(assignment.node, assignment.gpus) for start in starts for assignment in start.assignments]

    def start(self, job: Job, placement: Placement) -> None:
        self._running[job.name] = []
        for rank, spot in enumerate(placement):
            assert len(self.free[spot.node].intersection(spot.gpus)) == job.gpus, f"{spot} is not free"
            self.free[spot.node].difference_update(spot.gpus)
            devices = {"gpus": ",".join(map(str, spot.gpus))}
            pod = from_document(pod_manifest(f"{job.name}-{rank}", job.gpus, devices, node=spot.node), Pod)
            self._cluster.put(pod)
            self._running[job.name].append((spot, pod))

    def finish(self, name: str) -> None:
        for spot, pod in self._running.pop(name):
            self.free[spot.node].update(spot.gpus)
            self._cluster.drop(pod)


Policy = Callable[[Fleet, Job], Placement]


def churn(seed: int, sizes: dict[tuple[int, int], int], most_gpus: int, length: int) -> list[Job]:
    """Arrivals, with random jobs finishing to keep demand within `most_gpus`. No placement affects it.

    `sizes` gives the weight of each pair of pods and GPUs per pod.
    """
    rng = random.Random(seed)
    running: dict[str, int] = {}
    jobs = []
    for number, (pods, gpus) in enumerate(rng.choices(list(sizes), list(sizes.values()), k=length)):
        finished = []
        while running and sum(running.values()) + pods * gpus > most_gpus:
            finished.append(rng.choice(list(running)))
            del running[finished[-1]]
        jobs.append(Job(f"job-{number}", pods, gpus, tuple(finished)))
        running[jobs[-1].name] = pods * gpus
    return jobs


def replay(
    nodes: Sequence[dict], jobs: Iterable[Job], leader: Policy, *onlookers: Policy
) -> Iterator[tuple[Job, list[Placement]]]:
    """Each job, and every policy's answer on the same state. The leader's comes first, and is carried out.

    Nothing is reported until a job has finished, since any policy does well on an empty cluster.
    """
    fleet = Fleet(nodes)
    churned = False
    for job in jobs:
        for name in job.after:
            fleet.finish(name)
            churned = True
        answers = [policy(fleet, job) for policy in (leader, *onlookers)]
        fleet.start(job, answers[0])
        if churned:
            yield job, answers


def percent(flags: Iterable[bool]) -> str:
    flags = list(flags)
    return f"{sum(flags) / len(flags):.1%}"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, so that it can go into the docs as it is."""
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"{title}\n")
    for line in lines:
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) + " |")
    print()
