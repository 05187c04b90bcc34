"""Gangs that start with a minimum, and pods that join a gang which runs."""

import pytest

from berth.translate.objects.names import PLACED
from tests.build import SUBBLOCK, cell, pod, team
from tests.world import World, fleet

OLD, KUEUE = "pod-group.scheduling.sigs.k8s.io/", "kueue.x-k8s.io/"


def elastic(pods, least, **options):
    labels = {OLD + "name": "g", OLD + "min-available": str(least)}
    return [pod(f"g-{n}", 8, gang="g", labels=labels, **options) for n in range(pods)]


@pytest.mark.parametrize(("limit", "placed"), [(8, 2), (24, 3)])
def test_a_further_member_borrows_only_if_the_limit_covers_the_whole_gang(limit, placed):
    world = World(*fleet(4), team("default", cell(16), borrowing={"limits": {"H100": limit}}))
    world.apply(*elastic(3, 2))
    assert (sum(map(bool, world.nodes("g"))), world.guaranteed("g")) == (placed, placed == 2)


def test_nobody_joins_a_gang_that_is_being_evicted():
    world = World(*fleet(2, 3), team("default", cell(16, "subblock"), borrowing={"limits": {"H100": 8}}))
    world.apply(*elastic(3, 2, require_topology="subblock"))
    world.submit("urgent", 1, 1, priority=9)
    assert world.victims() == ["g"]
    world.let_victims_go()
    assert world.nodes("g") == [None]


@pytest.mark.parametrize("priority", [0, 9], ids=["after a long wait", "by preemption"])
def test_it_starts_whole_though_room_was_held_for_its_minimum(priority):
    world = World(*fleet(2, 4))
    world.submit("first", 6, 8)
    world.apply(*elastic(4, 2, require_topology="subblock", spec={"priority": priority}))
    world.wait(700)
    world.finish("first")
    assert world.runs("g")
    assert {each["metadata"]["annotations"][PLACED] for each in world.pods("g")} == {"2"}


def test_a_replacement_rejoins_its_slice_after_the_driver_has_gone():
    def member(name, rank):
        made = pod(name, 8 * bool(rank), cpu=1, labels={KUEUE + "pod-group-name": "g"}, rank=rank)
        pairs = {KUEUE + "podset-slice-required-topology": SUBBLOCK, KUEUE + "podset-slice-size": "2"}
        made["metadata"]["annotations"] |= {KUEUE + "pod-group-total-count": "5"} | (pairs if rank else {})
        return made

    world = World(*fleet(2, 3), *(member(f"p{rank}", rank) for rank in range(5)))
    hosts = [each["spec"]["nodeName"] for each in world.pods()]
    world.apply(world.objects["Pod", "p0"] | {"status": {"phase": "Succeeded"}})
    world.delete("Pod", "p2")
    world.apply(member("again", 2))
    assert world.objects["Pod", "again"]["spec"]["nodeName"][:2] == hosts[1][:2] != hosts[3][:2]
