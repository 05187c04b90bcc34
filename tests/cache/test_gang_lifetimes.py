"""Random histories in which members fail and a slow controller replaces them, among rivals, drains and owners."""

import os
import random
from collections import Counter

import pytest

from tests.build import cell, team
from tests.operators import kubeflow_pod, pytorch
from tests.world import World, fleet

FIRST_SEED = int(os.environ.get("BERTH_TEST_FIRST_SEED", 0))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("BERTH_TEST_SEEDS", 8)))


class History:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        teams = [team(name, rng.choice([cell(16, "subblock"), cell(8, "node"), cell(12)])) for name in "ab"]
        self.world = World(*fleet(3, 2, 2), *rng.choice([teams, teams, []]))
        self.jobs, self.needed, self.serial = {}, {}, 0

    def step(self):
        events = [self.arrive] * 3 + [self.restart_members] * 3 + [self.lose_member, self.reconcile] * 2
        self.rng.choice([*events, self.finish, self.finish, self.drain, self.wait, self.world.restart])()

    def arrive(self):
        rng, name = self.rng, f"t{self.serial}"
        workers = rng.randint(1, 3)
        least = rng.choice([workers, 1])
        restart = rng.choice(["OnFailure", "OnFailure", "Never"])
        self.serial += 1
        owner = pytorch(name, workers, rng.choice([2, 4, 8]), restart=restart, elasticPolicy={"minReplicas": least})
        owner["metadata"]["namespace"] = rng.choice(["a", "b", "other"])
        owner["metadata"]["annotations"] = rng.choice([{}, {"berth.dev/require-topology": "subblock"}])
        self.jobs[name], self.needed[name] = (owner, workers, rng.choice([0, 0, 0, 5])), least + 1
        self.world.apply(owner)
        self.create_pods(name)

    def create_pods(self, name):
        owner, workers, priority = self.jobs[name]
        for made in (kubeflow_pod(owner, "Master"), *(kubeflow_pod(owner, "Worker", n) for n in range(workers))):
            made["metadata"]["namespace"], made["spec"]["priority"] = owner["metadata"]["namespace"], priority
            if ("Pod", made["metadata"]["name"]) not in self.world.objects:
                self.world.apply(made)

    def reconcile(self):
        self.world.let_victims_go()
        for name in self.jobs:
            self.create_pods(name)

    def pods_of(self, name):
        return [each for each in self.world.pods() if each["metadata"]["name"].startswith(f"{name}-")]

    def running(self, name):
        live = (each for each in self.pods_of(name) if "deletionTimestamp" not in each["metadata"])
        return [each["metadata"]["name"] for each in live if "nodeName" in each["spec"]]

    def end(self, name):
        if manifest := self.world.objects.get(("Pod", name)):
            if self.rng.random() < 0.5:
                manifest["status"] = manifest.get("status", {}) | {"phase": "Failed"}
            else:
                manifest["metadata"]["deletionTimestamp"] = self.world.stamp(30)
            self.world.apply(manifest)
            self.world.delete("Pod", name)

    def lose_member(self):
        if running := [pod for name in self.jobs for pod in self.running(name)]:
            self.end(self.rng.choice(running))

    def restart_members(self):
        """Nothing else changes meanwhile, so a gang that ran whole runs whole again, and as guaranteed as it was."""
        world = self.world
        whole = [name for name, (_, workers, _) in self.jobs.items() if len(self.running(name)) == workers + 1]
        whole = [name for name in whole if self.needed[name] == len(self.running(name))]
        name = self.rng.choice(whole or [None])
        if not name or any(map(self.is_cordoned, self.running(name))):
            return
        pods, seen, was = self.running(name), len(world.evictions), self.is_guaranteed(f"{name}-master-0")
        for pod in self.rng.sample(pods, self.rng.choice([1, len(pods)])):
            self.end(pod)
        self.create_pods(name)
        if len(world.evictions) == seen:
            assert sorted(self.running(name)) == sorted(pods)
            assert self.is_guaranteed(f"{name}-master-0") or not was

    def is_guaranteed(self, pod):
        return self.world.cluster.capacity_class(self.world.cluster.pods.assignment(pod)) == "guaranteed"

    def is_cordoned(self, pod):
        return self.world.objects["Node", self.world.objects["Pod", pod]["spec"]["nodeName"]]["spec"]

    def finish(self):
        if self.jobs:
            self.delete(self.rng.choice(list(self.jobs)))

    def delete(self, name):
        del self.jobs[name]
        self.world.delete("PyTorchJob", name)
        self.world.delete("Pod", *(each["metadata"]["name"] for each in self.pods_of(name)))

    def drain(self):
        node = self.rng.choice([each for (kind, _), each in self.world.objects.items() if kind == "Node"])
        self.world.apply(node | {"spec": {} if node["spec"] else {"unschedulable": True}})
        for each in self.world.pods() if not node["spec"] else ():
            if each["spec"].get("nodeName") == node["metadata"]["name"]:
                self.end(each["metadata"]["name"])

    def wait(self):
        self.world.wait(self.rng.choice([5, 400]))

    def check_nothing_is_overbooked(self):
        bound = (each for each in self.world.pods() if "nodeName" in each["spec"])
        cards = Counter(
            (each["spec"]["nodeName"], gpu)
            for each in bound
            for gpu in each["metadata"]["annotations"]["berth.dev/gpus"].split(",")
        )
        assert max(cards.values(), default=0) <= 1

    def check_no_gang_stays_partial(self):
        for _ in range(3):
            self.reconcile()
            self.world.wait(601)
        self.reconcile()
        for name in self.jobs:
            running = self.running(name)
            assert not running or (f"{name}-master-0" in running and len(running) >= self.needed[name]), name


@pytest.mark.parametrize("seed", SEEDS)
def test_gangs_stay_whole_and_leave_nothing_behind(seed):
    history = History(seed)
    for _ in range(80):
        history.step()
        history.check_nothing_is_overbooked()
    history.check_no_gang_stays_partial()
    for name in list(history.jobs):
        history.delete(name)
    state = history.world.cluster.engine._cluster
    assert (state.assignments, state.main_gang) == ({}, {})
