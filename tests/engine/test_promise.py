"""The promise, held against a random history of arrivals, finishes, failures, edits and restarts."""

import os
import random
from collections import Counter

import pytest

from berth.engine.cycle.decisions import Cause
from tests.build import cell, node, pod, team
from tests.world import World, with_agent

TENANTS = ["a", "b", "c"]
CPU_PER_GPU = 8
CELLS = [cell(8, "node"), cell(16, "subblock"), cell(4, "node", 2), cell(2, "NVLINK"), cell(12), cell(20, "block")]
SEEDS = range(int(os.environ.get("BERTH_TEST_SEEDS", 40)))


class History:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.serial = 0
        self.nodes = {}
        for rack in range(rng.randint(2, 4)):
            for position in range(rng.randint(1, 4)):
                gpus = rng.choice([8, 8, 8, 4])
                manifest = node(f"n{rack}{position}", gpus, f"{rack // 2}/{rack}", cpu=gpus * CPU_PER_GPU)
                self.nodes[f"n{rack}{position}"] = with_agent(manifest)[: rng.choice([2, 2, 2, 1])]
        manifests = [each for some in self.nodes.values() for each in some]
        self.world = World(*manifests, node("cpu", 0, cpu=8), *map(self.random_team, TENANTS))

    def random_team(self, name):
        borrowing = {"limits": self.rng.choice([{}, {}, {"H100": 8}]), "weight": self.rng.choice([0, 1, 2])}
        return team(name, *self.rng.sample(CELLS, self.rng.randint(1, 2)), borrowing=borrowing)

    def name(self):
        self.serial += 1
        return f"g{self.serial}"

    def step(self):
        events = [self.arrive] * 9 + [self.finish] * 4 + [self.world.let_victims_go] * 2 + [self.probe] * 2
        events += [self.fail, self.mend, self.edit, self.restart, self.intrude, self.lose_member, self.wait]
        event = self.rng.choice(events)
        event()
        return event

    def arrive(self):
        rng, name = self.rng, self.name()
        extras = [{}] * 6 + [{"gpu_memory": "30Gi"}, {"max_runtime": "5m"}, {"require_topology": "subblock"}]
        extras += [{"capacity": "guaranteed"}, {"capacity": "borrowed"}, {"spec": {"preemptionPolicy": "Never"}}]
        options = {"namespace": rng.choice([*TENANTS, "other"]), **rng.choice(extras)}
        pods, gpus = rng.choice([(1, 1), (1, 1), (1, 2), (1, 4), (1, 8), (2, 8), (3, 2), (2, 1), (1, 0)])
        if rng.random() < 0.1:
            gang = {"gang": name, "gang_size": 2, "cpu": 3, **options}
            self.world.apply(pod(f"{name}-0", 4, **gang), pod(f"{name}-1", **gang))
        else:
            cpu = rng.choice([2, 8, 8, 20]) * max(gpus, 1)
            if pods == 1 and options.pop("gpu_memory", None):
                options["fraction"] = 30 / 80
            self.world.submit(name, pods, gpus, rng.choice([0, 0, 0, 5]), cpu=cpu, **options)

    def finish(self):
        if pods := self.world.pods():
            self.world.finish(self.rng.choice(pods)["metadata"]["annotations"]["berth.dev/gang"])

    def lose_member(self):
        running = [
            each for each in self.world.pods() if self.is_live(each) and each["spec"]["schedulerName"] == "berth"
        ]
        if running:
            lost = self.rng.choice(running)
            self.world.delete("Pod", lost["metadata"]["name"])
            del lost["spec"]["nodeName"], lost["status"]
            lost["metadata"]["annotations"].pop("berth.dev/gpus", None)
            self.world.apply(lost)

    def fail(self):
        name = self.rng.choice(list(self.nodes))
        manifest, *inventory = self.nodes[name]
        if ("Node", name) not in self.world.objects:
            return
        match self.rng.choice(["cordon", "card", "flap", "gone"]):
            case "flap":
                self.world.delete("Node", name)
                self.world.apply(manifest)
            case "cordon":
                self.world.apply(manifest | {"spec": {"unschedulable": True}})
            case "card" if inventory:
                spec = inventory[0]["spec"]
                self.world.apply(inventory[0] | {"spec": spec | {"devices": spec["devices"][1:]}})
            case _:
                self.world.delete("Node", name)
                for each in self.world.pods():
                    if each["spec"].get("nodeName") == name:
                        self.world.delete("Pod", each["metadata"]["name"])

    def mend(self):
        self.world.apply(*self.rng.choice(list(self.nodes.values())))

    def edit(self):
        name = self.rng.choice(TENANTS)
        if self.rng.random() < 0.2 and ("VirtualCluster", name) in self.world.objects:
            self.world.delete("VirtualCluster", name)
        else:
            self.world.apply(self.random_team(name))

    def restart(self):
        before, owners = self.guaranteed_gangs(), set(self.world.cluster.engine._seat_map.guaranteed)
        self.world.restart()
        # A waiting gang of a higher priority may take its tenant's cells, as it may at any time.
        ledger = self.world.cluster.engine._cluster
        taken = (
            assignment
            for gang in self.world.cluster.engine._seat_map.guaranteed - owners
            for assignment in ledger.of_gang(gang)
        )
        if not any(assignment.policy.priority for assignment in taken):
            assert before <= self.guaranteed_gangs() | set(self.world.victims())

    def intrude(self):
        """Another scheduler places a pod in what is really free."""
        host = self.rng.choice(list(self.nodes))
        name, gpus, cpu = f"foreign-{self.name()}", self.rng.choice([0, 1]), 6
        ledger = self.world.cluster.engine._cluster
        if host in ledger.nodes and len(self.nodes[host]) == 1:
            room = ledger.free_room(ledger.nodes[host])
            if room.free["cpu"] >= cpu * 1000 and len(room.cards.idle()) >= gpus:
                self.world.apply(pod(f"{name}-0", gpus, cpu=cpu, on=host, gang=name, spec={"schedulerName": "other"}))

    def wait(self):
        self.world.wait(400)

    def probe(self):
        """Ask for all that some free part of a tenant's cells holds."""
        tenant, name = self.rng.choice(TENANTS), self.name()
        if free := [(gpus, cpu) for gpus, cpu in self.free_parts(tenant) if gpus and cpu > 0]:
            gpus, cpu = self.rng.choice(free)
            pods = sum(other >= gpus and its_cpu >= cpu for other, its_cpu in free)
            self.world.submit(name, pods, gpus, cpu=f"{cpu}m", namespace=tenant)
            seen = len(self.world.evictions)
            self.world.let_victims_go()
            if not any(each.cause is Cause.PRIORITY for each in self.world.evictions[seen:]):
                assert self.world.guaranteed(name), self.world.why(name)

    def free_parts(self, tenant):
        """Idle GPUs and free CPU in each sound seat, counted here from the pods and not by the engine."""
        engine = self.world.cluster.engine
        for seat in engine._seat_map.seats(tenant):
            host, here = engine.nodes[seat.node], engine._cluster.on(seat.node)
            if not host.taints and all(assignment.gang for assignment in here):
                own = [assignment for assignment in here if assignment.uid in seat.users]
                idle = {gpu for gpu in seat.gpus if host.devices.gpus[gpu].healthy} - {g for b in own for g in b.gpus}
                yield len(idle), len(seat.gpus) * CPU_PER_GPU * 1000 - sum(b.requirements.amount("cpu") for b in own)

    def guaranteed_gangs(self):
        seat_map = self.world.cluster.engine._seat_map
        return {
            each["metadata"]["annotations"]["berth.dev/gang"]
            for each in self.world.pods()
            if self.is_live(each) and each["metadata"]["name"] in seat_map.seat_of
        }

    def is_live(self, manifest):
        return "nodeName" in manifest["spec"] and "deletionTimestamp" not in manifest["metadata"]

    def check_nobody_waits_who_fits(self):
        workloads, engine = self.world.cluster.pods, self.world.cluster.engine
        for key in workloads.waiting:
            members = list(workloads.gangs[key].values())
            first, ask = members[0], members[0].requirements.gpus
            plain = not (
                ask.shares or first.annotations.require or first.annotations.capacity == "borrowed" or first.blocked
            )
            whole = len(members) == first.annotations.gang_size and all(
                m.requirements == first.requirements for m in members
            )
            if plain and whole and ask.count and not engine._cluster.of_gang(key):
                cpu = first.requirements.amount("cpu")
                room = sum(min(gpus // ask.count, max(0, free) // cpu) for gpus, free in self.free_parts(first.tenant))
                assert room < len(members), f"{key} fits its cells, but: {engine.why(key)}"
            assert engine.why(key)

    def check_nothing_is_overbooked(self):
        cpus, gpus, cards = Counter(), Counter(), Counter()
        for each in self.world.pods():
            if host := each["spec"].get("nodeName"):
                shape = self.world.cluster.pods.by_uid[each["metadata"]["name"]].requirements
                cpus[host] += shape.amount("cpu")
                gpus[host] += 0 if shape.gpus.shares else shape.gpus.count
                for gpu in filter(None, each["metadata"]["annotations"].get("berth.dev/gpus", "").split(",")):
                    cards[host, gpu] += 30 if shape.gpus.shares else 80
        for host, some in self.nodes.items():
            size = int(some[0]["status"]["allocatable"]["nvidia.com/gpu"])
            assert gpus[host] <= size
            assert cpus[host] <= size * CPU_PER_GPU * 1000
        assert max(cards.values(), default=0) <= 80


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promise_holds_after_every_event(seed):
    history = History(seed)
    world = history.world
    for _ in range(120):
        safe = {gang for gang in history.guaranteed_gangs() if world.runs(gang)}
        seen, owners = len(world.evictions), set(world.cluster.engine._seat_map.guaranteed)
        event = history.step()
        history.check_nobody_waits_who_fits()
        history.check_nothing_is_overbooked()
        ledger = world.cluster.engine._cluster
        # A tenant's own higher priority takes its cells, and may leave the lower to run on as a borrower.
        newcomers = (b for gang in world.cluster.engine._seat_map.guaranteed - owners for b in ledger.of_gang(gang))
        reshuffled = {assignment.policy.tenant for assignment in newcomers if assignment.policy.priority}
        for eviction in world.evictions[seen:]:
            _, namespace, gang = eviction.gang.split("/")
            for_another = eviction.for_gang and eviction.for_gang.split("/")[1] != namespace
            if for_another and gang in safe and namespace not in reshuffled:
                assert event in (history.edit, history.fail, history.lose_member, history.restart)
            assert not gang.startswith("foreign")
