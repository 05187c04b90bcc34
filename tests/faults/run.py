"""One run: rounds of faults under the flow, then calm until the last Job has ended."""

import asyncio
import logging
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import count, cycle, islice
from random import Random

from berth.sandbox.chart import NAMESPACE
from tests.faults.checker import Checker
from tests.faults.client import WORKLOADS, collection, connect
from tests.faults.faults import HEAVY, LIGHT, Faults
from tests.faults.flow import Flow
from tests.faults.provisioner import provision
from tests.faults.recorder import Recorder
from tests.faults.replica import Replica
from tests.faults.stage import NAMESPACES
from tests.faults.witness import follow
from tests.faults.workloads import drawn

log = logging.getLogger(__name__)

_LIGHT_PER_ROUND = 14
_MOST_GAP_SECONDS = 3
"""Between one fault and the next. Any faster, and on a busy machine leaders come and go without binding anything."""


@dataclass
class Result:
    faults: Counter
    mid_gang: Counter
    tally: Counter
    longest: Counter
    violations: dict


def schedule(seed, faults, light_per_round=_LIGHT_PER_ROUND):
    """The names of the faults. Every kind comes once before any comes again."""
    random = Random(seed)
    light = (name for _ in count() for name in random.sample(LIGHT, len(LIGHT)))
    rounds = ([*islice(light, light_per_round), heavy] for heavy in cycle(HEAVY))
    return list(islice((name for names in rounds for name in names), faults))


async def run(stage, seed, names, *, patience=120, enough=lambda: False):
    """`patience` is how long a gang may be partial, and how long it waits at the end for the next Job to run."""
    checker, began = Checker(patience), datetime.now(UTC).isoformat()
    with Recorder(stage) as recorder:
        async with scheduling(stage, checker, ["", ""], recorder) as (client, flow, trouble):
            submitting = asyncio.create_task(flow.submit(drawn(Random(seed))))
            inflicted = await _inflict(trouble, names, seed, enough)
            assert submitting.cancel(), submitting.exception()
            await _drain(client, flow, checker, patience)
            await _clear(client)
            while not checker.is_empty:
                await asyncio.sleep(0.1)
            checker.judge_history(*await recorder.report(began))
    return Result(inflicted, trouble.mid_gang, checker.tally, checker.longest, checker.violations)


@asynccontextmanager
async def scheduling(stage, checker, flaws, recorder=None):
    """A replica for each string of flaws, one of which leads, with the checker looking on."""
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(connect(stage.witness_port, stage.keys))
        stack.push_async_callback(_clear, client)
        replicas = [
            await stack.enter_async_context(Replica(stage, f"replica-{n}", each)) for n, each in enumerate(flaws)
        ]
        trouble, flow = Faults(stage, client, checker, replicas, recorder), Flow(client, checker)
        async with asyncio.TaskGroup() as tasks:
            work = follow(client, checker, stage.directory / "changes.jsonl.gz"), provision(client), flow.finish()
            background = list(map(tasks.create_task, work))
            await trouble.leader()
            yield client, flow, trouble
            for task in background:
                task.cancel()


async def _drain(client, flow, checker, patience):
    await client.send("DELETE", "/api/v1/namespaces/default/pods")
    await flow.drain(patience)
    async with asyncio.timeout(60):  # For the checker to hear of the last Job's end
        while checker.unfinished - flow.open.keys():
            await asyncio.sleep(0.1)
    checker.conclude(drained=True)


async def _inflict(trouble, names, seed, enough):
    async def inflict(number, name):
        log.info("fault %d: %s", number, name)
        inflicted[name] += 1
        await trouble.inflict(name, number, Random(f"{seed}/{number}"))

    random, inflicted = Random(seed), Counter()
    async with asyncio.TaskGroup() as overlapping:
        for number, name in enumerate(names, 1):
            if enough():
                break
            await asyncio.sleep(random.uniform(0, _MOST_GAP_SECONDS))
            if name in LIGHT:
                overlapping.create_task(inflict(number, name))
            else:
                await inflict(number, name)
    return inflicted


async def _clear(client):
    for namespace in *NAMESPACES, NAMESPACE:
        for kind in reversed(WORKLOADS):
            await client.send("DELETE", f"{collection(kind, namespace)}?propagationPolicy=Background")
        await client.send("DELETE", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0")
    async with asyncio.timeout(60):
        while (await client.send("GET", "/api/v1/pods"))["items"]:
            await asyncio.sleep(0.2)
