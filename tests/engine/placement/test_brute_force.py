"""The engine against exhaustive search, on small random clusters. The search here shares no code with it."""

import random
from collections import Counter
from functools import cache
from itertools import combinations, product

import pytest

from tests.build import BLOCK, SUBBLOCK, job, node, plan, pod, topo

RANK = {"SYS": 1, "NODE": 2, "PHB": 3, "PXB": 4, "PIX": 5, "NV1": 6, "NV2": 7}
BANDWIDTH = {1: 6, 2: 8, 3: 10, 4: 11, 5: 12, 6: 25, 7: 50}
FLOOR = {None: 0, "PHB": 3, "PIX": 5, "NVLINK": 6}
LEVELS = ["node", "subblock", "block", None]
CARD_GIB = 40


class Machine:
    """A random node, some of whose GPUs are in use."""

    def __init__(self, rng, name, most_gpus=5):
        self.name, self.cpu = name, rng.choice([8, 16, 32])
        gpus = rng.randint(1, most_gpus)
        self.links = {pair: rng.choice(list(RANK)) for pair in combinations(range(gpus), 2)}
        self.free = tuple(rng.choice([CARD_GIB] * 4 + [0, 10, 25]) for _ in range(gpus))
        labels = {BLOCK: rng.choice("ab"), SUBBLOCK: rng.choice("12")}
        self.labels = {key: value for key, value in labels.items() if rng.random() > 0.1}
        if self.labels.keys() == {SUBBLOCK}:
            self.labels[SUBBLOCK] += "-apart"  # Or its block could be told from its neighbours'.

    def manifests(self):
        pairs = {link: " ".join(f"{a}{b}" for (a, b), its in self.links.items() if its == link) for link in RANK}
        gpus = len(self.free)
        yield node(self.name, gpus, cpu=self.cpu, mib=CARD_GIB * 1024, links=topo(gpus, **pairs), labels=self.labels)
        for gpu, free in enumerate(self.free):
            if free < CARD_GIB:
                yield pod(f"{self.name}-{gpu}", on=self.name, devices=gpu, gpu_memory=f"{CARD_GIB - free}Gi")

    def domain(self, level):
        block, subblock = self.labels.get(BLOCK), self.labels.get(SUBBLOCK)
        return {"node": self.name, "subblock": subblock and (block, subblock), "block": block, None: "all"}[level]

    def ranks(self, gpus):
        return [RANK[self.links[pair]] for pair in combinations(sorted(gpus), 2)]

    def grade(self, gpus):
        reached = {gpus[0]}
        for _ in gpus:
            reached |= {b for a in reached for b in gpus if a != b and self.ranks((a, b))[0] >= 6}
        return len(reached) == len(gpus), min(self.ranks(gpus)), sum(map(BANDWIDTH.get, self.ranks(gpus)))

    def sets(self, free, gpus, gib, link):
        usable = [gpu for gpu, left in enumerate(free) if left >= gib]
        return [s for s in combinations(usable, gpus) if min(self.ranks(s), default=9) >= FLOOR[link]]

    def capacity(self, gpus, gib, link, cpu):
        @cache
        def most(free):
            after = (
                tuple(left - gib * (g in s) for g, left in enumerate(free)) for s in self.sets(free, gpus, gib, link)
            )
            return max((1 + most(left) for left in after), default=0)

        return min(most(self.free), self.cpu // cpu)


def sharing(manifest, gib, as_fraction):
    """A pod or a Job, made to ask for this much of each card."""
    if gib < CARD_GIB:
        said = {"gpu-fraction": str(gib / CARD_GIB)} if as_fraction else {"berth.dev/gpu-memory": f"{gib}Gi"}
        manifest["spec"].get("template", manifest)["metadata"]["annotations"] |= said
    return manifest


def cluster_of(machines):
    return [manifest for machine in machines for manifest in machine.manifests()]


def tightest(machines, holds):
    """The index of the first level with a domain whose machines satisfy `holds`."""
    for index, level in enumerate(LEVELS):
        domains = {machine.domain(level) for machine in machines} - {None}
        if any(holds([m for m in machines if m.domain(level) == domain]) for domain in domains):
            return index
    return None


@pytest.mark.parametrize("seed", range(400))
def test_like_pods_get_the_best_level_whenever_they_fit(seed):
    rng = random.Random(seed)
    machines = {name: Machine(rng, name) for name in "pqrstuvw"[: rng.randint(1, 8)]}
    pods, gpus, cpu = rng.randint(1, 7), rng.choice([1, 1, 2, 2, 3]), rng.choice([1, 4, 8])
    gib, link, require = (
        rng.choice([CARD_GIB, CARD_GIB, 15]),
        rng.choice([None, *FLOOR]),
        rng.choice([None, *LEVELS]),
    )
    wishes = {"gpu_link": link, "require_topology": require}
    request = job("j", pods, gpus, cpu=cpu, **{key: value for key, value in wishes.items() if value})
    planned = list(plan(*cluster_of(machines.values()), sharing(request, gib, seed % 2)).values())

    eligible = [machine for machine in machines.values() if machine.domain(require)]
    best = tightest(eligible, lambda some: sum(m.capacity(gpus, gib, link, cpu) for m in some) >= pods)
    if best is None or best > LEVELS.index(require):
        assert all(each.node is None and each.reason for each in planned)
        return
    assert all(each.node for each in planned)
    used = [machines[each.node] for each in planned]
    assert set(used) <= set(eligible)
    assert tightest(used, lambda some: len(some) == pods) == best
    for each, machine in zip(planned, used, strict=True):
        assert each.gpus in machine.sets(machine.free, gpus, gib, link)
        assert used.count(machine) * cpu <= machine.cpu
    for (name, gpu), users in Counter((each.node, gpu) for each in planned for gpu in each.gpus).items():
        assert users * gib <= machines[name].free[gpu]
    for level in LEVELS:
        for domain in {machine.domain(level) for machine in used} - {None}:
            ranks = [each.rank for each in planned if machines[each.node].domain(level) == domain]
            assert ranks == list(range(ranks[0], ranks[-1] + 1))


@pytest.mark.parametrize("seed", range(200))
def test_a_pod_gets_the_best_gpu_set_in_the_cluster(seed):
    rng = random.Random(seed)
    machines = {name: Machine(rng, name, most_gpus=8) for name in "pqr"}
    gpus, link = rng.randint(2, 4), rng.choice([None, None, *FLOOR])
    planned = plan(*cluster_of(machines.values()), pod("x", gpus, **({"gpu_link": link} if link else {})))["x"]

    grades = [m.grade(s) for m in machines.values() for s in m.sets(m.free, gpus, CARD_GIB, link)]
    assert (planned.node and machines[planned.node].grade(planned.gpus)) == max(grades, default=None)


@pytest.mark.parametrize("seed", range(200))
def test_unlike_pods_get_the_best_level_whenever_they_fit(seed):
    rng = random.Random(seed)
    machines = {name: Machine(rng, name) for name in "pqrs"[: rng.randint(2, 4)]}
    shapes = [(rng.randint(0, 2), rng.choice([2, 5, 7, 12])) for _ in range(3)]
    asks = [rng.choice(shapes) for _ in range(rng.randint(2, 5))]
    gang = [pod(f"m{n}", gpus, cpu=cpu, gang="g", gang_size=len(asks)) for n, (gpus, cpu) in enumerate(asks)]
    planned = plan(*cluster_of(machines.values()), *gang)

    def fits(choice):
        here = {m: [ask for ask, its in zip(asks, choice, strict=True) if its is m] for m in choice}
        return all(
            sum(gpus for gpus, _ in some) <= m.free.count(CARD_GIB) and sum(cpu for _, cpu in some) <= m.cpu
            for m, some in here.items()
        )

    best = tightest(list(machines.values()), lambda some: any(map(fits, product(some, repeat=len(asks)))))
    if best is None:
        assert all(each.node is None and each.reason for each in planned.values())
        return
    used = [machines[each.node] for each in planned.values()]
    assert fits(used)
    assert tightest(used, lambda some: len(some) == len(asks)) == best
    taken = [(each.node, gpu) for each in planned.values() for gpu in each.gpus]
    assert len(set(taken)) == sum(gpus for gpus, _ in asks)


def spans(names):
    """How many blocks, sub-blocks and nodes there are among nodes named like `a0-1`."""
    return tuple(len({name[:length] for name in names}) for length in (1, 2, 4))


@pytest.mark.parametrize("master", [False, True])
@pytest.mark.parametrize("seed", range(150))
def test_a_gang_spans_the_fewest_domains_inside_the_fullest_that_holds_it(seed, master):
    rng = random.Random(seed)
    racks = [f"{block}{rack}" for block in "abc" for rack in range(rng.randint(1, 3))]
    room = {f"{rack}-{n}": rng.choice([1, 1, 2]) for rack in racks for n in range(rng.randint(1, 3))}
    pods = rng.randint(3, sum(room.values()))
    cluster = [node(name, 4 * slots, f"{name[0]}/{name[1]}") for name, slots in room.items()]
    gang = [pod(f"m{n}", 4, cpu=1 + (master and not n), gang="g", gang_size=pods, rank=n) for n in range(pods)]
    used = [each.node for each in plan(*cluster, *gang).values()]

    def room_in(prefix):
        return sum(slots for name, slots in room.items() if name.startswith(prefix))

    def best_in(prefix):
        inside = [rack for rack in racks if rack.startswith(prefix)]
        for some in (some for size in range(len(inside)) for some in combinations(inside, size + 1)):
            nodes = sorted((name for name in room if name[:2] in some), key=room.get, reverse=True)
            if enough := [n + 1 for n in range(len(nodes)) if sum(map(room.get, nodes[: n + 1])) >= pods]:
                yield spans(nodes[: enough[0]])

    holders = next(
        found for length in (2, 1, 0) if (found := {r[:length] for r in racks if room_in(r[:length]) >= pods})
    )
    [top] = [prefix for prefix in holders if used[0].startswith(prefix)]
    assert room_in(top) == min(map(room_in, holders))
    assert spans(used) == min(best_in(top))
    assert used == sorted(used)


@pytest.mark.parametrize("seed", range(300))
def test_unlike_shares_are_placed_whenever_they_fit(seed):
    rng = random.Random(seed)
    machines = {name: Machine(rng, name, most_gpus=4) for name in "pq"[: rng.randint(1, 2)]}
    shapes = [(rng.choice([1, 1, 2]), rng.choice([9, 12, 16, CARD_GIB]), rng.choice([None, "PIX"])) for _ in range(3)]
    asks = [rng.choice(shapes) for _ in range(rng.randint(3, 7))]
    gang = []
    for n, (gpus, gib, link) in enumerate(asks):
        member = pod(f"m{n}", gpus, gang="g", gang_size=len(asks), **({"gpu_link": link} if link else {}))
        gang.append(sharing(member, gib, (seed + gib) % 3 == 0))
    planned = plan(*cluster_of(machines.values()), *gang)

    def less(state, name, gpus, gib):
        return tuple(
            tuple(left - gib * (its == name and gpu in gpus) for gpu, left in enumerate(free))
            for its, free in zip(machines, state, strict=True)
        )

    def choices(state, ask):
        return [(m.name, s) for m, free in zip(machines.values(), state, strict=True) for s in m.sets(free, *ask)]

    state = tuple(machine.free for machine in machines.values())
    states = {state}
    for ask in asks:
        states = {less(each, *choice, ask[1]) for each in states for choice in choices(each, ask)}
    assert bool(planned["m0"].node) == bool(states)
    for n, ask in enumerate(asks if states else ()):
        choice = planned[f"m{n}"].node, planned[f"m{n}"].gpus
        assert choice in choices(state, ask)
        state = less(state, *choice, ask[1])


@pytest.mark.parametrize("seed", range(60))
def test_a_stream_of_gangs_overbooks_nothing(seed):
    rng = random.Random(seed)
    machines = {name: Machine(rng, name) for name in "pqrst"}
    asks = {f"j{n}": (rng.randint(1, 2), rng.choice([1, 3]), rng.choice([CARD_GIB, 7, 20])) for n in range(15)}
    jobs = [
        sharing(job(name, rng.randint(1, 4), gpus, cpu=cpu), gib, name < "j4")
        for name, (gpus, cpu, gib) in asks.items()
    ]
    planned = plan(*cluster_of(machines.values()), *jobs).values()

    memory, cpus = Counter(), Counter()
    for each in planned:
        assert {bool(other.node) for other in planned if other.gang == each.gang} == {bool(each.node)}
        _, cpu, gib = asks[each.gang]
        if each.node:
            cpus[each.node] += cpu
            memory.update({(each.node, gpu): gib for gpu in each.gpus})
    assert cpus
    assert all(used <= machines[name].cpu for name, used in cpus.items())
    assert all(used <= machines[name].free[gpu] for (name, gpu), used in memory.items())
