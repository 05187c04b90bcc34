"""The engine alone: its rate on a busy cluster, one huge gang, and how the cost of a decision grows with the cluster.

Times are the CPU's. Other load on the machine still lengthens them, since it empties the caches.
"""

import gc
import random
import time
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from statistics import median

from benchmarks.harness import GPUS_PER_NODE, print_table
from berth.engine.cycle.decisions import Start
from berth.engine.engine import Engine
from berth.model.gang import DeviceRequest, Gang, Group, PodRequirements, PodSet, SchedulingPolicy
from berth.model.links import LinkGraph, nvlink
from berth.model.node_info import Device, NodeDevices, NodeInfo
from berth.model.quantity import GIB, MIB
from berth.model.tenant import Guarantee, Tenant
from berth.model.topology import Level

TEAMS, FULL, GANGS = 50, 0.9, 1500
NODES_PER_SUBBLOCK, NODES_PER_BLOCK = 16, 512

_CARD = Device("H100", 81559 * MIB)
_LINKS = LinkGraph(tuple(tuple(nvlink(18) * (a != b) for b in range(GPUS_PER_NODE)) for a in range(GPUS_PER_NODE)))
_BOARD = NodeDevices((_CARD,) * GPUS_PER_NODE, _LINKS)
_ALLOCATABLE = {"cpu": 192_000, "memory": 1792 * GIB, "pods": 110}

Mix = Callable[[random.Random], PodSet]


def role(pods: int, gpus: int, share: int = 0) -> PodSet:
    cpus = 2 if share else 12 * gpus
    return PodSet(
        PodRequirements((("cpu", 1000 * cpus), ("memory", 8 * GIB * cpus), ("pods", 1)), DeviceRequest(gpus, share)),
        pods,
    )


def gangs_of_eight(_: random.Random) -> PodSet:
    return role(8, 1)


def mixed(rng: random.Random) -> PodSet:
    """By pods, about a third each of gangs of whole nodes, single pods and shares."""
    (kind,) = rng.choices(("gang", "single", "share"), (1, 7, 7))
    if kind == "gang":
        return role(rng.choice((2, 4, 8, 16)), GPUS_PER_NODE)
    return role(1, rng.choice((1, 1, 2, 4))) if kind == "single" else role(1, 1, rng.choice((10, 20, 39)) * GIB)


def cluster(nodes: int, teams: int = 0) -> Engine:
    """The teams are guaranteed four fifths of it: half as four nodes in a sub-block, and half as single nodes."""
    engine = Engine()
    engine.set_levels((Level("block", ("block",)), Level("subblock", ("subblock",))))
    for n in range(nodes):
        labels = {"block": f"b{n // NODES_PER_BLOCK}", "subblock": f"s{n // NODES_PER_SUBBLOCK}"}
        engine.put_node(NodeInfo(f"n{n:05}", _ALLOCATABLE, _BOARD, labels))
    for team in range(teams):
        half = nodes * 2 // 5 // teams
        wide, narrow = Guarantee("wide", 32, ("H100",), "subblock"), Guarantee("narrow", 8, ("H100",), "node")
        engine.put_tenant(Tenant(f"team-{team}", (wide,) * (half // 4) + (narrow,) * half))
    list(engine.decide())
    return engine


def gang_of(key: str, part: PodSet, team: str | None = None) -> Gang:
    return Gang(key, Group((part,)), (tuple(f"{key}/{n}" for n in range(part.pods)),), SchedulingPolicy(team))


def churn(engine: Engine, teams: int, mix: Mix) -> Iterator[tuple[int, bool]]:
    """Gangs arrive, and random ones end to keep demand at FULL. Yields the pods just placed, and whether it is full."""
    rng, limit = random.Random(0), FULL * GPUS_PER_NODE * len(engine.nodes)
    gangs: dict[str, Gang] = {}
    present: list[tuple[str, float]] = []
    demand, full = 0.0, False
    for number in count():
        key, part = f"g{number}", mix(rng)
        gpus = part.pods * part.requirements.gpus.count * part.requirements.gpus.bytes_on(_CARD.memory) / _CARD.memory
        while demand + gpus > limit:
            position, full = rng.randrange(len(present)), True
            present[position], present[-1] = present[-1], present[position]
            ended, freed = present.pop()
            engine.drop_gang(ended)
            for uid in gangs.pop(ended).members[0]:
                engine.release(uid)
            demand -= freed
        gangs[key] = gang_of(key, part, f"team-{rng.randrange(teams)}" if teams else None)
        present.append((key, gpus))
        demand += gpus
        engine.put_gang(gangs[key])
        yield settle(engine, gangs), full


def settle(engine: Engine, gangs: Mapping[str, Gang]) -> int:
    """Victims leave at once, and queue again as a Job's pods would."""
    placed = 0
    while decisions := list(engine.decide()):
        for decision in decisions:
            if isinstance(decision, Start):
                placed += len(decision.assignments)
            else:
                for uid in decision.uids:
                    engine.release(uid)
                engine.put_gang(gangs[decision.gang])
    return placed


def rate(nodes: int, teams: int, mix: Mix) -> tuple[float, float]:
    """Pods a second and milliseconds an arrival, with the cost of the gangs that end or are evicted meanwhile."""
    arrivals = churn(cluster(nodes, teams), teams, mix)
    to_fill = next(number for number, (_, full) in enumerate(arrivals) if full)
    for _ in range(to_fill):  # A cluster that has only just filled is tidy, and decisions in it are cheap.
        next(arrivals)
    began = time.process_time()
    pods = sum(next(arrivals)[0] for _ in range(GANGS))
    seconds = time.process_time() - began
    return pods / seconds, 1000 * seconds / GANGS


def huge_gang(nodes: int = 16_384, pods: int = 1024) -> float:
    """Milliseconds, on a cluster in which half the nodes, at random, are in use."""
    engine = cluster(nodes)
    engine.put_gang(gang_of("all", role(nodes, GPUS_PER_NODE - 1)))
    settle(engine, {})
    for n in random.Random(0).sample(range(nodes), nodes // 2):
        engine.release(f"all/{n}")
    times = []
    for attempt in range(6):
        gang = gang_of(f"huge-{attempt}", role(pods, GPUS_PER_NODE))
        engine.free_view  # noqa: B018  # Reading it takes in the releases, which are not this gang's cost.
        began = time.process_time()
        engine.put_gang(gang)
        assert settle(engine, {}) == pods
        times.append(1000 * (time.process_time() - began))
        for uid in gang.members[0]:
            engine.release(uid)
    return median(times)


def main() -> None:
    gc.set_threshold(20_000)  # As the scheduler does.
    rows = []
    for mix in (gangs_of_eight, mixed):
        for teams in (TEAMS, 0):
            (_, small), (pods, large) = (rate(nodes, teams, mix) for nodes in (500, 5000))
            name = mix.__name__.replace("_", " ")
            rows.append([name, teams, f"{pods:,.0f}", f"{large:.2f} ms", f"{small:.2f} ms", f"{large / small:.1f}"])
    header = ["Mix", "Virtual clusters", "Pods a second", "A gang, 5,000 nodes", "A gang, 500 nodes", "Ratio"]
    print_table(f"The engine alone, {FULL:.0%} full", header, rows)
    print(f"One gang of 1,024 nodes on 16,384: {huge_gang():.0f} ms")


if __name__ == "__main__":
    main()
