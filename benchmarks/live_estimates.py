"""What estimates cost the scheduler: their age, and its rate of binds with and without them.

The whole scheduler runs against the stand-in of benchmarks.live_churn, so that only its own CPU bounds that rate.
"""

import argparse
import asyncio
import random
import time
from collections.abc import Iterator

from prometheus_client import REGISTRY

from benchmarks.harness import GPUS_PER_NODE, pod_manifest, print_table
from benchmarks.live_churn import StandIn
from berth.scheduler.loop import Scheduler
from berth.translate.objects.settings import Settings

WAVE = 200


class WithoutEstimates(Scheduler):
    def _is_settled(self) -> bool:
        return False


def gangs(prefix: str, sizes: list[int], rng: random.Random) -> Iterator[dict]:
    """Of whole nodes, each with a max-runtime."""
    for number, size in enumerate(sizes):
        wishes = {"gang": f"{prefix}-{number}", "gang-size": str(size), "max-runtime": f"{rng.randint(60, 1440)}m"}
        yield from (pod_manifest(f"{prefix}-{number}-{rank}", GPUS_PER_NODE, wishes) for rank in range(size))


async def measure(kind: type[Scheduler], nodes: int, waiting: int, seconds: int) -> tuple[float, float, int]:
    """Binds a second, the greatest age of the estimates, and how many gangs have one."""
    server, stop, rng = StandIn(nodes), asyncio.Event(), random.Random(1)
    scheduler = kind(server, Settings(), notice=120, volume_timeout=120, term=1, namespace="berth-system")
    async with asyncio.TaskGroup() as group:
        group.create_task(scheduler.run(stop))
        await server.start(gangs("running", [1] * (nodes % 2) + [2] * (nodes // 2), rng))
        server.queue(gangs("waiting", rng.choices((1, 1, 2, 4, 8), k=waiting), rng))
        await asyncio.sleep(10)
        began, binds, oldest, first = time.time(), 0, 0.0, time.time() - 10
        while time.time() < began + seconds:  # Pods with no GPU come and go, as fast as they are bound.
            server.end(await server.start(pod_manifest(f"flow-{binds + n}", 0, {}) for n in range(WAVE)))
            binds += WAVE
            oldest = max(
                oldest, time.time() - max(first, REGISTRY.get_sample_value("berth_estimates_timestamp_seconds"))
            )
        rate = binds / (time.time() - began)
        stop.set()
    starts = scheduler._cluster.estimates.starts
    return rate, oldest, sum(each.expected is not None for key, each in starts.items() if "/waiting-" in key)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5_000)
    parser.add_argument("--waiting", type=int, default=1_000)
    parser.add_argument("--seconds", type=int, default=120)
    options = parser.parse_args()
    sizes = options.nodes, options.waiting, options.seconds
    (plain, _, _), (rate, oldest, given) = (
        asyncio.run(measure(each, *sizes)) for each in (WithoutEstimates, Scheduler)
    )
    print_table(
        f"{options.waiting:,} gangs wait on {options.nodes:,} full nodes",
        ["Binds a second, without estimates", "With them", "Gangs with an estimate", "Greatest age"],
        [[f"{plain:.0f}", f"{rate:.0f} ({rate / plain:.2f}x)", f"{given:,}", f"{oldest:.0f} s"]],
    )


if __name__ == "__main__":
    main()
