"""A steady flow of workloads, each of which fits. As in training, a gang ends only once its pods have run together."""

import asyncio
import itertools
import time
from dataclasses import dataclass, field

from tests.build import job
from tests.faults.checker import DISMISSED, SIZE
from tests.faults.client import collection
from tests.live import exited
from tests.operators import ray, template

_MOST_JOBS = 28
"""Together they ask for more than the cluster holds."""

_KINDS = "gang", "gang", "gang", "gang", "solo", "share", "share", "sweep", "elastic"

_serial = itertools.count()


@dataclass
class Open:
    collection: str
    seconds: float | None
    """How long it must run whole. None for a sweep, whose pods end by themselves."""
    will_fail: bool
    doomed: set = field(default_factory=set)
    """It gets no further while one of these pods runs: a failed member and, with `restart: gang`, all the others."""


class Flow:
    def __init__(self, client, checker, random):
        self._client, self._checker, self._random = client, checker, random
        self._kinds = (kind for _ in itertools.count() for kind in random.sample(_KINDS, len(_KINDS)))
        self.open = {}
        """Each workload that has yet to end, by name."""

    async def submit(self):
        while True:
            if len(self.open) < _MOST_JOBS:
                name, manifest, plan = self._draw()
                self.open[name] = plan
                await asyncio.shield(self._client.send("POST", plan.collection, manifest))
            await asyncio.sleep(0.2 if len(self.open) < _MOST_JOBS / 2 else 0.7)

    async def finish(self):
        while True:
            await asyncio.sleep(0.2)
            await asyncio.gather(*map(self._advance, list(self.open)))

    async def drain(self, patience):
        """Until no Job is left, or none has ended for that long."""
        left, since = len(self.open), time.monotonic()
        while self.open and time.monotonic() < since + patience:
            await asyncio.sleep(0.2)
            if len(self.open) < left:
                left, since = len(self.open), time.monotonic()

    def hurry(self):
        for each in self.open.values():
            each.seconds, each.will_fail = None if each.seconds is None else 0, False

    def _draw(self):
        pick = self._random.choice
        namespace, capacity = pick(
            [("vision", "guaranteed"), ("vision", "borrowed"), ("speech", "any"), ("guests", "any")]
        )
        kind = next(self._kinds)
        name, will_fail = f"{kind}-{next(_serial)}", kind == "gang" and pick([True, False, False])
        pods = pick([2, 2, 3, 4]) if kind in ("gang", "sweep") else 1
        notes = {SIZE: str({"gang": pods, "elastic": 2}.get(kind, 1)), "sandbox.berth.dev/stop-seconds": pick("001")}
        gpus = {"gang": pick([4, 8, 8]), "share": 0}.get(kind, pick([1, 2, 4]))
        options = {"cpu": 16 * gpus or 1, "capacity": capacity, "annotations": notes}
        # Only the failure that the flow itself causes may cost a retry.
        job_spec = {"backoffLimit": int(will_fail)}
        if kind == "share":
            options["gpu_memory"] = pick(["10Gi", "20Gi", "30Gi"])
        elif kind == "sweep":
            options["sleep"], job_spec["completions"] = 1, 2 * pods
        elif kind == "gang":
            options |= pick([{}, {"require_topology": "subblock"}]) | pick([{}, {"restart": "gang"}])
        manifest = (
            _elastic(name, gpus, options) if kind == "elastic" else job(name, pods, gpus, job_spec=job_spec, **options)
        )
        manifest["metadata"]["namespace"] = namespace
        seconds = None if kind == "sweep" else self._random.uniform(2, 12)
        return name, manifest, Open(collection(manifest["kind"], namespace), seconds, will_fail)

    async def _advance(self, name):
        plan, seen = self.open[name], self._checker.jobs[name]
        if seen.ended:
            await self._end(name)
        elif seen.whole_since and plan.seconds is not None and not plan.doomed & seen.pods.keys():
            ran = time.monotonic() - seen.whole_since
            if plan.will_fail and ran > plan.seconds / 2:
                await self._fail_a_member(plan, list(seen.pods.values()))
            elif ran > plan.seconds:
                await self._end(name)

    async def _fail_a_member(self, plan, pods):
        pod = pods[-1]
        path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"
        item = await self._client.send("GET", path)
        if not item or item["status"]["phase"] != "Running" or "deletionTimestamp" in item["metadata"]:
            return
        item["metadata"]["annotations"][DISMISSED] = ""
        item["status"] |= exited(item, 1)
        if await self._client.send("PUT", f"{path}/status", item):
            plan.will_fail, plan.doomed = False, {each.uid for each in pods if each is pod or each.restarts_together}
            self._checker.tally["members failed" + (", with restart: gang" if pod.restarts_together else "")] += 1

    async def _end(self, name):
        for pod in list(self._checker.jobs[name].pods.values()):
            await dismiss(self._client, pod.namespace, pod.name)
        await self._client.send("DELETE", f"{self.open[name].collection}/{name}?propagationPolicy=Background")
        self._checker.tally[f"finished: {name.partition('-')[0]}"] += 1
        del self.open[name]


def _elastic(name, gpus, options):
    """Its head needs a whole node, so there is often room for its workers alone."""
    cluster = ray(name, 3, least=1)
    cluster["spec"]["headGroupSpec"]["template"] = template(8, **options)
    cluster["spec"]["workerGroupSpecs"][0]["template"] = template(gpus, **options)
    return cluster


async def dismiss(client, namespace, name):
    """Without its finalizer it is not counted as a failure, after which its Job could wait minutes to replace it."""
    patch = {"metadata": {"annotations": {DISMISSED: ""}, "finalizers": None}}
    await client.send("PATCH", f"/api/v1/namespaces/{namespace}/pods/{name}", patch)
