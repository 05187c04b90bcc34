"""`jobs.idleAfter`: an idle gang is warned, and is ended only for one that then starts."""

import pytest

from berth.engine.cycle.decisions import Cause
from berth.translate.nodes.idle_pods import IdlePods, idle_pods_annotation
from tests.build import cell, team
from tests.world import World, fleet

HOUR = 3600


def lab(nodes=1, jobs=(("idleAfter", "2h"),)):
    return World(*fleet(nodes), team("own", cell(8 * nodes), jobs=dict(jobs)))


def report(world, *pods, idle=2 * HOUR):
    """As each node's agent would."""
    for (kind, _), each in list(world.objects.items()):
        if kind == "ResourceSlice":
            here = [name for name in pods if world.objects["Pod", name]["spec"]["nodeName"] == each["spec"]["nodeName"]]
            each["metadata"]["annotations"].pop("berth.dev/idle-pods", None)
            each["metadata"]["annotations"] |= idle_pods_annotation(
                IdlePods(world.now, dict.fromkeys(here, world.now - idle))
            )
            world.store(each)
    world.wait(1)


def past_the_notice(world, *pods, **options):
    report(world, *pods, **options)
    world.now += 300
    report(world, *pods, **options)


@pytest.mark.parametrize("namespace", ["own", "default"])
def test_an_idle_gang_is_warned_and_ended_only_once_someone_waits(namespace):
    world = lab()
    world.submit("notebook", gpus=8, namespace="own")
    past_the_notice(world, "notebook-0")
    [(pod, warning)] = world.cluster.idle_gangs.warnings
    assert (pod.metadata.name, "idle for 120 minutes" in warning, world.victims()) == ("notebook-0", True, [])
    world.submit("train", gpus=4, namespace=namespace)
    assert [each.cause for each in world.evictions] == [Cause.IDLE]
    world.let_victims_go()
    assert world.runs("train")


def test_a_gang_has_its_notice_even_if_someone_waits_already():
    world = lab()
    world.submit("notebook", gpus=8, namespace="own")
    world.submit("train", gpus=8, namespace="own")
    report(world, "notebook-0")
    assert world.victims() == []
    past_the_notice(world, "notebook-0")
    assert world.victims() == ["notebook"]


@pytest.mark.parametrize("doubt", ["no setting", "not for long", "one member works", "woken", "the agent is silent"])
def test_a_gang_is_not_ended_while_its_idleness_is_in_doubt(doubt):
    world = lab(jobs=()) if doubt == "no setting" else lab()
    world.submit("pair", 2, gpus=4, namespace="own")
    idle = ["pair-0"] if doubt == "one member works" else ["pair-0", "pair-1"]
    past_the_notice(world, *idle, idle=HOUR if doubt == "not for long" else 2 * HOUR)
    if doubt == "woken":
        report(world)
    if doubt == "the agent is silent":
        world.wait(HOUR)
    world.submit("train", gpus=8, namespace="own")
    assert world.victims() == []


def test_no_gang_is_ended_for_one_that_can_start_elsewhere_or_could_not_start_anyway():
    world = World(*fleet(2), team("own", cell(8), jobs={"idleAfter": "2h"}))
    world.submit("notebook", gpus=8, namespace="own")
    past_the_notice(world, "notebook-0")
    world.submit("huge", 3, gpus=8, namespace="own")
    world.submit("train", gpus=8, namespace="own")
    assert (world.runs("train"), world.victims()) == (True, [])


def test_only_as_many_are_ended_as_are_needed_however_long_they_take_to_go():
    world = lab(2)
    for number in range(8):
        world.submit(f"notebook{number}", gpus=2, namespace="own")
    pods = [each["metadata"]["name"] for each in world.pods()]
    past_the_notice(world, *pods)
    world.submit("train", gpus=4, capacity="borrowed")
    world.submit("unrelated", gpus=0)
    world.finish("unrelated")
    report(world, *pods)
    assert len(world.victims()) == 2
    world.let_victims_go()
    assert (len(world.victims()), world.runs("train")) == (2, True)
