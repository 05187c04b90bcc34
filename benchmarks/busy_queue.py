"""What a decision costs when the cluster is full and much is waiting, at full size and at a tenth of it.

Times are the CPU's. Name rows to run only those: `python -m benchmarks.busy_queue reclaim sizes`.
"""

import gc
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from statistics import median

from benchmarks import plan_speed
from benchmarks.engine_speed import TEAMS, cluster, gang_of, role
from benchmarks.harness import GPUS_PER_NODE, pod_manifest, print_table
from berth.engine.cycle.decisions import Evict, Start
from berth.engine.engine import Engine
from berth.engine.state.assignment import Assignment
from berth.model.gang import Capacity, SchedulingPolicy
from berth.model.tenant import Guarantee, Tenant

NODES, PRIORITIES, ENDS = 5000, 20, 9

_BORROWER = SchedulingPolicy(capacity=Capacity.BORROWED)


def fill(engine: Engine, gpus: int, policy_on: Callable[[int], SchedulingPolicy]) -> list[str]:
    """Runs single pods of this size on every GPU, and returns them."""
    requirements, uids = role(1, gpus).requirements, []
    for number, node in enumerate(engine.nodes):
        for first in range(0, GPUS_PER_NODE, gpus):
            uids.append(uid := f"{node}/{first}")
            devices = tuple(range(first, first + gpus))
            engine.put_assignment(Assignment(uid, node, requirements, devices, uid, policy_on(number)))
    engine.decide()
    return uids


def one_pod_ends(engine: Engine, uids: Iterable[str]) -> float:
    times = []
    for uid in islice(uids, ENDS):
        began = time.process_time()
        engine.release(uid)
        engine.decide(engine.now)
        times.append(time.process_time() - began)
    return median(times)


def unlike_gangs(nodes: int, waited: float = 0) -> float:
    """Each outranks some pods, but needs more whole nodes than it could clear."""
    engine, rng = cluster(nodes), random.Random(0)
    uids = fill(engine, 4, lambda number: SchedulingPolicy(priority=min(number, PRIORITIES + 1)))
    for number in range(nodes // 5):
        part = role(rng.randint(32, 64), GPUS_PER_NODE)
        requests = ("cpu", 64_000 + number), *part.requirements.requests[1:]
        gang = gang_of(f"g{number}", part._replace(requirements=replace(part.requirements, requests=requests)))
        engine.put_gang(replace(gang, policy=SchedulingPolicy(priority=1 + number % PRIORITIES)))
    assert not engine.decide(waited)
    return one_pod_ends(engine, reversed(uids))


def large_borrower(nodes: int) -> float:
    """Its team's cells hold it only once half of it has ended."""
    engine = cluster(nodes)
    engine.put_tenant(Tenant("team", (Guarantee("node", GPUS_PER_NODE, ("H100",), "node"),) * (nodes // 8)))
    engine.put_gang(gang := gang_of("all", role(2 * nodes, 1), "team"))
    assert engine.decide()
    began = time.process_time()
    for uid in gang.members[0]:
        engine.release(uid)
        engine.decide()
    return time.process_time() - began


def victims_terminating(nodes: int) -> float:
    """Borrowers fill the cluster, and a gang for every 25 nodes has reclaimed its place from them."""
    engine, rng = cluster(nodes, TEAMS), random.Random(0)
    fill(engine, 4, lambda _: _BORROWER)
    for number in range(nodes // 25):
        engine.put_gang(gang_of(f"g{number}", role(rng.choice((1, 2, 4)), GPUS_PER_NODE), f"team-{number % TEAMS}"))
    victims = [uid for decision in engine.decide() if isinstance(decision, Evict) for uid in decision.uids]
    assert len(engine.firm_holds()) == nodes // 25
    return one_pod_ends(engine, rng.sample(victims, ENDS))


def reclaim(nodes: int) -> float:
    """One gang takes half of the cluster from one-GPU pods, which leave ten at a time. Timed until it starts."""
    engine = cluster(nodes)
    engine.put_tenant(Tenant("owner", (Guarantee("half", nodes // 2 * GPUS_PER_NODE, ("H100",)),)))
    fill(engine, 1, lambda _: _BORROWER)
    began = time.process_time()
    engine.put_gang(gang_of("all", role(nodes // 2, GPUS_PER_NODE), "owner"))
    decisions = engine.decide()
    victims = [uid for decision in decisions if isinstance(decision, Evict) for uid in decision.uids]
    assert len(victims) == nodes // 2 * GPUS_PER_NODE
    for first in range(0, len(victims), 10):
        for uid in victims[first : first + 10]:
            engine.release(uid)
        decisions = engine.decide()
    assert [type(decision) for decision in decisions] == [Start]
    return time.process_time() - began


def sizes(nodes: int) -> float:
    """The whole command, on an empty cluster. Each pod asks for its own size, between 1 and 40 GiB."""
    mebibytes = random.Random(0).sample(range(1024, 40 * 1024), 2 * nodes)
    pods = (pod_manifest(f"pod-{size}", 0, {"gpu-memory": f"{size}Mi"}, cpu=1) for size in mebibytes)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "input.json")
        plan_speed.write_list(path, chain(islice(plan_speed.nodes(), nodes), pods))
        return plan_speed.measure("-m", "berth", "plan", path, "-o", "json")[1]


ROWS = {
    "unlike": (f"One pod ends, with 1,000 unlike gangs waiting at {PRIORITIES} priorities", unlike_gangs),
    "holding": ("The same, once they have waited past --hold-after", partial(unlike_gangs, waited=3600)),
    "borrower": ("The 10,000 pods of a gang that borrows end one by one", large_borrower),
    "terminating": (f"One pod ends, with {TEAMS} teams and 200 gangs' victims still terminating", victims_terminating),
    "reclaim": ("Reclaiming 20,000 pods", reclaim),
    "sizes": ("`plan` with 10,000 different `gpu-memory` sizes", sizes),
}


def main() -> None:
    if unknown := set(sys.argv[1:]) - ROWS.keys():
        sys.exit(f"no row is called {min(unknown)}; choose from {', '.join(ROWS)}")
    gc.set_threshold(20_000)  # As the scheduler does.
    rows = []
    for title, seconds in (ROWS[name] for name in sys.argv[1:] or ROWS):
        small, large = seconds(NODES // 10), seconds(NODES)
        rows.append([title, f"{1000 * large:,.0f} ms", f"{1000 * small:,.1f} ms", f"{large / small:.1f}"])
    print_table("A busy queue", ["Measure", f"{NODES:,} nodes", "A tenth of the nodes and the work", "Ratio"], rows)


if __name__ == "__main__":
    main()
