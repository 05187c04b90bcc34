"""The weakest link among a pod's GPUs: Berth against go-gpuallocator's best-effort policy."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import combinations

from benchmarks.baselines import best_effort, pair_score
from benchmarks.harness import (
    GPUS_PER_NODE,
    SEEDS,
    Fleet,
    Job,
    Placement,
    Spot,
    churn,
    node_manifest,
    percent,
    print_table,
    replay,
)

WEIGHT_BY_GPUS = {1: 40, 2: 30, 3: 10, 4: 20}
NODES, LOAD, ARRIVALS = 16, 0.85, 600
WORST_FIRST = ("SYS", "PHB", "PIX", "NV1", "NV2")


class Machine:
    """Eight GPUs on two sockets, paired on PCIe switches. `nvlinks` lists the pairs by how many they have."""

    def __init__(self, name: str, nvlinks: dict[int, str]) -> None:
        self.name = name
        gpus = range(GPUS_PER_NODE)
        bonded = {frozenset(map(int, pair)): count for count, pairs in nvlinks.items() for pair in pairs.split()}
        cells = [[(_pcie(a, b), bonded.get(frozenset((a, b)), 0)) for b in gpus] for a in gpus]
        self.links = [[f"NV{count}" if count else pcie for pcie, count in row] for row in cells]
        self.scores = [[pair_score(pcie, count) for pcie, count in row] for row in cells]

    def nodes(self, count: int) -> list[dict]:
        return [node_manifest(f"n{number:02}", links=self.links) for number in range(count)]

    def weakest(self, placement: Placement) -> int:
        """A position in WORST_FIRST."""
        return min(WORST_FIRST.index(self.links[a][b]) for a, b in combinations(placement[0].gpus, 2))


def _pcie(a: int, b: int) -> str:
    return next((link for link, span in (("X", 1), ("PIX", 2), ("PHB", 4)) if a // span == b // span), "SYS")


DGX1 = Machine("DGX-1", {2: "03 04 12 15 23 47 56 67", 1: "01 02 13 26 37 45 46 57"})
PCIE = Machine("PCIe", {})


def allocator(machine: Machine, pick: Callable, fleet: Fleet, job: Job) -> Placement:
    """go-gpuallocator sees only the node that a scheduler has chosen, so `pick` chooses one by its free GPUs."""
    fitting = [node for node, gpus in fleet.free.items() if len(gpus) >= job.gpus]
    if not fitting:
        return []
    node = pick(fitting, key=lambda node: len(fleet.free[node]))
    return [Spot(node, best_effort(machine.scores, sorted(fleet.free[node]), job.gpus))]


def streams(most_gpus: int) -> list[list[Job]]:
    sizes = {(1, gpus): weight for gpus, weight in WEIGHT_BY_GPUS.items()}
    return [churn(seed, sizes, most_gpus, ARRIVALS) for seed in SEEDS]


def churned_states(machine: Machine) -> Iterator[list[Placement]]:
    """Half of the states are left by each policy, so that neither is judged only on its own leavings."""
    ours, theirs = Fleet.ask_berth, partial(allocator, machine, min)
    for jobs in streams(GPUS_PER_NODE):
        yield from (pair for job, pair in replay(machine.nodes(1), jobs, ours, theirs) if job.gpus > 1)
        yield from (pair[::-1] for job, pair in replay(machine.nodes(1), jobs, theirs, ours) if job.gpus > 1)


def every_state(machine: Machine) -> Iterator[list[Placement]]:
    """Each set of busy GPUs, with each request that leaves something to choose."""
    fleet = Fleet(machine.nodes(1))
    (node,) = fleet.free
    for taken in range(GPUS_PER_NODE):
        for busy in combinations(range(GPUS_PER_NODE), taken):
            fleet.start(Job("busy", taken, 1), [Spot(node, (gpu,)) for gpu in busy])
            for gpus in range(2, GPUS_PER_NODE - taken):
                job = Job("new", 1, gpus)
                yield [fleet.ask_berth(job), allocator(machine, min, fleet, job)]
            fleet.finish("busy")


def same_node(machine: Machine) -> Iterator[list[object]]:
    for name, states in (("churned", churned_states), ("all", every_state)):
        gains = [machine.weakest(ours) - machine.weakest(theirs) for ours, theirs in states(machine)]
        better, worse = percent(gain > 0 for gain in gains), percent(gain < 0 for gain in gains)
        yield [machine.name, name, len(gains), better, percent(gain == 0 for gain in gains), worse]


def across_cluster(machine: Machine) -> list[list[object]]:
    policies = {
        "Berth": Fleet.ask_berth,
        "best-effort, fullest node": partial(allocator, machine, min),
        "best-effort, emptiest node": partial(allocator, machine, max),
    }
    rows = []
    for name, policy in policies.items():
        outcomes = [
            WORST_FIRST[machine.weakest(placement)] if placement else None
            for jobs in streams(int(LOAD * NODES * GPUS_PER_NODE))
            for job, (placement,) in replay(machine.nodes(NODES), jobs, policy)
            if job.gpus > 1
        ]
        shares = [percent(outcome == link for outcome in outcomes) for link in (*reversed(WORST_FIRST), None)]
        rows.append([machine.name, name, len(outcomes), *shares])
    return rows


def main() -> None:
    print_table(
        "Same node and free GPUs: Berth's weakest link against best-effort's",
        ["Node", "Free sets", "Choices", "Better", "Equal", "Worse"],
        [*same_node(DGX1), *same_node(PCIE)],
    )
    print_table(
        f"Across {NODES} nodes, each policy with its own history: pods of 2 to 4 GPUs by weakest link",
        ["Nodes", "Policy", "Pods", *reversed(WORST_FIRST), "No room"],
        [*across_cluster(DGX1), *across_cluster(PCIE)],
    )


if __name__ == "__main__":
    main()
