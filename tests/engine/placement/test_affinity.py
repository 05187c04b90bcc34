"""Random gangs with rules about their own members, against an oracle that tries every placement in every order."""

import random
from collections import Counter
from itertools import combinations, permutations, product
from typing import NamedTuple

import pytest

from tests.build import cell, node, nodes_of, plan, pod, team
from tests.cache.test_affinity import HOST, rules, term
from tests.world import World, with_agent

ZONES = {"a0": "a", "a1": "a", "b0": "b", "c0": "c"}


class Kind(NamedTuple):
    """Each rule is a topology key and the app that it selects."""

    app: str
    gpus: int
    near: tuple | None
    apart: tuple | None
    even: tuple | None

    @staticmethod
    def drawn(rng):
        def rule():
            return (rng.choice(["zone", HOST]), rng.choice("xy")) if rng.random() < 0.35 else None

        return Kind(rng.choice("xy"), rng.choice([1, 2, 4]), rule(), rule(), rule())

    def options(self, **scope):
        near, apart, even = ([term(r[0], {"app": r[1]})] if r else [] for r in (self.near, self.apart, self.even))
        spec = rules(*([each | scope for each in terms] for terms in (near, apart)))
        spec["topologySpreadConstraints"] = [each | {"maxSkew": 1} for each in even]
        return {"gpus": self.gpus, "labels": {"app": self.app}, "spec": spec}


def domain(key, host):
    return ZONES[host] if key == "zone" else host


def repels(kind, host, other, other_host):
    return (
        kind.apart and kind.apart[1] == other.app and domain(kind.apart[0], host) == domain(kind.apart[0], other_host)
    )


def counts(rule, pods):
    return Counter(domain(rule[0], host) for kind, host in pods if kind.app == rule[1])


def may_arrive(kind, host, present):
    if any(repels(kind, host, *other) or repels(*other, kind, host) for other in present):
        return False
    if not kind.near:
        return True
    leaders = counts(kind.near, present)
    return domain(kind.near[0], host) in leaders if leaders else kind.app == kind.near[1]


def is_even(kind, host, pods):
    found = counts(kind.even, pods)
    return found[domain(kind.even[0], host)] - min(found[domain(kind.even[0], each)] for each in ZONES) <= 1


def is_legal(pods):
    return (
        all(sum(kind.gpus for kind, host in pods if host == each) <= 4 for each in ZONES)
        and all(is_even(kind, host, pods) for kind, host in pods if kind.even)
        and any(all(may_arrive(*each, order[:n]) for n, each in enumerate(order)) for order in permutations(pods))
    )


def has_a_choice_of_leader(gang):
    """Berth has a pod follow another member if there is one, where it might also have gone first by itself."""
    return any(a.near and a.near[1] == a.app == b.app and not b.near for a, b in permutations(gang, 2))


def test_a_gang_is_placed_legally_if_it_can_be():
    cluster = [node(name, 4, labels={"zone": zone}) for name, zone in ZONES.items()]
    placed, missed = 0, []
    for seed in range(300):
        rng = random.Random(seed)
        gang = [kind for _ in range(2) for kind in [Kind.drawn(rng)] * rng.randint(1, 2)]
        pods = (pod(f"p{n}", gang="g", gang_size=len(gang), **kind.options()) for n, kind in enumerate(gang))
        hosts = nodes_of(plan(*cluster, *pods))
        if any(hosts):
            placed += 1
            assert is_legal(list(zip(gang, hosts, strict=True))), (gang, hosts)
        elif any(is_legal(list(zip(gang, each, strict=True))) for each in product(ZONES, repeat=len(gang))):
            missed += [] if has_a_choice_of_leader(gang) else [gang]
    assert placed > 100
    assert not missed, "\n".join(map(str, missed))


@pytest.mark.parametrize("seed", range(10))
def test_anti_affinity_survives_priorities_reclaim_and_holds(seed):
    rng, kinds = random.Random(seed), {}
    nodes = (manifest for name, zone in ZONES.items() for manifest in with_agent(node(name, labels={"zone": zone})))
    world = World(*nodes, team("s", cell(8)), team("t", cell(4, "node", count=2)))
    for step in range(25):
        kinds[f"g{step}"] = kind = Kind.drawn(rng)
        options = {"namespace": rng.choice("stu"), "priority": rng.randint(0, 2), **kind.options(namespaceSelector={})}
        world.submit(f"g{step}", rng.randint(1, 3), **options)
        if rng.random() < 0.4:
            world.finish(rng.choice(list(kinds)))
        if rng.random() < 0.5:
            world.let_victims_go()
        world.wait(rng.choice([1, 400]))
        bound = [(kind, host) for name, kind in kinds.items() for host in world.nodes(name) if host]
        assert not any(repels(*a, *b) or repels(*b, *a) for a, b in combinations(bound, 2))
