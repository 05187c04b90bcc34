"""The faults. Each has its own random numbers, so that a seed fixes what is done though not how things interleave."""

import asyncio
import signal
import subprocess
import time
from collections import Counter
from datetime import UTC, datetime, timedelta

from tests.build import cell, pod
from tests.faults.client import collection
from tests.faults.flow import dismiss
from tests.faults.rules import UNRECOVERED
from tests.faults.stage import NODES

_NODES = "/api/v1/nodes"
_RECOVERY_SECONDS = 120


class Faults:
    def __init__(self, stage, client, checker, replicas, recorder):
        self._stage, self._client, self._checker, self._replicas = stage, client, checker, replicas
        self._recorder = recorder
        self._cells = {}
        self._troubled = set()
        self.mid_gang = Counter()
        """The faults that were seen to leave a gang bound in part."""

    async def inflict(self, name, number, random):
        """If the replicas do not recover, that is a broken rule, and the run goes on with new ones."""
        try:
            await getattr(self, name)(await self.leader() if name in HEAVY else self._leader, random)
            if name in HEAVY:
                await self.leader()
        except (AssertionError, subprocess.TimeoutExpired) as error:
            self._checker.violate(UNRECOVERED, f"fault {number}, {name}", str(error))
            if name in HEAVY:
                await asyncio.gather(*(replica.replace() for replica in self._replicas))

    async def leader(self, other_than=None):
        deadline = time.monotonic() + _RECOVERY_SECONDS
        while True:
            for replica in self._replicas:
                if replica is not other_than and await replica.leads():
                    self._leader = replica
                    return replica
            assert time.monotonic() < deadline, f"no replica has led for {_RECOVERY_SECONDS} s"
            await asyncio.sleep(0.5)

    # These stop the leader, and so come one at a time.

    async def kill(self, leader, _):
        await self._strike_mid_gang("kill", leader, signal.SIGKILL)
        await leader.end(signal.SIGKILL)
        leader.proxy.cut()
        leader.proxy.resume()
        leader.start()

    async def pause(self, leader, random):
        """The binds that it had sent arrive when its successor is at work."""
        await self._strike_mid_gang("pause", leader, signal.SIGSTOP)
        await self.leader(other_than=leader)
        await asyncio.sleep(random.uniform(0, 1))
        leader.proxy.resume()
        leader.process.send_signal(signal.SIGCONT)
        await asyncio.sleep(1)

    async def restart_api_server(self, *_):
        await asyncio.to_thread(self._stage.restart_api_server)

    async def partition(self, leader, _):
        leader.proxy.stall()
        await self.leader(other_than=leader)
        leader.proxy.resume()

    async def silence_watch(self, leader, _):
        if watches := leader.proxy.silence("/api/v1/pods?"):
            _, unnoticed = await asyncio.wait(watches, timeout=60)
            assert not unnoticed, "the leader did not give up on a silent watch"

    async def terminate(self, leader, _):
        assert await leader.end(signal.SIGTERM) == 0, "the leader did not end cleanly"
        leader.start()

    # These overlap each other and the rest.

    async def cut(self, leader, _):
        leader.proxy.cut()

    async def stall(self, leader, random):
        leader.proxy.stall()
        await asyncio.sleep(random.uniform(0.5, 2))
        leader.proxy.unstall()

    async def lose_answers(self, leader, random):
        leader.proxy.lose_answers(random.randint(1, 4))

    async def throttle(self, leader, random):
        leader.proxy.throttle(random.uniform(0.5, 2))

    async def kill_recorder(self, _, random):
        """For long enough to overlap a change of leader, and for whole jobs to come and go."""
        await self._recorder.kill_for(random.uniform(5, 25))

    async def compact(self, *_):
        revision = (await self._client.send("GET", "/api/v1/pods?limit=1"))["metadata"]["resourceVersion"]
        await asyncio.to_thread(self._stage.compact, revision)

    async def delete_node(self, _, random):
        """Its pods go with it, and an empty one of the same name comes later."""
        node = await self._remove_node(random)
        path = f"/api/v1/pods?fieldSelector=spec.nodeName={node['metadata']['name']}"
        for meta in (each["metadata"] for each in (await self._client.send("GET", path))["items"]):
            await dismiss(self._client, meta["namespace"], meta["name"])
            path = f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}?gracePeriodSeconds=0"
            await self._client.send("DELETE", path)
        await self._restore_node(node, random.uniform(3, 15))

    async def flap_node(self, _, random):
        """It is absent for a moment, and its pods run on."""
        await self._restore_node(await self._remove_node(random), random.uniform(0.1, 2))

    async def crowd(self, _, random):
        """kube-scheduler puts pods on GPU nodes, each large enough to keep a whole-node pod off."""
        for node in random.sample([each for each in NODES if "h100" in each["metadata"]["name"]], 3):
            spec = {
                "schedulerName": "default-scheduler",
                "nodeSelector": {"kubernetes.io/hostname": node["metadata"]["name"]},
            }
            manifest = pod(f"cpu-{random.getrandbits(40)}", cpu=72, sleep=random.randint(5, 60), spec=spec)
            await self._client.send("POST", "/api/v1/namespaces/default/pods", manifest)

    async def edit_guarantee(self, _, random):
        await self._promise(
            lasting=random.choice([[], [], [cell(8, "node")], [cell(16, "subblock")], [cell(4, count=4)]])
        )

    async def book(self, _, random):
        """A guarantee that starts soon, and does not last."""
        start = datetime.now(UTC).replace(microsecond=0) + timedelta(seconds=random.randint(2, 15))
        end = start + timedelta(seconds=random.randint(10, 25))
        await self._promise(booked=[cell(16, "subblock", until=end.isoformat(), **{"from": start.isoformat()})])

    async def _promise(self, **cells):
        self._cells |= cells
        # The webhook refuses a date that has passed, if the stored object does not have it.
        ahead = (datetime.now(UTC) + timedelta(seconds=5)).isoformat()
        guarantees = [each for some in self._cells.values() for each in some if each.get("until", ahead) >= ahead]
        await self._client.send("PATCH", f"{collection('VirtualCluster')}/lab", {"spec": {"guarantees": guarantees}})

    async def _strike_mid_gang(self, fault, leader, number):
        caught = leader.proxy.catch_mid_gang()
        await asyncio.wait([caught], timeout=15)
        for _ in range(40 if caught.done() else 0):
            if self._checker.jobs[caught.result()].partial_since:
                self.mid_gang[fault] += 1
                break
            await asyncio.sleep(0.05)
        leader.process.send_signal(number)

    async def _remove_node(self, random):
        node = random.choice([each for each in NODES if each["metadata"]["name"] not in self._troubled])
        self._troubled.add(node["metadata"]["name"])
        await self._client.send("DELETE", f"{_NODES}/{node['metadata']['name']}")
        return node

    async def _restore_node(self, node, seconds):
        await asyncio.sleep(seconds)
        await self._client.send("POST", _NODES, node)
        self._troubled.remove(node["metadata"]["name"])


HEAVY = "kill", "pause", "restart_api_server", "kill", "partition", "silence_watch", "terminate"
LIGHT = (
    "cut",
    "stall",
    "lose_answers",
    "throttle",
    "compact",
    "delete_node",
    "flap_node",
    "crowd",
    "kill_recorder",
    "edit_guarantee",
    "book",
)
