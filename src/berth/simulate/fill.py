"""Fills an empty cluster with a trace's pods, to measure packing alone.

This is the protocol of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023): the pods arrive in random
order until they ask for 130% of the GPUs, each gets one attempt, and none leaves.
"""

import random
from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from berth.engine.engine import Engine
from berth.model.errors import BadInput
from berth.model.gang import Gang, Group, PodSet
from berth.model.node_info import NodeInfo
from berth.simulate.job import TraceJob

FIRST_SEED = 42
PEAK_LOAD = 130
MOST_PODS = 1_000_000

Place = Callable[[TraceJob], bool]
"""Places a pod if it fits, and says whether it did."""

Policy = Callable[[Sequence[NodeInfo], Sequence[TraceJob], int], Place]
"""Given the nodes, the whole trace and the size of a card. Only a policy that is told the mix may read the trace."""


class Allocation(NamedTuple):
    """The percentage of the GPUs that is allocated, at each of two loads."""

    at_100: float
    at_130: float


def berth_policy(hosts: Sequence[NodeInfo], _trace: Sequence[TraceJob], _card: int) -> Place:
    engine = Engine()
    for host in hosts:
        engine.put_node(host)

    arrivals = count()

    def place(job: TraceJob) -> bool:
        uid = str(next(arrivals))
        engine.put_gang(Gang(uid, Group((PodSet(job.requirements(job.gpus), 1),)), ((uid,),)))
        placed = bool(engine.decide())
        engine.drop_gang(uid)
        return placed

    return place


def thousandths_each(job: TraceJob, card: int) -> int:
    return -(-1000 * job.gpu_memory // card) if job.gpu_memory else 1000 * bool(job.gpus)


def fill(hosts: Sequence[NodeInfo], trace: Sequence[TraceJob], policy: Policy, seed: int) -> Allocation:
    sizes = {size for host in hosts for size in host.devices.sizes}
    if not sizes or (len(sizes) > 1 and any(job.gpu_memory for job in trace)):
        raise BadInput("a fill needs GPUs, and all of one size if the trace has shares; use another cluster")
    card, capacity = max(sizes), 1000 * sum(len(host.devices.gpus) for host in hosts)
    rng = random.Random(seed)
    pods = _arrivals(trace, card, capacity * PEAK_LOAD / 100, rng)
    place = policy(rng.sample(list(hosts), len(hosts)), trace, card)
    asked = np.array([job.gpus * thousandths_each(job, card) for job in pods]) * 100 / capacity
    allocated = np.cumsum(asked * [place(job) for job in pods])
    load = np.cumsum(asked).round()

    def at(percent: int) -> float:
        distance = np.abs(load - percent)  # On a small cluster, one pod can step over a whole percent.
        return float(allocated[distance == distance.min()].mean())

    return Allocation(at(100), at(PEAK_LOAD))


def _arrivals(trace: Sequence[TraceJob], card: int, target: float, rng: random.Random) -> list[TraceJob]:
    """The trace shuffled, then thinned or padded with its own pods until it asks for the target."""
    pods = sorted(trace, key=lambda job: job.id)
    rng.shuffle(pods)
    total = sum(job.gpus * thousandths_each(job, card) for job in pods)
    if not total or target / total * len(pods) > MOST_PODS:
        raise BadInput(f"the trace's pods ask for too few GPUs: a fill would pass the limit of {MOST_PODS} pods")
    if total > target:
        while total > target and len(pods) > 1:  # They are shuffled, so the last is as random as any.
            job = pods.pop()
            total -= job.gpus * thousandths_each(job, card)
        return pods
    while total + thousandths_each(job := rng.choice(trace), card) <= target:
        pods.append(job)
        total += job.gpus * thousandths_each(job, card)
    return pods
