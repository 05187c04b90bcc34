"""One run: rounds of faults under the flow, then calm until the last Job has ended."""

import asyncio
import logging
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count, cycle, islice
from random import Random

from berth.sandbox.fleet import default_fleet
from tests.faults.checker import Checker
from tests.faults.client import collection, connect
from tests.faults.faults import HEAVY, LIGHT, Faults
from tests.faults.flow import Flow
from tests.faults.recorder import Recorder
from tests.faults.replica import Replica
from tests.faults.stage import NAMESPACES

log = logging.getLogger(__name__)

_LIGHT_PER_ROUND = 6


@dataclass
class Result:
    faults: Counter
    mid_gang: Counter
    tally: Counter
    longest_partial: float
    violations: dict


def schedule(seed, faults):
    """The names of the faults. Every kind comes once before any comes again."""
    random = Random(seed)
    light = (name for _ in count() for name in random.sample(LIGHT, len(LIGHT)))
    rounds = ([*islice(light, _LIGHT_PER_ROUND), heavy] for heavy in cycle(HEAVY))
    return list(islice((name for names in rounds for name in names), faults))


async def run(
    stage, seed, faults, *, patience=120, programs=(("berth",), ("berth",)), calm_until=lambda checker: True, drain=True
):
    """`patience` is how long a gang may be partial, and how long it waits at the end for the next Job to run."""
    checker, names, began = Checker(patience), schedule(seed, faults), datetime.now(UTC).isoformat()
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(connect(stage.witness_port, stage.keys))
        stack.push_async_callback(_clear, client)
        replicas = [Replica(stage, f"replica-{n}", program) for n, program in enumerate(programs)]
        for replica in replicas:
            await stack.enter_async_context(replica)
        nodes = [each for each in default_fleet() if each["kind"] == "Node" and "h100" in each["metadata"]["name"]]
        recorder = stack.enter_context(Recorder(stage)) if faults else None
        trouble, flow = Faults(stage, client, checker, replicas, nodes, recorder), Flow(client, checker, Random(seed))
        await trouble.leader()
        async with asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(work) for work in (checker.follow(client), flow.finish())]
            submitting = tasks.create_task(flow.submit())
            async with asyncio.timeout(120):
                while not calm_until(checker):
                    await asyncio.sleep(0.2)
            await _inflict(trouble, names, seed)
            submitting.cancel()
            if drain:
                await _drain(client, flow, checker, patience)
            if recorder:
                await _clear(client)
                while not checker.is_empty:
                    await asyncio.sleep(0.1)
                checker.judge_history(*await recorder.report(began))
            for task in background:
                task.cancel()
    return Result(Counter(names), trouble.mid_gang, checker.tally, checker.longest_partial, checker.violations)


async def _drain(client, flow, checker, patience):
    await client.send("DELETE", "/api/v1/namespaces/default/pods")
    flow.hurry()
    await flow.drain(patience)
    async with asyncio.timeout(60):  # For the checker to hear of the last Job's end
        while checker.unfinished - flow.open.keys():
            await asyncio.sleep(0.1)
    checker.conclude()


async def _inflict(trouble, names, seed):
    async def inflict(number, leader, delay):
        await asyncio.sleep(delay)
        log.info("fault %d: %s", number + 1, names[number])
        await getattr(trouble, names[number])(leader, Random(f"{seed}/{number}"))

    random, leader = Random(seed), await trouble.leader()
    async with asyncio.TaskGroup() as overlapping:
        for number, name in enumerate(names):
            if name in LIGHT:
                overlapping.create_task(inflict(number, leader, random.uniform(0, 5)))
            else:
                await asyncio.sleep(random.uniform(6, 9))
                await inflict(number, await trouble.leader(), 0)
                leader = await trouble.leader()


async def _clear(client):
    for namespace in NAMESPACES:
        for kind in "Job", "RayCluster":
            await client.send("DELETE", f"{collection(kind, namespace)}?propagationPolicy=Background")
        await client.send("DELETE", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0")
    async with asyncio.timeout(60):
        while (await client.send("GET", "/api/v1/pods"))["items"]:
            await asyncio.sleep(0.2)
