"""A steady flow of workloads. As in training, a gang ends only once its pods have run together."""

import asyncio
import time

from tests.faults.checker import BARRED
from tests.faults.pod import DISMISSED
from tests.live import exited

_MOST_JOBS = 32
"""Together they ask for more than the cluster holds."""


class Flow:
    def __init__(self, client, checker):
        self._client, self._checker = client, checker
        self.open = {}
        """Each workload that has yet to end, by name."""

    async def submit(self, workloads):
        for workload in workloads:
            await self.add(workload)
            await asyncio.sleep(0.2 if len(self.open) < _MOST_JOBS / 2 else 0.5)
            while len(self.open) >= _MOST_JOBS:
                await asyncio.sleep(0.2)

    async def add(self, workload):
        self.open[workload.name] = workload
        await asyncio.shield(self._client.send("POST", workload.collection, workload.manifest))

    async def finish(self):
        while True:
            await asyncio.sleep(0.2)
            await asyncio.gather(*map(self._advance, list(self.open.values())))

    async def drain(self, patience):
        """Until no Job is left, or none has ended for that long."""
        for each in self.open.values():
            each.seconds, each.will_fail = None if each.seconds is None else 0, False
        left, since = len(self.open), time.monotonic()
        while self.open and time.monotonic() < since + patience:
            await asyncio.sleep(0.2)
            if len(self.open) < left:
                left, since = len(self.open), time.monotonic()

    async def _advance(self, workload):
        seen = self._checker.jobs[workload.name]
        if seen.ended:
            await self._end(workload)
        elif workload.seconds is None:
            return
        elif workload.name.startswith(BARRED):
            if any(time.time() > each.created + workload.seconds for each in seen.pods.values()):
                await self._end(workload)
        elif seen.whole_since and not workload.doomed & seen.pods.keys():
            ran = time.time() - seen.whole_since
            if workload.will_fail and ran > workload.seconds / 2:
                await self._fail_a_member(workload, list(seen.pods.values()))
            elif ran > workload.seconds:
                await self._end(workload)

    async def _fail_a_member(self, workload, pods):
        pod = pods[-1]
        path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}"
        item = await self._client.send("GET", path)
        if not item or item["status"]["phase"] != "Running" or "deletionTimestamp" in item["metadata"]:
            return
        item["metadata"]["annotations"][DISMISSED] = ""
        item["status"] |= exited(item, 1)
        if await self._client.send("PUT", f"{path}/status", item):
            workload.will_fail = False
            workload.doomed = {each.uid for each in pods if each is pod or each.restarts_together}
            self._checker.tally["members failed" + (", with restart: gang" if pod.restarts_together else "")] += 1

    async def _end(self, workload):
        path = f"{workload.collection}/{workload.name}"
        await self._client.send("PATCH", path, {"metadata": {"annotations": {DISMISSED: ""}}})
        # The checker may hear that the pods have gone before it hears of that mark.
        self._checker.jobs[workload.name].dismissed = True
        await self._client.send("DELETE", f"{path}?propagationPolicy=Background")
        self._checker.tally[f"finished: {workload.name.partition('-')[0]}"] += 1
        del self.open[workload.name]


async def dismiss(client, namespace, name):
    """Without its finalizer it is not counted as a failure, after which its Job could wait minutes to replace it."""
    patch = {"metadata": {"annotations": {DISMISSED: ""}, "finalizers": None}}
    await client.send("PATCH", f"/api/v1/namespaces/{namespace}/pods/{name}", patch)
