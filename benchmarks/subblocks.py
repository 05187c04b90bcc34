"""Sub-blocks that a gang spans: Berth against GKE's sliding window."""

from itertools import product
from math import ceil
from statistics import fmean

from benchmarks.baselines import sliding_window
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

BLOCKS, SUBBLOCKS, NODES_PER_SUBBLOCK = 4, 4, 16
WEIGHT_BY_PODS = {1: 30, 2: 20, 4: 20, 8: 15, 16: 10, 32: 5}
LOADS = (0.7, 0.9)
ARRIVALS = 400

KEYS = {
    f"n{block}-{rack}-{host:02}": (f"b{block}", f"b{block}-s{rack}", f"n{block}-{rack}-{host:02}")
    for block, rack, host in product(range(BLOCKS), range(SUBBLOCKS), range(NODES_PER_SUBBLOCK))
}


def window(fleet: Fleet, job: Job) -> Placement:
    free = [KEYS[node] for node, gpus in fleet.free.items() if len(gpus) == GPUS_PER_NODE]
    return [Spot(node, tuple(range(GPUS_PER_NODE))) for _, _, node in sliding_window(free, job.pods)]


def blocks(placement: Placement) -> int:
    return len({KEYS[spot.node][0] for spot in placement})


def subblocks(placement: Placement) -> int:
    return len({KEYS[spot.node][1] for spot in placement})


def main() -> None:
    nodes = [node_manifest(name, key) for name, key in KEYS.items()]
    sizes = {(pods, GPUS_PER_NODE): weight for pods, weight in WEIGHT_BY_PODS.items()}
    same_state, own_history = [], []
    for load in LOADS:
        streams = [churn(seed, sizes, int(load * len(nodes) * GPUS_PER_NODE), ARRIVALS) for seed in SEEDS]
        for name, leader, onlooker in (("Berth", Fleet.ask_berth, window), ("window", window, Fleet.ask_berth)):
            pairs = [pair for jobs in streams for job, pair in replay(nodes, jobs, leader, onlooker) if job.pods > 1]
            assert all(map(all, pairs)), "every gang fits, so a refusal would be a fault"
            own_history.append([f"{load:.0%}", name, *summarise([led for led, _ in pairs])])
            same_state.append([f"{load:.0%}", name, *compare(pairs if name == "Berth" else [p[::-1] for p in pairs])])
    print_table(
        "Same free nodes: mean sub-blocks spanned, and how often Berth spans fewer or more",
        ["Load", "States left by", "Berth", "Window", "Fewer", "More"],
        same_state,
    )
    print_table(
        "Own history: each policy lives with its earlier choices",
        ["Load", "Policy", "Gangs", "Mean sub-blocks", "Mean blocks", "In the fewest sub-blocks for their size"],
        own_history,
    )


def summarise(placements: list[Placement]) -> list[object]:
    return [
        len(placements),
        f"{fmean(map(subblocks, placements)):.2f}",
        f"{fmean(map(blocks, placements)):.2f}",
        percent(subblocks(each) == ceil(len(each) / NODES_PER_SUBBLOCK) for each in placements),
    ]


def compare(pairs: list[list[Placement]]) -> list[object]:
    return [
        f"{fmean(subblocks(ours) for ours, _ in pairs):.2f}",
        f"{fmean(subblocks(theirs) for _, theirs in pairs):.2f}",
        percent(subblocks(ours) < subblocks(theirs) for ours, theirs in pairs),
        percent(subblocks(ours) > subblocks(theirs) for ours, theirs in pairs),
    ]


if __name__ == "__main__":
    main()
