"""Claims in the engine: the allocator against brute force, and pods with claims in gangs, cells and evictions."""

import random
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, product

import pytest

from berth.engine.cycle.decisions import Evict, Start
from berth.engine.devices.allocator import allocate
from berth.engine.engine import Engine
from berth.formats.nvidia_smi import read_links
from berth.model.claims import (
    AllocatedDevice,
    Claim,
    ClaimableDevices,
    ClaimRequest,
    Constraint,
    DeviceCapacity,
    DeviceId,
    PublishedDevice,
)
from berth.model.gang import DeviceRequest, Gang, Group, PodRequirements, PodSet, SchedulingPolicy
from berth.model.links import NVLINK
from berth.model.node_info import Device, NodeDevices, NodeInfo
from berth.model.tenant import Guarantee, Tenant
from tests.build import topo

COUNTER = ("d", "p", "set", "slots")


@dataclass(frozen=True)
class Has:
    name: str
    value: object

    def __call__(self, device):
        return device.attributes.get(self.name) == self.value


def request(kind, number=1, **fields):
    return ClaimRequest(kind, (Has("kind", kind),), number, **fields)


def device(name, pool="p", **fields):
    attributes = {key: fields.pop(key) for key in ("kind", "root") if key in fields}
    return PublishedDevice(DeviceId("d", pool, name), attributes, **fields)


def is_valid(claimable, in_use, claim, picks):
    """`picks` has a request and its devices for each of the claim's requests."""
    taken = [each for _, devices in picks for each in devices]
    users = [*taken, *(each for each in claimable.devices if each.id in {used.device for used in in_use})]
    if max(Counter(users).values()) > 1 or sum(each.counters.get(COUNTER, 0) for each in users) > 4:
        return False
    for constraint in claim.constraints:
        values = [each.attributes["root"] for asked, devices in picks if constraint.covers(asked) for each in devices]
        if len(set(values)) != (len(values) if constraint.distinct else min(1, len(values))):
            return False
    return True


@pytest.mark.parametrize("seed", range(3))
def test_the_allocator_finds_a_solution_exactly_when_there_is_one(seed):
    rng, outcomes = random.Random(seed), Counter()
    for _ in range(300):
        counted = rng.random() < 0.3
        devices = [
            device(
                str(n),
                kind=rng.choice("ab"),
                root=rng.randrange(3),
                counters={COUNTER: rng.randint(1, 2)} if counted else {},
            )
            for n in range(rng.randint(3, 7))
        ]
        claimable = ClaimableDevices(tuple(devices), {COUNTER: 4})
        in_use = tuple(AllocatedDevice("", "", each.id) for each in rng.sample(devices, rng.randint(0, 2)))
        requests = tuple(
            tuple(
                request(rng.choice("ab"), rng.choice([1, 1, 2, None]))._replace(name=f"r{n}/{k}")
                for k in range(rng.randint(1, 2))
            )
            for n in range(rng.randint(1, 3))
        )
        constraint = Constraint("root", rng.random() < 0.4, frozenset(rng.choice([(), ("r0", "r1"), ("r0/0",)])))
        claim = Claim("c", requests, (constraint,) * (rng.random() < 0.6))

        def ways(asked, claimable=claimable):
            matching = claimable.matching(asked.selectors)
            return [(asked, some) for some in combinations(matching, asked.number or len(matching)) if some]

        every = product(*([way for asked in alternatives for way in ways(asked)] for alternatives in requests))
        solutions = [picks for picks in every if is_valid(claimable, in_use, claim, picks)]
        found = allocate(claimable, in_use, [claim], set())
        outcomes[bool(found)] += 1
        assert bool(found) == bool(solutions)
        if found:
            flat = [{(asked.name, each.id) for asked, some in picks for each in some} for picks in solutions]
            assert {(each.request, each.device) for each in found} in flat
    assert min(outcomes.values()) > 50


def test_a_shared_device_is_charged_by_its_policy_and_wholly_for_what_is_not_named():
    capacity = {"d/memory": DeviceCapacity(80, least=10, step=10), "d/ports": DeviceCapacity(4, default=1)}
    claimable = ClaimableDevices((device("0", kind="a", capacity=capacity, shared=True),))
    part, unnamed = (Claim("c", ((request("a", capacity=each),),)) for each in ((("memory", 31),), ()))
    first = allocate(claimable, (), [part], set())
    assert first[0].consumed == (("d/memory", 40), ("d/ports", 1))
    assert allocate(claimable, first, [part], set())
    assert not allocate(claimable, first * 2, [part], set())
    assert not allocate(claimable, first, [unnamed], set())


def test_a_hopeless_claim_on_many_like_devices_ends_without_trying_every_set():
    devices = [device(str(n), kind="a", root=n // 31) for n in range(32)]
    rare = ClaimRequest("rare", (Has("root", 0),), 16)
    claim = Claim("c", ((request("a", 16),), (rare,)))
    assert len(allocate(ClaimableDevices(tuple(devices)), (), [claim], set())) == 32


def host(name, nics=(0, 1, 2, 3), links=None):
    """Four GPUs, each with a PCIe root of its own, and a NIC under some of those."""
    gpus = [device(f"gpu-{n}", name, kind="gpu", root=n) for n in range(4)]
    devices = (*gpus, *(device(f"nic-{n}", name, kind="nic", root=n) for n in nics))
    claimable = ClaimableDevices(devices, accelerators={each.id: n for n, each in enumerate(gpus)})
    cards = NodeDevices((Device("H100"),) * 4, links and read_links(links))
    return NodeInfo(name, {"pods": 110}, cards, claimable=claimable)


def gang(key, pods, *requests, gpus=DeviceRequest(), paired=False, **policy):  # noqa: B008
    claim = Claim("c", tuple((each,) for each in requests), (Constraint("root"),) * paired)
    pod_set = PodSet(PodRequirements((("pods", 1),), gpus, claims=(claim,)), pods)
    return Gang(key, Group((pod_set,)), (tuple(f"{key}-{n}" for n in range(pods)),), SchedulingPolicy(**policy))


def engine_of(*nodes):
    engine = Engine()
    for node in nodes:
        engine.put_node(node)
    return engine


def decide(engine, *gangs):
    for each in gangs:
        engine.put_gang(each)
    decisions = engine.decide()
    engine.validate()
    return decisions


def devices_of(start):
    return [sorted(each.device.name for each in assignment.allocation) for assignment in start.assignments]


def test_each_gpu_is_paired_with_its_nic():
    engine = engine_of(host("n", nics=(1, 3)))
    three, two = (gang(f"g{n}", n, request("gpu"), request("nic"), gpus=DeviceRequest(1), paired=True) for n in (3, 2))
    (start,) = decide(engine, three, two)
    assert sorted(devices_of(start)) == [["gpu-1", "nic-1"], ["gpu-3", "nic-3"]]
    assert sorted(each.gpus for each in start.assignments) == [(1,), (3,)]
    assert "free devices for the claim c" in str(engine.why("g3"))


@pytest.mark.parametrize("link", [0, NVLINK])
def test_gpus_of_a_claim_are_chosen_by_their_links(link):
    engine = engine_of(host("n", links=topo(4, NV2="13")))
    (start,) = decide(engine, gang("g", 1, request("gpu", 2), gpus=DeviceRequest(2, link=link)))
    assert devices_of(start) == [["gpu-1", "gpu-3"]]


def test_a_claim_for_all_of_a_nodes_gpus_gets_them_all():
    (start,) = decide(engine_of(host("n")), gang("g", 1, request("gpu", None), gpus=DeviceRequest(1)))
    assert start.assignments[0].gpus == (0, 1, 2, 3)


def test_only_the_holder_of_the_device_in_the_way_is_evicted_and_the_device_is_held():
    engine = engine_of(host("n", nics=(0,)))
    decide(engine, gang("other", 1, request("gpu"), gpus=DeviceRequest(1)), gang("holder", 1, request("nic")))
    (eviction,) = decide(engine, gang("urgent", 1, request("nic"), priority=9))
    assert (type(eviction), eviction.gang) == (Evict, "holder")
    engine.put_gang(gang("late", 1, request("nic")))
    engine.release("holder-0")
    assert [(type(each), each.gang) for each in decide(engine)] == [(Start, "urgent")]


def test_an_owner_with_claims_reclaims_its_cell():
    engine = engine_of(host("a"), host("b"))
    engine.put_tenant(Tenant("team", (Guarantee("8", 8),)))
    asks = request("gpu", 4), request("nic", 4)
    decide(engine, gang("borrower", 2, *asks, gpus=DeviceRequest(4)))
    (eviction,) = decide(engine, gang("own", 2, *asks, gpus=DeviceRequest(4), tenant="team"))
    for uid in eviction.uids:
        engine.release(uid)
    (start,) = decide(engine)
    assert [(engine.borrows(each), len(each.allocation)) for each in start.assignments] == [(False, 8)] * 2


def names_for(claimable, *claims, in_use=()):
    """Each claim is a list of requests, and each request a tuple of alternatives."""
    found = allocate(claimable, in_use, [Claim(f"c{n}", tuple(each)) for n, each in enumerate(claims)], set())
    return found and [each.device.name for each in found]


def test_admin_access_takes_a_device_in_use_but_within_its_own_pod_counts_like_any_request():
    one = ClaimableDevices((device("a", kind="nic"),))
    plain, admin = (request("nic"),), (request("nic", admin_access=True),)
    used = AllocatedDevice("", "nic", one.devices[0].id)
    assert names_for(one, [admin], in_use=(used,)) == ["a"]
    assert names_for(one, [plain], in_use=(used._replace(admin_access=True),)) == ["a"]
    assert names_for(one, [plain], [admin]) == ["a", "a"]
    assert names_for(one, [plain, admin]) is names_for(one, [admin], [plain]) is None
    halves = ClaimableDevices(tuple(device(n, kind="nic", counters={COUNTER: 3}) for n in "ab"), {COUNTER: 4})
    assert names_for(halves, [admin]) == ["a"]
    assert names_for(halves, [(request("nic", 2, admin_access=True),)]) is None


def test_all_leaves_out_a_shared_device_that_is_full_and_a_count_needs_different_devices():
    shared = {"kind": "nic", "shared": True, "capacity": {"d/rate": DeviceCapacity(4, default=2)}}
    two = ClaimableDevices((device("a", **shared), device("b", **shared)))
    full = (AllocatedDevice("", "nic", two.devices[0].id, (("d/rate", 4),)),)
    assert names_for(two, [(request("nic", None),)], in_use=full) == ["b"]
    assert names_for(two, [(request("nic", 2),)], in_use=full) is None


def test_all_means_all_in_a_later_alternative_too():
    two = ClaimableDevices((device("a", kind="nic"), device("b", kind="nic")))
    alternatives = request("gpu"), request("nic", None)
    assert names_for(two, [alternatives]) == ["a", "b"]
    assert names_for(two, [alternatives], in_use=(AllocatedDevice("", "nic", two.devices[1].id),)) is None


def with_alternatives(key, *alternatives, **policy):
    named = tuple(each._replace(name=f"r/{position}") for position, each in enumerate(alternatives))
    pod_set = PodSet(PodRequirements((("pods", 1),), DeviceRequest(1), claims=(Claim("c", (named,)),)), 1)
    return Gang(key, Group((pod_set,)), ((f"{key}-0",),), SchedulingPolicy(**policy))


def test_the_first_alternative_wins_over_packing_on_a_node_and_between_nodes():
    engine = engine_of(host("a"), host("b"))
    decide(engine, gang("small", 1, request("gpu"), gpus=DeviceRequest(1)))
    (start,) = decide(engine, with_alternatives("g", request("gpu", 4), request("gpu", 1)))
    assert start.assignments[0].gpus == (0, 1, 2, 3)
    (start,) = decide(engine, with_alternatives("h", request("gpu", 4), request("gpu", 1)))
    assert [each.request for each in start.assignments[0].allocation] == ["r/1"]


def test_a_borrowing_limit_counts_what_a_claim_really_takes():
    engine = engine_of(host("a"))
    engine.put_tenant(Tenant("team", limits=(("H100", 2),)))
    assert decide(engine, gang("g", 1, request("gpu", None), gpus=DeviceRequest(1), tenant="team")) == []
    assert engine.why("g").code == "OverLimit"


def test_a_pod_can_have_hundreds_of_requests():
    claimable = ClaimableDevices((device("0", kind="a", shared=True),))
    claims = [Claim(f"c{n}", ((request("a"),),) * 32) for n in range(32)]
    assert len(allocate(claimable, (), claims, set())) == 1024
