"""Nodes on which jobs keep failing."""

import pytest

from berth.translate.nodes.marks import QUARANTINED, SUSPECT
from tests.build import cell, team
from tests.world import World, fleet, on

BAD, DAY = "a0-0", 86400


def run_on_bad_node(world, *jobs):
    """Each is its namespace, with a ! if it fails."""
    for each in jobs:
        name = f"job{len(world.objects)}"
        world.submit(name, namespace=each.rstrip("!"), spec=on(BAD))
        (member,) = world.pods(name)
        member["status"]["phase"] = "Failed" if each.endswith("!") else "Succeeded"
        world.apply(member)


def written(world):
    return [change for marks in world.cluster.node_marks for change in marks.outdated()]


def annotate(world, annotations):
    node = world.objects["Node", BAD]
    node["metadata"]["annotations"] = annotations
    world.apply(node)


@pytest.mark.parametrize("guarantees", [(), (cell(8),)], ids=["borrowed", "guaranteed"])
def test_a_node_where_several_teams_fail_is_used_last_even_after_a_restart(guarantees):
    world = World(*fleet(2), team("c", *guarantees))
    run_on_bad_node(world, "a!", "b!", "a!")
    assert written(world) == [(BAD, {SUSPECT: world.stamp(DAY)})]
    annotate(world, written(world)[0][1])
    world.restart()
    world.submit("first", gpus=8, namespace="c")
    world.submit("second", gpus=8, namespace="c")
    assert (world.nodes("first"), world.nodes("second"), written(world)) == (["a0-1"], [BAD], [])
    assert world.guaranteed("first") == bool(guarantees)
    world.wait(DAY)
    assert written(world) == [(BAD, {SUSPECT: None})]


@pytest.mark.parametrize("jobs", [("a!",) * 9, ("a!", "b!"), ("a!", "a", "b!", "b", "c!")])
def test_one_teams_failures_or_the_usual_few_blame_no_node(jobs):
    world = World(*fleet(2))
    run_on_bad_node(world, *jobs)
    assert written(world) == []


def test_a_quarantine_outlasts_a_restart_and_is_lifted_with_its_annotation():
    world = World(*fleet(1))
    annotate(world, {QUARANTINED: world.stamp(60)})
    world.restart()
    world.submit("job")
    assert "quarantine" in world.why("job")
    annotate(world, {})
    assert world.runs("job")


def test_after_a_quarantine_that_an_earlier_leader_began_one_rejection_starts_a_longer_one():
    world = World(*fleet(1))
    annotate(world, {QUARANTINED: world.stamp(240)})
    world.restart()
    world.wait(240)
    world.submit("job")
    (member,) = world.pods("job")
    member["status"] |= {"phase": "Failed", "reason": "UnexpectedAdmissionError"}
    world.apply(member)
    assert written(world) == [(BAD, {QUARANTINED: world.stamp(480)})]
