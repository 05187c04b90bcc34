"""Which card a task, an actor or a bundle gets, and how much of it is booked."""

import asyncio
import os

import pytest
import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import berth.ray
from tests.ray.clusters import booked, connected, get, held, until, until_booked, waits, where

task = berth.ray.remote(max_calls=0)
locate = task(where)
EVERY_CARD = 16, 24, 40, 80, 80, 80, 80


@berth.ray.remote(gpu_memory="10gib")
class Model:
    def where(self):
        return where()

    def die(self):
        os._exit(1)


@pytest.fixture(scope="module")
def four_sizes():
    nodes = [
        {"gib": gib, "count": EVERY_CARD.count(gib), "num_cpus": 8, "resources": {f"accelerator_type:{name}": 1}}
        for gib, name in {16: "T4", 24: "A10G", 40: "A100", 80: "H100"}.items()
    ]
    with connected(*nodes) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _idle(four_sizes):
    until_booked(0)
    yield
    for name, group in ray.util.placement_group_table().items():
        if group["state"] != "REMOVED":
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))


def inside(group, bundle=-1, capture=None):
    return {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle, capture)}


def card():
    return where()[0], os.environ["CUDA_VISIBLE_DEVICES"]


def test_bytes_and_text_are_the_same_request_for_tasks_and_actors():
    tasks = [locate.options(gpu_memory=size).remote() for size in (3 * 10**9, "3gb", 3e9)]
    assert get(tasks) == [(16, 0.1747)] * 3
    until_booked(0)
    actor = Model.options(gpu_memory="3gb").remote()
    assert get(actor.where.remote()) == (16, 0.1747)


def test_the_share_follows_the_card_and_is_rounded_up():
    refs = [
        locate.options(gpu_memory="10gib", accelerator_type=name).remote() for name in ("T4", "A10G", "A100", "H100")
    ]
    assert get(refs) == [(16, 0.625), (24, 0.4167), (40, 0.25), (80, 0.125)]


def test_plain_tasks_share_the_ledger(gate):
    first = task(lambda: gate.enter(0)).options(gpu_memory="20gib", accelerator_type="A100").remote()
    until(lambda: booked() == 0.5)
    whole = locate.options(num_gpus=1, accelerator_type="A100").remote()
    assert get(locate.options(num_gpus=0.5, accelerator_type="A100").remote()) == (40, 0.5)
    assert waits(whole)
    gate.open()
    assert get([first, whole]) == [None, (40, 1)]


def test_num_gpus_asks_for_that_much_on_each_of_several_cards():
    gib, devices = get(task(card).options(gpu_memory="10gib", num_gpus=3).remote())
    assert (gib, len(set(devices.split(",")))) == (80, 3)
    assert get(locate.options(gpu_memory="10gib", num_gpus=1).remote()) == (16, 0.625)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"gpu_memory": "30gib", "accelerator_type": "A10G"}, "no node with enough has all else"),
        ({"gpu_memory": "100gib"}, "the largest card has 80"),  # Though one node has 320.
    ],
)
def test_what_no_card_can_hold_waits(options, words):
    with pytest.warns(UserWarning, match=words):
        ref = locate.options(**options).remote()
    assert get(locate.options(**options | {"gpu_memory": "20gib"}).remote()) == (24, 0.8334)
    assert waits(ref, 1.5)
    ray.cancel(ref)


def test_a_full_size_is_passed_over_by_tasks_and_actors():
    with held(16, 24):
        assert get(locate.options(gpu_memory="10gib").remote()) == (40, 0.25)
        actor = Model.remote()
        assert get(actor.where.remote()) == (40, 0.25)


def test_every_size_is_filled_and_no_card_is_overbooked(gate):
    stay = task(lambda n: gate.enter(n) or card()).options(gpu_memory="35gib")
    refs = [stay.remote(n) for n in range(10)]
    gate.until_entered(9)
    assert waits(refs[-1])
    running = [refs[int(n)] for n in gate.entered()]
    gate.open()
    assert sorted(get(running)) == [(40, "0"), *sorted([(80, device) for device in "0123"] * 2)]
    get(refs)


def test_actors_made_together_spread_over_the_sizes():
    with held(80, 80, 80, 80):
        actors = [Model.options(gpu_memory="15gib").remote() for _ in range(4)]
        assert sorted(get([actor.where.remote() for actor in actors])) == [
            (16, 0.9375),
            (24, 0.625),
            *[(40, 0.375)] * 2,
        ]


def test_a_named_actor_is_found_again_restarts_and_frees_its_share():
    named = Model.options(name="model", get_if_exists=True, max_restarts=1, max_task_retries=0)
    first, second = named.remote(), named.remote()
    assert first == second == ray.get_actor("model")
    place = get(first.where.remote())
    until_booked(place[1])
    with pytest.raises(ray.exceptions.RayActorError):
        get(first.die.remote())
    assert get(second.where.options(max_task_retries=-1).remote()) == place
    ray.kill(first)
    until(lambda: booked() == 0)


def test_an_async_actor_with_concurrency_groups():
    @berth.ray.remote(gpu_memory="20gib", concurrency_groups={"side": 1})
    class Meeting:
        def __init__(self):
            self.arrived = 0

        async def meet(self):
            self.arrived += 1
            while self.arrived < 2:
                await asyncio.sleep(0.01)
            return where()

        @ray.method(concurrency_group="side", num_returns=2)
        async def pair(self):
            return 1, 2

    actor = Meeting.remote()
    assert get([actor.meet.remote(), actor.meet.remote()]) == [(24, 0.8334)] * 2
    assert get(actor.pair.remote()) == [1, 2]


def test_only_bundles_with_gpu_memory_are_converted():
    group = berth.ray.placement_group([{"gpu_memory": "10gib", "CPU": 1}, {"GPU": 1}, {"gpu_memory": "1gib", "GPU": 2}])
    assert group.wait(60)
    assert group.bundle_specs == [{"GPU": 0.625, "CPU": 1}, {"GPU": 1}, {"GPU": 2}]
    assert get(locate.options(gpu_memory="10gib", **inside(group, 0)).remote()) == (16, 0.625)
    with pytest.raises(ValueError, match="bundle 0 does not have gpu_memory=11gib"):
        locate.options(gpu_memory="11gib", **inside(group, 0)).remote()


def test_tasks_and_actors_take_any_bundle_of_a_group_with_mixed_sizes(gate):
    group = berth.ray.placement_group([{"gpu_memory": size, "CPU": 1} for size in ("12gib", "36gib")])
    options = {"gpu_memory": "12gib", **inside(group)}
    refs = [task(lambda n: gate.enter(n) or where()).options(**options).remote(n) for n in range(2)]
    gate.until_entered(2)
    gate.open()
    assert sorted(get(refs)) == [(16, 0.75), (40, 0.3)]
    actors = [Model.options(**options).remote() for _ in range(2)]
    assert sorted(get([actor.where.remote() for actor in actors])) == [(16, 0.75), (40, 0.3)]


def test_an_actor_takes_the_bundle_that_another_has_left():
    group = berth.ray.placement_group([{"gpu_memory": "20gib", "CPU": 1}] * 2)
    assert group.wait(60)
    member = Model.options(gpu_memory="20gib", **inside(group))
    actors = [member.remote(), member.remote()]
    places = get([actor.where.remote() for actor in actors])
    assert sorted(places) == [(24, 0.8334), (40, 0.5)]
    ray.kill(actors.pop())
    until(lambda: ray.available_resources().get(f"GPU_group_{group.id.hex()}"))
    actors.append(member.remote())
    assert get(actors[-1].where.remote()) == places[-1]


def test_an_actor_class_has_its_own_attributes():
    @berth.ray.remote(gpu_memory="10gib")
    class Tuned:
        RATE = 3

        def rate(self):
            return Tuned.RATE

    actor = Tuned.remote()
    assert (Tuned.RATE, get(actor.rate.remote())) == (3, 3)


def test_a_strict_pack_takes_a_size_whose_node_holds_all_of_it():
    group = berth.ray.placement_group([{"gpu_memory": "15gib"}] * 3, "STRICT_PACK")
    assert group.wait(60)
    assert group.bundle_specs == [{"GPU": 0.1875}] * 3


def test_a_plain_group_that_is_still_waiting_takes_tasks():
    with held(40):
        group = ray.util.placement_group([{"GPU": 1, "CPU": 1, "accelerator_type:A100": 0.001}])
        ref = locate.options(gpu_memory="10gib", **inside(group)).remote()
        assert waits(ref)
    assert get(ref) == (40, 0.25)


def test_a_task_fails_when_the_group_that_it_waits_for_is_removed():
    group = ray.util.placement_group([{"GPU": 1, "CPU": 1000}])
    ref = locate.options(gpu_memory="10gib", **inside(group)).remote()
    ray.util.remove_placement_group(group)
    with pytest.raises(ValueError, match="has been removed"):
        get(ref)


def test_captured_children_stay_in_the_group():
    @ray.remote
    def parent():
        child = task(lambda: (where(), ray.util.get_current_placement_group()))
        return ray.get(child.options(gpu_memory="10gib").remote())

    group = berth.ray.placement_group([{"gpu_memory": "60gib", "CPU": 2}])
    assert get(parent.options(**inside(group, capture=True)).remote()) == ((80, 0.125), group)
    assert get(parent.options(**inside(group, capture=False)).remote()) == ((16, 0.625), None)


def test_a_share_stays_on_the_card_of_its_bundle(gate):
    group = berth.ray.placement_group([{"gpu_memory": "80gib", "CPU": 1}] * 4)
    stay = task(lambda n: gate.enter(n) or card())
    refs = [stay.options(gpu_memory="40gib", **inside(group, n)).remote(n) for n in range(4)]
    gate.until_entered(4)
    gate.open()
    assert sorted(get(refs)) == [(80, device) for device in "0123"]


def test_fraction_for_gives_plain_options_that_are_safe_on_every_card_that_fits():
    options = berth.ray.fraction_for("30gib", num_cpus=2)
    with held(40):
        assert get(ray.remote(where).options(**options).remote()) == (80, 0.75)
    assert options["num_cpus"] == 2
