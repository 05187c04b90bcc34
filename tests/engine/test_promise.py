"""The promise, held against a random history of arrivals, finishes, failures, edits and restarts.

What a team may expect is worked out from its spec, its pods and the standing that users are shown. Where its cells
are seated is the engine's business, and is never read here.
"""

import os
import random
from collections import Counter

import pytest

from tests.build import cell, node, pod, team
from tests.world import World, with_agent

TENANTS = ["a", "b", "c"]
CPU_PER_GPU = 8
CELLS = [cell(8, "node"), cell(16, "subblock"), cell(4, "node", 2), cell(2, "NVLINK"), cell(12), cell(20, "block")]
FIRST_SEED = int(os.environ.get("BERTH_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("BERTH_TEST_SEEDS", 40)))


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
        events = (
            [self.arrive] * 9
            + [self.finish] * 4
            + [self.world.let_victims_go] * 2
            + [self.ask_for_the_rest, self.ask_for_a_cell]
        )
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
        before, outranked = self.guaranteed_gangs(), self.outranked()
        self.world.restart()
        assert before - outranked <= self.guaranteed_gangs() | set(self.world.victims())

    def intrude(self):
        """Another scheduler places a pod in what is really free."""
        host = self.rng.choice(list(self.nodes))
        name, gpus, cpu = f"foreign-{self.name()}", self.rng.choice([0, 1]), 6
        if ("Node", host) in self.world.objects and len(self.nodes[host]) == 1:
            size = int(self.nodes[host][0]["status"]["allocatable"]["nvidia.com/gpu"])
            here = [self.needs(each) for each in self.world.pods() if each["spec"].get("nodeName") == host]
            cpu_fits = sum(each.amount("cpu") for each in here) + cpu * 1000 <= size * CPU_PER_GPU * 1000
            if cpu_fits and sum(each.gpus.count for each in here) + gpus <= size:
                self.world.apply(pod(f"{name}-0", gpus, cpu=cpu, on=host, gang=name, spec={"schedulerName": "other"}))

    def wait(self):
        self.world.wait(400)

    def ask_for_the_rest(self):
        """A team gets as many GPUs as it was promised and does not use."""
        tenant, name = self.rng.choice(TENANTS), self.name()
        self.remove([each for each in self.pods_of(tenant) if "nodeName" not in each["spec"]])
        self.remove(self.urgent_borrowers(tenant))
        if (free := self.unused(tenant)) > 0:
            self.world.submit(name, free, 1, namespace=tenant)
            self.expect_guaranteed(name)

    def ask_for_a_cell(self):
        """A team that runs nothing gets any of its cells in the shape promised, with its part of the nodes' CPU."""
        tenant, name = self.rng.choice(TENANTS), self.name()
        self.remove(self.pods_of(tenant))
        if ("VirtualCluster", tenant) not in self.world.objects or self.world.cluster.tenants.status(tenant).problems:
            return
        promised = self.rng.choice(self.world.objects["VirtualCluster", tenant]["spec"]["guarantees"])
        gpus, within = promised["gpus"], promised.get("within")
        if within == "NVLINK":
            self.world.submit(name, 1, gpus, cpu=gpus * CPU_PER_GPU, namespace=tenant, gpu_link=within)
        else:
            shape = {"require_topology": within} if within else {}
            self.world.submit(name, gpus, 1, cpu=CPU_PER_GPU, namespace=tenant, **shape)
        self.expect_guaranteed(name)

    def expect_guaranteed(self, name):
        self.world.let_victims_go()
        assert self.world.guaranteed(name), self.world.why(name)
        if self.rng.random() < 0.7:
            self.world.finish(name)

    def remove(self, pods):
        self.world.delete("Pod", *(each["metadata"]["name"] for each in pods))
        self.world.let_victims_go()

    def pods_of(self, tenant):
        return [each for each in self.world.pods() if each["metadata"].get("namespace") == tenant]

    def urgent_borrowers(self, tenant):
        """A team's gangs do not evict its higher priorities, even from the devices that it was promised."""
        return [each for each in self.pods_of(tenant) if each["spec"].get("priority") and not self.is_guaranteed(each)]

    def needs(self, manifest):
        return self.world.cluster.pods.by_uid[manifest["metadata"]["name"]].requirements

    def is_guaranteed(self, manifest):
        cluster = self.world.cluster
        assignment = cluster.pods.assignment(manifest["metadata"]["name"])
        return bool(assignment and assignment.gang) and cluster.capacity_class(assignment) == "guaranteed"

    def unused(self, tenant):
        """The GPUs that it was promised, less those that it uses and those that it has been told it lacks."""
        if ("VirtualCluster", tenant) not in self.world.objects:
            return 0
        guarantees = self.world.objects["VirtualCluster", tenant]["spec"]["guarantees"]
        used = sum(self.needs(each).gpus.count for each in self.pods_of(tenant) if self.is_guaranteed(each))
        promised = sum(each["gpus"] * each["count"] for each in guarantees)
        return promised - self.world.cluster.tenants.status(tenant).unseated - used

    def guaranteed_gangs(self):
        """Those with a pod on a GPU node. A gang that has only members without GPUs left uses no cell."""
        live = (each for each in self.world.pods() if self.is_live(each) and each["spec"]["nodeName"] != "cpu")
        return {gang_of(each) for each in live if self.is_guaranteed(each)}

    def outranked(self):
        """The gangs whose cells a higher priority of their own team may take at any time."""
        pods = self.world.pods()
        urgent = {p["metadata"].get("namespace") for p in pods if p["spec"].get("priority") and not self.is_live(p)}
        return {gang_of(p) for p in pods if p["metadata"].get("namespace") in urgent and not p["spec"].get("priority")}

    def is_live(self, manifest):
        return "nodeName" in manifest["spec"] and "deletionTimestamp" not in manifest["metadata"]

    def check_nobody_waits_who_fits(self):
        """Pods of one GPU fit a team's unused GPUs in any shape, if no pod has more than its part of the CPU."""
        cluster = self.world.cluster
        reasons = {key: cluster.engine.why(key) for key in cluster.pods.waiting}
        assert all(reasons.values())
        for tenant in TENANTS:
            waiting = {key: [*cluster.pods.unplaced(key)] for key in reasons if key.split("/")[1] == tenant}
            held = {key for key in waiting if reasons[key].code in ("MakingRoom", "Holding")}
            pods = [self.needs(each) for each in self.pods_of(tenant) if self.is_guaranteed(each)]
            pods += [member.requirements for key in held for member in waiting[key]]
            if not waiting or not all(map(is_modest, pods)) or ("VirtualCluster", tenant) not in self.world.objects:
                continue
            if cluster.tenants.status(tenant).problems or any(map(self.is_live, self.urgent_borrowers(tenant))):
                continue
            free = self.unused(tenant) - sum(member.requirements.gpus.count for key in held for member in waiting[key])
            for key, members in waiting.items():
                first = members[0].annotations
                plain = not first.require and first.capacity != "borrowed" and len(members) == first.gang_size
                small = all(each.requirements.gpus.count == 1 and is_modest(each.requirements) for each in members)
                if plain and small and key not in held and reasons[key].code != "HeldForOthers":
                    assert free < len(members), f"{key} fits its cells, but: {reasons[key]}"

    def check_no_team_has_more_than_it_was_promised(self):
        for tenant in self.world.cluster.tenants.items:
            if not self.world.cluster.tenants.status(tenant).problems:
                pods = [
                    self.needs(each) for each in self.pods_of(tenant) if self.is_guaranteed(each) and self.is_live(each)
                ]
                guarantees = self.world.objects["VirtualCluster", tenant]["spec"]["guarantees"]
                used = sum(each.gpus.count * (30 / 80 if each.gpus.shares else 1) for each in pods)
                assert used <= sum(each["gpus"] * each["count"] for each in guarantees)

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


def gang_of(manifest):
    return manifest["metadata"]["annotations"]["berth.dev/gang"]


def is_modest(requirements):
    return not requirements.gpus.shares and requirements.amount("cpu") <= requirements.gpus.count * CPU_PER_GPU * 1000


@pytest.mark.parametrize("seed", SEEDS)
def test_the_promise_holds_after_every_event(seed):
    history = History(seed)
    world = history.world
    for _ in range(120):
        safe = {gang for gang in history.guaranteed_gangs() if world.runs(gang)} - history.outranked()
        seen, names = len(world.evictions), {name for _, name in world.objects}
        event = history.step()
        history.check_nobody_waits_who_fits()
        history.check_no_team_has_more_than_it_was_promised()
        history.check_nothing_is_overbooked()
        # A team's own higher priority takes its cells, and may leave the lower to run on as a borrower.
        new = [each for each in world.pods() if each["metadata"]["name"] not in names]
        urgent = {each["metadata"].get("namespace") for each in new if each["spec"].get("priority")}
        for eviction in world.evictions[seen:]:
            _, namespace, gang = eviction.gang.split("/")
            for_another = eviction.for_gang and eviction.for_gang.split("/")[1] != namespace
            if for_another and gang in safe and namespace not in urgent:
                assert event in (history.edit, history.fail, history.lose_member)
            assert not gang.startswith("foreign")
